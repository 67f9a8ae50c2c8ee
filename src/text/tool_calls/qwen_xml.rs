//! Qwen3-Coder's format. Strings are written raw, so only a parameter's schema tells `7` from `"7"`.
//!
//! ```text
//! <tool_call>
//! <function=weather>
//! <parameter=city>
//! Oslo
//! </parameter>
//! </function>
//! </tool_call>
//! ```

use serde_json::Value;

use super::hermes::{Hermes, marked_calls};
use super::qwen_xml_grammar::{AllowedValues, call_rules, json_schemas};
use super::{CallEvent, CallGrammar, CallReader, Markers, Progress, ToolCallFormat, literal};
use crate::Tool;
use crate::chat::counted::Counted;
use crate::chat::json_scanner::push_escaped;

pub(super) const FUNCTION: &str = "<function=";
pub(super) const FUNCTION_END: &str = "</function>";
pub(super) const PARAMETER: &str = "<parameter=";
pub(super) const PARAMETER_END: &str = "\n</parameter>";

pub(super) struct QwenXml;

impl ToolCallFormat for QwenXml {
    fn markers(&self) -> Markers {
        Hermes.markers()
    }

    fn is_used_by(&self, template: &str) -> bool {
        Hermes.is_used_by(template) && template.contains(FUNCTION)
    }

    fn reader(&self, tools: &Counted<Vec<Tool>>) -> Box<dyn CallReader> {
        Box::new(Reader {
            tools: tools.clone(),
            function: None,
            has_arguments: false,
            value: None,
            pending: String::new(),
        })
    }

    /// After some text, the models often leave the opening marker out.
    fn may_begin_unmarked(&self, first: char, is_first_line: bool) -> bool {
        first == '<' || Hermes.may_begin_unmarked(first, is_first_line)
    }

    fn grammar(&self, spec: &CallGrammar<'_>) -> Result<String, String> {
        Ok(marked_calls(spec) + &call_rules(&spec.tools)?)
    }

    fn compiled_schemas(&self, parameters: &Value) -> Result<Vec<Value>, String> {
        let mut schemas = Hermes.compiled_schemas(parameters)?;
        schemas.extend(json_schemas(parameters)?);
        Ok(schemas)
    }
}

struct Reader {
    tools: Counted<Vec<Tool>>,
    /// The index of the tool whose call is open.
    function: Option<usize>,
    has_arguments: bool,
    value: Option<OpenValue>,
    /// The tag so far, or the part of a value that has not been passed on.
    pending: String,
}

struct OpenValue {
    allowed: AllowedValues,
    has_begun: bool,
}

impl CallReader for Reader {
    fn push(&mut self, c: char, events: &mut Vec<CallEvent>) -> Progress {
        if self.value.is_some() {
            self.push_value(c, events);
            return Progress::Pending;
        } else if c.is_whitespace() && self.pending.is_empty() {
            return Progress::Pending;
        }
        self.pending.push(c);
        let expected: &[&str] = match self.function {
            None => &[FUNCTION],
            Some(_) => &[PARAMETER, FUNCTION_END],
        };
        let fits = |tag: &&str| tag.starts_with(&self.pending) || self.pending.starts_with(tag);
        if c == '\n' || !expected.iter().any(fits) {
            return Progress::Invalid;
        } else if c != '>' {
            return Progress::Pending;
        }
        let tag = std::mem::take(&mut self.pending);
        match (self.function, tag[..tag.len() - 1].split_once('=')) {
            (None, Some((_, name))) => {
                self.function = self.tools.iter().position(|tool| tool.name == name.trim());
                self.has_arguments = false;
                events.extend([
                    CallEvent::Start(name.trim().into()),
                    CallEvent::Arguments("{".into()),
                ]);
            }
            (Some(tool), Some((_, key))) => self.begin_value(tool, key, events),
            (_, None) => {
                self.finish(events);
                return Progress::Settled;
            }
        }
        Progress::Pending
    }

    fn finish(&mut self, events: &mut Vec<CallEvent>) {
        if self.value.is_none() && self.pending.is_empty() && self.function.take().is_some() {
            events.extend([CallEvent::Arguments("}".into()), CallEvent::End]);
        }
    }
}

impl Reader {
    fn begin_value(&mut self, tool: usize, key: &str, events: &mut Vec<CallEvent>) {
        let parameters = &self.tools[tool].parameters;
        let allowed = AllowedValues::of(parameters, &parameters["properties"][key]);
        let comma = if self.has_arguments { "," } else { "" };
        let quote = if allowed.are_all_strings() { "\"" } else { "" };
        events.push(CallEvent::Arguments(format!(
            "{comma}{}:{quote}",
            literal(key)
        )));
        self.has_arguments = true;
        self.value = Some(OpenValue {
            allowed,
            has_begun: false,
        });
    }

    fn push_value(&mut self, c: char, events: &mut Vec<CallEvent>) {
        let value = self.value.as_mut().expect("a value is open");
        let is_opening_newline = !value.has_begun && c == '\n';
        value.has_begun = true;
        if is_opening_newline {
            return;
        }
        self.pending.push(c);
        // The newline before the closing tag may be missing.
        let ends = [PARAMETER_END, PARAMETER_END.trim_start()];
        let whole = ends.iter().find_map(|end| self.pending.strip_suffix(end));
        let mut json = String::new();
        if let Some(text) = whole {
            json = match value.allowed.are_all_strings() {
                true => literal(text).split_off(1),
                false => typed(text, &value.allowed).to_string(),
            };
            self.pending.clear();
            self.value = None;
        } else if value.allowed.are_all_strings() {
            while !ends.iter().any(|end| end.starts_with(&self.pending)) {
                push_escaped(self.pending.remove(0), &mut json);
            }
        }
        events.push(CallEvent::Arguments(json));
    }
}

/// The value that `text` spells. The template writes Python's constants, and so may the model.
fn typed(text: &str, allowed: &AllowedValues) -> Value {
    let json = match text.trim() {
        "True" => "true",
        "False" => "false",
        "None" => "null",
        other => other,
    };
    match serde_json::from_str(json) {
        Ok(value) if allowed.prefers_to_text(&value) => value,
        _ => text.into(),
    }
}
