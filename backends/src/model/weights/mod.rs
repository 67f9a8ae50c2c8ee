//! A model's weights in memory: their formats, how they are assembled from tensors, and how they are loaded.

mod affine;
mod format;
mod fp8;
mod layout;
mod load;
mod random;

#[cfg(feature = "cuda")]
pub(crate) use affine::unpack_scale;
pub(crate) use affine::{AffineQuant, Levels, ScalePrecision, pack_scale};
pub(crate) use format::WeightFormat;
pub use format::Weights;
pub(crate) use fp8::{FP8_BLOCK_COLS, Fp8Scales, from_e4m3};
pub(crate) use layout::{
    Columns, HalfRows, Matrix, MatrixPart, Pairing, ROW_MULTIPLE, VectorPart, padded,
};
pub(super) use load::{Source, WeightFiles};
#[cfg(feature = "cuda")]
pub(crate) use random::RandomInit;
