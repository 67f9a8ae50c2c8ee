//! The small operations, in which a workgroup takes one token's row.
//!
//! Order of summation: a token's experts from the best down. For a norm, each thread's ascending
//! values, and then the threads in ascending order.

use cubecl::prelude::*;

use super::weights::{RowFormat, weight_at};
use super::{Bindings, activate, token_id};
use crate::model::{Activation, padded};

const THREADS: usize = 128;

/// Some rows of a table, which only the tokens with those ids use.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(in crate::wgpu) struct Lookup {
    pub first_row: usize,
    pub rows: usize,
    pub format: RowFormat,
    /// The bits of what the rows are multiplied by.
    pub scale: u32,
}

impl Lookup {
    /// Sets the residual stream.
    ///
    /// Bindings: the inputs, the last sampled tokens, the shard, the residual stream. Grid: (tokens).
    pub(super) fn define_embed(self, bindings: &mut Bindings) -> usize {
        let inputs = bindings.read();
        let last_sampled = bindings.read();
        let table = bindings.read();
        let out = bindings.write();
        embed::expand(
            &mut bindings.builder.scope,
            inputs,
            last_sampled,
            table,
            out,
            self,
        );
        THREADS
    }
}

#[cube]
fn embed(
    inputs: &Array<u32>,
    last_sampled: &Array<u32>,
    table: &Array<u32>,
    out: &mut Array<f32>,
    #[comptime] spec: Lookup,
) {
    let token = CUBE_POS_X as usize;
    // This wraps for a row of an earlier shard.
    let row = token_id(inputs, last_sampled, token) as usize - spec.first_row;
    if row < spec.rows {
        for col in range_stepped(UNIT_POS_X as usize, spec.format.cols, THREADS) {
            out[token * spec.format.cols + col] =
                weight_at(table, row, col, spec.format) * comptime!(f32::from_bits(spec.scale));
        }
    }
}

/// What a norm multiplies by, given each thread's sum of squares. `eps` is in bits.
#[cube]
fn norm_scale(
    sums: &mut SharedMemory<f32>,
    squares: f32,
    #[comptime] len: usize,
    #[comptime] eps: u32,
) -> f32 {
    sync_cube();
    sums[UNIT_POS_X as usize] = squares;
    sync_cube();
    let mut whole = 0.0f32;
    for thread in 0..comptime!(THREADS.min(len)) {
        whole += sums[thread];
    }
    1.0 / (whole / comptime!(len as f32) + comptime!(f32::from_bits(eps))).sqrt()
}

/// Bindings: the inputs, the last sampled tokens, the shard, the projected values, the branch, the
/// gain, the gated values. Grid: (tokens).
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(in crate::wgpu) struct Inject {
    pub table: Lookup,
    pub layer: usize,
    pub width: usize,
    pub activation: Activation,
    pub eps: u32,
}

impl Inject {
    pub(super) fn define(self, bindings: &mut Bindings) -> usize {
        let inputs = bindings.read();
        let last_sampled = bindings.read();
        let table = bindings.read();
        let projected = bindings.read();
        let branch = bindings.read();
        let gain = bindings.read();
        let out = bindings.write();
        inject::expand(
            &mut bindings.builder.scope,
            inputs,
            last_sampled,
            table,
            projected,
            branch,
            gain,
            out,
            self,
        );
        THREADS
    }
}

#[cube]
fn inject(
    inputs: &Array<u32>,
    last_sampled: &Array<u32>,
    table: &Array<u32>,
    projected: &Array<f32>,
    branch: &Array<f32>,
    gain: &Array<f32>,
    out: &mut Array<f32>,
    #[comptime] spec: Inject,
) {
    let token = CUBE_POS_X as usize;
    let first = comptime!(spec.layer * spec.width);
    let own = token * comptime!(padded(spec.table.format.cols)) + first;
    let mut squares = 0.0f32;
    for index in range_stepped(UNIT_POS_X as usize, spec.width, THREADS) {
        squares = fma(projected[own + index], projected[own + index], squares);
    }
    let scale = norm_scale(
        &mut SharedMemory::<f32>::new(THREADS),
        squares,
        spec.width,
        spec.eps,
    );
    let row = token_id(inputs, last_sampled, token) as usize - spec.table.first_row;
    if row < spec.table.rows {
        for index in range_stepped(UNIT_POS_X as usize, spec.width, THREADS) {
            let stored = weight_at(table, row, first + index, spec.table.format);
            let input = projected[own + index] * scale * gain[index]
                + stored * comptime!(f32::from_bits(spec.table.scale));
            out[token * spec.width + index] = activate(
                branch[token * comptime!(padded(spec.width)) + index],
                spec.activation,
            ) * input;
        }
    }
}

