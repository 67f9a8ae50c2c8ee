//! The gated delta net, token by token, so that replay, prefill and decode are the same code.
//!
//! Tiling: a task takes one value head of one sequence. It prepares a page of rows, and then runs each 16 columns of the
//! head's matrix over them. The matrix is `[value_dim / 16, key_dim, 16]`.
//!
//! Order of summation: a product with the matrix is four interleaved chains over ascending key dimensions, which are then added in order.

use std::cell::RefCell;
use std::ops::Range;

use rayon::prelude::*;

use super::forward::Pass;
use super::memory::Disjoint;
use super::simd::{Kernel, LANES, Simd, activate, exp, fold, sigmoid};
use super::state::LayerState;
use crate::PAGE_TOKENS;
use crate::backend::BatchState;
use crate::model::{
    Activation, CONV_TAPS, DeltaNet, DeltaNetOp, HISTORY_ROWS, L2_NORM_EPS, MAX_DELTA_DIM, ValueId,
};

const CHAINS: usize = 4;

/// One head's queries, keys or values, for the rows of a tile.
type TileRows = [[f32; MAX_DELTA_DIM]; PAGE_TOKENS];

thread_local! {
    /// The matrix of the head that this thread works on.
    static MATRIX: RefCell<Vec<[f32; LANES]>> = RefCell::default();
}

impl Pass<'_> {
    pub(super) fn delta_net(&mut self, op: DeltaNetOp, output: ValueId) {
        let loaded = self.loaded;
        let net = loaded.program.delta_net(op.layer);
        let heads = net.heads;
        let sources = [
            (op.projected, 0..heads.channels()),
            (op.gates, op.first_gate..op.first_gate + 2 * heads.value),
        ];
        self.write(output, |pass, output, _| {
            let layer = LayerState::new(pass, op.layer, &sources);
            let output = Disjoint::new(output);
            let states = &pass.batch.states;
            (0..states.len() * heads.value)
                .into_par_iter()
                .for_each(|task| {
                    loaded.isa.run(Head {
                        pass,
                        net,
                        parameters: &loaded.vectors[net.parameters.0],
                        projected: op.projected,
                        layer: &layer,
                        state: &states[task / heads.value],
                        head: task % heads.value,
                        output: &output,
                    });
                });
            layer.keep_inputs();
        });
    }
}

struct Head<'a> {
    pass: &'a Pass<'a>,
    net: DeltaNet,
    parameters: &'a [f32],
    projected: ValueId,
    layer: &'a LayerState<'a>,
    state: &'a BatchState,
    head: usize,
    output: &'a Disjoint<'a, f32>,
}

impl Kernel for Head<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        let heads = self.net.heads;
        let state = self.state;
        let matrix_len = heads.key_dim * heads.value_dim;
        let first_word = self.layer.site.matrix + self.head * matrix_len;
        let mut matrix = MATRIX.take();
        matrix.resize(matrix_len / LANES, [0.0; LANES]);
        match state.stored_before {
            0 => matrix.fill([0.0; LANES]),
            // SAFETY: the step was validated, so only this task can write this head of these pages.
            _ => unsafe {
                self.layer.read(
                    &state.pages_before,
                    first_word,
                    bytemuck::cast_slice_mut(&mut matrix),
                )
            },
        }
        for first in (state.stored_before..=state.positions.end).step_by(PAGE_TOKENS) {
            if first == state.stored_after && state.writes_matrix() {
                // SAFETY: as above, and no other sequence has these pages.
                unsafe {
                    self.layer.write(
                        state.pages_after(),
                        first_word,
                        bytemuck::cast_slice(&matrix),
                    )
                };
            }
            if first < state.positions.end {
                self.run_tile(
                    simd,
                    &mut matrix,
                    first..state.positions.end.min(first + PAGE_TOKENS),
                );
            }
        }
        MATRIX.set(matrix);
    }
}

