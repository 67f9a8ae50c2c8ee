//! The structs that the host and the kernels share. Each is declared again in `kernels/`, under the same name.
//!
//! Every kernel is compiled with [`layout_assertions`], so a build fails if the two declarations differ.

use std::fmt::Write;

use bytemuck::{Pod, Zeroable};

use super::driver::Address;
use crate::{LogitAdjustment, Logprob, MAX_TOP_LOGPROBS, Penalties};

pub(super) const NONE: u32 = u32::MAX;
/// How many norms of its result the `add_norm` kernel can write.
pub(super) const MAX_NORMED_OUTPUTS: usize = 3;
/// How many layers one launch of the `qk_norm_rope` kernel can serve.
pub(super) const MAX_ROPE_LAYERS: usize = 8;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Token {
    pub id: u32,
    pub slot: u32,
    pub result_slot: u32,
    pub position: u32,
    pub block_offset: u32,
    pub state_row: u32,
    pub sequence: u32,
    pub padding: u32,
    pub image_row: Address,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Span {
    pub token: u32,
    pub count: u32,
    pub position: u32,
    pub sequence: u32,
    pub partials: u32,
    pub first_new: u32,
    pub shared_splits: u32,
    pub block_rest: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct SampleRequest {
    pub noise_key: u64,
    pub adjustments: Address,
    pub adjustment_count: u32,
    pub token: u32,
    pub top_k: u32,
    pub top_logprobs: u32,
    pub temperature: f32,
    pub top_p: f32,
    pub min_p: f32,
    pub penalties: Penalties,
    pub mask: Address,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Outcome {
    pub digest: u64,
    pub finite: u32,
    pub top_count: u32,
    pub chosen: Logprob,
    pub top: [Logprob; MAX_TOP_LOGPROBS],
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum EpilogueKind {
    Qkv,
    Residual,
    Gate,
    /// Stores f32.
    Wide,
    /// Stores bf16.
    Narrow,
}

#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Epilogue {
    pub out: Address,
    pub pages: Address,
    pub slots: Address,
    pub cos_sin: Address,
    pub biases: Address,
    pub kind: u32,
    pub features: u32,
    pub width: u32,
    pub kv_heads: u32,
    pub head_dim: u32,
    pub slot_len: u32,
    pub groups: u32,
    pub slot_heads: u32,
    pub activation: [f32; 2],
    pub limit: f32,
    pub padding: u32,
}

impl Epilogue {
    /// Takes `features` outputs into rows of `width` at `out`.
    pub fn new(kind: EpilogueKind, out: Address, features: usize, width: usize) -> Self {
        Self {
            out,
            kind: kind as u32,
            features: features as u32,
            width: width as u32,
            ..Self::default()
        }
    }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Attention {
    pub queries: Address,
    pub out: Address,
    pub pages: Address,
    pub spans: Address,
    pub span_count: Address,
    pub decode_spans: Address,
    pub tables: Address,
    pub partials: Address,
    pub arrivals: Address,
    pub sink_logits: Address,
    pub query_heads: u32,
    pub kv_heads: u32,
    pub slot_len: u32,
    pub groups: u32,
    pub group: u32,
    pub window: u32,
    pub scale_log2: f32,
    pub sink: u32,
    pub slot_heads: u32,
    pub overlaps: u32,
    pub sees_block: u32,
    pub first_key: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct QkNormRope {
    pub projected: Address,
    pub bias: Address,
    pub count: Address,
    pub tokens: Address,
    pub stride: u32,
    pub heads: u32,
    pub norms_values: u32,
    pub eps: f32,
    pub query_beta: f32,
    pub query_period: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Norm {
    pub gain: Address,
    pub eps: f32,
    pub padding: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct AddNorm {
    pub residual: Address,
    pub dense: Address,
    pub bias: Address,
    pub routed: Address,
    pub weights: Address,
    pub scale: Address,
    pub count: Address,
    pub dense_norm: Norm,
    pub routed_norm: Norm,
    pub sum_norm: Norm,
    pub next: [Norm; MAX_NORMED_OUTPUTS],
    pub normed: [Address; MAX_NORMED_OUTPUTS],
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Table {
    pub words: Address,
    pub cols: u32,
    pub bits: u8,
    pub group: u8,
    pub has_f16_scales: u8,
    pub levels: u8,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct PerLayerEmbedding {
    pub table: Table,
    pub projected: Address,
    pub gates: Address,
    pub gain: Address,
    pub out: Address,
    pub width: u32,
    pub first: u32,
    pub eps: f32,
    pub scale: f32,
    pub activation: [f32; 2],
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Route {
    pub scores: Address,
    pub biases: Address,
    pub scales: Address,
    pub count: Address,
    pub weights: Address,
    pub members: Address,
    pub tallies: Address,
    pub tiles: Address,
    pub earlier_experts: Address,
    pub experts: Address,
    pub max_tokens: u32,
    pub tile_tokens: u32,
    pub renormalize: u32,
    pub padding: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct QuantizedLinear {
    pub weight: Address,
    pub input: Address,
    pub input_scales: Address,
    pub count: Address,
    pub experts: ExpertRows,
    pub cols: u32,
    pub padding: u32,
}

#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Fp8Rows {
    pub codes: Address,
    pub scales: Address,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct BlockConv {
    pub input: Address,
    pub gain: Address,
    pub kernels: Address,
    pub base: Address,
    pub out: Address,
    pub width: u32,
    pub input_stride: u32,
    pub kernel_stride: u32,
    pub size: u32,
    pub group: u32,
    pub eps: f32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct PickDrafts {
    pub token_offsets: Address,
    pub projected: Address,
    pub predecessors: Address,
    pub successors: Address,
    pub rank: u32,
    pub projected_stride: u32,
    pub candidates: u32,
    pub first_row: u32,
    pub vocab: u32,
    pub padding: u32,
}

#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub(super) struct RopeLayers {
    pub gains: [Address; MAX_ROPE_LAYERS],
    pub pages: [Address; MAX_ROPE_LAYERS],
    pub slots: [Address; MAX_ROPE_LAYERS],
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct LayerState {
    pub pool: Address,
    pub records: Address,
    pub record_count: Address,
    pub tokens: Address,
    pub token_count: Address,
    pub first_inputs: Address,
    pub other_inputs: Address,
    pub first_stride: u32,
    pub other_stride: u32,
    pub first_words: u32,
    pub row_words: u32,
    pub matrix: u32,
    pub ring: u32,
    pub row_stride: u32,
    pub padding: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct DeltaNet {
    pub conv: Address,
    pub rates: Address,
    pub time_biases: Address,
    pub gain: Address,
    pub unnormed: Address,
    pub out: Address,
    pub key_heads: u32,
    pub value_heads: u32,
    pub head_run: u32,
    pub eps: f32,
}

/// The rows of a linear over experts.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub(super) struct ExpertRows {
    pub tiles: Address,
    pub members: Address,
    pub slots_per_input: u32,
    pub follows_routing: u32,
}

/// The host allocates these, and never reads them.
#[repr(C)]
pub(super) struct ExpertTile {
    expert: u32,
    first: u32,
    live: u32,
}

/// The host allocates these, and never reads them.
#[repr(C)]
pub(super) struct Summary {
    best: u64,
    digest: u64,
    sum_exp: f32,
    padding: u32,
}

/// The host's layout of one shared struct.
pub(super) struct StructLayout {
    pub name: &'static str,
    size: usize,
    /// Each field's name and offset.
    fields: &'static [(&'static str, usize)],
}

macro_rules! struct_layouts {
    ($($name:ident { $($field:ident),+ })+) => {
        pub(super) const LAYOUTS: &[StructLayout] = &[$(StructLayout {
            name: stringify!($name),
            size: size_of::<$name>(),
            fields: &[$((stringify!($field), std::mem::offset_of!($name, $field))),+],
        }),+];

        // These patterns do not compile if a field is left out of a list.
        const _: () = {
            $(let _ = |$name { $($field: _),+ }: $name| ();)+
        };
    };
}

struct_layouts! {
    Penalties { repetition, presence, frequency }
    LogitAdjustment { token, in_prompt, generated, bias }
    Logprob { token, logprob }
    Token { id, slot, result_slot, position, block_offset, state_row, sequence, padding, image_row }
    Span { token, count, position, sequence, partials, first_new, shared_splits, block_rest }
    SampleRequest {
        noise_key, adjustments, adjustment_count, token, top_k, top_logprobs, temperature, top_p,
        min_p, penalties, mask
    }
    Outcome { digest, finite, top_count, chosen, top }
    Epilogue {
        out, pages, slots, cos_sin, biases, kind, features, width, kv_heads, head_dim, slot_len, groups,
        slot_heads, activation, limit, padding
    }
    Attention {
        queries, out, pages, spans, span_count, decode_spans, tables, partials, arrivals, sink_logits, query_heads, kv_heads,
        slot_len, groups, group, window, scale_log2, sink, slot_heads, overlaps, sees_block, first_key
    }
    QkNormRope { projected, bias, count, tokens, stride, heads, norms_values, eps, query_beta, query_period }
    RopeLayers { gains, pages, slots }
    Norm { gain, eps, padding }
    AddNorm {
        residual, dense, bias, routed, weights, scale, count, dense_norm, routed_norm, sum_norm, next,
        normed
    }
    Table { words, cols, bits, group, has_f16_scales, levels }
    QuantizedLinear { weight, input, input_scales, count, experts, cols, padding }
    Fp8Rows { codes, scales }
    PerLayerEmbedding { table, projected, gates, gain, out, width, first, eps, scale, activation }
    Route {
        scores, biases, scales, count, weights, members, tallies, tiles, earlier_experts, experts,
        max_tokens, tile_tokens, renormalize, padding
    }
    LayerState {
        pool, records, record_count, tokens, token_count, first_inputs, other_inputs, first_stride, other_stride,
        first_words, row_words, matrix, ring, row_stride, padding
    }
    DeltaNet { conv, rates, time_biases, gain, unnormed, out, key_heads, value_heads, head_run, eps }
    BlockConv { input, gain, kernels, base, out, width, input_stride, kernel_stride, size, group, eps }
    PickDrafts {
        token_offsets, projected, predecessors, successors, rank, projected_stride, candidates, first_row, vocab, padding
    }
    ExpertRows { tiles, members, slots_per_input, follows_routing }
    ExpertTile { expert, first, live }
    Summary { best, digest, sum_exp, padding }
}

impl StructLayout {
    pub fn is_declared_in(&self, source: &str) -> bool {
        source.contains(&format!("struct {} {{", self.name))
    }
}

/// C++ assertions that each shared struct which `source` declares has the host's size and field offsets.
pub(super) fn layout_assertions(source: &str) -> String {
    let mut assertions = String::new();
    for StructLayout { name, size, fields } in LAYOUTS
        .iter()
        .filter(|layout| layout.is_declared_in(source))
    {
        let _ = writeln!(
            assertions,
            r#"static_assert(sizeof({name}) == {size}, "the host's {name} has another size");"#
        );
        for (field, offset) in *fields {
            let _ = writeln!(
                assertions,
                r#"static_assert(offsetof({name}, {field}) == {offset}, "the host's {name}.{field} is elsewhere");"#
            );
        }
    }
    assertions
}
