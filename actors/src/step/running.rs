//! A ticket in the running set: what it has in flight, what it could compute next, and what becomes of its sampled tokens.

use std::sync::atomic::Ordering;
use std::time::Instant;

use actorlm_backends::{
    Dispatch, ImageRows, Input, LATE_MASK, LogitAdjustment, Penalties, SampleRequest, SampledToken,
    Sequence,
};

use super::batching::{Candidate, Rank};
use crate::draft::{Draft, DraftRequest, DraftThreshold};
use crate::protocol::{Constraint, Mask, SessionMessage, Task, Ticket, TicketState};
use crate::shared::SharedState;
use crate::{Error, FinishReason};

/// A ticket's next step is queued before its last has ended. The host then lacks only the one token
/// that the device feeds to that step.
const MAX_STEPS_IN_FLIGHT: usize = 2;
/// Each step adds this, divided by the session's priority, to a ticket's pass.
const STRIDE: u64 = 1 << 20;
/// After every so many tokens, a generation refreshes the cached sliding window at the end of its
/// prompt, which the next turn may need.
const REFRESH_TOKENS: usize = 64;

pub(super) struct RunningTicket {
    pub ticket: Box<Ticket>,
    steps_in_flight: usize,
    samples_in_flight: usize,
    /// Its virtual time in stride scheduling.
    pub pass: u64,
    /// If set, the ticket waits for each step to end, as a draft needs the whole history.
    pub wants_draft: bool,
    /// The grammar's masks for the latest step that it began, if they were ready.
    masks: Vec<Mask>,
    late_mask: Option<LateMask>,
    draft: Option<DraftInFlight>,
    /// The tiles in the latest step that it began.
    tiles: Vec<ImageRows>,
}

/// What has become of a mask that was not ready when the ticket's latest step began.
#[derive(Clone, Copy, PartialEq, Eq)]
enum LateMask {
    Awaited,
    /// The step samples without it, so its token is thrown away and its position computed again.
    Missed,
}

/// A draft that a step is verifying.
struct DraftInFlight {
    /// The history's last token, and then the draft.
    input: Vec<u32>,
    /// The adjustments after each token of the draft, if they change.
    adjustments: Vec<Vec<LogitAdjustment>>,
    expected_accepted: f32,
}

/// The positions that one step computes for a ticket, and how many tokens it samples.
#[derive(Clone, Copy)]
pub(super) struct Chunk {
    pub start: usize,
    pub end: usize,
    pub samples: usize,
    /// How many of its tokens the back end drafts.
    pub device_drafts: usize,
}

impl RunningTicket {
    pub fn new(ticket: Box<Ticket>, pass: u64) -> Self {
        Self {
            ticket,
            steps_in_flight: 0,
            samples_in_flight: 0,
            pass,
            wants_draft: false,
            masks: Vec::new(),
            late_mask: None,
            draft: None,
            tiles: Vec::new(),
        }
    }

    /// The tokens that it must compute before it can sample, or before its append is done.
    fn uncomputed_tokens(&self) -> usize {
        self.ticket.target_len() + self.samples_in_flight - self.ticket.lease.cache.len()
    }

    /// Whether it must see the end of its step in flight before its next draft can be made.
    pub fn waits_to_draft(&self) -> bool {
        self.wants_draft && self.steps_in_flight > 0
    }

    fn constraint(&self) -> Option<&Constraint> {
        self.ticket.decoding()?.constraint.as_ref()
    }

    /// The longest draft that its generation can take now, if it can take any.
    fn room_for_draft(&self) -> Option<usize> {
        let ticket = &self.ticket;
        let room = ticket
            .max_len()?
            .saturating_sub(ticket.tokens.len())
            .min(ticket.credit());
        let is_unlimited =
            !ticket.has_no_work_left() && ticket.session.policy().token_rate.is_none();
        (is_unlimited && room > 1 && self.uncomputed_tokens() == 1).then(|| room - 1)
    }

