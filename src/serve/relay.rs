//! Carries replies to a connection. A task of its own reads each, so that a client which stops reading
//! can be timed out even though nothing polls its response.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;

use super::queue::QueuePermits;
use super::{ApiError, Caller, ErrorKind};
use crate::{FinishReason, Piece, Reply};

/// Updates that wait for one connection.
const BACKLOG: usize = 16;

pub(super) enum Update {
    Piece(Piece),
    /// The session is free again.
    Done(Summary),
    Failed(ApiError),
}

#[derive(Clone, Copy)]
pub(super) struct Summary {
    pub finish_reason: FinishReason,
    pub prompt_tokens: usize,
    pub cached_tokens: usize,
    pub generated_tokens: usize,
    pub time_to_first_token: Duration,
    pub total_time: Duration,
}

impl Summary {
    /// That of a reply which has no token yet.
    pub fn of_prompt(prompt_tokens: usize, finish_reason: FinishReason) -> Self {
        Self {
            finish_reason,
            prompt_tokens,
            cached_tokens: 0,
            generated_tokens: 0,
            time_to_first_token: Duration::ZERO,
            total_time: Duration::ZERO,
        }
    }

    /// Most dialects have no finish reason for a reply that is incomplete through no fault of its own.
    pub fn unless_cancelled(self) -> Result<Self, ApiError> {
        match self.finish_reason {
            FinishReason::Cancelled => Err(ApiError::new(
                ErrorKind::Cancelled,
                "an admin or a shutdown cancelled the reply; send the request again",
            )),
            _ => Ok(self),
        }
    }
}

/// The updates of one request's replies, each with its reply's index. Dropping it cancels them.
pub(super) struct Updates {
    receiver: mpsc::Receiver<(usize, Update)>,
    unfinished: usize,
}

impl Updates {
    /// Those of replies that were to have no token, after prompts of these lengths.
    pub fn without_tokens(prompt_lens: Vec<usize>) -> Self {
        let (sender, receiver) = mpsc::channel(prompt_lens.len().max(1));
        for (index, &prompt_tokens) in prompt_lens.iter().enumerate() {
            let summary = Summary::of_prompt(prompt_tokens, FinishReason::Length);
            let _ = sender.try_send((index, Update::Done(summary)));
        }
        Self {
            receiver,
            unfinished: prompt_lens.len(),
        }
    }

    pub async fn next(&mut self) -> Option<(usize, Update)> {
        if self.unfinished == 0 {
            return None;
        }
        let stalled = || {
            ApiError::new(
                ErrorKind::Cancelled,
                "the reply was cancelled, as nothing was read for longer than --stall-timeout",
            )
        };
        let (index, update) = self
            .receiver
            .recv()
            .await
            .unwrap_or_else(|| (0, Update::Failed(stalled())));
        match update {
            Update::Piece(_) => {}
            Update::Done(_) => self.unfinished -= 1,
            Update::Failed(_) => self.unfinished = 0,
        }
        Some((index, update))
    }

    pub fn into_stream(self) -> impl futures_core::Stream<Item = (usize, Update)> {
        futures_util::stream::unfold(self, async |mut updates| {
            Some((updates.next().await?, updates))
        })
    }
}

/// One reply on its way to a connection.
struct Relay {
    caller: Arc<Caller>,
    index: usize,
    /// `None` once it has ended.
    reply: Option<(Reply, QueuePermits)>,
    counts_prompt: bool,
    summary: Summary,
    since: Instant,
}

impl Caller {
    /// Starts a task for a reply, which takes the permit.
    pub fn relay(self: &Arc<Self>, permit: QueuePermits, reply: Reply) -> Updates {
        self.relay_choices(permit, vec![reply], 1, &CancellationToken::new())
    }

