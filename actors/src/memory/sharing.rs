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
        (fork.chains, fork.private) = (self.chains.clone(), self.private);
        (fork.published, fork.merged) = (self.published, self.merged);
        fork.change(|fork, ledger| {
            (fork.tables, fork.len) = (self.tables.clone(), self.len);
            for &page in fork.tables.iter().flat_map(|table| &table.pages) {
                ledger.of(page).hold(page);
            }
        });
        fork
    }

    /// Hashes the full pages of `tokens`, unless this cache shares nothing.
    fn learn(&mut self, tokens: &[u32]) {
        let Some(secret) = self.store.secret.filter(|_| !self.private) else {
            return;
        };
        for page in tokens
            .as_chunks::<PAGE_TOKENS>()
            .0
            .iter()
            .skip(self.chains.len())
        {
            let mut hasher = blake3::Hasher::new_keyed(&secret);
            hasher.update(self.chains.last().unwrap_or(&Chain::default()));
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
            for index in indices.start.max(table.first)..indices.end {
                let page = &mut table.pages[index - table.first];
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
        let (before, own) = (self.len, self.len / PAGE_TOKENS);
        if self.chains.len() <= own {
            return 0;
        }
        self.change(|cache, ledger| {
            let Some(end) = cache.furthest_start(ledger) else {
                return;
            };
            for (group, table) in cache.tables.iter_mut().enumerate() {
                let first = table.first_needed(end * PAGE_TOKENS);
                let found = |&chain| ledger.find(chain, group).expect("it was found just now");
                let found: Vec<_> = cache.chains[own.max(first)..end]
                    .iter()
                    .map(found)
                    .collect();
                found.iter().for_each(|&page| ledger.of(page).hold(page));
                ledger.release(table.pages.drain(own - table.first..));
                table.start_at(first, ledger);
                table.pages.extend(found);
            }
            cache.len = end * PAGE_TOKENS;
        });
        self.len - before
    }

    /// The furthest page boundary past its own KV at which every group's window can be had.
    fn furthest_start(&self, ledger: &Ledger) -> Option<usize> {
        // For each group, where the latest unbroken run of pages begins.
        let mut runs: Vec<_> = self.tables.iter().map(|table| table.first).collect();
        let mut furthest = None;
        for (end, chain) in self.ahead() {
            let mut is_whole = true;
            for (group, (table, run)) in self.tables.iter().zip(&mut runs).enumerate() {
                if ledger.find(chain, group).is_none() {
                    if table.window.is_none() {
                        return furthest;
                    }
                    *run = end / PAGE_TOKENS;
                }
                is_whole &= *run <= table.first_needed(end);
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
