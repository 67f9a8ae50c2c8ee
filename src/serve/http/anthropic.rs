//! Anthropic's Messages API.

use axum::extract::Request;
use axum::http::StatusCode;
use axum::middleware::Next;
use axum::response::Response;
use axum::response::sse::Event;
use serde_json::{Value, json};

use super::body::Incoming;
use super::run::{self, Job, PromptReport, ResponseWriter};
use super::segments::{self, Change, Kind, Segment, Segments, named_event};
use super::sessions::SessionChoice;
use crate::serve::relay::{Summary, Update};
use crate::serve::{ApiError, ErrorKind, random_id};
use crate::{Fields, FinishReason, Sampling};

pub(super) const ROUTE: &str = "/v1/messages";

/// How a request wants its reply.
pub(super) struct ReplyStyle {
    is_streamed: bool,
    hides_thinking: bool,
}

pub(super) fn parse(
    fields: &mut Fields<'_>,
    defaults: Sampling,
) -> Result<(Job, ReplyStyle), String> {
    let prompt = fields.anthropic_prompt()?;
    let sampling = fields.anthropic_sampling(defaults, prompt.output_format)?;
    sampling.check().map_err(|cause| cause.to_string())?;
    let job = Job::chat(prompt.turn, sampling, SessionChoice::parse(fields)?);
    let is_streamed = fields.take("stream", "true or false")? == Some(true);
    Ok((
        job,
        ReplyStyle {
            is_streamed,
            hides_thinking: prompt.disables_thinking,
        },
    ))
}

pub(super) async fn create(mut request: Incoming) -> Result<Response, ApiError> {
    let caller = request.caller.clone();
    let headers = std::mem::take(&mut request.headers);
    let parsing =
        request.parse(
            |fields, defaults| match fields.take::<Value>("thread", "JSON")? {
                Some(_) => Ok(None),
                None => parse(fields, defaults).map(Some),
            },
        );
    let (parsed, held) = parsing.await?;
    let (mut job, style) = parsed.ok_or_else(|| {
        ApiError::new(
            ErrorKind::ThreadUnsupported,
            "thread is not supported; send the whole conversation each time",
        )
    })?;
    job.sessions.take_key_from(&headers);
    let writer = MessageWriter {
        id: format!("msg_{}", random_id()?),
        model: caller.server.settings.model_name.clone(),
        style,
        prompt_tokens: 0,
        has_begun: false,
        segments: Segments::default(),
        summary: None,
    };
    run::run(&caller, job, writer, held).await
}

pub(super) async fn count_tokens(request: Incoming) -> Result<Response, ApiError> {
    let caller = request.caller.clone();
    let (prompt, held) = request.parse(|fields, _| fields.anthropic_prompt()).await?;
    let _permit = caller.enqueue(1)?;
    let tokens = caller.runtime.tokenize_chat(prompt.turn).await?;
    held.respond(json!({ "input_tokens": tokens.len() }).to_string())
}

fn error_body(error: &ApiError) -> Value {
    let kind = match error.kind.http_status() {
        StatusCode::UNAUTHORIZED => "authentication_error",
        StatusCode::FORBIDDEN => "permission_error",
        StatusCode::NOT_FOUND => "not_found_error",
        StatusCode::PAYLOAD_TOO_LARGE => "request_too_large",
        StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
        StatusCode::SERVICE_UNAVAILABLE => "overloaded_error",
        status if status.is_server_error() => "api_error",
        _ => "invalid_request_error",
    };
    // Anthropic's clients know this failure by these words.
    let known_words = if error.kind == ErrorKind::TooLong {
        " (prompt is too long)"
    } else {
        ""
    };
    let message = format!("{}{known_words}", error.message);
    // Anthropic's clients read `details.error_code`, and go on without a thread if it says so.
    let code = error.kind.name();
    json!({ "type": "error", "error": { "type": kind, "message": message, "code": code, "details": { "error_code": code } } })
}

/// Gives every error on this API's routes its body, also those from before a handler.
pub(super) async fn restate_errors(request: Request, next: Next) -> Response {
    let is_own = request.uri().path().starts_with(ROUTE);
    let mut response = next.run(request).await;
    if let Some(error) = response
        .extensions()
        .get::<ApiError>()
        .filter(|_| is_own)
        .cloned()
    {
        *response.body_mut() = error_body(&error).to_string().into();
        response
            .headers_mut()
            .remove(axum::http::header::CONTENT_LENGTH);
    }
    response
}

struct MessageWriter {
    id: String,
    model: String,
    style: ReplyStyle,
    prompt_tokens: usize,
    has_begun: bool,
    segments: Segments,
    summary: Option<Summary>,
}

