//! A session's conversation, apart from any template.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::{Message, SessionOptions, Tool};

/// What [`Session::chat`](crate::Session::chat) adds: a user's text, a message, or several.
#[derive(Debug, Clone)]
pub struct Turn {
    pub(crate) messages: Vec<Message>,
    /// What they are added to, if not to the session's conversation.
    base: Option<Conversation>,
}

impl Turn {
    /// Replaces the session's conversation, for callers that keep their own and send all of it each
    /// time. The system prompt, tools and template arguments are those of `options`.
    pub fn whole(options: SessionOptions, messages: Vec<Message>) -> Self {
        Self {
            messages,
            base: Some(options.conversation),
        }
    }

    /// Joins `conversation`, as a turn that ended when the history had this many tokens.
    pub(crate) fn join(self, conversation: &mut Conversation, history_tokens: usize) {
        if let Some(base) = self.base {
            *conversation = Conversation {
                end_tokens: conversation.end_tokens.take(),
                ..base
            };
        }
        conversation.turns.push(TurnMark {
            first_message: conversation.messages.len(),
            history_tokens,
        });
        conversation.messages.extend(self.messages);
    }
}

impl From<Vec<Message>> for Turn {
    fn from(messages: Vec<Message>) -> Self {
        Self {
            messages,
            base: None,
        }
    }
}

impl From<Message> for Turn {
    fn from(message: Message) -> Self {
        vec![message].into()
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

/// All that a session has beside its tokens and its policy. Snapshots and state folders hold it as JSON.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(crate) struct Conversation {
    pub messages: Vec<Message>,
    pub template_arguments: Map<String, Value>,
    #[serde(default)]
    pub tools: Vec<Tool>,
    /// What ends a raw generation, if not the model's own tokens.
    #[serde(default)]
    pub end_tokens: Option<Vec<u32>>,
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
