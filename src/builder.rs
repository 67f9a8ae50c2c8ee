//! Settings, and the way from a model's name to a running runtime.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use actorlm_actors::{Engine, Seed, Settings};
use actorlm_backends::{Choice, LoadOptions, Model};

use crate::lasting::seed;
use crate::storage::StateFolder;
use crate::text::Text;
use crate::{Device, Dispatch, Error, KvDtype, KvWindow, ModelError, Runtime};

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
    kv_dtype: KvDtype,
    pub(crate) kv_window: Option<KvWindow>,
    pub(crate) host_budget: Option<u64>,
    pub(crate) park_after: Option<Duration>,
    expire_after: Option<Duration>,
    prefix_sharing: bool,
    state_dir: Option<PathBuf>,
    parent: Option<ractor::ActorCell>,
    pub(crate) max_context: Option<usize>,
    pub(crate) max_sessions: usize,
    pub(crate) prefill_chunk: Option<usize>,
    pub(crate) threads: Option<usize>,
    random_weights: bool,
    on_progress: OnProgress,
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
            park_after: None,
            expire_after: None,
            prefix_sharing: true,
            state_dir: None,
            parent: None,
            max_context: None,
            max_sessions: DEFAULT_MAX_SESSIONS,
            prefill_chunk: None,
            threads: None,
            random_weights: false,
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

    /// Whether sessions that begin alike share KV; by default they do. It never changes a result,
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

    /// The most open sessions; by default 16,384.
    pub fn max_sessions(self, max_sessions: usize) -> Self {
        Self {
            max_sessions,
            ..self
        }
    }

    /// The most prompt tokens in one step; by default 2,048 on CUDA and 256 elsewhere. Less keeps
    /// decoding sessions smoother while prompts arrive, and more reads prompts faster.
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

    /// Makes up the weights, for measuring speed. Only `config.json` is read, so sessions take
    /// token ids and give no text.
    pub fn random_weights(self, random_weights: bool) -> Self {
        Self {
            random_weights,
            ..self
        }
    }

    /// Calls `report`, from any thread, as the model downloads and loads.
    pub fn on_progress(self, report: impl Fn(Progress<'_>) + Send + Sync + 'static) -> Self {
        Self {
            on_progress: Arc::new(report),
            ..self
        }
    }

    /// Fetches the model if need be, and checks the settings against it without loading its weights.
    pub async fn check(&self) -> Result<(), Error> {
        self.open_model().await.map(drop)
    }

    async fn open_model(&self) -> Result<(Choice, Model, Option<Text>), Error> {
        for (name, value, most) in [
            ("max_sessions", Some(self.max_sessions), 1 << 24),
            ("prefill_chunk", self.prefill_chunk, 1 << 15),
            ("threads", self.threads, 1 << 10),
        ] {
            value.map_or(Ok(()), |value| check_count(name, value, most))?;
        }
        let Self {
            device,
            random_weights,
            ..
        } = *self;
        let choice = blocking(move || actorlm_backends::choose(device)).await?;
        let folder = self.find_model().await?;
        let (mut model, text) = blocking(move || -> Result<_, Error> {
            Ok(match random_weights {
                true => (Model::with_random_weights(&folder)?, None),
                false => (Model::open(&folder)?, Some(Text::open(&folder)?)),
            })
        })
        .await?;
        model.program.set_kv_policy(self.kv_dtype, self.kv_window)?;
        self.max_context.map_or(Ok(()), |tokens| {
            check_count("max_context", tokens, model.program.max_context)
        })?;
        Ok((choice, model, text))
    }

    /// Fetches the model if need be, loads it, and starts the supervisor.
    pub async fn start(self) -> Result<Runtime, Error> {
        let (Choice { device, reason }, model, text) = self.open_model().await?;
        let (fingerprint, model) =
            blocking(move || model.fingerprint().map(|fingerprint| (fingerprint, model))).await?;
        let max_context = self.max_context.unwrap_or(model.program.max_context);

        let (folder, of_model) = (self.state_dir, fingerprint.clone());
        let opened = blocking(move || {
            folder
                .map(|folder| StateFolder::open(&folder, &of_model))
                .transpose()
        });
        let (state, stored) = opened.await?.unzip();
        let options = LoadOptions {
            kv_budget: self.kv_budget,
            host_budget: self.host_budget,
            max_context,
            max_sessions: self.max_sessions,
            prefill_chunk: self.prefill_chunk,
            threads: self.threads,
        };
        let settings = Settings {
            device_reason: reason,
            dispatch: self.dispatch,
            max_sessions: self.max_sessions,
            prefix_sharing: self.prefix_sharing,
            park_after: self.park_after,
            expire_after: self.expire_after,
            parent: self.parent,
            observer: state.as_ref().map(StateFolder::observer),
        };
        let open = move || {
            let progress = |done, total| (self.on_progress)(Progress::Load { done, total });
            actorlm_backends::open(device, &model, &options, &progress)
        };
        let engine = Engine::start(settings, open).await?;
        for (label, stored) in stored.into_iter().flatten() {
            let seed = Seed {
                policy: stored.policy,
                ..seed(Some(label.clone()), stored.conversation, stored.tokens)
            };
            let session = engine.spawn(seed).await?.establish();
            state
                .as_ref()
                .expect("it held the session")
                .adopt(session.id(), label);
        }
        Ok(Runtime::new(engine, text, fingerprint, state))
    }

    async fn find_model(&self) -> Result<PathBuf, Error> {
        if self.model.is_dir() {
            return Ok(self.model.clone());
        }
        let not_found = |cure: &str| {
            Error::from(ModelError::NotFound {
                name: self.model.clone(),
                cure: cure.into(),
            })
        };
        if self.model.exists() {
            return Err(not_found(
                "it is a file; give the folder that holds config.json",
            ));
        }
        let Some(id) = self.model.to_str().and_then(hub_id) else {
            return Err(not_found(
                "give a folder, or a hub id such as HuggingFaceTB/SmolLM2-135M-Instruct",
            ));
        };
        #[cfg(feature = "hub")]
        return crate::hub::fetch(id, self.random_weights, &self.on_progress).await;
        #[cfg(not(feature = "hub"))]
        Err(not_found(&format!(
            "give a folder, or build with the `hub` feature to download {}/{}",
            id.0, id.1
        )))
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

/// The owner and the name, if `text` has the form of a hub id.
fn hub_id(text: &str) -> Option<(&str, &str)> {
    let is_name = |part: &str| {
        let allowed = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
        part.starts_with(|c: char| c.is_ascii_alphanumeric()) && part.chars().all(allowed)
    };
    text.split_once('/')
        .filter(|(owner, name)| is_name(owner) && is_name(name))
}

fn check_count(name: &'static str, value: usize, most: usize) -> Result<(), Error> {
    if (1..=most).contains(&value) {
        Ok(())
    } else {
        Err(Error::invalid(name, value, format!("from 1 to {most}")))
    }
}

/// Runs slow work off the async threads.
pub(crate) async fn blocking<T, E>(
    work: impl FnOnce() -> Result<T, E> + Send + 'static,
) -> Result<T, Error>
where
    T: Send + 'static,
    E: Into<Error> + Send + 'static,
{
    match tokio::task::spawn_blocking(work)
        .await
        .map_err(tokio::task::JoinError::try_into_panic)
    {
        Ok(result) => result.map_err(Into::into),
        Err(Ok(panic)) => std::panic::resume_unwind(panic),
        Err(Err(_cancelled)) => Err(Error::ShutDown),
    }
}
