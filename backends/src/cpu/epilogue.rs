//! The epilogues of a linear on the CPU.

use super::linear::{Epilogue, PANEL};
use super::memory::Disjoint;
use super::pages::LayerPages;
use super::simd::{LANES, activate};
use crate::backend::Batch;

/// A buffer with `width` values for each token. Writes past the width, which come from a matrix's
/// padding, are dropped.
pub(super) struct OutputRows<'a> {
    values: Disjoint<'a, f32>,
    width: usize,
}

impl<'a> OutputRows<'a> {
    pub fn new(values: &'a mut [f32], width: usize) -> Self {
        let values = Disjoint::new(values);
        Self { values, width }
    }

    /// # Safety
    /// Nothing else may use these columns of this token meanwhile.
    #[inline(always)]
    #[expect(clippy::mut_from_ref, reason = "tasks write disjoint columns")]
    unsafe fn columns(&self, token: usize, first: usize, len: usize) -> &mut [f32] {
        let first = first.min(self.width);
        let len = len.min(self.width - first);
        // SAFETY: passed on to the caller.
        unsafe { self.values.write(token * self.width + first, len) }
    }
}

/// The number is the column of the first feature.
pub(super) struct Store<'a>(pub OutputRows<'a>, pub usize);

impl Epilogue for Store<'_> {
    #[inline(always)]
    unsafe fn put(&self, token: usize, feature: usize, values: &[f32; PANEL]) {
        // SAFETY: only this call has this token's panel.
        let out = unsafe { self.0.columns(token, self.1 + feature, PANEL) };
        for (out, value) in out.iter_mut().zip(values) {
            *out = *value;
        }
    }
}

pub(super) struct Add<'a>(pub OutputRows<'a>);

impl Epilogue for Add<'_> {
    #[inline(always)]
    unsafe fn put(&self, token: usize, feature: usize, values: &[f32; PANEL]) {
        // SAFETY: only this call has this token's panel.
        let out = unsafe { self.0.columns(token, feature, PANEL) };
        for (out, value) in out.iter_mut().zip(values) {
            *out += value;
        }
    }
}

/// The array holds the activation's coefficients.
pub(super) struct Gate<'a>(pub OutputRows<'a>, pub [f32; 2]);

impl Epilogue for Gate<'_> {
    #[inline(always)]
    unsafe fn put(&self, token: usize, feature: usize, values: &[f32; PANEL]) {
        let mut gated = [0.0; LANES];
        for (gated, [gate, up]) in gated.iter_mut().zip(values.as_chunks().0) {
            *gated = activate(self.1, *gate) * up;
        }
        // SAFETY: only this call has this token's panel.
        let out = unsafe { self.0.columns(token, feature / 2, LANES) };
        for (out, value) in out.iter_mut().zip(gated) {
            *out = value;
        }
    }
}

/// Adds each expert's own bias, if there are any, before another epilogue.
pub(super) struct Biased<'a, E> {
    /// `[experts, features]`, or empty.
    pub biases: &'a [f32],
    pub features: usize,
    /// The expert of each token.
    pub experts: &'a [usize],
    /// If the outputs are gates and ups, what [`MoeBiases`](crate::model::MoeBiases) clamps them to.
    pub limit: Option<f32>,
    pub then: E,
}

impl<E: Epilogue> Epilogue for Biased<'_, E> {
    #[inline(always)]
    unsafe fn put(&self, token: usize, feature: usize, values: &[f32; PANEL]) {
        let mut values = *values;
        if !self.biases.is_empty() {
            let biases = &self.biases[self.experts[token] * self.features + feature..];
            for (value, bias) in values.iter_mut().zip(biases) {
                *value += bias;
            }
        }
        if let Some(limit) = self.limit {
            for [gate, up] in values.as_chunks_mut().0 {
                *gate = gate.clamp(f32::NEG_INFINITY, limit);
                *up = up.clamp(-limit, limit) + 1.0;
            }
        }
        // SAFETY: passed on to the caller.
        unsafe { self.then.put(token, feature, &values) }
    }
}

pub(super) struct Qkv<'a> {
    pub queries: OutputRows<'a>,
    pub pages: LayerPages<'a>,
    pub batch: &'a Batch<'a>,
    /// `[tokens, head_dim / 2, (cos, sin)]`
    pub cos_sin: &'a [f32],
}

impl Epilogue for Qkv<'_> {
    #[inline(always)]
    unsafe fn put(&self, token: usize, feature: usize, values: &[f32; PANEL]) {
        let heads = self.pages.heads;
        // A head is a whole number of vectors, so each half of the panel lies in one head.
        for (half, values) in values.as_chunks::<LANES>().0.iter().enumerate() {
            let feature = feature + half * LANES;
            let head = feature / heads.dim;
            let at = feature % heads.dim;
            let cos_sin = &self.cos_sin[token * heads.dim + at..][..LANES];
            // SAFETY: only this call has this token's panel, and no other token has its position.
            unsafe {
                if head < heads.query {
                    let out = self.queries.columns(token, feature, LANES);
                    out.copy_from_slice(&rotate(values, cos_sin));
                } else if head < heads.query + 2 * heads.kv {
                    let values = if head < heads.query + heads.kv {
                        rotate(values, cos_sin)
                    } else {
                        *values
                    };
                    self.pages.write(
                        self.pages.line(self.batch, token, head - heads.query),
                        at,
                        &values,
                    );
                }
            }
        }
    }
}

#[inline(always)]
pub(super) fn rotate(values: &[f32; LANES], cos_sin: &[f32]) -> [f32; LANES] {
    let mut out = [0.0; LANES];
    for pair in (0..LANES).step_by(2) {
        let x = values[pair];
        let y = values[pair + 1];
        let cos = cos_sin[pair];
        let sin = cos_sin[pair + 1];
        out[pair] = x * cos - y * sin;
        out[pair + 1] = y * cos + x * sin;
    }
    out
}
