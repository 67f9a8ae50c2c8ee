//! The idle sessions that hold pages or a stream, and the requests that they give those up.
//!
//! Streams go longest idle first. Pages go from the tenant that has the most for its weight, and within it longest idle first.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;
use std::time::{Duration, Instant};

use ractor::{ActorId, ActorRef, ActorStatus};

use super::shares::Overuse;
use crate::ReplyTo;
use crate::memory::{CacheGauge, Tier};
use crate::protocol::{Reclaim, Resource, SessionMessage, SupervisorMessage};
use crate::tenant::{Tenant, TenantId};

/// For this long, an idle session of a tenant that is within its share keeps its pages from other tenants.
/// It is probably between two turns. After that they count as spare.
const PROTECTED_TIME: Duration = Duration::from_secs(30);

type Since = (Instant, ActorId);

struct Holder {
    actor: ActorRef<SessionMessage>,
    gauge: Arc<CacheGauge>,
    tenant: TenantId,
}

/// The idle sessions that hold one resource.
#[derive(Default)]
struct Holders {
    all: BTreeMap<Since, Holder>,
    by_tenant: HashMap<TenantId, (Arc<Tenant>, BTreeSet<Since>)>,
    /// How much has been asked for, and not yet answered.
    pending: usize,
}

impl Holders {
    fn remove(&mut self, since: Since) -> Option<Holder> {
        let holder = self.all.remove(&since)?;
        let (_, own) = self
            .by_tenant
            .get_mut(&holder.tenant)
            .expect("it has a holder");
        own.remove(&since);
        if own.is_empty() {
            self.by_tenant.remove(&holder.tenant);
        }
        Some(holder)
    }

    fn longest_idle(&self) -> Option<Since> {
        self.all.keys().next().copied()
    }

    fn next_to_lose_pages(&self, tier: Tier, protected_below: Option<Overuse>) -> Option<Since> {
        let now = Instant::now();
        let firsts = self
            .by_tenant
            .values()
            .filter_map(|(tenant, own)| Some((Overuse::of(tenant, tier, now), *own.first()?)));
        let unprotected = firsts.filter(|(overuse, (since, _))| {
            Some(*overuse) >= protected_below || now - *since >= PROTECTED_TIME
        });
        unprotected
            .max_by_key(|&(overuse, since)| (overuse, std::cmp::Reverse(since)))
            .map(|(_, since)| since)
    }
}

pub(crate) struct IdleSessions {
    supervisor: ActorRef<SupervisorMessage>,
    /// One for each [`Resource`].
    holders: [Holders; 3],
    since: HashMap<ActorId, Instant>,
}

impl IdleSessions {
    pub fn new(supervisor: ActorRef<SupervisorMessage>) -> Self {
        Self {
            supervisor,
            holders: Default::default(),
            since: HashMap::new(),
        }
    }

    pub fn insert(
        &mut self,
        actor: &ActorRef<SessionMessage>,
        tenant: &Arc<Tenant>,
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
        for (holders, resource) in self.holders.iter_mut().zip(Resource::ALL) {
            if resource.held(gauge, has_stream) > 0 {
                let holder = Holder {
                    actor: actor.clone(),
                    gauge: gauge.clone(),
                    tenant: tenant.id,
                };
                holders.all.insert((now, id), holder);
                let own = holders
                    .by_tenant
                    .entry(tenant.id)
                    .or_insert_with(|| (tenant.clone(), BTreeSet::new()));
                own.1.insert((now, id));
            }
        }
    }

    pub fn forget(&mut self, actor: ActorId) {
        if let Some(since) = self.since.remove(&actor) {
            for holders in &mut self.holders {
                holders.remove((since, actor));
            }
        }
    }

    pub fn parked(&self) -> usize {
        self.holders[Resource::HostPages as usize].all.len()
    }

    pub fn pending(&self, resource: Resource) -> usize {
        self.holders[resource as usize].pending
    }

    /// Whether to have `wanted` of a resource, more sessions must be asked, and there are any to ask.
    pub fn could_reclaim(&self, resource: Resource, wanted: usize) -> bool {
        self.pending(resource) < wanted && !self.holders[resource as usize].all.is_empty()
    }

    pub fn request(
        &mut self,
        resource: Resource,
        amount: usize,
        reply: Option<ReplyTo<()>>,
    ) -> Reclaim {
        self.holders[resource as usize].pending += amount;
        Reclaim {
            resource,
            amount,
            supervisor: self.supervisor.clone(),
            reply,
        }
    }

    pub fn answered(&mut self, resource: Resource, amount: usize) {
        self.holders[resource as usize].pending -= amount;
    }

    /// Asks sessions until `wanted` has been asked for or no session is left. Those of a tenant whose
    /// overuse is less than `protected_below` keep their pages, unless they have been idle for long.
    pub(super) fn reclaim(
        &mut self,
        resource: Resource,
        wanted: usize,
        protected_below: Option<Overuse>,
    ) {
        while self.pending(resource) < wanted {
            let holders = &self.holders[resource as usize];
            let next = match resource {
                Resource::Stream => holders.longest_idle(),
                Resource::DevicePages => holders.next_to_lose_pages(Tier::Device, protected_below),
                Resource::HostPages => holders.next_to_lose_pages(Tier::Host, protected_below),
            };
            match next {
                Some(since) => self.ask(resource, since),
                None => return,
            }
        }
    }

    /// Parks the sessions that have been idle this long.
    pub fn park_after(&mut self, idle: Duration) {
        while let Some(since) = self.holders[Resource::DevicePages as usize].longest_idle()
            && since.0.elapsed() >= idle
        {
            self.ask(Resource::DevicePages, since);
        }
    }

    fn ask(&mut self, resource: Resource, since: Since) {
        let holder = self.holders[resource as usize]
            .remove(since)
            .expect("it is idle");
        if let amount @ 1.. = resource.held(&holder.gauge, true) {
            let _ = holder.actor.cast(SessionMessage::Reclaim(
                self.request(resource, amount, None),
            ));
        }
    }
}
