//! Paged attention, one query position at a time, so prefill and decode are the same code.
//!
//! In a page each KV head has its keys as `[head_dim / 2, 16, 2]`, which gives each position a
//! vector lane, then its values as `[16, head_dim]`. A score sums over ascending dimensions and an
//! output over ascending positions. Scores of positions out of sight are computed and left unread;
//! their values are never loaded.

use std::cell::RefCell;
use std::ops::Range;

use half::bf16;

use super::linear::PackInput;
use super::memory::Disjoint;
use super::simd::{Kernel, LANES, Simd, exp, fold, max, prefetch};
use crate::model::Heads;
use crate::{PAGE_TOKENS, PageId, PageSpan};

const _: () = assert!(PAGE_TOKENS == LANES);
/// The query heads that share one pass over the keys and values.
const MAX_HEADS: usize = 4;
/// Pages or vectors worked on at once where registers allow.
const WIDE: usize = 4;

/// One layer's part of the KV pool.
#[derive(Clone, Copy)]
pub(super) struct LayerPages<'a> {
    pub buffer: &'a Disjoint<'a, bf16>,
    pub slot_len: usize,
    pub heads: Heads,
    pub group: usize,
}

impl LayerPages<'_> {
    #[inline(always)]
    fn block_len(&self) -> usize {
        PAGE_TOKENS * self.heads.dim
    }

    #[inline(always)]
    fn keys_offset(&self, page: PageId, head: usize) -> usize {
        page.0 as usize * self.slot_len + head * 2 * self.block_len()
    }

    /// Stores dimensions `at..at + 16` of a key.
    ///
    /// # Safety
    /// Nothing else may use them meanwhile.
    #[inline(always)]
    pub unsafe fn write_key(
        &self,
        page: PageId,
        head: usize,
        position: usize,
        at: usize,
        key: &[bf16; LANES],
    ) {
        let first = self.keys_offset(page, head) + at * PAGE_TOKENS + position % PAGE_TOKENS * 2;
        for (pair, values) in key.as_chunks::<2>().0.iter().enumerate() {
            // SAFETY: passed on to the caller.
            unsafe { self.buffer.write(first + pair * 2 * PAGE_TOKENS, 2) }.copy_from_slice(values);
        }
    }

    /// Stores dimensions `at..at + 16` of a value.
    ///
    /// # Safety
    /// Nothing else may use them meanwhile.
    #[inline(always)]
    pub unsafe fn write_value(
        &self,
        page: PageId,
        head: usize,
        position: usize,
        at: usize,
        value: &[bf16; LANES],
    ) {
        let values = self.keys_offset(page, head) + self.block_len();
        let first = values + position % PAGE_TOKENS * self.heads.dim + at;
        // SAFETY: passed on to the caller.
        unsafe { self.buffer.write(first, LANES) }.copy_from_slice(value);
    }
}

/// Attention of one token's queries over one KV head.
pub(super) struct Attend<'a> {
    pub pages: LayerPages<'a>,
    pub table: PageSpan<'a>,
    pub kv_head: usize,
    pub visible: Range<usize>,
    pub scale: f32,
    /// `[heads in the group, head_dim]`, like `out`.
    pub queries: &'a [f32],
    pub out: &'a mut [f32],
}

thread_local! {
    /// Packed queries and their scores.
    static SCRATCH: RefCell<(Vec<u32>, Vec<f32>)> = RefCell::default();
}

impl Kernel for Attend<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(mut self, simd: S) {
        let mut scratch = SCRATCH.take();
        let dim = self.pages.heads.dim;
        let outs = std::mem::take(&mut self.out).chunks_mut(MAX_HEADS * dim);
        for (queries, out) in self.queries.chunks(MAX_HEADS * dim).zip(outs) {
            match queries.len() / dim {
                1 => self.heads::<S, 1>(simd, queries, out, &mut scratch),
                2 => self.heads::<S, 2>(simd, queries, out, &mut scratch),
                3 => self.heads::<S, 3>(simd, queries, out, &mut scratch),
                _ => self.heads::<S, MAX_HEADS>(simd, queries, out, &mut scratch),
            }
        }
        SCRATCH.set(scratch);
    }
}

