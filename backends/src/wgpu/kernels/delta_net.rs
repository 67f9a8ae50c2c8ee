//! The gated delta net of `model/program/recurrent.rs`, token by token, so that replay, prefill and decode are the same code.
//!
//! Tiling: a workgroup takes one value head of one sequence. Each thread keeps one column of the head's matrix, and
//! convolves one channel of the queries, of the keys and of the values. The matrix is `[key_dim / 4, value_dim, 4]`.
//!
//! Order of summation: every sum is four interleaved ascending chains, which are then added in order.

use cubecl::prelude::*;

use super::pages::word_of;
use super::state::{LayerState, load_state, narrow_pair, record_field, ring_word, store_state};
use super::{Bindings, Floats, Packed, activate, round, sigmoid};
use crate::backend::state_record;
use crate::model::{Activation, CONV_TAPS, DeltaHeads, HISTORY_ROWS, L2_NORM_EPS};

/// Bindings: the inputs, the projection, the gates, the parameters, the output, the banks. Grid: (value heads, sequences).
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(in crate::wgpu) struct DeltaNet {
    pub layer: LayerState,
    pub heads: DeltaHeads,
    /// The bits of the output norm's epsilon.
    pub eps: u32,
}

impl DeltaNet {
    pub(super) fn define(self, bindings: &mut Bindings) -> usize {
        let inputs = bindings.read();
        let [projected, gates, parameters] = [(); 3].map(|()| bindings.read());
        let out = bindings.write();
        let banks = bindings.banks(self.layer.pool, true);
        delta_net::expand(
            &mut bindings.builder.scope,
            inputs,
            projected,
            gates,
            parameters,
            out,
            banks,
            self,
        );
        self.heads.key_dim.max(self.heads.value_dim)
    }
}

#[cube]
fn total(chains: Floats) -> f32 {
    chains[0] + chains[1] + chains[2] + chains[3]
}

#[cube]
fn four_at(values: &SharedMemory<f32>, #[comptime] index: usize) -> Floats {
    let mut four = Floats::new(0.0f32);
    #[unroll]
    for lane in 0..4usize {
        four[lane] = values[comptime!(4 * index + lane)];
    }
    four
}

/// One pair of the ring's row at `position`.
#[cube]
fn kept_pair(
    inputs: &Array<u32>,
    banks: &mut Sequence<Array<Packed>>,
    position: usize,
    word: usize,
    #[comptime] layer: LayerState,
) -> u32 {
    let pages = record_field(inputs, CUBE_POS_Y as usize, state_record::PAGES_BEFORE);
    let at = ring_word(position, word, layer);
    word_of(
        load_state::<Packed>(inputs, banks, pages, at, 4usize, layer.pool),
        word % 4,
    )
}

/// The convolution of one channel at `position`, with its activation.
#[cube]
fn convolve(
    inputs: &Array<u32>,
    projected: &Array<f32>,
    parameters: &Array<f32>,
    banks: &mut Sequence<Array<Packed>>,
    position: usize,
    channel: usize,
    #[comptime] layer: LayerState,
) -> f32 {
    let start = record_field(inputs, CUBE_POS_Y as usize, state_record::START);
    let first_token = record_field(inputs, CUBE_POS_Y as usize, state_record::FIRST_TOKEN);
    let mut sum = 0.0f32;
    #[unroll]
    for tap in 0..CONV_TAPS {
        let back = comptime!(HISTORY_ROWS - tap);
        let mut bits = 0u32;
        if position >= start + back {
            bits = round(
                projected[(first_token + position - start - back) * layer.first_stride + channel],
            );
        } else if position >= back {
            bits = kept_pair(inputs, banks, position - back, channel / 2, layer)
                >> (channel % 2 * 16) as u32;
        }
        sum = fma(
            parameters[channel * CONV_TAPS + tap],
            f32::reinterpret(bits << 16),
            sum,
        );
    }
    activate(sum, Activation::Silu)
}

/// `ln(1 + exp(x))`. WGSL has no logarithm that is precise near 1, so small powers take a series.
#[cube]
fn softplus(x: f32) -> f32 {
    let power = (-x.abs()).exp();
    let series = power * fma(power, fma(power, 1.0f32 / 3.0f32, -0.5f32), 1.0f32);
    x.max(0.0f32) + select(power < 0.03f32, series, (1.0f32 + power).ln())
}

