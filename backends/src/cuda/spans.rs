//! Cuts a step's sequences into spans for the attention kernels, and finds the splits of KV that decoding sequences share.

use std::ops::Range;

use super::abi::{NONE, Span};
use super::jit::{SPAN_TOKENS, SPLIT_KEYS, uses_kv_splits};
use crate::backend::Batch;
use crate::plan::PassKind;
use crate::{AttentionWindow, KvLayout, PAGE_TOKENS, PageId};

const SPLIT_PAGES: usize = SPLIT_KEYS / PAGE_TOKENS;
/// A split is read once for its sequences if they are at least so many.
const FEWEST_SHARERS: usize = 3;
/// Sharing takes one more kernel in each layer, which pays if it saves reading so many splits.
const FEWEST_SAVED_SPLITS: usize = 64;
/// A sequence that samples after more tokens is being scored, and attends as a prompt does.
const LONGEST_DRAFT: usize = 64;

#[derive(Default)]
pub(super) struct Spans {
    /// One for each token that decodes. Those that share a prefix are neighbours.
    pub decode: Vec<Span>,
    pub prefill: Vec<Span>,
    /// Each is one split for a run of `decode`.
    pub shared: Vec<Span>,
    /// The most splits that one decoding span has to read for itself.
    pub most_splits: usize,
}

impl Spans {
    /// The decoding spans get up to `max_partials` slots for the results of their splits. There are at most `max_decoding` of them, or one for each sequence.
    pub fn new(batch: &Batch<'_>, kv: &KvLayout, max_partials: usize, max_decoding: usize) -> Self {
        let mut spans = Self::cut(batch, max_decoding);
        let full_groups: Vec<_> = (0..kv.windows.len())
            .filter(|&group| kv.windows[group] == AttentionWindow::Full)
            .collect();
        let sink_splits = usize::from(kv.windows.iter().any(|window| window.sink() > 0));
        let splits = |span: &Span| (span.position + span.block_rest) as usize / SPLIT_KEYS + 1;
        let all_slots: usize = spans
            .decode
            .iter()
            .map(|span| splits(span) + sink_splits)
            .sum();
        if all_slots >= FEWEST_SAVED_SPLITS && !full_groups.is_empty() {
            let pages = |span: &Span, group: usize| {
                let whole = span.first_new as usize / SPLIT_KEYS * SPLIT_PAGES;
                &batch.page_table(span.token as usize, group).pages[..whole]
            };
            spans.decode.sort_by_key(|span| pages(span, full_groups[0]));
            // Only spans that will get their slots can share.
            let mut slots = 0;
            let fitting = spans.decode.iter().take_while(|span| {
                slots += splits(span) + sink_splits;
                slots <= max_partials
            });
            let fitting = fitting.count();
            spans.share_prefixes(fitting, |a, b, split| {
                full_groups
                    .iter()
                    .all(|&group| have_same_split(pages(a, group), pages(b, group), split))
            });
        }

        let width = spans.decode.len();
        let mut next_slot = 0;
        spans.most_splits = 1;
        for span in &mut spans.decode {
            let own = splits(span);
            if next_slot + own + sink_splits <= max_partials
                && (span.shared_splits > 0 || uses_kv_splits(width, own))
            {
                span.partials = next_slot as u32;
                next_slot += own + sink_splits;
                // Layers with a window share nothing.
                let done = if full_groups.len() == kv.windows.len() {
                    span.shared_splits as usize
                } else {
                    0
                };
                spans.most_splits = spans.most_splits.max(own - done);
            }
        }
        spans
    }

