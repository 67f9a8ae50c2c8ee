//! Writes a reply as a response object, or as the events that build one.

use std::collections::HashMap;

use axum::response::sse::Event;
use serde_json::{Map, Value, json};
use tokio_util::sync::CancellationToken;

use super::pending::Pending;
use super::request::ClientTool;
use crate::FinishReason;
use crate::chat::tools::INPUT_KEY;
use crate::serve::http::run::{PromptReport, ResponseWriter};
use crate::serve::http::segments::{self, Change, Kind, Segments, named_event};
use crate::serve::relay::{Summary, Update};
use crate::serve::{ApiError, ErrorKind};
use crate::wire::items::Item;

pub(super) struct Writer {
    /// The response object, whose status, output and usage are set when it ends.
    object: Map<String, Value>,
    /// Each item's id is made from this.
    unique: String,
    tools: HashMap<String, ClientTool>,
    is_streamed: bool,
    cancel: CancellationToken,
    pub pending: Pending,
    segments: Segments,
    /// The segment that the limit on tokens has cut short.
    cut_short: Option<usize>,
    events_written: usize,
}

pub(super) fn usage(input: usize, cached: usize, output: usize, reasoning: usize) -> Value {
    json!({
        "input_tokens": input,
        "input_tokens_details": { "cached_tokens": cached, "cache_write_tokens": 0 },
        "output_tokens": output,
        "output_tokens_details": { "reasoning_tokens": reasoning },
        "total_tokens": input + output,
    })
}

fn with(mut object: Value, more: Value) -> Value {
    if let (Some(fields), Value::Object(more)) = (object.as_object_mut(), more) {
        fields.extend(more);
    }
    object
}

impl Writer {
    /// `fields` are the response's id, its model, and what it repeats of the request.
    pub fn new(
        mut fields: Map<String, Value>,
        unique: String,
        tools: HashMap<String, ClientTool>,
        is_streamed: bool,
        cancel: CancellationToken,
        pending: Pending,
    ) -> Self {
        let start = json!({
            "object": "response", "created_at": chrono::Utc::now().timestamp(), "status": "in_progress",
            "error": null, "incomplete_details": null, "output": [], "usage": null,
        });
        fields.extend(start.as_object().cloned().unwrap_or_default());
        Self {
            object: fields,
            unique,
            tools,
            is_streamed,
            cancel,
            pending,
            segments: Segments::default(),
            cut_short: None,
            events_written: 0,
        }
    }

    pub fn json(&self) -> String {
        serde_json::to_string(&self.object).expect("its keys are strings")
    }

    /// The item of a segment, as it is announced or as it has ended.
    fn item(&self, index: usize, has_ended: bool) -> Value {
        let segment = &self.segments.all[index];
        let text = if has_ended { segment.text.as_str() } else { "" };
        let id = |prefix| format!("{prefix}_{}{index:x}", self.unique);
        let content = |part: Value| if has_ended { vec![part] } else { Vec::new() };
        let item = match &segment.kind {
            Kind::Reasoning => {
                json!({ "type": "reasoning", "id": id("rs"), "summary": [], "content": content(part(&segment.kind, text)) })
            }
            Kind::Text => {
                json!({ "type": "message", "id": id("msg"), "role": "assistant", "content": content(part(&segment.kind, text)) })
            }
            Kind::Call { id: call_id, name } => {
                let tool = self.tools.get(name);
                let mut call = match tool.is_some_and(|tool| tool.is_custom) {
                    true => {
                        let call = segment.call.as_ref().filter(|_| has_ended);
                        let input = call.and_then(|call| call.arguments.get(INPUT_KEY)?.as_str());
                        json!({ "type": "custom_tool_call", "id": id("ctc"), "input": input.unwrap_or(text) })
                    }
                    false => json!({ "type": "function_call", "id": id("fc"), "arguments": text }),
                };
                if let Some(namespace) = tool.and_then(|tool| tool.namespace.as_deref()) {
                    call["namespace"] = namespace.into();
                }
                with(
                    call,
                    json!({ "call_id": call_id, "name": tool.map_or(name, |tool| &tool.name) }),
                )
            }
        };
        let status = match has_ended {
            false => "in_progress",
            true if segment.is_broken_call() || self.cut_short == Some(index) => "incomplete",
            true => "completed",
        };
        with(item, json!({ "status": status }))
    }

