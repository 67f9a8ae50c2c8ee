//! Structures that the host and the kernels share. Each has a twin of the same name in `kernels/`.

use bytemuck::{Pod, Zeroable};

use super::driver::Address;
use crate::{Logprob, MAX_TOP_LOGPROBS, Penalties};

pub(super) const NONE: u32 = u32::MAX;
/// The size of sample.cu's `Summary`, which the host never reads.
pub(super) const SUMMARY_BYTES: usize = 24;
/// The same for a `Tile`.
pub(super) const TILE_BYTES: usize = 12;
/// The norms of the residual stream that a lane can hold at once.
pub(super) const NORMED: usize = 3;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Token {
    pub id: u32,
    pub stream: u32,
    pub position: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Span {
    pub token: u32,
    pub count: u32,
    pub position: u32,
    pub row: u32,
    pub partials: u32,
    pub first_new: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Draw {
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

#[derive(Clone, Copy, PartialEq, Eq)]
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
    pub turns: Address,
    pub kind: u32,
    pub features: u32,
    pub width: u32,
    pub kv_heads: u32,
    pub head_dim: u32,
    pub slot_len: u32,
    pub groups: u32,
    pub slot_heads: u32,
    pub activation: [f32; 2],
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
    pub tables: Address,
    pub partials: Address,
    pub arrivals: Address,
    pub query_heads: u32,
    pub kv_heads: u32,
    pub slot_len: u32,
    pub groups: u32,
    pub group: u32,
    pub window: u32,
    pub scale_log2: f32,
    pub sink: u32,
    pub slot_heads: u32,
    pub padding: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Heads {
    pub projected: Address,
    pub bias: Address,
    pub gains: Address,
    pub count: Address,
    pub stride: u32,
    pub heads: u32,
    pub norms_values: u32,
    pub eps: f32,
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
pub(super) struct Merge {
    pub residual: Address,
    pub branch: Address,
    pub routed: Address,
    pub weights: Address,
    pub scale: Address,
    pub count: Address,
    pub of_branch: Norm,
    pub of_routed: Norm,
    pub of_sum: Norm,
    pub next: [Norm; NORMED],
    pub normed: [Address; NORMED],
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Table {
    pub words: Address,
    pub cols: u32,
    pub bits: u16,
    pub group: u16,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Inject {
    pub table: Table,
    pub projected: Address,
    pub branch: Address,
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
    pub renormalises: u32,
    pub padding: u32,
}

/// The `Rows` of a grouped linear.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Groups {
    pub tiles: Address,
    pub members: Address,
    pub slots_per_input: u32,
    pub follows_routing: u32,
}
