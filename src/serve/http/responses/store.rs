//! Keeps responses and conversations in one SQLite database, in the state folder or else in memory, and knows which are in progress.
//!
//! It holds items and no tokens, so it suits any model. A thread's KV is in a session that is only a cache.

use std::cell::Cell;
use std::collections::{HashMap, HashSet};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use actorlm_actors::{Stored, Tenant};
use parking_lot::Mutex;
use rusqlite::Connection;
use tokio_util::sync::CancellationToken;

use super::schema::MIGRATIONS;
use super::tables::Tables;
use crate::runtime::blocking;
use crate::serve::{ApiError, ErrorKind, Settings};
use crate::storage::{RESPONSES, create_private_file, create_private_folder, problem};
use crate::{Error, Runtime};

/// "acrs", to tell this database from others.
const APPLICATION: i32 = 0x6163_7273;

const DISK_QUOTA_BYTES: u64 = 4 << 30;
const MEMORY_QUOTA_BYTES: u64 = 256 << 20;
const EXPIRY_PERIOD: Duration = Duration::from_secs(60);
/// Requests can come between two such batches.
const DELETIONS_AT_ONCE: usize = 64;

/// How a transaction ends.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Commit {
    /// A power cut may lose it, though not once a later one is durable.
    Lazy,
    Durable,
    /// It is durable, and what it has deleted is overwritten in the files.
    Erasing,
}

pub(in crate::serve) struct ResponseStore {
    connection: Arc<tokio::sync::Mutex<Connection>>,
    retention: Duration,
    quota_bytes: u64,
    running: Mutex<HashMap<Key, Signals>>,
    busy_conversations: Mutex<HashSet<Key>>,
    runtime: Runtime,
}

/// A tenant's name, and the id of a response or a conversation.
type Key = (String, String);

/// The store as one tenant sees it.
#[derive(Clone)]
pub(in crate::serve) struct TenantResponses {
    store: Arc<ResponseStore>,
    tenant: Arc<Tenant>,
}

#[derive(Clone, Default)]
struct Signals {
    cancel: CancellationToken,
    ended: CancellationToken,
}

/// Marks a response as in progress, and its conversation as taken, until it is dropped.
pub(super) struct InProgress {
    store: Arc<ResponseStore>,
    id: Key,
    conversation: Option<Key>,
    signals: Signals,
}

impl InProgress {
    pub fn cancellation(&self) -> CancellationToken {
        self.signals.cancel.clone()
    }
}

impl Drop for InProgress {
    fn drop(&mut self) {
        self.store.running.lock().remove(&self.id);
        if let Some(conversation) = &self.conversation {
            self.store.busy_conversations.lock().remove(conversation);
        }
        self.signals.ended.cancel();
    }
}

/// Charges every tenant for what it has in the database.
fn charge_tenants(tables: &Tables<'_>, runtime: &Runtime) -> rusqlite::Result<()> {
    for (name, bytes) in tables.bytes_of_tenants()? {
        if let Ok(tenant) = runtime.engine.tenants().get_or_add(&name) {
            tenant.set_stored_bytes(Stored::Responses, bytes);
        }
    }
    Ok(())
}

fn connect(
    folder: Option<&Path>,
    runtime: &Runtime,
) -> Result<Connection, Box<dyn std::error::Error>> {
    let connection = match folder {
        Some(folder) => {
            create_private_folder(folder)?;
            let path = std::path::absolute(folder.join(RESPONSES))?;
            create_private_file(&path)?;
            Connection::open(path)?
        }
        None => Connection::open_in_memory()?,
    };
    let number = |query| connection.query_row(query, [], |row| row.get::<_, i32>(0));
    if number("SELECT count(*) FROM sqlite_schema")? > 0
        && number("PRAGMA application_id")? != APPLICATION
    {
        return Err("it is not actorlm's database".into());
    }
    let version = number("PRAGMA user_version")? as usize;
    let migrations = MIGRATIONS
        .get(version..)
        .ok_or("it has a newer format than this actorlm reads")?;
    if !migrations.is_empty() {
        connection.execute_batch(&format!(
            "BEGIN; PRAGMA application_id = {APPLICATION}; PRAGMA user_version = {}; {} COMMIT;",
            MIGRATIONS.len(),
            migrations.concat()
        ))?;
    }
    // Nothing else writes, and a backup that reads must not hold up erasing.
    connection.execute_batch("PRAGMA journal_mode = WAL; PRAGMA secure_delete = ON; PRAGMA foreign_keys = ON; PRAGMA busy_timeout = 0;")?;
    connection.set_prepared_statement_cache_capacity(32);
    let tables = Tables {
        connection: &connection,
        now: 0,
        oldest: 0,
        quota_bytes: 0,
        tenant: &runtime.tenant,
        has_deleted_others: Cell::new(false),
    };
    tables.fail_running()?;
    charge_tenants(&tables, runtime)?;
    Ok(connection)
}

