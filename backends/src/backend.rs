//! The contract between the step thread and a device.

use std::collections::HashSet;

use crate::{
    Dispatch, Error, Input, KvLayout, LaneId, MAX_TOP_LOGPROBS, PAGE_TOKENS, Program, Sampled, Step,
};

/// A loaded model on a device, with its KV pool and its streams.
///
/// Steps are queued by [`submit`](Self::submit) and run without further help from the caller.
/// It stays on the thread that opened it, and after an error it can only be dropped. The dispatch
/// mode may change only while no step is in flight.
pub trait Backend {
    /// What this back end can hold and run. It never changes.
    fn capacity(&self) -> &Capacity;

    /// Queues a step and returns at once.
    ///
    /// Until the step is collected, steps of other streams must not write the pages that it uses.
    fn submit(&mut self, step: &Step<'_>) -> Result<(), Error>;

    /// Waits for a submitted step to end. Steps that share a stream end in the order of submission.
    fn collect(&mut self) -> Result<Finished, Error>;

    /// Fills the whole KV pool with NaN, so that tests catch any use of an unwritten position.
    #[cfg(test)]
    fn poison(&mut self);
}

/// A step that has left the device.
#[derive(Debug)]
pub struct Finished {
    /// The lane that is free again.
    pub lane: LaneId,
    /// One for each row that drew, in row order; `None` where the logits were not finite.
    pub sampled: Vec<Option<Sampled>>,
}

/// The most that one step on a lane can hold.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct LaneShape {
    /// Sessions in the step.
    pub rows: usize,
    /// Tokens of rows that are still reading a prompt. Decoding rows come on top.
    pub prefill_tokens: usize,
}

impl LaneShape {
    pub(crate) fn tokens(self) -> usize {
        self.rows + self.prefill_tokens
    }

    /// Two lanes of this shape, one running and one queued, then `narrow` single-session lanes
    /// for [`Dispatch::Streams`].
    pub(crate) fn with_narrow_lanes(self, narrow: usize) -> Vec<Self> {
        let single = Self {
            rows: 1,
            prefill_tokens: self.prefill_tokens.min(256),
        };
        [vec![self; 2], vec![single; narrow]].concat()
    }
}

/// The fixed limits of a loaded back end.
#[derive(Debug, Clone)]
pub struct Capacity {
    /// The device, in words.
    pub device: String,
    /// Token ids are below this.
    pub vocab_size: usize,
    /// Positions are below this.
    pub max_context: usize,
    /// How KV is laid out in pages.
    pub kv: KvLayout,
    /// Pages in the pool.
    pub pages: usize,
    /// Streams in the pool.
    pub streams: usize,
    /// The first two lanes are the widest, and alike.
    pub lanes: Vec<LaneShape>,
}

impl Capacity {
    /// Panics unless `step` stays inside these limits. Kernels rely on this for memory safety.
    pub fn assert_fits(&self, step: &Step<'_>) {
        let lane = self.lanes[step.lane.0];
        let max_rows = match step.dispatch {
            Dispatch::Batched => lane.rows,
            Dispatch::Serial | Dispatch::Streams => 1,
        };
        assert!((1..=max_rows).contains(&step.rows.len()));
        assert!(step.rows.iter().map(|row| row.token_count()).sum::<usize>() <= lane.tokens());
        let in_vocab = |token: u32| (token as usize) < self.vocab_size;
        let mut streams = HashSet::with_capacity(step.rows.len());
        for row in &step.rows {
            assert!((row.stream.0 as usize) < self.streams && streams.insert(row.stream));
            assert!(row.start < row.end() && row.end() <= self.max_context);
            if let Input::Tokens(tokens) = row.input {
                assert!(tokens.iter().copied().all(in_vocab));
            }
            if let Some(draw) = &row.draw {
                assert!(draw.adjustments.iter().all(|entry| in_vocab(entry.token)));
                assert!(draw.sampler.top_logprobs <= MAX_TOP_LOGPROBS);
            }
            assert_eq!(row.tables.len(), self.kv.windows.len());
            for (table, &window) in row.tables.iter().zip(&self.kv.windows) {
                assert!(table.first * PAGE_TOKENS <= KvLayout::first_visible(window, row.start));
                assert!((table.first + table.pages.len()) * PAGE_TOKENS >= row.end());
                assert!(
                    table
                        .pages
                        .iter()
                        .all(|page| (page.0 as usize) < self.pages)
                );
            }
        }
    }
}

/// How much of the device to use.
#[derive(Debug, Clone, Copy)]
pub struct LoadOptions {
    /// Bytes of KV; by default most of the device's free memory.
    pub kv_budget: Option<u64>,
    /// The longest history, at most the model's own context.
    pub max_context: usize,
    /// With `max_context`, this caps the default budget at what could ever be used.
    pub max_sessions: usize,
    /// The most prompt tokens in one step; by default what suits the device.
    pub prefill_chunk: Option<usize>,
    /// CPU threads for computing and loading; by default one for each core.
    pub threads: Option<usize>,
}

impl LoadOptions {
    /// The size of the KV pool in pages, given the bytes that the device has left for it.
    pub(crate) fn pool_pages(&self, program: &Program, free_bytes: u64) -> Result<usize, Error> {
        let kv = &program.kv;
        let page_bytes = kv.page_bytes() as u64;
        let least = page_bytes * kv.windows.len() as u64;
        let mib = |bytes: u64| bytes >> 20;
        let budget = match self.kv_budget {
            Some(budget) if budget > free_bytes => {
                return Err(Error::Memory(format!(
                    "the KV budget is {} MiB but the device has {} MiB left; lower --kv-budget",
                    mib(budget),
                    mib(free_bytes)
                )));
            }
            Some(budget) => budget,
            None => {
                let session = least * self.max_context.div_ceil(PAGE_TOKENS) as u64;
                (free_bytes / 10 * 9).min(session.saturating_mul(self.max_sessions as u64))
            }
        };
        if budget < least {
            return Err(Error::Memory(format!(
                "a KV budget of {budget} bytes holds nothing, as {PAGE_TOKENS} tokens of this \
                 model take {least} bytes; raise --kv-budget or free some memory"
            )));
        }
        Ok((budget / page_bytes).min(i32::MAX as u64) as usize)
    }
}
