//! Starts the step thread and the supervisor, and keeps them for as long as any handle lives.

use std::any::Any;
use std::sync::Arc;
use std::time::Duration;

use actorlm_backends::{self as backends, Backend, Capacity, Dispatch};
use ractor::{Actor, ActorCell, ActorRef, ActorStatus, DerivedActorRef};
use tokio::sync::{oneshot, watch};

use crate::board::Board;
use crate::dispatching::Dispatching;
use crate::faults::{Armed, Faulty};
use crate::mailbox::Places;
use crate::session::Limits;
use crate::step::{Link, StepThread};
use crate::supervisor::{Arguments, Birth, LoadRequest, Message, Supervisor};
use crate::{
    AdminMessage, Claim, Drafting, Error, MemoryBudget, ReplyTo, Seed, SessionHandle, SessionId,
    SessionStore, StoredSession,
};

/// How an [`Engine`] schedules.
pub struct Settings {
    /// Why the back end's device was chosen, for the log and the stats.
    pub device_reason: String,
    /// How steps reach the device; by default as suits it.
    pub dispatch: Option<Dispatch>,
    /// The most sessions in memory.
    pub max_sessions: usize,
    /// Whether sessions that begin alike share pages.
    pub prefix_sharing: bool,
    /// When an idle session is parked. By default that is after a minute, but never where the
    /// device's memory is the host's own.
    pub park_after: Option<Duration>,
    /// When an idle session is closed; by default never.
    pub expire_after: Option<Duration>,
    /// Whether [`AdminMessage::Inject`] is obeyed.
    pub allow_faults: bool,
    /// The actor to link the supervisor under.
    pub parent: Option<ActorCell>,
    /// Where labelled sessions are kept, if anywhere.
    pub store: Option<Arc<dyn SessionStore>>,
    /// The sessions that it holds at the start.
    pub stored_sessions: Vec<StoredSession>,
    /// What the layer above charges histories to, for the stats.
    pub history_budget: Arc<MemoryBudget>,
}

/// The session that has a label.
pub enum Found {
    /// It is in memory.
    Loaded(SessionHandle),
    /// It is only in the store. Read it, and give it to [`Engine::load`].
    Stored(SessionId),
}

/// A handle on the supervisor and the step thread. They stop when it, its clones and all handles on
/// its sessions are dropped.
#[derive(Clone)]
pub struct Engine(Arc<Shared>);

pub(crate) struct Shared {
    supervisor: ActorRef<Message>,
    places: Places,
    pub board: Arc<Board>,
    kv_format: String,
    /// Closed when the step thread has freed the device.
    step_thread: watch::Receiver<()>,
}

impl Drop for Shared {
    fn drop(&mut self) {
        self.supervisor.stop(None);
    }
}

impl Shared {
    /// For messages whose number something else bounds. A supervisor that has stopped needs none.
    pub fn tell(&self, message: Message) {
        let _ = self.supervisor.cast(message);
    }

    pub fn check_running(&self) -> Result<(), Error> {
        match self.supervisor.get_status() {
            ActorStatus::Draining | ActorStatus::Stopping | ActorStatus::Stopped => {
                Err(Error::ShutDown)
            }
            _ => Ok(()),
        }
    }

    pub async fn admin<T>(
        &self,
        message: impl FnOnce(ReplyTo<T>) -> AdminMessage,
    ) -> Result<T, Error> {
        let place = self.places.take().await;
        let (reply, replied) = oneshot::channel();
        self.tell(Message::Admin(message(reply.into()), Some(place)));
        replied.await.unwrap_or(Err(Error::ShutDown))
    }
}

