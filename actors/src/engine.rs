//! Starts the step thread and the supervisor, and keeps them for as long as any handle lives.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use actorlm_backends::{self as backends, Backend, Capacity, Dispatch};
use ractor::{Actor, ActorRef, ActorStatus};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, oneshot, watch};

use crate::session::Limits;
use crate::step::{Link, StepThread, Totals};
use crate::supervisor::{Arguments, Message, Supervisor};
use crate::ticket::TicketId;
use crate::{Error, SessionHandle, Stats};

/// ractor's mailboxes are unbounded, so callers queue for one of this many places in each.
const MAILBOX_CALLS: usize = 32;

/// How an [`Engine`] schedules.
#[derive(Debug, Clone, Copy)]
pub struct Settings {
    /// How steps reach the device.
    pub dispatch: Dispatch,
    /// Spawning is refused past this.
    pub max_sessions: usize,
}

/// A handle on the supervisor and the step thread. They stop when it, its clones and all of its
/// sessions are dropped.
#[derive(Clone)]
pub struct Engine(Arc<Shared>);

pub(crate) struct Shared {
    pub supervisor: Mailbox<Message>,
    limits: Limits,
    tickets: AtomicU64,
    /// Closed when the step thread has freed the device.
    step_thread: watch::Receiver<()>,
}

impl Drop for Shared {
    fn drop(&mut self) {
        self.supervisor.actor.stop(None);
    }
}

impl Shared {
    pub fn next_ticket(&self) -> TicketId {
        TicketId(self.tickets.fetch_add(1, Ordering::Relaxed))
    }

    /// Why a session does not answer.
    pub fn silence(&self) -> Error {
        match self.supervisor.actor.get_status() {
            ActorStatus::Draining | ActorStatus::Stopping | ActorStatus::Stopped => Error::ShutDown,
            _ => Error::Closed,
        }
    }
}

impl Engine {
    /// Starts the step thread, which calls `open` and keeps the back end, then the supervisor.
    pub async fn start(
        settings: Settings,
        open: impl FnOnce() -> Result<Box<dyn Backend>, backends::Error> + Send + 'static,
    ) -> Result<Self, Error> {
        let (opened, capacity) = oneshot::channel::<Result<Capacity, backends::Error>>();
        let (linked, link) = oneshot::channel();
        let (alive, step_thread) = watch::channel(());
        let run = move || {
            let _alive = alive;
            match open() {
                Err(failure) => drop(opened.send(Err(failure))),
                Ok(backend) => {
                    let _ = opened.send(Ok(backend.capacity().clone()));
                    if let Ok(link) = link.blocking_recv() {
                        StepThread::run(backend, link);
                    }
                }
            }
        };
        let failed = |cause: String| backends::Error::DeviceFailed(cause);
        let thread = std::thread::Builder::new()
            .name("actorlm-step".into())
            .spawn(run);
        thread.map_err(|cause| failed(format!("cannot start the step thread: {cause}")))?;
        let capacity = capacity
            .await
            .map_err(|_| failed("loading the model panicked".into()))??;

        let Settings {
            dispatch,
            max_sessions,
        } = settings;
        let (limits, totals) = (Limits::new(&capacity), Arc::<Totals>::default());
        let (admit, admitted) = std::sync::mpsc::channel();
        let arguments = Arguments {
            capacity,
            dispatch,
            max_sessions,
            step_thread: admit,
            totals: totals.clone(),
        };
        let (supervisor, _) = Actor::spawn(None, Supervisor, arguments)
            .await
            .map_err(|_| Error::ShutDown)?;
        let _ = linked.send(Link {
            admitted,
            supervisor: supervisor.clone(),
            totals,
            dispatch,
        });
        let (supervisor, tickets) = (Mailbox::new(supervisor), AtomicU64::new(0));
        Ok(Self(Arc::new(Shared {
            supervisor,
            limits,
            tickets,
            step_thread,
        })))
    }

    /// Token ids are below this.
    pub fn vocab_size(&self) -> usize {
        self.0.limits.vocab_size
    }

    /// The longest history that the context allows.
    pub fn max_context(&self) -> usize {
        self.0.limits.max_context
    }

    /// Spawns an empty session.
    pub async fn spawn(&self) -> Result<SessionHandle, Error> {
        let spawn = |answer| Message::Spawn(self.0.clone(), answer);
        self.0.supervisor.ask(spawn).await.ok_or(Error::ShutDown)?
    }

    /// Asks the supervisor how things stand.
    pub async fn stats(&self) -> Result<Stats, Error> {
        self.0
            .supervisor
            .ask(Message::Stats)
            .await
            .ok_or(Error::ShutDown)
    }

    /// Ends every session, and waits until the device's memory is free.
    pub async fn shutdown(&self) {
        self.0.supervisor.actor.stop(None);
        let _ = self.0.step_thread.clone().changed().await;
    }
}

/// An actor, with a bound on the calls that can wait in its mailbox.
pub(crate) struct Mailbox<M> {
    pub actor: ActorRef<M>,
    places: Arc<Semaphore>,
}

/// Where the answer to a call goes. It holds the call's place even if the caller has given up.
pub(crate) struct Answer<T> {
    to: oneshot::Sender<T>,
    _place: OwnedSemaphorePermit,
}

impl<T> Answer<T> {
    pub fn send(self, value: T) {
        let _ = self.to.send(value);
    }
}

impl<M: ractor::Message> Mailbox<M> {
    pub fn new(actor: ActorRef<M>) -> Self {
        Self {
            actor,
            places: Arc::new(Semaphore::new(MAILBOX_CALLS)),
        }
    }

    /// `None` if the actor stopped before it answered.
    pub async fn ask<T>(&self, message: impl FnOnce(Answer<T>) -> M) -> Option<T> {
        let place = self.places.clone().acquire_owned().await.ok()?;
        let (to, answer) = oneshot::channel();
        self.actor
            .cast(message(Answer { to, _place: place }))
            .ok()?;
        answer.await.ok()
    }

    /// For messages whose number something else bounds. An actor that has stopped needs none.
    pub fn tell(&self, message: M) {
        let _ = self.actor.cast(message);
    }
}
