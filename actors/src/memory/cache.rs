//! A session's page tables. It knows which positions have KV, and of their tokens only hashes.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use actorlm_backends::{AttentionWindow, Capacity, KvWindow, PAGE_TOKENS, PageId, PageTable};
use parking_lot::Mutex;

use super::pool::Stream;
use super::state::Recurrence;
use super::{PageHash, PagePool, PoolState, Tier};
use crate::{Activity, Tenant};

/// Sessions find each other's pages in the prefix cache only if their tenants and their salts are equal. By default it is all zeros.
pub type CacheSalt = [u8; 16];

/// How many pages a history takes.
#[derive(Clone)]
pub(crate) struct Footprint {
    pub(super) windows: Arc<[AttentionWindow]>,
    /// The pages of one recurrent state.
    pub(super) state_pages: usize,
    /// The most positions that one step computes for a session.
    chunk: usize,
}

impl Footprint {
    pub fn new(capacity: &Capacity) -> Self {
        Self {
            windows: capacity.kv.windows.as_slice().into(),
            state_pages: capacity.kv.state_pages,
            chunk: capacity.workspaces[0].prefill_tokens,
        }
    }

    /// The most pages that one table needs for a step.
    pub(super) fn table_pages(&self, window: AttentionWindow) -> usize {
        let sliding = |sizes: KvWindow| {
            window.sink_pages() + (sizes.recent + self.chunk).div_ceil(PAGE_TOKENS) + 1
        };
        window.sliding().map_or(usize::MAX, sliding)
    }

    pub fn has_state(&self) -> bool {
        self.state_pages > 0
    }

    /// The most pages needed on the way to `len` computed positions. A step may read one state and write another.
    pub fn pages(&self, len: usize) -> usize {
        let tables = self
            .windows
            .iter()
            .map(|&window| self.table_pages(window).min(len.div_ceil(PAGE_TOKENS)));
        tables.sum::<usize>() + 2 * self.state_pages
    }

    /// The pages that are needed to go on from `len` computed positions.
    pub fn live_pages(&self, len: usize) -> usize {
        let tables = self
            .windows
            .iter()
            .map(|window| window.live_pages(len).count());
        tables.sum::<usize>() + self.state_pages
    }
}

/// What a cache holds and where it is, for others to read while a ticket has it.
#[derive(Default)]
pub(crate) struct CacheGauge {
    tokens: AtomicUsize,
    /// One for each [`Tier`].
    pages: [AtomicUsize; 2],
    /// The most pages on the device since the latest operation began.
    peak: AtomicUsize,
    pub activity: Mutex<Activity>,
}

impl CacheGauge {
    pub fn tokens(&self) -> usize {
        self.tokens.load(Ordering::Relaxed)
    }

    pub fn peak(&self) -> usize {
        self.peak.load(Ordering::Relaxed)
    }

    pub fn reset_peak(&self) {
        self.peak.store(self.pages(Tier::Device), Ordering::Relaxed);
    }

    pub fn pages(&self, tier: Tier) -> usize {
        self.pages[tier as usize].load(Ordering::Relaxed)
    }
}

/// One session's KV: a reference to each of its pages, which are released when it is dropped.
pub(crate) struct KvCache {
    pub(super) pool: Arc<PagePool>,
    /// Names this cache in the pool.
    pub(super) holder: u64,
    /// One for each layer group.
    pub(super) tables: Vec<Table>,
    pub(super) recurrence: Recurrence,
    /// Allocated at admission, for positions that are yet to be computed.
    pub(super) spare: Vec<PageId>,
    /// Copies that must end before the tables are used. Their sources are held until then.
    pub(super) moves: Vec<(PageId, PageId)>,
    /// Positions that are computed, or will be when the steps in flight end.
    pub(super) len: usize,
    /// One for each page of the history, as far as it has been hashed.
    pub(super) page_hashes: Vec<PageHash>,
    /// How many pages from the start have been inserted into the prefix cache.
    pub(super) inserted_pages: usize,
    /// How many of those have been swapped for any equal page that was there first.
    pub(super) deduplicated_pages: usize,
    /// Mixed into the page hashes if prefix sharing is off or the KV was imported, so that only this
    /// cache and its forks can find its pages.
    pub(super) private_salt: Option<u64>,
    /// Stands for the tenant and the session's own salt, and is mixed in too.
    pub(super) salt: CacheSalt,
    pub(super) tenant: Arc<Tenant>,
    pub gauge: Arc<CacheGauge>,
}

