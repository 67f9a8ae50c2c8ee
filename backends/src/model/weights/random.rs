//! Random weights that are the same on every run, for benchmarks and tests.

use half::bf16;
use rayon::prelude::*;

use super::fp8::{LARGEST, to_e4m3};
use super::{AffineQuant, Levels, Matrix, ScalePrecision, VectorPart, WeightFormat, pack_scale};
use crate::sampling::hash;

/// A matrix's values are uniform within `±bound`, from the random sequence `key`.
#[derive(Clone, Copy)]
pub(crate) struct RandomInit {
    pub key: u64,
    pub bound: f32,
}

impl RandomInit {
    pub fn new(index: usize, matrix: &Matrix) -> Self {
        Self {
            key: hash(0, index as u64),
            bound: (3.0 / matrix.cols as f32).sqrt(),
        }
    }

    pub fn fill(self, matrix: &Matrix, out: &mut [u32]) {
        match matrix.format {
            WeightFormat::Bf16 => self.fill_bf16(bytemuck::cast_slice_mut(out)),
            WeightFormat::Affine(quant) => self.fill_affine(matrix, quant, out),
            WeightFormat::Fp8(_) => self.fill_fp8(matrix, out),
        }
    }

    /// `cuda/kernels/random.cu` generates the same values.
    fn fill_bf16(self, out: &mut [bf16]) {
        let fours = out.as_chunks_mut::<4>().0.par_iter_mut().enumerate();
        fours.with_min_len(4096).for_each(|(index, four)| {
            let bits = hash(self.key, index as u64);
            *four = [0, 16, 32, 48]
                .map(|shift| bf16::from_f32(self.bound * signed_unit(bits >> shift)));
        });
    }

    /// Uses random codes, with scales of either sign that differ from group to group.
    fn fill_affine(self, matrix: &Matrix, quant: AffineQuant, out: &mut [u32]) {
        let round = |value| match quant.scales {
            ScalePrecision::Bf16 => bf16::from_f32(value).into(),
            ScalePrecision::F16 => value,
        };
        let scales = |bits: u64| {
            let edge =
                (self.bound * (1.0 + 0.25 * signed_unit(bits))).copysign(signed_unit(bits >> 16));
            let step = edge / quant.zero_code() as f32;
            match quant.levels {
                Levels::Asymmetric => {
                    pack_scale(round(-2.0 * edge / quant.max_code() as f32), round(edge))
                }
                // These scales are powers of two, and the levels spread as if evenly up to about 10.
                Levels::Fp4 => {
                    let power = |bits| {
                        ((self.bound / 10.0).log2() + signed_unit(bits))
                            .round()
                            .exp2()
                    };
                    pack_scale(power(bits), power(bits >> 32))
                }
                _ => pack_scale(step, step * (0.25 * signed_unit(bits >> 32) - 1.0)),
            }
        };
        self.fill_rows(matrix, out, |bits| bits as u32, scales);
    }

    /// Uses scales that differ from row to row, and from block to block.
    fn fill_fp8(self, matrix: &Matrix, out: &mut [u32]) {
        let codes = |bits: u64| {
            u32::from_le_bytes(
                [0, 16, 32, 48].map(|shift| to_e4m3(LARGEST * signed_unit(bits >> shift))),
            )
        };
        let scale = |bits| (self.bound / LARGEST * (1.0 + 0.25 * signed_unit(bits))).to_bits();
        self.fill_rows(matrix, out, codes, scale);
    }

    /// Makes each word of a quantised row from random bits: first those of its codes, and then those of its scales.
    fn fill_rows(
        self,
        matrix: &Matrix,
        out: &mut [u32],
        codes: impl Fn(u64) -> u32 + Sync,
        scales: impl Fn(u64) -> u32 + Sync,
    ) {
        let code_words = matrix.cols * matrix.format.bits() / 32;
        let rows = out.par_chunks_mut(matrix.row_words()).enumerate();
        rows.for_each(|(index, row)| {
            let key = hash(self.key, index as u64);
            for (at, word) in row.iter_mut().enumerate() {
                let bits = hash(key, at as u64);
                *word = if at < code_words {
                    codes(bits)
                } else {
                    scales(bits)
                };
            }
        });
    }
}

/// The values of a part that begins at index `first` among all of a model's vectors. Biases are small, or every token would choose the same experts.
pub(super) fn random_vector(part: &VectorPart, first: u64) -> Vec<f32> {
    let row_len = part.len / part.leading.iter().product::<usize>();
    let [centre, spread] = match part.is_bias {
        true => [0.0, (2.0 / (row_len as f32).sqrt()).min(0.25)],
        false => [1.0, 0.25],
    };
    let indices = first..first + part.len as u64;
    indices
        .map(|index| centre + spread * signed_unit(hash(u64::MAX, index)))
        .collect()
}

fn signed_unit(bits: u64) -> f32 {
    f32::from(bits as i16) / 32768.0
}
