//! A generation's token counts for the penalties, and its logit biases.

use std::collections::HashMap;

use actorlm_backends::{LogitAdjustment, Penalties};

/// Lists only the tokens that matter, so plain sampling sends the device nothing.
#[derive(Clone, Default)]
pub(crate) struct TokenCounts {
    adjustments: Vec<LogitAdjustment>,
    indices: HashMap<u32, usize>,
    counting: bool,
}

impl TokenCounts {
    pub fn new(penalties: Penalties, logit_bias: &[(u32, f32)], prompt: &[u32]) -> Self {
        let mut counts = Self {
            counting: penalties != Penalties::NONE,
            ..Self::default()
        };
        for &(token, bias) in logit_bias {
            counts.entry(token).bias += bias;
        }
        if penalties.repetition != 1.0 {
            for &token in prompt {
                counts.entry(token).in_prompt += 1;
            }
        }
        counts
    }

    fn entry(&mut self, token: u32) -> &mut LogitAdjustment {
        let index = *self.indices.entry(token).or_insert_with(|| {
            self.adjustments.push(LogitAdjustment {
                token,
                ..LogitAdjustment::default()
            });
            self.adjustments.len() - 1
        });
        &mut self.adjustments[index]
    }

    pub fn add_generated(&mut self, token: u32) {
        if self.counting {
            self.entry(token).generated += 1;
        }
    }

    /// The adjustments after each token of a draft. It is empty if they do not depend on the tokens.
    pub fn after_each(&self, draft: &[u32]) -> Vec<Vec<LogitAdjustment>> {
        let mut adjustments = Vec::new();
        if self.counting {
            let mut counts = self.clone();
            for &token in draft {
                counts.add_generated(token);
                adjustments.push(counts.adjustments.clone());
            }
        }
        adjustments
    }

    pub fn adjustments(&self) -> &[LogitAdjustment] {
        &self.adjustments
    }
}
