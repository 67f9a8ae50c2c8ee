//! The reasoning parser and the tool parser: they split a chat reply, as it comes, into text, reasoning and
//! tool calls. What looks like a call and does not parse as one stays text.

use serde_json::{Map, Value};

use super::chat_format::{Delimiter, GEMMA_QUOTE, Reasoning, ToolCallFormat};
use super::gemma;
use crate::chat::json::{JsonSize, MAX_JSON_DEPTH};

/// A tool's name, and its arguments.
pub(super) type Call = (String, Map<String, Value>);

#[derive(Default)]
pub(super) struct ParsedDelta {
    pub text: String,
    pub reasoning: String,
    pub calls: Vec<Call>,
}

pub(super) struct ReplyParser {
    calls: ToolCallFormat,
    /// The tools that may be called.
    names: Vec<String>,
    state: State,
    /// White space, which is dropped if a delimiter or a call follows.
    held: String,
    drops_space: bool,
    has_text: bool,
}

enum State {
    Text,
    /// Gemma's first line names the channel.
    ChannelName,
    Reasoning,
    /// The text of a call so far, cut at Gemma's quotes.
    Call(Vec<String>),
}

fn json_call(mut value: Value) -> Option<Call> {
    let fields = value.as_object_mut()?;
    let arguments = fields
        .remove("arguments")
        .or_else(|| fields.remove("parameters"))?;
    Some((
        fields.get("name")?.as_str()?.into(),
        serde_json::from_value(arguments).ok()?,
    ))
}

/// Objects with white space or semicolons between them.
fn json_calls(mut text: &str) -> Option<Vec<Call>> {
    let mut calls = Vec::new();
    loop {
        text = text.trim_start_matches(|c: char| c.is_whitespace() || c == ';');
        let mut values = serde_json::Deserializer::from_str(text).into_iter();
        let Some(value) = values.next() else {
            return Some(calls).filter(|calls| !calls.is_empty());
        };
        calls.push(json_call(value.ok()?)?);
        text = &text[values.byte_offset()..];
    }
}

impl ReplyParser {
    pub fn new(calls: ToolCallFormat, names: Vec<String>, reasoning: Reasoning) -> Self {
        let is_open = reasoning == Reasoning::Open;
        Self {
            calls,
            names,
            state: if is_open {
                State::Reasoning
            } else {
                State::Text
            },
            held: String::new(),
            drops_space: is_open,
            has_text: false,
        }
    }

    /// Whether a delimiter means anything here. If not, it is text like any other.
    pub fn expects(&self, delimiter: Delimiter) -> bool {
        match (&self.state, delimiter) {
            (State::Text, Delimiter::ReasoningOpen) => true,
            (State::Text, Delimiter::CallOpen) => !self.names.is_empty(),
            (State::ChannelName | State::Reasoning, Delimiter::ReasoningClose) => true,
            (State::Call(_), Delimiter::Quote | Delimiter::CallClose) => true,
            _ => false,
        }
    }

    /// Takes a delimiter that it [expects](Self::expects).
    pub fn delimiter(&mut self, delimiter: Delimiter, parts: &mut ParsedDelta) {
        match (&mut self.state, delimiter) {
            (State::Call(segments), Delimiter::Quote) => segments.push(String::new()),
            (State::Call(_), _) => self.end_call(parts),
            (_, Delimiter::CallOpen) => self.state = State::Call(vec![String::new()]),
            (_, delimiter) => {
                self.held = String::new();
                self.drops_space = true;
                self.state = match (delimiter, self.calls) {
                    (Delimiter::ReasoningOpen, ToolCallFormat::Gemma) => State::ChannelName,
                    (Delimiter::ReasoningOpen, _) => State::Reasoning,
                    _ => State::Text,
                };
            }
        }
    }

    pub fn text(&mut self, text: &str, parts: &mut ParsedDelta) {
        match &mut self.state {
            State::Call(segments) => segments
                .last_mut()
                .expect("a call has a segment")
                .push_str(text),
            State::ChannelName => {
                if let Some((_, rest)) = text.split_once('\n') {
                    self.state = State::Reasoning;
                    self.text(rest, parts);
                }
            }
            State::Reasoning => self.pass(text, &mut parts.reasoning),
            State::Text if self.names.is_empty() && !self.drops_space => {
                parts.text += &(std::mem::take(&mut self.held) + text)
            }
            State::Text
                if self.calls.is_bare()
                    && !self.names.is_empty()
                    && !self.has_text
                    && text.trim_start().starts_with('{') =>
            {
                self.state = State::Call(vec![text.into()]);
            }
            State::Text => {
                self.has_text |= !text.trim().is_empty();
                self.pass(text, &mut parts.text);
            }
        }
    }

    pub fn finish(&mut self, parts: &mut ParsedDelta) {
        self.end_call(parts);
        if matches!(self.state, State::Text) {
            parts.text += &std::mem::take(&mut self.held);
        }
    }

