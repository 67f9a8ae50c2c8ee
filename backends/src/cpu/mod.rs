//! The CPU back end: vectorised kernels over weights in Flex tensors, on one thread pool.

mod attention;
mod batch;
mod coded;
mod epilogue;
mod experts;
mod forward;
mod linear;
mod memory;
mod order;
mod pages;
mod rows;
mod sample;
mod simd;
mod transfer;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};

use crate::model::WeightsDigest;
use crate::threads::Threads;
use crate::{
    Backend, Capacity, Dispatch, Error, Finished, LaneId, LaneShape, LoadOptions, Model,
    PARKING_STREAMS, Step, StreamId, Transfer, Transferred,
};
use batch::Batch;
use forward::{Loaded, Scratch};
use linear::Packed;
use memory::Buffer;
use order::{Event, spawn_after};
pub(crate) use simd::Isa;

const MAX_ROWS: usize = 64;
const PREFILL_TOKENS: usize = 256;
const NARROW_LANES: usize = 2;

/// A lane, its scratch, and the step's results unless a kernel panicked.
type Ended = (LaneId, Scratch, Option<Finished>);

pub(crate) struct CpuBackend {
    capacity: Capacity,
    loaded: Arc<Loaded>,
    /// `None` while a step has it.
    lanes: Vec<Option<Scratch>>,
    streams: Vec<Event>,
    /// The latest step that had the device to itself.
    exclusive: Event,
    /// Holds at most one message for each lane.
    ended: (Sender<Ended>, Receiver<Ended>),
    /// Holds at most one message for each stream.
    transferred: (Sender<Transferred>, Receiver<Transferred>),
    threads: Threads,
}

impl CpuBackend {
    pub fn open(
        isa: Isa,
        model: &Model,
        options: &LoadOptions,
        progress: &dyn Fn(u64, u64),
    ) -> Result<Self, Error> {
        let program = &model.program;
        let (pages, host_pages) = options.unified_pages(program)?;
        crate::budget::announce(program, pages);
        let threads = Threads::start(options.threads)?;
        let mut digest = WeightsDigest::default();
        let matrices =
            model.load_matrices(&threads.pool, progress, &mut digest, |matrix, values| {
                threads.pool.install(|| Packed::new(&values, matrix))
            })?;
        let buffer_len = (pages + host_pages) * program.kv.slot_len;
        let kv_buffers = (0..program.kv.depth).map(|_| Buffer::zeroed(buffer_len));
        let widest = LaneShape {
            rows: MAX_ROWS,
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
            expert_layers: program.experts().count(),
            kv: program.kv.clone(),
            kv_format: model.kv_format(digest, &format!("cpu ({})", isa.name()))?,
            pages,
            host_pages,
            unified_memory: true,
            streams: options.max_sessions.min(pages) + PARKING_STREAMS,
            lanes: widest.with_narrow_lanes(NARROW_LANES),
            doubling_tokens: isa.doubling_tokens(),
            default_dispatch: Dispatch::Batched,
            batching_fault: None,
        };
        let loaded = Loaded {
            isa,
            program: program.clone(),
            matrices,
            vectors: model.load_vectors()?,
            kv_buffers: kv_buffers.collect::<Result<_, _>>()?,
            last_sampled: (0..capacity.streams).map(|_| 0.into()).collect(),
        };
        let lanes = capacity
            .lanes
            .iter()
            .map(|&lane| Some(Scratch::new(program, lane)));
        Ok(Self {
            loaded: Arc::new(loaded),
            lanes: lanes.collect(),
            streams: vec![Event::default(); capacity.streams],
            exclusive: Event::default(),
            ended: channel(),
            transferred: channel(),
            threads,
            capacity,
        })
    }
}

impl Backend for CpuBackend {
    fn capacity(&self) -> &Capacity {
        &self.capacity
    }

    fn submit(&mut self, step: &Step<'_>) -> Result<(), Error> {
        self.capacity.assert_fits(step);
        let lane = step.lane;
        let batch = Batch::new(step);
        let mut scratch = self.lanes[lane.0].take().expect("the lane is free");
        let loaded = self.loaded.clone();
        let ended = self.ended.0.clone();
        let job = move || {
            let forward = AssertUnwindSafe(|| loaded.forward(&batch, &mut scratch));
            let finished = catch_unwind(forward)
                .ok()
                .map(|(sampled, experts)| Finished {
                    lane,
                    sampled,
                    experts,
                });
            let _ = ended.send((lane, scratch, finished));
        };

        let members = || step.rows.iter().map(|row| row.stream.0 as usize);
        let exclusive = step.dispatch != Dispatch::Streams;
        let after = members().map(|stream| &self.streams[stream]);
        let after = after.chain(exclusive.then_some(&self.exclusive));
        let event = spawn_after(&self.threads.pool, after, job);
        for stream in members() {
            self.streams[stream] = event.clone();
        }
        if exclusive {
            self.exclusive = event;
        }
        Ok(())
    }

    fn collect(&mut self) -> Result<Finished, Error> {
        assert!(
            self.lanes.iter().any(Option::is_none),
            "no step is in flight"
        );
        let (lane, scratch, finished) = self.ended.1.recv().expect("this holds a sender");
        self.lanes[lane.0] = Some(scratch);
        finished.ok_or_else(|| Error::DeviceFailed("a CPU kernel panicked".into()))
    }

    fn transfer(&mut self, stream: StreamId, transfer: Transfer) -> Result<(), Error> {
        self.capacity.assert_transfer_fits(stream, &transfer);
        let loaded = self.loaded.clone();
        let ended = self.transferred.0.clone();
        let job = move || {
            // SAFETY: a transfer has its pages to itself, as `Transfer` demands.
            let outcome = Ok(unsafe { loaded.transfer(&transfer) });
            let _ = ended.send(Transferred { stream, outcome });
        };
        let latest = &mut self.streams[stream.0 as usize];
        *latest = spawn_after(&self.threads.pool, [&*latest], job);
        Ok(())
    }

    fn transferred(&mut self) -> Option<Transferred> {
        self.transferred.1.try_recv().ok()
    }

    #[cfg(test)]
    fn poison(&mut self) {
        let len = self.capacity.pages * self.capacity.kv.slot_len;
        assert!(self.lanes.iter().all(Option::is_some));
        for buffer in &self.loaded.kv_buffers {
            // SAFETY: no step is in flight.
            unsafe { buffer.shared().write(0, len) }.fill(half::bf16::NAN);
        }
    }
}
