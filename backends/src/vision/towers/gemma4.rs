//! Gemma 4's tower: Gemma's own layers over a grid of any shape, with RoPE along both axes.

use burn::module::Param;
use burn::nn::{Linear, RmsNorm};
use burn::prelude::*;
use serde_json::json;

use super::runner::{Chunk, Runner, join};
use super::weights::Weights;
use super::{LayerSizes, axial_positions, gelu, normalize, squares};
use crate::families;
use crate::vision::tiling::Patches;
use crate::{EncodeError, Error};

#[derive(Debug, Clone, Copy)]
pub(in crate::vision) struct Gemma4Config {
    pub patch_size: usize,
    pub pooling: usize,
    /// The most patches along one side.
    pub positions: usize,
    pub layers: LayerSizes,
    eps: f64,
    rope_theta: f64,
    clips: bool,
    standardizes: bool,
}

impl Gemma4Config {
    pub fn read(config: families::Config) -> Result<Self, Error> {
        let config = config.with_defaults(json!({
            "hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 16, "num_attention_heads": 12, "head_dim": 64,
            "patch_size": 16, "pooling_kernel_size": 3, "position_embedding_size": 10_240,
        }));
        let layers = LayerSizes::read(&config)?;
        config.size("head_dim", None, 4)?;
        config.expect("num_key_value_heads", layers.heads)?;
        config.expect("hidden_activation", "gelu_pytorch_tanh".to_owned())?;
        Ok(Self {
            patch_size: config.count("patch_size", 64)?,
            pooling: config.count("pooling_kernel_size", 16)?,
            positions: config.count("position_embedding_size", super::MAX_WIDTH)?,
            layers,
            eps: config.positive("rms_norm_eps", Some(1e-6))?,
            rope_theta: config
                .section("rope_parameters")?
                .as_ref()
                .unwrap_or(&config)
                .positive("rope_theta", Some(100.0))?,
            clips: config.is_set("use_clipped_linears")?,
            standardizes: config.is_set("standardize")?,
        })
    }
}

/// A linear whose inputs and outputs are clamped, in the models that were trained so.
#[derive(Module, Debug)]
struct ClippedLinear<B: Backend> {
    linear: Linear<B>,
    /// The least and the greatest input, and then the same of the outputs.
    #[module(skip)]
    bounds: Option<[f32; 4]>,
}

impl<B: Backend> ClippedLinear<B> {
    fn load(
        weights: &Weights<'_, B>,
        clips: bool,
        inputs: usize,
        outputs: usize,
    ) -> Result<Self, Error> {
        // A kernel's scalar must be finite.
        let bound = |name| Ok::<_, Error>(weights.read(name, &[])?[0].clamp(f32::MIN, f32::MAX));
        Ok(Self {
            linear: weights.linear("linear", inputs, outputs)?,
            bounds: match clips {
                true => Some([
                    bound("input_min")?,
                    bound("input_max")?,
                    bound("output_min")?,
                    bound("output_max")?,
                ]),
                false => None,
            },
        })
    }

    fn forward(&self, x: Tensor<B, 2>) -> Tensor<B, 2> {
        match self.bounds {
            Some([input_min, input_max, output_min, output_max]) => self
                .linear
                .forward(x.clamp(input_min, input_max))
                .clamp(output_min, output_max),
            None => self.linear.forward(x),
        }
    }
}

/// The first half of each head turns with its patch's column, and the second with its row.
struct Rope<B: Backend> {
    /// `[patches, 1, head_dim]`, like `sin`.
    cos: Tensor<B, 3>,
    /// Negative for the first of each pair of dimensions.
    sin: Tensor<B, 3>,
}

impl<B: Backend> Rope<B> {
    fn new(patches: &Patches, head_dim: usize, theta: f64, device: &B::Device) -> Self {
        let pairs = head_dim / 4;
        let frequencies =
            Vec::from_iter((0..pairs).map(|pair| theta.powf(-(pair as f64) / pairs as f64)));
        let mut cos = Vec::new();
        let mut sin = Vec::new();
        for patch in 0..patches.count() {
            for position in [patch % patches.columns, patch / patches.columns] {
                for sign in [-1.0, 1.0] {
                    let angles = frequencies
                        .iter()
                        .map(|frequency| sign * position as f64 * frequency);
                    cos.extend(angles.clone().map(|angle| angle.cos() as f32));
                    sin.extend(angles.map(|angle| angle.sin() as f32));
                }
            }
        }
        let upload = |values| {
            Tensor::from_data(
                TensorData::new(values, [patches.count(), 1, head_dim]),
                device,
            )
        };
        Self {
            cos: upload(cos),
            sin: upload(sin),
        }
    }

    fn rotate(&self, heads: Tensor<B, 3>, chunk: &Chunk<B>) -> Tensor<B, 3> {
        let shape @ [rows, count, head_dim] = heads.dims();
        let partners = heads
            .clone()
            .reshape([rows * count * 2, 2, head_dim / 4])
            .flip([1])
            .reshape(shape);
        let [cos, sin] =
            [&self.cos, &self.sin].map(|table| table.clone().slice([chunk.rows.clone()]));
        heads * cos + partners * sin
    }
}

#[derive(Module, Debug)]
struct Layer<B: Backend> {
    input_norm: RmsNorm<B>,
    /// For queries, keys and values.
    projections: [ClippedLinear<B>; 3],
    q_norm: RmsNorm<B>,
    k_norm: RmsNorm<B>,
    o_proj: ClippedLinear<B>,
    post_attention_norm: RmsNorm<B>,
    pre_mlp_norm: RmsNorm<B>,
    gate_proj: ClippedLinear<B>,
    up_proj: ClippedLinear<B>,
    down_proj: ClippedLinear<B>,
    post_mlp_norm: RmsNorm<B>,
}

