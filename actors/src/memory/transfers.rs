//! Plans how a cache's KV moves: to the device before it runs, to the host to be parked, and to and
//! from bytes. The step thread has the device carry the plans out.

use actorlm_backends::{PAGE_TOKENS, PageContent, PagePart, StatePages, Transfer};

use super::cache::Table;
use super::{KvCache, PoolState, Tier};

/// A session's KV as bytes, in its back end's own layout.
#[derive(Debug)]
pub struct SavedKv {
    /// How many tokens from the start of the history it stands for.
    pub tokens: usize,
    /// Each layer group's live pages, in order. A recurrent state's pages follow, and then its stored position in eight bytes.
    pub bytes: Vec<u8>,
}

impl SavedKv {
    pub(crate) const STORED_POSITION_BYTES: usize = size_of::<u64>();

    /// The stored position of its recurrent state, unless that does not fit its length.
    pub(crate) fn stored_position(&self) -> Option<usize> {
        let stored = u64::from_le_bytes(*self.bytes.last_chunk()?)
            .try_into()
            .ok()?;
        StatePages { pages: &[], stored }
            .can_serve(self.tokens)
            .then_some(stored)
    }
}

impl KvCache {
    /// Allocates the pages to compute up to `len` positions, and plans the copies that bring parked or shared
    /// pages into place. On failure it returns how many pages the device lacks. Unless the cache only needs its
    /// next pages, `headroom` more must stay free, or its ticket would soon be preempted again.
    pub fn prepare(&mut self, len: usize, headroom: usize) -> Result<(), usize> {
        // A sliding layer reuses the pages that it releases, so it needs no more than one step's pages.
        let room = |table: &Table| {
            self.pool
                .footprint
                .table_pages(table.window)
                .saturating_sub(table.pages.len())
        };
        let spare: usize = self
            .tables
            .iter()
            .map(|table| table.lacking(len).min(room(table)))
            .sum();
        let goes_on =
            self.len > 0 && spare <= self.tables.len() && self.gauge.pages(Tier::Host) == 0;
        let takes_state_pages = len > self.len && self.lacks_state_pages();
        let state_pages = if takes_state_pages {
            self.state_pages()
        } else {
            0
        };
        self.update(|cache, pool| {
            pool.release(
                std::mem::take(&mut cache.recurrence.before_reply)
                    .pages
                    .into_iter(),
            );
            cache.relocate(
                Tier::Device,
                spare + state_pages + if goes_on { 0 } else { headroom },
                pool,
            )?;
            cache.take_spare(spare, pool);
            if takes_state_pages {
                cache.take_state_pages(pool);
            }
            Ok(())
        })
    }

    /// Moves all KV to the host, or says how many pages the host lacks.
    pub fn park(&mut self) -> Result<(), usize> {
        self.update(|cache, pool| cache.relocate(Tier::Host, 0, pool))
    }

