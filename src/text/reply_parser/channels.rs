//! Reads the headers of the [harmony] format, which say whether the message that follows is reasoning, text or a call.

use super::{Delimiter, ParsedDelta, ReplyParser};
use crate::chat::tools::MAX_NAME_BYTES;
use crate::text::tool_calls::harmony;

/// What runs on for longer is taken for text.
const MAX_HEADER_BYTES: usize = 64 + MAX_NAME_BYTES;

/// A header so far.
#[derive(Default)]
pub(super) struct Header {
    /// It has a space for each marker.
    words: String,
    has_marker: bool,
}

impl ReplyParser {
    /// Takes one of harmony's markers.
    pub(super) fn channel_marker(&mut self, spelling: &str, parts: &mut ParsedDelta) {
        match (spelling, &mut self.header) {
            (harmony::MESSAGE, _) => {
                if let Some(header) = self.header.take() {
                    self.begin_message(&header.words, parts);
                }
            }
            (harmony::CONSTRAIN, None) => {}
            (harmony::CHANNEL | harmony::CONSTRAIN, Some(header)) => {
                header.words.push(' ');
                header.has_marker = true;
            }
            // The model may leave out the end of one message, or the start of the next.
            _ => {
                self.abandon_header(parts);
                self.end_call(parts);
                self.header = Some(Header {
                    words: String::new(),
                    has_marker: spelling != harmony::END,
                });
            }
        }
    }

    /// Takes a character if a header is open, and says whether one was.
    pub(super) fn read_header(&mut self, c: char, parts: &mut ParsedDelta) -> bool {
        let Some(header) = &mut self.header else {
            return false;
        };
        header.words.push(c);
        if header.words.len() > MAX_HEADER_BYTES {
            header.has_marker = false;
            self.abandon_header(parts);
        }
        true
    }

    /// Ends a header that no message follows. If it has nothing of a header, the model meant it as text.
    pub(super) fn abandon_header(&mut self, parts: &mut ParsedDelta) {
        let is_text = |header: &Header| {
            let words = header.words.trim();
            !header.has_marker && !"to=".starts_with(words) && !words.starts_with("to=")
        };
        if let Some(header) = self.header.take().filter(is_text) {
            self.begin_message("", parts);
            self.text(&header.words, parts);
        }
    }

    /// A message to anything but one of the callable tools, such as a built-in browser, is read like any other of its channel.
    fn begin_message(&mut self, header: &str, parts: &mut ParsedDelta) {
        let mut words = header.split_whitespace();
        let is_analysis = words.clone().any(|word| word == "analysis");
        let name =
            words.find_map(|word| word.strip_prefix("to=")?.strip_prefix(harmony::FUNCTIONS));
        let settings = &self.settings;
        let name = name.filter(|name| {
            settings
                .callable
                .iter()
                .any(|&index| settings.tools[index].name == *name)
        });
        let is_reasoning = is_analysis && name.is_none();
        self.delimiter(
            if is_reasoning {
                Delimiter::ReasoningOpen
            } else {
                Delimiter::ReasoningClose
            },
            parts,
        );
        if let Some(name) = name {
            self.delimiter(Delimiter::CallOpen, parts);
            self.text(&format!("{name} "), parts);
        } else if (is_reasoning && self.has_reasoning) || (!is_reasoning && self.has_text) {
            self.held.push_str("\n\n");
        }
        self.has_reasoning |= is_reasoning;
    }
}