/// One layer group's pages, in the form of a [`PageTable`].
#[derive(Clone)]
pub(super) struct Table {
    pub window: AttentionWindow,
    pub skipped: usize,
    pub pages: Vec<PageId>,
}

impl Table {
    pub fn view(&self) -> PageTable<'_> {
        PageTable {
            sink_pages: self.window.sink_pages(),
            skipped: self.skipped,
            pages: &self.pages,
        }
    }

    pub fn lacking(&self, len: usize) -> usize {
        len.div_ceil(PAGE_TOKENS)
            .saturating_sub(self.skipped + self.pages.len())
    }

    /// Each page with its index in the whole history.
    pub fn indexed(&mut self) -> impl Iterator<Item = (usize, &mut PageId)> {
        let sink_pages = self.window.sink_pages();
        (0..sink_pages)
            .chain(sink_pages + self.skipped..)
            .zip(&mut self.pages)
    }

    /// The pages from index `first` on, each with its index.
    pub fn indexed_from(&mut self, first: usize) -> impl Iterator<Item = (usize, &mut PageId)> {
        let sink_pages = self.window.sink_pages();
        let before = first.min(sink_pages) + first.saturating_sub(sink_pages + self.skipped);
        self.indexed().skip(before)
    }
}

impl KvCache {
    pub fn new(page_pool: Arc<PagePool>, tenant: Arc<Tenant>, session_salt: CacheSalt) -> Self {
        let mut hasher = blake3::Hasher::new_keyed(&page_pool.secret);
        hasher.update(&tenant.id.to_le_bytes());
        hasher.update(&tenant.erasures.get().to_le_bytes());
        hasher.update(&session_salt);
        let mut salt = CacheSalt::default();
        hasher.finalize_xof().fill(&mut salt);

        let table = |&window| Table {
            window,
            skipped: 0,
            pages: Vec::new(),
        };
        let holder = page_pool.update(|pool| {
            let holder = pool.next_number();
            pool.holdings.insert(holder, Vec::new());
            holder
        });
        Self {
            tables: page_pool.footprint.windows.iter().map(table).collect(),
            private_salt: (!page_pool.shares_prefixes).then_some(holder),
            pool: page_pool,
            holder,
            spare: Vec::new(),
            recurrence: Recurrence::default(),
            moves: Vec::new(),
            len: 0,
            page_hashes: Vec::new(),
            inserted_pages: 0,
            deduplicated_pages: 0,
            salt,
            tenant,
            gauge: Arc::default(),
        }
    }

    /// Changes the page tables and the pool together, under the pool's lock, and then updates the gauge.
    pub(super) fn update<T>(&mut self, change: impl FnOnce(&mut Self, &mut PoolState) -> T) -> T {
        self.pool.clone().update(|pool| {
            let held_before = pool.allocators.each_ref().map(|allocator| allocator.held());
            let result = change(self, pool);
            // No page is shared between tenants, so any change in the pool's counts is this one's.
            for (tier, before) in held_before
                .into_iter()
                .enumerate()
                .filter(|_| self.pool.charges_tenants)
            {
                let growth = pool.allocators[tier].held().wrapping_sub(before);
                self.tenant.pages[tier].fetch_add(growth, Ordering::Relaxed);
            }

            let tabled = self.tables.iter().flat_map(|table| &table.pages);
            let held = tabled
                .chain(&self.spare)
                .chain(self.recurrence.pages())
                .chain(self.moves.iter().map(|(from, _)| from));
            let mut counts = [0; 2];
            for &page in held.clone() {
                counts[pool.tier_of(page) as usize] += 1;
            }
            let copy = pool.holdings.entry(self.holder).or_default();
            copy.clear();
            copy.extend(held);
            for (gauge, count) in self.gauge.pages.iter().zip(counts) {
                gauge.store(count, Ordering::Relaxed);
            }
            self.gauge
                .peak
                .fetch_max(counts[Tier::Device as usize], Ordering::Relaxed);
            self.gauge.tokens.store(self.len, Ordering::Relaxed);
            result
        })
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn page_tables(&self) -> Vec<PageTable<'_>> {
        self.tables.iter().map(Table::view).collect()
    }

