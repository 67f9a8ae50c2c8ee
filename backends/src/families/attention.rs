//! A decoder layer's self-attention, with the tensor names that transformers uses.

use super::config::Config;
use super::decoder::Scope;
use crate::Error;
use crate::model::*;

/// One layer's attention, as a family describes it.
#[derive(Clone)]
pub(crate) struct AttentionConfig {
    pub heads: HeadShape,
    pub window: AttentionWindow,
    pub scale: f32,
    pub rope: Rope,
    pub query_scaling: Option<QueryScaling>,
    /// One tensor, `qkv_proj`, holds all three projections.
    pub has_fused_qkv: bool,
    pub has_qkv_bias: bool,
    pub has_qk_norm: bool,
    pub has_sink_logits: bool,
    /// `q_proj` also gives a gate for the output, after each head's query.
    pub has_output_gate: bool,
    pub norms_values: bool,
    /// Values are projected with the keys' weights.
    pub keys_are_values: bool,
    /// The index of an earlier layer, whose KV cache this one reads.
    pub kv_source: Option<usize>,
    pub sees_block: bool,
    pub skips_first_key: bool,
}

impl AttentionConfig {
    /// Full attention with the usual scale.
    pub fn new(heads: HeadShape, rope: Rope) -> Self {
        Self {
            heads,
            window: AttentionWindow::Full,
            scale: 1.0 / (heads.dim as f32).sqrt(),
            rope,
            query_scaling: None,
            has_fused_qkv: false,
            has_qkv_bias: false,
            has_qk_norm: false,
            has_sink_logits: false,
            has_output_gate: false,
            norms_values: false,
            keys_are_values: false,
            kv_source: None,
            sees_block: false,
            skips_first_key: false,
        }
    }

    /// Full attention with the config's heads and RoPE.
    pub fn read(config: &Config) -> Result<Self, Error> {
        let heads = config.heads()?;
        let rope = config.rope(heads.dim, None)?;
        Ok(Self::new(heads, rope))
    }
}

