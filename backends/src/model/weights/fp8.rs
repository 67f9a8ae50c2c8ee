//! Weights as 8-bit floats in E4M3: a sign, four bits of exponent with a bias of 7, and three of mantissa.
//! The type has a NaN but no infinity.
//!
//! A loaded row is its codes, and then its scales in f32. Kernels do not look for NaN among the codes, so a row that has one gets NaN for its scales.

/// The columns that share a scale in [`Fp8Scales::Block`].
pub(crate) const FP8_BLOCK_COLS: usize = 128;
pub(super) const LARGEST: f32 = 448.0;
const NAN_CODE: u8 = 0x7f;

/// Which weights of a row share a scale.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum Fp8Scales {
    Row,
    Block,
}

pub(crate) fn from_e4m3(code: u8) -> f32 {
    let exponent = i32::from(code >> 3 & 15);
    let mantissa = f32::from(code & 7) / 8.0;
    let magnitude = match exponent {
        _ if code & 0x7f == NAN_CODE => f32::NAN,
        0 => mantissa / 64.0,
        _ => (1.0 + mantissa) * 2_f32.powi(exponent - 7),
    };
    if code < 0x80 { magnitude } else { -magnitude }
}

/// The nearest code, with ties to even. Larger values become the largest.
#[inline]
pub(super) fn to_e4m3(value: f32) -> u8 {
    /// Adding this leaves a count of subnormal steps in the low bits of the mantissa.
    const SUBNORMAL_ROUNDER: f32 = 16_384.0;
    let magnitude = value.abs().min(LARGEST);
    let bits = magnitude.to_bits();
    let code = if magnitude < 1.0 / 64.0 {
        (magnitude + SUBNORMAL_ROUNDER).to_bits()
    } else {
        ((bits + 0x7_ffff + (bits >> 20 & 1)) >> 20) - (120 << 3)
    };
    code as u8 | (value.to_bits() >> 24) as u8 & 0x80
}

impl Fp8Scales {
    /// The columns that share a scale, in a row of `cols`.
    pub fn span(self, cols: usize) -> usize {
        match self {
            Self::Row => cols,
            Self::Block => FP8_BLOCK_COLS,
        }
    }

    /// The scales in a row of `cols`.
    pub fn count(self, cols: usize) -> usize {
        cols.div_ceil(self.span(cols))
    }

    /// Scales the values of each span so that the largest becomes the largest code.
    pub(super) fn encode(self, values: &[f32], row: &mut [u32]) {
        let span = self.span(values.len());
        let (codes, scales) = row.split_at_mut(values.len() / 4);
        let codes = bytemuck::cast_slice_mut::<_, u8>(codes).chunks_mut(span);
        for ((values, codes), word) in values.chunks(span).zip(codes).zip(scales) {
            // Compared as bits, NaN is the largest of all, and so reaches the scale.
            let largest = values
                .iter()
                .map(|value| value.abs().to_bits())
                .fold(1e-30_f32.to_bits(), u32::max);
            let scale = f32::from_bits(largest) / LARGEST;
            *word = scale.to_bits();
            for (code, value) in codes.iter_mut().zip(values) {
                *code = to_e4m3(value / scale);
            }
        }
    }

    /// Fills `row` with codes as they are. `scale_at` gives the scale of a column.
    pub(in crate::model) fn copy(
        self,
        codes: &[u8],
        scale_at: impl Fn(usize) -> f32,
        row: &mut [u32],
    ) {
        let (words, scales) = row.split_at_mut(codes.len() / 4);
        bytemuck::cast_slice_mut(words).copy_from_slice(codes);
        let has_nan = codes
            .iter()
            .fold(false, |any, code| any | (code & 0x7f == NAN_CODE));
        for (word, col) in scales.iter_mut().zip((0..).step_by(self.span(codes.len()))) {
            *word = if has_nan { f32::NAN } else { scale_at(col) }.to_bits();
        }
    }

    #[cfg(test)]
    pub fn decode(self, row: &[u32], cols: usize) -> impl Iterator<Item = f32> {
        let codes = &bytemuck::cast_slice::<_, u8>(row)[..cols];
        (0..cols).map(move |col| {
            from_e4m3(codes[col]) * f32::from_bits(row[cols / 4 + col / self.span(cols)])
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_gets_the_nearest_code_and_a_tie_the_even_one() {
        for code in 0..NAN_CODE - 1 {
            let middle = from_e4m3(code).midpoint(from_e4m3(code + 1));
            assert_eq!(to_e4m3(from_e4m3(code)), code);
            assert_eq!(to_e4m3(middle.next_down()), code);
            assert_eq!(to_e4m3(middle), code.next_multiple_of(2));
            assert_eq!(to_e4m3(-middle.next_up()), 0x80 | (code + 1));
        }
        assert_eq!(from_e4m3(to_e4m3(1e9)), LARGEST);
    }

    #[test]
    fn a_weight_that_is_not_finite_spoils_its_row() {
        let mut row = [0; 5];
        for bad in [f32::NAN, f32::INFINITY] {
            let mut values = [0.5; 16];
            values[3] = bad;
            Fp8Scales::Row.encode(&values, &mut row);
            assert!(
                Fp8Scales::Row
                    .decode(&row, 16)
                    .all(|value| !value.is_finite())
            );
        }
        Fp8Scales::Row.copy(&[0xff; 16], |_| 1.0, &mut row);
        assert!(f32::from_bits(row[4]).is_nan());
        Fp8Scales::Row.encode(&[0.0; 16], &mut row);
        assert!(Fp8Scales::Row.decode(&row, 16).all(|value| value == 0.0));
    }
}
