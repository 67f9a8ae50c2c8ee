//! How a generation chooses tokens and when it ends.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, RandomState};
use std::ops::RangeInclusive;
use std::time::Duration;

use actorlm_actors::{Generation, OutputProcessor};
use actorlm_backends::{MAX_TOP_LOGPROBS, SamplingParams};

use crate::chat::tools::MAX_TOOLS;
use crate::session::data::MAX_END_TOKENS;
use crate::text::{
    Format, MAX_STOP_BYTES, MAX_STOP_STRINGS, OutputOptions, OutputPipeline, PromptKind, StopString,
};
use crate::{Error, Piece, Runtime, ToolChoice};

/// Every bias is sent to the device in every step.
pub(crate) const MAX_BIASED_TOKENS: usize = 1024;

/// The settings of one generation. They are checked when it starts.
///
/// Scores pass through penalties and bias, temperature, top-k, top-p and min-p, in that order.
/// The same seed and history give the same tokens, whatever else the runtime is doing.
///
/// ```
/// use actorlm::Sampling;
///
/// let careful = Sampling::greedy().max_tokens(200).stop("\n\n");
/// let lively = Sampling::with_temperature(0.9).top_p(0.95).seed(11);
/// ```
#[derive(Debug, Clone, PartialEq, Default)]
#[must_use]
pub struct Sampling {
    params: SamplingParams,
    seed: Option<u64>,
    logit_bias: BTreeMap<u32, f32>,
    max_tokens: Option<usize>,
    stop_tokens: Vec<u32>,
    output: OutputOptions,
    ignore_eos: bool,
    pub(super) timeout: Option<Duration>,
}

impl Sampling {
    /// Always the best token, until the model ends its reply. This is the default.
    pub fn greedy() -> Self {
        Self::default()
    }

    /// Samples at random. The temperature is from 0, which is greedy, to 100.
    pub fn with_temperature(temperature: f32) -> Self {
        Self::default().temperature(temperature)
    }

    /// Sets the temperature, from 0 to 100.
    pub fn temperature(mut self, temperature: f32) -> Self {
        self.params.temperature = temperature;
        self
    }

    /// Samples from the `count` best tokens only; 0 means all.
    pub fn top_k(mut self, count: u32) -> Self {
        self.params.top_k = count;
        self
    }

    /// Samples from the fewest best tokens whose probability reaches `share`, above 0 and up to 1.
    pub fn top_p(mut self, share: f32) -> Self {
        self.params.top_p = share;
        self
    }

    /// Samples from tokens at least `share` as likely as the best, from 0 to 1.
    pub fn min_p(mut self, share: f32) -> Self {
        self.params.min_p = share;
        self
    }

    /// Above 1, makes tokens from anywhere in the history less likely. From 0.01 to 100.
    pub fn repetition_penalty(mut self, factor: f32) -> Self {
        self.params.penalties.repetition = factor;
        self
    }

    /// Subtracted once from the score of each token that this generation has given; -2 to 2.
    pub fn presence_penalty(mut self, penalty: f32) -> Self {
        self.params.penalties.presence = penalty;
        self
    }

    /// Subtracted for each time that this generation has given a token; -2 to 2.
    pub fn frequency_penalty(mut self, penalty: f32) -> Self {
        self.params.penalties.frequency = penalty;
        self
    }

    /// Adds `bias`, from -100 to 100, to one token's score. The extremes ban and force it.
    /// Call it once for each token, up to 1,024.
    pub fn logit_bias(mut self, token: u32, bias: f32) -> Self {
        self.logit_bias.insert(token, bias);
        self
    }

    /// Fixes the random numbers. Without it, each generation takes a fresh seed.
    pub fn seed(self, seed: u64) -> Self {
        Self {
            seed: Some(seed),
            ..self
        }
    }

