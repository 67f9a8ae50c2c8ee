//! Gives each stored value a scratch buffer, by a linear scan over the values' lifetimes.
//!
//! This is also where an operation is declined if its kernel cannot read an input as that was written.

use super::{FusedOp, LinearInput, Plan, Target};
use crate::model::{Program, Routing, Rows, Shape, ValueId, padded};
use crate::{Error, WorkspaceSize};

/// An index into [`Plan::buffers`].
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct BufferId(pub usize);

/// How a value lies in its buffer.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Layout {
    /// f32 rows with no padding, as in the residual stream.
    Residual,
    /// f32 rows as a linear writes them, padded like the rows of its matrix.
    Padded,
    /// Rows with no padding that only matrix products read, so a back end may keep them in bf16.
    GemmInput,
    /// Like `GemmInput`, with a row for each of a token's top k experts. Their order is the back end's own.
    ExpertSlots(Routing),
    /// Each token's experts and their weights, in a structure that the back end defines and sizes.
    Routes(Routing),
}

/// A value that is stored.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Value {
    pub buffer: BufferId,
    pub layout: Layout,
    pub rows: Rows,
    /// The elements from the start of one row to the start of the next.
    pub stride: usize,
}

/// A buffer holds values of one layout and one kind of rows.
#[derive(Debug, Clone, Copy)]
pub(crate) struct BufferSpec {
    pub layout: Layout,
    rows: Rows,
    /// The largest stride of its values.
    stride: usize,
}

impl BufferSpec {
    /// The elements that the largest step of a workspace needs. `pad_rows` rounds a number of rows
    /// up to what the back end's kernels write.
    pub fn len(&self, size: WorkspaceSize, pad_rows: fn(usize) -> usize) -> usize {
        let rows = pad_rows(match self.rows {
            Rows::Tokens => size.tokens(),
            Rows::Sampled => size.sequences,
        });
        match self.layout {
            Layout::Residual | Layout::Padded | Layout::GemmInput => rows * self.stride,
            Layout::ExpertSlots(routing) => rows * routing.top_k * self.stride,
            Layout::Routes(_) => 0,
        }
    }
}

pub(super) fn assign_buffers(
    program: &Program,
    target: Target,
    ops: Vec<FusedOp>,
    shapes: &[Shape],
) -> Result<Plan, Error> {
    // For each value, the index of the last operation that reads it.
    let mut last_uses = vec![0; shapes.len()];
    for (index, op) in ops.iter().enumerate() {
        for input in op.inputs(program) {
            last_uses[input.0] = index;
        }
    }
    let gives_logits = |op: &FusedOp| op.outputs(program)[0].0 == program.logits();
    let main_len = ops
        .iter()
        .position(gives_logits)
        .map_or(ops.len(), |index| index + 1);
    // The two passes never run at once, so the drafter's may reuse any of the model's buffers.
    for result in program.results() {
        last_uses[result.0] = ops.len();
    }
    last_uses[program.logits().0] = main_len - 1;

    let mut allocator = Allocator {
        buffers: Vec::new(),
        busy_until: Vec::new(),
    };
    let mut values: Vec<Option<Value>> = vec![None; shapes.len()];
    for (index, op) in ops.iter().enumerate() {
        let layout_of = |id: ValueId| values[id.0].map(|value| value.layout);
        let mut overwritten = op.overwritten_input();
        let can_overwrite = overwritten.is_none_or(|id| {
            last_uses[id.0] == index
                && op
                    .inputs(program)
                    .iter()
                    .filter(|input| **input == id)
                    .count()
                    == 1
        });
        let can_read = op.other_inputs(program).into_iter().all(|(id, layout)| {
            // Rows that need no padding lie alike in these two.
            let width = shapes[id.0].width;
            let is_alike = (layout_of(id), layout) == (Some(Layout::Residual), Layout::Padded)
                && width == padded(width)
                && overwritten != Some(id);
            layout_of(id) == Some(layout) || is_alike
        });
        let can_multiply = op
            .linear_input()
            .is_none_or(|input| match layout_of(input.value) {
                Some(Layout::Residual) => true,
                Some(Layout::Padded) => {
                    let width = shapes[input.value.0].width;
                    input.norm.is_some() && width == padded(width)
                }
                Some(Layout::GemmInput) => input == LinearInput::unchanged(input.value),
                _ => false,
            });
        if !(can_overwrite && can_read && can_multiply) {
            return Err(target.decline(op));
        }

        for (id, layout) in op.outputs(program) {
            let Shape { rows, width } = shapes[id.0];
            let stride = if layout == Layout::Padded {
                padded(width)
            } else {
                width
            };
            let buffer = match overwritten.take().and_then(|input| values[input.0]) {
                Some(input) => input.buffer,
                None => allocator.take(
                    BufferSpec {
                        layout,
                        rows,
                        stride,
                    },
                    index,
                ),
            };
            allocator.busy_until[buffer.0] = last_uses[id.0].max(index);
            values[id.0] = Some(Value {
                buffer,
                layout,
                rows,
                stride,
            });
        }
    }
    for result in program.results() {
        if values[result.0].is_none_or(|value| value.layout != Layout::Padded) {
            return Err(target.decline(&program.ops()[result.0]));
        }
    }
    Ok(Plan {
        ops,
        main_len,
        buffers: allocator.buffers,
        logits: program.logits(),
        draft_logits: program.draft_logits(),
        values,
    })
}

struct Allocator {
    buffers: Vec<BufferSpec>,
    /// For each buffer, the index of the last operation that uses the value which it holds now.
    busy_until: Vec<usize>,
}

impl Allocator {
    /// A buffer that the operation `index` can write. Of the free ones it takes that which has to grow
    /// the least, and of those the smallest.
    fn take(&mut self, wanted: BufferSpec, index: usize) -> BufferId {
        let is_usable = |&id: &usize| {
            self.busy_until[id] < index
                && self.buffers[id].layout == wanted.layout
                && self.buffers[id].rows == wanted.rows
        };
        let waste = |&id: &usize| {
            let stride = self.buffers[id].stride;
            (wanted.stride.saturating_sub(stride), stride)
        };
        match (0..self.buffers.len()).filter(is_usable).min_by_key(waste) {
            Some(id) => {
                self.buffers[id].stride = self.buffers[id].stride.max(wanted.stride);
                BufferId(id)
            }
            None => {
                self.buffers.push(wanted);
                self.busy_until.push(index);
                BufferId(self.buffers.len() - 1)
            }
        }
    }
}
