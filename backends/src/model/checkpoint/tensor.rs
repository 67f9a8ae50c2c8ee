//! One tensor of a checkpoint, mapped for as long as it is read so that loading never holds a whole file.

use half::{bf16, f16};
use memmap2::Mmap;
use safetensors::Dtype;

use crate::model::{AffineQuant, pack_scale};

pub(in crate::model) enum StoredTensor {
    Float(FloatTensor),
    Quantized(Quantized),
}

pub(in crate::model) struct FloatTensor {
    pub dtype: Dtype,
    pub bytes: Mmap,
}

pub(in crate::model) struct Quantized {
    pub quant: AffineQuant,
    pub codes: Mmap,
    pub scales: FloatTensor,
    pub biases: FloatTensor,
}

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
            other => unreachable!("{other} passed the check"),
        }
    }
}

impl Quantized {
    fn word(&self, index: usize) -> u32 {
        u32::from_le_bytes(self.codes.as_chunks().0[index])
    }

    fn code(&self, index: usize) -> u32 {
        self.quant.code(self.word(self.quant.words(index)), index)
    }

    /// The scale and the bias of the value at `index`.
    fn scale(&self, index: usize) -> [f32; 2] {
        [&self.scales, &self.biases].map(|tensor| {
            let mut value = [0.0];
            tensor.read(index / self.quant.group_size, &mut value, |value| value);
            value[0]
        })
    }

    /// Copies `cols` values from `start` on, unchanged, into a row with as many bits or more.
    pub fn copy(&self, start: usize, cols: usize, to: AffineQuant, row: &mut [u32]) {
        let (codes, scales) = row.split_at_mut(to.words(cols));
        if to.bits == self.quant.bits {
            for (word, index) in codes.iter_mut().zip(to.words(start)..) {
                *word = self.word(index);
            }
        } else {
            to.pack(codes, |col| self.code(start + col));
        }
        for (word, index) in scales.iter_mut().zip((start..).step_by(to.group_size)) {
            let [scale, bias] = self.scale(index);
            *word = pack_scale(scale, bias);
        }
    }
}

impl StoredTensor {
    /// Fills `out` with the values from index `start` on.
    pub fn read<T>(&self, start: usize, out: &mut [T], convert: impl Fn(f32) -> T) {
        match self {
            Self::Float(plain) => plain.read(start, out, convert),
            Self::Quantized(quantized) => {
                let [mut scale, mut bias] = quantized.scale(start);
                for (value, index) in out.iter_mut().zip(start..) {
                    if index.is_multiple_of(quantized.quant.group_size) {
                        [scale, bias] = quantized.scale(index);
                    }
                    *value = convert(quantized.code(index) as f32 * scale + bias);
                }
            }
        }
    }
}
