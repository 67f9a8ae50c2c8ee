//! What happens in a runtime, for those who subscribe.

use actorlm_backends::Dispatch;
use tokio::sync::broadcast::{self, error::RecvError};

use crate::{Policy, SessionId};

/// The most events that wait for a subscriber.
const BACKLOG: usize = 4096;

/// Something that has happened in a runtime.
#[derive(Debug, Clone, PartialEq, serde::Serialize)]
#[serde(tag = "event", rename_all = "snake_case")]
#[non_exhaustive]
#[allow(missing_docs, reason = "each variant says what its fields are")]
pub enum Event {
    /// A session was spawned, forked or loaded.
    Spawned {
        session: SessionId,
        label: Option<String>,
    },
    /// A session was closed; `expired` if that was for being idle too long.
    Closed { session: SessionId, expired: bool },
    /// A session's KV has moved to the host.
    Parked { session: SessionId },
    /// A session's KV is on its way back to the device.
    Woken { session: SessionId },
    /// A session's KV was dropped, to be computed again on use.
    Evicted { session: SessionId },
    /// A session's actor died of `cause`, and another has started from its log.
    Restarted { session: SessionId, cause: String },
    /// A session was paused, or with `None`, all were.
    Paused { session: Option<SessionId> },
    /// A session was resumed, or with `None`, all were.
    Resumed { session: Option<SessionId> },
    /// A session has a new policy.
    PolicyChanged { session: SessionId, policy: Policy },
    /// The runtime has a new dispatch mode.
    DispatchChanged { dispatch: Dispatch },
    /// The runtime has begun to drain.
    Draining,
    /// A tenant was paused.
    TenantPaused { tenant: String },
    /// A tenant's pause or drain was undone.
    TenantResumed { tenant: String },
    /// A tenant has begun to drain.
    TenantDraining { tenant: String },
    /// A tenant is being erased.
    TenantErased { tenant: String },
    /// The device failed of `cause`, and no more steps can run.
    DeviceLost { cause: String },
    /// This subscriber fell more than 4,096 events behind, and lost the oldest `count`.
    Missed { count: u64 },
}

/// A subscription. A slow subscriber holds nothing up: it gets [`Event::Missed`].
#[derive(Debug)]
pub struct Events(broadcast::Receiver<Event>);

impl Events {
    /// The next event, or `None` once the runtime has shut down. Dropping this future loses nothing.
    pub async fn next(&mut self) -> Option<Event> {
        match self.0.recv().await {
            Ok(event) => Some(event),
            Err(RecvError::Lagged(count)) => Some(Event::Missed { count }),
            Err(RecvError::Closed) => None,
        }
    }
}

pub(crate) struct Publisher {
    subscribers: broadcast::Sender<Event>,
}

impl Publisher {
    pub fn new() -> Self {
        Self {
            subscribers: broadcast::Sender::new(BACKLOG),
        }
    }

    pub fn publish(&self, event: Event) {
        tracing::debug!(?event);
        let _ = self.subscribers.send(event);
    }

    pub fn subscribe(&self) -> Events {
        Events(self.subscribers.subscribe())
    }
}
