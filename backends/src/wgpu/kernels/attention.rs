//! Paged attention, one query at a time, so prefill and decode are the same code.
//!
//! Tiling: a workgroup takes one head of one token, and walks its keys in tiles of 128 at absolute
//! positions. First each thread scores one key. Then each takes 8 dimensions of the values, as one of
//! several lanes that take turns at the tile's keys.
//!
//! Order of summation: a score is one chain over ascending dimensions. Each lane keeps a running
//! softmax over its ascending keys, and the lanes are merged in ascending order. A key outside the window
//! is never loaded: its place is taken by one visible, with no weight.

use cubecl::prelude::*;

use super::pages::{LayerKv, block_of, decode, page_of};
use super::{Bindings, Packed, layout, token_field};
use crate::AttentionWindow;

const TILE: usize = 128;
/// Far below any score, and finite, as Metal's fast arithmetic assumes.
const MASKED: f32 = -1e30;

/// Bindings: the inputs, the queries, the attended values, the banks. Grid: (query heads, tokens).
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(in crate::wgpu) struct Attention {
    pub place: LayerKv,
    pub window: AttentionWindow,
    /// The bits of the scores' scale.
    pub scale: u32,
}

impl Attention {
    pub(super) fn define(self, bindings: &mut Bindings) -> usize {
        let inputs = bindings.read();
        let queries = bindings.read();
        let out = bindings.write();
        let banks = bindings.banks(self.place.pool, false);
        attend::expand(
            &mut bindings.builder.scope,
            inputs,
            queries,
            out,
            banks,
            self,
        );
        TILE
    }
}

/// `position` if it is visible, or else `last`.
#[cube]
fn in_sight(position: usize, first: usize, last: usize, #[comptime] sink: usize) -> usize {
    select(
        position >= first || position < sink,
        position.min(last),
        last,
    )
}

#[cube]
fn attend(
    inputs: &Array<u32>,
    queries: &Array<f32>,
    out: &mut Array<f32>,
    banks: &Sequence<Array<Packed>>,
    #[comptime] spec: Attention,
) {
    let dim = comptime!(spec.place.heads.dim);
    let sink = comptime!(spec.window.sink());
    let runs = comptime!(dim / 8);
    let lanes = comptime!(TILE / runs);
    let lane_keys = comptime!(TILE.div_ceil(lanes));
    let thread = UNIT_POS_X as usize;
    let token = CUBE_POS_Y as usize;
    let kv_head = CUBE_POS_X as usize / comptime!(spec.place.heads.group());
    let own = (token * spec.place.heads.query + CUBE_POS_X as usize) * dim;
    let last = token_field(inputs, token, layout::POSITION) as usize;
    let mut first = 0usize;
    if comptime!(spec.window.sliding().is_some()) {
        let behind = comptime!(spec.window.sliding().map_or(0, |window| window.recent - 1));
        first = last - last.min(behind);
    }

    let mut query = SharedMemory::<f32>::new(dim);
    let mut index = thread;
    while index < dim {
        query[index] = queries[own + index] * comptime!(f32::from_bits(spec.scale));
        index += TILE;
    }
    sync_cube();

    let mut scores = SharedMemory::<f32>::new(TILE);
    let mut pages = SharedMemory::<u32>::new(TILE);
    let lane = thread / runs;
    let mut row_max = f32::new(MASKED);
    let mut row_sum = 0.0f32;
    let mut sums = Array::<f32>::new(8usize);
    #[unroll]
    for index in 0..8usize {
        sums[index] = 0.0;
    }
    let mut eight = Array::<f32>::new(8usize);
    let is_short = comptime!(lane_keys <= 16);
    let mut base = select(sink > 0, 0usize, first / TILE * TILE);
    while base <= last {
        let position = in_sight(base + thread, first, last, sink);
        let page = page_of(inputs, token, kv_head, position, spec.place);
        let mut score = f32::new(MASKED);
        if position == base + thread {
            score = 0.0;
            let together = comptime!(1usize << runs.trailing_zeros().min(3));
            for chunk in 0..comptime!(runs / together) {
                #[unroll]
                for turn in 0..together {
                    let run = chunk * together + turn;
                    decode(
                        banks,
                        page,
                        block_of(kv_head, false, spec.place),
                        position,
                        run,
                        &mut eight,
                        spec.place,
                    );
                    #[unroll]
                    for index in 0..8usize {
                        score = fma(query[run * 8 + index], eight[index], score);
                    }
                }
            }
        }
        scores[thread] = score;
        pages[thread] = page as u32;
        sync_cube();

        if lane < lanes {
            let before = row_max;
            #[unroll(is_short)]
            for turn in 0..lane_keys {
                let key = lane + turn * lanes;
                row_max = row_max.max(select(
                    key < TILE,
                    scores[key.min(comptime!(TILE - 1))],
                    row_max,
                ));
            }
            let fade = (before - row_max).exp();
            row_sum *= fade;
            #[unroll]
            for index in 0..8usize {
                sums[index] *= fade;
            }
            #[unroll(is_short)]
            for turn in 0..lane_keys {
                let wanted = lane + turn * lanes;
                let key = wanted.min(comptime!(TILE - 1));
                let position = in_sight(base + key, first, last, sink);
                let weight = select(
                    position == base + wanted && wanted < TILE,
                    (scores[key] - row_max).exp(),
                    0.0f32,
                );
                decode(
                    banks,
                    pages[key] as usize,
                    block_of(kv_head, true, spec.place),
                    position,
                    thread % runs,
                    &mut eight,
                    spec.place,
                );
                row_sum += weight;
                #[unroll]
                for index in 0..8usize {
                    sums[index] = fma(weight, eight[index], sums[index]);
                }
            }
        }
        sync_cube();
        base = (base + TILE).max(first / TILE * TILE);
    }

    // `[lanes, head_dim]`. The buffer of scores is reused for each lane's maximum, and that of pages for its sum.
    let mut partials = SharedMemory::<f32>::new(comptime!(TILE * 8));
    #[unroll]
    for index in 0..8usize {
        partials[thread * 8 + index] = sums[index];
    }
    scores[thread] = row_max;
    pages[thread] = u32::reinterpret(row_sum);
    sync_cube();
    let mut dimension = thread;
    while dimension < dim {
        let mut highest = f32::new(MASKED);
        for other in 0..lanes {
            highest = highest.max(scores[other * runs]);
        }
        let mut whole = 0.0f32;
        let mut sum = 0.0f32;
        for other in 0..lanes {
            let fade = (scores[other * runs] - highest).exp();
            whole = fma(fade, f32::reinterpret(pages[other * runs]), whole);
            sum = fma(fade, partials[other * dim + dimension], sum);
        }
        out[own + dimension] = sum / whole;
        dimension += TILE;
    }
}
