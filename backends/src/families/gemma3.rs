//! Gemma 3: mostly sliding layers, with a norm on either side of each block.

use serde_json::json;

use super::config::Config;
use super::decoder::{Block, Decoder};
use crate::model::Epilogue;
use crate::{Error, Program};

/// Gemma's configs leave out what has its default value. These are the ones that 3 and 4 share.
pub(super) fn with_defaults(config: Config) -> Config {
    config.or(json!({
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "hidden_activation": "gelu_pytorch_tanh",
        "max_position_embeddings": 131_072,
        "tie_word_embeddings": true,
    }))
}

pub(super) fn program(config: Config) -> Result<Program, Error> {
    let config = with_defaults(config).or(json!({ "vocab_size": 262_208, "num_hidden_layers": 26, "sliding_window": 4096, "rope_theta": 1e6 }));
    config.expect("use_bidirectional_attention", false)?;
    config.expect_absent("attn_logit_softcapping")?;
    let mut decoder = Decoder::new(&config, "hidden_activation", true)?;
    decoder.gain_offset = 1.0;
    let heads = config.heads()?;
    let period = config.size("sliding_window_pattern", Some(6), 1)?;
    // In the older spelling, `rope_theta` and `rope_scaling` are the full layers' alone.
    let local_theta = config.positive("rope_local_base_freq", Some(1e4))?;
    let local = config
        .clone()
        .with(json!({ "rope_theta": local_theta, "rope_scaling": null }));
    let scale = config
        .positive("query_pre_attn_scalar", Some(256.0))?
        .powf(-0.5) as f32;
    for window in config.windows(decoder.layer_count, |layer| (layer + 1) % period != 0)? {
        let rope = if window.is_some() { &local } else { &config }
            .rope(heads.dim, Some(window.is_some()))?;
        decoder.attention(
            Block {
                window,
                scale,
                norms_queries_and_keys: true,
                ..Block::new(heads, rope)
            },
            Epilogue::Branch,
        );
        decoder.merge_branch("post_attention_layernorm", None);
        decoder.mlp(
            "pre_feedforward_layernorm",
            config.size("intermediate_size", None, 16)?,
            Epilogue::Branch,
        );
        decoder.merge_branch("post_feedforward_layernorm", None);
    }
    decoder.finish(&config)
}
