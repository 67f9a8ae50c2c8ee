//! Drives a back end by hand, on a pool full of NaN with its pages in scattered order.

use super::{Open, is_sanitized};
use crate::sampling::hash;
use crate::{
    AttentionWindow, Backend, Dispatch, Input, LogitAdjustment, Model, PAGE_TOKENS, PageId,
    PageTable, Program, SampleRequest, SampledToken, SamplingParams, Sequence, StatePages,
    StateUpdate, Step, StreamId, WorkspaceId,
};

pub(crate) struct Harness {
    pub model: Model,
    pub backend: Box<dyn Backend>,
    free: Vec<PageId>,
}

/// A session's stream and page tables.
pub(crate) struct TestSession {
    stream: StreamId,
    tables: Vec<(AttentionWindow, Vec<PageId>)>,
    /// Each table with none of its pages skipped, with one, and so on.
    spans: Vec<Vec<Vec<PageId>>>,
    /// A recurrent state moves back and forth between these.
    state_pages: [Vec<PageId>; 2],
}

impl Harness {
    pub fn of(open: Open, program: Program) -> Self {
        let model = Model::random(program);
        let mut backend = open(&model);
        backend.poison();
        let mut free: Vec<_> = (0..backend.capacity().pages as u32).map(PageId).collect();
        free.sort_by_key(|page| hash(0, page.0.into()));
        Self {
            model,
            backend,
            free,
        }
    }

    pub fn tokens(&self, seed: u64, len: usize) -> Vec<u32> {
        let vocab_size = self.model.program.vocab_size as u64;
        (0..len as u64)
            .map(|index| (hash(seed, index) % vocab_size) as u32)
            .collect()
    }

    /// Fresh pages for `len` positions.
    pub fn session(&mut self, stream: usize, len: usize) -> TestSession {
        let windows = self.model.program.kv.windows.iter();
        self.extended(
            windows.map(|&window| (window, Vec::new())).collect(),
            stream,
            len,
        )
    }

    /// The first `shared_pages` pages of `parent`, and fresh ones for the rest of `len` positions.
    pub fn fork(
        &mut self,
        parent: &TestSession,
        shared_pages: usize,
        stream: usize,
        len: usize,
    ) -> TestSession {
        let shared = parent
            .tables
            .iter()
            .map(|(window, pages)| (*window, pages[..shared_pages].to_vec()));
        self.extended(shared.collect(), stream, len)
    }

    fn extended(
        &mut self,
        mut tables: Vec<(AttentionWindow, Vec<PageId>)>,
        stream: usize,
        len: usize,
    ) -> TestSession {
        for (_, pages) in &mut tables {
            let more = len.div_ceil(PAGE_TOKENS) - pages.len();
            pages.extend(self.free.split_off(self.free.len() - more));
        }
        let spans = |(window, pages): &(AttentionWindow, Vec<PageId>)| {
            let (kept, rest) = pages.split_at(window.sink_pages());
            (0..=window.skippable_pages(len))
                .map(|skipped| [kept, &rest[skipped..]].concat())
                .collect()
        };
        TestSession {
            stream: StreamId(stream as u32),
            state_pages: [(); 2].map(|()| {
                self.free
                    .split_off(self.free.len() - self.model.program.kv.state_pages)
            }),
            spans: tables.iter().map(spans).collect(),
            tables,
        }
    }

    pub fn submit(&mut self, workspace: usize, sequences: Vec<Sequence>) {
        let step = Step {
            workspace: WorkspaceId(workspace),
            dispatch: Dispatch::Batched,
            sequences,
        };
        self.backend.submit(&step).unwrap();
    }

    pub fn step(&mut self, sequences: Vec<Sequence>) -> Vec<Option<SampledToken>> {
        self.submit(0, sequences);
        let sampled = self.backend.collect().unwrap().sampled;
        if is_sanitized() {
            self.backend.synchronize();
        }
        sampled
    }
}

impl TestSession {
    /// The recurrent state after `len` positions, if the model has one. It lags by nearly as much as it may.
    pub fn state_at(&self, len: usize) -> Option<StatePages<'_>> {
        let state = StatePages {
            pages: &self.state_pages[len / 25 % 2],
            stored: len.saturating_sub(crate::MAX_STATE_LAG - PAGE_TOKENS) / PAGE_TOKENS
                * PAGE_TOKENS,
        };
        (!state.pages.is_empty()).then_some(state)
    }

    /// Each page, after its group and its index in the table.
    pub fn pages(&self) -> impl Iterator<Item = (usize, usize, PageId)> {
        self.tables
            .iter()
            .enumerate()
            .flat_map(|(group, (_, pages))| {
                pages
                    .iter()
                    .enumerate()
                    .map(move |(index, &page)| (group, index, page))
            })
    }

    /// A sequence that samples, with only the pages that its windows reach.
    pub fn sequence<'a>(
        &'a self,
        start: usize,
        input: Input<'a>,
        params: &'a SamplingParams,
        adjustments: &'a [LogitAdjustment],
    ) -> Sequence<'a> {
        let tables = self
            .tables
            .iter()
            .zip(&self.spans)
            .map(|((window, _), spans)| {
                let skipped = window.skippable_pages(start);
                PageTable {
                    sink_pages: window.sink_pages(),
                    skipped,
                    pages: &spans[skipped],
                }
            });
        let mut sequence = Sequence {
            state: None,
            stream: self.stream,
            start,
            input,
            tables: tables.collect(),
            samples: vec![SampleRequest {
                params,
                adjustments,
                mask: None,
            }],
        };
        let states = self.state_at(start).zip(self.state_at(sequence.end()));
        sequence.state = states.map(|(before, after)| StateUpdate { before, after });
        sequence
    }
}
