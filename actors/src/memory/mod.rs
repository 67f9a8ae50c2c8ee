//! Who holds which pages and streams. It knows ids and hashes, and moves no byte itself.
//!
//! A page with several holders, or one that can be found by its content, is never written.

mod cache;
mod moving;
mod sharing;
mod tier;

use std::collections::{HashMap, HashSet};
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;

use actorlm_backends::{Capacity, PageId, StreamId};
use parking_lot::Mutex;

use crate::Audit;
pub(crate) use cache::{Footprint, Gauge, KvCache};
pub use moving::SavedKv;
pub(crate) use tier::Chain;
use tier::Tier;

/// Where memory is taken only as it is used, this much of it may go to pages that nobody holds.
const MAX_CACHED_BYTES: usize = 1 << 30;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Place {
    Device,
    Host,
}

/// A runtime's pages and streams.
pub(crate) struct Store {
    ledger: Mutex<Ledger>,
    footprint: Footprint,
    /// Keys the hashes of histories, so that nobody can search for a collision.
    secret: [u8; 32],
    shares_prefixes: bool,
    doorbell: Box<dyn Fn() + Send + Sync>,
}

struct Ledger {
    /// One for each [`Place`].
    tiers: [Tier; 2],
    /// The latest to come back is the first to go out, so few are ever created on the device.
    free_streams: Vec<StreamId>,
    stream_holders: HashMap<StreamId, u64>,
    /// A copy of each cache's pages, as its tables last had them. Only audits read it.
    holdings: HashMap<u64, Vec<PageId>>,
    numbers_given: u64,
    /// Whether a request has failed since the doorbell last rang.
    wanted: bool,
}

/// Pages of one place.
#[derive(Clone, Copy)]
pub(crate) struct Usage {
    pub held: usize,
    pub cached: usize,
    pub total: usize,
}

impl Ledger {
    fn next_number(&mut self) -> u64 {
        self.numbers_given += 1;
        self.numbers_given
    }

    fn at(&mut self, place: Place) -> &mut Tier {
        &mut self.tiers[place as usize]
    }

    fn place_of(&self, page: PageId) -> Place {
        if self.tiers[Place::Device as usize].contains(page) {
            Place::Device
        } else {
            Place::Host
        }
    }

    fn of(&mut self, page: PageId) -> &mut Tier {
        self.at(self.place_of(page))
    }

    /// Last first, so that the end of a history is forgotten before the start that others share.
    fn release(&mut self, pages: impl DoubleEndedIterator<Item = PageId>) {
        pages.rev().for_each(|page| self.of(page).release(page));
    }

    /// Checks that `count` pages are available, or says how many are lacking.
    fn ensure(&mut self, place: Place, count: usize) -> Result<(), usize> {
        let lacking = count.saturating_sub(self.at(place).available());
        self.wanted |= lacking > 0;
        if lacking > 0 { Err(lacking) } else { Ok(()) }
    }
}

impl Store {
    /// `doorbell` rings when something is let go after a failed request, by whatever path.
    pub fn new(
        capacity: &Capacity,
        prefix_sharing: bool,
        doorbell: impl Fn() + Send + Sync + 'static,
    ) -> Arc<Self> {
        let lazy = MAX_CACHED_BYTES / capacity.kv.page_bytes();
        let device = Tier::new(
            0,
            capacity.pages,
            if capacity.unified_memory {
                lazy
            } else {
                usize::MAX
            },
        );
        let ledger = Ledger {
            tiers: [device, Tier::new(capacity.pages, capacity.host_pages, lazy)],
            free_streams: (0..capacity.streams as u32).rev().map(StreamId).collect(),
            stream_holders: HashMap::new(),
            holdings: HashMap::new(),
            numbers_given: 0,
            wanted: false,
        };
        let random = RandomState::new();
        Arc::new(Self {
            ledger: Mutex::new(ledger),
            footprint: Footprint::new(capacity),
            secret: std::array::from_fn(|index| random.hash_one(index) as u8),
            shares_prefixes: prefix_sharing,
            doorbell: Box::new(doorbell),
        })
    }

    fn change<T>(&self, change: impl FnOnce(&mut Ledger) -> T) -> T {
        let mut ledger = self.ledger.lock();
        let releases = |ledger: &Ledger| ledger.tiers.each_ref().map(|tier| tier.releases);
        let released = releases(&ledger);
        let streams = ledger.free_streams.len();
        let result = change(&mut ledger);
        if (releases(&ledger) != released || ledger.free_streams.len() > streams)
            && std::mem::take(&mut ledger.wanted)
        {
            drop(ledger);
            (self.doorbell)();
        }
        result
    }

