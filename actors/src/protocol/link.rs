//! How callers reach the supervisor and a session, and what tells the supervisor that they are gone.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use ractor::{ActorRef, ActorStatus};
use tokio::sync::{OwnedRwLockWriteGuard, oneshot, watch};

use super::{Permits, SessionRecord, SupervisorMessage};
use crate::shared::SharedState;
use crate::{AdminMessage, Error, ReplyTo, Tenants};

/// What every handle shares. The supervisor stops when the last reference to it is dropped.
pub(crate) struct EngineLink {
    pub supervisor: ActorRef<SupervisorMessage>,
    pub permits: Permits,
    pub shared: Arc<SharedState>,
    pub tenants: Arc<Tenants>,
    pub kv_format: String,
    /// Closed when the step thread has freed the device.
    pub step_thread: watch::Receiver<()>,
}

impl Drop for EngineLink {
    fn drop(&mut self) {
        self.supervisor.stop(None);
    }
}

impl EngineLink {
    /// Sends a message without a permit, so something else must bound their number. A supervisor that has stopped ignores it.
    pub fn tell(&self, message: SupervisorMessage) {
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
        let permit = self.permits.acquire().await;
        let (reply, replied) = oneshot::channel();
        self.tell(SupervisorMessage::Admin(
            message(reply.into()),
            Some(permit),
        ));
        replied.await.unwrap_or(Err(Error::ShutDown))
    }
}

/// A counted reference to a session. Only the supervisor makes these, so it knows when a session has none.
pub(crate) struct SessionRef {
    pub record: Arc<SessionRecord>,
    pub engine: Arc<EngineLink>,
    pub closes_on_drop: AtomicBool,
}

impl SessionRef {
    pub fn new(record: Arc<SessionRecord>, engine: Arc<EngineLink>, closes_on_drop: bool) -> Self {
        record.handles.fetch_add(1, Ordering::AcqRel);
        Self {
            record,
            engine,
            closes_on_drop: closes_on_drop.into(),
        }
    }
}

impl Drop for SessionRef {
    fn drop(&mut self) {
        let id = self.record.id;
        let was_last = self.record.handles.fetch_sub(1, Ordering::AcqRel) == 1;
        if *self.closes_on_drop.get_mut() {
            self.engine.tell(SupervisorMessage::Abandoned(id));
        } else if was_last {
            self.engine.tell(SupervisorMessage::Released(id));
        }
    }
}

/// A session that has just been spawned. Its caller holds the claim, so nobody else can use it yet.
pub(crate) struct NewSession {
    pub session: SessionRef,
    pub claim: OwnedRwLockWriteGuard<()>,
}
