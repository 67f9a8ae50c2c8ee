//! Scores known tokens: each position is sampled as in a generation, with a bias that leaves only the token that follows it.
//! A reported log-probability is from before any bias, so it has the bits that generating that token would give.

use std::sync::Arc;

use actorlm_backends::{LogitAdjustment, SampleRequest, SampledToken, SamplingParams};
use parking_lot::Mutex;

/// Far beyond any finite model's logits, and still far from overflowing.
const FORCING_BIAS: f32 = 1e30;

/// The scores so far, which the caller takes when its operation is done.
pub(crate) type Scores = Arc<Mutex<Vec<SampledToken>>>;

pub(crate) struct Scoring {
    /// The position of the first token that is scored. It is at least 1.
    first: usize,
    params: SamplingParams,
    /// One for each token that is scored.
    biases: Vec<LogitAdjustment>,
    pub scores: Scores,
}

impl Scoring {
    pub fn new(history: &[u32], first: usize, top_logprobs: usize, scores: Scores) -> Self {
        let bias = |&token| LogitAdjustment {
            token,
            bias: FORCING_BIAS,
            ..LogitAdjustment::default()
        };
        Self {
            first,
            params: SamplingParams {
                top_logprobs,
                ..SamplingParams::default()
            },
            biases: history[first..].iter().map(bias).collect(),
            scores,
        }
    }

    /// The first position whose logits are still needed. No KV from there on may come from a cache.
    pub fn next_position(&self) -> usize {
        self.first - 1 + self.scores.lock().len()
    }

    /// How to score the token at `position`.
    pub fn request(&self, position: usize) -> SampleRequest<'_> {
        SampleRequest {
            params: &self.params,
            adjustments: std::slice::from_ref(&self.biases[position - self.first]),
            mask: None,
        }
    }
}