    /// Makes room for `count` more positions and counts them as computed, unless the pool has too few pages.
    pub fn grow(&mut self, count: usize) -> bool {
        if !self.make_state_writable() {
            return false;
        }
        let len = self.len + count;
        let lacking: usize = self.tables.iter().map(|table| table.lacking(len)).sum();
        if let more @ 1.. = lacking.saturating_sub(self.spare.len()) {
            let taken = self.update(|cache, pool| {
                pool.ensure(Tier::Device, more)?;
                cache.take_spare(more, pool);
                Ok::<_, usize>(())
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

    /// Rolls back the positions from `len` on, which the latest step computed for a draft that was rejected.
    pub fn shrink(&mut self, len: usize) {
        assert!(
            self.recurrence.current.stored <= len,
            "a draft is never settled"
        );
        if len.div_ceil(PAGE_TOKENS) < self.len.div_ceil(PAGE_TOKENS) {
            self.keep(len);
        }
        self.len = len;
        self.gauge.tokens.store(len, Ordering::Relaxed);
    }

    pub(super) fn take_spare(&mut self, count: usize, pool: &mut PoolState) {
        self.spare
            .extend((0..count).map(|_| pool.allocator(Tier::Device).allocate()));
    }

    /// Releases the sliding layers' pages that no query from `position` on will read. They stay in the
    /// prefix cache until they are evicted.
    pub fn slide(&mut self, position: usize) {
        let behind = |table: &Table| {
            table
                .window
                .skippable_pages(position)
                .saturating_sub(table.skipped)
        };
        if self.tables.iter().any(|table| behind(table) > 0) {
            self.update(|cache, pool| {
                for table in cache.tables.iter_mut().filter(|table| behind(table) > 0) {
                    let sink_pages = table.window.sink_pages();
                    let count = behind(table);
                    pool.release(table.pages.drain(sink_pages..sink_pages + count));
                    table.skipped += count;
                }
            });
        }
    }

    /// Drops the KV past the first `len` tokens. If a sliding layer has released the window before that position, or the recurrent
    /// state is past it, it goes back to the latest one that the prefix cache has whole, and the rest is computed again.
    pub fn truncate(&mut self, len: usize) {
        self.page_hashes.truncate(len / PAGE_TOKENS);
        if len == 0 && self.len > 0 {
            self.clear();
        } else if len < self.recurrence.current.stored
            || self
                .tables
                .iter()
                .any(|table| table.skipped > table.window.skippable_pages(len))
        {
            self.keep(0);
            self.match_prefix(&[], &[]);
        } else if len < self.len {
            self.keep(len);
        }
        self.slide(self.len);
    }

    /// Drops all KV.
    pub fn clear(&mut self) {
        self.keep(0);
        if self.private_salt.is_some() {
            self.set_private_salt(!self.pool.shares_prefixes);
        }
    }

    pub(super) fn set_private_salt(&mut self, is_own: bool) {
        self.private_salt = is_own.then(|| self.pool.update(PoolState::next_number));
        self.page_hashes.clear();
    }

    fn keep(&mut self, len: usize) {
        self.update(|cache, pool| {
            pool.release(cache.spare.drain(..));
            pool.release(cache.moves.drain(..).map(|(from, _)| from));
            if len == 0 {
                cache.recurrence.release(pool);
            }
            for table in &mut cache.tables {
                if len == 0 {
                    table.skipped = 0;
                }
                pool.release(
                    table
                        .pages
                        .drain(len.div_ceil(PAGE_TOKENS) - table.skipped..),
                );
            }
            cache.len = len;
        });
        self.inserted_pages = self.inserted_pages.min(len / PAGE_TOKENS);
        self.deduplicated_pages = self.deduplicated_pages.min(self.inserted_pages);
    }
}

impl Drop for KvCache {
    fn drop(&mut self) {
        self.clear();
        self.pool.update(|pool| pool.holdings.remove(&self.holder));
    }
}

/// What a session holds on the device, and lends to a ticket: its KV cache, and perhaps a stream.
pub(crate) struct DeviceLease {
    /// This is declared first, so that the stream never outlives its cache.
    pub stream: Option<Stream>,
    pub cache: KvCache,
}

impl DeviceLease {
    /// Takes a stream if it has none and `headroom` more would still be free. Returns whether it has one.
    pub fn take_stream(&mut self, headroom: usize) -> bool {
        if self.stream.is_none() {
            self.stream = self.cache.pool.allocate_stream(self.cache.holder, headroom);
        }
        self.stream.is_some()
    }
}
