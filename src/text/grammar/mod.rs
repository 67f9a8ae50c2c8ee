//! Constrained decoding: holds a reply to a JSON schema, a regular expression or a tool call, with llguidance.

mod divisor;
mod keywords;
mod matcher;
mod regex_cost;
mod schema_cost;

use std::sync::Arc;

use serde_json::{Value, json};

use super::chat_format::{ChatFormat, Delimiter, Reasoning, ToolCallFormat};
use super::gemma;
use crate::chat::counted::Counted;
use crate::chat::json::JsonSize;
use crate::{Error, Tool};
pub(super) use matcher::{Grammars, compile};
use regex_cost::regex_cost;
use schema_cost::schema_cost;

const MAX_SCHEMA_BYTES: usize = 64 << 10;
const MAX_SCHEMA_DEPTH: usize = 32;

/// What a reply's text must be.
#[derive(Debug, Clone, PartialEq)]
pub(crate) enum Format {
    Json(Arc<Value>),
    Regex(Arc<str>),
}

impl Format {
    pub fn check(&self) -> Result<(), Error> {
        match self {
            Self::Json(schema) => check_schema(schema),
            Self::Regex(pattern) => check_size("the length of the regex", pattern.len()),
        }
    }
}

fn check_size(name: &'static str, bytes: usize) -> Result<(), Error> {
    match bytes {
        ..=MAX_SCHEMA_BYTES => Ok(()),
        _ => Err(Error::invalid(
            name,
            bytes,
            format!("at most {MAX_SCHEMA_BYTES} bytes"),
        )),
    }
}

pub(crate) fn check_schema(schema: &Value) -> Result<(), Error> {
    let size = JsonSize::of(schema);
    if !schema.is_object() {
        return Err(Error::Constraint("a schema must be a JSON object".into()));
    } else if size.depth > MAX_SCHEMA_DEPTH {
        let allowed = format!("at most {MAX_SCHEMA_DEPTH}");
        return Err(Error::invalid(
            "the nesting of a schema",
            size.depth,
            allowed,
        ));
    }
    // The first is a lower bound, which spares a huge schema from being written out.
    check_size("the size of a schema", size.text_bytes + size.values)?;
    check_size("the size of a schema", schema.to_string().len())
}

/// Whether a reply may be text, and which.
pub(super) enum TextRule {
    Forbidden,
    Any,
    Matching(Format),
}

/// The replies that are allowed: text, or calls of the `callable` tools.
pub(super) struct GrammarSpec {
    pub reasoning: Reasoning,
    pub text: TextRule,
    /// The conversation's tools, and which of them may be called.
    pub offered: Counted<Vec<Tool>>,
    pub callable: Vec<usize>,
    pub several_calls: bool,
}

/// A call's JSON is spaced as templates write it, so the next turn finds its KV. Other JSON may be
/// indented, within a bound that keeps a weak model from writing nothing else.
pub(super) fn json_rule(schema: &Value, is_answer: bool) -> String {
    let mut schema = schema.clone();
    schema["x-guidance"] = match is_answer {
        true => json!({ "whitespace_pattern": r"( |\n[ \t]{0,20})", "coerce_one_of": true }),
        false => {
            json!({ "whitespace_flexible": false, "item_separator": ", ", "key_separator": ": ", "coerce_one_of": true, "lenient": true })
        }
    };
    format!("%json {schema}")
}

impl GrammarSpec {
    fn tools(&self) -> impl Iterator<Item = &Tool> {
        self.callable.iter().map(|&index| &self.offered[index])
    }

    /// Roughly how long its schemas and its regex are.
    fn source_bytes(&self) -> usize {
        let mut size = self.offered.size();
        match &self.text {
            TextRule::Matching(Format::Json(schema)) => size += JsonSize::of(schema),
            TextRule::Matching(Format::Regex(pattern)) => size.text_bytes += pattern.len(),
            _ => {}
        }
        size.text_bytes + size.values
    }

    /// An estimate of the time to compile it, in nanoseconds.
    fn compile_cost(&self) -> Result<f64, String> {
        let mut cost = match &self.text {
            TextRule::Matching(Format::Json(schema)) => {
                schema_cost(&keywords::for_response(schema)?)?
            }
            TextRule::Matching(Format::Regex(pattern)) => {
                let pattern = llguidance::regex_to_lark(pattern, "");
                keywords::check_regex(&pattern)?;
                regex_cost(&pattern)
            }
            _ => 0.0,
        };
        for tool in self.tools() {
            cost += schema_cost(&as_arguments(&tool.parameters))?;
        }
        Ok(cost)
    }

