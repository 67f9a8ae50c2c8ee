//! A generation as its caller sees it.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use actorlm_actors::Reader;
use tokio::sync::OwnedMutexGuard;

use crate::conversation::Conversation;
use crate::{Error, FinishReason, Message, Piece};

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
    /// Declared first, so that the conversation is whole before the session is free.
    pending: Option<Pending>,
    reader: Reader,
}

/// A chat turn. It joins the conversation when dropped, with as much of the reply as was read.
pub(crate) struct Pending {
    conversation: OwnedMutexGuard<Conversation>,
    /// Ends with the reply, or is empty if the turn failed.
    added: Vec<Message>,
}

impl Pending {
    pub fn new(conversation: OwnedMutexGuard<Conversation>, mut added: Vec<Message>) -> Self {
        added.push(Message::assistant(""));
        Self {
            conversation,
            added,
        }
    }

    fn record(&mut self, piece: &Result<Piece, Error>) {
        match (piece, self.added.last_mut()) {
            (Ok(piece), Some(reply)) => reply.content.push_str(&piece.text),
            _ => self.added.clear(),
        }
    }
}

impl Drop for Pending {
    fn drop(&mut self) {
        self.conversation.messages.append(&mut self.added);
    }
}

/// A whole reply.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Completion {
    /// The pieces' text, joined.
    pub text: String,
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
    pub(crate) fn new(reader: Reader, pending: Option<Pending>) -> Self {
        Self { pending, reader }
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
        Ok(Completion {
            text: pieces.iter().map(|piece| piece.text.as_str()).collect(),
            prompt_tokens: self.prompt_tokens(),
            finish_reason: self.reader.outcome().expect("the reader has ended")?,
            pieces,
        })
    }
}

impl futures_core::Stream for Reply {
    type Item = Result<Piece, Error>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let piece = ready!(self.reader.poll_next(context));
        if let (Some(pending), Some(piece)) = (&mut self.pending, &piece) {
            pending.record(piece);
        }
        if self.reader.outcome().is_some() {
            self.pending = None;
        }
        Poll::Ready(piece)
    }
}

impl std::fmt::Debug for Reply {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Reply")
            .field("prompt_tokens", &self.prompt_tokens())
            .finish_non_exhaustive()
    }
}
