//! The log-probabilities of given tokens.

use actorlm_backends::MAX_TOP_LOGPROBS;

use crate::{Error, Input, Logprob, Session};

/// How likely the model finds one given token.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct ScoredToken {
    /// The token's id.
    pub token: u32,
    /// Its log-probability after the tokens before it. The very first token of a history has none.
    pub logprob: Option<f32>,
    /// The likeliest tokens at this position, best first, if they were asked for.
    pub top_logprobs: Vec<Logprob>,
    /// The same as [`Piece::logits_digest`](crate::Piece::logits_digest), or 0 where there is no log-probability.
    pub logits_digest: u64,
}

impl Session {
    /// Scores each token of `input` as a continuation of the history, in one pass. The figures have the bits that
    /// generating those tokens would give. The session is left as it was, so several continuations can be compared.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> Result<(), actorlm::Error> {
    /// # let runtime = actorlm::Runtime::builder("tests/fixtures/tiny-bf16").start().await?;
    /// let session = runtime.spawn().await?;
    /// session.append("The capital of Norway is").await?;
    /// for answer in [" Oslo", " Bergen"] {
    ///     let scores = session.score(answer).await?;
    ///     let total: f32 = scores.iter().filter_map(|score| score.logprob).sum();
    ///     assert!(total < 0.0);
    /// }
    /// # Ok(()) }
    /// ```
    pub async fn score(&self, input: impl Into<Input>) -> Result<Vec<ScoredToken>, Error> {
        self.score_with_top(input, 0).await
    }

    /// The same as [`score`](Self::score), with up to 20 of the likeliest tokens at each position.
    pub async fn score_with_top(
        &self,
        input: impl Into<Input>,
        top_logprobs: usize,
    ) -> Result<Vec<ScoredToken>, Error> {
        super::sampling::check_range("top_logprobs", top_logprobs, 0..=MAX_TOP_LOGPROBS)?;
        self.check_token_rate()?;
        let transaction = self.begin()?;
        let tokens = self.tokens_to_append(input.into()).await?;
        self.reserve_tokens(self.handle.history_len() + tokens.len())
            .await?;
        let unscored = tokens.first().filter(|_| self.handle.history_len() == 0);
        let unscored = unscored.map(|&token| ScoredToken {
            token,
            logprob: None,
            top_logprobs: Vec::new(),
            logits_digest: 0,
        });
        let scored = transaction.claim.score(tokens, top_logprobs).await?;
        let scored = scored.into_iter().map(|sampled| ScoredToken {
            token: sampled.chosen.token,
            logprob: Some(sampled.chosen.logprob),
            top_logprobs: sampled.top,
            logits_digest: sampled.logits_digest,
        });
        Ok(unscored.into_iter().chain(scored).collect())
    }
}
