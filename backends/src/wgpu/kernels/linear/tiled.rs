//! The linear for many tokens, whose time is that of its arithmetic.
//!
//! Tiling: a workgroup takes 128 rows and a tile of tokens, and walks the columns in blocks. It widens each block of
//! weights once, into workgroup memory, and has the next block on its way in registers meanwhile. A thread has 8 rows
//! for an eighth of the tokens, with one set of sums for the present slice and one for the slices before it.

use cubecl::prelude::*;

use super::epilogue::finish;
use super::norm::Normalize;
use super::{Linear, Tile};
use crate::wgpu::kernels::weights::{RUN, fetch, widen_run};
use crate::wgpu::kernels::{Floats, Packed, opaque_one};

const QUADS: usize = 32;
/// The threads that share out a tile's rows.
const ROW_LANES: usize = QUADS / 2;
const TOKEN_LANES: usize = 8;
pub(super) const TILE_ROWS: usize = 4 * QUADS;
pub(super) const THREADS: usize = ROW_LANES * TOKEN_LANES;

#[cube]
pub(super) fn multiply(
    inputs: &Array<u32>,
    shard: &Array<Packed>,
    from: &Array<Floats>,
    out: &mut Array<f32>,
    banks: &mut Sequence<Array<u32>>,
    #[comptime] spec: Linear,
) {
    let token_quads = comptime!(spec.tile_tokens / 4);
    let tokens = comptime!(spec.tile_tokens / TOKEN_LANES);
    let cols = comptime!(spec.format.cols);
    let block_cols = comptime!(spec.block_cols());
    let runs = comptime!(block_cols / RUN);
    let fours = comptime!(block_cols / 4);
    let blocks = comptime!(cols / block_cols);
    let stride = comptime!(spec.norm.map_or(cols, |_| Normalize::stride(cols)) / 4);
    // With more columns in the loop's body, it outgrows the instruction cache.
    let unrolled = comptime!(fours.min(4));
    // `[block_cols, quads]`, and `[4, fours, token_quads + 1]`, whose order and padding keep writes in different banks.
    let mut block_weights = SharedMemory::<Floats>::new(comptime!(block_cols * QUADS));
    let mut block_inputs = SharedMemory::<Floats>::new(comptime!(block_cols * (token_quads + 1)));

    let own = Tile::of_workgroup(inputs, spec);
    if own.live == 0 {
        terminate!();
    }
    let thread = UNIT_POS_X as usize;
    // Neighbouring threads read the same weights, or the same inputs, which workgroup memory serves at once.
    let row_lane = thread / 2 % 8 + thread / 32 % 2 * 8;
    let token_lane = thread % 2 + thread / 16 % 2 * 2 + thread / 64 * 4;

    let staged_quad = own.quad_start(thread % QUADS, spec);
    let staged_run = thread / QUADS;
    let stages_weights = comptime!(THREADS == QUADS * runs) || staged_run < runs;
    // A thread also stages four columns of four tokens, which it transposes.
    let stages_inputs = comptime!(THREADS == token_quads * fours) || thread < token_quads * fours;
    let mut starts = Array::<u32>::new(4usize);
    let mut next_inputs = Array::<Floats>::new(4usize);
    #[unroll]
    for index in 0..4usize {
        let token = thread / fours * 4 + index;
        starts[index] = (own.input_row(inputs, token, spec) * stride + thread % fours) as u32;
        next_inputs[index] = from[starts[index] as usize];
    }
    let mut next_weights = Array::<Packed>::new(comptime!(spec.format.fetched_words(RUN)));
    if stages_weights {
        fetch(
            shard,
            staged_quad,
            staged_run,
            &mut next_weights,
            RUN,
            spec.format,
        );
    }

    let mut totals = Array::<Floats>::new(comptime!(2 * tokens));
    let mut sums = Array::<Floats>::new(comptime!(2 * tokens));
    #[unroll]
    for at in 0..comptime!(2 * tokens) {
        totals[at] = Floats::new(0.0f32);
    }
    let one = opaque_one(inputs);
    let mut widened = Array::<Floats>::new(RUN);
    let mut block = 0usize.runtime();
    while block < blocks {
        #[unroll]
        for at in 0..comptime!(2 * tokens) {
            sums[at] = Floats::new(0.0f32);
        }
        let slice_end = (block + comptime!(spec.slice_cols() / block_cols)).min(blocks);
        while block < slice_end {
            widen_run(&next_weights, &mut widened, one, 0usize, RUN, spec.format);
            sync_cube();
            if stages_weights {
                #[unroll]
                for col in 0..RUN {
                    block_weights[(staged_run * RUN + col) * QUADS + thread % QUADS] = widened[col];
                }
            }
            if stages_inputs {
                #[unroll]
                for col in 0..4usize {
                    let mut column = Floats::new(0.0f32);
                    #[unroll]
                    for index in 0..4usize {
                        let four = next_inputs[index];
                        column[index] = four[col];
                    }
                    let line = comptime!(col * fours) + thread % fours;
                    block_inputs[line * comptime!(token_quads + 1) + thread / fours] = column;
                }
            }
            block += 1;
            let ahead = block.min(comptime!(blocks - 1));
            if stages_weights {
                let run = ahead * runs + staged_run;
                fetch(shard, staged_quad, run, &mut next_weights, RUN, spec.format);
            }
            #[unroll]
            for index in 0..4usize {
                next_inputs[index] = from[starts[index] as usize + ahead * fours];
            }
            sync_cube();

            for part in 0..comptime!(fours / unrolled) {
                #[unroll]
                for turn in 0..unrolled {
                    let four = part * unrolled + turn;
                    #[unroll]
                    for col in 0..4usize {
                        #[unroll]
                        for half in 0..2usize {
                            let weights = block_weights[four * comptime!(4 * QUADS)
                                + row_lane
                                + comptime!(col * QUADS + half * ROW_LANES)];
                            #[unroll]
                            for token in 0..tokens {
                                let at = comptime!(2 * token + half);
                                let values = block_inputs[four * comptime!(token_quads + 1)
                                    + token_lane
                                    + comptime!(
                                        col * fours * (token_quads + 1) + token / 4 * TOKEN_LANES
                                    )];
                                sums[at] = fma(
                                    weights,
                                    Floats::new(values[comptime!(token % 4)]),
                                    sums[at],
                                );
                            }
                        }
                    }
                }
            }
        }
        #[unroll]
        for at in 0..comptime!(2 * tokens) {
            totals[at] += sums[at];
        }
    }

    // The sums pass through workgroup memory, so that the epilogue can be a loop and is compiled once.
    let together = comptime!((block_cols * QUADS / THREADS).min(2 * tokens));
    sync_cube();
    #[unroll]
    for round in 0..comptime!(2 * tokens / together) {
        #[unroll]
        for at in 0..together {
            block_weights[comptime!(at * THREADS) + thread] =
                totals[comptime!(round * together + at)];
        }
        for at in 0..together {
            let own_token = (comptime!(round * together) + at) / 2;
            let token = 4 * (token_lane + own_token / 4 * TOKEN_LANES) + own_token % 4;
            let quad = row_lane + at % 2 * ROW_LANES;
            if token < own.live && own.has_quad(quad, spec) {
                let mut scale = one;
                if comptime!(spec.norm.is_some()) {
                    let copies =
                        from[own.input_row(inputs, token, spec) * stride + comptime!(cols / 4)];
                    scale = copies[0];
                }
                let total = block_weights[at * THREADS + thread];
                finish(inputs, out, banks, &own, token, quad, total, scale, spec);
            }
        }
    }
}