#[cube]
fn delta_net(
    inputs: &Array<u32>,
    projected: &Array<f32>,
    gates: &Array<f32>,
    parameters: &Array<f32>,
    out: &mut Array<f32>,
    banks: &mut Sequence<Array<Packed>>,
    #[comptime] spec: DeltaNet,
) {
    let heads = comptime!(spec.heads);
    let layer = comptime!(spec.layer);
    let fours = comptime!(heads.key_dim / 4);
    let head = CUBE_POS_X as usize;
    let sequence = CUBE_POS_Y as usize;
    // Where one size of the head is smaller, the spare threads repeat the others' work and write nothing.
    let thread = UNIT_POS_X as usize;
    let column = head * heads.value_dim + thread % heads.value_dim;
    let query_channel = head / heads.run % heads.key * heads.key_dim + thread % heads.key_dim;
    let start = record_field(inputs, sequence, state_record::START);
    let end = record_field(inputs, sequence, state_record::END);
    let stored = record_field(inputs, sequence, state_record::STORED_BEFORE);
    let first_word = layer.site.matrix
        + head * comptime!(heads.key_dim * heads.value_dim)
        + thread % heads.value_dim * 4;

    let mut matrix = Array::<Floats>::new(fours);
    let pages_before = record_field(inputs, sequence, state_record::PAGES_BEFORE);
    #[unroll]
    for index in 0..fours {
        let at = first_word + comptime!(4 * index * heads.value_dim);
        let words = load_state::<Packed>(inputs, banks, pages_before, at, 4usize, layer.pool);
        matrix[index] =
            Floats::reinterpret(words & Packed::new(select(stored > 0, u32::MAX, 0u32)));
    }
    let mut queries = SharedMemory::<f32>::new(heads.key_dim);
    let mut keys = SharedMemory::<f32>::new(heads.key_dim);
    let mut outputs = SharedMemory::<f32>::new(heads.value_dim);
    for position in stored..end + 1 {
        let is_stored = position == record_field(inputs, sequence, state_record::STORED_AFTER);
        if is_stored
            && record_field(inputs, sequence, state_record::WRITES_MATRIX) != 0
            && thread < heads.value_dim
        {
            let pages_after = record_field(inputs, sequence, state_record::PAGES_AFTER);
            #[unroll]
            for index in 0..fours {
                let at = first_word + comptime!(4 * index * heads.value_dim);
                store_state::<Packed>(
                    inputs,
                    banks,
                    pages_after,
                    at,
                    Packed::reinterpret(matrix[index]),
                    4usize,
                    layer.pool,
                );
            }
        }
        if position == end {
            break;
        }
        let token =
            record_field(inputs, sequence, state_record::FIRST_TOKEN) + position.max(start) - start;
        let query = convolve(
            inputs,
            projected,
            parameters,
            banks,
            position,
            query_channel,
            layer,
        );
        let key = convolve(
            inputs,
            projected,
            parameters,
            banks,
            position,
            comptime!(heads.key_width()) + query_channel,
            layer,
        );
        let value = convolve(
            inputs,
            projected,
            parameters,
            banks,
            position,
            comptime!(2 * heads.key_width()) + column,
            layer,
        );
        let mut pair = narrow_pair(
            gates,
            token * layer.other_stride + layer.other_column + 2 * head,
        );
        if position < start {
            pair = kept_pair(inputs, banks, position, layer.first_words + head, layer);
        }
        let time = f32::reinterpret(pair & 0xffff_0000u32)
            + parameters[comptime!(heads.parameter_starts()[1]) + head];
        let decay =
            (parameters[comptime!(heads.parameter_starts()[0]) + head] * softplus(time)).exp();
        if thread < heads.key_dim {
            queries[thread] = query;
            keys[thread] = key;
        }
        sync_cube();

        let mut squares = Floats::new(0.0f32);
        let mut recalled = Floats::new(0.0f32);
        #[unroll]
        for index in 0..fours {
            let four = four_at(&keys, index);
            squares = fma(four, four, squares);
            recalled = fma(matrix[index], four, recalled);
        }
        let key_scale = 1.0f32 / (total(squares) + L2_NORM_EPS).sqrt();
        let error = fma(-decay * key_scale, total(recalled), value);
        let correction = Floats::new(error * sigmoid(f32::reinterpret(pair << 16)) * key_scale);
        squares = Floats::new(0.0f32);
        recalled = Floats::new(0.0f32);
        #[unroll]
        for index in 0..fours {
            matrix[index] = fma(
                four_at(&keys, index),
                correction,
                matrix[index] * Floats::new(decay),
            );
            let four = four_at(&queries, index);
            squares = fma(four, four, squares);
            recalled = fma(matrix[index], four, recalled);
        }
        let unnormed = total(recalled)
            / ((total(squares) + L2_NORM_EPS) * comptime!(heads.key_dim as f32)).sqrt();
        if thread < heads.value_dim {
            outputs[thread] = unnormed;
        }
        sync_cube();

        if position >= start && thread < heads.value_dim {
            squares = Floats::new(0.0f32);
            #[unroll]
            for index in 0..comptime!(heads.value_dim / 4) {
                let four = four_at(&outputs, index);
                squares = fma(four, four, squares);
            }
            let mean = total(squares) / comptime!(heads.value_dim as f32)
                + comptime!(f32::from_bits(spec.eps));
            let gate = projected[token * layer.first_stride + comptime!(heads.channels()) + column];
            let gain = parameters[comptime!(heads.parameter_starts()[2]) + thread];
            out[token * comptime!(heads.value_width()) + column] =
                unnormed / mean.sqrt() * gain * activate(gate, Activation::Silu);
        }
    }
}
