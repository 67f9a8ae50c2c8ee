//! Writes replies as OpenAI's objects, whole or in chunks.

use std::collections::HashMap;
use std::sync::Arc;

use axum::response::sse::Event;
use serde::Serialize;
use serde_json::{Map, Value, json};

use super::logprobs::{Logprobs, PromptLogprobs};
use super::request::{Endpoint, ResponseOptions};
use crate::serve::http::run::{BYTES_PER_LOGPROB, Job, PromptReport, ResponseWriter};
use crate::serve::relay::{Summary, Update};
use crate::serve::{ApiError, Caller, random_id};
use crate::{FinishReason, Message, Piece, Runtime, ToolCallDelta};

#[derive(Serialize)]
struct Envelope<'a> {
    id: &'a str,
    object: &'static str,
    created: i64,
    model: &'a str,
    choices: Vec<WrittenChoice>,
    usage: Value,
    system_fingerprint: &'a str,
    /// In chat, vLLM has these here and not in the choices.
    #[serde(flatten)]
    prompt: PromptFields,
}

#[derive(Default, Serialize)]
struct PromptFields {
    #[serde(skip_serializing_if = "Option::is_none")]
    prompt_token_ids: Option<Vec<u32>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    prompt_logprobs: Option<PromptLogprobs>,
}

#[derive(Serialize)]
struct WrittenChoice {
    index: usize,
    #[serde(flatten)]
    body: Body,
    logprobs: Option<Logprobs>,
    finish_reason: Option<&'static str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    token_ids: Option<Vec<u32>>,
    #[serde(flatten)]
    prompt: PromptFields,
}

#[derive(Serialize)]
#[serde(rename_all = "lowercase")]
enum Body {
    Text(String),
    Delta(Value),
    Message(Value),
}

pub(super) struct OpenAiWriter {
    caller: Arc<Caller>,
    options: ResponseOptions,
    id: String,
    created: i64,
    n: usize,
    choices: Vec<Choice>,
    prompts: Vec<Arc<PromptReport>>,
    fingerprint: String,
}

#[derive(Default)]
struct Choice {
    /// The pieces that have not been written yet.
    pieces: Vec<Piece>,
    has_begun: bool,
    has_prompt: bool,
    calls_begun: usize,
    has_whole_call: bool,
    chars_written: usize,
    summary: Option<Summary>,
}

impl ResponseWriter for OpenAiWriter {
    fn is_streamed(&self) -> bool {
        self.options.stream
    }

    fn begin(&mut self, prompts: Vec<PromptReport>) {
        self.prompts = prompts.into_iter().map(Arc::new).collect();
    }

    fn bytes_for(&self, update: &Update) -> usize {
        let Update::Piece(piece) = update else {
            return 0;
        };
        let logprobs = usize::from(self.options.logprobs.is_some()) + piece.top_logprobs.len();
        let calls = piece
            .tool_call_deltas
            .iter()
            .map(|delta| size_of::<ToolCallDelta>() + delta.id.len() + delta.arguments.len());
        size_of::<Piece>()
            + 3 * (piece.text.len() + piece.reasoning.len() + calls.sum::<usize>())
            + BYTES_PER_LOGPROB * logprobs
    }

    async fn gather(&mut self, index: usize, update: Update) -> Result<(), ApiError> {
        match update {
            Update::Piece(piece) => self.choices[index].pieces.push(piece),
            Update::Done(summary) => {
                self.choices[index].summary = Some(summary.unless_cancelled()?)
            }
            Update::Failed(error) => return Err(error),
        }
        Ok(())
    }

    fn into_json(mut self) -> String {
        let choices = (0..self.choices.len())
            .map(|index| self.choice(index))
            .collect();
        self.envelope(choices, self.usage())
    }

    async fn events(&mut self, index: usize, update: Update) -> Result<Vec<Event>, ApiError> {
        self.gather(index, update).await?;
        let choice = self.choice(index);
        let mut chunks = vec![self.envelope(vec![choice], Value::Null)];
        if self.options.include_usage && self.choices.iter().all(|choice| choice.summary.is_some())
        {
            chunks.push(self.envelope(Vec::new(), self.usage()));
        }
        Ok(chunks
            .into_iter()
            .map(|chunk| Event::default().data(chunk))
            .collect())
    }

    async fn closing_events(&mut self, error: Option<ApiError>) -> Vec<Event> {
        let error = error.map(|error| super::error_body(&error).to_string());
        let data = error.into_iter().chain(["[DONE]".into()]);
        data.map(|data| Event::default().data(data)).collect()
    }
}