    fn pass(&mut self, mut text: &str, out: &mut String) {
        if self.drops_space {
            text = text.trim_start();
            self.drops_space = text.is_empty();
        }
        let (words, space) = text.split_at(text.trim_end().len());
        if !words.is_empty() {
            *out += &(std::mem::take(&mut self.held) + words);
        }
        self.held += space;
    }

    fn end_call(&mut self, parts: &mut ParsedDelta) {
        let State::Call(segments) = &self.state else {
            return;
        };
        let calls = match self.calls {
            ToolCallFormat::Gemma => gemma::parse_call(segments).map(|call| vec![call]),
            _ => json_calls(&segments[0]),
        };
        let is_valid = |(name, arguments): &Call| {
            self.names.contains(name) && JsonSize::of_object(arguments).depth <= MAX_JSON_DEPTH
        };
        match calls.filter(|calls| calls.iter().all(is_valid)) {
            Some(calls) => {
                parts.calls.extend(calls);
                self.held = String::new();
                self.drops_space = true;
            }
            None => parts.text += &(std::mem::take(&mut self.held) + &segments.join(GEMMA_QUOTE)),
        }
        self.state = State::Text;
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    /// `⟦` and `⟧` stand for a call's delimiters, `«` and `»` for reasoning's, and `¦` for Gemma's quote.
    fn split(calls: ToolCallFormat, reasoning: Reasoning, sample: &str) -> (String, String, Value) {
        let mut parser = ReplyParser::new(calls, vec!["get".into(), "put".into()], reasoning);
        let mut parts = ParsedDelta::default();
        let delimiters = [
            ('⟦', Delimiter::CallOpen),
            ('⟧', Delimiter::CallClose),
            ('¦', Delimiter::Quote),
            ('«', Delimiter::ReasoningOpen),
            ('»', Delimiter::ReasoningClose),
        ];
        for c in sample.chars() {
            match delimiters
                .iter()
                .find(|(sign, delimiter)| *sign == c && parser.expects(*delimiter))
            {
                Some((_, delimiter)) => parser.delimiter(*delimiter, &mut parts),
                None => parser.text(&c.to_string(), &mut parts),
            }
        }
        parser.finish(&mut parts);
        (parts.text, parts.reasoning, json!(parts.calls))
    }

    #[test]
    fn qwen_reasons_speaks_and_calls() {
        let sample = "«\nTwo steps.\n\nGo.\n»\n\nOn it.\n⟦\n{\"name\": \"get\", \"arguments\": {\"k\": \"}\"}}\n⟧\n⟦\n{\"name\": \"put\", \"arguments\": {}}\n⟧";
        let expected = (
            "On it.".into(),
            "Two steps.\n\nGo.".into(),
            json!([["get", { "k": "}" }], ["put", {}]]),
        );
        assert_eq!(
            split(ToolCallFormat::Qwen, Reasoning::Possible, sample),
            expected
        );
        assert_eq!(
            split(
                ToolCallFormat::Qwen,
                Reasoning::Open,
                &sample['«'.len_utf8()..]
            ),
            expected
        );
    }

    #[test]
    fn gemma_has_a_syntax_of_its_own() {
        let sample = "«thought\nLook it up.\n»⟦call:get{deep:{list:[1,¦a:\"b\",{¦,null]},ok:true,x:-1.5}⟧⟦call:put{}⟧";
        let calls = json!([["get", { "deep": { "list": [1, "a:\"b\",{", null] }, "ok": true, "x": -1.5 }], ["put", {}]]);
        assert_eq!(
            split(ToolCallFormat::Gemma, Reasoning::Possible, sample),
            (String::new(), "Look it up.".into(), calls)
        );
    }

    #[test]
    fn a_bare_call_is_the_whole_reply() {
        let llama = r#"{"name": "get", "parameters": {"k": 1}}; {"name": "put", "parameters": {}}"#;
        let plain = " {\"name\": \"get\", \"arguments\": {\"k\": 1}}\n{\"name\": \"put\", \"arguments\": {}}\n";
        for (calls, sample) in [
            (ToolCallFormat::Llama, llama),
            (ToolCallFormat::Plain, plain),
        ] {
            assert_eq!(
                split(calls, Reasoning::Excluded, sample),
                (
                    String::new(),
                    String::new(),
                    json!([["get", { "k": 1 }], ["put", {}]])
                )
            );
        }
    }

    #[test]
    fn what_is_no_call_stays_text() {
        for sample in [
            r#" {"name": "Ann", "arguments": {}}"#,
            r#"{"name": "get", "argu"#,
            "See {\"name\": \"get\", \"arguments\": {}} \n",
            "{}",
        ] {
            assert_eq!(
                split(ToolCallFormat::Plain, Reasoning::Excluded, sample),
                (sample.into(), String::new(), json!([]))
            );
        }
        assert_eq!(
            split(ToolCallFormat::Qwen, Reasoning::Possible, "So ⟦{oops⟧ on").0,
            "So {oops on"
        );
    }
}
