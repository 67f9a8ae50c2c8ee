//! A generation as its caller sees it.

use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use actorlm_actors::{Reader, Usage};
use tokio::time::Sleep;

use crate::chat::conversation::OpenTurn;
use crate::session::metering::Meter;
use crate::session::transaction::Transaction;
use crate::storage::Receipt;
use crate::{Error, FinishReason, Message, Piece, ToolCall};

/// A generation in progress: a stream with one [`Piece`] for each token.
///
/// The session is busy until the last piece has been read or this is dropped. Dropping it cancels,
/// and the session keeps exactly the pieces that were read. A reader that falls 64 tokens behind
/// pauses its own session and no other. After an error the session is as it was before the call.
///
/// ```
/// # use actorlm::Sampling;
/// # #[tokio::main] async fn main() -> Result<(), actorlm::Error> {
/// # let runtime = actorlm::Runtime::builder("tests/fixtures/tiny-bf16").start().await?;
/// # let session = runtime.spawn().await?;
/// let mut reply = session.complete([5, 6, 7], Sampling::greedy()).await?;
/// let first = reply.next().await.unwrap()?;
/// drop(reply);
/// assert_eq!(session.history().await?, [5, 6, 7, first.token]);
/// # Ok(()) }
/// ```
#[must_use = "dropping a reply cancels it"]
pub struct Reply {
    reader: Reader<Piece>,
    /// `None` once the generation has ended.
    transaction: Option<Transaction>,
    /// `None` for a raw generation.
    turn: Option<OpenTurn>,
    /// The last piece waits for this, so that a reply that was read to its end is on the disk.
    receipt: Option<Receipt>,
    /// Whether the generation is about to end, and has been counted and queued for the disk.
    is_ending: bool,
    meter: Meter,
    /// It is fixed when the reply is counted, as a step that was queued before a cancel could still change it.
    cached_tokens: Option<usize>,
    deadline: Option<Pin<Box<Sleep>>>,
}

/// A whole reply.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Completion {
    /// The pieces' text, joined.
    pub text: String,
    /// Their reasoning, joined.
    pub reasoning: String,
    /// The tools that the model calls.
    pub tool_calls: Vec<ToolCall>,
    /// One for each token.
    pub pieces: Vec<Piece>,
    /// The length of the history before the reply.
    pub prompt_tokens: usize,
    /// Why it ended.
    pub finish_reason: FinishReason,
}

impl Completion {
    /// The generated token ids.
    pub fn tokens(&self) -> Vec<u32> {
        self.pieces.iter().map(|piece| piece.token).collect()
    }
}

impl Reply {
    pub(crate) fn new(
        reader: Reader<Piece>,
        mut transaction: Transaction,
        turn: Option<OpenTurn>,
    ) -> Self {
        transaction.is_dirty = true;
        Self {
            reader,
            transaction: Some(transaction),
            turn,
            receipt: None,
            is_ending: false,
            meter: Meter::default(),
            cached_tokens: None,
            deadline: None,
        }
    }

    /// Gives both the start of a reply and the reply itself one deadline.
    pub(super) async fn within(
        timeout: Option<Duration>,
        start: impl Future<Output = Result<Self, Error>>,
    ) -> Result<Self, Error> {
        let Some(timeout) = timeout else {
            return start.await;
        };
        let deadline = Box::pin(tokio::time::sleep(timeout));
        let started = tokio::time::timeout_at(deadline.deadline(), start).await;
        let mut reply = started.map_err(|_| Error::TimedOut)??;
        reply.deadline = Some(deadline);
        Ok(reply)
    }

    /// If the generation is about to end, waits until it has been stored. If that fails, so does the generation.
    fn poll_stored(&mut self, context: &mut Context<'_>) -> Poll<()> {
        let prompt_tokens = self.reader.prompt_tokens();
        let tokens_read = self.reader.generated_tokens();
        ready!(self.reader.poll_ending(context));
        let cached_tokens = self.reader.cached_tokens();
        let (Some(transaction), Some(last)) = (
            &mut self.transaction,
            ready!(self.reader.poll_ending(context)),
        ) else {
            return Poll::Ready(());
        };
        if !std::mem::replace(&mut self.is_ending, true) {
            let runtime = transaction.session.runtime.clone();
            self.cached_tokens = Some(cached_tokens);
            self.meter.set(
                &runtime,
                Usage::of_reply(
                    prompt_tokens,
                    cached_tokens,
                    tokens_read + usize::from(last.is_some()),
                ),
            );
            let len = transaction.session.handle.history_len();
            self.receipt = transaction.store(|conversation| {
                if let Some(mut turn) = self.turn.clone() {
                    if let Some(piece) = last {
                        turn.reply.push(piece);
                    }
                    *conversation = turn.close(len);
                }
            });
            // A stored session's write takes its tenant's account along.
            self.receipt = self.receipt.take().or_else(|| runtime.store_usage());
        }
        if let Some(receipt) = &mut self.receipt {
            match ready!(receipt.as_mut().poll(context)) {
                Ok(()) => transaction.is_dirty = false,
                Err(failure) => self.reader.fail(failure),
            }
        }
        Poll::Ready(())
    }

