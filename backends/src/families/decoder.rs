//! The building blocks of a decoder-only transformer, with the tensor names that transformers uses.

use super::config::{Config, refusal};
use crate::Error;
use crate::model::*;

/// What every family's config has.
#[derive(Clone, Copy)]
pub(crate) struct DecoderConfig {
    pub vocab_size: usize,
    pub hidden_size: usize,
    pub num_layers: usize,
    pub max_context: usize,
    pub activation: Activation,
    pub eps: f32,
    /// What is added to the stored gain of every norm.
    pub gain_offset: f32,
    pub ties_embeddings: bool,
    /// A factor on the logits, which is folded into the final norm's gain.
    pub logit_scale: f32,
    pub logit_softcap: Option<f32>,
}

impl DecoderConfig {
    /// `activation_key` is the key under which the family names its activation.
    pub fn read(config: &Config, activation_key: &str) -> Result<Self, Error> {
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
        Ok(Self {
            hidden_size: config.size("hidden_size", None, WIDTH_MULTIPLE)?,
            vocab_size: config.size("vocab_size", None, 1)?,
            max_context: config.max_context()?,
            num_layers: config.num_layers()?,
            activation,
            eps: config.positive("rms_norm_eps", Some(1e-6))? as f32,
            gain_offset: 0.0,
            ties_embeddings: config.is_set("tie_word_embeddings")?,
            logit_scale: 1.0,
            logit_softcap: match config.has("final_logit_softcapping") {
                true => Some(config.positive("final_logit_softcapping", None)? as f32),
                false => None,
            },
        })
    }
}

#[derive(Clone, Copy)]
pub(crate) struct MoeConfig {
    pub routing: Routing,
    pub intermediate_size: usize,
}

impl MoeConfig {
    pub fn read(
        config: &Config,
        num_experts_key: &str,
        top_k_key: &str,
        intermediate_size_key: &str,
        renormalize: bool,
    ) -> Result<Self, Error> {
        // Experts lie one after another in a matrix, so each needs whole tiles of rows.
        config.size("hidden_size", None, ROW_MULTIPLE)?;
        let num_experts = config.count(num_experts_key, MAX_EXPERTS)?;
        let top_k = config.count(top_k_key, num_experts.min(MAX_TOP_K))?;
        Ok(Self {
            routing: Routing {
                num_experts,
                top_k,
                renormalize,
            },
            intermediate_size: config.size(intermediate_size_key, None, ROW_MULTIPLE / 2)?,
        })
    }
}

/// Builds one model's program.
pub(crate) struct Decoder {
    config: DecoderConfig,
    program: ProgramBuilder,
    embedding: MatrixId,
    /// The output layer, once it is known.
    head: Option<MatrixId>,
}

impl Decoder {
    pub fn new(config: DecoderConfig) -> Self {
        let mut program = ProgramBuilder::default();
        let table = MatrixPart::new(["model.embed_tokens.weight".into()], [config.vocab_size]);
        let embedding = program.matrix(vec![table], config.hidden_size);
        Self {
            config,
            program,
            embedding,
            head: config.ties_embeddings.then_some(embedding),
        }
    }

    pub fn embed_tokens(&mut self, scale: f32) -> ValueId {
        self.program.push(Op::Embedding {
            table: self.embedding,
            scale,
        })
    }

    /// The scope of the tensors whose names begin with `prefix`.
    pub fn scope(&mut self, prefix: &str) -> Scope<'_> {
        Scope::new(self.config, &mut self.program, prefix.into())
    }

    pub fn layer(&mut self, index: usize) -> Scope<'_> {
        self.scope(&format!("model.layers.{index}."))
    }

    /// Ends the program with the final norm and the logits.
    pub fn lm_head(mut self, x: ValueId) -> Result<Program, Error> {
        self.logits("model.norm", x);
        self.finish()
    }

    /// The logits of the sampled tokens, after the module `norm`.
    pub fn logits(&mut self, norm: &str, x: ValueId) {
        let config = self.config;
        let sampled = self.program.push(Op::SelectSampled { input: x });
        let head = self.head;
        let mut root = self.scope("");
        let gain = VectorPart {
            scale: config.logit_scale,
            ..root.gain(norm, config.hidden_size)
        };
        let input = root.rms_norm_with(gain, sampled);
        let weight =
            head.unwrap_or_else(|| root.matrix("lm_head", config.vocab_size, config.hidden_size));
        self.head = Some(weight);
        let logits = self.program.push(Op::Linear { input, weight });
        if let Some(cap) = config.logit_softcap {
            self.program.push(Op::Softcap { input: logits, cap });
        }
    }

    pub fn finish(self) -> Result<Program, Error> {
        self.program.finish(self.config.max_context)
    }
}

/// Adds operations whose tensors' names share a prefix. Methods take a module's name, without `.weight`.
pub(crate) struct Scope<'a> {
    pub config: DecoderConfig,
    pub program: &'a mut ProgramBuilder,
    prefix: String,
}

impl<'a> Scope<'a> {
    pub fn new(config: DecoderConfig, program: &'a mut ProgramBuilder, prefix: String) -> Self {
        Self {
            config,
            program,
            prefix,
        }
    }

    pub fn tensor_name(&self, tensor: &str) -> String {
        format!("{}{tensor}", self.prefix)
    }

    pub fn weight_name(&self, module: &str) -> String {
        self.tensor_name(module) + ".weight"
    }

