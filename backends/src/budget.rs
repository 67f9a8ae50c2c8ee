//! How much of the device and of the host to use.

use std::path::Path;
use std::sync::{Mutex, MutexGuard, PoisonError};

use crate::{Error, PAGE_TOKENS, Program, cgroup};

/// Device and host pages share one range of 32-bit ids.
const MAX_PAGES: u64 = 1 << 30;

/// The limits that a model is loaded with.
#[derive(Debug, Clone, Copy)]
pub struct LoadOptions {
    /// Bytes of KV; by default most of the device's free memory.
    pub kv_budget: Option<u64>,
    /// Bytes of parked KV; by default a quarter of RAM.
    pub host_budget: Option<u64>,
    /// The longest history, at most the model's own context.
    pub max_context: usize,
    /// With `max_context`, this caps the default budgets at what could ever be used.
    pub max_sessions: usize,
    /// The most prompt tokens in one step; by default what suits the device.
    pub prefill_chunk: Option<usize>,
    /// CPU threads for computing and loading; by default one for each core.
    pub threads: Option<usize>,
}

/// The host's memory in bytes, within the process's control group if it has one.
#[derive(Clone, Copy)]
pub(crate) struct Ram {
    pub total: u64,
    pub available: u64,
}

impl Ram {
    pub fn now() -> Self {
        let mut system = sysinfo::System::new();
        system.refresh_memory();
        let mut ram = Self {
            total: system.total_memory(),
            available: system.available_memory(),
        };
        for group in cgroup::memory_limits(Path::new("/")) {
            ram.total = ram.total.min(group.limit_bytes);
            ram.available = ram
                .available
                .min(group.limit_bytes.saturating_sub(group.used_bytes));
        }
        ram
    }
}

/// The host's memory, or the limit of the process's control group if that is less.
pub fn host_memory_bytes() -> u64 {
    Ram::now().total
}

/// Has the process's allocator hand freed blocks of 128 KiB or more back to the system. Left alone, glibc learns to keep
/// them in every thread's arena, of which it has up to eight for each core. Each would in time keep a snapshot resident.
pub fn return_large_blocks() {
    let mut tuning = tuning();
    tuning.returns_blocks = true;
    tuning.apply();
}

/// What has been asked of the allocator.
struct Tuning {
    returns_blocks: bool,
    keepers: usize,
}

fn tuning() -> MutexGuard<'static, Tuning> {
    static TUNING: Mutex<Tuning> = Mutex::new(Tuning {
        returns_blocks: false,
        keepers: 0,
    });
    TUNING.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Tuning {
    fn apply(&self) {
        if self.returns_blocks {
            #[cfg(all(target_os = "linux", target_env = "gnu"))]
            // SAFETY: these only set numbers, under the allocator's own locks.
            unsafe {
                let keeps = self.keepers > 0;
                libc::mallopt(
                    libc::M_MMAP_THRESHOLD,
                    if keeps { 32 << 20 } else { 128 << 10 },
                );
                libc::mallopt(
                    libc::M_TRIM_THRESHOLD,
                    if keeps { 128 << 20 } else { 128 << 10 },
                );
            }
        }
    }
}

/// Suspends [`return_large_blocks`] while it lives. Encoding an image allocates for every operation, and would
/// spend up to a quarter of its time on page faults.
#[cfg(feature = "vision")]
pub(crate) struct KeepLargeBlocks(());

#[cfg(feature = "vision")]
impl KeepLargeBlocks {
    pub fn begin() -> Self {
        let mut tuning = tuning();
        tuning.keepers += 1;
        tuning.apply();
        Self(())
    }
}

#[cfg(feature = "vision")]
impl Drop for KeepLargeBlocks {
    fn drop(&mut self) {
        let mut tuning = tuning();
        tuning.keepers -= 1;
        tuning.apply();
        #[cfg(all(target_os = "linux", target_env = "gnu"))]
        if tuning.returns_blocks {
            // SAFETY: this only releases free memory, under the allocator's own locks.
            unsafe { libc::malloc_trim(0) };
        }
    }
}

/// Says, before anything is loaded, what a pool of `pages` and the weights will take.
pub(crate) fn log_memory_use(program: &Program, pages: usize) {
    let kv_bytes = (pages * program.kv.page_bytes()) as u64;
    tracing::info!(
        target: "actorlm::start",
        "the weights take {} MiB, and KV up to {} MiB, which holds at least {} tokens",
        program.weight_bytes() >> 20, kv_bytes >> 20, kv_bytes / program.kv_bytes_per_token()
    );
    if program.kv.state_pages > 0 {
        let state_bytes = program.kv.state_pages * program.kv.page_bytes();
        tracing::info!(target: "actorlm::start", "each recurrent state and each checkpoint takes {} MiB of that", state_bytes.div_ceil(1 << 20));
    }
}

