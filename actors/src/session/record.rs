//! The part of a session that outlives its actor: its names, its log and its policy.

use std::any::Any;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use parking_lot::Mutex;
use ractor::{ActorRef, MessagingErr};
use tokio::sync::{RwLock, watch};

use super::log::Log;
use super::policy::Steering;
use super::{Limits, Message};
use crate::mailbox::Places;
use crate::memory::{Gauge, Place};
use crate::{Activity, Error, Policy, SessionId, SessionInfo};

const MAX_LABEL_BYTES: usize = 256;

/// What a session begins with.
pub struct Seed {
    /// A name that is unique among the open sessions.
    pub label: Option<String>,
    /// Whether a labelled session may be closed to make room, while it has no handle.
    pub is_evictable: bool,
    /// Its history.
    pub tokens: Vec<u32>,
    /// Its share and limits.
    pub policy: Policy,
    /// Whatever the layer above keeps with the session.
    pub attachment: Arc<dyn Any + Send + Sync>,
}

impl Seed {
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
        limits.check_tokens(self.tokens.iter().copied())
    }
}

enum Life {
    Running(ActorRef<Message>, Arc<Gauge>),
    Restarting,
    /// Closed, or shut down with its runtime.
    Ended(Error),
}

pub(crate) struct Record {
    pub id: SessionId,
    pub label: Option<String>,
    pub is_evictable: bool,
    /// How many handles, apart from their clones, refer to it.
    pub handles: AtomicUsize,
    pub attachment: Arc<dyn Any + Send + Sync>,
    pub span: tracing::Span,
    pub log: Mutex<Log>,
    pub steering: Mutex<Steering>,
    /// An operation holds this for writing, and a fork for reading.
    pub turn: Arc<RwLock<()>>,
    pub places: Places,
    life: watch::Sender<Life>,
}

impl Record {
    pub fn new(id: SessionId, seed: Seed) -> Self {
        let Seed {
            label,
            is_evictable,
            tokens,
            policy,
            attachment,
        } = seed;
        Self {
            span: tracing::info_span!(parent: None, "session", %id, label),
            id,
            label,
            is_evictable,
            handles: AtomicUsize::new(0),
            attachment,
            log: Mutex::new(Log::new(tokens)),
            steering: Mutex::new(Steering {
                policy,
                ..Steering::default()
            }),
            turn: Arc::default(),
            places: Places::new(),
            life: watch::Sender::new(Life::Restarting),
        }
    }

    pub fn has_handles(&self) -> bool {
        self.handles.load(Ordering::Acquire) > 0
    }

    pub fn policy(&self) -> Policy {
        self.steering.lock().policy
    }

    /// Says whether the session was still open.
    fn live(&self, next: Life) -> bool {
        self.life.send_if_modified(|life| {
            let is_open = !matches!(life, Life::Ended(_));
            if is_open {
                *life = next;
            }
            is_open
        })
    }

    pub fn incarnate(&self, actor: ActorRef<Message>, gauge: Arc<Gauge>) {
        self.live(Life::Running(actor, gauge));
    }

    pub fn await_restart(&self) {
        self.live(Life::Restarting);
    }

    pub fn end(&self, reason: Error) {
        self.live(Life::Ended(reason));
    }

    pub fn check_open(&self) -> Result<(), Error> {
        match &*self.life.borrow() {
            Life::Ended(reason) => Err(reason.clone()),
            _ => Ok(()),
        }
    }

    /// For messages that a later incarnation would have no use for.
    pub fn tell(&self, message: Message) {
        if let Life::Running(actor, _) = &*self.life.borrow() {
            let _ = actor.cast(message);
        }
    }

    /// Puts a message in the actor's mailbox, waiting out a restart.
    pub async fn deliver(&self, mut message: Message) -> Result<(), Error> {
        let mut lives = self.life.subscribe();
        loop {
            message = match &*lives.borrow_and_update() {
                Life::Ended(reason) => return Err(reason.clone()),
                Life::Restarting => message,
                Life::Running(actor, _) => match actor.send_message(message) {
                    Err(MessagingErr::SendErr(message)) => message,
                    _ => return Ok(()),
                },
            };
            let _ = lives.changed().await;
        }
    }

    pub fn info(&self, limits: &Limits) -> SessionInfo {
        let gauge = match &*self.life.borrow() {
            Life::Running(_, gauge) => Some(gauge.clone()),
            _ => None,
        };
        let pages = |place| gauge.as_ref().map_or(0, |gauge| gauge.pages(place));
        let (policy, paused) = {
            let steering = self.steering.lock();
            (steering.policy, steering.paused)
        };
        let state = match gauge.as_ref().map(|gauge| *gauge.activity.lock()) {
            None => Activity::Restarting,
            Some(Activity::Idle) if paused => Activity::Paused,
            Some(Activity::Idle) if pages(Place::Host) > 0 => Activity::Parked,
            Some(activity) => activity,
        };
        let log = self.log.lock();
        let cached_tokens = gauge.as_ref().map_or(0, |gauge| gauge.tokens());
        SessionInfo {
            id: self.id,
            label: self.label.clone(),
            state,
            history_tokens: log.tokens().len(),
            cached_tokens: cached_tokens.min(log.tokens().len().saturating_sub(1)),
            kv_bytes: (pages(Place::Device) * limits.page_bytes) as u64,
            kv_peak_bytes: (gauge.as_ref().map_or(0, |gauge| gauge.peak()) * limits.page_bytes)
                as u64,
            host_bytes: (pages(Place::Host) * limits.page_bytes) as u64,
            tokens_per_second: log.tokens_per_second(),
            busy: log.idle().is_none(),
            idle: log.idle().unwrap_or_default(),
            policy,
        }
    }
}
