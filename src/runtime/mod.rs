//! A runtime: the handle on one loaded model, its settings, its start-up and its admin calls.

mod admin;
pub(crate) mod builder;
pub(crate) mod hub_id;
mod start;
pub(crate) mod workers;

use std::path::Path;
use std::sync::Arc;

use actorlm_actors::{Engine, MemoryBudget, SessionInit, StoredName, Tenant};
use tokio::sync::Semaphore;

use crate::session::data::SessionData;
use crate::storage::{Destination, StateFolder};
use crate::text::{PreviousPrompt, TextProcessor, check_text_len};
use crate::{Error, Sampling, Session, SessionOptions};
pub use admin::Admin;
pub use builder::{Progress, RuntimeBuilder, Speculation};

/// A snapshot's KV passes through memory whole, so only this many are saved or loaded at once.
const CONCURRENT_SNAPSHOTS: usize = 2;
/// The most tokens that are counted or decoded in one call, unless the context is longer.
const MAX_UNTRUSTED_TOKENS: usize = 1 << 18;

/// One model on one device, with the supervisor that runs its sessions.
///
/// It is cheap to clone. When it and every [`Session`], [`Reply`](crate::Reply) and [`Admin`] made
/// from it have been dropped, its threads end and its memory is freed. A process can have several.
#[derive(Clone)]
pub struct Runtime {
    pub(crate) engine: Engine,
    /// `None` with random weights.
    pub(crate) text: Option<Arc<TextProcessor>>,
    /// Tells this model from others.
    pub(crate) fingerprint: Arc<str>,
    pub(crate) state: Option<Arc<StateFolder>>,
    pub(crate) history_budget: Arc<MemoryBudget>,
    pub(crate) snapshots: Arc<Semaphore>,
    /// The tenant that this handle acts for.
    pub(crate) tenant: Arc<Tenant>,
    /// Whether the tenant's rate was checked for a whole request, so that no part of that is refused for what its other parts spend.
    pub(crate) is_admitted: bool,
}

impl Runtime {
    /// Begins the settings for `model`: a folder, or else an id on the Hugging Face Hub, which may end in `@REVISION`.
    pub fn builder(model: impl AsRef<Path>) -> RuntimeBuilder {
        RuntimeBuilder::new(model.as_ref())
    }

    pub(crate) fn new(
        engine: Engine,
        text: Option<Arc<TextProcessor>>,
        fingerprint: String,
        state: Option<Arc<StateFolder>>,
        history_budget: Arc<MemoryBudget>,
    ) -> Self {
        Self {
            tenant: engine
                .tenants()
                .get(crate::DEFAULT_TENANT)
                .expect("it always exists"),
            is_admitted: false,
            engine,
            text,
            fingerprint: fingerprint.into(),
            state,
            history_budget,
            snapshots: Arc::new(Semaphore::new(CONCURRENT_SNAPSHOTS)),
        }
    }

    /// A handle on the same runtime that acts for one tenant, which is added if it is new.
    ///
    /// The sessions that it spawns and loads belong to that tenant, and labels name only that tenant's sessions, in its
    /// [`admin`](Self::admin) too. Tenants share no KV, and share the device by [weight](crate::TenantPolicy::weight).
    /// A name has 1 to 64 ASCII letters, digits, `-` and `_`, and a runtime has up to 65,536 tenants.
    ///
    /// ```
    /// use actorlm::{SessionOptions, TenantPolicy};
    ///
    /// # #[tokio::main] async fn main() -> Result<(), actorlm::Error> {
    /// # let runtime = actorlm::Runtime::builder("tests/fixtures/tiny-bf16").start().await?;
    /// let mut policy = TenantPolicy::default();
    /// policy.weight = 3;
    /// runtime.admin().set_tenant_policy("acme", policy).await?;
    ///
    /// runtime.spawn_with(SessionOptions::default().tenant("acme").label("scout")).await?;
    /// assert!(runtime.for_tenant("acme")?.session("scout").await.is_ok());
    /// assert!(runtime.session("scout").await.is_err());
    /// # Ok(()) }
    /// ```
    pub fn for_tenant(&self, name: &str) -> Result<Self, Error> {
        Ok(Self {
            tenant: self.engine.tenants().get_or_add(name)?,
            is_admitted: false,
            ..self.clone()
        })
    }

