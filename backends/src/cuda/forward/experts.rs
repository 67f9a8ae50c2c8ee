//! Launches a mixture of experts: the routing, and two grouped GEMMs over tiles of one expert's tokens each.
//!
//! A slot is one of a token's top k experts.

use super::{GemmRows, Pass};
use crate::Error;
use crate::cuda::abi::{self, EpilogueKind};
use crate::cuda::driver::{Argument, tensor_map};
use crate::cuda::jit::{LinearTile, Specialization};
use crate::cuda::workspace::Routes;
use crate::model::{MatrixId, Moe, MoeId, ValueId};
use crate::plan::Experts;

impl Pass<'_> {
    pub(super) fn routes(&self, routes: ValueId) -> &Routes {
        &self.scratch.routes[&self.loaded.plan.value(routes).buffer]
    }

    fn expert_tile(&self, moe: &Moe, matrix: MatrixId) -> LinearTile {
        LinearTile::for_experts(
            self.loaded.chip,
            &self.loaded.program,
            moe,
            matrix,
            self.sizes.tokens,
        )
    }

    /// The most tokens that the routing may put in a tile, so that it suits both GEMMs.
    fn tile_tokens(&self, moe: &Moe) -> usize {
        let tokens = |matrix| self.expert_tile(moe, matrix).tokens();
        tokens(moe.gate_up).min(tokens(moe.down))
    }

    pub(super) fn route(&self, scores: ValueId, id: MoeId, routes: ValueId) -> Result<(), Error> {
        let moe = &self.loaded.program.moes[id.0];
        let routes = self.routes(routes);
        let so_far = self.scratch.experts_so_far.address;
        let arguments = abi::Route {
            scores: self.address(scores),
            biases: self.vector(moe.biases.map(|biases| biases.router)),
            scales: self.vector(moe.expert_scales),
            count: self.row_count(scores),
            weights: routes.weights.address,
            members: routes.members.address,
            tallies: routes.tallies.address,
            tiles: routes.tiles.address,
            // The count of distinct experts starts at the model's first mixture, and its last hands the sum to the host.
            earlier_experts: if id.0 == 0 { 0 } else { so_far },
            experts: if id.0 + 1 == self.loaded.program.expert_layers() {
                self.scratch.distinct_experts.address()
            } else {
                so_far
            },
            max_tokens: routes.max_tokens as u32,
            tile_tokens: self.tile_tokens(moe) as u32,
            renormalize: moe.routing.renormalize.into(),
            padding: 0,
        };
        let kernel = self.loaded.kernels.get(Specialization::Route(moe.routing));
        // SAFETY: this is the argument of `route`; see `new`.
        unsafe { kernel.launch(self.stream, [self.sizes.tokens, 1, 1], &[&arguments]) }
    }

    pub(super) fn experts(&self, op: &Experts) -> Result<(), Error> {
        let moe = &self.loaded.program.moes[op.moe.0];
        let routes = self.routes(op.routes);
        let intermediate_size = self.stride(op.intermediate);
        let hidden_size = self.stride(op.output);

        let token_rows = abi::ExpertRows {
            tiles: routes.tiles.address,
            members: routes.members.address,
            slots_per_input: moe.routing.top_k as u32,
            follows_routing: 1,
        };
        let gate = abi::Epilogue {
            activation: moe.activation.coefficients(),
            biases: self.vector(moe.biases.map(|biases| biases.gate_up)),
            limit: moe.biases.map_or(0.0, |biases| biases.limit),
            ..abi::Epilogue::new(
                EpilogueKind::Gate,
                self.address(op.intermediate),
                2 * intermediate_size,
                intermediate_size,
            )
        };
        self.grouped_gemm(moe, moe.gate_up, op.input.value, token_rows, gate)?;

        let slot_rows = abi::ExpertRows {
            slots_per_input: 1,
            follows_routing: 0,
            ..token_rows
        };
        let store = abi::Epilogue {
            biases: self.vector(moe.biases.map(|biases| biases.down)),
            ..abi::Epilogue::new(
                EpilogueKind::Narrow,
                self.address(op.output),
                hidden_size,
                hidden_size,
            )
        };
        self.grouped_gemm(moe, moe.down, op.intermediate, slot_rows, store)
    }

    fn grouped_gemm(
        &self,
        moe: &Moe,
        weight: MatrixId,
        input: ValueId,
        rows: abi::ExpertRows,
        epilogue: abi::Epilogue,
    ) -> Result<(), Error> {
        let routing = moe.routing;
        let most_tokens = match self.sizes.prefill_spans {
            0 => self.sizes.decode_spans,
            _ => self.sizes.tokens,
        };
        let slots = most_tokens * routing.top_k;
        let most_tiles = slots.min(routing.num_experts + slots / self.tile_tokens(moe));
        let cols = self.stride(input);
        let features = epilogue.features as usize;
        let tile = self.expert_tile(moe, weight);
        if let LinearTile::Quantized(tile) = tile {
            return self.quantized_gemm(
                tile,
                weight,
                input,
                GemmRows::Routed(rows, most_tiles),
                epilogue,
            );
        }
        let mut kernel = self.loaded.kernels.get(Specialization::Linear(tile));
        kernel.shared_bytes = tile.shared_bytes(cols);
        let address = self.loaded.matrices[weight.0].address;
        let weight: &dyn Argument = match tile {
            LinearTile::Warpgroup(_) => &tensor_map(
                address,
                [routing.num_experts * features, cols],
                tile.features(),
            )?,
            _ => &address,
        };
        let grid = [features.div_ceil(tile.features()), most_tiles, 1];
        // SAFETY: these are the arguments of a grouped `linear`; see `new`.
        unsafe {
            kernel.launch(
                self.stream,
                grid,
                &[
                    weight,
                    &self.address(input),
                    &rows,
                    &(cols as u32),
                    &epilogue,
                ],
            )
        }
    }
}
