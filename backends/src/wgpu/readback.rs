//! Brings a submission's results to the host, with proof that it ran.
//!
//! wgpu reports a Metal command buffer that has failed as finished, and its results are then those of earlier work. So each
//! submission uploads a serial number, which its last kernel copies and which must come back with the results.

use super::adapter::Gpu;
use super::kernels::Kernel;
use super::memory::{Allocator, Buffer};
use super::pipelines::{Bound, Pipelines};
use crate::Error;

/// The results follow the serial number at this offset.
const RESULTS: u64 = wgpu::MAP_ALIGNMENT;

pub(super) struct Readback {
    /// Memory that the host can read. burn's pools have none to lend.
    raw: wgpu::Buffer,
    result_bytes: u64,
    serial: u32,
    sent: Buffer,
    echoed: Buffer,
    pub echo: Bound,
}

impl Readback {
    pub fn new(
        allocator: &Allocator,
        pipelines: &mut Pipelines,
        bytes: usize,
    ) -> Result<Self, Error> {
        let gpu = &allocator.gpu;
        let request = wgpu::BufferDescriptor {
            label: None,
            size: RESULTS + bytes as u64,
            usage: wgpu::BufferUsages::MAP_READ | wgpu::BufferUsages::COPY_DST,
            mapped_at_creation: false,
        };
        let sent = allocator.reserve(4)?;
        let echoed = allocator.reserve(4)?;
        Ok(Self {
            raw: gpu.guard(|| Ok(gpu.device.create_buffer(&request)))?,
            result_bytes: 0,
            serial: 0,
            echo: pipelines.bind(gpu, Kernel::Echo, [&sent, &echoed])?,
            sent,
            echoed,
        })
    }

    /// Records `kernels` as one pass, which a new serial number goes through.
    pub fn record_kernels(
        &mut self,
        gpu: &Gpu,
        encoder: &mut wgpu::CommandEncoder,
        kernels: impl FnOnce(&mut wgpu::ComputePass<'_>),
    ) {
        self.serial = self.serial.wrapping_add(1);
        gpu.queue
            .write_buffer(&self.sent.raw, 0, &self.serial.to_le_bytes());
        let mut pass = encoder.begin_compute_pass(&Default::default());
        kernels(&mut pass);
        self.echo.dispatch(&mut pass, [1, 1]);
    }

    /// Records a copy of the first `bytes` of `results`, and of the serial number. It may be in a later submission than the kernels.
    pub fn record_copy(
        &mut self,
        encoder: &mut wgpu::CommandEncoder,
        results: &Buffer,
        bytes: usize,
    ) {
        self.result_bytes = bytes as u64;
        encoder.copy_buffer_to_buffer(&results.raw, 0, &self.raw, RESULTS, self.result_bytes);
        encoder.copy_buffer_to_buffer(&self.echoed.raw, 0, &self.raw, 0, 4);
    }

    /// Records both.
    pub fn record(
        &mut self,
        gpu: &Gpu,
        encoder: &mut wgpu::CommandEncoder,
        kernels: impl FnOnce(&mut wgpu::ComputePass<'_>),
        results: &Buffer,
        bytes: usize,
    ) {
        self.record_kernels(gpu, encoder, kernels);
        self.record_copy(encoder, results, bytes);
    }

    /// Calls `done` when the encoder's work has ended, with whether the results can be read.
    pub fn map_after(
        &self,
        encoder: &wgpu::CommandEncoder,
        done: impl FnOnce(bool) + Send + 'static,
    ) {
        let range = ..RESULTS + self.result_bytes;
        encoder.map_buffer_on_submit(&self.raw, wgpu::MapMode::Read, range, |outcome| {
            done(outcome.is_ok())
        });
    }

    /// Hands the results of work that has ended to `read`.
    pub fn read<T>(&mut self, gpu: &Gpu, read: impl FnOnce(&[u8]) -> T) -> Result<T, Error> {
        gpu.check()?;
        let bytes = self.raw.get_mapped_range(..RESULTS + self.result_bytes);
        let value = bytes
            .starts_with(&self.serial.to_le_bytes())
            .then(|| read(&bytes[RESULTS as usize..]));
        drop(bytes);
        self.raw.unmap();
        value.ok_or_else(|| gpu.lose("it was lost, as a command buffer failed; the system may have run out of GPU memory or time"))
    }
}
