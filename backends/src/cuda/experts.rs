//! Launches a layer's experts: the routing, and two linears over tiles of one expert's tokens each.

use super::driver::{Argument, Mapped, tensor_map};
use super::forward::Pass;
use super::inputs::Section;
use super::linear_tile::LinearTile;
use super::memory::{Allocator, Buffer};
use super::wire::{self, EpilogueKind, TILE_BYTES};
use crate::model::{Experts, MatrixId};
use crate::{Error, Program};

/// One lane's buffers. A slot is one of a token's experts.
pub(super) struct ExpertScratch {
    /// Each `[slots, width]`.
    pub weights: Buffer,
    gated: Buffer,
    pub outputs: Buffer,
    /// As route.cu describes them. After the tallies comes the count of distinct experts so far.
    members: Buffer,
    tallies: Buffer,
    tiles: Buffer,
    max_tokens: usize,
    /// That count when the step has ended.
    pub distinct: Mapped<u32>,
}

impl ExpertScratch {
    pub fn new(allocator: &Allocator, program: &Program, max_tokens: usize) -> Result<Self, Error> {
        let widths = program.widths();
        let experts = program.routing.map_or(0, |routing| routing.experts);
        let slots = max_tokens * widths.chosen;
        Ok(Self {
            weights: allocator.zeroed(slots * 4)?,
            gated: allocator.zeroed(slots * widths.expert * 2)?,
            outputs: allocator.zeroed(slots * program.hidden_size * 2)?,
            members: allocator.zeroed(experts * max_tokens * 4)?,
            tallies: allocator.zeroed((experts + 2) * 4)?,
            tiles: allocator.zeroed((1 + slots) * TILE_BYTES)?,
            max_tokens,
            distinct: Mapped::zeroed(1)?,
        })
    }
}

impl Pass<'_> {
    fn expert_tile(&self, id: MatrixId) -> LinearTile {
        let program = &self.loaded.program;
        LinearTile::for_experts(
            self.loaded.chip,
            program.routing.expect("it has experts"),
            self.extent.tokens,
            program.matrices[id.0].coding,
        )
    }

    /// The most tokens that the routing may put in a tile.
    fn tile_tokens(&self, experts: &Experts) -> usize {
        let tokens = |id| self.expert_tile(id).tokens();
        tokens(experts.up).min(tokens(experts.down))
    }

    pub(super) fn route(&self, experts: &Experts) -> Result<(), Error> {
        let loaded = self.loaded;
        let own = &self.scratch.experts;
        let program = &loaded.program;
        let routing = program.routing.expect("it has experts");
        let is = |other: Option<&Experts>| other.is_some_and(|other| other.up == experts.up);
        let so_far = own.tallies.address + 4 * (routing.experts as u64 + 1);
        let route = wire::Route {
            scores: self.scratch.branch.address,
            scales: self.vector(experts.weights),
            count: self.scratch.inputs.count(Section::Tokens),
            weights: own.weights.address,
            members: own.members.address,
            tallies: own.tallies.address,
            tiles: own.tiles.address,
            earlier_experts: if is(program.experts().next()) {
                0
            } else {
                so_far
            },
            experts: if is(program.experts().last()) {
                own.distinct.address()
            } else {
                so_far
            },
            max_tokens: own.max_tokens as u32,
            tile_tokens: self.tile_tokens(experts) as u32,
            renormalises: routing.renormalises.into(),
            padding: 0,
        };
        // SAFETY: this is the argument of `route`; see `new`.
        unsafe {
            loaded.kernels.route.expect("it has experts").launch(
                self.stream,
                [self.extent.tokens, 1, 1],
                &[&route],
            )
        }
    }

    /// Runs the experts that [`Self::route`] chose. The residual stream must not have changed since.
    pub(super) fn experts(&self, experts: &Experts) -> Result<(), Error> {
        let loaded = self.loaded;
        let own = &self.scratch.experts;
        let extent = self.extent;
        let program = &loaded.program;
        let input = self.normed(Some(experts.norm), false)?;
        let routing = program.routing.expect("it has experts");
        let slots = routing.chosen
            * if extent.prefill_spans == 0 {
                extent.decode_spans
            } else {
                extent.tokens
            };
        let most_tiles = slots.min(routing.experts + slots / self.tile_tokens(experts));
        let hidden = program.hidden_size;
        let size = program.matrices[experts.down.0].cols;
        let gate = wire::Epilogue {
            activation: experts.activation.coefficients(),
            ..wire::Epilogue::new(EpilogueKind::Gate, own.gated.address, 2 * size, size)
        };
        let store = wire::Epilogue::new(EpilogueKind::Narrow, own.outputs.address, hidden, hidden);
        for (is_first, weight, input, cols, epilogue) in [
            (true, experts.up, input, hidden, gate),
            (false, experts.down, own.gated.address, size, store),
        ] {
            let groups = wire::Groups {
                tiles: own.tiles.address,
                members: own.members.address,
                slots_per_input: if is_first { routing.chosen as u32 } else { 1 },
                follows_routing: is_first.into(),
            };
            let tile = self.expert_tile(weight);
            let mut kernel = loaded.kernels.linear[&tile];
            kernel.shared_bytes = tile.shared_bytes(cols);
            let address = loaded.matrices[weight.0].address;
            let features = epilogue.features as usize;
            let grid = [features.div_ceil(tile.features()), most_tiles, 1];
            let weight: &dyn Argument = match tile {
                LinearTile::Warpgroup(_) => {
                    &tensor_map(address, [routing.experts * features, cols], tile.features())?
                }
                _ => &address,
            };
            // SAFETY: these are the arguments of a grouped `linear`; see `new`.
            unsafe {
                kernel.launch(
                    self.stream,
                    grid,
                    &[weight, &input, &groups, &(cols as u32), &epilogue],
                )
            }?;
        }
        Ok(())
    }
}
