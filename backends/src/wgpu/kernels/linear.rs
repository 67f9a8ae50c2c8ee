//! The embedding, and a linear with its prologue and epilogue.
//!
//! Tiling: a workgroup takes 16 rows and up to 8 tokens. Each thread has 4 of the rows, and is one of
//! 32 lanes that take turns at runs of 8 columns.
//!
//! Order of summation: each lane has one chain of fused multiply-adds over its ascending columns, and
//! then the lanes are added in ascending order. A norm's scale is applied to the sum.

use cubecl::prelude::*;

use super::pages::{Pool, line_of, store};
use super::{
    Bindings, Floats, Packed, layout, round, table_of, token_field, token_id, unpack, wire,
};
use crate::PAGE_TOKENS;
use crate::model::Heads;

pub(in crate::wgpu) const TILE_ROWS: usize = 16;
pub(in crate::wgpu) const TILE_TOKENS: usize = 8;
const LANES: usize = 32;
const THREAD_ROWS: usize = 4;
const THREADS: usize = TILE_ROWS / THREAD_ROWS * LANES;
/// The padding keeps the threads that add up lanes in different banks.
const LANE_STRIDE: usize = LANES + 1;

/// Sets the residual stream of the tokens whose rows are in this shard of the table.
///
/// Bindings: the inputs, the last sampled tokens, the shard, the residual stream. Grid: (tokens).
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(in crate::wgpu) struct Embed {
    pub first_row: usize,
    pub rows: usize,
    pub cols: usize,
}

