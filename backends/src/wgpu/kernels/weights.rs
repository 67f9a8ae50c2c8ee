//! Reads a shard of a matrix, whose rows are as `model/weights/affine.rs` and `fp8.rs` describe them, or else in bf16.

use cubecl::prelude::*;

use crate::model::{AffineQuant, Matrix, ScalePrecision, WeightFormat};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(in crate::wgpu) struct RowFormat {
    pub cols: usize,
    words: usize,
    /// bf16 is read as codes of 16 bits with no scales, and FP8 as codes of 8 bits in groups that share a scale.
    quant: AffineQuant,
    is_fp8: bool,
}

impl RowFormat {
    pub fn of(matrix: &Matrix) -> Self {
        let codes = |bits, group_size| AffineQuant {
            bits,
            group_size,
            scales: ScalePrecision::F16,
        };
        Self {
            cols: matrix.cols,
            is_fp8: matches!(matrix.format, WeightFormat::Fp8(_)),
            words: matrix.row_words(),
            quant: match matrix.format {
                WeightFormat::Bf16 => codes(16, 1),
                WeightFormat::Fp8(scales) => codes(8, scales.span(matrix.cols)),
                WeightFormat::Affine(quant) => quant,
            },
        }
    }

    pub(super) fn is_quantized(self) -> bool {
        self.quant.bits < 16
    }
}

/// The f16 in the low half of a word. It is built from integers, as a GPU may flush what is subnormal.
#[cube]
fn widen_half(word: u32) -> f32 {
    let exponent = (word >> 10) & 31u32;
    let digits = (word & 1023u32) | select(exponent == 0u32, 0u32, 1024u32);
    let power = select(exponent == 31u32, 255u32, exponent.max(1u32) + 102u32);
    f32::cast_from(digits) * f32::reinterpret((power << 23) | ((word & 0x8000u32) << 16))
}

/// An E4M3 code, built from integers for the same reason.
#[cube]
fn widen_fp8(code: u32) -> f32 {
    let exponent = (code >> 3) & 15u32;
    let digits = (code & 7u32) | select(exponent == 0u32, 0u32, 8u32);
    f32::cast_from(digits)
        * f32::reinterpret(((exponent.max(1u32) + 117u32) << 23) | ((code & 0x80u32) << 24))
}

/// One weight of a table, which is never in FP8, from a shard that is bound as words.
#[cube]
pub(super) fn weight_at(
    shard: &Array<u32>,
    row: usize,
    col: usize,
    #[comptime] format: RowFormat,
) -> f32 {
    let per_word = comptime!(format.quant.per_word());
    let start = row * format.words;
    let code = (shard[start + col / per_word] >> (col % per_word * format.quant.bits) as u32)
        & comptime!(format.quant.max_code());
    if comptime!(format.is_quantized()) {
        let scale = shard
            [start + comptime!(format.quant.words(format.cols)) + col / format.quant.group_size];
        fma(
            f32::cast_from(code),
            widen_half(scale),
            widen_half(scale >> 16),
        )
    } else {
        f32::reinterpret(code << 16)
    }
}

/// Puts the `run`th eight weights of a row at `to[at..]`. A shard in bf16 is bound as vectors of four words, and any other as words.
#[cube]
pub(super) fn load_run<N: Size>(
    shard: &Array<Vector<u32, N>>,
    row: usize,
    run: usize,
    to: &mut Array<f32>,
    #[comptime] at: usize,
    #[comptime] format: RowFormat,
) {
    if comptime!(format.is_quantized()) {
        let bits = comptime!(format.quant.bits);
        let start = row * format.words;
        let packed = u32::cast_from(
            shard[start
                + comptime!(format.quant.words(format.cols))
                + run / comptime!(format.quant.group_size / 8)],
        );
        let scale = widen_half(packed);
        let bias = widen_half(packed >> 16);
        #[unroll]
        for part in 0..comptime!(bits / 4) {
            let word = u32::cast_from(shard[start + run * comptime!(bits / 4) + part]);
            #[unroll]
            for index in 0..comptime!(32 / bits) {
                let code =
                    (word >> comptime!((index * bits) as u32)) & comptime!(format.quant.max_code());
                to[comptime!(at + part * 32 / bits + index)] = if comptime!(format.is_fp8) {
                    widen_fp8(code) * f32::reinterpret(packed)
                } else {
                    fma(f32::cast_from(code), scale, bias)
                };
            }
        }
    } else {
        let words = shard[row * comptime!(format.cols / 8) + run];
        #[unroll]
        for pair in 0..4usize {
            to[comptime!(at + 2 * pair)] = f32::reinterpret(words[pair] << 16);
            to[comptime!(at + 2 * pair + 1)] = f32::reinterpret(words[pair] & 0xffff_0000u32);
        }
    }
}
