//! One weight of a checkpoint, mapped for as long as it is read so that loading never holds a whole file.

use std::sync::LazyLock;

use half::{bf16, f16};
use memmap2::Mmap;
use safetensors::Dtype;

use super::integer::IntegerTensor;
use crate::model::WeightFormat;

pub(in crate::model) enum StoredTensor {
    Float(FloatTensor),
    Fp8(Fp8Tensor),
    Integer(IntegerTensor),
}

pub(in crate::model) struct FloatTensor {
    pub dtype: Dtype,
    pub bytes: Mmap,
}

/// FP8 values, with a scale for each block. A block may be a part of a row, a row, or the whole matrix.
pub(in crate::model) struct Fp8Tensor {
    pub values: FloatTensor,
    pub scales: FloatTensor,
    /// The rows and columns of one matrix. A tensor may stack one for each expert.
    pub shape: [usize; 2],
    pub block: [usize; 2],
}

/// E4M3 has a sign, four bits of exponent with a bias of 7, and three of mantissa. It has a NaN but no infinity.
static E4M3: LazyLock<[f32; 256]> = LazyLock::new(|| {
    std::array::from_fn(|byte| {
        let exponent = (byte >> 3 & 15) as i32;
        let mantissa = (byte & 7) as f32 / 8.0;
        let magnitude = match exponent {
            _ if byte & 0x7f == 0x7f => f32::NAN,
            0 => mantissa / 64.0,
            _ => (1.0 + mantissa) * 2_f32.powi(exponent - 7),
        };
        if byte < 0x80 { magnitude } else { -magnitude }
    })
});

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

impl Fp8Tensor {
    fn read<T>(&self, mut start: usize, mut out: &mut [T], convert: impl Fn(f32) -> T) {
        let [rows, cols] = self.shape;
        let [block_rows, block_cols] = self.block;
        while !out.is_empty() {
            let row = start / cols;
            let col = start % cols;
            let scale_row = row / rows * rows.div_ceil(block_rows) + row % rows / block_rows;
            let scale = self
                .scales
                .get(scale_row * cols.div_ceil(block_cols) + col / block_cols);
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
            Self::Float(_) | Self::Fp8(_) => WeightFormat::Bf16,
            Self::Integer(tensor) => tensor
                .quant()
                .map_or(WeightFormat::Bf16, WeightFormat::Affine),
        }
    }

    /// Fills `out` with the values from index `start` on.
    pub fn read<T>(&self, start: usize, out: &mut [T], convert: impl Fn(f32) -> T) {
        match self {
            Self::Float(tensor) => tensor.read(start, out, convert),
            Self::Fp8(tensor) => tensor.read(start, out, convert),
            Self::Integer(tensor) => tensor.read(start, out, convert),
        }
    }
}
