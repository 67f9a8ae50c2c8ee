//! A session's conversation, apart from any template. Cloning one copies no text.

use actorlm_actors::{CacheSalt, Reservation};
use actorlm_backends::ImageFile;
use serde_json::{Map, Value};

use crate::chat::counted::{Counted, Measured};
use crate::chat::json::{JsonSize, is_same_object, is_same_value};
use crate::chat::overflow::Summary;
use crate::{Message, Overflow, SessionOptions, Tool};

/// The end of an earlier turn is found in a new prompt by up to this many of its last tokens, and at
/// least by so many.
const TURN_TAIL_TOKENS: usize = 16;
const SHORTEST_TURN_TAIL: usize = 3;
/// How much longer a turn may have become when it is rendered again.
const TURN_GROWTH_TOKENS: usize = 256;

/// What [`Session::chat`](crate::Session::chat) adds: a user's text, a message, or several.
#[derive(Debug, Clone)]
pub struct Turn {
    pub(crate) messages: Vec<Counted<Message>>,
    /// What they are added to, if not to the session's conversation.
    base: Option<Conversation>,
    overflow: Option<Overflow>,
    ending: PromptEnding,
}

/// Where the prompt ends, and so where the reply begins.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Default)]
pub(crate) enum PromptEnding {
    /// At the start of a new message from the model.
    #[default]
    GenerationPrompt,
    AfterFinalMessage,
    /// Inside the final message, which the reply continues.
    InFinalMessage,
}

impl Turn {
    /// Replaces the session's conversation, for callers that keep their own and send all of it each
    /// time. The system prompt, tools and template arguments are those of `options`, and so is the overflow policy if that has one.
    pub fn whole(options: SessionOptions, messages: Vec<Message>) -> Self {
        Self {
            overflow: options.overflow,
            base: Some(options.into_conversation()),
            ..messages.into()
        }
    }

    /// Leaves the turn's last message open, so that the reply goes on from its text and becomes part of it.
    #[must_use]
    pub fn continue_final_message(self) -> Self {
        Self {
            ending: PromptEnding::InFinalMessage,
            ..self
        }
    }

    /// Ends the prompt after the last message, without the tokens that begin the model's own.
    #[must_use]
    pub fn without_generation_prompt(self) -> Self {
        Self {
            ending: PromptEnding::AfterFinalMessage,
            ..self
        }
    }

    /// Whether there is nothing to reply to. A whole conversation is taken as it was held, blank messages too.
    pub(crate) fn is_empty(&self) -> bool {
        let may_be_blank = self.base.is_some() || self.ending == PromptEnding::InFinalMessage;
        self.messages
            .iter()
            .all(|message| !may_be_blank && message.is_blank())
    }

    #[cfg(feature = "serve")]
    pub(crate) fn has_images(&self) -> bool {
        self.messages
            .iter()
            .any(|message| !message.images.is_empty())
    }

    /// `current` with this turn's messages. What `current` already holds is shared with it.
    pub(crate) fn open(self, current: &Conversation) -> OpenTurn {
        let replaces = self.base.is_some();
        let mut conversation = self.base.unwrap_or_else(|| current.clone());
        let first_message = conversation.messages.len();
        conversation.messages.extend(self.messages);
        if replaces {
            conversation.end_tokens = current.end_tokens.clone();
            conversation.cache_salt = current.cache_salt;
            conversation.tools.deduplicate(&current.tools);
            let arguments = &mut conversation.template_arguments;
            arguments.deduplicate(&current.template_arguments);
            for (message, held) in conversation.messages.iter_mut().zip(&current.messages) {
                message.deduplicate(held);
            }
            conversation.overflow = self.overflow.unwrap_or(current.overflow);
            let pairs = conversation.messages.iter().zip(&current.messages);
            let unchanged = pairs.take_while(|(new, old)| new.is_same(old)).count();
            let still_holds = |summary: &Summary| {
                conversation.overflow == Overflow::Compact && summary.cut <= unchanged
            };
            conversation.summary = current.summary.clone().filter(still_holds);
        }
        OpenTurn {
            conversation,
            first_message,
            ending: self.ending,
            reply: Message::assistant(""),
        }
    }
}

