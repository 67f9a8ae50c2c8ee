//! Rounds a linear's inputs to f16, after their norm, and puts them in the order in which `cooperative.rs` multiplies them.

use cubecl::prelude::*;

use super::cooperative::{CHUNK_SPANS, Halves, TURN_FOURS};
use super::norm::{self, Normalize};
use crate::wgpu::kernels::{Bindings, Floats, opaque_one};

const THREADS: usize = 256;
/// Inputs are divided by this, so that they may be up to a million before f16 overflows.
pub(super) const HEADROOM: f32 = 16.0;

/// Writes each row as `[chunk, turn, span, 8]`, with zeros past its last column.
///
/// Bindings: the inputs, the values, the gain, the output. Grid: (rows).
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(in crate::wgpu) struct Narrow {
    pub cols: usize,
    pub span: usize,
    /// The bits of the norm's epsilon.
    pub norm: Option<u32>,
    pub rows_per_token: usize,
}

impl Narrow {
    /// The f16 values between two rows in the output. They are whole chunks for every size of span.
    pub fn stride(cols: usize) -> usize {
        cols.next_multiple_of(CHUNK_SPANS * 32)
    }

    pub(in crate::wgpu::kernels) fn define(self, bindings: &mut Bindings) -> usize {
        let inputs = bindings.read();
        let from = bindings.read();
        let gain = bindings.read();
        let out = bindings.write();
        narrow_row::expand(&mut bindings.builder.scope, inputs, from, gain, out, self);
        THREADS
    }
}

/// What the row that starts at `start` is multiplied by. All threads of a workgroup call it together.
#[cube]
pub(super) fn factor_of(
    from: &Array<Floats>,
    start: usize,
    squares: &mut SharedMemory<f32>,
    one: f32,
    #[comptime] threads: usize,
    #[comptime] spec: Narrow,
) -> f32 {
    let mut scale = one;
    if comptime!(spec.norm.is_some()) {
        for lane in range_stepped(UNIT_POS_X as usize, norm::LANES, threads) {
            squares[lane] = norm::lane_squares(from, start, lane, one, spec.cols);
        }
        sync_cube();
        let normalize = comptime!(Normalize {
            cols: spec.cols,
            eps: spec.norm.expect("there is one"),
        });
        scale = norm::scale_of(squares, 0usize, one, normalize);
    }
    scale * comptime!(1.0 / HEADROOM)
}

/// The `four`th four columns of a row, times their gains.
#[cube]
pub(super) fn gained_four(
    from: &Array<Floats>,
    gain: &Array<Floats>,
    start: usize,
    four: usize,
    #[comptime] spec: Narrow,
) -> Floats {
    let mut values = from[start + four];
    if comptime!(spec.norm.is_some()) {
        values *= gain[four];
    }
    values
}

/// Where the `four`th four columns go, if the turns are `line` apart.
#[cube]
pub(super) fn place_of(four: usize, #[comptime] line: usize, #[comptime] spec: Narrow) -> usize {
    let span_fours = comptime!(spec.span / 4);
    let span = four / span_fours;
    let turn = span / CHUNK_SPANS * comptime!(span_fours / 2) + four % span_fours / 2;
    turn * line + span % CHUNK_SPANS * 2 + four % 2
}

#[cube]
fn narrow_row(
    inputs: &Array<u32>,
    from: &Array<Floats>,
    gain: &Array<Floats>,
    out: &mut Array<Halves>,
    #[comptime] spec: Narrow,
) {
    let fours = comptime!(spec.cols / 4);
    let stride = comptime!(Narrow::stride(spec.cols) / 4);
    let rounds = comptime!(stride.div_ceil(THREADS));
    let row = CUBE_POS_X as usize;
    let mut squares = SharedMemory::<f32>::new(norm::LANES);
    let factor = factor_of(
        from,
        row * fours,
        &mut squares,
        opaque_one(inputs),
        THREADS,
        spec,
    );
    // All reads come before the first write, so that they are under way together.
    let mut values = Array::<Floats>::new(rounds);
    #[unroll]
    for round in 0..rounds {
        let four = (UNIT_POS_X as usize + comptime!(round * THREADS)).min(comptime!(fours - 1));
        values[round] = gained_four(from, gain, row * fours, four, spec);
    }
    #[unroll]
    for round in 0..rounds {
        let four = UNIT_POS_X as usize + comptime!(round * THREADS);
        let mut scaled = values[round] * Floats::new(factor);
        if four >= fours {
            scaled = Floats::new(0.0f32);
        }
        if four < stride {
            out[row * stride + place_of(four, TURN_FOURS, spec)] = Halves::cast_from(scaled);
        }
    }
}
