//! The contract between the step thread and a device.

mod batch;
#[cfg(any(feature = "wgpu", test))]
pub(crate) mod batch_invariance;
mod checked;
mod drafts;
mod images;
mod states;
mod step;
mod transfer;
mod validator;

use std::time::Duration;

use crate::{Error, KvLayout, Program, SampledToken};
pub(crate) use batch::Batch;
#[cfg(feature = "wgpu")]
pub(crate) use batch::BatchSequence;
pub(crate) use checked::{Checked, Executor};
pub(crate) use drafts::sampled_slots;
pub use drafts::{DraftMethod, DrafterInfo};
pub use images::{Embeddings, ImageInput, ImageRows};
pub(crate) use states::BatchState;
#[cfg(any(feature = "cuda", feature = "wgpu"))]
pub(crate) use states::state_record;
pub use step::{
    Dispatch, Input, PageId, PageTable, Sequence, StatePages, StateUpdate, Step, StreamId,
    WorkspaceId,
};
pub use transfer::{FinishedTransfer, PageContent, PagePart, Transfer};
pub use validator::WorkValidator;

/// Streams beyond those that sessions may keep, so that one without a stream can always be parked.
pub const PARKING_STREAMS: usize = 2;

/// The samples that a single-session workspace has room for.
const NARROW_SAMPLES: usize = 8;

/// A loaded model on a device, with its KV pool and its streams.
///
/// Steps are queued by [`submit`](Self::submit) and run without further help from the caller. A back
/// end stays on the thread that opened it, and after an error it can only be dropped.
///
/// # Panics
/// Work that breaks a rule of [`WorkValidator`] is refused with a panic, before any kernel sees it.
pub trait Backend {
    /// What this back end can hold and run. It never changes.
    fn capacity(&self) -> &Capacity;

    /// Queues a step and returns at once.
    ///
    /// [`Error::Memory`] means that there was no room for the samples' adjustments and masks, or for images' rows. Nothing
    /// was queued then, and the back end can still be used.
    fn submit(&mut self, step: &Step<'_>) -> Result<(), Error>;

    /// Gives a step its masks, one for each [`crate::LATE_MASK`] in order, and queues its sampling. Until then only its forward
    /// pass is queued: it cannot be waited for, and no step may be submitted that would have to run after it.
    fn bind_masks(&mut self, workspace: WorkspaceId, masks: &[&[u32]]) -> Result<(), Error>;

    /// Waits up to `timeout` for a submitted step to end, and says whether it is time to [`collect`](Self::collect).
    /// A back end whose kernels need the caller's core says so at once.
    fn wait_for_step(&mut self, _timeout: Duration) -> Result<bool, Error> {
        Ok(true)
    }

    /// Waits for a submitted step to end. Steps that share a stream end in the order of submission.
    fn collect(&mut self) -> Result<FinishedStep, Error>;

    /// Queues a transfer on a stream that has no work in flight, and returns at once.
    fn transfer(&mut self, stream: StreamId, transfer: Transfer) -> Result<(), Error>;

    /// A transfer that has ended, if there is one. It never waits.
    fn transferred(&mut self) -> Option<FinishedTransfer>;

    /// The GPU memory in use, if the driver reports it.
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
pub struct FinishedStep {
    /// The workspace that is free again.
    pub workspace: WorkspaceId,
    /// One for each sample request, in the order of the step's sequences; `None` where the logits were not finite.
    pub sampled: Vec<Option<SampledToken>>,
    /// The tokens of each [`Input::Drafted`], in the same order. Where the drafter's logits were not finite, the token was 0.
    pub drafts: Vec<Option<SampledToken>>,
    /// The distinct experts that ran, summed over the layers.
    pub experts: usize,
}

/// The largest step that fits a workspace, which is the scratch memory of one step in flight.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct WorkspaceSize {
    /// The most sequences. One that samples several times, to verify a draft, counts that often.
    pub sequences: usize,
    /// The token budget for chunked prefill. Decoding sequences come on top.
    pub prefill_tokens: usize,
}

impl WorkspaceSize {
    pub(crate) fn tokens(self) -> usize {
        self.sequences + self.prefill_tokens
    }

    /// Two workspaces of this size, for the running step and the queued one, then `narrow` single-session workspaces
    /// for [`Dispatch::Streams`]. Each has further room for a tile of an image, if `program` cannot cut one.
    pub(crate) fn with_single_sequence_workspaces(
        self,
        narrow: usize,
        program: &Program,
    ) -> Vec<Self> {
        let single = Self {
            sequences: self.sequences.min(NARROW_SAMPLES),
            prefill_tokens: self.prefill_tokens.min(256),
        };
        let mut sizes = [vec![self; 2], vec![single; narrow]].concat();
        for size in &mut sizes {
            size.prefill_tokens += program.image_input.map_or(0, |input| input.block_tokens);
        }
        sizes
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
    /// The first two workspaces are the widest, and alike.
    pub workspaces: Vec<WorkspaceSize>,
    /// Whether a step with no late mask may sample after all of its tokens, and not only after [`WorkspaceSize::sequences`] of them.
    pub samples_in_slices: bool,
    /// Roughly how many extra tokens make a one-token step take twice as long. Speculation weighs drafts by it.
    pub doubling_tokens: usize,
    /// The drafter that was loaded with the model.
    pub drafter: Option<DrafterInfo>,
    /// How steps take images, if the model was loaded to see them.
    pub image_input: Option<ImageInput>,
    /// The mode to use unless another is asked for.
    pub default_dispatch: Dispatch,
    /// Why this device is not batch-invariant, if the start-up check found so. Batched dispatch must not be used then.
    pub batch_invariance_fault: Option<String>,
}
