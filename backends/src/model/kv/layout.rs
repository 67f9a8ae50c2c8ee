//! How a model's layers share one pool of equal pages.
//!
//! The pool is `depth` flat buffers, and a page is the slot of one index in each. A slot holds 16
//! positions of some KV heads of one layer, as `[heads, (keys, values)]` of blocks. Layers that are
//! alike fill the slots of a group, which has one page table, so any page can serve any group. A layer
//! that is wider than a slot lies in the same buffer of several groups.

use super::state::place_states;
use super::{AttentionWindow, KvDtype, StateSite};
use crate::model::{Attention, Layer, Program, Recurrent};
use crate::{PageContent, PagePart};

/// The positions that one page holds.
pub const PAGE_TOKENS: usize = 16;

/// The shape of a KV pool.
#[derive(Debug, Clone)]
pub struct KvLayout {
    /// The attention window of each layer group.
    pub windows: Vec<AttentionWindow>,
    /// The pages of one recurrent state, or 0 if the model has no recurrent layers.
    pub state_pages: usize,
    pub(crate) dtype: KvDtype,
    /// The slots in a page, which is also the number of buffers.
    pub(crate) depth: usize,
    /// The size of a slot, in units of two bytes.
    pub(crate) slot_len: usize,
    /// Where each layer finds its KV.
    pub(crate) sites: Vec<KvSite>,
    pub(crate) state_sites: Vec<StateSite>,
}

/// Where one layer's KV lives. Head `h` is number `h % slot_heads` in group `group + h / slot_heads`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
pub(crate) struct KvSite {
    pub group: usize,
    pub buffer: usize,
    pub slot_heads: usize,
}

impl KvLayout {
    pub(crate) fn new(
        all_layers: &[Layer],
        recurrent_layers: &[Recurrent],
        dtype: KvDtype,
    ) -> Self {
        let layers: Vec<&Attention> = all_layers.iter().map(Layer::attention).collect();
        // The indices of the layers that store KV, grouped by their window and heads.
        let mut kinds: Vec<Vec<usize>> = Vec::new();
        for (index, layer) in all_layers.iter().enumerate() {
            let Layer::Attention(layer) = layer else {
                continue;
            };
            let is_alike = |kind: &&mut Vec<usize>| layers[kind[0]].kv_kind() == layer.kv_kind();
            match kinds.iter_mut().find(is_alike) {
                Some(kind) => kind.push(index),
                None => kinds.push(vec![index]),
            }
        }
        // Deeper pages mean fewer page tables, which is worth leaving up to a tenth of a kind's slots empty.
        let fits = |depth: &usize| {
            kinds
                .iter()
                .all(|kind| 10 * kind.len().next_multiple_of(*depth) <= 11 * kind.len())
        };
        let depth = (1..=kinds.iter().map(Vec::len).min().unwrap_or(1))
            .rfind(fits)
            .unwrap_or(1);

        let heads = || kinds.iter().map(|kind| layers[kind[0]].heads);
        let head_bytes = |dim| 2 * dtype.block_bytes(dim);
        let taken = |slot: usize| -> usize {
            heads()
                .map(|heads| slot * heads.kv.div_ceil(slot / head_bytes(heads.dim)))
                .sum()
        };
        let whole_layers = heads().map(|heads| heads.kv * head_bytes(heads.dim));
        let usable =
            whole_layers.filter(|&slot| heads().all(|heads| head_bytes(heads.dim) <= slot));
        let slot_bytes = usable
            .min_by_key(|&slot| (taken(slot), usize::MAX - slot))
            .expect("a model has layers");

        let mut windows = Vec::new();
        let mut sites = vec![KvSite::default(); layers.len()];
        for together in kinds.iter().flat_map(|kind| kind.chunks(depth)) {
            let Attention { heads, window, .. } = *layers[together[0]];
            let slot_heads = heads.kv.min(slot_bytes / head_bytes(heads.dim));
            for (buffer, &layer) in together.iter().enumerate() {
                sites[layer] = KvSite {
                    group: windows.len(),
                    buffer,
                    slot_heads,
                };
            }
            windows.extend(std::iter::repeat_n(window, heads.kv.div_ceil(slot_heads)));
        }
        for (index, layer) in all_layers.iter().enumerate() {
            if let Layer::SharedKvAttention { source, .. }
            | Layer::ContextKv { target: source, .. } = layer
            {
                sites[index] = sites[source.0];
            }
        }
        let (state_sites, state_pages) = place_states(recurrent_layers, depth, slot_bytes / 4);
        Self {
            windows,
            state_pages,
            state_sites,
            dtype,
            depth,
            slot_len: slot_bytes / 2,
            sites,
        }
    }

