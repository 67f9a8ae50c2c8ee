//! How a model writes tool calls and reasoning, which is detected from its template and its tokenizer.

use tokenizers::Tokenizer;

use super::tool_calls::{FORMATS, Plain, ToolCallFormat, harmony};

/// Tokens that give a prompt its structure beside those of a format, though a tokenizer may not call them special.
const RESULT_MARKERS: [&str; 3] = ["<tool_response>", "</tool_response>", "<tool_response|>"];
const REASONING_FORMATS: [ReasoningFormat; 3] = [
    ReasoningFormat {
        open: "<think>",
        close: "</think>",
        names_channel: false,
    },
    ReasoningFormat {
        open: "[THINK]",
        close: "[/THINK]",
        names_channel: false,
    },
    ReasoningFormat {
        open: "<|channel>",
        close: "<channel|>",
        names_channel: true,
    },
];
/// A template that opens or skips the reasoning does so within this many tokens of the prompt's end.
const PROMPT_TAIL: usize = 4;

#[derive(Clone, Copy)]
pub(super) struct ReasoningFormat {
    pub open: &'static str,
    pub close: &'static str,
    /// The first line is the name of a channel, and no part of the reasoning.
    pub names_channel: bool,
}

/// A token that opens or closes a part of a reply.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Delimiter {
    CallOpen,
    CallClose,
    /// A marker inside a call, with its spelling.
    InCall(&'static str),
    /// A marker in or around a header, with its spelling.
    OfChannel(&'static str),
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
    pub calls: &'static dyn ToolCallFormat,
    /// The template has a format of its own for calls.
    pub is_native: bool,
    pub reasoning: Option<ReasoningFormat>,
    /// Each with its token and its spelling.
    delimiters: Vec<(Delimiter, u32, &'static str)>,
}

/// Whether a token with this spelling gives a prompt its structure in some format, so that only a template may write it.
pub(super) fn is_structural(spelling: &str) -> bool {
    let is_call_marker = |format: &&dyn ToolCallFormat| {
        let markers = format.markers();
        [markers.open, markers.close, markers.end_of_reply].contains(&Some(spelling))
            || markers.inner.contains(&spelling)
    };
    RESULT_MARKERS.contains(&spelling)
        || REASONING_FORMATS
            .iter()
            .any(|format| [format.open, format.close].contains(&spelling))
        || FORMATS.iter().any(is_call_marker)
}

impl ChatFormat {
    /// `shows_tools` says whether the template prints the tools that it is given.
    pub fn new(tokenizer: &Tokenizer, template: &str, shows_tools: bool) -> Self {
        let is_token = |spelling: &str| tokenizer.token_to_id(spelling).is_some();
        let reasoning = REASONING_FORMATS.into_iter().find(|format| {
            [format.open, format.close]
                .iter()
                .all(|marker| is_token(marker) && template.contains(marker))
        });
        let calls = FORMATS.iter().copied().find(|format| {
            let markers = format.markers();
            (shows_tools || markers.has_channels)
                && format.is_used_by(template)
                && markers.open.into_iter().chain(markers.close).all(is_token)
                && (!markers.has_channels
                    || [harmony::CHANNEL, harmony::MESSAGE]
                        .into_iter()
                        .all(is_token))
        });
        let is_native = calls.is_some();
        let calls = calls.unwrap_or(&Plain);

        let markers = calls.markers();
        let outer = [
            (Delimiter::CallOpen, markers.open),
            (Delimiter::CallClose, markers.close),
            (
                Delimiter::ReasoningOpen,
                reasoning.map(|format| format.open),
            ),
            (
                Delimiter::ReasoningClose,
                reasoning.map(|format| format.close),
            ),
        ];
        let inner = markers.inner.iter().map(|&spelling| {
            (
                if markers.has_channels {
                    Delimiter::OfChannel(spelling)
                } else {
                    Delimiter::InCall(spelling)
                },
                Some(spelling),
            )
        });
        let delimiters = outer
            .into_iter()
            .chain(inner)
            .filter_map(|(delimiter, spelling)| {
                Some((delimiter, tokenizer.token_to_id(spelling?)?, spelling?))
            });
        Self {
            calls,
            is_native,
            reasoning,
            delimiters: delimiters.collect(),
        }
    }

    /// Whether a call is told from text by its JSON alone.
    pub fn has_bare_calls(&self) -> bool {
        self.calls.markers().open.is_none() && !self.has_channels()
    }

    pub fn has_channels(&self) -> bool {
        self.calls.markers().has_channels
    }

    pub fn can_reason(&self) -> bool {
        self.reasoning.is_some() || self.has_channels()
    }

    /// The token of the delimiter with this spelling.
    pub fn token(&self, spelling: &str) -> Option<u32> {
        let found = self
            .delimiters
            .iter()
            .find(|(_, _, other)| *other == spelling);
        found.map(|&(_, token, _)| token)
    }

    pub fn delimiter(&self, token: u32) -> Option<Delimiter> {
        let found = self.delimiters.iter().find(|(_, other, _)| *other == token);
        found.map(|&(delimiter, ..)| delimiter)
    }

    pub fn reasoning_after(&self, prompt: &[u32]) -> Reasoning {
        let mut tail = prompt.iter().rev().take(PROMPT_TAIL);
        match tail.find_map(|&token| self.delimiter(token)) {
            Some(Delimiter::ReasoningOpen) => Reasoning::Open,
            Some(Delimiter::ReasoningClose) => Reasoning::Excluded,
            _ if self.can_reason() => Reasoning::Possible,
            _ => Reasoning::Excluded,
        }
    }
}
