//! The formats in which a weight matrix is held in memory.

use std::fmt;
use std::str::FromStr;

use super::{AffineQuant, Fp8Scales};

/// How a model's matrices are held.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Default)]
#[non_exhaustive]
pub enum Weights {
    /// As the checkpoint has them: floats in bf16 or FP8, and integer codes in groups of 4 or 8 bits.
    #[default]
    Auto,
    /// At most 8 bits a weight, and half a bit for scales.
    Int8,
    /// The same with 4 bits. Experts' routers keep 8.
    Int4,
    /// 8-bit floats with a scale for each row. Embeddings, the output layer and experts' routers keep bf16.
    Fp8,
}

const NAMES: [(Weights, &str); 4] = [
    (Weights::Auto, "auto"),
    (Weights::Int8, "int8"),
    (Weights::Int4, "int4"),
    (Weights::Fp8, "fp8"),
];

impl FromStr for Weights {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let known = NAMES.iter().find(|(_, name)| *name == text);
        known
            .map(|(weights, _)| *weights)
            .ok_or_else(|| "use auto, fp8, int8 or int4".into())
    }
}

impl fmt::Display for Weights {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(NAMES[*self as usize].1)
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum WeightFormat {
    Bf16,
    Affine(AffineQuant),
    Fp8(Fp8Scales),
}

impl WeightFormat {
    /// The bits of one weight, without any scales.
    pub fn bits(self) -> usize {
        match self {
            Self::Bf16 => 16,
            Self::Affine(quant) => quant.bits,
            Self::Fp8(_) => 8,
        }
    }

    /// The 32-bit words of a row of `cols` weights.
    pub fn row_words(self, cols: usize) -> usize {
        match self {
            Self::Bf16 => cols / 2,
            Self::Affine(quant) => quant.words(cols) + cols / quant.scale_span(),
            Self::Fp8(scales) => cols / 4 + scales.count(cols),
        }
    }

    /// The format of a matrix that stacks tensors of these formats: the one that loses nothing of any of them, or else bf16.
    pub fn common(formats: impl IntoIterator<Item = Self>) -> Self {
        let common = formats.into_iter().reduce(|a, b| match (a, b) {
            (Self::Affine(a), Self::Affine(b)) => a.common(b).map_or(Self::Bf16, Self::Affine),
            (Self::Fp8(a), Self::Fp8(b)) => Self::Fp8(a.max(b)),
            _ => Self::Bf16,
        });
        common.unwrap_or(Self::Bf16)
    }
}
