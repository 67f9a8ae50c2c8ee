//! A ticket in the running set: what it has in flight, and what it could compute next.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use actorlm_backends::{Adjustment, Dispatch, Draw, Input, Row, Sampled};

use super::planner::Demand;
use crate::board::Board;
use crate::draft::{Draft, Odds, Request};
use crate::session::Message;
use crate::ticket::{Goal, Ticket};
use crate::{Error, FinishReason};

/// With two, the host is missing only the token that the device feeds to the second.
const MAX_IN_FLIGHT: usize = 2;
/// A step moves a session this far back in the queue, divided by its priority.
const STRIDE: u64 = 1 << 20;

/// How often a generation renews the cached window at its own start, which the next turn may need.
const REFRESH_TOKENS: usize = 64;

pub(super) struct Runner {
    pub ticket: Box<Ticket>,
    in_flight: usize,
    /// Draws in flight.
    awaited: usize,
    /// Its place in the queue for rows.
    pub pass: u64,
    /// It found the pool dry, so it must go back to the supervisor for pages.
    starved: bool,
    /// It does not run ahead, as a draft needs the whole history.
    pub wants_draft: bool,
    /// Of the latest step that it began.
    mask: Option<Arc<[u32]>>,
    trial: Option<Trial>,
}

/// A draft on its way through a step.
struct Trial {
    /// The history's last token, and then the draft.
    input: Vec<u32>,
    /// After each token of the draft, if they change.
    adjustments: Vec<Vec<Adjustment>>,
    expected: f32,
}

/// One row of a step in flight.
#[derive(Clone, Copy)]
pub(super) struct Chunk {
    pub start: usize,
    pub end: usize,
    pub draws: usize,
}

impl Runner {
    pub fn new(ticket: Box<Ticket>, pass: u64) -> Self {
        Self {
            ticket,
            in_flight: 0,
            awaited: 0,
            pass,
            starved: false,
            wants_draft: false,
            mask: None,
            trial: None,
        }
    }

    fn lacking_tokens(&self) -> usize {
        self.ticket.target_len() + self.awaited - self.ticket.residence.cache.len()
    }

    /// Whether it must see the end of its step in flight before it can say what comes next.
    pub fn holds_back(&self) -> bool {
        self.wants_draft && self.in_flight > 0
    }

