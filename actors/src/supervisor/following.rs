//! Sessions that begin alike and arrive together: one computes the common pages, and the others wait
//! for them.

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::Ordering;

use crate::memory::Chain;
use crate::ticket::{Control, Ticket, TicketId};

#[derive(Default)]
pub(super) struct Following {
    /// The pages that running tickets are about to fill.
    promised: HashMap<Chain, TicketId>,
    leaders: HashMap<TicketId, Leader>,
}

struct Leader {
    control: Arc<Control>,
    /// Each with the position at which it ends.
    pages: VecDeque<(usize, Chain)>,
    /// Each with the position that it waits for.
    followers: BTreeSet<(usize, TicketId)>,
}

impl Leader {
    fn hurry(&self) {
        let nearest = self.followers.first().map_or(0, |(until, _)| *until);
        self.control.followed_to.store(nearest, Ordering::Relaxed);
    }
}

impl Following {
    /// Notes the pages that an admitted ticket will compute.
    pub fn lead(&mut self, ticket: &mut Ticket) {
        let pages = ticket.residence.cache.ahead();
        let is_own = |(_, chain): &(_, Chain)| {
            *self.promised.entry(*chain).or_insert(ticket.id) == ticket.id
        };
        let pages: VecDeque<_> = pages.filter(is_own).collect();
        ticket.leads_to = pages.back().map_or(0, |(end, _)| *end);
        if !pages.is_empty() {
            let leader = Leader {
                control: ticket.control.clone(),
                pages,
                followers: BTreeSet::new(),
            };
            self.leaders.insert(ticket.id, leader);
        }
    }

    /// Says whether a running ticket will compute this one's next page, so that it should wait.
    pub fn follow(&mut self, ticket: &Ticket) -> bool {
        let ahead = ticket.residence.cache.ahead();
        let mut promises = ahead.map_while(|(end, chain)| Some((end, *self.promised.get(&chain)?)));
        let Some((first_end, id)) = promises.next() else {
            return false;
        };
        let until = promises
            .take_while(|(_, other)| *other == id)
            .last()
            .map_or(first_end, |(end, _)| end);
        let leader = self.leaders.get_mut(&id).expect("a promise has a leader");
        leader.followers.insert((until, ticket.id));
        leader.hurry();
        true
    }

    /// Takes in that a ticket has computed up to `position`, or with `None`, that it has stopped.
    /// Returns those that need wait no longer.
    pub fn advance(&mut self, id: TicketId, position: Option<usize>) -> Vec<TicketId> {
        let Some(leader) = self.leaders.get_mut(&id) else {
            return Vec::new();
        };
        let is_past = |end: usize| position.is_none_or(|position| end <= position);
        while let Some((_, chain)) = leader.pages.pop_front_if(|(end, _)| is_past(*end)) {
            self.promised.remove(&chain);
        }
        let released = leader
            .followers
            .extract_if(.., |(until, _)| is_past(*until));
        let released = released.map(|(_, follower)| follower).collect();
        leader.hurry();
        if leader.pages.is_empty() {
            self.leaders.remove(&id);
        }
        released
    }
}
