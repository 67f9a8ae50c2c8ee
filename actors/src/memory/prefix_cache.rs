//! The prefix cache, and forks: how sessions come to share pages.
//!
//! A token's KV is a function of the tokens up to it. So a full page is named by a hash of its own tokens
//! and of the hash before it, and equal hashes mean equal prefixes:
//!
//! ```text
//! tokens   |  0..16  | 16..32  | 32..48  | 48..53
//! hashes     h0 ────►  h1 ────►  h2        (not full, so only forks share it)
//! index      (h0, group) → page   (h1, group) → page   ...
//! ```
//!
//! All images have the same placeholder token, so the hash of a page also covers those of the images in it.
//!
//! [`KvCache::match_prefix`] looks a prompt's hashes up when its ticket is admitted, and
//! [`KvCache::insert_prefix`] adds pages after each step. `eviction.rs` evicts them.

use actorlm_backends::{PAGE_TOKENS, PageId};

use super::{KvCache, PageHash, PoolState};
use crate::images::{ImageSpan, spans_within};

impl PoolState {
    /// The page with this content, on the device if it is there.
    pub(super) fn find(&self, hash: PageHash, group: usize) -> Option<PageId> {
        self.allocators
            .iter()
            .find_map(|allocator| allocator.find(&(hash, group as u32)))
    }
}

impl KvCache {
    /// A second cache with the same pages. Whichever writes to a shared page first copies it.
    pub fn fork(&mut self) -> Self {
        let mut fork = Self::new(self.pool.clone(), self.tenant.clone(), self.salt);
        fork.salt = self.salt;
        fork.page_hashes = self.page_hashes.clone();
        fork.private_salt = self.private_salt;
        fork.inserted_pages = self.inserted_pages;
        fork.deduplicated_pages = self.deduplicated_pages;
        fork.update(|fork, pool| {
            fork.tables = self.tables.clone();
            fork.len = self.len;
            fork.recurrence = self.recurrence.share();
            pool.retain(
                fork.tables
                    .iter()
                    .flat_map(|table| &table.pages)
                    .chain(fork.recurrence.pages()),
            );
        });
        fork
    }

    /// What comes before the hash of the first page. Only caches that have the same can share anything.
    pub fn root_hash(&self) -> PageHash {
        (u128::from_le_bytes(self.salt) ^ u128::from(self.private_salt.unwrap_or(0))).to_le_bytes()
    }

    /// Hashes the full pages of `tokens`. A private cache needs hashes only to find its own sliding windows and checkpoints again.
    fn hash_pages(&mut self, tokens: &[u32], images: &[ImageSpan]) {
        if self.private_salt.is_some()
            && self.state_pages() == 0
            && self
                .tables
                .iter()
                .all(|table| table.window.sliding().is_none())
        {
            return;
        }
        let root = self.root_hash();
        for page in tokens
            .as_chunks::<PAGE_TOKENS>()
            .0
            .iter()
            .skip(self.page_hashes.len())
        {
            let mut hasher = blake3::Hasher::new_keyed(&self.pool.secret);
            hasher.update(self.page_hashes.last().unwrap_or(&root));
            hasher.update(page.map(u32::to_le_bytes).as_flattened());
            let start = self.page_hashes.len() * PAGE_TOKENS;
            for span in spans_within(images, start..start + PAGE_TOKENS) {
                hasher.update(span.image.hash());
                hasher.update(
                    [span.positions.start, span.positions.end, span.first_row]
                        .map(usize::to_le_bytes)
                        .as_flattened(),
                );
            }
            let mut hash = PageHash::default();
            hasher.finalize_xof().fill(&mut hash);
            self.page_hashes.push(hash);
        }
    }

    /// Inserts the pages that `computed` fills into the prefix cache. Later steps may be in flight.
    pub fn insert_prefix(&mut self, computed: &[u32], images: &[ImageSpan]) {
        self.hash_pages(computed, images);
        let full = self.page_hashes.len().min(computed.len() / PAGE_TOKENS);
        if self.inserted_pages < full {
            self.update(|cache, pool| cache.insert_pages(cache.inserted_pages..full, false, pool));
        }
    }

    /// Releases spare pages, and swaps each page for an equal one that was in the prefix cache first. No step may be in flight.
    pub fn deduplicate(&mut self) {
        self.update(|cache, pool| {
            pool.release(cache.spare.drain(..));
            pool.release(cache.recurrence.next_pages.drain(..));
            cache.deduplicate_from(cache.deduplicated_pages, pool);
        });
    }

    pub(super) fn deduplicate_from(&mut self, first: usize, pool: &mut PoolState) {
        self.deduplicated_pages = self.page_hashes.len().min(self.len / PAGE_TOKENS);
        self.insert_pages(first..self.deduplicated_pages, true, pool);
    }

