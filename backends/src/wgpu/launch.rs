//! One kernel with its buffers and its grid.

use super::kernels::{Kernel, Output};
use super::tiling::{RowSource, TileSize, Tiling};
use crate::model::{MatrixId, Routing, VectorId};
use crate::plan::BufferId;

/// What a kernel's binding gets.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Operand {
    /// The step's tokens, page tables and sample requests.
    Inputs,
    /// The sampled tokens, and the count of experts that ran.
    Outcomes,
    /// One of the plan's buffers. For routes, it holds each slot's expert and weight.
    Scratch(BufferId),
    /// The tiles that go with a buffer of routes, as `kernels/route.rs` describes them.
    ExpertTiles(BufferId),
    /// The input of a linear of several tokens, after its norm or its rounding.
    Normalized,
    Shard(MatrixId, usize),
    Vector(VectorId),
    LastSampled,
    /// Each stream's ring of states for a drafter.
    States,
    /// All banks of this one of the pool's buffers.
    Banks(usize),
}

pub(super) struct Launch {
    pub kernel: Kernel,
    pub operands: Vec<Operand>,
    /// If this is set, only the steps that choose this build for those rows run the kernel.
    pub build: Option<(RowSource, TileSize)>,
}

/// The counts of one step that decide its grids.
#[derive(Debug, Clone, Copy)]
pub(super) struct StepSize {
    pub tokens: usize,
    pub samples: usize,
    /// The sequences that have a recurrent state.
    pub states: usize,
    pub single_queries: usize,
    pub query_tiles: usize,
}

/// The most tiles that this many tokens' experts can need.
pub(super) fn most_tiles(routing: Routing, tokens: usize, tile_tokens: usize) -> usize {
    let slots = tokens * routing.top_k;
    slots.min(routing.num_experts + slots / tile_tokens)
}

impl Launch {
    /// It is empty if the step does not run this kernel.
    pub fn grid(&self, tiling: Tiling, step: StepSize) -> [usize; 2] {
        let StepSize {
            tokens, samples, ..
        } = step;
        if let Some((source, size)) = self.build
            && tiling.choose(source, tokens, samples) != size
        {
            return [0, 0];
        }
        match self.kernel {
            Kernel::Linear(linear) => {
                let (token_tiles, rows) = match (linear.group, linear.output) {
                    (Some(group), _) => (
                        most_tiles(group.routing, tokens, linear.tile_tokens),
                        linear.rows,
                    ),
                    (_, Output::Logits(_)) => {
                        (samples.div_ceil(linear.tile_tokens), linear.shard_rows)
                    }
                    _ => (tokens.div_ceil(linear.tile_tokens), linear.shard_rows),
                };
                [token_tiles, rows.div_ceil(linear.tile_rows())]
            }
            Kernel::Attention(attention) => match attention.is_tiled {
                true => [attention.place.heads.query, step.query_tiles],
                false => [attention.place.heads.query, step.single_queries],
            },
            Kernel::DeltaNet(net) => [net.heads.value, step.states],
            Kernel::QkNormRope(heads) => [heads.count, tokens],
            Kernel::Narrow(narrow) => [tokens * narrow.rows_per_token, 1],
            Kernel::SortByExpert(_) => [1, 1],
            Kernel::Sample(_) | Kernel::PickDrafts(_) => [samples, 1],
            _ => [tokens, 1],
        }
    }
}
