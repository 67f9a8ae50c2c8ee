//! Layers that carry a state of a fixed size from one token to the next.
//!
//! Each is a function of a matrix and of its input rows, which it first rounds to bf16. `model/kv/state.rs` says how both are stored.
//! A new kind, such as Mamba-2 or a short convolution, gives its sizes here and needs only its own kernels.

use super::VectorId;

/// The inputs that a delta net's convolution reads for one token, counting that token's own.
pub(crate) const CONV_TAPS: usize = 4;
/// Kernels hold a column of a head's matrix in registers, and have a thread for each column.
pub(crate) const MAX_DELTA_DIM: usize = 128;
pub(crate) const DELTA_DIM_MULTIPLE: usize = 32;
/// Added to the sum of squares of a query or a key.
pub(crate) const L2_NORM_EPS: f32 = 1e-6;

/// One of a program's [`Recurrent`] layers.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct RecurrentId(pub usize);

#[derive(Debug, Clone, Copy)]
pub(crate) enum Recurrent {
    DeltaNet(DeltaNet),
    /// Gives each token the input row of the one before it, and the first token zeros.
    TokenShift {
        width: usize,
    },
}

impl Recurrent {
    /// The f32 values of its matrix.
    pub fn matrix_len(self) -> usize {
        match self {
            Self::DeltaNet(net) => net.heads.value_width() * net.heads.key_dim,
            Self::TokenShift { .. } => 0,
        }
    }

    /// The values of one input row. It is even.
    pub fn input_width(self) -> usize {
        match self {
            Self::DeltaNet(net) => net.heads.channels() + 2 * net.heads.value,
            Self::TokenShift { width } => width,
        }
    }
}

/// A gated delta net. An input row has the channels of queries, keys and values, and then `(b, a)` for each value head.
///
/// ```text
/// q, k, v = silu(causal depthwise convolution of the channels)
/// q, k    = q / |q| / sqrt(key_dim), k / |k|
/// decay   = exp(rate * softplus(a + time_bias))
/// S       = decay * S + k (sigmoid(b) * (v - decay * Sᵀk))ᵀ
/// output  = rms_norm(Sᵀq) * silu(z)
/// ```
#[derive(Debug, Clone, Copy)]
pub(crate) struct DeltaNet {
    pub heads: DeltaHeads,
    /// The convolution's `[channels, CONV_TAPS]` weights, each value head's rate, each one's time bias, and the output norm's gain.
    pub parameters: VectorId,
    pub eps: f32,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct DeltaHeads {
    pub key: usize,
    pub value: usize,
    pub key_dim: usize,
    pub value_dim: usize,
    /// So many value heads in a row read one key head, and after the last key head the first comes again.
    pub run: usize,
}

impl DeltaHeads {
    pub fn key_width(self) -> usize {
        self.key * self.key_dim
    }

    pub fn value_width(self) -> usize {
        self.value * self.value_dim
    }

    /// The channels of the convolution.
    pub fn channels(self) -> usize {
        2 * self.key_width() + self.value_width()
    }

    pub fn key_head_of(self, value_head: usize) -> usize {
        value_head / self.run % self.key
    }

    /// Where the rates, the time biases and the gain begin in [`DeltaNet::parameters`].
    pub fn parameter_starts(self) -> [usize; 3] {
        [0, 1, 2].map(|earlier| CONV_TAPS * self.channels() + earlier * self.value)
    }
}
