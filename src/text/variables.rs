//! A conversation as the variables of a chat template.

use std::sync::Arc;

use minijinja::Value;
use minijinja::value::{Enumerator, Object};
use serde::Serialize;
use serde_json::json;

use super::dialect::{self, Calls};
use super::markers::Markers;
use crate::conversation::Conversation;
use crate::counted::Counted;
use crate::{Message, Role};

/// A message without tool calls, which the template reads in place. Every turn renders every
/// message, so this spares most of them a conversion. It has the keys of [`Message`]'s JSON.
#[derive(Debug)]
struct MessageView(Counted<Message>);

impl Object for MessageView {
    fn get_value(self: &Arc<Self>, key: &Value) -> Option<Value> {
        let message = &self.0;
        let text = match key.as_str()? {
            "role" => match message.role {
                Role::System => "system",
                Role::User => "user",
                Role::Assistant => "assistant",
                Role::Tool => "tool",
            },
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
pub(super) fn variables(conversation: &Conversation, calls: Calls, markers: &Markers) -> Value {
    let message_value = |message: &Counted<Message>| {
        let mut strings = [&message.content, &message.reasoning]
            .into_iter()
            .chain(&message.tool_call_id);
        if message.tool_calls.is_empty() && !strings.any(|text| markers.needs_tags(text)) {
            Value::from_object(MessageView(message.clone()))
        } else {
            tagged_value(message, markers)
        }
    };
    let mut arguments = json!(conversation.template_arguments);
    markers.tag(&mut arguments);
    let arguments = arguments.as_object().into_iter().flatten();
    let mut variables = Vec::from_iter(
        arguments.map(|(name, value)| (name.as_str(), Value::from_serialize(value))),
    );
    let messages: Value = if calls == Calls::Plain {
        let messages = dialect::in_plain_words(&conversation.messages, &conversation.tools);
        messages.iter().map(message_value).collect()
    } else {
        if !conversation.tools.is_empty() {
            variables.push(("tools", tagged_value(&conversation.tools, markers)));
        }
        conversation.messages.iter().map(message_value).collect()
    };
    variables.push(("messages", messages));
    variables.push(("add_generation_prompt", true.into()));
    // Of two with the same name, the later stays.
    Value::from_iter(variables)
}

fn tagged_value(value: &impl Serialize, markers: &Markers) -> Value {
    let mut value = json!(value);
    markers.tag(&mut value);
    Value::from_serialize(value)
}
