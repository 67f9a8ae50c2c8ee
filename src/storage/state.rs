//! Keeps labelled sessions in a state folder. One thread writes all waiting changes in one
//! transaction, so many sessions share each wait for the disk.

#![cfg_attr(not(feature = "state"), allow(dead_code))]

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;
use std::thread::JoinHandle;

use actorlm_actors::{
    AdminChange, ImageSpan, SessionHandle, SessionStore, StoredName, StoredSession, Tenant,
    Tenants, Written,
};
use actorlm_backends::ImageFile;
use parking_lot::{Condvar, Mutex};
use tokio::sync::oneshot;

use super::{Destination, problem};
use crate::chat::conversation::Conversation;
use crate::{Error, Policy, SessionId};

/// Sessions whose ids are equal modulo this are loaded one after the other.
const LOADING_LOCKS: usize = 16;

/// A session's history.
#[derive(Clone, Default)]
pub(crate) struct SessionContents {
    pub conversation: Conversation,
    pub tokens: Vec<u32>,
    pub images: Vec<ImageSpan>,
}

impl SessionContents {
    /// The images of the conversation and of the history, perhaps several times each.
    pub(super) fn image_files(&self) -> impl Iterator<Item = &ImageFile> {
        self.conversation
            .images()
            .chain(self.images.iter().map(|span| &span.image))
    }
}

pub(super) type Checksum = [u8; 16];

/// Where a session's log of entries ends.
#[derive(Clone, Copy, Default)]
pub(super) struct LogPosition {
    /// It covers all entries before it too.
    pub last_entry: Checksum,
    pub bytes: usize,
    pub first_entry_bytes: usize,
}

impl LogPosition {
    pub fn add(&mut self, entry_bytes: usize) {
        if self.bytes == 0 {
            self.first_entry_bytes = entry_bytes;
        }
        self.bytes += entry_bytes;
    }
}

/// What a log gives when it is replayed.
#[derive(Default)]
pub(crate) struct StoredVersion {
    pub contents: SessionContents,
    pub(super) log: LogPosition,
}

/// The version of a session that was last written or read, for the next write to compare with.
#[derive(Clone, Default)]
pub(crate) struct StoredCopy(Arc<Mutex<Option<StoredVersion>>>);

impl StoredCopy {
    pub fn set(&self, version: StoredVersion) {
        *self.0.lock() = Some(version);
    }

    pub(super) fn with<T>(&self, read: impl FnOnce(Option<&StoredVersion>) -> T) -> T {
        read(self.0.lock().as_ref())
    }
}

/// A session as it is to be stored.
pub(super) struct Put {
    pub name: StoredName,
    /// Takes the session's size once it has been written.
    pub set_size: Box<dyn Fn(u64) + Send>,
    pub is_evictable: bool,
    /// Used only for a session that has no row yet.
    pub policy: Policy,
    pub contents: SessionContents,
    pub stored: StoredCopy,
}

pub(super) struct AdminWrite {
    pub session: SessionId,
    pub name: StoredName,
    pub change: AdminChange,
    pub done: Written,
}

/// What one transaction writes.
#[derive(Default)]
pub(super) struct Changes {
    /// Closed sessions.
    pub forgotten: HashMap<SessionId, StoredName>,
    /// At most one for each session, which bounds the queue.
    pub puts: HashMap<SessionId, Put>,
    pub admin: Vec<AdminWrite>,
    /// The tenants whose accounts are to be written, by name.
    pub accounts: HashMap<String, Arc<Tenant>>,
    /// Tenants whose files are to be removed, each with who waits for that.
    pub erased: Vec<(Arc<Tenant>, Written)>,
}

impl Changes {
    pub fn add_account(&mut self, tenant: &Arc<Tenant>) {
        self.accounts.insert(tenant.name().into(), tenant.clone());
    }

    pub fn is_empty(&self) -> bool {
        self.forgotten.is_empty()
            && self.puts.is_empty()
            && self.admin.is_empty()
            && self.accounts.is_empty()
    }
}

pub(super) struct Read {
    pub session: SessionId,
    pub name: StoredName,
    pub reply: oneshot::Sender<Result<Result<StoredVersion, Error>, Error>>,
}

/// Resolves once a change is on the disk.
pub(crate) type Receipt = std::pin::Pin<Box<dyn Future<Output = Result<(), Error>> + Send + Sync>>;

/// What the writer thread is asked for.
#[derive(Default)]
pub(crate) struct Queue {
    pub(super) pending: Mutex<Pending>,
    pub(super) has_news: Condvar,
    pub(super) failure: Mutex<Option<Error>>,
}

#[derive(Default)]
pub(super) struct Pending {
    pub changes: Changes,
    pub waiters: Vec<oneshot::Sender<Result<(), Error>>>,
    pub reads: Vec<Read>,
    pub is_due: bool,
    pub is_closed: bool,
}

impl Queue {
    fn post(&self, post: impl FnOnce(&mut Pending)) {
        let mut pending = self.pending.lock();
        if !pending.is_closed {
            post(&mut pending);
            pending.is_due = true;
            self.has_news.notify_one();
        }
    }
}

