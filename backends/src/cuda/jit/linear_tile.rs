//! Chooses the build of the kernel `linear` for a GEMM. No choice changes a bit of output.

use super::compile::KernelSource;
use super::quantized_tile::QuantizedTile;
use crate::cuda::abi::EpilogueKind;
use crate::cuda::driver::Chip;
use crate::cuda::gemm::{GemmShape, Precision};
use crate::model::{MatrixId, Moe, Program, WeightFormat};

/// Room for the kernels' barriers and slots.
pub(super) const STATIC_SHARED_BYTES: usize = 1024;

/// Whether our own kernel is faster than cuBLASLt with a separate epilogue.
pub(in crate::cuda) fn is_best_fused(chip: Chip, shape: GemmShape) -> bool {
    let most = if shape.rows * shape.cols <= 2 << 20 {
        64
    } else {
        16
    };
    shape.tokens <= most || WarpgroupTile::choose(chip, shape).is_some()
}

/// Whether a matrix has so many rows that wide tiles still occupy the chip.
fn is_tall(chip: Chip, shape: GemmShape) -> bool {
    shape.rows >= 48 * chip.multiprocessors
}

/// A build of the kernel `linear`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(in crate::cuda) enum LinearTile {
    Bf16(Bf16Tile),
    Warpgroup(WarpgroupTile),
    Quantized(QuantizedTile),
}

impl LinearTile {
    pub fn choose(chip: Chip, shape: GemmShape) -> Self {
        match shape.format {
            WeightFormat::Affine(_) | WeightFormat::Fp8(_) => {
                Self::Quantized(QuantizedTile::choose(chip, shape))
            }
            WeightFormat::Bf16 => WarpgroupTile::choose(chip, shape).map_or_else(
                || Self::Bf16(Bf16Tile::choose(chip, shape)),
                Self::Warpgroup,
            ),
        }
    }

    /// For `matrix`, which is one of the two that hold all of a layer's experts, in a step of this many tokens.
    pub fn for_experts(
        chip: Chip,
        program: &Program,
        moe: &Moe,
        matrix: MatrixId,
        tokens: usize,
    ) -> Self {
        let format = program.matrices[matrix.0].format;
        let epilogue = if matrix == moe.gate_up {
            EpilogueKind::Gate
        } else {
            EpilogueKind::Narrow
        };
        let each = tokens * moe.routing.top_k / moe.routing.num_experts;
        match format {
            WeightFormat::Affine(_) | WeightFormat::Fp8(_) => {
                Self::Quantized(QuantizedTile::for_experts(chip, format, epilogue, each))
            }
            WeightFormat::Bf16 if chip.is_hopper && each > 24 => {
                Self::Warpgroup(WarpgroupTile::FOR_EXPERTS)
            }
            WeightFormat::Bf16 => Self::Bf16(Bf16Tile::for_experts(chip, each, epilogue)),
        }
    }

    pub fn features(self) -> usize {
        match self {
            Self::Bf16(tile) => 16 * tile.feature_warps,
            Self::Warpgroup(tile) => tile.features,
            Self::Quantized(tile) => tile.features(),
        }
    }

    pub fn tokens(self) -> usize {
        match self {
            Self::Bf16(tile) => 8 * tile.token_tiles * tile.token_warps,
            Self::Warpgroup(tile) => tile.tokens,
            Self::Quantized(tile) => tile.tokens(),
        }
    }

    pub fn threads(self) -> usize {
        match self {
            Self::Bf16(tile) => {
                32 * tile.feature_warps * tile.token_warps + if tile.bulk { 64 } else { 128 }
            }
            Self::Warpgroup(tile) => tile.tokens.div_ceil(64) * 128 + 64,
            Self::Quantized(tile) => tile.threads(),
        }
    }

    /// A short row fills only the first stages.
    pub fn shared_bytes(self, cols: usize) -> usize {
        match self {
            Self::Bf16(tile) => tile.stages.min(cols.div_ceil(tile.chunk)) * tile.stage_bytes(),
            Self::Warpgroup(tile) => tile.shared_bytes(cols),
            Self::Quantized(tile) => tile.shared_bytes(),
        }
    }

    pub fn source(self) -> KernelSource {
        match self {
            Self::Bf16(tile) => tile.source(),
            Self::Warpgroup(tile) => tile.source(),
            Self::Quantized(tile) => tile.source(),
        }
    }
}

/// The parameters of linear.cu.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(in crate::cuda) struct Bf16Tile {
    feature_warps: usize,
    token_warps: usize,
    token_tiles: usize,
    chunk: usize,
    stages: usize,
    bulk: bool,
    grouped: bool,
}

impl Bf16Tile {
    /// A matrix with few rows needs a block for every 16 of them to occupy the chip, and a deep
    /// pipeline in each. Blocks leave room for the next kernel's, which start early.
    fn choose(chip: Chip, shape: GemmShape) -> Self {
        // Blocks with long rows fill a multiprocessor, so with more of them than those, the last could not start early.
        let overflows =
            |features: usize| shape.cols >= 2048 && shape.rows > features * chip.multiprocessors;
        let sizes = match (is_tall(chip, shape), shape.tokens) {
            (false, 0..=8) if overflows(32) => [4, 1, 1, 256, 4],
            (false, 0..=8) if overflows(16) => [2, 1, 1, 512, 4],
            (false, 0..=8) => [1, 1, 1, 512, 6],
            (false, 9..=16) => [2, 2, 1, 512, 4],
            (false, 17..=64) => [2, 2, 1, 256, 4],
            (true, 0..=8) => [4, 1, 1, 256, 3],
            (true, 9..=16) => [4, 2, 2, 128, 4],
            _ => [4, 1, 8, 64, 4],
        };
        Self::fitted(chip, sizes, false)
    }

    fn for_experts(chip: Chip, tokens_each: usize, epilogue: EpilogueKind) -> Self {
        let sizes = match tokens_each {
            // The second linear has short rows, so a block takes more of them.
            0..=5 if epilogue == EpilogueKind::Narrow => [4, 1, 1, 256, 2],
            0..=5 => [2, 1, 1, 256, 3],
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

    fn source(self) -> KernelSource {
        KernelSource {
            name: "linear",
            source: concat!(
                include_str!("../kernels/block_tile.cuh"),
                include_str!("../kernels/barriers.cuh"),
                include_str!("../kernels/stages.cuh"),
                "#line 1\n",
                include_str!("../kernels/linear.cu")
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
pub(in crate::cuda) struct WarpgroupTile {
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
    fn choose(chip: Chip, shape: GemmShape) -> Option<Self> {
        let GemmShape { rows, cols, .. } = shape;
        let tall = is_tall(chip, shape);
        let is_fastest = match shape.tokens {
            0..=16 => rows.min(cols) >= 4096,
            17..=64 => shape.output() == Precision::Bf16,
            65..=128 => shape.output() == Precision::Bf16 && tall,
            _ => false,
        };
        if !chip.is_hopper || shape.format != WeightFormat::Bf16 || !is_fastest {
            return None;
        }
        let tokens = shape.tokens.next_power_of_two();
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

    fn source(self) -> KernelSource {
        KernelSource {
            name: "warpgroup",
            source: concat!(
                include_str!("../kernels/block_tile.cuh"),
                include_str!("../kernels/barriers.cuh"),
                include_str!("../kernels/hopper.cuh"),
                "#line 1\n",
                include_str!("../kernels/warpgroup.cu")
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
