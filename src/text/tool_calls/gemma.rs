//! Gemma 4's format: `<|tool_call>call:weather{city:<|"|>Oslo<|"|>}<tool_call|>`.
//!
//! Arguments are JSON with bare, sorted keys, and a token for a quote that needs no escapes.

use super::gemma_grammar::{Rules, any_value_rules};
use super::{CallEvent, CallGrammar, CallReader, Markers, Progress, ToolCallFormat, literal};
use crate::Tool;
use crate::chat::counted::Counted;
use crate::chat::json_scanner::push_escaped;
use crate::chat::tools::INPUT_KEY;
use crate::text::grammar::{enforceable, input_rule};

const OPEN: &str = "<|tool_call>";
const CLOSE: &str = "<tool_call|>";
const QUOTE: &str = "<|\"|>";
const NAME_PREFIX: &str = "call:";

pub(super) struct Gemma;

impl ToolCallFormat for Gemma {
    fn markers(&self) -> Markers {
        Markers {
            has_channels: false,
            open: Some(OPEN),
            close: Some(CLOSE),
            inner: &[QUOTE],
            // After its calls, Gemma opens the result and waits for it.
            end_of_reply: Some("<|tool_response>"),
        }
    }

    fn is_used_by(&self, template: &str) -> bool {
        [OPEN, CLOSE, QUOTE]
            .iter()
            .all(|marker| template.contains(marker))
    }

    fn reader(&self, _: &Counted<Vec<Tool>>) -> Box<dyn CallReader> {
        Box::<Reader>::default()
    }

    fn grammar(&self, spec: &CallGrammar<'_>) -> Result<String, String> {
        let [open, close, quote] = [OPEN, CLOSE, QUOTE].map(spec.marker);
        let mut rules = any_value_rules(&quote);
        let mut alternatives = Vec::new();
        for (index, tool) in spec.tools.iter().enumerate() {
            let rule = format!("tool{index}");
            rules += &match input_rule(tool, false)? {
                Some(input) => format!(
                    "{rule}: \"{{{INPUT_KEY}:\" {quote} {rule}_input {quote} \"}}\"\n{rule}_input: {input}\n"
                ),
                None => Rules::of(&enforceable(&tool.parameters), &rule, &quote)?,
            };
            alternatives.push(format!(
                "{} {rule}",
                literal(&format!("{NAME_PREFIX}{}", tool.name))
            ));
        }
        let calls = spec.repeated("call", "");
        Ok(rules
            + &format!(
                "calls: {calls}\ncall: {open} ({}) {close}\n",
                alternatives.join(" | ")
            ))
    }
}

#[derive(Default)]
struct Reader {
    /// The name, key or scalar that is being read.
    word: String,
    depth: usize,
    is_in_string: bool,
    has_ended: bool,
}

impl CallReader for Reader {
    fn push(&mut self, c: char, events: &mut Vec<CallEvent>) -> Progress {
        let mut json = String::new();
        if self.has_ended {
            return if c.is_whitespace() {
                Progress::Settled
            } else {
                Progress::Invalid
            };
        } else if self.is_in_string {
            push_escaped(c, &mut json);
        } else if self.depth == 0 && c == '{' {
            let word = std::mem::take(&mut self.word);
            let Some(name) = word.strip_prefix(NAME_PREFIX) else {
                return Progress::Invalid;
            };
            events.push(CallEvent::Start(name.trim().into()));
            self.depth = 1;
            json.push(c);
        } else if self.depth == 0 || !"{}[],:".contains(c) {
            self.word.push(c);
            return Progress::Pending;
        } else {
            let word = std::mem::take(&mut self.word);
            json = match word.trim() {
                key if c == ':' && !key.is_empty() => literal(key),
                scalar => scalar.into(),
            };
            json.push(c);
            self.depth += usize::from("{[".contains(c));
            self.depth -= usize::from("}]".contains(c));
        }
        events.push(CallEvent::Arguments(json));
        if self.depth > 0 {
            return Progress::Pending;
        }
        self.has_ended = true;
        events.push(CallEvent::End);
        Progress::Settled
    }

    fn push_marker(&mut self, events: &mut Vec<CallEvent>) -> Progress {
        if self.depth == 0 {
            return Progress::Invalid;
        }
        self.is_in_string = !self.is_in_string;
        events.push(CallEvent::Arguments("\"".into()));
        Progress::Pending
    }
}
