//! A pass for back ends whose linears read only [`Layout::GemmInput`] values: it moves norms out of the linears.
//!
//! Each distinct norm of a value is computed once. If an [`AddNorm`] gives the value, that kernel writes
//! the norm too, while the value is in its registers. Otherwise the norm gets a kernel of its own.

use super::*;
use crate::model::{Rows, Shape};

/// Appends the shapes of the values that it adds to `shapes`.
pub(super) fn separate_norms(
    program: &Program,
    fused: Vec<FusedOp>,
    target: Target,
    shapes: &mut Vec<Shape>,
) -> Vec<FusedOp> {
    let mut pass = Pass {
        target,
        shapes,
        ops: Vec::new(),
        computed: Vec::new(),
    };
    let mut residuals = std::collections::HashSet::new();
    for mut op in fused {
        if let FusedOp::Linear(Linear { input, .. }) | FusedOp::Experts(Experts { input, .. }) =
            &mut op
            && (residuals.contains(&input.value) || *input != LinearInput::unchanged(input.value))
        {
            *input = LinearInput::unchanged(pass.normalized(*input));
        }
        if let (output, Layout::Residual) = op.outputs(program)[0] {
            residuals.insert(output);
        }
        pass.ops.push(op);
    }
    pass.ops
}

struct Pass<'a> {
    target: Target,
    shapes: &'a mut Vec<Shape>,
    ops: Vec<FusedOp>,
    /// The inputs that have been prepared, and the values that hold them.
    computed: Vec<(LinearInput, ValueId)>,
}

impl Pass<'_> {
    /// The value that holds `input`, after adding what computes it.
    fn normalized(&mut self, input: LinearInput) -> ValueId {
        if let Some(&(_, value)) = self.computed.iter().rfind(|(other, _)| *other == input) {
            return value;
        }
        let output = ValueId(self.shapes.len());
        let mut shape = self.shapes[input.value.0];
        if input.select_sampled {
            shape.rows = Rows::Sampled;
        }
        self.shapes.push(shape);
        self.computed.push((input, output));

        let producer = self.ops.iter_mut().rev().find_map(|op| match op {
            FusedOp::AddNorm(add) if add.output == input.value => Some(add),
            _ => None,
        });
        match (producer, input.norm) {
            (Some(add), Some(norm))
                if !input.select_sampled
                    && add.normed_outputs.len() < self.target.norms_per_add =>
            {
                add.normed_outputs.push((norm, output));
            }
            _ => self.ops.push(FusedOp::Normalize { input, output }),
        }
        output
    }
}
