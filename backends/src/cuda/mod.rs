//! The CUDA back end: burn-cuda owns the memory, and kernels built with NVRTC run on it.
//!
//! A step that only decodes is one graph launch. Its sampled tokens land in mapped host memory and
//! also stay on the device, where the next step picks them up.

mod audit;
mod blas;
mod coded;
mod compile;
mod copier;
mod driver;
mod experts;
mod forward;
mod host_pool;
mod inputs;
mod kernels;
mod lane;
mod linear_tile;
mod load;
mod memory;
mod products;
mod rows;
mod tiling;
mod transfer;
mod wire;

use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::{
    Backend, Capacity, Dispatch, Error, Finished, LaneId, Step, StreamId, Transfer, Transferred,
};
use driver::Stream;
use forward::{Loaded, Pass};
use lane::{Lane, MAX_GRAPHS};
pub(crate) use load::probe;
use memory::Allocator;
use transfer::Movers;

/// How long to poll for a step's end before dozing between polls.
const SPIN: Duration = Duration::from_millis(2);
const DOZE: Duration = Duration::from_micros(50);

/// Fields drop in order: streams and movers wait for their work, then memory goes, and the context last.
pub(crate) struct CudaBackend {
    capacity: Capacity,
    step_stream: Stream,
    /// Each is created when a session first runs with it, and reused after that.
    session_streams: Vec<Option<Arc<Stream>>>,
    movers: Movers,
    /// In the order of submission.
    in_flight: Vec<InFlight>,
    lanes: Vec<Lane>,
    loaded: Loaded,
    _allocator: Allocator,
}

struct InFlight {
    lane: LaneId,
    draws: usize,
}

impl CudaBackend {
    fn session_stream(&mut self, id: StreamId) -> Result<&Arc<Stream>, Error> {
        Ok(match &mut self.session_streams[id.0 as usize] {
            Some(stream) => stream,
            vacant => vacant.insert(Arc::new(Stream::new()?)),
        })
    }

    /// The earliest step that has ended.
    fn first_ended(&self) -> Result<Option<usize>, Error> {
        let mut found = None;
        // A later step's end implies that of earlier ones on its stream, so look at those after it.
        for (index, step) in self.in_flight.iter().enumerate().rev() {
            if self.lanes[step.lane.0].ended.has_happened()? {
                found = Some(index);
            }
        }
        Ok(found)
    }
}

impl Backend for CudaBackend {
    fn capacity(&self) -> &Capacity {
        &self.capacity
    }

    fn driver_bytes(&self) -> Option<u64> {
        let (free, total) = cudarc::driver::result::mem_get_info().ok()?;
        Some((total - free) as u64)
    }

    fn submit(&mut self, step: &Step<'_>) -> Result<(), Error> {
        self.capacity.assert_fits(step);
        assert!(self.in_flight.iter().all(|other| other.lane != step.lane));
        for row in &step.rows {
            self.session_stream(row.stream)?;
        }
        let own = self.session_streams[step.rows[0].stream.0 as usize].as_deref();
        let stream = match step.dispatch {
            Dispatch::Batched => &self.step_stream,
            Dispatch::Serial | Dispatch::Streams => own.expect("created above"),
        };
        if let (Dispatch::Serial, Some(previous)) = (step.dispatch, self.in_flight.last()) {
            stream.wait_for(&self.lanes[previous.lane.0].ended)?;
        }

        let lane = &mut self.lanes[step.lane.0];
        let extent = lane.scratch.inputs.write(&step.rows, &self.capacity.kv)?;
        // SAFETY: the step fits, the lane was free and now holds it, and a graph is replayed only
        // for steps of its own extent. Streams are drained before any memory is dropped.
        unsafe {
            let pass = Pass::new(&self.loaded, &lane.scratch, stream, extent);
            let graphs = &mut lane.graphs;
            let known = graphs
                .iter()
                .position(|(other, _)| *other == extent)
                .and_then(|index| graphs.remove(index));
            let capture = || {
                // Another thread that synchronises the whole device spoils a capture. A real fault
                // shows again in the plain launch.
                let graph = stream.capture(|| pass.launch());
                graph
                    .inspect_err(|cause| tracing::debug!(%cause, "a graph capture failed"))
                    .ok()
                    .map(|graph| (extent, graph))
            };
            if extent.prefill_spans == 0 && extent.draws == extent.tokens {
                graphs.extend(known.or_else(capture));
                graphs.drain(..graphs.len().saturating_sub(MAX_GRAPHS));
            }
            match graphs.back().filter(|(latest, _)| *latest == extent) {
                Some((_, graph)) => graph.launch(stream),
                None => pass.launch(),
            }
            .map_err(Error::into_fatal)?;
        }
        lane.ended.record(stream).map_err(Error::into_fatal)?;
        let draws = step.rows.iter().map(|row| row.draws.len()).sum();
        self.in_flight.push(InFlight {
            lane: step.lane,
            draws,
        });
        Ok(())
    }

    fn collect(&mut self) -> Result<Finished, Error> {
        assert!(!self.in_flight.is_empty(), "no step is in flight");
        let started = Instant::now();
        loop {
            if let Some(index) = self.first_ended()? {
                let InFlight { lane, draws } = self.in_flight.remove(index);
                return Ok(Finished {
                    lane,
                    experts: self.lanes[lane.0].scratch.experts.distinct.values()[0] as usize,
                    sampled: self.lanes[lane.0].sampled(draws),
                });
            } else if started.elapsed() < SPIN {
                std::thread::yield_now();
            } else {
                std::thread::sleep(DOZE);
            }
        }
    }

    fn transfer(&mut self, id: StreamId, transfer: Transfer) -> Result<(), Error> {
        self.capacity.assert_transfer_fits(id, &transfer);
        let stream = self.session_stream(id)?.clone();
        self.movers.queue(id, stream, transfer);
        Ok(())
    }

    fn transferred(&mut self) -> Option<Transferred> {
        self.movers.ended.try_recv().ok()
    }

    #[cfg(test)]
    fn poison(&mut self) {
        for buffer in &self.loaded.kv_buffers {
            self._allocator.fill(buffer, 0xff).unwrap();
        }
    }

    #[cfg(test)]
    fn synchronize(&self) {
        // This fails while another test's thread captures a graph. A real fault shows in the next step.
        let _ = cudarc::driver::result::ctx::synchronize();
    }
}
