//! A generation as its caller sees it.

use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use actorlm_actors::Reader;
use tokio::time::Sleep;

use crate::chat::conversation::OpenTurn;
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
        let (Some(transaction), Some(last)) = (
            &mut self.transaction,
            ready!(self.reader.poll_ending(context)),
        ) else {
            return Poll::Ready(());
        };
        if self.receipt.is_none() {
            let len = transaction.session.handle.history_len();
            self.receipt = transaction.store(|conversation| {
                if let Some(mut turn) = self.turn.clone() {
                    if let Some(piece) = last {
                        turn.reply.push(piece);
                    }
                    *conversation = turn.close(len);
                }
            });
        }
        if let Some(receipt) = &mut self.receipt {
            match ready!(receipt.as_mut().poll(context)) {
                Ok(()) => transaction.is_dirty = false,
                Err(failure) => self.reader.fail(failure),
            }
        }
        Poll::Ready(())
    }

    /// Settles the history, then the conversation, and only then frees the session.
    fn end(&mut self) {
        self.reader.cancel();
        if let (Some(transaction), Some(turn)) = (self.transaction.take(), self.turn.take()) {
            let session = &transaction.session;
            *session.data.conversation.lock() = turn.close(session.handle.history_len());
        }
    }

    /// How many of the prompt's tokens needed no computing. It is known once a piece has been read.
    pub fn cached_tokens(&self) -> usize {
        self.reader.cached_tokens()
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