impl Attend<'_> {
    #[inline(always)]
    fn page_indices(&self) -> Range<usize> {
        self.visible.start / PAGE_TOKENS..self.visible.end.div_ceil(PAGE_TOKENS)
    }

    /// The keys and the values in the table's `index`th page, or in the last if that is past it.
    #[inline(always)]
    fn blocks(&self, index: usize) -> (&[bf16], &[bf16]) {
        let page = self
            .table
            .page_of((index * PAGE_TOKENS).min(self.visible.end - 1));
        let (offset, len) = (
            self.pages.keys_offset(page, self.kv_head),
            self.pages.block_len(),
        );
        // SAFETY: this step has finished storing this layer, and no other step writes these pages.
        unsafe { self.pages.buffer.read(offset, 2 * len) }.split_at(len)
    }

    #[inline(always)]
    fn heads<S: Simd, const H: usize>(
        &self,
        simd: S,
        queries: &[f32],
        out: &mut [f32],
        (words, scores): &mut (Vec<u32>, Vec<f32>),
    ) {
        let (dim, pages) = (self.pages.heads.dim, self.page_indices());
        let stride = pages.len().next_multiple_of(WIDE) * PAGE_TOKENS;
        words.resize(queries.len(), 0);
        scores.resize(scores.len().max(H * stride), 0.0);
        let scores = &mut scores[..H * stride];
        PackInput {
            values: queries,
            norm: None,
            words,
        }
        .run(simd);
        if S::ROOMY {
            self.score::<S, H, WIDE>(simd, words, scores);
        } else {
            self.score::<S, H, 1>(simd, words, scores);
        }

        let mut totals = [0.0; H];
        for (scores, total) in scores.chunks_mut(stride).zip(&mut totals) {
            let scores = &mut scores[self.visible.start % PAGE_TOKENS..][..self.visible.len()];
            let peak = max(scores);
            for score in scores.iter_mut() {
                *score = exp((*score - peak) * self.scale);
            }
            *total = fold(scores, 0.0, |a, b| a + b);
        }

        if S::ROOMY && dim.is_multiple_of(WIDE * LANES) {
            self.weigh::<S, H, WIDE>(simd, scores, out);
        } else {
            self.weigh::<S, H, 1>(simd, scores, out);
        }
        for (out, total) in out.chunks_mut(dim).zip(totals) {
            out.iter_mut().for_each(|value| *value /= total);
        }
    }

    /// Fills `scores`, `[H, positions from the first page on]`, `P` pages at a time.
    #[inline(always)]
    fn score<S: Simd, const H: usize, const P: usize>(
        &self,
        simd: S,
        words: &[u32],
        scores: &mut [f32],
    ) {
        let (pairs, stride) = (self.pages.heads.dim / 2, scores.len() / H);
        for (done, index) in self.page_indices().enumerate().step_by(P) {
            let (mut keys, mut ahead) = ([&[][..]; P], [std::ptr::null(); P]);
            for page in 0..P {
                keys[page] = &self.blocks(index + page).0.as_chunks::<{ 2 * LANES }>().0[..pairs];
                ahead[page] = self.blocks(index + P + page).0.as_ptr();
            }
            let mut sums = [[simd.splat(0.0); P]; H];
            for pair in 0..pairs {
                let mut loaded = [simd.load_pairs(&keys[0][pair]); P];
                for page in 0..P {
                    prefetch(ahead[page].wrapping_add(pair * 2 * LANES));
                    loaded[page] = simd.load_pairs(&keys[page][pair]);
                }
                for (head, sums) in sums.iter_mut().enumerate() {
                    let query = simd.splat_pair(&words[(head * pairs + pair) * S::PAIR_WORDS..]);
                    for page in 0..P {
                        sums[page] = simd.dot(sums[page], loaded[page], query);
                    }
                }
            }
            for (scores, sums) in scores.chunks_mut(stride).zip(sums) {
                for (scores, sum) in scores.as_chunks_mut().0[done..].iter_mut().zip(sums) {
                    *scores = simd.to_array(sum);
                }
            }
        }
    }

    /// Sums the visible values under `weights`, `V` vectors of the head at a time.
    #[inline(always)]
    fn weigh<S: Simd, const H: usize, const V: usize>(
        &self,
        simd: S,
        weights: &[f32],
        out: &mut [f32],
    ) {
        let (dim, stride) = (self.pages.heads.dim, weights.len() / H);
        for at in (0..dim).step_by(V * LANES) {
            let mut sums = [[simd.splat(0.0); V]; H];
            for (done, index) in self.page_indices().enumerate() {
                let (values, ahead) = (self.blocks(index).1, self.blocks(index + 2).1.as_ptr());
                let base = index * PAGE_TOKENS;
                let slots =
                    self.visible.start.max(base) - base..PAGE_TOKENS.min(self.visible.end - base);
                for slot in slots {
                    let vectors = &values[slot * dim + at..].as_chunks::<LANES>().0[..V];
                    let mut loaded = [simd.splat(0.0); V];
                    for vector in 0..V {
                        if vector % 2 == 0 {
                            prefetch(ahead.wrapping_add(slot * dim + at + vector * LANES));
                        }
                        loaded[vector] = simd.widen(&vectors[vector]);
                    }
                    for (head, sums) in sums.iter_mut().enumerate() {
                        let weight = simd.splat(weights[head * stride + done * PAGE_TOKENS + slot]);
                        for vector in 0..V {
                            sums[vector] = simd.fma(sums[vector], loaded[vector], weight);
                        }
                    }
                }
            }
            for (out, sums) in out.chunks_mut(dim).zip(sums) {
                for (out, sum) in out[at..].as_chunks_mut().0.iter_mut().zip(sums) {
                    *out = simd.to_array(sum);
                }
            }
        }
    }
}
