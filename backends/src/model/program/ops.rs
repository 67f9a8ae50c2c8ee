//! The operations that a model's forward pass is made of.
//!
//! Each names its operands and gives one new value. None is a kernel: [`crate::plan`] fuses them into
//! the operations that a back end runs.

use super::RecurrentId;

/// The result of the operation with this index in a program.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct ValueId(pub usize);

/// One of a program's weight matrices.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct MatrixId(pub usize);

/// One of a program's f32 vectors: a norm's gain, a bias or a scale.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct VectorId(pub usize);

/// One of a program's [`super::Layer`]s.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct LayerId(pub usize);

/// One of a program's [`Moe`] blocks.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct MoeId(pub usize);

#[derive(Debug, Clone, Copy)]
pub(crate) enum Op {
    /// `table[token] * scale`
    Embedding {
        table: MatrixId,
        scale: f32,
    },
    /// `input / sqrt(mean(input²) + eps) * gain`
    RmsNorm {
        input: ValueId,
        norm: Norm,
    },
    /// `input × weightᵀ`
    Linear {
        input: ValueId,
        weight: MatrixId,
    },
    /// `activation(gate) * up`, where gate and up are the even and the odd columns of `gate_up`.
    GatedActivation {
        gate_up: ValueId,
        activation: Activation,
    },
    /// `left + right`
    Add {
        left: ValueId,
        right: ValueId,
    },
    /// `input + bias`
    AddBias {
        input: ValueId,
        bias: VectorId,
    },
    /// `input * factor`, where the vector has one value.
    Scale {
        input: ValueId,
        factor: VectorId,
    },
    /// Applies the layer's bias, head norms and RoPE to its projected heads. It stores the keys and
    /// values in the layer's KV cache, and gives the queries.
    QkNormRope {
        qkv: ValueId,
        layer: LayerId,
    },
    /// Causal attention from `queries` over the layer's KV cache.
    Attention {
        queries: ValueId,
        layer: LayerId,
    },
    DeltaNet(DeltaNetOp),
    SigmoidGate(SigmoidGate),
    /// Runs a [`super::Recurrent::TokenShift`].
    TokenShift {
        input: ValueId,
        layer: RecurrentId,
    },
    /// Picks each token's top-k experts and their weights from a softmax over `scores`. Ties go to the lowest expert.
    Route {
        scores: ValueId,
        moe: MoeId,
    },
    /// Runs each token's experts, and sums their weighted outputs from the best down.
    Experts {
        input: ValueId,
        routes: ValueId,
        moe: MoeId,
    },
    PerLayerEmbedding(PerLayerEmbedding),
    /// The rows of the tokens after which the step samples.
    SelectSampled {
        input: ValueId,
    },
    /// `cap * tanh(input / cap)`
    Softcap {
        input: ValueId,
        cap: f32,
    },
    Tap(Tap),
    BlockConv(BlockConv),
    /// Keeps each token's row for a drafter, in the ring of the token's stream. It gives `input` again.
    SaveState {
        input: ValueId,
    },
    /// The row that was kept for the position before each token.
    LoadState {
        width: usize,
    },
}

impl Op {
    pub fn inputs(&self) -> Vec<ValueId> {
        let mut op = *self;
        op.inputs_mut().into_iter().map(|input| *input).collect()
    }

    pub(super) fn inputs_mut(&mut self) -> Vec<&mut ValueId> {
        match self {
            Self::Embedding { .. } | Self::LoadState { .. } => vec![],
            Self::RmsNorm { input, .. }
            | Self::Linear { input, .. }
            | Self::AddBias { input, .. }
            | Self::Scale { input, .. }
            | Self::SelectSampled { input }
            | Self::Softcap { input, .. }
            | Self::TokenShift { input, .. }
            | Self::SaveState { input } => vec![input],
            Self::GatedActivation { gate_up, .. } => vec![gate_up],
            Self::Add { left, right } => vec![left, right],
            Self::QkNormRope { qkv, .. } => vec![qkv],
            Self::Attention { queries, .. } => vec![queries],
            Self::DeltaNet(op) => vec![&mut op.projected, &mut op.gates],
            Self::SigmoidGate(op) => vec![&mut op.input, &mut op.gates],
            Self::Route { scores, .. } => vec![scores],
            Self::Experts { input, routes, .. } => vec![input, routes],
            Self::PerLayerEmbedding(op) => vec![&mut op.gate, &mut op.projected],
            Self::Tap(op) => [&mut op.input].into_iter().chain(&mut op.joined).collect(),
            Self::BlockConv(op) => vec![&mut op.input, &mut op.kernels],
        }
    }
}

