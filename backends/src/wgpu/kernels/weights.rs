//! Reads a shard of a matrix, whose rows are as `model/weights/affine.rs` and `fp8.rs` describe them, or else in bf16.
//!
//! A shard lies in panels of 32 rows, as `[row_words, 32]`. So one load gives a thread the same word of four
//! neighbouring rows, a quad, and eight threads read a whole cache line. Every weight is widened by the same operations in
//! every kernel.

use cubecl::prelude::*;

use super::pages::word_of;
use super::{Floats, Packed};
use crate::model::{AffineQuant, Levels, Matrix, ScalePrecision, WeightFormat};

pub(in crate::wgpu) const PANEL_ROWS: usize = 32;
const PANEL_QUADS: usize = PANEL_ROWS / 4;
/// The columns that are widened together.
pub(super) const RUN: usize = 8;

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
            levels: Levels::Asymmetric,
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

    /// The words of codes that [`fetch`] reads for `span` columns, without their high bits.
    fn low_words(self, span: usize) -> usize {
        span / self.quant.per_word()
    }

    fn high_words(self, span: usize) -> usize {
        (span * self.quant.high_bits()).div_ceil(32)
    }

    /// Those and the word of scales.
    pub(super) fn fetched_words(self, span: usize) -> usize {
        self.low_words(span) + self.high_words(span) + usize::from(self.is_quantized())
    }
}

/// Where the first word of the quad that starts at `row` is.
#[cube]
pub(super) fn quad_start(row: usize, #[comptime] format: RowFormat) -> usize {
    row / PANEL_ROWS * comptime!(format.words * PANEL_QUADS) + row % PANEL_ROWS / 4
}

/// Reads what a quad has for the `index`th span of 8, 16 or 32 columns.
#[cube]
pub(super) fn fetch(
    shard: &Array<Packed>,
    quad: usize,
    index: usize,
    fetched: &mut Array<Packed>,
    #[comptime] span: usize,
    #[comptime] format: RowFormat,
) {
    let count = comptime!(format.low_words(span));
    let first = quad + index * comptime!(count * PANEL_QUADS);
    #[unroll]
    for word in 0..count {
        fetched[word] = shard[first + comptime!(word * PANEL_QUADS)];
    }
    let first_high = index * comptime!(span * format.quant.high_bits() / 8);
    #[unroll]
    for word in 0..comptime!(format.high_words(span)) {
        let line = comptime!(format.low_words(format.cols) + word) + first_high / 4;
        // The span's first high bits are moved to the bottom of each nibble.
        fetched[comptime!(count + word)] =
            shard[quad + line * PANEL_QUADS] >> Packed::new(first_high as u32 % 4);
    }
    if comptime!(format.is_quantized()) {
        let line = comptime!(format.quant.words(format.cols))
            + index / comptime!(format.quant.scale_span() / span);
        let mut scales = shard[quad + line * PANEL_QUADS];
        if comptime!(format.quant.levels != Levels::Asymmetric && span <= format.quant.group_size) {
            // The span's own scale is moved to the low half.
            scales = scales
                >> Packed::new((index / comptime!(format.quant.group_size / span) % 2 * 16) as u32);
        }
        fetched[comptime!(format.fetched_words(span) - 1)] = scales;
    }
}

/// Moves bit `from` of each word to bit `to`, and keeps `bits` bits from there up.
#[cube]
fn move_field(
    words: Packed,
    #[comptime] from: usize,
    #[comptime] to: usize,
    #[comptime] bits: usize,
) -> Packed {
    let moved = if comptime!(from < to) {
        words << Packed::new(comptime!((to - from) as u32))
    } else {
        words >> Packed::new(comptime!((from - to) as u32))
    };
    moved & Packed::new(comptime!(((1u32 << bits) - 1) << to))
}

/// Widens floats of `bits` bits that start at bit `from`. No subnormal f32 comes up on the way, as a GPU may flush those.
#[cube]
fn widen_small_floats(
    words: Packed,
    #[comptime] from: usize,
    #[comptime] bits: usize,
    #[comptime] mantissa: usize,
) -> Floats {
    let bias = comptime!((1i32 << (bits - mantissa - 2)) - 1);
    let digits = move_field(words, from, comptime!(23 - mantissa), comptime!(bits - 1));
    let normal = Floats::reinterpret(digits + Packed::new(comptime!(((127 - bias) as u32) << 23)));
    // Where the exponent is zero this is the value, and elsewhere it is too large.
    let subnormal = fma(
        normal,
        Floats::new(2.0f32),
        Floats::new(comptime!(-2f32.powi(1 - bias))),
    );
    let sign = move_field(words, comptime!(from + bits - 1), 31usize, 1usize);
    Floats::reinterpret(Packed::reinterpret(normal.min(subnormal)) | sign)
}

/// The f16 values at bit `from`. One that is not finite stays so.
#[cube]
fn widen_halves(words: Packed, #[comptime] from: usize) -> Floats {
    let exponent = move_field(words, comptime!(from + 10), 0usize, 5usize);
    let all_ones =
        ((exponent + Packed::new(1u32)) >> Packed::new(5u32)) * Packed::new(0x7f80_0000u32);
    Floats::reinterpret(
        Packed::reinterpret(widen_small_floats(words, from, 16usize, 10usize)) | all_ones,
    )
}

