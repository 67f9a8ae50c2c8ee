//! Writes replies as OpenAI's objects, whole or in chunks.

use std::sync::Arc;

use serde_json::{Map, Value, json};

use super::request::{Endpoint, Job, Wishes};
use crate::serve::relay::{Summary, Update};
use crate::serve::{Kind, Refusal, Shared, random_id};
use crate::{FinishReason, Message, Piece};

pub(super) struct Writer {
    shared: Arc<Shared>,
    wishes: Wishes,
    id: String,
    created: i64,
    n: usize,
    choices: Vec<Choice>,
}

#[derive(Default)]
struct Choice {
    /// Those that have not been written yet.
    pieces: Vec<Piece>,
    has_begun: bool,
    calls_written: usize,
    chars_written: usize,
    summary: Option<Summary>,
}

impl Writer {
    pub fn new(shared: Arc<Shared>, job: &Job) -> Result<Self, Refusal> {
        if job.wishes.logprobs {
            shared.runtime.token_bytes(0)?;
        }
        let prefix = if job.wishes.endpoint == Endpoint::Chat {
            "chatcmpl"
        } else {
            "cmpl"
        };
        Ok(Self {
            id: format!("{prefix}-{}", random_id()?),
            created: chrono::Utc::now().timestamp(),
            choices: (0..job.n * job.prompts.len())
                .map(|_| Choice::default())
                .collect(),
            n: job.n,
            wishes: job.wishes,
            shared,
        })
    }

    pub fn gather(&mut self, index: usize, update: Update) -> Result<(), Refusal> {
        match update {
            Update::Piece(piece) => self.choices[index].pieces.push(piece),
            // No finish reason of OpenAI's says that a reply is incomplete through no fault of its own.
            Update::Done(Summary {
                finish_reason: FinishReason::Cancelled,
                ..
            }) => {
                return Err(Refusal::new(
                    Kind::Cancelled,
                    "an admin or a shutdown cancelled the reply; send the request again",
                ));
            }
            Update::Done(summary) => self.choices[index].summary = Some(summary),
            Update::Failed(refusal) => return Err(refusal),
        }
        Ok(())
    }

    pub fn whole(mut self) -> Value {
        let choices = (0..self.choices.len())
            .map(|index| self.choice(index))
            .collect();
        self.envelope(choices, self.usage())
    }

    pub fn chunks(&mut self, index: usize, update: Update) -> Result<Vec<Value>, Refusal> {
        self.gather(index, update)?;
        let choice = self.choice(index);
        let mut chunks = vec![self.envelope(vec![choice], Value::Null)];
        if self.wishes.include_usage && self.choices.iter().all(|choice| choice.summary.is_some()) {
            chunks.push(self.envelope(Vec::new(), self.usage()));
        }
        Ok(chunks)
    }

    fn envelope(&self, choices: Vec<Value>, usage: Value) -> Value {
        let object = match (self.wishes.endpoint, self.wishes.stream) {
            (Endpoint::Chat, true) => "chat.completion.chunk",
            (Endpoint::Chat, false) => "chat.completion",
            (Endpoint::Completions, _) => "text_completion",
        };
        let model = &self.shared.settings.model_name;
        json!({ "id": self.id, "object": object, "created": self.created, "model": model, "choices": choices, "usage": usage })
    }

    /// A prompt counts once, however many choices follow it.
    fn usage(&self) -> Value {
        let sum = |step: usize, count: fn(Summary) -> usize| -> usize {
            self.choices
                .iter()
                .step_by(step)
                .filter_map(|choice| choice.summary)
                .map(count)
                .sum()
        };
        let (prompt, completion) = (
            sum(self.n, |summary| summary.prompt_tokens),
            sum(1, |summary| summary.generated_tokens),
        );
        json!({
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": { "cached_tokens": sum(self.n, |summary| summary.cached_tokens) },
        })
    }

    /// What a choice has gained since it was last written.
    fn choice(&mut self, index: usize) -> Value {
        let pieces = std::mem::take(&mut self.choices[index].pieces);
        let logprobs = (self.wishes.logprobs && !pieces.is_empty())
            .then(|| self.logprobs(&pieces, self.choices[index].chars_written));
        let mut message = Message::assistant("");
        pieces.iter().for_each(|piece| message.push(piece));
        let choice = &mut self.choices[index];
        choice.chars_written += message.content.chars().count();
        let (key, body) = match (self.wishes.endpoint, self.wishes.stream) {
            (Endpoint::Completions, _) => ("text", message.content.into()),
            (Endpoint::Chat, true) => ("delta", choice.message(message, true)),
            (Endpoint::Chat, false) => ("message", choice.message(message, false)),
        };
        let finish_reason = choice.summary.map(|summary| match summary.finish_reason {
            FinishReason::Length => "length",
            _ if choice.calls_written > 0 => "tool_calls",
            _ => "stop",
        });
        json!({ "index": index, key: body, "logprobs": logprobs, "finish_reason": finish_reason })
    }

    fn logprobs(&self, pieces: &[Piece], mut offset: usize) -> Value {
        let bytes = |token| self.shared.runtime.token_bytes(token).unwrap_or_default();
        let text = |token| String::from_utf8_lossy(bytes(token)).into_owned();
        let entry = |token, logprob: f32| json!({ "token": text(token), "logprob": logprob, "bytes": bytes(token) });
        let each =
            |write: &mut dyn FnMut(&Piece) -> Value| pieces.iter().map(write).collect::<Value>();
        match self.wishes.endpoint {
            Endpoint::Chat => json!({ "content": each(&mut |piece| {
                let mut chosen = entry(piece.token, piece.logprob);
                chosen["top_logprobs"] = piece.top_logprobs.iter().map(|top| entry(top.token, top.logprob)).collect();
                chosen
            }) }),
            Endpoint::Completions => json!({
                "tokens": each(&mut |piece| text(piece.token).into()),
                "token_logprobs": each(&mut |piece| piece.logprob.into()),
                "top_logprobs": each(&mut |piece| piece.top_logprobs.iter().map(|top| (text(top.token), top.logprob)).collect()),
                "text_offset": each(&mut |piece| {
                    let start = offset;
                    offset += piece.text.chars().count();
                    start.into()
                }),
            }),
        }
    }
}

impl Choice {
    fn message(&mut self, message: Message, is_delta: bool) -> Value {
        let mut fields = Map::new();
        if !std::mem::replace(&mut self.has_begun, true) {
            fields.insert("role".into(), "assistant".into());
            fields.insert(
                "content".into(),
                (is_delta || message.tool_calls.is_empty())
                    .then_some("")
                    .into(),
            );
        }
        for (key, text) in [
            ("content", message.content),
            ("reasoning_content", message.reasoning),
        ] {
            fields.extend((!text.is_empty()).then(|| (key.into(), text.into())));
        }
        let mut calls = Vec::new();
        for call in message.tool_calls {
            let function =
                json!({ "name": call.name, "arguments": Value::from(call.arguments).to_string() });
            let mut call = json!({ "id": call.id, "type": "function", "function": function });
            if is_delta {
                call["index"] = self.calls_written.into();
            }
            self.calls_written += 1;
            calls.push(call);
        }
        fields.extend((!calls.is_empty()).then(|| ("tool_calls".into(), calls.into())));
        fields.into()
    }
}
