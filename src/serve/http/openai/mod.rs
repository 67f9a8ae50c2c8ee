//! OpenAI's Chat Completions and Completions.

mod logprobs;
mod request;
mod response;

use axum::http::StatusCode;
use axum::response::Response;
use serde_json::{Value, json};

use super::body::Incoming;
use super::run;
use crate::serve::ApiError;
pub(super) use request::{Endpoint, parse};
use response::OpenAiWriter;

pub(super) async fn generate(
    endpoint: Endpoint,
    mut request: Incoming,
) -> Result<Response, ApiError> {
    let caller = request.caller.clone();
    let headers = std::mem::take(&mut request.headers);
    let parsing = request.parse(move |fields, defaults| parse(endpoint, fields, defaults));
    let ((mut job, options), held) = parsing.await?;
    job.sessions.take_key_from(&headers);
    let writer = OpenAiWriter::new(caller.clone(), &job, options).await?;
    run::run(&caller, job, writer, held).await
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
