//! Chooses the build of the attention kernel for a step. No choice by size changes a bit of output.

use super::compile::KernelSource;
use crate::KvDtype;
use crate::cuda::driver::Chip;
use crate::model::Attention;

/// The keys in one split; `SPLIT` in attention.cu.
pub(in crate::cuda) const SPLIT_KEYS: usize = 256;
/// The most tokens in one span of a prompt.
pub(in crate::cuda) const SPAN_TOKENS: usize = 64;

/// Whether a decoding sequence's KV splits go to separate blocks, as in flash decoding. Many short sequences fill the chip without that.
pub(in crate::cuda) fn uses_kv_splits(sequences: usize, splits: usize) -> bool {
    splits > if sequences <= 48 { 1 } else { 4 }
}

/// The kinds of span, each with its own build of attention.cu.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(in crate::cuda) enum Phase {
    /// A span of one token.
    Decode,
    Prefill,
    /// One split that several decoding sequences have in common.
    SharedPrefix,
}

/// The parameters of attention.cu.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(in crate::cuda) struct AttentionTile {
    head_dim: usize,
    dtype: KvDtype,
    has_sink: bool,
    is_shared_prefix: bool,
    warps: usize,
    parts: usize,
    halves: usize,
    stages: usize,
}

impl AttentionTile {
    /// The deepest pipeline with which a step's `spans` all run at once. Where none is so shallow,
    /// blocks hide each other's waits.
    pub fn choose(
        chip: Chip,
        layer: &Attention,
        dtype: KvDtype,
        phase: Phase,
        spans: usize,
    ) -> Self {
        let head_dim = layer.heads.dim;
        let warps = match phase {
            Phase::Decode => 1,
            _ if head_dim > 256 => 2,
            _ => 4,
        };
        let with = |stages| Self {
            head_dim,
            dtype,
            has_sink: layer.window.sink() > 0,
            is_shared_prefix: phase == Phase::SharedPrefix,
            warps,
            parts: 1,
            halves: match phase {
                Phase::Decode if layer.heads.group() <= 8 => 1,
                _ => 2,
            },
            stages,
        };
        let with = |stages| match phase {
            Phase::Decode => with(stages).parted(),
            Phase::Prefill | Phase::SharedPrefix => with(stages),
        };
        let deepest = if with(1).keys() == 64 || head_dim > 256 {
            2
        } else {
            3
        };
        let (deepest, together) = match phase {
            Phase::Decode => (
                deepest,
                (spans * layer.heads.kv).div_ceil(chip.multiprocessors),
            ),
            Phase::Prefill | Phase::SharedPrefix => (deepest, 1),
        };
        let fitting = (2..=deepest)
            .map(with)
            .rfind(|tile| together * (tile.shared_bytes() + 1024) <= chip.shared_bytes);
        fitting.unwrap_or(with(1))
    }

    /// With several warps to a slice, as a lone one takes longer over a tile than memory does.
    fn parted(self) -> Self {
        let parts = [4, 2].into_iter().find(|&parts| {
            self.keys().is_multiple_of(16 * parts) && self.slice().is_multiple_of(32 * parts)
        });
        Self {
            parts: parts.unwrap_or(1),
            ..self
        }
    }

    /// The keys in a tile. Like the slice, it decides the order of summation, so it depends on the
    /// layer alone.
    fn keys(self) -> usize {
        match (self.head_dim, self.dtype) {
            (..=128, KvDtype::Bf16) => 64,
            (..=256, _) | (_, KvDtype::Bf16) => 32,
            _ => 16,
        }
    }

    /// The dimensions of one warp. Decoding codes takes more warps.
    fn slice(self) -> usize {
        if self.dtype != KvDtype::Bf16 && self.head_dim <= 128 {
            64
        } else {
            self.head_dim.min(128)
        }
    }

    /// The queries, each a token's head, that one block takes.
    pub fn queries(self) -> usize {
        16 * self.warps
    }

    pub fn threads(self) -> usize {
        32 * self.warps * self.parts * self.head_dim / self.slice()
    }

    pub fn shared_bytes(self) -> usize {
        let tile = 2 * self.keys() * (2 * self.head_dim + 16);
        let exchange = if self.threads() > 32 * self.warps {
            self.threads() / self.parts * self.keys() * 2
        } else {
            0
        };
        exchange
            + match self.dtype.bits() {
                16 => self.stages * tile,
                bits => tile + self.stages * 20 * (2 * self.keys() * self.head_dim * bits / 128),
            }
    }

    pub fn source(self) -> KernelSource {
        KernelSource {
            name: "attention",
            source: concat!(
                include_str!("../kernels/keys.cuh"),
                "#line 1\n",
                include_str!("../kernels/attention.cu")
            ),
            defines: vec![
                ("HEAD_DIM", self.head_dim),
                ("SLICE", self.slice()),
                ("TILE", self.keys()),
                ("BITS", self.dtype.bits()),
                ("SINKS", self.has_sink.into()),
                ("SHARED_PREFIX", self.is_shared_prefix.into()),
                ("WARPS", self.warps),
                ("PARTS", self.parts),
                ("HALVES", self.halves),
                ("STAGES", self.stages),
            ],
        }
    }
}
