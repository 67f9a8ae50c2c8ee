//! Applies the bias, the norm and RoPE to whole heads, and stores keys and values as
//! [`crate::model::kv_quant`] defines it.
//!
//! Tiling: a workgroup takes one head of one token, with a thread for each pair.
//!
//! Order of summation: one chain over ascending dimensions.

use cubecl::prelude::*;

use super::linear::Qkv;
use super::pages::{block_of, code_offset, page_of, store};
use super::{Bindings, layout, round, token_field};
use crate::model::kv_quant::HADAMARD_SIZE;

use crate::{KvDtype, PAGE_TOKENS};

/// Bindings: the inputs, the projected heads, the bias, the gains, the queries, the banks. Grid: (heads, tokens).
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(in crate::wgpu) struct QkNormRope {
    pub qkv: Qkv,
    /// How many heads were projected.
    pub count: usize,
    /// Where they begin in a row, and the row's length.
    pub first_column: usize,
    pub stride: usize,
    pub has_bias: bool,
    /// The bits of the norm's epsilon.
    pub norm: Option<u32>,
    pub norms_values: bool,
    /// The bits of a [`crate::model::QueryScaling`]'s beta, and its period, which is 0 if there is none.
    pub query_beta: u32,
    pub query_period: usize,
}

impl QkNormRope {
    pub(super) fn define(self, bindings: &mut Bindings) -> usize {
        let inputs = bindings.read();
        let projected = bindings.read();
        let bias = bindings.read();
        let gains = bindings.read();
        let queries = bindings.write();
        let banks = bindings.banks(self.qkv.place.pool, true);
        qk_norm_rope::expand(
            &mut bindings.builder.scope,
            inputs,
            projected,
            bias,
            gains,
            queries,
            banks,
            self,
        );
        self.qkv.place.heads.dim / 2
    }
}

/// Lets every thread read the head as it is now.
#[cube]
fn share(all: &mut SharedMemory<f32>, x: f32, y: f32) {
    sync_cube();
    all[2 * UNIT_POS_X as usize] = x;
    all[2 * UNIT_POS_X as usize + 1] = y;
    sync_cube();
}

#[cube]
fn qk_norm_rope(
    inputs: &Array<u32>,
    projected: &Array<f32>,
    bias: &Array<f32>,
    gains: &Array<f32>,
    queries: &mut Array<f32>,
    banks: &mut Sequence<Array<u32>>,
    #[comptime] spec: QkNormRope,
) {
    let place = comptime!(spec.qkv.place);
    let dim = comptime!(place.heads.dim);
    let head = CUBE_POS_X as usize;
    let token = CUBE_POS_Y as usize;
    let at = 2 * UNIT_POS_X as usize;
    let is_query = head < place.heads.query;
    let is_value = head >= comptime!(place.heads.query + place.heads.kv);
    let mut all = SharedMemory::<f32>::new(dim);
    let from = token * spec.stride + spec.first_column + head * dim + at;
    let mut x = projected[from];
    let mut y = projected[from + 1];
    if comptime!(spec.has_bias) {
        x += bias[head * dim + at];
        y += bias[head * dim + at + 1];
    }
    if comptime!(spec.norm.is_some()) {
        share(&mut all, x, y);
        let mut squares = 0.0f32;
        for index in 0..dim {
            squares = fma(all[index], all[index], squares);
        }
        let scale = 1.0
            / (squares / comptime!(dim as f32)
                + comptime!(f32::from_bits(spec.norm.unwrap_or_default())))
            .sqrt();
        if !is_value {
            let gain = select(is_query, at, dim + at);
            x *= scale * gains[gain];
            y *= scale * gains[gain + 1];
        } else if comptime!(spec.norms_values) {
            x *= scale;
            y *= scale;
        }
    }
    if !is_value {
        let turn = token_field(inputs, token, layout::COS_SIN) as usize + spec.qkv.cos_sin + at;
        let cos = f32::reinterpret(inputs[turn]);
        let sin = f32::reinterpret(inputs[turn + 1]);
        let turned = x * cos - y * sin;
        y = y * cos + x * sin;
        x = turned;
    }
    if comptime!(spec.query_period > 0) {
        let periods = token_field(inputs, token, layout::POSITION) as usize / spec.query_period;
        let growth = f32::cast_from(periods + 1).ln() * comptime!(f32::from_bits(spec.query_beta));
        let factor = select(is_query, 1.0 + growth, 1.0f32);
        x *= factor;
        y *= factor;
    }
    if comptime!(place.dtype != KvDtype::Bf16) {
        share(&mut all, x, y);
        if !is_value {
            x = 0.0;
            y = 0.0;
            for pair in 0..comptime!(HADAMARD_SIZE / 2) {
                let other = at / HADAMARD_SIZE * HADAMARD_SIZE + 2 * pair;
                let is_negative =
                    (((at % HADAMARD_SIZE) & (2 * pair)) as u32).count_ones() % 2 == 1;
                let factor = select(is_negative, -0.125f32, 0.125f32);
                x = fma(all[other] + all[other + 1], factor, x);
                y = fma(all[other] - all[other + 1], factor, y);
            }
        }
        share(&mut all, x, y);
    }

    if is_query {
        queries[(token * place.heads.query + head) * dim + at] = x;
        queries[(token * place.heads.query + head) * dim + at + 1] = y;
    } else {
        let position = token_field(inputs, token, layout::POSITION) as usize;
        let kv_head = (head - place.heads.query) % place.heads.kv;
        let page = page_of(inputs, token, kv_head, position, place);
        let block = block_of(kv_head, is_value, place);
        let bits = comptime!(place.dtype.bits());
        let line = block + code_offset(position, at, is_value, place);
        if comptime!(bits == 16) {
            store::<u32>(
                banks,
                page,
                line,
                round(x) | (round(y) << 16),
                2usize,
                place.pool,
            );
        } else if at % comptime!(32 / bits) == 0 {
            let group = comptime!(place.dtype.group());
            let top = comptime!(((1u32 << bits) - 1) as f32);
            let mut least = all[at];
            let mut highest = all[at];
            for index in 0..group {
                least = least.min(all[at / group * group + index]);
                highest = highest.max(all[at / group * group + index]);
            }
            let lowest = f32::reinterpret(round(least) << 16);
            let step = f32::reinterpret(round(((highest - lowest) / top).max(1e-30)) << 16);
            let mut word = 0u32;
            #[unroll]
            for index in 0..comptime!(32 / bits) {
                word |= u32::cast_from(((all[at + index] - lowest) / step + 0.5).max(0.0).min(top))
                    << comptime!((index * bits) as u32);
            }
            store::<u32>(banks, page, line, word, 2usize, place.pool);
            if at % group == 0 {
                let scale = block
                    + comptime!(place.dtype.code_bytes(dim) / 2)
                    + 2 * (at / group * PAGE_TOKENS + position % PAGE_TOKENS);
                store::<u32>(
                    banks,
                    page,
                    scale,
                    round(step) | (round(lowest) << 16),
                    2usize,
                    place.pool,
                );
            }
        }
    }
}
