//! SigLIP, the tower of Idefics 3 (SmolVLM) and of Gemma 3, with either one's projector.

use burn::module::Param;
use burn::nn::{LayerNorm, Linear, RmsNorm};
use burn::prelude::*;
use serde_json::json;

use super::runner::{Runner, join};
use super::weights::{Weights, transpose};
use super::{LayerSizes, gelu, squares};
use crate::families::{self, refusal};
use crate::vision::settings::MAX_TILE_PATCHES;
use crate::vision::tiling::Patches;
use crate::{EncodeError, Error};

/// How a square of patches becomes one token.
#[derive(Debug, Clone, Copy)]
pub(in crate::vision) enum Projector {
    /// Idefics 3 projects their concatenation.
    PixelShuffle,
    /// Gemma 3 projects their normalised mean.
    AveragePool,
}

#[derive(Debug, Clone, Copy)]
pub(in crate::vision) struct SiglipConfig {
    pub image_size: usize,
    pub patch_size: usize,
    pub pooling: usize,
    pub layers: LayerSizes,
    eps: f64,
    projector: Projector,
}

impl SiglipConfig {
    /// `pooling` gives the side of a token's square of patches, from that of a tile.
    pub fn read(
        config: families::Config,
        projector: Projector,
        pooling: impl Fn(usize) -> Result<usize, Error>,
    ) -> Result<Self, Error> {
        let config = config.with_defaults(json!({
            "hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 12, "num_attention_heads": 12, "image_size": 224, "patch_size": 16,
        }));
        config.expect("hidden_act", "gelu_pytorch_tanh".to_owned())?;
        config.expect("num_channels", 3)?;
        let patch_size = config.count("patch_size", 64)?;
        let image_size = config.count("image_size", patch_size * MAX_TILE_PATCHES.isqrt())?;
        let pooling = pooling(image_size / patch_size)?;
        if !image_size.is_multiple_of(patch_size * pooling) {
            return Err(refusal("image_size", "it is no whole number of tokens"));
        }
        Ok(Self {
            layers: LayerSizes::read(&config)?,
            eps: config.positive("layer_norm_eps", Some(1e-6))?,
            image_size,
            patch_size,
            pooling,
            projector,
        })
    }
}

#[derive(Module, Debug)]
struct Layer<B: Backend> {
    attention_norm: LayerNorm<B>,
    /// For queries, keys and values.
    projections: [Linear<B>; 3],
    out_proj: Linear<B>,
    mlp_norm: LayerNorm<B>,
    fc1: Linear<B>,
    fc2: Linear<B>,
}

impl<B: Backend> Layer<B> {
    fn load(config: SiglipConfig, weights: &Weights<'_, B>) -> Result<Self, Error> {
        let LayerSizes {
            hidden,
            intermediate,
            heads,
            head_dim,
            ..
        } = config.layers;
        let projection = |name| {
            weights
                .scope("self_attn")
                .linear_with_bias(name, hidden, heads * head_dim)
        };
        Ok(Self {
            attention_norm: weights.layer_norm("layer_norm1", hidden, config.eps)?,
            projections: [
                projection("q_proj")?,
                projection("k_proj")?,
                projection("v_proj")?,
            ],
            out_proj: weights.linear_with_bias("self_attn.out_proj", heads * head_dim, hidden)?,
            mlp_norm: weights.layer_norm("layer_norm2", hidden, config.eps)?,
            fc1: weights.linear_with_bias("mlp.fc1", hidden, intermediate)?,
            fc2: weights.linear_with_bias("mlp.fc2", intermediate, hidden)?,
        })
    }

    fn project(&self, x: Tensor<B, 2>, heads: usize, head_dim: usize) -> [Tensor<B, 3>; 3] {
        let [rows, _] = x.dims();
        let h = self.attention_norm.forward(x);
        self.projections
            .each_ref()
            .map(|linear| linear.forward(h.clone()).reshape([rows, heads, head_dim]))
    }

    fn finish(&self, x: Tensor<B, 2>, attended: Tensor<B, 2>) -> Tensor<B, 2> {
        let x = self.out_proj.forward(attended) + x;
        let h = self.fc1.forward(self.mlp_norm.forward(x.clone()));
        self.fc2.forward(gelu(h)) + x
    }
}

