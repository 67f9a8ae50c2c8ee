//! Sampling, as [`crate::sampling`] defines it.
//!
//! Tiling: a workgroup takes one row of logits, and each thread every 256th token.
//!
//! Order of summation: each thread's ascending tokens, then a fixed tree. Top-k and top-p add integers,
//! so the order in which their atomics land does not matter.

use cubecl::prelude::*;

use super::ranks::{Combine, across, join, rank, score_of, token_of};
use super::{Bindings, MAX_THREADS, abi, layout, token_field, token_id};
use crate::sampling::FORBIDDEN;
use layout::NONE;

const THREADS: usize = MAX_THREADS as usize;
/// The loads that a thread keeps in flight in the passes that every sample makes.
const LOADS_IN_FLIGHT: usize = 8;

/// Bindings: the inputs, the logits, the adjustments, the last sampled tokens, the outcomes.
/// Grid: (samples).
///
/// Where a fed token must be counted, a sample's last adjustment is a spare, with the token `NONE`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(in crate::wgpu) struct Sample {
    pub vocab_size: usize,
    /// Of a row of logits.
    pub width: usize,
}

impl Sample {
    pub(super) fn define(self, bindings: &mut Bindings) -> usize {
        let inputs = bindings.read();
        let logits = bindings.write();
        let adjustments = bindings.write();
        let last_sampled = bindings.write();
        let outcomes = bindings.write();
        sample::expand(
            &mut bindings.builder.scope,
            inputs,
            logits,
            adjustments,
            last_sampled,
            outcomes,
            self,
        );
        THREADS
    }
}

/// The same as [`crate::sampling::mix`].
#[cube]
fn mix(word: u64) -> u64 {
    let first = (word ^ (word >> 30)) * 0xbf58_476d_1ce4_e5b9u64;
    let second = (first ^ (first >> 27)) * 0x94d0_49bb_1331_11ebu64;
    second ^ (second >> 31)
}

/// A token's score in this workgroup's row.
#[cube]
fn score_at(logits: &Array<f32>, token: usize, #[comptime] spec: Sample) -> f32 {
    logits[CUBE_POS_X as usize * spec.width + token]
}

/// The highest rank below `ceiling`.
#[cube]
fn best_below(
    logits: &Array<f32>,
    tree: &mut SharedMemory<u64>,
    ceiling: u64,
    #[comptime] spec: Sample,
) -> u64 {
    let mut best = 0u64.runtime();
    let mut first = UNIT_POS_X as usize;
    while first < spec.vocab_size {
        #[unroll]
        for turn in 0..LOADS_IN_FLIGHT {
            let token = (first + comptime!(turn * THREADS)).min(comptime!(spec.vocab_size - 1));
            let rank = rank(score_at(logits, token, spec), token);
            best = best.max(select(rank < ceiling, rank, 0u64));
        }
        first += comptime!(LOADS_IN_FLIGHT * THREADS);
    }
    across(tree, best, Combine::Max)
}

/// How far a score lies below the best after temperature, in steps of 2^-26 nats. Fixed point spreads
/// the tokens evenly over the bins.
#[cube]
fn gap_key(nats: f32) -> u32 {
    select(
        nats < 63.0,
        u32::cast_from(nats.min(63.0) * 67_108_864.0),
        NONE,
    )
}

