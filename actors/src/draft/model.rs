//! Drafts with a smaller model, which has a KV pool of its own. It samples with the session's seed, so
//! where the two models agree, sampled tokens agree too.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

use actorlm_backends::{
    Backend, Dispatch, Error, Input, Logprob, Penalties, SampleRequest, SamplingParams, Sequence,
    Step, WorkspaceId,
};

use super::{Draft, DraftRequest, Drafter};
use crate::generation::common_prefix;
use crate::ids::TicketId;
use crate::memory::{DeviceLease, KvCache, PagePool, PromptShape};

/// The probability that a token which has not been drafted yet will be accepted.
const PRIOR_ACCEPT_RATE: f32 = 0.7;

/// What a draft token is taken to cost, as a fraction of a step, if drafting is not timed.
const UNTIMED_COST: f32 = 0.05;

pub(super) struct ModelDrafter {
    backend: Box<dyn Backend>,
    /// Its prefix cache lets a session's next turn find the last one's KV.
    pool: Arc<PagePool>,
    sequences: HashMap<TicketId, DraftSequence>,
    /// Ids below this are known to both models.
    vocab_size: usize,
    is_timed: bool,
    seconds_per_token: f32,
}

/// The small model's view of one history.
struct DraftSequence {
    lease: DeviceLease,
    /// The history up to `committed`, and then the latest draft.
    tokens: Vec<u32>,
    committed: usize,
}

/// One request, while its draft grows.
struct Attempt<'a> {
    request: &'a DraftRequest<'a>,
    params: SamplingParams,
    draft: Draft,
    probability: f32,
    goes_on: bool,
}

impl Attempt<'_> {
    fn take(&mut self, sampled: Logprob, vocab_size: usize) {
        let DraftRequest {
            max_tokens,
            threshold,
            ..
        } = *self.request;
        // A draft model is underconfident, so this takes the square root of its probability.
        self.probability *= (sampled.logprob / 2.0).exp();
        self.goes_on = (sampled.token as usize) < vocab_size
            && self.probability >= threshold.min_probability - threshold.drafting_cost;
        if self.goes_on {
            self.draft.push(sampled.token, self.probability);
        }
        self.goes_on &= self.draft.tokens.len() < max_tokens
            && self.probability * PRIOR_ACCEPT_RATE >= threshold.min_probability;
    }
}

impl ModelDrafter {
    pub fn new(backend: Box<dyn Backend>, target_vocab_size: usize, is_timed: bool) -> Self {
        Self {
            pool: PagePool::for_drafts(backend.capacity()),
            vocab_size: target_vocab_size.min(backend.capacity().vocab_size),
            backend,
            sequences: HashMap::new(),
            is_timed,
            seconds_per_token: 0.0,
        }
    }

    /// Brings the draft model's tokens up to the history. Returns whether it can draft for the request.
    fn catch_up(&mut self, request: &DraftRequest<'_>) -> bool {
        let DraftSequence {
            lease,
            tokens,
            committed,
        } = self
            .sequences
            .entry(request.ticket)
            .or_insert_with(|| DraftSequence {
                lease: DeviceLease {
                    stream: None,
                    cache: KvCache::new(
                        self.pool.clone(),
                        request.tenant.clone(),
                        request.cache_salt,
                    ),
                },
                tokens: Vec::new(),
                committed: 0,
            });
        let history = request.history;
        let is_new = *committed == 0;
        if history[*committed..]
            .iter()
            .any(|&token| token as usize >= self.vocab_size)
        {
            return false;
        }
        let same = *committed + common_prefix(&tokens[*committed..], &history[*committed..]);
        tokens.truncate(same);
        tokens.extend(&history[same..]);
        *committed = history.len();
        let cache = &mut lease.cache;
        cache.shrink(cache.len().min(same).min(history.len() - 1));
        cache.insert_prefix(&history[..cache.len()], &[]);
        cache.slide(cache.len());
        if is_new {
            cache.match_prefix(&history[..history.len() - 1], &[]);
            cache.plan_checkpoints(Some(PromptShape {
                first_message_len: None,
                len: history.len(),
            }));
        }
        lease.take_stream(0)
    }

