//! How a model writes tool calls and reasoning, which is detected from its template and its tokenizer.

use std::collections::HashMap;

use serde_json::json;
use tokenizers::Tokenizer;

use super::template::spaced_json;
use crate::chat::counted::Counted;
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
pub(super) enum ToolCallFormat {
    /// `{"name", "arguments"}` between two delimiters.
    Qwen,
    /// `{"name", "parameters"}` as the whole reply.
    Llama,
    /// `call:name{key:value}` between two delimiters, with a third for quotes.
    Gemma,
    /// The template knows of no tools. `{"name", "arguments"}` as the whole reply, one to a line.
    Plain,
}

/// A token that opens or closes a part of a reply.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Delimiter {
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

pub(super) struct ChatFormat {
    pub calls: ToolCallFormat,
    delimiters: HashMap<Delimiter, u32>,
}

impl ToolCallFormat {
    /// Whether a call is told from text by its JSON alone.
    pub fn is_bare(self) -> bool {
        matches!(self, Self::Llama | Self::Plain)
    }
}

impl ChatFormat {
    pub fn new(tokenizer: &Tokenizer, template: &str) -> Self {
        // A set of delimiters counts only if the tokenizer has them all, and the template writes them all.
        let find = |spellings: &[(Delimiter, &str)]| -> Option<Vec<(Delimiter, u32)>> {
            let token = |text| {
                tokenizer
                    .token_to_id(text)
                    .filter(|_| template.contains(text))
            };
            spellings
                .iter()
                .map(|&(delimiter, text)| Some((delimiter, token(text)?)))
                .collect()
        };
        let reasoning = find(&[
            (Delimiter::ReasoningOpen, "<think>"),
            (Delimiter::ReasoningClose, "</think>"),
        ])
        .or_else(|| {
            find(&[
                (Delimiter::ReasoningOpen, "<|channel>"),
                (Delimiter::ReasoningClose, "<channel|>"),
            ])
        });
        let gemma = find(&[
            (Delimiter::CallOpen, "<|tool_call>"),
            (Delimiter::CallClose, "<tool_call|>"),
            (Delimiter::Quote, GEMMA_QUOTE),
        ]);
        // Qwen3-Coder has the same delimiters around XML.
        let qwen = find(&[
            (Delimiter::CallOpen, "<tool_call>"),
            (Delimiter::CallClose, "</tool_call>"),
        ])
        .filter(|_| !template.contains("<function="));
        let calls = if gemma.is_some() {
            ToolCallFormat::Gemma
        } else if qwen.is_some() {
            ToolCallFormat::Qwen
        } else if template.contains("ipython") && template.contains("tool_calls") {
            ToolCallFormat::Llama
        } else {
            ToolCallFormat::Plain
        };
        let delimiters = [reasoning, gemma.or(qwen)]
            .into_iter()
            .flatten()
            .flatten()
            .collect();
        Self { calls, delimiters }
    }

    pub fn token(&self, delimiter: Delimiter) -> Option<u32> {
        self.delimiters.get(&delimiter).copied()
    }

    pub fn delimiter(&self, token: u32) -> Option<Delimiter> {
        self.delimiters
            .iter()
            .find_map(|(delimiter, id)| (*id == token).then_some(*delimiter))
    }

    pub fn reasoning_after(&self, prompt: &[u32]) -> Reasoning {
        match prompt
            .iter()
            .rev()
            .take(PROMPT_TAIL)
            .find_map(|&token| self.delimiter(token))
        {
            Some(Delimiter::ReasoningOpen) => Reasoning::Open,
            Some(Delimiter::ReasoningClose) => Reasoning::Excluded,
            _ if self.delimiters.contains_key(&Delimiter::ReasoningOpen) => Reasoning::Possible,
            _ => Reasoning::Excluded,
        }
    }
}

/// Puts tools, calls and results into the three roles that every template knows.
pub(super) fn without_tool_roles(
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
