//! A session's request for device time, with the cache and the stream that it lends for it.
//!
//! A ticket has one owner at a time: the session makes it, the supervisor queues it, the step
//! thread runs it, and it goes back the same way only when no step or transfer uses its pages.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::Instant;

use actorlm_backends::{Sampler, StreamId, Transfer};
use parking_lot::Mutex;
use ractor::ActorRef;

use crate::board::Board;
use crate::draft::Trust;
use crate::memory::Residence;
use crate::session::{Message, Record};
use crate::step::Counts;
use crate::supervisor::Reclaim;
use crate::{Error, FinishReason, SavedKv};

/// The most tokens that are computed ahead of a reader.
pub(crate) const CREDIT_TOKENS: usize = 64;
/// A reader renews its credit each time it has taken this many.
const RENEWAL_TOKENS: usize = CREDIT_TOKENS / 2;

/// Later operations have higher ids. None is used twice, so a stale message matches nothing.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct TicketId(pub u64);

/// How a ticket is steered while others hold it. After a change that could unblock or end it, the
/// supervisor must be told to look again.
#[derive(Default)]
pub(crate) struct Control {
    cancelled: AtomicBool,
    taken: AtomicUsize,
    /// Other tickets wait for this one's KV up to this position.
    pub followed_to: AtomicUsize,
    /// How many tokens of the prompt it has computed itself.
    pub computed_tokens: AtomicUsize,
    /// The latest mask of a guided generation, after the position that it is for.
    pub mask: Mutex<Option<(usize, Arc<[u32]>)>>,
}

impl Control {
    pub fn cancel(&self) {
        self.cancelled.store(true, Ordering::Release);
    }

    pub fn is_cancelled(&self) -> bool {
        self.cancelled.load(Ordering::Acquire)
    }

    /// Notes that the reader took a token, and says whether that renewed the credit.
    pub fn take_token(&self) -> bool {
        (self.taken.fetch_add(1, Ordering::AcqRel) + 1).is_multiple_of(RENEWAL_TOKENS)
    }

    pub fn taken(&self) -> usize {
        self.taken.load(Ordering::Acquire)
    }
}

pub(crate) struct Ticket {
    pub id: TicketId,
    pub session: Arc<Record>,
    /// The incarnation that made it.
    pub owner: ActorRef<Message>,
    pub control: Arc<Control>,
    pub residence: Residence,
    /// The history, followed by every token sampled for it, even past the end.
    pub tokens: Vec<u32>,
    /// The length of the history that the ticket began with.
    pub prompt_len: usize,
    pub goal: Goal,
    /// While there are any, it is on its way to the host, whatever its goal.
    pub reclaims: Vec<Reclaim>,
    /// The supervisor is told as it computes the positions below this.
    pub leads_to: usize,
    pub failure: Option<Error>,
}

/// What a session gets back of its ticket. It has no reference to the actor, so it cannot keep a dead
/// one's mailbox, and with that itself, alive.
pub(crate) struct Ended {
    pub id: TicketId,
    pub residence: Residence,
    pub outcome: Result<Option<SavedKv>, Error>,
}

pub(crate) enum Goal {
    Append,
    Generate(Decoding),
    Export,
    Import(SavedKv),
    /// Nothing is left to do. An export leaves its result here.
    Reached(Option<SavedKv>),
}

/// The part of a generation that the step thread needs.
pub(crate) struct Decoding {
    pub sampler: Sampler,
    pub counts: Counts,
    pub end_tokens: Vec<u32>,
    /// The longest that the history may grow, unless the session's own limits say less.
    pub max_len: usize,
    pub finish_reason: Option<FinishReason>,
    pub is_guided: bool,
    pub trust: Trust,
}

/// Why a ticket that is not over takes no step.
pub(crate) enum Hold {
    Paused,
    Reader,
    Mask,
    Until(Instant),
}

impl Ticket {
    pub fn decoding(&self) -> Option<&Decoding> {
        match &self.goal {
            Goal::Generate(decoding) => Some(decoding),
            _ => None,
        }
    }

    pub fn takes_steps(&self) -> bool {
        matches!(self.goal, Goal::Append | Goal::Generate(_))
    }

    pub fn is_parking(&self) -> bool {
        !self.reclaims.is_empty()
    }

