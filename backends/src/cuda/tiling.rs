//! Which build of each kernel serves which size of work. No choice by size changes a bit of output.

use super::compile::Unit;
use super::driver::Chip;
use crate::KvDtype;
use crate::model::{Attention, Coding, Routing};

/// The keys in one split; `SPLIT` in attention.cu.
pub(super) const SPLIT_KEYS: usize = 256;
/// The most tokens in one span of a prefilling row.
pub(super) const SPAN_TOKENS: usize = 64;

/// Room for linear.cu's barriers and slots.
const STATIC_SHARED_BYTES: usize = 512;

/// Up to this many tokens, the fused linear is faster than cuBLASLt with a separate epilogue.
pub(super) fn max_fused_tokens(rows: usize, cols: usize) -> usize {
    if rows * cols <= 2 << 20 { 64 } else { 16 }
}

/// Whether a decoding row's splits go to separate blocks. Many short rows fill the chip without.
pub(super) fn shares_splits(rows: usize, splits: usize) -> bool {
    splits > if rows <= 48 { 1 } else { 4 }
}

/// The size that a count of tokens is padded to, which bounds how many graphs and cuBLASLt
/// algorithms there are.
pub(super) fn padded_tokens(tokens: usize) -> usize {
    let step = match tokens {
        0..=16 => 8,
        17..=64 => 16,
        65..=256 => 32,
        257..=1024 => 64,
        1025..=4096 => 128,
        _ => 1024,
    };
    tokens.next_multiple_of(step)
}

/// Every padded size up to that of `tokens`.
pub(super) fn padded_sizes(tokens: usize) -> impl Iterator<Item = usize> {
    let sizes = std::iter::successors(Some(padded_tokens(1)), |size| Some(padded_tokens(size + 1)));
    sizes.take_while(move |&size| size <= padded_tokens(tokens))
}

/// A build of the kernel `linear`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum LinearTile {
    Plain(PlainTile),
    Coded(CodedTile),
}

impl LinearTile {
    pub fn choose(chip: Chip, rows: usize, tokens: usize, coding: Option<Coding>) -> Self {
        let tall = rows >= 48 * chip.multiprocessors;
        match coding {
            Some(coding) if tokens <= 64 && !tall => {
                Self::Coded(CodedTile::new(coding, tokens.min(16), false))
            }
            Some(coding) => Self::Coded(CodedTile::new(coding, tokens, false)),
            None => Self::Plain(PlainTile::choose(chip, tall, tokens)),
        }
    }

    /// For all of a layer's experts, in a step of this many tokens.
    pub fn for_experts(
        chip: Chip,
        routing: Routing,
        tokens: usize,
        coding: Option<Coding>,
    ) -> Self {
        let each = tokens * routing.chosen / routing.experts;
        match coding {
            Some(coding) => Self::Coded(CodedTile::new(coding, each * 3 / 2, true)),
            None => Self::Plain(PlainTile::for_experts(chip, each)),
        }
    }

    pub fn features(self) -> usize {
        16 * match self {
            Self::Plain(tile) => tile.feature_warps,
            Self::Coded(tile) => tile.feature_tiles,
        }
    }

    pub fn tokens(self) -> usize {
        8 * match self {
            Self::Plain(tile) => tile.token_tiles * tile.token_warps,
            Self::Coded(tile) => tile.token_tiles,
        }
    }

    pub fn threads(self) -> usize {
        match self {
            Self::Plain(tile) => {
                32 * tile.feature_warps * tile.token_warps + if tile.bulk { 64 } else { 128 }
            }
            Self::Coded(_) => 256,
        }
    }

    /// A short row fills only the first stages.
    pub fn shared_bytes(self, cols: usize) -> usize {
        match self {
            Self::Plain(tile) => tile.stages.min(cols.div_ceil(tile.chunk)) * tile.stage_bytes(),
            Self::Coded(_) => 0,
        }
    }

    pub fn unit(self) -> Unit {
        match self {
            Self::Plain(tile) => tile.unit(),
            Self::Coded(tile) => tile.unit(),
        }
    }
}

/// The parameters of coded.cu.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct CodedTile {
    coding: Coding,
    feature_tiles: usize,
    token_tiles: usize,
    depth: usize,
    grouped: bool,
}

impl CodedTile {
    /// The largest tiles are all that the registers hold.
    fn new(coding: Coding, tokens: usize, grouped: bool) -> Self {
        let [feature_tiles, token_tiles, depth] = match tokens {
            0..=8 => [1, 1, 4],
            9..=16 => [2, 2, 2],
            _ => [16 / coding.bits, 4, 2],
        };
        Self {
            coding,
            feature_tiles,
            token_tiles,
            depth,
            grouped,
        }
    }

    fn unit(self) -> Unit {
        Unit {
            name: "coded",
            source: concat!(
                include_str!("kernels/share.cuh"),
                "#line 1\n",
                include_str!("kernels/coded.cu")
            ),
            defines: vec![
                ("BITS", self.coding.bits),
                ("GROUP", self.coding.group),
                ("FEATURE_TILES", self.feature_tiles),
                ("TOKEN_TILES", self.token_tiles),
                ("DEPTH", self.depth),
                ("GROUPED", self.grouped.into()),
            ],
        }
    }
}

