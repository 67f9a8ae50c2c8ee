//! The handle on one session, in terms of text and chat.

use std::collections::BTreeSet;
use std::sync::Arc;

use actorlm_actors::{Prompt, SessionHandle};
use serde_json::{Map, Value};

use crate::change::Change;
use crate::conversation::Conversation;
use crate::counted::Counted;
use crate::history::SessionData;
use crate::text::{Occasion, Previous, check_text_len};
use crate::{Error, Message, Reply, Runtime, Sampling, SessionId, SessionInfo, Tool, Turn};

/// Raw text or token ids. Special tokens spelled in raw text are read as those tokens, and at the
/// start of a history it gets the tokenizer's beginning-of-sequence token.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum Input {
    /// Text for the model's tokenizer.
    Text(String),
    /// Token ids, taken as they are.
    Tokens(Vec<u32>),
}

macro_rules! input_from {
    ($variant:ident: $($source:ty),+) => {$(
        impl From<$source> for Input {
            fn from(source: $source) -> Self {
                Self::$variant(source.to_owned())
            }
        }
    )+};
}

input_from!(Text: &str, &String);
input_from!(Tokens: &[u32], &Vec<u32>);

impl From<String> for Input {
    fn from(text: String) -> Self {
        Self::Text(text)
    }
}

impl From<Vec<u32>> for Input {
    fn from(tokens: Vec<u32>) -> Self {
        Self::Tokens(tokens)
    }
}

impl<const N: usize> From<[u32; N]> for Input {
    fn from(tokens: [u32; N]) -> Self {
        Self::Tokens(tokens.into())
    }
}

/// How a session begins. See [`Runtime::spawn_with`].
#[derive(Debug, Clone, Default)]
#[must_use]
pub struct SessionOptions {
    pub(crate) label: Option<String>,
    pub(crate) is_evictable: bool,
    system: Option<String>,
    tools: Vec<Tool>,
    template_arguments: Map<String, Value>,
    end_tokens: Option<Vec<u32>>,
}

impl SessionOptions {
    /// Names the session, with up to 256 bytes. It then stays open without any handle, is found by
    /// [`Runtime::session`], and is kept in the runtime's state folder if there is one.
    pub fn label(mut self, label: impl Into<String>) -> Self {
        self.label = Some(label.into());
        self
    }

    /// Makes a labelled session a cache entry. While it has no handle, it is closed if its history is
    /// empty or if its place is needed, least recently used first. Its forks are ordinary sessions.
    pub fn evictable(mut self, is_evictable: bool) -> Self {
        self.is_evictable = is_evictable;
        self
    }

    /// Opens the conversation with this system prompt.
    pub fn system(mut self, prompt: impl Into<String>) -> Self {
        self.system = Some(prompt.into());
        self
    }

    /// Offers the model a tool. Call it once for each, up to 128.
    pub fn tool(mut self, tool: Tool) -> Self {
        self.tools.push(tool);
        self
    }

    /// Has only these tokens, up to 1,024, end the session's raw generations. Chat replies still end at the model's own.
    pub fn end_tokens(mut self, tokens: impl IntoIterator<Item = u32>) -> Self {
        self.end_tokens = Some(BTreeSet::from_iter(tokens).into_iter().collect());
        self
    }

    /// Gives the chat template an extra variable, such as Llama 3's `date_string`.
    pub fn template_argument(
        mut self,
        name: impl Into<String>,
        value: impl Into<serde_json::Value>,
    ) -> Self {
        self.template_arguments.insert(name.into(), value.into());
        self
    }

