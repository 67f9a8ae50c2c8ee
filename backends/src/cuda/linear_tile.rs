//! Which build of the kernel `linear` serves which product. No choice changes a bit of output.

use super::blas::{Precision, Product};
use super::compile::Unit;
use super::driver::Chip;
use crate::model::{Coding, Routing};

/// Room for the kernels' barriers and slots.
const STATIC_SHARED_BYTES: usize = 1024;

/// Whether our own kernel is faster than cuBLASLt with a separate epilogue.
pub(super) fn is_best_fused(chip: Chip, product: Product) -> bool {
    let most = if product.rows * product.cols <= 2 << 20 {
        64
    } else {
        16
    };
    product.tokens <= most || WarpgroupTile::choose(chip, product).is_some()
}

/// Whether a matrix has so many rows that wide tiles still occupy the chip.
fn is_tall(chip: Chip, product: Product) -> bool {
    product.rows >= 48 * chip.multiprocessors
}

/// A build of the kernel `linear`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum LinearTile {
    Plain(PlainTile),
    Warpgroup(WarpgroupTile),
    Coded(CodedTile),
}

impl LinearTile {
    pub fn choose(chip: Chip, product: Product) -> Self {
        match product.coding {
            Some(coding) => Self::Coded(CodedTile::choose(chip, product, coding)),
            None => WarpgroupTile::choose(chip, product).map_or_else(
                || Self::Plain(PlainTile::choose(chip, product)),
                Self::Warpgroup,
            ),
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
            None if chip.arch == 90 && each > 24 => Self::Warpgroup(WarpgroupTile::FOR_EXPERTS),
            None => Self::Plain(PlainTile::for_experts(chip, each)),
        }
    }

    pub fn features(self) -> usize {
        match self {
            Self::Plain(tile) => 16 * tile.feature_warps,
            Self::Warpgroup(tile) => tile.features,
            Self::Coded(tile) => 16 * tile.feature_tiles,
        }
    }

    pub fn tokens(self) -> usize {
        match self {
            Self::Plain(tile) => 8 * tile.token_tiles * tile.token_warps,
            Self::Warpgroup(tile) => tile.tokens,
            Self::Coded(tile) => 8 * tile.token_tiles,
        }
    }

    pub fn threads(self) -> usize {
        match self {
            Self::Plain(tile) => {
                32 * tile.feature_warps * tile.token_warps + if tile.bulk { 64 } else { 128 }
            }
            Self::Warpgroup(tile) => tile.tokens.div_ceil(64) * 128 + 64,
            Self::Coded(_) => 256,
        }
    }

    /// A short row fills only the first stages.
    pub fn shared_bytes(self, cols: usize) -> usize {
        match self {
            Self::Plain(tile) => tile.stages.min(cols.div_ceil(tile.chunk)) * tile.stage_bytes(),
            Self::Warpgroup(tile) => tile.shared_bytes(cols),
            Self::Coded(_) => 0,
        }
    }

    pub fn unit(self) -> Unit {
        match self {
            Self::Plain(tile) => tile.unit(),
            Self::Warpgroup(tile) => tile.unit(),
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
            (true, 0..=8) => Self {
                feature_tiles: 4,
                depth: 1,
                ..new(8)
            },
            // A third block fits on a multiprocessor, so that all of them run at once.
            (false, 0..=8) if product.rows > 32 * chip.multiprocessors => {
                Self { depth: 2, ..new(8) }
            }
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

/// The parameters of warpgroup.cu.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct WarpgroupTile {
    features: usize,
    tokens: usize,
    lines: usize,
    stages: usize,
    pub cluster: usize,
    grouped: bool,
}

impl WarpgroupTile {
    /// Two blocks share a multiprocessor, so that one sums while the other finishes.
    const FOR_EXPERTS: Self = Self {
        features: 128,
        tokens: 128,
        lines: 1,
        stages: 3,
        cluster: 1,
        grouped: true,
    };

    /// The tile, where this kernel is the fastest. For a few tokens it is so only on large matrices,
    /// and for more only where cuBLASLt would need a second kernel for the epilogue.
    fn choose(chip: Chip, product: Product) -> Option<Self> {
        let Product { rows, cols, .. } = product;
        let tall = is_tall(chip, product);
        let is_fastest = match product.tokens {
            0..=16 => rows.min(cols) >= 4096,
            17..=64 => product.output == Precision::Bf16,
            65..=128 => product.output == Precision::Bf16 && tall,
            _ => false,
        };
        if chip.arch != 90 || product.coding.is_some() || !is_fastest {
            return None;
        }
        let tokens = product.tokens.next_power_of_two();
        let short = cols < 2048;
        // Unless the matrix is tall, this is the narrowest tile with which all blocks run at once.
        let (choices, together): (&[usize], _) = match (tall, short, tokens) {
            (true, _, 0..=64) => (&[64], 2),
            (true, ..) => (&[128], 2),
            (false, true, _) => (&[16, 32, 64], 1),
            (false, false, _) => (&[32, 64], 2),
        };
        let fits =
            |features: usize, together| rows.div_ceil(features) <= together * chip.multiprocessors;
        let features = *choices
            .iter()
            .find(|&&features| fits(features, together))
            .or(choices.last())?;

        let (budget, widest_pair) = if fits(features, 1) {
            (216 << 10, 160)
        } else {
            (100 << 10, 96)
        };
        let lines = 1 + usize::from(features + tokens <= widest_pair);
        Some(Self {
            features,
            tokens,
            lines,
            stages: (budget / (lines * (features + tokens) * 128)).min(11),
            cluster: if tokens <= 16 || short { 1 } else { 2 },
            grouped: false,
        })
    }

    /// The stages begin at a multiple of 1,024 bytes, and an instruction reads 64 lines. The
    /// outputs pass through the first two stages.
    fn shared_bytes(self, cols: usize) -> usize {
        let stages = cols.div_ceil(64 * self.lines).clamp(2, self.stages);
        let lines = self.features + self.tokens;
        (stages * self.lines * lines + 64_usize.saturating_sub(lines)) * 128 + 1024
    }

    fn unit(self) -> Unit {
        Unit {
            name: "warpgroup",
            source: concat!(
                include_str!("kernels/share.cuh"),
                include_str!("kernels/barriers.cuh"),
                "#line 1\n",
                include_str!("kernels/warpgroup.cu")
            ),
            defines: vec![
                ("FEATURES", self.features),
                ("TOKENS", self.tokens),
                ("LINES", self.lines),
                ("STAGES", self.stages),
                ("CLUSTER", self.cluster),
                ("GROUPED", self.grouped.into()),
            ],
        }
    }
}