/// The parameters of an RMS norm.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) struct Norm {
    pub gain: VectorId,
    pub eps: f32,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Activation {
    Silu,
    /// GELU with the tanh approximation.
    Gelu,
    /// GELU with the sigmoid approximation.
    QuickGelu,
}

pub(crate) const QUICK_GELU_FACTOR: f32 = 1.702;

impl Activation {
    /// Kernels compute each as `x * sigmoid(a x + b x³)`. These are `a` and `b`.
    pub fn coefficients(self) -> [f32; 2] {
        const GELU: f32 = std::f32::consts::FRAC_2_SQRT_PI * std::f32::consts::SQRT_2;
        match self {
            Self::Silu => [1.0, 0.0],
            Self::QuickGelu => [QUICK_GELU_FACTOR, 0.0],
            Self::Gelu => [GELU, GELU * 0.044_715],
        }
    }
}

/// A mixture of experts, each of which is a gated MLP.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Moe {
    pub routing: Routing,
    /// Both matrices hold one expert's rows after another's, with no padding between them.
    pub gate_up: MatrixId,
    pub down: MatrixId,
    pub activation: Activation,
    /// A further factor on each expert's routing weight.
    pub expert_scales: Option<VectorId>,
    pub biases: Option<MoeBiases>,
}

/// What gpt-oss adds to a mixture's three products. Its experts then compute `activation(min(gate, limit)) * (clamp(up, ±limit) + 1)`.
#[derive(Debug, Clone, Copy)]
pub(crate) struct MoeBiases {
    pub router: VectorId,
    /// Both have a value for each row of their matrix.
    pub gate_up: VectorId,
    pub down: VectorId,
    pub limit: f32,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Routing {
    pub num_experts: usize,
    pub top_k: usize,
    /// Whether the softmax is over the top k scores alone.
    pub renormalize: bool,
}

/// Gemma 4's per-layer input: `activation(gate) * (norm(projected[columns]) + table[token, columns] * scale)`,
/// where the columns are the `width` from `first_column` on.
#[derive(Debug, Clone, Copy)]
pub(crate) struct PerLayerEmbedding {
    pub gate: ValueId,
    pub projected: ValueId,
    pub table: MatrixId,
    pub first_column: usize,
    pub width: usize,
    pub activation: Activation,
    pub norm: Norm,
    pub scale: f32,
}

/// Runs a [`super::DeltaNet`].
#[derive(Debug, Clone, Copy)]
pub(crate) struct DeltaNetOp {
    /// The convolution's channels, and then `z`.
    pub projected: ValueId,
    /// Has `(b, a)` for each value head, from `first_gate` on. It may be `projected`.
    pub gates: ValueId,
    pub first_gate: usize,
    pub layer: RecurrentId,
}

/// `input * sigmoid(gates)`, with the gates from `first_column` on.
#[derive(Debug, Clone, Copy)]
pub(crate) struct SigmoidGate {
    pub input: ValueId,
    pub gates: ValueId,
    pub first_column: usize,
    /// Whether each column has a gate of its own. If not, one serves the whole row.
    pub is_per_column: bool,
}

/// Copies `input` into the `index`th of `count` equal runs of columns. The other runs are those of `joined`, if any have been filled.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Tap {
    pub input: ValueId,
    pub joined: Option<ValueId>,
    pub index: usize,
    pub count: usize,
}

/// DFlash 2's causal convolution along a draft block: the sum over `back` below `size` of
/// `(base[side, back, column] + kernels[side, back, column / group]) * input[row - back, column]`.
/// Rows before the block's first count as zeros.
#[derive(Debug, Clone, Copy)]
pub(crate) struct BlockConv {
    pub input: ValueId,
    /// Each row's own part of the kernels of both sides.
    pub kernels: ValueId,
    pub base: VectorId,
    /// 0 before a sublayer, and 1 after it.
    pub side: usize,
    pub size: usize,
    pub group: usize,
}
