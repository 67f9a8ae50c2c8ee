//! Which build of the kernel `linear` serves which product. No choice changes a bit of output.

use super::blas::Product;
use super::compile::Unit;
use super::driver::Chip;
use crate::model::{Coding, Routing};

/// Room for the kernels' barriers and slots.
const STATIC_SHARED_BYTES: usize = 512;

/// Whether our own kernel is faster than cuBLASLt with a separate epilogue.
pub(super) fn is_best_fused(product: Product) -> bool {
    let most = if product.rows * product.cols <= 2 << 20 {
        64
    } else {
        16
    };
    product.tokens <= most
}

/// Whether a matrix has so many rows that wide tiles still occupy the chip.
fn is_tall(chip: Chip, product: Product) -> bool {
    product.rows >= 48 * chip.multiprocessors
}

/// A build of the kernel `linear`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum LinearTile {
    Plain(PlainTile),
    Coded(CodedTile),
}

impl LinearTile {
    pub fn choose(chip: Chip, product: Product) -> Self {
        match product.coding {
            Some(coding) => Self::Coded(CodedTile::choose(chip, product, coding)),
            None => Self::Plain(PlainTile::choose(chip, product)),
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
        match self {
            Self::Plain(tile) => 16 * tile.feature_warps,
            Self::Coded(tile) => 16 * tile.feature_tiles,
        }
    }

    pub fn tokens(self) -> usize {
        match self {
            Self::Plain(tile) => 8 * tile.token_tiles * tile.token_warps,
            Self::Coded(tile) => 8 * tile.token_tiles,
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
    fn choose(chip: Chip, product: Product, coding: Coding) -> Self {
        let new = |tokens| Self::new(coding, tokens, false);
        match (is_tall(chip, product), product.tokens) {
            (false, tokens @ 0..=64) => new(tokens.min(16)),
            (_, tokens) => new(tokens),
        }
    }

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
    fn choose(chip: Chip, product: Product) -> Self {
        let sizes = match (is_tall(chip, product), product.tokens) {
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
                include_str!("kernels/barriers.cuh"),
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
