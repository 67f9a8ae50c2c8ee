//! The wgpu back end, on Metal or Vulkan: burn-wgpu owns the memory, and CubeCL kernels run on it.
//!
//! The kernels are bound to their buffers once, and recorded straight onto wgpu encoders. A session's
//! stream is the encoders of its own steps and transfers, which the device's one queue runs in the
//! order of their submission.

mod adapter;
mod inputs;
mod kernels;
mod lane;
mod launch;
mod limits;
mod load;
mod memory;
mod pipelines;
mod plan;
mod transfer;

#[cfg(test)]
mod tests;

use std::collections::VecDeque;

use crate::{Backend, Capacity, Error, Finished, LaneId, Step, StreamId, Transfer, Transferred};
pub(crate) use adapter::probe;
use lane::Lane;
use load::Loaded;
use transfer::Mover;

pub(crate) struct WgpuBackend {
    capacity: Capacity,
    /// In the order of submission.
    in_flight: VecDeque<LaneId>,
    lanes: Vec<Lane>,
    mover: Mover,
    /// Declared last, as it frees what has been dropped.
    loaded: Loaded,
}

impl Drop for WgpuBackend {
    /// burn may give a dropped buffer to another runtime, so work in flight must end first.
    fn drop(&mut self) {
        let _ = self.loaded.allocator.finish();
    }
}

impl Backend for WgpuBackend {
    fn capacity(&self) -> &Capacity {
        &self.capacity
    }

    fn submit(&mut self, step: &Step<'_>) -> Result<(), Error> {
        self.capacity.assert_fits(step);
        assert!(!self.in_flight.contains(&step.lane));
        self.lanes[step.lane.0].submit(&mut self.loaded, &step.rows)?;
        self.in_flight.push_back(step.lane);
        Ok(())
    }

    fn collect(&mut self) -> Result<Finished, Error> {
        let lane = self.in_flight.pop_front().expect("a step is in flight");
        let (sampled, experts) = self.lanes[lane.0].collect(&self.loaded)?;
        Ok(Finished {
            lane,
            sampled,
            experts,
        })
    }

    fn transfer(&mut self, stream: StreamId, transfer: Transfer) -> Result<(), Error> {
        self.capacity.assert_transfer_fits(stream, &transfer);
        self.mover.queue(stream, transfer);
        Ok(())
    }

    fn transferred(&mut self) -> Option<Transferred> {
        self.mover.advance(&self.loaded)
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
    fn poison(&mut self) {
        for bank in self.loaded.kv_banks.iter().flatten() {
            self.loaded
                .allocator
                .fill(bank, &vec![0xff; bank.bytes])
                .unwrap();
        }
    }
}
