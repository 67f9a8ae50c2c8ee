//! Phi-3 and Phi-4: Llama with fused projections.

use serde_json::json;

use super::attention::AttentionConfig;
use super::config::{Config, refusal};
use super::decoder::{Decoder, DecoderConfig};
use crate::Error;
use crate::model::Program;

struct Phi3Config {
    decoder: DecoderConfig,
    attention: AttentionConfig,
    intermediate_size: usize,
}

fn forward(config: &Phi3Config) -> Result<Program, Error> {
    let mut model = Decoder::new(config.decoder);
    let mut x = model.embed_tokens(1.0);
    for index in 0..config.decoder.num_layers {
        let mut layer = model.layer(index);
        let h = layer.rms_norm("input_layernorm", x);
        let h = layer.self_attention(&config.attention, h);
        x = layer.add(x, h);

        let h = layer.rms_norm("post_attention_layernorm", x);
        let h = layer.fused_mlp(
            "mlp.gate_up_proj",
            "mlp.down_proj",
            config.intermediate_size,
            h,
        );
        x = layer.add(x, h);
    }
    model.lm_head(x)
}

pub(super) fn program(config: Config) -> Result<Program, Error> {
    let config =
        config.with_defaults(json!({ "max_position_embeddings": 4096, "rms_norm_eps": 1e-5 }));
    // Early configs call LongRoPE "su" or "yarn", so its factors are the surer sign.
    if config.rope_parameters(None)?.has("long_factor") {
        let cause = "LongRoPE is not implemented, as it changes all earlier keys when a history passes a length";
        return Err(refusal("rope_scaling", cause));
    }
    forward(&Phi3Config {
        decoder: DecoderConfig::read(&config, "hidden_act")?,
        attention: AttentionConfig {
            window: config.optional_window()?,
            has_fused_qkv: true,
            ..AttentionConfig::read(&config)?
        },
        intermediate_size: config.intermediate_size()?,
    })
}
