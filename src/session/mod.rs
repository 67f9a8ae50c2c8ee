//! The handle on one session, in terms of text and chat.

mod branching;
pub(crate) mod context;
pub(crate) mod data;
mod editing;
mod input;
mod metering;
mod options;
mod persistence;
mod ractor_bridge;
mod reply;
pub(crate) mod sampling;
mod scoring;
mod toolbox;
mod transaction;
mod typed;

use std::sync::Arc;

use actorlm_actors::{Prompt, SessionHandle};

use crate::chat::conversation::OpenTurn;
use crate::text::{PreviousPrompt, PromptKind, check_text_len};
use crate::{Error, Message, Overflow, Runtime, SessionId, SessionInfo, Turn};
pub use context::Compaction;
use data::SessionData;
pub use input::Input;
pub use options::SessionOptions;
pub use ractor_bridge::{Delivery, ReplyMessage};
pub use reply::{Completion, Reply};
pub use sampling::Sampling;
pub use scoring::ScoredToken;
pub use toolbox::Toolbox;
use transaction::Transaction;

/// A history of tokens, with the KV cache and the device stream that serve it.
///
/// Handles are cheap to clone, and dropping the last one closes a session that has no label. One
/// operation runs at a time; a second gets [`Error::Busy`]. A call that fails, or is dropped before
/// it returns, leaves the session as it was.
///
/// ```
/// use actorlm::Sampling;
///
/// # #[tokio::main] async fn main() -> Result<(), actorlm::Error> {
/// # let runtime = actorlm::Runtime::builder("tests/fixtures/tiny-bf16").start().await?;
/// let session = runtime.spawn().await?;
/// let prompt_len = session.append("Five things in a kitchen:").await?;
/// let reply = session.generate(Sampling::greedy().max_tokens(8)).await?.finish().await?;
///
/// assert_eq!(session.history().await?[prompt_len..], reply.tokens());
/// session.close().await?;
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Session {
    pub(crate) runtime: Runtime,
    pub(crate) handle: SessionHandle,
    pub(crate) data: Arc<SessionData>,
}

impl Session {
    pub(crate) fn new(runtime: Runtime, handle: SessionHandle) -> Self {
        let data = handle
            .attachment()
            .downcast()
            .expect("every session is spawned with its data");
        Self {
            runtime,
            handle,
            data,
        }
    }

    fn begin(&self) -> Result<Transaction, Error> {
        Ok(Transaction::new(self.clone(), self.handle.claim()?))
    }

    /// The session's label.
    pub fn label(&self) -> Option<&str> {
        self.handle.label()
    }

    /// The name of the tenant that it belongs to.
    pub fn tenant(&self) -> &str {
        self.handle.tenant().name()
    }

    /// The session's id within its runtime.
    pub fn id(&self) -> SessionId {
        self.handle.id()
    }

    /// Adds to the conversation and starts the model's reply, which joins it as it is read.
    ///
    /// The conversation goes through the chat template and becomes the history, as far as its [`Overflow`] policy shows it. KV is kept
    /// for the part that has not changed. Tokens from [`append`](Self::append) and
    /// [`generate`](Self::generate) are not part of the conversation, so this replaces them.
    ///
    /// ```
    /// use actorlm::{Sampling, SessionOptions};
    ///
    /// # #[tokio::main] async fn main() -> Result<(), actorlm::Error> {
    /// # let runtime = actorlm::Runtime::builder("tests/fixtures/tiny-bf16").start().await?;
    /// let session = runtime.spawn_with(SessionOptions::default().system("Be brief.")).await?;
    /// for question in ["What is the capital of Norway?", "And of Sweden?"] {
    ///     let reply = session.chat(question, Sampling::greedy().max_tokens(20)).await?;
    ///     println!("{}", reply.finish().await?.text);
    /// }
    /// assert_eq!(session.messages().len(), 5);
    /// # Ok(()) }
    /// ```
    pub async fn chat(&self, turn: impl Into<Turn>, sampling: Sampling) -> Result<Reply, Error> {
        let turn = turn.into();
        Reply::within(sampling.timeout, self.start_chat(turn, sampling)).await
    }

    async fn start_chat(&self, turn: Turn, sampling: Sampling) -> Result<Reply, Error> {
        if turn.is_empty() {
            return Err(Error::EmptyPrompt);
        }
        sampling.check()?;
        let transaction = self.begin_growing()?;
        let mut turn = turn.open(&self.data.conversation.lock());
        self.runtime.check_conversation(&turn.conversation)?;
        if turn.conversation.overflow == Overflow::Compact {
            Box::pin(self.compact_if_due(&transaction, &mut turn.conversation, turn.ending))
                .await?;
        }
        self.start_turn(transaction, turn, sampling).await
    }

    async fn start_turn(
        &self,
        transaction: Transaction,
        mut turn: OpenTurn,
        sampling: Sampling,
    ) -> Result<Reply, Error> {
        let runtime = &self.runtime;
        let ending = turn.ending;
        let conversation = &mut turn.conversation;
        let previous = self.previous_prompt();
        let fitted = context::fit_prompt(
            runtime.text()?,
            conversation,
            ending,
            &previous,
            self.history_limit(),
            runtime.max_context(),
        )
        .await?;
        let tokens = fitted.tokens;
        *self.data.blocks.lock() = fitted.blocks;
        conversation.drop_from_history(fitted.cut);
        conversation.relocate_turns(&previous.history, &tokens);
        runtime.engine.check_len(tokens.len() + 1)?;
        let prompt_kind = PromptKind::Chat {
            tools: &conversation.tools,
            prompt: &tokens,
            ending,
        };
        let (generation, processor) = sampling.into_generation(runtime, prompt_kind).await?;
        runtime
            .reserve_growth(&self.data, conversation, tokens.len())
            .await?;
        let reader = transaction.claim.generate(
            Prompt::Replace(tokens, fitted.images),
            generation,
            processor,
        );
        Ok(Reply::new(reader.await?, transaction, Some(turn)))
    }

