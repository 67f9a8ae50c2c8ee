//! Granite 3 and 4: Llama with four scalar multipliers, and with a dense MLP, experts, or both.
//!
//! Granite adds `residual_multiplier * h` to the residual stream. Here the stream is kept divided by that multiplier, so
//! the adds are plain ones. Only norms read the stream, and they give the same result once their epsilon is scaled too.

use serde_json::json;

use super::attention::AttentionConfig;
use super::config::{Config, refusal};
use super::decoder::{Decoder, DecoderConfig, MoeConfig, Scope};
use crate::Error;
use crate::model::{Op, Program, Rope, ValueId, WIDTH_MULTIPLE};

struct GraniteConfig {
    decoder: DecoderConfig,
    embedding_scale: f32,
    attention: AttentionConfig,
    feed_forward: FeedForward,
}

#[derive(Clone, Copy)]
enum FeedForward {
    Dense {
        intermediate_size: usize,
    },
    Sparse(MoeConfig),
    /// Granite 4 has an MLP that all tokens share, beside any experts.
    Shared {
        intermediate_size: usize,
        moe: Option<MoeConfig>,
    },
}

fn forward(config: &GraniteConfig) -> Result<Program, Error> {
    let mut model = Decoder::new(config.decoder);
    let mut x = model.embed_tokens(config.embedding_scale);
    for index in 0..config.decoder.num_layers {
        let mut layer = model.layer(index);
        let h = layer.rms_norm("input_layernorm", x);
        let h = layer.self_attention(&config.attention, h);
        x = layer.add(x, h);

        let h = layer.rms_norm("post_attention_layernorm", x);
        let terms = match config.feed_forward {
            FeedForward::Dense { intermediate_size } => vec![layer.mlp(intermediate_size, h)],
            FeedForward::Sparse(moe) => vec![experts(&mut layer, moe, h)],
            FeedForward::Shared {
                intermediate_size,
                moe,
            } => {
                let routed = moe.map(|moe| experts(&mut layer, moe, h));
                let shared = layer.fused_mlp(
                    "shared_mlp.input_linear",
                    "shared_mlp.output_linear",
                    intermediate_size,
                    h,
                );
                [shared].into_iter().chain(routed).collect()
            }
        };
        for term in terms {
            x = layer.add(x, term);
        }
    }
    model.lm_head(x)
}

fn experts(layer: &mut Scope<'_>, config: MoeConfig, input: ValueId) -> ValueId {
    let scores = layer.router("block_sparse_moe.router.layer", config.routing, input);
    let moe = layer.stacked_experts(
        "block_sparse_moe.input_linear.weight",
        "block_sparse_moe.output_linear.weight",
        config,
    );
    let moe = layer.program.moe(moe);
    let routes = layer.program.push(Op::Route { scores, moe });
    layer.program.push(Op::Experts { input, routes, moe })
}

pub(super) fn dense(config: Config) -> Result<Program, Error> {
    let intermediate_size = config.intermediate_size()?;
    forward(&read(&config, FeedForward::Dense { intermediate_size })?)
}

pub(super) fn moe(config: Config) -> Result<Program, Error> {
    forward(&read(&config, FeedForward::Sparse(read_moe(&config)?))?)
}

pub(super) fn hybrid(config: Config) -> Result<Program, Error> {
    let layer_types: Vec<String> = config.require("layer_types")?;
    let is_attention = |kind: &&String| ["attention", "full_attention"].contains(&kind.as_str());
    if let Some(kind) = layer_types.iter().find(|kind| !is_attention(kind)) {
        let cause = format!(
            "{kind:?} layers are not implemented; Granite 4's models without an \"h\" in their names have none"
        );
        return Err(refusal("layer_types", cause));
    }
    let feed_forward = FeedForward::Shared {
        intermediate_size: config.size("shared_intermediate_size", Some(1024), WIDTH_MULTIPLE)?,
        moe: match config.get::<usize>("num_local_experts")? {
            Some(0) => None,
            _ => Some(read_moe(&config)?),
        },
    };
    let mut granite = read(&config, feed_forward)?;
    if config.get::<String>("position_embedding_type")?.as_deref() != Some("rope") {
        granite.attention.rope = Rope::none(granite.attention.heads.dim);
    }
    forward(&granite)
}

fn read_moe(config: &Config) -> Result<MoeConfig, Error> {
    let config = config
        .clone()
        .with_defaults(json!({ "num_local_experts": 8, "num_experts_per_tok": 2 }));
    MoeConfig::read(
        &config,
        "num_local_experts",
        "num_experts_per_tok",
        "intermediate_size",
        true,
    )
}

fn read(config: &Config, feed_forward: FeedForward) -> Result<GraniteConfig, Error> {
    let multiplier = |key| config.positive(key, Some(1.0)).map(|value| value as f32);
    let residual = multiplier("residual_multiplier")?;
    let mut decoder = DecoderConfig::read(config, "hidden_act")?;
    decoder.eps /= residual * residual;
    decoder.logit_scale = 1.0 / multiplier("logits_scaling")?;
    Ok(GraniteConfig {
        decoder,
        embedding_scale: multiplier("embedding_multiplier")? / residual,
        attention: AttentionConfig {
            scale: multiplier("attention_multiplier")?,
            ..AttentionConfig::read(config)?
        },
        feed_forward,
    })
}
