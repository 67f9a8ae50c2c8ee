//! Weights as integer codes of 4 or 8 bits.

use half::{bf16, f16};

/// Group-wise affine quantisation: a weight is `code * scale + bias`, with a scale and a bias for each group of columns.
///
/// A loaded row is its codes, packed from the low bits of each word up as MLX packs them, and then one word for each
/// group with the scale and the bias in f16. That type holds the bf16 values of real checkpoints too.
/// Kernels take 4 or 8 bits, in groups of 32 or 64. A checkpoint's groups may be longer.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct AffineQuant {
    pub bits: usize,
    pub group_size: usize,
    pub scales: ScalePrecision,
}

/// What the scales and biases of a matrix need. CUDA converts codes in fewer instructions if all are bf16 values.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum ScalePrecision {
    Bf16,
    F16,
}

const GROUP_SIZES: [usize; 2] = [64, 32];

pub(crate) fn pack_scale(scale: f32, bias: f32) -> u32 {
    bytemuck::must_cast([scale, bias].map(f16::from_f32))
}

pub(crate) fn unpack_scale(word: u32) -> [f32; 2] {
    bytemuck::must_cast::<_, [f16; 2]>(word).map(f32::from)
}

fn round_up_to_bf16(value: f32) -> f32 {
    let carry = if value > 0.0 { 0xffff } else { 0 };
    bf16::from_bits(((value.to_bits() + carry) >> 16) as u16).into()
}

impl AffineQuant {
    /// Uses the longest groups that divide a row of `cols` weights, if any do.
    pub fn for_columns(bits: usize, cols: usize) -> Option<Self> {
        let group_size = GROUP_SIZES
            .into_iter()
            .find(|size| cols.is_multiple_of(*size))?;
        Some(Self {
            bits,
            group_size,
            scales: ScalePrecision::Bf16,
        })
    }

    /// Whether this format can take the codes and scales of `other` unchanged.
    pub fn holds(self, other: Self) -> bool {
        other.bits <= self.bits
            && other.group_size >= self.group_size
            && other.scales <= self.scales
    }

    pub fn per_word(self) -> usize {
        32 / self.bits
    }

    pub fn max_code(self) -> u32 {
        (1 << self.bits) - 1
    }

    /// The words of `cols` codes.
    pub fn words(self, cols: usize) -> usize {
        cols / self.per_word()
    }

    /// The code of `col`, out of the word that holds it.
    pub fn code(self, word: u32, col: usize) -> u32 {
        word >> (col % self.per_word() * self.bits) & self.max_code()
    }

    /// Fills `words` with a code for each column.
    #[inline]
    pub fn pack(self, words: &mut [u32], code: impl Fn(usize) -> u32) {
        for (word, first) in words.iter_mut().zip((0..).step_by(self.per_word())) {
            *word = (0..self.per_word())
                .fold(0, |word, at| word | code(first + at) << (at * self.bits));
        }
    }

    /// Spreads each group's codes evenly from its least value to its greatest, with a scale and a bias in bf16.
    pub fn encode(self, values: &[f32], row: &mut [u32]) {
        let (codes, scales) = row.split_at_mut(self.words(values.len()));
        for ((values, codes), word) in values
            .chunks(self.group_size)
            .zip(codes.chunks_mut(self.words(self.group_size)))
            .zip(scales)
        {
            let (least, most) = values
                .iter()
                .fold((f32::MAX, f32::MIN), |(least, most), &value| {
                    (least.min(value), most.max(value))
                });
            // A weight that is not finite must still show in the logits.
            let is_finite = values
                .iter()
                .fold(true, |all, value| all & value.is_finite());
            let least = -round_up_to_bf16(-least);
            *word = pack_scale(
                round_up_to_bf16((most - least) / self.max_code() as f32),
                if is_finite { least } else { f32::NAN },
            );
            let [scale, bias] = unpack_scale(*word);
            let inverse = 1.0 / scale;
            let mut rounded = [0; GROUP_SIZES[0]];
            for (code, value) in rounded.iter_mut().zip(values) {
                *code = ((value - bias) * inverse + 0.5).min(self.max_code() as f32) as u32;
            }
            self.pack(codes, |col| rounded[col]);
        }
    }

    #[cfg(test)]
    pub fn decode(self, row: &[u32], cols: usize) -> impl Iterator<Item = f32> {
        (0..cols).map(move |col| {
            let [scale, bias] = unpack_scale(row[self.words(cols) + col / self.group_size]);
            self.code(row[self.words(col)], col) as f32 * scale + bias
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_weight_comes_back_within_half_a_step() {
        let mut values: Vec<f32> = (0..192)
            .map(|index| (index as f32 * 1.7).sin() * 0.3 + 0.1)
            .collect();
        values[64..128].fill(0.25);
        for (bits, group) in [(4, 64), (4, 32), (8, 64)] {
            let quant = AffineQuant {
                bits,
                group_size: group,
                scales: ScalePrecision::Bf16,
            };
            let mut row = vec![0; quant.words(192) + 192 / group];
            quant.encode(&values, &mut row);
            let worst = quant
                .decode(&row, 192)
                .zip(&values)
                .map(|(got, value)| (got - value).abs())
                .fold(0.0, f32::max);
            assert!(
                worst <= 0.301 / quant.max_code() as f32,
                "{quant:?}: {worst}"
            );
        }
    }
}
