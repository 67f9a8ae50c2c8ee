//! Paged KV memory: which session holds which pages and which stream. It works with ids and hashes, and
//! moves no byte itself.
//!
//! A page that has a reference count above one, or is in the prefix cache, is never written: a session
//! that needs to write it gets a copy.

mod allocator;
mod cache;
mod eviction;
mod pool;
mod prefix_cache;
mod state;
mod transfers;

pub(crate) use allocator::PageHash;
pub use cache::CacheSalt;
pub(crate) use cache::{CacheGauge, DeviceLease, Footprint, KvCache};
use pool::PoolState;
pub(crate) use pool::{PagePool, Tier};
pub(crate) use state::PromptShape;
pub use transfers::SavedKv;