    /// Runs one step for all unfinished drafts. Those that are still in prefill share one chunk.
    fn step(&mut self, attempts: &mut [Attempt<'_>]) -> Result<(), Error> {
        let workspace = self.backend.capacity().workspaces[0];
        let mut prefill_tokens = workspace.prefill_tokens;
        let mut chunks = Vec::new();
        for attempt in attempts.iter_mut().filter(|attempt| attempt.goes_on) {
            let DraftSequence {
                lease,
                tokens,
                committed,
            } = self
                .sequences
                .get_mut(&attempt.request.ticket)
                .expect("it has caught up");
            let start = lease.cache.len();
            let count = (tokens.len() - start)
                .min(1 + prefill_tokens)
                .min(lease.cache.max_step_tokens());
            attempt.goes_on = false;
            if chunks.len() < workspace.sequences && lease.cache.grow(count) {
                lease.cache.begin_step(*committed - 1);
                prefill_tokens -= count - 1;
                chunks.push((attempt, start..start + count, start + count == tokens.len()));
            }
        }
        if chunks.is_empty() {
            return Ok(());
        }
        let sequences = chunks.iter().map(|(attempt, range, samples)| {
            let DraftSequence { lease, tokens, .. } = &self.sequences[&attempt.request.ticket];
            Sequence {
                stream: lease.stream.as_ref().expect("it took one").id,
                start: range.start,
                input: Input::Tokens(&tokens[range.clone()]),
                tables: lease.cache.page_tables(),
                state: lease.cache.state_update(),
                samples: Vec::from_iter(samples.then_some(SampleRequest {
                    params: &attempt.params,
                    adjustments: &[],
                    mask: None,
                })),
            }
        });
        let started = Instant::now();
        self.backend.submit(&Step {
            workspace: WorkspaceId(0),
            dispatch: Dispatch::Batched,
            sequences: sequences.collect(),
        })?;
        let sampled = self.backend.collect()?.sampled;
        for (attempt, range, _) in &chunks {
            let DraftSequence {
                lease,
                tokens,
                committed,
            } = self
                .sequences
                .get_mut(&attempt.request.ticket)
                .expect("it has caught up");
            lease
                .cache
                .insert_prefix(&tokens[..range.end.min(*committed - 1)], &[]);
            lease.cache.end_step(true);
        }
        if chunks.iter().all(|(_, range, _)| range.len() <= 2) {
            self.seconds_per_token +=
                (started.elapsed().as_secs_f32() - self.seconds_per_token) / 8.0;
        }
        for ((attempt, ..), sampled) in chunks
            .into_iter()
            .filter(|(.., samples)| *samples)
            .zip(sampled)
        {
            if let Some(sampled) = sampled {
                attempt.take(sampled.chosen, self.vocab_size);
                self.sequences
                    .get_mut(&attempt.request.ticket)
                    .expect("it has caught up")
                    .tokens
                    .push(sampled.chosen.token);
            }
        }
        Ok(())
    }
}

impl Drafter for ModelDrafter {
    fn expected_gain(&mut self, request: &DraftRequest<'_>) -> Option<f32> {
        let fits =
            request.history.len() + 1 + request.max_tokens <= self.backend.capacity().max_context;
        // The measured cost decays, so that one slow measurement does not turn drafting off for ever.
        self.seconds_per_token *= 0.9999;
        (fits && PRIOR_ACCEPT_RATE >= request.threshold.min_probability)
            .then_some(PRIOR_ACCEPT_RATE - request.threshold.min_probability)
    }

    fn propose(&mut self, requests: &[DraftRequest<'_>]) -> Result<Vec<Draft>, Error> {
        let attempt = |request| Attempt {
            goes_on: self.expected_gain(request).is_some() && self.catch_up(request),
            params: SamplingParams {
                penalties: Penalties::NONE,
                top_logprobs: 0,
                ..*request.params
            },
            request,
            draft: Draft::default(),
            probability: 1.0,
        };
        let mut attempts: Vec<_> = requests.iter().map(attempt).collect();
        while attempts.iter().any(|attempt| attempt.goes_on) {
            self.step(&mut attempts)?;
        }
        Ok(attempts.into_iter().map(|attempt| attempt.draft).collect())
    }

    fn forget(&mut self, ticket: TicketId) {
        if let Some(mut sequence) = self.sequences.remove(&ticket) {
            sequence.lease.cache.end_operation();
        }
    }

    fn cost_per_token(&self, step_seconds: f32) -> f32 {
        if self.is_timed {
            self.seconds_per_token / step_seconds
        } else {
            UNTIMED_COST
        }
    }
}
