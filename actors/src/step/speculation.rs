//! Speculative decoding: decides which sequences of a step carry a draft, by what a draft costs under the
//! present load. `draft/` makes the drafts, and `RunningTicket::accept_tokens` verifies them.
//!
//! The clock steers only how much is drafted, which no token depends on.

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use actorlm_backends::{Capacity, Error};

use super::running::RunningTicket;
use crate::draft::{Draft, DraftThreshold, Drafter};
use crate::ids::TicketId;

/// The fraction of a step that a ticket loses by waiting for each step's end before it queues the next.
const OVERHEAD: f32 = 0.1;
/// The tokens that each ticket without a draft loses when others draft. It cannot run ahead either and waits
/// for their longer step, which costs it half a step. That counts double, as the others' gain is uncertain.
const BYSTANDER_COST: f32 = 1.0;

pub(super) struct Speculation {
    drafter: Box<dyn Drafter>,
    doubling_tokens: f32,
    /// What a step of one token has taken lately.
    step_seconds: Option<f32>,
}

impl Speculation {
    pub fn new(drafter: Box<dyn Drafter>, capacity: &Capacity) -> Self {
        Self {
            drafter,
            doubling_tokens: capacity.doubling_tokens as f32,
            step_seconds: None,
        }
    }

    /// Notes that a step of `tokens` ran for `duration`.
    pub fn time_step(&mut self, duration: Duration, tokens: usize) {
        let seconds = duration.as_secs_f32() / (1.0 + (tokens - 1) as f32 / self.doubling_tokens);
        self.step_seconds = Some(
            self.step_seconds
                .map_or(seconds, |mean| mean + (seconds - mean) / 4.0),
        );
    }

    /// One more token for each of `sequences` makes the step longer by some fraction, and so does drafting it.
    /// A draft token pays if it is accepted more often than that.
    fn threshold(&self, sequences: usize) -> DraftThreshold {
        let drafting_cost = self
            .step_seconds
            .map_or(0.0, |step| self.drafter.cost_per_token(step));
        let verifying_cost = sequences as f32 / (self.doubling_tokens + sequences as f32);
        DraftThreshold {
            min_probability: OVERHEAD + drafting_cost + verifying_cost,
            drafting_cost,
        }
    }

    /// Decides which of the sequences of a step that has ended wait for a draft. None does unless their
    /// drafts make up for what the others lose.
    pub fn choose(
        &mut self,
        sequences: &[TicketId],
        running: &mut BTreeMap<TicketId, RunningTicket>,
    ) {
        let threshold = self.threshold(sequences.len());
        let mut gains = Vec::new();
        for id in sequences {
            let request = running[id].draft_request(threshold);
            gains.push(request.and_then(|request| self.drafter.expected_gain(&request)));
        }
        let net_gain: f32 = gains
            .iter()
            .map(|gain| gain.unwrap_or(-BYSTANDER_COST))
            .sum();
        for (id, gain) in sequences.iter().zip(gains) {
            running.get_mut(id).expect("it is running").wants_draft =
                net_gain >= 0.0 && gain.is_some();
        }
    }

    /// Drafts for the sequences of `plan` that want one, for a step that has room for `max_samples`.
    pub fn draft(
        &mut self,
        plan: &[(TicketId, usize)],
        running: &BTreeMap<TicketId, RunningTicket>,
        max_samples: usize,
    ) -> Result<HashMap<TicketId, Draft>, Error> {
        let threshold = self.threshold(plan.len());
        let wanting = plan
            .iter()
            .map(|(id, _)| &running[id])
            .filter(|running| running.wants_draft);
        let mut requests: Vec<_> = wanting
            .filter_map(|running| running.draft_request(threshold))
            .collect();
        let share = (max_samples - plan.len())
            .checked_div(requests.len())
            .unwrap_or(0);
        if share == 0 {
            return Ok(HashMap::new());
        }
        for request in &mut requests {
            request.max_tokens = request.max_tokens.min(share);
        }
        let drafts = self.drafter.propose(&requests)?;
        Ok(requests
            .iter()
            .map(|request| request.ticket)
            .zip(drafts)
            .collect())
    }

    pub fn forget(&mut self, ticket: TicketId) {
        self.drafter.forget(ticket);
    }
}
