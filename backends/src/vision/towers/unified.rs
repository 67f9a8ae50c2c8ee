//! Gemma 4 12B has no tower: it projects each large patch straight into the text model.

use burn::module::Param;
use burn::nn::{LayerNorm, Linear};
use burn::prelude::*;
use serde_json::json;

use super::runner::{Runner, join};
use super::weights::Weights;
use super::{MAX_WIDTH, axial_positions, normalize};
use crate::vision::tiling::Patches;
use crate::{Error, families};

/// PyTorch's default, which these norms have.
const LAYER_NORM_EPS: f64 = 1e-5;

#[derive(Debug, Clone, Copy)]
pub(in crate::vision) struct UnifiedConfig {
    pub patch_size: usize,
    /// The most patches along one side.
    pub positions: usize,
    pub width: usize,
    eps: f64,
}

impl UnifiedConfig {
    pub fn read(config: families::Config) -> Result<Self, Error> {
        let config = config.with_defaults(json!({ "patch_size": 16, "pooling_kernel_size": 3, "mm_embed_dim": 3840, "mm_posemb_size": 1120 }));
        Ok(Self {
            patch_size: config.count("patch_size", 32)? * config.count("pooling_kernel_size", 4)?,
            positions: config.count("mm_posemb_size", MAX_WIDTH)?,
            width: config.count("mm_embed_dim", MAX_WIDTH)?,
            eps: config.positive("rms_norm_eps", Some(1e-6))?,
        })
    }
}

#[derive(Module, Debug)]
pub(in crate::vision) struct Unified<B: Backend> {
    pixel_norm: LayerNorm<B>,
    patch_dense: Linear<B>,
    patch_norm: LayerNorm<B>,
    position_embedding: Param<Tensor<B, 3>>,
    position_norm: LayerNorm<B>,
    projection: Linear<B>,
    eps: f64,
}

impl<B: Backend> Unified<B> {
    pub(super) fn load(
        config: UnifiedConfig,
        embedder: &Weights<'_, B>,
        projector: &Weights<'_, B>,
        text_width: usize,
    ) -> Result<Self, Error> {
        let UnifiedConfig {
            positions,
            width,
            eps,
            ..
        } = config;
        let pixels = 3 * config.patch_size.pow(2);
        // The checkpoint has both axes' rows for one position together.
        let table = embedder.read("pos_embedding", &[positions, 2, width])?;
        let by_axis = [0, 1]
            .into_iter()
            .flat_map(|axis| table.chunks(width).skip(axis).step_by(2));
        Ok(Self {
            pixel_norm: embedder.layer_norm("patch_ln1", pixels, LAYER_NORM_EPS)?,
            patch_dense: embedder.linear_with_bias("patch_dense", pixels, width)?,
            patch_norm: embedder.layer_norm("patch_ln2", width, LAYER_NORM_EPS)?,
            position_embedding: embedder
                .upload(by_axis.flatten().copied().collect(), [2, positions, width]),
            position_norm: embedder.layer_norm("pos_norm", width, LAYER_NORM_EPS)?,
            projection: projector.linear("embedding_projection", width, text_width)?,
            eps,
        })
    }

    pub(super) fn forward(&self, patches: &Patches, runner: &Runner<'_, B>) -> Tensor<B, 2> {
        let positions = axial_positions(self.position_embedding.val(), patches);
        join(runner.embed(patches, 1, |chunk| {
            let x = self.patch_dense.forward(self.pixel_norm.forward(chunk.x));
            let x = self.patch_norm.forward(x) + positions.clone().slice([chunk.rows]);
            self.projection
                .forward(normalize(self.position_norm.forward(x), self.eps))
        }))
    }
}
