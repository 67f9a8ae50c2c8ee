//! The fused operations that back ends have kernels for. Each names its inputs and its outputs.

use super::Layout;
use crate::model::{
    Activation, BlockConv, DeltaNetOp, LayerId, MatrixId, MoeId, Norm, PerLayerEmbedding, Program,
    RecurrentId, SigmoidGate, Tap, ValueId, VectorId,
};

#[derive(Debug, Clone)]
pub(crate) enum FusedOp {
    Embedding {
        table: MatrixId,
        scale: f32,
        output: ValueId,
    },
    /// Prepares the input of linears, for a back end whose linears cannot.
    Normalize {
        input: LinearInput,
        output: ValueId,
    },
    Linear(Linear),
    QkNormRope {
        qkv: ValueId,
        layer: LayerId,
        queries: ValueId,
    },
    Attention {
        queries: ValueId,
        layer: LayerId,
        output: ValueId,
    },
    DeltaNet {
        op: DeltaNetOp,
        /// Its heads' outputs before their norm, for a back end that applies that in a second kernel.
        unnormed: ValueId,
        output: ValueId,
    },
    TokenShift {
        input: ValueId,
        layer: RecurrentId,
        output: ValueId,
    },
    /// Works in place.
    SigmoidGate {
        op: SigmoidGate,
        output: ValueId,
    },
    Route {
        scores: ValueId,
        moe: MoeId,
        routes: ValueId,
    },
    Experts(Experts),
    AddNorm(AddNorm),
    PerLayerEmbedding {
        op: PerLayerEmbedding,
        output: ValueId,
    },
    /// Works in place.
    Softcap {
        input: ValueId,
        cap: f32,
        output: ValueId,
    },
    /// Works in place, unless it is the first.
    Tap {
        op: Tap,
        output: ValueId,
    },
    BlockConv(Convolution),
    /// Leaves its input in place.
    SaveState {
        input: ValueId,
        output: ValueId,
    },
    LoadState {
        output: ValueId,
    },
}

/// A [`BlockConv`] that either applies a norm to its input first, or adds its result to the residual stream in place.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Convolution {
    pub op: BlockConv,
    pub norm: Option<Norm>,
    pub residual: Option<ValueId>,
    pub output: ValueId,
}

/// `output = epilogue(input × weightᵀ)`
#[derive(Debug, Clone, Copy)]
pub(crate) struct Linear {
    pub input: LinearInput,
    pub weight: MatrixId,
    pub epilogue: Epilogue,
    pub output: ValueId,
}

impl Linear {
    /// One linear for each section of the weight, with the row of the whole at which that section starts.
    pub fn sections(self, program: &Program) -> impl Iterator<Item = (Self, usize)> {
        program
            .sections(self.weight)
            .map(move |(weight, first_row)| (Self { weight, ..self }, first_row))
    }
}

/// A value, and what is done to it on its way into a matrix product.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) struct LinearInput {
    pub value: ValueId,
    /// Takes only the rows of the tokens after which the step samples.
    pub select_sampled: bool,
    pub norm: Option<Norm>,
}

impl LinearInput {
    pub fn unchanged(value: ValueId) -> Self {
        Self {
            value,
            select_sampled: false,
            norm: None,
        }
    }
}

/// What a linear does with its outputs before they are stored. Every epilogue works on pairs of
/// neighbouring outputs, which one thread holds.
#[derive(Debug, Clone, Copy)]
pub(crate) enum Epilogue {
    Store {
        softcap: Option<f32>,
    },
    /// Applies RoPE, stores the keys and values in the layer's KV cache, and outputs the queries.
    Qkv {
        layer: LayerId,
    },
    /// Adds them to `residual`, in place.
    AddResidual {
        residual: ValueId,
    },
    /// Turns each pair into `activation(first) * second`.
    Gate(Activation),
}

/// Runs each token's experts. An [`AddNorm`] then sums their outputs.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Experts {
    pub input: LinearInput,
    pub routes: ValueId,
    pub moe: MoeId,
    /// The values between each expert's two linears.
    pub intermediate: ValueId,
    pub output: ValueId,
}

/// `output = (residual + norm(dense + bias + routed)) * scale`, in place. It has one term or both.
#[derive(Debug, Clone)]
pub(crate) struct AddNorm {
    pub residual: ValueId,
    pub dense: Option<ValueId>,
    pub bias: Option<VectorId>,
    pub routed: Option<RoutedTerm>,
    /// Where it has both terms, the norms that are applied to the dense and to the routed one before they are added.
    pub term_norms: Option<[Norm; 2]>,
    pub norm: Option<Norm>,
    pub scale: Option<VectorId>,
    pub output: ValueId,
    /// Norms of `output` that later linears read, and the values that hold them.
    pub normed_outputs: Vec<(Norm, ValueId)>,
}

/// The sum of each token's expert outputs, weighted by its routes.
#[derive(Debug, Clone, Copy)]
pub(crate) struct RoutedTerm {
    pub expert_outputs: ValueId,
    pub routes: ValueId,
    pub moe: MoeId,
}

/// A value that an operation reads or writes, and the layout that its kernel has for it.
pub(super) type Operand = (ValueId, Layout);

impl FusedOp {
    /// The input of a matrix product, if it has one. That is not among [`Self::other_inputs`], as two layouts will do for it.
    pub(super) fn linear_input(&self) -> Option<LinearInput> {
        match self {
            Self::Normalize { input, .. }
            | Self::Linear(Linear { input, .. })
            | Self::Experts(Experts { input, .. }) => Some(*input),
            _ => None,
        }
    }

