//! Constrained decoding: holds a reply to a JSON schema, a regular expression or a tool call, with llguidance.

mod context_free;
mod divisor;
mod keywords;
mod matcher;
mod regex_cost;
mod schema_cost;

use std::sync::Arc;

use serde_json::{Value, json};

use super::chat_format::{ChatFormat, Reasoning};
use super::tool_calls::{CallGrammar, harmony};
use crate::chat::counted::Counted;
use crate::chat::json::JsonSize;
use crate::{Error, Tool};
use context_free::ContextFreeGrammar;
pub(crate) use keywords::enforceable;
pub(super) use matcher::{Grammars, compile};
use regex_cost::regex_cost;
use schema_cost::schema_cost;

pub(crate) const MAX_SCHEMA_BYTES: usize = 64 << 10;
const MAX_SCHEMA_DEPTH: usize = 32;
/// An answer's JSON may be indented, within a bound that keeps a weak model from writing nothing else.
const ANSWER_WHITESPACE: &str = r"( |\n[ \t]{0,20})";
/// Where calls have no marker, text may not begin with a JSON object, in a list or a code fence or neither.
const TEXT_UNLIKE_A_CALL: &str = r"text: UNLIKE_A_CALL
UNLIKE_A_CALL: /\s*\S(?s:.)*/ & ~/\s*(```\s*(json\s*)?)?(\[\s*)?\{(?s:.)*/
";

/// What a reply's text must be.
#[derive(Debug, Clone, PartialEq)]
pub(crate) enum Format {
    /// Unless it is strict, keywords that cannot be enforced are passed over.
    Json {
        schema: Arc<Value>,
        is_strict: bool,
    },
    Regex(Arc<str>),
    /// In GBNF or Lark.
    Grammar(Arc<str>),
}

impl Format {
    pub fn check(&self) -> Result<(), Error> {
        match self {
            Self::Json { schema, .. } => check_schema(schema),
            Self::Regex(pattern) => check_size("the length of the regex", pattern.len()),
            Self::Grammar(source) => check_size("the length of the grammar", source.len()),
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

fn with_options(mut schema: Value, options: Value) -> String {
    schema["x-guidance"] = options;
    format!("%json {schema}")
}

/// The Lark expression for JSON in a call. It is spaced as templates write it, so the next turn finds its KV.
pub(super) fn json_rule(schema: &Value) -> String {
    let options = json!({ "whitespace_flexible": false, "item_separator": ", ", "key_separator": ": ", "coerce_one_of": true, "lenient": true });
    with_options(schema.clone(), options)
}

/// The Lark expression for a custom tool's input, if it has a grammar.
pub(super) fn input_rule(tool: &Tool, is_in_json: bool) -> Result<Option<String>, String> {
    let Some(source) = tool.input_grammar() else {
        return Ok(None);
    };
    let grammar = ContextFreeGrammar::parse(source)?;
    Ok(Some(match is_in_json {
        true => grammar.in_json_string()?.to_lark(),
        false => grammar.to_lark(),
    }))
}

fn answer_schema(schema: &Value, is_strict: bool) -> Result<Value, String> {
    match is_strict {
        true => keywords::enforced_whole(schema),
        false => Ok(enforceable(schema)),
    }
}

impl GrammarSpec {
    fn tools(&self) -> impl Iterator<Item = &Tool> {
        self.callable.iter().map(|&index| &self.offered[index])
    }

    /// Roughly how long its schemas and its regex are.
    fn source_bytes(&self) -> usize {
        let mut size = self.offered.size();
        match &self.text {
            TextRule::Matching(Format::Json { schema, .. }) => size += JsonSize::of(schema),
            TextRule::Matching(Format::Regex(source) | Format::Grammar(source)) => {
                size.text_bytes += source.len()
            }
            _ => {}
        }
        size.text_bytes + size.values
    }

    /// An estimate of the time to compile it, in nanoseconds.
    fn compile_cost(&self, chat_format: &ChatFormat) -> Result<f64, String> {
        let mut cost = match &self.text {
            TextRule::Matching(Format::Json { schema, is_strict }) => {
                schema_cost(&answer_schema(schema, *is_strict)?)?
            }
            TextRule::Matching(Format::Regex(pattern)) => {
                let pattern = llguidance::regex_to_lark(pattern, "");
                keywords::check_regex(&pattern)?;
                regex_cost(&pattern)
            }
            TextRule::Matching(Format::Grammar(source)) => {
                ContextFreeGrammar::parse(source)?.cost()?
            }
            _ => 0.0,
        };
        for tool in self.tools() {
            if let Some(source) = tool.input_grammar() {
                let grammar = ContextFreeGrammar::parse(source);
                cost += grammar
                    .and_then(|grammar| grammar.cost())
                    .map_err(|cause| format!("in the tool {}, {cause}", tool.name))?;
            }
            if tool.strict {
                keywords::enforced_whole(&tool.parameters)
                    .map_err(|cause| format!("in the strict tool {}, {cause}", tool.name))?;
            }
            for schema in chat_format.calls.compiled_schemas(&tool.parameters)? {
                cost += schema_cost(&schema)?;
            }
        }
        Ok(cost)
    }

    /// The Lark expression for a whole reply: any reasoning, and then `text` or `calls`.
    fn reply_rule(&self, chat_format: &ChatFormat, marker: &dyn Fn(&str) -> String) -> String {
        let has_text = !matches!(self.text, TextRule::Forbidden);
        let has_calls = !self.callable.is_empty();
        if chat_format.has_channels() {
            return harmony::reply_rule(
                marker,
                self.reasoning != Reasoning::Excluded,
                has_text,
                has_calls,
            );
        }
        let mut opening = String::new();
        if let Some(format) = chat_format.reasoning {
            let thought = format!("TEXT? {} /\\n{{1,2}}/?", marker(format.close));
            match self.reasoning {
                Reasoning::Open => opening = thought,
                Reasoning::Possible => opening = format!("({} {thought})?", marker(format.open)),
                Reasoning::Excluded => {}
            }
        }
        let answers = [has_text.then_some("text"), has_calls.then_some("calls")];
        format!(
            "{opening} ({})",
            Vec::from_iter(answers.into_iter().flatten()).join(" | ")
        )
    }

    fn lark(&self, chat_format: &ChatFormat) -> Result<String, String> {
        let marker = |spelling: &str| match chat_format.token(spelling) {
            Some(token) => format!("<[{token}]>"),
            None => json!(spelling).to_string(),
        };
        let mut lark = format!(
            "start: {}\nTEXT: /(?s:.)+/\n",
            self.reply_rule(chat_format, &marker)
        );
        match &self.text {
            TextRule::Matching(Format::Json { schema, is_strict }) => {
                let options = json!({ "whitespace_pattern": ANSWER_WHITESPACE, "coerce_one_of": true, "lenient": !is_strict });
                lark += &format!(
                    "text: {}\n",
                    with_options(answer_schema(schema, *is_strict)?, options)
                );
            }
            TextRule::Matching(Format::Regex(pattern)) => {
                lark += &format!("text: /{}/\n", llguidance::regex_to_lark(pattern, ""))
            }
            TextRule::Matching(Format::Grammar(source)) => {
                lark += &format!("text: {}\n", ContextFreeGrammar::parse(source)?.to_lark())
            }
            TextRule::Any if chat_format.has_bare_calls() => lark += TEXT_UNLIKE_A_CALL,
            TextRule::Any if chat_format.has_channels() => lark += "text: TEXT\n",
            TextRule::Any => lark += "text: TEXT calls?\n",
            TextRule::Forbidden => {}
        }
        if !self.callable.is_empty() {
            lark += &chat_format.calls.grammar(&CallGrammar {
                tools: self.tools().collect(),
                allows_several: self.several_calls,
                marker: &marker,
            })?;
        }
        Ok(lark)
    }
}

/// Arguments are an object, and a function takes none that it does not name.
pub(super) fn as_arguments(parameters: &Value) -> Value {
    let mut schema = enforceable(parameters);
    schema["type"] = "object".into();
    if schema.get("properties").is_some() && schema.get("additionalProperties").is_none() {
        schema["additionalProperties"] = false.into();
    }
    schema
}

fn refused(cause: impl ToString) -> Error {
    // Positions and later lines refer to the whole grammar, which the user did not write.
    let cause = cause.to_string();
    let line = match cause.lines().next().unwrap_or_default() {
        "NoExtensionBias" => "no text matches it",
        line => line
            .strip_prefix("at ")
            .and_then(|rest| rest.split_once("): "))
            .map_or(line, |(_position, rest)| rest),
    };
    Error::Constraint(line[..line.floor_char_boundary(300)].into())
}
