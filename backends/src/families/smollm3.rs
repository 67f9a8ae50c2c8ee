//! SmolLM3: Llama, with no RoPE in every fourth layer.

use serde_json::json;

use super::attention::AttentionConfig;
use super::config::{Config, refusal};
use super::llama::{self, LlamaConfig};
use crate::Error;
use crate::model::{Program, Rope};

pub(super) fn program(config: Config) -> Result<Program, Error> {
    let config = config.with_defaults(json!({
        "num_key_value_heads": 4,
        "max_position_embeddings": 32_768,
        "rope_theta": 2e6,
        "tie_word_embeddings": true,
    }));
    let num_layers = config.num_layers()?;
    let interval = config.size("no_rope_layer_interval", Some(4), 1)?;
    // Despite the key's name, a 1 marks a layer that has RoPE.
    let has_rope: Vec<bool> = match config.get::<Vec<u8>>("no_rope_layers")? {
        Some(flags) => flags.into_iter().map(|flag| flag != 0).collect(),
        None => (1..=num_layers)
            .map(|number| number % interval != 0)
            .collect(),
    };
    if has_rope.len() < num_layers {
        return Err(refusal(
            "no_rope_layers",
            format!("it does not have {num_layers} entries"),
        ));
    }
    let may_slide = config.uses_sliding_window()?;
    let windows = config.windows(num_layers, |layer| may_slide && !has_rope[layer])?;
    let mut model = LlamaConfig::read(&config, &AttentionConfig::read(&config)?, windows)?;
    for (layer, has_rope) in model.layers.iter_mut().zip(has_rope) {
        if !has_rope {
            layer.attention.rope = Rope::none(layer.attention.heads.dim);
        }
    }
    llama::forward(&model)
}