/// `code * scale + bias`, for the codes at bit `from`. GPUs convert integers slowly, so a code is moved to bit `to` of a
/// mantissa instead, which gives it plus a power of two, and that power is taken out of the bias.
///
/// `one` keeps the power in a register. NVIDIA's instruction that masks and merges at once has room for only one constant.
#[cube]
fn dequantize(
    words: Packed,
    scale: Floats,
    bias: Floats,
    one: f32,
    #[comptime] from: usize,
    #[comptime] to: usize,
    #[comptime] bits: usize,
) -> Floats {
    let power = comptime!((1u32 << (23 - to)) as f32);
    let raised = move_field(words, from, to, bits) | Packed::new(u32::reinterpret(one * power));
    let lowered = fma(scale, Floats::new(comptime!(-power)), bias);
    fma(Floats::reinterpret(raised), scale, lowered)
}

/// The looked-up codes whose indices are at bit `from`, in the lowest byte of each word.
#[cube]
fn look_up(words: Packed, #[comptime] from: usize, #[comptime] levels: Levels) -> Packed {
    let table = comptime!(bytemuck::must_cast::<_, [u32; 4]>(
        levels.table().expect("the codes are indices")
    ));
    let indices = move_field(words, from, 0usize, 4usize);
    let mut codes = Packed::new(0u32);
    #[unroll]
    for row in 0..4usize {
        let index = indices[row];
        let is_odd_word = (index & 4u32) != 0u32;
        let word = select(
            index < 8u32,
            select(is_odd_word, comptime!(table[1]), comptime!(table[0])),
            select(is_odd_word, comptime!(table[3]), comptime!(table[2])),
        );
        codes[row] = word >> (index % 4u32 * 8u32);
    }
    codes
}

/// A quad's weights in one column of what [`fetch`] read, for integer codes.
#[cube]
fn widen_codes(
    fetched: &Array<Packed>,
    one: f32,
    #[comptime] col: usize,
    #[comptime] span: usize,
    #[comptime] format: RowFormat,
) -> Floats {
    let quant = comptime!(format.quant);
    let words = fetched[comptime!(col / quant.per_word())];
    let from = comptime!(col * 32 / quant.per_word() % 32);
    let scales = fetched[comptime!(format.fetched_words(span) - 1)];
    let scale = widen_halves(scales, comptime!(col / quant.group_size * 16));
    let bias = if comptime!(quant.levels == Levels::Asymmetric) {
        widen_halves(scales, 16usize)
    } else {
        scale * Floats::new(comptime!(-(quant.zero_code() as f32)))
    };
    if comptime!(quant.levels.table().is_some()) {
        dequantize(
            look_up(words, from, comptime!(quant.levels)),
            scale,
            bias,
            one,
            0usize,
            15usize,
            8usize,
        )
    } else if comptime!(quant.high_bits() > 0) {
        let place = comptime!(quant.high_place(col));
        let highs = fetched[comptime!(format.low_words(span) + place.0)];
        let code = move_field(words, from, 15usize, 4usize)
            | move_field(
                highs,
                comptime!(place.1),
                19usize,
                comptime!(quant.high_bits()),
            );
        dequantize(code, scale, bias, one, 15usize, 15usize, quant.bits)
    } else {
        // Three nibbles fit the top of a mantissa, so they share one shift.
        let to = comptime!(if quant.bits == 4 {
            11 + col % RUN % 3 * 4
        } else {
            15
        });
        dequantize(words, scale, bias, one, from, to, quant.bits)
    }
}

/// Gives a quad's weights in the `run`th eight columns of what [`fetch`] read.
#[cube]
pub(super) fn widen_run(
    fetched: &Array<Packed>,
    weights: &mut Array<Floats>,
    one: f32,
    #[comptime] run: usize,
    #[comptime] span: usize,
    #[comptime] format: RowFormat,
) {
    #[unroll]
    for index in 0..RUN {
        let col = comptime!(run * RUN + index);
        weights[index] = if comptime!(!format.is_quantized()) {
            let words = fetched[comptime!(col / 2)];
            Floats::reinterpret(move_field(words, comptime!(col % 2 * 16), 16usize, 16usize))
        } else if comptime!(format.is_fp8) {
            let scale = Floats::reinterpret(fetched[comptime!(format.low_words(span))]);
            widen_small_floats(
                fetched[comptime!(col / 4)],
                comptime!(col % 4 * 8),
                8usize,
                3usize,
            ) * scale
        } else {
            widen_codes(fetched, one, col, span, format)
        };
    }
}

/// Gives the `run`th eight weights of one row of a table.
#[cube]
pub(super) fn look_up_run(
    shard: &Array<Packed>,
    row: usize,
    run: usize,
    values: &mut Array<f32>,
    #[comptime] format: RowFormat,
) {
    let mut fetched = Array::<Packed>::new(comptime!(format.fetched_words(RUN)));
    fetch(
        shard,
        quad_start(row, format),
        run,
        &mut fetched,
        RUN,
        format,
    );
    let mut weights = Array::<Floats>::new(RUN);
    widen_run(&fetched, &mut weights, 1.0f32, 0usize, RUN, format);
    #[unroll]
    for col in 0..RUN {
        values[col] = f32::reinterpret(word_of(Packed::reinterpret(weights[col]), row % 4));
    }
}
