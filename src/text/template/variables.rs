//! A conversation as the variables of a chat template, in the form that transformers gives them.

use std::sync::{Arc, OnceLock};

use minijinja::Value;
use minijinja::value::{Enumerator, Object};
use serde_json::{Map, json};

use crate::chat::conversation::Conversation;
use crate::chat::counted::Counted;
use crate::text::special_tokens::SpecialTokens;
use crate::{Message, Role, Tool};

/// What a template is given. Any special token that its strings spell has been tagged, so what is added later is markup.
#[derive(Default)]
pub(super) struct Variables {
    pub messages: Vec<Counted<Message>>,
    /// In OpenAI's form.
    pub tools: Vec<serde_json::Value>,
    pub arguments: Map<String, serde_json::Value>,
    pub omits_generation_prompt: bool,
}

impl Variables {
    pub fn tagged(conversation: &Conversation, special_tokens: &SpecialTokens) -> Self {
        let mut tools = Vec::from_iter(conversation.tools.iter().map(tool_json));
        for tool in &mut tools {
            special_tokens.tag(tool);
        }
        let mut arguments = Map::clone(&conversation.template_arguments);
        special_tokens.tag_object(&mut arguments);
        let messages = conversation
            .messages
            .iter()
            .map(|message| tagged_message(message, special_tokens));
        Self {
            messages: messages.collect(),
            tools,
            arguments,
            omits_generation_prompt: false,
        }
    }

    /// A message of several parts has a list for its content if its role is one of `roles_with_parts`.
    pub fn to_value(&self, roles_with_parts: &[Role]) -> Value {
        let arguments = self.arguments.iter();
        let mut variables = Vec::from_iter(
            arguments.map(|(name, value)| (name.as_str(), Value::from_serialize(value))),
        );
        if !self.tools.is_empty() {
            variables.push(("tools", Value::from_serialize(&self.tools)));
        }
        let messages = self.messages.iter().map(|message| {
            Value::from_object(MessageView {
                shows_parts: !message.part_ends.is_empty()
                    && roles_with_parts.contains(&message.role),
                message: message.clone(),
                tool_calls: OnceLock::new(),
            })
        });
        variables.push(("messages", messages.collect()));
        variables.push((
            "add_generation_prompt",
            (!self.omits_generation_prompt).into(),
        ));
        // Of two with the same name, the later stays.
        Value::from_iter(variables)
    }
}

fn tagged_message(message: &Counted<Message>, special_tokens: &SpecialTokens) -> Counted<Message> {
    // A template may trim parts and join them with nothing, which could spell a token that none of them has.
    let parts_spell_a_token = !message.part_ends.is_empty()
        && [
            message.parts().concat(),
            message.parts().into_iter().map(str::trim).collect(),
        ]
        .iter()
        .any(|joined| special_tokens.needs_tags(joined));
    let mut strings = [&message.content, &message.reasoning]
        .into_iter()
        .chain(&message.tool_call_id)
        .chain(&message.name);
    if message.tool_calls.is_empty()
        && !parts_spell_a_token
        && !strings.any(|text| special_tokens.needs_tags(text))
    {
        return message.clone();
    }
    let mut tagged = Message::clone(message);
    if parts_spell_a_token {
        tagged.part_ends.clear();
    }
    let strings = [&mut tagged.content, &mut tagged.reasoning]
        .into_iter()
        .chain(&mut tagged.tool_call_id)
        .chain(&mut tagged.name);
    for text in strings {
        special_tokens.tag_text(text);
    }
    for call in &mut tagged.tool_calls {
        special_tokens.tag_text(&mut call.id);
        special_tokens.tag_text(&mut call.name);
        special_tokens.tag_object(&mut call.arguments);
    }
    Counted::new(tagged)
}

/// A message that the template reads in place. Every turn renders every message, so this spares most of them a conversion.
#[derive(Debug)]
struct MessageView {
    message: Counted<Message>,
    shows_parts: bool,
    tool_calls: OnceLock<Value>,
}

impl Object for MessageView {
    fn get_value(self: &Arc<Self>, key: &Value) -> Option<Value> {
        let message = &self.message;
        let text = match key.as_str()? {
            "role" => role_name(message.role),
            "content" if self.shows_parts => {
                let parts = message
                    .parts()
                    .into_iter()
                    .map(|text| json!({ "type": "text", "text": text }));
                return Some(parts.map(Value::from_serialize).collect());
            }
            "content" => &message.content,
            "reasoning_content" | "thinking" if !message.reasoning.is_empty() => &message.reasoning,
            "tool_calls" if !message.tool_calls.is_empty() => {
                return Some(self.tool_calls.get_or_init(|| tool_calls(message)).clone());
            }
            "tool_call_id" => message.tool_call_id.as_ref()?,
            "name" => message.name.as_ref()?,
            _ => return None,
        };
        Some(text.into())
    }

    fn enumerate(self: &Arc<Self>) -> Enumerator {
        let keys = [
            "role",
            "content",
            "reasoning_content",
            "thinking",
            "tool_calls",
            "tool_call_id",
            "name",
        ]
        .map(Value::from);
        let present = keys.into_iter().filter(|key| self.get_value(key).is_some());
        Enumerator::Values(present.collect())
    }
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
fn tool_calls(message: &Message) -> Value {
    let calls = message.tool_calls.iter().map(|call| {
        let function = json!({ "name": call.name, "arguments": call.arguments });
        json!({ "id": call.id, "type": "function", "function": function })
    });
    calls.map(Value::from_serialize).collect()
}

pub(super) fn tool_json(tool: &Tool) -> serde_json::Value {
    let mut function = json!({ "name": tool.name, "description": tool.description, "parameters": tool.parameters });
    if tool.strict {
        function["strict"] = true.into();
    }
    json!({ "type": "function", "function": function })
}
