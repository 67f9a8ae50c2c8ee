//! A message as clients write it. This is also the serde form of [`Message`].

use serde::de::IntoDeserializer;
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::{Map, Value, json};

use super::content::{content_parts, data_url};
use super::mending::mend;
use crate::chat::json::{JsonSize, MAX_JSON_DEPTH};
use crate::{ContentPart, Message, Role, ToolCall};

#[derive(Serialize, Deserialize)]
#[serde(expecting = "an object with a role and a content")]
pub(crate) struct WireMessage {
    #[serde(deserialize_with = "role_or_function")]
    role: Role,
    /// `None` if the key is missing, which unlike null is more likely a misspelling than an empty text.
    #[serde(default, deserialize_with = "present")]
    content: Option<Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    reasoning_content: Option<String>,
    #[serde(skip_serializing)]
    reasoning: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    tool_calls: Option<Vec<WireToolCall>>,
    /// The older form of one call.
    #[serde(skip_serializing)]
    function_call: Option<WireFunctionCall>,
    #[serde(skip_serializing_if = "Option::is_none")]
    tool_call_id: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    name: Option<String>,
}

#[derive(Serialize, Deserialize)]
#[serde(expecting = "an object with a function")]
struct WireToolCall {
    id: Option<String>,
    r#type: Option<String>,
    function: WireFunctionCall,
}

#[derive(Serialize, Deserialize)]
#[serde(expecting = "an object with a name and arguments")]
struct WireFunctionCall {
    name: String,
    #[serde(default)]
    arguments: Value,
}

/// In the older form of calls, a result has the role `function`.
fn role_or_function<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Role, D::Error> {
    match String::deserialize(deserializer)?.as_str() {
        "function" => Ok(Role::Tool),
        other => Role::deserialize(other.into_deserializer()),
    }
}

fn present<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Value>, D::Error> {
    Value::deserialize(deserializer).map(Some)
}

/// A history is what happened, so a call with faulty arguments is taken too, with them under this key.
const FAULTY_ARGUMENTS_KEY: &str = "arguments";

/// The JSON in a call's `arguments`, or else that text itself.
fn parse_arguments(text: String) -> Value {
    match serde_json::from_slice(&mend(&text)) {
        Ok(value) if JsonSize::of(&value).depth < MAX_JSON_DEPTH => value,
        _ if text.trim().is_empty() => Value::Null,
        _ => text.into(),
    }
}

/// A call's arguments, from JSON or from a string that holds it.
pub(super) fn arguments_of(given: Value) -> Map<String, Value> {
    let arguments = match given {
        Value::String(text) => parse_arguments(text),
        parsed => parsed,
    };
    match arguments {
        Value::Object(arguments) => arguments,
        Value::Null => Map::new(),
        Value::Array(items) if items.is_empty() => Map::new(),
        faulty => Map::from_iter([(FAULTY_ARGUMENTS_KEY.into(), faulty)]),
    }
}

impl From<WireToolCall> for ToolCall {
    fn from(WireToolCall { id, function, .. }: WireToolCall) -> Self {
        Self::new(
            id.unwrap_or_default(),
            function.name,
            arguments_of(function.arguments),
        )
    }
}

impl TryFrom<WireMessage> for Message {
    type Error = String;

    fn try_from(wire: WireMessage) -> Result<Self, String> {
        if wire.content.is_none() && matches!(wire.role, Role::System | Role::User) {
            return Err("a system or user message has no content".into());
        }
        let message = match wire.content.unwrap_or_default() {
            Value::String(text) => Self::new(wire.role, text),
            other => Self::from_content(wire.role, content_parts(&other)?),
        };
        let older_call = wire.function_call.map(|function| WireToolCall {
            id: None,
            r#type: None,
            function,
        });
        Ok(Self {
            reasoning: wire
                .reasoning_content
                .or(wire.reasoning)
                .unwrap_or_default(),
            tool_calls: wire
                .tool_calls
                .into_iter()
                .flatten()
                .chain(older_call)
                .map(ToolCall::from)
                .collect(),
            tool_call_id: wire.tool_call_id,
            name: wire.name,
            ..message
        })
    }
}

impl From<Message> for WireMessage {
    fn from(message: Message) -> Self {
        let write = |part: &ContentPart| match part {
            ContentPart::Text(text) => json!({ "type": "text", "text": text }),
            ContentPart::Image(image) => {
                json!({ "type": "image_url", "image_url": { "url": data_url(image) } })
            }
        };
        let content = match &message.content_parts()[..] {
            [ContentPart::Text(whole)] => json!(whole),
            parts => parts.iter().map(write).collect(),
        };
        let call = |call: ToolCall| WireToolCall {
            id: Some(call.id),
            r#type: Some("function".into()),
            function: WireFunctionCall {
                name: call.name,
                arguments: call.arguments.into(),
            },
        };
        let calls: Vec<_> = message.tool_calls.into_iter().map(call).collect();
        Self {
            role: message.role,
            content: Some(content),
            reasoning_content: Some(message.reasoning).filter(|text| !text.is_empty()),
            reasoning: None,
            function_call: None,
            tool_calls: Some(calls).filter(|calls| !calls.is_empty()),
            tool_call_id: message.tool_call_id,
            name: message.name,
        }
    }
}
