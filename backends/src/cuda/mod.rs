//! The CUDA back end: burn-cuda owns the memory, and kernels built with NVRTC run on it.
//!
//! A step that only decodes is one graph launch. Its sampled tokens land in mapped host memory and
//! also stay on the device, where the next step picks them up.

mod abi;
#[cfg(feature = "vision")]
mod burn_ops;
mod driver;
mod forward;
mod gemm;
mod inputs;
mod jit;
mod load;
mod padding;
mod spans;
mod transfer;
mod workspace;

use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::backend::{Batch, Executor};
use crate::plan::Target;
use crate::{Dispatch, Error, FinishedStep, FinishedTransfer, StreamId, Transfer, WorkspaceId};
#[cfg(feature = "vision")]
pub(crate) use burn_ops::{burn_device, cache_burn_kernels};
use driver::{Allocator, Stream};
use forward::{LoadedModel, Pass};
use inputs::{GraphKey, Inputs};
pub(crate) use load::{describe, probe};
use transfer::TransferThreads;
use workspace::Workspace;

/// The linear kernels read bf16, so each norm is computed once, apart from the linears that read it.
const TARGET: Target = Target {
    name: "cuda",
    norm_into_linear: false,
    norms_per_add: abi::MAX_NORMED_OUTPUTS,
    softcap_into_linear: false,
};

/// How long to poll for a step's end before sleeping between polls.
const SPIN: Duration = Duration::from_millis(2);
const POLL_INTERVAL: Duration = Duration::from_micros(50);

/// Fields drop in order: streams and transfer threads wait for their work, then memory goes, and the context last.
pub(crate) struct CudaBackend {
    /// Runs batched steps.
    step_stream: Stream,
    /// Each is created when a session first runs with it, and reused after that.
    session_streams: Vec<Option<Arc<Stream>>>,
    transfer_threads: TransferThreads,
    /// The steps in flight, in the order of submission.
    in_flight: Vec<InFlight>,
    /// The steps that wait for their masks.
    unsampled: Vec<InFlight>,
    /// About when the oldest step in flight began to run.
    oldest_started: Instant,
    workspaces: Vec<Workspace>,
    loaded: LoadedModel,
    _allocator: Allocator,
}

struct InFlight {
    workspace: WorkspaceId,
    draft_passes: usize,
    key: GraphKey,
    /// The session's stream that it runs on, unless it is batched.
    stream: Option<Arc<Stream>>,
}

impl CudaBackend {
    fn session_stream(&mut self, id: StreamId) -> Result<&Arc<Stream>, Error> {
        Ok(match &mut self.session_streams[id.0 as usize] {
            Some(stream) => stream,
            vacant => vacant.insert(Arc::new(Stream::new()?)),
        })
    }

    /// Marks the end of a step whose kernels have all been launched.
    fn end_launches(&mut self, step: InFlight) -> Result<(), Error> {
        let stream = step.stream.as_deref().unwrap_or(&self.step_stream);
        let ended = &self.workspaces[step.workspace.0].ended;
        ended.record(stream).map_err(Error::into_fatal)?;
        if self.in_flight.is_empty() {
            self.oldest_started = Instant::now();
        }
        self.in_flight.push(step);
        Ok(())
    }

    /// The earliest step that has ended.
    fn first_ended(&self) -> Result<Option<usize>, Error> {
        let mut found = None;
        // A later step's end implies that of earlier ones on its stream, so look at those after it.
        for (index, step) in self.in_flight.iter().enumerate().rev() {
            if self.workspaces[step.workspace.0].ended.has_happened()? {
                found = Some(index);
            }
        }
        Ok(found)
    }

    fn await_first_ended(&self, timeout: Duration) -> Result<Option<usize>, Error> {
        let started = Instant::now();
        loop {
            let found = self.first_ended()?;
            if found.is_some() || started.elapsed() >= timeout {
                return Ok(found);
            } else if self.oldest_started.elapsed() < SPIN {
                std::thread::yield_now();
            } else {
                std::thread::sleep(POLL_INTERVAL);
            }
        }
    }
}

impl Executor for CudaBackend {
    fn driver_bytes(&self) -> Option<u64> {
        let (free, total) = cudarc::driver::result::mem_get_info().ok()?;
        Some((total - free) as u64)
    }

