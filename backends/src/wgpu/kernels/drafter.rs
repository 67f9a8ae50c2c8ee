//! The operations that only drafters have. No token that a session gets depends on their sums.

use cubecl::prelude::*;

use super::elementwise::{THREADS, norm_scale};
use super::ranks::{rank, token_of};
use super::sample::{noise_key, uniform_noise, waiting_time};
use super::weights::{RUN, RowFormat, look_up_run};
use super::{Bindings, Packed, abi, layout, token_field};
use crate::MAX_TOP_LOGPROBS;
use crate::model::{STATE_RING, padded};

/// Bindings: the residual stream, the joined taps. Grid: (tokens).
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(in crate::wgpu) struct Tap {
    pub width: usize,
    pub index: usize,
    pub count: usize,
}

impl Tap {
    pub(super) fn define(self, bindings: &mut Bindings) -> usize {
        let rows = bindings.read();
        let joined = bindings.write();
        tap::expand(&mut bindings.builder.scope, rows, joined, self);
        THREADS
    }
}

#[cube]
fn tap(rows: &Array<f32>, joined: &mut Array<f32>, #[comptime] spec: Tap) {
    let token = CUBE_POS_X as usize;
    for index in range_stepped(UNIT_POS_X as usize, spec.width, THREADS) {
        joined[(token * spec.count + spec.index) * spec.width + index] =
            rows[token * spec.width + index];
    }
}

/// Bindings: the inputs, the rows, the gain, the rows' kernels, the base kernels, the output. Grid: (tokens).
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(in crate::wgpu) struct BlockConv {
    pub width: usize,
    pub input_stride: usize,
    pub side: usize,
    pub size: usize,
    pub group: usize,
    /// The bits of the epsilon of the input's norm. Without one, the result is added to the output.
    pub norm: Option<u32>,
}

impl BlockConv {
    pub(super) fn define(self, bindings: &mut Bindings) -> usize {
        let inputs = bindings.read();
        let [rows, gain, kernels, base] = [(); 4].map(|()| bindings.read());
        let out = bindings.write();
        block_conv::expand(
            &mut bindings.builder.scope,
            inputs,
            rows,
            gain,
            kernels,
            base,
            out,
            self,
        );
        THREADS
    }
}

#[cube]
fn block_conv(
    inputs: &Array<u32>,
    rows: &Array<f32>,
    gain: &Array<f32>,
    kernels: &Array<f32>,
    base: &Array<f32>,
    out: &mut Array<f32>,
    #[comptime] spec: BlockConv,
) {
    let token = CUBE_POS_X as usize;
    let offset = token_field(inputs, token, layout::BLOCK_OFFSET) as usize;
    let own_kernels = token * comptime!(padded(2 * spec.size * spec.width / spec.group));
    let mut sums = SharedMemory::<f32>::new(THREADS);
    #[unroll]
    for back in 0..spec.size {
        // A row before the block is replaced by its first, with no weight.
        let row = (token - offset.min(back)) * spec.input_stride;
        let mut scale = select(back <= offset, 1.0f32, 0.0f32);
        if comptime!(spec.norm.is_some()) {
            let mut squares = 0.0f32;
            for index in range_stepped(UNIT_POS_X as usize, spec.width, THREADS) {
                squares = fma(rows[row + index], rows[row + index], squares);
            }
            scale *= norm_scale(
                &mut sums,
                squares,
                spec.width,
                comptime!(spec.norm.unwrap_or_default()),
            );
        }
        for index in range_stepped(UNIT_POS_X as usize, spec.width, THREADS) {
            let at = comptime!((spec.side * spec.size + back) * spec.width) + index;
            let mut term =
                (base[at] + kernels[own_kernels + at / spec.group]) * rows[row + index] * scale;
            if comptime!(spec.norm.is_some()) {
                term *= gain[index];
            }
            if comptime!(back > 0 || spec.norm.is_none()) {
                term += out[token * spec.width + index];
            }
            out[token * spec.width + index] = term;
        }
    }
}

/// Saves each token's row in its stream's ring of states, or else loads the row before that.
///
/// Bindings: the inputs, the source, the destination. Grid: (tokens).
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(in crate::wgpu) struct CopyState {
    pub width: usize,
    pub saves: bool,
}

impl CopyState {
    pub(super) fn define(self, bindings: &mut Bindings) -> usize {
        let inputs = bindings.read();
        let from = bindings.read();
        let to = bindings.write();
        copy_state::expand(&mut bindings.builder.scope, inputs, from, to, self);
        THREADS
    }
}

#[cube]
fn copy_state(
    inputs: &Array<u32>,
    from: &Array<f32>,
    to: &mut Array<f32>,
    #[comptime] spec: CopyState,
) {
    let token = CUBE_POS_X as usize;
    let row = token_field(inputs, token, layout::STATE_ROW);
    if row != layout::NONE {
        let own = row as usize;
        let before = own / STATE_RING * STATE_RING + (own + comptime!(STATE_RING - 1)) % STATE_RING;
        for index in range_stepped(UNIT_POS_X as usize, spec.width, THREADS) {
            if comptime!(spec.saves) {
                to[own * spec.width + index] = from[token * comptime!(padded(spec.width)) + index];
            } else {
                to[token * spec.width + index] = from[before * spec.width + index];
            }
        }
    }
}

