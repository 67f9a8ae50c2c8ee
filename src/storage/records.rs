//! A conversation as snapshots and the state folder store it, in JSON.
//!
//! Users keep these files, so a field here is never renamed or removed. The records borrow from a
//! conversation when they are written, and own their contents when they are read.

use std::borrow::Cow;

use actorlm_actors::CacheSalt;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::images::{ImageTable, name_of};
use crate::chat::conversation::{Conversation, TurnMark};
use crate::chat::counted::Counted;
use crate::chat::overflow::Summary;
use crate::{Image, Message, Overflow, Role, Tool, ToolCall};

#[derive(Serialize, Deserialize)]
pub(super) struct ConversationRecord<'a> {
    messages: Vec<MessageRecord<'a>>,
    turns: Vec<TurnRecord>,
    #[serde(flatten)]
    setup: SetupRecord<'a>,
}

/// The parts of a conversation that seldom change.
#[derive(Serialize, Deserialize)]
pub(super) struct SetupRecord<'a> {
    template_arguments: Cow<'a, Map<String, Value>>,
    #[serde(default)]
    tools: Vec<Function<ToolRecord<'a>>>,
    #[serde(default)]
    end_tokens: Option<Vec<u32>>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    cache_salt: Option<CacheSalt>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    overflow: Option<Overflow>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    summary: Option<SummaryRecord<'a>>,
}

#[derive(Serialize, Deserialize)]
struct SummaryRecord<'a> {
    /// How many messages it stands for, with the system prompt.
    messages: usize,
    text: Cow<'a, str>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct MessageRecord<'a> {
    role: RoleRecord,
    content: Cow<'a, str>,
    #[serde(default, skip_serializing_if = "str::is_empty")]
    reasoning_content: Cow<'a, str>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    tool_calls: Vec<ToolCallRecord<'a>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    tool_call_id: Option<Cow<'a, str>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    name: Option<Cow<'a, str>>,
    #[serde(default, skip_serializing_if = "<[usize]>::is_empty")]
    part_ends: Cow<'a, [usize]>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    images: Vec<PlacedImageRecord>,
}

#[derive(Serialize, Deserialize)]
struct PlacedImageRecord {
    image: String,
    /// How many parts of the text come before it.
    after_parts: usize,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum RoleRecord {
    System,
    User,
    Assistant,
    Tool,
}

#[derive(Serialize, Deserialize)]
struct Function<T> {
    function: T,
}

#[derive(Serialize, Deserialize)]
struct ToolCallRecord<'a> {
    id: Cow<'a, str>,
    function: InvocationRecord<'a>,
}

#[derive(Serialize, Deserialize)]
struct InvocationRecord<'a> {
    name: Cow<'a, str>,
    arguments: Cow<'a, Map<String, Value>>,
}

#[derive(Serialize, Deserialize)]
struct ToolRecord<'a> {
    name: Cow<'a, str>,
    description: Cow<'a, str>,
    parameters: Cow<'a, Value>,
    #[serde(default)]
    strict: bool,
}

#[derive(Serialize, Deserialize)]
pub(super) struct TurnRecord {
    first_message: usize,
    history_tokens: usize,
}

impl<'a> From<&'a Conversation> for ConversationRecord<'a> {
    fn from(conversation: &'a Conversation) -> Self {
        Self {
            messages: conversation.messages.iter().map(Into::into).collect(),
            setup: SetupRecord::of(conversation),
            turns: conversation.turns.iter().map(Into::into).collect(),
        }
    }
}

impl ConversationRecord<'_> {
    pub fn read(self, images: &ImageTable) -> Result<Conversation, String> {
        let mut conversation = Conversation {
            messages: self
                .messages
                .into_iter()
                .map(|message| message.read(images))
                .collect::<Result<_, _>>()?,
            turns: self.turns.into_iter().map(Into::into).collect(),
            ..Conversation::default()
        };
        self.setup.apply_to(&mut conversation);
        Ok(conversation)
    }
}

impl<'a> SetupRecord<'a> {
    pub fn of(conversation: &'a Conversation) -> Self {
        let tools = conversation.tools.iter().map(|tool| Function {
            function: ToolRecord {
                name: Cow::Borrowed(&tool.name),
                description: Cow::Borrowed(&tool.description),
                parameters: Cow::Borrowed(&tool.parameters),
                strict: tool.strict,
            },
        });
        Self {
            template_arguments: Cow::Borrowed(&conversation.template_arguments),
            tools: tools.collect(),
            end_tokens: conversation.end_tokens.clone(),
            overflow: Some(conversation.overflow).filter(|policy| *policy != Overflow::default()),
            summary: conversation.summary.as_ref().map(|summary| SummaryRecord {
                messages: summary.cut,
                text: summary.text().into(),
            }),
            cache_salt: Some(conversation.cache_salt).filter(|salt| *salt != CacheSalt::default()),
        }
    }

    pub fn apply_to(self, conversation: &mut Conversation) {
        let tools = self.tools.into_iter().map(|Function { function }| {
            Tool::new(
                function.name,
                function.description,
                function.parameters.into_owned(),
            )
            .strict(function.strict)
        });
        conversation.tools = Counted::new(tools.collect());
        conversation.template_arguments = Counted::new(self.template_arguments.into_owned());
        conversation.end_tokens = self.end_tokens;
        conversation.overflow = self.overflow.unwrap_or_default();
        let summary = self
            .summary
            .filter(|summary| summary.messages <= conversation.messages.len());
        conversation.summary = summary.map(|summary| Summary::new(summary.messages, &summary.text));
        conversation.cache_salt = self.cache_salt.unwrap_or_default();
    }
}