    pub(super) fn other_inputs(&self, program: &Program) -> Vec<Operand> {
        let routing = |moe: MoeId| program.moes[moe.0].routing;
        match *self {
            Self::Embedding { .. } | Self::Normalize { .. } | Self::LoadState { .. } => vec![],
            Self::Tap { op, .. } => [(op.input, Layout::Residual)]
                .into_iter()
                .chain(op.joined.map(|joined| (joined, Layout::GemmInput)))
                .collect(),
            Self::BlockConv(Convolution { op, residual, .. }) => match residual {
                Some(residual) => vec![
                    (op.input, Layout::Padded),
                    (op.kernels, Layout::Padded),
                    (residual, Layout::Residual),
                ],
                None => vec![(op.input, Layout::Residual), (op.kernels, Layout::Padded)],
            },
            Self::Linear(linear) => match linear.epilogue {
                Epilogue::AddResidual { residual } => vec![(residual, Layout::Residual)],
                _ => vec![],
            },
            Self::QkNormRope { qkv, .. } => vec![(qkv, Layout::Padded)],
            Self::Attention { queries, .. } => vec![(queries, Layout::GemmInput)],
            Self::DeltaNet { op, .. } => {
                vec![(op.projected, Layout::Padded), (op.gates, Layout::Padded)]
            }
            Self::SigmoidGate { op, .. } => {
                vec![(op.input, Layout::GemmInput), (op.gates, Layout::Padded)]
            }
            Self::Route { scores, .. } => vec![(scores, Layout::Padded)],
            Self::Experts(experts) => vec![(experts.routes, Layout::Routes(routing(experts.moe)))],
            Self::AddNorm(ref add) => {
                let mut inputs = vec![(add.residual, Layout::Residual)];
                inputs.extend(add.dense.map(|dense| (dense, Layout::Padded)));
                if let Some(routed) = add.routed {
                    inputs.push((
                        routed.expert_outputs,
                        Layout::ExpertSlots(routing(routed.moe)),
                    ));
                    inputs.push((routed.routes, Layout::Routes(routing(routed.moe))));
                }
                inputs
            }
            Self::PerLayerEmbedding { op, .. } => {
                vec![(op.gate, Layout::Padded), (op.projected, Layout::Padded)]
            }
            Self::TokenShift { input, .. }
            | Self::Softcap { input, .. }
            | Self::SaveState { input, .. } => {
                vec![(input, Layout::Padded)]
            }
        }
    }

    pub(super) fn inputs(&self, program: &Program) -> Vec<ValueId> {
        let others = self
            .other_inputs(program)
            .into_iter()
            .map(|(value, _)| value);
        others
            .chain(self.linear_input().map(|input| input.value))
            .collect()
    }

    /// The first is the operation's main result.
    pub(super) fn outputs(&self, program: &Program) -> Vec<Operand> {
        match *self {
            Self::Embedding { output, .. }
            | Self::LoadState { output }
            | Self::TokenShift { output, .. }
            | Self::BlockConv(Convolution {
                residual: Some(_),
                output,
                ..
            }) => vec![(output, Layout::Residual)],
            Self::Normalize { output, .. }
            | Self::Tap { output, .. }
            | Self::BlockConv(Convolution {
                residual: None,
                output,
                ..
            })
            | Self::QkNormRope {
                queries: output, ..
            }
            | Self::Attention { output, .. }
            | Self::SigmoidGate { output, .. }
            | Self::PerLayerEmbedding { output, .. } => vec![(output, Layout::GemmInput)],
            Self::Linear(linear) => {
                let layout = match linear.epilogue {
                    Epilogue::Store { .. } => Layout::Padded,
                    Epilogue::AddResidual { .. } => Layout::Residual,
                    Epilogue::Qkv { .. } | Epilogue::Gate(_) => Layout::GemmInput,
                };
                vec![(linear.output, layout)]
            }
            Self::DeltaNet {
                unnormed, output, ..
            } => vec![(output, Layout::GemmInput), (unnormed, Layout::Residual)],
            Self::Route { moe, routes, .. } => {
                vec![(routes, Layout::Routes(program.moes[moe.0].routing))]
            }
            Self::Experts(experts) => {
                let layout = Layout::ExpertSlots(program.moes[experts.moe.0].routing);
                vec![(experts.output, layout), (experts.intermediate, layout)]
            }
            Self::AddNorm(ref add) => {
                let mut outputs = vec![(add.output, Layout::Residual)];
                outputs.extend(
                    add.normed_outputs
                        .iter()
                        .map(|&(_, value)| (value, Layout::GemmInput)),
                );
                outputs
            }
            Self::Softcap { output, .. } | Self::SaveState { output, .. } => {
                vec![(output, Layout::Padded)]
            }
        }
    }

    /// The input that the main result overwrites, if the operation works in place.
    pub(super) fn overwritten_input(&self) -> Option<ValueId> {
        match *self {
            Self::Linear(Linear {
                epilogue: Epilogue::AddResidual { residual },
                ..
            })
            | Self::AddNorm(AddNorm { residual, .. }) => Some(residual),
            Self::Softcap { input, .. } | Self::SaveState { input, .. } => Some(input),
            Self::BlockConv(convolution) => convolution.residual,
            Self::Tap { op, .. } => op.joined,
            Self::SigmoidGate { op, .. } => Some(op.input),
            _ => None,
        }
    }
}
