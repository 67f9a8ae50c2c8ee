//! GGUF's quantised types, and how their blocks become rows in memory with the same codes.

use half::f16;
use memmap2::Mmap;

use crate::model::{AffineQuant, Levels, ScalePrecision, pack_scale};

/// Every block is a whole number of runs of this many columns.
const RUN: usize = 32;
/// No type has a scale for fewer columns.
const HALF_RUN: usize = RUN / 2;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[expect(non_camel_case_types, reason = "these are ggml's names")]
pub(super) enum BlockType {
    Q4_0,
    Q4_1,
    Q5_0,
    Q5_1,
    Q8_0,
    Q4_K,
    Q5_K,
    Q6_K,
    IQ4_NL,
    IQ4_XS,
    MXFP4,
}

/// 32 neighbouring weights. Each is `level(code) * scale + bias`.
struct Run {
    codes: [u8; RUN],
    /// One for each half.
    scales: [f32; 2],
    /// It is zero unless the type is asymmetric.
    bias: f32,
}

pub(in crate::model) struct BlockTensor {
    pub(super) kind: BlockType,
    pub(super) bytes: Mmap,
    pub(super) cols: usize,
    /// MXFP4 in safetensors has its exponents apart, and neighbouring codes in each byte.
    pub(super) exponents: Option<Mmap>,
}

/// The factor on MXFP4's levels, which are twice its values.
fn mxfp4_scale(exponent: u8) -> f32 {
    match exponent {
        u8::MAX => f32::NAN,
        _ => 2_f32.powi(i32::from(exponent) - 128),
    }
}

fn half_at(block: &[u8], at: usize) -> f32 {
    f16::from_le_bytes([block[at], block[at + 1]]).into()
}

/// The low nibbles of 16 bytes, and then their high ones.
fn split_nibbles(bytes: &[u8]) -> [u8; RUN] {
    std::array::from_fn(|col| bytes[col % HALF_RUN] >> (col / HALF_RUN * 4) & 15)
}

/// A word of fifth bits, and then nibbles.
fn five_bit_codes(bytes: &[u8]) -> [u8; RUN] {
    let nibbles = split_nibbles(&bytes[4..]);
    std::array::from_fn(|col| nibbles[col] | (bytes[col / 8] >> (col % 8) & 1) << 4)
}

/// The 6-bit scale and minimum of one run of a Q4_K or Q5_K block, as the factors of its code and of -1.
fn k_scale_and_minimum(block: &[u8], run: usize) -> (f32, f32) {
    let packed = &block[4..16];
    let [scale, minimum] = match run {
        ..4 => [packed[run] & 63, packed[run + 4] & 63],
        _ => [
            packed[run + 4] & 15 | packed[run - 4] >> 6 << 4,
            packed[run + 4] >> 4 | packed[run] >> 6 << 4,
        ],
    };
    (
        half_at(block, 0) * f32::from(scale),
        half_at(block, 2) * f32::from(minimum),
    )
}

impl BlockType {
    /// The columns and the bytes of one block.
    pub fn size(self) -> (usize, usize) {
        match self {
            Self::Q4_0 | Self::IQ4_NL => (32, 18),
            Self::Q4_1 => (32, 20),
            Self::Q5_0 => (32, 22),
            Self::Q5_1 => (32, 24),
            Self::Q8_0 => (32, 34),
            Self::Q4_K => (256, 144),
            Self::Q5_K => (256, 176),
            Self::Q6_K => (256, 210),
            Self::IQ4_XS => (256, 136),
            Self::MXFP4 => (32, 17),
        }
    }

    fn quant(self) -> AffineQuant {
        let (bits, group_size, levels) = match self {
            Self::Q4_0 => (4, RUN, Levels::Symmetric),
            Self::Q5_0 => (5, RUN, Levels::Symmetric),
            Self::Q8_0 => (8, RUN, Levels::Symmetric),
            Self::Q6_K => (6, HALF_RUN, Levels::Symmetric),
            Self::Q4_1 | Self::Q4_K => (4, RUN, Levels::Asymmetric),
            Self::Q5_1 | Self::Q5_K => (5, RUN, Levels::Asymmetric),
            Self::IQ4_NL | Self::IQ4_XS => (4, RUN, Levels::Nonlinear),
            Self::MXFP4 => return AffineQuant::MXFP4,
        };
        AffineQuant {
            bits,
            group_size,
            scales: ScalePrecision::F16,
            levels,
        }
    }

