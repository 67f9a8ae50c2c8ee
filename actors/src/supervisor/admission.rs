//! Decides who is in the running set, and who gives way when pages or streams run out.
//!
//! Tickets are admitted oldest first. To make room for the oldest, KV is dropped from idle
//! sessions, then from tickets whose readers have stalled, then from the youngest that wait. A
//! running ticket is never interrupted: it comes back when it ends, stalls or finds the pool dry.
//! Any one ticket fits the whole pool, so the oldest always gets its turn, and all finish.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::sync::mpsc::Sender;

use ractor::ActorRef;

use super::Message;
use crate::SessionId;
use crate::pool::{Pool, Stream};
use crate::session;
use crate::ticket::{Residence, Ticket, TicketId};

/// What the oldest ticket lacks.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Resource {
    Pages,
    Stream,
}

impl Residence {
    fn holds(&self, resource: Resource) -> usize {
        match resource {
            Resource::Pages => self.cache.pages(),
            Resource::Stream => self.stream.is_some().into(),
        }
    }

    /// A session with no KV on the device has no use for a stream, so that goes in either case.
    pub fn give_up(&mut self, resource: Resource) {
        if resource == Resource::Pages {
            self.cache.truncate(0);
        }
        self.stream = None;
    }
}

/// Asks an idle session to give something up. However the session answers, or if it has died,
/// dropping this tells the supervisor.
pub(crate) struct Reclaim {
    pub resource: Resource,
    supervisor: ActorRef<Message>,
}

impl Drop for Reclaim {
    fn drop(&mut self) {
        let _ = self.supervisor.cast(Message::Reclaimed);
    }
}

pub(super) struct Admission {
    supervisor: ActorRef<Message>,
    step_thread: Sender<Ticket>,
    pub streams: Arc<Pool>,
    pub running: usize,
    pub waiting: BTreeMap<TicketId, Ticket>,
    pub stalled: BTreeMap<TicketId, Ticket>,
    /// For each [`Resource`], the idle sessions that hold some and how much, longest idle first.
    idle: [BTreeMap<u64, (ActorRef<session::Message>, usize)>; 2],
    idle_since: HashMap<SessionId, u64>,
    clock: u64,
    reclaims_pending: usize,
    pub evictions: u64,
}

impl Admission {
    pub fn new(
        supervisor: ActorRef<Message>,
        step_thread: Sender<Ticket>,
        streams: Arc<Pool>,
    ) -> Self {
        Self {
            supervisor,
            step_thread,
            streams,
            running: 0,
            waiting: BTreeMap::new(),
            stalled: BTreeMap::new(),
            idle: Default::default(),
            idle_since: HashMap::new(),
            clock: 0,
            reclaims_pending: 0,
            evictions: 0,
        }
    }

    /// Sends a ticket where it now belongs. `is_member` says whether its session is still open.
    pub fn route(&mut self, ticket: Ticket, is_member: impl Fn(SessionId) -> bool) {
        self.forget_idle(ticket.session);
        if ticket.is_over() {
            if is_member(ticket.session) {
                self.note_idle(&ticket);
            }
            let _ = ticket
                .owner
                .clone()
                .cast(session::Message::Returned(Box::new(ticket)));
        } else if ticket.has_credit(0) {
            self.waiting.insert(ticket.id, ticket);
        } else {
            self.stalled.insert(ticket.id, ticket);
        }
    }

    /// Takes a ticket out of the queues, if it is in one.
    pub fn withdraw(&mut self, id: TicketId) -> Option<Ticket> {
        self.waiting
            .remove(&id)
            .or_else(|| self.stalled.remove(&id))
    }

    fn note_idle(&mut self, ticket: &Ticket) {
        self.clock += 1;
        self.idle_since.insert(ticket.session, self.clock);
        for resource in [Resource::Pages, Resource::Stream] {
            if let amount @ 1.. = ticket.residence.holds(resource) {
                self.idle[resource as usize].insert(self.clock, (ticket.owner.clone(), amount));
            }
        }
    }

    pub fn forget_idle(&mut self, session: SessionId) {
        if let Some(since) = self.idle_since.remove(&session) {
            self.idle
                .iter_mut()
                .for_each(|idle| drop(idle.remove(&since)));
        }
    }

    pub fn reclaimed(&mut self) {
        self.reclaims_pending -= 1;
    }

    /// Admits tickets until one has to wait. The pools ring when it is worth trying again.
    pub fn admit(&mut self) {
        while let Some((id, mut ticket)) = self.waiting.pop_first() {
            match self.provide(&mut ticket) {
                Ok(()) => {
                    self.running += 1;
                    self.step_thread
                        .send(ticket)
                        .expect("the step thread outlives the supervisor");
                }
                Err((resource, lacking)) => {
                    let made_room = self.make_room(resource, lacking);
                    self.waiting.insert(id, ticket);
                    if !made_room {
                        return;
                    }
                }
            }
        }
    }

    fn provide(&self, ticket: &mut Ticket) -> Result<(), (Resource, usize)> {
        let len = ticket.target_len();
        let Residence { cache, stream } = &mut ticket.residence;
        // A newcomer leaves a page for each running ticket, or it would soon be dropped again.
        let headroom = if cache.len() == 0 { self.running } else { 0 };
        cache
            .reserve(len, headroom)
            .map_err(|lacking| (Resource::Pages, lacking))?;
        if stream.is_none() {
            *stream = Some(
                Stream::take(&self.streams).ok_or((Resource::Stream, 1 + self.waiting.len()))?,
            );
        }
        Ok(())
    }

    /// Says whether anything was freed at once. Idle sessions answer later.
    fn make_room(&mut self, resource: Resource, mut lacking: usize) -> bool {
        if self.reclaims_pending > 0 {
            return false;
        }
        while lacking > 0
            && let Some((_, (session, amount))) = self.idle[resource as usize].pop_first()
        {
            lacking = lacking.saturating_sub(amount);
            self.reclaims_pending += 1;
            self.evictions += u64::from(resource == Resource::Pages);
            let reclaim = Reclaim {
                resource,
                supervisor: self.supervisor.clone(),
            };
            let _ = session.cast(session::Message::Reclaim(reclaim));
        }
        if self.reclaims_pending > 0 {
            return false;
        }
        let mut queued = self
            .stalled
            .values_mut()
            .chain(self.waiting.values_mut().rev());
        let Some(victim) = queued.find(|ticket| ticket.residence.holds(resource) > 0) else {
            return false;
        };
        victim.residence.give_up(resource);
        self.evictions += u64::from(resource == Resource::Pages);
        true
    }
}