impl Engine {
    /// Starts the step thread, which calls `open` and keeps the back end and the drafter, then the supervisor.
    pub async fn start(
        settings: Settings,
        open: impl FnOnce() -> Result<(Box<dyn Backend>, Drafting), backends::Error> + Send + 'static,
    ) -> Result<Self, Error> {
        let (opened, capacity) = oneshot::channel::<Result<Capacity, backends::Error>>();
        let (linked, link) = oneshot::channel();
        let (alive, step_thread) = watch::channel(());
        let armed = settings.allow_faults.then(Armed::default);
        let for_backend = armed.clone();
        let run = move || {
            let _alive = alive;
            match open() {
                Err(failure) => drop(opened.send(Err(failure))),
                Ok((mut backend, drafting)) => {
                    if let Some(armed) = for_backend {
                        backend = Box::new(Faulty::new(backend, armed));
                    }
                    let _ = opened.send(Ok(backend.capacity().clone()));
                    if let Ok(link) = link.blocking_recv() {
                        StepThread::run(backend, drafting, link);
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

        let board = Arc::new(Board::new(Limits::new(&capacity)));
        let dispatching = Dispatching::at_start(settings.dispatch, &capacity);
        tracing::info!(
            target: "actorlm::start",
            "running on {}, because {}; {} dispatch, because {}",
            capacity.device, settings.device_reason, dispatching.mode, dispatching.reason
        );
        let dispatch = dispatching.mode;
        let parent = settings.parent.clone();
        let kv_format = capacity.kv_format.clone();
        let (command, commands) = std::sync::mpsc::channel();
        let arguments = Arguments {
            capacity,
            settings,
            armed,
            dispatching,
            board: board.clone(),
            step_thread: command,
            device_freed: step_thread.clone(),
        };
        let spawned = match parent {
            Some(parent) => Actor::spawn_linked(None, Supervisor, arguments, parent).await,
            None => Actor::spawn(None, Supervisor, arguments).await,
        };
        let (supervisor, _) = spawned.map_err(|_| Error::ShutDown)?;
        let _ = linked.send(Link {
            commands,
            supervisor: supervisor.clone(),
            board: board.clone(),
            dispatch,
        });
        Ok(Self(Arc::new(Shared {
            supervisor,
            places: Places::new(),
            board,
            kv_format,
            step_thread,
        })))
    }

    /// Token ids are below this.
    pub fn vocab_size(&self) -> usize {
        self.0.board.limits.vocab_size
    }

    /// The longest history that the context allows.
    pub fn max_context(&self) -> usize {
        self.0.board.limits.max_context
    }

    /// Checks that a history of `len` tokens fits the context and the KV budget.
    pub fn check_len(&self, len: usize) -> Result<(), Error> {
        self.0.board.limits.check_len(len)
    }

    /// Checks that every token is in the vocabulary.
    pub fn check_tokens(&self, tokens: &[u32]) -> Result<(), Error> {
        self.0.board.limits.check_tokens(tokens.iter().copied())
    }

    /// Engines with the same format give a model's KV the same bytes.
    pub fn kv_format(&self) -> &str {
        &self.0.kv_format
    }

    /// The size of the saved KV of `tokens` positions.
    pub fn saved_kv_bytes(&self, tokens: usize) -> usize {
        self.0.board.limits.saved_bytes(tokens)
    }

    /// Spawns a session, which is closed again if the claim is dropped before it is established.
    pub async fn spawn(&self, seed: Seed) -> Result<Claim, Error> {
        seed.check(&self.0.board.limits)?;
        let (answer, answered) = self.0.places.call().await;
        let engine = self.0.clone();
        self.0.tell(Message::Spawn(Box::new(Birth {
            seed,
            cache: None,
            engine,
            answer,
        })));
        answered.await.unwrap_or(Err(Error::ShutDown))
    }

    /// The open session with this label.
    pub async fn find(&self, label: String) -> Result<Found, Error> {
        let (answer, answered) = self.0.places.call().await;
        self.0.tell(Message::Find(label, self.0.clone(), answer));
        answered.await.unwrap_or(Err(Error::ShutDown))
    }

    /// Brings a stored session into memory. Two loads of one session must not overlap.
    pub async fn load(
        &self,
        id: SessionId,
        tokens: Vec<u32>,
        attachment: Arc<dyn Any + Send + Sync>,
    ) -> Result<SessionHandle, Error> {
        self.check_tokens(&tokens)?;
        let (answer, answered) = self.0.places.call().await;
        self.0.tell(Message::Load(Box::new(LoadRequest {
            id,
            tokens,
            attachment,
            engine: self.0.clone(),
            answer,
        })));
        answered.await.unwrap_or(Err(Error::ShutDown))
    }

    /// Closes the least recently used evictable session, or else unloads a stored one. Says whether
    /// there was any.
    pub async fn free_memory(&self) -> Result<bool, Error> {
        let (answer, answered) = self.0.places.call().await;
        self.0.tell(Message::FreeMemory(answer));
        answered.await.map_err(|_| Error::ShutDown)
    }

    /// Sends the supervisor a message, and waits for its answer.
    pub async fn admin<T>(
        &self,
        message: impl FnOnce(ReplyTo<T>) -> AdminMessage,
    ) -> Result<T, Error> {
        self.0.admin(message).await
    }

    /// The supervisor, as an actor that takes admin messages.
    pub fn supervisor(&self) -> DerivedActorRef<AdminMessage> {
        self.0.supervisor.get_derived()
    }

    /// Ends every session, and waits until the device's memory is free.
    pub async fn shutdown(&self) {
        self.0.supervisor.stop(None);
        let _ = self.0.step_thread.clone().changed().await;
    }
}
