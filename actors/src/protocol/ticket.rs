//! A ticket: one operation's request for device time, with the KV cache and the stream that the session lends for it.
//!
//! A ticket has one owner at a time. The session's actor makes it, the scheduler queues it, and the step
//! thread runs it. It goes back to the session only when no step or transfer uses its pages.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use actorlm_backends::{MAX_STATE_LAG, PAGE_TOKENS, SamplingParams, StreamId, Transfer};
use ractor::ActorRef;

use super::{Constraint, Reclaim, Scoring, SessionMessage, SessionRecord, TicketImages};
use crate::draft::AcceptanceStats;
use crate::ids::TicketId;
use crate::memory::{DeviceLease, PromptShape};
use crate::min_length::MinLength;
use crate::shared::SharedState;
use crate::token_counts::TokenCounts;
use crate::{Activity, Error, SavedKv};

/// The most tokens that are computed ahead of a reader.
pub(crate) const CREDIT_TOKENS: usize = 64;
/// A reader renews its credit each time it has taken this many.
const RENEWAL_TOKENS: usize = CREDIT_TOKENS / 2;
/// The same two for a model with a recurrent state, which must be able to undo all that its reader has not taken.
const SHORT_CREDIT_TOKENS: usize = MAX_STATE_LAG - PAGE_TOKENS;
const SHORT_RENEWAL_TOKENS: usize = SHORT_CREDIT_TOKENS / 3;

/// Where a ticket is in its life.
///
/// ```text
///  WaitingForPrefix ◄──► Waiting ◄───────────────┐ the pool ran dry, or preempted
///                        │  ▲  └── admitted ──► Running ──► Finished
///              preempted │  │                    │
///                        ▼  │ unblocked          │ paused, slow reader,
///                   Parking ┴──◄──► Blocked ◄────┘ slow grammar, image, rate limit
///                              preempted
/// ```
///
/// A new ticket is `Waiting`, or `Parking` if its task is to park. Any state leads to `Finished` when the
/// device is lost. Cancelling sets a flag in [`TicketControl`]; the scheduler or the step thread then returns the ticket.
pub(crate) enum TicketState {
    /// It can run as soon as there are pages and a stream for it.
    Waiting,
    /// A running ticket is computing pages that this one will find in the prefix cache.
    WaitingForPrefix,
    Blocked(BlockReason),
    /// Its KV is on its way to the host, or queued to go there. The requests are answered when it has arrived.
    Parking(Vec<Reclaim>),
    /// The step thread has it.
    Running,
    /// Nothing more will be submitted for it, though steps may still be in flight. An export has its result here.
    Finished(Result<Option<SavedKv>, Error>),
}

/// Why a ticket that has work left cannot take a step.
#[derive(Clone, Copy)]
pub(crate) enum BlockReason {
    Paused,
    /// The reader has used up its credit.
    SlowReader,
    /// The grammar is slow, and its mask for the next token is not ready.
    AwaitingMask,
    /// The next image that it must compute is being encoded.
    AwaitingImage,
    /// The session's token rate allows no token before this instant.
    RateLimited(Instant),
}

impl TicketState {
    /// The state as admins see it.
    pub fn activity(&self) -> Activity {
        match self {
            Self::Waiting
            | Self::WaitingForPrefix
            | Self::Blocked(BlockReason::AwaitingMask | BlockReason::AwaitingImage) => {
                Activity::Waiting
            }
            Self::Blocked(BlockReason::Paused) => Activity::Paused,
            Self::Blocked(BlockReason::SlowReader) => Activity::Stalled,
            Self::Blocked(BlockReason::RateLimited(_)) => Activity::Throttled,
            Self::Parking(_) => Activity::Parking,
            Self::Running => Activity::Running,
            Self::Finished(_) => Activity::Idle,
        }
    }
}

/// What a ticket is for. It never changes.
pub(crate) enum Task {
    /// Compute the KV of the history.
    Append,
    Generate(Box<Decoding>),
    /// Compute the log-probabilities of the history's last tokens.
    Score(Scoring),
    /// Read the KV into bytes.
    Export,
    /// Write the KV from bytes.
    Import(SavedKv),
    /// Move an idle session's KV to the host.
    Park,
}

/// The part of a generation that the step thread needs.
pub(crate) struct Decoding {
    pub params: SamplingParams,
    pub counts: TokenCounts,
    pub end_tokens: Vec<u32>,
    /// Where the prompt's first end token ends, if the model has a recurrent state.
    pub first_message_len: Option<usize>,
    /// The longest that the history may grow, unless the session's own limits say less.
    pub max_len: usize,
    pub min_length: Option<MinLength>,
    pub constraint: Option<Constraint>,
    pub acceptance: AcceptanceStats,
}

