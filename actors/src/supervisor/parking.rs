//! Takes tickets' KV to the host. When the host is full, the longest parked lose theirs first.

use super::Resource;
use super::admission::Admission;
use crate::memory::Place;
use crate::session::Record;
use crate::step::Command;
use crate::ticket::Ticket;
use crate::{Activity, Event, ReplyTo, SessionId, session};

/// Parks past this much wait in the queue, where a session that is needed again can leave it.
const MAX_BYTES_IN_FLIGHT: usize = 256 << 20;

impl Admission {
    pub(super) fn start_parks(&mut self) {
        let max_pages = MAX_BYTES_IN_FLIGHT.div_ceil(self.board.limits.page_bytes);
        let mut in_flight: usize = self.parking.values().sum();
        while in_flight < max_pages {
            let queued = self.queue.count(Activity::Parking);
            let Some(Ticket { id, residence, .. }) = self.queue.first_to_park() else {
                return;
            };
            if !residence.take_stream(0) {
                return;
            }
            let id = *id;
            let cache = &mut residence.cache;
            let was_on_device = cache.gauge.pages(Place::Device) > 0;
            if let Err(lacking) = cache.park() {
                if cache.gauge.pages(Place::Device) <= self.capacity.host_pages {
                    self.idle.reclaim(Resource::HostPages, lacking * queued);
                    if self.idle.pending(Resource::HostPages) > 0 {
                        return;
                    }
                }
                cache.clear();
            }
            let (_, ticket) = self.queue.remove(id).expect("it is first");
            match ticket.residence.cache.moving() {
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
        if ticket.residence.cache.len() == 0 {
            self.evicted(session);
        } else {
            self.board.totals.parks.add(1);
            self.events.publish(Event::Parked { session });
        }
        self.leave_parking(ticket);
    }

    fn leave_parking(&mut self, mut ticket: Box<Ticket>) {
        ticket.residence.stream = None;
        // They answer when dropped, by when the session has been sent its cache.
        let _reclaims = std::mem::take(&mut ticket.reclaims);
        self.route(ticket);
    }

    pub(super) fn evicted(&self, session: SessionId) {
        self.board.totals.evictions.add(1);
        self.events.publish(Event::Evicted { session });
    }

    /// Parks a session for an admin: its ticket if that is queued, or else whatever its actor has.
    pub(super) fn park(&mut self, record: &Record, reply: ReplyTo<()>) {
        let reclaim = self.idle.request(Resource::DevicePages, 0, Some(reply));
        let mut ids = self.queue.ids(Some(record.id)).into_iter();
        let is_live = |ticket: &Ticket| !ticket.is_parking() && !ticket.is_abandoned();
        let live = ids.find(|id| self.queue.get(*id).is_some_and(is_live));
        match live.and_then(|id| self.queue.remove(id)) {
            Some((_, mut ticket)) => {
                ticket.reclaims.push(reclaim);
                self.route(ticket);
            }
            None => record.tell(session::Message::Reclaim(reclaim)),
        }
    }
}
