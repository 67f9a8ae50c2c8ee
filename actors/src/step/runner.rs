//! A ticket in the running set: what it has in flight, and what it could compute next.

use actorlm_backends::{Draw, Input, Row, Sampled};

use super::planner::Demand;
use crate::session::Message;
use crate::ticket::Ticket;
use crate::{Error, FinishReason};

/// With two, the host is missing only the token that the device feeds to the second.
const MAX_IN_FLIGHT: usize = 2;

pub(super) struct Runner {
    pub ticket: Ticket,
    in_flight: usize,
    /// Draws in flight.
    awaited: usize,
    /// The number of its latest step.
    served: u64,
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
    pub fn new(ticket: Ticket) -> Self {
        Self {
            ticket,
            in_flight: 0,
            awaited: 0,
            served: 0,
            starved: false,
        }
    }

    fn lacking_tokens(&self) -> usize {
        self.ticket.target_len() + self.awaited - self.ticket.residence.cache.len()
    }

    pub fn demand(&self) -> Option<Demand> {
        let ticket = &self.ticket;
        let at_limit = |max_len| ticket.tokens.len() + self.awaited >= max_len;
        let blocked = self.starved
            || self.in_flight == MAX_IN_FLIGHT
            || ticket.is_over()
            || !ticket.has_credit(self.awaited)
            || ticket
                .decoding
                .as_ref()
                .is_some_and(|decoding| at_limit(decoding.max_len));
        let turn = (self.in_flight, self.served);
        (!blocked).then(|| Demand {
            ticket: ticket.id,
            tokens: self.lacking_tokens(),
            turn,
        })
    }

    /// Whether it has left the device and cannot go on without the supervisor.
    pub fn should_leave(&self) -> bool {
        self.in_flight == 0 && self.demand().is_none()
    }

    /// Takes the pages for `tokens` more positions in step number `step`, if there are any.
    pub fn begin(&mut self, tokens: usize, step: u64) -> Option<Chunk> {
        let draws = self.ticket.decoding.is_some() && tokens == self.lacking_tokens();
        let cache = &mut self.ticket.residence.cache;
        let start = cache.len();
        self.starved = !cache.grow(tokens);
        if self.starved {
            return None;
        }
        self.in_flight += 1;
        self.awaited += usize::from(draws);
        self.served = step;
        Some(Chunk {
            start,
            end: start + tokens,
            draws,
        })
    }

    pub fn row(&self, chunk: Chunk) -> Row<'_> {
        let Ticket {
            residence,
            tokens,
            decoding,
            ..
        } = &self.ticket;
        Row {
            stream: residence
                .stream
                .as_ref()
                .expect("admitted with a stream")
                .id,
            start: chunk.start,
            input: tokens
                .get(chunk.start..chunk.end)
                .map_or(Input::LastSampled, Input::Tokens),
            tables: residence.cache.spans(),
            draw: decoding
                .as_ref()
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
        // A cancel goes back to the last token that the reader took, so its window stays.
        let acknowledged = self.ticket.prompt_len + self.ticket.control.taken() - 1;
        self.ticket
            .residence
            .cache
            .slide(chunk.end.min(acknowledged));
    }

    fn deliver(&mut self, sampled: Sampled) {
        let (ticket, token) = (&mut self.ticket, sampled.chosen.token);
        let was_over = ticket.is_over();
        ticket.tokens.push(token);
        let Some(decoding) = ticket.decoding.as_mut().filter(|_| !was_over) else {
            return;
        };
        decoding.counts.add_generated(token);
        if decoding.end_tokens.contains(&token) {
            decoding.finish_reason = Some(FinishReason::EndOfSequence);
        } else if ticket.tokens.len() == decoding.max_len {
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
