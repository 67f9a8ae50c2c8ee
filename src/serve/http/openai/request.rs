//! Parses the body of a chat or completion request.

use actorlm_backends::MAX_TOP_LOGPROBS;
use serde::Deserialize;
use serde::de::IgnoredAny;

use crate::serve::http::run::{Job, Prompt};
use crate::serve::http::sessions::SessionChoice;
use crate::wire::fields::{TokenIds, WholeNumber};
use crate::{Fields, Input, Sampling};

/// The most choices of one request, which has `n` for each prompt.
const MAX_CHOICES: usize = 128;
/// OpenAI's default, for completions only.
const DEFAULT_MAX_TOKENS: usize = 16;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(in crate::serve::http) enum Endpoint {
    Chat,
    Completions,
}

/// What the response is to look like.
#[derive(Clone, Copy)]
pub(in crate::serve::http) struct ResponseOptions {
    pub endpoint: Endpoint,
    pub stream: bool,
    pub include_usage: bool,
    /// If log-probabilities are given, how many alternatives each echoed token has.
    pub logprobs: Option<usize>,
    /// The text and the log-probabilities begin with the prompt's.
    pub echo: bool,
    pub prompt_logprobs: Option<usize>,
    pub return_token_ids: bool,
    /// The request has `functions`, so a call is written as `function_call`.
    pub has_functions: bool,
}

#[derive(Deserialize)]
struct StreamOptions {
    include_usage: Option<bool>,
}

fn raw_prompts(fields: &mut Fields<'_>) -> Result<Vec<Prompt>, String> {
    if fields
        .peek("suffix")
        .is_some_and(|json| !["false", r#""""#].contains(&json))
    {
        return Err("suffix is not supported; leave it out".into());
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
pub(in crate::serve::http) fn parse(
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
            (fields.take("logprobs", "true or false")? == Some(true)).then_some(0),
        )
    } else {
        let count = fields.take_count("logprobs")?;
        sampling = sampling
            .max_tokens(DEFAULT_MAX_TOKENS)
            .top_logprobs(count.unwrap_or(0));
        (raw_prompts(fields)?, count)
    };
    let n: usize = fields.take_count("n")?.unwrap_or(1);
    if n == 0 || n.saturating_mul(prompts.len()) > MAX_CHOICES {
        return Err(format!(
            "n is {n}; it must be at least 1, and give at most {MAX_CHOICES} choices for all prompts"
        ));
    }
    fields.take_minus_one("seed");
    // Any other negative seed wraps around.
    let seed = fields.take("seed", "a whole number")?;
    let seed = seed.map(|WholeNumber::<i128>(seed)| seed as u64);
    if let Some(count) = max_completion_tokens {
        sampling = sampling.max_tokens(count);
    }
    let is_raw = endpoint == Endpoint::Completions;
    let echo = is_raw && fields.take("echo", "true or false")? == Some(true);
    let generates = !(is_raw && fields.take_if("max_tokens", "0"));
    let prompt_logprobs = fields.take_count("prompt_logprobs")?;
    if prompt_logprobs > Some(MAX_TOP_LOGPROBS) {
        return Err(format!(
            "prompt_logprobs must be from 0 to {MAX_TOP_LOGPROBS}"
        ));
    }
    let return_token_ids = fields.take("return_token_ids", "true or false")? == Some(true);
    sampling = fields.sampling(sampling)?;
    if has_functions {
        sampling = sampling.parallel_tool_calls(false);
    }
    sampling.check().map_err(|cause| cause.to_string())?;
    let options: Option<StreamOptions> = fields.take("stream_options", "an object")?;
    let score_top = prompt_logprobs.max(logprobs.filter(|_| echo));
    let job = Job {
        prompts,
        n,
        sampling: generates.then_some(sampling),
        seed,
        sessions: SessionChoice::parse(fields)?,
        reports_tokens: echo || return_token_ids || score_top.is_some() || !generates,
        score_top,
        cancel: Default::default(),
    };
    let response_options = ResponseOptions {
        endpoint,
        stream: fields.take("stream", "true or false")? == Some(true),
        include_usage: options.and_then(|options| options.include_usage) == Some(true),
        logprobs,
        has_functions,
        echo,
        prompt_logprobs,
        return_token_ids,
    };
    Ok((job, response_options))
}
