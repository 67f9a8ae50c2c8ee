//! The options that a session is spawned with.

use std::collections::BTreeSet;

use actorlm_actors::CacheSalt;
use serde_json::{Map, Value};

use crate::chat::conversation::Conversation;
use crate::chat::counted::Counted;
use crate::{Message, Overflow, Tool};

/// How a session begins. See [`Runtime::spawn_with`](crate::Runtime::spawn_with).
#[derive(Debug, Clone, Default)]
#[must_use]
pub struct SessionOptions {
    pub(crate) label: Option<String>,
    pub(crate) tenant: Option<String>,
    pub(crate) is_evictable: bool,
    system: Option<String>,
    tools: Vec<Tool>,
    template_arguments: Map<String, Value>,
    end_tokens: Option<Vec<u32>>,
    cache_salt: CacheSalt,
    pub(crate) overflow: Option<Overflow>,
}

impl SessionOptions {
    /// Names the session, with up to 256 bytes. It then stays open without any handle, is found by
    /// [`Runtime::session`](crate::Runtime::session), and is kept in the runtime's state folder if there is one.
    pub fn label(mut self, label: impl Into<String>) -> Self {
        self.label = Some(label.into());
        self
    }

    /// Has the session belong to this tenant, and not to the one that the [runtime's handle](crate::Runtime::for_tenant) acts for. Its forks belong to the same.
    pub fn tenant(mut self, name: impl Into<String>) -> Self {
        self.tenant = Some(name.into());
        self
    }

    /// Makes a labelled session a cache entry. While it has no handle, it is closed if its history is
    /// empty or if its place is needed, least recently used first. Its forks are ordinary sessions.
    pub fn evictable(mut self, is_evictable: bool) -> Self {
        self.is_evictable = is_evictable;
        self
    }

    /// Opens the conversation with this system prompt.
    pub fn system(mut self, prompt: impl Into<String>) -> Self {
        self.system = Some(prompt.into());
        self
    }

    /// Offers the model a tool. Call it once for each, up to 128.
    pub fn tool(mut self, tool: Tool) -> Self {
        self.tools.push(tool);
        self
    }

    /// Has only these tokens, up to 1,024, end the session's raw generations. Chat replies still end at the model's own.
    pub fn end_tokens(mut self, tokens: impl IntoIterator<Item = u32>) -> Self {
        self.end_tokens = Some(BTreeSet::from_iter(tokens).into_iter().collect());
        self
    }

    /// What a chat turn does when the conversation has outgrown the context. By default it is refused.
    pub fn overflow(mut self, policy: Overflow) -> Self {
        self.overflow = Some(policy);
        self
    }

    /// Lets the session share [prefixes](crate::RuntimeBuilder::prefix_sharing) only with those that have the same salt, so
    /// that no other can tell from a cache hit what it holds. Its forks and snapshots keep the salt.
    pub fn cache_salt(mut self, salt: impl AsRef<[u8]>) -> Self {
        let hash = blake3::hash(salt.as_ref());
        self.cache_salt = *hash.as_bytes().first_chunk().expect("a hash is longer");
        self
    }

    /// Gives the chat template an extra variable, such as Llama 3's `date_string`.
    pub fn template_argument(
        mut self,
        name: impl Into<String>,
        value: impl Into<serde_json::Value>,
    ) -> Self {
        self.template_arguments.insert(name.into(), value.into());
        self
    }

    pub(crate) fn into_conversation(self) -> Conversation {
        let system = self
            .system
            .map(|prompt| Counted::new(Message::system(prompt)));
        Conversation {
            messages: system.into_iter().collect(),
            template_arguments: Counted::new(self.template_arguments),
            tools: Counted::new(self.tools),
            end_tokens: self.end_tokens,
            turns: Vec::new(),
            overflow: self.overflow.unwrap_or_default(),
            summary: None,
            cache_salt: self.cache_salt,
        }
    }
}
