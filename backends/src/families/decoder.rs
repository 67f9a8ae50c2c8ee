//! Builds a decoder's program block by block, with the tensor names that transformers uses.

use super::config::{Config, refusal};
use crate::model::*;
use crate::{Error, KvLayout, Program};

const MAX_LAYERS: usize = 1024;
const MAX_EXPERTS: usize = 256;
const MAX_CHOSEN: usize = 32;

/// One layer's attention, as a family describes it.
#[derive(Clone)]
pub(crate) struct Block {
    pub heads: Heads,
    pub window: Option<usize>,
    pub scale: f32,
    pub rope: Rope,
    /// Queries, keys and values have biases.
    pub has_bias: bool,
    pub norms_queries_and_keys: bool,
    pub norms_values: bool,
    /// Values come from the keys' weights.
    pub keys_are_values: bool,
    /// An earlier layer, whose KV this one reads.
    pub source: Option<usize>,
}

impl Block {
    pub fn new(heads: Heads, rope: Rope) -> Self {
        Self {
            heads,
            window: None,
            scale: 1.0 / (heads.dim as f32).sqrt(),
            rope,
            has_bias: false,
            norms_queries_and_keys: false,
            norms_values: false,
            keys_are_values: false,
            source: None,
        }
    }

    /// Full attention with the config's heads and rope.
    pub fn of(config: &Config) -> Result<Self, Error> {
        let heads = config.heads()?;
        Ok(Self::new(heads, config.rope(heads.dim, None)?))
    }
}

pub(crate) struct Decoder {
    pub program: Program,
    pub layer_count: usize,
    pub activation: Activation,
    pub eps: f32,
    /// What is added to every stored gain.
    pub gain_offset: f32,
}

impl Decoder {
    /// Begins with the embedding. `activation_key` is where the config names its activation.
    pub fn new(
        config: &Config,
        activation_key: &str,
        scales_embedding: bool,
    ) -> Result<Self, Error> {
        config.expect("attention_bias", false)?;
        config.expect("mlp_bias", false)?;
        config.expect("is_causal", true)?;
        let activation = match config.get::<String>(activation_key)?.as_deref() {
            None | Some("silu") => Activation::Silu,
            Some("gelu_pytorch_tanh") => Activation::Gelu,
            Some(other) => {
                return Err(refusal(
                    activation_key,
                    format!("{other:?} is not implemented, only silu and gelu_pytorch_tanh"),
                ));
            }
        };
        let hidden_size = config.size("hidden_size", None, 16)?;
        let vocab_size = config.size("vocab_size", None, 1)?;
        let mut decoder = Self {
            program: Program {
                vocab_size,
                max_context: config.size("max_position_embeddings", Some(2048), 1)?,
                hidden_size,
                matrices: Vec::new(),
                vectors: Vec::new(),
                ropes: Vec::new(),
                layers: Vec::new(),
                routing: None,
                kv: KvLayout::simulated(Vec::new()),
                ops: Vec::new(),
            },
            layer_count: config.count("num_hidden_layers", MAX_LAYERS)?,
            activation,
            eps: config.positive("rms_norm_eps", Some(1e-6))? as f32,
            gain_offset: 0.0,
        };
        let table = decoder.plain("model.embed_tokens.weight".into(), vocab_size, hidden_size);
        decoder.push(Op::Embed {
            table,
            scale: if scales_embedding {
                (hidden_size as f32).sqrt()
            } else {
                1.0
            },
        });
        Ok(decoder)
    }

    pub fn push(&mut self, op: Op) {
        self.program.ops.push(op);
    }

    /// The full name of a tensor of the layer whose attention came last.
    pub fn name(&self, part: &str) -> String {
        format!("model.layers.{}.{part}", self.program.layers.len() - 1)
    }

    /// The same for a module's weight.
    pub fn weight(&self, module: &str) -> String {
        self.name(module) + ".weight"
    }

    pub fn matrix(&mut self, parts: Vec<Rows>, cols: usize) -> MatrixId {
        self.program.matrices.push(Matrix {
            cols,
            parts,
            coding: None,
        });
        MatrixId(self.program.matrices.len() - 1)
    }

    pub fn plain(&mut self, name: String, rows: usize, cols: usize) -> MatrixId {
        self.matrix(vec![Rows::new([name], [rows])], cols)
    }

    pub fn vector(&mut self, parts: impl Into<Vec<Values>>) -> VectorId {
        self.program.vectors.push(parts.into());
        VectorId(self.program.vectors.len() - 1)
    }

    fn gain(&self, name: String, len: usize) -> Values {
        Values {
            offset: self.gain_offset,
            ..Values::new(name, len)
        }
    }

    /// One of this layer's norms over the hidden size.
    pub fn norm(&mut self, module: &str) -> Norm {
        Norm {
            gain: self.vector([self.gain(self.weight(module), self.program.hidden_size)]),
            eps: self.eps,
        }
    }

    pub fn linear(&mut self, prologue: Prologue, weight: MatrixId, epilogue: Epilogue) {
        self.push(Op::Linear(Linear {
            prologue,
            weight,
            epilogue,
        }));
    }

