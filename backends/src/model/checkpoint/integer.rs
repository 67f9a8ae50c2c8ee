//! Weights that are stored as integer codes, with a scale and an offset for each group of columns.
//!
//! MLX, AWQ, GPTQ and compressed-tensors all come to `code * scale + bias`, and differ only in where the bits lie.

use half::f16;
use memmap2::Mmap;
use safetensors::Dtype;

use super::tensor::FloatTensor;
use crate::model::{AffineQuant, ScalePrecision, pack_scale};

/// Where each of eight neighbouring columns lies in one of AWQ's words.
const AWQ_NIBBLES: [usize; 8] = [0, 4, 1, 5, 2, 6, 3, 7];

/// A matrix of small unsigned integers, as it is stored.
pub(super) struct PackedMatrix {
    pub bytes: Mmap,
    pub bits: usize,
    pub order: BitOrder,
    /// The bytes of one stored row.
    pub row_bytes: usize,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum BitOrder {
    /// Each row is one little-endian stream of bits.
    AlongRows,
    /// The same, with the nibbles of each word shuffled.
    Awq,
    /// Each column of 32-bit words is one such stream.
    DownColumns,
    /// Signed bytes, which are read as 128 more than their value.
    SignedBytes,
}

impl PackedMatrix {
    fn get(&self, row: usize, col: usize) -> u32 {
        let index = match self.order {
            BitOrder::SignedBytes => {
                return u32::from(self.bytes[row * self.row_bytes + col] ^ 0x80);
            }
            BitOrder::AlongRows => col,
            BitOrder::Awq => col - col % 8 + AWQ_NIBBLES[col % 8],
            BitOrder::DownColumns => row,
        };
        let stream_byte = |at: usize| {
            u32::from(match self.order {
                BitOrder::DownColumns => self.bytes[at / 4 * self.row_bytes + 4 * col + at % 4],
                _ => self.bytes[row * self.row_bytes + at],
            })
        };
        let first_bit = index * self.bits;
        let mut window = stream_byte(first_bit / 8);
        if first_bit % 8 + self.bits > 8 {
            window |= stream_byte(first_bit / 8 + 1) << 8;
        }
        window >> (first_bit % 8) & ((1 << self.bits) - 1)
    }
}

pub(super) enum Offsets {
    /// MLX's, which are added after scaling.
    Biases(FloatTensor),
    /// The zero point is half the range of the codes.
    Symmetric,
    /// The zero points are `offset` more than is stored.
    ZeroPoints { stored: PackedMatrix, offset: u32 },
}

pub(in crate::model) struct IntegerTensor {
    pub(super) codes: PackedMatrix,
    pub(super) scales: FloatTensor,
    pub(super) offsets: Offsets,
    /// All tensors have a column for each of the weight's rows, as in AWQ and GPTQ.
    pub(super) is_transposed: bool,
    pub(super) rows: usize,
    pub(super) cols: usize,
    pub(super) group_size: usize,
    /// Each column's group, if GPTQ's activation order has scattered them.
    pub(super) group_of_column: Option<Vec<usize>>,
}

impl IntegerTensor {
    /// The kernels' format that holds the same codes, if there is one.
    pub fn quant(&self) -> Option<AffineQuant> {
        let quant = AffineQuant::for_columns(self.codes.bits.next_multiple_of(4), self.group_size)?;
        (self.group_of_column.is_none() && self.cols.is_multiple_of(quant.group_size)).then(|| {
            AffineQuant {
                scales: self.scale_precision(),
                ..quant
            }
        })
    }

    fn scale_precision(&self) -> ScalePrecision {
        let biases_follow = match &self.offsets {
            Offsets::Biases(biases) => biases.dtype == Dtype::BF16,
            // The scale times a power of two needs no more digits.
            Offsets::Symmetric => true,
            Offsets::ZeroPoints { .. } => false,
        };
        match biases_follow && self.scales.dtype == Dtype::BF16 {
            true => ScalePrecision::Bf16,
            false => ScalePrecision::F16,
        }
    }

    fn get(&self, matrix: &PackedMatrix, row: usize, col: usize) -> u32 {
        match self.is_transposed {
            true => matrix.get(col, row),
            false => matrix.get(row, col),
        }
    }

    /// The scale and the bias of a group. A bias that follows from a zero point uses the scale after `round`.
    fn scale_and_bias(&self, row: usize, group: usize, round: impl Fn(f32) -> f32) -> [f32; 2] {
        let index = match self.is_transposed {
            true => group * self.rows + row,
            false => row * self.cols.div_ceil(self.group_size) + group,
        };
        let scale = round(self.scales.get(index));
        let levels = 1 << self.codes.bits;
        let zero = match &self.offsets {
            Offsets::Biases(biases) => return [scale, biases.get(index)],
            Offsets::Symmetric => levels / 2,
            Offsets::ZeroPoints { stored, offset } => {
                (self.get(stored, row, group) + offset) % levels
            }
        };
        [scale, -(zero as f32) * scale]
    }

    pub(super) fn read<T>(&self, start: usize, out: &mut [T], convert: impl Fn(f32) -> T) {
        let mut current = None;
        let [mut scale, mut bias] = [0.0; 2];
        for (value, index) in out.iter_mut().zip(start..) {
            let row = index / self.cols;
            let col = index % self.cols;
            let group = self
                .group_of_column
                .as_ref()
                .map_or(col / self.group_size, |groups| groups[col]);
            if current != Some((row, group)) {
                current = Some((row, group));
                [scale, bias] = self.scale_and_bias(row, group, |scale| scale);
            }
            *value = convert(self.get(&self.codes, row, col) as f32 * scale + bias);
        }
    }

    /// Copies a row's codes, unchanged, into a format with as many bits or more and with groups no longer than [`quant`](Self::quant)'s.
    pub fn copy_row(&self, row: usize, to: AffineQuant, out: &mut [u32]) {
        let (codes, scales) = out.split_at_mut(to.words(self.cols));
        let stored = &self.codes;
        if stored.order == BitOrder::AlongRows && stored.bits == to.bits {
            let words = stored.bytes[row * stored.row_bytes..].as_chunks().0;
            for (word, bytes) in codes.iter_mut().zip(words) {
                *word = u32::from_le_bytes(*bytes);
            }
        } else {
            to.pack(codes, |col| self.get(stored, row, col));
        }
        for (word, col) in scales.iter_mut().zip((0..).step_by(to.group_size)) {
            let [scale, bias] = self.scale_and_bias(row, col / self.group_size, |scale| {
                f16::from_f32(scale).into()
            });
            *word = pack_scale(scale, bias);
        }
    }
}
