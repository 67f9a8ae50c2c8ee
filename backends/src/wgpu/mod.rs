//! The wgpu back end, on Metal or Vulkan: burn-wgpu owns the memory, and CubeCL kernels run on it.
//!
//! The kernels are bound to their buffers once, and recorded straight onto wgpu encoders. Each session has a
//! stream for its own steps and transfers, and batched steps have one more.

mod adapter;
mod gpu_memory;
mod inputs;
mod kernels;
mod launch;
mod launches;
mod limits;
mod load;
mod memory;
mod pipelines;
mod readback;
mod stream;
mod tiling;
mod transfer;
mod workspace;

#[cfg(test)]
mod tests;

use std::collections::VecDeque;
use std::time::Duration;

use crate::backend::{Batch, Executor};
use crate::{Dispatch, Error, FinishedStep, FinishedTransfer, StreamId, Transfer, WorkspaceId};
pub(crate) use adapter::{describe, probe};
use load::LoadedModel;
#[cfg(feature = "vision")]
pub(crate) use memory::{Burn, burn_device};
use stream::Stream;
use transfer::TransferWorker;
use workspace::Workspace;

pub(crate) struct WgpuBackend {
    /// The steps in flight, in the order of submission, which is the order in which they end.
    in_flight: VecDeque<InFlight>,
    /// The steps that wait for their masks.
    unsampled: Vec<InFlight>,
    /// One for each session's stream id, and last the one for batched steps.
    streams: Vec<Stream>,
    workspaces: Vec<Workspace>,
    worker: TransferWorker,
    /// Declared last, as it frees what has been dropped.
    loaded: LoadedModel,
}

#[derive(Clone, Copy)]
struct InFlight {
    workspace: WorkspaceId,
    /// An index into the streams.
    stream: usize,
}

impl Drop for WgpuBackend {
    /// burn may give a dropped buffer to another runtime, so work in flight must end first.
    fn drop(&mut self) {
        let _ = self.loaded.allocator.finish();
    }
}

impl Executor for WgpuBackend {
    unsafe fn submit(&mut self, batch: Batch<'_>) -> Result<(), Error> {
        let workspace = batch.workspace;
        let stream = match batch.dispatch {
            Dispatch::Batched => self.streams.len() - 1,
            Dispatch::Serial | Dispatch::Streams => batch.sequences[0].stream.0 as usize,
        };
        self.workspaces[workspace.0].submit(&mut self.loaded, &mut self.streams[stream], &batch)?;
        let step = InFlight { workspace, stream };
        match batch.has_late_masks() {
            true => self.unsampled.push(step),
            false => self.in_flight.push_back(step),
        }
        Ok(())
    }

    unsafe fn bind_masks(&mut self, id: WorkspaceId, masks: &[&[u32]]) -> Result<(), Error> {
        let index = self.unsampled.iter().position(|step| step.workspace == id);
        let step = self.unsampled.remove(index.expect("it waits for them"));
        let gpu = &self.loaded.allocator.gpu;
        self.workspaces[id.0].bind_masks(gpu, &mut self.streams[step.stream], masks)?;
        self.in_flight.push_back(step);
        Ok(())
    }

    fn wait_for_step(&mut self, timeout: Duration) -> Result<bool, Error> {
        let oldest = self.in_flight.front().expect("a step is in flight");
        self.streams[oldest.stream].wait(&self.loaded.allocator.gpu, timeout)
    }

    fn collect(&mut self) -> Result<FinishedStep, Error> {
        self.wait_for_step(Duration::MAX)?;
        let InFlight { workspace, stream } = self.in_flight.pop_front().expect("it has ended");
        self.streams[stream].retire();
        self.workspaces[workspace.0].collect(workspace, &self.loaded)
    }

    unsafe fn transfer(&mut self, stream: StreamId, transfer: Transfer) -> Result<(), Error> {
        self.worker.queue(stream, transfer);
        Ok(())
    }

    fn transferred(&mut self) -> Option<FinishedTransfer> {
        self.worker.advance(&self.loaded, &mut self.streams)
    }

    fn driver_bytes(&self) -> Option<u64> {
        Some(
            self.loaded
                .allocator
                .gpu
                .device
                .generate_allocator_report()?
                .total_reserved_bytes,
        )
    }

    #[cfg(test)]
    unsafe fn poison(&mut self, _: &crate::Capacity) {
        for bank in self.loaded.kv_banks.iter().flatten() {
            self.loaded
                .allocator
                .fill(bank, &vec![0xff; bank.bytes])
                .unwrap();
        }
    }
}