impl ResponseStore {
    pub async fn open(settings: &Settings, runtime: &Runtime) -> Result<Arc<Self>, Error> {
        let folder = settings.response_dir.clone();
        let default_quota = if folder.is_some() {
            DISK_QUOTA_BYTES
        } else {
            MEMORY_QUOTA_BYTES
        };
        let operator = runtime.clone();
        let connection = blocking(move || {
            connect(folder.as_deref(), &operator).map_err(|cause| {
                let path = folder.unwrap_or_default().join(RESPONSES);
                problem(&path, format!("{cause}; restore it from a copy, or delete it to start with no stored responses"))
            })
        });
        Ok(Arc::new(Self {
            connection: Arc::new(connection.await?.into()),
            retention: settings.response_retention,
            quota_bytes: settings.response_quota.unwrap_or(default_quota),
            runtime: runtime.clone(),
            running: Mutex::default(),
            busy_conversations: Mutex::default(),
        }))
    }

    pub fn of_tenant(self: &Arc<Self>, tenant: Arc<Tenant>) -> TenantResponses {
        TenantResponses {
            store: self.clone(),
            tenant,
        }
    }

    /// Deletes what has expired, for as long as it is polled.
    pub async fn keep_expiring(self: &Arc<Self>) -> std::convert::Infallible {
        let store = self.of_tenant(self.runtime.tenant.clone());
        loop {
            match store
                .transact(Commit::Erasing, |tables| {
                    Ok(tables.expire(DELETIONS_AT_ONCE)?)
                })
                .await
            {
                Ok(DELETIONS_AT_ONCE) => continue,
                Ok(_) => {}
                Err(error) => tracing::error!("{}", error.message),
            }
            tokio::time::sleep(EXPIRY_PERIOD).await;
        }
    }
}

impl TenantResponses {
    fn key(&self, id: &str) -> Key {
        (self.tenant.name().into(), id.into())
    }

    /// Runs `work` as one transaction, off the async threads. Once that has begun, it ends even if this is dropped.
    pub(super) async fn transact<T: Send + 'static>(
        &self,
        commit: Commit,
        work: impl FnOnce(&Tables<'_>) -> Result<T, ApiError> + Send + 'static,
    ) -> Result<T, ApiError> {
        let Self { store, tenant } = self.clone();
        let connection = store.connection.clone().lock_owned().await;
        let now = chrono::Utc::now().timestamp_millis();
        let oldest = now.saturating_sub(store.retention.as_millis().try_into().unwrap_or(i64::MAX));
        let run = move || {
            connection.pragma_update(
                None,
                "synchronous",
                if commit == Commit::Lazy {
                    "NORMAL"
                } else {
                    "FULL"
                },
            )?;
            let tables = Tables {
                connection: &connection,
                now,
                oldest,
                quota_bytes: store.quota_bytes,
                tenant: &tenant,
                has_deleted_others: Cell::new(false),
            };
            let transaction = connection.unchecked_transaction()?;
            let outcome = work(&tables)?;
            transaction.commit()?;
            match tables.has_deleted_others.get() {
                true => charge_tenants(&tables, &store.runtime)?,
                false => tenant.set_stored_bytes(Stored::Responses, tables.own_bytes()?),
            }
            if commit == Commit::Erasing {
                connection.execute_batch("PRAGMA wal_checkpoint(TRUNCATE)")?;
            }
            Ok(outcome)
        };
        blocking(move || Ok::<_, Error>(run())).await?
    }

    /// Deletes all of the tenant's responses and conversations. One that is in progress stores nothing more.
    pub async fn erase(&self) -> Result<(), ApiError> {
        while self
            .transact(Commit::Lazy, |tables| {
                Ok(tables.delete_own_threads(DELETIONS_AT_ONCE)?)
            })
            .await?
            > 0
        {}
        self.transact(Commit::Erasing, |tables| Ok(tables.forget_tenant()?))
            .await
    }

    pub(super) fn start(
        &self,
        id: &str,
        conversation: Option<&str>,
    ) -> Result<InProgress, ApiError> {
        let conversation = conversation.map(|id| self.key(id));
        if let Some(key) = &conversation
            && !self.store.busy_conversations.lock().insert(key.clone())
        {
            return Err(ApiError::new(
                ErrorKind::Busy,
                "another response is in progress in this conversation; wait for it to end",
            ));
        }
        let signals = Signals::default();
        self.store
            .running
            .lock()
            .insert(self.key(id), signals.clone());
        Ok(InProgress {
            store: self.store.clone(),
            id: self.key(id),
            conversation,
            signals,
        })
    }

    /// Ends a response if it is in progress, and returns when that has been stored.
    pub(super) async fn cancel(&self, id: &str) {
        let signals = self.store.running.lock().get(&self.key(id)).cloned();
        if let Some(signals) = signals {
            signals.cancel.cancel();
            signals.ended.cancelled().await;
        }
    }
}
