//! The tickets that the supervisor holds, in the orders in which they run, park and give way.

use std::cmp::Reverse;
use std::collections::{BTreeSet, HashMap, VecDeque};

use super::Resource;
use crate::ticket::{Ticket, TicketId};
use crate::{Activity, SessionId};

/// Why a ticket is here.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Reason {
    /// It would run if there were room.
    Ready,
    /// It waits for another ticket's pages.
    Following,
    /// It waits for its turn to go to the host.
    Parking,
    /// It cannot run, for this reason.
    Held(Activity),
}

impl Reason {
    fn activity(self) -> Activity {
        match self {
            Self::Ready | Self::Following => Activity::Waiting,
            Self::Parking => Activity::Parking,
            Self::Held(activity) => activity,
        }
    }
}

/// Those that cannot run give way first, and among equals the youngest.
type Rank = (bool, Reverse<TicketId>);

#[derive(Default)]
pub(super) struct Queue {
    tickets: HashMap<TicketId, (Reason, Box<Ticket>)>,
    ready: BTreeSet<TicketId>,
    parking: VecDeque<TicketId>,
    /// Those that hold device pages, and those that hold a stream.
    holders: [BTreeSet<Rank>; 2],
    counts: HashMap<Activity, usize>,
}

fn rank(reason: Reason, id: TicketId) -> Rank {
    (reason.activity() == Activity::Waiting, Reverse(id))
}

impl Queue {
    pub fn insert(&mut self, reason: Reason, ticket: Box<Ticket>) {
        let id = ticket.id;
        let gauge = &ticket.residence.cache.gauge;
        *gauge.activity.lock() = reason.activity();
        *self.counts.entry(reason.activity()).or_default() += 1;
        if reason == Reason::Parking {
            self.parking.push_back(id);
        } else {
            self.ready.extend((reason == Reason::Ready).then_some(id));
            for (holders, resource) in self.holders.iter_mut().zip(Resource::ALL) {
                if resource.held(gauge, ticket.residence.stream.is_some()) > 0 {
                    holders.insert(rank(reason, id));
                }
            }
        }
        self.tickets.insert(id, (reason, ticket));
    }

    pub fn remove(&mut self, id: TicketId) -> Option<(Reason, Box<Ticket>)> {
        let (reason, ticket) = self.tickets.remove(&id)?;
        *self.counts.entry(reason.activity()).or_default() -= 1;
        self.ready.remove(&id);
        self.holders
            .iter_mut()
            .for_each(|holders| _ = holders.remove(&rank(reason, id)));
        if reason == Reason::Parking {
            let place = self.parking.iter().position(|other| *other == id);
            self.parking.remove(place.expect("it is queued to park"));
        }
        Some((reason, ticket))
    }

    pub fn get(&self, id: TicketId) -> Option<&Ticket> {
        self.tickets.get(&id).map(|(_, ticket)| &**ticket)
    }

    pub fn pop_ready(&mut self) -> Option<Box<Ticket>> {
        Some(self.remove(*self.ready.first()?)?.1)
    }

    /// It stays first until it is removed, so only it can sit on a stream that is kept for parking.
    pub fn first_to_park(&mut self) -> Option<&mut Ticket> {
        Some(&mut self.tickets.get_mut(self.parking.front()?)?.1)
    }

    /// The ticket that should be the next to give up device pages or a stream.
    pub fn pop_holder(&mut self, resource: Resource) -> Option<(Reason, Box<Ticket>)> {
        let (_, Reverse(id)) = *self.holders[resource as usize].first()?;
        self.remove(id)
    }

    pub fn count(&self, activity: Activity) -> usize {
        self.counts.get(&activity).copied().unwrap_or_default()
    }

    /// The tickets of one session, or of all.
    pub fn ids(&self, session: Option<SessionId>) -> Vec<TicketId> {
        let tickets = self.tickets.values().map(|(_, ticket)| ticket);
        let tickets = tickets.filter(|ticket| session.is_none_or(|id| ticket.session.id == id));
        tickets.map(|ticket| ticket.id).collect()
    }
}
