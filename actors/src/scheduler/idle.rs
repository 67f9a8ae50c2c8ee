//! The idle sessions that hold pages or a stream, longest idle first, and the requests that they give those up.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::{Duration, Instant};

use ractor::{ActorId, ActorRef, ActorStatus};

use crate::ReplyTo;
use crate::memory::CacheGauge;
use crate::protocol::{Reclaim, Resource, SessionMessage, SupervisorMessage};

type Since = (Instant, ActorId);
type Holder = (ActorRef<SessionMessage>, Arc<CacheGauge>);

pub(crate) struct IdleSessions {
    supervisor: ActorRef<SupervisorMessage>,
    /// One for each [`Resource`].
    holders: [BTreeMap<Since, Holder>; 3],
    since: HashMap<ActorId, Instant>,
    /// How much of each has been asked for, and not yet answered.
    pending: [usize; 3],
}

impl IdleSessions {
    pub fn new(supervisor: ActorRef<SupervisorMessage>) -> Self {
        Self {
            supervisor,
            holders: Default::default(),
            since: HashMap::new(),
            pending: [0; 3],
        }
    }

    pub fn insert(
        &mut self,
        actor: &ActorRef<SessionMessage>,
        gauge: &Arc<CacheGauge>,
        has_stream: bool,
    ) {
        // Nothing would ever remove an actor that has died.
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
            for holders in &mut self.holders {
                holders.remove(&(since, actor));
            }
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

    /// Asks the longest idle sessions, until `wanted` has been asked for or no session is left.
    pub fn reclaim(&mut self, resource: Resource, wanted: usize) {
        while self.pending(resource) < wanted && self.ask_first(resource, Duration::ZERO) {}
    }

    /// Parks the sessions that have been idle this long.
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
            let _ = actor.cast(SessionMessage::Reclaim(
                self.request(resource, amount, None),
            ));
        }
        true
    }
}
