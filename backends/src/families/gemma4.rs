//! Gemma 4. Its full layers have heads of their own size. A model may also have experts beside each MLP,
//! an embedding for each layer, and last layers that read earlier ones' KV.

use std::collections::HashMap;
use std::f32::consts::FRAC_1_SQRT_2;

use serde_json::{Map, Value, json};

use super::attention::AttentionConfig;
use super::config::{Config, refusal};
use super::decoder::{Decoder, DecoderConfig, MoeConfig, Scope};
use crate::Error;
use crate::model::*;

struct Gemma4Config {
    decoder: DecoderConfig,
    layers: Vec<LayerConfig>,
    moe: Option<MoeConfig>,
    per_layer_input: Option<PerLayerInputConfig>,
}

pub(super) struct LayerConfig {
    pub attention: AttentionConfig,
    pub intermediate_size: usize,
}

#[derive(Clone, Copy)]
struct PerLayerInputConfig {
    vocab_size: usize,
    width: usize,
}

fn forward(config: &Gemma4Config) -> Result<Program, Error> {
    let mut model = Decoder::new(config.decoder);
    let mut x = model.embed_tokens((config.decoder.hidden_size as f32).sqrt());
    let mut per_layer_inputs = None;
    if let Some(config) = config.per_layer_input {
        per_layer_inputs = Some(PerLayerInputs::project(
            &mut model.scope("model."),
            config,
            x,
        ));
    }
    for (index, layer_config) in config.layers.iter().enumerate() {
        let per_layer_input = per_layer_inputs.as_ref().map(|inputs| (inputs, index));
        x = decoder_layer(
            &mut model.layer(index),
            layer_config,
            config.moe,
            per_layer_input,
            x,
        );
    }
    model.lm_head(x)
}

/// A layer with neither experts nor an input of its own.
pub(super) fn dense_layer(layer: &mut Scope<'_>, config: &LayerConfig, x: ValueId) -> ValueId {
    decoder_layer(layer, config, None, None, x)
}

fn decoder_layer(
    layer: &mut Scope<'_>,
    layer_config: &LayerConfig,
    moe: Option<MoeConfig>,
    per_layer_input: Option<(&PerLayerInputs, usize)>,
    mut x: ValueId,
) -> ValueId {
    let h = layer.rms_norm("input_layernorm", x);
    let h = layer.self_attention(&layer_config.attention, h);
    let h = layer.rms_norm("post_attention_layernorm", h);
    x = layer.add(x, h);

    let h = match moe {
        None => dense_mlp(layer, layer_config, x),
        Some(moe) => mlp_beside_experts(layer, layer_config, moe, x),
    };
    let h = layer.rms_norm("post_feedforward_layernorm", h);
    x = layer.add(x, h);

    if let Some((inputs, index)) = per_layer_input {
        let h = inputs.gated(layer, index, x);
        let h = layer.rms_norm("post_per_layer_input_norm", h);
        x = layer.add(x, h);
    }
    let factor = layer.vector("layer_scalar", 1);
    layer.program.push(Op::Scale { input: x, factor })
}

fn dense_mlp(layer: &mut Scope<'_>, config: &LayerConfig, x: ValueId) -> ValueId {
    let h = layer.rms_norm("pre_feedforward_layernorm", x);
    layer.mlp(config.intermediate_size, h)
}

/// The dense MLP comes between the routing and the experts. Routing leaves a GPU's memory idle, and
/// the dense MLP can fetch its weights meanwhile, which experts cannot until they are chosen.
fn mlp_beside_experts(
    layer: &mut Scope<'_>,
    config: &LayerConfig,
    moe: MoeConfig,
    x: ValueId,
) -> ValueId {
    let hidden_size = layer.config.hidden_size;
    let router_gain = VectorPart {
        scale: (hidden_size as f32).powf(-0.5),
        ..VectorPart::new(layer.tensor_name("router.scale"), hidden_size)
    };
    let h = layer.rms_norm_with(router_gain, x);
    let scores = layer.router("router.proj", moe.routing, h);
    let moe = expert_weights(layer, moe);
    let routes = layer.program.push(Op::Route { scores, moe });

    let dense = dense_mlp(layer, config, x);
    let dense = layer.rms_norm("post_feedforward_layernorm_1", dense);

    let input = layer.rms_norm("pre_feedforward_layernorm_2", x);
    let routed = layer.program.push(Op::Experts { input, routes, moe });
    let routed = layer.rms_norm("post_feedforward_layernorm_2", routed);
    layer.add(dense, routed)
}

