//! What a linear does with its sums. Products are fused by hand, so that a compiler has no choice that could differ between the kernels.

use cubecl::prelude::*;

use super::{Linear, Output, Tile};
use crate::wgpu::kernels::pages::{block_of, code_offset, page_of, store};
use crate::wgpu::kernels::{Floats, activate, layout, round, tile, token_field};

/// Takes the sums of the tile's `index`th token in its `quad`th four rows.
#[cube]
pub(super) fn finish(
    inputs: &Array<u32>,
    out: &mut Array<f32>,
    banks: &mut Sequence<Array<u32>>,
    own: &Tile,
    index: usize,
    quad: usize,
    sums: Floats,
    norm_scale: f32,
    #[comptime] spec: Linear,
) {
    let token = own.output_row(inputs, index, spec);
    let feature = own.first_feature + 4 * quad;
    let mut values = sums * Floats::new(norm_scale);
    if comptime!(spec.has_biases()) {
        let biases = banks.index(0usize);
        let first = inputs[own.first + tile::EXPERT] as usize * spec.rows + feature;
        #[unroll]
        for row in 0..4usize {
            values[row] = fma(sums[row], norm_scale, f32::reinterpret(biases[first + row]));
        }
    }
    if comptime!(spec.limit().is_some()) {
        let limit = f32::new(comptime!(spec.limit().expect("there is one")));
        #[unroll]
        for pair in 0..2usize {
            let gate = values[comptime!(2 * pair)];
            let up = values[comptime!(2 * pair + 1)];
            // Unlike `min`, these keep a NaN.
            values[comptime!(2 * pair)] = select(gate > limit, limit, gate);
            values[comptime!(2 * pair + 1)] =
                select(up > limit, limit, select(up < -limit, -limit, up)) + 1.0;
        }
    }
    if comptime!(spec.output == Output::Weighted) {
        values *= Floats::new(f32::reinterpret(
            inputs[own.first + tile::SLOTS + 2 * index + 1],
        ));
    }
    #[unroll]
    for pair in 0..2usize {
        let even = comptime!(2 * pair);
        let odd = comptime!(2 * pair + 1);
        let at = token * spec.width + feature + even;
        if comptime!(spec.output == Output::Residual) {
            out[at] = fma(sums[even], norm_scale, out[at]);
            out[at + 1] = fma(sums[odd], norm_scale, out[at + 1]);
        } else if comptime!(spec.activation().is_some()) {
            let activation = comptime!(spec.activation().expect("it gates"));
            out[token * spec.width + feature / 2 + pair] =
                activate(values[even], activation) * values[odd];
        } else if comptime!(spec.cap().is_some()) {
            out[at] = capped(values[even], spec);
            out[at + 1] = capped(values[odd], spec);
        } else if comptime!(spec.qkv().is_some()) {
            rotate_and_store(
                inputs,
                out,
                banks,
                token,
                feature + even,
                values[even],
                values[odd],
                spec,
            );
        } else {
            out[at] = values[even];
            out[at + 1] = values[odd];
        }
    }
}

/// Takes one token's query, key or value in `feature` and the one after it.
#[cube]
fn rotate_and_store(
    inputs: &Array<u32>,
    out: &mut Array<f32>,
    banks: &mut Sequence<Array<u32>>,
    token: usize,
    feature: usize,
    even: f32,
    odd: f32,
    #[comptime] spec: Linear,
) {
    let qkv = comptime!(spec.qkv().expect("it stores KV"));
    let at = token * spec.width + feature;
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
        x = fma(even, cos, -(odd * sin));
        y = fma(odd, cos, even * sin);
    }
    if head < heads.query {
        out[at] = x;
        out[at + 1] = y;
    } else {
        let position = token_field(inputs, token, layout::POSITION) as usize;
        let kv_head = (head - heads.query) % heads.kv;
        let offset = block_of(kv_head, is_value, qkv.place)
            + code_offset(position, within, is_value, qkv.place);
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
