//! The part of a session that outlives its actor: its names, its log and its policy.

use std::any::Any;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use parking_lot::Mutex;
use ractor::{ActorRef, MessagingErr};
use tokio::sync::{RwLock, watch};

use super::{Permits, SessionMessage, TokenLog};
use crate::limits::Limits;
use crate::memory::{CacheGauge, CacheSalt, Tier};
use crate::policy::SchedulingState;
use crate::{Activity, Error, ImageSpan, Policy, SessionId, SessionInfo, StoredName, Tenant};

const MAX_LABEL_BYTES: usize = 256;

/// Whatever the layer above keeps with a session.
pub(crate) type Attachment = Arc<dyn Any + Send + Sync>;

/// What a session begins with.
pub struct SessionInit {
    /// The tenant that it belongs to.
    pub tenant: Arc<Tenant>,
    /// A name that is unique among that tenant's open sessions.
    pub label: Option<String>,
    /// Whether a labelled session may be closed to make room, while it has no handle.
    pub is_evictable: bool,
    /// Its history.
    pub tokens: Vec<u32>,
    /// The images in that.
    pub images: Vec<ImageSpan>,
    /// Its share and limits.
    pub policy: Policy,
    /// Only sessions with the same tenant and salt share pages.
    pub cache_salt: CacheSalt,
    /// Whatever the layer above keeps with the session.
    pub attachment: Attachment,
}

impl SessionInit {
    pub(crate) fn check(&self, limits: &Limits) -> Result<(), Error> {
        if let Some(label) = &self.label {
            if !(1..=MAX_LABEL_BYTES).contains(&label.len()) {
                let allowed = format!("from 1 to {MAX_LABEL_BYTES} bytes");
                return Err(Error::invalid(
                    "the length of a label",
                    label.len(),
                    allowed,
                ));
            } else if label.contains(char::is_control) {
                return Err(Error::invalid(
                    "the label",
                    label,
                    "free of control characters",
                ));
            }
        }
        self.policy.check()?;
        ImageSpan::check_all(&self.images, self.tokens.len())?;
        limits.check_tokens(self.tokens.iter().copied())
    }
}

enum ActorState {
    Running(ActorRef<SessionMessage>, Arc<CacheGauge>),
    Restarting,
    /// Closed, or shut down with its runtime.
    Ended(Error),
}

pub(crate) struct SessionRecord {
    pub id: SessionId,
    pub tenant: Arc<Tenant>,
    pub label: Option<String>,
    pub is_evictable: bool,
    /// How many handles, apart from their clones, refer to it.
    pub handles: AtomicUsize,
    pub cache_salt: CacheSalt,
    pub attachment: Attachment,
    pub span: tracing::Span,
    pub log: Mutex<TokenLog>,
    pub scheduling: Mutex<SchedulingState>,
    /// An operation holds this for writing, and a fork for reading.
    pub claim: Arc<RwLock<()>>,
    pub permits: Permits,
    actor_state: watch::Sender<ActorState>,
    /// What it takes in the store, as its tenant is charged. It is `None` once the session has left memory.
    stored_bytes: Mutex<Option<u64>>,
}

impl SessionRecord {
    pub fn new(id: SessionId, init: SessionInit, stored_bytes: u64) -> Self {
        let SessionInit {
            tenant,
            label,
            is_evictable,
            tokens,
            images,
            policy,
            cache_salt,
            attachment,
        } = init;
        Self {
            span: tracing::info_span!(parent: None, "session", %id, label),
            id,
            tenant,
            label,
            is_evictable,
            handles: AtomicUsize::new(0),
            cache_salt,
            attachment,
            log: Mutex::new(TokenLog::new(tokens, images)),
            scheduling: Mutex::new(SchedulingState {
                policy,
                ..SchedulingState::default()
            }),
            claim: Arc::default(),
            permits: Permits::new(),
            actor_state: watch::Sender::new(ActorState::Restarting),
            stored_bytes: Mutex::new(Some(stored_bytes)),
        }
    }

    pub fn stored_name(&self) -> Option<StoredName> {
        Some(StoredName {
            tenant: self.tenant.clone(),
            label: self.label.clone()?,
        })
    }

