//! Samples one token from one row of logits, as [`crate::sampling`] defines it.
//!
//! One thread takes the whole row, so no sum depends on the batch.

use std::cmp::Ordering;

use super::simd::{Kernel, Simd, exp, fold, max};
use crate::sampling::{FORBIDDEN, hash, mix};
use crate::{LogitAdjustment, Logprob, SampledToken, SamplingParams};

pub(super) struct Sample<'a> {
    pub logits: &'a [f32],
    pub params: &'a SamplingParams,
    pub adjustments: &'a [LogitAdjustment],
    pub mask: Option<&'a [u32]>,
    /// A generated token that `adjustments` does not count yet.
    pub uncounted: Option<u32>,
    pub noise_key: u64,
}

#[derive(Clone, Copy)]
struct Candidate {
    token: u32,
    score: f32,
}

impl Kernel for Sample<'_> {
    type Output = Option<SampledToken>;

    #[inline(always)]
    fn run<S: Simd>(self, _: S) -> Option<SampledToken> {
        let max_logit = max(self.logits);
        let mut scores = self.logits.to_vec();
        for score in &mut scores {
            *score = exp(*score - max_logit);
        }
        let log_sum_exp = fold(&scores, 0.0, |a, b| a + b).ln();
        if !(max_logit + log_sum_exp).is_finite() {
            return None;
        }
        let mut logits_digest = 0_u64;
        for (token, logit) in self.logits.iter().enumerate() {
            let word = (token as u64) << 32 | u64::from(logit.to_bits());
            logits_digest = logits_digest.wrapping_add(mix(word));
        }

        scores.copy_from_slice(self.logits);
        self.adjust(&mut scores);
        let best = max(&scores);
        let greedy = scores.iter().position(|&score| score == best)? as u32;
        let chosen = if self.params.temperature > 0.0 {
            self.gumbel_max(&scores, best)
        } else {
            None
        };
        let logprob = |token: u32| Logprob {
            token,
            logprob: self.logits[token as usize] - max_logit - log_sum_exp,
        };
        let top = likeliest(self.logits, self.params.top_logprobs);
        Some(SampledToken {
            chosen: logprob(chosen.unwrap_or(greedy)),
            top: top
                .iter()
                .map(|candidate| logprob(candidate.token))
                .collect(),
            logits_digest,
        })
    }
}

impl Sample<'_> {
    fn adjust(&self, scores: &mut [f32]) {
        let listed = |token| self.adjustments.iter().any(|entry| entry.token == token);
        let unlisted = self.uncounted.filter(|&token| !listed(token));
        let unlisted = unlisted.map(|token| LogitAdjustment {
            token,
            ..LogitAdjustment::default()
        });
        for mut entry in self.adjustments.iter().copied().chain(unlisted) {
            entry.generated += u32::from(self.uncounted == Some(entry.token));
            let score = &mut scores[entry.token as usize];
            *score = self.params.penalties.apply(*score, &entry);
        }
        for (scores, word) in scores.chunks_mut(32).zip(self.mask.unwrap_or_default()) {
            for (bit, score) in scores.iter_mut().enumerate() {
                *score = if word >> bit & 1 == 1 {
                    *score
                } else {
                    FORBIDDEN
                };
            }
        }
    }

    /// Gumbel-max, in the form of a race: each token draws an exponential waiting time, and the
    /// one with the most weight for its time wins.
    fn gumbel_max(&self, scores: &[f32], best: f32) -> Option<u32> {
        let params = self.params;
        let weight = |score: f32| exp((score - best) / params.temperature);
        let floor = score_floor(scores, params, weight);
        let key = self.noise_key;
        let mut lead = 0.0;
        let mut winner = None;
        for (token, &score) in scores
            .iter()
            .enumerate()
            .filter(|(_, score)| **score >= floor)
        {
            let uniform = uniform_noise(key, token as u32);
            let weight = weight(score);

            // The waiting time is at least `uniform`, which spares most tokens the logarithm.
            if weight >= params.min_p && weight > lead * uniform {
                let pace = weight / -(-uniform).ln_1p();
                if pace > lead {
                    lead = pace;
                    winner = Some(token as u32);
                }
            }
        }
        winner
    }
}

/// A token's noise, which is above 0 and below 1.
#[inline(always)]
pub(super) fn uniform_noise(key: u64, token: u32) -> f32 {
    let uniform = ((hash(key, token.into()) >> 32) as f32 + 0.5) / 2f32.powi(32);
    uniform.min(1.0 - f32::EPSILON)
}

/// The lowest score that top-k and top-p keep.
fn score_floor(scores: &[f32], params: &SamplingParams, weight: impl Fn(f32) -> f32) -> f32 {
    let top_k = params.top_k as usize;
    let cuts_by_count = (1..scores.len()).contains(&top_k);
    if !cuts_by_count && params.top_p >= 1.0 {
        return f32::NEG_INFINITY;
    }
    let descending = |a: &f32, b: &f32| b.total_cmp(a);
    let mut kept = scores.to_vec();
    let mut floor = f32::NEG_INFINITY;
    if cuts_by_count {
        floor = *kept.select_nth_unstable_by(top_k - 1, descending).1;
        kept.retain(|&score| score >= floor);
    }
    if params.top_p >= 1.0 {
        return floor;
    }
    // Masses are integers, so their sum does not depend on the order that selection leaves.
    let mass = |scores: &[f32]| -> u64 {
        scores
            .iter()
            .map(|&score| (weight(score) * 2f32.powi(31)) as u64)
            .sum()
    };
    let mut wanted = (mass(&kept) as f64 * f64::from(params.top_p))
        .ceil()
        .max(1.0) as u64;
    let mut undecided = kept.as_mut_slice();
    while undecided.len() > 1 {
        let middle = undecided.len() / 2;
        undecided.select_nth_unstable_by(middle, descending);
        let (better, worse) = undecided.split_at_mut(middle);
        match mass(better) {
            enough if enough >= wanted => undecided = better,
            short => (undecided, wanted) = (worse, wanted - short),
        }
    }
    undecided[0]
}

fn likeliest(logits: &[f32], count: usize) -> Vec<Candidate> {
    if count == 0 {
        return Vec::new();
    }
    let better = |a: &Candidate, b: &Candidate| -> Ordering {
        b.score.total_cmp(&a.score).then(a.token.cmp(&b.token))
    };
    let all = logits
        .iter()
        .zip(0..)
        .map(|(&score, token)| Candidate { token, score });
    let mut all: Vec<_> = all.collect();
    if count < all.len() {
        all.select_nth_unstable_by(count, better);
        all.truncate(count);
    }
    all.sort_unstable_by(better);
    all
}
