//! One kernel with its buffers and its grid.

use super::kernels::{Kernel, Output, TILE_ROWS, TILE_TOKENS};
use crate::model::{MatrixId, Routing, VectorId};

/// One of a lane's buffers.
#[derive(Debug, Clone, Copy)]
pub(super) enum Register {
    Inputs,
    Residual,
    Branch,
    Projected,
    Queries,
    Attended,
    Gated,
    /// As `kernels/route.rs` describes them.
    Choices,
    Tiles,
    /// Each slot's weighted output.
    Routed,
    Logits,
    Outcomes,
}

pub(super) const REGISTERS: usize = Register::Outcomes as usize + 1;

/// What a kernel's binding gets.
#[derive(Debug, Clone, Copy)]
pub(super) enum Operand {
    Lane(Register),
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
    let slots = tokens * routing.chosen;
    slots.min(routing.experts + slots / TILE_TOKENS)
}

impl Launch {
    pub fn grid(&self, tokens: usize, draws: usize) -> [usize; 2] {
        match self.kernel {
            Kernel::Linear(linear) => match (linear.group, linear.output) {
                (Some(group), _) => [most_tiles(group.routing, tokens), linear.rows / TILE_ROWS],
                (_, Output::Logits(_)) => {
                    [draws.div_ceil(TILE_TOKENS), linear.shard_rows / TILE_ROWS]
                }
                _ => [tokens.div_ceil(TILE_TOKENS), linear.shard_rows / TILE_ROWS],
            },
            Kernel::Attention(attention) => [attention.place.heads.query, tokens],
            Kernel::Heads(heads) => [heads.count, tokens],
            Kernel::Gather(_) => [1, 1],
            _ => [tokens, 1],
        }
    }
}
