//! The token counts and biases that a generation's draws are adjusted by.

use std::collections::HashMap;

use actorlm_backends::{Adjustment, Penalties};

/// Lists only the tokens that matter, so plain sampling sends the device nothing.
#[derive(Clone, Default)]
pub(crate) struct Counts {
    adjustments: Vec<Adjustment>,
    places: HashMap<u32, usize>,
    counting: bool,
}

impl Counts {
    pub fn new(penalties: Penalties, logit_bias: &[(u32, f32)], prompt: &[u32]) -> Self {
        let mut counts = Self {
            counting: penalties != Penalties::NONE,
            ..Self::default()
        };
        for &(token, bias) in logit_bias {
            counts.entry(token).bias += bias;
        }
        if penalties.repetition != 1.0 {
            prompt
                .iter()
                .for_each(|&token| counts.entry(token).in_prompt += 1);
        }
        counts
    }

    fn entry(&mut self, token: u32) -> &mut Adjustment {
        let place = *self.places.entry(token).or_insert_with(|| {
            self.adjustments.push(Adjustment {
                token,
                ..Adjustment::default()
            });
            self.adjustments.len() - 1
        });
        &mut self.adjustments[place]
    }

    pub fn add_generated(&mut self, token: u32) {
        if self.counting {
            self.entry(token).generated += 1;
        }
    }

    /// What the adjustments would be after each of `tokens`, unless they would stay as they are.
    pub fn after_each(&self, tokens: &[u32]) -> Vec<Vec<Adjustment>> {
        let mut counts = None;
        let after = |&token: &u32| {
            let counts = counts.get_or_insert_with(|| self.clone());
            counts.add_generated(token);
            counts.adjustments.clone()
        };
        tokens.iter().filter(|_| self.counting).map(after).collect()
    }

    pub fn adjustments(&self) -> &[Adjustment] {
        &self.adjustments
    }
}