    /// Adds to the history and computes its KV, all or nothing. Returns the history's length.
    pub async fn append(&self, input: impl Into<Input>) -> Result<usize, Error> {
        let mut transaction = self.begin_growing()?;
        let tokens = self.tokens_to_append(input.into()).await?;
        self.reserve_tokens(self.handle.history_len() + tokens.len())
            .await?;
        let edit = transaction.claim.append(tokens).await?;
        transaction.commit(Some(edit), |_| ()).await?;
        Ok(self.handle.history_len())
    }

    /// Starts generating from the end of the history.
    pub async fn generate(&self, sampling: Sampling) -> Result<Reply, Error> {
        self.complete(Vec::new(), sampling).await
    }

    /// [`append`](Self::append) and [`generate`](Self::generate) as one operation, which saves a
    /// step and undoes the input if the generation fails.
    pub async fn complete(
        &self,
        input: impl Into<Input>,
        sampling: Sampling,
    ) -> Result<Reply, Error> {
        let input = input.into();
        Reply::within(sampling.timeout, async {
            let transaction = self.begin_growing()?;
            let prompt = Prompt::Append(self.tokens_to_append(input).await?);
            self.generate_raw(transaction, prompt, sampling).await
        })
        .await
    }

    /// The same as [`complete`](Self::complete), but `input` becomes the whole history. KV is kept for
    /// the part that has not changed.
    pub async fn complete_whole(
        &self,
        input: impl Into<Input>,
        sampling: Sampling,
    ) -> Result<Reply, Error> {
        let input = input.into();
        Reply::within(sampling.timeout, async {
            let transaction = self.begin_growing()?;
            let tokens = self.tokens(input, Some(self.previous_prompt())).await?;
            self.generate_raw(transaction, Prompt::Replace(tokens, Vec::new()), sampling)
                .await
        })
        .await
    }

    async fn generate_raw(
        &self,
        transaction: Transaction,
        prompt: Prompt,
        sampling: Sampling,
    ) -> Result<Reply, Error> {
        sampling.check()?;
        let prompt_kind = PromptKind::Raw {
            end_tokens: self.data.conversation.lock().end_tokens.clone(),
        };
        let (generation, processor) = sampling.into_generation(&self.runtime, prompt_kind).await?;
        self.reserve_tokens(match &prompt {
            Prompt::Append(tokens) => self.handle.history_len() + tokens.len(),
            Prompt::Replace(tokens, _) => tokens.len(),
        })
        .await?;
        let reader = transaction
            .claim
            .generate(prompt, generation, processor)
            .await?;
        Ok(Reply::new(reader, transaction, None))
    }

    fn previous_prompt(&self) -> PreviousPrompt {
        PreviousPrompt {
            blocks: self.data.blocks.lock().clone(),
            history: self.handle.history().into(),
        }
    }

    async fn tokens_to_append(&self, input: Input) -> Result<Vec<u32>, Error> {
        let is_whole = self.handle.history_len() == 0;
        self.tokens(input, is_whole.then(PreviousPrompt::default))
            .await
    }

    /// `replaced` is given if `input` will be the whole history.
    async fn tokens(
        &self,
        input: Input,
        replaced: Option<PreviousPrompt>,
    ) -> Result<Vec<u32>, Error> {
        let raw = match input {
            Input::Tokens(tokens) => return Ok(tokens),
            Input::Text(raw) if raw.is_empty() => return Err(Error::EmptyPrompt),
            Input::Text(raw) => raw,
        };
        let text = self.runtime.text()?;
        let max_context = self.runtime.max_context();
        check_text_len(raw.len(), max_context)?;
        let is_whole = replaced.is_some();
        let encoded = text.encode_raw(raw, is_whole, replaced.unwrap_or_default(), max_context);
        let (tokens, blocks) = encoded.await?;
        if is_whole {
            *self.data.blocks.lock() = blocks;
        }
        Ok(tokens)
    }

    /// Charges the history budget for a history of `len` tokens. One that is too long is refused
    /// later, so no other session should be evicted for it.
    async fn reserve_tokens(&self, len: usize) -> Result<(), Error> {
        if len > self.runtime.max_context() {
            return Ok(());
        }
        let conversation = self.data.conversation.lock().clone();
        self.runtime
            .reserve_growth(&self.data, &conversation, len)
            .await
    }

    /// Every token so far. During a generation it can be ahead of the reader. An image shows only as its placeholders.
    pub async fn history(&self) -> Result<Vec<u32>, Error> {
        self.handle.check_open().map(|()| self.handle.history())
    }

    /// The conversation so far. A chat turn joins it when its reply ends.
    pub fn messages(&self) -> Vec<Message> {
        let messages = self.data.conversation.lock().messages.clone();
        messages
            .iter()
            .map(|message| Message::clone(message))
            .collect()
    }

    /// The session's length, memory and activity.
    pub async fn info(&self) -> Result<SessionInfo, Error> {
        self.handle.info().await
    }

    /// Closes the session for all of its handles, ending any operation and erasing it from the
    /// state folder. Returns the history's length once its pages are free. If the folder cannot be
    /// written, the call fails and the session stays open.
    pub async fn close(&self) -> Result<usize, Error> {
        self.handle.close().await
    }
}

impl std::fmt::Debug for Session {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Session").field(&self.id()).finish()
    }
}
