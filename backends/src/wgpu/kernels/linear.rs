//! A linear with its prologue and epilogue.
//!
//! Tiling: a workgroup takes 16 rows and up to 8 tokens. Each thread has 4 of the rows, and is one of
//! 32 lanes that take turns at runs of 8 columns.
//!
//! Order of summation: each lane has one chain of fused multiply-adds over its ascending columns, and
//! then the lanes are added in ascending order. A norm's scale is applied to the sum.

use cubecl::prelude::*;

use super::pages::{LayerKv, Pool, block_of, page_of, store};
use super::weights::{RowFormat, load_run};
use super::{Bindings, Floats, abi, activate, layout, round, tile, token_field};
use crate::PAGE_TOKENS;
use crate::model::{Activation, Routing};

pub(in crate::wgpu) const TILE_ROWS: usize = 16;
pub(in crate::wgpu) const TILE_TOKENS: usize = 8;
const LANES: usize = 32;
const THREAD_ROWS: usize = 4;
const THREADS: usize = TILE_ROWS / THREAD_ROWS * LANES;
/// The padding keeps the threads that add up lanes in different banks.
const LANE_STRIDE: usize = LANES + 1;

/// One shard of a matrix's rows.
///
/// Bindings: the inputs, the shard, the input, the gain (unread without a norm), the output,
/// and for [`Output::Qkv`] the banks. Grid: (token tiles, row tiles).
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(in crate::wgpu) struct Linear {
    pub first_row: usize,
    pub shard_rows: usize,
    /// The rows of the whole matrix without its padding, or of one expert.
    pub rows: usize,
    pub format: RowFormat,
    /// The bits of the norm's epsilon.
    pub norm: Option<u32>,
    pub output: Output,
    /// The stride of the output.
    pub width: usize,
    /// If this is set, the experts' tiles take the place of the inputs, and the output has a row for each slot.
    pub group: Option<ExpertGroup>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(in crate::wgpu) struct ExpertGroup {
    pub routing: Routing,
    pub slots_per_input: usize,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(in crate::wgpu) enum Output {
    Qkv(Qkv),
    Residual,
    Gate(Activation),
    Store,
    /// Stores each row times its slot's routing weight.
    Weighted,
    /// Computes only the sampled tokens' rows. It holds the bits of the softcap, if there is one.
    Logits(Option<u32>),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(in crate::wgpu) struct Qkv {
    pub place: LayerKv,
    /// Where this layer's rope begins among a token's `(cos, sin)` pairs.
    pub cos_sin: usize,
}

impl Linear {
    fn qkv(self) -> Option<Qkv> {
        match self.output {
            Output::Qkv(qkv) => Some(qkv),
            _ => None,
        }
    }

    fn activation(self) -> Option<Activation> {
        match self.output {
            Output::Gate(activation) => Some(activation),
            _ => None,
        }
    }

    fn cap(self) -> Option<f32> {
        match self.output {
            Output::Logits(cap) => cap.map(f32::from_bits),
            _ => None,
        }
    }

    pub(super) fn define(self, bindings: &mut Bindings) -> usize {
        if self.format.is_quantized() {
            self.define_with::<Const<1>>(bindings)
        } else {
            self.define_with::<Const<4>>(bindings)
        }
    }

    fn define_with<N: Size>(self, bindings: &mut Bindings) -> usize {
        let inputs = bindings.read();
        let weights = bindings.read();
        let from = bindings.read();
        let gain = bindings.read();
        let out = bindings.write();
        let unused = Pool {
            banks: 0,
            bank_pages: 0,
            slot_len: 0,
        };
        let banks = bindings.banks(self.qkv().map_or(unused, |qkv| qkv.place.pool), true);
        linear::expand::<N>(
            &mut bindings.builder.scope,
            inputs,
            weights,
            from,
            gain,
            out,
            banks,
            self,
        );
        THREADS
    }
}

#[cube]
fn linear<N: Size>(
    inputs: &Array<u32>,
    weights: &Array<Vector<u32, N>>,
    from: &Array<Floats>,
    gain: &Array<Floats>,
    out: &mut Array<f32>,
    banks: &mut Sequence<Array<u32>>,
    #[comptime] spec: Linear,
) {
    let sampled_only = comptime!(matches!(spec.output, Output::Logits(_)));
    let is_grouped = comptime!(spec.group.is_some());
    let is_normed = comptime!(spec.norm.is_some());
    let runs = comptime!(spec.format.cols / 8);
    let first = CUBE_POS_X as usize * TILE_TOKENS;
    let record = 1 + CUBE_POS_X as usize * tile::WORDS;
    let mut tile_row = CUBE_POS_Y as usize * TILE_ROWS;
    let mut first_feature = tile_row;
    let mut live = 0usize;
    if is_grouped {
        if CUBE_POS_X < inputs[0] {
            // This wraps for a row of an earlier shard.
            tile_row += inputs[record + tile::EXPERT] as usize * spec.rows - spec.first_row;
            live = select(
                tile_row < spec.shard_rows,
                inputs[record + tile::LIVE] as usize,
                0usize,
            );
        }
    } else {
        first_feature += spec.first_row;
        live = inputs[comptime!(if sampled_only {
            layout::SAMPLE_COUNT
        } else {
            layout::TOKEN_COUNT
        })] as usize
            - first;
    }
    let thread = UNIT_POS_X as usize;
    let lane = thread % LANES;
    let own_row = thread / LANES * THREAD_ROWS;

    let mut starts = Array::<u32>::new(TILE_TOKENS);
    let mut squares = Array::<f32>::new(TILE_TOKENS);
    let mut sums = Array::<f32>::new(comptime!(TILE_TOKENS * THREAD_ROWS));
    #[unroll]
    for slot in 0..TILE_TOKENS {
        let mut token = (first + slot) as u32;
        if sampled_only {
            if slot < live {
                token = inputs[inputs[layout::SAMPLES] as usize
                    + (first + slot) * abi::SAMPLE_WORDS
                    + abi::TOKEN];
            }
        }
        if is_grouped {
            if slot < live {
                token = inputs[record + tile::SLOTS + slot]
                    / comptime!(spec.group.map_or(1, |group| group.slots_per_input) as u32);
            }
        }
        starts[slot] = token * comptime!((spec.format.cols / 4) as u32);
        squares[slot] = 0.0;
        #[unroll]
        for row in 0..THREAD_ROWS {
            sums[comptime!(slot * THREAD_ROWS + row)] = 0.0;
        }
    }

    let mut loaded = Array::<f32>::new(comptime!(THREAD_ROWS * 8));
    let mut run = select(live > 0, lane, runs);
    while run < runs {
        #[unroll]
        for row in 0..THREAD_ROWS {
            load_run::<N>(
                weights,
                tile_row + own_row + row,
                run,
                &mut loaded,
                comptime!(row * 8),
                spec.format,
            );
        }
        #[unroll]
        for slot in 0..TILE_TOKENS {
            if slot < live {
                #[unroll]
                for half in 0..2usize {
                    let raw = from[starts[slot] as usize + run * 2 + half];
                    let mut values = raw;
                    if is_normed {
                        values *= gain[run * 2 + half];
                    }
                    #[unroll]
                    for index in 0..4usize {
                        if is_normed {
                            squares[slot] = fma(raw[index], raw[index], squares[slot]);
                        }
                        #[unroll]
                        for row in 0..THREAD_ROWS {
                            let at = comptime!(slot * THREAD_ROWS + row);
                            sums[at] = fma(
                                loaded[comptime!(row * 8 + half * 4 + index)],
                                values[index],
                                sums[at],
                            );
                        }
                    }
                }
            }
        }
        run += LANES;
    }

    // For each token, a line for each row and one for the squares.
    let lines = comptime!(TILE_ROWS + 1);
    let mut partials = SharedMemory::<f32>::new(comptime!(TILE_TOKENS * lines * LANE_STRIDE));
    #[unroll]
    for slot in 0..TILE_TOKENS {
        if slot < live {
            #[unroll]
            for row in 0..THREAD_ROWS {
                partials[(own_row + comptime!(slot * lines + row)) * LANE_STRIDE + lane] =
                    sums[comptime!(slot * THREAD_ROWS + row)];
            }
            if own_row == 0 {
                partials[comptime!((slot * lines + TILE_ROWS) * LANE_STRIDE) + lane] =
                    squares[slot];
            }
        }
    }
    sync_cube();

    let slot = thread / comptime!(TILE_ROWS / 2);
    let row = thread % comptime!(TILE_ROWS / 2) * 2;
    let feature = first_feature + row;
    if slot < live && slot < TILE_TOKENS && feature < spec.rows {
        let mut even = add_lanes(&partials, slot * lines + row);
        let mut odd = add_lanes(&partials, slot * lines + row + 1);
        if is_normed {
            let mean =
                add_lanes(&partials, slot * lines + TILE_ROWS) / comptime!(spec.format.cols as f32);
            let scale =
                1.0 / (mean + comptime!(f32::from_bits(spec.norm.unwrap_or_default()))).sqrt();
            even *= scale;
            odd *= scale;
        }
        let mut token = first + slot;
        if is_grouped {
            token = inputs[record + tile::SLOTS + slot] as usize;
        }
        if comptime!(spec.output == Output::Weighted) {
            even *= f32::reinterpret(inputs[record + tile::WEIGHTS + slot]);
            odd *= f32::reinterpret(inputs[record + tile::WEIGHTS + slot]);
        }
        finish(inputs, out, banks, token, feature, even, odd, spec);
    }
}

#[cube]
fn add_lanes(partials: &SharedMemory<f32>, line: usize) -> f32 {
    let mut sum = 0.0f32;
    #[unroll]
    for lane in 0..LANES {
        sum += partials[line * LANE_STRIDE + lane];
    }
    sum
}

/// Takes one token's outputs for `feature` and the one after it.
#[cube]
fn finish(
    inputs: &Array<u32>,
    out: &mut Array<f32>,
    banks: &mut Sequence<Array<u32>>,
    token: usize,
    feature: usize,
    even: f32,
    odd: f32,
    #[comptime] spec: Linear,
) {
    let at = token * spec.width + feature;
    if comptime!(spec.output == Output::Residual) {
        out[at] += even;
        out[at + 1] += odd;
    } else if comptime!(spec.activation().is_some()) {
        out[token * spec.width + feature / 2] =
            activate(even, comptime!(spec.activation().expect("it gates"))) * odd;
    } else if comptime!(spec.cap().is_some()) {
        out[at] = capped(even, spec);
        out[at + 1] = capped(odd, spec);
    } else if comptime!(spec.qkv().is_none()) {
        out[at] = even;
        out[at + 1] = odd;
    } else {
        let qkv = comptime!(spec.qkv().expect("no other output is left"));
        let heads = comptime!(qkv.place.heads);
        let head = feature / heads.dim;
        let within = feature % heads.dim;
        let is_value = head >= comptime!(heads.query + heads.kv);
        let mut x = even;
        let mut y = odd;
        if !is_value {
            let turn = token_field(inputs, token, layout::COS_SIN) as usize + qkv.cos_sin + within;
            let cos = f32::reinterpret(inputs[turn]);
            let sin = f32::reinterpret(inputs[turn + 1]);
            x = even * cos - odd * sin;
            y = odd * cos + even * sin;
        }
        if head < heads.query {
            out[at] = x;
            out[at + 1] = y;
        } else {
            let position = token_field(inputs, token, layout::POSITION) as usize;
            let kv_head = (head - heads.query) % heads.kv;
            let offset = block_of(kv_head, is_value, qkv.place)
                + position % PAGE_TOKENS * heads.dim
                + within;
            store::<u32>(
                banks,
                page_of(inputs, token, kv_head, position, qkv.place),
                offset,
                round(x) | (round(y) << 16),
                2usize,
                qkv.place.pool,
            );
        }
    }
}

/// A logit that is not finite stays so, to be found when it is sampled.
#[cube]
fn capped(logit: f32, #[comptime] spec: Linear) -> f32 {
    let cap = comptime!(spec.cap().expect("there is one"));
    let is_finite = (u32::reinterpret(logit) & 0x7f80_0000u32) != 0x7f80_0000u32;
    select(
        is_finite,
        (logit / cap).clamp(-15.0, 15.0).tanh() * cap,
        logit,
    )
}
