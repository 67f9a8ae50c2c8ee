//! OpenAI's Chat Completions and Completions.

mod logprobs;
mod request;
mod response;

use std::sync::Arc;

use axum::body::Body;
use axum::http::{HeaderMap, StatusCode};
use axum::response::Response;
use serde_json::{Value, json};

use super::{cache_key_in, run};
use crate::Sampling;
use crate::serve::intake::{MAX_REQUEST_BYTES, holding};
use crate::serve::peer::Peer;
use crate::serve::{ApiError, ServerState};
use crate::wire::mending::replace_lone_surrogates;
pub(super) use request::Endpoint;
use response::OpenAiWriter;

/// OpenAI's default.
const DEFAULT_TEMPERATURE: f32 = 1.0;

pub(super) async fn generate(
    server: Arc<ServerState>,
    peer: Arc<Peer>,
    endpoint: Endpoint,
    headers: HeaderMap,
    body: Body,
) -> Result<Response, ApiError> {
    let intake = &server.intake;
    let (mut body, mut memory) = intake.read(peer.clone(), body, MAX_REQUEST_BYTES).await?;
    let work = peer.start_work()?;
    let mut defaults = Sampling::with_temperature(DEFAULT_TEMPERATURE);
    if !server.settings.ignore_generation_config {
        defaults = server.runtime.recommended_sampling(defaults);
    }
    let parsing = intake.run(body.len(), move || {
        replace_lone_surrogates(&mut body);
        let mut fields = request::fields(&body).map_err(ApiError::invalid)?;
        let heap_bytes = fields.heap_bytes().map_err(ApiError::invalid)?;
        memory.resize(body.len() + heap_bytes)?;
        let parsed = request::parse(endpoint, &mut fields, defaults).map_err(ApiError::invalid)?;
        memory.resize(heap_bytes)?;
        Ok((parsed, fields.into_ignored(), memory))
    });
    let ((mut job, options), mut ignored, memory) = parsing.await?;
    // Every client sends this one, and a server has one model.
    ignored.retain(|name| name != "model");
    server.ignored_fields.log(ignored);
    job.cache_key = cache_key_in(&headers).or(job.cache_key.filter(|key| !key.is_empty()));
    let writer = OpenAiWriter::new(server.clone(), &job, options).await?;
    Ok(holding(run::run(&server, job, writer, memory).await?, work))
}

pub(super) fn error_body(error: &ApiError) -> Value {
    let status = error.kind.http_status();
    let kind = match status {
        StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
        _ if status.is_server_error() => "server_error",
        _ => "invalid_request_error",
    };
    json!({ "error": { "message": error.message, "type": kind, "param": null, "code": error.kind.name() } })
}

/// Parses a body as both routes would, for fuzzing.
#[doc(hidden)]
pub fn check_request(body: &[u8]) -> bool {
    let parses = |endpoint| {
        request::fields(body)
            .and_then(|mut fields| request::parse(endpoint, &mut fields, Sampling::greedy()))
            .is_ok()
    };
    [Endpoint::Chat, Endpoint::Completions]
        .map(parses)
        .contains(&true)
}
