//! A runtime's settings.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

#[cfg(doc)]
use crate::Runtime;
use crate::{Device, Dispatch, KvDtype, KvWindow, Weights};

pub(crate) const DEFAULT_MAX_SESSIONS: usize = 16_384;

/// How far start-up has come.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub enum Progress<'a> {
    /// A file is coming from the hub.
    Download {
        /// Its name.
        file: &'a str,
        /// Bytes so far.
        done: u64,
        /// Bytes in all.
        total: u64,
    },
    /// The weights are going onto the device.
    Load {
        /// Bytes so far.
        done: u64,
        /// Bytes in all.
        total: u64,
    },
}

/// The drafter for speculative decoding. One step verifies a whole draft, and accepts a token only if it
/// is the one that would have been sampled, so this changes speed and never a result.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Speculation {
    /// Nothing is drafted.
    #[default]
    Off,
    /// From earlier in the session's own history, which suits replies that copy.
    Ngram,
    /// From a folder or a hub id that holds a DFlash drafter or a Gemma 4 assistant for the model, or a smaller model with the same vocabulary.
    Model(PathBuf),
    /// From the layer for multi-token prediction in the model's own checkpoint, which Qwen3.5 and later have.
    Mtp,
}

pub(crate) type OnProgress = Arc<dyn Fn(Progress<'_>) + Send + Sync>;

/// Settings for a [`Runtime`]. Values are checked by [`start`](Self::start).
///
/// ```
/// use actorlm::{Device, Dispatch, Runtime};
///
/// # #[tokio::main] async fn main() -> Result<(), actorlm::Error> {
/// # let folder = "tests/fixtures/tiny-bf16";
/// let runtime = Runtime::builder(folder)
///     .device(Device::Cpu)
///     .dispatch(Dispatch::Serial)
///     .kv_budget(64 << 20)
///     .start()
///     .await?;
/// assert_eq!(runtime.admin().stats().await?.kv_budget_bytes, 64 << 20);
/// # Ok(()) }
/// ```
#[derive(Clone)]
#[must_use]
pub struct RuntimeBuilder {
    pub(crate) model: PathBuf,
    pub(crate) device: Device,
    pub(crate) dispatch: Option<Dispatch>,
    pub(crate) kv_budget: Option<u64>,
    pub(crate) kv_dtype: KvDtype,
    pub(crate) kv_window: Option<KvWindow>,
    pub(crate) host_budget: Option<u64>,
    pub(crate) history_budget: Option<u64>,
    pub(crate) park_after: Option<Duration>,
    pub(crate) expire_after: Option<Duration>,
    pub(crate) prefix_sharing: bool,
    pub(crate) vision: bool,
    pub(crate) state_dir: Option<PathBuf>,
    pub(crate) migrates_state: bool,
    pub(crate) parent: Option<ractor::ActorCell>,
    pub(crate) max_context: Option<usize>,
    pub(crate) max_sessions: usize,
    pub(crate) prefill_chunk: Option<usize>,
    pub(crate) threads: Option<usize>,
    pub(crate) weights: Weights,
    pub(crate) speculation: Speculation,
    pub(crate) times_drafts: bool,
    pub(crate) draft_tokens: Option<usize>,
    pub(crate) allow_faults: bool,
    pub(crate) random_weights: bool,
    pub(crate) random_weights_tokenizer: Option<PathBuf>,
    pub(crate) on_progress: OnProgress,
}

impl RuntimeBuilder {
    pub(crate) fn new(model: &Path) -> Self {
        Self {
            model: model.to_owned(),
            device: Device::Auto,
            dispatch: None,
            kv_budget: None,
            kv_dtype: KvDtype::Bf16,
            kv_window: None,
            host_budget: None,
            history_budget: None,
            park_after: None,
            expire_after: None,
            prefix_sharing: true,
            vision: true,
            state_dir: None,
            migrates_state: false,
            parent: None,
            max_context: None,
            max_sessions: DEFAULT_MAX_SESSIONS,
            prefill_chunk: None,
            threads: None,
            weights: Weights::Auto,
            speculation: Speculation::Off,
            times_drafts: true,
            draft_tokens: None,
            allow_faults: false,
            random_weights: false,
            random_weights_tokenizer: None,
            on_progress: Arc::new(|_| ()),
        }
    }

    /// Where to run; by default on a GPU if there is one, else on the CPU.
    pub fn device(self, device: Device) -> Self {
        Self { device, ..self }
    }

    /// How steps reach the device; by default serial on wgpu, and batched elsewhere. It changes
    /// speed and never a result.
    pub fn dispatch(self, dispatch: Dispatch) -> Self {
        Self {
            dispatch: Some(dispatch),
            ..self
        }
    }

    /// Bytes for all sessions' KV; by default 90% of the device's free memory, and 45% on wgpu. On
    /// the CPU, memory is taken only as it is used.
    pub fn kv_budget(self, bytes: u64) -> Self {
        Self {
            kv_budget: Some(bytes),
            ..self
        }
    }

    /// How keys and values are stored; by default in bf16.
    pub fn kv_dtype(self, kv_dtype: KvDtype) -> Self {
        Self { kv_dtype, ..self }
    }

    /// Has sliding layers keep less than the model's own window. Full-attention layers stay exact. It
    /// changes the model's output, and a model with no sliding layers is refused.
    pub fn kv_window(self, window: KvWindow) -> Self {
        Self {
            kv_window: Some(window),
            ..self
        }
    }

    /// Bytes of host memory for parked sessions' KV; by default a quarter of RAM, or 0 for a GPU that
    /// shares the host's memory. It is taken only as it is used. Past it, and with 0, KV is dropped and computed again on use.
    pub fn host_budget(self, bytes: u64) -> Self {
        Self {
            host_budget: Some(bytes),
            ..self
        }
    }

    /// Bytes of host memory for all sessions' tokens, messages, tools and template arguments; by default
    /// an eighth of RAM. When it is full, idle sessions give way as they do at
    /// [`max_sessions`](Self::max_sessions), and then calls fail with [`Error::HistoryBudget`](crate::Error::HistoryBudget).
    pub fn history_budget(self, bytes: u64) -> Self {
        Self {
            history_budget: Some(bytes),
            ..self
        }
    }

    /// Parks a session that has been idle this long, even with memory to spare. By default that is a
    /// minute on a GPU with memory of its own, and never on the CPU.
    pub fn park_after(self, idle: Duration) -> Self {
        Self {
            park_after: Some(idle),
            ..self
        }
    }

    /// Closes a session that has been idle this long, labelled or not; by default never.
    pub fn expire_after(self, idle: Duration) -> Self {
        Self {
            expire_after: Some(idle),
            ..self
        }
    }

    /// Whether a model that has a vision tower takes images; by default it does. The tower is loaded for the first image, and
    /// the default KV budget leaves room for it. Without it, images are refused.
    pub fn vision(self, vision: bool) -> Self {
        Self { vision, ..self }
    }

    /// Whether the prefix cache is on, so that sessions that begin alike share KV; by default it is. It never changes a result,
    /// but the time to a first token can tell one session that another began the same way.
    pub fn prefix_sharing(self, prefix_sharing: bool) -> Self {
        Self {
            prefix_sharing,
            ..self
        }
    }

    /// Keeps labelled sessions in this folder, and starts with those that it holds.
    pub fn state_dir(self, folder: impl Into<PathBuf>) -> Self {
        Self {
            state_dir: Some(folder.into()),
            ..self
        }
    }

    /// Links the runtime's supervisor under one of your actors. That actor is told when the runtime
    /// ends, and its own end shuts the runtime down.
    pub fn supervised_by(self, parent: impl Into<ractor::ActorCell>) -> Self {
        Self {
            parent: Some(parent.into()),
            ..self
        }
    }

    /// The longest history; by default, and at most, the model's context.
    pub fn max_context(self, tokens: usize) -> Self {
        Self {
            max_context: Some(tokens),
            ..self
        }
    }

    /// The most sessions in memory; by default 16,384. Those that are only in the state folder do not count.
    pub fn max_sessions(self, max_sessions: usize) -> Self {
        Self {
            max_sessions,
            ..self
        }
    }

    /// The chunk size of chunked prefill, which is the most prompt tokens in one step; by default 2,048 on CUDA and 256 elsewhere. A step in
    /// which sessions decode takes half as many. Less keeps those sessions smoother while prompts
    /// arrive, and more reads prompts faster.
    pub fn prefill_chunk(self, tokens: usize) -> Self {
        Self {
            prefill_chunk: Some(tokens),
            ..self
        }
    }

    /// CPU threads for computing and loading; by default one for each core.
    pub fn threads(self, threads: usize) -> Self {
        Self {
            threads: Some(threads),
            ..self
        }
    }

    /// How the matrices are held; by default as the checkpoint has them.
    pub fn weights(self, weights: Weights) -> Self {
        Self { weights, ..self }
    }

    /// Turns on speculative decoding, which is off by default.
    pub fn speculate(self, speculation: Speculation) -> Self {
        Self {
            speculation,
            ..self
        }
    }

    /// Has a DFlash drafter, an assistant or an MTP layer make this many tokens in every step, from 1 to 15, or as many as it and the step have room for.
    /// By default the number follows what drafts gain and cost, which is faster. This is for measuring a drafter.
    pub fn draft_tokens(self, tokens: usize) -> Self {
        Self {
            draft_tokens: Some(tokens),
            ..self
        }
    }

    /// Gives a draft model's tokens a fixed cost instead of a measured one, so that a test does not depend on the clock.
    #[doc(hidden)]
    pub fn untimed_drafts(self) -> Self {
        Self {
            times_drafts: false,
            ..self
        }
    }

    /// Lets [`Admin::inject`](crate::Admin::inject) cause faults, some of which corrupt sessions. This is for testing.
    pub fn allow_faults(self, allow_faults: bool) -> Self {
        Self {
            allow_faults,
            ..self
        }
    }

    /// Initialises the weights at random, for measuring speed. Only `config.json` is read, so sessions take
    /// token ids and give no text.
    pub fn random_weights(self, random_weights: bool) -> Self {
        Self {
            random_weights,
            ..self
        }
    }

    /// Moves a [state folder](Self::state_dir) of another model to this one, instead of refusing it. Chats are rendered again, and sessions of raw
    /// tokens move if the tokenizer is the same. Any other is named in the log, and kept as a snapshot in `kept/` of the folder.
    pub fn migrate_state(mut self, migrates: bool) -> Self {
        self.migrates_state = migrates;
        self
    }

    /// Gives [random weights](Self::random_weights) the tokenizer in this folder, for benchmarks of grammars.
    #[doc(hidden)]
    pub fn random_weights_tokenizer(mut self, folder: impl Into<PathBuf>) -> Self {
        self.random_weights_tokenizer = Some(folder.into());
        self
    }

    /// Calls `report`, from any thread, as the model downloads and loads.
    pub fn on_progress(self, report: impl Fn(Progress<'_>) + Send + Sync + 'static) -> Self {
        Self {
            on_progress: Arc::new(report),
            ..self
        }
    }
}

impl std::fmt::Debug for RuntimeBuilder {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let mut fields = f.debug_struct("RuntimeBuilder");
        fields
            .field("model", &self.model)
            .field("device", &self.device)
            .finish_non_exhaustive()
    }
}
