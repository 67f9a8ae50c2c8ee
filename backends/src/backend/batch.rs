//! A step flattened into the arrays that kernels index: its tokens, its sample requests and its page tables.

use std::borrow::Cow;
use std::ops::Range;

use super::{Dispatch, Input, PageId, PageTable, Step, StreamId, WorkspaceId};
use crate::{LogitAdjustment, SamplingParams};

pub(crate) struct Batch<'a> {
    pub workspace: WorkspaceId,
    pub dispatch: Dispatch,
    pub sequences: Vec<BatchSequence>,
    /// All sequences' tokens, one sequence after another.
    pub tokens: Vec<Token>,
    pub samples: Vec<Sample<'a>>,
    groups: usize,
    /// `[sequences, groups]`
    tables: Vec<TableRange>,
    /// The pages of all tables.
    pages: Vec<PageId>,
}

pub(crate) struct BatchSequence {
    pub stream: StreamId,
    /// Its part of [`Batch::tokens`].
    #[cfg_attr(not(any(feature = "cuda", feature = "wgpu")), expect(dead_code))]
    pub tokens: Range<usize>,
    #[cfg_attr(not(feature = "cuda"), expect(dead_code))]
    pub sample_count: usize,
}

#[derive(Clone, Copy)]
pub(crate) struct Token {
    /// `None` stands for the token that was last sampled on the stream.
    pub id: Option<u32>,
    pub position: usize,
    pub stream: StreamId,
    /// An index into [`Batch::sequences`].
    pub sequence: usize,
}

pub(crate) struct Sample<'a> {
    /// The index in [`Batch::tokens`] of the token whose logits are sampled.
    pub token: usize,
    pub params: SamplingParams,
    /// The key of the sampling noise, which depends on the seed and the position alone.
    pub noise_key: u64,
    pub adjustments: Cow<'a, [LogitAdjustment]>,
    pub mask: Option<Cow<'a, [u32]>>,
}

impl Sample<'_> {
    pub fn has_late_mask(&self) -> bool {
        self.mask.as_deref().is_some_and(<[u32]>::is_empty)
    }
}

struct TableRange {
    sink_pages: usize,
    skipped: usize,
    /// Its part of [`Batch::pages`].
    pages: Range<usize>,
}

impl<'a> Batch<'a> {
    pub(super) fn new(step: &Step<'a>) -> Self {
        let mut batch = Self {
            workspace: step.workspace,
            dispatch: step.dispatch,
            sequences: Vec::with_capacity(step.sequences.len()),
            tokens: Vec::with_capacity(step.sequences.len()),
            samples: Vec::with_capacity(step.sequences.len()),
            groups: step.sequences[0].tables.len(),
            tables: Vec::new(),
            pages: Vec::new(),
        };
        for (index, sequence) in step.sequences.iter().enumerate() {
            let first_token = batch.tokens.len();
            for position in sequence.start..sequence.end() {
                let id = match sequence.input {
                    Input::Tokens(ids) => Some(ids[position - sequence.start]),
                    Input::LastSampled => None,
                };
                batch.tokens.push(Token {
                    id,
                    position,
                    stream: sequence.stream,
                    sequence: index,
                });
            }
            let first_sampled = batch.tokens.len() - sequence.samples.len();
            for (token, request) in (first_sampled..).zip(&sequence.samples) {
                batch.samples.push(Sample {
                    token,
                    params: *request.params,
                    noise_key: request.params.noise_key(batch.tokens[token].position + 1),
                    adjustments: Cow::Borrowed(request.adjustments),
                    mask: request.mask.map(Cow::Borrowed),
                });
            }
            for table in &sequence.tables {
                let first_page = batch.pages.len();
                batch.pages.extend(table.pages_before(sequence.end()));
                batch.tables.push(TableRange {
                    sink_pages: table.sink_pages,
                    skipped: table.skipped,
                    pages: first_page..batch.pages.len(),
                });
            }
            batch.sequences.push(BatchSequence {
                stream: sequence.stream,
                tokens: first_token..batch.tokens.len(),
                sample_count: sequence.samples.len(),
            });
        }
        batch
    }

    /// Whether its sampling must wait for [`crate::Backend::bind_masks`].
    pub fn has_late_masks(&self) -> bool {
        self.samples.iter().any(Sample::has_late_mask)
    }

    /// Copies what is borrowed from the step, so that the batch can run after `submit` has returned.
    pub fn into_owned(self) -> Batch<'static> {
        let samples = self.samples.into_iter().map(|sample| Sample {
            token: sample.token,
            params: sample.params,
            noise_key: sample.noise_key,
            adjustments: Cow::Owned(sample.adjustments.into_owned()),
            mask: sample.mask.map(|mask| Cow::Owned(mask.into_owned())),
        });
        Batch {
            workspace: self.workspace,
            dispatch: self.dispatch,
            sequences: self.sequences,
            tokens: self.tokens,
            samples: samples.collect(),
            groups: self.groups,
            tables: self.tables,
            pages: self.pages,
        }
    }

    /// The page table of the sequence that `token` belongs to, for one layer group.
    #[inline(always)]
    pub fn page_table(&self, token: usize, group: usize) -> PageTable<'_> {
        let table = &self.tables[self.tokens[token].sequence * self.groups + group];
        PageTable {
            sink_pages: table.sink_pages,
            skipped: table.skipped,
            pages: &self.pages[table.pages.clone()],
        }
    }

    /// Appends the page tables in the form that GPU kernels read: `[sequences, groups, 2]` of indices into `words`, and
    /// then the pages. The second index is where the table starts. The first is where it would start if no pages had
    /// been skipped, and may wrap below zero.
    #[cfg(any(feature = "cuda", feature = "wgpu"))]
    pub fn append_page_tables(&self, words: &mut Vec<u32>) {
        let first_page = words.len() + 2 * self.tables.len();
        for table in &self.tables {
            let start = (first_page + table.pages.start) as u32;
            words.extend([start.wrapping_sub(table.skipped as u32), start]);
        }
        words.extend(self.pages.iter().map(|page| page.0));
    }
}