/// A segment as a content block, with `text` so far.
fn block(segment: &Segment, text: &str, input: Value) -> Value {
    match &segment.kind {
        Kind::Reasoning => json!({ "type": "thinking", "thinking": text, "signature": "" }),
        Kind::Text => json!({ "type": "text", "text": text }),
        Kind::Call { id, name } => {
            json!({ "type": "tool_use", "id": id, "name": name, "input": input })
        }
    }
}

impl MessageWriter {
    /// Input tokens leave out those that were read from a cache.
    fn usage(&self) -> Value {
        let cached = self.summary.map_or(0, |summary| summary.cached_tokens);
        json!({
            "input_tokens": self.prompt_tokens - cached,
            "cache_read_input_tokens": cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": self.summary.map_or(0, |summary| summary.generated_tokens),
        })
    }

    fn stop_reason(&self) -> Option<&'static str> {
        let has_call = self
            .segments
            .all
            .iter()
            .any(|segment| segment.call.is_some());
        Some(match self.summary?.finish_reason {
            FinishReason::Length => "max_tokens",
            _ if has_call => "tool_use",
            FinishReason::StopString => "stop_sequence",
            _ => "end_turn",
        })
    }

    fn message(&self, content: Vec<Value>) -> Value {
        json!({
            "id": self.id, "type": "message", "role": "assistant", "model": self.model, "content": content,
            "stop_reason": self.stop_reason(), "stop_sequence": self.segments.stop_string, "usage": self.usage(),
        })
    }

    fn apply(&mut self, update: Update) -> Result<Vec<Change>, ApiError> {
        match update {
            Update::Piece(mut piece) => {
                if self.style.hides_thinking {
                    piece.reasoning.clear();
                }
                Ok(self.segments.push(piece))
            }
            Update::Done(summary) => {
                self.summary = Some(summary.unless_cancelled()?);
                Ok(self.segments.close().into_iter().collect())
            }
            Update::Failed(error) => Err(error),
        }
    }

    fn event(&self, change: Change) -> Value {
        match change {
            Change::Opened(index) => {
                let empty = block(&self.segments.all[index], "", json!({}));
                json!({ "type": "content_block_start", "index": index, "content_block": empty })
            }
            Change::Grew(index, text) => {
                let delta = match self.segments.all[index].kind {
                    Kind::Reasoning => json!({ "type": "thinking_delta", "thinking": text }),
                    Kind::Text => json!({ "type": "text_delta", "text": text }),
                    Kind::Call { .. } => {
                        json!({ "type": "input_json_delta", "partial_json": text })
                    }
                };
                json!({ "type": "content_block_delta", "index": index, "delta": delta })
            }
            Change::Closed(index) => json!({ "type": "content_block_stop", "index": index }),
        }
    }
}

impl ResponseWriter for MessageWriter {
    fn is_streamed(&self) -> bool {
        self.style.is_streamed
    }

    fn begin(&mut self, prompts: Vec<PromptReport>) {
        self.prompt_tokens = prompts[0].len;
    }

    fn bytes_for(&self, update: &Update) -> usize {
        segments::bytes_for(update)
    }

    async fn gather(&mut self, _: usize, update: Update) -> Result<(), ApiError> {
        self.apply(update).map(drop)
    }

    fn into_json(self) -> String {
        let whole = self
            .segments
            .all
            .iter()
            .filter(|segment| !segment.is_broken_call());
        let blocks = whole.map(|segment| {
            block(
                segment,
                &segment.text,
                json!(segment.call.as_ref().map(|call| &call.arguments)),
            )
        });
        self.message(blocks.collect()).to_string()
    }

    async fn events(&mut self, _: usize, update: Update) -> Result<Vec<Event>, ApiError> {
        let mut events = Vec::new();
        if !std::mem::replace(&mut self.has_begun, true) {
            events.push(json!({ "type": "message_start", "message": self.message(Vec::new()) }));
        }
        let changes = self.apply(update)?;
        events.extend(changes.into_iter().map(|change| self.event(change)));
        if let Some(reason) = self.stop_reason() {
            let delta =
                json!({ "stop_reason": reason, "stop_sequence": self.segments.stop_string });
            events.push(json!({ "type": "message_delta", "delta": delta, "usage": self.usage() }));
            events.push(json!({ "type": "message_stop" }));
        }
        Ok(events.iter().map(named_event).collect())
    }

    async fn closing_events(&mut self, error: Option<ApiError>) -> Vec<Event> {
        error
            .iter()
            .map(|error| named_event(&error_body(error)))
            .collect()
    }
}
