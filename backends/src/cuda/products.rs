//! Runs each linear with the fused kernel or with cuBLASLt, whichever suits its size.
//!
//! NVIDIA does not promise an order of summation. So at start-up every cuBLASLt algorithm that
//! would be used must reproduce the fused kernel's bits; one that does not is never used.

use std::collections::{HashMap, HashSet};

use super::audit::Audit;
use super::blas::{Blas, Operands, Plan, Precision, Product};
use super::driver::{Address, Chip, Stream, tensor_map};
use super::kernels::{BLOCK, Kernels};
use super::linear_tile::{LinearTile, is_best_fused};
use super::memory::Allocator;
use super::tiling::{padded_sizes, padded_tokens};
use super::wire::Epilogue;
use crate::{Error, LaneShape, Program, model};

pub(super) struct Products {
    plans: HashMap<Product, Plan>,
    blas: Option<Blas>,
    chip: Chip,
}

/// One linear of one step.
#[derive(Clone, Copy)]
pub(super) struct Call {
    pub product: Product,
    /// `out` is scratch space for cuBLASLt.
    pub operands: Operands,
    /// Where the number of live tokens is.
    pub count: Address,
    pub epilogue: Epilogue,
}

impl Product {
    /// The product of `linear` in a step with these padded numbers of tokens and draws.
    pub fn of(program: &Program, linear: &model::Linear, tokens: usize, draws: usize) -> Self {
        let matrix = &program.matrices[linear.weight.0];
        let (tokens, output) = match linear.epilogue {
            model::Epilogue::Logits => (draws, Precision::F32),
            model::Epilogue::Branch | model::Epilogue::Projected => (tokens, Precision::F32),
            _ => (tokens, Precision::Bf16),
        };
        Self {
            rows: matrix.padded_rows(),
            cols: matrix.cols,
            tokens,
            output,
            coding: matrix.coding,
        }
    }
}

impl Products {
    pub fn new(
        program: &Program,
        widest: LaneShape,
        allocator: &Allocator,
        kernels: &Kernels,
    ) -> Result<Self, Error> {
        let mut products = Self {
            plans: HashMap::new(),
            blas: Blas::new()?,
            chip: allocator.context.chip,
        };
        let Some(blas) = &products.blas else {
            tracing::warn!("cuBLASLt is not installed, so prompts and large batches will be slow");
            return Ok(products);
        };
        let tokens = padded_tokens(widest.tokens());
        let draws = padded_tokens(widest.rows);
        let largest: HashSet<_> = program
            .linears()
            .map(|linear| Product::of(program, linear, tokens, draws))
            .filter(|product| product.coding.is_none())
            .collect();
        let mut plans = HashMap::new();
        let mut refused = 0;
        for largest in largest {
            let mut audit = Audit::new(&products, largest, allocator, kernels)?;
            let sizes = padded_sizes(largest.tokens).map(|tokens| Product { tokens, ..largest });
            for product in sizes.filter(|&product| !is_best_fused(products.chip, product)) {
                match audit.first_exact(blas, product)? {
                    Some(plan) => drop(plans.insert(product, plan)),
                    None => refused += 1,
                }
            }
            drop(audit);
            allocator.trim()?;
        }
        tracing::debug!(
            exact = plans.len(),
            refused,
            "checked cuBLASLt's algorithms"
        );
        products.plans = plans;
        Ok(products)
    }

    /// # Safety
    /// Every address in `call` must be of a buffer that is large enough for the product, and that
    /// stays allocated until the launches have ended.
    pub unsafe fn launch(
        &self,
        kernels: &Kernels,
        stream: &Stream,
        call: &Call,
    ) -> Result<(), Error> {
        let Call {
            product, operands, ..
        } = *call;
        // SAFETY: the arguments are those of `linear` and `finish`; the sizes are the caller's.
        unsafe {
            let (Some(blas), Some(plan)) = (&self.blas, self.plans.get(&product)) else {
                return self.launch_fused(kernels, stream, call);
            };
            if product.output == Precision::F32 {
                return blas.multiply(
                    plan,
                    Operands {
                        out: call.epilogue.out,
                        ..operands
                    },
                    stream,
                );
            }
            blas.multiply(plan, operands, stream)?;
            let grid = [product.tokens, product.rows.div_ceil(8 * BLOCK), 1];
            kernels.finish.launch(
                stream,
                grid,
                &[
                    &operands.out,
                    &call.count,
                    &(product.rows as u32),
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
            product,
            operands,
            count,
            epilogue,
        } = *call;
        let tile = LinearTile::choose(self.chip, product);
        let cols = product.cols as u32;
        let mut kernel = kernels.linear[&tile];
        kernel.shared_bytes = tile.shared_bytes(product.cols);
        let across = product.rows.div_ceil(tile.features());
        let down = product.tokens.div_ceil(tile.tokens());
        // SAFETY: these are the arguments of each `linear`; the sizes are the caller's.
        unsafe {
            if let LinearTile::Warpgroup(own) = tile {
                let weight = tensor_map(
                    operands.weight,
                    [product.rows, product.cols],
                    tile.features(),
                )?;
                let input = tensor_map(
                    operands.input,
                    [product.tokens, product.cols],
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