/// Signals to and from a ticket while the scheduler or the step thread has it. After a change that could
/// unblock or end the ticket, the supervisor must be sent a `Review`.
#[derive(Default)]
pub(crate) struct TicketControl {
    cancelled: AtomicBool,
    /// The scheduler wants it back from the step thread, to give its pages or its stream to another tenant.
    pub preempted: AtomicBool,
    /// When its first step was planned.
    pub first_step: OnceLock<Instant>,
    taken: AtomicUsize,
    has_short_credit: AtomicBool,
    /// Other tickets wait for this one's KV up to this position.
    pub awaited_position: AtomicUsize,
    /// How many tokens of the prompt the ticket has computed, as against found in a cache.
    pub computed_tokens: AtomicUsize,
}

impl TicketControl {
    pub fn cancel(&self) {
        self.cancelled.store(true, Ordering::Release);
    }

    pub fn is_cancelled(&self) -> bool {
        self.cancelled.load(Ordering::Acquire)
    }

    /// It must be called before the first token is sampled.
    pub fn shorten_credit(&self) {
        self.has_short_credit.store(true, Ordering::Relaxed);
    }

    /// The credit, and the tokens after which it is renewed.
    fn credit_terms(&self) -> (usize, usize) {
        match self.has_short_credit.load(Ordering::Relaxed) {
            true => (SHORT_CREDIT_TOKENS, SHORT_RENEWAL_TOKENS),
            false => (CREDIT_TOKENS, RENEWAL_TOKENS),
        }
    }

    /// Notes that the reader took a token, and says whether that renewed the credit.
    pub fn take_token(&self) -> bool {
        let (_, renewal) = self.credit_terms();
        (self.taken.fetch_add(1, Ordering::AcqRel) + 1).is_multiple_of(renewal)
    }

    pub fn taken(&self) -> usize {
        self.taken.load(Ordering::Acquire)
    }
}

pub(crate) struct Ticket {
    pub id: TicketId,
    pub session: Arc<SessionRecord>,
    /// The actor that made it. If that has died, the session's next actor knows nothing of the ticket.
    pub owner: ActorRef<SessionMessage>,
    pub control: Arc<TicketControl>,
    pub lease: DeviceLease,
    /// The history, followed by every token sampled for it, even past the end of the generation.
    pub tokens: Vec<u32>,
    pub images: TicketImages,
    /// The length of the history that the ticket began with.
    pub prompt_len: usize,
    pub task: Task,
    pub state: TicketState,
    /// The step thread tells the scheduler as it computes the positions below this, for tickets that wait for the prefix.
    pub report_progress_until: usize,
}

/// What a session gets back of its ticket. It has no reference to the actor, so it cannot keep a dead
/// actor's mailbox, and with that itself, alive.
pub(crate) struct ReturnedTicket {
    pub id: TicketId,
    pub lease: DeviceLease,
    pub outcome: Result<Option<SavedKv>, Error>,
}

impl Ticket {
    pub fn decoding(&self) -> Option<&Decoding> {
        match &self.task {
            Task::Generate(decoding) => Some(decoding),
            _ => None,
        }
    }

    pub fn takes_steps(&self) -> bool {
        matches!(self.task, Task::Append | Task::Generate(_) | Task::Score(_))
    }

    pub fn is_parking(&self) -> bool {
        matches!(self.state, TicketState::Parking(_))
    }

    pub fn has_failed(&self) -> bool {
        matches!(self.state, TicketState::Finished(Err(_)))
    }

    /// Ends the ticket, and rejects its pending park requests. It must have no transfer in flight.
    pub fn finish(&mut self, outcome: Result<Option<SavedKv>, Error>) {
        if let TicketState::Parking(reclaims) =
            std::mem::replace(&mut self.state, TicketState::Finished(outcome))
        {
            // It may hold one of the streams that are kept for parking.
            self.lease.stream = None;
            for reclaim in reclaims {
                reclaim.refuse();
            }
        }
    }

    /// Whether it has finished, was cancelled, or finds its task already done.
    pub fn has_no_work_left(&self) -> bool {
        let is_done = match &self.task {
            Task::Generate(_) => false,
            Task::Append => self.lease.cache.len() == self.target_len(),
            Task::Score(scoring) => scoring.next_position() == self.target_len(),
            Task::Export | Task::Import(_) => self.target_len() == 0,
            Task::Park => true,
        };
        is_done || matches!(self.state, TicketState::Finished(_)) || self.control.is_cancelled()
    }

    pub fn stream(&self) -> StreamId {
        self.lease
            .stream
            .as_ref()
            .expect("admitted with a stream")
            .id
    }

