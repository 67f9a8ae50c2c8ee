//! Starts the step thread and the supervisor, and keeps them for as long as any handle lives.

use std::sync::Arc;

use actorlm_backends::{self as backends, Backend, Capacity};
use ractor::{Actor, DerivedActorRef};
use tokio::sync::{oneshot, watch};

use crate::faults::{ArmedFaults, FaultyBackend};
use crate::images::EncoderPool;
use crate::limits::Limits;
use crate::protocol::{
    Attachment, EngineLink, LoadRequest, Lookup, Permits, SpawnRequest, SupervisorMessage,
};
use crate::shared::SharedState;
use crate::step::{StepLink, StepThread};
use crate::supervisor::{Arguments, DispatchChoice, Supervisor};
use crate::{
    AdminMessage, Claim, Drafting, Error, ImageSpan, ReplyTo, SessionHandle, SessionId,
    SessionInit, Settings, StoredName, Tenants,
};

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
pub struct Engine(Arc<EngineLink>);

impl Engine {
    /// Starts the step thread, which calls `open` and keeps the back end and the drafter, then the supervisor.
    pub async fn start(
        settings: Settings,
        open: impl FnOnce() -> Result<(Box<dyn Backend>, Drafting), backends::Error> + Send + 'static,
    ) -> Result<Self, Error> {
        let (opened, capacity) = oneshot::channel::<Result<Capacity, backends::Error>>();
        let (linked, link) = oneshot::channel();
        let (alive, step_thread) = watch::channel(());
        let armed = settings.allow_faults.then(ArmedFaults::default);
        let for_backend = armed.clone();
        let encoders = EncoderPool::new(settings.vision.clone());
        let to_stop = encoders.clone();
        let run = move || {
            let _alive = alive;
            match open() {
                Err(failure) => drop(opened.send(Err(failure))),
                Ok((mut backend, drafting)) => {
                    if let Some(armed) = for_backend {
                        backend = Box::new(FaultyBackend::new(backend, armed));
                    }
                    let _ = opened.send(Ok(backend.capacity().clone()));
                    if let Ok(link) = link.blocking_recv() {
                        StepThread::run(backend, drafting, link);
                        to_stop.stop();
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

        let shared = Arc::new(SharedState::new(Limits::new(&capacity), encoders));
        let dispatch_choice = DispatchChoice::at_start(settings.dispatch, &capacity);
        tracing::info!(
            target: "actorlm::start",
            "running on {}, because {}; {} dispatch, because {}",
            capacity.device, settings.device_reason, dispatch_choice.mode, dispatch_choice.reason
        );
        let dispatch = dispatch_choice.mode;
        let parent = settings.parent.clone();
        let tenants = settings.tenants.clone();
        let kv_format = capacity.kv_format.clone();
        let (command, commands) = std::sync::mpsc::channel();
        let arguments = Arguments {
            capacity,
            settings,
            armed,
            dispatch_choice,
            shared: shared.clone(),
            step_thread: command,
            device_freed: step_thread.clone(),
        };
        let spawned = match parent {
            Some(parent) => Actor::spawn_linked(None, Supervisor, arguments, parent).await,
            None => Actor::spawn(None, Supervisor, arguments).await,
        };
        let (supervisor, _) = spawned.map_err(|_| Error::ShutDown)?;
        let _ = linked.send(StepLink {
            commands,
            supervisor: supervisor.clone(),
            shared: shared.clone(),
            dispatch,
        });
        Ok(Self(Arc::new(EngineLink {
            supervisor,
            permits: Permits::new(),
            shared,
            tenants,
            kv_format,
            step_thread,
        })))
    }

    /// Its tenants.
    pub fn tenants(&self) -> &Tenants {
        &self.0.tenants
    }

    /// Token ids are below this.
    pub fn vocab_size(&self) -> usize {
        self.0.shared.limits.vocab_size
    }

    /// The longest history that the context allows.
    pub fn max_context(&self) -> usize {
        self.0.shared.limits.max_context
    }

    /// The longest history that the KV budget allows too.
    pub fn max_history(&self) -> usize {
        self.0.shared.limits.max_history
    }

    /// Checks that a history of `len` tokens fits the context and the KV budget.
    pub fn check_len(&self, len: usize) -> Result<(), Error> {
        self.0.shared.limits.check_len(len)
    }

    /// Checks that every token is in the vocabulary.
    pub fn check_tokens(&self, tokens: &[u32]) -> Result<(), Error> {
        self.0.shared.limits.check_tokens(tokens.iter().copied())
    }

    /// Engines with the same format give a model's KV the same bytes.
    pub fn kv_format(&self) -> &str {
        &self.0.kv_format
    }

    /// The size of the saved KV of `tokens` positions.
    pub fn saved_kv_bytes(&self, tokens: usize) -> usize {
        self.0.shared.limits.saved_bytes(tokens)
    }

    /// Spawns a session, which is closed again if the claim is dropped before it is established.
    pub async fn spawn(&self, init: SessionInit) -> Result<Claim, Error> {
        init.check(&self.0.shared.limits)?;
        let (answer, answered) = self.0.permits.call().await;
        let engine = self.0.clone();
        self.0.tell(SupervisorMessage::Spawn(Box::new(SpawnRequest {
            init,
            cache: None,
            engine,
            answer,
        })));
        answered
            .await
            .unwrap_or(Err(Error::ShutDown))
            .map(Claim::of_new_session)
    }

    /// A tenant's open session with this label.
    pub async fn find(&self, name: StoredName) -> Result<Found, Error> {
        let (answer, answered) = self.0.permits.call().await;
        self.0
            .tell(SupervisorMessage::Find(name, self.0.clone(), answer));
        Ok(match answered.await.unwrap_or(Err(Error::ShutDown))? {
            Lookup::Loaded(session) => Found::Loaded(SessionHandle::new(session)),
            Lookup::Stored(id) => Found::Stored(id),
        })
    }

    /// Brings a stored session into memory. Two loads of one session must not overlap.
    pub async fn load(
        &self,
        id: SessionId,
        tokens: Vec<u32>,
        images: Vec<ImageSpan>,
        cache_salt: crate::CacheSalt,
        attachment: Attachment,
    ) -> Result<SessionHandle, Error> {
        self.check_tokens(&tokens)?;
        ImageSpan::check_all(&images, tokens.len())?;
        let (answer, answered) = self.0.permits.call().await;
        self.0.tell(SupervisorMessage::Load(Box::new(LoadRequest {
            id,
            tokens,
            images,
            cache_salt,
            attachment,
            engine: self.0.clone(),
            answer,
        })));
        answered
            .await
            .unwrap_or(Err(Error::ShutDown))
            .map(SessionHandle::new)
    }

    /// Closes the least recently used evictable session, or else unloads a stored one. Says whether
    /// there was any.
    pub async fn free_memory(&self) -> Result<bool, Error> {
        let (answer, answered) = self.0.permits.call().await;
        self.0.tell(SupervisorMessage::FreeMemory(answer));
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
