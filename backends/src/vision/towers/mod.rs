//! Vision towers and their projectors, as burn modules that are generic over the back end. They compute in f32.
//!
//! A tile always runs alone, and its shape fixes every kernel, so its bits need no batch-invariant kernels.

mod gemma4;
mod runner;
mod siglip;
mod unified;
mod weights;

use burn::prelude::*;

use super::EncodeError;
use super::tiling::Patches;
use crate::Error;
use crate::model::TowerFiles;
use gemma4::Gemma4;
pub(super) use gemma4::Gemma4Config;
pub(super) use runner::{Chunking, Runner};
use siglip::Siglip;
pub(super) use siglip::{Projector, SiglipConfig};
use unified::Unified;
pub(super) use unified::UnifiedConfig;
use weights::Weights;

#[derive(Debug, Clone, Copy)]
pub(super) enum TowerConfig {
    Siglip(SiglipConfig),
    Gemma4(Gemma4Config),
    Unified(UnifiedConfig),
}

/// The sizes of a tower's transformer layers.
#[derive(Debug, Clone, Copy)]
pub(super) struct LayerSizes {
    count: usize,
    hidden: usize,
    intermediate: usize,
    heads: usize,
    head_dim: usize,
}

/// Far above any published tower, and low enough that no product of sizes overflows.
const MAX_WIDTH: usize = 1 << 16;

impl LayerSizes {
    fn read(config: &crate::families::Config) -> Result<Self, Error> {
        let hidden = config.count("hidden_size", MAX_WIDTH)?;
        let heads = config.count("num_attention_heads", hidden)?;
        Ok(Self {
            count: config.num_layers()?,
            intermediate: config.count("intermediate_size", MAX_WIDTH)?,
            head_dim: config
                .size("head_dim", Some(hidden / heads), 1)?
                .min(MAX_WIDTH),
            hidden,
            heads,
        })
    }
}

impl TowerConfig {
    /// The side of the square of pixels that is one row of the tower's input.
    pub fn patch_side(self) -> usize {
        match self {
            Self::Siglip(config) => config.patch_size,
            Self::Gemma4(config) => config.patch_size,
            Self::Unified(config) => config.patch_size,
        }
    }

    /// The side of the square of patches that becomes one token.
    fn pooling(self) -> usize {
        match self {
            Self::Siglip(config) => config.pooling,
            Self::Gemma4(config) => config.pooling,
            Self::Unified(_) => 1,
        }
    }

    /// The side of the square of pixels that becomes one token.
    pub fn token_side(self) -> usize {
        self.patch_side() * self.pooling()
    }

    /// The most tokens that a tile may have, even if they lie in one line.
    pub fn most_tile_tokens(self) -> usize {
        let positions = match self {
            Self::Siglip(_) => usize::MAX,
            Self::Gemma4(config) => config.positions,
            Self::Unified(config) => config.positions,
        };
        (positions / self.pooling()).min(super::settings::MAX_TILE_PATCHES / self.pooling().pow(2))
    }

    /// The possible beginnings of the names of the tower's tensors.
    pub fn prefixes(self) -> &'static [&'static str] {
        match self {
            Self::Unified(_) => &["vision_embedder.", "embed_vision."],
            _ => &[
                "vision_tower.vision_model.",
                "vision_tower.",
                "vision_model.",
            ],
        }
    }

    /// About the most memory that the values of a tile of so many tokens take on their way through the tower.
    pub fn scratch_bytes(self, tokens: usize, chunking: &Chunking) -> u64 {
        /// How many values of each of the three sizes below can be alive at once, or be kept for reuse.
        const COPIES: usize = 8;
        let rows = tokens * self.pooling().pow(2);
        let pixels = 3 * self.patch_side().pow(2);
        let floats = match self {
            Self::Siglip(SiglipConfig { layers, .. })
            | Self::Gemma4(Gemma4Config { layers, .. }) => {
                let chunk = chunking.rows(rows, layers.heads);
                COPIES * (rows * layers.hidden.max(pixels) + chunk * layers.intermediate)
                    + 4 * chunk * layers.heads * rows
            }
            Self::Unified(config) => COPIES * rows * config.width.max(pixels),
        };
        (size_of::<f32>() * floats) as u64
    }
}

