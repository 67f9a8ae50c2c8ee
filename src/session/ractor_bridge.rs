//! Sends replies and events to a program's own ractor actors.

use std::ops::Deref;
use std::sync::Arc;

use ractor::ActorRef;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::task::AbortHandle;

use crate::{Admin, Completion, Error, Event, Piece, Reply};

/// The most deliveries from one source that can be in a mailbox.
const MAX_IN_MAILBOX: usize = 32;

/// A value on its way to an actor. At most 32 from one source exist at a time, so an actor that falls
/// behind slows its own reply, and its mailbox stays short.
#[derive(Debug)]
pub struct Delivery<T> {
    value: T,
    _permit: OwnedSemaphorePermit,
}

impl<T> Delivery<T> {
    /// Takes the value, which makes room for another delivery.
    pub fn into_inner(self) -> T {
        self.value
    }
}

impl<T> Deref for Delivery<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.value
    }
}

/// What [`Reply::forward`] sends.
#[derive(Debug, Clone)]
pub enum ReplyMessage {
    /// One token.
    Piece(Piece),
    /// The last message: the whole reply, or why it failed. The session is free again.
    Ended(Result<Completion, Error>),
}

struct Outbox<M, F> {
    to: ActorRef<M>,
    wrap: F,
    permits: Arc<Semaphore>,
}

impl<M: ractor::Message, F> Outbox<M, F> {
    fn new(to: ActorRef<M>, wrap: F) -> Self {
        Self {
            to,
            wrap,
            permits: Arc::new(Semaphore::new(MAX_IN_MAILBOX)),
        }
    }

    /// Waits for room and then for a value. `None` if there is none, or the actor has stopped.
    async fn send<T>(&mut self, value: impl Future<Output = Option<T>>) -> Option<()>
    where
        F: FnMut(Delivery<T>) -> M,
    {
        let delivery = async {
            let _permit = self.permits.clone().acquire_owned().await.ok()?;
            Some(Delivery {
                value: value.await?,
                _permit,
            })
        };
        tokio::select! {
            delivery = delivery => self.to.cast((self.wrap)(delivery?)).ok(),
            _ = self.to.wait(None) => None,
        }
    }
}

impl Reply {
    /// Sends the rest of the reply to an actor, as the messages that `wrap` makes. The generation is
    /// cancelled if the actor stops or the returned handle aborts, and keeps what was sent.
    pub fn forward<M: ractor::Message>(
        mut self,
        to: ActorRef<M>,
        wrap: impl FnMut(Delivery<ReplyMessage>) -> M + Send + 'static,
    ) -> AbortHandle {
        let mut outbox = Outbox::new(to, wrap);
        let mut pieces = Vec::new();
        let mut goes_on = true;
        let forwarding = async move {
            while goes_on {
                let message = async {
                    if let Some(Ok(piece)) = self.next().await {
                        pieces.push(piece.clone());
                        return Some(ReplyMessage::Piece(piece));
                    }
                    goes_on = false;
                    Some(ReplyMessage::Ended(
                        self.completion(std::mem::take(&mut pieces)),
                    ))
                };
                outbox.send(message).await?;
            }
            Some(())
        };
        tokio::spawn(forwarding).abort_handle()
    }
}

impl Admin {
    /// Sends events to an actor, as the messages that `wrap` makes, until the actor stops, the
    /// runtime shuts down or the returned handle aborts.
    pub async fn forward_events<M: ractor::Message>(
        &self,
        to: ActorRef<M>,
        wrap: impl FnMut(Delivery<Event>) -> M + Send + 'static,
    ) -> Result<AbortHandle, Error> {
        let mut events = self.subscribe().await?;
        let mut outbox = Outbox::new(to, wrap);
        let forwarding = async move { while outbox.send(events.next()).await.is_some() {} };
        Ok(tokio::spawn(forwarding).abort_handle())
    }
}
