//! Matrix products over FP8 weights, which are widened to f32 on their way in. Inputs stay in f32.
//!
//! A panel has its codes as `[cols, 32]`, and then its scales as `[scales of a row, 32]`.
//!
//! Order of summation: the columns that share a scale make one chain, and those chains are scaled and added in ascending order.

use super::linear::{Fetch, PANEL};
use super::simd::{FP8_SHRINK, Kernel, LANES, Simd, prefetch};
use crate::model::Fp8Scales;

/// Rearranges the 32 rows of one panel.
pub(super) fn pack_panel(cols: usize, rows: &[u32], panel: &mut [u32]) {
    let (codes, scales) = panel.split_at_mut(PANEL * cols / 4);
    let codes = bytemuck::cast_slice_mut::<_, u8>(codes);
    for (feature, row) in rows.chunks(rows.len() / PANEL).enumerate() {
        let (own_codes, own_scales) = row.split_at(cols / 4);
        for (col, code) in bytemuck::cast_slice(own_codes).iter().enumerate() {
            codes[col * PANEL + feature] = *code;
        }
        for (index, scale) in own_scales.iter().enumerate() {
            scales[index * PANEL + feature] = (f32::from_bits(*scale) * FP8_SHRINK).to_bits();
        }
    }
}

/// Copies `values`, times `scale` and `gain`.
#[inline(always)]
pub(super) fn pack_input(values: &[f32], norm: Option<(f32, &[f32])>, words: &mut [u32]) {
    let packed = bytemuck::cast_slice_mut(&mut words[..values.len()]);
    packed.copy_from_slice(values);
    if let Some((scale, gain)) = norm {
        for (value, gain) in packed.iter_mut().zip(gain) {
            *value *= scale * gain;
        }
    }
}

/// The sums of `V` vectors of a panel, from vector `first` on, for `T` tokens. As a kernel of its own, it is compiled once for all epilogues.
pub(super) struct Chains<'a, const T: usize, const V: usize> {
    pub scales: Fp8Scales,
    pub cols: usize,
    pub panel: &'a [u32],
    pub inputs: &'a [u32],
    pub first: usize,
    pub fetch: Fetch,
    pub out: &'a mut [[[f32; LANES]; 2]; T],
}

impl<const T: usize, const V: usize> Kernel for Chains<'_, T, V> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        let Self {
            cols,
            inputs,
            first,
            fetch,
            ..
        } = self;
        let stride = inputs.len() / T;
        assert!(cols <= stride && first + V <= 2);
        let input = |token: usize, col: usize| {
            // SAFETY: `token < T` and `col < cols`, which the assertion keeps inside the token's stride.
            f32::from_bits(unsafe { *inputs.get_unchecked(token * stride + col) })
        };
        let (codes, scales) = self.panel.split_at(PANEL * cols / 4);
        let columns: &[[[u8; LANES]; 2]] = bytemuck::cast_slice(codes);
        let scales: &[[[u32; LANES]; 2]] = bytemuck::cast_slice(scales);
        let mut sums = [[simd.splat(0.0); V]; T];
        let mut col = 0;
        for (columns, scales) in columns.chunks(self.scales.span(cols)).zip(scales) {
            let mut chains = [[simd.splat(0.0); V]; T];
            // Four columns are one word of each row.
            for four in columns.as_chunks::<4>().0 {
                for vector in 0..V {
                    prefetch(
                        fetch
                            .from
                            .wrapping_add(col / 4 * fetch.pace + vector * LANES),
                    );
                }
                for column in four {
                    for vector in 0..V {
                        let weights = simd.widen_fp8(&column[first + vector]);
                        for (token, chains) in chains.iter_mut().enumerate() {
                            chains[vector] =
                                simd.fma(chains[vector], weights, simd.splat(input(token, col)));
                        }
                    }
                    col += 1;
                }
            }
            for vector in 0..V {
                let scale = simd.load_floats(bytemuck::must_cast_ref(&scales[first + vector]));
                for token in 0..T {
                    sums[token][vector] =
                        simd.fma(sums[token][vector], chains[token][vector], scale);
                }
            }
        }
        for (out, sums) in self.out.iter_mut().zip(sums) {
            for vector in 0..V {
                out[first + vector] = simd.to_array(sums[vector]);
            }
        }
    }
}