    fn insert_pages(
        &mut self,
        indices: std::ops::Range<usize>,
        deduplicates: bool,
        pool: &mut PoolState,
    ) {
        for (group, table) in self.tables.iter_mut().enumerate() {
            for (index, page) in table
                .indexed_from(indices.start)
                .take_while(|(index, _)| *index < indices.end)
            {
                let allocator = pool.allocator_of(*page);
                let duplicate =
                    allocator.insert(*page, (self.page_hashes[index], group as u32), &self.tenant);
                if deduplicates && duplicate != *page {
                    allocator.retain(duplicate);
                    allocator.release(std::mem::replace(page, duplicate));
                }
            }
        }
        self.inserted_pages = indices.end;
    }

    /// Marks the released sliding-window pages around `position`, and the checkpoint there, as recently used, so that they are evicted last.
    pub fn refresh_windows(&mut self, position: usize) {
        // When a chat turn is rendered again, it differs from the history a little before its reply.
        const MARGIN: usize = 2 * PAGE_TOKENS;
        let end = self.page_hashes.len().min(position.div_ceil(PAGE_TOKENS));
        self.pool.update(|pool| {
            self.refresh_checkpoint(pool);
            for (group, table) in self.tables.iter().enumerate() {
                let sink_pages = table.window.sink_pages();
                for index in sink_pages
                    + table
                        .window
                        .skippable_pages(position.saturating_sub(MARGIN))
                    ..end.min(sink_pages + table.skipped)
                {
                    if let Some(page) = pool.find(self.page_hashes[index], group) {
                        pool.allocator_of(page).retain(page);
                        pool.allocator_of(page).release(page);
                    }
                }
            }
        });
    }

    /// Drops all KV after a failure, and takes it out of the prefix cache, as it may have caused the failure.
    pub fn discard(&mut self) {
        self.update(|cache, pool| {
            for &page in cache.tables.iter().flat_map(|table| &table.pages) {
                pool.allocator_of(page).remove_from_index(page);
            }
            cache.remove_checkpoints(pool);
        });
        self.clear();
    }

    /// Takes the pages of the longest prefix of `tokens` that the prefix cache has, with a checkpoint at its end if the model has a recurrent state. Returns how many positions that gains.
    pub fn match_prefix(&mut self, tokens: &[u32], images: &[ImageSpan]) -> usize {
        self.hash_pages(tokens, images);
        let before = self.len;
        self.recurrence.cached_kv_len = 0;
        let own = self.len / PAGE_TOKENS;
        if self.page_hashes.len() <= own {
            return 0;
        }
        self.update(|cache, pool| {
            let matches = cache.kv_matches(pool);
            cache.recurrence.cached_kv_len = matches.last().map_or(0, |end| end * PAGE_TOKENS);
            let with_checkpoint =
                |&end: &usize| Some((end, cache.find_checkpoint(end * PAGE_TOKENS, pool)?));
            let Some((end, checkpoint)) = matches.iter().rev().find_map(with_checkpoint) else {
                return;
            };
            pool.retain(&checkpoint.pages);
            cache.recurrence.restore(checkpoint, pool);
            for (group, table) in cache.tables.iter_mut().enumerate() {
                let page = |index: usize| match index < own {
                    true => table.view().page_of(index * PAGE_TOKENS),
                    false => pool
                        .find(cache.page_hashes[index], group)
                        .expect("it was found just now"),
                };
                let pages: Vec<_> = table
                    .window
                    .live_pages(end * PAGE_TOKENS)
                    .map(page)
                    .collect();
                pool.retain(&pages);
                pool.release(std::mem::replace(&mut table.pages, pages).into_iter());
                table.skipped = table.window.skippable_pages(end * PAGE_TOKENS);
            }
            cache.len = end * PAGE_TOKENS;
        });
        self.len - before
    }

    /// The lengths in pages of the prefixes, past the cache's own KV, for which every layer group has the pages of its window.
    fn kv_matches(&self, pool: &PoolState) -> Vec<usize> {
        // For each group, where the latest unbroken run of pages begins.
        let mut runs: Vec<_> = self
            .tables
            .iter()
            .map(|table| table.window.sink_pages() + table.skipped)
            .collect();
        let mut matches = Vec::new();
        for (end, hash) in self.missing_pages() {
            let mut is_whole = true;
            for (group, (table, run)) in self.tables.iter().zip(&mut runs).enumerate() {
                if pool.find(hash, group).is_none() {
                    if table.window.sliding().is_none()
                        || end / PAGE_TOKENS <= table.window.sink_pages()
                    {
                        return matches;
                    }
                    *run = end / PAGE_TOKENS;
                }
                is_whole &= *run <= table.window.sink_pages() + table.window.skippable_pages(end);
            }
            if is_whole {
                matches.push(end / PAGE_TOKENS);
            }
        }
        matches
    }

    /// The hash of each full page that the cache has yet to compute, with the position at which the page ends.
    pub fn missing_pages(&self) -> impl Iterator<Item = (usize, PageHash)> {
        let ends = (1..).map(|count| count * PAGE_TOKENS);
        ends.zip(self.page_hashes.iter().copied())
            .skip(self.len / PAGE_TOKENS)
    }
}
