//! Attention for one head of up to 32 neighbouring tokens of a sequence.
//!
//! Tiling: a workgroup takes one split at a time, and passes its keys and then its values through workgroup memory, in
//! chunks of up to 64 dimensions. A thread has four queries: with two keys for the scores, and with four
//! dimensions of each chunk for the values.

use cubecl::prelude::*;

use super::{Attention, MASKED, SPLIT, fade, first_score, in_sight, window_start};
use crate::wgpu::kernels::pages::{LayerKv, decode, page_of};
use crate::wgpu::kernels::{Floats, Packed, layout, one_for_term, opaque_one, token_field};

pub(in crate::wgpu) const TILE_QUERIES: usize = 32;
const LANES: usize = 16;
const QUERY_GROUPS: usize = TILE_QUERIES / 4;
pub(super) const THREADS: usize = QUERY_GROUPS * LANES;
/// The threads that share the loading of one key or query.
const LOADERS: usize = THREADS / SPLIT;
/// The bits of -0, which is the weight of a key that its query cannot see.
const UNSEEN: u32 = 0x8000_0000;

/// The fours of dimensions in a chunk.
fn chunk_fours(place: LayerKv) -> usize {
    let mut sizes = [16, 12, 8].into_iter();
    sizes
        .find(|fours| place.heads.dim.is_multiple_of(4 * fours))
        .unwrap_or(4)
}

/// Loads this thread's share of one chunk of a key or a value into `staged`, which is `[SPLIT, fours + 1]`.
#[cube]
fn stage_kv(
    banks: &Sequence<Array<Packed>>,
    staged: &mut SharedMemory<Floats>,
    page: usize,
    is_value: bool,
    kv_head: usize,
    position: usize,
    chunk: usize,
    #[comptime] place: LayerKv,
) {
    let runs = comptime!(chunk_fours(place) / 2);
    let thread = UNIT_POS_X as usize;
    let mut eight = Array::<f32>::new(8usize);
    #[unroll]
    for turn in 0..comptime!(runs.div_ceil(LOADERS)) {
        let run = thread % LOADERS + comptime!(turn * LOADERS);
        if comptime!(runs % LOADERS == 0) || run < runs {
            decode(
                banks,
                page,
                is_value,
                kv_head,
                position,
                chunk * runs + run,
                &mut eight,
                place,
            );
            #[unroll]
            for half in 0..2usize {
                let mut four = Floats::new(0.0f32);
                #[unroll]
                for index in 0..4usize {
                    four[index] = eight[comptime!(4 * half + index)];
                }
                staged[thread / LOADERS * comptime!(2 * runs + 1) + 2 * run + half] = four;
            }
        }
    }
}

