//! Requests that a session give up pages or its stream.

use ractor::ActorRef;

use super::SupervisorMessage;
use crate::memory::{CacheGauge, Tier};
use crate::{Error, ReplyTo};

/// What can run out.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Resource {
    DevicePages,
    Stream,
    HostPages,
}

impl Resource {
    pub const ALL: [Self; 3] = [Self::DevicePages, Self::Stream, Self::HostPages];

    /// How much a session holds.
    pub fn held(self, gauge: &CacheGauge, has_stream: bool) -> usize {
        match self {
            Self::DevicePages => gauge.pages(Tier::Device),
            Self::Stream => has_stream.into(),
            Self::HostPages => gauge.pages(Tier::Host),
        }
    }
}

/// A request to give up `amount` of a resource. However it ends, even with its session's death, dropping it tells
/// the supervisor.
pub(crate) struct Reclaim {
    pub resource: Resource,
    pub amount: usize,
    pub supervisor: ActorRef<SupervisorMessage>,
    /// An admin who waits for it.
    pub reply: Option<ReplyTo<()>>,
}

impl Reclaim {
    pub fn refuse(mut self) {
        if let Some(reply) = self.reply.take() {
            let _ = reply.send(Err(Error::Busy));
        }
    }
}

impl Drop for Reclaim {
    fn drop(&mut self) {
        let _ = self
            .supervisor
            .cast(SupervisorMessage::Reclaimed(self.resource, self.amount));
        if let Some(reply) = self.reply.take() {
            let _ = reply.send(Ok(()));
        }
    }
}
