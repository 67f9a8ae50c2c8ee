//! The caller's side of an operation. Taking tokens grants credit, and dropping it cancels.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::task::{Context, Poll, ready};
use std::time::Instant;

use tokio::sync::mpsc::Receiver;

use super::Claim;
use crate::ids::TicketId;
use crate::protocol::{OperationEnd, SessionMessage, SupervisorMessage, TicketControl};
use crate::{Error, FinishReason, Output};

/// What an operation's caller is told.
pub(super) enum Event<T> {
    Output(Output<T>),
    End(OperationEnd),
}

/// A change to a history, which is undone unless it is kept. The session is busy while it lasts.
#[must_use]
pub struct Edit {
    pub(super) claim: Claim,
    pub(super) ticket: TicketId,
    pub(super) control: Arc<TicketControl>,
    pub(super) is_kept: bool,
}

impl Edit {
    pub(super) fn new(claim: Claim) -> Self {
        let ticket = claim.session().engine().shared.next_ticket();
        Self {
            claim,
            ticket,
            control: Arc::default(),
            is_kept: false,
        }
    }

    /// Makes the change final.
    pub fn keep(mut self) {
        self.is_kept = true;
    }
}

impl Drop for Edit {
    fn drop(&mut self) {
        self.control.cancel();
        let record = self.claim.session().record();
        record
            .log
            .lock()
            .close(self.ticket, self.is_kept.then(|| self.control.taken()));
        record.tell(SessionMessage::Edited);
    }
}

/// Yields a generation's outputs. The session keeps exactly those that were taken.
pub struct Reader<T> {
    /// `None` once the generation has ended.
    edit: Option<Edit>,
    control: Arc<TicketControl>,
    events: Receiver<Event<T>>,
    peeked: Option<Event<T>>,
    prompt_tokens: usize,
    outcome: Option<Result<FinishReason, Error>>,
}

impl<T> Reader<T> {
    pub(super) fn new(mut edit: Edit, events: Receiver<Event<T>>, prompt_tokens: usize) -> Self {
        edit.is_kept = true;
        Self {
            control: edit.control.clone(),
            edit: Some(edit),
            events,
            peeked: None,
            prompt_tokens,
            outcome: None,
        }
    }

    /// The length of the history before the first generated token.
    pub fn prompt_tokens(&self) -> usize {
        self.prompt_tokens
    }

    /// How many of those needed no computing. It is known once an output has been given.
    pub fn cached_tokens(&self) -> usize {
        self.prompt_tokens
            .saturating_sub(self.control.computed_tokens.load(Ordering::Relaxed))
    }

    /// How many outputs have been given.
    pub fn generated_tokens(&self) -> usize {
        self.control.taken()
    }

    /// When the generation's first step was queued on the device, if it has been.
    pub fn first_step(&self) -> Option<Instant> {
        self.control.first_step.get().copied()
    }

    /// How the generation ended, once its last output or its error has been given.
    pub fn outcome(&self) -> Option<Result<FinishReason, Error>> {
        self.outcome.clone()
    }

    /// Waits for the next event without taking it. If taking it would end the generation and keep
    /// all that the history has now, this gives the output that it would add, if any.
    pub fn poll_ending(&mut self, context: &mut Context<'_>) -> Poll<Option<Option<&T>>> {
        if let (Some(edit), None) = (&self.edit, &self.peeked) {
            let event = ready!(self.events.poll_recv(context));
            self.peeked = Some(event.unwrap_or_else(|| {
                Event::End(OperationEnd::Failed(
                    edit.claim.session().unanswered_error(),
                ))
            }));
        }
        Poll::Ready(match &self.peeked {
            Some(Event::Output(output)) => output.finish_reason.map(|_| Some(&output.item)),
            Some(Event::End(OperationEnd::Cancelled)) => Some(None),
            _ => None,
        })
    }

    /// Makes `failure` the next event, which undoes the generation.
    pub fn fail(&mut self, failure: Error) {
        self.peeked = Some(Event::End(OperationEnd::Failed(failure)));
    }

    /// Ends the generation now, as dropping it would.
    pub fn cancel(&mut self) {
        self.edit = None;
        self.outcome.get_or_insert(Ok(FinishReason::Cancelled));
    }

    /// The next output, or `None` after the last one or an error.
    pub fn poll_next(&mut self, context: &mut Context<'_>) -> Poll<Option<Result<T, Error>>> {
        ready!(self.poll_ending(context));
        let (Some(edit), Some(event)) = (&mut self.edit, self.peeked.take()) else {
            return Poll::Ready(None);
        };
        let item = match event {
            Event::Output(output) => {
                if self.control.take_token() {
                    edit.claim
                        .session()
                        .engine()
                        .tell(SupervisorMessage::Review(edit.ticket));
                }
                self.outcome = output.finish_reason.map(Ok);
                Some(Ok(output.item))
            }
            Event::End(OperationEnd::Failed(failure)) => {
                edit.is_kept = false;
                self.outcome = Some(Err(failure.clone()));
                Some(Err(failure))
            }
            Event::End(OperationEnd::Cancelled | OperationEnd::Done(_)) => None,
        };
        if self.outcome.is_some() || item.is_none() {
            self.cancel();
        }
        Poll::Ready(item)
    }
}
