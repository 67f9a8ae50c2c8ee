//! Drafts with a smaller model, which has a KV pool of its own. It draws with the session's seed, so
//! where the two models agree, sampled tokens agree too.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

use actorlm_backends::{
    Backend, Dispatch, Draw, Error, Input, LaneId, Logprob, Penalties, Row, Sampler, Step,
};

use super::{Draft, Drafter, Request};
use crate::generation::common_prefix;
use crate::memory::{KvCache, Residence, Store};
use crate::ticket::TicketId;

/// The chance that a token not yet drafted will be right.
const HOPE: f32 = 0.7;

pub(super) struct ModelDrafter {
    backend: Box<dyn Backend>,
    /// It keeps prefixes, so a session's next turn finds the last one's KV.
    store: Arc<Store>,
    followers: HashMap<TicketId, Follower>,
    /// Ids below this are known to both models.
    vocab_size: usize,
    seconds_per_token: f32,
}

/// The small model's view of one history.
struct Follower {
    residence: Residence,
    /// The history up to `sure`, and then the latest draft.
    tokens: Vec<u32>,
    sure: usize,
}

/// One request, while its draft grows.
struct Attempt<'a> {
    request: &'a Request<'a>,
    sampler: Sampler,
    draft: Draft,
    chance: f32,
    goes_on: bool,
}

impl Attempt<'_> {
    fn take(&mut self, drawn: Logprob, vocab_size: usize) {
        let Request { most, odds, .. } = *self.request;
        // A small model is right more often than it believes.
        self.chance *= (drawn.logprob / 2.0).exp();
        self.goes_on = (drawn.token as usize) < vocab_size && self.chance >= odds.least - odds.cost;
        if self.goes_on {
            self.draft.push(drawn.token, self.chance);
        }
        self.goes_on &= self.draft.tokens.len() < most && self.chance * HOPE >= odds.least;
    }
}

impl ModelDrafter {
    pub fn new(backend: Box<dyn Backend>, target_vocab_size: usize) -> Self {
        Self {
            store: Store::new(backend.capacity(), true, || ()),
            vocab_size: target_vocab_size.min(backend.capacity().vocab_size),
            backend,
            followers: HashMap::new(),
            seconds_per_token: 0.0,
        }
    }

    /// Brings a follower's tokens up to the history. Says whether it can draft for it.
    fn follow(&mut self, request: &Request<'_>) -> bool {
        let Follower {
            residence,
            tokens,
            sure,
        } = self
            .followers
            .entry(request.ticket)
            .or_insert_with(|| Follower {
                residence: Residence {
                    stream: None,
                    cache: KvCache::new(self.store.clone()),
                },
                tokens: Vec::new(),
                sure: 0,
            });
        let history = request.history;
        let is_new = *sure == 0;
        if history[*sure..]
            .iter()
            .any(|&token| token as usize >= self.vocab_size)
        {
            return false;
        }
        let same = *sure + common_prefix(&tokens[*sure..], &history[*sure..]);
        tokens.truncate(same);
        tokens.extend(&history[same..]);
        *sure = history.len();
        let cache = &mut residence.cache;
        cache.shrink(cache.len().min(same).min(history.len() - 1));
        cache.publish(&history[..cache.len()]);
        cache.slide(cache.len());
        if is_new {
            cache.adopt(&history[..history.len() - 1]);
        }
        residence.take_stream(0)
    }

    /// One step for all attempts that go on. Those that are still reading their history share one chunk.
    fn step(&mut self, attempts: &mut [Attempt<'_>]) -> Result<(), Error> {
        let lane = self.backend.capacity().lanes[0];
        let mut prefill_tokens = lane.prefill_tokens;
        let mut chunks = Vec::new();
        for attempt in attempts.iter_mut().filter(|attempt| attempt.goes_on) {
            let Follower {
                residence, tokens, ..
            } = self
                .followers
                .get_mut(&attempt.request.ticket)
                .expect("it follows");
            let start = residence.cache.len();
            let count = (tokens.len() - start).min(1 + prefill_tokens);
            attempt.goes_on = false;
            if chunks.len() < lane.rows && residence.cache.grow(count) {
                prefill_tokens -= count - 1;
                chunks.push((attempt, start..start + count, start + count == tokens.len()));
            }
        }
        if chunks.is_empty() {
            return Ok(());
        }
        let rows = chunks.iter().map(|(attempt, range, draws)| {
            let Follower {
                residence, tokens, ..
            } = &self.followers[&attempt.request.ticket];
            Row {
                stream: residence.stream.as_ref().expect("it took one").id,
                start: range.start,
                input: Input::Tokens(&tokens[range.clone()]),
                tables: residence.cache.spans(),
                draws: Vec::from_iter(draws.then_some(Draw {
                    sampler: &attempt.sampler,
                    adjustments: &[],
                    mask: None,
                })),
            }
        });
        let started = Instant::now();
        self.backend.submit(&Step {
            lane: LaneId(0),
            dispatch: Dispatch::Batched,
            rows: rows.collect(),
        })?;
        let sampled = self.backend.collect()?.sampled;
        if chunks.iter().all(|(_, range, _)| range.len() <= 2) {
            self.seconds_per_token +=
                (started.elapsed().as_secs_f32() - self.seconds_per_token) / 8.0;
        }
        for ((attempt, ..), sampled) in chunks.into_iter().filter(|(.., draws)| *draws).zip(sampled)
        {
            if let Some(sampled) = sampled {
                attempt.take(sampled.chosen, self.vocab_size);
                self.followers
                    .get_mut(&attempt.request.ticket)
                    .expect("it follows")
                    .tokens
                    .push(sampled.chosen.token);
            }
        }
        Ok(())
    }
}

impl Drafter for ModelDrafter {
    fn promise(&mut self, request: &Request<'_>) -> Option<f32> {
        let fits = request.history.len() + 1 + request.most <= self.backend.capacity().max_context;
        // A time that was taken under other load must not keep the drafter idle for good.
        self.seconds_per_token *= 0.9999;
        (fits && HOPE >= request.odds.least).then_some(HOPE - request.odds.least)
    }

    fn propose(&mut self, requests: &[Request<'_>]) -> Result<Vec<Draft>, Error> {
        let attempt = |request| Attempt {
            goes_on: self.promise(request).is_some() && self.follow(request),
            sampler: Sampler {
                penalties: Penalties::NONE,
                top_logprobs: 0,
                ..*request.sampler
            },
            request,
            draft: Draft::default(),
            chance: 1.0,
        };
        let mut attempts: Vec<_> = requests.iter().map(attempt).collect();
        while attempts.iter().any(|attempt| attempt.goes_on) {
            self.step(&mut attempts)?;
        }
        Ok(attempts.into_iter().map(|attempt| attempt.draft).collect())
    }

    fn forget(&mut self, ticket: TicketId) {
        self.followers.remove(&ticket);
    }

    fn seconds_per_token(&self) -> f32 {
        self.seconds_per_token
    }
}
