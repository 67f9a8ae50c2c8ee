//! How caches come to hold the same pages: by forking, and by finding pages through their content.
//!
//! KV is a function of the tokens before it, so a full page is named by a hash of those.

use actorlm_backends::{PAGE_TOKENS, PageId};

use super::{Chain, KvCache, Ledger};

impl Ledger {
    /// The page with this content, on the device if it is there.
    fn find(&self, chain: Chain, group: usize) -> Option<PageId> {
        self.tiers
            .iter()
            .find_map(|tier| tier.find(&(chain, group as u16)))
    }
}

impl KvCache {
    /// A second cache with the same pages. Whichever writes to a shared page first copies it.
    pub fn fork(&self) -> Self {
        let mut fork = Self::new(self.store.clone());
        fork.chains = self.chains.clone();
        fork.lineage = self.lineage;
        fork.published = self.published;
        fork.merged = self.merged;
        fork.change(|fork, ledger| {
            fork.tables = self.tables.clone();
            fork.len = self.len;
            for &page in fork.tables.iter().flat_map(|table| &table.pages) {
                ledger.of(page).hold(page);
            }
        });
        fork
    }

    /// Hashes the full pages of `tokens`, unless nobody could look for them.
    fn learn(&mut self, tokens: &[u32]) {
        if self.lineage.is_some() && self.tables.iter().all(|table| table.sight.0.is_none()) {
            return;
        }
        let root = u128::from(self.lineage.unwrap_or(0)).to_le_bytes();
        for page in tokens
            .as_chunks::<PAGE_TOKENS>()
            .0
            .iter()
            .skip(self.chains.len())
        {
            let mut hasher = blake3::Hasher::new_keyed(&self.store.secret);
            hasher.update(self.chains.last().unwrap_or(&root));
            hasher.update(page.map(u32::to_le_bytes).as_flattened());
            let mut chain = Chain::default();
            hasher.finalize_xof().fill(&mut chain);
            self.chains.push(chain);
        }
    }

    /// Offers others the pages that `computed` fills. Later steps may be in flight.
    pub fn publish(&mut self, computed: &[u32]) {
        self.learn(computed);
        let full = self.chains.len().min(computed.len() / PAGE_TOKENS);
        if self.published < full {
            self.change(|cache, ledger| cache.offer(cache.published..full, false, ledger));
        }
    }

    /// With no step in flight: gives up spare pages, and those of which another has a twin.
    pub fn settle(&mut self) {
        self.change(|cache, ledger| {
            ledger.release(cache.spare.drain(..));
            cache.merge_from(cache.merged, ledger);
        });
    }

    pub(super) fn merge_from(&mut self, first: usize, ledger: &mut Ledger) {
        self.merged = self.chains.len().min(self.len / PAGE_TOKENS);
        self.offer(first..self.merged, true, ledger);
    }

    fn offer(&mut self, indices: std::ops::Range<usize>, merges: bool, ledger: &mut Ledger) {
        for (group, table) in self.tables.iter_mut().enumerate() {
            for (index, page) in table
                .indexed_from(indices.start)
                .take_while(|(index, _)| *index < indices.end)
            {
                let tier = ledger.of(*page);
                let twin = tier.publish(*page, (self.chains[index], group as u16));
                if merges && twin != *page {
                    tier.hold(twin);
                    tier.release(std::mem::replace(page, twin));
                }
            }
        }
        self.published = indices.end;
    }

    /// Makes the windows around `position` the last of the unheld pages to be taken for something else.
    pub fn refresh_windows(&mut self, position: usize) {
        // A turn that is rendered again parts from the history a little before its reply.
        const MARGIN: usize = 2 * PAGE_TOKENS;
        let end = self.chains.len().min(position.div_ceil(PAGE_TOKENS));
        self.store.change(|ledger| {
            for (group, table) in self.tables.iter().enumerate() {
                let kept = table.sight.kept_pages();
                for index in kept + table.sight.skippable_pages(position.saturating_sub(MARGIN))
                    ..end.min(kept + table.skipped)
                {
                    if let Some(page) = ledger.find(self.chains[index], group) {
                        ledger.of(page).hold(page);
                        ledger.of(page).release(page);
                    }
                }
            }
        });
    }

    /// Drops all KV after a failure, and stops others from finding what may have caused it.
    pub fn discard(&mut self) {
        self.change(|cache, ledger| {
            for &page in cache.tables.iter().flat_map(|table| &table.pages) {
                ledger.of(page).withdraw(page);
            }
        });
        self.clear();
    }

    /// Takes the pages that others have computed for `tokens`. Returns how many positions that gains.
    pub fn adopt(&mut self, tokens: &[u32]) -> usize {
        self.learn(tokens);
        let before = self.len;
        let own = self.len / PAGE_TOKENS;
        if self.chains.len() <= own {
            return 0;
        }
        self.change(|cache, ledger| {
            let Some(end) = cache.furthest_start(ledger) else {
                return;
            };
            for (group, table) in cache.tables.iter_mut().enumerate() {
                let page = |index: usize| match index < own {
                    true => table.span().page_of(index * PAGE_TOKENS),
                    false => ledger
                        .find(cache.chains[index], group)
                        .expect("it was found just now"),
                };
                let pages: Vec<_> = table
                    .sight
                    .live_pages(end * PAGE_TOKENS)
                    .map(page)
                    .collect();
                pages.iter().for_each(|&page| ledger.of(page).hold(page));
                ledger.release(std::mem::replace(&mut table.pages, pages).into_iter());
                table.skipped = table.sight.skippable_pages(end * PAGE_TOKENS);
            }
            cache.len = end * PAGE_TOKENS;
        });
        self.len - before
    }

    /// The furthest page boundary past its own KV at which every group's window can be had.
    fn furthest_start(&self, ledger: &Ledger) -> Option<usize> {
        // For each group, where the latest unbroken run of pages begins.
        let mut runs: Vec<_> = self
            .tables
            .iter()
            .map(|table| table.sight.kept_pages() + table.skipped)
            .collect();
        let mut furthest = None;
        for (end, chain) in self.ahead() {
            let mut is_whole = true;
            for (group, (table, run)) in self.tables.iter().zip(&mut runs).enumerate() {
                if ledger.find(chain, group).is_none() {
                    if table.sight.0.is_none() || end / PAGE_TOKENS <= table.sight.kept_pages() {
                        return furthest;
                    }
                    *run = end / PAGE_TOKENS;
                }
                is_whole &= *run <= table.sight.kept_pages() + table.sight.skippable_pages(end);
            }
            if is_whole {
                furthest = Some(end / PAGE_TOKENS);
            }
        }
        furthest
    }

    /// The hashed pages that it has yet to fill, each with the position at which it ends.
    pub fn ahead(&self) -> impl Iterator<Item = (usize, Chain)> {
        let ends = (1..).map(|count| count * PAGE_TOKENS);
        ends.zip(self.chains.iter().copied())
            .skip(self.len / PAGE_TOKENS)
    }
}
