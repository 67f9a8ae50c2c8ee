//! The pages of one memory, the device's or the host's: how many hold each, and which can be found
//! by their content.
//!
//! A page is held, cached or free. A cached page has no holder but still has its content, so it can
//! be found again until it is taken for something else.

use std::collections::{BTreeMap, HashMap};

use actorlm_backends::PageId;

/// A hash of a history up to the end of one of its pages.
pub(crate) type Chain = [u8; 16];

/// What a full page holds: the KV of one layer group, for the last tokens of a chain.
pub(super) type Key = (Chain, u16);

#[derive(Default)]
struct Page {
    holders: u32,
    key: Option<Key>,
    /// When its last holder let go.
    released: u64,
}

#[derive(Default)]
pub(super) struct Tier {
    first: u32,
    pub total: usize,
    /// Past this many cached pages, they are reused before memory that was never touched.
    max_cached: usize,
    /// Only those that have ever been taken.
    pages: Vec<Page>,
    free: Vec<PageId>,
    /// Longest unused first.
    cached: BTreeMap<u64, PageId>,
    index: HashMap<Key, PageId>,
    pub releases: u64,
}

impl Tier {
    pub fn new(first: usize, total: usize, max_cached: usize) -> Self {
        Self {
            first: first as u32,
            total,
            max_cached,
            ..Self::default()
        }
    }

    pub fn contains(&self, id: PageId) -> bool {
        id.0.checked_sub(self.first)
            .is_some_and(|index| (index as usize) < self.total)
    }

    fn page(&self, id: PageId) -> &Page {
        &self.pages[(id.0 - self.first) as usize]
    }

    fn page_mut(&mut self, id: PageId) -> &mut Page {
        &mut self.pages[(id.0 - self.first) as usize]
    }

    pub fn held(&self) -> usize {
        self.pages.len() - self.free.len() - self.cached.len()
    }

    pub fn cached(&self) -> usize {
        self.cached.len()
    }

    pub fn available(&self) -> usize {
        self.total - self.held()
    }

    pub fn holders(&self, id: PageId) -> u32 {
        self.page(id).holders
    }

    pub fn key(&self, id: PageId) -> Option<Key> {
        self.page(id).key
    }

    pub fn find(&self, key: &Key) -> Option<PageId> {
        self.index.get(key).copied()
    }

    /// Holds a page whose content means nothing. One must be available.
    pub fn take(&mut self) -> PageId {
        let id = if let Some(id) = self.free.pop() {
            id
        } else if self.pages.len() < self.total && self.cached.len() <= self.max_cached {
            self.pages.push(Page::default());
            PageId(self.first + self.pages.len() as u32 - 1)
        } else {
            let (_, id) = self.cached.pop_first().expect("a page is available");
            self.withdraw(id);
            id
        };
        self.page_mut(id).holders = 1;
        id
    }

    /// Adds a holder to a page that is held or cached.
    pub fn hold(&mut self, id: PageId) {
        let page = self.page_mut(id);
        page.holders += 1;
        if let (1, released) = (page.holders, page.released) {
            self.cached.remove(&released);
        }
    }

    pub fn release(&mut self, id: PageId) {
        self.releases += 1;
        let now = self.releases;
        let page = self.page_mut(id);
        page.holders = page.holders - 1;
        page.released = now;
        match (page.holders, page.key) {
            (0, Some(_)) => drop(self.cached.insert(now, id)),
            (0, None) => self.free.push(id),
            _ => {}
        }
    }

    /// Lets a held page be found, unless another has the same content. Returns the one that can be.
    pub fn publish(&mut self, id: PageId, key: Key) -> PageId {
        let found = *self.index.entry(key).or_insert(id);
        self.page_mut(found).key = Some(key);
        found
    }

    /// Stops a held page from being found.
    pub fn withdraw(&mut self, id: PageId) {
        if let Some(key) = self.page_mut(id).key.take() {
            self.index.remove(&key);
        }
    }

    /// Compares the books with `counted`, which names a page once for each table that has it.
    pub fn audit(&self, counted: impl Iterator<Item = PageId>, mut report: impl FnMut(String)) {
        // For each page: the tables that have it, and the times that it is listed as free or cached.
        let mut tally: HashMap<PageId, (u32, u32)> = HashMap::new();
        counted.for_each(|id| tally.entry(id).or_default().0 += 1);
        let listed = self.free.iter().chain(self.cached.values());
        listed.for_each(|&id| tally.entry(id).or_default().1 += 1);
        for (id, page) in (self.first..).map(PageId).zip(&self.pages) {
            let (tables, listings) = tally.remove(&id).unwrap_or_default();
            if tables != page.holders || listings != u32::from(tables == 0) {
                report(format!(
                    "page {} counts {} holders, is in {tables} tables and is listed as unused {listings} times",
                    id.0, page.holders
                ));
            }
            if page.key.is_some_and(|key| self.find(&key) != Some(id)) {
                report(format!(
                    "page {} is not in the index under its own key",
                    id.0
                ));
            }
        }
        for id in tally.keys() {
            report(format!("page {} is in use but was never taken", id.0));
        }
    }
}
