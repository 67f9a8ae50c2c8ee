//! Attention for one head of one token.
//!
//! Tiling: a workgroup takes up to 32 splits at a time. First each thread scores one key out of every eight splits. Then each takes 8 dimensions of
//! one split's values, and last one dimension of the fold. A key outside the window is never loaded: a visible one takes its
//! place, with no weight.

use cubecl::prelude::*;

use super::{Attention, MASKED, SPLIT, fade, first_score, in_sight, window_start};
use crate::PAGE_TOKENS;
use crate::wgpu::kernels::pages::{decode, page_of};
use crate::wgpu::kernels::{Floats, Packed, layout, one_for_term, opaque_one, token_field};

/// The splits whose keys are scored side by side.
const TURN_SPLITS: usize = 8;
pub(super) const THREADS: usize = TURN_SPLITS * SPLIT;
/// The sums of values that workgroup memory holds, for all splits of one round.
const ROUND_VALUES: usize = 4096;

#[cube]
pub(super) fn attend(
    inputs: &Array<u32>,
    queries: &Array<Floats>,
    sink_logits: &Array<f32>,
    out: &mut Array<f32>,
    banks: &Sequence<Array<Packed>>,
    #[comptime] spec: Attention,
) {
    let dim = comptime!(spec.place.heads.dim);
    let sink = comptime!(spec.window.sink());
    let runs = comptime!(dim / 8);
    let own_dims = comptime!(dim.div_ceil(THREADS));
    let turns = comptime!((ROUND_VALUES / dim / TURN_SPLITS).min(4));
    let most_splits = comptime!(turns * TURN_SPLITS);
    let thread = UNIT_POS_X as usize;
    let token = inputs[inputs[layout::SINGLE_QUERIES] as usize + CUBE_POS_Y as usize] as usize;
    let kv_head = CUBE_POS_X as usize / comptime!(spec.place.heads.group());
    let own = (token * spec.place.heads.query + CUBE_POS_X as usize) * dim;
    let mut last = token_field(inputs, token, layout::QUERY_POSITION) as usize;
    let first = window_start(last, spec);
    if comptime!(spec.sees_block) {
        last += token_field(inputs, token, layout::BLOCK_REST) as usize;
    }
    let one = opaque_one(inputs);

    let mut query = SharedMemory::<Floats>::new(comptime!(dim / 4));
    if thread < comptime!(dim / 4) {
        query[thread] =
            queries[own / 4 + thread] * Floats::new(comptime!(f32::from_bits(spec.scale)));
    }

    // The padding keeps splits in different banks.
    let mut scores = SharedMemory::<f32>::new(comptime!(most_splits * (SPLIT + 1)));
    let mut pages = SharedMemory::<u32>::new(comptime!(most_splits * SPLIT));
    let mut split_maxima = SharedMemory::<f32>::new(most_splits);
    let mut split_weights = SharedMemory::<f32>::new(most_splits);
    let mut split_values = SharedMemory::<f32>::new(comptime!(most_splits * dim));
    let mut row_max = first_score(sink_logits, spec);
    let mut row_weight = f32::new(comptime!(f32::from(spec.has_sink_logits)));
    let mut row_values = Array::<f32>::new(own_dims);
    #[unroll]
    for index in 0..own_dims {
        row_values[index] = 0.0;
    }
    let mut eight = Array::<f32>::new(8usize);
    let mut sums = Array::<f32>::new(8usize);
    let mut base = select(sink > 0, 0usize, first / SPLIT * SPLIT);
    while base <= last {
        let splits = ((last - base) / SPLIT + 1).min(most_splits);
        #[unroll]
        for turn in 0..turns {
            let key = thread + comptime!(turn * THREADS);
            let position = in_sight(base + key, first, last, sink);
            let page = page_of(inputs, token, kv_head, position, spec.place);
            pages[key] = (page * PAGE_TOKENS + position % PAGE_TOKENS) as u32;
        }
        sync_cube();
        for key in range_stepped(thread, splits * SPLIT, THREADS) {
            let mut score = f32::new(MASKED);
            if in_sight(base + key, first, last, sink) == base + key {
                score = score_key(banks, &query, pages[key] as usize, kv_head, spec);
            }
            scores[key + key / SPLIT] = score;
        }
        sync_cube();

        if thread < splits {
            let mut highest = f32::new(MASKED);
            #[unroll]
            for key in 0..SPLIT {
                highest = highest.max(scores[thread * comptime!(SPLIT + 1) + key]);
            }
            split_maxima[thread] = highest;
        }
        sync_cube();

        let mut highest = row_max;
        let mut seen = 0usize.runtime();
        for key in range_stepped(thread, splits * SPLIT, THREADS) {
            #[unroll]
            for split in 0..TURN_SPLITS {
                highest = highest.max(split_maxima[(seen + split).min(key / SPLIT)]);
            }
            seen = key / SPLIT + 1;
            let is_visible = in_sight(base + key, first, last, sink) == base + key;
            let at = key + key / SPLIT;
            scores[at] = select(is_visible, (scores[at] - highest).exp(), 0.0f32);
        }
        sync_cube();

        for task in range_stepped(thread, splits * runs, THREADS) {
            let split = task / runs;
            let mut weight_sum = 0.0f32;
            #[unroll]
            for index in 0..8usize {
                sums[index] = 0.0;
            }
            let together = comptime!(SPLIT / 2);
            for chunk in 0..comptime!(SPLIT / together) {
                #[unroll]
                for turn in 0..together {
                    let key = split * SPLIT + chunk * together + turn;
                    let weight = scores[key + split];
                    let slot = pages[key] as usize;
                    decode(
                        banks,
                        slot / PAGE_TOKENS,
                        true,
                        kv_head,
                        slot,
                        task % runs,
                        &mut eight,
                        spec.place,
                    );
                    weight_sum = fma(weight, one_for_term(one, turn), weight_sum);
                    #[unroll]
                    for index in 0..8usize {
                        sums[index] = fma(weight, eight[index], sums[index]);
                    }
                }
            }
            #[unroll]
            for index in 0..8usize {
                split_values[task * 8 + index] = sums[index];
            }
            if task % runs == 0 {
                split_weights[split] = weight_sum;
            }
        }
        sync_cube();

        for split in 0..splits {
            let before = row_max;
            row_max = row_max.max(split_maxima[split]);
            let factor = fade(before, row_max);
            row_weight = fma(row_weight, factor, split_weights[split]);
            #[unroll]
            for index in 0..own_dims {
                let dimension = (thread + comptime!(index * THREADS)).min(comptime!(dim - 1));
                row_values[index] = fma(
                    row_values[index],
                    factor,
                    split_values[split * dim + dimension],
                );
            }
        }
        base = (base + comptime!(most_splits * SPLIT)).max(first / SPLIT * SPLIT);
    }

    #[unroll]
    for index in 0..own_dims {
        let dimension = thread + comptime!(index * THREADS);
        if dimension < dim {
            out[own + dimension] = row_values[index] * (one / row_weight);
        }
    }
}

/// `slot` is the key's page times 16, plus its place in the page.
#[cube]
fn score_key(
    banks: &Sequence<Array<Packed>>,
    query: &SharedMemory<Floats>,
    slot: usize,
    kv_head: usize,
    #[comptime] spec: Attention,
) -> f32 {
    let runs = comptime!(spec.place.heads.dim / 8);
    let together = comptime!(1usize << runs.trailing_zeros().min(4));
    let mut eight = Array::<f32>::new(8usize);
    let mut score = 0.0f32;
    for chunk in 0..comptime!(runs / together) {
        #[unroll]
        for turn in 0..together {
            let run = chunk * together + turn;
            decode(
                banks,
                slot / PAGE_TOKENS,
                false,
                kv_head,
                slot,
                run,
                &mut eight,
                spec.place,
            );
            #[unroll]
            for index in 0..8usize {
                let four = query[2 * run + comptime!(index / 4)];
                score = fma(four[comptime!(index % 4)], eight[index], score);
            }
        }
    }
    score
}
