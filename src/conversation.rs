//! Chat messages, apart from any template.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

/// Who a message is from.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Role {
    /// Standing instructions.
    System,
    /// The person or program that the model talks to.
    User,
    /// The model.
    Assistant,
}

/// One message. Its content is always plain text, even where it spells a special token.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Message {
    /// Who it is from.
    pub role: Role,
    /// What it says.
    pub content: String,
}

impl Message {
    /// A message of standing instructions.
    pub fn system(content: impl Into<String>) -> Self {
        Self {
            role: Role::System,
            content: content.into(),
        }
    }

    /// A message to the model.
    pub fn user(content: impl Into<String>) -> Self {
        Self {
            role: Role::User,
            content: content.into(),
        }
    }

    /// A message from the model.
    pub fn assistant(content: impl Into<String>) -> Self {
        Self {
            role: Role::Assistant,
            content: content.into(),
        }
    }
}

/// What [`Session::chat`](crate::Session::chat) adds: a user's text, a message, or several.
#[derive(Debug, Clone)]
pub struct Turn(pub(crate) Vec<Message>);

impl From<Vec<Message>> for Turn {
    fn from(messages: Vec<Message>) -> Self {
        Self(messages)
    }
}

impl From<Message> for Turn {
    fn from(message: Message) -> Self {
        Self(vec![message])
    }
}

impl From<String> for Turn {
    fn from(text: String) -> Self {
        Message::user(text).into()
    }
}

impl<T: AsRef<str> + ?Sized> From<&T> for Turn {
    fn from(text: &T) -> Self {
        Message::user(text.as_ref()).into()
    }
}

/// All that a chat template is given. Snapshots and state folders hold it as JSON.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(crate) struct Conversation {
    pub messages: Vec<Message>,
    pub template_arguments: Map<String, Value>,
    turns: Vec<TurnMark>,
}

/// Where a chat turn lies.
#[derive(Debug, Clone, Serialize, Deserialize)]
struct TurnMark {
    first_message: usize,
    /// The length of the history when it ended.
    history_tokens: usize,
}

impl Conversation {
    pub fn add_turn(&mut self, messages: Vec<Message>, history_tokens: usize) {
        self.turns.push(TurnMark {
            first_message: self.messages.len(),
            history_tokens,
        });
        self.messages.extend(messages);
    }

    /// Drops the turns that ended after this many tokens.
    pub fn rewind(&mut self, history_tokens: usize) {
        while let Some(turn) = self
            .turns
            .pop_if(|turn| turn.history_tokens > history_tokens)
        {
            self.messages.truncate(turn.first_message);
        }
    }
}
