//! A message as clients write it. This is also the serde form of [`Message`].

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::{Message, Role, ToolCall};

#[derive(Serialize, Deserialize)]
#[serde(expecting = "an object with a role and a content")]
pub(crate) struct WireMessage {
    role: Role,
    #[serde(default)]
    content: Value,
    #[serde(skip_serializing_if = "Option::is_none")]
    reasoning_content: Option<String>,
    #[serde(skip_serializing)]
    reasoning: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    tool_calls: Option<Vec<WireToolCall>>,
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

fn text_of(part: &Value) -> Result<&str, String> {
    part["text"].as_str().ok_or_else(|| {
        format!(
            "a content part of type {} has no text, and only text is supported",
            part["type"]
        )
    })
}

impl TryFrom<WireToolCall> for ToolCall {
    type Error = String;

    fn try_from(WireToolCall { id, function, .. }: WireToolCall) -> Result<Self, String> {
        let arguments = match function.arguments {
            Value::String(text) if !text.trim().is_empty() => serde_json::from_str(&text)
                .map_err(|cause| format!("the arguments of a tool call are not JSON: {cause}"))?,
            Value::String(_) | Value::Null => Value::Object(Default::default()),
            arguments => arguments,
        };
        match arguments {
            Value::Object(arguments) => {
                Ok(Self::new(id.unwrap_or_default(), function.name, arguments))
            }
            _ => Err("the arguments of a tool call must be a JSON object".into()),
        }
    }
}

impl TryFrom<WireMessage> for Message {
    type Error = String;

    fn try_from(wire: WireMessage) -> Result<Self, String> {
        let message = match wire.content {
            Value::String(text) => Self::new(wire.role, text),
            Value::Array(parts) => Self::from_parts(
                wire.role,
                &parts.iter().map(text_of).collect::<Result<Vec<_>, _>>()?,
            ),
            Value::Null if wire.role == Role::Assistant => Self::new(wire.role, ""),
            _ => return Err("a message's content must be a string or a list of text parts".into()),
        };
        Ok(Self {
            reasoning: wire
                .reasoning_content
                .or(wire.reasoning)
                .unwrap_or_default(),
            tool_calls: wire
                .tool_calls
                .into_iter()
                .flatten()
                .map(ToolCall::try_from)
                .collect::<Result<_, _>>()?,
            tool_call_id: wire.tool_call_id,
            name: wire.name,
            ..message
        })
    }
}

impl From<Message> for WireMessage {
    fn from(message: Message) -> Self {
        let content = match &message.parts()[..] {
            [whole] => json!(whole),
            parts => parts
                .iter()
                .map(|text| json!({ "type": "text", "text": text }))
                .collect(),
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
            content,
            reasoning_content: Some(message.reasoning).filter(|text| !text.is_empty()),
            reasoning: None,
            tool_calls: Some(calls).filter(|calls| !calls.is_empty()),
            tool_call_id: message.tool_call_id,
            name: message.name,
        }
    }
}