impl OpenAiWriter {
    pub async fn new(
        caller: Arc<Caller>,
        job: &Job,
        options: ResponseOptions,
    ) -> Result<Self, ApiError> {
        if options.logprobs.is_some() || options.echo || options.prompt_logprobs.is_some() {
            let runtime = caller.runtime.clone();
            let build_table = || crate::runtime::blocking(move || runtime.token_bytes(0).map(drop));
            caller
                .server
                .token_table
                .get_or_try_init(build_table)
                .await?;
        }
        let prefix = if options.endpoint == Endpoint::Chat {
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
            prompts: Vec::new(),
            fingerprint: caller.runtime.system_fingerprint(),
            options,
            caller,
        })
    }

    fn envelope(&self, mut choices: Vec<WrittenChoice>, usage: Value) -> String {
        let mut prompt = PromptFields::default();
        if self.options.endpoint == Endpoint::Chat
            && let Some(first) = choices.first_mut()
        {
            prompt = std::mem::take(&mut first.prompt);
        }
        let object = match (self.options.endpoint, self.options.stream) {
            (Endpoint::Chat, true) => "chat.completion.chunk",
            (Endpoint::Chat, false) => "chat.completion",
            (Endpoint::Completions, _) => "text_completion",
        };
        let envelope = Envelope {
            id: &self.id,
            object,
            created: self.created,
            model: &self.caller.server.settings.model_name,
            choices,
            usage,
            system_fingerprint: &self.fingerprint,
            prompt,
        };
        serde_json::to_string(&envelope).expect("its keys are strings")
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
        let prompt = sum(self.n, |summary| summary.prompt_tokens);
        let completion = sum(1, |summary| summary.generated_tokens);
        json!({
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": { "cached_tokens": sum(self.n, |summary| summary.cached_tokens) },
        })
    }

    /// What a choice has gained since it was last written.
    fn choice(&mut self, index: usize) -> WrittenChoice {
        let choice = &mut self.choices[index];
        let pieces = std::mem::take(&mut choice.pieces);
        let mut message = Message::assistant("");
        for piece in &pieces {
            message.push(piece);
        }
        choice.has_whole_call |= !message.tool_calls.is_empty();
        let deltas = pieces.iter().flat_map(|piece| &piece.tool_call_deltas);
        let calls = match self.options.stream {
            true => deltas.map(|delta| choice.call_delta(delta)).collect(),
            false => whole_calls(deltas, &message),
        };
        let runtime = &self.caller.runtime;
        let token_ids = self
            .options
            .return_token_ids
            .then(|| pieces.iter().map(|piece| piece.token).collect());
        // What concerns the prompt is written once, with a choice's first chunk.
        let report = Some(&self.prompts[index / self.n])
            .filter(|_| !std::mem::replace(&mut choice.has_prompt, true));
        let mut prompt = PromptFields::default();
        if let Some(report) =
            report.filter(|_| index == 0 || self.options.endpoint == Endpoint::Completions)
        {
            prompt.prompt_token_ids = self.options.return_token_ids.then(|| report.tokens.clone());
            prompt.prompt_logprobs = self.options.prompt_logprobs.map(|top| PromptLogprobs {
                runtime: runtime.clone(),
                prompt: report.clone(),
                top,
            });
        }
        let echoed = report.filter(|_| self.options.echo);
        let echo = echoed.map_or(String::new(), |report| spell(runtime, &report.tokens));
        choice.chars_written += echo.chars().count();
        let has_positions = !pieces.is_empty() || echoed.is_some();
        let logprobs = self
            .options
            .logprobs
            .filter(|_| has_positions)
            .map(|top| Logprobs {
                runtime: runtime.clone(),
                echoed: echoed.map(|report| (report.clone(), top)),
                endpoint: self.options.endpoint,
                pieces,
                text_offset: choice.chars_written,
            });
        choice.chars_written += message.content.chars().count();
        let body = match (self.options.endpoint, self.options.stream) {
            (Endpoint::Completions, _) => Body::Text(echo + &message.content),
            (Endpoint::Chat, true) => Body::Delta(choice.message(message, calls, self.options)),
            (Endpoint::Chat, false) => Body::Message(choice.message(message, calls, self.options)),
        };
        let finish_reason = choice.summary.map(|summary| match summary.finish_reason {
            FinishReason::Length => "length",
            _ if choice.has_whole_call && self.options.has_functions => "function_call",
            _ if choice.has_whole_call => "tool_calls",
            _ => "stop",
        });
        WrittenChoice {
            index,
            body,
            logprobs,
            finish_reason,
            token_ids,
            prompt,
        }
    }
}

/// The text of a prompt as the model reads it, with its special tokens.
fn spell(runtime: &Runtime, tokens: &[u32]) -> String {
    let bytes = tokens
        .iter()
        .flat_map(|&token| runtime.token_bytes(token).unwrap_or_default());
    String::from_utf8_lossy(&Vec::from_iter(bytes.copied())).into()
}

/// The calls of `message`, with their arguments spelled as a stream would give them.
fn whole_calls<'a>(
    deltas: impl Iterator<Item = &'a ToolCallDelta>,
    message: &Message,
) -> Vec<Value> {
    let mut arguments = HashMap::<&str, String>::new();
    for delta in deltas {
        *arguments.entry(&delta.id).or_default() += &delta.arguments;
    }
    let calls = message.tool_calls.iter().map(|call| {
        let function =
            json!({ "name": call.name, "arguments": arguments.remove(call.id.as_str()) });
        json!({ "id": call.id, "type": "function", "function": function })
    });
    calls.collect()
}

impl Choice {
    fn call_delta(&mut self, delta: &ToolCallDelta) -> Value {
        let mut call = json!({ "function": { "arguments": delta.arguments } });
        if let Some(name) = &delta.name {
            self.calls_begun += 1;
            call["id"] = json!(delta.id);
            call["type"] = "function".into();
            call["function"]["name"] = json!(name);
        }
        call["index"] = (self.calls_begun - 1).into();
        call
    }

    fn message(
        &mut self,
        message: Message,
        mut calls: Vec<Value>,
        options: ResponseOptions,
    ) -> Value {
        let mut fields = Map::new();
        if !self.has_begun {
            self.has_begun = true;
            fields.insert("role".into(), "assistant".into());
            fields.insert(
                "content".into(),
                (options.stream || message.tool_calls.is_empty())
                    .then_some("")
                    .into(),
            );
        }
        for (key, text) in [
            ("content", message.content),
            ("reasoning_content", message.reasoning),
        ] {
            if !text.is_empty() {
                fields.insert(key.into(), text.into());
            }
        }
        if options.has_functions && !calls.is_empty() {
            fields.insert("function_call".into(), calls[0]["function"].take());
        } else if !calls.is_empty() {
            fields.insert("tool_calls".into(), calls.into());
        }
        fields.into()
    }
}
