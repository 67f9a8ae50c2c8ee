//! Carries replies to a connection. A task of its own reads each, so that a client which stops reading
//! can be timed out even though nothing polls its response.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::{OwnedSemaphorePermit, mpsc};
use tokio_util::sync::CancellationToken;

use super::{ApiError, ErrorKind, ServerState};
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

/// Permits of the request queue, one for each reply, which are held for as long as the work lasts.
pub(super) struct QueuePermits {
    permit: OwnedSemaphorePermit,
    since: Instant,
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
            let summary = Summary {
                finish_reason: FinishReason::Length,
                prompt_tokens,
                cached_tokens: 0,
                generated_tokens: 0,
                time_to_first_token: Duration::ZERO,
                total_time: Duration::ZERO,
            };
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

impl ServerState {
    pub fn enqueue(&self, count: usize) -> Result<QueuePermits, ApiError> {
        if count > self.settings.max_queue {
            let limit = self.settings.max_queue;
            return Err(ApiError::invalid(format!(
                "the request has {count} choices and the whole queue holds {limit}; lower n or raise --max-queue"
            )));
        }
        let permit = self.queue.clone().try_acquire_many_owned(count as u32).map_err(|_| {
            self.metrics.count_reply(ErrorKind::Exhausted.name());
            let limit = self.settings.max_queue;
            ApiError::new(ErrorKind::Exhausted, format!("the queue holds {limit} requests and has no room; try again, or raise --max-queue"))
        })?;
        Ok(QueuePermits {
            permit,
            since: Instant::now(),
        })
    }

    /// Starts a task for each reply, which takes one of the permits.
    pub fn relay(self: &Arc<Self>, permits: QueuePermits, replies: Vec<Reply>) -> Updates {
        self.relay_until(permits, replies, &CancellationToken::new())
    }

    /// The same, for replies that end as cancelled ones when `cancel` fires.
    pub fn relay_until(
        self: &Arc<Self>,
        mut permits: QueuePermits,
        replies: Vec<Reply>,
        cancel: &CancellationToken,
    ) -> Updates {
        let (sender, receiver) = mpsc::channel(BACKLOG);
        let unfinished = replies.len();
        for (index, reply) in replies.into_iter().enumerate() {
            let server = self.clone();
            let sender = sender.clone();
            let cancel = cancel.clone();
            let permit = permits.permit.split(1);
            tokio::spawn(async move {
                let outcome = tokio::select! {
                    outcome = server.pump(index, reply, permits.since, permit, &sender, &cancel) => outcome,
                    () = sender.closed() => "hung_up",
                };
                server.metrics.count_reply(outcome);
            });
        }
        Updates {
            receiver,
            unfinished,
        }
    }

    async fn pump(
        &self,
        index: usize,
        mut reply: Reply,
        since: Instant,
        permit: Option<OwnedSemaphorePermit>,
        sender: &mpsc::Sender<(usize, Update)>,
        cancel: &CancellationToken,
    ) -> &'static str {
        let mut finish_reason = FinishReason::Cancelled;
        let mut generated_tokens = 0;
        let mut time_to_first_token = Duration::ZERO;
        let mut latest = since;
        loop {
            let slot =
                match tokio::time::timeout(self.settings.stall_timeout, sender.reserve()).await {
                    Ok(Ok(slot)) => slot,
                    Ok(Err(_)) => return "hung_up",
                    Err(_) => return "stalled",
                };
            let (last, outcome) = match cancel.run_until_cancelled(reply.next()).await.flatten() {
                Some(Ok(piece)) => {
                    let waited = latest.elapsed();
                    latest = Instant::now();
                    if generated_tokens == 0 {
                        time_to_first_token = waited;
                        self.metrics.first_token.observe(waited.as_secs_f64());
                    } else {
                        self.metrics.between_tokens.observe(waited.as_secs_f64());
                    }
                    generated_tokens += 1;
                    finish_reason = piece.finish_reason.unwrap_or(finish_reason);
                    slot.send((index, Update::Piece(piece)));
                    continue;
                }
                Some(Err(failure)) => {
                    let error = ApiError::from(failure);
                    let outcome = error.kind.name();
                    (Update::Failed(error), outcome)
                }
                None => {
                    let prompt_tokens = reply.prompt_tokens();
                    let cached_tokens = reply.cached_tokens();
                    let summary = Summary {
                        finish_reason,
                        prompt_tokens,
                        cached_tokens,
                        generated_tokens,
                        time_to_first_token,
                        total_time: since.elapsed(),
                    };
                    (
                        Update::Done(summary),
                        if finish_reason == FinishReason::Cancelled {
                            "cancelled"
                        } else {
                            "done"
                        },
                    )
                }
            };
            // A client that has seen the end may ask again at once.
            drop((reply, permit));
            slot.send((index, last));
            return outcome;
        }
    }
}
