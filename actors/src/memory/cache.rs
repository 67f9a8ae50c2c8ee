//! A session's page tables. It knows which positions have KV, and of their tokens only hashes.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use actorlm_backends::{Capacity, KvWindow, PAGE_TOKENS, PageId, PageSpan, Sight};
use parking_lot::Mutex;

use super::{Chain, Ledger, Place, Store};
use crate::Activity;

/// How many pages a history takes.
#[derive(Clone)]
pub(crate) struct Footprint {
    pub(super) sights: Arc<[Sight]>,
    /// The most positions that one step computes for a session.
    chunk: usize,
}

impl Footprint {
    pub fn new(capacity: &Capacity) -> Self {
        Self {
            sights: capacity.kv.sights.as_slice().into(),
            chunk: capacity.lanes[0].prefill_tokens,
        }
    }

    /// The most pages that one table needs for a step.
    pub(super) fn table_pages(&self, sight: Sight) -> usize {
        let sliding = |window: KvWindow| {
            sight.kept_pages() + (window.recent + self.chunk).div_ceil(PAGE_TOKENS) + 1
        };
        sight.0.map_or(usize::MAX, sliding)
    }

    /// The most pages needed on the way to `len` computed positions.
    pub fn pages(&self, len: usize) -> usize {
        self.sights
            .iter()
            .map(|&sight| self.table_pages(sight).min(len.div_ceil(PAGE_TOKENS)))
            .sum()
    }

    /// The pages that are needed to go on from `len` computed positions.
    pub fn live_pages(&self, len: usize) -> usize {
        self.sights
            .iter()
            .map(|sight| sight.live_pages(len).count())
            .sum()
    }
}

/// What a cache holds and where it is, for others to read while a ticket has it.
#[derive(Default)]
pub(crate) struct Gauge {
    tokens: AtomicUsize,
    /// One for each [`Place`].
    pages: [AtomicUsize; 2],
    /// The most pages on the device since the latest operation began.
    peak: AtomicUsize,
    pub activity: Mutex<Activity>,
}

impl Gauge {
    pub fn tokens(&self) -> usize {
        self.tokens.load(Ordering::Relaxed)
    }

    pub fn peak(&self) -> usize {
        self.peak.load(Ordering::Relaxed)
    }

    pub fn reset_peak(&self) {
        self.peak
            .store(self.pages(Place::Device), Ordering::Relaxed);
    }

    pub fn pages(&self, place: Place) -> usize {
        self.pages[place as usize].load(Ordering::Relaxed)
    }
}

/// Holds pages of the store, and lets them go when dropped.
pub(crate) struct KvCache {
    pub(super) store: Arc<Store>,
    pub(super) holder: u64,
    /// One for each layer group.
    pub(super) tables: Vec<Table>,
    /// Taken at admission for positions that are yet to be computed.
    pub(super) spare: Vec<PageId>,
    /// Copies that must end before the tables are used. Their sources are held until then.
    pub(super) moves: Vec<(PageId, PageId)>,
    /// Positions that are computed, or will be when the steps in flight end.
    pub(super) len: usize,
    /// One for each page of the history, as far as it has been hashed.
    pub(super) chains: Vec<Chain>,
    /// How many pages from the start have been offered to others, and merged with their twins.
    pub(super) published: usize,
    pub(super) merged: usize,
    /// Set if it shares no prefixes, or its KV came from outside. Only it and its forks can then find
    /// its pages.
    pub(super) lineage: Option<u64>,
    pub gauge: Arc<Gauge>,
}

/// One layer group's pages, in the form of a [`PageSpan`].
#[derive(Clone)]
pub(super) struct Table {
    pub sight: Sight,
    pub skipped: usize,
    pub pages: Vec<PageId>,
}

impl Table {
    pub fn span(&self) -> PageSpan<'_> {
        PageSpan {
            kept: self.sight.kept_pages(),
            skipped: self.skipped,
            pages: &self.pages,
        }
    }

    pub fn lacking(&self, len: usize) -> usize {
        len.div_ceil(PAGE_TOKENS)
            .saturating_sub(self.skipped + self.pages.len())
    }

    /// The pages, each after its index in the whole history.
    pub fn indexed(&mut self) -> impl Iterator<Item = (usize, &mut PageId)> {
        let kept = self.sight.kept_pages();
        (0..kept).chain(kept + self.skipped..).zip(&mut self.pages)
    }

    /// The pages from index `first` on, each after its index.
    pub fn indexed_from(&mut self, first: usize) -> impl Iterator<Item = (usize, &mut PageId)> {
        let kept = self.sight.kept_pages();
        let before = first.min(kept) + first.saturating_sub(kept + self.skipped);
        self.indexed().skip(before)
    }
}

impl KvCache {
    pub fn new(store: Arc<Store>) -> Self {
        let table = |&sight| Table {
            sight,
            skipped: 0,
            pages: Vec::new(),
        };
        let holder = store.change(|ledger| {
            let holder = ledger.next_number();
            ledger.holdings.insert(holder, Vec::new());
            holder
        });
        Self {
            tables: store.footprint.sights.iter().map(table).collect(),
            lineage: (!store.shares_prefixes).then_some(holder),
            store,
            holder,
            spare: Vec::new(),
            moves: Vec::new(),
            len: 0,
            chains: Vec::new(),
            published: 0,
            merged: 0,
            gauge: Arc::default(),
        }
    }

