//! Reads one line of `actorlm generate`'s input.

use actorlm::{Fields, Input, Sampling, Turn};
use serde_json::Value;

const DEFAULT_MAX_TOKENS: usize = 256;

pub enum Prompt {
    Raw(Input),
    Chat(Turn),
}

pub struct Request {
    pub prompt: Prompt,
    pub sampling: Sampling,
    pub returns_prompt: bool,
    /// Fields that mean nothing here.
    pub ignored: Vec<String>,
}

/// The line's `id`, if it can be read, and its request or what is wrong with it.
pub fn parse(line: &[u8]) -> (Option<Value>, Result<Request, String>) {
    match Fields::parse(line) {
        Ok(mut fields) => (
            fields.take("id", "JSON").unwrap_or_default(),
            request(fields),
        ),
        Err(cause) => (
            None,
            Err(format!("{cause}; write one JSON object on each line")),
        ),
    }
}

fn request(mut fields: Fields<'_>) -> Result<Request, String> {
    let text = fields.take("prompt", "a string")?;
    let tokens = fields.token_ids()?;
    let prompt = match (text, tokens, fields.turn()?) {
        (Some(text), None, None) => Prompt::Raw(Input::Text(text)),
        (None, Some(tokens), None) => Prompt::Raw(Input::Tokens(tokens)),
        (None, None, Some(turn)) => Prompt::Chat(turn),
        _ => return Err("give exactly one of prompt, messages and token_ids".into()),
    };
    Ok(Request {
        prompt,
        sampling: fields.sampling(Sampling::greedy().max_tokens(DEFAULT_MAX_TOKENS))?,
        returns_prompt: fields.take("return_token_ids", "true or false")? == Some(true),
        ignored: fields.into_ignored(),
    })
}
