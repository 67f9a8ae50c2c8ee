//! The tickets that the scheduler holds, in the orders in which they are admitted, parked and preempted.

use std::cmp::Reverse;
use std::collections::{BTreeSet, HashMap, VecDeque};
use std::sync::Arc;

use crate::ids::TicketId;
use crate::protocol::{BlockReason, Resource, Ticket, TicketState};
use crate::tenant::{Tenant, TenantId};
use crate::{Activity, SessionId};

/// The lowest is preempted first: blocked tickets before waiting ones, and among equals the youngest.
/// A ticket that awaits its grammar's mask or an image counts as waiting, as it will soon be ready.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct VictimRank {
    is_waiting: bool,
    id: Reverse<TicketId>,
}

impl VictimRank {
    fn of(ticket: &Ticket) -> Self {
        Self {
            is_waiting: ticket.state.activity() == Activity::Waiting,
            id: Reverse(ticket.id),
        }
    }
}

/// The order of one tenant's tickets.
struct TenantQueue {
    tenant: Arc<Tenant>,
    waiting: BTreeSet<TicketId>,
    /// The tickets that hold device pages, and those that hold a stream.
    victims: [BTreeSet<VictimRank>; 2],
    len: usize,
}

/// A ticket's state does not change while it is here.
#[derive(Default)]
pub(crate) struct Queue {
    tickets: HashMap<TicketId, Box<Ticket>>,
    /// Only the tenants that have a ticket here.
    by_tenant: HashMap<TenantId, TenantQueue>,
    parking: VecDeque<TicketId>,
    awaiting_images: BTreeSet<TicketId>,
    counts: HashMap<Activity, usize>,
}

impl Queue {
    pub(super) fn insert(&mut self, ticket: Box<Ticket>) {
        let gauge = &ticket.lease.cache.gauge;
        *gauge.activity.lock() = ticket.state.activity();
        *self.counts.entry(ticket.state.activity()).or_default() += 1;
        let tenant = &ticket.session.tenant;
        let own = self
            .by_tenant
            .entry(tenant.id)
            .or_insert_with(|| TenantQueue {
                tenant: tenant.clone(),
                waiting: BTreeSet::new(),
                victims: Default::default(),
                len: 0,
            });
        own.len += 1;
        match ticket.state {
            TicketState::Waiting => {
                own.waiting.insert(ticket.id);
            }
            TicketState::Blocked(BlockReason::AwaitingImage) => {
                self.awaiting_images.insert(ticket.id);
            }
            _ => {}
        }
        if ticket.is_parking() {
            self.parking.push_back(ticket.id);
        } else {
            for (victims, resource) in own.victims.iter_mut().zip(Resource::ALL) {
                if resource.held(gauge, ticket.lease.stream.is_some()) > 0 {
                    victims.insert(VictimRank::of(&ticket));
                }
            }
        }
        self.tickets.insert(ticket.id, ticket);
    }

    pub(super) fn remove(&mut self, id: TicketId) -> Option<Box<Ticket>> {
        let ticket = self.tickets.remove(&id)?;
        *self.counts.entry(ticket.state.activity()).or_default() -= 1;
        let tenant = ticket.session.tenant.id;
        let own = self
            .by_tenant
            .get_mut(&tenant)
            .expect("it has a ticket here");
        own.waiting.remove(&id);
        self.awaiting_images.remove(&id);
        for victims in &mut own.victims {
            victims.remove(&VictimRank::of(&ticket));
        }
        own.len -= 1;
        if own.len == 0 {
            self.by_tenant.remove(&tenant);
        }
        if ticket.is_parking() {
            let index = self.parking.iter().position(|other| *other == id);
            self.parking.remove(index.expect("it is queued to park"));
        }
        Some(ticket)
    }

    pub(super) fn get(&self, id: TicketId) -> Option<&Ticket> {
        self.tickets.get(&id).map(Box::as_ref)
    }

    /// The oldest waiting ticket of the tenant with the lowest share.
    pub(super) fn pop_next_waiting(
        &mut self,
        share: impl Fn(&Tenant) -> f64,
    ) -> Option<Box<Ticket>> {
        let firsts = self.by_tenant.values().filter_map(|own| {
            let id = *own.waiting.first()?;
            Some((share(&own.tenant), id))
        });
        let (_, id) = firsts.min_by(|a, b| a.0.total_cmp(&b.0).then(a.1.cmp(&b.1)))?;
        self.remove(id)
    }

    /// How many of a tenant's tickets wait to be admitted.
    pub fn waiting_of(&self, tenant: &Tenant) -> usize {
        self.by_tenant
            .get(&tenant.id)
            .map_or(0, |own| own.waiting.len())
    }

    /// The ticket stays first until it is removed, so only it can hold a stream that is kept for parking.
    pub(super) fn first_to_park(&mut self) -> Option<&mut Ticket> {
        self.tickets.get_mut(self.parking.front()?).map(Box::as_mut)
    }

    /// For each tenant, the ticket that should be its next to give up device pages or a stream.
    ///
    /// The oldest ticket that awaits an image keeps its pages. Else prompts with several images could evict each other for ever,
    /// as each pauses at every image.
    pub(super) fn victims(&self, resource: Resource) -> impl Iterator<Item = (&Tenant, TicketId)> {
        let spared = self
            .awaiting_images
            .first()
            .filter(|_| resource == Resource::DevicePages);
        self.by_tenant.values().filter_map(move |own| {
            let mut ids = own.victims[resource as usize].iter().map(|rank| rank.id.0);
            let id = ids.find(|id| Some(id) != spared)?;
            Some((&*own.tenant, id))
        })
    }

    pub fn count(&self, activity: Activity) -> usize {
        self.counts.get(&activity).copied().unwrap_or_default()
    }

    /// The tickets of one session, or of all.
    pub(super) fn ids(&self, session: Option<SessionId>) -> Vec<TicketId> {
        let tickets = self.tickets.values();
        let tickets = tickets.filter(|ticket| session.is_none_or(|id| ticket.session.id == id));
        tickets.map(|ticket| ticket.id).collect()
    }
}
