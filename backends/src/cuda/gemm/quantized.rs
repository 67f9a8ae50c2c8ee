//! Puts quantised weights in the order in which quantized.cu's lanes read them; prelude.cuh describes it.

use half::bf16;
use rayon::prelude::*;

use crate::cuda::driver::Chip;
use crate::model::{AffineQuant, Fp8Scales, Matrix, ScalePrecision, WeightFormat, unpack_scale};

pub(in crate::cuda) const SLAB_ROWS: usize = 64;
/// The bytes of an input row that one record is multiplied by.
pub(in crate::cuda) const LINE_BYTES: usize = 128;
const RECORD_ROWS: usize = 16;
/// `WEIGHT_SHRINK` in prelude.cuh is 2 to this power.
const SHRINK_EXPONENT: i32 = 22;
/// A code that is read as a bf16 is too small by 2 to this power.
const SUBNORMAL_EXPONENT: i32 = 133;
/// The same for a level of FP4.
const FP4_EXPONENT: i32 = 127;

/// The layout of a quantised format on one kind of chip.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(in crate::cuda) struct Records {
    pub format: WeightFormat,
    /// Whether tensor cores multiply FP8 itself, so that the inputs must be in FP8 too.
    pub is_native_fp8: bool,
}

impl Records {
    pub fn new(chip: Chip, format: WeightFormat) -> Self {
        Self {
            format,
            is_native_fp8: chip.is_hopper && matches!(format, WeightFormat::Fp8(_)),
        }
    }

    pub fn line_cols(self) -> usize {
        if self.is_native_fp8 {
            LINE_BYTES
        } else {
            LINE_BYTES / 2
        }
    }

    /// The columns that share a word of scales, or 0 if a whole row does.
    pub fn group(self) -> usize {
        match self.format {
            WeightFormat::Affine(quant) => quant.scale_span(),
            WeightFormat::Fp8(Fp8Scales::Block) => crate::model::FP8_BLOCK_COLS,
            WeightFormat::Fp8(Fp8Scales::Row) | WeightFormat::Bf16 => 0,
        }
    }

    /// The bits of a code that do not lie apart.
    fn low_bits(self) -> usize {
        self.format.bits() / 4 * 4
    }

    /// The bytes of codes that one row has in a line.
    fn code_bytes(self) -> usize {
        self.line_cols() * self.format.bits() / 8
    }

    /// The words of scales that one row has in a line.
    fn scale_sets(self) -> usize {
        match self.group() {
            0 => 0,
            group => self.line_cols().div_ceil(group),
        }
    }

    /// The bytes of a slab's four records for one line.
    pub fn slab_line_bytes(self) -> usize {
        SLAB_ROWS * (self.code_bytes() + 4 * self.scale_sets())
    }

    /// Rearranges the loaded `rows` of `matrix`, on the current rayon pool.
    pub fn arrange(self, matrix: &Matrix, rows: &[u32]) -> Vec<u32> {
        let line_words = self.slab_line_bytes() / 4;
        let lines = matrix.cols.div_ceil(self.line_cols());
        let slab_words = lines * line_words + if self.group() == 0 { SLAB_ROWS } else { 0 };
        let row_words = matrix.row_words();
        let mut slabs = vec![0; matrix.padded_rows() / SLAB_ROWS * slab_words];
        let work = slabs
            .par_chunks_mut(slab_words)
            .zip(rows.par_chunks(SLAB_ROWS * row_words));
        work.for_each(|(slab, rows)| {
            let (records, row_scales) = slab.split_at_mut(lines * line_words);
            for (index, record) in records.chunks_mut(line_words / 4).enumerate() {
                let own_rows =
                    &rows[index % 4 * RECORD_ROWS * row_words..][..RECORD_ROWS * row_words];
                self.fill_record(record, own_rows, matrix.cols, index / 4);
            }
            for (scale, row) in row_scales.iter_mut().zip(rows.chunks(row_words)) {
                *scale = row[row_words - 1];
            }
        });
        slabs
    }