    /// What it would ask of a drafter, if its generation can take a draft at all.
    pub fn draft_request(&self, odds: Odds) -> Option<Request<'_>> {
        let ticket = &self.ticket;
        let decoding = ticket.decoding().filter(|decoding| !decoding.is_guided)?;
        let room = ticket
            .max_len()?
            .saturating_sub(ticket.tokens.len())
            .min(ticket.credit());
        let is_free = !ticket.is_over() && ticket.session.policy().token_rate.is_none();
        (is_free && room > 1 && self.lacking_tokens() == 1).then(|| Request {
            ticket: ticket.id,
            history: &ticket.tokens,
            sampler: &decoding.sampler,
            most: decoding.trust.longest_draft().min(room - 1),
            odds: decoding.trust.weigh(odds),
        })
    }

    fn is_blocked(&self, board: &Board) -> bool {
        let ticket = &self.ticket;
        // With no draw in flight it always takes one more, as only a token can end a generation.
        let at_limit = |max_len| self.awaited > 0 && ticket.tokens.len() + self.awaited >= max_len;
        self.starved
            || self.in_flight == MAX_IN_FLIGHT
            || self.holds_back()
            || ticket.is_over()
            || ticket.hold(board, self.awaited).is_some()
            || ticket.max_len().is_some_and(at_limit)
    }

    pub fn demand(&self, board: &Board, dispatch: Dispatch) -> Option<Demand> {
        if self.is_blocked(board) {
            return None;
        }
        let ticket = &self.ticket;
        // What others wait for goes first, as a short prompt of its own.
        let followed_to = ticket.control.followed_to.load(Ordering::Relaxed);
        let tokens = match followed_to.saturating_sub(ticket.residence.cache.len()) {
            0 => self.lacking_tokens(),
            awaited => awaited.min(self.lacking_tokens()),
        };
        // A second step on one stream would only queue behind the first.
        let queued = if dispatch == Dispatch::Streams {
            self.in_flight
        } else {
            0
        };
        Some(Demand {
            ticket: ticket.id,
            tokens,
            priority: ticket.session.policy().priority,
            turn: (queued, self.pass),
        })
    }

    /// Whether it has left the device and cannot go on without the supervisor.
    pub fn should_leave(&self, board: &Board) -> bool {
        self.in_flight == 0 && self.is_blocked(board)
    }

    /// Takes the pages for `tokens` more positions, if there are any, and for a draft if there are
    /// more. `front` is the pass that the
    /// queue has reached, so that no session saves up turns while rows are plentiful.
    pub fn begin(&mut self, tokens: usize, draft: Option<Draft>, front: u64) -> Option<Chunk> {
        let draws = self.ticket.decoding().is_some() && tokens == self.lacking_tokens();
        let Ticket {
            residence,
            session,
            control,
            prompt_len,
            goal,
            tokens: history,
            ..
        } = &mut *self.ticket;
        let start = residence.cache.len();
        self.starved = !residence.cache.grow(tokens);
        if self.starved {
            return None;
        }
        let mut draws = usize::from(draws);
        if let Goal::Generate(decoding) = goal {
            self.mask = decoding
                .is_guided
                .then(|| Some(control.mask.lock().as_ref()?.1.clone()))
                .flatten();
            if let Some(draft) = draft.filter(|draft| {
                !draft.tokens.is_empty() && residence.cache.grow(draft.tokens.len())
            }) {
                draws += draft.tokens.len();
                self.trial = Some(Trial {
                    input: [&history[start..], &draft.tokens].concat(),
                    adjustments: decoding.counts.after_each(&draft.tokens),
                    expected: draft.expected,
                });
            }
        }
        let mut steering = session.steering.lock();
        if draws > 0 {
            steering.count_draw();
        }
        if start < *prompt_len && control.taken() == 0 {
            control
                .computed_tokens
                .fetch_add(tokens.min(*prompt_len - start), Ordering::Relaxed);
        }
        self.in_flight += 1;
        self.awaited += draws;
        self.pass = self.pass.max(front) + STRIDE / u64::from(steering.policy.priority);
        Some(Chunk {
            start,
            end: residence.cache.len(),
            draws,
        })
    }

    pub fn row(&self, chunk: Chunk) -> Row<'_> {
        let ticket = &self.ticket;
        let trial = self.trial.as_ref();
        let known = trial
            .map(|trial| &trial.input[..])
            .or(ticket.tokens.get(chunk.start..chunk.end));
        let draw = |index: usize| {
            let decoding = ticket.decoding().expect("only generations draw");
            if ticket.failure.is_some() {
                // Its result is thrown away.
                return Draw {
                    sampler: &decoding.sampler,
                    adjustments: &[],
                    mask: None,
                };
            }
            let changed = trial.and_then(|trial| trial.adjustments.get(index.checked_sub(1)?));
            Draw {
                sampler: &decoding.sampler,
                adjustments: changed.map_or(decoding.counts.adjustments(), Vec::as_slice),
                mask: self.mask.as_deref(),
            }
        };
        Row {
            stream: ticket.stream(),
            start: chunk.start,
            input: known.map_or(Input::LastSampled, Input::Tokens),
            tables: ticket.residence.cache.spans(),
            draws: (0..chunk.draws).map(draw).collect(),
        }
    }

    /// Delivers draws for as long as they follow what was drafted. Returns how much of that was right.
    fn deliver_all(&mut self, drawn: &[Option<Sampled>], draft: &[u32]) -> usize {
        for (index, sampled) in drawn.iter().enumerate() {
            let Some(sampled) = sampled else {
                self.ticket.failure = Some(Error::NonFiniteLogits);
                return index;
            };
            self.deliver(sampled.clone());
            if draft.get(index) != Some(&sampled.chosen.token) || self.ticket.is_over() {
                return index;
            }
        }
        0
    }

    /// Takes in the end of its oldest step in flight. Returns how many draft tokens were right.
    pub fn end(&mut self, mut chunk: Chunk, drawn: &[Option<Sampled>]) -> usize {
        self.in_flight -= 1;
        self.awaited -= chunk.draws;
        let trial = self.trial.take();
        let accepted =
            self.deliver_all(drawn, trial.as_ref().map_or(&[], |trial| &trial.input[1..]));
        if trial.is_some() {
            chunk.end = chunk.start + 1 + accepted;
            self.ticket.residence.cache.shrink(chunk.end);
        }
        if let Goal::Generate(decoding) = &mut self.ticket.goal {
            decoding
                .trust
                .learn(trial.map(|trial| (trial.expected, accepted)));
        }
        let is_over = self.ticket.is_over();
        let Ticket {
            residence,
            tokens,
            prompt_len,
            failure,
            ..
        } = &mut *self.ticket;
        if failure.is_none() {
            residence.cache.publish(&tokens[..chunk.end]);
        }
        // What was computed past the end is rolled back, which takes the window before it.
        if !is_over {
            residence.cache.slide(chunk.end);
        }
        if chunk.end > *prompt_len
            && (is_over || chunk.end / REFRESH_TOKENS > chunk.start / REFRESH_TOKENS)
        {
            residence.cache.refresh_windows(*prompt_len);
        }
        accepted
    }

    fn deliver(&mut self, sampled: Sampled) {
        let ticket = &mut *self.ticket;
        let token = sampled.chosen.token;
        let was_over = ticket.is_over();
        let max_len = ticket.max_len();
        ticket.tokens.push(token);
        let (Goal::Generate(decoding), false) = (&mut ticket.goal, was_over) else {
            return;
        };
        decoding.counts.add_generated(token);
        if decoding.end_tokens.contains(&token) {
            decoding.finish_reason = Some(FinishReason::EndOfSequence);
        } else if Some(ticket.tokens.len()) >= max_len {
            decoding.finish_reason = Some(FinishReason::Length);
        }
        let finish_reason = decoding.finish_reason;
        // A session that is gone has cancelled the ticket.
        let _ = ticket.owner.cast(Message::Sampled {
            ticket: ticket.id,
            sampled,
            finish_reason,
        });
    }
}
