//! The order in which the prefix cache evicts the pages that no session holds.
//!
//! The tenant with the most of them for its weight loses its least recently used one, so a flood of new
//! prompts cannot flush another tenant's share. A page that has long gone unused is no longer protected by that,
//! and neither is one whose tenant has nearly as many.

use std::collections::{BTreeMap, BTreeSet};

use actorlm_backends::PageId;

use crate::tenant::{Tenant, TenantId};

/// A page is stale once the cache has evicted this many times its own size since the page was last used.
const STALE_TURNOVERS: u64 = 16;

/// Tenants whose shares differ by up to this many pages, and by no more than half, lose pages in the order of their
/// use. Taking one page from each in turn would scatter every new history over the pool, which slows attention down.
const SHARE_TOLERANCE_PAGES: u64 = 64;
/// The fractional bits of a share.
const SHARE_BITS: u32 = 16;

/// When a page's last reference was dropped, as a count of releases. No two pages have the same.
pub(super) type Release = u64;

struct CachedPage {
    id: PageId,
    tenant: TenantId,
    /// The count of evictions at its release.
    evictions_before: u64,
}

#[derive(Default)]
struct TenantPages {
    releases: BTreeSet<Release>,
    /// Their number over the tenant's weight, in fixed point.
    share: u64,
    weight: u32,
}

#[derive(Default)]
pub(super) struct CachedPages {
    pages: BTreeMap<Release, CachedPage>,
    by_tenant: Vec<TenantPages>,
    /// The tenants that have any, by their shares.
    shares: BTreeSet<(u64, TenantId)>,
    evictions: u64,
}

impl CachedPages {
    pub fn len(&self) -> usize {
        self.pages.len()
    }

    pub fn ids(&self) -> impl Iterator<Item = PageId> {
        self.pages.values().map(|page| page.id)
    }

    pub fn insert(&mut self, release: Release, id: PageId, tenant: &Tenant) {
        if self.by_tenant.len() <= tenant.id {
            self.by_tenant
                .resize_with(tenant.id + 1, TenantPages::default);
        }
        let page = CachedPage {
            id,
            tenant: tenant.id,
            evictions_before: self.evictions,
        };
        self.pages.insert(release, page);
        let own = &mut self.by_tenant[tenant.id];
        own.weight = tenant.weight();
        own.releases.insert(release);
        self.update_share(tenant.id);
    }

    pub fn remove(&mut self, release: Release) -> Option<PageId> {
        let page = self.pages.remove(&release)?;
        self.by_tenant[page.tenant].releases.remove(&release);
        self.update_share(page.tenant);
        Some(page.id)
    }

    pub fn evict(&mut self) -> Option<PageId> {
        let (&oldest, page) = self.pages.first_key_value()?;
        let is_stale = self.evictions - page.evictions_before > STALE_TURNOVERS * self.len() as u64;
        let (greatest_share, greatest) = *self.shares.last()?;
        let tolerance = (SHARE_TOLERANCE_PAGES << SHARE_BITS).min(greatest_share / 2);
        let is_protected = self.by_tenant[page.tenant].share + tolerance < greatest_share;
        let release = if is_stale || !is_protected {
            oldest
        } else {
            *self.by_tenant[greatest].releases.first()?
        };
        self.evictions += 1;
        self.remove(release)
    }

    fn update_share(&mut self, tenant: TenantId) {
        let own = &mut self.by_tenant[tenant];
        self.shares.remove(&(own.share, tenant));
        own.share = ((own.releases.len() as u64) << SHARE_BITS) / u64::from(own.weight);
        if !own.releases.is_empty() {
            self.shares.insert((own.share, tenant));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Tenants;

    #[test]
    fn a_flood_evicts_its_own_pages_until_the_others_are_stale() {
        let tenants = Tenants::default();
        let [quiet, flood] = ["quiet", "flood"].map(|name| tenants.get_or_add(name).unwrap());
        let mut cached = CachedPages::default();
        for release in 0..10 {
            cached.insert(
                release,
                PageId(release as u32),
                if release < 2 { &quiet } else { &flood },
            );
        }

        let mut evicted = Vec::new();
        for release in 10..200 {
            let id = cached.evict().unwrap();
            evicted.push(id.0);
            cached.insert(release, id, &flood);
        }
        assert_eq!(evicted[..9], [2, 3, 4, 5, 6, 7, 8, 9, 2]);
        assert_eq!(evicted.iter().position(|id| *id < 2), Some(161));
    }

    #[test]
    fn tenants_with_nearly_equal_shares_lose_pages_in_the_order_of_their_use() {
        let tenants = Tenants::default();
        let both = ["first", "second"].map(|name| tenants.get_or_add(name).unwrap());
        let mut cached = CachedPages::default();
        for release in 0..16 {
            cached.insert(release, PageId(release as u32), &both[release as usize / 8]);
        }
        let evicted = Vec::from_iter((0..7).map(|_| cached.evict().unwrap().0));
        assert_eq!(evicted, [0, 1, 2, 3, 4, 8, 9]);
    }
}