    /// Columns past the last are zeros.
    fn fill_record(self, record: &mut [u32], rows: &[u32], cols: usize, line: usize) {
        let (codes, scales) = record.split_at_mut(RECORD_ROWS * self.code_bytes() / 4);
        let mut lines = [[0; LINE_BYTES]; RECORD_ROWS];
        let mut high_words = [[0_u32; 4]; RECORD_ROWS];
        let low_bytes = self.line_cols() * self.low_bits() / 8;
        for (index, row) in rows.chunks(rows.len() / RECORD_ROWS).enumerate() {
            let (row_codes, row_scales) = row.split_at(cols * self.format.bits() / 32);
            let (lows, highs) = row_codes.split_at(cols * self.low_bits() / 32);
            let copy = |words: &[u32], bytes: usize, to: &mut [u8]| {
                let rest = &bytemuck::cast_slice::<_, u8>(words)[line * bytes..];
                let len = rest.len().min(bytes);
                to[..len].copy_from_slice(&rest[..len]);
            };
            copy(lows, low_bytes, &mut lines[index]);
            copy(
                highs,
                self.code_bytes() - low_bytes,
                bytemuck::cast_slice_mut(&mut high_words[index]),
            );
            for set in 0..self.scale_sets() {
                let stored = row_scales.get(line * self.line_cols() / self.group() + set);
                scales[set * RECORD_ROWS + index] =
                    stored.map_or(0, |&word| self.scale_word(word, index));
            }
        }
        let (codes, high_codes) = codes.split_at_mut(RECORD_ROWS * low_bytes / 4);
        self.fill_high_bits(high_codes, &high_words);
        for (piece, lanes) in codes.as_chunks_mut::<4>().0.chunks_mut(32).enumerate() {
            for (lane, words) in lanes.iter_mut().enumerate() {
                let pair = [&lines[lane / 4 * 2], &lines[lane / 4 * 2 + 1]];
                *words =
                    std::array::from_fn(|index| self.code_word(pair, lane % 4, 4 * piece + index));
            }
        }
    }

    /// Takes the high bits that each row has in one line, and places them as [`Self::code_word`] places nibbles.
    fn fill_high_bits(self, out: &mut [u32], rows: &[[u32; 4]; RECORD_ROWS]) {
        let WeightFormat::Affine(quant @ AffineQuant { bits: 5 | 6, .. }) = self.format else {
            return;
        };
        let mask = 0x1111_1111 * ((1 << quant.high_bits()) - 1);
        let lines = rows.map(|words| {
            let mut line = [0; LINE_BYTES];
            for (bytes, col) in line
                .as_chunks_mut()
                .0
                .iter_mut()
                .zip((0..self.line_cols()).step_by(8))
            {
                let (index, shift) = quant.high_place(col);
                *bytes = (words[index] >> shift & mask).to_le_bytes();
            }
            line
        });
        for lane in 0..32 {
            let pair = [&lines[lane / 4 * 2], &lines[lane / 4 * 2 + 1]];
            for step in 0..4 {
                let before = step * quant.high_bits();
                out[before / 4 * 32 + lane] |= self.code_word(pair, lane % 4, step) << (before % 4);
            }
        }
    }

    /// The `index`th word of the lane that has the `quarter`th share of the columns in a pair of rows.
    #[inline]
    fn code_word(self, [even, odd]: [&[u8; LINE_BYTES]; 2], quarter: usize, index: usize) -> u32 {
        if self.is_native_fp8 {
            let row = if index.is_multiple_of(2) { even } else { odd };
            u32::from_le_bytes(row.as_chunks().0[index / 2 * 4 + quarter])
        } else if self.low_bits() == 8 {
            let at = 8 * index + 2 * quarter;
            u32::from_le_bytes([even[at], odd[at], even[at + 1], odd[at + 1]])
        } else {
            let at = 8 * index + quarter;
            let spread = |byte: u8| u32::from(byte & 15) | u32::from(byte >> 4) << 16;
            spread(even[at])
                | spread(odd[at]) << 4
                | spread(even[at + 4]) << 8
                | spread(odd[at + 4]) << 12
        }
    }

    fn scale_word(self, loaded: u32, row: usize) -> u32 {
        match self.format {
            WeightFormat::Affine(AffineQuant::MXFP4) => {
                let factor =
                    |scale: f32| bf16::from_f32(scale * 2_f32.powi(FP4_EXPONENT - SHRINK_EXPONENT));
                bytemuck::must_cast(unpack_scale(loaded).map(factor))
            }
            WeightFormat::Affine(quant) if quant.scales == ScalePrecision::Bf16 => {
                // The codes of an odd row are read four bits higher.
                let place = if quant.bits == 4 && row % 2 == 1 {
                    16.0
                } else {
                    1.0
                };
                let [scale, bias] = unpack_scale(loaded);
                let factor = scale * 2_f32.powi(SUBNORMAL_EXPONENT - SHRINK_EXPONENT) / place;
                bytemuck::must_cast(
                    [factor, bias / 2_f32.powi(SHRINK_EXPONENT)].map(bf16::from_f32),
                )
            }
            _ => loaded,
        }
    }
}
