//! The embeddings of the latest images, for a prompt whose KV has been lost, or that shows an image in a new place.

use std::collections::HashMap;
use std::sync::Arc;

use actorlm_backends::Embeddings;

use crate::CacheSalt;

const CAPACITY_BYTES: usize = 256 << 20;

/// An image's hash, and the salt of the sessions that may find it. As with KV, no others can tell that it has been seen.
pub(super) type Key = (CacheSalt, [u8; 32]);

#[derive(Default)]
pub(super) struct EmbeddingCache {
    /// Each with the count of uses at its latest.
    entries: HashMap<Key, (u64, Arc<Embeddings>)>,
    uses: u64,
    bytes: usize,
}

impl EmbeddingCache {
    pub fn get(&mut self, key: &Key) -> Option<Arc<Embeddings>> {
        let (last_used, embeddings) = self.entries.get_mut(key)?;
        self.uses += 1;
        *last_used = self.uses;
        Some(embeddings.clone())
    }

    pub fn insert(&mut self, key: Key, embeddings: Arc<Embeddings>) {
        self.uses += 1;
        self.bytes += embeddings.bytes();
        let replaced = self.entries.insert(key, (self.uses, embeddings));
        assert!(replaced.is_none(), "an image that is cached is not encoded");
    }

    /// Evicts the least recently used entries that no ticket holds, and says whether there is room for another.
    pub fn make_room(&mut self) -> bool {
        while self.bytes >= CAPACITY_BYTES {
            let unheld = self
                .entries
                .iter()
                .filter(|(_, (_, embeddings))| Arc::strong_count(embeddings) == 1);
            let Some((&oldest, _)) = unheld.min_by_key(|(_, (last_used, _))| *last_used) else {
                return false;
            };
            self.bytes -= self
                .entries
                .remove(&oldest)
                .expect("it was found just now")
                .1
                .bytes();
        }
        true
    }
}