    /// A reply that failed counts for nothing, and so does one that was dropped before its first piece.
    fn settle_usage(&mut self) {
        let Some(transaction) = &self.transaction else {
            return;
        };
        let generated_tokens = self.reader.generated_tokens();
        let has_failed = matches!(self.reader.outcome(), Some(Err(_)));
        let cached_tokens = *self
            .cached_tokens
            .get_or_insert(self.reader.cached_tokens());
        let usage = match !has_failed && (generated_tokens > 0 || self.is_ending) {
            true => Usage::of_reply(self.reader.prompt_tokens(), cached_tokens, generated_tokens),
            false => Usage::default(),
        };
        let runtime = &transaction.session.runtime;
        if self.meter.set(runtime, usage) {
            drop(runtime.store_usage());
        }
    }

    #[cfg(feature = "serve")]
    pub(crate) fn session_id(&self) -> Option<crate::SessionId> {
        Some(self.transaction.as_ref()?.session.id())
    }

    /// Ends a reply that has not ended by itself, and returns when its count is on the disk. It counts even if it has no piece, as its caller is told of it.
    #[cfg(feature = "serve")]
    pub(crate) async fn cancel_and_count(&mut self) -> Result<(), Error> {
        let Some(transaction) = &self.transaction else {
            return Ok(());
        };
        let runtime = transaction.session.runtime.clone();
        self.is_ending = true;
        self.end();
        match runtime.store_usage() {
            Some(receipt) => receipt.await,
            None => Ok(()),
        }
    }

    /// Leaves the prompt out of the tenant's account, as another choice of the same request counts it.
    #[cfg(feature = "serve")]
    pub(crate) fn share_prompt(&mut self) {
        self.meter.shares_prompt = true;
    }

    /// Settles the history, then the conversation, and only then frees the session.
    fn end(&mut self) {
        self.reader.cancel();
        self.settle_usage();
        if let (Some(transaction), Some(turn)) = (self.transaction.take(), self.turn.take()) {
            let session = &transaction.session;
            *session.data.conversation.lock() = turn.close(session.handle.history_len());
        }
    }

    /// How many of the prompt's tokens needed no computing. It is known once a piece has been read.
    pub fn cached_tokens(&self) -> usize {
        self.cached_tokens
            .unwrap_or_else(|| self.reader.cached_tokens())
    }

    /// When its first step was queued on the device, if it has been. Until then it was waiting for its turn.
    pub fn first_step(&self) -> Option<Instant> {
        self.reader.first_step()
    }

    /// The length of the history before the reply.
    pub fn prompt_tokens(&self) -> usize {
        self.reader.prompt_tokens()
    }

    /// The next piece, or `None` after the last. Dropping this future loses nothing.
    pub async fn next(&mut self) -> Option<Result<Piece, Error>> {
        std::future::poll_fn(|context| futures_core::Stream::poll_next(Pin::new(self), context))
            .await
    }

    /// Reads to the end, and returns the pieces that had not been read yet.
    pub async fn finish(mut self) -> Result<Completion, Error> {
        self.read_to_end().await
    }

    pub(super) async fn read_to_end(&mut self) -> Result<Completion, Error> {
        let mut pieces = Vec::new();
        while let Some(piece) = self.next().await {
            pieces.push(piece?);
        }
        self.completion(pieces)
    }

    /// Joins the pieces of a reply that has ended.
    pub(crate) fn completion(&self, pieces: Vec<Piece>) -> Result<Completion, Error> {
        let mut message = Message::assistant("");
        for piece in &pieces {
            message.push(piece);
        }
        Ok(Completion {
            text: message.content,
            reasoning: message.reasoning,
            tool_calls: message.tool_calls,
            prompt_tokens: self.prompt_tokens(),
            finish_reason: self.reader.outcome().expect("the reader has ended")?,
            pieces,
        })
    }
}

impl futures_core::Stream for Reply {
    type Item = Result<Piece, Error>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        // A reply that is being stored has ended in time.
        let is_running = self.transaction.is_some() && self.receipt.is_none();
        if is_running
            && self
                .deadline
                .as_mut()
                .is_some_and(|deadline| deadline.as_mut().poll(context).is_ready())
        {
            self.reader.fail(Error::TimedOut);
        }
        ready!(self.poll_stored(context));
        let piece = ready!(self.reader.poll_next(context));
        match (&piece, &mut self.turn) {
            (Some(Ok(piece)), Some(turn)) => turn.reply.push(piece),
            (Some(Err(_)), turn) => *turn = None,
            _ => {}
        }
        if self.reader.outcome().is_some() {
            self.end();
        }
        Poll::Ready(piece)
    }
}

impl Drop for Reply {
    fn drop(&mut self) {
        self.end();
    }
}

impl std::fmt::Debug for Reply {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Reply")
            .field("prompt_tokens", &self.prompt_tokens())
            .finish_non_exhaustive()
    }
}
