//! One weight of a checkpoint, mapped for as long as it is read so that loading never holds a whole file.

use std::sync::LazyLock;

use half::{bf16, f16};
use memmap2::Mmap;
use safetensors::Dtype;

use super::integer::IntegerTensor;
use crate::model::gguf::BlockTensor;
use crate::model::{FP8_BLOCK_COLS, Fp8Scales, WeightFormat, from_e4m3};

pub(in crate::model) enum StoredTensor {
    Float(FloatTensor),
    Transposed(TransposedTensor),
    Fp8(Fp8Tensor),
    Integer(IntegerTensor),
    Blocks(BlockTensor),
}

pub(in crate::model) struct FloatTensor {
    pub dtype: Dtype,
    pub bytes: Mmap,
}

/// A stack of matrices, each of which is stored column by column.
pub(in crate::model) struct TransposedTensor {
    pub values: FloatTensor,
    /// The rows and columns of one matrix.
    pub shape: [usize; 2],
}

/// FP8 values, with a scale for each block. A block may be a part of a row, a row, or the whole matrix.
pub(in crate::model) struct Fp8Tensor {
    pub values: FloatTensor,
    pub scales: FloatTensor,
    /// The rows and columns of one matrix. A tensor may stack one for each expert.
    pub shape: [usize; 2],
    pub block: [usize; 2],
}

static E4M3: LazyLock<[f32; 256]> =
    LazyLock::new(|| std::array::from_fn(|code| from_e4m3(code as u8)));

impl FloatTensor {
    fn read<T>(&self, start: usize, out: &mut [T], convert: impl Fn(f32) -> T) {
        fn fill<T, const N: usize>(bytes: &[u8], out: &mut [T], decode: impl Fn([u8; N]) -> T) {
            for (value, stored) in out.iter_mut().zip(bytes.as_chunks().0) {
                *value = decode(*stored);
            }
        }
        let bytes = &self.bytes[start * (self.dtype.bitsize() / 8)..];
        match self.dtype {
            Dtype::BF16 => fill(bytes, out, |b| convert(bf16::from_le_bytes(b).into())),
            Dtype::F16 => fill(bytes, out, |b| convert(f16::from_le_bytes(b).into())),
            Dtype::F32 => fill(bytes, out, |b| convert(f32::from_le_bytes(b))),
            Dtype::I64 => fill(bytes, out, |b| convert(i64::from_le_bytes(b) as f32)),
            Dtype::F8_E4M3 => {
                let table = &*E4M3;
                fill(bytes, out, |[byte]| convert(table[usize::from(byte)]));
            }
            Dtype::F8_E8M0 => fill(bytes, out, |[byte]| {
                convert(2_f32.powi(i32::from(byte) - 127))
            }),
            other => unreachable!("{other} passed the check"),
        }
    }

    pub fn get(&self, index: usize) -> f32 {
        let mut value = [0.0];
        self.read(index, &mut value, |value| value);
        value[0]
    }
}

impl TransposedTensor {
    fn read<T>(&self, start: usize, out: &mut [T], convert: impl Fn(f32) -> T) {
        let [rows, cols] = self.shape;
        for (value, index) in out.iter_mut().zip(start..) {
            let row = index / cols;
            *value = convert(
                self.values
                    .get((row / rows * cols + index % cols) * rows + row % rows),
            );
        }
    }
}

impl Fp8Tensor {
    /// The kernels' scales that can take this tensor's, if there are any.
    pub fn scales(&self) -> Option<Fp8Scales> {
        let [_, block_cols] = self.block;
        if block_cols >= self.shape[1] {
            Some(Fp8Scales::Row)
        } else {
            block_cols
                .is_multiple_of(FP8_BLOCK_COLS)
                .then_some(Fp8Scales::Block)
        }
    }

    fn scale_at(&self, row: usize, col: usize) -> f32 {
        let [rows, cols] = self.shape;
        let [block_rows, block_cols] = self.block;
        let scale_row = row / rows * rows.div_ceil(block_rows) + row % rows / block_rows;
        self.scales
            .get(scale_row * cols.div_ceil(block_cols) + col / block_cols)
    }

    /// Copies a row's codes, unchanged, into a format whose scales are no coarser than [`scales`](Self::scales).
    pub fn copy_row(&self, row: usize, to: Fp8Scales, out: &mut [u32]) {
        let cols = self.shape[1];
        to.copy(
            &self.values.bytes[row * cols..][..cols],
            |col| self.scale_at(row, col),
            out,
        );
    }

    fn read<T>(&self, mut start: usize, mut out: &mut [T], convert: impl Fn(f32) -> T) {
        let cols = self.shape[1];
        let block_cols = self.block[1];
        while !out.is_empty() {
            let col = start % cols;
            let scale = self.scale_at(start / cols, col);
            let len = (block_cols - col % block_cols)
                .min(cols - col)
                .min(out.len());
            let (run, rest) = out.split_at_mut(len);
            self.values.read(start, run, |value| convert(value * scale));
            start += len;
            out = rest;
        }
    }
}

impl StoredTensor {
    /// The format in memory that loses nothing of it, or else bf16.
    pub fn format(&self) -> WeightFormat {
        match self {
            Self::Blocks(tensor) => WeightFormat::Affine(tensor.quant()),
            Self::Float(_) | Self::Transposed(_) => WeightFormat::Bf16,
            Self::Fp8(tensor) => tensor
                .scales()
                .map_or(WeightFormat::Bf16, WeightFormat::Fp8),
            Self::Integer(tensor) => tensor
                .quant()
                .map_or(WeightFormat::Bf16, WeightFormat::Affine),
        }
    }

    /// Fills `out` with the values from index `start` on.
    pub fn read<T>(&self, start: usize, out: &mut [T], convert: impl Fn(f32) -> T) {
        match self {
            Self::Float(tensor) => tensor.read(start, out, convert),
            Self::Transposed(tensor) => tensor.read(start, out, convert),
            Self::Fp8(tensor) => tensor.read(start, out, convert),
            Self::Blocks(tensor) => tensor.read(start, out, convert),
            Self::Integer(tensor) => tensor.read(start, out, convert),
        }
    }
}
