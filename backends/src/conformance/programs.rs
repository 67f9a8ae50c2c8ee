//! Small programs that between them reach every edge of every kernel.

use serde_json::{Value, json};

use super::OPTIONS;
use crate::families::attention::AttentionConfig;
use crate::families::decoder::DecoderConfig;
use crate::families::llama::{self, LlamaConfig, LlamaLayerConfig};
use crate::families::{Config, program};
use crate::model::{
    AffineQuant, Fp8Scales, HeadShape, Levels, QueryScaling, Rope, ScalePrecision, WeightFormat,
};
use crate::{AttentionWindow, KvDtype, Program, Weights};

fn config(values: Value) -> Config {
    Config::new(Default::default())
        .with_overrides(json!({ "max_position_embeddings": OPTIONS.max_context }))
        .with_overrides(values)
}

/// With random gains, Gemma 4's scale of 1 gives scores so large that rounding picks the key.
fn with_mild_scores(mut program: Program) -> Program {
    for layer in &mut program.layers {
        let attention = layer.attention_mut();
        attention.scale = 2.0 / (attention.heads.dim as f32).sqrt();
    }
    program
}

/// Layers that differ in every way they can, with sizes that end in the middle of tiles.
pub(crate) fn mixed_program() -> Program {
    mixed(6401, [560; 4])
}

/// The same layers, with fewer tiles in each matrix.
pub(super) fn slim_mixed_program() -> Program {
    mixed(401, [48, 272, 48, 48])
}

fn mixed(vocab_size: usize, mlp_widths: [usize; 4]) -> Program {
    let config = config(
        json!({ "vocab_size": vocab_size, "hidden_size": 48, "num_hidden_layers": 4, "rms_norm_eps": 1e-5 }),
    );
    let attentions = [
        (18, 1, 16, AttentionWindow::last(70), 1e4),
        (6, 2, 64, AttentionWindow::Full, 1e5),
        (1, 1, 128, AttentionWindow::Full, 1e6),
        (2, 2, 64, AttentionWindow::last(300), 1e5),
    ];
    let mut layers = Vec::new();
    for ((query, kv, dim, window, theta), intermediate_size) in
        attentions.into_iter().zip(mlp_widths)
    {
        let mut attention =
            AttentionConfig::new(HeadShape { query, kv, dim }, Rope::new(dim, theta));
        attention.window = window;
        attention.scale *= 3.0;
        layers.push(LlamaLayerConfig {
            attention,
            intermediate_size,
        });
    }
    let decoder = DecoderConfig::read(&config, "hidden_act").unwrap();
    llama::forward(&LlamaConfig { decoder, layers }).unwrap()
}

/// One layer as wide as a real model's, for which CUDA has tiles of their own.
#[cfg(feature = "cuda")]
pub(crate) fn wide_programs() -> [Program; 4] {
    let llama = config(json!({
        "model_type": "llama", "vocab_size": 6401, "hidden_size": 4096, "intermediate_size": 4160, "num_hidden_layers": 1,
        "num_attention_heads": 32, "num_key_value_heads": 8,
    }));
    [Weights::Auto, Weights::Int8, Weights::Int4, Weights::Fp8].map(|weights| {
        let mut program = program(llama.clone()).unwrap();
        program.quantize_weights(weights);
        program
    })
}

/// The tall matrices and long rows of [`wide_programs`], but never both in one matrix.
#[cfg(feature = "cuda")]
pub(super) fn slim_wide_program() -> Program {
    let llama = config(json!({
        "model_type": "llama", "vocab_size": 6401, "hidden_size": 64, "intermediate_size": 3200, "num_hidden_layers": 1,
        "num_attention_heads": 1,
    }));
    program(llama).unwrap()
}

