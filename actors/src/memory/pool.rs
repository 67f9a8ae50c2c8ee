//! The pool of a runtime's pages and streams, behind one lock.

use std::collections::{HashMap, HashSet};
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;

use actorlm_backends::{Capacity, PageId, StreamId};
use parking_lot::Mutex;

use super::Footprint;
use super::allocator::PageAllocator;
use crate::Audit;

/// Where memory is committed lazily, this caps the pages that only the prefix cache keeps.
const MAX_CACHED_BYTES: usize = 1 << 30;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Tier {
    Device,
    Host,
}

/// A runtime's pages and streams.
pub(crate) struct PagePool {
    state: Mutex<PoolState>,
    pub(super) footprint: Footprint,
    /// Keys the hashes of histories, so that nobody can search for a collision.
    pub(super) secret: [u8; 32],
    pub(super) shares_prefixes: bool,
    /// Whether its pages count in their tenants' use of KV.
    pub(super) charges_tenants: bool,
    on_freed: Box<dyn Fn() + Send + Sync>,
}

pub(super) struct PoolState {
    /// One for each [`Tier`].
    pub allocators: [PageAllocator; 2],
    /// A stack, so that few streams are ever created on the device.
    free_streams: Vec<StreamId>,
    stream_holders: HashMap<StreamId, u64>,
    /// A copy of each cache's pages, as its tables last had them. Only audits read it.
    pub holdings: HashMap<u64, Vec<PageId>>,
    numbers_given: u64,
    /// Whether an allocation has failed since `on_freed` was last called.
    has_failed_allocation: bool,
}

/// The counts of one tier's pages.
#[derive(Clone, Copy)]
pub(crate) struct Usage {
    pub held: usize,
    pub cached: usize,
    pub total: usize,
}

impl PoolState {
    pub fn next_number(&mut self) -> u64 {
        self.numbers_given += 1;
        self.numbers_given
    }

    pub fn allocator(&mut self, tier: Tier) -> &mut PageAllocator {
        &mut self.allocators[tier as usize]
    }

    pub fn tier_of(&self, page: PageId) -> Tier {
        if self.allocators[Tier::Device as usize].contains(page) {
            Tier::Device
        } else {
            Tier::Host
        }
    }

    pub fn allocator_of(&mut self, page: PageId) -> &mut PageAllocator {
        self.allocator(self.tier_of(page))
    }

    pub fn retain<'a>(&mut self, pages: impl IntoIterator<Item = &'a PageId>) {
        for &page in pages {
            self.allocator_of(page).retain(page);
        }
    }

    /// Releases the last page first, so that the end of a history is evicted before the start that others may share.
    pub fn release(&mut self, pages: impl DoubleEndedIterator<Item = PageId>) {
        for page in pages.rev() {
            self.allocator_of(page).release(page);
        }
    }

    /// Checks that `count` pages are available, or says how many are lacking.
    pub fn ensure(&mut self, tier: Tier, count: usize) -> Result<(), usize> {
        let lacking = count.saturating_sub(self.allocator(tier).available());
        self.has_failed_allocation |= lacking > 0;
        if lacking > 0 { Err(lacking) } else { Ok(()) }
    }
}

impl PagePool {
    /// `on_freed` is called when a page or a stream is freed after an allocation has failed, so that the scheduler can try again.
    pub fn new(
        capacity: &Capacity,
        prefix_sharing: bool,
        on_freed: impl Fn() + Send + Sync + 'static,
    ) -> Arc<Self> {
        Arc::new(Self::with_pages(
            capacity,
            prefix_sharing,
            Box::new(on_freed),
        ))
    }

    /// A draft model's pool, for which nobody waits and no tenant is charged.
    pub fn for_drafts(capacity: &Capacity) -> Arc<Self> {
        Arc::new(Self {
            charges_tenants: false,
            ..Self::with_pages(capacity, true, Box::new(|| ()))
        })
    }

    fn with_pages(
        capacity: &Capacity,
        prefix_sharing: bool,
        on_freed: Box<dyn Fn() + Send + Sync>,
    ) -> Self {
        let lazy = MAX_CACHED_BYTES / capacity.kv.page_bytes();
        let device = PageAllocator::new(
            0,
            capacity.pages,
            if capacity.unified_memory {
                lazy
            } else {
                usize::MAX
            },
        );
        let pool = PoolState {
            allocators: [
                device,
                PageAllocator::new(capacity.pages, capacity.host_pages, lazy),
            ],
            free_streams: (0..capacity.streams as u32).rev().map(StreamId).collect(),
            stream_holders: HashMap::new(),
            holdings: HashMap::new(),
            numbers_given: 0,
            has_failed_allocation: false,
        };
        let random = RandomState::new();
        Self {
            charges_tenants: true,
            state: Mutex::new(pool),
            footprint: Footprint::new(capacity),
            secret: std::array::from_fn(|index| random.hash_one(index) as u8),
            shares_prefixes: prefix_sharing,
            on_freed,
        }
    }