    pub(crate) fn into_conversation(self) -> Conversation {
        let system = self
            .system
            .map(|prompt| Counted::new(Message::system(prompt)));
        Conversation {
            messages: system.into_iter().collect(),
            template_arguments: Counted::new(self.template_arguments),
            tools: Counted::new(self.tools),
            end_tokens: self.end_tokens,
            turns: Vec::new(),
        }
    }
}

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
            .expect("every seed attaches one");
        Self {
            runtime,
            handle,
            data,
        }
    }

    pub(crate) fn change(&self) -> Result<Change, Error> {
        Ok(Change::new(self.clone(), self.handle.claim()?))
    }

    /// The session's label.
    pub fn label(&self) -> Option<&str> {
        self.handle.label()
    }

    /// The session's id within its runtime.
    pub fn id(&self) -> SessionId {
        self.handle.id()
    }

    /// Adds to the conversation and starts the model's reply, which joins it as it is read.
    ///
    /// The whole conversation goes through the chat template and becomes the history. KV is kept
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
        if turn.messages.iter().all(|message| message.is_blank()) {
            return Err(Error::EmptyPrompt);
        }
        sampling.check()?;
        let change = self.change()?;
        let mut turn = turn.open(&self.data.conversation.lock());
        let runtime = &self.runtime;
        let conversation = &mut turn.conversation;
        runtime.check_conversation(conversation)?;
        let previous = self.previous_prompt();
        let history = previous.history.clone();
        let encoded = runtime
            .text()?
            .encode_chat(conversation, previous, runtime.max_context());
        let (tokens, blocks) = encoded.await?;
        *self.data.blocks.lock() = blocks;
        conversation.relocate_turns(&history, &tokens);
        runtime.engine.check_len(tokens.len() + 1)?;
        let occasion = Occasion::Chat {
            tools: &conversation.tools,
            prompt: &tokens,
        };
        let generation = sampling.into_generation(runtime, occasion).await?;
        runtime
            .reserve_growth(&self.data, conversation, tokens.len())
            .await?;
        let reader = change.claim.generate(Prompt::Replace(tokens), generation);
        Ok(Reply::new(reader.await?, change, Some(turn)))
    }

    /// Adds to the history and computes its KV, all or nothing. Returns the history's length.
    pub async fn append(&self, input: impl Into<Input>) -> Result<usize, Error> {
        let mut change = self.change()?;
        let tokens = self.tokens_to_append(input.into()).await?;
        self.reserve_tokens(self.handle.history_len() + tokens.len())
            .await?;
        let edit = change.claim.append(tokens).await?;
        change.commit(Some(edit), |_| ()).await?;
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
        let change = self.change()?;
        let prompt = Prompt::Append(self.tokens_to_append(input.into()).await?);
        self.go_on(change, prompt, sampling).await
    }

    /// The same as [`complete`](Self::complete), but `input` becomes the whole history. KV is kept for
    /// the part that has not changed.
    pub async fn complete_whole(
        &self,
        input: impl Into<Input>,
        sampling: Sampling,
    ) -> Result<Reply, Error> {
        let change = self.change()?;
        let tokens = self
            .tokens(input.into(), Some(self.previous_prompt()))
            .await?;
        let prompt = Prompt::Replace(tokens);
        self.go_on(change, prompt, sampling).await
    }

    async fn go_on(
        &self,
        change: Change,
        prompt: Prompt,
        sampling: Sampling,
    ) -> Result<Reply, Error> {
        sampling.check()?;
        let occasion = Occasion::Raw(self.data.conversation.lock().end_tokens.clone());
        let generation = sampling.into_generation(&self.runtime, occasion).await?;
        self.reserve_tokens(match &prompt {
            Prompt::Append(tokens) => self.handle.history_len() + tokens.len(),
            Prompt::Replace(tokens) => tokens.len(),
        })
        .await?;
        Ok(Reply::new(
            change.claim.generate(prompt, generation).await?,
            change,
            None,
        ))
    }

    fn previous_prompt(&self) -> Previous {
        Previous {
            blocks: self.data.blocks.lock().clone(),
            history: self.handle.history().into(),
        }
    }

    async fn tokens_to_append(&self, input: Input) -> Result<Vec<u32>, Error> {
        let is_whole = self.handle.history_len() == 0;
        self.tokens(input, is_whole.then(Previous::default)).await
    }

    /// `replaced` is given if `input` will be the whole history.
    async fn tokens(&self, input: Input, replaced: Option<Previous>) -> Result<Vec<u32>, Error> {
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
    /// later, so no other session should give way to it.
    async fn reserve_tokens(&self, len: usize) -> Result<(), Error> {
        if len > self.runtime.max_context() {
            return Ok(());
        }
        let conversation = self.data.conversation.lock().clone();
        self.runtime
            .reserve_growth(&self.data, &conversation, len)
            .await
    }

    /// Every token so far. During a generation it can be ahead of the reader.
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
