//! The words of the records that the host and the sampling kernel share.

/// A sample, in the inputs. The noise key takes two words, the low one first.
pub const TOKEN: usize = 0;
pub const NOISE_KEY: usize = 1;
pub const FIRST_ADJUSTMENT: usize = 3;
pub const ADJUSTMENTS: usize = 4;
pub const TOP_K: usize = 5;
pub const TOP_LOGPROBS: usize = 6;
pub const TEMPERATURE: usize = 7;
pub const TOP_P: usize = 8;
pub const MIN_P: usize = 9;
/// The place of its first word among the adjustments, or `NONE`.
pub const MASK: usize = 10;
/// Repetition, presence and frequency.
pub const PENALTIES: usize = 11;
pub const SAMPLE_WORDS: usize = 14;

/// An outcome. The chosen token and then each of the likeliest is an id and a raw logit.
pub const IS_FINITE: usize = 0;
pub const DIGEST: usize = 1;
pub const MAX_LOGIT: usize = 3;
/// Of `exp(logit - max_logit)`.
pub const SUM_EXP: usize = 4;
pub const CHOSEN: usize = 5;
/// Of the whole step, in the first outcome alone.
pub const EXPERTS: usize = 7;
pub const TOP: usize = 8;
pub const OUTCOME_WORDS: usize = TOP + 2 * crate::MAX_TOP_LOGPROBS;