impl<B: Backend> Layer<B> {
    fn load(config: Gemma4Config, weights: &Weights<'_, B>) -> Result<Self, Error> {
        let LayerSizes {
            hidden,
            intermediate,
            heads,
            head_dim,
            ..
        } = config.layers;
        let linear = |module: &str, inputs, outputs| {
            ClippedLinear::load(&weights.scope(module), config.clips, inputs, outputs)
        };
        let projection = |module| linear(module, hidden, heads * head_dim);
        let norm = |module, width| weights.rms_norm(module, width, config.eps);
        Ok(Self {
            input_norm: norm("input_layernorm", hidden)?,
            projections: [
                projection("self_attn.q_proj")?,
                projection("self_attn.k_proj")?,
                projection("self_attn.v_proj")?,
            ],
            q_norm: norm("self_attn.q_norm", head_dim)?,
            k_norm: norm("self_attn.k_norm", head_dim)?,
            o_proj: linear("self_attn.o_proj", heads * head_dim, hidden)?,
            post_attention_norm: norm("post_attention_layernorm", hidden)?,
            pre_mlp_norm: norm("pre_feedforward_layernorm", hidden)?,
            gate_proj: linear("mlp.gate_proj", hidden, intermediate)?,
            up_proj: linear("mlp.up_proj", hidden, intermediate)?,
            down_proj: linear("mlp.down_proj", intermediate, hidden)?,
            post_mlp_norm: norm("post_feedforward_layernorm", hidden)?,
        })
    }

    fn project(
        &self,
        chunk: &Chunk<B>,
        rope: &Rope<B>,
        heads: usize,
        head_dim: usize,
    ) -> [Tensor<B, 3>; 3] {
        let h = self.input_norm.forward(chunk.x.clone());
        let [queries, keys, values] = self.projections.each_ref().map(|linear| {
            linear
                .forward(h.clone())
                .reshape([chunk.rows.len(), heads, head_dim])
        });
        [
            rope.rotate(self.q_norm.forward(queries), chunk),
            rope.rotate(self.k_norm.forward(keys), chunk),
            normalize(values, self.k_norm.epsilon),
        ]
    }

    fn finish(&self, x: Tensor<B, 2>, attended: Tensor<B, 2>) -> Tensor<B, 2> {
        let x = self
            .post_attention_norm
            .forward(self.o_proj.forward(attended))
            + x;
        let h = self.pre_mlp_norm.forward(x.clone());
        let h = gelu(self.gate_proj.forward(h.clone())) * self.up_proj.forward(h);
        self.post_mlp_norm.forward(self.down_proj.forward(h)) + x
    }
}

#[derive(Module, Debug)]
pub(in crate::vision) struct Gemma4<B: Backend> {
    input_proj: Linear<B>,
    position_embedding: Param<Tensor<B, 3>>,
    layers: Vec<Layer<B>>,
    /// What is subtracted from a pooled token, and what it is then multiplied by.
    standardization: Option<[Param<Tensor<B, 1>>; 2]>,
    projection: Linear<B>,
    #[module(skip)]
    config: Gemma4Config,
}

impl<B: Backend> Gemma4<B> {
    pub(super) fn load(
        config: Gemma4Config,
        tower: &Weights<'_, B>,
        projector: &Weights<'_, B>,
        text_width: usize,
    ) -> Result<Self, Error> {
        let hidden = config.layers.hidden;
        let layers = (0..config.layers.count)
            .map(|index| Layer::load(config, &tower.scope(&format!("encoder.layers.{index}"))));
        Ok(Self {
            input_proj: tower.linear(
                "patch_embedder.input_proj",
                3 * config.patch_size.pow(2),
                hidden,
            )?,
            position_embedding: tower.tensor(
                "patch_embedder.position_embedding_table",
                [2, config.positions, hidden],
            )?,
            layers: layers.collect::<Result<_, _>>()?,
            standardization: match config.standardizes {
                true => Some([
                    tower.tensor("std_bias", [hidden])?,
                    tower.tensor("std_scale", [hidden])?,
                ]),
                false => None,
            },
            projection: projector.linear("embedding_projection", hidden, text_width)?,
            config,
        })
    }

    pub(super) fn forward(
        &self,
        patches: &Patches,
        runner: &mut Runner<'_, B>,
    ) -> Result<Tensor<B, 2>, EncodeError> {
        let config = self.config;
        let LayerSizes {
            hidden,
            heads,
            head_dim,
            ..
        } = config.layers;
        let positions = axial_positions(self.position_embedding.val(), patches);
        let rope = Rope::new(patches, head_dim, config.rope_theta, runner.device);
        let mut chunks = runner.embed(patches, heads, |chunk| {
            self.input_proj.forward(chunk.x * 2.0 - 1.0) + positions.clone().slice([chunk.rows])
        });
        for layer in &self.layers {
            chunks = runner.layer(
                chunks,
                1.0,
                |chunk| layer.project(chunk, &rope, heads, head_dim),
                |x, attended| layer.finish(x, attended),
            )?;
        }
        let mut tokens: Tensor<B, 2> = squares(join(chunks), patches, config.pooling)
            .mean_dim(1)
            .flatten(1, 2)
            * (hidden as f32).sqrt();
        if let Some([bias, scale]) = &self.standardization {
            tokens = (tokens - bias.val().unsqueeze()) * scale.val().unsqueeze();
        }
        Ok(self.projection.forward(normalize(tokens, config.eps)))
    }
}
