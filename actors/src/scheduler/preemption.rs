//! Preemption: frees pages and streams for the ticket that is next to be admitted.
//!
//! Idle sessions give way first, then blocked tickets, then the youngest that wait. In each class, a tenant that is
//! past a limit goes first, and then the one with the most pages for its weight. A running ticket is interrupted only
//! for another tenant that has less than its share. Else it comes back by itself when it finds no free page, and can be preempted then.
//!
//! If streams are short, a victim only loses its stream. If pages are, it is parked, which swaps its KV out to
//! host memory. When the host is full, the longest parked sessions lose their KV, or failing that the victim
//! does. It is recomputed when they next run.

use std::time::Instant;

use super::shares::Overuse;
use super::{Scheduler, Shortage};
use crate::memory::Tier;
use crate::protocol::{Reclaim, Resource, SessionMessage, SessionRecord, Ticket, TicketState};
use crate::step::Command;
use crate::{Activity, Event, ReplyTo, SessionId};

/// Idle sessions are parked ahead of need, to free up to one in this many of the pool's pages.
const WATERMARK_DIVISOR: usize = 16;
/// Each running ticket should find this many pages free for each layer group.
const FREE_PAGES_PER_TICKET: usize = 4;
/// Parks past this much wait in the queue, where a session that is needed again can leave it.
const MAX_BYTES_IN_FLIGHT: usize = 256 << 20;

impl Scheduler {
    /// Starts to free what a waiting ticket lacks. It is admitted once that has happened.
    pub(super) fn preempt(&mut self, ticket: &Ticket, Shortage { resource, amount }: Shortage) {
        let tenant = &ticket.session.tenant;
        let now = Instant::now();
        let own_overuse = Overuse::of(tenant, Tier::Device, now);

        // Idle sessions also make room for the tickets that wait behind it.
        let for_later_tickets = amount * self.queue.count(Activity::Waiting);
        let pool_size = match resource {
            Resource::Stream => self.capacity.streams,
            Resource::DevicePages | Resource::HostPages => self.capacity.pages,
        };
        let wanted = amount + for_later_tickets.min(pool_size / WATERMARK_DIVISOR);
        self.idle.reclaim(resource, wanted, Some(own_overuse));
        if self.idle.pending(resource) >= amount {
            return;
        }

        // Tenants that use more give way first, and then the ticket's own.
        self.preempt_queued(resource, amount, now, |overuse| overuse > own_overuse);
        self.preempt_running(ticket, resource, amount);
        self.preempt_queued(resource, amount, now, |overuse| overuse >= own_overuse);

        // Those that use less keep their pages, unless the tenant would then have nothing that runs.
        if resource == Resource::Stream || self.running.count_of(tenant) == 0 {
            self.idle.reclaim(resource, amount, None);
            self.preempt_queued(resource, amount, now, |_| true);
        }
    }

    /// Has other tenants' running tickets give way, as far as those tenants have more than their shares.
    fn preempt_running(&mut self, ticket: &Ticket, resource: Resource, amount: usize) {
        let tenant = &ticket.session.tenant;
        if self.running.count_of(tenant) == self.running.len() {
            return;
        }
        self.running.recount();
        let pages = self.shared.limits.pages(ticket.target_len());
        while self.idle.pending(resource) < amount
            && let Some(victim) = self.running.victim_for(tenant, pages)
        {
            let held = if resource == Resource::Stream {
                1
            } else {
                victim.pages
            };
            let reclaim = self.idle.request(resource, held, None);
            self.running.preempt(victim, reclaim);
        }
    }

    /// Has queued tickets give way, of those tenants whose overuse `may_take` allows.
    fn preempt_queued(
        &mut self,
        resource: Resource,
        amount: usize,
        now: Instant,
        may_take: impl Fn(Overuse) -> bool,
    ) {
        while self.idle.pending(resource) < amount {
            let victims = self.queue.victims(resource);
            let first = victims
                .map(|(tenant, id)| (Overuse::of(tenant, Tier::Device, now), id))
                .max();
            let Some((_, id)) = first.filter(|(overuse, _)| may_take(*overuse)) else {
                return;
            };
            let mut victim = self.queue.remove(id).expect("it is queued");
            let held = resource.held(&victim.lease.cache.gauge, true);
            let reclaim = self.idle.request(resource, held, None);
            self.give_up(&mut victim, reclaim);
            self.queue.insert(victim);
        }
    }