impl From<Vec<Message>> for Turn {
    fn from(messages: Vec<Message>) -> Self {
        Self {
            messages: messages.into_iter().map(Counted::new).collect(),
            base: None,
            overflow: None,
            ending: PromptEnding::default(),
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

/// A turn whose reply is being generated.
#[derive(Clone)]
pub(crate) struct OpenTurn {
    /// It ends with the turn's own messages.
    pub conversation: Conversation,
    pub first_message: usize,
    pub ending: PromptEnding,
    /// As much as has been read.
    pub reply: Message,
}

impl OpenTurn {
    /// The conversation after a turn that ended when the history had this many tokens.
    pub fn close(mut self, history_tokens: usize) -> Conversation {
        if self.ending == PromptEnding::InFinalMessage {
            let opening = self
                .conversation
                .messages
                .pop()
                .expect("a turn has a message");
            let mut whole = Message::clone(&opening);
            whole.content += &self.reply.content;
            whole.reasoning += &self.reply.reasoning;
            whole.tool_calls.append(&mut self.reply.tool_calls);
            self.reply = whole;
        }
        self.reply.content.shrink_to_fit();
        self.reply.reasoning.shrink_to_fit();
        self.conversation.messages.push(Counted::new(self.reply));
        self.conversation.turns.push(TurnMark {
            first_message: self.first_message,
            history_tokens,
        });
        self.conversation
    }
}

/// All that a session has beside its tokens and its policy.
#[derive(Debug, Clone, Default)]
pub(crate) struct Conversation {
    pub messages: Vec<Counted<Message>>,
    pub template_arguments: Counted<Map<String, Value>>,
    pub tools: Counted<Vec<Tool>>,
    /// What ends a raw generation, if not the model's own tokens.
    pub end_tokens: Option<Vec<u32>>,
    pub turns: Vec<TurnMark>,
    /// It never changes once the session has been spawned.
    pub cache_salt: CacheSalt,
    pub overflow: Overflow,
    pub summary: Option<Summary>,
}

/// Where a chat turn lies among the messages and in the history.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct TurnMark {
    pub first_message: usize,
    /// Where it ends in the history.
    pub history_tokens: usize,
}

impl Conversation {
    /// Drops the turns that end after this many tokens.
    pub fn rewind(&mut self, history_tokens: usize) {
        let mut next_end = usize::MAX;
        while let Some(turn) = self.turns.last_mut() {
            // Version 1 kept each turn's end as it was at the time, which can lie past a later turn's.
            turn.history_tokens = turn.history_tokens.min(next_end - 1);
            if turn.history_tokens <= history_tokens {
                break;
            }
            next_end = turn.history_tokens;
            self.pop_turn();
        }
    }

    /// Drops the last turn, and a summary that covers any of it.
    pub fn pop_turn(&mut self) {
        if let Some(turn) = self.turns.pop() {
            self.messages.truncate(turn.first_message);
            self.summary
                .take_if(|summary| summary.cut > turn.first_message);
        }
    }

    /// Notes that the history no longer holds the turns before this message.
    pub fn drop_from_history(&mut self, cut: usize) {
        for index in 0..self.turns.len() {
            let next = self.turns.get(index + 1);
            if next.is_some_and(|next| next.first_message <= cut) {
                self.turns[index].history_tokens = 0;
            }
        }
    }

    /// Its messages and its summary.
    fn held_messages(&self) -> impl Iterator<Item = &Counted<Message>> {
        let summary = self.summary.iter().map(|summary| &summary.message);
        self.messages.iter().chain(summary)
    }

    /// Finds the ends of earlier turns again, as `prompt` replaces `history`. A template can render a
    /// turn differently once it is no longer the last, for instance without its reasoning. No end
    /// moves later, so a length that a caller noted after a turn still keeps that turn.
    pub fn relocate_turns(&mut self, history: &[u32], prompt: &[u32]) {
        let unchanged = common_len(history.iter(), prompt.iter());
        let mut old_start = unchanged;
        let mut new_start = unchanged;
        for turn in &mut self.turns {
            let old_end = turn.history_tokens;
            if old_end <= unchanged {
                continue;
            }
            let tail = history.get(..old_end).unwrap_or_default();
            let furthest = new_start + old_end.saturating_sub(old_start) + TURN_GROWTH_TOKENS;
            let matched = |end: &usize| {
                let tail = tail.iter().rev().take(TURN_TAIL_TOKENS);
                common_len(tail, prompt[..*end].iter().rev())
            };
            // Of equally good places, this takes the first.
            let best = (new_start + 1..=furthest.min(prompt.len()))
                .rev()
                .max_by_key(matched);
            match best.filter(|end| matched(end) >= SHORTEST_TURN_TAIL) {
                Some(end) => {
                    old_start = old_end;
                    new_start = end;
                    turn.history_tokens = old_end.min(end);
                }
                // All that is known is that the turn lies within the new prompt.
                None => turn.history_tokens = old_end.min(prompt.len()),
            }
        }
    }

    pub fn images(&self) -> impl Iterator<Item = &ImageFile> {
        self.messages
            .iter()
            .flat_map(|message| message.images())
            .map(|image| &image.0)
    }

    pub fn size(&self) -> JsonSize {
        let mut size = self.tools.size();
        size += self.template_arguments.size();
        for message in self.held_messages() {
            size += message.size();
        }
        size
    }

    /// The bytes of its parts that no session has been charged for yet.
    pub fn uncharged_bytes(&self) -> usize {
        let messages: usize = self.held_messages().map(Counted::uncharged_bytes).sum();
        messages + self.tools.uncharged_bytes() + self.template_arguments.uncharged_bytes()
    }

    /// Pays for those parts out of `reservation`.
    pub fn charge(&self, reservation: &mut Reservation) {
        self.tools.charge(reservation);
        self.template_arguments.charge(reservation);
        for message in self.held_messages() {
            message.charge(reservation);
        }
    }

    /// The bytes that each fork has for itself.
    pub fn unshared_bytes(&self) -> usize {
        size_of_val(&self.messages[..])
            + size_of_val(&self.turns[..])
            + self.end_tokens.as_deref().map_or(0, size_of_val)
    }
}

/// For how many items two sequences agree.
pub(crate) fn common_len<T: PartialEq>(
    a: impl Iterator<Item = T>,
    b: impl Iterator<Item = T>,
) -> usize {
    a.zip(b).take_while(|(a, b)| a == b).count()
}

impl Measured for Message {
    fn measure(&self) -> JsonSize {
        let strings = [&self.content, &self.reasoning].into_iter();
        let mut size = JsonSize::of_strings(strings.chain(&self.tool_call_id).chain(&self.name));
        size.values += self.part_ends.len() + self.images.len();
        size.images = self.images.len();
        size.image_bytes = self.images().map(|image| image.bytes().len()).sum();
        for call in &self.tool_calls {
            size += JsonSize::of_strings([&call.id, &call.name]);
            size += JsonSize::of_object(&call.arguments);
        }
        size
    }

    fn is_same(&self, other: &Self) -> bool {
        let mut calls = self.tool_calls.iter().zip(&other.tool_calls);
        self == other && calls.all(|(a, b)| is_same_object(&a.arguments, &b.arguments))
    }
}

impl Measured for Vec<Tool> {
    fn measure(&self) -> JsonSize {
        let mut size = JsonSize::default();
        for tool in self {
            size += JsonSize::of_strings([&tool.name, &tool.description]);
            size += JsonSize::of(&tool.parameters);
        }
        size
    }

    fn is_same(&self, other: &Self) -> bool {
        let mut tools = self.iter().zip(other);
        self == other && tools.all(|(a, b)| is_same_value(&a.parameters, &b.parameters))
    }
}

impl Measured for Map<String, Value> {
    fn measure(&self) -> JsonSize {
        JsonSize::of_object(self)
    }

    fn is_same(&self, other: &Self) -> bool {
        is_same_object(self, other)
    }
}