    /// Begins the next layer with its attention, whose output goes to `out`.
    pub fn attention(&mut self, block: Block, out: Epilogue) {
        let Block { heads, .. } = &block;
        let layer = self.program.layers.len();
        let ropes = &mut self.program.ropes;
        let rope = ropes
            .iter()
            .position(|rope| *rope == block.rope)
            .unwrap_or_else(|| {
                ropes.push(block.rope.clone());
                ropes.len() - 1
            });
        let tensor = |part: &str| format!("model.layers.{layer}.self_attn.{part}");
        let values = if block.keys_are_values { "k" } else { "v" };
        let all = [
            ("q", heads.query_width(), Some(heads.dim)),
            ("k", heads.kv_width(), Some(heads.dim)),
            (values, heads.kv_width(), None),
        ];
        let projections = &all[..if block.source.is_some() { 1 } else { 3 }];

        let bias = |&(letter, len, paired)| Values {
            paired,
            ..Values::new(tensor(&format!("{letter}_proj.bias")), len)
        };
        let bias = block
            .has_bias
            .then(|| self.vector(Vec::from_iter(projections.iter().map(bias))));
        let gain = |&(letter, ..): &(&str, _, _)| {
            self.gain(tensor(&format!("{letter}_norm.weight")), heads.dim)
                .paired(heads.dim)
        };
        let gains = Vec::from_iter(projections.iter().take(2).map(gain));
        let norm = block.norms_queries_and_keys.then(|| Norm {
            gain: self.vector(gains),
            eps: self.eps,
        });
        self.program.layers.push(Attention {
            heads: *heads,
            sight: Sight::last(block.window),
            scale: block.scale,
            rope,
            source: block.source.unwrap_or(layer),
            bias,
            norm,
            norms_values: block.norms_values,
        });

        let rows = |&(letter, len, paired)| Rows {
            paired,
            ..Rows::new([tensor(&format!("{letter}_proj.weight"))], [len])
        };
        let hidden = self.program.hidden_size;
        let qkv = self.matrix(projections.iter().map(rows).collect(), hidden);
        let norm = self.norm("input_layernorm");
        self.linear(Prologue::Residual(Some(norm)), qkv, Epilogue::Qkv { layer });
        self.push(Op::Attention { layer });
        let weight = self.plain(tensor("o_proj.weight"), hidden, heads.query_width());
        self.linear(Prologue::Attended, weight, out);
    }

    /// The rows of the gate and up projections of `module`, taking turns.
    pub fn gate_and_up(&self, module: &str, size: usize) -> Rows {
        Rows::new(
            ["gate_proj", "up_proj"].map(|part| self.weight(&format!("{module}.{part}"))),
            [size],
        )
    }

    /// A gated MLP after the norm of that name, whose output goes to `out`.
    pub fn mlp(&mut self, norm: &str, size: usize, out: Epilogue) {
        let hidden = self.program.hidden_size;
        let norm = self.norm(norm);
        let up = self.matrix(vec![self.gate_and_up("mlp", size)], hidden);
        self.linear(
            Prologue::Residual(Some(norm)),
            up,
            Epilogue::Gate(self.activation),
        );
        let down = self.plain(self.weight("mlp.down_proj"), hidden, size);
        self.linear(Prologue::Gated, down, out);
    }

    /// Adds the branch to the residual stream, after the norm of that name.
    pub fn merge_branch(&mut self, norm: &str, scale: Option<VectorId>) {
        let norm = Some(self.norm(norm));
        self.push(Op::Merge(Merge {
            terms: Terms::Branch,
            norm,
            scale,
        }));
    }

    /// Reads how many experts there are and how many are chosen. Gives the first, and their size.
    pub fn route(
        &mut self,
        config: &Config,
        [experts, chosen]: [&str; 2],
        renormalises: bool,
    ) -> Result<(usize, usize), Error> {
        config.size("hidden_size", None, ROW_MULTIPLE)?;
        let experts = config.count(experts, MAX_EXPERTS)?;
        self.program.routing = Some(Routing {
            experts,
            chosen: config.count(chosen, experts.min(MAX_CHOSEN))?,
            renormalises,
        });
        Ok((
            experts,
            config.size("moe_intermediate_size", None, ROW_MULTIPLE / 2)?,
        ))
    }

    /// Ends with the logits.
    pub fn finish(mut self, config: &Config) -> Result<Program, Error> {
        let Program {
            vocab_size,
            hidden_size,
            ..
        } = self.program;
        let head = match config.get("tie_word_embeddings")? {
            Some(true) => MatrixId(0),
            _ => self.plain("lm_head.weight".into(), vocab_size, hidden_size),
        };
        let norm = Norm {
            gain: self.vector([self.gain("model.norm.weight".into(), hidden_size)]),
            eps: self.eps,
        };
        self.linear(Prologue::Residual(Some(norm)), head, Epilogue::Logits);
        if config.has("final_logit_softcapping") {
            self.push(Op::Softcap(
                config.positive("final_logit_softcapping", None)? as f32,
            ));
        }
        self.program.lay_out(KvDtype::Bf16);
        Ok(self.program)
    }
}
