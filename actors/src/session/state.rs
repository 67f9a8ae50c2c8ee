//! A session's log and its one operation. Tokens are the truth here; the cache is trimmed to them.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use actorlm_backends::Sampled;
use ractor::ActorRef;
use tokio::sync::mpsc::Sender;

use super::{Event, Limits, Message};
use crate::engine::Answer;
use crate::generation::common_prefix;
use crate::kv_cache::{Gauge, KvCache};
use crate::step::Counts;
use crate::supervisor::{self, Reclaim};
use crate::ticket::{Control, Decoding, Residence, Ticket, TicketId};
use crate::{Error, FinishReason, Generation, Piece, Prompt, SessionId, SessionInfo, Transcriber};

pub(crate) struct Request {
    pub ticket: TicketId,
    pub control: Arc<Control>,
    pub prompt: Prompt,
    /// `None` for an append.
    pub generation: Option<Generation>,
    pub events: Sender<Event>,
}

pub(crate) struct SessionState {
    id: SessionId,
    limits: Limits,
    supervisor: ActorRef<supervisor::Message>,
    log: Vec<u32>,
    /// `None` while a ticket has it, which can outlast the ticket's operation by a step or two.
    residence: Option<Residence>,
    gauge: Arc<Gauge>,
    operation: Option<Operation>,
    idle_since: Instant,
    /// Set once the session is closing, with those who wait for that.
    closers: Option<Vec<Answer<usize>>>,
}

/// Lasts until its caller releases it, as only the caller knows what it has seen.
struct Operation {
    ticket: TicketId,
    control: Arc<Control>,
    supervisor: ActorRef<supervisor::Message>,
    /// To undo the prompt, cut the log to this length and put these tokens back.
    undo: (usize, Vec<u32>),
    prompt_len: usize,
    /// Set until the ticket has been made.
    unsent: Option<Option<Decoding>>,
    transcriber: Option<Transcriber>,
    /// `None` after the last event.
    events: Option<Sender<Event>>,
}

impl Operation {
    fn emit(&self, event: Event) {
        // Credit keeps the channel from filling, and a caller that is gone has sent a release.
        if let Some(events) = &self.events {
            let _ = events.try_send(event);
        }
    }

    fn end(&mut self, last: Option<Event>) {
        last.into_iter().for_each(|event| self.emit(event));
        if self.events.take().is_some() {
            self.control.cancel();
            let _ = self
                .supervisor
                .cast(supervisor::Message::Review(self.ticket));
        }
    }
}

impl Drop for Operation {
    fn drop(&mut self) {
        self.end(None);
    }
}

impl SessionState {
    pub fn new(
        id: SessionId,
        cache: KvCache,
        limits: Limits,
        supervisor: ActorRef<supervisor::Message>,
    ) -> Self {
        Self {
            id,
            limits,
            supervisor,
            log: Vec::new(),
            gauge: cache.gauge.clone(),
            residence: Some(Residence {
                cache,
                stream: None,
            }),
            operation: None,
            idle_since: Instant::now(),
            closers: None,
        }
    }

    pub(super) fn history(&self) -> Vec<u32> {
        self.log.clone()
    }

    pub(super) fn info(&self) -> SessionInfo {
        let busy = self.operation.is_some();
        SessionInfo {
            history_tokens: self.log.len(),
            cached_tokens: self
                .gauge
                .tokens
                .load(Ordering::Relaxed)
                .min(self.log.len().saturating_sub(1)),
            kv_bytes: (self.gauge.pages.load(Ordering::Relaxed) * self.limits.page_bytes) as u64,
            busy,
            idle: if busy {
                Duration::ZERO
            } else {
                self.idle_since.elapsed()
            },
        }
    }

    /// Checks a request, then applies its prompt to the log.
    pub(super) fn start(&mut self, request: Request) -> Result<usize, Error> {
        let Request {
            ticket,
            control,
            prompt,
            generation,
            events,
        } = request;
        let (kept, added) = match &prompt {
            Prompt::Append(tokens) => (self.log.len(), tokens.as_slice()),
            Prompt::Replace(tokens) => {
                let kept = common_prefix(&self.log, tokens);
                (kept, &tokens[kept..])
            }
        };
        self.check(kept, added, generation.as_ref())?;
        let undo = (kept, self.log[kept..].to_vec());
        self.splice(kept, added);

        let (decoding, transcriber) = generation
            .map(|generation| self.prepare(generation))
            .unzip();
        self.operation = Some(Operation {
            ticket,
            control,
            supervisor: self.supervisor.clone(),
            undo,
            prompt_len: self.log.len(),
            unsent: Some(decoding),
            transcriber,
            events: Some(events),
        });
        Ok(self.log.len())
    }