/// Replaces each sample by one of its row's likeliest tokens, with a thread for each of those. The workgroup of a
/// sequence's first sample walks all of its rows.
///
/// Bindings: the inputs, the token offsets, the projected rows, the two codebooks, the last sampled tokens, the outcomes. Grid: (samples).
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(in crate::wgpu) struct PickDrafts {
    pub candidates: usize,
    pub first_row: usize,
    pub vocab_size: usize,
    pub has_token_offsets: bool,
    pub codebooks: Option<RowFormat>,
}

impl PickDrafts {
    pub(super) fn define(self, bindings: &mut Bindings) -> usize {
        let inputs = bindings.read();
        let [offsets, projected] = [(); 2].map(|()| bindings.read());
        let [predecessors, successors] = [(); 2].map(|()| bindings.read());
        let [last_sampled, outcomes] = [(); 2].map(|()| bindings.write());
        pick_drafts::expand(
            &mut bindings.builder.scope,
            inputs,
            offsets,
            projected,
            predecessors,
            successors,
            last_sampled,
            outcomes,
            self,
        );
        MAX_TOP_LOGPROBS
    }
}

/// What the selector adds to the logit of `candidate` after the token `before`, in the row of `token`.
#[cube]
fn transition_score(
    projected: &Array<f32>,
    predecessors: &Array<Packed>,
    successors: &Array<Packed>,
    token: usize,
    before: u32,
    candidate: u32,
    #[comptime] format: RowFormat,
) -> f32 {
    let mut left = Array::<f32>::new(RUN);
    let mut right = Array::<f32>::new(RUN);
    let mut sum = 0.0f32;
    for run in 0..comptime!(format.cols / RUN) {
        look_up_run(predecessors, before as usize, run, &mut left, format);
        look_up_run(successors, candidate as usize, run, &mut right, format);
        #[unroll]
        for col in 0..RUN {
            sum = fma(
                left[col] * right[col],
                projected[token * comptime!(padded(format.cols)) + run * RUN + col],
                sum,
            );
        }
    }
    sum
}

#[cube]
fn pick_drafts(
    inputs: &Array<u32>,
    offsets: &Array<f32>,
    projected: &Array<f32>,
    predecessors: &Array<Packed>,
    successors: &Array<Packed>,
    last_sampled: &mut Array<u32>,
    outcomes: &mut Array<u32>,
    #[comptime] spec: PickDrafts,
) {
    let thread = UNIT_POS_X as usize;
    let first_sample = inputs[layout::SAMPLES] as usize + CUBE_POS_X as usize * abi::SAMPLE_WORDS;
    let first_token = inputs[first_sample + abi::TOKEN] as usize;
    let starts_block =
        token_field(inputs, first_token, layout::BLOCK_OFFSET) as usize == spec.first_row;
    let rows = select(
        starts_block,
        token_field(inputs, first_token, layout::BLOCK_REST) as usize + 1,
        0usize,
    );
    let mut ranks = SharedMemory::<u64>::new(MAX_TOP_LOGPROBS);
    let mut before = token_field(inputs, first_token - spec.first_row, layout::ID);
    for row in 0..rows {
        let sample = first_sample + row * abi::SAMPLE_WORDS;
        let outcome =
            ((inputs[layout::FIRST_OUTCOME] + CUBE_POS_X) as usize + row) * abi::OUTCOME_WORDS;
        let entry = outcome + abi::TOP + 2 * thread;
        let is_finite = outcomes[outcome + abi::IS_FINITE] != 0;
        let mut own_rank = 0u64.runtime();
        if is_finite && thread < inputs[sample + abi::TOP_LOGPROBS] as usize {
            let mut candidate = outcomes[entry];
            if comptime!(spec.has_token_offsets) {
                let mapped = f32::cast_from(candidate) + offsets[candidate as usize];
                candidate =
                    u32::cast_from(mapped.max(0.0).min(comptime!((spec.vocab_size - 1) as f32)));
                outcomes[entry] = candidate;
            }
            let mut score = f32::reinterpret(outcomes[entry + 1]);
            if comptime!(spec.codebooks.is_some()) {
                score += transition_score(
                    projected,
                    predecessors,
                    successors,
                    first_token + row,
                    before,
                    candidate,
                    comptime!(spec.codebooks.expect("it has them")),
                );
            }
            // This is the sampler's race, in logarithms.
            let time = waiting_time(uniform_noise(noise_key(inputs, sample), candidate as usize));
            own_rank = rank(
                score - f32::reinterpret(inputs[sample + abi::TEMPERATURE]) * time.ln(),
                candidate as usize,
            );
        }
        ranks[thread] = own_rank;
        sync_cube();
        let mut best = 0u64.runtime();
        for index in 0..spec.candidates {
            best = best.max(ranks[index]);
        }
        before = select(is_finite, token_of(best), 0u32);
        if is_finite && thread < spec.candidates && own_rank == best {
            outcomes[outcome + abi::CHOSEN] = before;
            outcomes[outcome + comptime!(abi::CHOSEN + 1)] = outcomes[entry + 1];
            last_sampled[token_field(inputs, first_token + row, layout::RESULT_SLOT) as usize] =
                before;
        }
        sync_cube();
    }
}
