//! How kernels reach a layer's KV, which may be cut into several banks to fit a binding.
//!
//! A page's slot is `[keys then values, kv heads, 16 positions, head_dim]`.

use cubecl::prelude::*;

use super::{Bindings, Packed};
use crate::PAGE_TOKENS;

const THREADS: usize = 128;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(in crate::wgpu) struct Pool {
    pub banks: usize,
    pub bank_pages: usize,
    /// The bf16 values of one page in one layer.
    pub slot_len: usize,
}

/// The offset in a slot, in bf16 values, of one position of a head. Value heads follow key heads.
#[cube]
pub(super) fn line_of(head: usize, position: usize, #[comptime] head_dim: usize) -> usize {
    (head * PAGE_TOKENS + position % PAGE_TOKENS) * head_dim
}

/// Reads the eight values at `offset` of a page's slot.
#[cube]
pub(super) fn load(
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

/// Copies one layer of some pages to or from a window, where each page's slots lie together.
///
/// Bindings: the pages' ids, the layer's index, the window, the banks. Grid: (pages).
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(in crate::wgpu) struct Shuttle {
    pub pool: Pool,
    pub depth: usize,
    pub into_window: bool,
}

impl Shuttle {
    pub(super) fn define(self, bindings: &mut Bindings) -> usize {
        let (pages, layer, window) = (
            bindings.read(),
            bindings.read(),
            bindings.array(self.into_window),
        );
        let banks = bindings.banks(self.pool, !self.into_window);
        shuttle::expand(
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
fn shuttle(
    pages: &Array<u32>,
    layer: &Array<u32>,
    window: &mut Array<Packed>,
    banks: &mut Sequence<Array<Packed>>,
    #[comptime] spec: Shuttle,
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