impl Embed {
    pub(super) fn define(self, bindings: &mut Bindings) -> usize {
        let (inputs, last_sampled, table, out) = (
            bindings.read(),
            bindings.read(),
            bindings.read(),
            bindings.write(),
        );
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
    #[comptime] spec: Embed,
) {
    let token = CUBE_POS_X as usize;
    // This wraps for a row of an earlier shard.
    let row = token_id(inputs, last_sampled, token) as usize - spec.first_row;
    if row < spec.rows {
        let mut run = UNIT_POS_X as usize;
        while run < comptime!(spec.cols / 8) {
            let values = table[row * comptime!(spec.cols / 8) + run];
            #[unroll]
            for index in 0..8usize {
                out[token * spec.cols + run * 8 + index] = unpack(values, index);
            }
            run += THREADS;
        }
    }
}

/// One shard of a matrix's rows.
///
/// Bindings: the inputs, the shard, the input register, the gain (unread without a norm), the output
/// register, and for [`Output::Qkv`] the banks. Grid: (token tiles, row tiles).
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(in crate::wgpu) struct Linear {
    pub first_row: usize,
    /// Of the whole matrix, without its padding.
    pub rows: usize,
    pub cols: usize,
    /// The bits of the norm's epsilon.
    pub norm: Option<u32>,
    pub output: Output,
    /// Of the output register.
    pub width: usize,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(in crate::wgpu) enum Output {
    Qkv(Qkv),
    Residual,
    SiluGate,
    Logits,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(in crate::wgpu) struct Qkv {
    pub heads: Heads,
    pub group: usize,
    /// Where this layer's rope begins among a token's turns.
    pub turns: usize,
    pub pool: Pool,
}

impl Linear {
    fn qkv(self) -> Option<Qkv> {
        match self.output {
            Output::Qkv(qkv) => Some(qkv),
            _ => None,
        }
    }

    pub(super) fn define(self, bindings: &mut Bindings) -> usize {
        let (inputs, weights, from, gain) = (
            bindings.read(),
            bindings.read(),
            bindings.read(),
            bindings.read(),
        );
        let out = bindings.write();
        let unused = Pool {
            banks: 0,
            bank_pages: 0,
            slot_len: 0,
        };
        let banks = bindings.banks(self.qkv().map_or(unused, |qkv| qkv.pool), true);
        linear::expand(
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
fn linear(
    inputs: &Array<u32>,
    weights: &Array<Packed>,
    from: &Array<Floats>,
    gain: &Array<Floats>,
    out: &mut Array<f32>,
    banks: &mut Sequence<Array<u32>>,
    #[comptime] spec: Linear,
) {
    let draws_only = comptime!(spec.output == Output::Logits);
    let is_normed = comptime!(spec.norm.is_some());
    let runs = comptime!(spec.cols / 8);
    let first = CUBE_POS_X as usize * TILE_TOKENS;
    let live = inputs[comptime!(if draws_only {
        layout::DRAW_COUNT
    } else {
        layout::TOKEN_COUNT
    })] as usize
        - first;
    let thread = UNIT_POS_X as usize;
    let lane = thread % LANES;
    let tile_row = CUBE_POS_Y as usize * TILE_ROWS;
    let own_row = thread / LANES * THREAD_ROWS;

    let mut starts = Array::<u32>::new(TILE_TOKENS);
    let mut squares = Array::<f32>::new(TILE_TOKENS);
    let mut sums = Array::<f32>::new(comptime!(TILE_TOKENS * THREAD_ROWS));
    #[unroll]
    for slot in 0..TILE_TOKENS {
        let mut token = (first + slot) as u32;
        if draws_only {
            if slot < live {
                token = inputs[inputs[layout::DRAWS] as usize
                    + (first + slot) * wire::DRAW_WORDS
                    + wire::TOKEN];
            }
        }
        starts[slot] = token * comptime!((spec.cols / 4) as u32);
        squares[slot] = 0.0;
        #[unroll]
        for row in 0..THREAD_ROWS {
            sums[comptime!(slot * THREAD_ROWS + row)] = 0.0;
        }
    }

    let mut loaded = Array::<Packed>::new(THREAD_ROWS);
    let mut run = lane;
    while run < runs {
        #[unroll]
        for row in 0..THREAD_ROWS {
            loaded[row] = weights[(tile_row + own_row + row) * runs + run];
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
                                unpack(loaded[row], comptime!(half * 4 + index)),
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
    let feature = tile_row + row + spec.first_row;
    if slot < live && slot < TILE_TOKENS && feature < spec.rows {
        let mut even = add_lanes(&partials, slot * lines + row);
        let mut odd = add_lanes(&partials, slot * lines + row + 1);
        if is_normed {
            let mean = add_lanes(&partials, slot * lines + TILE_ROWS) / comptime!(spec.cols as f32);
            let scale =
                1.0 / (mean + comptime!(f32::from_bits(spec.norm.unwrap_or_default()))).sqrt();
            even *= scale;
            odd *= scale;
        }
        finish(inputs, out, banks, first + slot, feature, even, odd, spec);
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
    } else if comptime!(spec.output == Output::SiluGate) {
        // The bound keeps the exponential finite, as Metal's fast arithmetic assumes.
        out[token * spec.width + feature / 2] = even / (1.0 + (-even).min(80.0).exp()) * odd;
    } else if comptime!(spec.output == Output::Logits) {
        out[at] = even;
        out[at + 1] = odd;
    } else {
        let qkv = comptime!(spec.qkv().expect("no other output is left"));
        let head = feature / qkv.heads.dim;
        let within = feature % qkv.heads.dim;
        let mut x = even;
        let mut y = odd;
        if head < comptime!(qkv.heads.query + qkv.heads.kv) {
            let turn = token_field(inputs, token, layout::TURNS) as usize + qkv.turns + within;
            let cos = f32::reinterpret(inputs[turn]);
            let sin = f32::reinterpret(inputs[turn + 1]);
            x = even * cos - odd * sin;
            y = odd * cos + even * sin;
        }
        if head < qkv.heads.query {
            out[at] = x;
            out[at + 1] = y;
        } else {
            let position = token_field(inputs, token, layout::POSITION) as usize;
            let page = inputs[table_of(inputs, token, qkv.group) + position / PAGE_TOKENS] as usize;
            let offset = line_of(head - qkv.heads.query, position, qkv.heads.dim) + within;
            store::<u32>(
                banks,
                page,
                offset,
                round(x) | (round(y) << 16),
                2usize,
                qkv.pool,
            );
        }
    }
}
