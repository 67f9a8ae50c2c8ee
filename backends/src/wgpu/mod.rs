//! The wgpu back end, on Metal or Vulkan: burn-wgpu owns the memory, and CubeCL kernels run on it.
//!
//! The kernels are bound to their buffers once, and recorded straight onto wgpu encoders. The device has
//! one queue, so a session has no stream of its own here: steps and transfers run in the order of
//! their submission.

mod adapter;
mod inputs;
mod kernels;
mod launch;
mod launches;
mod limits;
mod load;
mod memory;
mod pipelines;
mod tiling;
mod transfer;
mod workspace;

#[cfg(test)]
mod tests;

use std::collections::VecDeque;

use crate::backend::{Batch, Executor};
use crate::{Error, FinishedStep, FinishedTransfer, StreamId, Transfer, WorkspaceId};
pub(crate) use adapter::{describe, probe};
use load::LoadedModel;
use transfer::TransferWorker;
use workspace::Workspace;

pub(crate) struct WgpuBackend {
    /// The workspaces of the steps in flight, in the order of submission.
    in_flight: VecDeque<WorkspaceId>,
    workspaces: Vec<Workspace>,
    worker: TransferWorker,
    /// Declared last, as it frees what has been dropped.
    loaded: LoadedModel,
}

impl Drop for WgpuBackend {
    /// burn may give a dropped buffer to another runtime, so work in flight must end first.
    fn drop(&mut self) {
        let _ = self.loaded.allocator.finish();
    }
}

impl Executor for WgpuBackend {
    unsafe fn submit(&mut self, batch: Batch<'_>) -> Result<(), Error> {
        self.workspaces[batch.workspace.0].submit(&mut self.loaded, &batch)?;
        self.in_flight.push_back(batch.workspace);
        Ok(())
    }

    fn collect(&mut self) -> Result<FinishedStep, Error> {
        let id = self.in_flight.pop_front().expect("a step is in flight");
        self.workspaces[id.0].collect(id, &self.loaded)
    }

    unsafe fn transfer(&mut self, stream: StreamId, transfer: Transfer) -> Result<(), Error> {
        self.worker.queue(stream, transfer);
        Ok(())
    }

    fn transferred(&mut self) -> Option<FinishedTransfer> {
        self.worker.advance(&self.loaded)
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
