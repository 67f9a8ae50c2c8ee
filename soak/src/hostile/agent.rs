//! A well-behaved agent over HTTP: a chain of responses that outgrows the context, and a scored prompt.

use serde_json::{Value, json};

use super::Endpoints;
use crate::Failure;

/// Each turn has at least an eighth of the context, so the chain is truncated before this many.
const MAX_TURNS: usize = 12;

/// What must be the same under load as on the idle server.
#[derive(PartialEq)]
pub struct Transcript {
    /// The prompt's length and the reply of each turn.
    turns: Vec<(u64, Vec<Value>)>,
    scores: Value,
}

/// Deletes the responses that it stores.
pub async fn work(endpoints: &Endpoints, context: usize) -> Result<Transcript, Failure> {
    let mut ids = Vec::new();
    let turns = chain_until_truncated(endpoints, context, &mut ids).await;
    for id in ids {
        endpoints
            .delete(&format!("/v1/responses/{id}"))
            .await?
            .expect(&[200])?;
    }
    Ok(Transcript {
        turns: turns?,
        scores: score(endpoints).await?,
    })
}

async fn chain_until_truncated(
    endpoints: &Endpoints,
    context: usize,
    ids: &mut Vec<String>,
) -> Result<Vec<(u64, Vec<Value>)>, Failure> {
    let mut turns: Vec<(u64, Vec<Value>)> = Vec::new();
    for turn in 0..MAX_TURNS {
        let body = json!({
            "input": format!("{turn}{}", " a".repeat(context / 8)),
            "previous_response_id": ids.last(),
            "truncation": "auto",
            "temperature": 0,
            "max_output_tokens": 4,
        });
        let response = endpoints.post_json("/v1/responses", &body).await?;
        ids.push(
            response["id"]
                .as_str()
                .ok_or("a response has no id")?
                .into(),
        );
        let prompt_tokens = response["usage"]["input_tokens"]
            .as_u64()
            .ok_or("a response has no usage")?;
        let is_truncated = turns
            .last()
            .is_some_and(|(before, _)| prompt_tokens <= *before);
        // Items have random ids.
        let items = response["output"]
            .as_array()
            .ok_or("a response has no output")?;
        turns.push((
            prompt_tokens,
            items.iter().map(|item| item["content"].clone()).collect(),
        ));
        if is_truncated {
            return Ok(turns);
        }
    }
    Err(format!("a chain of {MAX_TURNS} responses was never truncated").into())
}

async fn score(endpoints: &Endpoints) -> Result<Value, Failure> {
    let body = json!({ "prompt": "The keeper counted the ships.", "echo": true, "max_tokens": 0, "logprobs": 2 });
    let mut reply = endpoints.post_json("/v1/completions", &body).await?;
    match reply.pointer_mut("/choices/0/logprobs") {
        Some(scores) if scores["token_logprobs"][1].is_number() => Ok(scores.take()),
        _ => Err("an echoed prompt has no scores".into()),
    }
}
