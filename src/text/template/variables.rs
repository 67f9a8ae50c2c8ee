//! A conversation as the variables of a chat template, in the form that transformers gives them.

use std::sync::{Arc, OnceLock};

use actorlm_backends::ImageFile;
use minijinja::Value;
use minijinja::value::{Enumerator, Object};
use serde_json::{Map, json};

use super::image_marks::{Segment, mark, segments};
use crate::chat::conversation::Conversation;
use crate::chat::counted::Counted;
use crate::text::special_tokens::{ESCAPE, SpecialTokens};
use crate::{ContentPart, Message, Role, Tool};

/// What a template is given. Any special token that its strings spell has been tagged, so what is added later is markup.
#[derive(Default)]
pub(super) struct Variables {
    pub messages: Vec<Counted<Message>>,
    /// Those that the messages have marks for.
    pub images: Vec<ImageFile>,
    /// In OpenAI's form.
    pub tools: Vec<serde_json::Value>,
    pub arguments: Map<String, serde_json::Value>,
    pub omits_generation_prompt: bool,
}

/// How a template takes a message's content.
#[derive(Debug, Clone, Default)]
pub(super) struct ContentStyle {
    /// The roles whose content may be a list of text parts.
    pub roles_with_parts: Vec<Role>,
    /// Whether it shows no content that is a string.
    pub needs_parts: bool,
    /// The roles for whose image parts it writes the marker. For the others the marker is put into the text.
    pub roles_with_images: Vec<Role>,
    pub image_marker: Arc<str>,
}

impl Variables {
    pub fn tagged(conversation: &Conversation, special_tokens: &SpecialTokens) -> Self {
        let mut tools = Vec::from_iter(conversation.tools.iter().map(tool_json));
        for tool in &mut tools {
            special_tokens.tag(tool);
        }
        let mut arguments = Map::clone(&conversation.template_arguments);
        special_tokens.tag_object(&mut arguments);
        let mut images = Vec::new();
        let messages =
            conversation
                .messages
                .iter()
                .map(|message| match message.images.is_empty() {
                    true => tagged_message(message, special_tokens),
                    false => marked_message(message, special_tokens, &mut images),
                });
        Self {
            messages: messages.collect(),
            images,
            tools,
            arguments,
            omits_generation_prompt: false,
        }
    }

    /// The images in the order in which the messages now have them.
    pub fn shown_images(&self) -> Vec<ImageFile> {
        let marked = self.messages.iter().filter(|_| !self.images.is_empty());
        let image = |segment| match segment {
            Segment::Image(index) => self.images.get(index).cloned(),
            Segment::Text(_) => None,
        };
        marked
            .flat_map(|message| segments(&message.content))
            .filter_map(image)
            .collect()
    }

    pub fn to_value(&self, style: &ContentStyle) -> Value {
        let arguments = self.arguments.iter();
        let mut variables = Vec::from_iter(
            arguments.map(|(name, value)| (name.as_str(), Value::from_serialize(value))),
        );
        if !self.tools.is_empty() {
            variables.push(("tools", Value::from_serialize(&self.tools)));
        }
        let messages = self.messages.iter().map(|message| {
            let has_images = !style.image_marker.is_empty()
                && message.content.contains(ESCAPE)
                && segments(&message.content)
                    .iter()
                    .any(|segment| matches!(segment, Segment::Image(_)));
            Value::from_object(MessageView {
                shows_parts: style.needs_parts
                    || (!message.part_ends.is_empty()
                        && style.roles_with_parts.contains(&message.role)),
                content_with_images: has_images.then(|| content_with_images(message, style)),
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

/// A tagged message whose text has a mark for each of its images, which are added to `images`.
fn marked_message(
    message: &Message,
    special_tokens: &SpecialTokens,
    images: &mut Vec<ImageFile>,
) -> Counted<Message> {
    let is_text = |part: &ContentPart| matches!(part, ContentPart::Text(_));
    let mut parts = Vec::new();
    for run in message
        .content_parts()
        .chunk_by(|a, b| is_text(a) && is_text(b))
    {
        if let [ContentPart::Image(image)] = run {
            parts.push(mark(images.len()));
            images.push(image.0.clone());
        } else {
            let texts = Counted::new(Message::from_content(message.role, run.iter().cloned()));
            parts.extend(
                tagged_message(&texts, special_tokens)
                    .parts()
                    .into_iter()
                    .map(String::from),
            );
        }
    }
    let marked = Message::from_parts(
        message.role,
        &Vec::from_iter(parts.iter().map(String::as_str)),
    );
    let rest = Counted::new(Message {
        content: String::new(),
        part_ends: Vec::new(),
        images: Vec::new(),
        ..message.clone()
    });
    Counted::new(Message {
        content: marked.content,
        part_ends: marked.part_ends,
        ..Message::clone(&tagged_message(&rest, special_tokens))
    })
}

fn content_with_images(message: &Message, style: &ContentStyle) -> Value {
    let text_part = |text: &str| Value::from_serialize(json!({ "type": "text", "text": text }));
    if style.roles_with_images.contains(&message.role) {
        let part = |segment| match segment {
            Segment::Text(text) => text_part(text),
            Segment::Image(_) => Value::from_serialize(json!({ "type": "image" })),
        };
        return message
            .parts()
            .into_iter()
            .flat_map(segments)
            .map(part)
            .collect();
    }
    let spelled = segments(&message.content)
        .into_iter()
        .map(|segment| match segment {
            Segment::Text(text) => text,
            Segment::Image(_) => &style.image_marker,
        });
    let text = String::from_iter(spelled);
    match style.needs_parts {
        true => Value::from_iter([text_part(&text)]),
        false => text.into(),
    }
}

/// A message that the template reads in place. Every turn renders every message, so this spares most of them a conversion.
#[derive(Debug)]
struct MessageView {
    message: Counted<Message>,
    shows_parts: bool,
    content_with_images: Option<Value>,
    tool_calls: OnceLock<Value>,
}

impl Object for MessageView {
    fn get_value(self: &Arc<Self>, key: &Value) -> Option<Value> {
        let message = &self.message;
        let text = match key.as_str()? {
            "role" => role_name(message.role),
            "content" if self.content_with_images.is_some() => {
                return self.content_with_images.clone();
            }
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
