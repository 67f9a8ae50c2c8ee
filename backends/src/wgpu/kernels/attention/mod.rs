//! Paged attention. `single.rs` has the kernel for one query and `tiled.rs` the one for a prompt's, with the same bits.
//!
//! Order of summation: a score is one chain over ascending dimensions. Keys are cut into splits of 32 at absolute
//! positions. A key's weight is relative to the highest score up to the end of its split. Each split sums its weights and its
//! weighted values in one chain over ascending keys, and the splits are folded in ascending order. A key that a query
//! cannot see adds nothing to it, whatever its page holds.

mod single;
mod tiled;

use cubecl::prelude::*;

use super::Bindings;
use super::pages::LayerKv;
use crate::AttentionWindow;
pub(in crate::wgpu) use tiled::TILE_QUERIES;

const SPLIT: usize = 32;
/// Far below any score, and finite, as Metal's fast arithmetic assumes.
const MASKED: f32 = -1e30;

/// Bindings: the inputs, the queries, the sink logits, the attended values, the banks. Grid: (query heads, the step's single queries or its tiles of queries).
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(in crate::wgpu) struct Attention {
    pub place: LayerKv,
    pub window: AttentionWindow,
    /// The bits of the scores' scale.
    pub scale: u32,
    pub has_sink_logits: bool,
    pub is_tiled: bool,
    /// Whether a query also sees the rest of its draft block, or of its image's tile.
    pub sees_block: bool,
    /// No query sees an earlier position.
    pub first_key: usize,
}

impl Attention {
    pub(super) fn define(self, bindings: &mut Bindings) -> usize {
        let inputs = bindings.read();
        let queries = bindings.read();
        let sink_logits = bindings.read();
        // The two kernels bind their outputs with different widths.
        if self.is_tiled {
            let out = bindings.write();
            let banks = bindings.banks(self.place.pool, false);
            tiled::attend::expand(
                &mut bindings.builder.scope,
                inputs,
                queries,
                sink_logits,
                out,
                banks,
                self,
            );
            tiled::THREADS
        } else {
            let out = bindings.write();
            let banks = bindings.banks(self.place.pool, false);
            single::attend::expand(
                &mut bindings.builder.scope,
                inputs,
                queries,
                sink_logits,
                out,
                banks,
                self,
            );
            single::THREADS
        }
    }
}

/// The first position after the sink that a query at `position` sees.
#[cube]
fn window_start(position: usize, #[comptime] spec: Attention) -> usize {
    let behind = comptime!(
        spec.window
            .sliding()
            .map_or(u32::MAX as usize, |window| window.recent - 1)
    );
    (position - position.min(behind)).max(spec.first_key)
}

/// The score with which this workgroup's head starts its fold. Its weight is 1 if the head has a sink logit, and else 0.
#[cube]
fn first_score(sink_logits: &Array<f32>, #[comptime] spec: Attention) -> f32 {
    if comptime!(spec.has_sink_logits) {
        sink_logits[CUBE_POS_X as usize] * comptime!(f32::from_bits(spec.scale))
    } else {
        f32::new(MASKED)
    }
}

/// `position` if it is visible, or else `last`.
#[cube]
fn in_sight(position: usize, first: usize, last: usize, #[comptime] sink: usize) -> usize {
    select(
        position >= first || position < sink,
        position.min(last),
        last,
    )
}

/// What the sums so far are multiplied by when the highest score rises.
#[cube]
fn fade(before: f32, after: f32) -> f32 {
    select(before == after, 1.0f32, (before - after).exp())
}