    fn lark(&self, chat_format: &ChatFormat) -> Result<String, String> {
        let delimiter = |delimiter| {
            chat_format
                .token(delimiter)
                .map_or(String::new(), |id| format!("<[{id}]>"))
        };
        let thought = format!(
            "TEXT? {} /\\n{{1,2}}/?",
            delimiter(Delimiter::ReasoningClose)
        );
        let opening = match self.reasoning {
            Reasoning::Open => thought,
            Reasoning::Possible => format!("({} {thought})?", delimiter(Delimiter::ReasoningOpen)),
            Reasoning::Excluded => String::new(),
        };
        let answers = [
            (!matches!(self.text, TextRule::Forbidden)).then_some("text"),
            self.callable.first().map(|_| "calls"),
        ];
        let mut lark = format!(
            "start: {opening} ({})\nTEXT: /(?s:.)+/\n",
            answers
                .into_iter()
                .flatten()
                .collect::<Vec<_>>()
                .join(" | ")
        );
        match &self.text {
            TextRule::Matching(Format::Json(schema)) => {
                lark += &format!(
                    "text: {}\n",
                    json_rule(&keywords::for_response(schema)?, true)
                )
            }
            TextRule::Matching(Format::Regex(pattern)) => {
                lark += &format!("text: /{}/\n", llguidance::regex_to_lark(pattern, ""))
            }
            TextRule::Any if chat_format.calls.is_bare() => lark += "text: /\\s*[^{\\s](?s:.)*/\n",
            TextRule::Any => lark += "text: TEXT calls?\n",
            TextRule::Forbidden => {}
        }
        if !self.callable.is_empty() {
            lark += &self.call_rules(
                chat_format.calls,
                [Delimiter::CallOpen, Delimiter::CallClose, Delimiter::Quote].map(delimiter),
            )?;
        }
        Ok(lark)
    }

    fn call_rules(
        &self,
        calls: ToolCallFormat,
        [open, close, quote]: [String; 3],
    ) -> Result<String, String> {
        let mut lark = String::new();
        let mut alternatives = Vec::new();
        for (index, tool) in self.tools().enumerate() {
            let Tool {
                name, parameters, ..
            } = tool;
            let rule = format!("tool{index}");
            let (before, after) = match calls {
                ToolCallFormat::Gemma => (format!("call:{name}"), None),
                ToolCallFormat::Qwen => (
                    format!("\n{{\"name\": \"{name}\", \"arguments\": "),
                    Some("}\n"),
                ),
                ToolCallFormat::Llama => (
                    format!("{{\"name\": \"{name}\", \"parameters\": "),
                    Some("}"),
                ),
                ToolCallFormat::Plain => (
                    format!("{{\"name\": \"{name}\", \"arguments\": "),
                    Some("}"),
                ),
            };
            alternatives.push(format!(
                "{} {rule} {}",
                json!(before),
                after.map_or(String::new(), |after| json!(after).to_string())
            ));
            lark += &match calls {
                ToolCallFormat::Gemma => {
                    gemma::Rules::of(&keywords::for_tool(parameters), &rule, &quote)?
                }
                _ => format!("{rule}: {}\n", json_rule(&as_arguments(parameters), false)),
            };
        }
        // Llama's template takes one call to a message.
        let more = match calls {
            ToolCallFormat::Gemma if self.several_calls => "call*",
            ToolCallFormat::Qwen | ToolCallFormat::Plain if self.several_calls => "(\"\\n\" call)*",
            _ => "",
        };
        if calls == ToolCallFormat::Gemma {
            lark += &gemma::any_value_rules(&quote);
        }
        Ok(lark
            + &format!(
                "calls: call {more}\ncall: {open} ({}) {close}\n",
                alternatives.join(" | ")
            ))
    }
}

/// Arguments are an object, and a function takes none that it does not name.
fn as_arguments(parameters: &Value) -> Value {
    let mut schema = keywords::for_tool(parameters);
    schema["type"] = "object".into();
    if schema.get("properties").is_some() && schema.get("additionalProperties").is_none() {
        schema["additionalProperties"] = false.into();
    }
    schema
}

fn refused(cause: impl ToString) -> Error {
    // Later lines quote the grammar, which the user did not write.
    let cause = cause.to_string();
    let line = cause.lines().next().unwrap_or_default();
    Error::Constraint(line[..line.floor_char_boundary(300)].into())
}