    pub fn usage(&self, place: Place) -> Usage {
        let tier = &self.ledger.lock().tiers[place as usize];
        Usage {
            held: tier.held(),
            cached: tier.cached(),
            total: tier.total,
        }
    }

    /// A planted bug: takes a page that nobody will give back.
    pub fn leak_page(&self) {
        self.change(|ledger| {
            _ = ledger
                .ensure(Place::Device, 1)
                .map(|()| ledger.at(Place::Device).take())
        });
    }

    pub fn streams_held(&self) -> usize {
        self.ledger.lock().stream_holders.len()
    }

    /// Recounts every page from the caches' tables, and every one of the `streams`, at one instant.
    pub fn audit(&self, streams: usize) -> Audit {
        let ledger = self.ledger.lock();
        let mut problems = Vec::new();
        let counted = [Place::Device, Place::Host].map(|place| {
            let pages = ledger.holdings.values().flatten().copied();
            let pages = pages.filter(|&page| ledger.place_of(page) == place);
            ledger.tiers[place as usize].audit(pages.clone(), |problem| problems.push(problem));
            pages.collect::<HashSet<_>>().len()
        });
        let mut listings = vec![0; streams];
        let listed = ledger
            .free_streams
            .iter()
            .chain(ledger.stream_holders.keys());
        listed.for_each(|stream| listings[stream.0 as usize] += 1);
        for (stream, count) in listings
            .iter()
            .enumerate()
            .filter(|(_, count)| **count != 1)
        {
            problems.push(format!("stream {stream} is listed {count} times"));
        }
        let mut seen = HashSet::new();
        for (stream, holder) in &ledger.stream_holders {
            if !ledger.holdings.contains_key(holder) || !seen.insert(holder) {
                problems.push(format!("stream {} has no cache of its own", stream.0));
            }
        }
        Audit {
            device_pages: counted[0],
            host_pages: counted[1],
            streams: ledger.stream_holders.len(),
            driver_bytes: None,
            problems,
        }
    }
}

/// The right to one of the device's command streams. Dropping it gives the stream back.
pub(crate) struct Stream {
    pub id: StreamId,
    store: Arc<Store>,
}

impl Drop for Stream {
    fn drop(&mut self) {
        self.store.change(|ledger| {
            ledger.stream_holders.remove(&self.id);
            ledger.free_streams.push(self.id);
        });
    }
}

/// What a session holds on the device.
pub(crate) struct Residence {
    /// Declared first, so that it never outlives its cache.
    pub stream: Option<Stream>,
    pub cache: KvCache,
}

impl Residence {
    /// Takes a stream if it has none and `headroom` more would still be free. Says whether it has one.
    pub fn take_stream(&mut self, headroom: usize) -> bool {
        let KvCache { store, holder, .. } = &self.cache;
        if self.stream.is_none() {
            let id = store.change(|ledger| {
                let has_room = ledger.free_streams.len() > headroom;
                ledger.wanted |= !has_room;
                let id = ledger.free_streams.pop_if(|_| has_room)?;
                ledger.stream_holders.insert(id, *holder);
                Some(id)
            });
            self.stream = id.map(|id| Stream {
                id,
                store: store.clone(),
            });
        }
        self.stream.is_some()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tests::simulator::capacity;

    #[test]
    fn an_audit_finds_a_leaked_page_a_lost_holder_and_a_lost_stream() {
        let faults: [fn(&mut Ledger); 3] = [
            |ledger| _ = ledger.at(Place::Device).take(),
            |ledger| ledger.at(Place::Device).release(PageId(0)),
            |ledger| _ = ledger.free_streams.pop(),
        ];
        for fault in faults {
            let capacity = capacity(10, 0, 2);
            let store = Store::new(&capacity, true, || ());
            let mut cache = KvCache::new(store.clone());
            assert!(cache.grow(20));
            let sound = store.audit(capacity.streams);
            assert_eq!((sound.device_pages, sound.problems.len()), (4, 0));
            store.change(fault);
            assert_eq!(store.audit(capacity.streams).problems.len(), 1);
            std::mem::forget(cache);
        }
    }
}
