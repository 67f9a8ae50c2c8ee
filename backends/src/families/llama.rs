//! Llama 2 and 3 and SmolLM2, and Mistral, whose layers may all slide.

use serde_json::json;

use super::config::Config;
use super::decoder::{Block, Decoder};
use crate::model::Epilogue;
use crate::{Error, Program};

pub(super) fn llama(config: Config) -> Result<Program, Error> {
    program(&config, None)
}

pub(super) fn mistral(config: Config) -> Result<Program, Error> {
    let config = config.or(json!({ "sliding_window": 4096, "num_key_value_heads": 8, "max_position_embeddings": 131_072 }));
    config.expect_absent("layer_types")?;
    let window = config
        .has("sliding_window")
        .then(|| config.size("sliding_window", None, 1));
    program(&config, window.transpose()?)
}

fn program(config: &Config, window: Option<usize>) -> Result<Program, Error> {
    config.expect("rope_interleaved", false)?;
    let mut decoder = Decoder::new(config, "hidden_act", false)?;
    let block = Block {
        window,
        ..Block::of(config)?
    };
    let size = config.size("intermediate_size", None, 16)?;
    for _ in 0..decoder.layer_count {
        decoder.attention(block.clone(), Epilogue::Residual);
        decoder.mlp("post_attention_layernorm", size, Epilogue::Residual);
    }
    decoder.finish(config)
}
