//! Drafters for speculative decoding. A draft is a guess at a generation's next tokens. The step that verifies
//! it samples at each of its positions, and a guess is kept only if it equals the sample, so no drafter can
//! change a token.

mod lengths;
mod model;
mod ngram;

use std::sync::Arc;

use actorlm_backends::{Backend, Capacity, Error, SamplingParams};

use crate::ids::TicketId;
use crate::{CacheSalt, Tenant};

pub(crate) use lengths::{DraftLengths, StepShape};

/// The fraction of a step that a ticket loses by waiting for each step's end before it queues the next.
pub(crate) const OVERHEAD: f32 = 0.1;
/// The longest draft.
pub(crate) const MAX_DRAFT: usize = 15;

/// Where drafts come from.
pub enum Drafting {
    /// Nowhere.
    Off,
    /// From earlier in the session's own history.
    Ngram,
    /// From a smaller model with the same vocabulary.
    Model {
        /// The smaller model.
        backend: Box<dyn Backend>,
        /// Whether to measure what drafting takes, and draft only when that pays. Tests turn it off, to be independent of the clock.
        is_timed: bool,
    },
    /// From the drafter that the back end was loaded with, or from n-grams where those promise more.
    OnDevice {
        /// As for a smaller model.
        is_timed: bool,
        /// The length of every draft, whatever it gains. N-grams are then not used.
        fixed_length: Option<usize>,
    },
}

impl Drafting {
    pub(crate) fn into_drafter(self, target: &Capacity) -> Option<Box<dyn Drafter>> {
        match self {
            Self::Off => None,
            Self::Ngram | Self::OnDevice { .. } => Some(Box::<ngram::Ngram>::default()),
            Self::Model { backend, is_timed } => Some(Box::new(model::ModelDrafter::new(
                backend,
                target.vocab_size,
                is_timed,
            ))),
        }
    }
}

/// Runs on the step thread. It is asked for all sessions at once, so it may draft token by token in a
/// batch, or a whole block in one pass.
pub(crate) trait Drafter {
    /// The tokens that a draft is expected to gain beyond its threshold, or `None` if there would be no draft.
    /// The history may lack its last token.
    fn expected_gain(&mut self, request: &DraftRequest<'_>) -> Option<f32>;

    /// One draft, which may be empty, for each request.
    fn propose(&mut self, requests: &[DraftRequest<'_>]) -> Result<Vec<Draft>, Error>;

    /// The ticket has left the running set. Until then, its history only grows.
    fn forget(&mut self, ticket: TicketId);

    /// What adding one token to every draft costs, as a fraction of a step that takes so long.
    fn cost_per_token(&self, _step_seconds: f32) -> f32 {
        0.0
    }
}

pub(crate) struct DraftRequest<'a> {
    pub ticket: TicketId,
    /// The session's tenant and cache salt, which a drafter's own prefix cache must keep apart too.
    pub tenant: &'a Arc<Tenant>,
    pub cache_salt: CacheSalt,
    pub history: &'a [u32],
    pub params: &'a SamplingParams,
    /// At least 1.
    pub max_tokens: usize,
    pub threshold: DraftThreshold,
}

/// The lowest cumulative probability of acceptance at which drafting a token is worthwhile.
#[derive(Clone, Copy)]
pub(crate) struct DraftThreshold {
    /// At this probability, the token pays for being drafted and verified.
    pub min_probability: f32,
    /// The part of that which pays for drafting it.
    pub drafting_cost: f32,
}

#[derive(Default)]
pub(crate) struct Draft {
    pub tokens: Vec<u32>,
    /// How many of them the drafter expects to be accepted.
    pub expected_accepted: f32,
    /// If set, the step itself makes the tokens, and those here only count them.
    pub is_made_on_device: bool,
}

impl Draft {
    pub fn on_device(length: usize, expected_accepted: f32) -> Self {
        Self {
            tokens: vec![0; length],
            expected_accepted,
            is_made_on_device: true,
        }
    }

    fn push(&mut self, token: u32, probability: f32) {
        self.tokens.push(token);
        self.expected_accepted += probability;
    }
}

/// How many of a generation's draft tokens were accepted, against how many the drafter expected. Both
/// sums decay, so that a drafter which was wrong is tried again.
#[derive(Default)]
pub(crate) struct AcceptanceStats {
    expected: f32,
    accepted: f32,
}

impl AcceptanceStats {
    pub fn record_draft(&mut self, expected: f32, accepted: usize) {
        const DECAY: f32 = 0.9;
        // The tokens after the first rejected one were never put to the test.
        self.expected = self.expected * DECAY + expected.min(accepted as f32 + 1.0);
        self.accepted = self.accepted * DECAY + accepted as f32;
    }

    pub fn record_plain_step(&mut self) {
        const DECAY: f32 = 0.98;
        self.expected *= DECAY;
        self.accepted *= DECAY;
    }

    /// Above 1 if the drafter has expected more than was accepted.
    fn overconfidence(&self) -> f32 {
        (self.expected + 1.0) / (self.accepted + 1.0)
    }

    /// A drafter that has been wrong is tried on short drafts, however sure it is.
    pub fn longest_draft(&self) -> usize {
        (MAX_DRAFT as f32 / self.overconfidence().max(1.0).powi(2)).ceil() as usize
    }

    /// Corrects a threshold for how far the drafter's probabilities have been off.
    pub fn adjust(&self, threshold: DraftThreshold) -> DraftThreshold {
        DraftThreshold {
            min_probability: threshold.min_probability * self.overconfidence(),
            drafting_cost: threshold.drafting_cost * self.overconfidence(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_rejected_token_raises_the_threshold_as_much_in_a_long_draft_as_in_a_short_one() {
        let threshold_after = |expected| {
            let mut stats = AcceptanceStats::default();
            stats.record_draft(expected, 0);
            stats
                .adjust(DraftThreshold {
                    min_probability: 0.25,
                    drafting_cost: 0.0,
                })
                .min_probability
        };
        assert_eq!([0.5, 1.0, 12.0].map(threshold_after), [0.375, 0.5, 0.5]);
    }
}
