//! How a model's layers share one pool of equal pages.
//!
//! Layers with the same window form groups of equal depth. A page holds 16 positions of one group,
//! so any page can serve any group. On the device the pool is `depth` flat buffers; the `i`th layer
//! of every group lives in buffer `i`, at the same page index.

use super::{Attention, Program};
use crate::PagePart;

/// The positions that one page holds.
pub const PAGE_TOKENS: usize = 16;

/// The shape of a KV pool.
#[derive(Debug, Clone)]
pub struct KvLayout {
    /// For each layer group, its sliding window, or `None` for full attention.
    pub windows: Vec<Option<usize>>,
    /// Layers in each group, which is also the number of buffers.
    pub(crate) depth: usize,
    /// The bf16 values that one page takes in one buffer.
    pub(crate) slot_len: usize,
    /// One for each layer.
    pub(crate) sites: Vec<KvSite>,
}

/// Where one layer's KV lives.
#[derive(Debug, Clone, Copy)]
pub(crate) struct KvSite {
    pub group: usize,
    pub buffer: usize,
}

impl KvLayout {
    pub(crate) fn new(layers: &[Attention]) -> Self {
        let alike = |layers: &[Attention], window| {
            layers.iter().filter(|layer| layer.window == window).count()
        };
        let counts: Vec<usize> = layers.iter().map(|l| alike(layers, l.window)).collect();
        let depth = (1..=layers.len())
            .rfind(|depth| counts.iter().all(|count| count % depth == 0))
            .expect("a model has layers");

        let mut windows = Vec::new();
        let mut sites = Vec::new();
        for (index, layer) in layers.iter().enumerate() {
            let buffer = alike(&layers[..index], layer.window) % depth;
            if buffer == 0 {
                windows.push(layer.window);
            }
            let group = windows.iter().rposition(|&window| window == layer.window);
            let group = group.expect("pushed for the group's first layer");
            sites.push(KvSite { group, buffer });
        }
        let widest = layers.iter().map(|layer| layer.heads.kv_width()).max();
        Self {
            windows,
            depth,
            slot_len: 2 * PAGE_TOKENS * widest.expect("a model has layers"),
            sites,
        }
    }

    /// A layout with these groups and no layers, for back ends that only simulate a device. Each
    /// position takes 8 bytes.
    pub fn simulated(windows: Vec<Option<usize>>) -> Self {
        Self {
            windows,
            depth: 1,
            slot_len: 4 * PAGE_TOKENS,
            sites: Vec::new(),
        }
    }

    /// The bytes of one page.
    pub fn page_bytes(&self) -> usize {
        self.depth * self.slot_len * 2
    }

    /// The first position that a query at `position` sees.
    pub fn first_visible(window: Option<usize>, position: usize) -> usize {
        window.map_or(0, |window| (position + 1).saturating_sub(window))
    }
}

impl Program {
    /// Zeroes all in `pages` that `parts` do not cover. `position_of` takes a value's index in its
    /// slot and the head size, and gives the value's position in the page.
    pub(crate) fn blank_unwritten(
        &self,
        parts: &[PagePart],
        pages: &mut [u8],
        position_of: impl Fn(usize, usize) -> usize,
    ) {
        let kv = &self.kv;
        for (part, page) in parts.iter().zip(pages.chunks_mut(kv.page_bytes())) {
            let layers = self.layers.iter().zip(&kv.sites);
            for (layer, site) in layers.filter(|(_, site)| site.group == part.group) {
                let slot =
                    &mut page.as_chunks_mut::<2>().0[site.buffer * kv.slot_len..][..kv.slot_len];
                let (used, padding) = slot.split_at_mut(2 * PAGE_TOKENS * layer.heads.kv_width());
                padding.fill([0; 2]);
                if part.positions < PAGE_TOKENS {
                    let values = used.iter_mut().enumerate();
                    values
                        .filter(|(index, _)| position_of(*index, layer.heads.dim) >= part.positions)
                        .for_each(|(_, value)| *value = [0; 2]);
                }
            }
        }
    }
}
