//! Drives a back end by hand, on a pool full of NaN with its pages in scattered order.

use super::{Open, is_sanitized};
use crate::sampling::hash;
use crate::{
    Adjustment, Backend, Dispatch, Draw, Input, LaneId, Model, PAGE_TOKENS, PageId, PageSpan,
    Program, Row, Sampled, Sampler, Sight, Step, StreamId,
};

pub(crate) struct Rig {
    pub model: Model,
    pub backend: Box<dyn Backend>,
    free: Vec<PageId>,
}

/// A session's place on the device.
pub(crate) struct Seat {
    stream: StreamId,
    tables: Vec<(Sight, Vec<PageId>)>,
    /// Each table with none of its pages skipped, with one, and so on.
    spans: Vec<Vec<Vec<PageId>>>,
}

impl Rig {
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
    pub fn seat(&mut self, stream: usize, len: usize) -> Seat {
        let pages = len.div_ceil(PAGE_TOKENS);
        let sights = self.model.program.kv.sights.iter();
        let tables: Vec<_> = sights
            .map(|&sight| (sight, self.free.split_off(self.free.len() - pages)))
            .collect();
        let spans = |(sight, pages): &(Sight, Vec<PageId>)| {
            let (kept, rest) = pages.split_at(sight.kept_pages());
            (0..=sight.skippable_pages(len))
                .map(|skipped| [kept, &rest[skipped..]].concat())
                .collect()
        };
        Seat {
            stream: StreamId(stream as u32),
            spans: tables.iter().map(spans).collect(),
            tables,
        }
    }

    pub fn submit(&mut self, lane: usize, rows: Vec<Row>) {
        let step = Step {
            lane: LaneId(lane),
            dispatch: Dispatch::Batched,
            rows,
        };
        self.backend.submit(&step).unwrap();
    }

    pub fn step(&mut self, rows: Vec<Row>) -> Vec<Option<Sampled>> {
        self.submit(0, rows);
        let sampled = self.backend.collect().unwrap().sampled;
        if is_sanitized() {
            self.backend.synchronize();
        }
        sampled
    }
}

impl Seat {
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

    /// A row that draws, with only the pages that its windows reach.
    pub fn row<'a>(
        &'a self,
        start: usize,
        input: Input<'a>,
        sampler: &'a Sampler,
        adjustments: &'a [Adjustment],
    ) -> Row<'a> {
        let tables = self
            .tables
            .iter()
            .zip(&self.spans)
            .map(|((sight, _), spans)| {
                let skipped = sight.skippable_pages(start);
                PageSpan {
                    kept: sight.kept_pages(),
                    skipped,
                    pages: &spans[skipped],
                }
            });
        Row {
            stream: self.stream,
            start,
            input,
            tables: tables.collect(),
            draws: vec![Draw {
                sampler,
                adjustments,
                mask: None,
            }],
        }
    }
}
