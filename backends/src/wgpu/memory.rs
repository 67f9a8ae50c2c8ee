//! Device memory: flat burn tensors, whose wgpu buffers the kernels bind directly.

use std::any::Any;
use std::sync::Arc;
use std::sync::mpsc::{TryRecvError, channel};
use std::time::Duration;

use burn_tensor::Tensor;
use burn_wgpu::{CubeBackend, WgpuRuntime};
use bytemuck::Pod;
use cubecl::Runtime;
use cubecl::client::ComputeClient;

use super::adapter::Gpu;
use crate::Error;

pub(crate) type Burn = CubeBackend<WgpuRuntime, f32, i32, u32>;

/// Uploads pass through staging memory, so they go in pieces of this size.
const UPLOAD_BYTES: usize = 64 << 20;

pub(super) fn exhausted() -> Error {
    Error::Memory(
        "the GPU is out of memory; free some of it, lower --kv-budget, or use a smaller model"
            .into(),
    )
}

fn failed(cause: impl std::fmt::Display) -> Error {
    Error::DeviceFailed(cause.to_string())
}

/// burn's name for the adapter, and the bytes that are free on it.
#[cfg(feature = "vision")]
pub(crate) fn burn_device() -> Result<(burn_wgpu::WgpuDevice, u64), Error> {
    let gpu = Gpu::shared()?;
    Ok((
        gpu.burn.clone(),
        gpu.memory()
            .free_bytes
            .unwrap_or_else(|| crate::budget::Ram::now().available),
    ))
}

/// Makes buffers. burn keeps a memory pool for each thread, so this stays on one.
pub(super) struct Allocator {
    pub gpu: Arc<Gpu>,
    client: ComputeClient<WgpuRuntime>,
}

/// A live allocation.
pub(super) struct Buffer {
    pub raw: wgpu::Buffer,
    pub bytes: usize,
    _owners: Box<dyn Any>,
}

impl Allocator {
    pub fn new(gpu: Arc<Gpu>) -> Self {
        Self {
            client: WgpuRuntime::client(&gpu.burn),
            gpu,
        }
    }

    /// A buffer of undefined contents. It must fit one binding.
    pub fn reserve(&self, bytes: usize) -> Result<Buffer, Error> {
        self.gpu.check()?;
        // Persistent memory is a wgpu buffer of its own, so that wgpu can tell its uses from others'.
        let bytes = bytes.max(1).next_multiple_of(16);
        let device = &self.gpu.burn;
        let empty = |len: usize| Tensor::<Burn, 1>::empty([len], device);
        let tensor = self.client.memory_persistent_allocation(bytes / 4, empty);
        let tensor = tensor.map_err(failed)?.into_primitive().tensor();
        let resource = self
            .client
            .get_resource(tensor.handle.clone())
            .map_err(failed)?;
        assert_eq!(resource.resource().offset, 0);
        let buffer = Buffer {
            raw: resource.resource().buffer.clone(),
            bytes,
            _owners: Box::new((tensor, resource)),
        };
        match self.write(&buffer, 0, &[0; 4]) {
            Ok(()) => Ok(buffer),
            Err(_) => self.gpu.check().and(Err(exhausted())),
        }
    }

    fn write(&self, buffer: &Buffer, offset: u64, bytes: &[u8]) -> Result<(), Error> {
        self.gpu.guard(|| {
            self.gpu.queue.write_buffer(&buffer.raw, offset, bytes);
            Ok(())
        })
    }

    pub fn upload<T: Pod>(&self, values: &[T]) -> Result<Buffer, Error> {
        let buffer = self.reserve(size_of_val(values))?;
        self.fill(&buffer, bytemuck::cast_slice(values))?;
        Ok(buffer)
    }

    /// Writes the start of a buffer that no step is using.
    pub fn fill(&self, buffer: &Buffer, bytes: &[u8]) -> Result<(), Error> {
        for (offset, piece) in (0..).step_by(UPLOAD_BYTES).zip(bytes.chunks(UPLOAD_BYTES)) {
            self.write(buffer, offset, piece)?;
            if piece.len() >= UPLOAD_BYTES / 64 {
                self.finish()?;
            }
        }
        Ok(())
    }

    /// Waits for all that has been written or submitted.
    pub fn finish(&self) -> Result<(), Error> {
        let (done, ended) = channel();
        let index = self.gpu.guard(|| Ok(self.gpu.queue.submit([])))?;
        self.gpu
            .queue
            .on_submitted_work_done(move || _ = done.send(()));
        while ended.try_recv() == Err(TryRecvError::Empty) {
            self.gpu.poll(&index, Duration::MAX)?;
        }
        Ok(())
    }
}

impl Drop for Allocator {
    /// Hands the memory of dropped buffers back to the driver.
    fn drop(&mut self) {
        if self.gpu.check().is_ok() {
            self.client.memory_cleanup();
            let _ = self.client.flush();
            let _ = self.finish();
        }
    }
}