    fn check(
        &self,
        kept: usize,
        added: &[u32],
        generation: Option<&Generation>,
    ) -> Result<(), Error> {
        if self.closers.is_some() {
            return Err(Error::Closed);
        }
        if added.is_empty() && (kept == 0 || generation.is_none()) {
            return Err(Error::EmptyPrompt);
        }
        self.limits
            .check_len(kept + added.len() + usize::from(generation.is_some()))?;
        let biased = generation
            .iter()
            .flat_map(|generation| &generation.logit_bias);
        self.limits
            .check_tokens(added.iter().copied().chain(biased.map(|(token, _)| *token)))
    }

    fn prepare(&self, generation: Generation) -> (Decoding, Transcriber) {
        let Generation {
            sampler,
            logit_bias,
            max_tokens,
            end_tokens,
            transcriber,
        } = generation;
        let decoding = Decoding {
            counts: Counts::new(sampler.penalties, &logit_bias, &self.log),
            max_len: self
                .log
                .len()
                .saturating_add(max_tokens)
                .min(self.limits.max_history),
            finish_reason: None,
            sampler,
            end_tokens,
        };
        (decoding, transcriber)
    }

    /// Keeps `kept` tokens and adds others. The last token's KV goes too: a draw needs its logits.
    fn splice(&mut self, kept: usize, added: &[u32]) {
        self.log.truncate(kept);
        self.log.extend_from_slice(added);
        if let Some(residence) = &mut self.residence {
            residence
                .cache
                .truncate(kept.min(self.log.len().saturating_sub(1)));
        }
    }

    /// Does what had to wait for the cache: lends it for the operation, or closes.
    pub(super) fn proceed(&mut self, myself: &ActorRef<Message>) {
        if self.residence.is_none() {
            return;
        }
        if let Some(closers) = &mut self.closers {
            self.residence = None;
            closers
                .drain(..)
                .for_each(|answer| answer.send(self.log.len()));
            myself.stop(None);
        } else if let Some(operation) = &mut self.operation
            && let Some(decoding) = operation.unsent.take()
        {
            let ticket = Ticket {
                id: operation.ticket,
                session: self.id,
                owner: myself.clone(),
                control: operation.control.clone(),
                residence: self.residence.take().expect("checked above"),
                tokens: self.log.clone(),
                prompt_len: self.log.len(),
                decoding,
                failure: None,
            };
            let _ = self
                .supervisor
                .cast(supervisor::Message::Submit(Box::new(ticket)));
        }
    }

    /// Logs a sampled token and then shows it to the reader, unless the operation has ended.
    pub(super) fn commit(
        &mut self,
        ticket: TicketId,
        sampled: Sampled,
        mut finish_reason: Option<FinishReason>,
    ) {
        let live =
            |operation: &&mut Operation| operation.ticket == ticket && operation.events.is_some();
        let Some(operation) = self.operation.as_mut().filter(live) else {
            return;
        };
        let transcriber = operation
            .transcriber
            .as_mut()
            .expect("only generations sample");
        self.log.push(sampled.chosen.token);
        let event = transcriber(&self.log, finish_reason).map(|transcribed| {
            finish_reason = transcribed
                .stops
                .then_some(FinishReason::StopString)
                .or(finish_reason);
            Some(Piece {
                text: transcribed.text,
                token: sampled.chosen.token,
                logprob: sampled.chosen.logprob,
                top_logprobs: sampled.top,
                logits_digest: sampled.logits_digest,
                finish_reason,
            })
        });
        if event.is_ok() && finish_reason.is_none() {
            operation.emit(event);
        } else {
            operation.end(Some(event));
        }
    }

    /// Takes the cache back, keeping only KV of tokens that the log still has.
    pub(super) fn take_back(&mut self, ticket: Ticket) {
        let Ticket {
            id,
            mut residence,
            tokens,
            failure,
            ..
        } = ticket;
        let sound = if failure.is_some() {
            0
        } else {
            common_prefix(&tokens, &self.log)
        };
        residence
            .cache
            .truncate(sound.min(self.log.len().saturating_sub(1)));
        self.residence = Some(residence);
        if let Some(operation) = self
            .operation
            .as_mut()
            .filter(|operation| operation.ticket == id)
        {
            operation.end(Some(failure.map_or(Ok(None), Err)));
        }
    }

    pub(super) fn release(&mut self, ticket: TicketId, kept: Option<usize>) {
        let Some(operation) = self
            .operation
            .take_if(|operation| operation.ticket == ticket)
        else {
            return;
        };
        match kept {
            Some(generated) => self.splice(operation.prompt_len + generated, &[]),
            None => self.splice(operation.undo.0, &operation.undo.1),
        }
        self.idle_since = Instant::now();
    }

    /// Does nothing if the session has become busy since it was asked.
    pub(super) fn give_up(&mut self, reclaim: Reclaim) {
        if let Some(residence) = &mut self.residence {
            residence.give_up(reclaim.resource);
        }
    }

    pub(super) fn close(&mut self, answer: Option<Answer<usize>>) {
        if let Some(operation) = &mut self.operation {
            operation.end(Some(Err(Error::Closed)));
        }
        self.closers.get_or_insert_default().extend(answer);
    }
}