    /// A layout with these groups and no layers, for back ends that only simulate a device. Each
    /// position takes 8 bytes.
    pub fn simulated(windows: Vec<AttentionWindow>) -> Self {
        Self {
            windows,
            dtype: KvDtype::Bf16,
            depth: 1,
            slot_len: 4 * PAGE_TOKENS,
            sites: Vec::new(),
            state_pages: 0,
            state_sites: Vec::new(),
        }
    }

    /// The most words that the page tables of one step take on a GPU.
    #[cfg(any(feature = "cuda", feature = "wgpu"))]
    pub(crate) fn max_table_words(&self, size: crate::WorkspaceSize, max_context: usize) -> usize {
        let whole = size.sequences * max_context.div_ceil(PAGE_TOKENS);
        let pages = |window: &AttentionWindow| match window.sliding() {
            // Each sequence has its sink, its window and its own tokens, and may start and end within a page.
            Some(sizes) => whole.min(
                size.sequences * (sizes.recent / PAGE_TOKENS + 4)
                    + size.tokens().div_ceil(PAGE_TOKENS),
            ),
            None => whole,
        };
        self.windows
            .iter()
            .map(|window| 2 * size.sequences + pages(window))
            .sum()
    }

    /// The most words that the recurrent states' records and pages take in one step on a GPU.
    #[cfg(any(feature = "cuda", feature = "wgpu"))]
    pub(crate) fn max_state_words(&self, size: crate::WorkspaceSize) -> usize {
        size.sequences * (crate::backend::state_record::WORDS + 2 * self.state_pages)
    }

    /// The fewest pages with which a session can compute anything. A recurrent state may have to be copied.
    pub(crate) fn least_pages(&self) -> usize {
        self.windows.len() + 2 * self.state_pages
    }

    /// The bytes of one page.
    pub fn page_bytes(&self) -> usize {
        self.depth * self.slot_len * 2
    }
}

/// How a back end orders the codes in a block of keys. Values always go position by position.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum KeyOrder {
    #[cfg_attr(not(feature = "cuda"), expect(dead_code))]
    Positions,
    /// `[pieces, 16 positions]` of 16 bytes each.
    #[cfg_attr(not(feature = "wgpu"), expect(dead_code))]
    Pieces,
    /// `[head_dim / 2, 16 positions, 2]`
    Pairs,
}

impl Program {
    /// Zeroes the bytes of `pages` that `parts` do not cover, as they may hold another session's KV.
    pub(crate) fn zero_unwritten(&self, parts: &[PagePart], pages: &mut [u8], keys: KeyOrder) {
        let kv = &self.kv;
        let dtype = self.kv.dtype;
        // For each slot of each group, its heads and their size.
        let mut contents = vec![(0, 0); kv.windows.len() * kv.depth];
        for (Attention { heads, .. }, site) in self.attention_layers().zip(&kv.sites) {
            for (group, first) in (site.group..).zip((0..heads.kv).step_by(site.slot_heads)) {
                contents[group * kv.depth + site.buffer] =
                    (site.slot_heads.min(heads.kv - first), heads.dim);
            }
        }
        for (part, page) in parts.iter().zip(pages.chunks_mut(kv.page_bytes())) {
            let (group, positions) = match part.content {
                PageContent::Kv { group, positions } => (group, positions),
                PageContent::State { index, stored, len } => {
                    kv.zero_unused_state(index, stored..len, page);
                    continue;
                }
            };
            for (slot, &(heads, dim)) in page
                .chunks_mut(2 * kv.slot_len)
                .zip(&contents[group * kv.depth..])
            {
                let (used, padding) = slot.split_at_mut(heads * 2 * dtype.block_bytes(dim));
                padding.fill(0);
                if heads == 0 || positions == PAGE_TOKENS {
                    continue;
                }
                let blank = |bytes: &mut [u8], each: usize| {
                    for run in bytes.chunks_mut(PAGE_TOKENS * each) {
                        run[positions * each..].fill(0);
                    }
                };
                for (index, block) in used.chunks_mut(dtype.block_bytes(dim)).enumerate() {
                    let (codes, scales) = block.split_at_mut(dtype.code_bytes(dim));
                    let together = match keys {
                        KeyOrder::Pairs if index % 2 == 0 => 2,
                        KeyOrder::Pieces if index % 2 == 0 => 128 / dtype.bits(),
                        _ => dim,
                    };
                    blank(codes, together * dtype.bits() / 8);
                    blank(scales, 4);
                }
            }
        }
    }
}
