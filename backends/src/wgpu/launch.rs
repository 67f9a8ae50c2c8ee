//! One kernel with its buffers and its grid.

use super::kernels::{Kernel, Output, TILE_ROWS, TILE_TOKENS};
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
    Shard(MatrixId, usize),
    Vector(VectorId),
    LastSampled,
    /// All banks of this one of the pool's buffers.
    Banks(usize),
}

pub(super) struct Launch {
    pub kernel: Kernel,
    pub operands: Vec<Operand>,
}

/// The most tiles that this many tokens' experts can need.
pub(super) fn most_tiles(routing: Routing, tokens: usize) -> usize {
    let slots = tokens * routing.top_k;
    slots.min(routing.num_experts + slots / TILE_TOKENS)
}

impl Launch {
    pub fn grid(&self, tokens: usize, samples: usize) -> [usize; 2] {
        match self.kernel {
            Kernel::Linear(linear) => match (linear.group, linear.output) {
                (Some(group), _) => [most_tiles(group.routing, tokens), linear.rows / TILE_ROWS],
                (_, Output::Logits(_)) => {
                    [samples.div_ceil(TILE_TOKENS), linear.shard_rows / TILE_ROWS]
                }
                _ => [tokens.div_ceil(TILE_TOKENS), linear.shard_rows / TILE_ROWS],
            },
            Kernel::Attention(attention) => [attention.place.heads.query, tokens],
            Kernel::QkNormRope(heads) => [heads.count, tokens],
            Kernel::SortByExpert(_) => [1, 1],
            _ => [tokens, 1],
        }
    }
}
