//! Pinned host memory for parked pages, taken in small slabs as it is first used.
//!
//! Pinning stalls every other thread's launches while it lasts. That is short for a slab of huge
//! pages that has been touched first.

use std::sync::OnceLock;

use cudarc::driver::sys;
use memmap2::MmapMut;

use crate::Error;
use crate::cuda::driver::Address;

const SLAB_BYTES: usize = 32 << 20;

pub(in crate::cuda) struct HostPool {
    pages: usize,
    page_bytes: usize,
    slab_pages: usize,
    slabs: Vec<OnceLock<Slab>>,
}

struct Slab {
    memory: MmapMut,
    /// Where the device finds it.
    address: Address,
}

impl HostPool {
    pub fn new(pages: usize, page_bytes: usize) -> Self {
        let slab_pages = (SLAB_BYTES / page_bytes).max(1);
        let slabs = (0..pages.div_ceil(slab_pages)).map(|_| OnceLock::new());
        Self {
            pages,
            page_bytes,
            slab_pages,
            slabs: slabs.collect(),
        }
    }

    /// The address of the `index`th host page, whose slots lie one after another.
    pub fn address(&self, index: usize) -> Result<Address, Error> {
        let cell = &self.slabs[index / self.slab_pages];
        let within = index % self.slab_pages;
        let slab = match cell.get() {
            Some(slab) => slab,
            None => {
                let pages = self.slab_pages.min(self.pages - (index - within));
                let slab = Slab::pin(pages * self.page_bytes).map_err(|cause| {
                    Error::Memory(format!(
                        "cannot pin host memory: {cause}; lower --host-budget"
                    ))
                })?;
                cell.get_or_init(|| slab)
            }
        };
        Ok(slab.address + (within * self.page_bytes) as u64)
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