/// A radix selection among keys up to `limit`: the smallest key at which the tokens so far number
/// `count`, or with no count, hold `share` of the weight.
#[cube]
fn cut(
    logits: &Array<f32>,
    tree: &mut SharedMemory<u64>,
    best: f32,
    coldness: f32,
    limit: u32,
    count: u32,
    share: f32,
    #[comptime] spec: Sample,
) -> u32 {
    let thread = UNIT_POS_X as usize;
    let lows = SharedMemory::<Atomic<u32>>::new(THREADS);
    let highs = SharedMemory::<Atomic<u32>>::new(THREADS);
    let mut wanted = u64::cast_from(count);
    let mut prefix = 0u32;
    let mut decided = 0u32;
    let mut is_short = false;
    for pass in 0..4u32 {
        let shift = 24 - pass * 8;
        lows[thread].store(0u32);
        highs[thread].store(0u32);
        sync_cube();
        let mut token = thread;
        while token < spec.vocab_size {
            let nats = (best - score_at(logits, token, spec)) * coldness;
            let key = gap_key(nats);
            if key <= limit && key != NONE && (key & decided) == prefix {
                let bin = ((key >> shift) & 255u32) as usize;
                let amount = select(
                    count > 0,
                    1u32,
                    u32::cast_from((-nats).exp() * 2_147_483_648.0),
                );
                if lows[bin].fetch_add(amount) + amount < amount {
                    highs[bin].fetch_add(1u32);
                }
            }
            token += THREADS;
        }
        sync_cube();
        let amount = join(highs[thread].load(), lows[thread].load());
        let whole = across(tree, amount, Combine::Sum);
        if pass == 0 && count == 0 {
            // The share, in 31 bits of fixed point, times a sum that has too many bits for a float.
            let fixed = u64::cast_from(u32::cast_from(share * 2_147_483_648.0));
            wanted = ((whole >> 31) * fixed + (((whole & 0x7fff_ffffu64) * fixed) >> 31)).max(1u64);
        }
        is_short = is_short || whole < wanted;
        tree[thread] = amount;
        sync_cube();
        let mut bin = 0u32;
        while bin < 255 && tree[bin as usize] < wanted {
            wanted -= tree[bin as usize];
            bin += 1;
        }
        prefix |= bin << shift;
        decided |= 255u32 << shift;
        sync_cube();
    }
    select(is_short, limit, prefix)
}

#[cube]
pub(super) fn noise_key(inputs: &Array<u32>, sample: usize) -> u64 {
    join(
        inputs[sample + comptime!(abi::NOISE_KEY + 1)],
        inputs[sample + abi::NOISE_KEY],
    )
}

/// A token's noise, which is above 0 and below 1.
#[cube]
pub(super) fn uniform_noise(key: u64, token: usize) -> f32 {
    let noise =
        u32::cast_from(mix(key + u64::cast_from(token + 1) * 0x9e37_79b9_7f4a_7c15u64) >> 32);
    ((f32::cast_from(noise) + 0.5) / 4_294_967_296.0).min(comptime!(1.0 - f32::EPSILON))
}

#[cube]
pub(super) fn waiting_time(uniform: f32) -> f32 {
    // Near zero, `1 - uniform` would lose the digits that decide the race.
    let series =
        uniform * (1.0 + uniform * (0.5 + uniform * (comptime!(1.0f32 / 3.0) + uniform * 0.25)));
    select(uniform < 0.03, series, -(1.0 - uniform).ln())
}

/// Gumbel-max, in the form of a race: each token draws an exponential waiting time, and the one with
/// the most weight for its time wins.
#[cube]
fn gumbel_max(
    inputs: &Array<u32>,
    sample: usize,
    logits: &Array<f32>,
    tree: &mut SharedMemory<u64>,
    best: f32,
    #[comptime] spec: Sample,
) -> u32 {
    let coldness = 1.0 / f32::reinterpret(inputs[sample + abi::TEMPERATURE]).max(1e-30);
    let top_k = inputs[sample + abi::TOP_K];
    let top_p = f32::reinterpret(inputs[sample + abi::TOP_P]);
    let min_p = f32::reinterpret(inputs[sample + abi::MIN_P]);
    let mut limit = NONE.runtime();
    for round in 0..2u32 {
        if select(
            round == 0,
            top_k > 0 && (top_k as usize) < spec.vocab_size,
            top_p < 1.0,
        ) {
            limit = cut(
                logits,
                tree,
                best,
                coldness,
                limit,
                select(round == 0, top_k, 0u32),
                top_p,
                spec,
            );
        }
    }
    let key = noise_key(inputs, sample);
    let mut lead = f32::new(-1.0f32);
    let mut leader = 0usize;
    let mut token = UNIT_POS_X as usize;
    while token < spec.vocab_size {
        let nats = (best - score_at(logits, token, spec)) * coldness;
        let weight = select(nats > 0.0, (-nats.min(100.0)).exp(), 1.0f32);
        if gap_key(nats) <= limit && weight >= min_p {
            let uniform = uniform_noise(key, token);
            // The waiting time is at least `uniform`, which spares most tokens the logarithm.
            if weight > lead * uniform {
                let pace = weight / waiting_time(uniform);
                if pace > lead {
                    lead = pace;
                    leader = token;
                }
            }
        }
        token += THREADS;
    }
    token_of(across(tree, rank(lead, leader), Combine::Max))
}