impl SessionStore for Queue {
    fn write_ahead(
        &self,
        session: SessionId,
        name: StoredName,
        change: AdminChange,
        done: Written,
    ) {
        let write = AdminWrite {
            session,
            name,
            change,
            done,
        };
        self.post(|pending| pending.changes.admin.push(write));
    }

    fn forget(&self, session: SessionId, name: StoredName) {
        self.post(|pending| {
            pending.changes.puts.remove(&session);
            pending.changes.forgotten.insert(session, name);
        });
    }

    fn erase_tenant(&self, tenant: Arc<Tenant>, done: Written) {
        self.post(|pending| {
            pending.changes.add_account(&tenant);
            pending.changes.erased.push((tenant, done));
        });
    }

    fn failure(&self) -> Option<String> {
        // The path is the operator's to know, and health checks need no key.
        self.failure.lock().as_ref().map(|failure| match failure {
            Error::Storage { cause, .. } => cause.clone(),
            other => other.to_string(),
        })
    }
}

/// An open state folder, which no other runtime can open meanwhile.
pub(crate) struct StateFolder {
    queue: Arc<Queue>,
    writer: Mutex<Option<JoinHandle<()>>>,
    loading: [tokio::sync::Mutex<()>; LOADING_LOCKS],
}

impl StateFolder {
    /// Also gives the sessions that it holds, and fills in their tenants' accounts.
    #[cfg(feature = "state")]
    pub fn open(
        folder: &Path,
        destination: &Destination,
        tenants: Arc<Tenants>,
    ) -> Result<(Self, Vec<StoredSession>), Error> {
        let (database, sessions) = super::database::Database::open(folder, destination, tenants)?;
        let queue = Arc::<Queue>::default();
        let served = queue.clone();
        let thread = std::thread::Builder::new().name("actorlm-state".into());
        let writer = thread.spawn(move || super::writer::run(&served, database));
        let writer =
            writer.map_err(|cause| problem(folder, format!("cannot start a thread: {cause}")))?;
        let state = Self {
            queue,
            writer: Mutex::new(Some(writer)),
            loading: Default::default(),
        };
        Ok((state, sessions))
    }

    #[cfg(not(feature = "state"))]
    pub fn open(
        folder: &Path,
        _: &Destination,
        _: Arc<Tenants>,
    ) -> Result<(Self, Vec<StoredSession>), Error> {
        Err(problem(
            folder,
            "state folders are not compiled in; build with the `state` feature",
        ))
    }

    /// The folder as the supervisor uses it.
    pub fn queue(&self) -> Arc<Queue> {
        self.queue.clone()
    }

    /// Queues a labelled session as it is now. The caller holds its claim.
    pub fn put(
        &self,
        session: &SessionHandle,
        conversation: Conversation,
        stored: StoredCopy,
    ) -> Receipt {
        let put = Put {
            name: StoredName {
                tenant: session.tenant().clone(),
                label: session
                    .label()
                    .expect("only labelled sessions are stored")
                    .into(),
            },
            set_size: Box::new(session.stored_size_setter()),
            is_evictable: session.is_evictable(),
            policy: session.policy(),
            contents: SessionContents {
                conversation,
                tokens: session.history(),
                images: session.images(),
            },
            stored,
        };
        self.write(|pending| {
            // Under the lock, so that a close is either seen here or queued later.
            if !matches!(session.check_open(), Err(Error::Closed)) {
                pending.changes.puts.insert(session.id(), put);
            }
            if session.tenant().is_accounted() {
                pending.changes.add_account(session.tenant());
            }
        })
    }

    /// Queues a tenant's account. What it holds when it is written is never older than what it holds now.
    pub fn put_usage(&self, tenant: &Arc<Tenant>) -> Receipt {
        self.write(|pending| pending.changes.add_account(tenant))
    }

    fn write(&self, change: impl FnOnce(&mut Pending)) -> Receipt {
        let (waiter, written) = oneshot::channel();
        self.queue.post(|pending| {
            change(pending);
            pending.waiters.push(waiter);
        });
        Box::pin(async { written.await.unwrap_or(Err(Error::ShutDown)) })
    }

    /// Keeps others from loading a session until the guard is dropped.
    pub async fn lock_for_loading(&self, session: SessionId) -> tokio::sync::MutexGuard<'_, ()> {
        self.loading[u64::from(session) as usize % LOADING_LOCKS]
            .lock()
            .await
    }

    /// Reads a session. The inner error says that it is damaged or gone, and is to be closed.
    pub async fn read(
        &self,
        session: SessionId,
        name: StoredName,
    ) -> Result<Result<StoredVersion, Error>, Error> {
        let (reply, replied) = oneshot::channel();
        self.queue.post(|pending| {
            pending.reads.push(Read {
                session,
                name,
                reply,
            })
        });
        replied.await.unwrap_or(Err(Error::ShutDown))
    }

    /// Writes what is waiting, and lets go of the folder.
    pub fn close(&self) {
        self.queue.post(|pending| pending.is_closed = true);
        let mut writer = self.writer.lock();
        writer.take().map(JoinHandle::join);
    }
}

impl Drop for StateFolder {
    fn drop(&mut self) {
        self.close();
    }
}
