//! vLLM's `/tokenize` and `/detokenize`.

use axum::response::Response;
use serde_json::json;

use super::body::Incoming;
use super::run::Prompt;
use crate::serve::ApiError;
use crate::wire::fields::TokenIds;
use crate::{Fields, Input};

/// The prompt, and for a text whether it gets the special tokens that begin a history.
fn parse(fields: &mut Fields<'_>) -> Result<(Prompt, bool), String> {
    let adds_special = fields.take("add_special_tokens", "true or false")? != Some(false);
    let prompt = match fields.turn()? {
        Some(turn) => Prompt::Chat(turn),
        None => Prompt::Raw(Input::Text(
            fields
                .take("prompt", "a string")?
                .ok_or("give a prompt or messages")?,
        )),
    };
    Ok((prompt, adds_special))
}

pub(super) async fn tokenize(request: Incoming) -> Result<Response, ApiError> {
    let caller = request.caller.clone();
    let runtime = &caller.runtime;
    let ((prompt, adds_special), held) = request.parse(|fields, _| parse(fields)).await?;
    let _permit = caller.enqueue(1)?;
    let tokens = match prompt {
        Prompt::Chat(turn) => runtime.tokenize_chat(turn).await?,
        Prompt::Raw(Input::Text(text)) if adds_special => runtime.tokenize_prompt(text).await?,
        Prompt::Raw(Input::Text(text)) => runtime.tokenize_bounded(text).await?,
        Prompt::Raw(Input::Tokens(tokens)) => tokens,
    };
    let list = serde_json::to_string(&tokens).expect("they are numbers");
    held.respond(format!(
        r#"{{"count":{},"max_model_len":{},"tokens":{list}}}"#,
        tokens.len(),
        runtime.engine.max_history()
    ))
}

pub(super) async fn detokenize(request: Incoming) -> Result<Response, ApiError> {
    let caller = request.caller.clone();
    let parsing = request.parse(|fields, _| {
        let tokens = fields.take::<TokenIds>("tokens", "a list of token ids")?;
        Ok(Vec::from(tokens.ok_or("tokens is missing")?))
    });
    let (tokens, held) = parsing.await?;
    let _permit = caller.enqueue(1)?;
    // As in vLLM, special tokens are spelled out, so that this undoes `/tokenize`.
    let text = caller.runtime.decode_bounded(tokens, false).await?;
    held.respond(json!({ "prompt": text }).to_string())
}
