//! The actor's side of one operation: from a checked request to its last event.

use std::sync::atomic::Ordering;
use std::sync::{Arc, Weak};

use actorlm_backends::SampledToken;
use ractor::ActorRef;

use crate::generation::common_prefix;
use crate::ids::TicketId;
use crate::images::first_difference;
use crate::min_length::MinLength;
use crate::protocol::*;
use crate::shared::SharedState;
use crate::token_counts::TokenCounts;
use crate::{Error, FinishReason, Generation, ImageSpan, Policy, Prompt, Tenant};

/// Dropping it cancels its ticket.
pub(super) struct Operation {
    pub ticket: TicketId,
    pub control: Arc<TicketControl>,
    /// The task, until the session has the lease to make a ticket of it.
    pub unsent: Option<Task>,
    on_token: Option<OnToken>,
    on_end: OnEnd,
    tenant: Arc<Tenant>,
    shared: Arc<SharedState>,
    supervisor: ActorRef<SupervisorMessage>,
}

impl Drop for Operation {
    fn drop(&mut self) {
        self.control.cancel();
        self.shared.operations.fetch_sub(1, Ordering::SeqCst);
        self.tenant.operations.fetch_sub(1, Ordering::SeqCst);
        let _ = self.supervisor.cast(SupervisorMessage::Review(self.ticket));
    }
}

impl Operation {
    /// Checks a request, then opens its edit in the log.
    pub fn start(
        request: OperationRequest,
        log: &mut TokenLog,
        shared: Arc<SharedState>,
        supervisor: ActorRef<SupervisorMessage>,
        record: &Arc<SessionRecord>,
    ) -> Result<Self, Error> {
        let policy = record.policy();
        let OperationRequest {
            ticket,
            control,
            work,
            on_end,
        } = request;
        shared.operations.fetch_add(1, Ordering::SeqCst);
        record.tenant.operations.fetch_add(1, Ordering::SeqCst);
        let mut operation = Self {
            ticket,
            control,
            unsent: None,
            on_token: None,
            on_end,
            tenant: record.tenant.clone(),
            shared,
            supervisor,
        };
        // A caller that has given up has already closed its edit, and would not do so again.
        if operation.control.is_cancelled() {
            return Err(Error::Cancelled);
        } else if let Some(failure) = operation.shared.failure.get() {
            return Err(failure.clone());
        }
        let len = log.tokens().len();
        if let Work::Append(_) | Work::Score(..) | Work::Generate(Prompt::Append(_), ..) = work {
            operation.shared.limits.check_tiles(log.images())?;
        }
        operation.unsent = Some(match work {
            Work::Append(tokens) => {
                operation.admit(len, &tokens, None, policy)?;
                log.open(ticket, len, &tokens);
                Task::Append
            }
            Work::Generate(prompt, generation, on_token) => {
                operation.on_token = Some(on_token);
                if operation.shared.limits.has_state() {
                    operation.control.shorten_credit();
                }
                let (kept, added) = match &prompt {
                    Prompt::Append(tokens) => (len, tokens.as_slice()),
                    Prompt::Replace(tokens, images) => {
                        ImageSpan::check_all(images, tokens.len())?;
                        operation.shared.limits.check_tiles(images)?;
                        let kept = common_prefix(log.tokens(), tokens)
                            .min(first_difference(log.images(), images).unwrap_or(usize::MAX));
                        (kept, &tokens[kept..])
                    }
                };
                operation.admit(kept, added, Some(&generation), policy)?;
                log.open(ticket, kept, added);
                if let Prompt::Replace(_, images) = prompt {
                    log.add_images(
                        images
                            .into_iter()
                            .filter(|span| span.positions.start >= kept),
                    );
                }
                Task::Generate(Box::new(operation.prepare(
                    generation,
                    log.tokens(),
                    Arc::downgrade(record),
                )))
            }
            Work::Score(tokens, top_logprobs, scores) => {
                operation.admit(len, &tokens, None, policy)?;
                log.open(ticket, len, &tokens);
                Task::Score(Scoring::new(log.tokens(), len.max(1), top_logprobs, scores))
            }
            Work::Export => Task::Export,
            Work::Import(saved) => {
                let limits = &operation.shared.limits;
                limits.check_len(len)?;
                let has_misfit_state = limits.has_state() && saved.stored_position().is_none();
                if saved.tokens >= len
                    || saved.bytes.len() != limits.saved_bytes(saved.tokens)
                    || has_misfit_state
                {
                    return Err(Error::invalid(
                        "the size of the KV",
                        saved.bytes.len(),
                        "that of the history's",
                    ));
                }
                Task::Import(saved)
            }
        });
        Ok(operation)
    }

