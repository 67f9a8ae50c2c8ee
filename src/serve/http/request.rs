//! Reads the body of a chat or completion request.

use serde::Deserialize;

use crate::{Fields, Input, Sampling, Turn};

/// Of one request: `n` times its prompts.
const MAX_CHOICES: usize = 128;
const MAX_N: usize = 16;
/// OpenAI's default, for completions only.
const DEFAULT_MAX_TOKENS: usize = 16;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Endpoint {
    Chat,
    Completions,
}

#[derive(Clone)]
pub(super) enum Prompt {
    Chat(Turn),
    Raw(Input),
}

/// A request whose values are in range.
pub(super) struct Job {
    pub prompts: Vec<Prompt>,
    pub n: usize,
    pub sampling: Sampling,
    pub seed: Option<u64>,
    /// Names a long-lived session.
    pub key: Option<Vec<u8>>,
    pub wishes: Wishes,
}

/// What the response is to look like.
#[derive(Clone, Copy)]
pub(super) struct Wishes {
    pub endpoint: Endpoint,
    pub stream: bool,
    pub include_usage: bool,
    pub logprobs: bool,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "found something else")]
enum Prompts {
    Text(String),
    Tokens(Vec<u32>),
    Texts(Vec<String>),
    Lists(Vec<Vec<u32>>),
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "found something else")]
enum Seed {
    Unsigned(u64),
    Signed(i64),
}

#[derive(Deserialize)]
struct StreamOptions {
    include_usage: Option<bool>,
}

fn raw_prompts(fields: &mut Fields) -> Result<Vec<Prompt>, String> {
    for unsupported in ["echo", "suffix"] {
        if fields
            .0
            .get(unsupported)
            .is_some_and(|value| value != false && value != "")
        {
            return Err(format!("{unsupported} is not supported; leave it out"));
        }
    }
    let inputs: Vec<Input> = match fields
        .take("prompt", "a string, token ids, or a list of either")?
        .ok_or("prompt is missing")?
    {
        Prompts::Text(text) => vec![text.into()],
        Prompts::Tokens(tokens) => vec![tokens.into()],
        Prompts::Texts(texts) => texts
            .into_iter()
            .take(MAX_CHOICES + 1)
            .map(Input::from)
            .collect(),
        Prompts::Lists(lists) => lists
            .into_iter()
            .take(MAX_CHOICES + 1)
            .map(Input::from)
            .collect(),
    };
    Ok(inputs.into_iter().map(Prompt::Raw).collect())
}

impl Job {
    pub fn parse(endpoint: Endpoint, body: &[u8]) -> Result<Self, String> {
        let mut fields = Fields::parse(body)
            .map_err(|cause| format!("the body is not a JSON object: {cause}"))?;
        if let Some(limit) = fields.0.remove("max_completion_tokens") {
            fields.0.insert("max_tokens".into(), limit);
        }
        // Other servers' way to say that there is no limit.
        fields
            .0
            .retain(|name, value| name != "top_k" || *value != -1);
        let mut sampling = Sampling::with_temperature(1.0);
        let (prompts, logprobs) = if endpoint == Endpoint::Chat {
            let messages = fields.messages()?.ok_or("messages is missing")?;
            let turn = Turn::whole(fields.options()?, messages);
            (
                vec![Prompt::Chat(turn)],
                fields.take("logprobs", "true or false")? == Some(true),
            )
        } else {
            let count = fields.take("logprobs", "a whole number, not below 0")?;
            sampling = sampling
                .max_tokens(DEFAULT_MAX_TOKENS)
                .top_logprobs(count.unwrap_or(0));
            (raw_prompts(&mut fields)?, count.is_some())
        };
        let n = fields.take("n", "a whole number")?.unwrap_or(1);
        if !(1..=MAX_N).contains(&n) || n * prompts.len() > MAX_CHOICES {
            return Err(format!(
                "n is {n}; it must be from 1 to {MAX_N}, and give at most {MAX_CHOICES} choices for all prompts"
            ));
        }
        let seed = fields
            .take("seed", "a whole number")?
            .map(|seed| match seed {
                Seed::Unsigned(seed) => seed,
                Seed::Signed(seed) => seed.cast_unsigned(),
            });
        let sampling = fields.sampling(sampling)?;
        sampling.check().map_err(|cause| cause.to_string())?;
        let options: Option<StreamOptions> = fields.take("stream_options", "an object")?;
        Ok(Self {
            key: fields
                .take("prompt_cache_key", "a string")?
                .map(String::into_bytes),
            wishes: Wishes {
                endpoint,
                stream: fields.take("stream", "true or false")? == Some(true),
                include_usage: options.and_then(|options| options.include_usage) == Some(true),
                logprobs,
            },
            prompts,
            n,
            sampling,
            seed,
        })
    }
}
