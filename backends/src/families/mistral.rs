//! Mistral and Ministral, which are Llama with sliding windows, and Ministral 3, whose queries grow with their position.

use serde_json::json;

use super::attention::AttentionConfig;
use super::config::{Config, refusal};
use super::llama::{self, LlamaConfig};
use crate::Error;
use crate::model::{Program, QueryScaling};

/// `mistral` and `ministral` differ only in that the second lists which layers slide.
pub(super) fn mistral(config: Config) -> Result<Program, Error> {
    let config = config.with_defaults(json!({
        "sliding_window": 4096,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131_072,
    }));
    let windows = config.windows(config.num_layers()?, |_| config.has("sliding_window"))?;
    llama::forward(&LlamaConfig::read(
        &config,
        &AttentionConfig::read(&config)?,
        windows,
    )?)
}

pub(super) fn ministral3(config: Config) -> Result<Program, Error> {
    let config = config.with_defaults(json!({
        "num_key_value_heads": 8,
        "head_dim": 128,
        "max_position_embeddings": 262_144,
        "rms_norm_eps": 1e-5,
    }));
    let rope = config.rope_parameters(None)?;
    let query_scaling = QueryScaling {
        beta: rope.require("llama_4_scaling_beta")?,
        period: rope.size("original_max_position_embeddings", None, 1)?,
    };
    let attention = AttentionConfig {
        query_scaling: Some(query_scaling).filter(|scaling| scaling.beta != 0.0),
        ..AttentionConfig::read(&config)?
    };
    let windows = vec![config.optional_window()?; config.num_layers()?];
    llama::forward(&LlamaConfig::read(&config, &attention, windows)?)
}

/// Mistral Small 3.1 and later, which have one of the two above beside a vision tower.
pub(super) fn mistral3(config: Config) -> Result<Program, Error> {
    let text = config
        .with_defaults(json!({ "tie_word_embeddings": true }))
        .text_model()?;
    match text.get::<String>("model_type")?.as_deref() {
        None | Some("mistral" | "ministral") => mistral(text),
        Some("ministral3") => ministral3(text),
        Some(other) => Err(refusal(
            "text_config",
            format!("its model_type {other:?} is not implemented"),
        )),
    }
}
