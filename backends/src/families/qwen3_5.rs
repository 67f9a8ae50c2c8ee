//! The text model of Qwen3.5, 3.6 and 3.8, dense or with experts. Most layers have a gated delta net, and the others attention with
//! a gate on its output. For text, its multimodal RoPE is the ordinary one.

use serde_json::json;

use super::MTP_KEY;
use super::attention::AttentionConfig;
use super::config::{Config, refusal};
use super::decoder::{Decoder, DecoderConfig, MoeConfig, Scope};
use super::delta_net::DeltaNetConfig;
use super::drafters::mtp::finish_with_mtp;
use super::qwen::sparse_moe;
use crate::Error;
use crate::model::{Op, Program, ROW_MULTIPLE, SigmoidGate, ValueId, WIDTH_MULTIPLE};

struct Qwen35Config {
    decoder: DecoderConfig,
    attention: AttentionConfig,
    delta_net: DeltaNetConfig,
    /// One for each layer.
    mixers: Vec<Mixer>,
    feed_forward: FeedForward,
    drafts_with_mtp: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Mixer {
    DeltaNet,
    Attention,
}

#[derive(Clone, Copy)]
enum FeedForward {
    Dense { intermediate_size: usize },
    Sparse { moe: MoeConfig, shared_size: usize },
}

fn forward(config: &Qwen35Config) -> Result<Program, Error> {
    let mut model = Decoder::new(config.decoder);
    let mut x = model.embed_tokens(1.0);
    for (index, mixer) in config.mixers.iter().enumerate() {
        let mut layer = model.layer(index);
        let h = layer.rms_norm("input_layernorm", x);
        let h = match mixer {
            Mixer::DeltaNet => layer.delta_net(config.delta_net, h),
            Mixer::Attention => layer.self_attention(&config.attention, h),
        };
        x = layer.add(x, h);
        x = add_feed_forward(&mut layer, config.feed_forward, x);
    }
    match config.drafts_with_mtp {
        true => finish_with_mtp(model, x, &config.attention, |layer, x| {
            add_feed_forward(layer, config.feed_forward, x)
        }),
        false => model.lm_head(x),
    }
}

fn add_feed_forward(layer: &mut Scope<'_>, config: FeedForward, x: ValueId) -> ValueId {
    let h = layer.rms_norm("post_attention_layernorm", x);
    match config {
        FeedForward::Dense { intermediate_size } => {
            let h = layer.mlp(intermediate_size, h);
            layer.add(x, h)
        }
        FeedForward::Sparse { moe, shared_size } => {
            let routed = sparse_moe(layer, moe, h);
            let shared = shared_expert(layer, shared_size, h);
            let x = layer.add(x, shared);
            layer.add(x, routed)
        }
    }
}

/// The expert's gate is one number, so it can be applied before the last linear, which then adds to the residual stream itself.
fn shared_expert(layer: &mut Scope<'_>, size: usize, input: ValueId) -> ValueId {
    let hidden_size = layer.config.hidden_size;
    let weight = layer.matrix("mlp.shared_expert_gate", 1, hidden_size);
    layer.program.require_bits(weight, 8);
    let gates = layer.program.push(Op::Linear { input, weight });
    let gate_up = layer.gate_up("mlp.shared_expert", size);
    let input = layer.gated_projection(gate_up, input);
    let gated = layer.program.push(Op::SigmoidGate(SigmoidGate {
        input,
        gates,
        first_column: 0,
        is_per_column: false,
    }));
    layer.linear("mlp.shared_expert.down_proj", size, hidden_size, gated)
}

pub(super) fn dense(config: Config) -> Result<Program, Error> {
    forward(&read(config, |text| {
        Ok(FeedForward::Dense {
            intermediate_size: text.intermediate_size()?,
        })
    })?)
}

pub(super) fn moe(config: Config) -> Result<Program, Error> {
    forward(&read(config, |text| {
        text.expect("mlp_only_layers", Vec::<usize>::new())?;
        Ok(FeedForward::Sparse {
            moe: MoeConfig::read(
                text,
                "num_experts",
                "num_experts_per_tok",
                "moe_intermediate_size",
                true,
            )?,
            shared_size: text.size("shared_expert_intermediate_size", None, WIDTH_MULTIPLE)?,
        })
    })?)
}

fn read(
    config: Config,
    read_feed_forward: fn(&Config) -> Result<FeedForward, Error>,
) -> Result<Qwen35Config, Error> {
    let drafts_with_mtp = config.is_set(MTP_KEY)?;
    let is_quantized = config.has("quantization") || config.has("quantization_config");
    let text = match config.has("text_config") {
        true => config.text_model()?,
        false => config,
    };
    let text = text.with_defaults(json!({ "head_dim": 256, "partial_rotary_factor": 0.25, "max_position_embeddings": 32_768 }));
    text.expect("attn_output_gate", true)?;
    if drafts_with_mtp {
        text.expect("mtp_num_hidden_layers", 1)?;
        text.expect("mtp_use_dedicated_embeddings", false)?;
        text.size("hidden_size", None, ROW_MULTIPLE)?;
    }
    let decoder = DecoderConfig {
        gain_offset: 1.0,
        ..DecoderConfig::read(&text, "hidden_act")?
    };
    Ok(Qwen35Config {
        decoder,
        attention: AttentionConfig {
            has_qk_norm: true,
            has_output_gate: true,
            ..AttentionConfig::read(&text)?
        },
        delta_net: DeltaNetConfig::read(&text, is_quantized)?,
        mixers: read_mixers(&text, decoder.num_layers)?,
        feed_forward: read_feed_forward(&text)?,
        drafts_with_mtp,
    })
}

fn read_mixers(config: &Config, count: usize) -> Result<Vec<Mixer>, Error> {
    let types = config.layer_types(count)?;
    let interval = config.size("full_attention_interval", Some(4), 1)?;
    let mixer = |layer: usize| match types.as_ref().map(|types| types[layer].as_str()) {
        None if (layer + 1).is_multiple_of(interval) => Ok(Mixer::Attention),
        Some("full_attention") => Ok(Mixer::Attention),
        None | Some("linear_attention") => Ok(Mixer::DeltaNet),
        Some(other) => Err(refusal(
            "layer_types",
            format!("{other:?} is not implemented"),
        )),
    };
    let mixers = (0..count).map(mixer).collect::<Result<Vec<_>, _>>()?;
    match mixers.contains(&Mixer::Attention) {
        true => Ok(mixers),
        false => Err(refusal(
            "layer_types",
            "a model without full_attention is not implemented",
        )),
    }
}