/// Bindings: the branch, the experts' weighted outputs, the three gains, the scale, the residual stream.
/// Grid: (tokens).
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(in crate::wgpu) struct Merge {
    pub hidden: usize,
    pub has_branch: bool,
    /// 0 if it takes no routed values.
    pub chosen: usize,
    /// The bits of the epsilons: of the branch's norm and the routed values', and of their sum's.
    pub term_norms: Option<[u32; 2]>,
    pub norm: Option<u32>,
    pub is_scaled: bool,
}

impl Merge {
    pub(super) fn define(self, bindings: &mut Bindings) -> usize {
        let [branch, outputs, branch_gain, routed_gain, gain, scale] =
            [(); 6].map(|()| bindings.read());
        let residual = bindings.write();
        merge::expand(
            &mut bindings.builder.scope,
            branch,
            outputs,
            branch_gain,
            routed_gain,
            gain,
            scale,
            residual,
            self,
        );
        THREADS
    }
}

/// Normalises the row of which each thread holds every 128th value.
#[cube]
fn normalise(
    values: &mut Array<f32>,
    sums: &mut SharedMemory<f32>,
    gain: &Array<f32>,
    #[comptime] len: usize,
    #[comptime] eps: u32,
) {
    let mut squares = 0.0f32;
    for index in range_stepped(UNIT_POS_X as usize, len, THREADS) {
        squares = fma(values[index / THREADS], values[index / THREADS], squares);
    }
    let scale = norm_scale(sums, squares, len, eps);
    for index in range_stepped(UNIT_POS_X as usize, len, THREADS) {
        values[index / THREADS] *= scale * gain[index];
    }
}

#[cube]
fn merge(
    branch: &Array<f32>,
    outputs: &Array<f32>,
    branch_gain: &Array<f32>,
    routed_gain: &Array<f32>,
    gain: &Array<f32>,
    scale: &Array<f32>,
    residual: &mut Array<f32>,
    #[comptime] spec: Merge,
) {
    let token = CUBE_POS_X as usize;
    let mut sums = SharedMemory::<f32>::new(THREADS);
    let mut terms = Array::<f32>::new(comptime!(spec.hidden.div_ceil(THREADS)));
    let mut routed = Array::<f32>::new(comptime!(spec.hidden.div_ceil(THREADS)));
    for index in range_stepped(UNIT_POS_X as usize, spec.hidden, THREADS) {
        let mut sum = 0.0f32;
        #[unroll]
        for rank in 0..spec.chosen {
            sum += outputs[(token * spec.chosen + rank) * spec.hidden + index];
        }
        routed[index / THREADS] = sum;
        terms[index / THREADS] = 0.0;
        if comptime!(spec.has_branch) {
            terms[index / THREADS] = branch[token * comptime!(padded(spec.hidden)) + index];
        }
    }
    if comptime!(spec.term_norms.is_some()) {
        normalise(
            &mut terms,
            &mut sums,
            branch_gain,
            spec.hidden,
            comptime!(spec.term_norms.unwrap_or_default()[0]),
        );
        normalise(
            &mut routed,
            &mut sums,
            routed_gain,
            spec.hidden,
            comptime!(spec.term_norms.unwrap_or_default()[1]),
        );
    }
    for index in range_stepped(UNIT_POS_X as usize, spec.hidden, THREADS) {
        terms[index / THREADS] += routed[index / THREADS];
    }
    if comptime!(spec.norm.is_some()) {
        normalise(
            &mut terms,
            &mut sums,
            gain,
            spec.hidden,
            comptime!(spec.norm.unwrap_or_default()),
        );
    }
    for index in range_stepped(UNIT_POS_X as usize, spec.hidden, THREADS) {
        let mut sum = residual[token * spec.hidden + index] + terms[index / THREADS];
        if comptime!(spec.is_scaled) {
            sum *= scale[0];
        }
        residual[token * spec.hidden + index] = sum;
    }
}
