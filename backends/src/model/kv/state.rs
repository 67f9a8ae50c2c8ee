//! How the recurrent layers' state lies in pages of the KV pool.
//!
//! A state is a fixed number of pages. In each of the pool's buffers their slots make one run of 32-bit words, which holds some
//! layers. A layer has its matrix as it was after a *stored position*, and a ring of its input rows in bf16, from a few positions
//! before that one up to the latest.
//!
//! A step starts from the matrix, replays the ring, and goes on with its own tokens, all in one arithmetic. So a state serves
//! every length from its stored position on: tokens are undone by forgetting them, and the matrix is written only once a page.

use std::ops::Range;

use super::{KvLayout, PAGE_TOKENS};
use crate::model::{CONV_TAPS, Recurrent};

/// The most positions by which a state's stored position may lie behind its length.
pub const MAX_STATE_LAG: usize = 2 * PAGE_TOKENS + 8;
/// The rows before a position that any layer reads to compute it.
pub(crate) const HISTORY_ROWS: usize = CONV_TAPS - 1;
/// Position `p` has the row `p % RING_ROWS`.
pub(crate) const RING_ROWS: usize = MAX_STATE_LAG + HISTORY_ROWS;
/// Slots, matrices and rows all begin at multiples of this many words, so such a run never crosses into another page.
const RUN_WORDS: usize = 32;

/// Where one recurrent layer's state lives. Offsets count words from the start of the buffer's first slot.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct StateSite {
    pub buffer: usize,
    /// The order of its values is the back end's own.
    pub matrix: usize,
    /// It follows the matrix.
    pub ring: usize,
    /// The words of a row, without its padding.
    pub row_words: usize,
}

impl StateSite {
    pub fn row_stride(self) -> usize {
        self.row_words.next_multiple_of(RUN_WORDS)
    }

    pub fn row(self, position: usize) -> usize {
        self.ring + position % RING_ROWS * self.row_stride()
    }
}

/// Puts each layer in the buffer that has the least so far. Returns their sites, and the pages of one state.
pub(super) fn place_states(
    layers: &[Recurrent],
    depth: usize,
    slot_words: usize,
) -> (Vec<StateSite>, usize) {
    assert!(slot_words.is_multiple_of(RUN_WORDS));
    let mut used = vec![0; depth];
    let mut sites = Vec::new();
    for layer in layers {
        let buffer = (0..depth)
            .min_by_key(|&buffer| used[buffer])
            .expect("a pool has buffers");
        let site = StateSite {
            buffer,
            matrix: used[buffer],
            ring: used[buffer] + layer.matrix_len(),
            row_words: layer.input_width() / 2,
        };
        used[buffer] = site.ring + RING_ROWS * site.row_stride();
        sites.push(site);
    }
    (
        sites,
        used.into_iter().fold(0, usize::max).div_ceil(slot_words),
    )
}

impl KvLayout {
    pub(crate) fn slot_words(&self) -> usize {
        self.slot_len / 2
    }

    /// Zeroes what a state does not need of its `index`th page, to serve the positions in `served`.
    pub(super) fn zero_unused_state(&self, index: usize, served: Range<usize>, page: &mut [u8]) {
        let first_word = index * self.slot_words();
        let byte_of = |word: usize| 4 * word.saturating_sub(first_word).min(self.slot_words());
        for (buffer, slot) in page.chunks_mut(2 * self.slot_len).enumerate() {
            let mut used = Vec::new();
            for site in self.state_sites.iter().filter(|site| site.buffer == buffer) {
                // At position 0 the matrix is zero, and is never written.
                if served.start > 0 {
                    used.push(site.matrix..site.ring);
                }
                let rows = (served.start.saturating_sub(HISTORY_ROWS)..served.end)
                    .map(|position| site.row(position));
                used.extend(rows.map(|row| row..row + site.row_words));
            }
            used.sort_by_key(|words| words.start);
            let mut done = 0;
            for words in used {
                slot[done..byte_of(words.start)].fill(0);
                done = byte_of(words.end);
            }
            slot[done..].fill(0);
        }
    }
}
