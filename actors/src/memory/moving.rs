//! Plans how a cache's KV moves: to the device before it runs, to the host to be parked, and to and
//! from bytes. The step thread has the device carry the plans out.

use actorlm_backends::{PAGE_TOKENS, PagePart, Transfer};

use super::cache::Table;
use super::{KvCache, Ledger, Place};

/// A session's KV as bytes, in its back end's own layout.
#[derive(Debug)]
pub struct SavedKv {
    /// How many tokens from the start of the history it stands for.
    pub tokens: usize,
    /// Each layer group's live pages, in order.
    pub bytes: Vec<u8>,
}

impl KvCache {
    /// Gets ready to compute up to `len` positions, or says how many pages the device lacks. Unless
    /// it only needs its next pages, it leaves `headroom` more, or it would soon be pushed out again.
    pub fn prepare(&mut self, len: usize, headroom: usize) -> Result<(), usize> {
        // A sliding layer reuses what it lets go, so it needs no more than one step's pages.
        let room = |table: &Table| {
            self.store
                .footprint
                .table_pages(table.sight)
                .saturating_sub(table.pages.len())
        };
        let spare: usize = self
            .tables
            .iter()
            .map(|table| table.lacking(len).min(room(table)))
            .sum();
        let goes_on =
            self.len > 0 && spare <= self.tables.len() && self.gauge.pages(Place::Host) == 0;
        self.change(|cache, ledger| {
            cache.relocate(
                Place::Device,
                spare + if goes_on { 0 } else { headroom },
                ledger,
            )?;
            cache.take_spare(spare, ledger);
            Ok(())
        })
    }

    /// Moves all KV to the host, or says how many pages the host lacks.
    pub fn park(&mut self) -> Result<(), usize> {
        self.change(|cache, ledger| cache.relocate(Place::Host, 0, ledger))
    }

    /// Points the tables at pages in `place`, if `extra` more would still be available there. A page
    /// whose twin is already there needs no copy.
    fn relocate(&mut self, place: Place, extra: usize, ledger: &mut Ledger) -> Result<(), usize> {
        let mut twins = Vec::new();
        let mut copies = Vec::new();
        let mut written = Vec::new();
        let mut needed = extra;
        for table in &mut self.tables {
            for (index, page) in table.indexed() {
                let is_full = index < self.len / PAGE_TOKENS;
                if ledger.place_of(*page) == place {
                    if is_full || place == Place::Host {
                        continue;
                    } else if ledger.at(place).holders(*page) == 1 {
                        written.push(*page);
                        continue;
                    }
                }
                let key = ledger.of(*page).key(*page).filter(|_| is_full);
                if let Some(twin) = key.and_then(|key| ledger.at(place).find(&key)) {
                    needed += usize::from(ledger.at(place).holders(twin) == 0);
                    twins.push((page, twin));
                } else {
                    needed += 1;
                    copies.push(page);
                }
            }
        }
        ledger.ensure(place, needed)?;
        written
            .into_iter()
            .for_each(|page| ledger.at(place).withdraw(page));
        // Twins come first, or taking a page could reuse one.
        twins
            .iter()
            .for_each(|(_, twin)| ledger.at(place).hold(*twin));
        ledger.release(
            twins
                .into_iter()
                .map(|(page, twin)| std::mem::replace(page, twin)),
        );
        for page in copies {
            let copy = ledger.at(place).take();
            self.moves.push((std::mem::replace(page, copy), copy));
        }
        Ok(())
    }

    /// How many pages must be copied before the tables can be used.
    pub fn moving(&self) -> usize {
        self.moves.len()
    }

    pub fn copies(&self) -> Transfer {
        Transfer::Copy(self.moves.clone())
    }

    /// Takes in the end of the copies.
    pub fn arrive(&mut self) {
        self.change(|cache, ledger| {
            ledger.release(cache.moves.drain(..).map(|(from, _)| from));
            cache.merge_from(0, ledger);
        });
    }

    fn live_parts(&self) -> impl Iterator<Item = PagePart> {
        self.tables
            .iter()
            .enumerate()
            .flat_map(move |(group, table)| {
                table.sight.live_pages(self.len).map(move |index| PagePart {
                    page: table.span().page_of(index * PAGE_TOKENS),
                    group,
                    positions: PAGE_TOKENS.min(self.len - index * PAGE_TOKENS),
                })
            })
    }

    /// Reads the KV of a prepared cache.
    pub fn export(&self) -> Transfer {
        Transfer::Read(self.live_parts().collect())
    }

    /// Fills an empty cache that has been prepared for `saved`.
    pub fn import(&mut self, saved: SavedKv) -> Transfer {
        for table in &mut self.tables {
            table.skipped = table.sight.skippable_pages(saved.tokens);
        }
        assert!(self.len == 0 && self.grow(saved.tokens));
        self.set_lineage(true);
        Transfer::Write(
            self.live_parts().map(|part| part.page).collect(),
            saved.bytes,
        )
    }
}
