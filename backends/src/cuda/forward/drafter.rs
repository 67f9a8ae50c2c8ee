//! Launches the operations that only drafters have.

use super::Pass;
use crate::Error;
use crate::cuda::abi;
use crate::cuda::driver::Address;
use crate::cuda::inputs::Section;
use crate::model::{Drafter, Tap, ValueId};
use crate::plan::{Convolution, FusedOp};

impl Pass<'_> {
    /// Where a tap's first row goes, and the columns of the joined rows.
    pub(super) fn tap_columns(&self, op: Tap, joined: ValueId) -> (Address, u32) {
        let offset = size_of::<half::bf16>() * op.index * self.stride(op.input);
        (
            self.address(joined) + offset as u64,
            self.stride(joined) as u32,
        )
    }

    /// Launches a tap. If the `next` operations begin with a norm of the same rows, that kernel does both. Returns how many operations were launched.
    pub(super) fn tap(&self, op: Tap, joined: ValueId, next: &[FusedOp]) -> Result<usize, Error> {
        if let Some(&FusedOp::Normalize { input, output }) = next.first()
            && input.value == op.input
            && input.norm.is_some()
            && !input.select_sampled
        {
            self.normalize(input, output, next.get(1), Some((op, joined)))?;
            return Ok(2);
        }
        let (out, out_cols) = self.tap_columns(op, joined);
        // SAFETY: these are the arguments of `to_bf16`; see `new`.
        unsafe {
            self.loaded.kernels.to_bf16.launch(
                self.stream,
                [self.sizes.tokens, 1, 1],
                &[
                    &self.address(op.input),
                    &self.row_count(joined),
                    &out,
                    &(self.stride(op.input) as u32),
                    &out_cols,
                ],
            )
        }?;
        Ok(1)
    }

    pub(super) fn block_conv(
        &self,
        Convolution {
            op, norm, output, ..
        }: Convolution,
    ) -> Result<(), Error> {
        let width = self.stride(output);
        let earlier = op.side * op.size * width;
        let arguments = abi::BlockConv {
            input: self.address(op.input),
            gain: self.vector(norm.map(|norm| norm.gain)),
            kernels: self.address(op.kernels) + (size_of::<f32>() * earlier / op.group) as u64,
            base: self.vector(Some(op.base)) + (size_of::<f32>() * earlier) as u64,
            out: self.address(output),
            width: width as u32,
            input_stride: self.stride(op.input) as u32,
            kernel_stride: self.stride(op.kernels) as u32,
            size: op.size as u32,
            group: op.group as u32,
            eps: norm.map_or(0.0, |norm| norm.eps),
        };
        let tokens = self.inputs.address(Section::Tokens);
        // SAFETY: these are the arguments of `block_conv`; see `new`.
        unsafe {
            self.loaded.kernels.block_conv.launch(
                self.stream,
                [self.sizes.tokens, 1, 1],
                &[&arguments, &tokens, &self.row_count(output)],
            )
        }
    }

    /// Saves `rows` as their tokens' states, or else fills them with the states before those.
    pub(super) fn copy_state(&self, rows: ValueId, saves: bool) -> Result<(), Error> {
        let loaded = self.loaded;
        // SAFETY: these are the arguments of `copy_state`; see `new`.
        unsafe {
            loaded.kernels.copy_state.launch(
                self.stream,
                [self.sizes.tokens, 1, 1],
                &[
                    &self.address(rows),
                    &loaded.states.address,
                    &self.inputs.address(Section::Tokens),
                    &self.row_count(rows),
                    &(loaded.program.state_width() as u32),
                    &(self.stride(rows) as u32),
                    &u32::from(saves),
                ],
            )
        }
    }

    pub(super) fn pick_drafts(&self, drafter: &Drafter) -> Result<(), Error> {
        let loaded = self.loaded;
        let mut arguments = abi::PickDrafts {
            token_offsets: self.vector(drafter.token_offsets),
            candidates: drafter.candidates() as u32,
            first_row: drafter.first_row() as u32,
            vocab: loaded.program.vocab_size as u32,
            ..bytemuck::Zeroable::zeroed()
        };
        if let Some(selector) = drafter.selector {
            arguments.projected = self.address(selector.projected);
            arguments.projected_stride = self.stride(selector.projected) as u32;
            arguments.predecessors = loaded.matrices[selector.predecessors.0].address;
            arguments.successors = loaded.matrices[selector.successors.0].address;
            arguments.rank = loaded.program.matrices[selector.successors.0].cols as u32;
        }
        // SAFETY: these are the arguments of `pick_drafts`; see `new`.
        unsafe {
            loaded.kernels.pick_drafts.launch(
                self.stream,
                [self.sizes.samples, 1, 1],
                &[
                    &arguments,
                    &self.samples_address(),
                    &self.inputs.address(Section::Tokens),
                    &self.inputs.slice_count(0),
                    &loaded.last_sampled.address,
                    &self.inputs.outcomes.address(),
                ],
            )
        }
    }
}
