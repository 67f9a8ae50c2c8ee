//! A conversation as the variables of a chat template, in the form that transformers gives them.

use std::sync::Arc;

use minijinja::Value;
use minijinja::value::{Enumerator, Object};
use serde_json::json;

use super::plain_history;
use super::special_tokens::SpecialTokens;
use crate::chat::conversation::Conversation;
use crate::chat::counted::Counted;
use crate::{Message, Role, Tool};

/// A message without tool calls, which the template reads in place. Every turn renders every
/// message, so this spares most of them a conversion. It has the keys of [`message_json`].
#[derive(Debug)]
struct MessageView(Counted<Message>);

impl Object for MessageView {
    fn get_value(self: &Arc<Self>, key: &Value) -> Option<Value> {
        let message = &self.0;
        let text = match key.as_str()? {
            "role" => role_name(message.role),
            "content" => &message.content,
            "reasoning_content" if !message.reasoning.is_empty() => &message.reasoning,
            "tool_call_id" => message.tool_call_id.as_ref()?,
            _ => return None,
        };
        Some(text.into())
    }

    fn enumerate(self: &Arc<Self>) -> Enumerator {
        let keys = ["role", "content", "reasoning_content", "tool_call_id"].map(Value::from);
        let present = keys.into_iter().filter(|key| self.get_value(key).is_some());
        Enumerator::Values(present.collect())
    }
}

/// The template's arguments, `messages` and any `tools`, with the special tokens in them tagged.
pub(super) fn variables(
    conversation: &Conversation,
    has_native_tools: bool,
    special_tokens: &SpecialTokens,
) -> Value {
    let message_value = |message: &Counted<Message>| {
        let mut strings = [&message.content, &message.reasoning]
            .into_iter()
            .chain(&message.tool_call_id);
        if message.tool_calls.is_empty() && !strings.any(|text| special_tokens.needs_tags(text)) {
            Value::from_object(MessageView(message.clone()))
        } else {
            tagged_value(message_json(message), special_tokens)
        }
    };
    let mut arguments = json!(*conversation.template_arguments);
    special_tokens.tag(&mut arguments);
    let arguments = arguments.as_object().into_iter().flatten();
    let mut variables = Vec::from_iter(
        arguments.map(|(name, value)| (name.as_str(), Value::from_serialize(value))),
    );
    let messages: Value = if !has_native_tools {
        let messages =
            plain_history::without_tool_roles(&conversation.messages, &conversation.tools);
        messages.iter().map(message_value).collect()
    } else {
        if !conversation.tools.is_empty() {
            let tools = conversation.tools.iter().map(tool_json).collect();
            variables.push(("tools", tagged_value(tools, special_tokens)));
        }
        conversation.messages.iter().map(message_value).collect()
    };
    variables.push(("messages", messages));
    variables.push(("add_generation_prompt", true.into()));
    // Of two with the same name, the later stays.
    Value::from_iter(variables)
}

fn role_name(role: Role) -> &'static str {
    match role {
        Role::System => "system",
        Role::User => "user",
        Role::Assistant => "assistant",
        Role::Tool => "tool",
    }
}

/// Unlike on the wire, a call's arguments are an object and not a string.
fn message_json(message: &Message) -> serde_json::Value {
    let mut fields = json!({ "role": role_name(message.role), "content": message.content });
    if !message.reasoning.is_empty() {
        fields["reasoning_content"] = json!(message.reasoning);
    }
    if !message.tool_calls.is_empty() {
        let calls = message.tool_calls.iter().map(|call| {
            let function = json!({ "name": call.name, "arguments": call.arguments });
            json!({ "id": call.id, "type": "function", "function": function })
        });
        fields["tool_calls"] = calls.collect();
    }
    if let Some(id) = &message.tool_call_id {
        fields["tool_call_id"] = json!(id);
    }
    fields
}

fn tool_json(tool: &Tool) -> serde_json::Value {
    let mut function = json!({ "name": tool.name, "description": tool.description, "parameters": tool.parameters });
    if tool.strict {
        function["strict"] = true.into();
    }
    json!({ "type": "function", "function": function })
}

fn tagged_value(mut value: serde_json::Value, special_tokens: &SpecialTokens) -> Value {
    special_tokens.tag(&mut value);
    Value::from_serialize(value)
}
