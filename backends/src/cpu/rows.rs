//! The small operations, which work on each token's row alone.

use rayon::prelude::*;

use super::batch::Batch;
use super::forward::{Loaded, Scratch, TASK_ROWS};
use super::simd::{LANES, activate, exp};
use crate::KvDtype;
use crate::model::codec::spread;
use crate::model::{Inject, Merge, Norm, Terms, padded};

/// Divides by the root of the mean square. Sixteen interleaved runs are summed, and then the runs.
fn normalise(values: &mut [f32], eps: f32, gain: Option<&[f32]>) {
    let mut runs = [0.0; LANES];
    for chunk in values.as_chunks::<LANES>().0 {
        runs.iter_mut()
            .zip(chunk)
            .for_each(|(run, value)| *run += value * value);
    }
    let scale = 1.0 / (runs.iter().sum::<f32>() / values.len() as f32 + eps).sqrt();
    values.iter_mut().for_each(|value| *value *= scale);
    values
        .iter_mut()
        .zip(gain.unwrap_or_default())
        .for_each(|(value, gain)| *value *= gain);
}

fn add(sums: &mut [f32], terms: &[f32]) {
    sums.iter_mut()
        .zip(terms)
        .for_each(|(sum, term)| *sum += term);
}

/// The first `count` rows of a register, each after its index.
fn rows(
    register: &mut [f32],
    width: usize,
    count: usize,
) -> impl IndexedParallelIterator<Item = (usize, &mut [f32])> {
    register[..count * width]
        .par_chunks_mut(width)
        .enumerate()
        .with_min_len(TASK_ROWS)
}

impl Loaded {
    fn apply(&self, norm: Norm, values: &mut [f32]) {
        normalise(values, norm.eps, Some(&self.vectors[norm.gain.0]));
    }

    pub(super) fn heads(&self, layer: usize, batch: &Batch, scratch: &mut Scratch) {
        let attention = self.program.layers[layer];
        let pages = self.pages(layer);
        let count = batch.tokens.len();
        let heads = attention.heads;
        let turns = &scratch.turns[attention.rope];
        let width = self.program.projected_heads(layer) * heads.dim;
        let queries = rows(&mut scratch.queries, heads.query_width(), count);
        rows(&mut scratch.branch, padded(width), count)
            .zip(queries)
            .for_each(|((token, row), (_, queries))| {
                attention
                    .bias
                    .inspect(|bias| add(row, &self.vectors[bias.0]));
                for (index, head) in row[..width].chunks_mut(heads.dim).enumerate() {
                    let is_query = index < heads.query;
                    let is_value = index >= heads.query + heads.kv;
                    if let Some(norm) = attention
                        .norm
                        .filter(|_| !is_value || attention.norms_values)
                    {
                        let gain = self.vectors[norm.gain.0]
                            .chunks(heads.dim)
                            .nth(usize::from(!is_query));
                        normalise(head, norm.eps, gain.filter(|_| !is_value));
                    }
                    if !is_value {
                        for (values, turns) in head
                            .as_chunks_mut()
                            .0
                            .iter_mut()
                            .zip(turns[token * heads.dim..].chunks(LANES))
                        {
                            *values = super::epilogue::rotate(values, turns);
                        }
                        if pages.dtype != KvDtype::Bf16 {
                            spread(head);
                        }
                    }
                    if is_query {
                        queries[index * heads.dim..][..heads.dim].copy_from_slice(head);
                    } else {
                        // SAFETY: no other token has this position.
                        unsafe {
                            pages.write_head(pages.line(batch, token, index - heads.query), head)
                        };
                    }
                }
            });
    }

    pub(super) fn merge(&self, merge: &Merge, count: usize, scratch: &mut Scratch) {
        let hidden = self.program.hidden_size;
        let branch = &scratch.branch;
        let routes = &scratch.routes;
        let scale = merge.scale.map_or(1.0, |scale| self.vectors[scale.0][0]);
        rows(&mut scratch.residual, hidden, count).for_each(|(token, residual)| {
            let branch = || branch[token * padded(hidden)..][..hidden].to_vec();
            let mut terms = match merge.terms {
                Terms::Branch => branch(),
                Terms::Routed => routes.sum(token, hidden),
                Terms::Both(of_branch, of_routed) => {
                    let mut branch = branch();
                    let mut routed = routes.sum(token, hidden);
                    self.apply(of_branch, &mut branch);
                    self.apply(of_routed, &mut routed);
                    add(&mut branch, &routed);
                    branch
                }
            };
            merge.norm.inspect(|&norm| self.apply(norm, &mut terms));
            residual
                .iter_mut()
                .zip(terms)
                .for_each(|(value, term)| *value = (*value + term) * scale);
        });
    }

    pub(super) fn inject(&self, inject: &Inject, batch: &Batch, scratch: &mut Scratch) {
        let width = inject.width;
        let first = inject.layer * inject.width;
        let stride = padded(self.program.layers.len() * width);
        let coefficients = inject.activation.coefficients();
        rows(&mut scratch.gated, width, batch.tokens.len()).for_each(|(token, gated)| {
            let mut projected = scratch.projected[token * stride + first..][..width].to_vec();
            self.apply(inject.norm, &mut projected);
            self.matrices[inject.table.0].read_row(
                self.token_id(batch, token) as usize,
                first,
                inject.scale,
                gated,
            );
            for ((gated, projected), &gate) in gated
                .iter_mut()
                .zip(projected)
                .zip(&scratch.branch[token * padded(width)..])
            {
                *gated = activate(coefficients, gate) * (projected + *gated);
            }
        });
    }
}

pub(super) fn softcap(logits: &mut [f32], cap: f32) {
    logits.par_chunks_mut(1 << 14).for_each(|logits| {
        logits
            .iter_mut()
            .for_each(|logit| *logit = cap - 2.0 * cap / (1.0 + exp(*logit * (2.0 / cap))));
    });
}
