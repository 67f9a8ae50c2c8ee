//! Between the messages of `actorlm.v1` and the library's types.

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::serve::ApiError;
use crate::serve::proto::actorlm::content_part::Content;
use crate::serve::proto::actorlm::done::FinishReason as Finish;
use crate::serve::proto::actorlm::output::Payload;
use crate::serve::proto::actorlm::sampling::Format;
use crate::serve::proto::actorlm::{self as proto};
use crate::serve::relay::Update;
use crate::{
    ContentPart, FinishReason, Image, Input, Logprob, Message, Sampling, SessionInfo,
    SessionOptions, Tool, ToolCall, ToolChoice,
};

fn parse<T: DeserializeOwned>(field: &str, json: &str) -> Result<T, ApiError> {
    serde_json::from_str(json).map_err(|cause| {
        ApiError::invalid(format!(
            "{field} is not the JSON that it should be: {cause}"
        ))
    })
}

/// Reads an enum by its variant's name.
pub(super) fn named<T: DeserializeOwned>(field: &str, name: &str) -> Result<T, ApiError> {
    serde_json::from_value(name.into())
        .map_err(|cause| ApiError::invalid(format!("{field}: {cause}")))
}

/// Copies the fields of the same names.
pub(super) fn mirror<T: DeserializeOwned>(value: impl Serialize) -> T {
    serde_json::to_value(value)
        .and_then(serde_json::from_value)
        .expect("the message mirrors the type")
}

pub(super) fn session_info(info: SessionInfo) -> proto::SessionInfo {
    proto::SessionInfo {
        idle_seconds: info.idle.as_secs_f64(),
        ..mirror(info)
    }
}

pub(super) fn read_tool(tool: proto::Tool) -> Result<Tool, ApiError> {
    let parameters = parse(
        "parameters_json",
        tool.parameters_json.as_deref().unwrap_or("null"),
    )?;
    Ok(Tool::new(tool.name, tool.description, parameters).strict(tool.strict))
}

pub(super) fn write_tool(tool: Tool) -> proto::Tool {
    proto::Tool {
        name: tool.name,
        description: tool.description,
        parameters_json: (!tool.parameters.is_null()).then(|| tool.parameters.to_string()),
        strict: tool.strict,
    }
}

pub(super) fn write_logprobs(logprobs: &[Logprob]) -> Vec<proto::Logprob> {
    let write = |top: &Logprob| proto::Logprob {
        token_id: top.token,
        logprob: top.logprob,
    };
    logprobs.iter().map(write).collect()
}

pub(super) fn options(request: proto::CreateRequest) -> Result<SessionOptions, ApiError> {
    let mut options = request
        .system
        .into_iter()
        .fold(SessionOptions::default(), SessionOptions::system);
    for tool in request.tools {
        options = options.tool(read_tool(tool)?);
    }
    let arguments: Map<String, Value> = parse(
        "template_arguments_json",
        request.template_arguments_json.as_deref().unwrap_or("{}"),
    )?;
    Ok(arguments
        .into_iter()
        .fold(options, |options, (name, value)| {
            options.template_argument(name, value)
        }))
}

pub(super) fn input(input: Option<proto::Input>) -> Result<Input, ApiError> {
    match input.unwrap_or_default() {
        proto::Input { text, token_ids } if text.is_empty() => Ok(token_ids.into()),
        proto::Input { text, token_ids } if token_ids.is_empty() => Ok(text.into()),
        _ => Err(ApiError::invalid("give text or token_ids, not both")),
    }
}

impl TryFrom<proto::Sampling> for Sampling {
    type Error = crate::Error;

    fn try_from(given: proto::Sampling) -> Result<Self, crate::Error> {
        let mut sampling = Self::greedy()
            .ignore_eos(given.ignore_eos)
            .top_logprobs(given.top_logprobs as usize);
        // Each field has the name of the method that sets it.
        macro_rules! set {
            ($($name:ident),+) => { $(sampling = given.$name.into_iter().fold(sampling, Self::$name);)+ };
        }
        set!(
            seed,
            temperature,
            top_p,
            top_k,
            min_p,
            repetition_penalty,
            presence_penalty,
            frequency_penalty,
            stop,
            parallel_tool_calls
        );
        sampling = given
            .max_tokens
            .into_iter()
            .fold(sampling, |sampling, count| {
                sampling.max_tokens(count as usize)
            });
        sampling = given
            .logit_bias
            .into_iter()
            .fold(sampling, |sampling, (token, bias)| {
                sampling.logit_bias(token, bias)
            });
        sampling = sampling.tool_choice(match given.tool_choice.as_deref() {
            None | Some("auto") => ToolChoice::Auto,
            Some("none") => ToolChoice::None,
            Some("required") => ToolChoice::Required,
            Some(name) => ToolChoice::Named(name.into()),
        });
        Ok(match given.format {
            Some(Format::JsonSchema(schema)) => {
                let schema = serde_json::from_str(&schema).map_err(|cause| {
                    crate::Error::Constraint(format!("json_schema is not JSON: {cause}"))
                })?;
                sampling.json_schema(schema)
            }
            Some(Format::Regex(pattern)) => sampling.regex(pattern),
            None => sampling,
        })
    }
}

