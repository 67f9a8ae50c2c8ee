//! The recurrent states of a step's sequences, as kernels read them.

use std::ops::Range;

use super::{PageId, Sequence};

/// One sequence's [`super::StateUpdate`].
pub(crate) struct BatchState {
    pub first_token: usize,
    pub positions: Range<usize>,
    /// The stored positions.
    pub stored_before: usize,
    pub stored_after: usize,
    pub pages_before: Vec<PageId>,
    /// `None` if the state stays in its pages.
    moved_to: Option<Vec<PageId>>,
}

impl BatchState {
    pub(super) fn of(sequence: &Sequence<'_>, first_token: usize) -> Option<Self> {
        let update = sequence.state?;
        Some(Self {
            first_token,
            positions: sequence.start..sequence.end(),
            stored_before: update.before.stored,
            stored_after: update.after.stored,
            pages_before: update.before.pages.to_vec(),
            moved_to: (update.after.pages != update.before.pages)
                .then(|| update.after.pages.to_vec()),
        })
    }

    pub fn is_moved(&self) -> bool {
        self.moved_to.is_some()
    }

    pub fn pages_after(&self) -> &[PageId] {
        self.moved_to.as_ref().unwrap_or(&self.pages_before)
    }

    pub fn writes_matrix(&self) -> bool {
        self.stored_after > self.stored_before || (self.is_moved() && self.stored_after > 0)
    }
}

/// The words of a sequence's record on a GPU. Places count from the start of the words that it was appended to.
#[cfg(any(feature = "cuda", feature = "wgpu"))]
pub(crate) mod state_record {
    pub const FIRST_TOKEN: usize = 0;
    pub const START: usize = 1;
    pub const END: usize = 2;
    pub const STORED_BEFORE: usize = 3;
    pub const STORED_AFTER: usize = 4;
    /// The places of the two lists of pages, which are one if the state does not move.
    pub const PAGES_BEFORE: usize = 5;
    pub const PAGES_AFTER: usize = 6;
    pub const WRITES_MATRIX: usize = 7;
    pub const WORDS: usize = 8;
}

#[cfg(any(feature = "cuda", feature = "wgpu"))]
impl super::Batch<'_> {
    /// Appends a record for each sequence, and then their pages.
    pub fn append_states(&self, words: &mut Vec<u32>) {
        use state_record::*;

        let first_record = words.len();
        words.resize(first_record + WORDS * self.states.len(), 0);
        for (index, state) in self.states.iter().enumerate() {
            let mut record = [0; WORDS];
            record[FIRST_TOKEN] = state.first_token;
            record[START] = state.positions.start;
            record[END] = state.positions.end;
            record[STORED_BEFORE] = state.stored_before;
            record[STORED_AFTER] = state.stored_after;
            record[WRITES_MATRIX] = state.writes_matrix().into();
            record[PAGES_BEFORE] = words.len();
            let pages = state
                .pages_before
                .iter()
                .chain(state.moved_to.iter().flatten());
            words.extend(pages.map(|page| page.0));
            record[PAGES_AFTER] = words.len() - state.pages_before.len();
            words[first_record + WORDS * index..][..WORDS]
                .copy_from_slice(&record.map(|word| word as u32));
        }
    }
}
