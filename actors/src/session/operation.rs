//! The actor's side of one operation: from a checked request to its last event.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use actorlm_backends::Sampled;
use ractor::ActorRef;
use tokio::sync::mpsc::Sender;
use tokio::task::AbortHandle;

use super::log::Log;
use crate::board::Board;
use crate::generation::common_prefix;
use crate::step::Counts;
use crate::ticket::{Control, Decoding, Goal, TicketId};
use crate::{
    Error, FinishReason, Generation, Guide, Piece, Policy, Prompt, SavedKv, Transcriber, supervisor,
};

pub(crate) struct Request {
    pub ticket: TicketId,
    pub control: Arc<Control>,
    pub work: Work,
    pub events: Sender<Event>,
}

pub(crate) enum Work {
    Append(Vec<u32>),
    Generate(Prompt, Generation),
    Export,
    Import(SavedKv),
}

/// What an operation's caller is told.
pub(crate) enum Event {
    Piece(Piece),
    /// The end of anything but a generation.
    Done(Option<SavedKv>),
    Cancelled,
    Failed(Error),
}

/// Dropping it cancels its ticket.
pub(super) struct Operation {
    pub ticket: TicketId,
    pub control: Arc<Control>,
    /// Set until the ticket has been made.
    pub unsent: Option<Goal>,
    transcriber: Option<Transcriber>,
    guide: Option<Guide>,
    /// The task that awaits the latest mask.
    mask_task: Option<AbortHandle>,
    events: Sender<Event>,
    board: Arc<Board>,
    supervisor: ActorRef<supervisor::Message>,
}

impl Drop for Operation {
    fn drop(&mut self) {
        self.control.cancel();
        if let Some(task) = &self.mask_task {
            task.abort();
        }
        self.board.operations.fetch_sub(1, Ordering::SeqCst);
        let _ = self
            .supervisor
            .cast(supervisor::Message::Review(self.ticket));
    }
}

impl Operation {
    /// Checks a request, then opens its edit in the log.
    pub fn start(
        request: Request,
        log: &mut Log,
        policy: Policy,
        board: Arc<Board>,
        supervisor: ActorRef<supervisor::Message>,
    ) -> Result<Self, Error> {
        let Request {
            ticket,
            control,
            work,
            events,
        } = request;
        board.operations.fetch_add(1, Ordering::SeqCst);
        let mut operation = Self {
            ticket,
            control,
            unsent: None,
            transcriber: None,
            guide: None,
            mask_task: None,
            events,
            board,
            supervisor,
        };
        // A caller that has given up has already closed its edit, and would not do so again.
        if operation.control.is_cancelled() {
            return Err(Error::Cancelled);
        } else if let Some(failure) = operation.board.failure.get() {
            return Err(failure.clone());
        }
        let len = log.tokens().len();
        operation.unsent = Some(match work {
            Work::Append(tokens) => {
                operation.check(len, &tokens, None, policy)?;
                log.open(ticket, len, &tokens);
                Goal::Append
            }
            Work::Generate(prompt, generation) => {
                let (kept, added) = match &prompt {
                    Prompt::Append(tokens) => (len, tokens.as_slice()),
                    Prompt::Replace(tokens) => {
                        let kept = common_prefix(log.tokens(), tokens);
                        (kept, &tokens[kept..])
                    }
                };
                operation.check(kept, added, Some(&generation), policy)?;
                log.open(ticket, kept, added);
                Goal::Generate(operation.prepare(generation, log.tokens()))
            }
            Work::Export => Goal::Export,
            Work::Import(saved) => {
                let limits = &operation.board.limits;
                limits.check_len(len)?;
                if saved.tokens >= len || saved.bytes.len() != limits.saved_bytes(saved.tokens) {
                    return Err(Error::invalid(
                        "the size of the KV",
                        saved.bytes.len(),
                        "that of the history's",
                    ));
                }
                Goal::Import(saved)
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
        self.board.check_not_draining()?;
        if added.is_empty() && (kept == 0 || generation.is_none()) {
            return Err(Error::EmptyPrompt);
        }
        let limits = &self.board.limits;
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
            sampler,
            logit_bias,
            max_tokens,
            end_tokens,
            transcriber,
            guide,
        } = generation;
        self.transcriber = Some(transcriber);
        self.guide = guide;
        self.prepare_mask(None, history.len());
        Decoding {
            is_guided: self.guide.is_some(),
            trust: Default::default(),
            counts: Counts::new(sampler.penalties, &logit_bias, history),
            max_len: history
                .len()
                .saturating_add(max_tokens)
                .min(self.board.limits.max_history),
            finish_reason: None,
            sampler,
            end_tokens,
        }
    }

    /// Has the guide, if there is one, work out what may stand at `position`, after `drawn`.
    fn prepare_mask(&mut self, drawn: Option<u32>, position: usize) {
        let Some(guide) = &mut self.guide else {
            return;
        };
        let mask = guide(drawn);
        let ticket = self.ticket;
        let control = self.control.clone();
        let events = self.events.clone();
        let supervisor = self.supervisor.clone();
        let task = tokio::spawn(async move {
            match mask.await {
                Ok(mask) => {
                    *control.mask.lock() = Some((position, mask.into()));
                    let _ = supervisor.cast(supervisor::Message::Review(ticket));
                }
                Err(failure) => drop(events.try_send(Event::Failed(failure))),
            }
        });
        self.mask_task = Some(task.abort_handle());
    }

    pub fn emit(&self, event: Event) {
        // Credit keeps the channel from filling, and a caller that is gone has closed its edit.
        let _ = self.events.try_send(event);
    }

    /// Logs a sampled token and then shows it to the reader. Says whether the generation has ended.
    pub fn commit(
        &mut self,
        sampled: Sampled,
        finish_reason: Option<FinishReason>,
        log: &mut Log,
    ) -> bool {
        let transcriber = self.transcriber.as_mut().expect("only generations sample");
        let token = sampled.chosen.token;
        log.push_generated(token);
        let event =
            transcriber(log.tokens(), finish_reason).map_or_else(Event::Failed, |transcribed| {
                Event::Piece(Piece {
                    text: transcribed.text,
                    reasoning: transcribed.reasoning,
                    tool_calls: transcribed.tool_calls,
                    token,
                    logprob: sampled.chosen.logprob,
                    top_logprobs: sampled.top,
                    logits_digest: sampled.logits_digest,
                    finish_reason: transcribed
                        .stops
                        .then_some(FinishReason::StopString)
                        .or(finish_reason),
                })
            });
        let goes_on = matches!(
            event,
            Event::Piece(Piece {
                finish_reason: None,
                ..
            })
        );
        self.emit(event);
        if goes_on {
            self.prepare_mask(Some(token), log.tokens().len());
        }
        !goes_on
    }
}