pub(super) fn read_message(given: proto::ChatMessage) -> Result<Message, ApiError> {
    let call = |call: proto::ToolCall| {
        Ok(ToolCall::new(
            call.id,
            call.name,
            parse("arguments_json", &call.arguments_json)?,
        ))
    };
    Ok(Message {
        reasoning: given.reasoning,
        tool_calls: given
            .tool_calls
            .into_iter()
            .map(call)
            .collect::<Result<_, ApiError>>()?,
        tool_call_id: given.tool_call_id,
        ..Message::new(named("role", &given.role)?, given.content)
    })
}

pub(super) fn read_content_message(given: proto::ContentMessage) -> Result<Message, ApiError> {
    let proto::ContentMessage {
        role,
        content,
        reasoning,
        tool_calls,
        tool_call_id,
        parts: given_parts,
    } = given;
    let rest = read_message(proto::ChatMessage {
        role,
        content: String::new(),
        reasoning,
        tool_calls,
        tool_call_id,
    })?;
    let mut parts = Vec::new();
    for part in given_parts {
        parts.push(
            match part.content.ok_or_else(|| {
                ApiError::invalid("a content part has neither a text nor an image")
            })? {
                Content::Text(text) => text.into(),
                Content::Image(file) => Image::new(file)?.into(),
            },
        );
    }
    parts.extend((!content.is_empty()).then_some(ContentPart::Text(content)));
    Ok(Message {
        reasoning: rest.reasoning,
        tool_calls: rest.tool_calls,
        tool_call_id: rest.tool_call_id,
        ..Message::from_content(rest.role, parts)
    })
}

pub(super) fn write_content_message(message: Message) -> proto::ContentMessage {
    let write = |part| proto::ContentPart {
        content: Some(match part {
            ContentPart::Text(text) => Content::Text(text),
            ContentPart::Image(image) => Content::Image(image.bytes().into()),
        }),
    };
    let (content, parts) = match message.images.is_empty() {
        true => (message.content, Vec::new()),
        false => (
            String::new(),
            message.content_parts().into_iter().map(write).collect(),
        ),
    };
    proto::ContentMessage {
        role: mirror(message.role),
        content,
        reasoning: message.reasoning,
        tool_calls: write_calls(message.tool_calls),
        tool_call_id: message.tool_call_id,
        parts,
    }
}

fn write_calls(calls: Vec<ToolCall>) -> Vec<proto::ToolCall> {
    let write = |call: ToolCall| proto::ToolCall {
        id: call.id,
        name: call.name,
        arguments_json: Value::from(call.arguments).to_string(),
    };
    calls.into_iter().map(write).collect()
}

pub(super) fn write_message(message: Message) -> proto::ChatMessage {
    proto::ChatMessage {
        role: mirror(message.role),
        content: message.content,
        reasoning: message.reasoning,
        tool_calls: write_calls(message.tool_calls),
        tool_call_id: message.tool_call_id,
    }
}

pub(super) fn output(update: Update) -> Result<proto::Output, ApiError> {
    let payload = match update {
        Update::Piece(piece) => Payload::Piece(proto::Piece {
            token_id: piece.token,
            text: piece.text,
            reasoning: piece.reasoning,
            tool_calls: write_calls(piece.tool_calls),
            logprob: piece.logprob,
            top_logprobs: write_logprobs(&piece.top_logprobs),
            logits_digest: piece.logits_digest,
        }),
        Update::Done(summary) => Payload::Done(proto::Done {
            finish_reason: i32::from(match summary.finish_reason {
                FinishReason::EndOfSequence => Finish::EndOfSequence,
                FinishReason::StopString => Finish::StopString,
                FinishReason::Length => Finish::Length,
                _ => Finish::Cancelled,
            }),
            prompt_tokens: summary.prompt_tokens as u64,
            cached_tokens: summary.cached_tokens as u64,
            generated_tokens: summary.generated_tokens as u64,
        }),
        Update::Failed(error) => return Err(error),
    };
    Ok(proto::Output {
        payload: Some(payload),
    })
}
