//! A decoder layer's gated delta net, with the tensor names that transformers uses.

use super::config::{Config, MAX_HEADS, refusal};
use super::decoder::Scope;
use crate::Error;
use crate::model::*;

#[derive(Clone, Copy)]
pub(super) struct DeltaNetConfig {
    heads: DeltaHeads,
    /// Quantised checkpoints keep more bits for the two gates' projections, so those then get a matrix of their own.
    has_gates_apart: bool,
}

impl DeltaNetConfig {
    pub fn read(config: &Config, is_quantized: bool) -> Result<Self, Error> {
        config.expect("linear_conv_kernel_dim", CONV_TAPS)?;
        config.expect("hidden_act", "silu".to_owned())?;
        if config.get::<String>("output_gate_type")?.as_deref() != Some("swish") {
            config.expect("output_gate_type", "silu".to_owned())?;
        }
        let dim = |key| {
            config
                .count(key, MAX_DELTA_DIM)
                .and(config.size(key, None, DELTA_DIM_MULTIPLE))
        };
        let key = config.count("linear_num_key_heads", MAX_HEADS)?;
        let value = config.count("linear_num_value_heads", MAX_HEADS)?;
        if !value.is_multiple_of(key) {
            return Err(refusal(
                "linear_num_key_heads",
                format!("{key} does not divide the {value} value heads"),
            ));
        }
        Ok(Self {
            heads: DeltaHeads {
                key,
                value,
                key_dim: dim("linear_key_head_dim")?,
                value_dim: dim("linear_value_head_dim")?,
                run: value / key,
            },
            has_gates_apart: is_quantized,
        })
    }
}

impl Scope<'_> {
    pub(super) fn delta_net(&mut self, config: DeltaNetConfig, input: ValueId) -> ValueId {
        let hidden_size = self.config.hidden_size;
        let heads = config.heads;
        let name = |part: &str| self.weight_name(&format!("linear_attn.in_proj_{part}"));
        let mut parts = vec![
            MatrixPart::new([name("qkv")], [heads.channels()]),
            MatrixPart::new([name("z")], [heads.value_width()]),
            MatrixPart::new([name("b"), name("a")], [heads.value]),
        ];
        let gates_apart = parts.pop_if(|_| config.has_gates_apart);
        let weight = self.program.matrix(parts, hidden_size);
        let projected = self.program.push(Op::Linear { input, weight });
        let (gates, first_gate) = match gates_apart {
            Some(part) => {
                let weight = self.program.matrix(vec![part], hidden_size);
                self.program.require_bits(weight, 8);
                (self.program.push(Op::Linear { input, weight }), 0)
            }
            None => (projected, heads.channels() + heads.value_width()),
        };
        let net = DeltaNet {
            heads,
            parameters: self.delta_net_parameters(heads),
            eps: self.config.eps,
        };
        let layer = self.program.recurrent_layer(Recurrent::DeltaNet(net));
        let mixed = self.program.push(Op::DeltaNet(DeltaNetOp {
            projected,
            gates,
            first_gate,
            layer,
        }));
        self.linear(
            "linear_attn.out_proj",
            heads.value_width(),
            hidden_size,
            mixed,
        )
    }

    /// Unlike the model's other norms, the one here stores its whole gain.
    fn delta_net_parameters(&mut self, heads: DeltaHeads) -> VectorId {
        let part = |tensor: &str, len| {
            VectorPart::new(self.tensor_name(&format!("linear_attn.{tensor}")), len)
        };
        let parts = [
            VectorPart {
                leading: vec![heads.channels(), 1],
                ..part("conv1d.weight", CONV_TAPS * heads.channels())
            },
            VectorPart {
                is_logarithmic: true,
                scale: -1.0,
                ..part("A_log", heads.value)
            },
            part("dt_bias", heads.value),
            part("norm.weight", heads.value_dim),
        ];
        self.program.vector(parts)
    }
}
