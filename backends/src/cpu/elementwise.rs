//! The small operations, which work on each token's row alone.

use half::slice::HalfFloatSliceExt;
use rayon::prelude::*;

use super::epilogue::rotate;
use super::forward::{LoadedModel, Pass, TASK_ROWS};
use super::simd::{LANES, activate, exp, sigmoid};
use crate::KvDtype;
use crate::model::kv_quant::hadamard;
use crate::model::{LayerId, MatrixId, Norm, PerLayerEmbedding, SigmoidGate, ValueId};
use crate::plan::AddNorm;

/// Divides by the root of the mean square. Sixteen interleaved runs are summed, and then the runs.
fn normalize(values: &mut [f32], eps: f32, gain: Option<&[f32]>) {
    let mut runs = [0.0; LANES];
    for chunk in values.as_chunks::<LANES>().0 {
        for (run, value) in runs.iter_mut().zip(chunk) {
            *run += value * value;
        }
    }
    let scale = 1.0 / (runs.iter().sum::<f32>() / values.len() as f32 + eps).sqrt();
    for value in values.iter_mut() {
        *value *= scale;
    }
    for (value, gain) in values.iter_mut().zip(gain.unwrap_or_default()) {
        *value *= gain;
    }
}

fn add(sums: &mut [f32], terms: &[f32]) {
    for (sum, term) in sums.iter_mut().zip(terms) {
        *sum += term;
    }
}

impl LoadedModel {
    pub(super) fn rms_norm(&self, norm: Norm, values: &mut [f32]) {
        normalize(values, norm.eps, Some(&self.vectors[norm.gain.0]));
    }
}

impl Pass<'_> {
    /// Calls `kernel` with the index and the contents of each row of `output`, in parallel.
    pub(super) fn write_rows(
        &mut self,
        output: ValueId,
        kernel: impl Fn(&Self, usize, &mut [f32]) + Sync,
    ) {
        let count = self.row_count(output);
        self.write(output, |pass, buffer, stride| {
            let rows = buffer[..count * stride].par_chunks_mut(stride).enumerate();
            rows.with_min_len(TASK_ROWS)
                .for_each(|(index, row)| kernel(pass, index, row));
        });
    }

    pub(super) fn embedding(&mut self, table: MatrixId, scale: f32, output: ValueId) {
        self.write_rows(output, |pass, token, row| {
            match pass.batch.image_row(&pass.batch.tokens[token]) {
                Some(embedding) => embedding.convert_to_f32_slice(row),
                None => pass.loaded.matrices[table.0].read_row(
                    pass.token_id(token) as usize,
                    0,
                    scale,
                    row,
                ),
            }
        });
    }

    pub(super) fn qk_norm_rope(&mut self, qkv: ValueId, layer: LayerId, queries: ValueId) {
        let loaded = self.loaded;
        let attention = loaded.program.attention(layer);
        let pages = loaded.pages(layer);
        let heads = attention.heads;
        let width = loaded.program.layers[layer.0].projected_heads() * heads.dim;
        let first_column = loaded.program.layers[layer.0].first_column();
        self.write_rows(queries, |pass, token, queries| {
            let cos_sin = &pass.workspace.cos_sin[attention.rope][token * heads.dim..];
            let mut row = pass.input(qkv).row(token)[first_column..][..width].to_vec();
            if let Some(bias) = attention.bias {
                add(&mut row, &loaded.vectors[bias.0]);
            }
            for (index, head) in row.chunks_mut(heads.dim).enumerate() {
                let is_query = index < heads.query;
                let is_value = index >= heads.query + heads.kv;
                match attention.norm {
                    Some(norm) if !is_value => {
                        let first = if is_query { 0 } else { heads.dim };
                        normalize(head, norm.eps, Some(&loaded.vectors[norm.gain.0][first..]));
                    }
                    Some(norm) if attention.norms_values => normalize(head, norm.eps, None),
                    _ => {}
                }
                if !is_value {
                    for (values, cos_sin) in
                        head.as_chunks_mut().0.iter_mut().zip(cos_sin.chunks(LANES))
                    {
                        *values = rotate(values, cos_sin);
                    }
                    if pages.dtype != KvDtype::Bf16 {
                        hadamard(head);
                    }
                }
                if is_query {
                    if let Some(scaling) = attention.query_scaling {
                        let factor = scaling.at(pass.batch.tokens[token].position);
                        for value in head.iter_mut() {
                            *value *= factor;
                        }
                    }
                    queries[index * heads.dim..][..heads.dim].copy_from_slice(head);
                } else {
                    let line = pages.line(pass.batch, token, index - heads.query);
                    // SAFETY: the step was validated, so no other token has this position of this page.
                    unsafe { pages.write_head(line, head) };
                }
            }
        });
    }

    pub(super) fn add_norm(&mut self, op: &AddNorm) {
        let loaded = self.loaded;
        let scale = op.scale.map_or(1.0, |scale| loaded.vectors[scale.0][0]);
        self.write_rows(op.output, |pass, token, residual| {
            let mut dense = op
                .dense
                .map(|dense| pass.input(dense).row(token)[..residual.len()].to_vec());
            if let Some((dense, bias)) = dense.as_mut().zip(op.bias) {
                add(dense, &loaded.vectors[bias.0]);
            }
            let routed = op
                .routed
                .map(|routed| pass.sum_expert_outputs(routed, token));
            let mut terms = match (dense, routed, op.term_norms) {
                (Some(mut dense), Some(mut routed), Some([dense_norm, routed_norm])) => {
                    loaded.rms_norm(dense_norm, &mut dense);
                    loaded.rms_norm(routed_norm, &mut routed);
                    add(&mut dense, &routed);
                    dense
                }
                (dense, routed, _) => dense.or(routed).expect("it has a term"),
            };
            if let Some(norm) = op.norm {
                loaded.rms_norm(norm, &mut terms);
            }
            for (value, term) in residual.iter_mut().zip(terms) {
                *value = (*value + term) * scale;
            }
        });
    }

    pub(super) fn per_layer_embedding(&mut self, op: PerLayerEmbedding, output: ValueId) {
        let loaded = self.loaded;
        let coefficients = op.activation.coefficients();
        self.write_rows(output, |pass, token, output| {
            let mut projected =
                pass.input(op.projected).row(token)[op.first_column..][..op.width].to_vec();
            loaded.rms_norm(op.norm, &mut projected);
            loaded.matrices[op.table.0].read_row(
                pass.token_id(token) as usize,
                op.first_column,
                op.scale,
                output,
            );
            let gates = pass.input(op.gate).row(token);
            for ((value, projected), &gate) in output.iter_mut().zip(projected).zip(gates) {
                *value = activate(coefficients, gate) * (projected + *value);
            }
        });
    }

    pub(super) fn sigmoid_gate(&mut self, op: SigmoidGate, output: ValueId) {
        self.write_rows(output, |pass, token, values| {
            let gates = &pass.input(op.gates).row(token)[op.first_column..];
            for (column, value) in values.iter_mut().enumerate() {
                *value *= sigmoid(gates[column * usize::from(op.is_per_column)]);
            }
        });
    }

    pub(super) fn softcap(&mut self, cap: f32, output: ValueId) {
        let count = self.row_count(output);
        self.write(output, |_, values, stride| {
            values[..count * stride]
                .par_chunks_mut(1 << 14)
                .for_each(|values| {
                    for value in values {
                        *value = cap - 2.0 * cap / (1.0 + exp(*value * (2.0 / cap)));
                    }
                });
        });
    }
}
