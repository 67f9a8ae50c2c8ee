//! The operations that every back end knows how to run.
//!
//! They pass values through fixed registers with one row for each token. The residual stream, the
//! branch and the projected values are f32; the queries, the attended and the gated values need only
//! bf16. A linear takes its prologue and epilogue as arguments, so a back end can fuse them without a
//! family knowing.

use super::Sight;

/// An index into [`super::Program::matrices`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct MatrixId(pub usize);

/// An index into [`super::Program::vectors`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct VectorId(pub usize);

#[derive(Debug, Clone, Copy)]
pub(crate) enum Op {
    /// Sets the residual stream to each token's row of the table, times the scale.
    Embed {
        table: MatrixId,
        scale: f32,
    },
    Linear(Linear),
    /// Does to the branch what [`Epilogue::Qkv`] does, where that takes whole heads.
    Heads {
        layer: usize,
    },
    /// Attends from the queries over this layer's pages, into the attended values.
    Attention {
        layer: usize,
    },
    Experts(Experts),
    Merge(Merge),
    Inject(Inject),
    /// Turns each logit into `cap * tanh(logit / cap)`.
    Softcap(f32),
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
    Residual(Option<Norm>),
    Attended,
    Gated,
}

/// RMS normalisation.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) struct Norm {
    pub gain: VectorId,
    pub eps: f32,
}

/// Where a linear's output goes. Every epilogue works on pairs of neighbouring outputs.
#[derive(Debug, Clone, Copy)]
pub(crate) enum Epilogue {
    /// Rotates queries and keys, then stores keys and values in this layer's pages.
    Qkv { layer: usize },
    /// Adds to the residual stream.
    Residual,
    /// Turns each pair into `activation(first) * second`, in the gated values.
    Gate(Activation),
    /// Sets the branch, whose rows are then as long as the matrix is with its padding.
    Branch,
    /// The same for the projected values, which last for the whole pass.
    Projected,
    /// Gives the logits. It runs only for tokens that sample.
    Logits,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Activation {
    Silu,
    /// With the tanh approximation.
    Gelu,
}

impl Activation {
    /// Each is `x * sigmoid(a x + b x³)`. These are `a` and `b`.
    pub fn coefficients(self) -> [f32; 2] {
        const GELU: f32 = std::f32::consts::FRAC_2_SQRT_PI * std::f32::consts::SQRT_2;
        match self {
            Self::Silu => [1.0, 0.0],
            Self::Gelu => [GELU, GELU * 0.044_715],
        }
    }
}

/// One layer's attention. Every field may differ from layer to layer.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Attention {
    pub heads: Heads,
    pub sight: Sight,
    pub scale: f32,
    /// An index into [`super::Program::ropes`].
    pub rope: usize,
    /// The layer whose KV it reads. Unless that is itself, it computes only queries.
    pub source: usize,
    /// Added to the queries, keys and values first.
    pub bias: Option<VectorId>,
    /// Of each head, before the rotation. The gain holds the queries' and then the keys'.
    pub norm: Option<Norm>,
    /// Whether values are normalised too, with no gain.
    pub norms_values: bool,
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

/// How many experts a model's layers have.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Routing {
    pub experts: usize,
    /// For each token.
    pub chosen: usize,
    /// Whether the softmax over the scores takes in the chosen experts alone.
    pub renormalises: bool,
}

/// Takes the branch as scores, and runs the best experts of each token, with ties going to the lowest.
/// Their weighted sum, taken from the best down, is left for a [`Merge`] as the routed values.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Experts {
    pub norm: Norm,
    /// Each holds all experts' rows, one expert after another with no padding.
    pub up: MatrixId,
    pub down: MatrixId,
    pub activation: Activation,
    /// A further weight for each expert.
    pub weights: Option<VectorId>,
}

/// Sets the residual stream to `(residual + norm(terms)) * scale`.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Merge {
    pub terms: Terms,
    pub norm: Option<Norm>,
    /// Of one value.
    pub scale: Option<VectorId>,
}

#[derive(Debug, Clone, Copy)]
pub(crate) enum Terms {
    Branch,
    Routed,
    /// The sum of the two, each with its own norm.
    Both(Norm, Norm),
}

/// A layer's own view of the tokens. With `width` values for each layer in the projected values and
/// in the table, it sets the gated values to `activation(branch) * (norm(projected) + row * scale)`.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Inject {
    pub layer: usize,
    pub width: usize,
    pub activation: Activation,
    pub norm: Norm,
    pub table: MatrixId,
    pub scale: f32,
}
