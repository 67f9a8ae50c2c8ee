//! How CPU kernels reach a recurrent layer's state, which `model/kv/state.rs` lays out.

use std::ops::Range;

use half::bf16;
use half::slice::HalfFloatSliceExt;
use rayon::prelude::*;

use super::forward::Pass;
use super::memory::Disjoint;
use super::simd::round_to_bf16;
use crate::PageId;
use crate::backend::BatchState;
use crate::model::{HISTORY_ROWS, RecurrentId, StateSite, ValueId};

/// One layer's state, with the step's own input rows.
pub(super) struct LayerState<'a> {
    pass: &'a Pass<'a>,
    buffer: &'a Disjoint<'a, bf16>,
    slot_len: usize,
    pub site: StateSite,
    /// An input row is these columns of these values, one after another.
    sources: &'a [(ValueId, Range<usize>)],
}

impl<'a> LayerState<'a> {
    pub fn new(
        pass: &'a Pass<'a>,
        layer: RecurrentId,
        sources: &'a [(ValueId, Range<usize>)],
    ) -> Self {
        let kv = &pass.loaded.program.kv;
        let site = kv.state_sites[layer.0];
        Self {
            pass,
            buffer: pass.loaded.kv_buffers[site.buffer].shared(),
            slot_len: kv.slot_len,
            site,
            sources,
        }
    }

    /// Cuts `len` halves of words, from the half `first` on, at the ends of slots. Gives each piece's offset in the buffer, and its part of the whole.
    fn pieces(
        &self,
        pages: &[PageId],
        first: usize,
        len: usize,
    ) -> impl Iterator<Item = (usize, Range<usize>)> {
        let slots = first / self.slot_len..(first + len).div_ceil(self.slot_len);
        slots.map(move |slot| {
            let start = first.max(slot * self.slot_len);
            let end = (first + len).min((slot + 1) * self.slot_len);
            (
                pages[slot].0 as usize * self.slot_len + start % self.slot_len,
                start - first..end - first,
            )
        })
    }

    /// # Safety
    /// Nothing may write these values meanwhile.
    pub unsafe fn read(&self, pages: &[PageId], first_word: usize, out: &mut [bf16]) {
        for (offset, part) in self.pieces(pages, 2 * first_word, out.len()) {
            // SAFETY: passed on to the caller.
            let stored = unsafe { self.buffer.read(offset, part.len()) };
            out[part].copy_from_slice(stored);
        }
    }

    /// # Safety
    /// Nothing else may use these values meanwhile.
    pub unsafe fn write(&self, pages: &[PageId], first_word: usize, values: &[bf16]) {
        for (offset, part) in self.pieces(pages, 2 * first_word, values.len()) {
            // SAFETY: passed on to the caller.
            unsafe { self.buffer.write(offset, part.len()) }.copy_from_slice(&values[part]);
        }
    }

    /// Fills `out` with the input row at `position`, from the column `first` on. The columns must lie in one source.
    pub fn read_inputs(
        &self,
        state: &BatchState,
        position: usize,
        mut first: usize,
        out: &mut [f32],
    ) {
        let Some(own) = position.checked_sub(state.positions.start) else {
            for (offset, part) in self.pieces(
                &state.pages_before,
                2 * self.site.row(position) + first,
                out.len(),
            ) {
                // SAFETY: this layer's ring is written only by `keep_inputs`, which reads no row that it writes.
                unsafe { self.buffer.read(offset, part.len()) }
                    .convert_to_f32_slice(&mut out[part]);
            }
            return;
        };
        for (value, columns) in self.sources {
            if first < columns.len() {
                let row =
                    &self.pass.input(*value).row(state.first_token + own)[columns.start + first..];
                for (out, value) in out.iter_mut().zip(row) {
                    *out = f32::from_bits(round_to_bf16(*value));
                }
                return;
            }
            first -= columns.len();
        }
    }

    /// Writes the rows that later steps need to the ring. It must come after the layer's other kernels.
    pub fn keep_inputs(&self) {
        self.pass.batch.states.par_iter().for_each(|state| {
            let mut first = state.stored_after.saturating_sub(HISTORY_ROWS);
            if !state.is_moved() {
                first = first.max(state.positions.start);
            }
            let mut row = vec![0.0; 2 * self.site.row_words];
            let mut narrowed = vec![bf16::ZERO; row.len()];
            for position in first..state.positions.end {
                let mut column = 0;
                for (_, columns) in self.sources {
                    self.read_inputs(state, position, column, &mut row[column..][..columns.len()]);
                    column += columns.len();
                }
                narrowed.convert_from_f32_slice(&row);
                // SAFETY: the step was validated, so only this sequence has these pages.
                unsafe { self.write(state.pages_after(), self.site.row(position), &narrowed) };
            }
        });
    }
}

impl Pass<'_> {
    pub(super) fn token_shift(&mut self, input: ValueId, layer: RecurrentId, output: ValueId) {
        let sources = [(input, 0..self.loaded.plan.value(output).stride)];
        self.write_rows(output, |pass, token, row| {
            let token = &pass.batch.tokens[token];
            match token.position.checked_sub(1) {
                Some(before) => LayerState::new(pass, layer, &sources).read_inputs(
                    &pass.batch.states[token.sequence],
                    before,
                    0,
                    row,
                ),
                None => row.fill(0.0),
            }
        });
        LayerState::new(self, layer, &sources).keep_inputs();
    }
}
