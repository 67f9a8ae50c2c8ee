//! What to sample and what comes back.
//!
//! Sampling is a pure function of the logits, these settings and the position. In order: penalties
//! and bias, the mask, temperature, top-k, top-p, min-p, then Gumbel-max over a counter-based hash. No back
//! end keeps sampling state, so a token computed past a stop needs no undoing.

/// The most alternatives that can be reported for a sampled token.
pub const MAX_TOP_LOGPROBS: usize = 20;

/// The score of a token that a mask forbids. It has no weight at any temperature, and is finite, as
/// Metal's fast arithmetic assumes. `kernels/sample.cu` has the same.
pub(crate) const FORBIDDEN: f32 = -1e8;

/// Checked sampling settings. The default is greedy.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct SamplingParams {
    /// 0 is greedy, with ties going to the lowest id.
    pub temperature: f32,
    /// Keeps the k best tokens and any that tie with the last; 0 keeps all.
    pub top_k: u32,
    /// Keeps the fewest best tokens whose probability reaches this.
    pub top_p: f32,
    /// Keeps tokens at least this share as likely as the best.
    pub min_p: f32,
    /// Applied to tokens that have occurred.
    pub penalties: Penalties,
    /// The noise is a function of the seed and the position.
    pub seed: u64,
    /// How many of the likeliest tokens to report.
    pub top_logprobs: usize,
}

impl Default for SamplingParams {
    fn default() -> Self {
        Self {
            temperature: 0.0,
            top_k: 0,
            top_p: 1.0,
            min_p: 0.0,
            penalties: Penalties::NONE,
            seed: 0,
            top_logprobs: 0,
        }
    }
}

impl SamplingParams {
    /// The key of the noise for the token at `position`.
    pub(crate) fn noise_key(&self, position: usize) -> u64 {
        hash(mix(self.seed), position as u64)
    }
}

/// Penalties on tokens that have occurred.
#[derive(Debug, Clone, Copy, PartialEq)]
#[repr(C)]
#[derive(bytemuck::Pod, bytemuck::Zeroable)]
pub struct Penalties {
    /// Divides positive and multiplies negative logits of tokens anywhere in the history.
    pub repetition: f32,
    /// Subtracted once from tokens of this generation.
    pub presence: f32,
    /// Subtracted for each occurrence in this generation.
    pub frequency: f32,
}

impl Penalties {
    /// Penalties that change nothing.
    pub const NONE: Self = Self {
        repetition: 1.0,
        presence: 0.0,
        frequency: 0.0,
    };

    /// The score of a token whose raw logit is `logit`.
    pub(crate) fn apply(&self, logit: f32, entry: &LogitAdjustment) -> f32 {
        let mut score = logit;
        if entry.in_prompt + entry.generated > 0 {
            score = if score > 0.0 {
                score / self.repetition
            } else {
                score * self.repetition
            };
        }
        if entry.generated > 0 {
            score -= self.presence + self.frequency * entry.generated as f32;
        }
        score + entry.bias
    }
}

/// One token's counts for the penalties, and its logit bias.
#[derive(Debug, Clone, Copy, PartialEq, Default, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct LogitAdjustment {
    /// The token.
    pub token: u32,
    /// Occurrences before this generation.
    pub in_prompt: u32,
    /// Occurrences in this generation.
    pub generated: u32,
    /// Added last.
    pub bias: f32,
}

/// Stands for a mask that is still being computed. [`crate::Backend::bind_masks`] gives it while the forward pass runs.
pub const LATE_MASK: &[u32] = &[];

/// A request to sample one token.
#[derive(Debug, Clone, Copy)]
pub struct SampleRequest<'a> {
    /// The sampling parameters.
    pub params: &'a SamplingParams,
    /// At most one for each token. The host has not seen [`crate::Input::LastSampled`] yet, so the back end counts it.
    pub adjustments: &'a [LogitAdjustment],
    /// Bit `i % 32` of word `i / 32` says whether token `i` may be sampled. At least one may. It may be [`LATE_MASK`].
    pub mask: Option<&'a [u32]>,
}

impl SampleRequest<'_> {
    /// Whether its mask is [`LATE_MASK`].
    pub fn has_late_mask(&self) -> bool {
        self.mask.is_some_and(<[u32]>::is_empty)
    }
}

/// A token and its log-probability under the model, before penalties, bias and temperature.
#[derive(Debug, Clone, Copy, PartialEq, Default, serde::Serialize)]
#[repr(C)]
#[derive(bytemuck::Pod, bytemuck::Zeroable)]
pub struct Logprob {
    /// The token id.
    pub token: u32,
    /// Its natural log-probability.
    pub logprob: f32,
}

/// The result of a [`SampleRequest`].
#[derive(Debug, Clone, PartialEq)]
pub struct SampledToken {
    /// The sampled token.
    pub chosen: Logprob,
    /// The likeliest tokens, best first.
    pub top: Vec<Logprob>,
    /// A hash of the bits of every logit. Any one changed logit changes it.
    pub logits_digest: u64,
}

/// SplitMix64's output function, a bijection. `kernels/sample.cu` has the same.
pub(crate) fn mix(mut x: u64) -> u64 {
    x = (x ^ (x >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    x = (x ^ (x >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    x ^ (x >> 31)
}

/// The `counter`th number of the random sequence `key`.
pub(crate) fn hash(key: u64, counter: u64) -> u64 {
    mix(key.wrapping_add((counter + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15)))
}
