//! Structures that the host and the kernels share. Each has a twin of the same name in `kernels/`.

use bytemuck::{Pod, Zeroable};

use super::driver::Address;
use crate::{Logprob, MAX_TOP_LOGPROBS, Penalties};

pub(super) const NONE: u32 = u32::MAX;
/// The size of sample.cu's `Summary`, which the host never reads.
pub(super) const SUMMARY_BYTES: usize = 24;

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
    pub padding: [u32; 2],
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
    SiluGate,
    Logits,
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
    pub padding: u32,
}
