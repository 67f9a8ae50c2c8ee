//! The receiving end of an operation. Taking tokens grants credit, and dropping it cancels.

use std::sync::Arc;
use std::task::{Context, Poll, ready};

use tokio::sync::OwnedSemaphorePermit;
use tokio::sync::mpsc::Receiver;

use super::{Event, Message};
use crate::ticket::{Control, TicketId};
use crate::{Error, FinishReason, Piece, SessionHandle, supervisor};

/// Keeps the session busy. When dropped it tells the session what to keep, and only then lets the
/// next operation in, so the mailbox has the two in that order.
pub(super) struct Lease {
    pub session: SessionHandle,
    pub ticket: TicketId,
    pub control: Arc<Control>,
    keeps_prompt: bool,
    _turn: OwnedSemaphorePermit,
}

impl Lease {
    pub fn new(session: SessionHandle, turn: OwnedSemaphorePermit) -> Self {
        let ticket = session.0.engine.next_ticket();
        Self {
            session,
            ticket,
            control: Arc::default(),
            keeps_prompt: false,
            _turn: turn,
        }
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let kept = self.keeps_prompt.then(|| self.control.taken());
        self.session.0.mailbox.tell(Message::Release {
            ticket: self.ticket,
            kept,
        });
    }
}

/// Yields a generation's pieces. The session keeps exactly those that were taken.
pub struct Reader {
    /// `None` once the last piece or an error has been given.
    lease: Option<Lease>,
    events: Receiver<Event>,
    prompt_tokens: usize,
    outcome: Option<Result<FinishReason, Error>>,
}

impl Reader {
    pub(super) fn new(lease: Lease, events: Receiver<Event>, prompt_tokens: usize) -> Self {
        Self {
            lease: Some(lease),
            events,
            prompt_tokens,
            outcome: None,
        }
    }

    pub(super) fn keep_prompt(&mut self) {
        self.lease
            .iter_mut()
            .for_each(|lease| lease.keeps_prompt = true);
    }

    /// The length of the history before the first generated token.
    pub fn prompt_tokens(&self) -> usize {
        self.prompt_tokens
    }

    /// How the generation ended, once its last piece or its error has been given.
    pub fn outcome(&self) -> Option<Result<FinishReason, Error>> {
        self.outcome.clone()
    }

    /// The next piece, or `None` after the last one or an error.
    pub fn poll_next(&mut self, context: &mut Context<'_>) -> Poll<Option<Result<Piece, Error>>> {
        let Some(lease) = &mut self.lease else {
            return Poll::Ready(None);
        };
        let engine = &lease.session.0.engine;
        let event = ready!(self.events.poll_recv(context)).unwrap_or_else(|| Err(engine.silence()));
        if matches!(event, Ok(Some(_))) && lease.control.take_token() {
            engine
                .supervisor
                .tell(supervisor::Message::Review(lease.ticket));
        }
        lease.keeps_prompt = event.is_ok();
        self.outcome = match &event {
            Ok(piece) => piece.as_ref().and_then(|piece| piece.finish_reason).map(Ok),
            Err(failure) => Some(Err(failure.clone())),
        };
        if self.outcome.is_some() || matches!(event, Ok(None)) {
            self.lease = None;
        }
        Poll::Ready(event.transpose())
    }
}
