//! The tools that a model may call.

use std::collections::HashSet;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::Error;
use crate::text::check_schema;
use crate::wire::tool::WireTool;

pub(crate) const MAX_TOOLS: usize = 128;
pub(crate) const MAX_NAME_BYTES: usize = 128;
/// The one argument of a custom tool.
pub(crate) const INPUT_KEY: &str = "input";
/// Where that argument's schema has its grammar, which the model so reads too.
const GRAMMAR_KEYWORD: &str = "x-grammar";

/// A function that the model may call. Its JSON is OpenAI's.
///
/// ```
/// use actorlm::{Message, Sampling, SessionOptions, Tool, ToolChoice};
/// use serde_json::json;
///
/// # #[tokio::main] async fn main() -> Result<(), actorlm::Error> {
/// # let runtime = actorlm::Runtime::builder("tests/fixtures/tiny-bf16").start().await?;
/// let schema = json!({ "properties": { "city": { "enum": ["Oslo", "Lima"] } }, "required": ["city"] });
/// let weather = Tool::new("weather", "Today's weather in a city.", schema);
/// let session = runtime.spawn_with(SessionOptions::default().tool(weather)).await?;
///
/// let sampling = Sampling::greedy().tool_choice(ToolChoice::Named("weather".into()));
/// let reply = session.chat("Is it cold in Oslo?", sampling).await?.finish().await?;
/// let result = Message::tool_result(&reply.tool_calls[0], "-3 degrees");
/// session.chat(result, Sampling::greedy().max_tokens(20)).await?.finish().await?;
/// # Ok(()) }
/// ```
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "WireTool", into = "WireTool")]
#[non_exhaustive]
pub struct Tool {
    /// Up to 128 letters, digits and any of `_-./:`.
    pub name: String,
    /// What it does, for the model to read.
    pub description: String,
    /// The JSON schema of its arguments.
    pub parameters: Value,
    /// Whether calls are held to their schemas under [`ToolChoice::Auto`] too.
    pub strict: bool,
}

impl Tool {
    /// A tool that is not strict. With `null` for a schema it takes no arguments.
    pub fn new(name: impl Into<String>, description: impl Into<String>, parameters: Value) -> Self {
        let parameters = if parameters.is_null() {
            json!({ "type": "object", "properties": {} })
        } else {
            parameters
        };
        Self {
            name: name.into(),
            description: description.into(),
            parameters,
            strict: false,
        }
    }

    /// A tool that takes free text, such as a patch or a query, as its one argument `input`. A grammar, in GBNF or Lark, holds that text.
    pub fn custom(
        name: impl Into<String>,
        description: impl Into<String>,
        grammar: Option<&str>,
    ) -> Self {
        let mut input = json!({ "type": "string" });
        if let Some(grammar) = grammar {
            input[GRAMMAR_KEYWORD] = grammar.into();
        }
        let parameters = json!({ "type": "object", "properties": { INPUT_KEY: input }, "required": [INPUT_KEY] });
        Self::new(name, description, parameters).strict(grammar.is_some())
    }

    pub(crate) fn input_grammar(&self) -> Option<&str> {
        let properties = self.parameters["properties"]
            .as_object()
            .filter(|properties| properties.len() == 1)?;
        properties.get(INPUT_KEY)?[GRAMMAR_KEYWORD].as_str()
    }

    /// Sets [`strict`](Self::strict).
    #[must_use]
    pub fn strict(self, strict: bool) -> Self {
        Self { strict, ..self }
    }
}

/// Whether a chat reply calls tools.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum ToolChoice {
    /// As the model likes.
    #[default]
    Auto,
    /// It calls none.
    None,
    /// It is one call or more, and no text.
    Required,
    /// It is one call of this tool.
    Named(String),
}

pub(crate) fn check_tools(tools: &[Tool]) -> Result<(), Error> {
    if tools.len() > MAX_TOOLS {
        return Err(Error::invalid(
            "the number of tools",
            tools.len(),
            format!("at most {MAX_TOOLS}"),
        ));
    }
    let mut names = HashSet::new();
    for Tool {
        name, parameters, ..
    } in tools
    {
        let is_plain = name
            .chars()
            .all(|c| c.is_ascii_alphanumeric() || "_-./:".contains(c));
        if !is_plain || !(1..=MAX_NAME_BYTES).contains(&name.len()) || !names.insert(name) {
            let allowed = format!(
                "unlike any other tool's, and 1 to {MAX_NAME_BYTES} letters, digits and any of `_-./:`"
            );
            return Err(Error::invalid(
                "a tool's name",
                &name[..name.floor_char_boundary(2 * MAX_NAME_BYTES)],
                allowed,
            ));
        }
        check_schema(parameters)?;
    }
    Ok(())
}
