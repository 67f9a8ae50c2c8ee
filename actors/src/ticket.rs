//! A session's request for device time, with the cache and the stream that it lends for it.
//!
//! A ticket has one owner at a time: the session makes it, the supervisor queues it, the step
//! thread runs it, and it goes back the same way only when no step in flight uses its pages.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use actorlm_backends::Sampler;
use ractor::ActorRef;

use crate::kv_cache::KvCache;
use crate::pool::Stream;
use crate::session::Message;
use crate::step::Counts;
use crate::{Error, FinishReason, SessionId};

/// The most tokens that are computed ahead of a reader.
pub(crate) const CREDIT_TOKENS: usize = 64;
/// A reader renews its credit each time it has taken this many.
const RENEWAL_TOKENS: usize = CREDIT_TOKENS / 2;

/// Later operations have higher ids. None is used twice, so a stale message matches nothing.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct TicketId(pub u64);

/// How a ticket is steered while others hold it. After a change that could unblock or end it, the
/// supervisor must be told to look again.
#[derive(Default)]
pub(crate) struct Control {
    cancelled: AtomicBool,
    taken: AtomicUsize,
}

impl Control {
    pub fn cancel(&self) {
        self.cancelled.store(true, Ordering::Release);
    }

    /// Notes that the reader took a token, and says whether that renewed the credit.
    pub fn take_token(&self) -> bool {
        (self.taken.fetch_add(1, Ordering::AcqRel) + 1).is_multiple_of(RENEWAL_TOKENS)
    }

    pub fn taken(&self) -> usize {
        self.taken.load(Ordering::Acquire)
    }
}

/// What a session holds on the device.
pub(crate) struct Residence {
    pub cache: KvCache,
    pub stream: Option<Stream>,
}

pub(crate) struct Ticket {
    pub id: TicketId,
    pub session: SessionId,
    pub owner: ActorRef<Message>,
    pub control: Arc<Control>,
    pub residence: Residence,
    /// The history, followed by every token sampled for it, even past the end.
    pub tokens: Vec<u32>,
    /// The length of the history that the ticket began with.
    pub prompt_len: usize,
    /// `None` for an append.
    pub decoding: Option<Decoding>,
    pub failure: Option<Error>,
}

/// The part of a generation that the step thread needs.
pub(crate) struct Decoding {
    pub sampler: Sampler,
    pub counts: Counts,
    pub end_tokens: Vec<u32>,
    /// The longest that the history may grow.
    pub max_len: usize,
    pub finish_reason: Option<FinishReason>,
}

impl Ticket {
    /// The positions that must be computed before the next draw, or for an append, in all. An
    /// append leaves its last token for a generation to compute, so no logits are stored.
    pub fn target_len(&self) -> usize {
        self.tokens.len() - usize::from(self.decoding.is_none())
    }

    /// Whether no more steps should be planned.
    pub fn is_over(&self) -> bool {
        let done = match &self.decoding {
            Some(decoding) => decoding.finish_reason.is_some(),
            None => self.residence.cache.len() == self.target_len(),
        };
        done || self.failure.is_some() || self.control.cancelled.load(Ordering::Acquire)
    }

    /// Whether the reader has room for another token, beyond `awaited` that are being drawn.
    pub fn has_credit(&self, awaited: usize) -> bool {
        let renewed = self.control.taken() / RENEWAL_TOKENS * RENEWAL_TOKENS;
        self.tokens.len() - self.prompt_len + awaited < renewed + CREDIT_TOKENS
    }
}