    /// Ends after this many tokens. Without it, only the context and the KV budget limit a reply.
    pub fn max_tokens(self, count: usize) -> Self {
        Self {
            max_tokens: Some(count),
            ..self
        }
    }

    /// Fails with [`Error::TimedOut`] unless the whole reply has been read so long after the call. Unlike a reply that is dropped,
    /// it then leaves nothing of the turn in the session.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = Some(timeout);
        self
    }

    /// Keeps the model's end tokens, stop tokens and stop strings from ending a reply before it has this many tokens.
    pub fn min_tokens(mut self, count: usize) -> Self {
        self.output.min_tokens = count;
        self
    }

    /// Ends at this token as at the model's own end tokens. Call it once for each, up to 1,024.
    pub fn stop_token(mut self, token: u32) -> Self {
        self.stop_tokens.push(token);
        self
    }

    /// Ends when the text reaches `stop`, which is left out of it. Call it once for each string:
    /// up to 64, of up to 1,024 bytes. One that spells a special token ends the reply at that token.
    pub fn stop(mut self, stop: impl Into<String>) -> Self {
        self.output.stop.push(StopString::new(stop.into()));
        self
    }

    /// Holds the text to a JSON schema of up to 64 KiB and 32 levels. A reply that is cut short is a prefix of such JSON.
    pub fn json_schema(mut self, schema: serde_json::Value) -> Self {
        self.output.format = Some(Format::Json {
            schema: schema.into(),
            is_strict: true,
        });
        self
    }

    /// Like [`json_schema`](Self::json_schema), but a keyword that cannot be enforced is passed over and not refused.
    pub fn lenient_json_schema(mut self, schema: serde_json::Value) -> Self {
        self.output.format = Some(Format::Json {
            schema: schema.into(),
            is_strict: false,
        });
        self
    }

    /// Holds the whole text to a regular expression, in the syntax of the `regex` crate. It replaces any schema.
    pub fn regex(mut self, pattern: impl Into<String>) -> Self {
        self.output.format = Some(Format::Regex(pattern.into().into()));
        self
    }

    /// Holds the whole text to a context-free grammar of up to 64 KiB and 1,024 rules: GBNF with a rule `root`, or Lark
    /// with a rule `start`. It replaces any schema or regex.
    pub fn grammar(mut self, source: impl Into<String>) -> Self {
        self.output.format = Some(Format::Grammar(source.into().into()));
        self
    }

    /// Whether a chat reply calls the conversation's tools; by default as the model likes.
    pub fn tool_choice(mut self, choice: ToolChoice) -> Self {
        self.output.tool_choice = choice;
        self
    }

    /// Lets a chat reply call only these of the conversation's tools. The prompt still shows them all, so its KV is kept.
    pub fn allowed_tools(mut self, names: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.output.allowed_tools = Some(names.into_iter().map(Into::into).collect());
        self
    }

    /// Whether a chat reply may have several tool calls; by default it may.
    pub fn parallel_tool_calls(mut self, allowed: bool) -> Self {
        self.output.single_call = !allowed;
        self
    }

    /// Goes on past the end-of-sequence tokens, unless a schema, a regex or a tool constrains the reply.
    pub fn ignore_eos(self, ignore_eos: bool) -> Self {
        Self { ignore_eos, ..self }
    }

    /// Reports this many of the likeliest tokens with each piece, up to 20.
    pub fn top_logprobs(mut self, count: usize) -> Self {
        self.params.top_logprobs = count;
        self
    }

    /// Checks that every value is in its range, as starting a generation would.
    pub fn check(&self) -> Result<(), Error> {
        let SamplingParams {
            temperature,
            top_p,
            min_p,
            penalties,
            top_logprobs,
            ..
        } = self.params;
        if !(top_p > 0.0 && top_p <= 1.0) {
            return Err(Error::invalid("top_p", top_p, "above 0 and at most 1"));
        }
        check_range("temperature", temperature, 0.0..=100.0)?;
        check_range("min_p", min_p, 0.0..=1.0)?;
        check_range("repetition_penalty", penalties.repetition, 0.01..=100.0)?;
        check_range("presence_penalty", penalties.presence, -2.0..=2.0)?;
        check_range("frequency_penalty", penalties.frequency, -2.0..=2.0)?;
        check_range("top_logprobs", top_logprobs, 0..=MAX_TOP_LOGPROBS)?;
        check_range(
            "the number of stop strings",
            self.output.stop.len(),
            0..=MAX_STOP_STRINGS,
        )?;
        for stop in &self.output.stop {
            check_range(
                "the length of a stop string",
                stop.len(),
                1..=MAX_STOP_BYTES,
            )?;
        }
        check_range(
            "the number of tokens in logit_bias",
            self.logit_bias.len(),
            0..=MAX_BIASED_TOKENS,
        )?;
        for &bias in self.logit_bias.values() {
            check_range("a logit_bias", bias, -100.0..=100.0)?;
        }
        let allowed_tools = self.output.allowed_tools.as_deref().unwrap_or_default();
        check_range(
            "the number of allowed tools",
            allowed_tools.len(),
            0..=MAX_TOOLS,
        )?;
        check_range(
            "the number of stop tokens",
            self.stop_tokens.len(),
            0..=MAX_END_TOKENS,
        )?;
        if self.max_tokens == Some(0) {
            return Err(Error::invalid("max_tokens", 0, "at least 1"));
        }
        let min_tokens = self.output.min_tokens;
        if self.max_tokens.is_some_and(|most| min_tokens > most) {
            return Err(Error::invalid(
                "min_tokens",
                min_tokens,
                "at most max_tokens",
            ));
        }
        self.output.format.as_ref().map_or(Ok(()), Format::check)
    }

    /// Compiles any grammar, and gives what the engine needs. The caller has run [`check`](Self::check).
    pub(crate) async fn into_generation(
        mut self,
        runtime: &Runtime,
        prompt_kind: PromptKind<'_>,
    ) -> Result<(Generation, OutputProcessor<Piece>), Error> {
        runtime.engine.check_tokens(&self.stop_tokens)?;
        let min_tokens = self.output.min_tokens;
        let OutputPipeline {
            processor,
            grammar,
            banned_token,
            stop_tokens,
        } = match &runtime.text {
            None if !self.output.needs_text() => OutputPipeline::without_text(),
            _ => {
                self.output
                    .into_pipeline(runtime.text()?, &prompt_kind)
                    .await?
            }
        };
        if let Some(token) = banned_token {
            self.logit_bias.insert(token, -100.0);
        }
        // A grammar's last step is the model's own end token.
        let mut end_tokens = match prompt_kind {
            _ if self.ignore_eos && grammar.is_none() => Vec::new(),
            PromptKind::Raw {
                end_tokens: Some(own),
            } if grammar.is_none() => own,
            _ => runtime
                .text
                .as_ref()
                .map(|text| text.end_tokens.clone())
                .unwrap_or_default(),
        };
        end_tokens.extend(self.stop_tokens.into_iter().chain(stop_tokens));
        let generation = Generation {
            params: SamplingParams {
                seed: self.seed.unwrap_or_else(|| RandomState::new().hash_one(())),
                ..self.params
            },
            logit_bias: self.logit_bias.into_iter().collect(),
            max_tokens: self.max_tokens.unwrap_or(usize::MAX),
            min_tokens,
            end_tokens,
            grammar,
        };
        Ok((generation, processor))
    }
}

pub(super) fn check_range<T: PartialOrd + std::fmt::Debug + std::fmt::Display>(
    name: &'static str,
    value: T,
    range: RangeInclusive<T>,
) -> Result<(), Error> {
    if range.contains(&value) {
        Ok(())
    } else {
        Err(Error::invalid(
            name,
            value,
            format!("from {} to {}", range.start(), range.end()),
        ))
    }
}