impl<'a> From<&'a Counted<Message>> for MessageRecord<'a> {
    fn from(message: &'a Counted<Message>) -> Self {
        let tool_calls = message.tool_calls.iter().map(|call| ToolCallRecord {
            id: Cow::Borrowed(&call.id),
            function: InvocationRecord {
                name: Cow::Borrowed(&call.name),
                arguments: Cow::Borrowed(&call.arguments),
            },
        });
        Self {
            role: match message.role {
                Role::System => RoleRecord::System,
                Role::User => RoleRecord::User,
                Role::Assistant => RoleRecord::Assistant,
                Role::Tool => RoleRecord::Tool,
            },
            content: Cow::Borrowed(&message.content),
            reasoning_content: Cow::Borrowed(&message.reasoning),
            tool_calls: tool_calls.collect(),
            tool_call_id: message.tool_call_id.as_deref().map(Cow::Borrowed),
            name: message.name.as_deref().map(Cow::Borrowed),
            part_ends: Cow::Borrowed(&message.part_ends),
            images: message
                .images
                .iter()
                .map(|(after_parts, image)| PlacedImageRecord {
                    image: name_of(&image.0),
                    after_parts: *after_parts,
                })
                .collect(),
        }
    }
}

impl MessageRecord<'_> {
    pub fn read(self, table: &ImageTable) -> Result<Counted<Message>, String> {
        let images = self
            .images
            .iter()
            .map(|placed| Ok((placed.after_parts, Image(table.get(&placed.image)?))));
        let tool_calls = self.tool_calls.into_iter().map(|call| {
            ToolCall::new(
                call.id,
                call.function.name,
                call.function.arguments.into_owned(),
            )
        });
        Ok(Counted::new(Message {
            role: match self.role {
                RoleRecord::System => Role::System,
                RoleRecord::User => Role::User,
                RoleRecord::Assistant => Role::Assistant,
                RoleRecord::Tool => Role::Tool,
            },
            content: self.content.into_owned(),
            reasoning: self.reasoning_content.into_owned(),
            tool_calls: tool_calls.collect(),
            tool_call_id: self.tool_call_id.map(Cow::into_owned),
            name: self.name.map(Cow::into_owned),
            part_ends: self.part_ends.into_owned(),
            images: images.collect::<Result<_, String>>()?,
        }))
    }
}

impl From<&TurnMark> for TurnRecord {
    fn from(turn: &TurnMark) -> Self {
        Self {
            first_message: turn.first_message,
            history_tokens: turn.history_tokens,
        }
    }
}

impl From<TurnRecord> for TurnMark {
    fn from(record: TurnRecord) -> Self {
        Self {
            first_message: record.first_message,
            history_tokens: record.history_tokens,
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_name_and_the_parts_of_a_content_are_kept() {
        let message = Message {
            name: Some("Ann".into()),
            ..Message::from_parts(Role::User, &["a\nb", "", "c"])
        };
        let json =
            serde_json::to_string(&MessageRecord::from(&Counted::new(message.clone()))).unwrap();
        let read = serde_json::from_str::<MessageRecord>(&json)
            .unwrap()
            .read(&ImageTable::default())
            .unwrap();
        assert_eq!((&*read, read.parts()), (&message, vec!["a\nb", "", "c"]));
    }

    #[test]
    fn every_field_that_version_1_wrote_is_read_and_written_again() {
        let call = json!({ "id": "c1", "type": "function", "function": { "name": "add", "arguments": { "b": 1, "a": 2 } } });
        let stored = json!({
            "messages": [
                { "role": "system", "content": "Be brief." },
                { "role": "assistant", "content": "", "reasoning_content": "Hm.", "tool_calls": [call] },
                { "role": "tool", "content": "3", "tool_call_id": "c1" },
            ],
            "template_arguments": { "date": "today" },
            "tools": [{ "type": "function", "function": { "name": "add", "description": "Adds.", "parameters": {}, "strict": true } }],
            "end_tokens": [7],
            "turns": [{ "first_message": 1, "history_tokens": 40 }],
        });
        let read = |json: String| {
            serde_json::from_str::<ConversationRecord>(&json)
                .unwrap()
                .read(&ImageTable::default())
                .unwrap()
        };
        let first = read(stored.to_string());
        let second = read(serde_json::to_string(&ConversationRecord::from(&first)).unwrap());
        for conversation in [first, second] {
            let messages = Vec::from_iter(conversation.messages.iter().map(|message| &**message));
            assert_eq!(json!(messages).to_string(), stored["messages"].to_string());
            assert_eq!(json!(*conversation.tools), stored["tools"]);
            assert_eq!(conversation.template_arguments["date"], "today");
            assert_eq!(conversation.end_tokens, Some(vec![7]));
            assert_eq!(
                conversation.turns,
                [TurnMark {
                    first_message: 1,
                    history_tokens: 40
                }]
            );
        }
    }
}
