//! The scale of the RMS norm that a linear applies to its input.
//!
//! Order of summation: 64 lanes take turns at fours of columns, with a chain for each of the four. A lane's
//! chains are added in ascending order, and then the lanes: every fourth, and then those four sums.

use cubecl::prelude::*;

use crate::wgpu::kernels::{Bindings, Floats, one_for_term, opaque_one};

pub(super) const LANES: usize = 64;

/// Writes each token's values times the gain, and after them four copies of the scale, for the tiled linear.
///
/// Bindings: the inputs, the values, the gain, the output. Grid: (tokens).
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(in crate::wgpu) struct Normalize {
    pub cols: usize,
    /// The bits of the epsilon.
    pub eps: u32,
}

impl Normalize {
    /// The values between two tokens' rows in the output.
    pub fn stride(cols: usize) -> usize {
        cols + 32
    }

    pub(in crate::wgpu::kernels) fn define(self, bindings: &mut Bindings) -> usize {
        let inputs = bindings.read();
        let from = bindings.read();
        let gain = bindings.read();
        let out = bindings.write();
        normalize::expand(&mut bindings.builder.scope, inputs, from, gain, out, self);
        LANES
    }
}

#[cube]
fn add_four(four: Floats, one: f32) -> f32 {
    let mut sum = four[0];
    #[unroll]
    for index in 1..4usize {
        sum = fma(four[index], one_for_term(one, index), sum);
    }
    sum
}

/// One lane's sum of squares in the row that starts at `start`.
#[cube]
pub(super) fn lane_squares(
    from: &Array<Floats>,
    start: usize,
    lane: usize,
    one: f32,
    #[comptime] cols: usize,
) -> f32 {
    let turns = comptime!(cols / 4 / LANES);
    let is_short = comptime!(turns <= 32);
    let mut sums = Floats::new(0.0f32);
    #[unroll(is_short)]
    for turn in 0..turns {
        let values = from[start + lane + turn * LANES];
        sums = fma(values, values, sums);
    }
    if lane < comptime!(cols / 4 % LANES) {
        let values = from[start + lane + comptime!(turns * LANES)];
        sums = fma(values, values, sums);
    }
    add_four(sums, one)
}

/// The scale, from the lanes' sums that start at `first`.
#[cube]
pub(super) fn scale_of(
    squares: &SharedMemory<f32>,
    first: usize,
    one: f32,
    #[comptime] spec: Normalize,
) -> f32 {
    let mut sums = Floats::new(0.0f32);
    #[unroll]
    for lane in 0..LANES {
        let chain = comptime!(lane % 4);
        sums[chain] = fma(
            squares[first + lane],
            one_for_term(one, comptime!(lane / 4)),
            sums[chain],
        );
    }
    let mean = fma(
        add_four(sums, one),
        comptime!(1.0 / spec.cols as f32),
        comptime!(f32::from_bits(spec.eps)),
    );
    one / mean.sqrt()
}

#[cube]
fn normalize(
    inputs: &Array<u32>,
    from: &Array<Floats>,
    gain: &Array<Floats>,
    out: &mut Array<Floats>,
    #[comptime] spec: Normalize,
) {
    let fours = comptime!(spec.cols / 4);
    let lane = UNIT_POS_X as usize;
    let start = CUBE_POS_X as usize * fours;
    let to = CUBE_POS_X as usize * comptime!(Normalize::stride(spec.cols) / 4);
    let one = opaque_one(inputs);
    let mut squares = SharedMemory::<f32>::new(LANES);
    squares[lane] = lane_squares(from, start, lane, one, spec.cols);
    for index in range_stepped(lane, fours, LANES) {
        out[to + index] = from[start + index] * gain[index];
    }
    sync_cube();
    if lane == 0 {
        out[to + fours] = Floats::new(scale_of(&squares, 0usize, one, spec));
    }
}