    /// The same for a draft that the step itself makes. Penalties and grammars would need its tokens on the host.
    pub fn room_for_device_draft(&self) -> Option<usize> {
        let decoding = self.ticket.decoding()?;
        self.room_for_draft().filter(|_| {
            decoding.constraint.is_none() && decoding.params.penalties == Penalties::NONE
        })
    }

    /// Whether it generates at a temperature above 0.
    pub fn is_sampling(&self) -> bool {
        self.ticket
            .decoding()
            .is_some_and(|decoding| decoding.params.temperature > 0.0)
    }

    /// What it would ask of a drafter, if its generation can take a draft at all.
    pub fn draft_request(&self, threshold: DraftThreshold) -> Option<DraftRequest<'_>> {
        let ticket = &self.ticket;
        let decoding = ticket
            .decoding()
            .filter(|decoding| decoding.constraint.is_none())?;
        Some(DraftRequest {
            ticket: ticket.id,
            tenant: &ticket.session.tenant,
            cache_salt: ticket.session.cache_salt,
            history: &ticket.tokens,
            params: &decoding.params,
            max_tokens: decoding
                .acceptance
                .longest_draft()
                .min(self.room_for_draft()?),
            threshold: decoding.acceptance.adjust(threshold),
        })
    }

    /// Up to `max_tokens` of those that its grammar forces next.
    pub fn forced_draft(&self, max_tokens: usize) -> Option<Draft> {
        let constraint = self.constraint().filter(|_| self.steps_in_flight == 0)?;
        let mut tokens = constraint.forced_from(self.ticket.tokens.len());
        tokens.truncate(self.room_for_draft()?.min(max_tokens));
        Some(Draft {
            expected_accepted: tokens.len() as f32,
            tokens,
            is_made_on_device: false,
        })
    }

    /// Whether its latest step has a late mask that is yet to be bound.
    pub fn awaits_mask(&self) -> bool {
        self.late_mask == Some(LateMask::Awaited)
    }

    /// Whether the token that this mask follows has been sampled.
    pub fn has_asked_for_mask(&self) -> bool {
        self.samples_in_flight == 1
    }

    /// That mask, if it has come.
    pub fn late_mask(&self) -> Option<Mask> {
        let is_valid = self.has_asked_for_mask() && !self.ticket.has_no_work_left();
        let constraint = self.constraint().filter(|_| is_valid)?;
        constraint
            .masks_from(self.ticket.tokens.len())
            .into_iter()
            .next()
    }

    /// Notes that its latest step's sampling has been queued, with or without the mask.
    pub fn end_wait_for_mask(&mut self, has_mask: bool) {
        self.late_mask = None;
        if !has_mask && !self.ticket.has_no_work_left() {
            self.late_mask = Some(LateMask::Missed);
            self.constraint().expect("it has a mask").note_miss();
        }
    }

    pub fn is_constrained(&self) -> bool {
        self.constraint().is_some()
    }

    fn can_step(&self, shared: &SharedState) -> bool {
        let ticket = &self.ticket;
        // With no sample in flight it always takes one more, as only a token can end a generation.
        let is_at_limit = |max_len| {
            self.samples_in_flight > 0 && ticket.tokens.len() + self.samples_in_flight >= max_len
        };
        matches!(ticket.state, TicketState::Running)
            && !ticket.control.preempted.load(Ordering::Relaxed)
            && self.steps_in_flight < MAX_STEPS_IN_FLIGHT
            && !self.waits_to_draft()
            && self.draft.is_none()
            && self.late_mask.is_none()
            && !(self.samples_in_flight > 0
                && self
                    .constraint()
                    .is_some_and(|constraint| constraint.expects_draft(ticket.tokens.len())))
            && !ticket.has_no_work_left()
            && self.uncomputed_tokens() > 0
            && ticket.images.computable(ticket.lease.cache.len()) > 0
            && ticket
                .block_reason(shared, self.samples_in_flight)
                .is_none()
            && !ticket.max_len().is_some_and(is_at_limit)
    }

    pub fn candidate(&self, shared: &SharedState, dispatch: Dispatch) -> Option<Candidate> {
        if !self.can_step(shared) {
            return None;
        }
        let ticket = &self.ticket;
        // A prefix that other tickets wait for goes first, as if it were a short prompt of its own.
        let awaited_position = ticket.control.awaited_position.load(Ordering::Relaxed);
        let tokens = match awaited_position.saturating_sub(ticket.lease.cache.len()) {
            0 => self.uncomputed_tokens(),
            awaited => awaited.min(self.uncomputed_tokens()),
        };
        let queued_steps = match dispatch {
            Dispatch::Streams => self.steps_in_flight,
            Dispatch::Batched | Dispatch::Serial => 0,
        };
        Some(Candidate {
            ticket: ticket.id,
            tenant: ticket.session.tenant.id,
            weight: ticket.session.tenant.weight(),
            tokens: tokens
                .min(ticket.images.computable(ticket.lease.cache.len()))
                .min(ticket.lease.cache.max_step_tokens()),
            priority: ticket.session.policy().priority,
            rank: Rank {
                queued_steps,
                pass: self.pass,
            },
        })
    }

    /// Whether it has left the device and cannot go on without the scheduler.
    pub fn should_leave(&self, shared: &SharedState) -> bool {
        self.steps_in_flight == 0 && !self.can_step(shared)
    }

    /// Shortens a chunk of `tokens` that is to be scored, so that it takes no more than its own sample and the `spare` ones.
    pub fn fit_scores(&self, tokens: usize, spare: &mut usize) -> usize {
        let Task::Score(scoring) = &self.ticket.task else {
            return tokens;
        };
        let unscored = scoring
            .next_position()
            .saturating_sub(self.ticket.lease.cache.len());
        let tokens = tokens.min(unscored + 1 + *spare);
        *spare -= tokens.saturating_sub(unscored + 1);
        tokens
    }

    /// Allocates the pages for a step of `tokens` tokens, and for `draft` if there are enough. If the pool
    /// has too few for the tokens, the ticket goes back to waiting.
    ///
    /// `tenant_pass` is the furthest pass that has been served among its tenant's tickets. No ticket starts behind it, so none can
    /// save up turns while every ticket fits the step.
    pub fn begin_step(
        &mut self,
        tokens: usize,
        draft: Option<Draft>,
        tenant_pass: u64,
    ) -> Option<Chunk> {
        let reaches_the_end = tokens == self.uncomputed_tokens();
        let ticket = &mut *self.ticket;
        let start = ticket.lease.cache.len();
        let awaited_position = ticket.control.awaited_position.load(Ordering::Relaxed);
        ticket.lease.cache.plan_branch(awaited_position);
        if !ticket.lease.cache.grow(tokens) {
            ticket.state = TicketState::Waiting;
            return None;
        }
        self.tiles = ticket.images.rows(start..start + tokens);
        ticket.images.release_if_past(start + tokens);
        let mut samples = 0;
        let mut device_drafts = 0;
        if let Task::Generate(decoding) = &ticket.task {
            samples = usize::from(reaches_the_end);
            if let Some(constraint) = decoding.constraint.as_ref().filter(|_| reaches_the_end) {
                self.masks = match self.samples_in_flight {
                    0 => constraint.masks_from(ticket.tokens.len()),
                    _ => Vec::new(),
                };
                self.late_mask = self.masks.is_empty().then_some(LateMask::Awaited);
            }
            if let Some(draft) = draft
                && !draft.tokens.is_empty()
                && ticket.lease.cache.grow(draft.tokens.len())
            {
                samples += draft.tokens.len();
                if draft.is_made_on_device {
                    device_drafts = draft.tokens.len();
                }
                self.draft = Some(DraftInFlight {
                    input: [&ticket.tokens[start..], &draft.tokens].concat(),
                    adjustments: decoding.counts.after_each(&draft.tokens),
                    expected_accepted: draft.expected_accepted,
                });
            }
        }
        let settled_len = ticket.settled_len();
        ticket.lease.cache.begin_step(settled_len);
        // Only a generation's samples become tokens.
        self.samples_in_flight += samples;
        if samples > 0 {
            ticket
                .session
                .scheduling
                .lock()
                .count_sample(Instant::now());
        }
        if let Task::Score(scoring) = &ticket.task {
            samples = (start + tokens).saturating_sub(start.max(scoring.next_position()));
        }
        if start < ticket.prompt_len && ticket.control.taken() == 0 {
            let prompt_tokens = tokens.min(ticket.prompt_len - start);
            ticket
                .control
                .computed_tokens
                .fetch_add(prompt_tokens, Ordering::Relaxed);
        }
        ticket.control.first_step.get_or_init(Instant::now);
        ticket
            .session
            .tenant
            .computed_tokens
            .add(ticket.lease.cache.len() - start);
        self.steps_in_flight += 1;
        self.pass =
            self.pass.max(tenant_pass) + STRIDE / u64::from(ticket.session.policy().priority);
        Some(Chunk {
            start,
            end: ticket.lease.cache.len(),
            samples,
            device_drafts,
        })
    }

    pub fn sequence(&self, chunk: Chunk) -> Sequence<'_> {
        let ticket = &self.ticket;
        let input = match (&self.draft, ticket.tokens.get(chunk.start..chunk.end)) {
            (Some(draft), _) if chunk.device_drafts > 0 => Input::Drafted {
                anchor: draft.input[0],
                tokens: chunk.device_drafts,
            },
            (Some(draft), _) => Input::Tokens(&draft.input),
            // A failed ticket's KV is thrown away, so it needs no memory for images.
            (None, Some(tokens)) if self.tiles.is_empty() || ticket.has_failed() => {
                Input::Tokens(tokens)
            }
            (None, Some(tokens)) => Input::WithImages(tokens, &self.tiles),
            (None, None) => Input::LastSampled,
        };
        Sequence {
            stream: ticket.stream(),
            start: chunk.start,
            input,
            tables: ticket.lease.cache.page_tables(),
            state: ticket.lease.cache.state_update(),
            samples: (0..chunk.samples)
                .map(|index| self.sample_request(index, chunk.end + 1 + index - chunk.samples))
                .collect(),
        }
    }

    /// How to sample the token at `position`, which follows `index` tokens of the draft.
    fn sample_request(&self, index: usize, position: usize) -> SampleRequest<'_> {
        if let Task::Score(scoring) = &self.ticket.task {
            return scoring.request(position);
        }
        let decoding = self
            .ticket
            .decoding()
            .expect("only generations and scores sample");
        if self.ticket.has_failed() {
            // The result is thrown away, so it needs no memory for adjustments or a mask.
            return SampleRequest {
                params: &decoding.params,
                adjustments: &[],
                mask: None,
            };
        }
        let after_draft = self
            .draft
            .as_ref()
            .and_then(|draft| draft.adjustments.get(index.checked_sub(1)?));
        SampleRequest {
            params: &decoding.params,
            adjustments: after_draft.map_or(decoding.counts.adjustments(), Vec::as_slice),
            mask: match (&decoding.constraint, &decoding.min_length) {
                (Some(_), _) => Some(self.masks.get(index).map_or(LATE_MASK, |mask| mask)),
                (None, min_length) => min_length
                    .as_ref()
                    .and_then(|min_length| min_length.mask_at(position)),
            },
        }
    }

    /// Handles the end of its oldest step in flight, in which the back end made the draft `drafted`, if any. Returns how many draft tokens were accepted.
    pub fn end_step(
        &mut self,
        mut chunk: Chunk,
        mut sampled: &[Option<SampledToken>],
        drafted: &[Option<SampledToken>],
    ) -> usize {
        self.steps_in_flight -= 1;
        self.tiles.clear();
        if let Task::Score(scoring) = &self.ticket.task {
            match Option::<Vec<_>>::from_iter(std::mem::take(&mut sampled).iter().cloned()) {
                Some(scores) => scoring.scores.lock().extend(scores),
                None => self.ticket.finish(Err(Error::NonFiniteLogits)),
            }
        } else {
            self.samples_in_flight -= chunk.samples;
        }
        if chunk.samples > 0
            && self
                .late_mask
                .take_if(|mask| *mask == LateMask::Missed)
                .is_some()
        {
            sampled = &[];
            chunk.end -= 1;
            self.ticket.lease.cache.shrink(chunk.end);
        }
        let mut draft = self.draft.take();
        for (token, drafted) in draft
            .iter_mut()
            .flat_map(|draft| &mut draft.input[1..])
            .zip(drafted)
        {
            *token = drafted.as_ref().map_or(0, |drafted| drafted.chosen.token);
        }
        let accepted = self.accept_tokens(
            sampled,
            draft.as_ref().map_or(&[], |draft| &draft.input[1..]),
        );

        let ticket = &mut *self.ticket;
        if draft.is_some() {
            chunk.end = chunk.start + 1 + accepted;
            ticket.lease.cache.shrink(chunk.end);
        }
        let is_over = ticket.has_no_work_left();
        if let Task::Generate(decoding) = &mut ticket.task {
            if let Some(constraint) = &mut decoding.constraint
                && !is_over
                && !sampled.is_empty()
            {
                constraint.advance(&ticket.tokens);
            }
            match draft.filter(|_| drafted.is_empty()) {
                Some(draft) => decoding
                    .acceptance
                    .record_draft(draft.expected_accepted, accepted),
                None => decoding.acceptance.record_plain_step(),
            }
        }
        if !ticket.has_failed() {
            ticket
                .lease
                .cache
                .insert_prefix(&ticket.tokens[..chunk.end], &ticket.images.spans);
        }
        let is_sound = !ticket.has_failed();
        ticket.lease.cache.end_step(is_sound);
        // What was computed past the end of a generation is rolled back, which needs the window before it.
        if !is_over {
            ticket.lease.cache.slide(chunk.end);
        }
        if chunk.end > ticket.prompt_len
            && (is_over || chunk.end / REFRESH_TOKENS > chunk.start / REFRESH_TOKENS)
        {
            ticket.lease.cache.refresh_windows(ticket.prompt_len);
        }
        accepted
    }

    /// Verifies a draft, which may be empty. A draft token is accepted only if it equals the token that
    /// was sampled at its position, so speculation never changes the output. Every sampled token up to
    /// and including the first mismatch is emitted. Returns how many draft tokens were accepted.
    fn accept_tokens(&mut self, sampled: &[Option<SampledToken>], draft: &[u32]) -> usize {
        for (index, sampled) in sampled.iter().enumerate() {
            let Some(sampled) = sampled else {
                self.ticket.finish(Err(Error::NonFiniteLogits));
                return index;
            };
            self.emit(sampled.clone());
            if draft.get(index) != Some(&sampled.chosen.token) || self.ticket.has_no_work_left() {
                return index;
            }
        }
        // Nothing was sampled, as in a chunk of a prefill.
        0
    }

    /// Sends a token to the session's actor, unless it lies past the end of the generation.
    fn emit(&mut self, sampled: SampledToken) {
        let ticket = &mut *self.ticket;
        let token = sampled.chosen.token;
        let was_over = ticket.has_no_work_left();
        let max_len = ticket.max_len();
        ticket.tokens.push(token);
        let Task::Generate(decoding) = &mut ticket.task else {
            unreachable!("only generations sample");
        };
        if was_over {
            return;
        }
        decoding.counts.add_generated(token);
        let finish_reason = if decoding.end_tokens.contains(&token) {
            Some(FinishReason::EndOfSequence)
        } else if Some(ticket.tokens.len()) >= max_len {
            Some(FinishReason::Length)
        } else {
            None
        };
        if finish_reason.is_some() {
            ticket.finish(Ok(None));
        }
        // If the actor is gone, it has cancelled the ticket.
        let _ = ticket.owner.cast(SessionMessage::Sampled {
            ticket: ticket.id,
            sampled,
            finish_reason,
        });
    }
}