    /// The name of the tenant that this handle acts for. At the start it is [`DEFAULT_TENANT`](crate::DEFAULT_TENANT).
    pub fn tenant(&self) -> &str {
        self.tenant.name()
    }

    /// The handle for the tenant that `options` name, if they name one.
    pub(crate) fn for_options(&self, options: &SessionOptions) -> Result<Self, Error> {
        options
            .tenant
            .as_ref()
            .map_or_else(|| Ok(self.clone()), |name| self.for_tenant(name))
    }

    pub(crate) fn stored_name(&self, label: &str) -> StoredName {
        StoredName {
            tenant: self.tenant.clone(),
            label: label.into(),
        }
    }

    /// Spawns an empty session.
    pub async fn spawn(&self) -> Result<Session, Error> {
        self.spawn_with(SessionOptions::default()).await
    }

    /// Spawns a session with a label, a system prompt, tools or template arguments.
    pub async fn spawn_with(&self, options: SessionOptions) -> Result<Session, Error> {
        let runtime = self.for_options(&options)?;
        let label = options.label.clone();
        let is_evictable = options.is_evictable;
        let conversation = options.into_conversation();
        self.check_conversation(&conversation)?;
        let reservation = self.reserve_session(&conversation, 0).await?;
        let data = SessionData::new(conversation, reservation);
        let init = SessionInit {
            is_evictable,
            ..data.into_init(&runtime, label, Vec::new())
        };
        runtime.establish(self.engine.spawn(init).await?).await
    }

    /// A handle for admin messages.
    pub fn admin(&self) -> Admin {
        Admin(self.clone())
    }

    /// Token ids are below this.
    pub fn vocab_size(&self) -> usize {
        self.engine.vocab_size()
    }

    /// The longest history that a session can have.
    pub fn max_context(&self) -> usize {
        self.engine.max_context()
    }

    /// A name for all that a session's logits depend on beside its tokens: the build, the kind of device, the weights and
    /// the KV policy. Runtimes with the same fingerprint give the same bits.
    pub fn system_fingerprint(&self) -> String {
        let hash = blake3::hash(self.engine.kv_format().as_bytes());
        format!("fp_{}", &hash.to_hex()[..20])
    }

    /// `sampling` with the temperature, top-k, top-p, min-p and repetition penalty of the model's `generation_config.json`,
    /// for those that the file has. Settings that are made afterwards override them.
    ///
    /// ```
    /// # use actorlm::Sampling;
    /// # #[tokio::main] async fn main() -> Result<(), actorlm::Error> {
    /// # let runtime = actorlm::Runtime::builder("tests/fixtures/tiny-bf16").start().await?;
    /// let sampling = runtime.recommended_sampling(Sampling::greedy()).max_tokens(200);
    /// # Ok(()) }
    /// ```
    pub fn recommended_sampling(&self, sampling: Sampling) -> Sampling {
        match &self.text {
            Some(text) => text.generation_config.apply_to(sampling),
            None => sampling,
        }
    }

    /// Whether the model's chat format has a place for reasoning before the answer.
    pub fn can_reason(&self) -> bool {
        self.text.as_ref().is_some_and(|text| text.can_reason())
    }

    /// Whether messages may have [images](crate::Image).
    pub fn can_see(&self) -> bool {
        self.text.as_ref().is_some_and(|text| text.vision().is_ok())
    }

    /// The token ids of `text`, with no beginning-of-sequence token added. This runs on the caller's
    /// thread, for as long as the text takes.
    pub fn tokenize(&self, text: &str) -> Result<Vec<u32>, Error> {
        self.text()?.encode(text)
    }