    /// Points the tables at pages in `tier`, if `extra` more would still be available there. A page
    /// whose duplicate is already there needs no copy.
    fn relocate(&mut self, tier: Tier, extra: usize, pool: &mut PoolState) -> Result<(), usize> {
        let mut duplicates = Vec::new();
        let mut copies = Vec::new();
        let mut written = Vec::new();
        let mut needed = extra;
        let mut relocated = Vec::new();
        for table in &mut self.tables {
            for (index, page) in table.indexed() {
                let is_full = index < self.len / PAGE_TOKENS;
                if pool.tier_of(*page) == tier {
                    if is_full || tier == Tier::Host {
                        continue;
                    } else if pool.allocator(tier).ref_count(*page) == 1 {
                        written.push(*page);
                        continue;
                    }
                }
                relocated.push((page, is_full));
            }
        }
        // Equal checkpoints differ in the tokens after their stored position.
        let recurrence = &mut self.recurrence;
        let is_checkpoint = recurrence.current.stored == self.len;
        let current = recurrence
            .current
            .pages
            .iter_mut()
            .map(|page| (page, is_checkpoint));
        let states = current.chain(
            recurrence
                .before_reply
                .pages
                .iter_mut()
                .map(|page| (page, true)),
        );
        relocated.extend(states.filter(|(page, _)| pool.tier_of(**page) != tier));
        for (page, may_use_duplicate) in relocated {
            let key = pool
                .allocator_of(*page)
                .key(*page)
                .filter(|_| may_use_duplicate);
            if let Some(duplicate) = key.and_then(|key| pool.allocator(tier).find(&key)) {
                needed += usize::from(pool.allocator(tier).ref_count(duplicate) == 0);
                duplicates.push((page, duplicate));
            } else {
                needed += 1;
                copies.push(page);
            }
        }
        pool.ensure(tier, needed)?;
        for page in written {
            pool.allocator(tier).remove_from_index(page);
        }
        // Duplicates are retained first, or allocating a page could evict one.
        for (_, duplicate) in &duplicates {
            pool.allocator(tier).retain(*duplicate);
        }
        pool.release(
            duplicates
                .into_iter()
                .map(|(page, duplicate)| std::mem::replace(page, duplicate)),
        );
        for page in copies {
            let copy = pool.allocator(tier).allocate();
            self.moves.push((std::mem::replace(page, copy), copy));
        }
        Ok(())
    }

    /// How many pages must be copied before the tables can be used.
    pub fn pending_copies(&self) -> usize {
        self.moves.len()
    }

    pub fn copies(&self) -> Transfer {
        Transfer::Copy(self.moves.clone())
    }

    /// Releases the sources of the copies, which have ended.
    pub fn finish_copies(&mut self) {
        self.update(|cache, pool| {
            pool.release(cache.moves.drain(..).map(|(from, _)| from));
            cache.deduplicate_from(0, pool);
            cache.insert_own_checkpoints(pool);
        });
    }

    fn live_parts(&self) -> impl Iterator<Item = PagePart> {
        let state = &self.recurrence.current;
        let state_parts = state
            .pages
            .iter()
            .enumerate()
            .map(|(index, &page)| PagePart {
                page,
                content: PageContent::State {
                    index,
                    stored: state.stored,
                    len: self.len,
                },
            });
        self.tables
            .iter()
            .enumerate()
            .flat_map(move |(group, table)| {
                table
                    .window
                    .live_pages(self.len)
                    .map(move |index| PagePart {
                        page: table.view().page_of(index * PAGE_TOKENS),
                        content: PageContent::Kv {
                            group,
                            positions: PAGE_TOKENS.min(self.len - index * PAGE_TOKENS),
                        },
                    })
            })
            .chain(state_parts)
    }

    /// Reads the KV of a prepared cache.
    pub fn export(&self) -> Transfer {
        Transfer::Read(self.live_parts().collect())
    }

    /// Completes the bytes that [`export`](Self::export) has read.
    pub fn saved(&self, mut bytes: Vec<u8>) -> SavedKv {
        if self.state_pages() > 0 {
            bytes.reserve_exact(SavedKv::STORED_POSITION_BYTES);
            bytes.extend((self.recurrence.current.stored as u64).to_le_bytes());
        }
        SavedKv {
            tokens: self.len,
            bytes,
        }
    }

    /// Fills an empty cache that has been prepared for `saved`.
    pub fn import(&mut self, mut saved: SavedKv) -> Transfer {
        for table in &mut self.tables {
            table.skipped = table.window.skippable_pages(saved.tokens);
        }
        assert!(self.len == 0 && self.grow(saved.tokens));
        self.set_private_salt(true);
        if self.state_pages() > 0 {
            let recurrence = &mut self.recurrence;
            recurrence.current.pages = std::mem::take(&mut recurrence.next_pages);
            recurrence.current.stored = saved.stored_position().expect("it has been checked");
            recurrence.is_writable = true;
            saved
                .bytes
                .truncate(saved.bytes.len() - SavedKv::STORED_POSITION_BYTES);
        }
        Transfer::Write(
            self.live_parts().map(|part| part.page).collect(),
            saved.bytes,
        )
    }
}
