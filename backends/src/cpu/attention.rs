//! Paged attention, one query position at a time, so prefill and decode are the same code.
//!
//! A score sums over ascending dimensions and an output over ascending positions. Scores of positions
//! outside the window are computed and then replaced; their values are never loaded.

use std::cell::RefCell;
use std::ops::Range;

use half::bf16;

use super::linear::PackInput;
use super::pages::LayerPages;
use super::simd::{Kernel, LANES, Simd, exp, fold, max, prefetch};
use crate::model::WeightFormat;
use crate::{KvDtype, PAGE_TOKENS, PageTable};

/// The query heads that share one pass over the keys and values.
const MAX_HEADS: usize = 4;
/// Pages or vectors worked on at once where registers allow.
const WIDE: usize = 4;

/// Attention of one token's queries over one KV head.
pub(super) struct Attend<'a> {
    pub pages: LayerPages<'a>,
    pub table: PageTable<'a>,
    /// Where the head begins in a slot.
    pub head_offset: usize,
    /// The sink and the rest.
    pub visible: [Range<usize>; 2],
    pub scale: f32,
    /// Those of the group's heads come first. It may be empty.
    pub sink_logits: &'a [f32],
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
            self.sink_logits = self.sink_logits.get(MAX_HEADS..).unwrap_or_default();
        }
        SCRATCH.set(scratch);
    }
}

impl Attend<'_> {
    /// How many pages it walks. A page with both the sink and later positions counts twice.
    #[inline(always)]
    fn page_count(&self) -> usize {
        let pages = |range: &Range<usize>| {
            if range.is_empty() {
                0
            } else {
                range.end.div_ceil(PAGE_TOKENS) - range.start / PAGE_TOKENS
            }
        };
        pages(&self.visible[0]) + pages(&self.visible[1])
    }

    /// The positions visible in the `nth` page that it walks, or in the last if that is past it.
    #[inline(always)]
    fn positions(&self, nth: usize) -> Range<usize> {
        let [sink, rest] = &self.visible;
        match nth
            .checked_sub(usize::from(!sink.is_empty()))
            .filter(|_| !rest.is_empty())
        {
            None => sink.clone(),
            Some(nth) => {
                let base = (rest.start / PAGE_TOKENS + nth).min((rest.end - 1) / PAGE_TOKENS)
                    * PAGE_TOKENS;
                base.max(rest.start)..rest.end.min(base + PAGE_TOKENS)
            }
        }
    }

    #[inline(always)]
    fn slots(&self, nth: usize) -> Range<usize> {
        let positions = self.positions(nth);
        positions.start % PAGE_TOKENS..positions.start % PAGE_TOKENS + positions.len()
    }

    /// The keys and the values in that page.
    #[inline(always)]
    fn blocks(&self, nth: usize) -> (&[bf16], &[bf16]) {
        let page = self.table.page_of(self.positions(nth).start);
        let offset = page.0 as usize * self.pages.slot_len + self.head_offset;
        let len = self.pages.block_len();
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
        let dim = self.pages.heads.dim;
        let pages = self.page_count();
        let stride = pages.next_multiple_of(WIDE) * PAGE_TOKENS;
        words.resize(queries.len(), 0);
        scores.resize(scores.len().max(H * stride), 0.0);
        let scores = &mut scores[..H * stride];
        PackInput {
            values: queries,
            norm: None,
            format: WeightFormat::Bf16,
            words,
        }
        .run(simd);
        let is_quantised = self.pages.dtype != KvDtype::Bf16;
        if is_quantised {
            self.score::<S, H, 1, true>(simd, words, scores);
        } else if S::ROOMY {
            self.score::<S, H, WIDE, false>(simd, words, scores);
        } else {
            self.score::<S, H, 1, false>(simd, words, scores);
        }

        let mut row_sums = [0.0; H];
        for (head, (scores, row_sum)) in scores.chunks_mut(stride).zip(&mut row_sums).enumerate() {
            let scores = &mut scores[..pages * PAGE_TOKENS];
            for nth in [0, 1.min(pages - 1), pages - 1] {
                let page = &mut scores[nth * PAGE_TOKENS..][..PAGE_TOKENS];
                let slots = self.slots(nth);
                page[..slots.start].fill(f32::NEG_INFINITY);
                page[slots.end..].fill(f32::NEG_INFINITY);
            }
            let sink_logit = self.sink_logits.get(head).copied();
            let row_max = max(scores).max(sink_logit.unwrap_or(f32::NEG_INFINITY));
            for score in scores.iter_mut() {
                *score = exp((*score - row_max) * self.scale);
            }
            *row_sum = fold(scores, 0.0, |a, b| a + b);
            if let Some(logit) = sink_logit {
                *row_sum += exp((logit - row_max) * self.scale);
            }
        }

        if is_quantised {
            self.weigh::<S, H, 1, true>(simd, scores, out);
        } else if S::ROOMY && dim.is_multiple_of(WIDE * LANES) {
            self.weigh::<S, H, WIDE, false>(simd, scores, out);
        } else {
            self.weigh::<S, H, 1, false>(simd, scores, out);
        }
        for (out, row_sum) in out.chunks_mut(dim).zip(row_sums) {
            out.iter_mut().for_each(|value| *value /= row_sum);
        }
    }

    /// Fills `scores`, `[H, positions from the first page on]`, `P` pages at a time.
    #[inline(always)]
    fn score<S: Simd, const H: usize, const P: usize, const QUANTISED: bool>(
        &self,
        simd: S,
        words: &[u32],
        scores: &mut [f32],
    ) {
        let pairs = self.pages.heads.dim / 2;
        let stride = scores.len() / H;
        for done in (0..self.page_count()).step_by(P) {
            let mut keys = [&[][..]; P];
            let mut ahead = [std::ptr::null(); P];
            for page in 0..P {
                keys[page] = self.blocks(done + page).0;
                ahead[page] = self.blocks(done + P + page).0.as_ptr();
            }
            let mut sums = [[simd.splat(0.0); P]; H];
            for pair in 0..pairs {
                let mut loaded = [simd.load_pairs(&[bf16::ZERO; 2 * LANES]); P];
                for page in 0..P {
                    prefetch(ahead[page].wrapping_add(pair * 2 * LANES));
                    loaded[page] = match QUANTISED {
                        true => simd.load_pairs(&self.pages.decode_keys(keys[page], pair)),
                        false => simd.load_pairs(&keys[page].as_chunks().0[pair]),
                    };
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
    fn weigh<S: Simd, const H: usize, const V: usize, const QUANTISED: bool>(
        &self,
        simd: S,
        weights: &[f32],
        out: &mut [f32],
    ) {
        let dim = self.pages.heads.dim;
        let stride = weights.len() / H;
        for at in (0..dim).step_by(V * LANES) {
            let mut sums = [[simd.splat(0.0); V]; H];
            for done in 0..self.page_count() {
                let values = self.blocks(done).1;
                let ahead = self.blocks(done + 2).1.as_ptr();
                for slot in self.slots(done) {
                    let mut loaded = [simd.splat(0.0); V];
                    for (vector, loaded) in loaded.iter_mut().enumerate() {
                        if vector % 2 == 0 {
                            prefetch(ahead.wrapping_add(slot * dim + at + vector * LANES));
                        }
                        *loaded = match QUANTISED {
                            true => simd.widen(&self.pages.decode_values(
                                values,
                                slot,
                                at + vector * LANES,
                            )),
                            false => simd
                                .widen(&values.as_chunks().0[(slot * dim + at) / LANES + vector]),
                        };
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
