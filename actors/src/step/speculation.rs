//! Decides which rows of a step carry a draft, by what a draft costs under the present load.
//!
//! The clock steers only how much is drafted, which no token depends on.

use std::collections::{BTreeMap, HashMap};
use std::time::Instant;

use actorlm_backends::{Capacity, Error};

use super::runner::Runner;
use crate::draft::{Draft, Drafter, Odds};
use crate::ticket::TicketId;

/// What a session gives up by not running ahead, as a share of a step.
const OVERHEAD: f32 = 0.1;
/// What a session without a draft holds against the drafts of others. It cannot run ahead either and
/// waits for their longer step, which costs it half a step. That counts double, as their gain is only hoped for.
const BYSTANDING: f32 = 1.0;

pub(super) struct Speculation {
    drafter: Box<dyn Drafter>,
    doubling_tokens: f32,
    /// What a step of one token has taken lately.
    step_seconds: Option<f32>,
    last_end: Instant,
}

impl Speculation {
    pub fn new(drafter: Box<dyn Drafter>, capacity: &Capacity) -> Self {
        Self {
            drafter,
            doubling_tokens: capacity.doubling_tokens as f32,
            step_seconds: None,
            last_end: Instant::now(),
        }
    }

    /// Notes the end of a step of `tokens` that was submitted at `since`.
    pub fn time_step(&mut self, since: Instant, tokens: usize) {
        let began = since.max(std::mem::replace(&mut self.last_end, Instant::now()));
        let seconds = (self.last_end - began).as_secs_f32()
            / (1.0 + (tokens - 1) as f32 / self.doubling_tokens);
        self.step_seconds = Some(
            self.step_seconds
                .map_or(seconds, |mean| mean + (seconds - mean) / 4.0),
        );
    }

    /// One more token for each of `rows` makes the step longer by some share, and so does drafting it.
    /// It pays if it is right more often than that.
    fn odds(&self, rows: usize) -> Odds {
        let drafting = self
            .step_seconds
            .map_or(0.0, |step| self.drafter.seconds_per_token() / step);
        Odds {
            least: OVERHEAD + drafting + rows as f32 / (self.doubling_tokens + rows as f32),
            cost: drafting,
        }
    }

    /// Decides which of the rows of a step that has ended wait for a draft. None does unless their
    /// drafts make up for what the others lose.
    pub fn choose(&mut self, rows: &[TicketId], running: &mut BTreeMap<TicketId, Runner>) {
        let odds = self.odds(rows.len());
        let promise = |id| self.drafter.promise(&running[id].draft_request(odds)?);
        let promises: Vec<_> = rows.iter().map(promise).collect();
        let gains = promises
            .iter()
            .map(|promise| promise.unwrap_or(-BYSTANDING));
        let pays = gains.sum::<f32>() >= 0.0;
        for (id, promise) in rows.iter().zip(promises) {
            running.get_mut(id).expect("it is running").wants_draft = pays && promise.is_some();
        }
    }

    /// Drafts for the rows of `plan` that want one, for a step that has room for `most_draws`.
    pub fn draft(
        &mut self,
        plan: &[(TicketId, usize)],
        running: &BTreeMap<TicketId, Runner>,
        most_draws: usize,
    ) -> Result<HashMap<TicketId, Draft>, Error> {
        let odds = self.odds(plan.len());
        let wanting = plan
            .iter()
            .map(|(id, _)| &running[id])
            .filter(|runner| runner.wants_draft);
        let mut requests: Vec<_> = wanting
            .filter_map(|runner| runner.draft_request(odds))
            .collect();
        let share = (most_draws - plan.len())
            .checked_div(requests.len())
            .unwrap_or(0);
        if share == 0 {
            return Ok(HashMap::new());
        }
        requests
            .iter_mut()
            .for_each(|request| request.most = request.most.min(share));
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