/// Applies penalties and bias in place. Each entry's bias is replaced by its token's raw logit.
#[cube]
fn adjust(
    inputs: &Array<u32>,
    sample: usize,
    logits: &mut Array<f32>,
    adjustments: &mut Array<u32>,
    tree: &mut SharedMemory<u64>,
    fed: u32,
    #[comptime] spec: Sample,
) {
    let first = inputs[sample + abi::FIRST_ADJUSTMENT] as usize;
    let end = first + inputs[sample + abi::ADJUSTMENTS] as usize;
    let mut is_listed = false;
    let mut entry = first + UNIT_POS_X as usize;
    while entry < end {
        is_listed = is_listed || adjustments[entry * 4] == fed;
        entry += THREADS;
    }
    let needs_spare = across(
        tree,
        u64::cast_from(select(is_listed, 1u32, 0u32)),
        Combine::Max,
    ) == 0;
    let repetition = f32::reinterpret(inputs[sample + abi::PENALTIES]);
    let presence = f32::reinterpret(inputs[sample + comptime!(abi::PENALTIES + 1)]);
    let frequency = f32::reinterpret(inputs[sample + comptime!(abi::PENALTIES + 2)]);
    entry = first + UNIT_POS_X as usize;
    while entry < end {
        if adjustments[entry * 4] == NONE && needs_spare {
            adjustments[entry * 4] = fed;
        }
        let token = adjustments[entry * 4];
        if token != NONE {
            let generated = adjustments[entry * 4 + 2] + select(token == fed, 1u32, 0u32);
            let logit = score_at(logits, token as usize, spec);
            let mut score = logit;
            if adjustments[entry * 4 + 1] + generated > 0 {
                score = select(score > 0.0, score / repetition, score * repetition);
            }
            if generated > 0 {
                score -= presence + frequency * f32::cast_from(generated);
            }
            logits[CUBE_POS_X as usize * spec.width + token as usize] =
                score + f32::reinterpret(adjustments[entry * 4 + 3]);
            adjustments[entry * 4 + 3] = u32::reinterpret(logit);
        }
        entry += THREADS;
    }
    sync_storage();
}

#[cube]
fn forbid(logits: &mut Array<f32>, words: &Array<u32>, mask: usize, #[comptime] spec: Sample) {
    let mut token = UNIT_POS_X as usize;
    while token < spec.vocab_size {
        if (words[mask + token / 32] >> (token % 32) as u32) & 1u32 == 0 {
            logits[CUBE_POS_X as usize * spec.width + token] = FORBIDDEN;
        }
        token += THREADS;
    }
    sync_storage();
}