    fn events_of(&self, change: Change) -> Vec<Value> {
        let (Change::Opened(index) | Change::Grew(index, _) | Change::Closed(index)) = change;
        let item = self.item(index, matches!(change, Change::Closed(_)));
        let kind = &self.segments.all[index].kind;
        let (stream, key) = match item["type"].as_str() {
            Some("reasoning") => ("reasoning_text", "text"),
            Some("message") => ("output_text", "text"),
            Some("function_call") => ("function_call_arguments", "arguments"),
            _ => ("custom_tool_call_input", "input"),
        };
        let has_parts = key == "text";
        let mut place = json!({ "item_id": item["id"], "output_index": index });
        if has_parts {
            place["content_index"] = 0.into();
        }
        let event = |name: &str, fields: Value| {
            with(
                with(json!({ "type": format!("response.{name}") }), place.clone()),
                fields,
            )
        };
        let of_text = |stage: &str, key: &str, text: &Value| {
            let logprobs = if *kind == Kind::Text {
                json!({ "logprobs": [] })
            } else {
                Value::Null
            };
            event(
                &format!("{stream}.{stage}"),
                with(json!({ key: text }), logprobs),
            )
        };
        let of_item = |stage: &str| json!({ "type": format!("response.output_item.{stage}"), "output_index": index, "item": item });
        match change {
            Change::Opened(_) if has_parts => vec![
                of_item("added"),
                event("content_part.added", json!({ "part": part(kind, "") })),
            ],
            Change::Opened(_) => vec![of_item("added")],
            // A custom tool's input is known only once its JSON has been read.
            Change::Grew(..) if key == "input" => Vec::new(),
            Change::Grew(_, text) => vec![of_text("delta", "delta", &text.into())],
            Change::Closed(_) if has_parts => {
                let part = &item["content"][0];
                vec![
                    of_text("done", key, &part[key]),
                    event("content_part.done", json!({ "part": part })),
                    of_item("done"),
                ]
            }
            Change::Closed(_) if key == "input" => vec![
                of_text("delta", "delta", &item[key]),
                of_text("done", key, &item[key]),
                of_item("done"),
            ],
            Change::Closed(_) => vec![
                with(
                    of_text("done", key, &item[key]),
                    json!({ "name": item["name"] }),
                ),
                of_item("done"),
            ],
        }
    }

    async fn end(&mut self, summary: Summary) -> Result<(), ApiError> {
        let status = match summary.finish_reason {
            FinishReason::Cancelled if self.cancel.is_cancelled() => "cancelled",
            FinishReason::Length => "incomplete",
            _ => summary.unless_cancelled().map(|_| "completed")?,
        };
        if status == "incomplete" {
            self.cut_short = self.segments.open_index();
            self.object["incomplete_details"] = json!({ "reason": "max_output_tokens" });
        }
        // A call that is cut short is left out, so that no client runs it.
        let whole = (0..self.segments.all.len())
            .filter(|&index| !self.segments.all[index].is_broken_call());
        let output = Vec::from_iter(whole.map(|index| self.item(index, true)));
        self.object["status"] = status.into();
        self.object["output"] = output.clone().into();
        self.object["usage"] = usage(
            summary.prompt_tokens,
            summary.cached_tokens,
            summary.generated_tokens,
            self.segments.reasoning_tokens(),
        );
        self.pending
            .end(self.json(), output.into_iter().map(Item).collect(), false)
            .await
    }

    async fn apply(&mut self, update: Update) -> Result<Vec<Change>, ApiError> {
        match update {
            Update::Piece(piece) => Ok(self.segments.push(piece)),
            Update::Done(summary) => {
                self.end(summary).await?;
                Ok(self.segments.close().into_iter().collect())
            }
            Update::Failed(error) => Err(error),
        }
    }

    fn about_response(&self, stage: &str) -> Value {
        json!({ "type": format!("response.{stage}"), "response": self.object })
    }

    /// The events that begin a stream, unless it has begun.
    fn opening(&self) -> Vec<Value> {
        let stages = ["created", "in_progress"]
            .into_iter()
            .filter(|_| self.events_written == 0);
        stages.map(|stage| self.about_response(stage)).collect()
    }

    fn number(&mut self, events: Vec<Value>) -> Vec<Event> {
        let numbered = events.into_iter().map(|mut event| {
            event["sequence_number"] = self.events_written.into();
            self.events_written += 1;
            named_event(&event)
        });
        numbered.collect()
    }
}

fn part(kind: &Kind, text: &str) -> Value {
    match kind {
        Kind::Reasoning => json!({ "type": "reasoning_text", "text": text }),
        _ => json!({ "type": "output_text", "text": text, "annotations": [], "logprobs": [] }),
    }
}

impl ResponseWriter for Writer {
    fn is_streamed(&self) -> bool {
        self.is_streamed
    }

    fn begin(&mut self, _: Vec<PromptReport>) {}

    fn bytes_for(&self, update: &Update) -> usize {
        2 * segments::bytes_for(update)
    }

    async fn gather(&mut self, _: usize, update: Update) -> Result<(), ApiError> {
        self.apply(update).await.map(drop)
    }

    fn into_json(self) -> String {
        self.json()
    }

    async fn events(&mut self, _: usize, update: Update) -> Result<Vec<Event>, ApiError> {
        let mut events = self.opening();
        for change in self.apply(update).await? {
            events.extend(self.events_of(change));
        }
        match self.object["status"].as_str() {
            Some("in_progress") => {}
            Some("completed") => events.push(self.about_response("completed")),
            _ => events.push(self.about_response("incomplete")),
        }
        Ok(self.number(events))
    }

    async fn closing_events(&mut self, error: Option<ApiError>) -> Vec<Event> {
        let Some(error) = error else {
            return Vec::new();
        };
        let mut events = self.opening();
        let code = match error.kind {
            ErrorKind::TooLong | ErrorKind::Exhausted => error.kind.name(),
            ErrorKind::Invalid => "invalid_prompt",
            _ => "server_error",
        };
        self.object["status"] = "failed".into();
        self.object["output"] = json!([]);
        self.object["error"] = json!({ "code": code, "message": error.message });
        // If even this cannot be stored, the response is forgotten.
        let _ = self.pending.end(self.json(), Vec::new(), true).await;
        events.push(self.about_response("failed"));
        self.number(events)
    }
}
