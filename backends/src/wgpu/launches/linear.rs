//! The launches of matrix products: each build of the kernel, for each shard of each section of a matrix.

use super::{Builder, TARGET, eps, gain};
use crate::Error;
use crate::model::{MatrixId, ValueId};
use crate::plan::{Epilogue, Experts, Linear, LinearInput};
use crate::wgpu::kernels::{self, ExpertGroup, Kernel, Output};
use crate::wgpu::launch::Operand;
use crate::wgpu::tiling::RowSource;

/// One matrix product, which takes a launch for each shard of its matrix.
struct Gemm {
    input: LinearInput,
    weight: MatrixId,
    epilogue: Output,
    output: ValueId,
    /// The routes and the grouping, if the matrix holds experts.
    experts: Option<(ValueId, ExpertGroup)>,
    /// What the epilogue needs: the KV banks, or the experts' biases.
    last_operand: Option<Operand>,
}

impl Builder<'_> {
    pub(super) fn linear(&mut self, linear: Linear) -> Result<(), Error> {
        let mut banks = None;
        let epilogue = match linear.epilogue {
            Epilogue::Store { softcap } if linear.input.select_sampled => {
                Output::Logits(softcap.map(f32::to_bits))
            }
            Epilogue::Store { softcap: None } => Output::Store,
            Epilogue::Store { softcap: Some(_) } => return Err(TARGET.decline(&linear)),
            Epilogue::AddResidual { .. } => Output::Residual,
            Epilogue::Gate(activation) => Output::Gate(activation),
            Epilogue::Qkv { layer } => {
                banks = Some(self.banks(layer));
                Output::Qkv(self.qkv(layer))
            }
        };
        self.gemm(Gemm {
            input: linear.input,
            weight: linear.weight,
            epilogue,
            output: linear.output,
            experts: None,
            last_operand: banks,
        })
    }

    fn gemm(&mut self, gemm: Gemm) -> Result<(), Error> {
        let sections = Vec::from_iter(self.program.sections(gemm.weight));
        let mut rows = sections
            .iter()
            .map(|(id, _)| self.program.matrices[id.0].rows())
            .sum();
        let mut token_list = Operand::Inputs;
        let mut source = match gemm.epilogue {
            Output::Logits(_) => RowSource::Samples,
            _ => RowSource::Tokens,
        };
        if let Some((routes, group)) = gemm.experts {
            rows /= group.routing.num_experts;
            token_list = self.expert_tiles(routes);
            source = RowSource::Experts(group.routing);
        }
        let norm = gemm.input.norm;
        for size in self.tiling.builds() {
            let raw = self.scratch(gemm.input.value);
            let mut prepared_by = None;
            for &(weight, first_row) in &sections {
                let matrix = &self.program.matrices[weight.0];
                for (shard, range) in self.limits.shards(matrix)?.into_iter().enumerate() {
                    let kernel = kernels::Linear {
                        first_row: first_row + range.start,
                        shard_rows: range.len(),
                        rows,
                        format: kernels::RowFormat::of(matrix),
                        norm: eps(norm),
                        is_prepared: self.tiling.prepares_input(size, norm.is_some()),
                        output: gemm.epilogue,
                        width: self.plan.value(gemm.output).stride,
                        group: gemm.experts.map(|(_, group)| group),
                        tile_tokens: self.tiling.tile_tokens(size, source),
                        on_matrix_cores: self.tiling.on_matrix_cores,
                    };
                    // Sections in different formats may need their inputs in different orders.
                    if let Some(preparation) = kernel.preparation()
                        && prepared_by.replace(preparation) != Some(preparation)
                    {
                        let operands = [Operand::Inputs, raw, gain(norm), Operand::Normalized];
                        self.push_build((source, size), preparation, operands);
                    }
                    let input = prepared_by.map_or(raw, |_| Operand::Normalized);
                    let mut operands =
                        vec![token_list, Operand::Shard(weight, shard), input, gain(norm)];
                    operands.extend(kernel.on_matrix_cores.then_some(input));
                    operands.push(self.scratch(gemm.output));
                    operands.extend(gemm.last_operand);
                    self.push_build((source, size), Kernel::Linear(kernel), operands);
                }
            }
        }
        Ok(())
    }

    pub(super) fn experts(&mut self, op: Experts) -> Result<(), Error> {
        let moe = self.program.moes[op.moe.0];
        let grouped = |slots_per_input, limit| {
            Some((
                op.routes,
                ExpertGroup {
                    routing: moe.routing,
                    slots_per_input,
                    has_biases: moe.biases.is_some(),
                    limit,
                },
            ))
        };
        self.gemm(Gemm {
            input: op.input,
            weight: moe.gate_up,
            epilogue: Output::Gate(moe.activation),
            output: op.intermediate,
            experts: grouped(
                moe.routing.top_k,
                moe.biases.map(|biases| biases.limit.to_bits()),
            ),
            last_operand: moe.biases.map(|biases| Operand::Vector(biases.gate_up)),
        })?;
        self.gemm(Gemm {
            input: LinearInput::unchanged(op.intermediate),
            weight: moe.down,
            epilogue: Output::Weighted,
            output: op.output,
            experts: grouped(1, None),
            last_operand: moe.biases.map(|biases| Operand::Vector(biases.down)),
        })
    }
}