    fn run(self, block: &[u8], run: usize) -> Run {
        let uniform = |codes, scale, bias| Run {
            codes,
            scales: [scale; 2],
            bias,
        };
        let first = half_at(block, 0);
        match self {
            Self::Q4_0 | Self::IQ4_NL => uniform(split_nibbles(&block[2..]), first, 0.0),
            Self::MXFP4 => uniform(split_nibbles(&block[1..]), mxfp4_scale(block[0]), 0.0),
            Self::Q4_1 => uniform(split_nibbles(&block[4..]), first, half_at(block, 2)),
            Self::Q5_0 => uniform(five_bit_codes(&block[2..]), first, 0.0),
            Self::Q5_1 => uniform(five_bit_codes(&block[4..]), first, half_at(block, 2)),
            Self::Q8_0 => uniform(std::array::from_fn(|col| block[2 + col] ^ 0x80), first, 0.0),
            Self::Q4_K | Self::Q5_K => {
                let (scale, minimum) = k_scale_and_minimum(block, run);
                // Two runs share 32 bytes of nibbles, which end the block.
                let nibbles = &block[block.len() - 128 + run / 2 * RUN..];
                let mut codes: [u8; RUN] =
                    std::array::from_fn(|col| nibbles[col] >> (run % 2 * 4) & 15);
                if self == Self::Q5_K {
                    for (code, fifth_bits) in codes.iter_mut().zip(&block[16..]) {
                        *code |= (fifth_bits >> run & 1) << 4;
                    }
                }
                uniform(codes, scale, -minimum)
            }
            Self::Q6_K => {
                // Each half of the block has 64 bytes of nibbles and 32 of high bits.
                let within = run % 4;
                let nibbles = &block[run / 4 * 64 + within % 2 * RUN..];
                let high_bits = &block[128 + run / 4 * RUN..];
                let scale = |half: usize| {
                    half_at(block, 208) * f32::from(block[192 + 2 * run + half].cast_signed())
                };
                Run {
                    codes: std::array::from_fn(|col| {
                        nibbles[col] >> (within / 2 * 4) & 15
                            | (high_bits[col] >> (2 * within) & 3) << 4
                    }),
                    scales: [scale(0), scale(1)],
                    bias: 0.0,
                }
            }
            Self::IQ4_XS => {
                let low = block[4 + run / 2] >> (run % 2 * 4) & 15;
                let high = block[2 + run / 4] >> (run % 4 * 2) & 3;
                let scale = first * (f32::from(low | high << 4) - 32.0);
                uniform(split_nibbles(&block[8 + run * HALF_RUN..]), scale, 0.0)
            }
        }
    }
}

impl BlockTensor {
    /// Takes gpt-oss's two tensors, which have 16 bytes and one byte for every 32 columns.
    pub fn mxfp4(blocks: Mmap, scales: Mmap, cols: usize) -> Self {
        Self {
            kind: BlockType::MXFP4,
            bytes: blocks,
            cols,
            exponents: Some(scales),
        }
    }

    /// The format in memory that holds its codes.
    pub fn quant(&self) -> AffineQuant {
        let quant = self.kind.quant();
        match self.cols.is_multiple_of(quant.scale_span()) {
            true => quant,
            false => quant.with_biases(),
        }
    }

    /// The `index`th run of the whole tensor.
    fn run(&self, index: usize) -> Run {
        if let Some(exponents) = &self.exponents {
            let bytes = &self.bytes[index * HALF_RUN..][..HALF_RUN];
            return Run {
                codes: std::array::from_fn(|col| bytes[col / 2] >> (col % 2 * 4) & 15),
                scales: [mxfp4_scale(exponents[index]); 2],
                bias: 0.0,
            };
        }
        let (cols, bytes) = self.kind.size();
        let runs = cols / RUN;
        self.kind
            .run(&self.bytes[index / runs * bytes..][..bytes], index % runs)
    }