#[cube]
pub(super) fn attend(
    inputs: &Array<u32>,
    queries: &Array<Floats>,
    sink_logits: &Array<f32>,
    out: &mut Array<Floats>,
    banks: &Sequence<Array<Packed>>,
    #[comptime] spec: Attention,
) {
    let sink = comptime!(spec.window.sink());
    let fours = comptime!(chunk_fours(spec.place));
    let head_fours = comptime!(spec.place.heads.dim / 4);
    let chunks = comptime!(head_fours / fours);
    let token_fours = comptime!(spec.place.heads.query * head_fours);
    let thread = UNIT_POS_X as usize;
    let lane = thread % LANES;
    let group = thread / LANES;
    let record = inputs[layout::QUERY_TILES] as usize + 2 * CUBE_POS_Y as usize;
    let token = inputs[record] as usize;
    let live = inputs[record + 1] as usize;
    let kv_head = CUBE_POS_X as usize / comptime!(spec.place.heads.group());
    let own = token * token_fours + CUBE_POS_X as usize * head_fours;
    let earliest = token_field(inputs, token, layout::POSITION) as usize;
    let last_query = earliest + live - 1;
    // Every query sees at least as far as this key.
    let mut block_last = 0usize.runtime();
    if comptime!(spec.sees_block) {
        block_last = earliest + token_field(inputs, token, layout::BLOCK_REST) as usize;
    }
    let last = last_query.max(block_last);
    let first = window_start(earliest, spec);
    let one = opaque_one(inputs);

    let mut staged_queries = SharedMemory::<Floats>::new(comptime!(TILE_QUERIES * (fours + 1)));
    let mut staged_kv = SharedMemory::<Floats>::new(comptime!(SPLIT * (fours + 1)));
    // `[QUERY_GROUPS, LANES]` and `[QUERY_GROUPS, SPLIT + 1]`, each of a group's four queries.
    let mut lane_maxima = SharedMemory::<Floats>::new(THREADS);
    let mut weights = SharedMemory::<Floats>::new(comptime!(QUERY_GROUPS * (SPLIT + 1)));

    let mut row_max = Floats::new(first_score(sink_logits, spec));
    let mut row_weight = Floats::new(comptime!(f32::from(spec.has_sink_logits)));
    let mut row_values = Array::<Floats>::new(comptime!(4 * chunks));
    #[unroll]
    for at in 0..comptime!(4 * chunks) {
        row_values[at] = Floats::new(0.0f32);
    }
    let mut scores = Array::<Floats>::new(2usize);
    let mut sums = Array::<Floats>::new(4usize);
    let first_base = select(sink > 0, 0usize, first / SPLIT * SPLIT);
    let mut base = first_base;
    while base <= last {
        let position = in_sight(base + thread / LOADERS, first, last, sink);
        let page = page_of(inputs, token, kv_head, position, spec.place);
        scores[0] = Floats::new(0.0f32);
        scores[1] = Floats::new(0.0f32);
        for chunk in 0..chunks {
            sync_cube();
            if comptime!(chunks > 1) || base == first_base {
                let start = own + (thread / LOADERS).min(live - 1) * token_fours + chunk * fours;
                #[unroll]
                for turn in 0..comptime!(fours / LOADERS) {
                    let four = thread % LOADERS + comptime!(turn * LOADERS);
                    staged_queries[thread / LOADERS * comptime!(fours + 1) + four] =
                        queries[start + four] * Floats::new(comptime!(f32::from_bits(spec.scale)));
                }
            }
            stage_kv(
                banks,
                &mut staged_kv,
                page,
                false,
                kv_head,
                position,
                chunk,
                spec.place,
            );
            sync_cube();
            for four in 0..fours {
                #[unroll]
                for half in 0..2usize {
                    let key =
                        staged_kv[(lane + comptime!(half * LANES)) * comptime!(fours + 1) + four];
                    let mut running = scores[half];
                    #[unroll]
                    for index in 0..4usize {
                        let query =
                            staged_queries[(4 * group + index) * comptime!(fours + 1) + four];
                        #[unroll]
                        for dimension in 0..4usize {
                            running[index] = fma(query[dimension], key[dimension], running[index]);
                        }
                    }
                    scores[half] = running;
                }
            }
        }

        let mut highest = Floats::new(MASKED);
        let mut visible = Array::<bool>::new(8usize);
        #[unroll]
        for half in 0..2usize {
            let key = base + lane + comptime!(half * LANES);
            let running = scores[half];
            #[unroll]
            for index in 0..4usize {
                let query = (earliest + 4 * group + index).min(last_query);
                let is_visible =
                    in_sight(key, window_start(query, spec), query.max(block_last), sink) == key;
                visible[comptime!(4 * half + index)] = is_visible;
                highest[index] = select(
                    is_visible,
                    highest[index].max(running[index]),
                    highest[index],
                );
            }
        }
        lane_maxima[thread] = highest;
        sync_cube();

        let before = row_max;
        #[unroll]
        for other in 0..LANES {
            row_max = row_max.max(lane_maxima[group * LANES + other]);
        }
        let mut factors = Floats::new(0.0f32);
        #[unroll]
        for index in 0..4usize {
            factors[index] = fade(before[index], row_max[index]);
        }
        #[unroll]
        for half in 0..2usize {
            let mut four = scores[half];
            #[unroll]
            for index in 0..4usize {
                four[index] = select(
                    visible[comptime!(4 * half + index)],
                    (four[index] - row_max[index]).exp(),
                    f32::reinterpret(UNSEEN.runtime()),
                );
            }
            weights[group * comptime!(SPLIT + 1) + lane + comptime!(half * LANES)] = four;
        }

        let all_see_all = base + SPLIT <= earliest + 1 && base >= window_start(last_query, spec);
        #[unroll]
        for chunk in 0..chunks {
            if comptime!(chunk > 0) {
                sync_cube();
            }
            stage_kv(
                banks,
                &mut staged_kv,
                page,
                true,
                kv_head,
                position,
                chunk,
                spec.place,
            );
            sync_cube();
            let weight_sums = if all_see_all {
                weigh_values(&weights, &staged_kv, &mut sums, one, fours, false)
            } else {
                weigh_values(&weights, &staged_kv, &mut sums, one, fours, true)
            };
            if comptime!(chunk == 0) {
                row_weight = fma(row_weight, factors, weight_sums);
            }
            #[unroll]
            for index in 0..4usize {
                let at = comptime!(4 * chunk + index);
                row_values[at] = fma(row_values[at], Floats::new(factors[index]), sums[index]);
            }
        }
        base = (base + SPLIT).max(first / SPLIT * SPLIT);
    }

    #[unroll]
    for index in 0..4usize {
        let query = 4 * group + index;
        if query < live && lane < fours {
            #[unroll]
            for chunk in 0..chunks {
                out[own + query * token_fours + comptime!(chunk * fours) + lane] =
                    row_values[comptime!(4 * chunk + index)] * Floats::new(one / row_weight[index]);
            }
        }
    }
}

/// Sums one split's weighted values for this thread's four queries into `sums`, and returns the sums of their weights.
#[cube]
fn weigh_values(
    weights: &SharedMemory<Floats>,
    values: &SharedMemory<Floats>,
    sums: &mut Array<Floats>,
    one: f32,
    #[comptime] fours: usize,
    #[comptime] has_unseen: bool,
) -> Floats {
    let thread = UNIT_POS_X as usize;
    let lane = (thread % LANES).min(comptime!(fours - 1));
    let mut weight_sums = Floats::new(0.0f32);
    #[unroll]
    for index in 0..4usize {
        sums[index] = Floats::new(0.0f32);
    }
    for pair in 0..comptime!(SPLIT / 2) {
        #[unroll]
        for term in 0..2usize {
            let key = 2 * pair + term;
            let four = weights[thread / LANES * comptime!(SPLIT + 1) + key];
            let value = values[key * comptime!(fours + 1) + lane];
            weight_sums = fma(four, Floats::new(one_for_term(one, term)), weight_sums);
            #[unroll]
            for index in 0..4usize {
                if comptime!(!has_unseen) || u32::reinterpret(four[index]) != UNSEEN {
                    sums[index] = fma(Floats::new(four[index]), value, sums[index]);
                }
            }
        }
    }
    weight_sums
}
