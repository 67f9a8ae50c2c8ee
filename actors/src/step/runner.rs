//! A ticket in the running set: what it has in flight, and what it could compute next.

use std::sync::atomic::Ordering;

use actorlm_backends::{Dispatch, Draw, Input, Row, Sampled};

use super::planner::Demand;
use crate::board::Board;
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
}

/// One row of a step in flight.
#[derive(Clone, Copy)]
pub(super) struct Chunk {
    pub start: usize,
    pub end: usize,
    pub draws: bool,
}

impl Runner {
    pub fn new(ticket: Box<Ticket>, pass: u64) -> Self {
        Self {
            ticket,
            in_flight: 0,
            awaited: 0,
            pass,
            starved: false,
        }
    }

    fn lacking_tokens(&self) -> usize {
        self.ticket.target_len() + self.awaited - self.ticket.residence.cache.len()
    }

    fn is_blocked(&self, board: &Board) -> bool {
        let ticket = &self.ticket;
        // With no draw in flight it always takes one more, as only a token can end a generation.
        let at_limit = |max_len| self.awaited > 0 && ticket.tokens.len() + self.awaited >= max_len;
        self.starved
            || self.in_flight == MAX_IN_FLIGHT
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

    /// Takes the pages for `tokens` more positions, if there are any. `front` is the pass that the
    /// queue has reached, so that no session saves up turns while rows are plentiful.
    pub fn begin(&mut self, tokens: usize, front: u64) -> Option<Chunk> {
        let draws = self.ticket.decoding().is_some() && tokens == self.lacking_tokens();
        let Ticket {
            residence,
            session,
            control,
            prompt_len,
            ..
        } = &mut *self.ticket;
        let start = residence.cache.len();
        self.starved = !residence.cache.grow(tokens);
        if self.starved {
            return None;
        }
        let mut steering = session.steering.lock();
        if draws {
            steering.count_draw();
        }
        if start < *prompt_len && control.taken() == 0 {
            control
                .computed_tokens
                .fetch_add(tokens.min(*prompt_len - start), Ordering::Relaxed);
        }
        self.in_flight += 1;
        self.awaited += usize::from(draws);
        self.pass = self.pass.max(front) + STRIDE / u64::from(steering.policy.priority);
        Some(Chunk {
            start,
            end: start + tokens,
            draws,
        })
    }

    pub fn row(&self, chunk: Chunk) -> Row<'_> {
        let ticket = &self.ticket;
        Row {
            stream: ticket.stream(),
            start: chunk.start,
            input: ticket
                .tokens
                .get(chunk.start..chunk.end)
                .map_or(Input::LastSampled, Input::Tokens),
            tables: ticket.residence.cache.spans(),
            draw: ticket
                .decoding()
                .filter(|_| chunk.draws)
                .map(|decoding| Draw {
                    sampler: &decoding.sampler,
                    adjustments: decoding.counts.adjustments(),
                }),
        }
    }

    /// Takes in the end of its oldest step in flight.
    pub fn end(&mut self, chunk: Chunk, drawn: &mut impl Iterator<Item = Option<Sampled>>) {
        self.in_flight -= 1;
        if chunk.draws {
            self.awaited -= 1;
            match drawn.next().expect("one result for each draw") {
                Some(sampled) => self.deliver(sampled),
                None => self.ticket.failure = Some(Error::NonFiniteLogits),
            }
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
        if chunk.end > *prompt_len && (is_over || chunk.end.is_multiple_of(REFRESH_TOKENS)) {
            residence.cache.refresh_windows(*prompt_len);
        }
    }

    fn deliver(&mut self, sampled: Sampled) {
        let (ticket, token) = (&mut *self.ticket, sampled.chosen.token);
        let (was_over, max_len) = (ticket.is_over(), ticket.max_len());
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