/// Every other operation and each KV policy, with heads of every build and layers that span groups.
pub(crate) fn varied_programs() -> [(String, Program); 4] {
    let gemma = json!({
        "model_type": "gemma4_text", "vocab_size": 301, "hidden_size": 64, "intermediate_size": 48,
        "num_hidden_layers": 3, "layer_types": ["sliding_attention", "full_attention", "full_attention"],
        "num_attention_heads": 4, "num_key_value_heads": 4, "num_global_key_value_heads": 1,
        "sliding_window": 90, "attention_k_eq_v": true, "num_kv_shared_layers": 1, "final_logit_softcapping": 4.0,
        "hidden_size_per_layer_input": 16, "vocab_size_per_layer_input": 301, "tie_word_embeddings": false,
        "enable_moe_block": true, "num_experts": 5, "top_k_experts": 3, "moe_intermediate_size": 32,
    });
    let qwen_moe = json!({
        "model_type": "qwen3_moe", "vocab_size": 301, "hidden_size": 64, "num_hidden_layers": 2,
        "num_attention_heads": 6, "num_key_value_heads": 2, "head_dim": 64,
        "num_experts": 70, "num_experts_per_tok": 8, "moe_intermediate_size": 32,
    });
    let qwen = json!({
        "model_type": "qwen2", "vocab_size": 301, "hidden_size": 48, "intermediate_size": 32, "num_hidden_layers": 2,
        "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 128,
        "use_sliding_window": true, "sliding_window": 300, "max_window_layers": 1,
    });
    let varied = |(values, dtype, window): (&Value, KvDtype, Option<&str>)| {
        let mut program = program(config(values.clone())).unwrap();
        program
            .set_kv_policy(dtype, window.map(|window| window.parse().unwrap()))
            .unwrap();
        if values["model_type"] == "qwen2" {
            program.layers[0].attention_mut().query_scaling = Some(QueryScaling {
                beta: 0.3,
                period: 20,
            });
        }
        (
            format!("{} in {dtype} with {window:?}", values["model_type"]),
            with_mild_scores(program),
        )
    };
    let cases = [
        (&gemma, KvDtype::Bf16, Some("4+64")),
        (&gemma, KvDtype::Int4, None),
        (&qwen_moe, KvDtype::Int8, None),
        (&qwen, KvDtype::Int8, Some("16+270")),
    ];
    cases.map(varied)
}

