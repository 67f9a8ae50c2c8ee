//! The page allocator of one tier, the device or the host: reference counts, the free list, and the
//! prefix cache's index.
//!
//! A page is in use, cached or free. A cached page has no references but still has its content, so the
//! prefix cache can find it until it is evicted.

use std::collections::HashMap;
use std::sync::Arc;

use actorlm_backends::PageId;

use super::eviction::{CachedPages, Release};
use crate::Tenant;

/// A hash of a history up to the end of one of its pages.
pub(crate) type PageHash = [u8; 16];

/// What a full page holds: the KV of one layer group, for the last tokens of the hashed history.
pub(super) type Key = (PageHash, u32);

#[derive(Default)]
struct Page {
    ref_count: u32,
    key: Option<Key>,
    /// Whose it is, while it has a key.
    tenant: Option<Arc<Tenant>>,
    released: Release,
}

#[derive(Default)]
pub(super) struct PageAllocator {
    first: u32,
    pub total: usize,
    /// Above this many cached pages, one of them is evicted before any new memory is touched.
    max_cached: usize,
    /// Only the pages that have ever been allocated.
    pages: Vec<Page>,
    free: Vec<PageId>,
    cached: CachedPages,
    index: HashMap<Key, PageId>,
    pub releases: u64,
}

impl PageAllocator {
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

    pub fn ref_count(&self, id: PageId) -> u32 {
        self.page(id).ref_count
    }

    pub fn key(&self, id: PageId) -> Option<Key> {
        self.page(id).key
    }

    pub fn find(&self, key: &Key) -> Option<PageId> {
        self.index.get(key).copied()
    }

    /// Allocates a page of undefined content, evicting a cached one if need be. One must be available.
    pub fn allocate(&mut self) -> PageId {
        let id = if let Some(id) = self.free.pop() {
            id
        } else if self.pages.len() < self.total && self.cached.len() <= self.max_cached {
            self.pages.push(Page::default());
            PageId(self.first + self.pages.len() as u32 - 1)
        } else {
            let id = self.cached.evict().expect("a page is available");
            self.remove_from_index(id);
            id
        };
        self.page_mut(id).ref_count = 1;
        id
    }

    /// Adds a reference to a page that is in use or cached.
    pub fn retain(&mut self, id: PageId) {
        let page = self.page_mut(id);
        page.ref_count += 1;
        if let (1, released) = (page.ref_count, page.released) {
            self.cached.remove(released);
        }
    }

    pub fn release(&mut self, id: PageId) {
        self.releases += 1;
        let now = self.releases;
        let page = &mut self.pages[(id.0 - self.first) as usize];
        page.ref_count -= 1;
        page.released = now;
        match (page.ref_count, &page.tenant) {
            (0, Some(tenant)) => self.cached.insert(now, id, tenant),
            (0, None) => self.free.push(id),
            _ => {}
        }
    }

    /// Adds a page that is in use to the index, unless another has the same content. Returns the one in the index.
    pub fn insert(&mut self, id: PageId, key: Key, tenant: &Arc<Tenant>) -> PageId {
        let found = *self.index.entry(key).or_insert(id);
        let page = self.page_mut(found);
        page.key = Some(key);
        page.tenant.get_or_insert_with(|| tenant.clone());
        found
    }

    /// Takes a page out of the prefix cache.
    pub fn remove_from_index(&mut self, id: PageId) {
        self.page_mut(id).tenant = None;
        if let Some(key) = self.page_mut(id).key.take() {
            self.index.remove(&key);
        }
    }

    /// Compares the reference counts with `counted`, which names a page once for each table that has it.
    pub fn audit(&self, counted: impl Iterator<Item = PageId>, mut report: impl FnMut(String)) {
        // For each page: the tables that have it, and the times that it is listed as free or cached.
        let mut tally: HashMap<PageId, (u32, u32)> = HashMap::new();
        for id in counted {
            tally.entry(id).or_default().0 += 1;
        }
        for id in self.free.iter().copied().chain(self.cached.ids()) {
            tally.entry(id).or_default().1 += 1;
        }
        for (id, page) in (self.first..).map(PageId).zip(&self.pages) {
            let (tables, listings) = tally.remove(&id).unwrap_or_default();
            if tables != page.ref_count || listings != u32::from(tables == 0) {
                report(format!(
                    "page {} counts {} references, is in {tables} tables and is listed as unused {listings} times",
                    id.0, page.ref_count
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
