//! When prompts with a common prefix arrive together, one ticket computes the prefix. The others wait
//! until they can find it in the prefix cache.

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::Ordering;

use crate::ids::TicketId;
use crate::memory::PageHash;
use crate::protocol::{Ticket, TicketControl};

#[derive(Default)]
pub(super) struct PrefixWaiters {
    /// The pages that running tickets are about to fill.
    promised: HashMap<PageHash, TicketId>,
    producers: HashMap<TicketId, Producer>,
}

struct Producer {
    control: Arc<TicketControl>,
    /// The pages that it has promised, each with the position at which it ends.
    pages: VecDeque<(usize, PageHash)>,
    /// The tickets that wait for it, each with the position that it waits for.
    waiters: BTreeSet<(usize, TicketId)>,
}

impl Producer {
    fn publish_awaited_position(&self) {
        let nearest = self.waiters.first().map_or(0, |(until, _)| *until);
        self.control
            .awaited_position
            .store(nearest, Ordering::Relaxed);
    }
}

impl PrefixWaiters {
    /// Notes the pages that an admitted ticket will compute.
    pub fn promise(&mut self, ticket: &mut Ticket) {
        let mut pages = VecDeque::new();
        for (end, hash) in ticket.lease.cache.missing_pages() {
            let producer = self.promised.entry(hash).or_insert(ticket.id);
            if *producer == ticket.id {
                pages.push_back((end, hash));
            }
        }
        ticket.report_progress_until = pages.back().map_or(0, |(end, _)| *end);
        if !pages.is_empty() {
            let producer = Producer {
                control: ticket.control.clone(),
                pages,
                waiters: BTreeSet::new(),
            };
            self.producers.insert(ticket.id, producer);
        }
    }

    /// If a running ticket will compute this one's next page, notes that this one waits for it and returns true.
    pub fn wait_if_promised(&mut self, ticket: &Ticket) -> bool {
        let cache = &ticket.lease.cache;
        // A recurrent model cannot use cached KV without a checkpoint, but the ticket that is computing what follows will leave one.
        let ahead = cache.missing_pages().skip_while(|(end, hash)| {
            *end <= cache.cached_kv_len() && !self.promised.contains_key(hash)
        });
        let mut promises = ahead.map_while(|(end, hash)| Some((end, *self.promised.get(&hash)?)));
        let Some((first_end, id)) = promises.next() else {
            return false;
        };
        let until = promises
            .take_while(|(_, other)| *other == id)
            .last()
            .map_or(first_end, |(end, _)| end);
        let producer = self
            .producers
            .get_mut(&id)
            .expect("a promise has a producer");
        producer.waiters.insert((until, ticket.id));
        producer.publish_awaited_position();
        true
    }

    /// Notes that a ticket has computed up to `position`, or with `None`, that it has stopped.
    /// Returns the tickets that need wait no longer.
    pub fn advance(&mut self, id: TicketId, position: Option<usize>) -> Vec<TicketId> {
        let Some(producer) = self.producers.get_mut(&id) else {
            return Vec::new();
        };
        let is_past = |end: usize| position.is_none_or(|position| end <= position);
        while let Some((_, hash)) = producer.pages.pop_front_if(|(end, _)| is_past(*end)) {
            self.promised.remove(&hash);
        }
        let released = producer
            .waiters
            .extract_if(.., |(until, _)| is_past(*until));
        let released = released.map(|(_, waiter)| waiter).collect();
        producer.publish_awaited_position();
        if producer.pages.is_empty() {
            self.producers.remove(&id);
        }
        released
    }
}
