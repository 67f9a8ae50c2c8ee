//! A step flattened into the arrays that kernels index: its tokens, its sample requests and its page tables.

use std::borrow::Cow;
use std::ops::Range;
use std::sync::Arc;

use half::bf16;

use super::{
    BatchState, Capacity, Dispatch, ImageRows, Input, PageId, PageTable, Step, StreamId,
    WorkspaceId,
};
use crate::model::STATE_RING;
use crate::plan::PassKind;
use crate::{LogitAdjustment, SamplingParams};

pub(crate) struct Batch<'a> {
    pub workspace: WorkspaceId,
    pub dispatch: Dispatch,
    pub pass: PassKind,
    pub sequences: Vec<BatchSequence>,
    /// All sequences' tokens, one sequence after another.
    pub tokens: Vec<Token>,
    pub samples: Vec<Sample<'a>>,
    /// One for each sequence, if the pass has recurrent layers.
    pub states: Vec<BatchState>,
    pub(super) tiles: Vec<ImageRows>,
    pub(super) tables: Arc<PageTables>,
    /// The drafter's passes, which run first and in this order.
    pub draft_passes: Vec<Batch<'static>>,
}

/// The page tables of a step's sequences, without the pages that lie behind their windows.
pub(super) struct PageTables {
    groups: usize,
    /// `[sequences, groups]`
    ranges: Vec<TableRange>,
    /// The pages of all tables.
    pages: Vec<PageId>,
}

pub(crate) struct BatchSequence {
    pub stream: StreamId,
    /// Its part of [`Batch::tokens`].
    pub tokens: Range<usize>,
    #[cfg_attr(not(feature = "cuda"), expect(dead_code))]
    pub sample_count: usize,
}

#[derive(Clone, Copy)]
pub(crate) struct Token {
    /// `None` stands for the token in `slot`.
    pub id: Option<u32>,
    /// An index into the device's sampled tokens: its stream's, or that of a draft token.
    pub slot: u32,
    /// Where a token that is sampled after it goes.
    pub result_slot: u32,
    pub position: usize,
    /// It sees the keys that a token at this position sees.
    pub query_position: usize,
    /// In a draft block, the rows before it.
    pub block_offset: usize,
    /// The rows after it in its draft block, or in a tile whose rows attend to each other.
    pub block_rest: usize,
    /// Its row among the states that are kept for a drafter, if it is one of its sequence's last tokens.
    pub state_row: Option<u32>,
    /// If it is part of an image, an index into the step's tiles.
    pub tile: Option<u32>,
    /// An index into the step's sequences.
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
    /// Its part of [`PageTables::pages`].
    pages: Range<usize>,
}

impl PageTables {
    fn new(step: &Step<'_>, capacity: &Capacity) -> Self {
        let mut ranges = Vec::new();
        let mut pages = Vec::new();
        for sequence in &step.sequences {
            for (table, window) in sequence.tables.iter().zip(&capacity.kv.windows) {
                let first_page = pages.len();
                let skipped = window.skippable_pages(sequence.start);
                let (sink, rest) = table
                    .pages_before(sequence.end())
                    .split_at(table.sink_pages);
                pages.extend(sink);
                pages.extend(&rest[skipped - table.skipped..]);
                ranges.push(TableRange {
                    sink_pages: table.sink_pages,
                    skipped,
                    pages: first_page..pages.len(),
                });
            }
        }
        Self {
            groups: capacity.kv.windows.len(),
            ranges,
            pages,
        }
    }
}

