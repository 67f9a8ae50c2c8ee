//! Runs each linear in bf16 with the fused kernel or with cuBLASLt, whichever suits its size.
//!
//! NVIDIA does not promise an order of summation. So at start-up every cuBLASLt algorithm that
//! would be used must reproduce the fused kernel's bits; one that does not is never used.

mod cublaslt;
pub(super) mod quantized;
mod verify;

use std::collections::{HashMap, HashSet};

use super::abi::{self, EpilogueKind};
use super::driver::{Address, Allocator, Chip, Stream, tensor_map};
use super::jit::{BLOCK, Kernels, LinearTile, Specialization, is_best_fused};
use super::padding::{padded_sizes, padded_tokens};
use crate::model::{Rows, WeightFormat};
use crate::plan::{Epilogue, Linear, Plan};
use crate::{Error, Program, WorkspaceSize};
use cublaslt::{Algorithm, Blas};
pub(super) use cublaslt::{GemmShape, Operands, Precision};
use verify::GemmVerifier;

pub(in crate::cuda) struct Gemms {
    algorithms: HashMap<GemmShape, Algorithm>,
    blas: Option<Blas>,
    chip: Chip,
}

/// One linear of one step.
#[derive(Clone, Copy)]
pub(in crate::cuda) struct Call {
    pub shape: GemmShape,
    /// `out` is scratch space for cuBLASLt.
    pub operands: Operands,
    /// Where the number of live tokens is.
    pub count: Address,
    pub epilogue: abi::Epilogue,
}

impl GemmShape {
    /// The GEMM of `linear` over a padded number of tokens.
    pub fn of(program: &Program, linear: &Linear, tokens: usize) -> Self {
        let matrix = &program.matrices[linear.weight.0];
        let epilogue = match linear.epilogue {
            Epilogue::Store { .. } => EpilogueKind::Wide,
            Epilogue::Qkv { .. } => EpilogueKind::Qkv,
            Epilogue::AddResidual { .. } => EpilogueKind::Residual,
            Epilogue::Gate(_) => EpilogueKind::Gate,
        };
        Self {
            rows: matrix.padded_rows(),
            cols: matrix.cols,
            tokens,
            epilogue,
            format: matrix.format,
        }
    }
}

impl Gemms {
    pub fn new(
        program: &Program,
        plan: &Plan,
        widest: WorkspaceSize,
        allocator: &Allocator,
        kernels: &Kernels,
    ) -> Result<Self, Error> {
        let mut gemms = Self {
            algorithms: HashMap::new(),
            blas: Blas::new()?,
            chip: allocator.context.chip,
        };
        let Some(blas) = &gemms.blas else {
            tracing::warn!("cuBLASLt is not installed, so prompts and large batches will be slow");
            return Ok(gemms);
        };
        let most_rows = |linear: &Linear| match plan.value(linear.output).rows {
            Rows::Tokens => padded_tokens(widest.tokens()),
            Rows::Sampled => padded_tokens(widest.sequences),
        };
        let largest: HashSet<_> = plan
            .linears()
            .map(|linear| GemmShape::of(program, linear, most_rows(linear)))
            .filter(|shape| shape.format == WeightFormat::Bf16)
            .collect();
        let mut algorithms = HashMap::new();
        let mut refused = 0;
        for largest in largest {
            let mut verifier = GemmVerifier::new(&gemms, largest, allocator, kernels)?;
            let sizes = padded_sizes(largest.tokens).map(|tokens| GemmShape { tokens, ..largest });
            for shape in sizes.filter(|&shape| !is_best_fused(gemms.chip, shape)) {
                match verifier.first_exact(blas, shape)? {
                    Some(algorithm) => {
                        algorithms.insert(shape, algorithm);
                    }
                    None => refused += 1,
                }
            }
            drop(verifier);
            allocator.trim()?;
        }
        tracing::debug!(
            exact = algorithms.len(),
            refused,
            "checked cuBLASLt's algorithms"
        );
        gemms.algorithms = algorithms;
        Ok(gemms)
    }

    /// # Safety
    /// Every address in `call` must be of a buffer that is large enough for the GEMM, and that
    /// stays allocated until the launches have ended.
    pub unsafe fn launch(
        &self,
        kernels: &Kernels,
        stream: &Stream,
        call: &Call,
    ) -> Result<(), Error> {
        let Call {
            shape, operands, ..
        } = *call;
        // SAFETY: the arguments are those of `linear` and `finish`; the sizes are the caller's.
        unsafe {
            let (Some(blas), Some(algorithm)) = (&self.blas, self.algorithms.get(&shape)) else {
                return self.launch_fused(kernels, stream, call);
            };
            if shape.output() == Precision::F32 {
                return blas.multiply(
                    algorithm,
                    Operands {
                        out: call.epilogue.out,
                        ..operands
                    },
                    stream,
                );
            }
            blas.multiply(algorithm, operands, stream)?;
            let grid = [shape.tokens, shape.rows.div_ceil(8 * BLOCK), 1];
            kernels.finish.launch(
                stream,
                grid,
                &[
                    &operands.out,
                    &call.count,
                    &(shape.rows as u32),
                    &call.epilogue,
                ],
            )
        }
    }

    /// # Safety
    /// That of [`Self::launch`].
    unsafe fn launch_fused(
        &self,
        kernels: &Kernels,
        stream: &Stream,
        call: &Call,
    ) -> Result<(), Error> {
        let Call {
            shape,
            operands,
            count,
            epilogue,
        } = *call;
        let tile = LinearTile::choose(self.chip, shape);
        let cols = shape.cols as u32;
        let mut kernel = kernels.get(Specialization::Linear(tile));
        kernel.shared_bytes = tile.shared_bytes(shape.cols);
        let across = shape.rows.div_ceil(tile.features());
        let down = shape.tokens.div_ceil(tile.tokens());
        // SAFETY: these are the arguments of each `linear`; the sizes are the caller's.
        unsafe {
            if let LinearTile::Warpgroup(own) = tile {
                let weight =
                    tensor_map(operands.weight, [shape.rows, shape.cols], tile.features())?;
                let input = tensor_map(
                    operands.input,
                    [shape.tokens, shape.cols],
                    tile.tokens() / own.cluster,
                )?;
                let grid = [across.next_multiple_of(own.cluster), down, 1];
                kernel.launch(stream, grid, &[&weight, &input, &count, &cols, &epilogue])
            } else {
                kernel.launch(
                    stream,
                    [down, across, 1],
                    &[&operands.weight, &operands.input, &count, &cols, &epilogue],
                )
            }
        }
    }
}
