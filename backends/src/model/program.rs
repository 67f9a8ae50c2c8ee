//! A forward pass as data: a short list of operations that every back end knows how to run.
//!
//! Operations pass values through fixed registers with one row for each token: the residual
//! stream (f32), and the queries, the attended values and the gated values (bf16). A linear takes
//! its prologue and epilogue as arguments, so a back end can fuse them without a family knowing.

use super::{KvLayout, Rope};
use crate::Error;

/// A model's forward pass, with the shapes and names of its weights.
#[derive(Debug, Clone)]
pub struct Program {
    /// Token ids are below this.
    pub vocab_size: usize,
    /// The longest history that the model was made for.
    pub max_context: usize,
    pub(crate) hidden_size: usize,
    pub(crate) matrices: Vec<Matrix>,
    /// The tensor names of the norms' gains, each `[hidden_size]`.
    pub(crate) gains: Vec<String>,
    pub(crate) ropes: Vec<Rope>,
    pub(crate) layers: Vec<Attention>,
    pub(crate) kv: KvLayout,
    pub(crate) ops: Vec<Op>,
}

/// An index into [`Program::matrices`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct MatrixId(pub usize);

#[derive(Debug, Clone, Copy)]
pub(crate) enum Op {
    /// Sets the residual stream to each token's row of the table.
    Embed(MatrixId),
    Linear(Linear),
    /// Attends from the queries over this layer's pages, into the attended values.
    Attention {
        layer: usize,
    },
}

#[derive(Debug, Clone, Copy)]
pub(crate) struct Linear {
    pub prologue: Prologue,
    pub weight: MatrixId,
    pub epilogue: Epilogue,
}

/// Where a linear's input comes from.
#[derive(Debug, Clone, Copy)]
pub(crate) enum Prologue {
    Normed(Norm),
    Attended,
    Gated,
}

/// RMS normalisation of the residual stream.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Norm {
    /// An index into [`Program::gains`].
    pub gain: usize,
    pub eps: f32,
}

/// Where a linear's output goes. Every epilogue works on pairs of neighbouring outputs.
#[derive(Debug, Clone, Copy)]
pub(crate) enum Epilogue {
    /// Rotates queries and keys, then stores keys and values in this layer's pages.
    Qkv { layer: usize },
    /// Adds to the residual stream.
    Residual,
    /// Turns each pair into `silu(first) * second`, in the gated values.
    SiluGate,
    /// Gives the logits. This linear comes last, and runs only for tokens that sample.
    Logits,
}

/// One layer's attention. Every field may differ from layer to layer.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Attention {
    pub heads: Heads,
    /// A query sees this many positions, its own included.
    pub window: Option<usize>,
    pub scale: f32,
    /// An index into [`Program::ropes`].
    pub rope: usize,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Heads {
    pub query: usize,
    pub kv: usize,
    pub dim: usize,
}

impl Heads {
    pub fn query_width(self) -> usize {
        self.query * self.dim
    }

    pub fn kv_width(self) -> usize {
        self.kv * self.dim
    }

    /// Query heads that share one KV head.
    pub fn group(self) -> usize {
        self.query / self.kv
    }
}

/// A weight matrix `[rows, cols]`, stacked from tensors of the checkpoint.
#[derive(Debug, Clone)]
pub(crate) struct Matrix {
    pub cols: usize,
    pub parts: Vec<Rows>,
}

/// Rows of a [`Matrix`], ordered so that what an epilogue combines lies side by side.
#[derive(Debug, Clone)]
pub(crate) enum Rows {
    Plain {
        name: String,
        rows: usize,
    },
    /// Within each head, rows `i` and `i + head_dim / 2` become neighbours. Queries and keys are
    /// reordered alike, which leaves their dot products as they were.
    Rotary {
        name: String,
        rows: usize,
        head_dim: usize,
    },
    /// Two tensors of `rows` rows each, taking turns.
    Zipped {
        names: [String; 2],
        rows: usize,
    },
}

impl Rows {
    /// The names of the tensors, and the rows of each.
    pub fn tensors(&self) -> (&[String], usize) {
        match self {
            Self::Plain { name, rows } | Self::Rotary { name, rows, .. } => {
                (std::slice::from_ref(name), *rows)
            }
            Self::Zipped { names, rows } => (names, *rows),
        }
    }

    /// Where `row` of the `tensor`th tensor goes within this part.
    pub fn place(&self, tensor: usize, row: usize) -> usize {
        match self {
            Self::Plain { .. } => row,
            Self::Rotary { head_dim, .. } => {
                let (within, half) = (row % head_dim, head_dim / 2);
                row - within + within % half * 2 + within / half
            }
            Self::Zipped { .. } => row * 2 + tensor,
        }
    }
}

impl Matrix {
    /// Loaded matrices are padded with zero rows to a multiple of this, so tiles are always whole.
    pub const ROW_MULTIPLE: usize = 64;

    pub fn rows(&self) -> usize {
        let tensors = self.parts.iter().map(Rows::tensors);
        tensors.map(|(names, rows)| names.len() * rows).sum()
    }

    pub fn padded_rows(&self) -> usize {
        self.rows().next_multiple_of(Self::ROW_MULTIPLE)
    }
}

impl Program {
    /// The name and shape of every tensor that a checkpoint must hold.
    pub(crate) fn tensors(&self) -> impl Iterator<Item = (&str, Vec<usize>)> {
        let matrices = self.matrices.iter().flat_map(|matrix| {
            matrix.parts.iter().flat_map(move |part| {
                let (names, rows) = part.tensors();
                let shape = move |name| (String::as_str(name), vec![rows, matrix.cols]);
                names.iter().map(shape)
            })
        });
        let gains = self.gains.iter();
        matrices.chain(gains.map(|name| (name.as_str(), vec![self.hidden_size])))
    }

    /// The bytes that the loaded matrices take.
    pub(crate) fn weight_bytes(&self) -> u64 {
        let elements = self.matrices.iter().map(|m| m.padded_rows() * m.cols);
        elements.map(|count| count as u64 * 2).sum()
    }

    /// What the weights leave of a device's `free_bytes`.
    pub(crate) fn room_beside_weights(&self, free_bytes: u64) -> Result<u64, Error> {
        free_bytes.checked_sub(self.weight_bytes()).ok_or_else(|| {
            Error::Memory(format!(
                "the weights take {} MiB but the device has {} MiB free; use a smaller model",
                self.weight_bytes() >> 20,
                free_bytes >> 20
            ))
        })
    }

    #[cfg(feature = "cuda")]
    pub(crate) fn linears(&self) -> impl Iterator<Item = &Linear> {
        self.ops.iter().filter_map(|op| match op {
            Op::Linear(linear) => Some(linear),
            _ => None,
        })
    }

    /// The most values that any bf16 register holds for one token.
    pub(crate) fn register_width(&self) -> usize {
        let widths = self.matrices.iter().map(|matrix| matrix.cols);
        widths.max().unwrap_or(0)
    }

    /// The length of one row of logits as computed, padding included.
    #[cfg(any(feature = "cuda", feature = "wgpu"))]
    pub(crate) fn padded_vocab(&self) -> usize {
        self.vocab_size.next_multiple_of(Matrix::ROW_MULTIPLE)
    }
}
