//! The CPU back end: vectorised kernels over weights in Flex tensors, on one thread pool.

mod attention;
mod delta_net;
mod drafter;
mod elementwise;
mod epilogue;
mod experts;
mod forward;
mod fp8;
mod linear;
mod memory;
mod pages;
mod quantized;
mod sample;
mod simd;
mod state;
mod streams;
mod transfer;
mod unpacked;

use std::collections::HashMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};

use crate::backend::{Batch, Checked, Executor, sampled_slots};
use crate::model::WeightsDigest;
use crate::plan::{Plan, Target};
use crate::threads::Threads;
use crate::{
    Capacity, Dispatch, Error, FinishedStep, FinishedTransfer, LoadOptions, Model, PARKING_STREAMS,
    SampledToken, StreamId, Transfer, WorkspaceId, WorkspaceSize,
};
use forward::{LoadedModel, Workspace};
use linear::Packed;
use memory::Buffer;
pub(crate) use simd::Isa;
use streams::{Event, spawn_after};

const TARGET: Target = Target {
    name: "cpu",
    norm_into_linear: true,
    norms_per_add: 0,
    softcap_into_linear: false,
};
const MAX_SEQUENCES: usize = 64;
const PREFILL_TOKENS: usize = 256;
const NARROW_WORKSPACES: usize = 2;

struct EndedStep {
    id: WorkspaceId,
    workspace: Workspace,
    /// `None` if a kernel panicked.
    finished: Option<FinishedStep>,
}

/// A step whose forward pass has run.
struct ComputedStep {
    batch: Batch<'static>,
    workspace: Workspace,
    /// The drafts, and how many experts ran; `None` if a kernel panicked.
    outcome: Option<(Vec<Option<SampledToken>>, usize)>,
}

impl ComputedStep {
    fn sample(mut self, loaded: &LoadedModel) -> EndedStep {
        let id = self.batch.workspace;
        let finished = self.outcome.and_then(|(drafts, experts)| {
            let sample = AssertUnwindSafe(|| loaded.sample(&self.batch, &mut self.workspace));
            Some(FinishedStep {
                workspace: id,
                sampled: catch_unwind(sample).ok()?,
                drafts,
                experts,
            })
        });
        EndedStep {
            id,
            workspace: self.workspace,
            finished,
        }
    }
}

/// The work that a step's jobs run after.
#[derive(Clone)]
struct Ordering {
    streams: Vec<usize>,
    is_exclusive: bool,
}

pub(crate) struct CpuBackend {
    loaded: Arc<LoadedModel>,
    /// `None` while a step has it.
    workspaces: Vec<Option<Workspace>>,
    /// The steps that wait for their masks, by workspace.
    unsampled: HashMap<usize, (Ordering, Receiver<ComputedStep>)>,
    streams: Vec<Event>,
    /// The latest step that had the device to itself.
    exclusive: Event,
    /// Holds at most one message for each workspace.
    ended: (Sender<EndedStep>, Receiver<EndedStep>),
    /// Holds at most one message for each stream.
    transferred: (Sender<FinishedTransfer>, Receiver<FinishedTransfer>),
    threads: Threads,
}

impl CpuBackend {
    pub fn open(
        isa: Isa,
        model: &Model,
        options: &LoadOptions,
        progress: &dyn Fn(u64, u64),
    ) -> Result<Checked<Self>, Error> {
        let program = &model.program;
        let plan = Plan::new(program, TARGET)?;
        let (pages, host_pages) = options.unified_pages(program)?;
        crate::budget::log_memory_use(program, pages);
        let threads = Threads::start(options.threads)?;
        let mut digest = WeightsDigest::default();
        let matrices =
            model.load_matrices(&threads.pool, progress, &mut digest, |matrix, values| {
                threads.pool.install(|| Packed::new(&values, matrix))
            })?;
        let buffer_len = (pages + host_pages) * program.kv.slot_len;
        let kv_buffers = (0..program.kv.depth).map(|_| Buffer::zeroed(buffer_len));
        let widest = WorkspaceSize {
            sequences: MAX_SEQUENCES,
            prefill_tokens: options.prefill_chunk.unwrap_or(PREFILL_TOKENS),
        };
        let capacity = Capacity {
            device: format!(
                "cpu ({}, {} threads)",
                isa.name(),
                threads.pool.current_num_threads()
            ),
            vocab_size: program.vocab_size,
            max_context: options.max_context,
            expert_layers: program.expert_layers(),
            kv: program.kv.clone(),
            kv_format: model.kv_format(digest, &format!("cpu ({})", isa.name()))?,
            pages,
            host_pages,
            unified_memory: true,
            streams: options.max_sessions.min(pages) + PARKING_STREAMS,
            workspaces: widest.with_single_sequence_workspaces(NARROW_WORKSPACES, program),
            samples_in_slices: false,
            doubling_tokens: isa.doubling_tokens(),
            drafter: program.drafter_info(),
            image_input: program.image_input,
            default_dispatch: Dispatch::Batched,
            batch_invariance_fault: None,
        };
        let loaded = LoadedModel {
            isa,
            program: program.clone(),
            plan,
            matrices,
            vectors: model.load_vectors()?,
            kv_buffers: kv_buffers.collect::<Result<_, _>>()?,
            last_sampled: (0..sampled_slots(capacity.streams, &capacity.workspaces))
                .map(|_| 0.into())
                .collect(),
            states: (0..if program.state_width() > 0 {
                capacity.streams
            } else {
                0
            })
                .map(|_| Default::default())
                .collect(),
        };
        let workspaces = capacity
            .workspaces
            .iter()
            .map(|&size| Some(Workspace::new(&loaded, size)));
        let backend = Self {
            workspaces: workspaces.collect(),
            unsampled: HashMap::new(),
            loaded: Arc::new(loaded),
            streams: vec![Event::default(); capacity.streams],
            exclusive: Event::default(),
            ended: channel(),
            transferred: channel(),
            threads,
        };
        Ok(Checked::new(capacity, backend))
    }