    /// The positions that must have KV before the next token is sampled, or when the task is done. An
    /// append leaves its last token for a generation to compute, so no logits need be stored.
    pub fn target_len(&self) -> usize {
        match &self.task {
            Task::Generate(_) => self.tokens.len(),
            Task::Append | Task::Score(_) => self.tokens.len() - 1,
            Task::Import(saved) => saved.tokens,
            Task::Export | Task::Park => self.lease.cache.len(),
        }
    }

    /// The tokens whose KV may come from a cache. The others are computed for their logits.
    pub fn reusable_len(&self) -> usize {
        match &self.task {
            Task::Score(scoring) => scoring.next_position(),
            _ => self.tokens.len() - 1,
        }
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
        let (credit, renewal) = self.control.credit_terms();
        let renewed = self.control.taken() / renewal * renewal;
        (renewed + credit).saturating_sub(self.tokens.len() - self.prompt_len)
    }

    /// The positions whose KV stays if the operation ends now. A reader keeps the tokens that it has taken.
    pub fn settled_len(&self) -> usize {
        self.prompt_len + self.control.taken() - 1
    }

    /// Takes what the prefix cache has of its tokens, and returns how many positions that gains.
    pub fn match_prefix(&mut self) -> usize {
        let prompt = self.decoding().map(|decoding| PromptShape {
            first_message_len: decoding.first_message_len,
            len: self.prompt_len,
        });
        let prefix = &self.tokens[..self.reusable_len()];
        let matched = self.lease.cache.match_prefix(prefix, &self.images.spans);
        self.lease.cache.plan_checkpoints(prompt);
        matched
    }

    /// What keeps it from another step, given that `samples_in_flight` tokens are being sampled already.
    pub fn block_reason(
        &self,
        shared: &SharedState,
        samples_in_flight: usize,
    ) -> Option<BlockReason> {
        if !self.takes_steps() {
            return None;
        }
        let scheduling = self.session.scheduling.lock();
        let is_group_paused = shared.paused.load(Ordering::Relaxed)
            || self.session.tenant.paused.load(Ordering::Relaxed);
        if scheduling.paused || is_group_paused {
            return Some(BlockReason::Paused);
        } else if self.images.is_waiting() {
            return Some(BlockReason::AwaitingImage);
        }
        let decoding = self.decoding()?;
        if samples_in_flight >= self.credit() {
            Some(BlockReason::SlowReader)
        } else if decoding
            .constraint
            .as_ref()
            .is_some_and(|constraint| constraint.must_wait(samples_in_flight))
        {
            Some(BlockReason::AwaitingMask)
        } else {
            scheduling
                .due
                .filter(|due| *due > Instant::now())
                .map(BlockReason::RateLimited)
        }
    }

    /// Has its session encode the next image that has no KV, unless it has that one's embeddings.
    pub fn request_image(&mut self) {
        let cache = &self.lease.cache;
        if let Some(request) = self.images.advance(cache.len(), cache.root_hash()) {
            // If the actor is gone, it has cancelled the ticket.
            let _ = self
                .owner
                .cast(SessionMessage::EncodeImage(self.id, Box::new(request)));
        }
    }

    /// Sends the lease and the outcome to the session's actor. If that has died, this frees the pages.
    pub fn return_to_owner(self) {
        let TicketState::Finished(outcome) = self.state else {
            unreachable!("only a finished ticket goes back");
        };
        let returned = ReturnedTicket {
            id: self.id,
            lease: self.lease,
            outcome,
        };
        let _ = self
            .owner
            .cast(SessionMessage::Returned(Box::new(returned)));
    }

    /// The next work for its own stream, if any.
    pub fn next_transfer(&mut self) -> Option<Transfer> {
        if self.lease.cache.pending_copies() > 0 {
            return Some(self.lease.cache.copies());
        }
        if self.is_parking() || self.has_no_work_left() {
            return None;
        }
        match &mut self.task {
            Task::Export => Some(self.lease.cache.export()),
            Task::Import(saved) => {
                let bytes = std::mem::take(&mut saved.bytes);
                Some(self.lease.cache.import(SavedKv { bytes, ..*saved }))
            }
            _ => None,
        }
    }

    /// Handles the end of the transfer that [`next_transfer`](Self::next_transfer) gave.
    pub fn end_transfer(&mut self, bytes: Vec<u8>) {
        if self.lease.cache.pending_copies() > 0 {
            self.lease.cache.finish_copies();
        } else {
            let saved = matches!(self.task, Task::Export).then(|| self.lease.cache.saved(bytes));
            self.finish(Ok(saved));
        }
    }
}
