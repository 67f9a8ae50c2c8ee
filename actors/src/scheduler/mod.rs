//! The scheduler: which tickets run, and which are preempted when pages or streams run out. It is part
//! of the supervisor actor. The step thread then batches the running tickets (`step/batching.rs`).
//!
//! The tenant with the lowest share is admitted first (`shares.rs`), and a tenant's tickets first come, first served.
//! `preemption.rs` makes room for the ticket that is next, and no other passes it meanwhile. Any one ticket fits the
//! whole pool, and a tenant with nothing running has the lowest share, so each ticket gets its turn and all finish.

mod idle;
mod preemption;
mod prefix_waiters;
mod queue;
mod shares;

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::mpsc::Sender;
use std::time::Instant;

use actorlm_backends::{Capacity, PARKING_STREAMS};
use ractor::ActorRef;

use crate::admin::Publisher;
use crate::ids::TicketId;
use crate::memory::{PagePool, Tier};
use crate::protocol::{BlockReason, Resource, SupervisorMessage, Ticket, TicketState};
use crate::shared::SharedState;
use crate::step::Command;
use crate::{Event, SessionId};
use idle::IdleSessions;
use prefix_waiters::PrefixWaiters;
use queue::Queue;
use shares::RunningTickets;

pub(crate) struct Scheduler {
    supervisor: ActorRef<SupervisorMessage>,
    step_thread: Sender<Command>,
    pub shared: Arc<SharedState>,
    pub pool: Arc<PagePool>,
    pub capacity: Capacity,
    pub events: Publisher,
    /// The tickets that are waiting, blocked, or queued to park.
    pub queue: Queue,
    pub idle: IdleSessions,
    prefix_waiters: PrefixWaiters,
    pub running: RunningTickets,
    /// The tickets whose KV the step thread is copying to the host, and how many pages each has.
    pub parking: HashMap<TicketId, usize>,
    /// Whether anything has happened since the last pass that could let a ticket go on.
    pub needs_pass: bool,
}

/// What a ticket lacks to be admitted.
struct Shortage {
    resource: Resource,
    amount: usize,
}

impl Scheduler {
    pub fn new(
        supervisor: ActorRef<SupervisorMessage>,
        step_thread: Sender<Command>,
        shared: Arc<SharedState>,
        pool: Arc<PagePool>,
        capacity: Capacity,
        events: Publisher,
    ) -> Self {
        Self {
            idle: IdleSessions::new(supervisor.clone()),
            running: RunningTickets::new(&capacity),
            supervisor,
            step_thread,
            shared,
            pool,
            capacity,
            events,
            queue: Queue::default(),
            prefix_waiters: PrefixWaiters::default(),

            parking: HashMap::new(),
            needs_pass: false,
        }
    }

    pub fn command(&self, command: Command) {
        self.step_thread
            .send(command)
            .expect("the step thread outlives the supervisor");
    }

    /// Queues a ticket in the state that it is in now, or returns it to its session.
    pub fn enqueue(&mut self, mut ticket: Box<Ticket>) {
        self.needs_pass = true;
        self.idle.forget(ticket.owner.get_id());
        if let Some(failure) = self.shared.failure.get() {
            ticket.finish(Err(failure.clone()));
        }
        if ticket.is_parking() && !ticket.control.is_cancelled() {
            return self.queue.insert(ticket);
        }
        if ticket.has_no_work_left() {
            return self.return_to_session(ticket);
        }
        ticket.state = match ticket.block_reason(&self.shared, 0) {
            None => TicketState::Waiting,
            Some(reason) => TicketState::Blocked(reason),
        };
        // It may stay blocked for any length of time, and the embeddings' memory is shared.
        if let TicketState::Blocked(reason) = ticket.state
            && !matches!(reason, BlockReason::AwaitingImage)
        {
            ticket.images.release();
        }
        if let TicketState::Blocked(BlockReason::RateLimited(due)) = ticket.state {
            let id = ticket.id;
            let wait = due.saturating_duration_since(Instant::now());
            self.supervisor
                .send_after(wait, move || SupervisorMessage::Review(id));
        }
        self.queue.insert(ticket);
    }

