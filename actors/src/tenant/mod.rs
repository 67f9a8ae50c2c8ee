//! Tenants: groups of sessions that share a weight, limits and an account of their usage, and that
//! share nothing with other groups but the model.

mod limits;
mod usage;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, AtomicUsize, Ordering};
use std::time::Instant;

use parking_lot::Mutex;

use crate::Error;
use crate::counter::Counter;
use limits::Allowance;
pub use limits::{TenantLimit, TenantPolicy};
pub use usage::Usage;

/// The tenant of every session that is not given another.
pub const DEFAULT_TENANT: &str = "default";
const MAX_NAME_BYTES: usize = 64;
/// A runtime never forgets a tenant, so their number has a limit.
const MAX_TENANTS: usize = 1 << 16;

/// Numbers a runtime's tenants from 0, without gaps.
pub(crate) type TenantId = usize;
pub(crate) const DEFAULT_TENANT_ID: TenantId = 0;

/// One tenant's state, which callers, the supervisor and the step thread share without messages.
#[derive(Debug)]
pub struct Tenant {
    pub(crate) id: TenantId,
    name: String,
    /// The same for all tenants of a runtime. Instants are kept in atomics as milliseconds since then.
    epoch: Instant,
    allowance: Mutex<Allowance>,
    /// A copy of its policy's weight, which is read for every sequence of every step.
    weight: AtomicU32,
    /// Until then it counts as past a limit.
    limited_until: AtomicU64,
    has_policy: AtomicBool,
    pub(crate) paused: AtomicBool,
    pub(crate) draining: AtomicBool,
    /// Its operations in progress. Each counts itself before it looks at `draining`.
    pub(crate) operations: AtomicUsize,
    /// How often it has been erased. This is part of its cache salt, so an erasure hides its cached pages.
    pub(crate) erasures: Counter,
    /// The distinct pages that its sessions hold, on the device and on the host.
    pub(crate) pages: [AtomicUsize; 2],
    pub(crate) refusals: Counter,
    usage: Mutex<Usage>,
    pub(crate) computed_tokens: Counter,
    /// Bytes for each kind of [`Stored`] data.
    stored_bytes: [AtomicU64; 4],
}

/// What a tenant keeps in storage.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Stored {
    /// Sessions that stay until they are closed.
    Sessions,
    /// Sessions that are closed when their room is needed.
    EvictableSessions,
    /// A server's named snapshots.
    Snapshots,
    /// A server's responses and conversations.
    Responses,
}

/// Checks that a name is fit for a path, a log line and a metric's label.
pub fn check_tenant_name(name: &str) -> Result<(), Error> {
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-_".contains(&byte);
    if (1..=MAX_NAME_BYTES).contains(&name.len()) && name.bytes().all(is_plain) {
        return Ok(());
    }
    Err(Error::invalid(
        "the tenant's name",
        &name[..name.floor_char_boundary(2 * MAX_NAME_BYTES)],
        format!("1 to {MAX_NAME_BYTES} ASCII letters, digits, `-` and `_`"),
    ))
}

impl Tenant {
    /// Its name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Whether it is the tenant of sessions that were given none.
    pub fn is_default(&self) -> bool {
        self.id == DEFAULT_TENANT_ID
    }

    /// Whether its usage must be on the disk before a reply ends. That holds for all but a default
    /// tenant that has no policy, so that a runtime without tenants never waits for it.
    pub fn is_accounted(&self) -> bool {
        !self.is_default() || self.has_policy.load(Ordering::Relaxed)
    }

    /// Its share, in proportion to other tenants' weights.
    pub fn weight(&self) -> u32 {
        self.weight.load(Ordering::Relaxed)
    }

    pub(crate) fn device_pages(&self) -> usize {
        self.pages[0].load(Ordering::Relaxed)
    }

    pub(crate) fn resume(&self) {
        self.paused.store(false, Ordering::Relaxed);
        self.draining.store(false, Ordering::SeqCst);
    }

    /// Fails while the tenant is being drained.
    pub fn check_not_draining(&self) -> Result<(), Error> {
        match self.draining.load(Ordering::SeqCst) {
            true => Err(Error::TenantDraining),
            false => Ok(()),
        }
    }

    /// All that it keeps in storage.
    pub fn stored_bytes(&self) -> u64 {
        self.stored_bytes
            .iter()
            .map(|bytes| bytes.load(Ordering::Relaxed))
            .sum()
    }

    /// One kind of what it keeps in storage.
    pub fn stored_bytes_of(&self, kind: Stored) -> u64 {
        self.stored_bytes[kind as usize].load(Ordering::Relaxed)
    }

    /// Sets the size of one kind of its data, for the one store that knows that.
    pub fn set_stored_bytes(&self, kind: Stored, bytes: u64) {
        self.stored_bytes[kind as usize].store(bytes, Ordering::Relaxed);
    }

    /// Notes that one of its stored sessions has changed in size.
    pub(crate) fn resize_stored_session(&self, is_evictable: bool, from: u64, to: u64) {
        let kind = if is_evictable {
            Stored::EvictableSessions
        } else {
            Stored::Sessions
        };
        self.stored_bytes[kind as usize].fetch_add(to.wrapping_sub(from), Ordering::Relaxed);
    }
}

/// All tenants of a runtime, by name.
#[derive(Debug)]
pub struct Tenants {
    epoch: Instant,
    by_name: Mutex<BTreeMap<String, Arc<Tenant>>>,
}

impl Default for Tenants {
    fn default() -> Self {
        let tenants = Self {
            epoch: Instant::now(),
            by_name: Mutex::default(),
        };
        tenants
            .get_or_add(DEFAULT_TENANT)
            .expect("the name is valid");
        tenants
    }
}

impl Tenants {
    /// The tenant with this name, which is made if there is none yet.
    pub fn get_or_add(&self, name: &str) -> Result<Arc<Tenant>, Error> {
        let mut by_name = self.by_name.lock();
        if let Some(tenant) = by_name.get(name) {
            return Ok(tenant.clone());
        }
        check_tenant_name(name)?;
        if by_name.len() == MAX_TENANTS {
            return Err(Error::invalid(
                "the number of tenants",
                MAX_TENANTS + 1,
                format!("at most {MAX_TENANTS}"),
            ));
        }
        let tenant = Arc::new(Tenant {
            id: by_name.len(),
            name: name.into(),
            epoch: self.epoch,
            allowance: Mutex::new(Allowance::new(self.epoch)),
            weight: TenantPolicy::default().weight.into(),
            limited_until: 0.into(),
            has_policy: false.into(),
            paused: false.into(),
            draining: false.into(),
            operations: 0.into(),
            erasures: Counter::default(),
            pages: Default::default(),
            refusals: Counter::default(),
            usage: Mutex::default(),
            computed_tokens: Counter::default(),
            stored_bytes: Default::default(),
        });
        by_name.insert(name.into(), tenant.clone());
        Ok(tenant)
    }

    /// The tenant with this name, which must exist.
    pub fn get(&self, name: &str) -> Result<Arc<Tenant>, Error> {
        check_tenant_name(name)?;
        let found = self.by_name.lock().get(name).cloned();
        found.ok_or_else(|| Error::UnknownTenant(name.into()))
    }

    /// Every tenant, in the order of their names.
    pub fn all(&self) -> Vec<Arc<Tenant>> {
        self.by_name.lock().values().cloned().collect()
    }
}
