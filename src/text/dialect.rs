//! How a model spells tool calls and reasoning. Its template and its tokenizer tell.

use std::collections::HashMap;

use serde_json::json;
use tokenizers::Tokenizer;

use super::template::spaced_json;
use crate::counted::Counted;
use crate::{Message, Role, Tool};

/// Tokens that give a prompt its structure, though a tokenizer may not call them special.
pub(super) const STRUCTURAL: [&str; 13] = [
    "<tool_call>",
    "</tool_call>",
    "<tool_response>",
    "</tool_response>",
    "<think>",
    "</think>",
    "<|tool_call>",
    "<tool_call|>",
    "<|tool_response>",
    "<tool_response|>",
    "<|channel>",
    "<channel|>",
    GEMMA_QUOTE,
];
pub(super) const GEMMA_QUOTE: &str = "<|\"|>";
/// A template that opens or skips the reasoning does so within this many tokens of the prompt's end.
const PROMPT_TAIL: usize = 4;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Calls {
    /// `{"name", "arguments"}` between two marks.
    Qwen,
    /// `{"name", "parameters"}` as the whole reply.
    Llama,
    /// `call:name{key:value}` between two marks, with a third for quotes.
    Gemma,
    /// The template knows of no tools. `{"name", "arguments"}` as the whole reply, one to a line.
    Plain,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Mark {
    CallOpen,
    CallClose,
    Quote,
    ReasoningOpen,
    ReasoningClose,
}

/// Where the reasoning stands when a reply begins.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Reasoning {
    Open,
    Possible,
    Excluded,
}

pub(super) struct Dialect {
    pub calls: Calls,
    marks: HashMap<Mark, u32>,
}

impl Calls {
    /// Whether a call is told from text by its JSON alone.
    pub fn is_bare(self) -> bool {
        matches!(self, Self::Llama | Self::Plain)
    }
}

impl Dialect {
    pub fn new(tokenizer: &Tokenizer, template: &str) -> Self {
        let mut marks = HashMap::new();
        let mut learn = |pairs: &[(Mark, &str)]| {
            let ids = pairs.iter().map(|&(mark, text)| {
                Some((
                    mark,
                    tokenizer
                        .token_to_id(text)
                        .filter(|_| template.contains(text))?,
                ))
            });
            ids.collect::<Option<Vec<_>>>()
                .map(|ids| marks.extend(ids))
                .is_some()
        };
        let _ = learn(&[
            (Mark::ReasoningOpen, "<think>"),
            (Mark::ReasoningClose, "</think>"),
        ]) || learn(&[
            (Mark::ReasoningOpen, "<|channel>"),
            (Mark::ReasoningClose, "<channel|>"),
        ]);
        let calls = if learn(&[
            (Mark::CallOpen, "<|tool_call>"),
            (Mark::CallClose, "<tool_call|>"),
            (Mark::Quote, GEMMA_QUOTE),
        ]) {
            Calls::Gemma
        // Qwen3-Coder has the same marks around XML.
        } else if !template.contains("<function=")
            && learn(&[
                (Mark::CallOpen, "<tool_call>"),
                (Mark::CallClose, "</tool_call>"),
            ])
        {
            Calls::Qwen
        } else if template.contains("ipython") && template.contains("tool_calls") {
            Calls::Llama
        } else {
            Calls::Plain
        };
        Self { calls, marks }
    }

    pub fn token(&self, mark: Mark) -> Option<u32> {
        self.marks.get(&mark).copied()
    }

    pub fn mark(&self, token: u32) -> Option<Mark> {
        self.marks
            .iter()
            .find_map(|(mark, id)| (*id == token).then_some(*mark))
    }

    pub fn reasoning_after(&self, prompt: &[u32]) -> Reasoning {
        match prompt
            .iter()
            .rev()
            .take(PROMPT_TAIL)
            .find_map(|&token| self.mark(token))
        {
            Some(Mark::ReasoningOpen) => Reasoning::Open,
            Some(Mark::ReasoningClose) => Reasoning::Excluded,
            _ if self.marks.contains_key(&Mark::ReasoningOpen) => Reasoning::Possible,
            _ => Reasoning::Excluded,
        }
    }
}

/// Puts tools, calls and results into the three roles that every template knows.
pub(super) fn in_plain_words(
    messages: &[Counted<Message>],
    tools: &[Tool],
) -> Vec<Counted<Message>> {
    let mut plain = Vec::with_capacity(messages.len() + 1);
    let mut names = HashMap::new();
    // Many templates insist that roles alternate, so results in a row become one message.
    for run in messages.chunk_by(|a, b| a.role == Role::Tool && b.role == Role::Tool) {
        let message = &run[0];
        for call in &message.tool_calls {
            names.insert(&call.id, call.name.as_str());
        }
        if message.role == Role::Tool {
            let results = run.iter().map(|result| {
                let name = result.tool_call_id.as_ref().and_then(|id| names.get(id));
                // One long name could otherwise be copied for any number of results.
                format!(
                    "{:.256} returned: {}",
                    name.unwrap_or(&"The tool"),
                    result.content
                )
            });
            plain.push(Counted::new(Message::user(
                Vec::from_iter(results).join("\n"),
            )));
        } else if message.tool_calls.is_empty() {
            plain.push(message.clone());
        } else {
            let calls = message.tool_calls.iter().map(|call| {
                spaced_json(&json!({ "name": call.name, "arguments": call.arguments }))
            });
            let content = Some(message.content.clone()).filter(|text| !text.is_empty());
            let lines: Vec<_> = content.into_iter().chain(calls).collect();
            plain.push(Counted::new(Message {
                reasoning: message.reasoning.clone(),
                ..Message::new(message.role, lines.join("\n"))
            }));
        }
    }
    if !tools.is_empty() {
        let list = tools.iter().map(|tool| spaced_json(&json!({ "name": tool.name, "description": tool.description, "parameters": tool.parameters })));
        let offer = format!(
            "You can call these tools:\n{}\nTo call one, reply with only {{\"name\": its name, \"arguments\": an object}}.",
            list.collect::<Vec<_>>().join("\n")
        );
        match plain.first_mut().filter(|first| first.role == Role::System) {
            Some(system) => {
                *system = Counted::new(Message::system(format!("{}\n\n{offer}", system.content)));
            }
            None => plain.insert(0, Counted::new(Message::system(offer))),
        }
    }
    plain
}
