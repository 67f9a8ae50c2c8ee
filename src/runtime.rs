//! The handle on one loaded model.

use std::path::Path;
use std::sync::Arc;

use actorlm_actors::Engine;
use tokio::sync::Semaphore;

use crate::lasting::seed;
use crate::start::blocking;
use crate::storage::StateFolder;
use crate::text::Text;
use crate::tools::check_tools;
use crate::{Admin, Error, RuntimeBuilder, Session, SessionOptions};

/// A snapshot's KV passes through memory whole, so only this many are saved or loaded at once.
const CONCURRENT_SNAPSHOTS: usize = 2;

/// One model on one device, with the supervisor that runs its sessions.
///
/// It is cheap to clone. When it and every [`Session`], [`Reply`](crate::Reply) and [`Admin`] made
/// from it have been dropped, its threads end and its memory is freed. A process can have several.
#[derive(Clone)]
pub struct Runtime {
    pub(crate) engine: Engine,
    /// `None` with random weights.
    pub(crate) text: Option<Arc<Text>>,
    /// Tells this model from others.
    pub(crate) fingerprint: Arc<str>,
    pub(crate) state: Option<Arc<StateFolder>>,
    pub(crate) snapshots: Arc<Semaphore>,
}

impl Runtime {
    /// Begins the settings for `model`: a folder, or else an id on the Hugging Face Hub.
    pub fn builder(model: impl AsRef<Path>) -> RuntimeBuilder {
        RuntimeBuilder::new(model.as_ref())
    }

    pub(crate) fn new(
        engine: Engine,
        text: Option<Text>,
        fingerprint: String,
        state: Option<StateFolder>,
    ) -> Self {
        Self {
            engine,
            text: text.map(Arc::new),
            fingerprint: fingerprint.into(),
            state: state.map(Arc::new),
            snapshots: Arc::new(Semaphore::new(CONCURRENT_SNAPSHOTS)),
        }
    }

    /// Spawns an empty session.
    pub async fn spawn(&self) -> Result<Session, Error> {
        self.spawn_with(SessionOptions::default()).await
    }

    /// Spawns a session with a label, a system prompt, tools or template arguments.
    pub async fn spawn_with(&self, options: SessionOptions) -> Result<Session, Error> {
        check_tools(&options.conversation.tools)?;
        self.engine.check_tokens(
            options
                .conversation
                .end_tokens
                .as_deref()
                .unwrap_or_default(),
        )?;
        let seed = seed(options.label, options.conversation, Vec::new());
        self.establish(self.engine.spawn(seed).await?).await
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

    /// The token ids of `text`, with no beginning-of-sequence token added.
    pub fn tokenize(&self, text: &str) -> Result<Vec<u32>, Error> {
        self.text()?.encode(text, false)
    }

    /// The text of `tokens`, leaving out special ones.
    pub fn detokenize(&self, tokens: &[u32]) -> Result<String, Error> {
        self.engine.check_tokens(tokens)?;
        self.text()?.decode(tokens)
    }

    /// The bytes that a token stands for, which may be part of a character. A special token gives its spelling.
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

    /// Waits for the state folder to take a change that has already happened. If it cannot, the
    /// failure is logged, and the change goes out with the next one.
    pub(crate) async fn flush(&self) {
        if let Some(state) = &self.state {
            let _ = state.flush().await;
        }
    }

    pub(crate) fn text(&self) -> Result<&Arc<Text>, Error> {
        let cause = "a model with random weights has no tokenizer; use token ids";
        self.text.as_ref().ok_or_else(|| Error::Text(cause.into()))
    }
}

impl std::fmt::Debug for Runtime {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Runtime").finish_non_exhaustive()
    }
}