    /// Checks the tokens that an operation adds, and charges them to the tenant's rate.
    fn admit(
        &self,
        kept: usize,
        added: &[u32],
        generation: Option<&Generation>,
        policy: Policy,
    ) -> Result<(), Error> {
        self.shared.check_not_draining()?;
        self.tenant.check_not_draining()?;
        if added.is_empty() && (kept == 0 || generation.is_none()) {
            return Err(Error::EmptyPrompt);
        }
        let limits = &self.shared.limits;
        let got = kept + added.len() + usize::from(generation.is_some());
        limits.check_len(got)?;
        if let Some(limit) = policy
            .length_limits
            .max_history
            .filter(|limit| got > *limit)
        {
            return Err(Error::SessionLimit { got, limit });
        }
        let biased = generation
            .iter()
            .flat_map(|generation| &generation.logit_bias);
        limits.check_tokens(added.iter().copied().chain(biased.map(|(token, _)| *token)))?;
        self.tenant.spend_tokens(added.len());
        Ok(())
    }

    fn prepare(
        &self,
        generation: Generation,
        history: &[u32],
        record: Weak<SessionRecord>,
    ) -> Decoding {
        let Generation {
            params,
            logit_bias,
            max_tokens,
            min_tokens,
            end_tokens,
            grammar,
        } = generation;

        let min_length = (min_tokens > 0).then(|| {
            MinLength::new(
                history.len().saturating_add(min_tokens),
                &end_tokens,
                self.shared.limits.vocab_size,
            )
        });
        let ticket = self.ticket;
        let supervisor = self.supervisor.clone();
        // A failure goes through the mailbox, and so comes after the tokens before it.
        let on_answer = Arc::new(move |failure| match (failure, record.upgrade()) {
            (None, _) => drop(supervisor.cast(SupervisorMessage::Review(ticket))),
            (Some(failure), Some(record)) => record.tell(SessionMessage::Failed(ticket, failure)),
            (Some(_), None) => {}
        });
        Decoding {
            constraint: grammar.map(|grammar| {
                Constraint::new(grammar, history.len(), min_length.clone(), on_answer)
            }),
            first_message_len: match self.shared.limits.has_state() {
                true => history
                    .iter()
                    .position(|token| end_tokens.contains(token))
                    .map(|index| index + 1),
                false => None,
            },
            min_length,
            acceptance: Default::default(),
            counts: TokenCounts::new(params.penalties, &logit_bias, history),
            max_len: history
                .len()
                .saturating_add(max_tokens)
                .min(self.shared.limits.max_history),
            params,
            end_tokens,
        }
    }

    pub fn end(self, end: OperationEnd) {
        (self.on_end)(end);
    }

    /// Logs a sampled token and then hands it to the reader. Returns whether the generation goes on.
    pub fn commit(
        &mut self,
        sampled: SampledToken,
        finish_reason: Option<FinishReason>,
        log: &mut TokenLog,
    ) -> bool {
        let on_token = self.on_token.as_mut().expect("only generations sample");
        log.push_generated(sampled.chosen.token);
        self.tenant.spend_tokens(1);
        on_token(log.tokens(), sampled, finish_reason)
    }
}