/// A tower with its projector.
#[derive(Module, Debug)]
#[allow(clippy::large_enum_variant, reason = "a runtime has only one")]
pub(super) enum Tower<B: Backend> {
    Siglip(Siglip<B>),
    Gemma4(Gemma4<B>),
    Unified(Unified<B>),
}

impl<B: Backend> Tower<B> {
    /// `text_width` is the hidden size of the text model.
    pub fn load(
        config: TowerConfig,
        files: &TowerFiles,
        text_width: usize,
        device: &B::Device,
    ) -> Result<Self, Error> {
        let scope = |prefixes: &[&str]| Weights::new(files, prefixes, device);
        let tower = scope(config.prefixes());
        Ok(match config {
            TowerConfig::Siglip(config) => Self::Siglip(Siglip::load(
                config,
                &tower,
                &scope(&["connector.", "multi_modal_projector."]),
                text_width,
            )?),
            TowerConfig::Gemma4(config) => Self::Gemma4(Gemma4::load(
                config,
                &tower,
                &scope(&["embed_vision."]),
                text_width,
            )?),
            TowerConfig::Unified(config) => Self::Unified(Unified::load(
                config,
                &tower,
                &scope(&["embed_vision.multimodal_embedder.", "embed_vision."]),
                text_width,
            )?),
        })
    }

    /// A tile's embeddings, as `[tokens, text_width]`.
    pub fn forward(
        &self,
        patches: &Patches,
        runner: &mut Runner<'_, B>,
    ) -> Result<Tensor<B, 2>, EncodeError> {
        match self {
            Self::Siglip(tower) => tower.forward(patches, runner),
            Self::Gemma4(tower) => tower.forward(patches, runner),
            Self::Unified(tower) => Ok(tower.forward(patches, runner)),
        }
    }
}

/// GELU with the tanh approximation, as `x * sigmoid(a x + b x³)`. burn's own takes a power and a tanh, which are slow on the CPU.
fn gelu<B: Backend>(x: Tensor<B, 2>) -> Tensor<B, 2> {
    /// Keeps the exponential finite.
    const MAX_EXPONENT: f32 = 80.0;
    let [linear, cubic] = crate::model::Activation::Gelu.coefficients();
    let exponent = (x.clone() * x.clone() * -cubic - linear) * x.clone();
    x / (exponent.clamp_max(MAX_EXPONENT).exp() + 1.0)
}

/// An RMS norm with no gain.
fn normalize<B: Backend, const D: usize>(x: Tensor<B, D>, eps: f64) -> Tensor<B, D> {
    let mean_square = (x.clone() * x.clone()).mean_dim(D - 1);
    x / (mean_square + eps).sqrt()
}

/// Gathers each square of `side` by `side` patches, as `[squares, side * side, width]`.
fn squares<B: Backend>(x: Tensor<B, 2>, patches: &Patches, side: usize) -> Tensor<B, 3> {
    let [_, width] = x.dims();
    x.reshape([
        patches.rows / side,
        side,
        patches.columns / side,
        side * width,
    ])
    .swap_dims(1, 2)
    .reshape([patches.count() / side.pow(2), side * side, width])
}

/// The sum of each patch's embeddings of its column and of its row, which `table` has as `[2, positions, width]`.
fn axial_positions<B: Backend>(table: Tensor<B, 3>, patches: &Patches) -> Tensor<B, 2> {
    let [.., width] = table.dims();
    let of_columns = table.clone().slice([0..1, 0..patches.columns]);
    let of_rows = table
        .slice([1..2, 0..patches.rows])
        .reshape([patches.rows, 1, width]);
    (of_columns + of_rows).reshape([patches.count(), width])
}
