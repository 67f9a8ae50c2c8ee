//! How kernels reach a layer's KV, which may be cut into several banks to fit a binding.
//!
//! A block of values has its codes as `[16 positions, head_dim]`, with the first in a word's lowest bits. A block of keys is
//! `[pieces, 16 positions]` of 16 bytes each, so that threads with neighbouring keys read neighbouring bytes. Offsets count two bytes each.

use cubecl::prelude::*;

use super::{Bindings, Packed, layout, token_field, unpack};
use crate::model::HeadShape;
use crate::{KvDtype, PAGE_TOKENS};

const THREADS: usize = 128;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(in crate::wgpu) struct Pool {
    pub banks: usize,
    pub bank_pages: usize,
    /// Of one page in one layer.
    pub slot_len: usize,
}

/// Where one layer's KV is within its banks.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(in crate::wgpu) struct LayerKv {
    pub heads: HeadShape,
    pub group: usize,
    pub slot_heads: usize,
    pub dtype: KvDtype,
    pub pool: Pool,
}

/// The page with a head's `position`, in the row that `token` belongs to.
#[cube]
pub(super) fn page_of(
    inputs: &Array<u32>,
    token: usize,
    head: usize,
    position: usize,
    #[comptime] place: LayerKv,
) -> usize {
    let starts = token_field(inputs, token, layout::TABLES) as usize
        + 2 * (head / place.slot_heads + place.group);
    // The sum wraps where a sliding layer has let pages go.
    inputs[inputs[starts + select(position < PAGE_TOKENS, 1usize, 0usize)] as usize
        + position / PAGE_TOKENS] as usize
}

/// The offset in a slot of a head's keys or values.
#[cube]
pub(super) fn block_of(head: usize, is_value: bool, #[comptime] place: LayerKv) -> usize {
    (head % place.slot_heads * 2 + select(is_value, 1usize, 0usize))
        * comptime!(place.dtype.block_bytes(place.heads.dim) / 2)
}

/// The offset in a block of the code of one dimension.
#[cube]
pub(super) fn code_offset(
    position: usize,
    dimension: usize,
    is_value: bool,
    #[comptime] place: LayerKv,
) -> usize {
    let bits = comptime!(place.dtype.bits());
    let within = dimension * bits / 16;
    select(
        is_value,
        position % PAGE_TOKENS * comptime!(place.heads.dim * bits / 16) + within,
        (within / 8 * PAGE_TOKENS + position % PAGE_TOKENS) * 8 + within % 8,
    )
}

#[cube]
pub(super) fn word_of(words: Packed, index: usize) -> u32 {
    select(
        index < 2,
        select(index == 0, words[0], words[1]),
        select(index == 2, words[2], words[3]),
    )
}

/// Gives the `run`th eight dimensions of one key or value.
#[cube]
pub(super) fn decode(
    banks: &Sequence<Array<Packed>>,
    page: usize,
    is_value: bool,
    head: usize,
    position: usize,
    run: usize,
    out: &mut Array<f32>,
    #[comptime] place: LayerKv,
) {
    let bits = comptime!(place.dtype.bits());
    let block = block_of(head, is_value, place);
    let offset = code_offset(position, 8 * run, is_value, place);
    let words = load(banks, page, block + offset, place.pool);
    if comptime!(bits == 16) {
        #[unroll]
        for index in 0..8usize {
            out[index] = unpack(words, index);
        }
    } else {
        let scales = block + comptime!(place.dtype.code_bytes(place.heads.dim) / 2);
        let index = run / comptime!(place.dtype.group() / 8) * PAGE_TOKENS + position % PAGE_TOKENS;
        let scale = word_of(load(banks, page, scales + 2 * index, place.pool), index % 4);
        #[unroll]
        for index in 0..8usize {
            let word = word_of(words, offset % 8 / 2 + comptime!(index * bits / 32));
            let code =
                (word >> comptime!((index * bits % 32) as u32)) & comptime!((1u32 << bits) - 1);
            out[index] = fma(
                f32::cast_from(code),
                f32::reinterpret(scale << 16),
                f32::reinterpret(scale & 0xffff_0000u32),
            );
        }
    }
}

/// Reads the aligned 16 bytes around `offset` of a page's slot.
#[cube]
fn load(
    banks: &Sequence<Array<Packed>>,
    page: usize,
    offset: usize,
    #[comptime] pool: Pool,
) -> Packed {
    let mut values = Packed::new(0u32);
    if comptime!(pool.banks == 1) {
        values = banks.index(0usize)[page * comptime!(pool.slot_len / 8) + offset / 8];
    } else {
        #[unroll]
        for bank in 0..pool.banks {
            if page / pool.bank_pages == bank {
                values = banks.index(bank)
                    [page % pool.bank_pages * comptime!(pool.slot_len / 8) + offset / 8];
            }
        }
    }
    values
}

/// Writes the `len` values at `offset` of a page's slot.
#[cube]
pub(super) fn store<T: CubePrimitive>(
    banks: &mut Sequence<Array<T>>,
    page: usize,
    offset: usize,
    values: T,
    #[comptime] len: usize,
    #[comptime] pool: Pool,
) {
    #[unroll]
    for bank in 0..pool.banks {
        if page / pool.bank_pages == bank {
            let bank = banks.index_mut(bank);
            bank[page % pool.bank_pages * comptime!(pool.slot_len / len) + offset / len] = values;
        }
    }
}

/// Copies one layer of some pages to or from a staging buffer, where each page's slots lie together.
///
/// Bindings: the pages' ids, the layer's index, the staging buffer, the banks. Grid: (pages).
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(in crate::wgpu) struct PageCopy {
    pub pool: Pool,
    pub depth: usize,
    pub into_window: bool,
}

impl PageCopy {
    pub(super) fn define(self, bindings: &mut Bindings) -> usize {
        let pages = bindings.read();
        let layer = bindings.read();
        let window = bindings.array(self.into_window);
        let banks = bindings.banks(self.pool, !self.into_window);
        page_copy::expand(
            &mut bindings.builder.scope,
            pages,
            layer,
            window,
            banks,
            self,
        );
        THREADS
    }
}

#[cube]
fn page_copy(
    pages: &Array<u32>,
    layer: &Array<u32>,
    window: &mut Array<Packed>,
    banks: &mut Sequence<Array<Packed>>,
    #[comptime] spec: PageCopy,
) {
    let page = pages[CUBE_POS_X as usize] as usize;
    let start =
        (CUBE_POS_X as usize * spec.depth + layer[0] as usize) * comptime!(spec.pool.slot_len / 8);
    let mut index = UNIT_POS_X as usize;
    while index < comptime!(spec.pool.slot_len / 8) {
        if comptime!(spec.into_window) {
            window[start + index] = load(banks, page, index * 8, spec.pool);
        } else {
            store::<Packed>(
                banks,
                page,
                index * 8,
                window[start + index],
                8usize,
                spec.pool,
            );
        }
        index += THREADS;
    }
}