    fn queue(&mut self, ordering: &Ordering, job: impl FnOnce() + Send + 'static) {
        let after = ordering.streams.iter().map(|&stream| &self.streams[stream]);
        let after = after.chain(ordering.is_exclusive.then_some(&self.exclusive));
        let event = spawn_after(&self.threads.pool, after, job);
        for &stream in &ordering.streams {
            self.streams[stream] = event.clone();
        }
        if ordering.is_exclusive {
            self.exclusive = event;
        }
    }
}

impl Executor for CpuBackend {
    unsafe fn submit(&mut self, batch: Batch<'_>) -> Result<(), Error> {
        let batch = batch.into_owned();
        let id = batch.workspace;
        let streams = batch
            .sequences
            .iter()
            .map(|sequence| sequence.stream.0 as usize);
        let ordering = Ordering {
            streams: streams.collect(),
            is_exclusive: batch.dispatch != Dispatch::Streams,
        };
        let hand_over = batch.has_late_masks().then(|| {
            let (sender, receiver) = channel();
            self.unsampled.insert(id.0, (ordering.clone(), receiver));
            sender
        });
        let mut workspace = self.workspaces[id.0].take().expect("the workspace is free");
        let loaded = self.loaded.clone();
        let ended = self.ended.0.clone();
        self.queue(&ordering, move || {
            let passes = || {
                (
                    loaded.draft(&batch, &mut workspace),
                    loaded.forward(&batch, &mut workspace),
                )
            };
            let outcome = catch_unwind(AssertUnwindSafe(passes)).ok();
            let computed = ComputedStep {
                batch,
                workspace,
                outcome,
            };
            match hand_over {
                Some(sampling_job) => drop(sampling_job.send(computed)),
                None => drop(ended.send(computed.sample(&loaded))),
            }
        });
        Ok(())
    }

    unsafe fn bind_masks(&mut self, workspace: WorkspaceId, masks: &[&[u32]]) -> Result<(), Error> {
        let (ordering, computed) = self
            .unsampled
            .remove(&workspace.0)
            .expect("it waits for them");
        let masks = Vec::from_iter(masks.iter().map(|mask| mask.to_vec()));
        let loaded = self.loaded.clone();
        let ended = self.ended.0.clone();
        self.queue(&ordering, move || {
            let mut computed = computed.recv().expect("the forward pass has ended");
            let late = computed
                .batch
                .samples
                .iter_mut()
                .filter(|sample| sample.has_late_mask());
            for (sample, mask) in late.zip(masks) {
                sample.mask = Some(mask.into());
            }
            let _ = ended.send(computed.sample(&loaded));
        });
        Ok(())
    }

    fn collect(&mut self) -> Result<FinishedStep, Error> {
        let ended = self.ended.1.recv().expect("this holds a sender");
        self.workspaces[ended.id.0] = Some(ended.workspace);
        ended
            .finished
            .ok_or_else(|| Error::DeviceFailed("a CPU kernel panicked".into()))
    }

    unsafe fn transfer(&mut self, stream: StreamId, transfer: Transfer) -> Result<(), Error> {
        let loaded = self.loaded.clone();
        let ended = self.transferred.0.clone();
        let job = move || {
            // SAFETY: the validator keeps other work off the transfer's pages until it has been reported.
            let outcome = Ok(unsafe { loaded.transfer(&transfer) });
            let _ = ended.send(FinishedTransfer { stream, outcome });
        };
        let latest = &mut self.streams[stream.0 as usize];
        *latest = spawn_after(&self.threads.pool, [&*latest], job);
        Ok(())
    }

    fn transferred(&mut self) -> Option<FinishedTransfer> {
        self.transferred.1.try_recv().ok()
    }

    #[cfg(test)]
    unsafe fn poison(&mut self, capacity: &Capacity) {
        let len = capacity.pages * capacity.kv.slot_len;
        for buffer in &self.loaded.kv_buffers {
            // SAFETY: no step is in flight.
            unsafe { buffer.shared().write(0, len) }.fill(half::bf16::NAN);
        }
    }
}
