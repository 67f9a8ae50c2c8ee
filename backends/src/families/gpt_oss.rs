//! OpenAI's gpt-oss: attention with learned sinks, which slides in every second layer, and experts with biases and a clamped SwiGLU.

use serde_json::json;

use super::attention::AttentionConfig;
use super::config::Config;
use super::decoder::{Decoder, DecoderConfig, MoeConfig, Scope};
use crate::Error;
use crate::model::*;

struct GptOssConfig {
    decoder: DecoderConfig,
    attention: AttentionConfig,
    /// One for each layer.
    windows: Vec<AttentionWindow>,
    moe: MoeConfig,
    swiglu_limit: f32,
}

fn forward(config: &GptOssConfig) -> Result<Program, Error> {
    let mut model = Decoder::new(config.decoder);
    let mut x = model.embed_tokens(1.0);
    for (index, &window) in config.windows.iter().enumerate() {
        let mut layer = model.layer(index);
        let attention = AttentionConfig {
            window,
            ..config.attention.clone()
        };
        let h = layer.rms_norm("input_layernorm", x);
        let h = layer.self_attention(&attention, h);
        let bias = layer.bias("self_attn.o_proj.bias", &[config.decoder.hidden_size]);
        let h = layer.program.push(Op::AddBias { input: h, bias });
        x = layer.add(x, h);

        let h = layer.rms_norm("post_attention_layernorm", x);
        let h = experts(&mut layer, config, h);
        x = layer.add(x, h);
    }
    model.lm_head(x)
}

/// The checkpoint already has each gate's row beside its up projection's.
fn experts(layer: &mut Scope<'_>, config: &GptOssConfig, input: ValueId) -> ValueId {
    let MoeConfig {
        routing,
        intermediate_size,
    } = config.moe;
    let hidden_size = config.decoder.hidden_size;
    let gate_up_rows = [routing.num_experts, 2 * intermediate_size];
    let down_rows = [routing.num_experts, hidden_size];
    let scores = layer.router("mlp.router", routing, input);
    let gate_up = MatrixPart::new(
        [layer.tensor_name("mlp.experts.gate_up_proj")],
        gate_up_rows,
    );
    let down = MatrixPart::new([layer.tensor_name("mlp.experts.down_proj")], down_rows);
    let moe = Moe {
        routing,
        gate_up: layer.program.matrix(vec![gate_up], hidden_size),
        down: layer.program.matrix(vec![down], intermediate_size),
        activation: Activation::QuickGelu,
        expert_scales: None,
        biases: Some(MoeBiases {
            router: layer.bias("mlp.router.bias", &[routing.num_experts]),
            gate_up: layer.bias("mlp.experts.gate_up_proj_bias", &gate_up_rows),
            down: layer.bias("mlp.experts.down_proj_bias", &down_rows),
            limit: config.swiglu_limit,
        }),
    };
    let moe = layer.program.moe(moe);
    let routes = layer.program.push(Op::Route { scores, moe });
    layer.program.push(Op::Experts { input, routes, moe })
}

pub(super) fn program(config: Config) -> Result<Program, Error> {
    let is_mxfp4 = super::quantization(&config)?.is_mxfp4;
    let mut program = forward(&read(config)?)?;
    // Files tell their own formats. This one is for random weights.
    for moe in program.moes.iter().filter(|_| is_mxfp4) {
        for id in [moe.gate_up, moe.down] {
            let matrix = &mut program.matrices[id.0];
            if matrix.cols.is_multiple_of(AffineQuant::MXFP4.scale_span()) {
                matrix.format = WeightFormat::Affine(AffineQuant::MXFP4);
            }
        }
    }
    Ok(program)
}

fn read(config: Config) -> Result<GptOssConfig, Error> {
    config.expect("attention_bias", true)?;
    config.expect("swiglu_alpha", QUICK_GELU_FACTOR)?;
    let config = config.with_overrides(json!({ "attention_bias": false })).with_defaults(json!({
        "head_dim": 64, "num_key_value_heads": 8, "sliding_window": 128, "rms_norm_eps": 1e-5, "rope_theta": 150_000,
        "max_position_embeddings": 131_072,
    }));
    let decoder = DecoderConfig::read(&config, "hidden_act")?;
    Ok(GptOssConfig {
        decoder,
        attention: AttentionConfig {
            has_qkv_bias: true,
            has_sink_logits: true,
            ..AttentionConfig::read(&config)?
        },
        windows: config.windows(decoder.num_layers, |layer| layer.is_multiple_of(2))?,
        moe: MoeConfig::read(
            &config,
            "num_local_experts",
            "num_experts_per_tok",
            "intermediate_size",
            true,
        )?,
        swiglu_limit: config.positive("swiglu_limit", Some(7.0))? as f32,
    })
}
