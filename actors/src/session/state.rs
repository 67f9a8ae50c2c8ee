//! The state of a session's actor. It is lost when the actor dies, and the next actor starts from the
//! token log: tokens are the truth, and the KV cache is trimmed to them.

use std::sync::Arc;

use actorlm_backends::SampledToken;
use ractor::ActorRef;

use super::operation::Operation;
use crate::ids::TicketId;
use crate::images::EncodeJob;
use crate::memory::{DeviceLease, KvCache};
use crate::protocol::*;
use crate::shared::SharedState;
use crate::{Error, FinishReason};

pub(crate) struct SessionState {
    pub(super) record: Arc<SessionRecord>,
    shared: Arc<SharedState>,
    supervisor: ActorRef<SupervisorMessage>,
    /// `None` while a ticket has it, which can outlast the ticket's operation by a step or two.
    lease: Option<DeviceLease>,
    operation: Option<Operation>,
    /// Forks and reclaims wait here while a ticket has the lease.
    pub(super) forks: Vec<SpawnRequest>,
    reclaims: Vec<Reclaim>,
    /// The ticket that is taking the idle cache to the host.
    parking: Option<(TicketId, Arc<TicketControl>)>,
    closing: bool,
}

impl SessionState {
    pub fn new(
        record: Arc<SessionRecord>,
        cache: KvCache,
        shared: Arc<SharedState>,
        supervisor: ActorRef<SupervisorMessage>,
    ) -> Self {
        Self {
            record,
            shared,
            supervisor,
            lease: Some(DeviceLease {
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

    fn tell(&self, message: SupervisorMessage) {
        let _ = self.supervisor.cast(message);
    }

    pub(super) fn start(
        &mut self,
        request: OperationRequest,
        log: &mut TokenLog,
    ) -> Result<usize, Error> {
        self.record.check_open()?;
        let shared = self.shared.clone();
        let supervisor = self.supervisor.clone();
        self.operation = Some(Operation::start(
            request,
            log,
            shared,
            supervisor,
            &self.record,
        )?);
        tracing::debug!(history_tokens = log.tokens().len(), "an operation started");
        self.recall_lease();
        Ok(log.tokens().len())
    }

    /// Cancels a park that has not begun, as the lease is needed again.
    fn recall_lease(&mut self) {
        if let Some((ticket, control)) = self.parking.take() {
            control.cancel();
            self.tell(SupervisorMessage::Review(ticket));
        }
    }

    /// Does what had to wait for the lease. It runs after every message.
    pub(super) fn proceed(&mut self, myself: &ActorRef<SessionMessage>, log: &mut TokenLog) {
        if self
            .operation
            .as_ref()
            .is_some_and(|operation| operation.control.is_cancelled())
        {
            self.operation = None;
        }
        let Some(mut lease) = self.lease.take() else {
            return;
        };
        lease.cache.truncate(log.take_valid_kv_len());
        if self.closing {
            return myself.stop(None);
        }
        for mut request in std::mem::take(&mut self.forks) {
            request.init.tokens = log.tokens().to_vec();
            request.init.images = log.images().to_vec();
            request.cache = Some(lease.cache.fork());
            self.tell(SupervisorMessage::Spawn(Box::new(request)));
        }

        let reclaims = std::mem::take(&mut self.reclaims);
        let ticket = |id, control, lease, tokens: Vec<u32>, images, task, state| Ticket {
            id,
            session: self.record.clone(),
            owner: myself.clone(),
            control,
            lease,
            prompt_len: tokens.len(),
            tokens,
            images: TicketImages::new(images),
            task,
            state,
            report_progress_until: 0,
        };
        let ticket = if let Some(operation) = &mut self.operation
            && let Some(task) = operation.unsent.take()
        {
            for reclaim in reclaims {
                reclaim.refuse();
            }
            if let Task::Score(scoring) = &task {
                lease.cache.truncate(scoring.next_position());
            }
            lease.cache.gauge.reset_peak();
            ticket(
                operation.ticket,
                operation.control.clone(),
                lease,
                log.tokens().to_vec(),
                log.images().to_vec(),
                task,
                TicketState::Waiting,
            )
        } else if !reclaims.is_empty() {
            let id = self.shared.next_ticket();
            let control = Arc::<TicketControl>::default();
            self.parking = Some((id, control.clone()));
            ticket(
                id,
                control,
                lease,
                Vec::new(),
                Vec::new(),
                Task::Park,
                TicketState::Parking(reclaims),
            )
        } else {
            self.lease = Some(lease);
            return;
        };
        self.tell(SupervisorMessage::Submit(Box::new(ticket)));
    }

    pub(super) fn on_sampled(
        &mut self,
        ticket: TicketId,
        sampled: SampledToken,
        finish_reason: Option<FinishReason>,
        log: &mut TokenLog,
    ) {
        // A reader that cancels closes its edit first, so tokens that come later are dropped here.
        if let Some(operation) = &mut self.operation
            && operation.ticket == ticket
            && log.is_open(ticket)
        {
            let goes_on = operation.commit(sampled, finish_reason, log);
            if !goes_on {
                self.operation = None;
            }
        }
    }

    /// The ticket goes on when the embeddings have come. A failure ends the operation, and leaves the KV as it is.
    pub(super) fn encode_image(&self, ticket: TicketId, request: ImageRequest) {
        let ImageRequest {
            image,
            salt,
            rows,
            result,
        } = request;
        let supervisor = self.supervisor.clone();
        let record = Arc::downgrade(&self.record);
        let on_end = Box::new(move |outcome| match (outcome, record.upgrade()) {
            (Ok(()), _) => drop(supervisor.cast(SupervisorMessage::Review(ticket))),
            (Err(failure), Some(record)) => record.tell(SessionMessage::Failed(ticket, failure)),
            (Err(_), None) => {}
        });
        self.shared.encoders.submit(EncodeJob {
            image,
            salt,
            tenant: self.record.tenant.clone(),
            rows,
            result,
            on_end,
        });
    }

    pub(super) fn on_failed(&mut self, ticket: TicketId, failure: Error) {
        if let Some(operation) = self
            .operation
            .take_if(|operation| operation.ticket == ticket)
        {
            operation.end(OperationEnd::Failed(failure));
        }
    }

    pub(super) fn on_ticket_returned(&mut self, returned: ReturnedTicket) {
        self.lease = Some(returned.lease);
        self.parking = None;
        if let Some(operation) = self
            .operation
            .take_if(|operation| operation.ticket == returned.id)
        {
            operation.end(
                returned
                    .outcome
                    .map_or_else(OperationEnd::Failed, OperationEnd::Done),
            );
        }
    }

    /// Gives up a resource, unless the session has become busy since the scheduler asked.
    pub(super) fn reclaim(&mut self, reclaim: Reclaim) {
        match (reclaim.resource, &mut self.lease) {
            _ if self.operation.is_some() => reclaim.refuse(),
            (Resource::DevicePages, _) => self.reclaims.push(reclaim),
            (Resource::Stream, Some(lease)) => lease.stream = None,
            (Resource::HostPages, Some(lease)) => {
                lease.cache.clear();
                self.tell(SupervisorMessage::Evicted(self.record.id));
            }
            (_, None) => {}
        }
    }

    pub(super) fn cancel(&mut self) {
        if let Some(operation) = self.operation.take() {
            operation.end(OperationEnd::Cancelled);
        }
    }

    pub(super) fn close(&mut self) {
        self.closing = true;
        self.recall_lease();
        if let Some(operation) = self.operation.take() {
            operation.end(OperationEnd::Failed(Error::Closed));
        }
    }
}
