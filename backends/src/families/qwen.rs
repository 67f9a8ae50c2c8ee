//! Qwen2 and 2.5, with biases on queries, keys and values; and Qwen3, with norms on its heads instead.

use serde_json::json;

use super::config::Config;
use super::decoder::{Block, Decoder};
use crate::model::{Epilogue, Experts, Merge, Op, Prologue, Rows, Terms};
use crate::{Error, Program};

const MLP_NORM: &str = "post_attention_layernorm";

fn with_defaults(config: Config) -> Config {
    config.or(json!({ "num_key_value_heads": 32, "sliding_window": 4096, "max_window_layers": 28, "max_position_embeddings": 32_768 }))
}

fn slides(config: &Config) -> Result<bool, Error> {
    Ok(config.is_set("use_sliding_window")? && config.has("sliding_window"))
}

pub(super) fn qwen2(config: Config) -> Result<Program, Error> {
    // Its biases are there whatever this says.
    let config = with_defaults(config).with(json!({ "attention_bias": false }));
    dense(
        &config,
        Block {
            has_bias: true,
            ..Block::of(&config)?
        },
    )
}

pub(super) fn qwen3(config: Config) -> Result<Program, Error> {
    let config = with_defaults(config).or(json!({ "head_dim": 128 }));
    dense(
        &config,
        Block {
            norms_queries_and_keys: true,
            ..Block::of(&config)?
        },
    )
}

fn dense(config: &Config, block: Block) -> Result<Program, Error> {
    let mut decoder = Decoder::new(config, "hidden_act", false)?;
    let first_sliding = if slides(config)? {
        config.require("max_window_layers")?
    } else {
        usize::MAX
    };
    for window in config.windows(decoder.layer_count, |layer| layer >= first_sliding)? {
        decoder.attention(
            Block {
                window,
                ..block.clone()
            },
            Epilogue::Residual,
        );
        decoder.mlp(
            MLP_NORM,
            config.size("intermediate_size", None, 16)?,
            Epilogue::Residual,
        );
    }
    decoder.finish(config)
}

pub(super) fn qwen3_moe(config: Config) -> Result<Program, Error> {
    let config =
        with_defaults(config.or(json!({ "num_key_value_heads": 4, "num_experts_per_tok": 8 })));
    let mut decoder = Decoder::new(&config, "hidden_act", false)?;
    let window = slides(&config)?
        .then(|| config.size("sliding_window", None, 1))
        .transpose()?;
    let block = Block {
        window,
        norms_queries_and_keys: true,
        ..Block::of(&config)?
    };
    let count_key = if config.has("num_local_experts") {
        "num_local_experts"
    } else {
        "num_experts"
    };
    let (count, size) = decoder.route(
        &config,
        [count_key, "num_experts_per_tok"],
        config.is_set("norm_topk_prob")?,
    )?;
    let dense_layers: Vec<usize> = config.get("mlp_only_layers")?.unwrap_or_default();
    let period = config.size("decoder_sparse_step", Some(1), 1)?;
    let hidden = decoder.program.hidden_size;
    for layer in 0..decoder.layer_count {
        decoder.attention(block.clone(), Epilogue::Residual);
        if dense_layers.contains(&layer) || (layer + 1) % period != 0 {
            decoder.mlp(
                MLP_NORM,
                config.size("intermediate_size", None, 16)?,
                Epilogue::Residual,
            );
            continue;
        }
        let norm = decoder.norm(MLP_NORM);
        let router = decoder.plain(decoder.weight("mlp.gate"), count, hidden);
        decoder.linear(Prologue::Residual(Some(norm)), router, Epilogue::Branch);
        let modules = || (0..count).map(|expert| format!("mlp.experts.{expert}"));
        let up = modules()
            .map(|module| decoder.gate_and_up(&module, size))
            .collect();
        let down = modules()
            .map(|module| Rows::new([decoder.weight(&(module + ".down_proj"))], [hidden]))
            .collect();
        let up = decoder.matrix(up, hidden);
        let down = decoder.matrix(down, size);
        decoder.push(Op::Experts(Experts {
            norm,
            up,
            down,
            activation: decoder.activation,
            weights: None,
        }));
        decoder.push(Op::Merge(Merge {
            terms: Terms::Routed,
            norm: None,
            scale: None,
        }));
    }
    decoder.finish(&config)
}
