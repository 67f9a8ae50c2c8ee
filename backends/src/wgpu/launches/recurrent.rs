//! The launches of recurrent layers.

use super::Builder;
use crate::model::{DeltaNetOp, RecurrentId, ValueId};
use crate::wgpu::kernels::{self, Kernel, LayerState};
use crate::wgpu::launch::Operand;

impl Builder<'_> {
    /// The state of a layer whose input rows are the first columns of `input`.
    fn layer_state(&self, layer: RecurrentId, input: ValueId) -> LayerState {
        let site = self.program.kv.state_sites[layer.0];
        LayerState {
            site,
            pool: self.pool,
            first_words: site.row_words,
            first_stride: self.plan.value(input).stride,
            other_stride: 0,
            other_column: 0,
        }
    }

    fn keep_inputs(&mut self, layer: LayerState, first: ValueId, other: ValueId) {
        let operands = [
            Operand::Inputs,
            self.scratch(first),
            self.scratch(other),
            Operand::Banks(layer.site.buffer),
        ];
        self.push(Kernel::KeepInputs(layer), operands);
    }

    pub(super) fn token_shift(&mut self, input: ValueId, layer: RecurrentId, output: ValueId) {
        let layer = self.layer_state(layer, input);
        let operands = [
            Operand::Inputs,
            self.scratch(input),
            self.scratch(output),
            Operand::Banks(layer.site.buffer),
        ];
        self.push(Kernel::TokenShift(layer), operands);
        self.keep_inputs(layer, input, input);
    }

    pub(super) fn delta_net(&mut self, op: DeltaNetOp, output: ValueId) {
        let net = self.program.delta_net(op.layer);
        let layer = LayerState {
            first_words: net.heads.channels() / 2,
            other_stride: self.plan.value(op.gates).stride,
            other_column: op.first_gate,
            ..self.layer_state(op.layer, op.projected)
        };
        let kernel = kernels::DeltaNet {
            layer,
            heads: net.heads,
            eps: net.eps.to_bits(),
        };
        let operands = [
            Operand::Inputs,
            self.scratch(op.projected),
            self.scratch(op.gates),
            Operand::Vector(net.parameters),
            self.scratch(output),
            Operand::Banks(layer.site.buffer),
        ];
        self.push(Kernel::DeltaNet(kernel), operands);
        self.keep_inputs(layer, op.projected, op.gates);
    }
}