impl LoadOptions {
    /// The bytes that all sessions would take at their longest.
    fn most_bytes(&self, program: &Program) -> u64 {
        // A session has its recurrent state and a checkpoint, and a step may be copying one.
        let pages = program.kv.windows.len() * self.max_context.div_ceil(PAGE_TOKENS)
            + 3 * program.kv.state_pages;
        (pages as u64 * program.kv.page_bytes() as u64).saturating_mul(self.max_sessions as u64)
    }

    /// The size of the KV pool in pages, given the bytes that the device has left for it. By default it leaves room for a vision tower.
    pub(crate) fn pool_pages(&self, program: &Program, free_bytes: u64) -> Result<usize, Error> {
        let page_bytes = program.kv.page_bytes() as u64;
        let least = page_bytes * program.kv.least_pages() as u64;
        let budget = match self.kv_budget {
            Some(budget) if budget > free_bytes => {
                return Err(Error::Memory(format!(
                    "the KV budget is {} MiB but the device has {} MiB left beside {} MiB of weights; use {}a lower --kv-budget",
                    budget >> 20,
                    free_bytes >> 20,
                    program.weight_bytes() >> 20,
                    program.smaller_weights()
                )));
            }
            Some(budget) => budget,
            None => {
                let tower_bytes = program.image_input.map_or(0, |input| input.tower_bytes);
                ((free_bytes - tower_bytes.min(free_bytes / 2)) / 10 * 9)
                    .min(self.most_bytes(program))
            }
        };
        if budget < least {
            return Err(Error::Memory(format!(
                "a KV budget of {budget} bytes holds nothing, as {PAGE_TOKENS} tokens of this \
                 model take {least} bytes; raise --kv-budget or free some memory"
            )));
        }
        Ok((budget / page_bytes).min(MAX_PAGES) as usize)
    }

    /// The size of the host pool in pages. By default it takes no more than is available.
    pub(crate) fn host_pages(&self, program: &Program, ram: Ram) -> Result<usize, Error> {
        let budget = match self.host_budget {
            Some(budget) if budget > ram.total => {
                return Err(Error::Memory(format!(
                    "the host budget is {} MiB but the host has {} MiB; lower --host-budget",
                    budget >> 20,
                    ram.total >> 20
                )));
            }
            Some(budget) => budget,
            None => (ram.total / 4)
                .min(ram.available)
                .min(self.most_bytes(program)),
        };
        Ok((budget / program.kv.page_bytes() as u64).min(MAX_PAGES) as usize)
    }

    /// The sizes of both pools where they, and the weights, come out of the same memory.
    pub(crate) fn unified_pages(&self, program: &Program) -> Result<(usize, usize), Error> {
        let ram = Ram::now();
        let room = program.room_beside_weights(ram.available)?;
        let available = self
            .kv_budget
            .map_or(room / 4, |kv| room.saturating_sub(kv));
        let host_pages = self.host_pages(program, Ram { available, ..ram })?;
        let host_bytes = (host_pages * program.kv.page_bytes()) as u64;
        let room = match self.kv_budget {
            Some(_) => room,
            None => Self::room_beside_host(room, host_bytes)?,
        };
        Ok((self.pool_pages(program, room)?, host_pages))
    }

    /// Splits what a GPU has left between its KV and parked KV, and gives the first's bytes and the second's pages.
    ///
    /// Where the GPU shares the host's memory, parking frees nothing. The host budget is then 0 by default, and
    /// one that is given comes out of `room`.
    #[cfg(any(test, feature = "cuda", feature = "wgpu"))]
    pub(crate) fn split_room(
        &self,
        program: &Program,
        room: u64,
        ram: Ram,
        shares_ram: bool,
    ) -> Result<(u64, usize), Error> {
        match (shares_ram, self.host_budget) {
            (false, _) => Ok((room, self.host_pages(program, ram)?)),
            (true, None) => Ok((room, 0)),
            (true, Some(bytes)) => Ok((
                Self::room_beside_host(room, bytes)?,
                self.host_pages(program, ram)?,
            )),
        }
    }

    /// What parked KV leaves of `room`, in a memory that it shares with the device.
    fn room_beside_host(room: u64, host_bytes: u64) -> Result<u64, Error> {
        room.checked_sub(host_bytes).ok_or_else(|| {
            Error::Memory("the host budget leaves no memory for KV; lower --host-budget".into())
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_gpu_that_shares_the_hosts_memory_has_one_budget() {
        let program = crate::conformance::mixed_program();
        let split = |host_budget, shares_ram| {
            let options = LoadOptions {
                kv_budget: None,
                host_budget,
                max_context: 4096,
                max_sessions: 4096,
                prefill_chunk: None,
                threads: None,
            };
            let ram = Ram {
                total: 8 << 30,
                available: 8 << 30,
            };
            options.split_room(&program, 4 << 30, ram, shares_ram)
        };
        let pages = (1 << 30) / program.kv.page_bytes();
        assert_eq!(split(Some(1 << 30), false).unwrap(), (4 << 30, pages));
        assert_eq!(split(Some(1 << 30), true).unwrap(), (3 << 30, pages));
        assert_eq!(split(None, true).unwrap(), (4 << 30, 0));
        assert!(split(Some(5 << 30), true).is_err());
    }
}
