//! Weights as integer codes of 4, 5, 6 or 8 bits.

use half::{bf16, f16};

/// Group-wise affine quantisation: a weight is `code * scale + bias`, with a scale and a bias for each group of columns.
///
/// A loaded row is its codes, packed from the low bits of each word up as MLX packs them, and then its words of scales,
/// which hold two f16 values each. That type holds the bf16 values of real checkpoints too. A checkpoint's groups may be longer.
///
/// Codes of 5 and 6 bits are stored as those of 4 are, and followed by words with their high bits. Each of those serves four or two
/// words of nibbles: its nibble `n` has the high bits of their nibbles `n`, with the first word's lowest.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct AffineQuant {
    pub bits: usize,
    pub group_size: usize,
    pub scales: ScalePrecision,
    pub levels: Levels,
}

/// What a code stands for, and so what a word of scales holds. Either way, such a word serves 32 or 64 columns.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Levels {
    /// The word has one group's scale and its bias.
    Asymmetric,
    /// The word has two groups' scales, and the middle code stands for zero.
    Symmetric,
    /// The same for 8-bit codes, each of which is stored as its index in [`NONLINEAR_CODES`].
    Nonlinear,
    /// The same with [`FP4_CODES`]. The scales are powers of two.
    Fp4,
}

impl Levels {
    /// The 8-bit code for each stored one, if they are indices.
    pub fn table(self) -> Option<[u8; 16]> {
        match self {
            Self::Nonlinear => Some(NONLINEAR_CODES),
            Self::Fp4 => Some(FP4_CODES),
            Self::Asymmetric | Self::Symmetric => None,
        }
    }

    /// The code that a stored one stands for.
    pub fn look_up(self, stored: u32) -> u32 {
        self.table()
            .map_or(stored, |table| table[stored as usize].into())
    }
}

/// Twice the values of E2M1, plus 128.
const FP4_CODES: [u8; 16] = [
    128, 129, 130, 131, 132, 134, 136, 140, 128, 127, 126, 125, 124, 122, 120, 116,
];

/// The levels of GGUF's IQ4 types, plus 128.
const NONLINEAR_CODES: [u8; 16] = [
    1, 24, 45, 63, 79, 93, 106, 118, 129, 141, 153, 166, 181, 197, 217, 241,
];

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
    pub const MXFP4: Self = Self {
        bits: 4,
        group_size: 32,
        scales: ScalePrecision::Bf16,
        levels: Levels::Fp4,
    };

    /// Uses the longest groups that divide a row of `cols` weights, if any do.
    pub fn for_columns(bits: usize, cols: usize) -> Option<Self> {
        let group_size = GROUP_SIZES
            .into_iter()
            .find(|size| cols.is_multiple_of(*size))?;
        Some(Self {
            bits,
            group_size,
            scales: ScalePrecision::Bf16,
            levels: Levels::Asymmetric,
        })
    }

    /// Whether this format can take the codes and scales of `other` unchanged.
    pub fn holds(self, other: Self) -> bool {
        self.common(other) == Some(self)
    }

    /// The same weights with a bias for each group.
    pub fn with_biases(self) -> Self {
        Self {
            bits: self.code_bits(),
            levels: Levels::Asymmetric,
            ..self
        }
    }

    /// The smallest format that takes the codes and scales of both unchanged, if kernels have one.
    pub fn common(self, other: Self) -> Option<Self> {
        let mut common = Self {
            bits: self.bits.max(other.bits),
            group_size: self.group_size.min(other.group_size),
            scales: self.scales.max(other.scales),
            levels: self.levels,
        };
        if self.levels != other.levels {
            common.bits = self.code_bits().max(other.code_bits());
            common.scales = ScalePrecision::F16;
            common.levels = match [self.levels, other.levels].contains(&Levels::Asymmetric) {
                true => Levels::Asymmetric,
                false => Levels::Symmetric,
            };
        }
        (common.scale_span() >= 32).then_some(common)
    }

    /// The bits of a code once it has been looked up.
    fn code_bits(self) -> usize {
        match self.levels {
            Levels::Nonlinear | Levels::Fp4 => 8,
            _ => self.bits,
        }
    }

    /// The bits of a code that lie apart from the others.
    pub fn high_bits(self) -> usize {
        self.bits % 4
    }

    /// The codes whose low bits share a word.
    pub fn per_word(self) -> usize {
        32 / (self.bits - self.high_bits())
    }

    pub fn max_code(self) -> u32 {
        (1 << self.bits) - 1
    }

    /// The words of `cols` codes, with their high bits.
    pub fn words(self, cols: usize) -> usize {
        cols * self.bits / 32
    }

    /// The columns that one word of scales serves.
    pub fn scale_span(self) -> usize {
        match self.levels {
            Levels::Asymmetric => self.group_size,
            _ => 2 * self.group_size,
        }
    }

    /// The code that stands for zero where there is no bias.
    pub fn zero_code(self) -> u32 {
        1 << (self.code_bits() - 1)
    }

    /// The word with the high bits of `col`, counted from the first such word, and their place in it.
    pub fn high_place(self, col: usize) -> (usize, usize) {
        let before = col / 8 * self.high_bits();
        (before / 4, col % 8 * 4 + before % 4)
    }

    /// The weight in `col`, out of the words of a row of `cols`.
    pub fn weight_at(self, word: impl Fn(usize) -> u32, cols: usize, col: usize) -> f32 {
        let low_bits = self.bits - self.high_bits();
        let mut code = word(col / self.per_word()) >> (col * low_bits % 32) & ((1 << low_bits) - 1);
        if self.high_bits() > 0 {
            let (index, shift) = self.high_place(col);
            code |= (word(cols / 8 + index) >> shift << 4) & self.max_code();
        }
        code = self.levels.look_up(code);
        let halves = unpack_scale(word(self.words(cols) + col / self.scale_span()));
        match self.levels {
            Levels::Asymmetric => code as f32 * halves[0] + halves[1],
            _ => (code as f32 - self.zero_code() as f32) * halves[col / self.group_size % 2],
        }
    }

    /// Fills `words` with a code for each column.
    #[inline]
    pub fn pack(self, words: &mut [u32], code: impl Fn(usize) -> u32) {
        let low_bits = self.bits - self.high_bits();
        let (lows, highs) = words.split_at_mut(words.len() * low_bits / self.bits);
        highs.fill(0);
        for (word, first) in lows.iter_mut().zip((0..).step_by(self.per_word())) {
            *word = 0;
            let mut high = 0;
            for at in 0..self.per_word() {
                let code = code(first + at);
                *word |= (code & ((1 << low_bits) - 1)) << (at * low_bits);
                high |= code >> low_bits << (at * low_bits);
            }
            let (index, shift) = self.high_place(first);
            if let Some(word) = highs.get_mut(index) {
                *word |= high << shift;
            }
        }
    }

    /// Spreads each group's codes evenly from its least value to its greatest, with a scale and a bias in bf16. The levels must be asymmetric.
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
        (0..cols).map(move |col| self.weight_at(|index| row[index], cols, col))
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
                levels: Levels::Asymmetric,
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
