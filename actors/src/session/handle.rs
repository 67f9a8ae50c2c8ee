//! The caller's side of a session.

use std::sync::Arc;

use ractor::ActorRef;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};

use super::reader::Lease;
use super::{Message, Request};
use crate::engine::{Answer, Mailbox, Shared};
use crate::ticket::CREDIT_TOKENS;
use crate::{Error, Generation, Prompt, Reader, SessionId, SessionInfo, supervisor};

/// A cheap handle on a session actor. Dropping the last one closes the session.
#[derive(Clone)]
pub struct SessionHandle(pub(super) Arc<Inner>);

pub(super) struct Inner {
    id: SessionId,
    pub mailbox: Mailbox<Message>,
    /// Has one permit, for the one operation.
    turn: Arc<Semaphore>,
    pub engine: Arc<Shared>,
}

impl Drop for Inner {
    fn drop(&mut self) {
        self.engine
            .supervisor
            .tell(supervisor::Message::Leave(self.id));
        self.mailbox.tell(Message::Close(None));
    }
}

/// The right to run the session's next operation.
pub struct Claim {
    session: SessionHandle,
    turn: OwnedSemaphorePermit,
}

impl SessionHandle {
    pub(crate) fn new(id: SessionId, actor: ActorRef<Message>, engine: Arc<Shared>) -> Self {
        let (mailbox, turn) = (Mailbox::new(actor), Arc::new(Semaphore::new(1)));
        Self(Arc::new(Inner {
            id,
            mailbox,
            turn,
            engine,
        }))
    }

    /// The session's id.
    pub fn id(&self) -> SessionId {
        self.0.id
    }

    async fn ask<T>(&self, message: impl FnOnce(Answer<T>) -> Message) -> Result<T, Error> {
        self.0
            .mailbox
            .ask(message)
            .await
            .ok_or_else(|| self.0.engine.silence())
    }

    /// Reserves the session, or fails with [`Error::Busy`].
    pub fn claim(&self) -> Result<Claim, Error> {
        match self.0.turn.clone().try_acquire_owned() {
            Ok(turn) => Ok(Claim {
                session: self.clone(),
                turn,
            }),
            Err(tokio::sync::TryAcquireError::NoPermits) => Err(Error::Busy),
            Err(tokio::sync::TryAcquireError::Closed) => Err(Error::Closed),
        }
    }

    /// Every committed token.
    pub async fn history(&self) -> Result<Vec<u32>, Error> {
        self.ask(Message::History).await
    }

    /// The session's state.
    pub async fn info(&self) -> Result<SessionInfo, Error> {
        self.ask(Message::Info).await
    }

    /// Cancels any operation, frees the pages, and returns the length of the history.
    pub async fn close(&self) -> Result<usize, Error> {
        self.ask(|answer| {
            self.0.turn.close();
            self.0
                .engine
                .supervisor
                .tell(supervisor::Message::Leave(self.0.id));
            Message::Close(Some(answer))
        })
        .await
    }
}

impl Claim {
    /// Adds tokens and computes their KV, all or nothing. Returns the length of the history.
    pub async fn append(self, tokens: Vec<u32>) -> Result<usize, Error> {
        let mut reader = self.start(Prompt::Append(tokens), None).await?;
        let failure = std::future::poll_fn(|context| reader.poll_next(context)).await;
        failure.transpose().map(|_| reader.prompt_tokens())
    }

    /// Applies `prompt` and starts generating. If the generation fails, the prompt is undone.
    pub async fn generate(self, prompt: Prompt, generation: Generation) -> Result<Reader, Error> {
        let mut reader = self.start(prompt, Some(generation)).await?;
        reader.keep_prompt();
        Ok(reader)
    }

    async fn start(self, prompt: Prompt, generation: Option<Generation>) -> Result<Reader, Error> {
        // The lease comes first, so that a caller who gives up while waiting still releases.
        let lease = Lease::new(self.session, self.turn);
        let (events, receiver) = mpsc::channel(CREDIT_TOKENS + 1);
        let request = Request {
            ticket: lease.ticket,
            control: lease.control.clone(),
            prompt,
            generation,
            events,
        };
        let prompt_tokens = lease
            .session
            .ask(|answer| Message::Start(Box::new(request), answer))
            .await??;
        Ok(Reader::new(lease, receiver, prompt_tokens))
    }
}
