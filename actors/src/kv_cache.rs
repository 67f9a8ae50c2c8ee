//! A session's page tables. It knows which positions have KV, and nothing of their tokens.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use actorlm_backends::{Capacity, KvLayout, PAGE_TOKENS, PageId, PageSpan};

use crate::pool::Pool;
use crate::ticket::CREDIT_TOKENS;

/// How many pages a history takes.
#[derive(Clone)]
pub(crate) struct Footprint {
    windows: Arc<[Option<usize>]>,
    /// How far past its window a sliding layer may have to reach: two steps in flight, or the
    /// tokens that a reader has not taken.
    reach: usize,
}

impl Footprint {
    pub fn new(capacity: &Capacity) -> Self {
        Self {
            windows: capacity.kv.windows.as_slice().into(),
            reach: 2 * capacity.lanes[0].prefill_tokens + CREDIT_TOKENS,
        }
    }

    /// The most pages held on the way to `len` computed positions.
    pub fn pages(&self, len: usize) -> usize {
        let sliding = |window: usize| (window + self.reach).div_ceil(PAGE_TOKENS) + 1;
        let whole = len.div_ceil(PAGE_TOKENS);
        self.windows
            .iter()
            .map(|window| window.map_or(whole, sliding).min(whole))
            .sum()
    }
}

/// What a cache holds, for its session to read while a ticket has it.
#[derive(Default)]
pub(crate) struct Gauge {
    pub tokens: AtomicUsize,
    pub pages: AtomicUsize,
}

/// Owns pages of the shared pool, and gives them back when dropped.
pub(crate) struct KvCache {
    pool: Arc<Pool>,
    footprint: Footprint,
    /// One for each layer group.
    tables: Vec<Table>,
    /// Taken at admission for positions that are yet to be computed.
    spare: Vec<PageId>,
    /// Positions that are computed, or will be when the steps in flight end.
    len: usize,
    pub gauge: Arc<Gauge>,
}

struct Table {
    window: Option<usize>,
    first: usize,
    pages: Vec<PageId>,
}

impl Table {
    fn lacking(&self, len: usize) -> usize {
        len.div_ceil(PAGE_TOKENS)
            .saturating_sub(self.first + self.pages.len())
    }

    /// The first page that a query at `position` reads.
    fn first_needed(&self, position: usize) -> usize {
        KvLayout::first_visible(self.window, position) / PAGE_TOKENS
    }
}

impl KvCache {
    pub fn new(pool: Arc<Pool>, footprint: Footprint) -> Self {
        let table = |&window| Table {
            window,
            first: 0,
            pages: Vec::new(),
        };
        let tables = footprint.windows.iter().map(table).collect();
        Self {
            pool,
            footprint,
            tables,
            spare: Vec::new(),
            len: 0,
            gauge: Arc::default(),
        }
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn pages(&self) -> usize {
        self.spare.len()
            + self
                .tables
                .iter()
                .map(|table| table.pages.len())
                .sum::<usize>()
    }

    pub fn spans(&self) -> Vec<PageSpan<'_>> {
        self.tables
            .iter()
            .map(|Table { first, pages, .. }| PageSpan {
                first: *first,
                pages,
            })
            .collect()
    }

    /// Sets aside the pages for `len` positions, or says how many the pool lacks.
    pub fn reserve(&mut self, len: usize, headroom: usize) -> Result<(), usize> {
        self.take_spare(
            self.footprint.pages(len).saturating_sub(self.pages()),
            headroom,
        )
    }

    fn take_spare(&mut self, count: usize, headroom: usize) -> Result<(), usize> {
        if count > 0 {
            self.spare
                .extend(self.pool.take(count, headroom)?.into_iter().map(PageId));
            self.publish();
        }
        Ok(())
    }

    /// Makes room for `count` more positions and counts them as computed, unless the pool is dry.
    pub fn grow(&mut self, count: usize) -> bool {
        let len = self.len + count;
        let lacking: usize = self.tables.iter().map(|table| table.lacking(len)).sum();
        if self
            .take_spare(lacking.saturating_sub(self.spare.len()), 0)
            .is_err()
        {
            return false;
        }
        for table in &mut self.tables {
            let from = self.spare.len() - table.lacking(len);
            table.pages.extend(self.spare.drain(from..));
        }
        self.len = len;
        self.publish();
        true
    }

    /// Gives back the sliding layers' pages that no query from `position` on will read.
    pub fn slide(&mut self, position: usize) {
        for table in &mut self.tables {
            let behind = table.first_needed(position).saturating_sub(table.first);
            table.first += behind;
            self.pool
                .give_back(table.pages.drain(..behind).map(|page| page.0));
        }
        self.publish();
    }

    /// Keeps at most `len` positions. If their window is gone it keeps none, to be replayed.
    pub fn truncate(&mut self, len: usize) {
        let len = len.min(self.len);
        let windows_held = self
            .tables
            .iter()
            .all(|table| table.first <= table.first_needed(len));
        self.len = if windows_held { len } else { 0 };
        for table in &mut self.tables {
            if self.len == 0 {
                table.first = 0;
            }
            let kept = self.len.div_ceil(PAGE_TOKENS) - table.first;
            self.spare.extend(table.pages.drain(kept..));
        }
        self.pool.give_back(
            std::mem::take(&mut self.spare)
                .into_iter()
                .map(|page| page.0),
        );
        self.publish();
    }

    fn publish(&self) {
        self.gauge.tokens.store(self.len, Ordering::Relaxed);
        self.gauge.pages.store(self.pages(), Ordering::Relaxed);
    }
}

impl Drop for KvCache {
    fn drop(&mut self) {
        self.truncate(0);
    }
}
