//! Decides who is in the running set, and who gives way when pages or streams run out.
//!
//! Tickets are admitted oldest first. To make room for the oldest, idle sessions are parked, then
//! tickets that cannot run, then the youngest that wait. A running ticket is never interrupted: it
//! comes back when it ends, is held or finds the pool dry. Any one ticket fits the whole pool, so
//! the oldest always gets its turn, and all finish.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::mpsc::Sender;
use std::time::Instant;

use actorlm_backends::{Capacity, PARKING_STREAMS};
use ractor::ActorRef;

use super::following::Following;
use super::idle::Idle;
use super::queue::{Queue, Reason};
use super::{Message, Resource};
use crate::admin::Publisher;
use crate::board::Board;
use crate::memory::{Place, Store};
use crate::step::Command;
use crate::ticket::{Hold, Ticket, TicketId};
use crate::{Activity, Event, SessionId};

/// Room is made ahead of need, for up to this share of the pool.
const FORESIGHT: usize = 16;
/// Each running ticket should find this many pages free for each layer group.
const PAGES_IN_HAND: usize = 4;

pub(super) struct Admission {
    supervisor: ActorRef<Message>,
    step_thread: Sender<Command>,
    pub board: Arc<Board>,
    pub store: Arc<Store>,
    pub capacity: Capacity,
    pub events: Publisher,
    pub queue: Queue,
    pub idle: Idle,
    following: Following,
    /// Tickets that the step thread has: how many run, and how many pages each of the others parks.
    pub running: usize,
    pub parking: HashMap<TicketId, usize>,
    /// Whether anything has happened that could let a ticket go on.
    pub is_stale: bool,
}

impl Admission {
    pub fn new(
        supervisor: ActorRef<Message>,
        step_thread: Sender<Command>,
        board: Arc<Board>,
        store: Arc<Store>,
        capacity: Capacity,
        events: Publisher,
    ) -> Self {
        Self {
            idle: Idle::new(supervisor.clone()),
            supervisor,
            step_thread,
            board,
            store,
            capacity,
            events,
            queue: Queue::default(),
            following: Following::default(),
            running: 0,
            parking: HashMap::new(),
            is_stale: false,
        }
    }

    pub fn command(&self, command: Command) {
        self.step_thread
            .send(command)
            .expect("the step thread outlives the supervisor");
    }

    /// Sends a ticket where it now belongs.
    pub fn route(&mut self, mut ticket: Box<Ticket>) {
        self.is_stale = true;
        self.idle.forget(ticket.owner.get_id());
        if let Some(failure) = self.board.failure.get() {
            ticket.failure = Some(failure.clone());
        }
        if ticket.is_parking() && !ticket.is_abandoned() {
            return self.queue.insert(Reason::Parking, ticket);
        } else if ticket.is_over() {
            return self.send_home(ticket);
        }
        let reason = match ticket.hold(&self.board, 0) {
            None => Reason::Ready,
            Some(Hold::Paused) => Reason::Held(Activity::Paused),
            Some(Hold::Reader) => Reason::Held(Activity::Stalled),
            Some(Hold::Mask) => Reason::Held(Activity::Waiting),
            Some(Hold::Until(due)) => {
                let id = ticket.id;
                let wait = due.saturating_duration_since(Instant::now());
                self.supervisor
                    .send_after(wait, move || Message::Review(id));
                Reason::Held(Activity::Throttled)
            }
        };
        self.queue.insert(reason, ticket);
    }

    fn send_home(&mut self, mut ticket: Box<Ticket>) {
        if ticket.is_parking() {
            ticket.residence.stream = None;
            ticket.reclaims.drain(..).for_each(super::Reclaim::refuse);
        }
        if ticket.failure.is_some() {
            ticket.residence.cache.discard();
        }
        let gauge = &ticket.residence.cache.gauge;
        *gauge.activity.lock() = Activity::Idle;
        self.idle
            .note(&ticket.owner, gauge, ticket.residence.stream.is_some());
        ticket.return_to_owner();
    }

    /// Takes a ticket back from the step thread.
    pub fn take_back(&mut self, mut ticket: Box<Ticket>) {
        if self.parking.remove(&ticket.id).is_some() {
            return self.end_park(ticket);
        }
        self.running -= 1;
        if ticket.failure.is_none() && self.board.failure.get().is_none() {
            ticket.residence.cache.settle();
        }
        self.computed(ticket.id, None);
        self.route(ticket);
    }

