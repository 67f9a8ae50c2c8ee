//! How kernels reach a recurrent layer's state, which `model/kv/state.rs` lays out.

use cubecl::prelude::*;

use super::pages::{Pool, store};
use super::{Bindings, layout, round, token_field};
use crate::backend::state_record;
use crate::model::{HISTORY_ROWS, RING_ROWS, StateSite};

const THREADS: usize = 128;

/// One layer's state. An input row is `first_words` pairs of values from one buffer, and then the rest from another.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(in crate::wgpu) struct LayerState {
    pub site: StateSite,
    pub pool: Pool,
    pub first_words: usize,
    pub first_stride: usize,
    pub other_stride: usize,
    pub other_column: usize,
}

impl LayerState {
    /// Bindings: the inputs, the rows, the shifted rows, the banks. Grid: (tokens).
    pub(super) fn define_token_shift(self, bindings: &mut Bindings) -> usize {
        let inputs = bindings.read();
        let rows = bindings.read();
        let out = bindings.write();
        let banks = bindings.banks(self.pool, true);
        token_shift::expand(&mut bindings.builder.scope, inputs, rows, out, banks, self);
        THREADS
    }

    /// Writes the rows that later steps need to the ring. It must come after the layer's other kernels.
    ///
    /// Bindings: the inputs, the two buffers of rows, the banks. Grid: (tokens).
    pub(super) fn define_keep_inputs(self, bindings: &mut Bindings) -> usize {
        let inputs = bindings.read();
        let [first, other] = [(); 2].map(|()| bindings.read());
        let banks = bindings.banks(self.pool, true);
        keep_inputs::expand(
            &mut bindings.builder.scope,
            inputs,
            first,
            other,
            banks,
            self,
        );
        THREADS
    }
}

#[cube]
pub(super) fn record_field(
    inputs: &Array<u32>,
    sequence: usize,
    #[comptime] field: usize,
) -> usize {
    inputs[inputs[layout::STATES] as usize + sequence * state_record::WORDS + field] as usize
}

#[cube]
pub(super) fn ring_word(position: usize, word: usize, #[comptime] layer: LayerState) -> usize {
    layer.site.ring + position % RING_ROWS * comptime!(layer.site.row_stride()) + word
}

/// Reads the aligned `words` words around `word` of the state whose pages are listed at `pages`.
#[cube]
pub(super) fn load_state<T: CubePrimitive>(
    inputs: &Array<u32>,
    banks: &mut Sequence<Array<T>>,
    pages: usize,
    word: usize,
    #[comptime] words: usize,
    #[comptime] pool: Pool,
) -> T {
    let slot_words = comptime!(pool.slot_len / 2);
    let page = inputs[pages + word / slot_words] as usize;
    let index = page % pool.bank_pages * comptime!(slot_words / words) + word % slot_words / words;
    let mut values = banks.index(0usize)[index];
    #[unroll]
    for bank in 1..pool.banks {
        if page / pool.bank_pages == bank {
            values = banks.index(bank)[index];
        }
    }
    values
}

#[cube]
pub(super) fn store_state<T: CubePrimitive>(
    inputs: &Array<u32>,
    banks: &mut Sequence<Array<T>>,
    pages: usize,
    word: usize,
    values: T,
    #[comptime] words: usize,
    #[comptime] pool: Pool,
) {
    let slot_words = comptime!(pool.slot_len / 2);
    let page = inputs[pages + word / slot_words] as usize;
    store::<T>(
        banks,
        page,
        word % slot_words * 2,
        values,
        comptime!(2 * words),
        pool,
    );
}

/// The values at `index` and after it, as a pair of bf16.
#[cube]
pub(super) fn narrow_pair(values: &Array<f32>, index: usize) -> u32 {
    round(values[index]) | (round(values[index + 1]) << 16)
}

#[cube]
fn keep_inputs(
    inputs: &Array<u32>,
    first: &Array<f32>,
    other: &Array<f32>,
    banks: &mut Sequence<Array<u32>>,
    #[comptime] layer: LayerState,
) {
    let token = CUBE_POS_X as usize;
    let position = token_field(inputs, token, layout::POSITION) as usize;
    let sequence = token_field(inputs, token, layout::SEQUENCE) as usize;
    let before = record_field(inputs, sequence, state_record::PAGES_BEFORE);
    let after = record_field(inputs, sequence, state_record::PAGES_AFTER);
    let stored = record_field(inputs, sequence, state_record::STORED_AFTER);
    let first_kept = stored - stored.min(HISTORY_ROWS);
    if position >= first_kept {
        for word in range_stepped(UNIT_POS_X as usize, layer.site.row_words, THREADS) {
            let pair = if word < layer.first_words {
                narrow_pair(first, token * layer.first_stride + 2 * word)
            } else {
                narrow_pair(
                    other,
                    token * layer.other_stride
                        + layer.other_column
                        + 2 * (word - layer.first_words),
                )
            };
            store_state::<u32>(
                inputs,
                banks,
                after,
                ring_word(position, word, layer),
                pair,
                1usize,
                layer.pool,
            );
        }
    }
    // Where the state moves, a sequence's first token brings the earlier rows along.
    if before != after && position == record_field(inputs, sequence, state_record::START) {
        for earlier in first_kept..position {
            for word in range_stepped(UNIT_POS_X as usize, layer.site.row_words, THREADS) {
                let at = ring_word(earlier, word, layer);
                let pair = load_state::<u32>(inputs, banks, before, at, 1usize, layer.pool);
                store_state::<u32>(inputs, banks, after, at, pair, 1usize, layer.pool);
            }
        }
    }
}

#[cube]
fn token_shift(
    inputs: &Array<u32>,
    rows: &Array<f32>,
    out: &mut Array<f32>,
    banks: &mut Sequence<Array<u32>>,
    #[comptime] layer: LayerState,
) {
    let token = CUBE_POS_X as usize;
    let position = token_field(inputs, token, layout::POSITION) as usize;
    let sequence = token_field(inputs, token, layout::SEQUENCE) as usize;
    for word in range_stepped(UNIT_POS_X as usize, layer.site.row_words, THREADS) {
        let mut pair = 0u32;
        if position > record_field(inputs, sequence, state_record::START) {
            pair = narrow_pair(rows, (token - 1) * layer.first_stride + 2 * word);
        } else if position > 0 {
            let pages = record_field(inputs, sequence, state_record::PAGES_BEFORE);
            pair = load_state::<u32>(
                inputs,
                banks,
                pages,
                ring_word(position - 1, word, layer),
                1usize,
                layer.pool,
            );
        }
        let at = 2 * (token * layer.site.row_words + word);
        out[at] = f32::reinterpret(pair << 16);
        out[at + 1] = f32::reinterpret(pair & 0xffff_0000u32);
    }
}
