//! What the model sees of a conversation that is longer than its context. The conversation itself always stays whole.
//!
//! A *cut* is the index of the first message that is still shown. Where truncation cuts depends on the conversation alone, so a client
//! that resends everything gets the same prompt as a session that was kept, and finds its KV.

use std::collections::HashMap;

use serde::{Deserialize, Serialize};

use super::conversation::Conversation;
use super::counted::Counted;
use crate::{Message, Role};

/// What stands before a summary in the message that holds it.
const SUMMARY_HEADING: &str = "Summary of the conversation so far:\n\n";
/// Truncation keeps at least one part in this many of what would fit.
const LEAST_KEPT_SHARE: usize = 3;
/// What a message counts for beside its content, when cuts are ranked.
const MESSAGE_BYTES: usize = 16;

/// What a chat turn does when the conversation no longer fits the context.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Overflow {
    /// The turn is refused.
    #[default]
    Error,
    /// Old messages are left out of the prompt, many at a time. The system prompt and the tools stay.
    Truncate,
    /// A fork of the session writes a summary of the old messages, which takes their place in the prompt.
    Compact,
}

impl std::str::FromStr for Overflow {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        serde_json::from_value(name.into()).map_err(|_| "use error, truncate or compact".into())
    }
}

/// Stands for the messages before a cut.
#[derive(Debug, Clone)]
pub(crate) struct Summary {
    pub cut: usize,
    pub message: Counted<Message>,
}

impl Summary {
    pub fn new(cut: usize, text: &str) -> Self {
        Self {
            cut,
            message: Counted::new(Message::summary(text)),
        }
    }

    pub fn text(&self) -> &str {
        &self.message.content[SUMMARY_HEADING.len()..]
    }
}

impl Message {
    /// The message that shows the model a summary from [`Session::compact`](crate::Session::compact), for callers that keep their own conversation.
    pub fn summary(text: &str) -> Self {
        Self::user(format!("{SUMMARY_HEADING}{text}"))
    }
}

/// Estimates of a conversation's tokens, which leave out most of what the template adds.
pub(crate) struct Estimates {
    /// The index of the first message that was estimated. Those before it cannot fit.
    pub first: usize,
    /// The tokens from each message on to the end.
    pub tails: Vec<usize>,
}

impl Estimates {
    fn tail(&self, cut: usize) -> usize {
        self.tails.get(cut - self.first).copied().unwrap_or(0)
    }
}

/// The messages from `cut` on. If that is within a turn, the user's message which began the turn comes first.
pub(crate) fn kept_from<T>(
    messages: &[T],
    cut: usize,
    role: fn(&T) -> Role,
) -> impl Iterator<Item = &T> {
    let (dropped, kept) = messages.split_at(cut);
    let is_user = |message: &&T| role(message) == Role::User;
    let is_within_turn = kept.first().is_some_and(|first| !is_user(&first));
    let task = dropped
        .iter()
        .rev()
        .find(is_user)
        .filter(|_| is_within_turn);
    task.into_iter().chain(kept)
}

impl Conversation {
    fn system_len(&self) -> usize {
        let is_system = |message: &&Counted<Message>| message.role == Role::System;
        self.messages.iter().take_while(is_system).count()
    }

    /// The cut that leaves out nothing but what has been summarised.
    pub fn first_cut(&self) -> usize {
        let summarised = self.summary.as_ref().map_or(0, |summary| summary.cut);
        summarised.max(self.system_len())
    }

    /// The messages that are shown at any cut.
    pub fn standing_messages(&self) -> impl Iterator<Item = &Counted<Message>> {
        let summary = self.summary.iter().map(|summary| &summary.message);
        self.messages[..self.system_len()].iter().chain(summary)
    }

    /// What the model is shown. After a cut within a turn, that includes the user's message which began the turn.
    pub fn shown_from(&self, cut: usize) -> Self {
        Self {
            messages: self
                .standing_messages()
                .chain(kept_from(&self.messages, cut, |message| message.role))
                .cloned()
                .collect(),
            template_arguments: self.template_arguments.clone(),
            tools: self.tools.clone(),
            ..Self::default()
        }
    }

