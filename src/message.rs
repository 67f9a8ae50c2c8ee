//! Chat messages, and their JSON: OpenAI's form is read, and the form that chat templates take is written.

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::{Piece, ToolCall};

/// Who a message is from.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Role {
    /// Standing instructions.
    #[serde(alias = "developer")]
    System,
    /// The person or program that the model talks to.
    User,
    /// The model.
    Assistant,
    /// A tool that the model has called.
    Tool,
}

/// One message. Its strings are always plain text, even where they spell a special token.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "Json", into = "Json")]
#[non_exhaustive]
pub struct Message {
    /// Who it is from.
    pub role: Role,
    /// What it says.
    pub content: String,
    /// What the model thought before it answered.
    pub reasoning: String,
    /// The tools that the model calls.
    pub tool_calls: Vec<ToolCall>,
    /// The call that a tool answers.
    pub tool_call_id: Option<String>,
}

impl Message {
    /// A message with only a content.
    pub fn new(role: Role, content: impl Into<String>) -> Self {
        Self {
            role,
            content: content.into(),
            reasoning: String::new(),
            tool_calls: Vec::new(),
            tool_call_id: None,
        }
    }

    /// A message of standing instructions.
    pub fn system(content: impl Into<String>) -> Self {
        Self::new(Role::System, content)
    }

    /// A message to the model.
    pub fn user(content: impl Into<String>) -> Self {
        Self::new(Role::User, content)
    }

    /// A message from the model.
    pub fn assistant(content: impl Into<String>) -> Self {
        Self::new(Role::Assistant, content)
    }

    /// What came of `call`.
    pub fn tool_result(call: &ToolCall, content: impl Into<String>) -> Self {
        Self {
            tool_call_id: Some(call.id.clone()),
            ..Self::new(Role::Tool, content)
        }
    }

    /// Adds a piece of the model's reply.
    pub fn push(&mut self, piece: &Piece) {
        self.content.push_str(&piece.text);
        self.reasoning.push_str(&piece.reasoning);
        self.tool_calls.extend_from_slice(&piece.tool_calls);
    }

    /// A tool may well have nothing to say.
    pub(crate) fn is_blank(&self) -> bool {
        self.role != Role::Tool && self.content.trim().is_empty() && self.tool_calls.is_empty()
    }
}

#[derive(Serialize, Deserialize)]
#[serde(expecting = "an object with a role and a content")]
struct Json {
    role: Role,
    #[serde(default)]
    content: Value,
    #[serde(skip_serializing_if = "Option::is_none")]
    reasoning_content: Option<String>,
    #[serde(skip_serializing)]
    reasoning: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    tool_calls: Option<Vec<CallJson>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    tool_call_id: Option<String>,
}

#[derive(Serialize, Deserialize)]
#[serde(expecting = "an object with a function")]
struct CallJson {
    id: Option<String>,
    r#type: Option<String>,
    function: FunctionJson,
}

#[derive(Serialize, Deserialize)]
#[serde(expecting = "an object with a name and arguments")]
struct FunctionJson {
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

impl TryFrom<CallJson> for ToolCall {
    type Error = String;

    fn try_from(CallJson { id, function, .. }: CallJson) -> Result<Self, String> {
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

impl TryFrom<Json> for Message {
    type Error = String;

    fn try_from(json: Json) -> Result<Self, String> {
        let content = match json.content {
            Value::String(text) => text,
            Value::Array(parts) => parts
                .iter()
                .map(text_of)
                .collect::<Result<Vec<_>, _>>()?
                .join("\n"),
            Value::Null if json.role == Role::Assistant => String::new(),
            _ => return Err("a message's content must be a string or a list of text parts".into()),
        };
        Ok(Self {
            role: json.role,
            content,
            reasoning: json
                .reasoning_content
                .or(json.reasoning)
                .unwrap_or_default(),
            tool_calls: json
                .tool_calls
                .into_iter()
                .flatten()
                .map(ToolCall::try_from)
                .collect::<Result<_, _>>()?,
            tool_call_id: json.tool_call_id,
        })
    }
}

impl From<Message> for Json {
    fn from(message: Message) -> Self {
        let call = |call: ToolCall| CallJson {
            id: Some(call.id),
            r#type: Some("function".into()),
            function: FunctionJson {
                name: call.name,
                arguments: call.arguments.into(),
            },
        };
        let calls: Vec<_> = message.tool_calls.into_iter().map(call).collect();
        Self {
            role: message.role,
            content: message.content.into(),
            reasoning_content: Some(message.reasoning).filter(|text| !text.is_empty()),
            reasoning: None,
            tool_calls: Some(calls).filter(|calls| !calls.is_empty()),
            tool_call_id: message.tool_call_id,
        }
    }
}