fn expert_weights(layer: &mut Scope<'_>, config: MoeConfig) -> MoeId {
    let mut moe = layer.stacked_experts("experts.gate_up_proj", "experts.down_proj", config);
    moe.expert_scales = Some(layer.vector("router.per_expert_scale", config.routing.num_experts));
    layer.program.moe(moe)
}

/// Each layer's own view of the tokens, from a second embedding and a projection of the first.
struct PerLayerInputs {
    projected: ValueId,
    table: MatrixId,
    norm: Norm,
    width: usize,
}

impl PerLayerInputs {
    /// Projects the embeddings for all layers at once.
    fn project(model: &mut Scope<'_>, config: PerLayerInputConfig, embeddings: ValueId) -> Self {
        let DecoderConfig {
            hidden_size,
            num_layers,
            eps,
            ..
        } = model.config;
        let columns = config.width * num_layers;
        let gain = VectorPart {
            scale: FRAC_1_SQRT_2,
            ..VectorPart::new(model.weight_name("per_layer_projection_norm"), config.width)
        };
        Self {
            projected: model.linear(
                "per_layer_model_projection",
                hidden_size,
                columns,
                embeddings,
            ),
            table: model.matrix("embed_tokens_per_layer", config.vocab_size, columns),
            // The model divides the projection by the root of the hidden size, which changes only the effect of the norm's epsilon.
            norm: Norm {
                gain: model.program.vector([gain]),
                eps: eps * hidden_size as f32,
            },
            width: config.width,
        }
    }

    /// `per_layer_projection(activation(per_layer_input_gate(x)) * input)`, for the input of layer `index`.
    fn gated(&self, layer: &mut Scope<'_>, index: usize, x: ValueId) -> ValueId {
        let hidden_size = layer.config.hidden_size;
        let gate = layer.linear("per_layer_input_gate", hidden_size, self.width, x);
        let gated = layer.program.push(Op::PerLayerEmbedding(PerLayerEmbedding {
            gate,
            projected: self.projected,
            table: self.table,
            first_column: index * self.width,
            width: self.width,
            activation: layer.config.activation,
            norm: self.norm,
            scale: (self.width as f32).sqrt() * FRAC_1_SQRT_2,
        }));
        layer.linear("per_layer_projection", self.width, hidden_size, gated)
    }
}

/// Gemma 4 12B's text model, which has neither experts nor per-layer inputs.
pub(super) fn unified(config: Config) -> Result<Program, Error> {
    let config = config
        .with_defaults(json!({ "sliding_window": 1024, "max_position_embeddings": 262_144 }))
        .with_overrides(json!({ "hidden_size_per_layer_input": 0, "enable_moe_block": false }));
    program(config)
}

