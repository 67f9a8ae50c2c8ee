//! Guesses at a generation's next tokens. The step that checks a draft draws at each of its positions,
//! and a guess is kept only if it equals the draw, so no drafter can change a token.

mod model;
mod ngram;

use actorlm_backends::{Backend, Capacity, Error, Sampler};

use crate::ticket::TicketId;

/// The longest draft.
pub(crate) const MAX_DRAFT: usize = 15;

/// Where drafts come from.
pub enum Drafting {
    /// Nowhere.
    Off,
    /// From earlier in the session's own history.
    Ngram,
    /// From a smaller model with the same vocabulary.
    Model(Box<dyn Backend>),
}

impl Drafting {
    pub(crate) fn into_drafter(self, target: &Capacity) -> Option<Box<dyn Drafter>> {
        match self {
            Self::Off => None,
            Self::Ngram => Some(Box::<ngram::Ngram>::default()),
            Self::Model(backend) => Some(Box::new(model::ModelDrafter::new(
                backend,
                target.vocab_size,
            ))),
        }
    }
}

/// Runs on the step thread. It is asked for all sessions at once, so it may draft token by token in a
/// batch, or a whole block in one pass.
pub(crate) trait Drafter {
    /// The tokens that a draft should gain beyond what its odds ask, or `None` if there would be no draft.
    /// The history may lack its last token.
    fn promise(&mut self, request: &Request<'_>) -> Option<f32>;

    /// One draft, which may be empty, for each request.
    fn propose(&mut self, requests: &[Request<'_>]) -> Result<Vec<Draft>, Error>;

    /// The ticket has left the running set. Until then, its history only grows.
    fn forget(&mut self, ticket: TicketId);

    /// What one more token of every draft takes.
    fn seconds_per_token(&self) -> f32 {
        0.0
    }
}

pub(crate) struct Request<'a> {
    pub ticket: TicketId,
    pub history: &'a [u32],
    pub sampler: &'a Sampler,
    /// At least 1.
    pub most: usize,
    pub odds: Odds,
}

/// What a draft token must promise, as the chance that it and all before it are right.
#[derive(Clone, Copy)]
pub(crate) struct Odds {
    /// To be worth making and checking.
    pub least: f32,
    /// The part of that which pays for making it.
    pub cost: f32,
}

#[derive(Default)]
pub(crate) struct Draft {
    pub tokens: Vec<u32>,
    /// How many of them the drafter expects to be right.
    pub expected: f32,
}

impl Draft {
    fn push(&mut self, token: u32, chance: f32) {
        self.tokens.push(token);
        self.expected += chance;
    }
}

/// How a generation's drafts have done against what their drafter expected. It fades, so that a
/// drafter which was wrong is tried again.
#[derive(Default)]
pub(crate) struct Trust {
    expected: f32,
    accepted: f32,
}

impl Trust {
    /// Takes in a step, with what was expected and accepted of its draft if it had one.
    pub fn learn(&mut self, trial: Option<(f32, usize)>) {
        let fading = if trial.is_some() { 0.9 } else { 0.98 };
        let (expected, accepted) = trial.unwrap_or_default();
        // Tokens after the first wrong one were never put to the test.
        self.expected = self.expected * fading + expected.min(accepted as f32 + 1.0);
        self.accepted = self.accepted * fading + accepted as f32;
    }

    fn doubt(&self) -> f32 {
        (self.expected + 1.0) / (self.accepted + 1.0)
    }

    /// A drafter that has been wrong is tried on short drafts, however sure it is.
    pub fn longest_draft(&self) -> usize {
        (MAX_DRAFT as f32 / self.doubt().max(1.0).powi(2)).ceil() as usize
    }

    pub fn weigh(&self, odds: Odds) -> Odds {
        let doubt = self.doubt();
        Odds {
            least: odds.least * doubt,
            cost: odds.cost * doubt,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_wrong_token_costs_as_much_trust_in_a_long_draft_as_in_a_short_one() {
        let least_after = |expected| {
            let mut trust = Trust::default();
            let least = 0.25;
            trust.learn(Some((expected, 0)));
            trust.weigh(Odds { least, cost: 0.0 }).least
        };
        assert_eq!([0.5, 1.0, 12.0].map(least_after), [0.375, 0.5, 0.5]);
    }
}
