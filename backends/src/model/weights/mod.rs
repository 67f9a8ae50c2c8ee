//! A model's weights in memory: their formats, how they are assembled from tensors, and how they are loaded.

mod format;
mod layout;
mod load;
mod random;

pub use format::Weights;
pub(crate) use format::{AffineQuant, WeightFormat, pack_scale, unpack_scale};
pub(crate) use layout::{Matrix, MatrixPart, Pairing, ROW_MULTIPLE, VectorPart, padded};
pub(super) use load::Source;
#[cfg(feature = "cuda")]
pub(crate) use random::RandomInit;
