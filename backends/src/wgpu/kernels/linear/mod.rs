//! A linear with its prologue and epilogue. `sliced.rs` has the kernel for few tokens and `tiled.rs` the one for many, with the same bits.
//! On matrix cores `cooperative.rs` takes the place of both, with other bits.
//!
//! Order of summation of the first two: a row is cut into slices of neighbouring columns, by the shape of its matrix alone. Each slice is
//! one chain of fused multiply-adds over its ascending columns, and the slices are added in ascending order. A norm's
//! gain is applied to the inputs, and its scale to the sum.

mod cooperative;
mod epilogue;
mod fragments;
mod narrow;
mod norm;
mod sliced;
mod tiled;

use cubecl::prelude::*;

use super::pages::LayerKv;
use super::weights::{RowFormat, quad_start};
use super::{Bindings, Kernel, abi, layout, tile};
use crate::model::{Activation, Routing};
pub(super) use fragments::uncomment;
pub(in crate::wgpu) use fragments::{SIDE as MATRIX_SIDE, SUBGROUP_THREADS};
pub(in crate::wgpu) use narrow::Narrow;
pub(in crate::wgpu) use norm::Normalize;

/// The most tokens that the sliced kernel takes at once. A larger tile of tokens means the tiled kernel.
pub(in crate::wgpu) const MAX_SLICED_TOKENS: usize = 8;

