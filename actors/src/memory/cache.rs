//! A session's page tables. It knows which positions have KV, and of their tokens only hashes.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use actorlm_backends::{Capacity, KvLayout, PAGE_TOKENS, PageId, PageSpan};
use parking_lot::Mutex;

use super::{Chain, Ledger, Place, Store};
use crate::Activity;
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

    /// The pages that are needed to go on from `len` computed positions.
    pub fn live_pages(&self, len: usize) -> usize {
        let live = |&window| len.div_ceil(PAGE_TOKENS) - first_needed(window, len);
        self.windows.iter().map(live).sum()
    }
}

/// The first page that a query at `position` reads.
fn first_needed(window: Option<usize>, position: usize) -> usize {
    KvLayout::first_visible(window, position) / PAGE_TOKENS
}

/// What a cache holds and where it is, for others to read while a ticket has it.
#[derive(Default)]
pub(crate) struct Gauge {
    tokens: AtomicUsize,
    /// One for each [`Place`].
    pages: [AtomicUsize; 2],
    pub activity: Mutex<Activity>,
}

impl Gauge {
    pub fn tokens(&self) -> usize {
        self.tokens.load(Ordering::Relaxed)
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
    /// Its KV came from outside, so no other history may rely on it.
    pub(super) private: bool,
    pub gauge: Arc<Gauge>,
}

#[derive(Clone)]
pub(super) struct Table {
    pub window: Option<usize>,
    pub first: usize,
    pub pages: Vec<PageId>,
}

impl Table {
    fn lacking(&self, len: usize) -> usize {
        len.div_ceil(PAGE_TOKENS)
            .saturating_sub(self.first + self.pages.len())
    }

    pub fn first_needed(&self, position: usize) -> usize {
        first_needed(self.window, position)
    }

    /// Lets go of the pages before index `first`.
    pub fn start_at(&mut self, first: usize, ledger: &mut Ledger) {
        let behind = first.saturating_sub(self.first);
        ledger.release(self.pages.drain(..behind.min(self.pages.len())));
        self.first += behind;
    }
}

impl KvCache {
    pub fn new(store: Arc<Store>) -> Self {
        let table = |&window| Table {
            window,
            first: 0,
            pages: Vec::new(),
        };
        let holder = store.change(|ledger| {
            ledger.caches_made += 1;
            ledger.holdings.insert(ledger.caches_made, Vec::new());
            ledger.caches_made
        });
        Self {
            tables: store.footprint.windows.iter().map(table).collect(),
            store,
            holder,
            spare: Vec::new(),
            moves: Vec::new(),
            len: 0,
            chains: Vec::new(),
            published: 0,
            merged: 0,
            private: false,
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
            self.gauge.tokens.store(self.len, Ordering::Relaxed);
            result
        })
    }

    pub fn len(&self) -> usize {
        self.len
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

    pub(super) fn take_spare(&mut self, count: usize, ledger: &mut Ledger) {
        self.spare
            .extend((0..count).map(|_| ledger.at(Place::Device).take()));
    }

    /// Lets go of the sliding layers' pages that no query from `position` on will read.
    pub fn slide(&mut self, position: usize) {
        if self
            .tables
            .iter()
            .any(|table| table.first < table.first_needed(position))
        {
            self.change(|cache, ledger| {
                for table in &mut cache.tables {
                    table.start_at(table.first_needed(position), ledger);
                }
            });
        }
    }

    /// Forgets all past the first `len` tokens. If their window is gone it keeps no KV, to be replayed.
    pub fn truncate(&mut self, len: usize) {
        self.chains.truncate(len / PAGE_TOKENS);
        if len < self.len {
            let has_windows = self
                .tables
                .iter()
                .all(|table| table.first <= table.first_needed(len));
            self.keep(if has_windows { len } else { 0 });
        }
    }

    /// Drops all KV.
    pub fn clear(&mut self) {
        self.keep(0);
    }

    fn keep(&mut self, len: usize) {
        self.change(|cache, ledger| {
            ledger.release(cache.spare.drain(..));
            ledger.release(cache.moves.drain(..).map(|(from, _)| from));
            for table in &mut cache.tables {
                if len == 0 {
                    table.first = 0;
                }
                ledger.release(table.pages.drain(len.div_ceil(PAGE_TOKENS) - table.first..));
            }
            cache.len = len;
        });
        self.published = self.published.min(len / PAGE_TOKENS);
        self.merged = self.merged.min(self.published);
        self.private &= len > 0;
    }
}

impl Drop for KvCache {
    fn drop(&mut self) {
        self.clear();
        self.store
            .change(|ledger| ledger.holdings.remove(&self.holder));
    }
}
