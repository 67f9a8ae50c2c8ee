//! Idle sessions that hold something, longest idle first, and the requests that they give it up.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::{Duration, Instant};

use ractor::{ActorId, ActorRef, ActorStatus};

use super::Message;
use crate::memory::{Gauge, Place};
use crate::{Error, ReplyTo, session};

/// What can run out.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Resource {
    DevicePages,
    Stream,
    HostPages,
}

impl Resource {
    pub(super) const ALL: [Self; 3] = [Self::DevicePages, Self::Stream, Self::HostPages];

    /// How much a session holds.
    pub(super) fn held(self, gauge: &Gauge, has_stream: bool) -> usize {
        match self {
            Self::DevicePages => gauge.pages(Place::Device),
            Self::Stream => has_stream.into(),
            Self::HostPages => gauge.pages(Place::Host),
        }
    }
}

/// A request to give something up. However it ends, even with its session's death, dropping it tells
/// the supervisor.
pub(crate) struct Reclaim {
    pub resource: Resource,
    amount: usize,
    supervisor: ActorRef<Message>,
    /// An admin who waits for it.
    reply: Option<ReplyTo<()>>,
}

impl Reclaim {
    pub fn refuse(mut self) {
        self.reply.take().map(|reply| reply.send(Err(Error::Busy)));
    }
}

impl Drop for Reclaim {
    fn drop(&mut self) {
        let _ = self
            .supervisor
            .cast(Message::Reclaimed(self.resource, self.amount));
        self.reply.take().map(|reply| reply.send(Ok(())));
    }
}

type Since = (Instant, ActorId);
type Holder = (ActorRef<session::Message>, Arc<Gauge>);

pub(super) struct Idle {
    supervisor: ActorRef<Message>,
    /// One for each [`Resource`].
    holders: [BTreeMap<Since, Holder>; 3],
    since: HashMap<ActorId, Instant>,
    /// How much of each has been asked for, and not yet answered.
    pending: [usize; 3],
}

impl Idle {
    pub fn new(supervisor: ActorRef<Message>) -> Self {
        Self {
            supervisor,
            holders: Default::default(),
            since: HashMap::new(),
            pending: [0; 3],
        }
    }

    pub fn note(
        &mut self,
        actor: &ActorRef<session::Message>,
        gauge: &Arc<Gauge>,
        has_stream: bool,
    ) {
        // Nothing would ever remove one that has died.
        if actor.get_status() >= ActorStatus::Draining {
            return;
        }
        let now = Instant::now();
        let id = actor.get_id();
        self.since.insert(id, now);
        for resource in Resource::ALL
            .into_iter()
            .filter(|resource| resource.held(gauge, has_stream) > 0)
        {
            self.holders[resource as usize].insert((now, id), (actor.clone(), gauge.clone()));
        }
    }

    pub fn forget(&mut self, actor: ActorId) {
        if let Some(since) = self.since.remove(&actor) {
            self.holders
                .iter_mut()
                .for_each(|holders| drop(holders.remove(&(since, actor))));
        }
    }

    pub fn parked(&self) -> usize {
        self.holders[Resource::HostPages as usize].len()
    }

    pub fn pending(&self, resource: Resource) -> usize {
        self.pending[resource as usize]
    }

    pub fn request(
        &mut self,
        resource: Resource,
        amount: usize,
        reply: Option<ReplyTo<()>>,
    ) -> Reclaim {
        self.pending[resource as usize] += amount;
        Reclaim {
            resource,
            amount,
            supervisor: self.supervisor.clone(),
            reply,
        }
    }

    pub fn answered(&mut self, resource: Resource, amount: usize) {
        self.pending[resource as usize] -= amount;
    }

    /// Asks the longest idle until `wanted` is on its way, or none is left.
    pub fn reclaim(&mut self, resource: Resource, wanted: usize) {
        while self.pending(resource) < wanted && self.ask_first(resource, Duration::ZERO) {}
    }

    /// Parks those that have been idle this long.
    pub fn park_after(&mut self, idle: Duration) {
        while self.ask_first(Resource::DevicePages, idle) {}
    }

    fn ask_first(&mut self, resource: Resource, idle: Duration) -> bool {
        let first = self.holders[resource as usize].first_entry();
        let Some(first) = first.filter(|first| first.key().0.elapsed() >= idle) else {
            return false;
        };
        let (actor, gauge) = first.remove();
        if let amount @ 1.. = resource.held(&gauge, true) {
            let _ = actor.cast(session::Message::Reclaim(
                self.request(resource, amount, None),
            ));
        }
        true
    }
}
