//! The small operations, in which a workgroup takes one token's row.
//!
//! Order of summation: a token's experts from the best down. For a norm, each thread's ascending
//! values, and then the threads in ascending order.

use cubecl::prelude::*;

use super::weights::{RUN, RowFormat, look_up_run};
use super::{Bindings, Packed, activate, layout, sigmoid, token_field, token_id};
use crate::model::{Activation, padded};

pub(super) const THREADS: usize = 128;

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
    table: &Array<Packed>,
    out: &mut Array<f32>,
    #[comptime] spec: Lookup,
) {
    let token = CUBE_POS_X as usize;
    // This wraps for a row of an earlier shard.
    let row = token_id(inputs, last_sampled, token) as usize - spec.first_row;
    let image_row = token_field(inputs, token, layout::IMAGE_ROW);
    if image_row != layout::NONE {
        for pair in range_stepped(
            UNIT_POS_X as usize,
            comptime!(spec.format.cols / 2),
            THREADS,
        ) {
            let word = inputs[image_row as usize + pair];
            out[token * spec.format.cols + 2 * pair] = f32::reinterpret(word << 16);
            out[token * spec.format.cols + 2 * pair + 1] = f32::reinterpret(word & 0xffff_0000u32);
        }
    } else if row < spec.rows {
        let mut values = Array::<f32>::new(RUN);
        for run in range_stepped(
            UNIT_POS_X as usize,
            comptime!(spec.format.cols / RUN),
            THREADS,
        ) {
            look_up_run(table, row, run, &mut values, spec.format);
            #[unroll]
            for col in 0..RUN {
                out[token * spec.format.cols + run * RUN + col] =
                    values[col] * comptime!(f32::from_bits(spec.scale));
            }
        }
    }
}

/// What a norm multiplies by, given each thread's sum of squares. `eps` is in bits.
#[cube]
pub(super) fn norm_scale(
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

/// Bindings: the inputs, the last sampled tokens, the shard, the projected values, the gates, the
/// gain, the output. Grid: (tokens).
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(in crate::wgpu) struct PerLayerEmbedding {
    pub table: Lookup,
    pub first_column: usize,
    pub width: usize,
    pub activation: Activation,
    pub eps: u32,
}

impl PerLayerEmbedding {
    pub(super) fn define(self, bindings: &mut Bindings) -> usize {
        let inputs = bindings.read();
        let last_sampled = bindings.read();
        let table = bindings.read();
        let projected = bindings.read();
        let gates = bindings.read();
        let gain = bindings.read();
        let out = bindings.write();
        per_layer_embedding::expand(
            &mut bindings.builder.scope,
            inputs,
            last_sampled,
            table,
            projected,
            gates,
            gain,
            out,
            self,
        );
        THREADS
    }
}

#[cube]
fn per_layer_embedding(
    inputs: &Array<u32>,
    last_sampled: &Array<u32>,
    table: &Array<Packed>,
    projected: &Array<f32>,
    gates: &Array<f32>,
    gain: &Array<f32>,
    out: &mut Array<f32>,
    #[comptime] spec: PerLayerEmbedding,
) {
    let token = CUBE_POS_X as usize;
    let first = comptime!(spec.first_column);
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
        let mut stored = Array::<f32>::new(RUN);
        for index in range_stepped(UNIT_POS_X as usize, spec.width, THREADS) {
            look_up_run(
                table,
                row,
                (first + index) / RUN,
                &mut stored,
                spec.table.format,
            );
            let input = projected[own + index] * scale * gain[index]
                + stored[index % RUN] * comptime!(f32::from_bits(spec.table.scale));
            out[token * spec.width + index] = activate(
                gates[token * comptime!(padded(spec.width)) + index],
                spec.activation,
            ) * input;
        }
    }
}

/// Bindings: the dense term, its bias, the experts' weighted outputs, the three gains, the scale, the residual stream.
/// Grid: (tokens).
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(in crate::wgpu) struct AddNorm {
    pub hidden: usize,
    pub has_dense: bool,
    pub has_bias: bool,
    /// 0 if it takes no routed values.
    pub top_k: usize,
    /// The bits of the epsilons: of the two terms' norms, and of their sum's.
    pub term_norms: Option<[u32; 2]>,
    pub norm: Option<u32>,
    pub is_scaled: bool,
}

impl AddNorm {
    pub(super) fn define(self, bindings: &mut Bindings) -> usize {
        let [dense, bias, outputs, dense_gain, routed_gain, gain, scale] =
            [(); 7].map(|()| bindings.read());
        let residual = bindings.write();
        add_norm::expand(
            &mut bindings.builder.scope,
            dense,
            bias,
            outputs,
            dense_gain,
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
fn normalize(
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
fn add_norm(
    dense: &Array<f32>,
    bias: &Array<f32>,
    outputs: &Array<f32>,
    dense_gain: &Array<f32>,
    routed_gain: &Array<f32>,
    gain: &Array<f32>,
    scale: &Array<f32>,
    residual: &mut Array<f32>,
    #[comptime] spec: AddNorm,
) {
    let token = CUBE_POS_X as usize;
    let mut sums = SharedMemory::<f32>::new(THREADS);
    let mut terms = Array::<f32>::new(comptime!(spec.hidden.div_ceil(THREADS)));
    let mut routed = Array::<f32>::new(comptime!(spec.hidden.div_ceil(THREADS)));
    for index in range_stepped(UNIT_POS_X as usize, spec.hidden, THREADS) {
        let mut sum = 0.0f32;
        #[unroll]
        for rank in 0..spec.top_k {
            sum += outputs[(token * spec.top_k + rank) * spec.hidden + index];
        }
        routed[index / THREADS] = sum;
        terms[index / THREADS] = 0.0;
        if comptime!(spec.has_dense) {
            terms[index / THREADS] = dense[token * comptime!(padded(spec.hidden)) + index];
        }
        if comptime!(spec.has_bias) {
            terms[index / THREADS] += bias[index];
        }
    }
    if comptime!(spec.term_norms.is_some()) {
        normalize(
            &mut terms,
            &mut sums,
            dense_gain,
            spec.hidden,
            comptime!(spec.term_norms.unwrap_or_default()[0]),
        );
        normalize(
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
        normalize(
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

/// Bindings: the gates, the values. Grid: (tokens).
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(in crate::wgpu) struct SigmoidGate {
    pub width: usize,
    pub gate_stride: usize,
    pub first_column: usize,
    /// It is 0 if one gate serves a whole row.
    pub gate_step: usize,
}

impl SigmoidGate {
    pub(super) fn define(self, bindings: &mut Bindings) -> usize {
        let gates = bindings.read();
        let values = bindings.write();
        sigmoid_gate::expand(&mut bindings.builder.scope, gates, values, self);
        THREADS
    }
}

#[cube]
fn sigmoid_gate(gates: &Array<f32>, values: &mut Array<f32>, #[comptime] spec: SigmoidGate) {
    let token = CUBE_POS_X as usize;
    for column in range_stepped(UNIT_POS_X as usize, spec.width, THREADS) {
        values[token * spec.width + column] *=
            sigmoid(gates[token * spec.gate_stride + spec.first_column + column * spec.gate_step]);
    }
}
