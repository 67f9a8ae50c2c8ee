//! Launches the operations that work on each token's row alone.

use super::driver::Address;
use super::forward::Pass;
use super::inputs::Section;
use super::kernels::BLOCK;
use super::wire::{self, NORMED};
use crate::Error;
use crate::model::*;

/// Which norm of the residual stream, as it is now, each of the normed registers holds.
pub(super) type Normed = [Option<Norm>; NORMED];

/// The first distinct norms that `ops` take of the residual stream before they change it.
fn next_norms(ops: &[Op]) -> Normed {
    let mut norms = Normed::default();
    for op in ops {
        let norm = match op {
            Op::Merge(_)
            | Op::Linear(Linear {
                epilogue: Epilogue::Residual | Epilogue::Logits,
                ..
            }) => break,
            Op::Linear(Linear {
                prologue: Prologue::Residual(Some(norm)),
                ..
            })
            | Op::Experts(Experts { norm, .. }) => Some(*norm),
            _ => continue,
        };
        if let Some(place) = norms
            .iter_mut()
            .find(|place| place.is_none() || **place == norm)
        {
            *place = norm;
        }
    }
    norms
}

impl Pass<'_> {
    /// Null for none.
    pub(super) fn vector(&self, vector: Option<VectorId>) -> Address {
        vector.map_or(0, |vector| {
            self.loaded.vectors.address + self.loaded.vector_offsets[vector.0]
        })
    }

    fn table(&self, id: MatrixId) -> wire::Table {
        let Matrix { cols, coding, .. } = self.loaded.program.matrices[id.0];
        let Coding { bits, group } = coding.unwrap_or(Coding { bits: 16, group: 0 });
        wire::Table {
            words: self.loaded.matrices[id.0].address,
            cols: cols as u32,
            bits: bits as u16,
            group: group as u16,
        }
    }

    pub(super) fn embed(&self, table: MatrixId, scale: f32) -> Result<(), Error> {
        let loaded = self.loaded;
        let grid = [self.extent.tokens, 1, 1];
        let (tokens, count) = self.section(Section::Tokens);
        let table = self.table(table);
        let last_sampled = loaded.last_sampled.address;
        let residual = self.scratch.residual.address;
        // SAFETY: these are the arguments of `embed`; see `new`.
        unsafe {
            loaded.kernels.embed.launch(
                self.stream,
                grid,
                &[&table, &tokens, &count, &last_sampled, &residual, &scale],
            )
        }?;
        for (frequencies, turns) in loaded.frequencies.iter().zip(&self.scratch.turns) {
            let mut kernel = loaded.kernels.rope_turns;
            kernel.threads = frequencies.bytes / size_of::<f32>();
            // SAFETY: these are the arguments of `rope_turns`; see `new`.
            unsafe {
                kernel.launch(
                    self.stream,
                    grid,
                    &[&frequencies.address, &tokens, &count, &turns.address],
                )
            }?;
        }
        Ok(())
    }

    /// The residual stream in bf16 after `norm`: of every token, or only of those that draw.
    pub(super) fn normed(&self, norm: Option<Norm>, draws_only: bool) -> Result<Address, Error> {
        let scratch = self.scratch;
        let mut held = self.normed.get();
        if let Some(index) = held
            .iter()
            .position(|held| held.is_some() && *held == norm && !draws_only)
        {
            return Ok(scratch.normed[index].address);
        }
        held[0] = norm.filter(|_| !draws_only);
        self.normed.set(held);
        let ((draws, count), rows) = match draws_only {
            true => (self.section(Section::Draws), self.extent.draws),
            false => (
                (0, scratch.inputs.count(Section::Tokens)),
                self.extent.tokens,
            ),
        };
        let residual = scratch.residual.address;
        let out = scratch.normed[0].address;
        let cols = self.loaded.program.hidden_size as u32;
        let kernels = &self.loaded.kernels;
        let grid = [rows, 1, 1];
        // SAFETY: these are the arguments of `rms_norm` and `narrow`; see `new`.
        unsafe {
            match norm {
                Some(Norm { gain, eps }) => kernels.rms_norm.launch(
                    self.stream,
                    grid,
                    &[
                        &residual,
                        &self.vector(Some(gain)),
                        &draws,
                        &count,
                        &out,
                        &cols,
                        &eps,
                    ],
                ),
                None => kernels
                    .narrow
                    .launch(self.stream, grid, &[&residual, &count, &out, &cols]),
            }
        }?;
        Ok(out)
    }

    pub(super) fn heads(&self, layer: usize) -> Result<(), Error> {
        let program = &self.loaded.program;
        let attention = self.loaded.program.layers[layer];
        let heads = program.projected_heads(layer);
        let arguments = wire::Heads {
            projected: self.scratch.branch.address,
            bias: self.vector(attention.bias),
            gains: self.vector(attention.norm.map(|norm| norm.gain)),
            count: self.scratch.inputs.count(Section::Tokens),
            stride: padded(heads * attention.heads.dim) as u32,
            heads: heads as u32,
            norms_values: attention.norms_values.into(),
            eps: attention.norm.map_or(0.0, |norm| norm.eps),
        };
        let kernel = self.loaded.kernels.heads[&attention.heads.dim];
        let grid = [self.extent.tokens, heads.div_ceil(kernel.threads / 32), 1];
        // SAFETY: these are the arguments of `heads`; see `new`.
        unsafe { kernel.launch(self.stream, grid, &[&arguments, &self.qkv_epilogue(layer)]) }
    }

    /// It also normalises the result for the operations that come `after` it.
    pub(super) fn merge(&self, merge: &Merge, after: &[Op]) -> Result<(), Error> {
        let norm = |norm: Option<Norm>| wire::Norm {
            gain: self.vector(norm.map(|norm| norm.gain)),
            eps: norm.map_or(0.0, |norm| norm.eps),
            padding: 0,
        };
        let scratch = self.scratch;
        let experts = &self.scratch.experts;
        let (branch, routed, norms) = match merge.terms {
            Terms::Branch => (scratch.branch.address, 0, [None; 2]),
            Terms::Routed => (0, experts.outputs.address, [None; 2]),
            Terms::Both(first, second) => (
                scratch.branch.address,
                experts.outputs.address,
                [Some(first), Some(second)],
            ),
        };
        self.normed.set(next_norms(after));
        let arguments = wire::Merge {
            residual: scratch.residual.address,
            branch,
            routed,
            weights: experts.weights.address,
            scale: self.vector(merge.scale),
            count: scratch.inputs.count(Section::Tokens),
            of_branch: norm(norms[0]),
            of_routed: norm(norms[1]),
            of_sum: norm(merge.norm),
            next: self.normed.get().map(norm),
            normed: scratch.normed.each_ref().map(|normed| normed.address),
        };
        let kernel = self
            .loaded
            .kernels
            .merge
            .expect("it is built for programs that merge");
        // SAFETY: this is the argument of `merge`; see `new`.
        unsafe { kernel.launch(self.stream, [self.extent.tokens, 1, 1], &[&arguments]) }
    }

    pub(super) fn inject(&self, inject: &Inject) -> Result<(), Error> {
        let loaded = self.loaded;
        let scratch = self.scratch;
        let (tokens, count) = self.section(Section::Tokens);
        let first = (inject.layer * inject.width) as u64;
        let arguments = wire::Inject {
            table: self.table(inject.table),
            projected: scratch.projected.address + 4 * first,
            branch: scratch.branch.address,
            gain: self.vector(Some(inject.norm.gain)),
            out: scratch.gated.address,
            width: inject.width as u32,
            first: first as u32,
            eps: inject.norm.eps,
            scale: inject.scale,
            activation: inject.activation.coefficients(),
        };
        // SAFETY: these are the arguments of `inject`; see `new`.
        unsafe {
            loaded.kernels.inject.launch(
                self.stream,
                [self.extent.tokens, 1, 1],
                &[&arguments, &tokens, &count, &loaded.last_sampled.address],
            )
        }
    }

    pub(super) fn softcap(&self, cap: f32) -> Result<(), Error> {
        let width = padded(self.loaded.program.vocab_size);
        let logits = self.scratch.logits.address;
        let count = self.scratch.inputs.count(Section::Draws);
        let grid = [width.div_ceil(4 * BLOCK), self.extent.draws, 1];
        if self.extent.draws == 0 {
            return Ok(());
        }
        // SAFETY: these are the arguments of `softcap`; see `new`.
        unsafe {
            self.loaded.kernels.softcap.launch(
                self.stream,
                grid,
                &[&logits, &count, &(width as u32), &cap],
            )
        }
    }
}
