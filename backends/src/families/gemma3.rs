//! Gemma 3: mostly sliding layers, with a norm before and after each block.

use serde_json::json;

use super::attention::AttentionConfig;
use super::config::Config;
use super::decoder::{Decoder, DecoderConfig};
use crate::Error;
use crate::model::{AttentionWindow, Program};

struct Gemma3Config {
    decoder: DecoderConfig,
    /// One for each layer.
    attentions: Vec<AttentionConfig>,
    intermediate_size: usize,
}

fn forward(config: &Gemma3Config) -> Result<Program, Error> {
    let mut model = Decoder::new(config.decoder);
    let mut x = model.embed_tokens((config.decoder.hidden_size as f32).sqrt());
    for (index, attention) in config.attentions.iter().enumerate() {
        let mut layer = model.layer(index);
        let h = layer.rms_norm("input_layernorm", x);
        let h = layer.self_attention(attention, h);
        let h = layer.rms_norm("post_attention_layernorm", h);
        x = layer.add(x, h);

        let h = layer.rms_norm("pre_feedforward_layernorm", x);
        let h = layer.mlp(config.intermediate_size, h);
        let h = layer.rms_norm("post_feedforward_layernorm", h);
        x = layer.add(x, h);
    }
    model.lm_head(x)
}

/// Gemma's configs leave out what has its default value. These are the defaults that Gemma 3 and 4 share.
pub(super) fn with_gemma_defaults(config: Config) -> Config {
    config.with_defaults(json!({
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
    let config = with_gemma_defaults(config).with_defaults(json!({
        "vocab_size": 262_208,
        "num_hidden_layers": 26,
        "sliding_window": 4096,
        "rope_theta": 1e6,
    }));
    config.expect("use_bidirectional_attention", false)?;
    config.expect_absent("attn_logit_softcapping")?;
    let decoder = DecoderConfig {
        gain_offset: 1.0,
        ..DecoderConfig::read(&config, "hidden_activation")?
    };
    let heads = config.heads()?;
    let period = config.size("sliding_window_pattern", Some(6), 1)?;
    // In the older spelling, `rope_theta` and `rope_scaling` apply to the full layers alone.
    let local_theta = config.positive("rope_local_base_freq", Some(1e4))?;
    let local = config
        .clone()
        .with_overrides(json!({ "rope_theta": local_theta, "rope_scaling": null }));
    let scale = config
        .positive("query_pre_attn_scalar", Some(256.0))?
        .powf(-0.5) as f32;
    let mut attentions = Vec::new();
    for window in config.windows(decoder.num_layers, |layer| (layer + 1) % period != 0)? {
        let rope = match window {
            AttentionWindow::Full => config.rope(heads.dim, Some(window))?,
            AttentionWindow::Sliding(_) => local.rope(heads.dim, Some(window))?,
        };
        attentions.push(AttentionConfig {
            window,
            scale,
            has_qk_norm: true,
            ..AttentionConfig::new(heads, rope)
        });
    }
    forward(&Gemma3Config {
        decoder,
        attentions,
        intermediate_size: config.intermediate_size()?,
    })
}
