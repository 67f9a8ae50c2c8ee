//! The items of OpenAI's Responses API, and the messages that they make.

use serde_json::{Map, Value, json};

use super::content::{content_parts, data_url, text_parts};
use super::message::arguments_of;
use crate::chat::counted::Measured;
use crate::chat::json::JsonSize;
use crate::chat::tools::INPUT_KEY;
use crate::{ContentPart, Message, Role, ToolCall};

const MAX_ID_BYTES: usize = 256;

/// An item in the form in which it is stored and listed: with a type, an id, and for a message a list of parts.
#[derive(Debug, Clone)]
pub(crate) struct Item(pub Value);

/// The name under which the model knows a tool of a namespace.
pub(crate) fn qualified_name(namespace: Option<&str>, name: &str) -> String {
    match namespace {
        Some(namespace) => format!(
            "{}__{}",
            namespace.trim_end_matches('_'),
            name.trim_start_matches('_')
        ),
        None => name.into(),
    }
}

impl Item {
    /// Completes an item as a client wrote it. `unique` becomes its id if it has none.
    pub fn new(item: Value, unique: &str) -> Result<Self, String> {
        let Value::Object(mut fields) = item else {
            return Err("an item must be an object".into());
        };
        fields.retain(|_, value| !value.is_null());
        let usual_type = if fields.contains_key("role") {
            "message"
        } else {
            "item_reference"
        };
        let kind = fields.entry("type").or_insert(usual_type.into()).clone();
        let prefix = match kind.as_str().unwrap_or_default() {
            "message" => "msg",
            "reasoning" => "rs",
            "function_call" | "function_call_output" => "fc",
            "custom_tool_call" | "custom_tool_call_output" => "ctc",
            "compaction" => "cmp",
            "item_reference" if fields.contains_key("id") => "",
            "item_reference" => return Err("an item must have a role or a type".into()),
            _ => {
                return Err(format!(
                    "an item of the type {:.100} is not supported",
                    kind.to_string()
                ));
            }
        };
        let id = fields
            .entry("id")
            .or_insert_with(|| format!("{prefix}_{unique}").into());
        if id.as_str().is_none_or(|id| id.len() > MAX_ID_BYTES) {
            return Err(format!(
                "an item's id must be a string of up to {MAX_ID_BYTES} bytes"
            ));
        }
        fields.entry("status").or_insert("completed".into());
        let is_output = fields.get("role").is_some_and(|role| role == "assistant");
        if let Some(content) = fields
            .get_mut("content")
            .filter(|content| content.is_string())
        {
            *content = match is_output {
                true => {
                    json!([{ "type": "output_text", "text": content.take(), "annotations": [] }])
                }
                false => json!([{ "type": "input_text", "text": content.take() }]),
            };
        }
        let item = Self(fields.into());
        if item.referred_id().is_none() {
            item.message()?;
        }
        Ok(item)
    }

    pub fn id(&self) -> &str {
        self.0["id"].as_str().unwrap_or_default()
    }

    /// The id of the stored item that this one stands for.
    pub fn referred_id(&self) -> Option<&str> {
        (self.0["type"] == "item_reference").then(|| self.id())
    }

    fn string(&self, key: &str) -> Result<&str, String> {
        self.0[key].as_str().ok_or_else(|| {
            format!(
                "an item of the type {} needs a string in {key}",
                self.0["type"]
            )
        })
    }

    fn call(&self, arguments: Map<String, Value>) -> Result<Message, String> {
        let name = qualified_name(self.0["namespace"].as_str(), self.string("name")?);
        Ok(Message {
            tool_calls: vec![ToolCall::new(self.string("call_id")?, name, arguments)],
            ..Message::assistant("")
        })
    }

    /// The item as a message of its own.
    fn message(&self) -> Result<Message, String> {
        let item = &self.0;
        match item["type"].as_str().unwrap_or_default() {
            "message" => {
                let role = serde_json::from_value(item["role"].clone())
                    .ok()
                    .filter(|role| *role != Role::Tool);
                let role =
                    role.ok_or("a message's role must be user, assistant, system or developer")?;
                let content = item.get("content").ok_or("a message has no content")?;
                Ok(Message::from_content(role, content_parts(content)?))
            }
            "reasoning" => {
                let mut parts = text_parts(&item["content"])?;
                if parts.is_empty() {
                    parts = text_parts(&item["summary"])?;
                }
                Ok(Message {
                    reasoning: parts.join("\n"),
                    ..Message::assistant("")
                })
            }
            "function_call" => self.call(arguments_of(item["arguments"].clone())),
            "custom_tool_call" => self.call(Map::from_iter([(
                INPUT_KEY.into(),
                self.string("input")?.into(),
            )])),
            "compaction" => Ok(Message::summary(self.string("encrypted_content")?)),
            _ => Ok(Message {
                tool_call_id: Some(self.string("call_id")?.into()),
                ..Message::from_content(Role::Tool, content_parts(&item["output"])?)
            }),
        }
    }
}

fn content_of(message: &Message) -> Value {
    let write = |part: ContentPart| match part {
        ContentPart::Text(text) => json!({ "type": "input_text", "text": text }),
        ContentPart::Image(image) => {
            json!({ "type": "input_image", "image_url": data_url(&image), "detail": "auto" })
        }
    };
    match message.images.is_empty() {
        true => json!(message.content),
        false => message.content_parts().into_iter().map(write).collect(),
    }
}

/// The items that give this message again. A custom tool's call becomes that of a function, which the model reads the same.
pub(crate) fn items_of(message: &Message) -> Vec<Value> {
    if message.role == Role::Tool {
        return vec![
            json!({ "type": "function_call_output", "call_id": message.tool_call_id, "output": content_of(message) }),
        ];
    }
    let mut items = Vec::new();
    if !message.reasoning.is_empty() {
        items.push(json!({ "type": "reasoning", "summary": [], "content": [{ "type": "reasoning_text", "text": message.reasoning }] }));
    }
    if !message.content.is_empty() || !message.images.is_empty() {
        items.push(json!({ "role": message.role, "content": content_of(message) }));
    }
    let calls = message.tool_calls.iter().map(|call| {
        json!({ "type": "function_call", "call_id": call.id, "name": call.name, "arguments": json!(call.arguments).to_string() })
    });
    items.into_iter().chain(calls).collect()
}

/// Turns items into messages. The reasoning, the text and the calls of one reply are several items, and become one message.
#[derive(Default)]
pub(crate) struct Transcript {
    pub messages: Vec<Message>,
    pub size: JsonSize,
}

impl Transcript {
    pub fn push(&mut self, item: &Item) -> Result<(), String> {
        let message = item.message()?;
        self.size += message.measure();
        let is_of_reply =
            |message: &Message| message.role == Role::Assistant && message.images.is_empty();
        let last = self.messages.last_mut();
        let Some(reply) = last.filter(|last| is_of_reply(last) && is_of_reply(&message)) else {
            self.messages.push(message);
            return Ok(());
        };
        let has_only_reasoning = reply.content.is_empty() && reply.tool_calls.is_empty();
        if has_only_reasoning {
            let reasoning = std::mem::take(&mut reply.reasoning) + &message.reasoning;
            *reply = Message {
                reasoning,
                ..message
            };
        } else if !message.tool_calls.is_empty() || !reply.tool_calls.is_empty() {
            reply.content += &message.content;
            reply.reasoning += &message.reasoning;
            reply.tool_calls.extend(message.tool_calls);
        } else {
            self.messages.push(message);
        }
        Ok(())
    }
}