    unsafe fn submit(&mut self, batch: Batch<'_>) -> Result<(), Error> {
        for sequence in &batch.sequences {
            self.session_stream(sequence.stream)?;
        }
        let own = self.session_streams[batch.sequences[0].stream.0 as usize].clone();
        let own = own.filter(|_| batch.dispatch != Dispatch::Batched);
        let stream = own.as_deref().unwrap_or(&self.step_stream);
        if let (Dispatch::Serial, Some(previous)) = (batch.dispatch, self.in_flight.last()) {
            stream.wait_for(&self.workspaces[previous.workspace.0].ended)?;
        }

        let workspace = &mut self.workspaces[batch.workspace.0];
        let key = workspace
            .scratch
            .inputs
            .write(&batch, &self.loaded.program)?;
        let mut passes = Vec::new();
        for (index, (pass, graphs)) in batch
            .draft_passes
            .iter()
            .zip(&mut workspace.draft_graphs)
            .enumerate()
        {
            let key = workspace.scratch.draft_inputs[index].write(pass, &self.loaded.program)?;
            passes.push((Some(index), key, Some(graphs)));
        }
        passes.push((
            None,
            key,
            key.only_decodes().then_some(&mut workspace.graphs),
        ));
        for (draft_pass, key, graphs) in passes {
            // SAFETY: the step has been validated, and the workspace was free and now holds it. A graph is
            // replayed only for passes with its own key. Streams are drained before any memory is dropped.
            let launched = unsafe {
                let pass = Pass::new(&self.loaded, &workspace.scratch, stream, draft_pass, key);
                match graphs.and_then(|graphs| {
                    graphs.get_or_capture(key, || stream.capture(|| pass.launch()))
                }) {
                    Some(graph) => graph.launch(stream),
                    None => pass.launch(),
                }
            };
            launched.map_err(Error::into_fatal)?;
        }
        let step = InFlight {
            workspace: batch.workspace,
            draft_passes: batch.draft_passes.len(),
            key,
            stream: own,
        };
        if key.has_late_masks {
            self.unsampled.push(step);
            return Ok(());
        }
        self.end_launches(step)
    }

    unsafe fn bind_masks(&mut self, id: WorkspaceId, masks: &[&[u32]]) -> Result<(), Error> {
        let index = self.unsampled.iter().position(|step| step.workspace == id);
        let step = self.unsampled.remove(index.expect("it waits for them"));
        let scratch = &mut self.workspaces[id.0].scratch;
        scratch.inputs.write_late_masks(masks);
        let stream = step.stream.as_deref().unwrap_or(&self.step_stream);
        // SAFETY: the workspace still holds the validated step, and now its masks too.
        let pass = unsafe { Pass::new(&self.loaded, scratch, stream, None, step.key) };
        pass.sample().map_err(Error::into_fatal)?;
        self.end_launches(step)
    }

    fn wait_for_step(&mut self, timeout: Duration) -> Result<bool, Error> {
        Ok(self.await_first_ended(timeout)?.is_some())
    }

    fn collect(&mut self) -> Result<FinishedStep, Error> {
        let index = self.await_first_ended(Duration::MAX)?;
        let InFlight {
            workspace,
            draft_passes,
            ..
        } = self.in_flight.remove(index.expect("the wait has no limit"));
        self.oldest_started = Instant::now();
        let buffers = &mut self.workspaces[workspace.0];
        Ok(FinishedStep {
            workspace,
            experts: buffers.scratch.distinct_experts.values()[0] as usize,
            sampled: buffers.scratch.inputs.sampled().collect(),
            drafts: buffers.scratch.draft_inputs[..draft_passes]
                .iter_mut()
                .flat_map(Inputs::sampled)
                .collect(),
        })
    }

    unsafe fn transfer(&mut self, id: StreamId, transfer: Transfer) -> Result<(), Error> {
        let stream = self.session_stream(id)?.clone();
        self.transfer_threads.queue(id, stream, transfer);
        Ok(())
    }

    fn transferred(&mut self) -> Option<FinishedTransfer> {
        self.transfer_threads.ended.try_recv().ok()
    }

    #[cfg(test)]
    unsafe fn poison(&mut self, _: &crate::Capacity) {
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