    pub fn read<T>(&self, mut start: usize, mut out: &mut [T], convert: impl Fn(f32) -> T) {
        let own = self.kind.quant();
        while !out.is_empty() {
            let run = self.run(start / RUN);
            let values = out
                .split_off_mut(..out.len().min(RUN - start % RUN))
                .expect("it is no longer");
            for (value, col) in values.iter_mut().zip(start % RUN..) {
                let code = run.codes[col];
                let level = match own.levels {
                    Levels::Asymmetric => f32::from(code),
                    levels => levels.look_up(code.into()) as f32 - own.zero_code() as f32,
                };
                *value = convert(level * run.scales[col / HALF_RUN] + run.bias);
            }
            start += values.len();
        }
    }

    /// Copies a row's codes into a format that [holds](AffineQuant::holds) them. A K-quant's two factors become one scale in f16.
    pub fn copy_row(&self, row: usize, to: AffineQuant, out: &mut [u32]) {
        let own = self.kind.quant();
        let runs =
            Vec::from_iter((0..self.cols / RUN).map(|run| self.run(row * self.cols / RUN + run)));
        let (codes, scales) = out.split_at_mut(to.words(self.cols));
        let stored = |col: usize| runs[col / RUN].codes[col % RUN];
        let recentred = match to.levels {
            Levels::Symmetric => to.zero_code() - own.zero_code(),
            _ => 0,
        };
        if own.levels.table().is_some() && to.levels != own.levels {
            to.pack(codes, |col| own.levels.look_up(stored(col).into()));
        } else {
            to.pack(codes, |col| u32::from(stored(col)) + recentred);
        }
        let scale_at = |col: usize| runs[col / RUN].scales[col % RUN / HALF_RUN];
        for (word, col) in scales.iter_mut().zip((0..).step_by(to.scale_span())) {
            let scale = f32::from(f16::from_f32(scale_at(col)));
            let second = match (to.levels, own.levels) {
                (Levels::Asymmetric, Levels::Asymmetric) => runs[col / RUN].bias,
                (Levels::Asymmetric, _) => -(own.zero_code() as f32) * scale,
                _ => scale_at(col + to.group_size),
            };
            *word = pack_scale(scale, second);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::WeightFormat;
    use crate::sampling::hash;
    use BlockType::*;

    /// Random blocks whose f16 factors are all of a usual size.
    fn random_row(kind: BlockType, cols: usize) -> BlockTensor {
        let (block_cols, block_bytes) = kind.size();
        let mut bytes = memmap2::MmapMut::map_anon(cols / block_cols * block_bytes).unwrap();
        for (index, byte) in (0..).zip(bytes.iter_mut()) {
            *byte = hash(kind as u64, index) as u8;
        }
        for block in bytes.chunks_mut(block_bytes) {
            if kind == MXFP4 {
                block[0] = 116 + block[0] % 8;
            }
            for high_byte in [1, 3, block_bytes - 1] {
                block[high_byte] = block[high_byte] & 0x87 | 0x18;
            }
        }
        BlockTensor {
            kind,
            bytes: bytes.make_read_only().unwrap(),
            exponents: None,
            cols,
        }
    }

    #[test]
    fn a_row_keeps_its_values_beside_one_of_any_other_type() {
        let kinds = [
            Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, Q4_K, Q5_K, Q6_K, IQ4_NL, IQ4_XS, MXFP4,
        ];
        for cols in [512, 96] {
            let fitting = kinds.into_iter().filter(|kind| cols % kind.size().0 == 0);
            let tensors = Vec::from_iter(fitting.map(|kind| random_row(kind, cols)));
            for (tensor, other) in tensors
                .iter()
                .flat_map(|a| tensors.iter().map(move |b| (a, b)))
            {
                let format = WeightFormat::common(
                    [tensor, other].map(|tensor| WeightFormat::Affine(tensor.quant())),
                );
                let WeightFormat::Affine(to) = format else {
                    assert!([tensor.kind, other.kind].contains(&Q6_K));
                    continue;
                };
                assert!(to.holds(tensor.quant()));
                let mut values = vec![0.0; cols];
                tensor.read(0, &mut values, |value| value);
                let mut row = vec![0; format.row_words(cols)];
                tensor.copy_row(0, to, &mut row);
                let largest = values.iter().fold(0.0, |most, value| value.abs().max(most));
                for (got, value) in to.decode(&row, cols).zip(values) {
                    assert!(
                        (got - value).abs() <= largest / 512.0,
                        "{:?} as {to:?}",
                        tensor.kind
                    );
                }
            }
        }
    }
}
