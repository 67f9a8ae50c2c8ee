//! The contract between the step thread and a device.

use std::collections::HashSet;

use crate::{
    Dispatch, Error, Input, KvLayout, LaneId, MAX_TOP_LOGPROBS, PAGE_TOKENS, PageId, Sampled, Step,
    StreamId, Transfer, Transferred,
};

/// Streams beyond those that sessions may keep, so that one without a stream can always be parked.
pub const PARKING_STREAMS: usize = 2;

/// The draws that a single-session lane has room for.
const NARROW_DRAWS: usize = 8;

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
    /// [`Error::Memory`] means that there was no room for the draws' adjustments and masks. Nothing
    /// was queued then, and the back end can still be used.
    fn submit(&mut self, step: &Step<'_>) -> Result<(), Error>;

    /// Waits for a submitted step to end. Steps that share a stream end in the order of submission.
    fn collect(&mut self) -> Result<Finished, Error>;

    /// Queues a transfer on a stream that has no work in flight, and returns at once.
    fn transfer(&mut self, stream: StreamId, transfer: Transfer) -> Result<(), Error>;

    /// A transfer that has ended, if there is one. It never waits.
    fn transferred(&mut self) -> Option<Transferred>;

    /// The memory that is taken on a GPU, as its driver counts it, if it does.
    fn driver_bytes(&self) -> Option<u64> {
        None
    }

    /// Fills the whole KV pool with NaN, so that tests catch any use of an unwritten position.
    #[cfg(test)]
    fn poison(&mut self);

    /// Waits for the whole device. Only then does NVIDIA's racecheck let go of its records, which are up to a gigabyte a step.
    #[cfg(test)]
    fn synchronize(&self) {}
}

/// A step that has left the device.
#[derive(Debug)]
pub struct Finished {
    /// The lane that is free again.
    pub lane: LaneId,
    /// One for each draw, in row order; `None` where the logits were not finite.
    pub sampled: Vec<Option<Sampled>>,
    /// The distinct experts that ran, summed over the layers.
    pub experts: usize,
}

/// The most that one step on a lane can hold.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct LaneShape {
    /// Sessions in the step. One that draws several times counts that often.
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
            rows: self.rows.min(NARROW_DRAWS),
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
    /// The layers that have experts.
    pub expert_layers: usize,
    /// How KV is laid out in pages.
    pub kv: KvLayout,
    /// Back ends with the same format give a model's KV the same bytes.
    pub kv_format: String,
    /// Pages on the device. Their ids start at 0.
    pub pages: usize,
    /// Pages in host memory, which only transfers can use. Their ids follow the device's.
    pub host_pages: usize,
    /// Whether the device's pages are host memory too, which is taken only as they are first used.
    pub unified_memory: bool,
    /// Streams in the pool, counting [`PARKING_STREAMS`].
    pub streams: usize,
    /// The first two lanes are the widest, and alike.
    pub lanes: Vec<LaneShape>,
    /// About how many more tokens double the time of a step that has one.
    pub doubling_tokens: usize,
    /// The mode to use unless another is asked for.
    pub default_dispatch: Dispatch,
    /// How batched steps were found to differ from serial ones on this device. They are not to be used then.
    pub batching_fault: Option<String>,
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
        assert!(step.rows.iter().map(|row| row.width()).sum::<usize>() <= lane.rows);
        assert!(step.rows.iter().map(|row| row.token_count()).sum::<usize>() <= lane.tokens());
        let in_vocab = |token: u32| (token as usize) < self.vocab_size;
        let mut streams = HashSet::with_capacity(step.rows.len());
        for row in &step.rows {
            assert!((row.stream.0 as usize) < self.streams && streams.insert(row.stream));
            assert!(row.start < row.end() && row.end() <= self.max_context);
            if let Input::Tokens(tokens) = row.input {
                assert!(tokens.iter().copied().all(in_vocab));
            }
            assert!(row.draws.len() <= row.token_count());
            for draw in &row.draws {
                assert!(
                    draw.mask
                        .is_none_or(|mask| mask.len() == self.vocab_size.div_ceil(32))
                );
                assert!(draw.adjustments.iter().all(|entry| in_vocab(entry.token)));
                assert!(draw.sampler.top_logprobs <= MAX_TOP_LOGPROBS);
            }
            assert_eq!(row.tables.len(), self.kv.sights.len());
            for (table, sight) in row.tables.iter().zip(&self.kv.sights) {
                assert!(
                    table.kept == sight.kept_pages()
                        && table.skipped <= sight.skippable_pages(row.start)
                );
                assert!((table.skipped + table.pages.len()) * PAGE_TOKENS >= row.end());
                assert!(
                    table
                        .pages
                        .iter()
                        .all(|page| (page.0 as usize) < self.pages)
                );
            }
        }
    }

    /// The same for a transfer.
    pub fn assert_transfer_fits(&self, stream: StreamId, transfer: &Transfer) {
        assert!((stream.0 as usize) < self.streams);
        let on_device = |page: PageId| (page.0 as usize) < self.pages;
        let exists = |page: PageId| (page.0 as usize) < self.pages + self.host_pages;
        assert!(match transfer {
            Transfer::Copy(pairs) => pairs
                .iter()
                .all(|&(from, to)| from != to && exists(from) && exists(to)),
            Transfer::Read(parts) => parts.iter().all(|part| on_device(part.page)),
            Transfer::Write(pages, bytes) => {
                pages.iter().copied().all(on_device)
                    && bytes.len() == pages.len() * self.kv.page_bytes()
            }
        });
    }
}