    pub fn set_stored_bytes(&self, bytes: u64) {
        if let Some(charged) = &mut *self.stored_bytes.lock() {
            self.tenant
                .resize_stored_session(self.is_evictable, *charged, bytes);
            *charged = bytes;
        }
    }

    /// Returns what its tenant is charged for it, and ignores any later change.
    pub fn take_stored_bytes(&self) -> u64 {
        self.stored_bytes.lock().take().unwrap_or(0)
    }

    pub fn has_handles(&self) -> bool {
        self.handles.load(Ordering::Acquire) > 0
    }

    pub fn policy(&self) -> Policy {
        self.scheduling.lock().policy
    }

    /// A session that has ended stays so. Returns whether it was still open.
    fn set_actor_state(&self, next: ActorState) -> bool {
        self.actor_state.send_if_modified(|actor_state| {
            let is_open = !matches!(actor_state, ActorState::Ended(_));
            if is_open {
                *actor_state = next;
            }
            is_open
        })
    }

    pub fn set_actor(&self, actor: ActorRef<SessionMessage>, gauge: Arc<CacheGauge>) {
        self.set_actor_state(ActorState::Running(actor, gauge));
    }

    pub fn await_restart(&self) {
        self.set_actor_state(ActorState::Restarting);
    }

    pub fn end(&self, reason: Error) {
        self.set_actor_state(ActorState::Ended(reason));
    }

    pub fn check_open(&self) -> Result<(), Error> {
        match &*self.actor_state.borrow() {
            ActorState::Ended(reason) => Err(reason.clone()),
            _ => Ok(()),
        }
    }

    /// Sends a message that an actor started later would have no use for.
    pub fn tell(&self, message: SessionMessage) {
        if let ActorState::Running(actor, _) = &*self.actor_state.borrow() {
            let _ = actor.cast(message);
        }
    }

    /// Puts a message in the actor's mailbox, waiting out a restart.
    pub async fn deliver(&self, mut message: SessionMessage) -> Result<(), Error> {
        let mut states = self.actor_state.subscribe();
        loop {
            message = match &*states.borrow_and_update() {
                ActorState::Ended(reason) => return Err(reason.clone()),
                ActorState::Restarting => message,
                ActorState::Running(actor, _) => match actor.send_message(message) {
                    Err(MessagingErr::SendErr(message)) => message,
                    _ => return Ok(()),
                },
            };
            let _ = states.changed().await;
        }
    }

    pub fn info(&self, limits: &Limits) -> SessionInfo {
        let gauge = match &*self.actor_state.borrow() {
            ActorState::Running(_, gauge) => Some(gauge.clone()),
            _ => None,
        };
        let pages = |tier| gauge.as_ref().map_or(0, |gauge| gauge.pages(tier));
        let policy = self.policy();
        let paused = self.scheduling.lock().paused;
        let state = match gauge.as_ref().map(|gauge| *gauge.activity.lock()) {
            None => Activity::Restarting,
            Some(Activity::Idle) if paused => Activity::Paused,
            Some(Activity::Idle) if pages(Tier::Host) > 0 => Activity::Parked,
            Some(activity) => activity,
        };
        let log = self.log.lock();
        let cached_tokens = gauge.as_ref().map_or(0, |gauge| gauge.tokens());
        SessionInfo {
            id: self.id,
            label: self.label.clone(),
            tenant: self.tenant.name().into(),
            state,
            history_tokens: log.tokens().len(),
            cached_tokens: cached_tokens.min(log.tokens().len().saturating_sub(1)),
            kv_bytes: (pages(Tier::Device) * limits.page_bytes) as u64,
            kv_peak_bytes: (gauge.as_ref().map_or(0, |gauge| gauge.peak()) * limits.page_bytes)
                as u64,
            host_bytes: (pages(Tier::Host) * limits.page_bytes) as u64,
            tokens_per_second: log.tokens_per_second(),
            busy: log.idle().is_none(),
            idle: log.idle().unwrap_or_default(),
            policy,
        }
    }
}