    /// Runs `change` under the pool's lock.
    pub(super) fn update<T>(&self, change: impl FnOnce(&mut PoolState) -> T) -> T {
        let mut pool = self.state.lock();
        let releases = |pool: &PoolState| {
            pool.allocators
                .each_ref()
                .map(|allocator| allocator.releases)
        };
        let released = releases(&pool);
        let streams = pool.free_streams.len();
        let result = change(&mut pool);
        if (releases(&pool) != released || pool.free_streams.len() > streams)
            && std::mem::take(&mut pool.has_failed_allocation)
        {
            drop(pool);
            (self.on_freed)();
        }
        result
    }

    pub fn usage(&self, tier: Tier) -> Usage {
        let allocator = &self.state.lock().allocators[tier as usize];
        Usage {
            held: allocator.held(),
            cached: allocator.cached(),
            total: allocator.total,
        }
    }

    /// A planted bug: takes a page that nobody will give back.
    pub fn leak_page(&self) {
        self.update(|pool| {
            if pool.ensure(Tier::Device, 1).is_ok() {
                pool.allocator(Tier::Device).allocate();
            }
        });
    }

    /// Gives the cache `holder` a stream, if `headroom` more would still be free.
    pub(super) fn allocate_stream(
        self: &Arc<Self>,
        holder: u64,
        headroom: usize,
    ) -> Option<Stream> {
        let id = self.update(|pool| {
            if pool.free_streams.len() <= headroom {
                pool.has_failed_allocation = true;
                return None;
            }
            let id = pool.free_streams.pop()?;
            pool.stream_holders.insert(id, holder);
            Some(id)
        })?;
        Some(Stream {
            id,
            pool: self.clone(),
        })
    }

    pub fn streams_held(&self) -> usize {
        self.state.lock().stream_holders.len()
    }

    /// Recounts every page from the caches' tables, and every one of the `streams`, at one instant.
    pub fn audit(&self, streams: usize) -> Audit {
        let pool = self.state.lock();
        let mut problems = Vec::new();
        let counted = [Tier::Device, Tier::Host].map(|tier| {
            let pages = pool.holdings.values().flatten().copied();
            let pages = pages.filter(|&page| pool.tier_of(page) == tier);
            pool.allocators[tier as usize].audit(pages.clone(), |problem| problems.push(problem));
            pages.collect::<HashSet<_>>().len()
        });
        let mut listings = vec![0; streams];
        let listed = pool.free_streams.iter().chain(pool.stream_holders.keys());
        for stream in listed {
            listings[stream.0 as usize] += 1;
        }
        for (stream, count) in listings
            .iter()
            .enumerate()
            .filter(|(_, count)| **count != 1)
        {
            problems.push(format!("stream {stream} is listed {count} times"));
        }
        let mut seen = HashSet::new();
        for (stream, holder) in &pool.stream_holders {
            if !pool.holdings.contains_key(holder) || !seen.insert(holder) {
                problems.push(format!("stream {} has no cache of its own", stream.0));
            }
        }
        Audit {
            device_pages: counted[0],
            host_pages: counted[1],
            streams: pool.stream_holders.len(),
            driver_bytes: None,
            problems,
        }
    }
}

/// The right to one of the device's command streams. Dropping it gives the stream back.
pub(crate) struct Stream {
    pub id: StreamId,
    pool: Arc<PagePool>,
}

impl Drop for Stream {
    fn drop(&mut self) {
        self.pool.update(|pool| {
            pool.stream_holders.remove(&self.id);
            pool.free_streams.push(self.id);
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::memory::KvCache;
    use crate::tests::simulator::capacity;

    #[test]
    fn an_audit_finds_a_leaked_page_a_lost_holder_and_a_lost_stream() {
        let faults: [fn(&mut PoolState); 3] = [
            |pool| _ = pool.allocator(Tier::Device).allocate(),
            |pool| pool.allocator(Tier::Device).release(PageId(0)),
            |pool| _ = pool.free_streams.pop(),
        ];
        for fault in faults {
            let capacity = capacity(10, 0, 2);
            let page_pool = PagePool::new(&capacity, true, || ());
            let tenant = crate::Tenants::default()
                .get(crate::DEFAULT_TENANT)
                .unwrap();
            let mut cache = KvCache::new(page_pool.clone(), tenant, Default::default());
            assert!(cache.grow(20));
            let sound = page_pool.audit(capacity.streams);
            assert_eq!((sound.device_pages, sound.problems.len()), (4, 0));
            page_pool.update(fault);
            assert_eq!(page_pool.audit(capacity.streams).problems.len(), 1);
            std::mem::forget(cache);
        }
    }
}
