//! Qwen2 and 2.5, which are Llama with biases on queries, keys and values; Qwen3, which has norms on
//! its query and key heads instead; and Qwen3 with a mixture of experts.

use serde_json::json;

use super::attention::AttentionConfig;
use super::config::Config;
use super::decoder::{Decoder, DecoderConfig, MoeConfig, Scope};
use super::llama::{self, LlamaConfig};
use crate::Error;
use crate::model::{AttentionWindow, MatrixPart, Moe, Op, Program, ValueId};

struct Qwen3MoeConfig {
    decoder: DecoderConfig,
    attention: AttentionConfig,
    /// One for each layer.
    feed_forwards: Vec<FeedForward>,
}

enum FeedForward {
    Dense { intermediate_size: usize },
    Sparse(MoeConfig),
}

fn moe_forward(config: &Qwen3MoeConfig) -> Result<Program, Error> {
    let mut model = Decoder::new(config.decoder);
    let mut x = model.embed_tokens(1.0);
    for (index, feed_forward) in config.feed_forwards.iter().enumerate() {
        let mut layer = model.layer(index);
        let h = layer.rms_norm("input_layernorm", x);
        let h = layer.self_attention(&config.attention, h);
        x = layer.add(x, h);

        let h = layer.rms_norm("post_attention_layernorm", x);
        let h = match *feed_forward {
            FeedForward::Dense { intermediate_size } => layer.mlp(intermediate_size, h),
            FeedForward::Sparse(moe) => sparse_moe(&mut layer, moe, h),
        };
        x = layer.add(x, h);
    }
    model.lm_head(x)
}

pub(super) fn sparse_moe(layer: &mut Scope<'_>, config: MoeConfig, input: ValueId) -> ValueId {
    let hidden_size = layer.config.hidden_size;
    let scores = layer.router("mlp.gate", config.routing, input);
    let mut gate_up = Vec::new();
    let mut down = Vec::new();
    for expert in 0..config.routing.num_experts {
        let module = format!("mlp.experts.{expert}");
        gate_up.push(layer.gate_up(&module, config.intermediate_size));
        down.push(MatrixPart::new(
            [layer.weight_name(&format!("{module}.down_proj"))],
            [hidden_size],
        ));
    }
    let moe = Moe {
        routing: config.routing,
        gate_up: layer.program.matrix(gate_up, hidden_size),
        down: layer.program.matrix(down, config.intermediate_size),
        activation: layer.config.activation,
        expert_scales: None,
        biases: None,
    };
    let moe = layer.program.moe(moe);
    let routes = layer.program.push(Op::Route { scores, moe });
    layer.program.push(Op::Experts { input, routes, moe })
}

fn with_qwen_defaults(config: Config) -> Config {
    config.with_defaults(json!({
        "num_key_value_heads": 32,
        "sliding_window": 4096,
        "max_window_layers": 28,
        "max_position_embeddings": 32_768,
    }))
}

pub(super) fn qwen2(config: Config) -> Result<Program, Error> {
    // Qwen2 has its biases whatever this key says.
    let config = with_qwen_defaults(config).with_overrides(json!({ "attention_bias": false }));
    let attention = AttentionConfig {
        has_qkv_bias: true,
        ..AttentionConfig::read(&config)?
    };
    llama::forward(&read_dense(&config, &attention)?)
}

pub(super) fn qwen3(config: Config) -> Result<Program, Error> {
    let config = with_qwen_defaults(config).with_defaults(json!({ "head_dim": 128 }));
    let attention = AttentionConfig {
        has_qk_norm: true,
        ..AttentionConfig::read(&config)?
    };
    llama::forward(&read_dense(&config, &attention)?)
}

fn read_dense(config: &Config, attention: &AttentionConfig) -> Result<LlamaConfig, Error> {
    let first_sliding_layer = match config.uses_sliding_window()? {
        true => config.require("max_window_layers")?,
        false => usize::MAX,
    };
    let windows = config.windows(config.num_layers()?, |layer| layer >= first_sliding_layer)?;
    LlamaConfig::read(config, attention, windows)
}

pub(super) fn qwen3_moe(config: Config) -> Result<Program, Error> {
    let config = with_qwen_defaults(
        config.with_defaults(json!({ "num_key_value_heads": 4, "num_experts_per_tok": 8 })),
    );
    let decoder = DecoderConfig::read(&config, "hidden_act")?;
    let window = match config.uses_sliding_window()? {
        true => config.sliding_window()?,
        false => AttentionWindow::Full,
    };
    let attention = AttentionConfig {
        window,
        has_qk_norm: true,
        ..AttentionConfig::read(&config)?
    };
    let num_experts_key = match config.has("num_local_experts") {
        true => "num_local_experts",
        false => "num_experts",
    };
    let moe = MoeConfig::read(
        &config,
        num_experts_key,
        "num_experts_per_tok",
        "moe_intermediate_size",
        config.is_set("norm_topk_prob")?,
    )?;
    let dense_layers: Vec<usize> = config.get("mlp_only_layers")?.unwrap_or_default();
    let sparse_step = config.size("decoder_sparse_step", Some(1), 1)?;
    let mut feed_forwards = Vec::new();
    for layer in 0..decoder.num_layers {
        feed_forwards.push(
            if dense_layers.contains(&layer) || (layer + 1) % sparse_step != 0 {
                FeedForward::Dense {
                    intermediate_size: config.intermediate_size()?,
                }
            } else {
                FeedForward::Sparse(moe)
            },
        );
    }
    moe_forward(&Qwen3MoeConfig {
        decoder,
        attention,
        feed_forwards,
    })
}