    pub fn stream(&self) -> StreamId {
        self.residence
            .stream
            .as_ref()
            .expect("admitted with a stream")
            .id
    }

    /// The positions that must have KV before the next draw, or in the end. An append leaves its
    /// last token for a generation to compute, so no logits are stored.
    pub fn target_len(&self) -> usize {
        match &self.goal {
            Goal::Generate(_) => self.tokens.len(),
            Goal::Append => self.tokens.len() - 1,
            Goal::Import(saved) => saved.tokens,
            Goal::Export | Goal::Reached(_) => self.residence.cache.len(),
        }
    }

    /// Whether nothing more should be done for its goal.
    pub fn is_over(&self) -> bool {
        let done = match &self.goal {
            Goal::Generate(decoding) => decoding.finish_reason.is_some(),
            Goal::Append => self.residence.cache.len() == self.target_len(),
            Goal::Export | Goal::Import(_) => self.target_len() == 0,
            Goal::Reached(_) => true,
        };
        done || self.is_abandoned()
    }

    pub fn is_abandoned(&self) -> bool {
        self.failure.is_some() || self.control.is_cancelled()
    }

    /// The longest that a generation's history may grow, by the limits as they are now.
    pub fn max_len(&self) -> Option<usize> {
        let asked = self.decoding()?.max_len;
        let limits = self.session.policy().length_limits;
        let generated = limits
            .max_tokens
            .map(|count| self.prompt_len.saturating_add(count));
        [Some(asked), generated, limits.max_history]
            .into_iter()
            .flatten()
            .min()
    }

    /// How many more tokens its reader has room for.
    pub fn credit(&self) -> usize {
        let renewed = self.control.taken() / RENEWAL_TOKENS * RENEWAL_TOKENS;
        (renewed + CREDIT_TOKENS).saturating_sub(self.tokens.len() - self.prompt_len)
    }

    /// What keeps it from a step, beyond `awaited` tokens that are being drawn.
    pub fn hold(&self, board: &Board, awaited: usize) -> Option<Hold> {
        if !self.takes_steps() {
            return None;
        }
        let steering = self.session.steering.lock();
        let has_mask = || matches!(*self.control.mask.lock(), Some((position, _)) if position == self.tokens.len() + awaited);
        if steering.paused || board.paused.load(Ordering::Relaxed) {
            Some(Hold::Paused)
        } else if awaited >= self.credit() {
            Some(Hold::Reader)
        } else if self.decoding().is_some_and(|decoding| decoding.is_guided) && !has_mask() {
            Some(Hold::Mask)
        } else {
            let due = steering
                .due
                .filter(|due| self.decoding().is_some() && *due > Instant::now());
            due.map(Hold::Until)
        }
    }

    /// If the session has died, this frees the pages.
    pub fn return_to_owner(self) {
        let outcome = match (self.failure, self.goal) {
            (Some(failure), _) => Err(failure),
            (None, Goal::Reached(saved)) => Ok(saved),
            (None, _) => Ok(None),
        };
        let ended = Ended {
            id: self.id,
            residence: self.residence,
            outcome,
        };
        let _ = self.owner.cast(Message::Returned(Box::new(ended)));
    }

    /// The work on its own stream that comes next, if any.
    pub fn next_transfer(&mut self) -> Option<Transfer> {
        let is_done = self.is_over() || self.is_parking();
        let cache = &mut self.residence.cache;
        match &mut self.goal {
            _ if cache.moving() > 0 => Some(cache.copies()),
            _ if is_done => None,
            Goal::Export => Some(cache.export()),
            Goal::Import(saved) => {
                let bytes = std::mem::take(&mut saved.bytes);
                Some(cache.import(SavedKv { bytes, ..*saved }))
            }
            _ => None,
        }
    }

    /// Takes in the end of [`next_transfer`](Self::next_transfer).
    pub fn end_transfer(&mut self, bytes: Vec<u8>) {
        let cache = &mut self.residence.cache;
        if cache.moving() > 0 {
            cache.arrive();
        } else {
            let saved = SavedKv {
                tokens: cache.len(),
                bytes,
            };
            self.goal = Goal::Reached(matches!(self.goal, Goal::Export).then_some(saved));
        }
    }
}
