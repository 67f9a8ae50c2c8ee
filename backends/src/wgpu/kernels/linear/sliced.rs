//! The linear for few tokens, whose time is that of reading the weights.
//!
//! Tiling: a thread takes one slice of four rows for all tokens of the tile, and asks for its next weights before it
//! multiplies the present ones. The slices meet in workgroup memory, four tokens at a time.

use cubecl::prelude::*;

use super::epilogue::finish;
use super::norm::{self, Normalize};
use super::{Linear, Tile};
use crate::wgpu::kernels::weights::{RUN, fetch, widen_run};
use crate::wgpu::kernels::{Floats, Packed, one_for_term, opaque_one};

/// The quads of rows in one workgroup.
pub(super) fn quads(spec: Linear) -> usize {
    match spec.rows {
        ..=8192 => 4,
        _ => 8,
    }
}

#[cube]
pub(super) fn multiply(
    inputs: &Array<u32>,
    shard: &Array<Packed>,
    from: &Array<Floats>,
    gain: &Array<Floats>,
    out: &mut Array<f32>,
    banks: &mut Sequence<Array<u32>>,
    #[comptime] spec: Linear,
) {
    let tokens = comptime!(spec.tile_tokens);
    let quads = comptime!(quads(spec));
    let slices = comptime!(spec.slices());
    let threads = comptime!(quads * slices);
    let cols = comptime!(spec.format.cols);
    let span = comptime!(spec.span());
    let words = comptime!(spec.format.fetched_words(span));
    let together = comptime!(tokens.min(4));
    let thread = UNIT_POS_X as usize;
    let mut squares = SharedMemory::<f32>::new(comptime!(tokens * norm::LANES));
    let mut partials = SharedMemory::<Floats>::new(comptime!(together * threads));

    let own = Tile::of_workgroup(inputs, spec);
    if comptime!(spec.group.is_some()) {
        if own.live == 0 {
            terminate!();
        }
    }
    let quad = own.quad_start(thread % quads, spec);
    let mut index = thread / quads * comptime!(spec.slice_cols() / span);
    let end = (index + comptime!(spec.slice_cols() / span)).min(comptime!(cols / span));
    let mut next = Array::<Packed>::new(words);
    fetch(shard, quad, index, &mut next, span, spec.format);

    let one = opaque_one(inputs);
    if comptime!(spec.norm.is_some()) {
        for task in range_stepped(thread, own.live * norm::LANES, threads) {
            let start = own.input_row(inputs, task / norm::LANES, spec) * comptime!(cols / 4);
            squares[task] = norm::lane_squares(from, start, task % norm::LANES, one, cols);
        }
    }

    let mut starts = Array::<u32>::new(tokens);
    let mut sums = Array::<Floats>::new(tokens);
    #[unroll]
    for token in 0..tokens {
        starts[token] = (own.input_row(inputs, token, spec) * comptime!(cols / 4)) as u32;
        sums[token] = Floats::new(0.0f32);
    }
    let mut fetched = Array::<Packed>::new(words);
    let mut weights = Array::<Floats>::new(RUN);
    while index < end {
        #[unroll]
        for word in 0..words {
            fetched[word] = next[word];
        }
        if index + 1 < end {
            fetch(shard, quad, index + 1, &mut next, span, spec.format);
        }
        #[unroll]
        for run in 0..comptime!(span / RUN) {
            widen_run(&fetched, &mut weights, one, run, span, spec.format);
            #[unroll]
            for half in 0..2usize {
                let four = index * comptime!(span / 4) + comptime!(2 * run + half);
                #[unroll]
                for token in 0..tokens {
                    let mut values = from[starts[token] as usize + four];
                    if comptime!(spec.norm.is_some()) {
                        values *= gain[four];
                    }
                    #[unroll]
                    for col in 0..4usize {
                        let weight = weights[comptime!(4 * half + col)];
                        sums[token] = fma(weight, Floats::new(values[col]), sums[token]);
                    }
                }
            }
        }
        index += 1;
    }

    #[unroll]
    for round in 0..comptime!(tokens / together) {
        if comptime!(round > 0) {
            sync_cube();
        }
        #[unroll]
        for token in 0..together {
            partials[comptime!(token * threads) + thread] =
                sums[comptime!(round * together + token)];
        }
        sync_cube();
        for task in range_stepped(thread, comptime!(together * quads), threads) {
            let token = comptime!(round * together) + task / quads;
            if token < own.live && own.has_quad(task % quads, spec) {
                let first = task / quads * threads + task % quads;
                let mut total = Floats::new(0.0f32);
                #[unroll]
                for slice in 0..slices {
                    total = fma(
                        partials[first + comptime!(slice * quads)],
                        Floats::new(one_for_term(one, slice)),
                        total,
                    );
                }
                let mut scale = one;
                if comptime!(spec.norm.is_some()) {
                    let normalize = comptime!(Normalize {
                        cols,
                        eps: spec.norm.expect("there is one"),
                    });
                    scale = norm::scale_of(&squares, token * norm::LANES, one, normalize);
                }
                finish(
                    inputs,
                    out,
                    banks,
                    &own,
                    token,
                    task % quads,
                    total,
                    scale,
                    spec,
                );
            }
        }
    }
}