    /// The same for `n` replies to each prompt, which end as cancelled ones when `cancel` fires.
    pub fn relay_choices(
        self: &Arc<Self>,
        mut permits: QueuePermits,
        replies: Vec<Reply>,
        n: usize,
        cancel: &CancellationToken,
    ) -> Updates {
        let (sender, receiver) = mpsc::channel(BACKLOG);
        let unfinished = replies.len();
        for (index, mut reply) in replies.into_iter().enumerate() {
            if let Some(session) = reply.session_id() {
                self.record.set_session(session);
            }
            let counts_prompt = index.is_multiple_of(n);
            if !counts_prompt {
                reply.share_prompt();
            }
            let mut relay = Relay {
                caller: self.clone(),
                index,
                counts_prompt,
                summary: Summary::of_prompt(reply.prompt_tokens(), FinishReason::Cancelled),
                since: permits.since,
                reply: Some((reply, permits.split_one())),
            };
            let sender = sender.clone();
            let cancel = cancel.clone();
            tokio::spawn(async move {
                let outcome = tokio::select! {
                    outcome = relay.pump(&sender, &cancel) => outcome,
                    () = sender.closed() => "hung_up",
                };
                if relay.reply.is_some() && relay.summary.generated_tokens > 0 {
                    relay.end();
                }
                if outcome != "done" {
                    relay.caller.record.set_error(outcome);
                }
                relay.caller.server.metrics.count_reply(outcome);
            });
        }
        Updates {
            receiver,
            unfinished,
        }
    }
}

impl Relay {
    /// Returns how the reply ended.
    async fn pump(
        &mut self,
        sender: &mpsc::Sender<(usize, Update)>,
        cancel: &CancellationToken,
    ) -> &'static str {
        let server = self.caller.server.clone();
        let mut latest = self.since;
        loop {
            let slot =
                match tokio::time::timeout(server.settings.stall_timeout, sender.reserve()).await {
                    Ok(Ok(slot)) => slot,
                    Ok(Err(_)) => return "hung_up",
                    Err(_) => return "stalled",
                };
            let (reply, _) = self.reply.as_mut().expect("it has not ended");
            let (last, outcome) = match cancel.run_until_cancelled(reply.next()).await.flatten() {
                Some(Ok(piece)) => {
                    let waited = latest.elapsed();
                    latest = Instant::now();
                    if self.summary.generated_tokens == 0 {
                        self.summary.time_to_first_token = waited;
                        self.caller.record.set_first_token(reply.first_step());
                        server.metrics.first_token.observe(waited.as_secs_f64());
                    } else {
                        server.metrics.between_tokens.observe(waited.as_secs_f64());
                    }
                    self.summary.generated_tokens += 1;
                    self.summary.finish_reason =
                        piece.finish_reason.unwrap_or(self.summary.finish_reason);
                    slot.send((self.index, Update::Piece(piece)));
                    continue;
                }
                Some(Err(failure)) => {
                    self.reply = None;
                    let error = ApiError::from(failure);
                    let outcome = error.kind.name();
                    (Update::Failed(error), outcome)
                }
                None => {
                    if let Err(failure) = reply.cancel_and_count().await {
                        self.reply = None;
                        slot.send((self.index, Update::Failed(failure.into())));
                        return ErrorKind::FailedPrecondition.name();
                    }
                    self.end();
                    let is_cancelled = self.summary.finish_reason == FinishReason::Cancelled;
                    (
                        Update::Done(self.summary),
                        if is_cancelled { "cancelled" } else { "done" },
                    )
                }
            };
            // The session and the permit are free by now, as a client that has seen the end may ask again at once.
            slot.send((self.index, last));
            return outcome;
        }
    }

    fn end(&mut self) {
        if let Some((reply, _permit)) = self.reply.take() {
            self.summary.cached_tokens = reply.cached_tokens();
            self.summary.total_time = self.since.elapsed();
            self.caller
                .record
                .add_reply(&self.summary, self.counts_prompt);
        }
    }
}
