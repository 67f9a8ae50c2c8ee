//! Drives a back end by hand, on a pool full of NaN with its pages in scattered order.

use super::{Open, mixed_program};
use crate::sampling::hash;
use crate::{
    Adjustment, Backend, Dispatch, Draw, Input, KvLayout, LaneId, Model, PAGE_TOKENS, PageId,
    PageSpan, Row, Sampled, Sampler, Step, StreamId,
};

pub(crate) struct Rig {
    pub model: Model,
    pub backend: Box<dyn Backend>,
    free: Vec<PageId>,
}

/// A session's place on the device.
pub(crate) struct Seat {
    stream: StreamId,
    tables: Vec<(Option<usize>, Vec<PageId>)>,
}

impl Rig {
    pub fn new(open: Open) -> Self {
        let model = Model::random(mixed_program());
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
        let windows = self.model.program.kv.windows.iter();
        let tables = windows.map(|&window| (window, self.free.split_off(self.free.len() - pages)));
        Seat {
            stream: StreamId(stream as u32),
            tables: tables.collect(),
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
        self.backend.collect().unwrap().sampled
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
        let tables = self.tables.iter().map(|(window, pages)| {
            let first = KvLayout::first_visible(*window, start) / PAGE_TOKENS;
            PageSpan {
                first,
                pages: &pages[first..],
            }
        });
        let draw = Some(Draw {
            sampler,
            adjustments,
        });
        Row {
            stream: self.stream,
            start,
            input,
            tables: tables.collect(),
            draw,
        }
    }
}
