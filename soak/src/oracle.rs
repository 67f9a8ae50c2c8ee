//! Replays every generation in a runtime of its own: a fresh session, alone in each step, with no sharing,
//! parking or speculation. The load waits whenever the replays fall behind, so none is skipped.

use std::sync::Arc;

use actorlm::{Dispatch, Error, Image, ModelFlags, Runtime, Speculation};
use parking_lot::Mutex;
use tokio::sync::{Semaphore, watch};

use crate::pictures;
use crate::results::{Check, Results, Trace};
use crate::target::Token;
use crate::workload::SamplingPreset;

/// How many replays run at once, each on a stream of its own.
const REPLAYS: usize = 8;

pub struct Generation {
    /// The picture that the history begins with, and the length of its prompt.
    pub picture: Option<(Image, usize)>,
    pub history: Vec<u32>,
    pub style: SamplingPreset,
    pub tokens: Vec<Token>,
    pub trace: Trace,
}

#[derive(Default)]
struct Backlog {
    waiting: usize,
    /// From reaching its limit until it is empty, so that the load comes in bursts of all sessions.
    is_full: bool,
}

pub struct Oracle {
    pub runtime: Runtime,
    permits: Semaphore,
    backlog: watch::Sender<Backlog>,
    limit: usize,
}

impl Oracle {
    pub async fn start(model: &ModelFlags, context: usize, limit: usize) -> Result<Self, Error> {
        let mut model = model.clone();
        model.kv_budget = None;
        let builder = model
            .builder()
            .dispatch(Dispatch::Streams)
            .prefix_sharing(false)
            .speculate(Speculation::Off);
        let runtime = builder
            .max_context(context)
            .max_sessions(REPLAYS)
            .host_budget(0)
            .start()
            .await?;
        Ok(Self {
            runtime,
            permits: Semaphore::new(REPLAYS),
            backlog: watch::Sender::default(),
            limit,
        })
    }

    /// The KV of one session at its longest.
    pub async fn session_bytes(&self) -> Result<u64, Error> {
        Ok(self.runtime.admin().stats().await?.kv_budget_bytes / REPLAYS as u64)
    }

    /// Keeps replays off the device while the result lives.
    pub async fn hold(&self) -> impl Sized {
        self.permits.acquire_many(REPLAYS as u32).await
    }

    pub async fn has_room(&self) {
        let _ = self
            .backlog
            .subscribe()
            .wait_for(|backlog| !backlog.is_full)
            .await;
    }

    pub async fn caught_up(&self) {
        let _ = self
            .backlog
            .subscribe()
            .wait_for(|backlog| backlog.waiting == 0)
            .await;
    }

    pub async fn replay(
        &self,
        picture: Option<(Image, usize)>,
        mut history: &[u32],
        style: SamplingPreset,
        count: usize,
    ) -> Result<Vec<Token>, Error> {
        let _permit = self.permits.acquire().await;
        let session = self.runtime.spawn().await?;
        if let Some((image, prompt_len)) = picture {
            pictures::show(&session, image).await?;
            history = &history[prompt_len..];
        }
        let reply = session
            .complete(history, style.sampling(count as u32).try_into()?)
            .await?
            .finish()
            .await?;
        session.close().await?;
        Ok(reply.pieces.iter().map(Token::from).collect())
    }

    pub fn check(self: &Arc<Self>, generation: Generation, results: Arc<Mutex<Results>>) {
        let Generation {
            picture,
            history,
            style,
            tokens,
            trace,
        } = generation;
        results.lock().generations += 1;
        results.lock().with_images += u64::from(picture.is_some());
        self.backlog.send_if_modified(|backlog| {
            backlog.waiting += 1;
            backlog.is_full |= backlog.waiting >= self.limit;
            false
        });
        let oracle = self.clone();
        tokio::spawn(async move {
            let alone = oracle.replay(picture, &history, style, tokens.len()).await;
            let mut results = results.lock();
            results.compared += u64::from(alone.is_ok());
            match alone.map(|alone| (0..tokens.len()).find(|&at| alone.get(at) != Some(&tokens[at]))) {
                Ok(None) => {}
                Ok(Some(at)) => results.violation(Check::Bits, format!("token {at} of a generation after {} tokens has other bits than its lone replay", history.len()), trace),
                Err(failure) => results.violation(Check::Bits, format!("a lone replay failed: {failure}"), trace),
            }
            oracle.backlog.send_if_modified(|backlog| {
                backlog.waiting -= 1;
                backlog.is_full &= backlog.waiting > 0;
                backlog.waiting == 0
            });
        });
    }
}
