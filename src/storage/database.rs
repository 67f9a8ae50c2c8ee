//! The state folder's SQLite database, and the transactions of the thread that owns it.

use std::collections::{HashMap, HashSet};
use std::io;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use actorlm_actors::{AdminChange, StoredName, StoredSession, Tenant, Tenants};
use rusqlite::{Connection, ErrorCode};

use super::folder::{FileId, Folder, IN_USE, LOCK_PATIENCE};

use super::model_change::Destination;
use super::opening::open_current_version;
use super::problem;

use super::state::{Changes, LogPosition, StoredVersion};
use super::tables::{SessionRow, Summary, Tables, row_key};
use crate::{Error, SessionId, Usage};

/// "aclm", to tell this database from others.
pub(super) const APPLICATION: i32 = 0x6163_6c6d;
pub(super) const VERSION: i32 = 3;
/// It differs only in having no images, so it is read as it is.
pub(super) const VERSION_WITHOUT_IMAGES: i32 = 2;

pub(super) struct Database {
    /// Declared first, so that it closes while the folder is still locked.
    connection: Connection,
    folder: Folder,
    file: FileId,
    /// Sessions that have been deleted for a close which the supervisor has yet to carry out.
    closing: HashSet<SessionId>,
    /// Whether the write-ahead log or the file may still hold the text of a deleted session.
    has_text_to_erase: bool,
    tenants: Arc<Tenants>,
    /// What the database holds for each tenant.
    written_accounts: HashMap<String, Usage>,
}

