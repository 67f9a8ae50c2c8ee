//! What each tenant's running tickets take of the device, by which tenants are admitted and preempted.
//!
//! A tenant's *share* is its fraction of the streams or of the pages, whichever is larger, over its weight.
//! This is dominant resource fairness: the lowest share is admitted first, and the highest gives way.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Instant;

use actorlm_backends::Capacity;

use crate::ids::TicketId;
use crate::memory::{CacheGauge, Tier};
use crate::protocol::{Reclaim, Ticket, TicketControl};
use crate::tenant::{Tenant, TenantId};

struct Admitted {
    control: Arc<TicketControl>,
    gauge: Arc<CacheGauge>,
    /// Its pages on the device when they were last counted.
    pages: usize,
}

struct TenantTickets {
    tenant: Arc<Tenant>,
    tickets: BTreeMap<TicketId, Admitted>,
    /// The sum of those tickets' pages.
    pages: usize,
}

/// The tickets that the step thread has.
pub(crate) struct RunningTickets {
    /// It leaves out the tickets that have been preempted, and tenants that have none.
    by_tenant: HashMap<TenantId, TenantTickets>,
    /// Those that have been preempted and are yet to come back, each with what it must give up.
    preempted: HashMap<TicketId, Reclaim>,
    len: usize,
    total_streams: usize,
    total_pages: usize,
}

/// How soon a tenant's idle or queued sessions lose their KV. The greatest goes first.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Overuse {
    is_past_limit: bool,
    /// Its pages in one tier over its weight, in fixed point.
    weighted_pages: u64,
}

impl Overuse {
    pub fn of(tenant: &Tenant, tier: Tier, now: Instant) -> Self {
        let pages = tenant.pages[tier as usize].load(Ordering::Relaxed) as u64;
        Self {
            is_past_limit: tenant.is_past_limit(now),
            weighted_pages: (pages << 16) / u64::from(tenant.weight()),
        }
    }
}

impl RunningTickets {
    pub(super) fn new(capacity: &Capacity) -> Self {
        Self {
            by_tenant: HashMap::new(),
            preempted: HashMap::new(),
            len: 0,
            total_streams: capacity.streams,
            total_pages: capacity.pages,
        }
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn count_of(&self, tenant: &Tenant) -> usize {
        self.by_tenant
            .get(&tenant.id)
            .map_or(0, |own| own.tickets.len())
    }

    pub(super) fn tenants(&self) -> impl Iterator<Item = &Tenant> {
        self.by_tenant.values().map(|own| &*own.tenant)
    }

    pub(super) fn insert(&mut self, ticket: &Ticket) {
        let tenant = &ticket.session.tenant;
        let own = self
            .by_tenant
            .entry(tenant.id)
            .or_insert_with(|| TenantTickets {
                tenant: tenant.clone(),
                tickets: BTreeMap::new(),
                pages: 0,
            });
        let gauge = ticket.lease.cache.gauge.clone();
        let pages = gauge.pages(Tier::Device);
        own.pages += pages;
        own.tickets.insert(
            ticket.id,
            Admitted {
                control: ticket.control.clone(),
                gauge,
                pages,
            },
        );
        self.len += 1;
    }

    /// Returns what the ticket must give up, if it was preempted.
    pub(super) fn remove(&mut self, ticket: &Ticket) -> Option<Reclaim> {
        self.len -= 1;
        self.take(ticket.session.tenant.id, ticket.id);
        ticket.control.preempted.store(false, Ordering::Relaxed);
        self.preempted.remove(&ticket.id)
    }

    fn take(&mut self, tenant: TenantId, id: TicketId) -> Option<Admitted> {
        let own = self.by_tenant.get_mut(&tenant)?;
        let admitted = own.tickets.remove(&id)?;
        own.pages -= admitted.pages;
        if own.tickets.is_empty() {
            self.by_tenant.remove(&tenant);
        }
        Some(admitted)
    }

    /// Counts the pages that tickets have taken since they were admitted.
    pub fn recount(&mut self) {
        for own in self.by_tenant.values_mut() {
            own.pages = 0;
            for admitted in own.tickets.values_mut() {
                admitted.pages = admitted.gauge.pages(Tier::Device);
                own.pages += admitted.pages;
            }
        }
    }

    /// A tenant's pages without those of idle sessions. The sum over its tickets counts a shared page more than once.
    fn pages_of(&self, tenant: &Tenant) -> usize {
        let summed = self.by_tenant.get(&tenant.id).map_or(0, |own| own.pages);
        summed.min(tenant.device_pages())
    }

    pub fn pages(&self) -> usize {
        self.tenants().map(|tenant| self.pages_of(tenant)).sum()
    }

    fn share_with(&self, tenant: &Tenant, tickets: usize, pages: usize) -> f64 {
        let of_streams = tickets as f64 / self.total_streams as f64;
        let of_pages = pages as f64 / self.total_pages as f64;
        of_streams.max(of_pages) / f64::from(tenant.weight())
    }

    pub(super) fn share(&self, tenant: &Tenant) -> f64 {
        self.share_with(tenant, self.count_of(tenant), self.pages_of(tenant))
    }

    /// The running ticket that should give way to one of `tenant`'s that needs so many `pages`, if any should.
    ///
    /// It is the youngest of the tenant with the highest share. That share must stay above the other's
    /// after the exchange, or the two would take turns for ever. No tenant loses its last ticket, so all make progress.
    pub(super) fn victim_for(&self, tenant: &Tenant, pages: usize) -> Option<Victim> {
        let wanted = self.share_with(
            tenant,
            self.count_of(tenant) + 1,
            self.pages_of(tenant) + pages,
        );
        let others = self
            .by_tenant
            .values()
            .filter(|other| other.tenant.id != tenant.id && other.tickets.len() > 1);
        let candidates = others.filter_map(|other| {
            let (&id, youngest) = other.tickets.last_key_value()?;
            let pages_left = (other.pages - youngest.pages).min(other.tenant.device_pages());
            let share_left = self.share_with(&other.tenant, other.tickets.len() - 1, pages_left);
            let victim = Victim {
                tenant: other.tenant.id,
                id,
                pages: youngest.pages,
            };
            (share_left >= wanted).then_some((share_left, victim))
        });
        candidates
            .max_by(|a, b| a.0.total_cmp(&b.0))
            .map(|(_, victim)| victim)
    }

    /// Has the step thread send a ticket back once its steps in flight have ended.
    pub(super) fn preempt(&mut self, victim: Victim, reclaim: Reclaim) {
        let admitted = self.take(victim.tenant, victim.id).expect("it is running");
        admitted.control.preempted.store(true, Ordering::Relaxed);
        self.preempted.insert(victim.id, reclaim);
    }
}

/// A running ticket that may be preempted.
pub(super) struct Victim {
    tenant: TenantId,
    id: TicketId,
    pub pages: usize,
}
