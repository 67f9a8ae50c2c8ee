//! Gemma 4. Its full layers have heads of their own size. A model may also have experts beside each MLP,
//! an embedding for each layer, and last layers that read earlier ones' KV.

use std::collections::HashMap;
use std::f32::consts::FRAC_1_SQRT_2;

use serde_json::{Map, Value, json};

use super::config::{Config, refusal};
use super::decoder::{Block, Decoder};
use crate::model::*;
use crate::{Error, Program};

pub(super) fn program(config: Config) -> Result<Program, Error> {
    let config = super::gemma3::with_defaults(config).or(json!({
        "vocab_size": 262_144,
        "num_hidden_layers": 30,
        "sliding_window": 512,
        "hidden_size_per_layer_input": 256,
        "rope_parameters": {
            "sliding_attention": { "rope_theta": 1e4 },
            "full_attention": { "rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6 },
        },
    }));
    // This concerns image tokens alone.
    config.expect("use_bidirectional_attention", "vision".to_owned())?;
    let mut decoder = Decoder::new(&config, "hidden_activation", true)?;
    let has_experts = config.is_set("enable_moe_block")?;
    let experts = has_experts
        .then(|| decoder.route(&config, ["num_experts", "top_k_experts"], true))
        .transpose()?;
    let inject = per_layer_inputs(&mut decoder, &config)?;
    for (layer, block) in blocks(&config, decoder.layer_count)?
        .into_iter()
        .enumerate()
    {
        let is_wide = block.source.is_some() && config.is_set("use_double_wide_mlp")?;
        decoder.attention(block, Epilogue::Branch);
        decoder.merge_branch("post_attention_layernorm", None);
        let terms = experts.map_or(Terms::Branch, |(count, size)| {
            add_experts(&mut decoder, count, size)
        });
        decoder.mlp(
            "pre_feedforward_layernorm",
            config.size("intermediate_size", None, 16)? << usize::from(is_wide),
            Epilogue::Branch,
        );
        let scale = Some(decoder.vector([Values::new(decoder.name("layer_scalar"), 1)]));
        let norm = Some(decoder.norm("post_feedforward_layernorm"));
        decoder.push(Op::Merge(Merge {
            terms,
            norm,
            scale: scale.filter(|_| inject.is_none()),
        }));
        if let Some(inject) = inject {
            let hidden = decoder.program.hidden_size;
            let gate = decoder.plain(decoder.weight("per_layer_input_gate"), inject.width, hidden);
            decoder.linear(Prologue::Residual(None), gate, Epilogue::Branch);
            decoder.push(Op::Inject(Inject { layer, ..inject }));
            let out = decoder.plain(decoder.weight("per_layer_projection"), hidden, inject.width);
            decoder.linear(Prologue::Gated, out, Epilogue::Branch);
            decoder.merge_branch("post_per_layer_input_norm", scale);
        }
    }
    decoder.finish(&config)
}

fn blocks(config: &Config, count: usize) -> Result<Vec<Block>, Error> {
    let mut windows = config.windows(count, |layer| (layer + 1) % 6 != 0)?;
    windows[count - 1] = None;
    let first_shared = count.saturating_sub(config.get("num_kv_shared_layers")?.unwrap_or(0));
    let mut blocks: Vec<Block> = Vec::new();
    for (layer, &window) in windows.iter().enumerate() {
        let heads = layer_config(config, layer, window.is_none())?.heads()?;
        let source = (layer >= first_shared).then(|| {
            let source = blocks[..first_shared]
                .iter()
                .rposition(|block| block.window == window);
            let source = source.filter(|&source| blocks[source].heads == heads);
            source.ok_or_else(|| {
                refusal(
                    "num_kv_shared_layers",
                    format!("layer {layer} has no layer like it to share with"),
                )
            })
        });
        blocks.push(Block {
            window,
            scale: 1.0,
            norms_queries_and_keys: true,
            norms_values: true,
            keys_are_values: window.is_none() && config.is_set("attention_k_eq_v")?,
            source: source.transpose()?,
            ..Block::new(heads, config.rope(heads.dim, Some(window.is_some()))?)
        });
    }
    Ok(blocks)
}

/// The config with a layer's own head sizes, from `per_layer_config` or the older `global_` keys.
fn layer_config(config: &Config, layer: usize, is_full: bool) -> Result<Config, Error> {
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
    Ok(config.clone().with(own.into()))
}

fn add_experts(decoder: &mut Decoder, count: usize, size: usize) -> Terms {
    let hidden = decoder.program.hidden_size;
    let gain = decoder.vector([Values {
        scale: (hidden as f32).powf(-0.5),
        ..Values::new(decoder.name("router.scale"), hidden)
    }]);
    let router = decoder.plain(decoder.weight("router.proj"), count, hidden);
    decoder.linear(
        Prologue::Residual(Some(Norm {
            gain,
            eps: decoder.eps,
        })),
        router,
        Epilogue::Branch,
    );
    let up = Rows::new([decoder.name("experts.gate_up_proj")], [count, 2 * size]).paired(2 * size);
    let down = Rows::new([decoder.name("experts.down_proj")], [count, hidden]);
    let experts = Experts {
        norm: decoder.norm("pre_feedforward_layernorm_2"),
        up: decoder.matrix(vec![up], hidden),
        down: decoder.matrix(vec![down], size),
        activation: decoder.activation,
        weights: Some(
            decoder.vector([Values::new(decoder.name("router.per_expert_scale"), count)]),
        ),
    };
    decoder.push(Op::Experts(experts));
    Terms::Both(
        decoder.norm("post_feedforward_layernorm_1"),
        decoder.norm("post_feedforward_layernorm_2"),
    )
}

/// Projects the embedding for all layers at once, if they have inputs of their own.
fn per_layer_inputs(decoder: &mut Decoder, config: &Config) -> Result<Option<Inject>, Error> {
    if config
        .get::<usize>("hidden_size_per_layer_input")?
        .unwrap_or(0)
        == 0
    {
        return Ok(None);
    }
    let Program {
        hidden_size,
        vocab_size,
        ..
    } = decoder.program;
    let width = config.size("hidden_size_per_layer_input", None, 16)?;
    let rows = config.size("vocab_size_per_layer_input", Some(262_144), 1)?;
    if rows < vocab_size {
        return Err(refusal(
            "vocab_size_per_layer_input",
            "it is below vocab_size",
        ));
    }
    let all = width * decoder.layer_count;
    let projection = decoder.plain(
        "model.per_layer_model_projection.weight".into(),
        all,
        hidden_size,
    );
    decoder.linear(Prologue::Residual(None), projection, Epilogue::Projected);
    let gain = Values {
        scale: FRAC_1_SQRT_2,
        ..Values::new("model.per_layer_projection_norm.weight".into(), width)
    };
    Ok(Some(Inject {
        layer: 0,
        width,
        activation: decoder.activation,
        // The model divides the projection by the root of the hidden size, which a norm sees only here.
        norm: Norm {
            gain: decoder.vector([gain]),
            eps: decoder.eps * hidden_size as f32,
        },
        table: decoder.plain("model.embed_tokens_per_layer.weight".into(), rows, all),
        scale: (width as f32).sqrt() * FRAC_1_SQRT_2,
    }))
}
