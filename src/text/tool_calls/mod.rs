//! Each model family's way of writing tool calls. A format says how to tell it from a chat template, how to
//! read a call as it comes, and the grammar that holds a call to its schema.

mod bare;
mod gemma;
mod gemma_grammar;
mod granite;
pub(super) mod harmony;
mod hermes;
mod json_reader;
mod mistral;
mod qwen_xml;
mod qwen_xml_grammar;

use serde_json::{Value, json};

use super::grammar::{as_arguments, input_rule, json_rule};
use super::template::spaced_json;
use crate::chat::counted::Counted;
use crate::chat::tools::INPUT_KEY;
use crate::{Tool, ToolCall};
pub(super) use bare::Plain;
pub(super) use json_reader::JsonReader;
pub(super) use mistral::ID_LEN as MISTRAL_ID_LEN;

/// A model has the first of these that its template uses, and whose opening and closing markers are each one token.
/// It has [`Plain`] if there is none, or if its template does not print the tools.
pub(super) const FORMATS: &[&dyn ToolCallFormat] = &[
    &harmony::Harmony,
    &gemma::Gemma,
    &qwen_xml::QwenXml,
    &hermes::Hermes,
    &granite::Granite3,
    &mistral::Mistral::NameFirst,
    &mistral::Mistral::List,
    &bare::Llama,
];

/// The spellings of the tokens around a call and inside it.
#[derive(Clone, Copy, Default)]
pub(super) struct Markers {
    /// Without one, a call is told from text by its JSON alone.
    pub open: Option<&'static str>,
    pub close: Option<&'static str>,
    pub inner: &'static [&'static str],
    /// A token after the calls that ends the reply, though the model's config does not list it.
    pub end_of_reply: Option<&'static str>,
    /// Whether the inner markers make headers, which tell reasoning, text and calls apart.
    pub has_channels: bool,
}

pub(super) trait ToolCallFormat: Sync {
    fn markers(&self) -> Markers;

    fn is_used_by(&self, template: &str) -> bool;

    /// Reads what follows the opening marker. JSON goes to a [`JsonReader`] in any format.
    fn reader(&self, _tools: &Counted<Vec<Tool>>) -> Box<dyn CallReader> {
        Box::<JsonReader>::default()
    }

    /// Whether a line that begins with `first` may be a call, though no marker came before it.
    fn may_begin_unmarked(&self, first: char, is_first_line: bool) -> bool {
        first == '`' && is_first_line
    }

    /// The Lark rule `calls`, and any others that it needs.
    fn grammar(&self, spec: &CallGrammar<'_>) -> Result<String, String>;

    /// The JSON schemas that the grammar compiles for one tool, to estimate its cost.
    fn compiled_schemas(&self, parameters: &Value) -> Result<Vec<Value>, String> {
        Ok(vec![as_arguments(parameters)])
    }

    /// Calls as the model writes them, for a template that leaves them out of the history.
    fn spell(&self, calls: &[ToolCall]) -> String {
        Vec::from_iter(calls.iter().map(call_json)).join("\n")
    }

    /// A call's id, from a hash in hexadecimal.
    fn call_id(&self, hash: &str) -> String {
        format!("call_{}", &hash[..24])
    }
}

/// What a [`CallReader`] has found.
pub(super) enum CallEvent {
    /// A call of the tool with this name begins.
    Start(String),
    /// More of its arguments' JSON.
    Arguments(String),
    End,
}

/// What the input so far is.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Progress {
    /// It may yet become a call.
    Pending,
    /// All of it belongs to calls that have ended.
    Settled,
    /// What came after it was last settled is no call. The reader gets no more input.
    Invalid,
}

/// Turns calls into [`CallEvent`]s as they come, in time that is linear in their length.
pub(super) trait CallReader: Send {
    fn push(&mut self, c: char, events: &mut Vec<CallEvent>) -> Progress;

    /// Takes one of [`Markers::inner`].
    fn push_marker(&mut self, _events: &mut Vec<CallEvent>) -> Progress {
        Progress::Invalid
    }

    /// The closing marker or the end of the reply has come, so a call that lacks only its last tag can end.
    fn finish(&mut self, _events: &mut Vec<CallEvent>) {}
}

/// What a grammar of calls must allow.
pub(super) struct CallGrammar<'a> {
    pub tools: Vec<&'a Tool>,
    pub allows_several: bool,
    /// Gives the Lark expression for a marker.
    pub marker: &'a dyn Fn(&str) -> String,
}

impl CallGrammar<'_> {
    /// The rule `call`, which is one tool's `opening`, its arguments as JSON, and `closing`. Both are Lark expressions.
    fn json_call_rules(
        &self,
        opening: impl Fn(&str) -> String,
        closing: &str,
    ) -> Result<String, String> {
        let mut rules = String::new();
        let mut alternatives = Vec::new();
        for (index, tool) in self.tools.iter().enumerate() {
            alternatives.push(format!("{} tool{index} {closing}", opening(&tool.name)));
            rules += &match input_rule(tool, true)? {
                Some(input) => {
                    let opening = literal(&format!("{{\"{INPUT_KEY}\": \""));
                    format!(
                        "tool{index}: {opening} input{index} {}\ninput{index}: {input}\n",
                        literal("\"}")
                    )
                }
                None => format!(
                    "tool{index}: {}\n",
                    json_rule(&as_arguments(&tool.parameters))
                ),
            };
        }
        Ok(rules + &format!("call: {}\n", alternatives.join(" | ")))
    }

    /// The rule `call` for `{"name": .., KEY: ..}`.
    fn object_call_rules(&self, key: &str) -> Result<String, String> {
        self.json_call_rules(
            |name| literal(&format!("{{\"name\": \"{name}\", \"{key}\": ")),
            "\"}\"",
        )
    }

    /// A marker that may be left out. It is nothing if the tokenizer lacks it, as its spelling would be text.
    fn optional_token(&self, spelling: &str) -> String {
        match (self.marker)(spelling) {
            spelled if spelled == literal(spelling) => String::new(),
            token => token + "?",
        }
    }

    /// One `item`, or if several calls are allowed, any number with `separator` between them.
    fn repeated(&self, item: &str, separator: &str) -> String {
        match self.allows_several {
            true => format!("{item} ({separator} {item})*"),
            false => item.into(),
        }
    }

    /// The rule `calls` for a JSON list after the marker `open`.
    fn list_rules(&self, open: &str) -> Result<String, String> {
        let list = self.repeated("call", "\", \"");
        Ok(format!(
            "calls: {} \" \"? \"[\" {list} \"]\"\n{}",
            (self.marker)(open),
            self.object_call_rules("arguments")?
        ))
    }
}

/// A Lark string.
fn literal(text: &str) -> String {
    json!(text).to_string()
}

fn call_json(call: &ToolCall) -> String {
    spaced_json(&json!({ "name": call.name, "arguments": call.arguments }))
}