pub(super) fn with_gemma4_defaults(config: Config) -> Config {
    super::gemma3::with_gemma_defaults(config).with_defaults(json!({
        "vocab_size": 262_144,
        "num_hidden_layers": 30,
        "sliding_window": 512,
        "hidden_size_per_layer_input": 256,
        "rope_parameters": {
            "sliding_attention": { "rope_theta": 1e4 },
            "full_attention": { "rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6 },
        },
    }))
}

pub(super) fn program(config: Config) -> Result<Program, Error> {
    let config = with_gemma4_defaults(config);
    // This value concerns image tokens alone.
    config.expect("use_bidirectional_attention", "vision".to_owned())?;
    let decoder = DecoderConfig::read(&config, "hidden_activation")?;
    forward(&Gemma4Config {
        decoder,
        moe: match config.is_set("enable_moe_block")? {
            true => Some(MoeConfig::read(
                &config,
                "num_experts",
                "top_k_experts",
                "moe_intermediate_size",
                true,
            )?),
            false => None,
        },
        per_layer_input: read_per_layer_input(&config, decoder.vocab_size)?,
        layers: read_layers(&config, decoder.num_layers)?,
    })
}

fn read_per_layer_input(
    config: &Config,
    vocab_size: usize,
) -> Result<Option<PerLayerInputConfig>, Error> {
    if let None | Some(0) = config.get::<usize>("hidden_size_per_layer_input")? {
        return Ok(None);
    }
    let input = PerLayerInputConfig {
        width: config.size("hidden_size_per_layer_input", None, WIDTH_MULTIPLE)?,
        vocab_size: config.size("vocab_size_per_layer_input", Some(262_144), 1)?,
    };
    if input.vocab_size < vocab_size {
        return Err(refusal(
            "vocab_size_per_layer_input",
            "it is below vocab_size",
        ));
    }
    Ok(Some(input))
}

pub(super) fn read_layers(config: &Config, num_layers: usize) -> Result<Vec<LayerConfig>, Error> {
    let mut windows = config.windows(num_layers, |layer| (layer + 1) % 6 != 0)?;
    windows[num_layers - 1] = AttentionWindow::Full;
    let first_shared = num_layers.saturating_sub(config.get("num_kv_shared_layers")?.unwrap_or(0));
    let mut layers: Vec<LayerConfig> = Vec::new();
    for (index, &window) in windows.iter().enumerate() {
        let is_full = window == AttentionWindow::Full;
        let heads = config_of_layer(config, index, is_full)?.heads()?;
        let mut kv_source = None;
        let mut intermediate_size = config.intermediate_size()?;
        if index >= first_shared {
            kv_source = layers[..first_shared]
                .iter()
                .rposition(|layer| layer.attention.window == window)
                .filter(|&source| layers[source].attention.heads == heads);
            if kv_source.is_none() {
                return Err(refusal(
                    "num_kv_shared_layers",
                    format!("layer {index} has no layer like it to share with"),
                ));
            }
            if config.is_set("use_double_wide_mlp")? {
                intermediate_size *= 2;
            }
        }
        let attention = AttentionConfig {
            window,
            scale: 1.0,
            has_qk_norm: true,
            norms_values: true,
            keys_are_values: is_full && config.is_set("attention_k_eq_v")?,
            kv_source,
            ..AttentionConfig::new(heads, config.rope(heads.dim, Some(window))?)
        };
        layers.push(LayerConfig {
            attention,
            intermediate_size,
        });
    }
    Ok(layers)
}

/// The config with a layer's own head sizes, from `per_layer_config` or the older `global_` keys.
fn config_of_layer(config: &Config, layer: usize, is_full: bool) -> Result<Config, Error> {
    let mut own = Map::new();
    if let Some(all) = config.get::<HashMap<String, Map<String, Value>>>("per_layer_config")? {
        for (index, values) in all {
            let is_known =
                |key: &&String| ["head_dim", "num_key_value_heads"].contains(&key.as_str());
            if let Some(key) = values.keys().find(|key| !is_known(key)) {
                return Err(refusal(
                    "per_layer_config",
                    format!("{key:?} is not implemented for single layers"),
                ));
            }
            if index.parse::<usize>().map_err(|_| {
                refusal("per_layer_config", format!("{index:?} is no layer's index"))
            })? == layer
            {
                own = values;
            }
        }
    } else if is_full {
        own.insert(
            "head_dim".into(),
            config.size("global_head_dim", Some(512), 16)?.into(),
        );
        if config.is_set("attention_k_eq_v")? && config.has("num_global_key_value_heads") {
            own.insert(
                "num_key_value_heads".into(),
                config.size("num_global_key_value_heads", None, 1)?.into(),
            );
        }
    }
    Ok(config.clone().with_overrides(own.into()))
}
