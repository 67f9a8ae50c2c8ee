//! One incarnation of a session. Tokens are the truth here; the cache is trimmed to them.

use std::sync::Arc;

use actorlm_backends::Sampled;
use ractor::ActorRef;

use super::log::Log;
use super::operation::{Event, Operation, Request};
use super::{Message, Record};
use crate::board::Board;
use crate::memory::{KvCache, Residence};
use crate::supervisor::{self, Birth, Reclaim, Resource};
use crate::ticket::{Control, Ended, Goal, Ticket, TicketId};
use crate::{Error, FinishReason};

pub(crate) struct SessionState {
    pub(super) record: Arc<Record>,
    board: Arc<Board>,
    supervisor: ActorRef<supervisor::Message>,
    /// `None` while a ticket has it, which can outlast the ticket's operation by a step or two.
    residence: Option<Residence>,
    operation: Option<Operation>,
    /// Requests that wait for the residence.
    pub(super) forks: Vec<Birth>,
    reclaims: Vec<Reclaim>,
    /// The ticket that is taking the idle cache to the host.
    parking: Option<(TicketId, Arc<Control>)>,
    closing: bool,
}

impl SessionState {
    pub fn new(
        record: Arc<Record>,
        cache: KvCache,
        board: Arc<Board>,
        supervisor: ActorRef<supervisor::Message>,
    ) -> Self {
        Self {
            record,
            board,
            supervisor,
            residence: Some(Residence {
                cache,
                stream: None,
            }),
            operation: None,
            forks: Vec::new(),
            reclaims: Vec::new(),
            parking: None,
            closing: false,
        }
    }

    fn tell(&self, message: supervisor::Message) {
        let _ = self.supervisor.cast(message);
    }

    pub(super) fn start(&mut self, request: Request, log: &mut Log) -> Result<usize, Error> {
        self.record.check_open()?;
        let board = self.board.clone();
        let supervisor = self.supervisor.clone();
        self.operation = Some(Operation::start(
            request,
            log,
            self.record.policy(),
            board,
            supervisor,
        )?);
        tracing::debug!(history_tokens = log.tokens().len(), "an operation started");
        self.recall_residence();
        Ok(log.tokens().len())
    }

    /// A park that has not begun need not happen.
    fn recall_residence(&mut self) {
        if let Some((ticket, control)) = self.parking.take() {
            control.cancel();
            self.tell(supervisor::Message::Review(ticket));
        }
    }

    /// Does what had to wait for the cache.
    pub(super) fn proceed(&mut self, myself: &ActorRef<Message>, log: &mut Log) {
        self.operation
            .take_if(|operation| operation.control.is_cancelled());
        let Some(mut residence) = self.residence.take() else {
            return;
        };
        residence.cache.truncate(log.take_sound_len());
        if self.closing {
            return myself.stop(None);
        }
        for mut birth in std::mem::take(&mut self.forks) {
            birth.seed.tokens = log.tokens().to_vec();
            birth.cache = Some(residence.cache.fork());
            self.tell(supervisor::Message::Spawn(Box::new(birth)));
        }
        let unsent = self.operation.as_mut().and_then(|operation| {
            Some((
                operation.ticket,
                operation.control.clone(),
                operation.unsent.take()?,
            ))
        });
        let mut reclaims = std::mem::take(&mut self.reclaims);
        let ((id, control, goal), tokens) = if let Some(unsent) = unsent {
            reclaims.drain(..).for_each(Reclaim::refuse);
            residence.cache.gauge.reset_peak();
            (unsent, log.tokens().to_vec())
        } else if !reclaims.is_empty() {
            let (id, control) = self
                .parking
                .insert((self.board.next_ticket(), Arc::default()))
                .clone();
            ((id, control, Goal::Reached(None)), Vec::new())
        } else {
            self.residence = Some(residence);
            return;
        };
        self.tell(supervisor::Message::Submit(Box::new(Ticket {
            id,
            session: self.record.clone(),
            owner: myself.clone(),
            control,
            residence,
            prompt_len: tokens.len(),
            tokens,
            goal,
            reclaims,
            leads_to: 0,
            failure: None,
        })));
    }

    pub(super) fn commit(
        &mut self,
        ticket: TicketId,
        sampled: Sampled,
        finish_reason: Option<FinishReason>,
        log: &mut Log,
    ) {
        // The edit is closed first when a reader cancels.
        if log.is_open(ticket) {
            self.operation.take_if(|operation| {
                operation.ticket == ticket && operation.commit(sampled, finish_reason, log)
            });
        }
    }

    pub(super) fn take_back(&mut self, ticket: Ended) {
        self.residence = Some(ticket.residence);
        self.parking = None;
        if let Some(operation) = self
            .operation
            .take_if(|operation| operation.ticket == ticket.id)
        {
            operation.emit(ticket.outcome.map_or_else(Event::Failed, Event::Done));
        }
    }

    /// Does nothing if the session has become busy since it was asked.
    pub(super) fn give_up(&mut self, reclaim: Reclaim) {
        match (reclaim.resource, &mut self.residence) {
            _ if self.operation.is_some() => reclaim.refuse(),
            (Resource::DevicePages, _) => self.reclaims.push(reclaim),
            (Resource::Stream, Some(residence)) => residence.stream = None,
            (Resource::HostPages, Some(residence)) => {
                residence.cache.clear();
                self.tell(supervisor::Message::Evicted(self.record.id));
            }
            (_, None) => {}
        }
    }

    pub(super) fn cancel(&mut self) {
        self.operation
            .take()
            .inspect(|operation| operation.emit(Event::Cancelled));
    }

    pub(super) fn close(&mut self) {
        self.closing = true;
        self.recall_residence();
        self.operation
            .take()
            .inspect(|operation| operation.emit(Event::Failed(Error::Closed)));
    }
}