    fn cut(batch: &Batch<'_>, max_decoding: usize) -> Self {
        let width = batch
            .sequences
            .iter()
            .map(|sequence| sequence.sample_count.max(1));
        let longest_draft = if width.sum::<usize>() <= max_decoding {
            LONGEST_DRAFT
        } else {
            1
        };
        let mut spans = Self::default();
        for sequence in &batch.sequences {
            let token_count = sequence.tokens.len();
            let tokens = &batch.tokens[sequence.tokens.clone()];
            let span = |offset: usize, count: usize| Span {
                token: (sequence.tokens.start + offset) as u32,
                count: count as u32,
                position: tokens[offset].query_position as u32,
                sequence: tokens[0].sequence as u32,
                partials: NONE,
                first_new: tokens[0].query_position as u32,
                block_rest: tokens[offset].block_rest as u32,
                shared_splits: 0,
            };
            if batch.pass == PassKind::Model
                && token_count > sequence.sample_count.clamp(1, longest_draft)
            {
                // Late spans have the most keys, so they should start first.
                let runs = batch
                    .query_runs(sequence.tokens.clone(), SPAN_TOKENS)
                    .into_iter()
                    .rev();
                spans
                    .prefill
                    .extend(runs.map(|run| span(run.start - sequence.tokens.start, run.len())));
            } else {
                // Each token of a draft decodes like a sequence of its own, so that the step is one graph.
                spans
                    .decode
                    .extend((0..token_count).map(|offset| span(offset, 1)));
            }
        }
        spans
    }

    /// Walks down the tree of prefixes of the first `count` decoding spans. `share` says whether two have the same pages in a split.
    fn share_prefixes(&mut self, count: usize, share: impl Fn(&Span, &Span, usize) -> bool) {
        let mut saved = 0;
        let mut branches: Vec<(Range<usize>, usize)> = vec![(0..count, 0)];
        while let Some((members, split)) = branches.pop() {
            let mut end = members.start;
            for run in self.decode[members].chunk_by_mut(|a, b| share(a, b, split)) {
                let start = end;
                end += run.len();
                if run.len() < FEWEST_SHARERS {
                    continue;
                }
                saved += run.len() - 1;
                branches.push((start..end, split + 1));
                for span in &mut *run {
                    span.shared_splits += 1;
                }
                for (first, sharers) in (start..).step_by(SPAN_TOKENS).zip(run.chunks(SPAN_TOKENS))
                {
                    self.shared.push(Span {
                        token: first as u32,
                        count: sharers.len() as u32,
                        position: (split * SPLIT_KEYS) as u32,
                        ..sharers[0]
                    });
                }
            }
        }
        if saved < FEWEST_SAVED_SPLITS {
            self.shared.clear();
            for span in &mut self.decode {
                span.shared_splits = 0;
            }
        }
    }
}

fn have_same_split(a: &[PageId], b: &[PageId], split: usize) -> bool {
    let pages = split * SPLIT_PAGES..(split + 1) * SPLIT_PAGES;
    a.get(pages.clone())
        .is_some_and(|own| Some(own) == b.get(pages))
}

#[cfg(test)]
mod tests {
    use bytemuck::Zeroable;

    use super::*;

    /// Shares among spans whose splits are named by letters.
    fn shared(prefixes: &[&str]) -> Spans {
        let span = |token| Span {
            token,
            ..Span::zeroed()
        };
        let mut spans = Spans {
            decode: (0..prefixes.len() as u32).map(span).collect(),
            ..Spans::default()
        };
        let letter =
            |span: &Span, split: usize| prefixes[span.token as usize].as_bytes().get(split);
        spans.share_prefixes(prefixes.len(), |a, b, split| {
            letter(a, split).is_some() && letter(a, split) == letter(b, split)
        });
        spans
    }

    #[test]
    fn each_branch_of_a_prefix_is_read_once_for_its_sequences() {
        let spans = shared(&[&["a"; 66][..], &["ab"; 3], &["ac"; 2], &["d"]].concat());
        let runs: Vec<_> = spans
            .shared
            .iter()
            .map(|span| (span.position, span.token, span.count))
            .collect();
        assert_eq!(runs, [(0, 0, 64), (0, 64, 7), (256, 66, 3)]);
        let counts: Vec<_> = spans.decode[65..]
            .iter()
            .map(|span| span.shared_splits)
            .collect();
        assert_eq!(counts, [1, 2, 2, 2, 1, 1, 0]);
    }

    #[test]
    fn a_small_saving_is_not_worth_a_kernel() {
        let spans = shared(&["abc"; 8]);
        assert!(spans.shared.is_empty() && spans.decode.iter().all(|span| span.shared_splits == 0));
    }
}
