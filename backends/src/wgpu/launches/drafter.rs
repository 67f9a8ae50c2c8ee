//! The launches of the operations that only drafters have, and of a drafter's sampling.

use super::{Builder, UNUSED, eps, gain, vector};
use crate::Error;
use crate::model::{Drafter, Tap, ValueId};
use crate::plan::{Convolution, PassKind};
use crate::wgpu::kernels::{self, Kernel, RowFormat};
use crate::wgpu::launch::Operand;

impl Builder<'_> {
    pub(super) fn tap(&mut self, op: Tap, output: ValueId) {
        let kernel = kernels::Tap {
            width: self.plan.value(op.input).stride,
            index: op.index,
            count: op.count,
        };
        self.push(
            Kernel::Tap(kernel),
            [self.scratch(op.input), self.scratch(output)],
        );
    }

    pub(super) fn block_conv(
        &mut self,
        Convolution {
            op, norm, output, ..
        }: Convolution,
    ) {
        let kernel = kernels::BlockConv {
            width: self.plan.value(output).stride,
            input_stride: self.plan.value(op.input).stride,
            side: op.side,
            size: op.size,
            group: op.group,
            norm: eps(norm),
        };
        let operands = [
            Operand::Inputs,
            self.scratch(op.input),
            gain(norm),
            self.scratch(op.kernels),
            Operand::Vector(op.base),
            self.scratch(output),
        ];
        self.push(Kernel::BlockConv(kernel), operands);
    }

    /// Saves `rows` as their tokens' states, or else fills them with the states before those.
    pub(super) fn copy_state(&mut self, rows: ValueId, saves: bool) {
        let rows = self.scratch(rows);
        let operands = match saves {
            true => [Operand::Inputs, rows, Operand::States],
            false => [Operand::Inputs, Operand::States, rows],
        };
        self.push(
            Kernel::CopyState(kernels::CopyState {
                width: self.program.state_width(),
                saves,
            }),
            operands,
        );
    }

    pub(super) fn sample_drafts(&mut self, drafter: &Drafter) -> Result<(), Error> {
        let logits = self.scratch(self.plan.logits_of(PassKind::Drafter));
        // Drafts have no adjustments, so that binding gets a buffer which is not in use.
        self.push(
            self.sample(PassKind::Drafter),
            [
                Operand::Inputs,
                logits,
                Operand::Normalized,
                Operand::LastSampled,
                Operand::Outcomes,
            ],
        );
        if drafter.candidates() == 0 {
            return Ok(());
        }
        let mut kernel = kernels::PickDrafts {
            candidates: drafter.candidates(),
            first_row: drafter.first_row(),
            vocab_size: self.program.vocab_size,
            has_token_offsets: drafter.token_offsets.is_some(),
            codebooks: None,
        };
        let mut operands = vec![Operand::Inputs, vector(drafter.token_offsets)];
        match drafter.selector {
            Some(selector) => {
                let codebook = &self.program.matrices[selector.successors.0];
                self.limits.fitting(
                    4 * codebook.padded_rows() * codebook.row_words(),
                    "a drafter's codebook",
                )?;
                kernel.codebooks = Some(RowFormat::of(codebook));
                operands.extend([
                    self.scratch(selector.projected),
                    Operand::Shard(selector.predecessors, 0),
                    Operand::Shard(selector.successors, 0),
                ]);
            }
            None => operands.extend([UNUSED; 3]),
        }
        operands.extend([Operand::LastSampled, Operand::Outcomes]);
        self.push(Kernel::PickDrafts(kernel), operands);
        Ok(())
    }
}
