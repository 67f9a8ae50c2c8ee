//! Device memory: flat burn tensors, whose addresses the kernels use directly.

use std::any::Any;

use burn_cuda::{Cuda, CudaDevice};
use burn_tensor::Tensor;
use bytemuck::Pod;
use cubecl::Runtime;
use cubecl::client::ComputeClient;
use cubecl::cuda::CudaRuntime;
use cudarc::driver::{result, sys};

use super::{Address, Context, Stream};
use crate::Error;

fn failed(cause: impl std::fmt::Display) -> Error {
    Error::DeviceFailed(cause.to_string())
}

/// Makes buffers. burn keeps a memory pool for each thread, so this stays on one.
pub(in crate::cuda) struct Allocator {
    device: CudaDevice,
    client: ComputeClient<CudaRuntime>,
    /// For copies while loading.
    pub stream: Stream,
    pub context: Context,
}

/// A live allocation.
pub(in crate::cuda) struct Buffer {
    pub address: Address,
    pub bytes: usize,
    _owners: Box<dyn Any>,
}

/// Memory straight from the driver, for a table that is larger than burn allows.
struct DriverAllocation(Address);

impl DriverAllocation {
    fn buffer(bytes: usize) -> Result<Buffer, Error> {
        // SAFETY: the thread is in the context, and the memory is freed once, on drop.
        let address = unsafe { result::malloc_sync(bytes) }?;
        Ok(Buffer {
            address,
            bytes,
            _owners: Box::new(Self(address)),
        })
    }
}

impl Drop for DriverAllocation {
    fn drop(&mut self) {
        // SAFETY: the address came from `malloc_sync`. The call waits for any work that still uses it.
        let _ = unsafe { result::free_sync(self.0) };
    }
}

impl Allocator {
    pub fn new(index: usize) -> Result<Self, Error> {
        let context = Context::enter(index)?;
        let device = CudaDevice::new(index);
        let client = CudaRuntime::client(&device);
        Ok(Self {
            device,
            client,
            stream: Stream::new()?,
            context,
        })
    }

    /// The most bytes that burn gives one buffer, which is a quarter of the card.
    pub fn max_bytes(&self) -> usize {
        self.client.properties().memory.max_page_size as usize
    }

    /// A buffer of undefined contents.
    pub fn reserve(&self, bytes: usize) -> Result<Buffer, Error> {
        // burn panics when it runs out.
        if bytes as u64 > self.context.free_bytes()? {
            return Err(Error::Memory(format!(
                "the GPU has no room for a buffer of {} MiB; free some of its memory, or lower \
                 --prefill-chunk or --kv-budget",
                bytes >> 20
            )));
        }
        if bytes > self.max_bytes() {
            return DriverAllocation::buffer(bytes);
        }
        // Persistent memory is sized exactly, where pooled memory comes in pages of gigabytes.
        let device = &self.device;
        let empty = |len: usize| Tensor::<Cuda, 1>::empty([len], device);
        let tensor = self
            .client
            .memory_persistent_allocation(bytes.div_ceil(4).max(1), empty);
        let tensor = tensor.map_err(failed)?.into_primitive().tensor();
        let resource = self
            .client
            .get_resource(tensor.handle.clone())
            .map_err(failed)?;
        // The allocation is ordered on burn's stream, which ours know nothing of.
        self.synchronize()?;
        let address = resource.resource().ptr;
        Ok(Buffer {
            address,
            bytes,
            _owners: Box::new((tensor, resource)),
        })
    }

    pub fn zeroed(&self, bytes: usize) -> Result<Buffer, Error> {
        let buffer = self.reserve(bytes)?;
        self.fill(&buffer, 0)?;
        Ok(buffer)
    }

    /// Sets every byte of a buffer that no step is using.
    pub fn fill(&self, buffer: &Buffer, byte: u8) -> Result<(), Error> {
        // SAFETY: the buffer is live and has this many bytes, which may be none.
        unsafe { sys::cuMemsetD8Async(buffer.address, byte, buffer.bytes, self.stream.raw()) }
            .result()?;
        self.stream.synchronize()
    }

    pub fn upload<T: Pod>(&self, values: &[T]) -> Result<Buffer, Error> {
        let buffer = self.reserve(size_of_val(values))?;
        // SAFETY: the buffer is as large as `values`, which outlives the copy.
        unsafe { result::memcpy_htod_async(buffer.address, values, self.stream.raw()) }?;
        self.stream.synchronize()?;
        Ok(buffer)
    }

    /// Hands the memory of dropped buffers back to the driver.
    pub fn trim(&self) -> Result<(), Error> {
        self.client.memory_cleanup();
        self.client.flush().map_err(failed)?;
        self.synchronize()
    }

    fn synchronize(&self) -> Result<(), Error> {
        cubecl::future::block_on(self.client.sync()).map_err(failed)
    }
}

impl Drop for Allocator {
    fn drop(&mut self) {
        let _ = self.trim();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    #[ignore = "needs an NVIDIA GPU"]
    fn a_buffer_can_take_more_than_a_quarter_of_the_card() {
        crate::cuda::probe(0).unwrap();
        let allocator = Allocator::new(0).unwrap();
        let bytes = allocator.max_bytes() + (1 << 20);
        let buffer = allocator.reserve(bytes).unwrap();
        allocator.fill(&buffer, 7).unwrap();
        let mut last = [0_u8];
        // SAFETY: the buffer has this byte.
        unsafe { result::memcpy_dtoh_sync(&mut last, buffer.address + bytes as u64 - 1) }.unwrap();
        assert_eq!(last, [7]);
    }
}