    /// The text of `tokens`, leaving out special ones.
    pub fn detokenize(&self, tokens: &[u32]) -> Result<String, Error> {
        self.engine.check_tokens(tokens)?;
        self.text()?.decode(tokens)
    }

    /// [`tokenize`](Self::tokenize) for a text from someone else. It runs on the runtime's workers, stops
    /// if it is dropped, and refuses a text that is too long for a prompt or has far more than 262,144
    /// tokens and the context.
    pub async fn tokenize_bounded(&self, text: String) -> Result<Vec<u32>, Error> {
        self.encode_bounded(text, false).await
    }

    /// The same, with any beginning-of-sequence token that a text gets at the start of a history.
    pub async fn tokenize_prompt(&self, text: String) -> Result<Vec<u32>, Error> {
        self.encode_bounded(text, true).await
    }

    async fn encode_bounded(&self, text: String, is_whole: bool) -> Result<Vec<u32>, Error> {
        check_text_len(text.len(), self.max_context())?;
        let limit = self.max_untrusted_tokens();
        let encoded = self
            .text()?
            .encode_raw(text, is_whole, PreviousPrompt::default(), limit);
        Ok(encoded.await?.0)
    }

    /// [`detokenize`](Self::detokenize) for tokens from someone else. It runs on the workers, and takes up to 262,144 tokens or the context.
    pub async fn detokenize_bounded(&self, tokens: Vec<u32>) -> Result<String, Error> {
        self.decode_bounded(tokens, true).await
    }

    pub(crate) async fn decode_bounded(
        &self,
        tokens: Vec<u32>,
        skips_special: bool,
    ) -> Result<String, Error> {
        let limit = self.max_untrusted_tokens();
        if tokens.len() > limit {
            return Err(Error::invalid(
                "the number of tokens",
                tokens.len(),
                format!("at most {limit}"),
            ));
        }
        self.engine.check_tokens(&tokens)?;
        self.text()?.decode_on_worker(tokens, skips_special).await
    }

    /// The bytes that a token stands for, which may be part of a character. A special token gives its spelling.
    /// The first call builds a table of the whole vocabulary, so make it off the async threads.
    pub fn token_bytes(&self, token: u32) -> Result<&[u8], Error> {
        self.engine.check_tokens(&[token])?;
        self.text()?.spelling(token)
    }

    /// Ends every session now, and returns when the device's memory is free. Calls on any handle
    /// then fail with [`Error::ShutDown`]. A state folder keeps its sessions, and can be opened again.
    pub async fn shutdown(&self) {
        self.engine.shutdown().await;
        if let Some(state) = self.state.clone() {
            let _ = blocking(move || {
                state.close();
                Ok::<_, Error>(())
            })
            .await;
        }
    }

    pub(crate) fn destination(&self) -> Destination {
        Destination {
            fingerprint: self.fingerprint.to_string(),
            text: self.text.clone(),
            vocab_size: self.vocab_size(),
            max_history: self.engine.max_history(),
            migrates: false,
        }
    }

    pub(crate) fn max_untrusted_tokens(&self) -> usize {
        self.max_context().max(MAX_UNTRUSTED_TOKENS)
    }

    pub(crate) fn text(&self) -> Result<&Arc<TextProcessor>, Error> {
        let cause = "a model with random weights has no tokenizer; use token ids";
        self.text.as_ref().ok_or_else(|| Error::Text(cause.into()))
    }
}

impl std::fmt::Debug for Runtime {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Runtime").finish_non_exhaustive()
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

/// A device's name, its limits and the libraries that were found for it, or why it cannot be used. This loads no model, and blocks while a driver starts.
pub fn describe_device(device: crate::Device) -> Result<Vec<crate::DeviceFact>, Error> {
    Ok(actorlm_backends::describe(device)?)
}