/// One shard of a matrix's rows.
///
/// Bindings: the inputs, the shard, the input, the gain, on matrix cores the input again as f16, the output, and for [`Output::Qkv`] the banks or for experts any biases. Grid: (token tiles, row tiles).
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(in crate::wgpu) struct Linear {
    pub first_row: usize,
    pub shard_rows: usize,
    /// The rows of the whole matrix without its padding, or of one expert.
    pub rows: usize,
    pub format: RowFormat,
    /// The bits of the norm's epsilon.
    pub norm: Option<u32>,
    /// Whether the input is what [`Self::preparation`] wrote.
    pub is_prepared: bool,
    pub output: Output,
    /// The stride of the output.
    pub width: usize,
    /// If this is set, the experts' tiles take the place of the inputs, and the output has a row for each slot.
    pub group: Option<ExpertGroup>,
    pub tile_tokens: usize,
    pub on_matrix_cores: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(in crate::wgpu) struct ExpertGroup {
    pub routing: Routing,
    pub slots_per_input: usize,
    pub has_biases: bool,
    /// If its outputs are gates and ups that have biases, the bits of what those are clamped to.
    pub limit: Option<u32>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(in crate::wgpu) enum Output {
    Qkv(Qkv),
    Residual,
    Gate(Activation),
    Store,
    /// Stores each row times its slot's routing weight.
    Weighted,
    /// Computes only the sampled tokens' rows. It holds the bits of the softcap, if there is one.
    Logits(Option<u32>),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(in crate::wgpu) struct Qkv {
    pub place: LayerKv,
    /// Where this layer's rope begins among a token's `(cos, sin)` pairs.
    pub cos_sin: usize,
}

impl Linear {
    fn qkv(self) -> Option<Qkv> {
        match self.output {
            Output::Qkv(qkv) => Some(qkv),
            _ => None,
        }
    }

    fn activation(self) -> Option<Activation> {
        match self.output {
            Output::Gate(activation) => Some(activation),
            _ => None,
        }
    }

    fn cap(self) -> Option<f32> {
        match self.output {
            Output::Logits(cap) => cap.map(f32::from_bits),
            _ => None,
        }
    }

    fn has_biases(self) -> bool {
        self.group.is_some_and(|group| group.has_biases)
    }

    fn limit(self) -> Option<f32> {
        self.group?.limit.map(f32::from_bits)
    }

    fn is_tiled(self) -> bool {
        self.tile_tokens > MAX_SLICED_TOKENS
    }

    pub fn tile_rows(self) -> usize {
        match self.is_tiled() {
            _ if self.on_matrix_cores => cooperative::Partition::of(self).tile_rows(),
            true => tiled::TILE_ROWS,
            false => 4 * sliced::quads(self),
        }
    }

    /// The kernel that must run first, if the input is prepared by one.
    pub fn preparation(self) -> Option<Kernel> {
        match self.norm {
            _ if !self.is_prepared => None,
            _ if self.on_matrix_cores => Some(Kernel::Narrow(self.narrowing())),
            norm => norm.map(|eps| {
                Kernel::Normalize(Normalize {
                    cols: self.format.cols,
                    eps,
                })
            }),
        }
    }

    fn narrowing(self) -> Narrow {
        Narrow {
            cols: self.format.cols,
            span: self.span(),
            norm: self.norm,
            rows_per_token: self
                .group
                .map_or(1, |group| group.routing.top_k / group.slots_per_input),
        }
    }

    /// The columns of weights that a thread fetches at once.
    fn span(self) -> usize {
        match self.format.is_quantized() {
            true => self.block_cols(),
            false => 16,
        }
    }

    /// A slice is a whole number of blocks of this many columns.
    fn block_cols(self) -> usize {
        if self.format.cols.is_multiple_of(32) {
            32
        } else {
            16
        }
    }

    /// The columns of each slice but the last. A matrix with few rows needs more slices to keep a GPU busy.
    fn slice_cols(self) -> usize {
        let most_slices = match self.rows {
            ..=2048 if self.format.cols >= 8192 => 64,
            ..=8192 => 32,
            _ => 16,
        };
        self.format
            .cols
            .div_ceil(most_slices)
            .next_multiple_of(self.block_cols())
    }

    fn slices(self) -> usize {
        self.format.cols.div_ceil(self.slice_cols())
    }

    pub(super) fn define(self, bindings: &mut Bindings) -> usize {
        let inputs = bindings.read();
        let shard = bindings.read();
        let from = bindings.read();
        let gain = bindings.read();
        let narrowed = self.on_matrix_cores.then(|| bindings.read());
        let out = bindings.write();
        // The epilogue finds the biases in place of the banks.
        let banks = match self.qkv() {
            Some(qkv) => bindings.banks(qkv.place.pool, true),
            None => bindings.arrays(self.has_biases().into(), false),
        };
        let scope = &mut bindings.builder.scope;
        if let Some(narrowed) = narrowed {
            cooperative::multiply::expand(
                scope, inputs, shard, from, gain, narrowed, out, banks, self,
            );
            cooperative::Partition::of(self).threads()
        } else if self.is_tiled() {
            tiled::multiply::expand(scope, inputs, shard, from, out, banks, self);
            tiled::THREADS
        } else {
            sliced::multiply::expand(scope, inputs, shard, from, gain, out, banks, self);
            sliced::quads(self) * self.slices()
        }
    }
}

/// The tokens and rows of one workgroup.
#[derive(CubeType)]
struct Tile {
    /// How many tokens it has. It is zero if the workgroup has nothing to do.
    live: usize,
    /// Its first token, or the place of its record among the experts' tiles.
    first: usize,
    first_feature: usize,
    /// That feature's row in the shard. It wraps for a row of an earlier shard.
    first_row: usize,
}

#[cube]
impl Tile {
    fn of_workgroup(inputs: &Array<u32>, #[comptime] spec: Linear) -> Tile {
        let tile_rows = comptime!(spec.tile_rows());
        let mut first_row = CUBE_POS_Y as usize * tile_rows;
        let mut first_feature = first_row;
        let mut first = CUBE_POS_X as usize * spec.tile_tokens;
        let mut live = 0usize;
        if comptime!(spec.group.is_some()) {
            first = 1 + CUBE_POS_X as usize * comptime!(tile::words(spec.tile_tokens));
            if CUBE_POS_X < inputs[0] {
                first_row += inputs[first + tile::EXPERT] as usize * spec.rows - spec.first_row;
                let meets_shard = first_row + tile_rows < spec.shard_rows + tile_rows;
                live = select(meets_shard, inputs[first + tile::LIVE] as usize, 0usize);
            }
        } else {
            first_feature += spec.first_row;
            let count = comptime!(match spec.output {
                Output::Logits(_) => layout::SAMPLE_COUNT,
                _ => layout::TOKEN_COUNT,
            });
            live = (inputs[count] as usize - first).min(spec.tile_tokens);
        }
        Tile {
            live,
            first,
            first_feature,
            first_row,
        }
    }

    /// The output row of the tile's `index`th token. An index past the last stands for the last.
    fn output_row(&self, inputs: &Array<u32>, index: usize, #[comptime] spec: Linear) -> usize {
        let index = index.min(self.live - 1);
        if comptime!(spec.group.is_some()) {
            inputs[self.first + tile::SLOTS + 2 * index] as usize
        } else {
            self.first + index
        }
    }

    fn input_row(&self, inputs: &Array<u32>, index: usize, #[comptime] spec: Linear) -> usize {
        let row = self.output_row(inputs, index, spec);
        if comptime!(matches!(spec.output, Output::Logits(_))) {
            inputs[inputs[layout::SAMPLES] as usize + row * abi::SAMPLE_WORDS + abi::TOKEN] as usize
        } else {
            row / comptime!(spec.group.map_or(1, |group| group.slots_per_input))
        }
    }

    fn has_quad(&self, quad: usize, #[comptime] spec: Linear) -> bool {
        self.first_row + 4 * quad < spec.shard_rows && self.first_feature + 4 * quad < spec.rows
    }

    /// Where the weights of the tile's `quad`th four rows are. A quad that is not in the shard reads the last one that is.
    fn quad_start(&self, quad: usize, #[comptime] spec: Linear) -> usize {
        let row = (self.first_row + 4 * quad).min(comptime!(spec.shard_rows - 4));
        quad_start(row, spec.format)
    }
}
