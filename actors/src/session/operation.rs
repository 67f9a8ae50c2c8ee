//! The actor's side of one operation: from a checked request to its last event.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use actorlm_backends::SampledToken;
use ractor::ActorRef;
use tokio::task::AbortHandle;

use crate::generation::common_prefix;
use crate::ids::TicketId;
use crate::min_length::MinLength;
use crate::protocol::*;
use crate::shared::SharedState;
use crate::token_counts::TokenCounts;
use crate::{Error, FinishReason, Generation, GrammarMatcher, Policy, Prompt};

/// Dropping it cancels its ticket.
pub(super) struct Operation {
    pub ticket: TicketId,
    pub control: Arc<TicketControl>,
    /// The task, until the session has the lease to make a ticket of it.
    pub unsent: Option<Task>,
    on_token: Option<OnToken>,
    grammar: Option<GrammarMatcher>,
    min_length: Option<MinLength>,
    /// The task that awaits the latest mask.
    mask_task: Option<AbortHandle>,
    on_end: OnEnd,
    shared: Arc<SharedState>,
    supervisor: ActorRef<SupervisorMessage>,
}

impl Drop for Operation {
    fn drop(&mut self) {
        self.control.cancel();
        if let Some(task) = &self.mask_task {
            task.abort();
        }
        self.shared.operations.fetch_sub(1, Ordering::SeqCst);
        let _ = self.supervisor.cast(SupervisorMessage::Review(self.ticket));
    }
}

impl Operation {
    /// Checks a request, then opens its edit in the log.
    pub fn start(
        request: OperationRequest,
        log: &mut TokenLog,
        policy: Policy,
        shared: Arc<SharedState>,
        supervisor: ActorRef<SupervisorMessage>,
    ) -> Result<Self, Error> {
        let OperationRequest {
            ticket,
            control,
            work,
            on_end,
        } = request;
        shared.operations.fetch_add(1, Ordering::SeqCst);
        let mut operation = Self {
            ticket,
            control,
            unsent: None,
            on_token: None,
            grammar: None,
            min_length: None,
            mask_task: None,
            on_end,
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
        operation.unsent = Some(match work {
            Work::Append(tokens) => {
                operation.check(len, &tokens, None, policy)?;
                log.open(ticket, len, &tokens);
                Task::Append
            }
            Work::Generate(prompt, generation, on_token) => {
                operation.on_token = Some(on_token);
                let (kept, added) = match &prompt {
                    Prompt::Append(tokens) => (len, tokens.as_slice()),
                    Prompt::Replace(tokens) => {
                        let kept = common_prefix(log.tokens(), tokens);
                        (kept, &tokens[kept..])
                    }
                };
                operation.check(kept, added, Some(&generation), policy)?;
                log.open(ticket, kept, added);
                Task::Generate(operation.prepare(generation, log.tokens()))
            }
            Work::Export => Task::Export,
            Work::Import(saved) => {
                let limits = &operation.shared.limits;
                limits.check_len(len)?;
                if saved.tokens >= len || saved.bytes.len() != limits.saved_bytes(saved.tokens) {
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

    fn check(
        &self,
        kept: usize,
        added: &[u32],
        generation: Option<&Generation>,
        policy: Policy,
    ) -> Result<(), Error> {
        self.shared.check_not_draining()?;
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
        limits.check_tokens(added.iter().copied().chain(biased.map(|(token, _)| *token)))
    }

    fn prepare(&mut self, generation: Generation, history: &[u32]) -> Decoding {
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
        self.min_length = min_length.clone();
        self.grammar = grammar;
        self.prepare_mask(None, history.len());
        Decoding {
            has_grammar: self.grammar.is_some(),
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

    /// Has the grammar, if there is one, compute its mask for `position`, which follows the token `sampled`.
    fn prepare_mask(&mut self, sampled: Option<u32>, position: usize) {
        let Some(grammar) = &mut self.grammar else {
            return;
        };
        let mask = grammar(sampled);
        let min_length = self.min_length.clone();
        let ticket = self.ticket;
        let control = self.control.clone();
        let on_end = self.on_end.clone();
        let supervisor = self.supervisor.clone();
        let task = tokio::spawn(async move {
            match mask.await {
                Ok(mut mask) => {
                    if let Some(min_length) = min_length {
                        min_length.restrict(&mut mask, position);
                    }
                    *control.mask.lock() = Some(Mask {
                        position,
                        bits: mask.into(),
                    });
                    let _ = supervisor.cast(SupervisorMessage::Review(ticket));
                }
                Err(failure) => on_end(OperationEnd::Failed(failure)),
            }
        });
        self.mask_task = Some(task.abort_handle());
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
        let token = sampled.chosen.token;
        log.push_generated(token);
        let goes_on = on_token(log.tokens(), sampled, finish_reason);
        if goes_on {
            self.prepare_mask(Some(token), log.tokens().len());
        }
        goes_on
    }
}