impl Head<'_> {
    #[inline(always)]
    fn run_tile<S: Simd>(&self, simd: S, matrix: &mut [[f32; LANES]], positions: Range<usize>) {
        let heads = self.net.heads;
        let own = self
            .state
            .positions
            .start
            .clamp(positions.start, positions.end)..positions.end;
        let replayed = own.start - positions.start;
        let first_query = heads.key_head_of(self.head) * heads.key_dim;
        let mut queries = self.convolve(own.clone(), first_query, heads.key_dim);
        let mut keys = self.convolve(
            positions.clone(),
            heads.key_width() + first_query,
            heads.key_dim,
        );
        // Each value gives way to its row's output.
        let mut values = self.convolve(
            positions.clone(),
            2 * heads.key_width() + self.head * heads.value_dim,
            heads.value_dim,
        );
        for query in &mut queries[..own.len()] {
            set_length(
                &mut query[..heads.key_dim],
                1.0 / (heads.key_dim as f32).sqrt(),
            );
        }
        let mut gates = [(0.0, 0.0); PAGE_TOKENS];
        for (row, position) in positions.clone().enumerate() {
            set_length(&mut keys[row][..heads.key_dim], 1.0);
            gates[row] = self.decay_and_strength(position);
        }

        for (block, columns) in matrix.chunks_mut(heads.key_dim).enumerate() {
            for row in 0..positions.len() {
                let (decay, strength) = gates[row];
                let value = &mut values[row].as_chunks_mut::<LANES>().0[block];
                let recalled = product(simd, columns, &keys[row]);
                let mut correction = [0.0; LANES];
                for lane in 0..LANES {
                    correction[lane] = (value[lane] - decay * recalled[lane]) * strength;
                }
                let correction = simd.load_floats(&correction);
                for (line, &key) in columns.iter_mut().zip(&keys[row]) {
                    let decayed =
                        simd.fma(simd.splat(0.0), simd.load_floats(line), simd.splat(decay));
                    *line = simd.to_array(simd.fma(decayed, simd.splat(key), correction));
                }
                if row >= replayed {
                    *value = product(simd, columns, &queries[row - replayed]);
                }
            }
        }
        for (position, unnormed) in own.zip(&values[replayed..]) {
            self.write_output(
                self.state.first_token + position - self.state.positions.start,
                &unnormed[..heads.value_dim],
            );
        }
    }

    /// The convolution and its activation, for `len` channels from `first` on.
    #[inline(always)]
    fn convolve(&self, positions: Range<usize>, first: usize, len: usize) -> TileRows {
        let mut out = [[0.0; MAX_DELTA_DIM]; PAGE_TOKENS];
        if positions.is_empty() {
            return out;
        }
        let mut inputs = [[0.0; MAX_DELTA_DIM]; HISTORY_ROWS + PAGE_TOKENS];
        for position in positions.start.saturating_sub(HISTORY_ROWS)..positions.end {
            self.layer.read_inputs(
                self.state,
                position,
                first,
                &mut inputs[position + HISTORY_ROWS - positions.start][..len],
            );
        }
        let weights = &self.parameters.as_chunks::<CONV_TAPS>().0[first..][..len];
        for (out, inputs) in out[..positions.len()]
            .iter_mut()
            .zip(inputs.windows(CONV_TAPS))
        {
            for (channel, (out, weights)) in out.iter_mut().zip(weights).enumerate() {
                let mut sum = 0.0;
                for tap in 0..CONV_TAPS {
                    sum += weights[tap] * inputs[tap][channel];
                }
                *out = activate(Activation::Silu.coefficients(), sum);
            }
        }
        out
    }

    #[inline(always)]
    fn decay_and_strength(&self, position: usize) -> (f32, f32) {
        let [rates, time_biases, _] = self.net.heads.parameter_starts();
        let mut pair = [0.0; 2];
        self.layer.read_inputs(
            self.state,
            position,
            self.net.heads.channels() + 2 * self.head,
            &mut pair,
        );
        let time = pair[1] + self.parameters[time_biases + self.head];
        let softplus = time.max(0.0) + exp(-time.abs()).ln_1p();
        (
            exp(self.parameters[rates + self.head] * softplus),
            sigmoid(pair[0]),
        )
    }

    #[inline(always)]
    fn write_output(&self, token: usize, unnormed: &[f32]) {
        let heads = self.net.heads;
        let column = self.head * heads.value_dim;
        let gain = &self.parameters[heads.parameter_starts()[2]..];
        let gates = &self.pass.input(self.projected).row(token)[heads.channels() + column..];
        let scale = 1.0 / (sum_of_squares(unnormed) / unnormed.len() as f32 + self.net.eps).sqrt();
        // SAFETY: only this task has this head of this token.
        let out = unsafe {
            self.output
                .write(token * heads.value_width() + column, unnormed.len())
        };
        for (((out, value), gain), gate) in out.iter_mut().zip(unnormed).zip(gain).zip(gates) {
            *out = value * scale * gain * activate(Activation::Silu.coefficients(), *gate);
        }
    }
}

#[inline(always)]
fn sum_of_squares(values: &[f32]) -> f32 {
    let mut runs = [0.0; LANES];
    for chunk in values.as_chunks::<LANES>().0 {
        for lane in 0..LANES {
            runs[lane] += chunk[lane] * chunk[lane];
        }
    }
    fold(&runs, 0.0, |a, b| a + b)
}

#[inline(always)]
fn set_length(vector: &mut [f32], length: f32) {
    let scale = length / (sum_of_squares(vector) + L2_NORM_EPS).sqrt();
    for value in vector {
        *value *= scale;
    }
}

/// `columnsᵀ × vector`
#[inline(always)]
fn product<S: Simd>(simd: S, columns: &[[f32; LANES]], vector: &[f32]) -> [f32; LANES] {
    let mut sums = [simd.splat(0.0); CHAINS];
    for (lines, factors) in columns
        .as_chunks::<CHAINS>()
        .0
        .iter()
        .zip(vector.as_chunks::<CHAINS>().0)
    {
        for chain in 0..CHAINS {
            sums[chain] = simd.fma(
                sums[chain],
                simd.load_floats(&lines[chain]),
                simd.splat(factors[chain]),
            );
        }
    }
    let mut total = sums[0];
    for &sum in &sums[1..] {
        total = simd.fma(total, sum, simd.splat(1.0));
    }
    simd.to_array(total)
}
