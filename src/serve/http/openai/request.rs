//! Parses the body of a chat or completion request.

use serde::Deserialize;
use serde::de::IgnoredAny;

use crate::serve::http::run::{Job, Prompt};
use crate::wire::fields::{TokenIds, WholeNumber};
use crate::{Fields, Input, Sampling};

/// The most choices of one request, which has `n` for each prompt.
const MAX_CHOICES: usize = 128;
const MAX_N: usize = 16;
/// OpenAI's default, for completions only.
const DEFAULT_MAX_TOKENS: usize = 16;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(in crate::serve::http) enum Endpoint {
    Chat,
    Completions,
}

/// What the response is to look like.
#[derive(Clone, Copy)]
pub(super) struct ResponseOptions {
    pub endpoint: Endpoint,
    pub stream: bool,
    pub include_usage: bool,
    pub logprobs: bool,
    /// The request has `functions`, so a call is written as `function_call`.
    pub has_functions: bool,
}

#[derive(Deserialize)]
struct StreamOptions {
    include_usage: Option<bool>,
}

pub(super) fn fields(body: &[u8]) -> Result<Fields<'_>, String> {
    Fields::parse(body).map_err(|cause| format!("the body is not a JSON object: {cause}"))
}

fn raw_prompts(fields: &mut Fields<'_>) -> Result<Vec<Prompt>, String> {
    for unsupported in ["echo", "suffix"] {
        if fields
            .peek(unsupported)
            .is_some_and(|json| !["false", r#""""#].contains(&json))
        {
            return Err(format!("{unsupported} is not supported; leave it out"));
        }
    }
    // The first characters tell the four forms apart, so the prompt is parsed once and into its own type.
    let json = fields.peek("prompt").ok_or("prompt is missing")?;
    let first_item = json
        .strip_prefix('[')
        .and_then(|items| items.trim_start().chars().next());
    let kind = "a string, token ids, or a list of either";
    let tokens = |ids: TokenIds| Input::Tokens(ids.into());
    let inputs: Vec<Input> = match first_item {
        None => Vec::from_iter(fields.take("prompt", kind)?.map(Input::Text)),
        Some('"') => {
            let texts: Option<Vec<String>> = fields.take("prompt", kind)?;
            texts.into_iter().flatten().map(Input::Text).collect()
        }
        Some('[') => {
            let lists: Option<Vec<TokenIds>> = fields.take("prompt", kind)?;
            lists.into_iter().flatten().map(tokens).collect()
        }
        Some(_) => Vec::from_iter(fields.take("prompt", kind)?.map(tokens)),
    };
    Ok(inputs
        .into_iter()
        .take(MAX_CHOICES + 1)
        .map(Prompt::Raw)
        .collect())
}

/// Checks every field, and gives what to run and how to answer. `sampling` holds the defaults.
pub(super) fn parse(
    endpoint: Endpoint,
    fields: &mut Fields<'_>,
    mut sampling: Sampling,
) -> Result<(Job, ResponseOptions), String> {
    let max_completion_tokens = fields.take_count("max_completion_tokens")?;
    if max_completion_tokens.is_some() {
        fields.take::<IgnoredAny>("max_tokens", "JSON")?;
    }
    let has_functions = fields.peek("functions").is_some() && fields.peek("tools").is_none();
    let (prompts, logprobs) = if endpoint == Endpoint::Chat {
        let turn = fields.turn()?.ok_or("messages is missing")?;
        (
            vec![Prompt::Chat(turn)],
            fields.take("logprobs", "true or false")? == Some(true),
        )
    } else {
        let count = fields.take_count("logprobs")?;
        sampling = sampling
            .max_tokens(DEFAULT_MAX_TOKENS)
            .top_logprobs(count.unwrap_or(0));
        (raw_prompts(fields)?, count.is_some())
    };
    let n = fields.take_count("n")?.unwrap_or(1);
    if !(1..=MAX_N).contains(&n) || n * prompts.len() > MAX_CHOICES {
        return Err(format!(
            "n is {n}; it must be from 1 to {MAX_N}, and give at most {MAX_CHOICES} choices for all prompts"
        ));
    }
    fields.take_minus_one("seed");
    // Any other negative seed wraps around.
    let seed = fields.take("seed", "a whole number")?;
    let seed = seed.map(|WholeNumber::<i128>(seed)| seed as u64);
    if let Some(count) = max_completion_tokens {
        sampling = sampling.max_tokens(count);
    }
    sampling = fields.sampling(sampling)?;
    if has_functions {
        sampling = sampling.parallel_tool_calls(false);
    }
    sampling.check().map_err(|cause| cause.to_string())?;
    let options: Option<StreamOptions> = fields.take("stream_options", "an object")?;
    let cache_key: Option<String> = fields.take("prompt_cache_key", "a string")?;
    let job = Job {
        prompts,
        n,
        sampling,
        seed,
        cache_key: cache_key.map(String::into_bytes),
    };
    let response_options = ResponseOptions {
        endpoint,
        stream: fields.take("stream", "true or false")? == Some(true),
        include_usage: options.and_then(|options| options.include_usage) == Some(true),
        logprobs,
        has_functions,
    };
    Ok((job, response_options))
}
