//! Turns a program into what a back end runs: fused operations, and a scratch buffer for each value.
//!
//! ```text
//! Program ──fusion.rs──► FusedOps ──norms.rs──► FusedOps ──buffers.rs──► Plan
//!                                 (where a back end has separate norm kernels)
//! ```
//!
//! All back ends share these passes, and say in a [`Target`] where their kernels differ. A plan holds
//! for every batch, so fusion cannot make a result depend on the batch.

mod buffers;
mod fusion;
mod norms;
mod ops;
#[cfg(test)]
mod tests;

use std::fmt::Debug;

use crate::Error;
use crate::model::{Program, ValueId};
pub(crate) use buffers::{BufferId, BufferSpec, Layout, Value};
pub(crate) use ops::*;

/// What a back end's kernels can fuse, beyond what all of them can.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Target {
    pub name: &'static str,
    /// Whether a linear applies the RMS norm of its input itself. If not, norms become [`FusedOp::Normalize`].
    pub norm_into_linear: bool,
    /// How many norms of its result an [`AddNorm`] can also write.
    pub norms_per_add: usize,
    /// Whether a linear can apply a softcap to its output.
    pub softcap_into_linear: bool,
}

impl Target {
    /// The error for an operation that the back end has no kernel for.
    pub fn decline(self, op: &impl Debug) -> Error {
        Error::Unsupported(format!(
            "the {} back end has no kernel for {op:?} where this model uses it; try another device",
            self.name
        ))
    }
}

/// Whose forward pass it is.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum PassKind {
    Model,
    Drafter,
}

pub(crate) struct Plan {
    /// The model's pass, and then any drafter's.
    pub ops: Vec<FusedOp>,
    main_len: usize,
    /// The scratch buffers that one step needs. Values whose lifetimes do not overlap share a buffer.
    pub buffers: Vec<BufferSpec>,
    logits: ValueId,
    draft_logits: Option<ValueId>,
    /// Indexed by [`ValueId`]. A value that was fused away is never stored, and has `None`.
    values: Vec<Option<Value>>,
}

impl Plan {
    pub fn new(program: &Program, target: Target) -> Result<Self, Error> {
        let mut shapes = program.shapes().to_vec();
        let mut ops = fusion::fuse(program, target, &mut shapes)?;
        if !target.norm_into_linear {
            ops = norms::separate_norms(program, ops, target, &mut shapes);
        }
        buffers::assign_buffers(program, target, ops, &shapes)
    }

    pub fn ops_of(&self, pass: PassKind) -> &[FusedOp] {
        match pass {
            PassKind::Model => &self.ops[..self.main_len],
            PassKind::Drafter => &self.ops[self.main_len..],
        }
    }

    pub fn logits_of(&self, pass: PassKind) -> ValueId {
        match pass {
            PassKind::Model => self.logits,
            PassKind::Drafter => self.draft_logits.expect("the program has a drafter"),
        }
    }

    /// Where and how an operand of one of the operations is stored.
    pub fn value(&self, id: ValueId) -> Value {
        self.values[id.0].expect("every operand of a fused operation is stored")
    }

    pub fn linears(&self) -> impl Iterator<Item = &Linear> {
        self.ops.iter().filter_map(|op| match op {
            FusedOp::Linear(linear) => Some(linear),
            _ => None,
        })
    }
}