    /// Takes a ticket's stream, or marks it to be parked. No step may be in flight for it.
    pub(super) fn give_up(&self, ticket: &mut Ticket, reclaim: Reclaim) {
        if ticket.control.first_step.get().is_some() {
            self.shared.totals.preemptions.add(1);
        }
        if reclaim.resource == Resource::Stream {
            ticket.lease.stream = None;
        } else {
            ticket.state = TicketState::Parking(vec![reclaim]);
        }
    }

    /// Running tickets take their next pages without asking, so this parks idle sessions to keep some free.
    pub(super) fn keep_pages_free(&mut self) {
        let wanted = self.running.len() * self.capacity.kv.windows.len() * FREE_PAGES_PER_TICKET;
        let watermark = wanted.min(self.capacity.pages / WATERMARK_DIVISOR);
        let free = self.capacity.pages - self.pool.usage(Tier::Device).held;
        let lacking = watermark.saturating_sub(free);
        if self.idle.could_reclaim(Resource::DevicePages, lacking) {
            let now = Instant::now();
            let greatest = self
                .running
                .tenants()
                .map(|tenant| Overuse::of(tenant, Tier::Device, now))
                .max();
            self.idle.reclaim(Resource::DevicePages, lacking, greatest);
        }
    }

    /// Hands the tickets that are queued to park to the step thread, which copies their KV to the host.
    pub(super) fn start_parks(&mut self) {
        let max_pages = MAX_BYTES_IN_FLIGHT.div_ceil(self.shared.limits.page_bytes);
        let mut in_flight: usize = self.parking.values().sum();
        while in_flight < max_pages {
            let queued = self.queue.count(Activity::Parking);
            let Some(Ticket { id, lease, .. }) = self.queue.first_to_park() else {
                return;
            };
            if !lease.take_stream(0) {
                return;
            }
            let id = *id;
            let cache = &mut lease.cache;
            let was_on_device = cache.gauge.pages(Tier::Device) > 0;
            if let Err(lacking) = cache.park() {
                if cache.gauge.pages(Tier::Device) <= self.capacity.host_pages {
                    self.idle
                        .reclaim(Resource::HostPages, lacking * queued, None);
                    if self.idle.pending(Resource::HostPages) > 0 {
                        return;
                    }
                }
                cache.clear();
            }
            let ticket = self.queue.remove(id).expect("it is first");
            match ticket.lease.cache.pending_copies() {
                0 if was_on_device => self.end_park(ticket),
                0 => self.leave_parking(ticket),
                pages => {
                    in_flight += pages;
                    self.parking.insert(id, pages);
                    self.command(Command::Admit(ticket));
                }
            }
        }
    }

    pub(super) fn end_park(&mut self, ticket: Box<Ticket>) {
        let session = ticket.session.id;
        if ticket.lease.cache.len() == 0 {
            self.on_evicted(session);
        } else {
            self.shared.totals.parks.add(1);
            self.events.publish(Event::Parked { session });
        }
        self.leave_parking(ticket);
    }

    fn leave_parking(&mut self, mut ticket: Box<Ticket>) {
        ticket.lease.stream = None;
        // The reclaims answer when they are dropped, which must be after the session has been sent its cache.
        let reclaims = std::mem::replace(&mut ticket.state, TicketState::Waiting);
        self.enqueue(ticket);
        drop(reclaims);
    }

    pub fn on_evicted(&self, session: SessionId) {
        self.shared.totals.evictions.add(1);
        self.events.publish(Event::Evicted { session });
    }

    /// Parks a session for an admin: its ticket if that is queued, or else whatever its actor has.
    pub fn park(&mut self, record: &SessionRecord, reply: ReplyTo<()>) {
        let reclaim = self.idle.request(Resource::DevicePages, 0, Some(reply));
        let mut ids = self.queue.ids(Some(record.id)).into_iter();
        let is_live = |ticket: &Ticket| !ticket.is_parking() && !ticket.control.is_cancelled();
        let live = ids.find(|id| self.queue.get(*id).is_some_and(is_live));
        match live.and_then(|id| self.queue.remove(id)) {
            Some(mut ticket) => {
                ticket.state = TicketState::Parking(vec![reclaim]);
                self.enqueue(ticket);
            }
            None => record.tell(SessionMessage::Reclaim(reclaim)),
        }
    }
}
