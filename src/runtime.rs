//! The handle on one loaded model.

use std::path::Path;
use std::sync::Arc;

use actorlm_actors::Engine;

use crate::text::Text;
use crate::{Admin, Error, RuntimeBuilder, Session, SessionOptions};

/// One model on one device, with the supervisor that runs its sessions.
///
/// It is cheap to clone. When it and every [`Session`], [`Reply`](crate::Reply) and [`Admin`] made
/// from it have been dropped, its threads end and its memory is freed. A process can have several.
#[derive(Clone)]
pub struct Runtime {
    pub(crate) engine: Engine,
    /// `None` with random weights.
    pub(crate) text: Option<Arc<Text>>,
}

impl Runtime {
    /// Begins the settings for `model`: a folder, or else an id on the Hugging Face Hub.
    pub fn builder(model: impl AsRef<Path>) -> RuntimeBuilder {
        RuntimeBuilder::new(model.as_ref())
    }

    pub(crate) fn new(engine: Engine, text: Option<Text>) -> Self {
        Self {
            engine,
            text: text.map(Arc::new),
        }
    }

    /// Spawns an empty session.
    pub async fn spawn(&self) -> Result<Session, Error> {
        self.spawn_with(SessionOptions::default()).await
    }

    /// Spawns a session with a system prompt or template arguments.
    pub async fn spawn_with(&self, options: SessionOptions) -> Result<Session, Error> {
        Ok(Session::new(
            self.clone(),
            self.engine.spawn().await?,
            options.0,
        ))
    }

    /// A handle for admin messages.
    pub fn admin(&self) -> Admin {
        Admin(self.engine.clone())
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
        self.text()?.decode(tokens)
    }

    /// Ends every session now, and returns when the device's memory is free. Calls on any handle
    /// then fail with [`Error::ShutDown`].
    pub async fn shutdown(&self) {
        self.engine.shutdown().await;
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