    pub fn matrix(&mut self, module: &str, rows: usize, cols: usize) -> MatrixId {
        let part = MatrixPart::new([self.weight_name(module)], [rows]);
        self.program.matrix(vec![part], cols)
    }

    /// The first or the second half of the columns of a module that takes two inputs of `cols` each, side by side.
    pub fn half_of_matrix(&mut self, module: &str, cols: usize, half: usize) -> MatrixId {
        let part = MatrixPart {
            columns: Some(Columns {
                first: half * cols,
                total: 2 * cols,
            }),
            ..MatrixPart::new([self.weight_name(module)], [self.config.hidden_size])
        };
        let matrix = self.program.matrix(vec![part], cols);
        self.program.require_bits(matrix, 16);
        matrix
    }

    pub fn vector(&mut self, tensor: &str, len: usize) -> VectorId {
        let part = VectorPart::new(self.tensor_name(tensor), len);
        self.program.vector([part])
    }

    pub fn bias(&mut self, tensor: &str, shape: &[usize]) -> VectorId {
        let part = VectorPart {
            leading: shape[..shape.len() - 1].into(),
            is_bias: true,
            ..VectorPart::new(self.tensor_name(tensor), shape.iter().product())
        };
        self.program.vector([part])
    }

    pub fn gain(&self, module: &str, len: usize) -> VectorPart {
        VectorPart {
            offset: self.config.gain_offset,
            ..VectorPart::new(self.weight_name(module), len)
        }
    }

    pub fn add(&mut self, left: ValueId, right: ValueId) -> ValueId {
        self.program.push(Op::Add { left, right })
    }

    pub fn linear(
        &mut self,
        module: &str,
        in_features: usize,
        out_features: usize,
        input: ValueId,
    ) -> ValueId {
        let weight = self.matrix(module, out_features, in_features);
        self.program.push(Op::Linear { input, weight })
    }

    /// A norm over the hidden size.
    pub fn rms_norm(&mut self, module: &str, input: ValueId) -> ValueId {
        let gain = self.gain(module, self.config.hidden_size);
        self.rms_norm_with(gain, input)
    }

    pub fn rms_norm_with(&mut self, gain: VectorPart, input: ValueId) -> ValueId {
        let norm = Norm {
            gain: self.program.vector([gain]),
            eps: self.config.eps,
        };
        self.program.push(Op::RmsNorm { input, norm })
    }

    /// The interleaved rows of the gate and up projections of `module`.
    pub fn gate_up(&self, module: &str, intermediate_size: usize) -> MatrixPart {
        let names =
            ["gate_proj", "up_proj"].map(|part| self.weight_name(&format!("{module}.{part}")));
        MatrixPart::new(names, [intermediate_size])
    }

    /// `down_proj(activation(gate_proj(x)) * up_proj(x))`
    pub fn mlp(&mut self, intermediate_size: usize, input: ValueId) -> ValueId {
        let gate_up = self.gate_up("mlp", intermediate_size);
        self.gated_mlp(gate_up, "mlp.down_proj", intermediate_size, input)
    }

    /// An MLP whose module `gate_up` holds the gate's rows and then the up projection's.
    pub fn fused_mlp(
        &mut self,
        gate_up: &str,
        down: &str,
        intermediate_size: usize,
        input: ValueId,
    ) -> ValueId {
        let rows = 2 * intermediate_size;
        let gate_up = MatrixPart::new([self.weight_name(gate_up)], [rows]).paired(rows);
        self.gated_mlp(gate_up, down, intermediate_size, input)
    }

    fn gated_mlp(
        &mut self,
        gate_up: MatrixPart,
        down: &str,
        intermediate_size: usize,
        input: ValueId,
    ) -> ValueId {
        let gated = self.gated_projection(gate_up, input);
        self.linear(down, intermediate_size, self.config.hidden_size, gated)
    }

    /// The first half of a gated MLP.
    pub fn gated_projection(&mut self, gate_up: MatrixPart, input: ValueId) -> ValueId {
        let weight = self.program.matrix(vec![gate_up], self.config.hidden_size);
        let gate_up = self.program.push(Op::Linear { input, weight });
        self.program.push(Op::GatedActivation {
            gate_up,
            activation: self.config.activation,
        })
    }

    /// Experts that are stacked in two tensors. Each has its gate's rows and then its up projection's in `gate_up`.
    pub fn stacked_experts(&mut self, gate_up: &str, down: &str, config: MoeConfig) -> Moe {
        let hidden_size = self.config.hidden_size;
        let num_experts = config.routing.num_experts;
        let gate_up_rows = 2 * config.intermediate_size;
        let gate_up = MatrixPart::new([self.tensor_name(gate_up)], [num_experts, gate_up_rows]);
        let down = MatrixPart::new([self.tensor_name(down)], [num_experts, hidden_size]);
        Moe {
            routing: config.routing,
            gate_up: self
                .program
                .matrix(vec![gate_up.paired(gate_up_rows)], hidden_size),
            down: self.program.matrix(vec![down], config.intermediate_size),
            activation: self.config.activation,
            expert_scales: None,
            biases: None,
        }
    }

    /// The scores of a mixture's experts.
    pub fn router(&mut self, module: &str, routing: Routing, input: ValueId) -> ValueId {
        let weight = self.matrix(module, routing.num_experts, self.config.hidden_size);
        // A router is small, and one wrong choice of expert costs much.
        self.program.require_bits(weight, 8);
        self.program.push(Op::Linear { input, weight })
    }
}
