//! Keeps labelled sessions in a state folder. One thread writes all waiting changes in one
//! transaction, so many sessions share each wait for the disk.

#![cfg_attr(not(feature = "state"), allow(dead_code))]

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;
use std::thread::JoinHandle;

use actorlm_actors::{Observer, SessionHandle};
use parking_lot::{Condvar, Mutex};
use tokio::sync::oneshot;

use super::problem;
use crate::conversation::Conversation;
use crate::{Error, Event, Policy, SessionId};

/// All that is kept of one session.
pub(crate) struct Stored {
    pub conversation: Conversation,
    pub tokens: Vec<u32>,
    pub policy: Policy,
}

pub(super) enum Change {
    Put(Stored),
    SetPolicy(Policy),
    Delete,
}

/// At most one for each label, which bounds the queue.
pub(super) type Changes = HashMap<String, Change>;

/// Resolves once the changes before it are on the disk.
pub(crate) type Receipt = std::pin::Pin<Box<dyn Future<Output = Result<(), Error>> + Send + Sync>>;

#[derive(Default)]
struct Queue {
    pending: Mutex<Pending>,
    has_news: Condvar,
}

#[derive(Default)]
struct Pending {
    labels: HashMap<SessionId, String>,
    changes: Changes,
    waiters: Vec<oneshot::Sender<Result<(), Error>>>,
    is_due: bool,
    is_closed: bool,
}

impl Pending {
    fn add(&mut self, label: String, change: Change) {
        match (self.changes.get_mut(&label), change) {
            (Some(Change::Put(stored)), Change::SetPolicy(policy)) => stored.policy = policy,
            (Some(Change::Delete), Change::SetPolicy(_)) => {}
            (_, change) => drop(self.changes.insert(label, change)),
        }
    }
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

    fn serve(&self, mut write: impl FnMut(&Changes) -> Result<(), Error>) {
        loop {
            let mut pending = self.pending.lock();
            self.has_news
                .wait_while(&mut pending, |pending| !pending.is_due);
            let (changes, waiters) = (
                std::mem::take(&mut pending.changes),
                std::mem::take(&mut pending.waiters),
            );
            let is_last = pending.is_closed;
            pending.is_due = false;
            drop(pending);

            let outcome = if changes.is_empty() {
                Ok(())
            } else {
                write(&changes)
            };
            if let Err(failure) = &outcome {
                tracing::error!(%failure, "sessions could not be stored");
                // They go out with the next change, unless that replaces them.
                let mut pending = self.pending.lock();
                let newer = std::mem::replace(&mut pending.changes, changes);
                newer
                    .into_iter()
                    .for_each(|(label, change)| pending.add(label, change));
            }
            waiters
                .into_iter()
                .for_each(|waiter| drop(waiter.send(outcome.clone())));
            if is_last {
                return;
            }
        }
    }
}

/// An open state folder, which no other runtime can open meanwhile.
pub(crate) struct StateFolder {
    queue: Arc<Queue>,
    writer: Mutex<Option<JoinHandle<()>>>,
}

impl StateFolder {
    /// Also gives the sessions that it holds, by label.
    #[cfg(feature = "state")]
    pub fn open(folder: &Path, model: &str) -> Result<(Self, Vec<(String, Stored)>), Error> {
        let mut database = super::database::Database::open(folder, model)?;
        let (sessions, queue) = (database.sessions()?, Arc::<Queue>::default());
        let serving = queue.clone();
        let thread = std::thread::Builder::new().name("actorlm-state".into());
        let writer = thread.spawn(move || serving.serve(|changes| database.write(changes)));
        let writer =
            writer.map_err(|cause| problem(folder, format!("cannot start a thread: {cause}")))?;
        Ok((
            Self {
                queue,
                writer: Mutex::new(Some(writer)),
            },
            sessions,
        ))
    }

    #[cfg(not(feature = "state"))]
    pub fn open(folder: &Path, _: &str) -> Result<(Self, Vec<(String, Stored)>), Error> {
        Err(problem(
            folder,
            "state folders are not compiled in; build with the `state` feature",
        ))
    }

    /// Follows closes and changes of policy, which admin messages can cause.
    pub fn observer(&self) -> Observer {
        let queue = self.queue.clone();
        Box::new(move |event| {
            let (session, change) = match event {
                Event::Closed { session, .. } => (session, Change::Delete),
                Event::PolicyChanged { session, policy } => (session, Change::SetPolicy(*policy)),
                _ => return,
            };
            queue.post(|pending| {
                let label = match change {
                    Change::Delete => pending.labels.remove(session),
                    _ => pending.labels.get(session).cloned(),
                };
                label
                    .into_iter()
                    .zip([change])
                    .for_each(|(label, change)| pending.add(label, change));
            });
        })
    }

    /// Ties a session to what the folder already holds under its label.
    pub fn adopt(&self, session: SessionId, label: String) {
        self.queue.pending.lock().labels.insert(session, label);
    }

    /// Queues a labelled session as it is now. The caller holds its claim.
    pub fn put(&self, session: &SessionHandle, label: &str, conversation: Conversation) {
        let tokens = session.history();
        self.queue.post(|pending| {
            // Under the lock, so that a close or a new policy is either seen here or queued later.
            if !matches!(session.check_open(), Err(Error::Closed)) {
                pending.labels.insert(session.id(), label.into());
                pending.add(
                    label.into(),
                    Change::Put(Stored {
                        conversation,
                        tokens,
                        policy: session.policy(),
                    }),
                );
            }
        });
    }

    pub fn flush(&self) -> Receipt {
        let (waiter, written) = oneshot::channel();
        self.queue.post(|pending| pending.waiters.push(waiter));
        Box::pin(async { written.await.unwrap_or(Err(Error::ShutDown)) })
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
