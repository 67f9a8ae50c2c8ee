//! Chooses among the builds of the linear and attention kernels, which differ in speed and not in bits, and whether linears run on matrix cores.

use super::kernels::MAX_SLICED_TOKENS;
use crate::model::Routing;

/// A sequence with fewer tokens in a step attends one query at a time.
const MIN_TILED_QUERIES: usize = 16;
/// Each thread of the tiled linear holds twice this many sums, which is what an Apple GPU's registers allow.
const SMALL_TILE_TOKENS: usize = 32;
const NVIDIA: u32 = 0x10de;

/// A build of the linear kernel, by the tokens that one workgroup takes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum TileSize {
    One,
    Four,
    Eight,
    Tiled,
}

impl TileSize {
    pub const ALL: [Self; 4] = [Self::One, Self::Four, Self::Eight, Self::Tiled];
    /// The one that serves all steps where a driver's compiler gives the builds different bits.
    pub const PLAIN: Self = Self::Four;
}

/// What a linear's rows are.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum RowSource {
    Tokens,
    Samples,
    Experts(Routing),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct Tiling {
    /// The tokens of a dense linear's tile, in the tiled kernel.
    pub dense_tile_tokens: usize,
    /// With fewer tokens, tiles are too few to fill the GPU.
    pub min_tiled_tokens: usize,
    /// If this is set, every step takes this build. Attention is tiled only with [`TileSize::Tiled`].
    pub only: Option<TileSize>,
    /// Whether every build of the linear uses cooperative matrices. This does change the bits.
    pub on_matrix_cores: bool,
}

impl Tiling {
    pub const SMALL_GPU: Self = Self {
        dense_tile_tokens: SMALL_TILE_TOKENS,
        min_tiled_tokens: 25,
        only: None,
        on_matrix_cores: false,
    };
    pub const NVIDIA: Self = Self {
        dense_tile_tokens: 64,
        min_tiled_tokens: 128,
        only: None,
        on_matrix_cores: false,
    };
    pub const MATRIX_CORES: Self = Self {
        min_tiled_tokens: 41,
        on_matrix_cores: true,
        ..Self::NVIDIA
    };

    pub fn of(adapter: &wgpu::AdapterInfo) -> Self {
        match adapter.vendor {
            // A software adapter takes long to compile each build, and gains nothing from the others.
            _ if adapter.device_type == wgpu::DeviceType::Cpu => Self {
                only: Some(TileSize::PLAIN),
                ..Self::SMALL_GPU
            },
            NVIDIA => Self::NVIDIA,
            _ => Self::SMALL_GPU,
        }
    }

    /// The builds that steps may take.
    pub fn builds(self) -> impl Iterator<Item = TileSize> {
        let all = TileSize::ALL.into_iter();
        all.filter(move |size| self.only.is_none_or(|only| only == *size))
    }

    pub fn tile_tokens(self, size: TileSize, source: RowSource) -> usize {
        match (size, source) {
            (TileSize::One, _) => 1,
            (TileSize::Four, _) => 4,
            (TileSize::Eight, _) => MAX_SLICED_TOKENS,
            (TileSize::Tiled, RowSource::Experts(_)) => SMALL_TILE_TOKENS,
            (TileSize::Tiled, _) => self.dense_tile_tokens,
        }
    }

    /// Whether a kernel of its own prepares a linear's input. With few tokens, a launch costs more than the same work in each workgroup.
    pub fn prepares_input(self, size: TileSize, has_norm: bool) -> bool {
        match self.on_matrix_cores {
            true => size != TileSize::One,
            false => size == TileSize::Tiled && has_norm,
        }
    }

    /// The build for a step with so many tokens and samples.
    pub fn choose(self, source: RowSource, tokens: usize, samples: usize) -> TileSize {
        let (rows, min_tiled) = match source {
            RowSource::Tokens => (tokens, self.min_tiled_tokens),
            RowSource::Samples => (samples, self.min_tiled_tokens),
            RowSource::Experts(routing) => (
                (tokens * routing.top_k).div_ceil(routing.num_experts),
                SMALL_TILE_TOKENS / 2,
            ),
        };
        self.only.unwrap_or(match rows {
            ..=1 => TileSize::One,
            2..=4 => TileSize::Four,
            _ if rows < min_tiled => TileSize::Eight,
            _ => TileSize::Tiled,
        })
    }

    /// Whether a sequence with so many tokens in a step attends in tiles.
    pub fn tiles_queries(self, tokens: usize) -> bool {
        self.only
            .map_or(tokens >= MIN_TILED_QUERIES, |size| size == TileSize::Tiled)
    }
}
