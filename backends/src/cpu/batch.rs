//! A step copied out of the caller's hands, to run later on the compute pool.

use crate::{Adjustment, Input, PageId, PageSpan, Sampler, Step, StreamId};

pub(super) struct Batch {
    pub tokens: Vec<Token>,
    pub draws: Vec<OwnedDraw>,
    rows: Vec<OwnedRow>,
}

pub(super) struct Token {
    /// `None` stands for the token last sampled for the row's stream.
    pub id: Option<u32>,
    pub position: usize,
    row: usize,
}

pub(super) struct OwnedDraw {
    /// An index into [`Batch::tokens`].
    pub token: usize,
    pub sampler: Sampler,
    pub adjustments: Vec<Adjustment>,
    pub mask: Option<Vec<u32>>,
}

struct OwnedRow {
    stream: StreamId,
    tables: Vec<(usize, usize, Vec<PageId>)>,
}

impl Batch {
    pub fn new(step: &Step<'_>) -> Self {
        let mut tokens = Vec::new();
        let mut draws = Vec::new();
        let mut rows = Vec::new();
        for (index, row) in step.rows.iter().enumerate() {
            tokens.extend((row.start..row.end()).map(|position| Token {
                id: match row.input {
                    Input::Tokens(ids) => Some(ids[position - row.start]),
                    Input::LastSampled => None,
                },
                position,
                row: index,
            }));
            draws.extend(row.placed_draws().map(|(offset, draw)| OwnedDraw {
                token: tokens.len() - row.token_count() + offset,
                mask: draw.mask.map(<[u32]>::to_vec),
                sampler: *draw.sampler,
                adjustments: draw.adjustments.to_vec(),
            }));
            let tables = row
                .tables
                .iter()
                .map(|span| (span.kept, span.skipped, span.pages.to_vec()));
            rows.push(OwnedRow {
                stream: row.stream,
                tables: tables.collect(),
            });
        }
        Self {
            tokens,
            draws,
            rows,
        }
    }

    pub fn stream(&self, token: usize) -> StreamId {
        self.rows[self.tokens[token].row].stream
    }

    #[inline(always)]
    pub fn table(&self, token: usize, group: usize) -> PageSpan<'_> {
        let (kept, skipped, pages) = &self.rows[self.tokens[token].row].tables[group];
        PageSpan {
            kept: *kept,
            skipped: *skipped,
            pages,
        }
    }
}