/// The parameters of linear.cu.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct PlainTile {
    feature_warps: usize,
    token_warps: usize,
    token_tiles: usize,
    chunk: usize,
    stages: usize,
    bulk: bool,
    grouped: bool,
}

impl PlainTile {
    /// A matrix with few rows needs a block for every 16 of them to occupy the chip, and a deep
    /// pipeline in each. Blocks leave room for the next kernel's, which start early.
    fn choose(chip: Chip, tall: bool, tokens: usize) -> Self {
        let sizes = match (tall, tokens) {
            (false, 0..=8) => [1, 1, 1, 512, 6],
            (false, 9..=16) => [2, 2, 1, 512, 4],
            (false, 17..=64) => [2, 2, 1, 256, 4],
            (true, 0..=8) => [4, 1, 1, 256, 3],
            (true, 9..=16) => [4, 2, 2, 128, 4],
            _ => [4, 1, 8, 64, 4],
        };
        Self::fitted(chip, sizes, false)
    }

    fn for_experts(chip: Chip, tokens_each: usize) -> Self {
        let sizes = match tokens_each {
            0..=5 => [2, 1, 1, 256, 2],
            6..=24 => [4, 2, 2, 128, 4],
            _ => [4, 1, 8, 64, 4],
        };
        Self::fitted(chip, sizes, true)
    }

    fn fitted(chip: Chip, sizes: [usize; 5], grouped: bool) -> Self {
        let [feature_warps, token_warps, token_tiles, chunk, stages] = sizes;
        let tile = Self {
            grouped,
            feature_warps,
            token_warps,
            token_tiles,
            chunk,
            stages,
            bulk: chip.arch >= 90 && token_warps * token_tiles == 1,
        };
        Self {
            stages: stages.min((chip.shared_bytes - STATIC_SHARED_BYTES) / tile.stage_bytes()),
            ..tile
        }
    }

    fn stage_bytes(self) -> usize {
        (16 * self.feature_warps + 8 * self.token_tiles * self.token_warps) * (2 * self.chunk + 16)
    }

    fn unit(self) -> Unit {
        Unit {
            name: "linear",
            source: concat!(
                include_str!("kernels/share.cuh"),
                include_str!("kernels/stages.cuh"),
                "#line 1\n",
                include_str!("kernels/linear.cu")
            ),
            defines: vec![
                ("FEATURE_WARPS", self.feature_warps),
                ("TOKEN_WARPS", self.token_warps),
                ("TOKEN_TILES", self.token_tiles),
                ("CHUNK", self.chunk),
                ("GROUPED", self.grouped.into()),
                ("BULK", self.bulk.into()),
                ("STAGES", self.stages),
            ],
        }
    }
}

/// The two kinds of span, each with its own build of attention.cu.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Phase {
    /// A row of one token.
    Decode,
    Prefill,
}

/// The parameters of attention.cu.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct AttentionTile {
    head_dim: usize,
    dtype: KvDtype,
    has_sink: bool,
    warps: usize,
    stages: usize,
}

impl AttentionTile {
    pub fn choose(chip: Chip, layer: &Attention, dtype: KvDtype, phase: Phase) -> Self {
        let head_dim = layer.heads.dim;
        let warps = match phase {
            Phase::Decode => 1,
            Phase::Prefill if head_dim > 256 => 2,
            Phase::Prefill => 4,
        };
        let with = |stages| Self {
            head_dim,
            dtype,
            has_sink: layer.sight.sink() > 0,
            warps,
            stages,
        };
        let deepest = if with(1).keys() == 64 || head_dim > 256 {
            2
        } else {
            3
        };
        let fitting = (2..=deepest)
            .map(with)
            .rfind(|tile| tile.shared_bytes() <= chip.shared_bytes);
        fitting.unwrap_or(with(1))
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
        32 * self.warps * self.head_dim / self.slice()
    }

    pub fn shared_bytes(self) -> usize {
        let tile = 2 * self.keys() * (2 * self.head_dim + 16);
        let exchange = if self.slice() < self.head_dim {
            self.threads() * self.keys() * 2
        } else {
            0
        };
        exchange
            + match self.dtype.bits() {
                16 => self.stages * tile,
                bits => tile + self.stages * 20 * (2 * self.keys() * self.head_dim * bits / 128),
            }
    }

    pub fn unit(self) -> Unit {
        Unit {
            name: "attention",
            source: concat!(
                include_str!("kernels/keys.cuh"),
                "#line 1\n",
                include_str!("kernels/attention.cu")
            ),
            defines: vec![
                ("HEAD_DIM", self.head_dim),
                ("SLICE", self.slice()),
                ("TILE", self.keys()),
                ("BITS", self.dtype.bits()),
                ("SINKS", self.has_sink.into()),
                ("WARPS", self.warps),
                ("STAGES", self.stages),
            ],
        }
    }
}