/// A failure of SQLite, of the system, or one that is already explained.
#[derive(thiserror::Error, Debug)]
pub(super) enum Failure {
    #[error(transparent)]
    Sqlite(#[from] rusqlite::Error),
    #[error(transparent)]
    System(#[from] io::Error),
    #[error("{0}")]
    Refused(String),
}

fn key_of(name: &StoredName) -> String {
    row_key(name.tenant.name(), &name.label)
}

fn is_corruption(cause: &rusqlite::Error) -> bool {
    matches!(
        cause.sqlite_error_code(),
        Some(ErrorCode::NotADatabase | ErrorCode::DatabaseCorrupt)
    )
}

impl Failure {
    fn explain(self, folder: &Folder) -> Error {
        let cure = match &self {
            Self::Refused(cause) => return problem(&folder.database(), cause),
            Self::Sqlite(cause) if cause.sqlite_error_code() == Some(ErrorCode::DatabaseBusy) => {
                IN_USE
            }
            Self::Sqlite(cause) if is_corruption(cause) => {
                "restore it from a copy or use another state folder"
            }
            _ => "check that the state folder is writable and has room",
        };
        problem(&folder.database(), format!("{self}; {cure}"))
    }
}

impl Database {
    /// Also gives the sessions that it holds, numbered from 1.
    pub fn open(
        path: &Path,
        destination: &Destination,
        tenants: Arc<Tenants>,
    ) -> Result<(Self, Vec<StoredSession>), Error> {
        let folder = Folder::lock(path)?;
        let opened = open_current_version(&folder, destination)
            .and_then(|connection| Ok((connection, folder.database_id()?)));
        folder.remove_partial();
        let (connection, file) = opened.map_err(|failure| failure.explain(&folder))?;
        let mut database = Self {
            tenants,
            written_accounts: HashMap::new(),
            connection,
            folder,
            file,
            closing: HashSet::new(),
            // The last runtime may have been killed before it could erase.
            has_text_to_erase: true,
        };
        let sessions = database
            .read_accounts()
            .and_then(|()| database.sessions())
            .map_err(|failure| failure.explain(&database.folder))?;
        Ok((database, sessions))
    }

    fn tenant(&self, name: &str) -> Result<Arc<Tenant>, Failure> {
        self.tenants
            .get_or_add(name)
            .map_err(|cause| Failure::Refused(cause.to_string()))
    }

    fn read_accounts(&mut self) -> Result<(), Failure> {
        for (name, usage) in Tables::new(&self.connection).accounts()? {
            let Some(usage) = usage else {
                tracing::error!(tenant = ?name, "a tenant's usage fails its checksum, and is counted from 0 again");
                continue;
            };
            self.tenant(&name)?.amend_usage(Usage::default(), usage);
            self.written_accounts.insert(name, usage);
        }
        Ok(())
    }

    pub fn add_changed_accounts(&self, changes: &mut Changes) {
        for tenant in self.tenants.all() {
            if self
                .written_accounts
                .get(tenant.name())
                .copied()
                .unwrap_or_default()
                != tenant.usage()
            {
                changes.add_account(&tenant);
            }
        }
    }

    /// Removes the copies of a tenant's sessions that were set aside or kept for another model.
    pub fn erase_files_of(&mut self, tenant: &Tenant) -> Result<(), Error> {
        self.has_text_to_erase = true;
        let erased = self
            .folder
            .remove_files_of(tenant.name())
            .map_err(Failure::from)
            .and_then(|()| self.erase());
        erased.map_err(|failure| failure.explain(&self.folder))
    }

    fn sessions(&self) -> Result<Vec<StoredSession>, Failure> {
        let tables = Tables::new(&self.connection);
        let mut sessions = Vec::new();
        for row in tables.sessions()? {
            let Some(summary) = row.summary else {
                set_aside(&self.folder, &tables, &row, "its row fails its checksum")?;
                tables.delete(row.id)?;
                continue;
            };
            let (tenant, label) = row.name();
            sessions.push(StoredSession {
                id: SessionId::from(sessions.len() as u64 + 1),
                name: StoredName {
                    tenant: self.tenant(tenant)?,
                    label: label.into(),
                },
                bytes: summary.bytes,
                is_evictable: summary.evictable,
                policy: summary.policy,
                history_tokens: summary.tokens,
                last_used: summary.last_used(),
            });
        }
        Ok(sessions)
    }

    /// The inner error names a damaged session. A copy of its rows has then been set aside, and the
    /// caller closes it.
    pub fn read(&self, name: &StoredName) -> Result<Result<StoredVersion, Error>, Error> {
        let tables = Tables::new(&self.connection);
        let read = || -> Result<_, Failure> {
            let Some(row) = tables.session(&key_of(name))? else {
                return Ok(Err(Error::UnknownSession(name.label.as_str().into())));
            };
            let damage = match tables.read(&row) {
                Ok(Ok(stored)) => return Ok(Ok(stored)),
                Ok(Err(damage)) => damage,
                Err(cause) if is_corruption(&cause) => cause.to_string(),
                Err(cause) => return Err(cause.into()),
            };
            Ok(Err(set_aside(&self.folder, &tables, &row, &damage)?))
        };
        read().map_err(|failure| failure.explain(&self.folder))
    }

    /// Writes all of `changes` or none, and returns when they are on the disk.
    pub fn write(&mut self, changes: &Changes) -> Result<(), Error> {
        let accounts = Vec::from_iter(
            changes
                .accounts
                .iter()
                .map(|(name, tenant)| (name.clone(), tenant.usage())),
        );
        let written = match self.transact(changes, &accounts, false) {
            Err(Failure::Sqlite(cause)) if is_corruption(&cause) => {
                tracing::error!(%cause, "damaged pages are left in the state folder's database");
                self.transact(changes, &accounts, true)
            }
            written => written,
        };
        let logs = written.map_err(|failure| failure.explain(&self.folder))?;
        self.written_accounts.extend(accounts);
        for (put, log) in changes.puts.values().zip(logs) {
            if let Some(log) = log {
                (put.set_size)(log.bytes as u64);
                put.stored.set(StoredVersion {
                    contents: put.contents.clone(),
                    log,
                });
            }
        }
        let closes = changes
            .admin
            .iter()
            .filter(|write| matches!(write.change, AdminChange::Close));
        let closed: Vec<SessionId> = closes.map(|write| write.session).collect();
        self.closing.extend(&closed);
        for session in changes.forgotten.keys() {
            self.closing.remove(session);
        }
        // Someone waits to hear that these are gone. If erasing fails, the next check tries again.
        if !closed.is_empty() {
            let _ = self.erase();
        }
        Ok(())
    }

    /// Returns where each put's log now ends.
    fn transact(
        &mut self,
        changes: &Changes,
        accounts: &[(String, Usage)],
        leaves_entries: bool,
    ) -> Result<Vec<Option<LogPosition>>, Failure> {
        let transaction = self.connection.transaction()?;
        let tables = Tables {
            connection: &transaction,
            leaves_entries,
        };
        // A label may be taken again as soon as its session is closed, so these go first.
        for name in changes.forgotten.values() {
            if let Some(row) = tables.session(&key_of(name))? {
                tables.delete(row.id)?;
                self.has_text_to_erase = true;
            }
        }
        let mut logs = Vec::new();
        for (session, put) in &changes.puts {
            let summary = Summary::new(put.is_evictable, put.policy, put.contents.tokens.len());
            let write = || {
                put.stored
                    .with(|old| tables.write(&key_of(&put.name), summary, old, &put.contents))
            };
            logs.push((!self.closing.contains(session)).then(write).transpose()?);
        }
        for write in &changes.admin {
            // Its session has been closed since, and the label may be another's.
            if changes.forgotten.contains_key(&write.session) {
                continue;
            }
            match (tables.session(&key_of(&write.name))?, write.change) {
                (Some(row), AdminChange::Close) => {
                    tables.delete(row.id)?;
                    self.has_text_to_erase = true;
                }
                (
                    Some(
                        row @ SessionRow {
                            summary: Some(summary),
                            ..
                        },
                    ),
                    AdminChange::Policy(change),
                ) => {
                    let policy = change.apply(summary.policy);
                    tables.set_summary(&row, Summary { policy, ..summary })?;
                }
                _ => {}
            }
        }
        for (tenant, usage) in accounts {
            tables.set_account(tenant, *usage)?;
        }
        transaction.commit()?;
        self.check_file()?;
        Ok(logs)
    }

    /// Writing to a file that has been deleted succeeds, and keeps nothing.
    fn check_file(&self) -> Result<(), Failure> {
        if self.folder.database_id().ok() == Some(self.file) {
            return Ok(());
        }
        let cause = "the state folder's database was deleted, moved or replaced while it was open; put it back, or restart";
        Err(Failure::Refused(cause.into()))
    }

    /// Deleting has zeroed the pages in the write-ahead log. This copies them over the old ones in the
    /// file, and empties the log of its earlier versions.
    fn erase(&mut self) -> Result<(), Failure> {
        if self.has_text_to_erase {
            // A backup that is reading holds this up. No write may wait for that, so the next check tries again.
            self.connection.busy_timeout(Duration::ZERO)?;
            let is_held_up =
                self.connection
                    .query_row("PRAGMA wal_checkpoint(TRUNCATE)", [], |row| row.get(0));
            self.connection.busy_timeout(LOCK_PATIENCE)?;
            self.has_text_to_erase = is_held_up?;
        }
        Ok(())
    }

    /// Erases what is left of deleted sessions, and checks that the folder can be written.
    pub fn maintain(&mut self, has_failed: bool) -> Result<(), Error> {
        let mut maintain = || -> Result<(), Failure> {
            self.check_file()?;
            self.erase()?;
            if has_failed || self.folder.is_short_of_room() {
                self.folder.probe()?;
            }
            Ok(())
        };
        maintain().map_err(|failure| failure.explain(&self.folder))
    }
}

/// Keeps a copy of a damaged session's rows, and returns the error that names it.
pub(super) fn set_aside(
    folder: &Folder,
    tables: &Tables<'_>,
    row: &SessionRow,
    cause: &str,
) -> io::Result<Error> {
    let mut readable = Vec::new();
    let _ = tables.for_each_entry(row.id, |_, body| readable.extend_from_slice(body));
    let (tenant, label) = row.name();
    folder.set_aside(tenant, label, cause, &readable)
}
