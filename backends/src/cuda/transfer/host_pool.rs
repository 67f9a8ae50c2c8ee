//! Pinned host memory for parked pages, taken in small slabs a little ahead of its first use.
//!
//! Pinning stalls every other thread's launches while it lasts. That is short for a slab of huge
//! pages that has been touched first. Touching fresh memory is slower than the bus, though, so other threads do it early.

use std::sync::Mutex;

use cudarc::driver::sys;
use memmap2::MmapMut;

use crate::Error;
use crate::cuda::driver::Address;

const SLAB_BYTES: usize = 32 << 20;
/// As much is pinned ahead as has been used, up to this many slabs.
const MOST_SLABS_AHEAD: usize = 128;

pub(in crate::cuda) struct HostPool {
    pages: usize,
    page_bytes: usize,
    slab_pages: usize,
    slabs: Vec<Mutex<Option<Slab>>>,
}

struct Slab {
    memory: MmapMut,
    /// Where the device finds it.
    address: Address,
}

impl HostPool {
    pub fn new(pages: usize, page_bytes: usize) -> Self {
        let slab_pages = (SLAB_BYTES / page_bytes).max(1);
        let slabs = (0..pages.div_ceil(slab_pages)).map(|_| Mutex::new(None));
        Self {
            pages,
            page_bytes,
            slab_pages,
            slabs: slabs.collect(),
        }
    }

    /// How many slabs should be pinned once the `index`th host page is in use.
    pub fn slabs_wanted(&self, index: usize) -> usize {
        let used = index / self.slab_pages + 1;
        self.slabs.len().min(used + used.min(MOST_SLABS_AHEAD))
    }

    /// The address of the `index`th host page, whose slots lie one after another.
    pub fn address(&self, index: usize) -> Result<Address, Error> {
        Ok(self.slab_address(index / self.slab_pages)?
            + (index % self.slab_pages * self.page_bytes) as u64)
    }

    /// Pins the slab if no thread has yet.
    pub fn slab_address(&self, slab: usize) -> Result<Address, Error> {
        let mut cell = self.slabs[slab].lock().expect("pinning does not panic");
        if let Some(slab) = &*cell {
            return Ok(slab.address);
        }
        let pages = self.slab_pages.min(self.pages - slab * self.slab_pages);
        let pinned = Slab::pin(pages * self.page_bytes).map_err(|cause| {
            Error::Memory(format!(
                "cannot pin host memory: {cause}; lower --host-budget"
            ))
        })?;
        Ok(cell.insert(pinned).address)
    }
}

impl Slab {
    fn pin(bytes: usize) -> Result<Self, Box<dyn std::error::Error>> {
        let mut memory = MmapMut::map_anon(bytes)?;
        #[cfg(target_os = "linux")]
        let _ = memory.advise(memmap2::Advice::HugePage);
        memory.iter_mut().step_by(4096).for_each(|byte| *byte = 1);
        let start = memory.as_mut_ptr().cast();
        // SAFETY: the mapping has this many bytes, and is unregistered before it is unmapped.
        unsafe {
            sys::cuMemHostRegister_v2(start, bytes, sys::CU_MEMHOSTREGISTER_DEVICEMAP).result()?;
            let mut slab = Self { memory, address: 0 };
            sys::cuMemHostGetDevicePointer_v2(&raw mut slab.address, start, 0).result()?;
            Ok(slab)
        }
    }
}

impl Drop for Slab {
    fn drop(&mut self) {
        // SAFETY: the memory is registered, and every transfer has ended.
        unsafe { sys::cuMemHostUnregister(self.memory.as_mut_ptr().cast()) };
    }
}
