//! Chooses each token's experts, and cuts each expert's tokens into tiles for the linears. A slot is one
//! of a token's experts.
//!
//! Tiling: a thread for each expert. To pick the top k, a workgroup takes one token; one workgroup makes all tiles.
//!
//! Order of summation: the softmax adds its terms from the best down.

use cubecl::prelude::*;

use super::{Bindings, abi, layout, ordered};
use crate::model::{Routing, padded};

/// The words of a tile. A first word before them all counts them.
pub(in crate::wgpu) mod tile {
    pub const EXPERT: usize = 0;
    pub const LIVE: usize = 1;
    /// From here on, each token's slot and its routing weight.
    pub const SLOTS: usize = 2;

    pub fn words(tile_tokens: usize) -> usize {
        SLOTS + 2 * tile_tokens
    }
}

/// Gives each slot its expert and its weight.
///
/// Bindings: the scores, their biases, the experts' own scales, the choices. Grid: (tokens).
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(in crate::wgpu) struct TopK {
    pub routing: Routing,
    pub has_biases: bool,
    pub has_weights: bool,
}

impl TopK {
    pub(super) fn define(self, bindings: &mut Bindings) -> usize {
        let scores = bindings.read();
        let biases = bindings.read();
        let weights = bindings.read();
        let choices = bindings.write();
        top_k::expand(
            &mut bindings.builder.scope,
            scores,
            biases,
            weights,
            choices,
            self,
        );
        self.routing.num_experts
    }
}

#[cube]
fn top_k(
    scores: &Array<f32>,
    biases: &Array<f32>,
    weights: &Array<f32>,
    choices: &mut Array<u32>,
    #[comptime] spec: TopK,
) {
    let routing = comptime!(spec.routing);
    let expert = UNIT_POS_X as usize;
    let row = CUBE_POS_X as usize * comptime!(padded(routing.num_experts));
    let mut score = scores[row + expert];
    if comptime!(spec.has_biases) {
        score += biases[expert];
    }
    let mut keys = SharedMemory::<u32>::new(routing.num_experts);
    keys[expert] = ordered(score);
    sync_cube();
    // Ranking by bits gives every expert a place of its own, even among NaN.
    let mut rank = 0usize;
    for other in 0..routing.num_experts {
        let key = keys[other];
        rank += select(
            key > ordered(score) || (key == ordered(score) && other < expert),
            1usize,
            0usize,
        );
    }
    let mut sorted = SharedMemory::<f32>::new(routing.num_experts);
    sorted[rank] = score;
    sync_cube();
    if rank < routing.top_k {
        let mut total = 0.0f32;
        for index in 0..comptime!(if routing.renormalize {
            routing.top_k
        } else {
            routing.num_experts
        }) {
            total += (sorted[index] - sorted[0]).exp();
        }
        let mut weight = (score - sorted[0]).exp() / total;
        if comptime!(spec.has_weights) {
            weight *= weights[expert];
        }
        let slot = CUBE_POS_X as usize * routing.top_k + rank;
        choices[2 * slot] = expert as u32;
        choices[2 * slot + 1] = u32::reinterpret(weight);
    }
}

/// Bindings: the inputs, the choices, the tiles, the outcomes. Grid: one workgroup.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(in crate::wgpu) struct SortByExpert {
    pub routing: Routing,
    pub tile_tokens: usize,
}

impl SortByExpert {
    pub(super) fn define(self, bindings: &mut Bindings) -> usize {
        let inputs = bindings.read();
        let choices = bindings.read();
        let tiles = bindings.write();
        let outcomes = bindings.write();
        let scope = &mut bindings.builder.scope;
        sort_by_expert::expand(
            scope,
            inputs,
            choices,
            tiles,
            outcomes,
            self.routing,
            self.tile_tokens,
        );
        self.routing.num_experts
    }
}

#[cube]
fn sort_by_expert(
    inputs: &Array<u32>,
    choices: &Array<u32>,
    tiles: &mut Array<u32>,
    outcomes: &mut Array<u32>,
    #[comptime] routing: Routing,
    #[comptime] tile_tokens: usize,
) {
    let expert = UNIT_POS_X as usize;
    let slots = inputs[layout::TOKEN_COUNT] as usize * routing.top_k;
    let mut members = 0usize;
    for slot in 0..slots {
        members += select(choices[2 * slot] == UNIT_POS_X, 1usize, 0usize);
    }
    let mut counts = SharedMemory::<u32>::new(routing.num_experts);
    counts[expert] = ((members + comptime!(tile_tokens - 1)) / tile_tokens) as u32;
    sync_cube();
    let mut first = 0usize;
    let mut running = counts[expert].min(1u32);
    for other in 0..expert {
        first += counts[other] as usize;
        running += counts[other].min(1u32);
    }
    let mut done = 0usize;
    for slot in 0..slots {
        if choices[2 * slot] == UNIT_POS_X {
            let record = 1 + (first + done / tile_tokens) * comptime!(tile::words(tile_tokens));
            tiles[record + tile::EXPERT] = UNIT_POS_X;
            tiles[record + tile::LIVE] = (done % tile_tokens + 1) as u32;
            tiles[record + tile::SLOTS + done % tile_tokens * 2] = slot as u32;
            tiles[record + tile::SLOTS + done % tile_tokens * 2 + 1] = choices[2 * slot + 1];
            done += 1;
        }
    }
    if expert == comptime!(routing.num_experts - 1) {
        tiles[0] = first as u32 + counts[expert];
        outcomes[abi::EXPERTS] += running;
    }
}