#[derive(Module, Debug)]
pub(in crate::vision) struct Siglip<B: Backend> {
    patch_embedding: Linear<B>,
    position_embedding: Param<Tensor<B, 2>>,
    layers: Vec<Layer<B>>,
    final_norm: LayerNorm<B>,
    /// Only [`Projector::AveragePool`] has it.
    pooled_norm: Option<RmsNorm<B>>,
    projection: Linear<B>,
    heads: usize,
    head_dim: usize,
    pooling: usize,
}

/// The convolution's stride is its size, so it is a linear over patches.
fn patch_embedding<B: Backend>(
    config: SiglipConfig,
    weights: &Weights<'_, B>,
) -> Result<Linear<B>, Error> {
    let side = config.patch_size;
    let hidden = config.layers.hidden;
    // MLX stores the channels last, as they are needed here.
    let channels_last = [hidden, side, side, 3];
    let weight = match side != 3 && weights.has_shape("weight", &channels_last) {
        true => weights.read("weight", &channels_last)?,
        false => transpose(
            &weights.read("weight", &[hidden, 3, side, side])?,
            3,
            side * side,
        ),
    };
    Ok(Linear {
        bias: Some(weights.tensor("bias", [hidden])?),
        ..weights.linear_of(&weight, 3 * side * side, hidden)
    })
}

impl<B: Backend> Siglip<B> {
    pub(super) fn load(
        config: SiglipConfig,
        tower: &Weights<'_, B>,
        projector: &Weights<'_, B>,
        text_width: usize,
    ) -> Result<Self, Error> {
        let hidden = config.layers.hidden;
        let (pooled_norm, projection) = match config.projector {
            Projector::PixelShuffle => (
                None,
                projector.linear(
                    "modality_projection.proj",
                    config.pooling.pow(2) * hidden,
                    text_width,
                )?,
            ),
            Projector::AveragePool => {
                let gain = projector
                    .read("mm_soft_emb_norm.weight", &[hidden])?
                    .into_iter()
                    .map(|gain| 1.0 + gain);
                let norm = RmsNorm {
                    gamma: projector.upload(gain.collect(), [hidden]),
                    epsilon: config.eps,
                };
                (
                    Some(norm),
                    Linear {
                        weight: projector
                            .tensor("mm_input_projection_weight", [hidden, text_width])?,
                        bias: None,
                    },
                )
            }
        };
        let layers = (0..config.layers.count)
            .map(|index| Layer::load(config, &tower.scope(&format!("encoder.layers.{index}"))));
        Ok(Self {
            patch_embedding: patch_embedding(config, &tower.scope("embeddings.patch_embedding"))?,
            position_embedding: tower.tensor(
                "embeddings.position_embedding.weight",
                [(config.image_size / config.patch_size).pow(2), hidden],
            )?,
            layers: layers.collect::<Result<_, _>>()?,
            final_norm: tower.layer_norm("post_layernorm", hidden, config.eps)?,
            pooled_norm,
            projection,
            heads: config.layers.heads,
            head_dim: config.layers.head_dim,
            pooling: config.pooling,
        })
    }

    pub(super) fn forward(
        &self,
        patches: &Patches,
        runner: &mut Runner<'_, B>,
    ) -> Result<Tensor<B, 2>, EncodeError> {
        let mut chunks = runner.embed(patches, self.heads, |chunk| {
            self.patch_embedding.forward(chunk.x)
                + self.position_embedding.val().slice([chunk.rows])
        });
        let scale = (self.head_dim as f64).sqrt().recip();
        for layer in &self.layers {
            chunks = runner.layer(
                chunks,
                scale,
                |chunk| layer.project(chunk.x.clone(), self.heads, self.head_dim),
                |x, attended| layer.finish(x, attended),
            )?;
        }
        let tokens = squares(self.final_norm.forward(join(chunks)), patches, self.pooling);
        Ok(self.projection.forward(match &self.pooled_norm {
            Some(norm) => norm.forward(tokens.mean_dim(1).flatten(1, 2)),
            None => tokens.flatten(1, 2),
        }))
    }
}