    /// Looks again at a queued ticket. One that waits to park keeps its place unless it is abandoned.
    pub fn review(&mut self, id: TicketId) {
        let is_lost = self.board.failure.get().is_some();
        let may_move = |ticket: &Ticket| is_lost || !ticket.is_parking() || ticket.is_abandoned();
        if self.queue.get(id).is_some_and(may_move) {
            let (_, ticket) = self.queue.remove(id).expect("it is queued");
            self.route(ticket);
        }
    }

    /// The same for the tickets of one session, or of all.
    pub fn review_all(&mut self, session: Option<SessionId>) {
        self.queue
            .ids(session)
            .into_iter()
            .for_each(|id| self.review(id));
    }

    pub fn computed(&mut self, leader: TicketId, position: Option<usize>) {
        self.following
            .advance(leader, position)
            .into_iter()
            .for_each(|id| self.review(id));
    }

    /// Moves every ticket on that can be. The store rings when it is worth trying again.
    pub fn proceed(&mut self) {
        if std::mem::take(&mut self.is_stale) {
            self.admit();
            self.start_parks();
        }
        // Running tickets take their next pages without asking, so some should be there.
        let in_hand = self.running * self.capacity.kv.sights.len() * PAGES_IN_HAND;
        let free = self.capacity.pages - self.store.usage(Place::Device).held;
        let wanted = in_hand
            .min(self.capacity.pages / FORESIGHT)
            .saturating_sub(free);
        self.idle.reclaim(Resource::DevicePages, wanted);
    }

    fn admit(&mut self) {
        while let Some(mut ticket) = self.queue.pop_ready() {
            if ticket.takes_steps() {
                let Ticket {
                    residence, tokens, ..
                } = &mut *ticket;
                self.board
                    .totals
                    .shared_tokens
                    .add(residence.cache.adopt(&tokens[..tokens.len() - 1]));
            }
            if ticket.is_over() || ticket.hold(&self.board, 0).is_some() {
                self.route(ticket);
            } else if ticket.takes_steps() && self.following.follow(&ticket) {
                self.queue.insert(Reason::Following, ticket);
            } else if let Err((resource, lacking)) = self.provide(&mut ticket) {
                self.make_room(resource, lacking);
                return self.queue.insert(Reason::Ready, ticket);
            } else {
                self.running += 1;
                if ticket.takes_steps() {
                    self.following.lead(&mut ticket);
                }
                *ticket.residence.cache.gauge.activity.lock() = Activity::Running;
                self.command(Command::Admit(ticket));
            }
        }
    }

    fn provide(&self, ticket: &mut Ticket) -> Result<(), (Resource, usize)> {
        let len = ticket.target_len();
        let residence = &mut ticket.residence;
        if !residence.take_stream(PARKING_STREAMS) {
            return Err((Resource::Stream, 1));
        }
        let was_parked = residence.cache.gauge.pages(Place::Host) > 0;
        residence
            .cache
            .prepare(len, self.running)
            .map_err(|lacking| (Resource::DevicePages, lacking))?;
        if was_parked {
            self.board.totals.wakes.add(1);
            self.events.publish(Event::Woken {
                session: ticket.session.id,
            });
        }
        Ok(())
    }

    /// Idle sessions make room for those behind the first ticket too.
    fn make_room(&mut self, resource: Resource, lacking: usize) {
        let behind = lacking * self.queue.count(Activity::Waiting);
        let pool = if resource == Resource::Stream {
            self.capacity.streams
        } else {
            self.capacity.pages
        };
        self.idle
            .reclaim(resource, lacking + behind.min(pool / FORESIGHT));
        while self.idle.pending(resource) < lacking
            && let Some((reason, mut ticket)) = self.queue.pop_holder(resource)
        {
            let amount = resource.held(&ticket.residence.cache.gauge, true);
            let reclaim = self.idle.request(resource, amount, None);
            if resource == Resource::Stream {
                ticket.residence.stream = None;
                self.queue.insert(reason, ticket);
            } else {
                ticket.reclaims.push(reclaim);
                self.queue.insert(Reason::Parking, ticket);
            }
        }
    }
}
