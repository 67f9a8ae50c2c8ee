//! The tickets that the scheduler holds, in the orders in which they are admitted, parked and preempted.

use std::cmp::Reverse;
use std::collections::{BTreeSet, HashMap, VecDeque};

use crate::ids::TicketId;
use crate::protocol::{Resource, Ticket, TicketState};
use crate::{Activity, SessionId};

/// The lowest is preempted first: blocked tickets before waiting ones, and among equals the youngest.
/// A ticket that awaits its grammar's mask counts as waiting, as it will be ready in a moment.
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

/// A ticket's state does not change while it is here.
#[derive(Default)]
pub(crate) struct Queue {
    tickets: HashMap<TicketId, Box<Ticket>>,
    waiting: BTreeSet<TicketId>,
    parking: VecDeque<TicketId>,
    /// The tickets that hold device pages, and those that hold a stream.
    victims: [BTreeSet<VictimRank>; 2],
    counts: HashMap<Activity, usize>,
}

impl Queue {
    pub(super) fn insert(&mut self, ticket: Box<Ticket>) {
        let gauge = &ticket.lease.cache.gauge;
        *gauge.activity.lock() = ticket.state.activity();
        *self.counts.entry(ticket.state.activity()).or_default() += 1;
        if let TicketState::Waiting = ticket.state {
            self.waiting.insert(ticket.id);
        }
        if ticket.is_parking() {
            self.parking.push_back(ticket.id);
        } else {
            for (victims, resource) in self.victims.iter_mut().zip(Resource::ALL) {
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
        self.waiting.remove(&id);
        for victims in &mut self.victims {
            victims.remove(&VictimRank::of(&ticket));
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

    pub(super) fn pop_oldest_waiting(&mut self) -> Option<Box<Ticket>> {
        self.remove(*self.waiting.first()?)
    }

    /// The ticket stays first until it is removed, so only it can hold a stream that is kept for parking.
    pub(super) fn first_to_park(&mut self) -> Option<&mut Ticket> {
        self.tickets.get_mut(self.parking.front()?).map(Box::as_mut)
    }

    /// The ticket that should be the next to give up device pages or a stream.
    pub(super) fn pop_victim(&mut self, resource: Resource) -> Option<Box<Ticket>> {
        let Reverse(id) = self.victims[resource as usize].first()?.id;
        self.remove(id)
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