/// Delta nets that forget slowly: small heads of two sizes with their gates apart and beside experts, and heads of the published size.
pub(crate) fn recurrent_programs() -> [(String, Program); 2] {
    let small = json!({
        "model_type": "qwen3_5_moe_text", "num_hidden_layers": 2, "full_attention_interval": 2, "head_dim": 16,
        "linear_num_key_heads": 1, "linear_num_value_heads": 3, "linear_key_head_dim": 64, "linear_value_head_dim": 32,
        "num_experts": 5, "num_experts_per_tok": 3, "moe_intermediate_size": 32, "shared_expert_intermediate_size": 48,
        "quantization_config": { "quant_method": "fp8" },
    });
    let large = json!({
        "model_type": "qwen3_5_text", "num_hidden_layers": 3, "full_attention_interval": 3, "intermediate_size": 48,
        "linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 128, "linear_value_head_dim": 128,
    });
    [small, large].map(|values| {
        let name = values["model_type"].to_string();
        let common = json!({ "vocab_size": 301, "hidden_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1 });
        let mut program = program(config(common).with_overrides(values)).unwrap();
        for part in program.vectors.iter_mut().flatten().filter(|part| part.is_logarithmic) {
            part.scale *= 0.02;
        }
        (name, program)
    })
}

/// A model that drafts with a layer of its own, which only needs its kernels built.
#[cfg(feature = "cuda")]
pub(crate) fn mtp_program() -> Program {
    let values = json!({
        "model_type": "qwen3_5_text", "vocab_size": 301, "hidden_size": 64, "intermediate_size": 48, "num_hidden_layers": 1,
        "full_attention_interval": 1, "num_attention_heads": 2, "num_key_value_heads": 1, "linear_num_key_heads": 1,
        "linear_num_value_heads": 1, "linear_key_head_dim": 32, "linear_value_head_dim": 32,
    });
    crate::families::program_with(config(values), crate::families::Mtp::Drafts).unwrap()
}

/// Sink logits and every bias, with experts in MXFP4 and in bf16 whose activation is often clamped.
pub(crate) fn gpt_oss_programs() -> [(String, Program); 2] {
    let values = json!({
        "model_type": "gpt_oss", "vocab_size": 301, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2,
        "num_attention_heads": 6, "num_key_value_heads": 1, "sliding_window": 20, "num_local_experts": 5, "num_experts_per_tok": 3,
        "swiglu_limit": 0.8,
    });
    [json!({ "quant_method": "mxfp4" }), Value::Null].map(|quantization| {
        let name = format!("gpt_oss with {quantization}");
        let mut program = program(
            config(values.clone()).with_overrides(json!({ "quantization_config": quantization })),
        )
        .unwrap();
        for part in program
            .vectors
            .iter_mut()
            .flatten()
            .filter(|part| part.name.ends_with("sinks"))
        {
            part.scale *= 4.0;
        }
        (name, program)
    })
}

/// Each weight format in each kind of matrix, with rows that end inside a kernel's first chunk of columns, and rows longer than it holds at once.
pub(crate) fn quantized_programs() -> Vec<(String, Program)> {
    let llama = json!({
        "model_type": "llama", "vocab_size": 6401, "hidden_size": 64, "intermediate_size": 2368, "num_hidden_layers": 1,
        "num_attention_heads": 3, "num_key_value_heads": 1, "head_dim": 32, "tie_word_embeddings": true,
    });
    let gemma = json!({
        "model_type": "gemma4_text", "vocab_size": 301, "hidden_size": 64, "intermediate_size": 48, "num_hidden_layers": 2,
        "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 64, "global_head_dim": 64, "sliding_window": 90,
        "hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": 301,
        "enable_moe_block": true, "num_experts": 5, "top_k_experts": 3, "moe_intermediate_size": 32,
    });
    let [llama, gemma] =
        [llama, gemma].map(|values| with_mild_scores(program(config(values)).unwrap()));
    [
        with_gguf_formats(&llama, 0),
        with_gguf_formats(&gemma, 1),
        quantized(&llama, Weights::Int4, false),
        quantized(&llama, Weights::Int8, true),
        quantized(&llama, Weights::Fp8, true),
        quantized(&gemma, Weights::Int4, true),
        quantized(&gemma, Weights::Int8, false),
        quantized(&gemma, Weights::Fp8, false),
    ]
    .into()
}

/// Gives the matrices in turn the formats that only GGUF files have, from the `first`th on.
fn with_gguf_formats(program: &Program, first: usize) -> (String, Program) {
    let formats = [
        (6, 16, Levels::Symmetric),
        (5, 32, Levels::Symmetric),
        (4, 32, Levels::Nonlinear),
        (8, 32, Levels::Symmetric),
        (5, 32, Levels::Asymmetric),
        (4, 32, Levels::Symmetric),
    ];
    let formats = formats.map(|(bits, group_size, levels)| AffineQuant {
        bits,
        group_size,
        scales: ScalePrecision::F16,
        levels,
    });
    let mut turns = formats.into_iter().cycle().skip(first);
    let mut program = program.clone();
    for matrix in program
        .matrices
        .iter_mut()
        .filter(|matrix| matrix.cols.is_multiple_of(32))
    {
        let fitting = turns.find(|quant| matrix.cols.is_multiple_of(quant.scale_span()));
        matrix.format = WeightFormat::Affine(fitting.expect("the turns have no end"));
    }
    (
        format!("GGUF's formats, {} layers", program.layers.len()),
        program,
    )
}

/// With `fine_scales`, the scales are those that only checkpoints have: in f16, or for each block.
fn quantized(program: &Program, weights: Weights, fine_scales: bool) -> (String, Program) {
    let mut program = program.clone();
    program.quantize_weights(weights);
    for matrix in &mut program.matrices {
        match &mut matrix.format {
            WeightFormat::Affine(quant) if fine_scales => quant.scales = ScalePrecision::F16,
            WeightFormat::Fp8(scales) if fine_scales => *scales = Fp8Scales::Block,
            _ => {}
        }
    }
    (
        format!("{weights} weights, {} layers", program.layers.len()),
        program,
    )
}