#[cube]
fn sample(
    inputs: &Array<u32>,
    logits: &mut Array<f32>,
    adjustments: &mut Array<u32>,
    last_sampled: &mut Array<u32>,
    outcomes: &mut Array<u32>,
    #[comptime] spec: Sample,
) {
    let thread = UNIT_POS_X as usize;
    let sample = inputs[layout::SAMPLES] as usize + CUBE_POS_X as usize * abi::SAMPLE_WORDS;
    let outcome = (inputs[layout::FIRST_OUTCOME] + CUBE_POS_X) as usize * abi::OUTCOME_WORDS;
    let input = inputs[sample + abi::TOKEN] as usize;
    let mut tree = SharedMemory::<u64>::new(THREADS);
    let everything = u64::MAX.runtime();

    let mut best = best_below(logits, &mut tree, everything, spec);
    let max_logit = score_of(best);
    let mut sum_exp = 0.0f32;
    let mut digest = 0u64;
    let mut unsound = 0u32;
    let mut first = thread;
    while first < spec.vocab_size {
        #[unroll]
        for turn in 0..LOADS_IN_FLIGHT {
            let token = first + comptime!(turn * THREADS);
            let logit = score_at(logits, token.min(comptime!(spec.vocab_size - 1)), spec);
            let bits = u32::reinterpret(logit);
            sum_exp += select(token < spec.vocab_size, (logit - max_logit).exp(), 0.0f32);
            digest += select(token < spec.vocab_size, mix(join(token as u32, bits)), 0u64);
            // By its bits, as fast arithmetic may assume that there is no NaN.
            unsound |= select((bits & 0x7f80_0000u32) == 0x7f80_0000u32, 1u32, 0u32);
        }
        first += comptime!(LOADS_IN_FLIGHT * THREADS);
    }
    let sum_exp = across(
        &mut tree,
        u64::cast_from(u32::reinterpret(sum_exp)),
        Combine::FloatSum,
    );
    let digest = across(&mut tree, digest, Combine::Sum);
    let is_finite = across(&mut tree, u64::cast_from(unsound), Combine::Max) == 0;

    let mut chosen = 0u32;
    if is_finite {
        let mut next = best;
        for index in 0..inputs[sample + abi::TOP_LOGPROBS] as usize {
            if thread == 0 {
                outcomes[outcome + abi::TOP + 2 * index] = token_of(next);
                outcomes[outcome + abi::TOP + 2 * index + 1] = u32::reinterpret(score_of(next));
            }
            next = best_below(logits, &mut tree, next, spec);
        }

        let first = inputs[sample + abi::FIRST_ADJUSTMENT] as usize;
        let count = inputs[sample + abi::ADJUSTMENTS] as usize;
        if count > 0 {
            let is_fed = token_field(inputs, input, layout::ID) == NONE;
            adjust(
                inputs,
                sample,
                logits,
                adjustments,
                &mut tree,
                select(is_fed, token_id(inputs, last_sampled, input), NONE),
                spec,
            );
        }
        let mask = inputs[sample + abi::MASK];
        if mask != NONE {
            forbid(logits, adjustments, mask as usize, spec);
        }
        if count > 0 || mask != NONE {
            best = best_below(logits, &mut tree, everything, spec);
        }
        chosen = token_of(best);
        if f32::reinterpret(inputs[sample + abi::TEMPERATURE]) > 0.0 {
            chosen = gumbel_max(inputs, sample, logits, &mut tree, score_of(best), spec);
        }

        let mut raw = 0u64;
        let mut entry = first + thread;
        while entry < first + count {
            raw = select(
                adjustments[entry * 4] == chosen,
                join(1u32, adjustments[entry * 4 + 3]),
                raw,
            );
            entry += THREADS;
        }
        raw = across(&mut tree, raw, Combine::Max);
        let logit = select(
            raw > 0,
            f32::reinterpret(u32::cast_from(raw & 0xffff_ffffu64)),
            score_at(logits, chosen as usize, spec),
        );
        if thread == 0 {
            outcomes[outcome + comptime!(abi::CHOSEN + 1)] = u32::reinterpret(logit);
        }
    }
    if thread == 0 {
        last_sampled[token_field(inputs, input, layout::RESULT_SLOT) as usize] = chosen;
        outcomes[outcome + abi::IS_FINITE] = select(is_finite, 1u32, 0u32);
        outcomes[outcome + abi::DIGEST] = u32::cast_from(digest & 0xffff_ffffu64);
        outcomes[outcome + comptime!(abi::DIGEST + 1)] = u32::cast_from(digest >> 32);
        outcomes[outcome + abi::MAX_LOGIT] = u32::reinterpret(max_logit);
        outcomes[outcome + abi::SUM_EXP] = u32::cast_from(sum_exp);
        outcomes[outcome + abi::CHOSEN] = chosen;
    }
}