    fn return_to_session(&mut self, mut ticket: Box<Ticket>) {
        match ticket.state {
            TicketState::Finished(Ok(_)) => {}
            TicketState::Finished(Err(_)) => ticket.lease.cache.discard(),
            _ => ticket.finish(Ok(None)),
        }
        ticket.lease.cache.end_operation();
        let gauge = &ticket.lease.cache.gauge;
        *gauge.activity.lock() = ticket.state.activity();
        self.idle.insert(
            &ticket.owner,
            &ticket.session.tenant,
            gauge,
            ticket.lease.stream.is_some(),
        );
        ticket.return_to_owner();
    }

    /// Takes a ticket back from the step thread.
    pub fn on_returned(&mut self, mut ticket: Box<Ticket>) {
        if self.parking.remove(&ticket.id).is_some() {
            return self.end_park(ticket);
        }
        let reclaim = self.running.remove(&ticket);
        if !ticket.has_failed() && self.shared.failure.get().is_none() {
            ticket.lease.cache.deduplicate();
        }
        self.on_progress(ticket.id, None);
        if let Some(reclaim) = reclaim
            && !ticket.has_no_work_left()
        {
            self.give_up(&mut ticket, reclaim);
        }
        self.enqueue(ticket);
    }

    /// Works out a queued ticket's state again. One that is queued to park keeps its place, unless it must end.
    pub fn review(&mut self, id: TicketId) {
        let is_device_lost = self.shared.failure.get().is_some();
        let may_move = |ticket: &Ticket| {
            is_device_lost || !ticket.is_parking() || ticket.control.is_cancelled()
        };
        if self.queue.get(id).is_some_and(may_move) {
            let ticket = self.queue.remove(id).expect("it is queued");
            self.enqueue(ticket);
        }
    }

    /// Reviews the tickets of one session, or of all.
    pub fn review_all(&mut self, session: Option<SessionId>) {
        for id in self.queue.ids(session) {
            self.review(id);
        }
    }

    /// Wakes the tickets that wait for a prefix which `producer` has computed up to `position`. `None`
    /// means that the producer has stopped running.
    pub fn on_progress(&mut self, producer: TicketId, position: Option<usize>) {
        for id in self.prefix_waiters.advance(producer, position) {
            self.review(id);
        }
    }

    /// Admits and parks what can be. The supervisor calls this after every message. When an allocation
    /// fails, the pool sends a message as soon as anything is freed.
    pub fn schedule(&mut self) {
        if std::mem::take(&mut self.needs_pass) {
            self.admit_waiting();
            self.start_parks();
        }
        self.keep_pages_free();
    }

    fn admit_waiting(&mut self) {
        while let Some(mut ticket) = self
            .queue
            .pop_next_waiting(|tenant| self.running.share(tenant))
        {
            if ticket.takes_steps() {
                self.shared.totals.shared_tokens.add(ticket.match_prefix());
                ticket.request_image();
            }
            if ticket.has_no_work_left() || ticket.block_reason(&self.shared, 0).is_some() {
                self.enqueue(ticket);
            } else if ticket.takes_steps() && self.prefix_waiters.wait_if_promised(&ticket) {
                ticket.state = TicketState::WaitingForPrefix;
                self.queue.insert(ticket);
            } else if let Err(shortage) = self.allocate(&mut ticket) {
                self.preempt(&ticket, shortage);
                return self.queue.insert(ticket);
            } else {
                self.run(ticket);
            }
        }
    }

    /// Gives a ticket a stream, and the pages for its prompt.
    fn allocate(&self, ticket: &mut Ticket) -> Result<(), Shortage> {
        let len = ticket.target_len();
        let lease = &mut ticket.lease;
        if !lease.take_stream(PARKING_STREAMS) {
            return Err(Shortage {
                resource: Resource::Stream,
                amount: 1,
            });
        }
        let was_parked = lease.cache.gauge.pages(Tier::Host) > 0;
        if let Err(amount) = lease.cache.prepare(len, self.running.len()) {
            return Err(Shortage {
                resource: Resource::DevicePages,
                amount,
            });
        }
        if was_parked {
            self.shared.totals.wakes.add(1);
            self.events.publish(Event::Woken {
                session: ticket.session.id,
            });
        }
        Ok(())
    }

    fn run(&mut self, mut ticket: Box<Ticket>) {
        self.running.insert(&ticket);
        if ticket.takes_steps() {
            self.prefix_waiters.promise(&mut ticket);
        }
        ticket.state = TicketState::Running;
        *ticket.lease.cache.gauge.activity.lock() = ticket.state.activity();
        self.command(Command::Admit(ticket));
    }
}
