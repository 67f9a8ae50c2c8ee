//! Chat messages.

use serde::{Deserialize, Serialize};

use crate::wire::message::WireMessage;
use crate::{ContentPart, Image, Piece, ToolCall};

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

/// One message. Its strings are always plain text, even where they spell a special token. Its JSON is OpenAI's.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "WireMessage", into = "WireMessage")]
#[non_exhaustive]
pub struct Message {
    /// Who it is from.
    pub role: Role,
    /// What it says, apart from any [`images`](Self::images).
    pub content: String,
    /// What the model thought before it answered.
    pub reasoning: String,
    /// The tools that the model calls.
    pub tool_calls: Vec<ToolCall>,
    /// The call that a tool answers.
    pub tool_call_id: Option<String>,
    /// The name of its author or its tool, for a chat template that shows one.
    pub name: Option<String>,
    /// If a client sent the content as several parts, the offsets of the newlines that join them.
    pub(crate) part_ends: Vec<usize>,
    /// Each with the number of parts of the text that come before it.
    pub(crate) images: Vec<(usize, Image)>,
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
            name: None,
            part_ends: Vec::new(),
            images: Vec::new(),
        }
    }

    /// A message whose content is `parts`, with a newline between them. A chat template may join them in its own way.
    pub(crate) fn from_parts(role: Role, parts: &[&str]) -> Self {
        let mut message = Self::new(role, "");
        for (index, part) in parts.iter().enumerate() {
            if index > 0 {
                message.part_ends.push(message.content.len());
                message.content.push('\n');
            }
            message.content.push_str(part);
        }
        message
    }

    /// A message of texts and images in any order. Its `content` is the texts, with a newline between them.
    pub fn from_content(role: Role, parts: impl IntoIterator<Item = ContentPart>) -> Self {
        let mut texts = Vec::new();
        let mut images = Vec::new();
        for part in parts {
            match part {
                ContentPart::Text(text) => texts.push(text),
                ContentPart::Image(image) => images.push((texts.len(), image)),
            }
        }
        Self {
            images,
            ..Self::from_parts(role, &Vec::from_iter(texts.iter().map(String::as_str)))
        }
    }

    /// Adds an image before the text, where models are trained to find it, and after any others that are there.
    #[must_use]
    pub fn with_image(mut self, image: Image) -> Self {
        let leading = self.images.partition_point(|(place, _)| *place == 0);
        self.images.insert(leading, (0, image));
        self
    }

    /// Its images, in order.
    pub fn images(&self) -> impl Iterator<Item = &Image> {
        self.images.iter().map(|(_, image)| image)
    }

    /// Its texts and images, in order.
    pub fn content_parts(&self) -> Vec<ContentPart> {
        let mut images = self.images.iter().peekable();
        let mut parts = Vec::new();
        let has_text = self.images.is_empty() || !self.content.is_empty();
        for (index, text) in self.parts().into_iter().enumerate().filter(|_| has_text) {
            while let Some((_, image)) = images.next_if(|(place, _)| *place <= index) {
                parts.push(image.clone().into());
            }
            parts.push(text.into());
        }
        parts.extend(images.map(|(_, image)| ContentPart::from(image.clone())));
        parts
    }

    /// The parts of the text. It is one part if it has been changed so that the offsets no longer fit.
    pub(crate) fn parts(&self) -> Vec<&str> {
        let mut parts = Vec::new();
        let mut start = 0;
        for &end in &self.part_ends {
            if end < start || self.content.as_bytes().get(end) != Some(&b'\n') {
                return vec![&self.content];
            }
            parts.push(&self.content[start..end]);
            start = end + 1;
        }
        parts.push(&self.content[start..]);
        parts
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

    /// The result of `call`.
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

    /// Whether it adds nothing. A tool's empty result still answers a call, so it is never blank.
    pub(crate) fn is_blank(&self) -> bool {
        self.role != Role::Tool
            && self.content.trim().is_empty()
            && self.tool_calls.is_empty()
            && self.images.is_empty()
    }
}