impl<'a> Batch<'a> {
    pub(super) fn new(step: &Step<'a>, capacity: &Capacity) -> Self {
        let mut batch = Self {
            workspace: step.workspace,
            dispatch: step.dispatch,
            pass: PassKind::Model,
            sequences: Vec::with_capacity(step.sequences.len()),
            tokens: Vec::with_capacity(step.sequences.len()),
            samples: Vec::with_capacity(step.sequences.len()),
            tiles: Vec::new(),
            states: Vec::new(),
            tables: Arc::new(PageTables::new(step, capacity)),
            draft_passes: Vec::new(),
        };
        let mut draft_slots = capacity.first_draft_slot(step.workspace)..;
        let mut drafted = Vec::new();
        for (index, sequence) in step.sequences.iter().enumerate() {
            let first_token = batch.tokens.len();
            let stream = sequence.stream.0;
            batch.states.extend(BatchState::of(sequence, first_token));
            for position in sequence.start..sequence.end() {
                let (id, slot) = match sequence.input {
                    Input::Tokens(ids) | Input::WithImages(ids, _) => {
                        (Some(ids[position - sequence.start]), stream)
                    }
                    Input::LastSampled => (None, stream),
                    Input::Drafted { anchor, .. } if position == sequence.start => {
                        drafted.push((index, batch.samples.len()));
                        (Some(anchor), stream)
                    }
                    Input::Drafted { .. } => {
                        (None, draft_slots.next().expect("the range has no end"))
                    }
                };
                let state_row = stream as usize * STATE_RING + position % STATE_RING;
                batch.tokens.push(Token {
                    id,
                    slot,
                    result_slot: slot,
                    position,
                    query_position: position,
                    block_offset: 0,
                    block_rest: 0,
                    tile: None,
                    state_row: (sequence.end() - position <= STATE_RING)
                        .then_some(state_row as u32),
                    sequence: index,
                });
            }
            if let (Input::WithImages(_, tiles), Some(input)) =
                (sequence.input, capacity.image_input)
            {
                for tile in tiles {
                    let own = batch.tokens[first_token..].iter_mut();
                    for token in own.filter(|token| tile.positions.contains(&token.position)) {
                        token.id = Some(input.token);
                        token.tile = Some(batch.tiles.len() as u32);
                        if input.block_tokens > 0 {
                            token.block_rest = tile.positions.end - 1 - token.position;
                        }
                    }
                    batch.tiles.push(tile.clone());
                }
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
            batch.sequences.push(BatchSequence {
                stream: sequence.stream,
                tokens: first_token..batch.tokens.len(),
                sample_count: sequence.samples.len(),
            });
        }
        if let Some(drafter) = capacity.drafter {
            batch.draft_passes = batch.plan_drafts(drafter, &drafted);
        }
        batch
    }

    /// What takes the place of a token's own embedding, if it is part of an image.
    pub fn image_row(&self, token: &Token) -> Option<&[bf16]> {
        token
            .tile
            .map(|tile| self.tiles[tile as usize].at(token.position))
    }

    /// Cuts some of a sequence's tokens into runs of up to `most`, with a cut where a tile begins whose rows see ahead.
    /// So each token of a run sees as far as its own position or the end of the first token's block, whichever is later.
    #[cfg(any(feature = "cuda", feature = "wgpu"))]
    pub fn query_runs(&self, tokens: Range<usize>, most: usize) -> Vec<Range<usize>> {
        let mut runs = Vec::new();
        let mut start = tokens.start;
        let is_together =
            |token: &Token, next: &Token| token.block_rest > 0 || next.block_rest == 0;
        for block in self.tokens[tokens].chunk_by(is_together) {
            let end = start + block.len();
            runs.extend(
                (start..end)
                    .step_by(most)
                    .map(|first| first..end.min(first + most)),
            );
            start = end;
        }
        runs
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
            tiles: self.tiles,
            states: self.states,
            pass: self.pass,
            tables: self.tables,
            draft_passes: self.draft_passes,
        }
    }

    /// The page table of the sequence that `token` belongs to, for one layer group.
    #[inline(always)]
    pub fn page_table(&self, token: usize, group: usize) -> PageTable<'_> {
        let PageTables {
            groups,
            ranges,
            pages,
        } = &*self.tables;
        let table = &ranges[self.tokens[token].sequence * groups + group];
        PageTable {
            sink_pages: table.sink_pages,
            skipped: table.skipped,
            pages: &pages[table.pages.clone()],
        }
    }

    /// Appends the page tables in the form that GPU kernels read: `[sequences, groups, 2]` of indices into `words`, and
    /// then the pages. The second index is where the table starts. The first is where it would start if no pages had
    /// been skipped, and may wrap below zero.
    #[cfg(any(feature = "cuda", feature = "wgpu"))]
    pub fn append_page_tables(&self, words: &mut Vec<u32>) {
        let PageTables { ranges, pages, .. } = &*self.tables;
        let first_page = words.len() + 2 * ranges.len();
        for table in ranges {
            let start = (first_page + table.pages.start) as u32;
            words.extend([start.wrapping_sub(table.skipped as u32), start]);
        }
        words.extend(pages.iter().map(|page| page.0));
    }
}
