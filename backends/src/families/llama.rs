//! Llama 2 and 3, SmolLM2, and other checkpoints of `model_type` "llama".

use super::config::{Config, refusal};
use crate::model::{
    Attention, Epilogue, Heads, Linear, Matrix, MatrixId, Norm, Op, Prologue, Rope, Rows,
};
use crate::{Error, KvLayout, Program};

const MAX_LAYERS: usize = 1024;
const MAX_HEAD_DIM: usize = 256;

/// The sizes that the forward pass is built from.
pub(crate) struct Shape {
    pub vocab_size: usize,
    pub max_context: usize,
    pub hidden_size: usize,
    pub gated_size: usize,
    pub eps: f32,
    pub tied: bool,
    pub ropes: Vec<Rope>,
    pub layers: Vec<Attention>,
}

pub(super) fn program(config: &Config) -> Result<Program, Error> {
    config.expect("hidden_act", "silu".to_owned())?;
    config.expect("attention_bias", false)?;
    config.expect("mlp_bias", false)?;
    config.expect("rope_interleaved", false)?;

    let hidden_size = config.size("hidden_size", None, 16)?;
    let query = config.size("num_attention_heads", None, 1)?;
    let heads = Heads {
        query,
        kv: config.size("num_key_value_heads", Some(query), 1)?,
        dim: config.size("head_dim", Some(hidden_size / query), 16)?,
    };
    if !query.is_multiple_of(heads.kv) {
        let cause = format!("{} does not divide the {query} attention heads", heads.kv);
        return Err(refusal("num_key_value_heads", cause));
    }
    let layer_count = config.size("num_hidden_layers", None, 1)?;
    for (key, got, limit) in [
        ("head_dim", heads.dim, MAX_HEAD_DIM),
        ("num_hidden_layers", layer_count, MAX_LAYERS),
        ("num_attention_heads", query, MAX_LAYERS),
    ] {
        if got > limit {
            return Err(refusal(key, format!("{got} is above the limit of {limit}")));
        }
    }
    let layer = Attention {
        heads,
        window: None,
        scale: 1.0 / (heads.dim as f32).sqrt(),
        rope: 0,
    };
    let shape = Shape {
        vocab_size: config.size("vocab_size", None, 1)?,
        max_context: config.size("max_position_embeddings", Some(2048), 1)?,
        hidden_size,
        gated_size: config.size("intermediate_size", None, 16)?,
        eps: config.positive("rms_norm_eps", Some(1e-6))? as f32,
        tied: config.get("tie_word_embeddings")?.unwrap_or(false),
        ropes: vec![config.rope(heads.dim)?],
        layers: vec![layer; layer_count],
    };
    Ok(shape.forward_pass())
}

impl Shape {
    pub fn forward_pass(self) -> Program {
        let hidden = self.hidden_size;
        let (mut matrices, mut gains) = (Vec::new(), Vec::new());
        let mut matrix = |cols, parts| {
            matrices.push(Matrix { cols, parts });
            MatrixId(matrices.len() - 1)
        };
        let mut normed = |name: String| {
            gains.push(name);
            let (gain, eps) = (gains.len() - 1, self.eps);
            Prologue::Normed(Norm { gain, eps })
        };
        let plain = |name: String, rows| Rows::Plain { name, rows };
        let linear = |prologue, weight, epilogue| {
            Op::Linear(Linear {
                prologue,
                weight,
                epilogue,
            })
        };

        let vocab = |name: &str| vec![plain(name.into(), self.vocab_size)];
        let embedding = matrix(hidden, vocab("model.embed_tokens.weight"));
        let mut ops = vec![Op::Embed(embedding)];
        for (layer, Attention { heads, .. }) in self.layers.iter().enumerate() {
            let name = |part: &str| format!("model.layers.{layer}.{part}.weight");
            let rotary = |name, rows| Rows::Rotary {
                name,
                rows,
                head_dim: heads.dim,
            };
            let qkv = vec![
                rotary(name("self_attn.q_proj"), heads.query_width()),
                rotary(name("self_attn.k_proj"), heads.kv_width()),
                plain(name("self_attn.v_proj"), heads.kv_width()),
            ];
            let qkv = matrix(hidden, qkv);
            let out = matrix(
                heads.query_width(),
                vec![plain(name("self_attn.o_proj"), hidden)],
            );
            let names = [name("mlp.gate_proj"), name("mlp.up_proj")];
            let up = matrix(
                hidden,
                vec![Rows::Zipped {
                    names,
                    rows: self.gated_size,
                }],
            );
            let down = matrix(self.gated_size, vec![plain(name("mlp.down_proj"), hidden)]);
            ops.extend([
                linear(
                    normed(name("input_layernorm")),
                    qkv,
                    Epilogue::Qkv { layer },
                ),
                Op::Attention { layer },
                linear(Prologue::Attended, out, Epilogue::Residual),
                linear(
                    normed(name("post_attention_layernorm")),
                    up,
                    Epilogue::SiluGate,
                ),
                linear(Prologue::Gated, down, Epilogue::Residual),
            ]);
        }
        let head = if self.tied {
            embedding
        } else {
            matrix(hidden, vocab("lm_head.weight"))
        };
        ops.push(linear(
            normed("model.norm.weight".into()),
            head,
            Epilogue::Logits,
        ));

        Program {
            vocab_size: self.vocab_size,
            max_context: self.max_context,
            hidden_size: hidden,
            matrices,
            gains,
            ropes: self.ropes,
            kv: KvLayout::new(&self.layers),
            layers: self.layers,
            ops,
        }
    }
}
