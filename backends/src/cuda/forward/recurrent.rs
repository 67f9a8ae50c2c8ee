//! Launches the recurrent layers.

use super::Pass;
use crate::Error;
use crate::cuda::abi;
use crate::cuda::inputs::Section;
use crate::cuda::jit::{BLOCK, DeltaTile, OUTPUT_THREADS, Specialization};
use crate::model::{DeltaNetOp, RecurrentId, ValueId};

impl Pass<'_> {
    /// The state of a layer whose input rows are the first columns of `input`.
    fn layer_state(&self, layer: RecurrentId, input: ValueId) -> abi::LayerState {
        let site = self.loaded.program.kv.state_sites[layer.0];
        abi::LayerState {
            pool: self.loaded.kv_buffers[site.buffer].address,
            records: self.inputs.address(Section::States),
            record_count: self.inputs.count(Section::States),
            tokens: self.inputs.address(Section::Tokens),
            token_count: self.inputs.count(Section::Tokens),
            first_inputs: self.address(input),
            first_stride: self.stride(input) as u32,
            first_words: site.row_words as u32,
            row_words: site.row_words as u32,
            matrix: site.matrix as u32,
            ring: site.ring as u32,
            row_stride: site.row_stride() as u32,
            ..bytemuck::Zeroable::zeroed()
        }
    }

    pub(super) fn token_shift(
        &self,
        input: ValueId,
        layer: RecurrentId,
        output: ValueId,
    ) -> Result<(), Error> {
        let slot_words = self.loaded.program.kv.slot_words();
        let layer = self.layer_state(layer, input);
        let grid = [
            self.sizes.tokens,
            (layer.row_words as usize).div_ceil(2 * BLOCK),
            1,
        ];
        let kernels = &self.loaded.kernels;
        // SAFETY: these are the arguments of `token_shift` and `keep_inputs`; see `new`.
        unsafe {
            kernels
                .get(Specialization::TokenShift { slot_words })
                .launch(self.stream, grid, &[&layer, &self.address(output)])?;
            kernels
                .get(Specialization::KeepInputs { slot_words })
                .launch(self.stream, grid, &[&layer])
        }
    }

    pub(super) fn delta_net(
        &self,
        op: DeltaNetOp,
        unnormed: ValueId,
        output: ValueId,
    ) -> Result<(), Error> {
        let loaded = self.loaded;
        let net = loaded.program.delta_net(op.layer);
        let heads = net.heads;
        let layer = abi::LayerState {
            other_inputs: self.address(op.gates) + (size_of::<f32>() * op.first_gate) as u64,
            other_stride: self.stride(op.gates) as u32,
            first_words: heads.channels() as u32 / 2,
            ..self.layer_state(op.layer, op.projected)
        };
        let conv = self.vector(Some(net.parameters));
        let [rates, time_biases, gain] = heads
            .parameter_starts()
            .map(|start| conv + (size_of::<f32>() * start) as u64);
        let arguments = abi::DeltaNet {
            conv,
            rates,
            time_biases,
            gain,
            unnormed: self.address(unnormed),
            out: self.address(output),
            key_heads: heads.key as u32,
            value_heads: heads.value as u32,
            head_run: heads.run as u32,
            eps: net.eps,
        };
        let sequences = self.sizes.states;
        let tile = DeltaTile::choose(
            loaded.chip,
            &loaded.program,
            heads,
            sequences,
            self.sizes.prefill_spans > 0,
        );
        let launches = [
            (
                Specialization::DeltaRule(tile),
                [heads.value_width() / tile.columns, sequences, 1],
            ),
            (
                Specialization::DeltaOutput(tile),
                [
                    self.sizes.tokens,
                    heads.value.div_ceil(OUTPUT_THREADS / 32),
                    1,
                ],
            ),
        ];
        for (kernel, grid) in launches {
            // SAFETY: these are the arguments of `delta_rule` and `delta_output`; see `new`.
            unsafe {
                loaded
                    .kernels
                    .get(kernel)
                    .launch(self.stream, grid, &[&layer, &arguments])
            }?;
        }
        Ok(())
    }
}