    /// The cuts after [`first_cut`](Self::first_cut) that leave a message and part no call from its result.
    pub fn cuts(&self) -> Vec<usize> {
        // For each message, the last one that answers any of its calls.
        let mut last_result = Vec::from_iter(0..self.messages.len());
        let mut callers = HashMap::new();
        for (index, message) in self.messages.iter().enumerate() {
            callers.extend(message.tool_calls.iter().map(|call| (&call.id, index)));
            if let Some(&caller) = message.tool_call_id.as_ref().and_then(|id| callers.get(id)) {
                last_result[caller] = index;
            }
        }
        let mut cuts = Vec::new();
        let mut answered_until = self.first_cut();
        for (index, message) in self.messages.iter().enumerate() {
            if index > answered_until && message.role != Role::Tool {
                cuts.push(index);
            }
            answered_until = answered_until.max(last_result[index]);
        }
        cuts
    }

    /// Where to truncate, at `earliest` or later, so that the cut holds for many more turns.
    ///
    /// Each cut has a rank, like the marks on a ruler: the largest power of two of which the bytes since the previous cut pass a multiple.
    /// Counted from the conversation's start, no rank changes as it grows, so the best cut in a wide range stays the best until it no longer fits.
    pub fn steady_cut(
        &self,
        cuts: &[usize],
        earliest: usize,
        estimates: &Estimates,
    ) -> Option<usize> {
        let earliest = earliest.max(estimates.first);
        let most = estimates.tail(*cuts.iter().find(|&&cut| cut >= earliest)?);
        let is_in_range =
            |cut: usize| cut >= earliest && estimates.tail(cut) * LEAST_KEPT_SHARE >= most;
        let begins_turn = |cut: usize| self.messages[cut].role == Role::User;
        let only_turns = cuts.iter().any(|&cut| is_in_range(cut) && begins_turn(cut));

        let mut best = None;
        let mut previous = 0;
        let mut offset = 0_usize;
        for &cut in cuts.iter().filter(|&&cut| begins_turn(cut) || !only_turns) {
            // Only contents count, as clients differ in whether they send reasoning and ids again.
            let bytes: usize = self.messages[previous..cut]
                .iter()
                .map(|message| message.content.len() + MESSAGE_BYTES)
                .sum();
            let rank = (offset ^ (offset + bytes)).ilog2();
            if is_in_range(cut) && best.is_none_or(|(best_rank, _)| rank > best_rank) {
                best = Some((rank, cut));
            }
            previous = cut;
            offset += bytes;
        }
        best.map(|(_, cut)| cut)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ToolCall;

    #[test]
    fn no_cut_parts_a_call_from_its_result_and_a_cut_in_a_turn_keeps_its_task() {
        let [first, second] = ["a", "b"].map(|id| ToolCall::new(id, "f", Default::default()));
        let calling = |call: &ToolCall| Message {
            tool_calls: vec![call.clone()],
            ..Message::assistant("")
        };
        let messages = [
            Message::system("rules"),
            Message::user("task"),
            calling(&first),
            Message::user("meanwhile"),
            Message::tool_result(&first, "1"),
            calling(&second),
            Message::tool_result(&second, "2"),
            Message::assistant("done"),
            Message::user("next"),
        ];
        let conversation = Conversation {
            messages: messages.map(Counted::new).into(),
            ..Conversation::default()
        };
        assert_eq!(conversation.cuts(), [2, 5, 7, 8]);
        let shown = |cut| {
            Vec::from_iter(
                conversation
                    .shown_from(cut)
                    .messages
                    .iter()
                    .map(|message| message.content.clone()),
            )
        };
        assert_eq!(shown(7), ["rules", "meanwhile", "done", "next"]);
        assert_eq!(shown(8), ["rules", "next"]);
        assert_eq!(shown(1).len(), 9);
    }
}
