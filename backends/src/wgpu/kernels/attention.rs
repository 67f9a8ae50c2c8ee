//! Paged attention, one query at a time, so prefill and decode are the same code.
//!
//! Tiling: a workgroup takes one head of one token, and walks its keys in tiles of 128 at absolute
//! positions. First each thread scores one key. Then each takes 8 dimensions of the values, as one of
//! several lanes that take turns at the tile's keys.
//!
//! Order of summation: a score is one chain over ascending dimensions. Each lane keeps a running
//! softmax over its ascending keys, and the lanes are merged in ascending order. A key out of sight
//! is never loaded: its place is taken by one in sight, with no weight.

use cubecl::prelude::*;

use super::pages::{Pool, line_of, load};
use super::{Bindings, Packed, layout, table_of, token_field, unpack};
use crate::PAGE_TOKENS;
use crate::model::Heads;

const TILE: usize = 128;
/// Far below any score, and finite, as Metal's fast arithmetic assumes.
const MASKED: f32 = -1e30;

/// Bindings: the inputs, the queries, the attended values, the banks. Grid: (query heads, tokens).
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(in crate::wgpu) struct Attention {
    pub heads: Heads,
    pub group: usize,
    pub window: Option<usize>,
    /// The bits of the scores' scale.
    pub scale: u32,
    pub pool: Pool,
}

impl Attention {
    pub(super) fn define(self, bindings: &mut Bindings) -> usize {
        let (inputs, queries, out) = (bindings.read(), bindings.read(), bindings.write());
        let banks = bindings.banks(self.pool, false);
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

#[cube]
fn attend(
    inputs: &Array<u32>,
    queries: &Array<f32>,
    out: &mut Array<f32>,
    banks: &Sequence<Array<Packed>>,
    #[comptime] spec: Attention,
) {
    let dim = comptime!(spec.heads.dim);
    let runs = comptime!(dim / 8);
    let lanes = comptime!(TILE / runs);
    let lane_keys = comptime!(TILE.div_ceil(lanes));
    let thread = UNIT_POS_X as usize;
    let token = CUBE_POS_Y as usize;
    let kv_head = CUBE_POS_X as usize / comptime!(spec.heads.group());
    let own = (token * spec.heads.query + CUBE_POS_X as usize) * dim;
    let table = table_of(inputs, token, spec.group);
    let last = token_field(inputs, token, layout::POSITION) as usize;
    let mut first = 0usize;
    if comptime!(spec.window.is_some()) {
        let behind = comptime!(spec.window.unwrap_or(1) - 1);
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
    let mut peak = f32::new(MASKED);
    let mut total = 0.0f32;
    let mut sums = Array::<f32>::new(8usize);
    #[unroll]
    for index in 0..8usize {
        sums[index] = 0.0;
    }
    let mut base = first / TILE * TILE;
    while base <= last {
        let position = (base + thread).max(first).min(last);
        let page = inputs[table + position / PAGE_TOKENS];
        let mut score = f32::new(MASKED);
        if position == base + thread {
            score = 0.0;
            let line = line_of(kv_head, position, dim);
            #[unroll]
            for run in 0..runs {
                let key = load(banks, page as usize, line + comptime!(run * 8), spec.pool);
                #[unroll]
                for index in 0..8usize {
                    score = fma(query[comptime!(run * 8 + index)], unpack(key, index), score);
                }
            }
        }
        scores[thread] = score;
        pages[thread] = page;
        sync_cube();

        if lane < lanes {
            let before = peak;
            #[unroll]
            for turn in 0..lane_keys {
                let key = lane + comptime!(turn * lanes);
                peak = peak.max(select(
                    key < TILE,
                    scores[key.min(comptime!(TILE - 1))],
                    peak,
                ));
            }
            let fade = (before - peak).exp();
            total *= fade;
            #[unroll]
            for index in 0..8usize {
                sums[index] *= fade;
            }
            #[unroll]
            for turn in 0..lane_keys {
                let wanted = lane + comptime!(turn * lanes);
                let key = wanted.min(comptime!(TILE - 1));
                let position = (base + key).max(first).min(last);
                let weight = select(
                    position == base + wanted && wanted < TILE,
                    (scores[key] - peak).exp(),
                    0.0f32,
                );
                let offset = line_of(kv_head + spec.heads.kv, position, dim) + thread % runs * 8;
                let value = load(banks, pages[key] as usize, offset, spec.pool);
                total += weight;
                #[unroll]
                for index in 0..8usize {
                    sums[index] = fma(weight, unpack(value, index), sums[index]);
                }
            }
        }
        sync_cube();
        base += TILE;
    }

    // `[lanes, head_dim]`. The scores' place now takes each lane's peak, and the pages' its total.
    let mut partials = SharedMemory::<f32>::new(comptime!(TILE * 8));
    #[unroll]
    for index in 0..8usize {
        partials[thread * 8 + index] = sums[index];
    }
    scores[thread] = peak;
    pages[thread] = u32::reinterpret(total);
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