    /// Changes the tables and the store's books together.
    pub(super) fn change<T>(&mut self, change: impl FnOnce(&mut Self, &mut Ledger) -> T) -> T {
        self.store.clone().change(|ledger| {
            let result = change(self, ledger);
            let tabled = self.tables.iter().flat_map(|table| &table.pages);
            let held = tabled
                .chain(&self.spare)
                .chain(self.moves.iter().map(|(from, _)| from));
            let mut counts = [0; 2];
            held.clone()
                .for_each(|&page| counts[ledger.place_of(page) as usize] += 1);
            let copy = ledger.holdings.entry(self.holder).or_default();
            copy.clear();
            copy.extend(held);
            for (gauge, count) in self.gauge.pages.iter().zip(counts) {
                gauge.store(count, Ordering::Relaxed);
            }
            self.gauge
                .peak
                .fetch_max(counts[Place::Device as usize], Ordering::Relaxed);
            self.gauge.tokens.store(self.len, Ordering::Relaxed);
            result
        })
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn spans(&self) -> Vec<PageSpan<'_>> {
        self.tables.iter().map(Table::span).collect()
    }

    /// Makes room for `count` more positions and counts them as computed, unless the pool is dry.
    pub fn grow(&mut self, count: usize) -> bool {
        let len = self.len + count;
        let lacking: usize = self.tables.iter().map(|table| table.lacking(len)).sum();
        if let more @ 1.. = lacking.saturating_sub(self.spare.len()) {
            let taken = self.change(|cache, ledger| {
                let ensured = ledger.ensure(Place::Device, more);
                ensured.map(|()| cache.take_spare(more, ledger))
            });
            if taken.is_err() {
                return false;
            }
        }
        for table in &mut self.tables {
            let from = self.spare.len() - table.lacking(len);
            table.pages.extend(self.spare.drain(from..));
        }
        self.len = len;
        self.gauge.tokens.store(len, Ordering::Relaxed);
        true
    }

    /// Takes back the positions from `len` on, which the latest step computed in vain.
    pub fn shrink(&mut self, len: usize) {
        if len.div_ceil(PAGE_TOKENS) < self.len.div_ceil(PAGE_TOKENS) {
            self.keep(len);
        }
        self.len = len;
        self.gauge.tokens.store(len, Ordering::Relaxed);
    }

    pub(super) fn take_spare(&mut self, count: usize, ledger: &mut Ledger) {
        self.spare
            .extend((0..count).map(|_| ledger.at(Place::Device).take()));
    }

    /// Lets go of the sliding layers' pages that no query from `position` on will read. They can be
    /// found again for as long as the pool has no other use for them.
    pub fn slide(&mut self, position: usize) {
        let behind = |table: &Table| {
            table
                .sight
                .skippable_pages(position)
                .saturating_sub(table.skipped)
        };
        if self.tables.iter().any(|table| behind(table) > 0) {
            self.change(|cache, ledger| {
                for table in cache.tables.iter_mut().filter(|table| behind(table) > 0) {
                    let kept = table.sight.kept_pages();
                    let count = behind(table);
                    ledger.release(table.pages.drain(kept..kept + count));
                    table.skipped += count;
                }
            });
        }
    }

    /// Forgets all past the first `len` tokens. If their window is gone, it goes back to the latest
    /// position whose window can be found, and the rest is to be replayed.
    pub fn truncate(&mut self, len: usize) {
        self.chains.truncate(len / PAGE_TOKENS);
        if len == 0 && self.len > 0 {
            self.clear();
        } else if self
            .tables
            .iter()
            .any(|table| table.skipped > table.sight.skippable_pages(len))
        {
            self.keep(0);
            self.adopt(&[]);
        } else if len < self.len {
            self.keep(len);
        }
        self.slide(self.len);
    }

    /// Drops all KV.
    pub fn clear(&mut self) {
        self.keep(0);
        if self.lineage.is_some() {
            self.set_lineage(!self.store.shares_prefixes);
        }
    }

    pub(super) fn set_lineage(&mut self, is_own: bool) {
        self.lineage = is_own.then(|| self.store.change(Ledger::next_number));
        self.chains.clear();
    }

    fn keep(&mut self, len: usize) {
        self.change(|cache, ledger| {
            ledger.release(cache.spare.drain(..));
            ledger.release(cache.moves.drain(..).map(|(from, _)| from));
            for table in &mut cache.tables {
                if len == 0 {
                    table.skipped = 0;
                }
                ledger.release(
                    table
                        .pages
                        .drain(len.div_ceil(PAGE_TOKENS) - table.skipped..),
                );
            }
            cache.len = len;
        });
        self.published = self.published.min(len / PAGE_TOKENS);
        self.merged = self.merged.min(self.published);
    }
}

impl Drop for KvCache {
    fn drop(&mut self) {
        self.clear();
        self.store
            .change(|ledger| ledger.holdings.remove(&self.holder));
    }
}
