//! A drafter that reads the model's hidden states, as a part of the model's own program.
//!
//! The model's pass gains the operations that keep what the drafter needs of each token. The drafter's pass follows
//! it in the list, and runs before it in a step that drafts. The two share weights, buffers and KV pages.

use super::*;
use crate::{DraftMethod, DrafterInfo};

/// The positions of each stream whose states are kept. Any token of a draft may be the last to be accepted.
pub(crate) const STATE_RING: usize = 16;

#[derive(Debug, Clone, Copy)]
pub(crate) struct Drafter {
    pub method: DraftMethod,
    /// The longest draft.
    pub max_tokens: usize,
    /// Where its pass begins among the program's operations.
    pub first_op: usize,
    /// If its head covers only some tokens, what is added to each row's index to give a token.
    pub token_offsets: Option<VectorId>,
    pub selector: Option<Selector>,
}

/// DFlash 2's choice among each row's likeliest tokens. From left to right, it adds to a candidate's logit
/// `sum(predecessors[token before] * projected * successors[candidate])`.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Selector {
    pub projected: ValueId,
    pub predecessors: MatrixId,
    pub successors: MatrixId,
    pub candidates: usize,
}

/// How many of each row's likeliest tokens a sampled draft is picked from, where the head covers only some tokens.
const MAPPED_CANDIDATES: usize = 8;

impl Drafter {
    /// How many of each row's likeliest tokens a last kernel picks the draft from, or 0 if the samples are the draft.
    pub fn candidates(&self) -> usize {
        match (self.selector, self.token_offsets) {
            (Some(selector), _) => selector.candidates,
            (None, Some(_)) => MAPPED_CANDIDATES,
            (None, None) => 0,
        }
    }

    /// The first row of a block that gives a draft token.
    pub fn first_row(&self) -> usize {
        self.method.first_row()
    }
}

impl Program {
    pub fn draft_logits(&self) -> Option<ValueId> {
        self.drafter.map(|_| ValueId(self.ops.len() - 1))
    }

    /// The values that are read after the last operation of their pass.
    pub fn results(&self) -> impl Iterator<Item = ValueId> {
        let projected = self
            .drafter
            .and_then(|drafter| Some(drafter.selector?.projected));
        [Some(self.logits()), self.draft_logits(), projected]
            .into_iter()
            .flatten()
    }

    /// The width of the rows that are kept for the drafter, or 0.
    pub fn state_width(&self) -> usize {
        let width = |op: &Op| match *op {
            Op::LoadState { width } => Some(width),
            _ => None,
        };
        self.ops.iter().find_map(width).unwrap_or(0)
    }

    /// The table of the tokens' embeddings, and what the model multiplies them by.
    pub fn embedding(&self) -> (MatrixId, f32) {
        match self.ops[0] {
            Op::Embedding { table, scale } => (table, scale),
            _ => unreachable!("every family begins with its embedding"),
        }
    }

    pub fn hidden_size(&self) -> usize {
        self.shapes[0].width
    }

    /// The norm before the head.
    pub fn final_norm(&self) -> Norm {
        let norm = |op: &Op| match *op {
            Op::RmsNorm { norm, .. } => Some(norm),
            _ => None,
        };
        self.ops
            .iter()
            .rev()
            .find_map(norm)
            .expect("every family has one")
    }

    /// The decoder layers of a model that has no drafter.
    pub fn num_layers(&self) -> usize {
        self.layers.len() + self.recurrent_layers.len()
    }

    /// The residual stream before each layer, and after the last.
    fn hidden_states(&self) -> Vec<ValueId> {
        let input_of = |value: ValueId| self.ops[value.0].inputs()[0];
        let state = |op: &Op| match *op {
            // A layer begins with a norm, and then projects its heads.
            Op::QkNormRope { qkv: projected, .. } | Op::DeltaNet(DeltaNetOp { projected, .. }) => {
                Some(input_of(input_of(projected)))
            }
            Op::SelectSampled { input } => Some(input),
            _ => None,
        };
        self.ops.iter().filter_map(state).collect()
    }

    /// Copies the program, which has no drafter, into a builder. `read_state` may add operations wherever the residual
    /// stream has passed some number of layers. They come before the next layer overwrites it.
    pub fn rebuild(
        &self,
        mut read_state: impl FnMut(&mut ProgramBuilder, usize, ValueId),
    ) -> ProgramBuilder {
        let mut builder = ProgramBuilder {
            matrices: self.matrices.clone(),
            vectors: self.vectors.clone(),
            ropes: self.ropes.clone(),
            layers: self.layers.clone(),
            recurrent_layers: self.recurrent_layers.clone(),
            moes: self.moes.clone(),
            ..ProgramBuilder::default()
        };
        let states = self.hidden_states();
        let mut copies: Vec<ValueId> = Vec::new();
        for (index, mut op) in self.ops.iter().copied().enumerate() {
            for input in op.inputs_mut() {
                *input = copies[input.0];
            }
            copies.push(builder.push(op));
            if let Some(layers) = states.iter().position(|state| state.0 == index) {
                read_state(&mut builder, layers, copies[index]);
            }
        }
        builder
    }

    /// Finishes what [`rebuild`](Self::rebuild) began, with this program's KV policy.
    pub fn finish_rebuilding(&self, builder: ProgramBuilder) -> Result<Self, Error> {
        let mut program = builder.finish(self.max_context)?;
        program.check_dtype(self.kv.dtype)?;
        program.kv = KvLayout::new(&program.layers, &program.recurrent_layers, self.kv.dtype);
        if program
            .drafter
            .is_some_and(|drafter| drafter.method == DraftMethod::Sequential)
        {
            // Its queries see what the position before the next one saw, so pages are kept for one position longer.
            for window in &mut program.kv.windows {
                if let AttentionWindow::Sliding(window) = window {
                    window.recent += 1;
                }
            }
        }
        Ok(program)
    }

    /// What the step thread is told of the drafter.
    pub fn drafter_info(&self) -> Option<DrafterInfo> {
        let drafter = self.drafter?;
        let words = |id: MatrixId| {
            let sections = self.sections(id).map(|(id, _)| &self.matrices[id.0]);
            sections
                .map(|matrix| matrix.rows() * matrix.row_words())
                .sum::<usize>() as f32
        };
        let read_by = |op: &Op| match *op {
            Op::Linear { weight, .. } => words(weight),
            Op::Experts { moe, .. } => {
                let Moe {
                    routing,
                    gate_up,
                    down,
                    ..
                } = self.moes[moe.0];
                (words(gate_up) + words(down)) * routing.top_k as f32 / routing.num_experts as f32
            }
            _ => 0.0,
        };
        let (own, drafting) = self.ops.split_at(drafter.first_op);
        Some(DrafterInfo {
            method: drafter.method,
            max_tokens: drafter.max_tokens,
            candidates: drafter.candidates(),
            relative_size: drafting.iter().map(read_by).sum::<f32>()
                / own.iter().map(read_by).sum::<f32>(),
        })
    }
}

impl Op {
    /// Whether it runs only for what it stores, so that nothing need read its result.
    pub fn is_sink(&self, layers: &[Layer]) -> bool {
        match *self {
            Self::QkNormRope { layer, .. } => matches!(layers[layer.0], Layer::ContextKv { .. }),
            Self::SaveState { .. } => true,
            _ => false,
        }
    }
}