impl Scope<'_> {
    /// `o_proj(attention(rope(q_proj(x)), rope(k_proj(x)), v_proj(x)))`
    pub fn self_attention(&mut self, config: &AttentionConfig, input: ValueId) -> ValueId {
        let layer = self.attention_layer(config);
        self.attend(layer, config, input)
    }

    /// The rows that project a layer's keys and values.
    pub fn kv_projections(&self, config: &AttentionConfig) -> Vec<MatrixPart> {
        projections(config)[1..]
            .iter()
            .map(|projection| self.projection(projection))
            .collect()
    }

    /// Stores the keys and values of a drafter's layer `target`, which begin at `first_column` of `qkv`.
    pub fn store_context(&mut self, target: LayerId, qkv: ValueId, first_column: usize) {
        let mut attention = self.program.attention(target);
        attention.heads.query = 0;
        let layer = self.program.layer(Layer::ContextKv {
            attention,
            target,
            first_column,
        });
        self.program.push(Op::QkNormRope { qkv, layer });
    }

    /// The operations of a layer that [`attention_layer`](Self::attention_layer) has declared.
    pub fn attend(&mut self, layer: LayerId, config: &AttentionConfig, input: ValueId) -> ValueId {
        let hidden_size = self.config.hidden_size;
        let projections = projections(config);
        let mut parts = match config.has_fused_qkv {
            true => vec![self.fused_qkv(&projections)],
            false => projections
                .iter()
                .map(|projection| self.projection(projection))
                .collect(),
        };
        if config.has_output_gate {
            let half = |first_run| {
                Some(HalfRows {
                    run: config.heads.dim,
                    first_run,
                })
            };
            parts[0].half = half(0);
            parts.push(MatrixPart {
                half: half(1),
                pairing: None,
                ..parts[0].clone()
            });
        }
        let weight = self.program.matrix(parts, hidden_size);

        let qkv = self.program.push(Op::Linear { input, weight });
        let queries = self.program.push(Op::QkNormRope { qkv, layer });
        let mut attended = self.program.push(Op::Attention { queries, layer });
        if config.has_output_gate {
            attended = self.program.push(Op::SigmoidGate(SigmoidGate {
                input: attended,
                gates: qkv,
                first_column: projections.iter().map(|projection| projection.width).sum(),
                is_per_column: true,
            }));
        }
        self.linear(
            "self_attn.o_proj",
            config.heads.query_width(),
            hidden_size,
            attended,
        )
    }

    fn projection(&self, projection: &Projection) -> MatrixPart {
        let name = self.weight_name(&format!("self_attn.{}_proj", projection.letter));
        MatrixPart {
            pairing: projection.pairing,
            ..MatrixPart::new([name], [projection.width])
        }
    }

    fn fused_qkv(&self, projections: &[Projection]) -> MatrixPart {
        let rows: usize = projections.iter().map(|projection| projection.width).sum();
        let rotated = projections
            .iter()
            .filter(|projection| projection.pairing.is_some());
        let end = rotated.map(|projection| projection.width).sum();
        MatrixPart {
            pairing: projections[0]
                .pairing
                .map(|pairing| Pairing { end, ..pairing }),
            ..MatrixPart::new([self.weight_name("self_attn.qkv_proj")], [rows])
        }
    }

    pub fn attention_layer(&mut self, config: &AttentionConfig) -> LayerId {
        let mut biases = Vec::new();
        let mut gains = Vec::new();
        for Projection {
            letter,
            width,
            pairing,
        } in projections(config)
        {
            let bias = VectorPart::new(
                self.tensor_name(&format!("self_attn.{letter}_proj.bias")),
                width,
            );
            biases.push(VectorPart {
                pairing,
                is_bias: true,
                ..bias
            });
            if pairing.is_some() {
                let gain = self.gain(&format!("self_attn.{letter}_norm"), config.heads.dim);
                gains.push(VectorPart { pairing, ..gain });
            }
        }
        let mut attention = Attention {
            heads: config.heads,
            window: config.window,
            scale: config.scale * config.rope.score_scale,
            rope: self.program.rope(&config.rope),
            query_scaling: config.query_scaling,
            bias: None,
            norm: None,
            sink_logits: None,
            norms_values: config.norms_values,
            sees_block: config.sees_block,
            skips_first_key: config.skips_first_key,
        };
        if config.has_qkv_bias {
            attention.bias = Some(self.program.vector(biases));
        }
        if config.has_sink_logits {
            let logits = VectorPart {
                scale: attention.scale.recip(),
                ..VectorPart::new(self.tensor_name("self_attn.sinks"), config.heads.query)
            };
            attention.sink_logits = Some(self.program.vector([logits]));
        }
        if config.has_qk_norm {
            attention.norm = Some(Norm {
                gain: self.program.vector(gains),
                eps: self.config.eps,
            });
        }
        self.program.layer(match config.kv_source {
            None => Layer::Attention(attention),
            Some(source) => Layer::SharedKvAttention {
                attention,
                source: LayerId(source),
            },
        })
    }
}

/// One of the projections that are stacked into a layer's QKV matrix.
#[derive(Clone, Copy)]
struct Projection {
    letter: char,
    width: usize,
    /// How its rows are reordered, if RoPE applies to it.
    pairing: Option<Pairing>,
}

fn projections(config: &AttentionConfig) -> Vec<Projection> {
    let heads = config.heads;
    let queries = Projection {
        letter: 'q',
        width: heads.query_width(),
        pairing: Some(Pairing {
            paired: config.rope.rotary_dim,
            ..Pairing::halves(heads.dim)
        }),
    };
    if config.kv_source.is_some() {
        return vec![queries];
    }
    let keys = Projection {
        letter: 'k',
        width: heads.kv_width(),
        ..queries
    };
    let values = Projection {
        letter: if config.keys_are_values { 'k' } else { 'v' },
        width: heads.kv_width(),
        pairing: None,
    };
    vec![queries, keys, values]
}
