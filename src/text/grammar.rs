//! Holds a reply to a JSON schema, a regular expression or a tool call, with llguidance.

use std::sync::Arc;

use actorlm_actors::Guide;
use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory};
use serde_json::{Value, json};

use super::dialect::{Calls, Dialect, Mark, Reasoning};
use super::{Text, gemma};
use crate::{Error, Tool};

const MAX_SCHEMA_BYTES: usize = 64 << 10;
const MAX_SCHEMA_DEPTH: usize = 32;
/// Each takes a kilobyte or two, for as long as its reply lasts.
const MAX_LEXER_STATES: usize = 50_000;

/// What a reply's text must be.
#[derive(Debug, Clone, PartialEq)]
pub(crate) enum Format {
    Json(Value),
    Regex(String),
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
    fn depth(value: &Value) -> usize {
        match value {
            Value::Array(items) => 1 + items.iter().map(depth).max().unwrap_or(0),
            Value::Object(fields) => 1 + fields.values().map(depth).max().unwrap_or(0),
            _ => 0,
        }
    }
    check_size("the size of a schema", schema.to_string().len())?;
    match depth(schema) {
        _ if !schema.is_object() => Err(Error::Constraint("a schema must be a JSON object".into())),
        ..=MAX_SCHEMA_DEPTH => Ok(()),
        deeper => Err(Error::invalid(
            "the nesting of a schema",
            deeper,
            format!("at most {MAX_SCHEMA_DEPTH}"),
        )),
    }
}

/// The replies that are allowed: text, if `text` is set, or calls of `tools`.
pub(super) struct Shape {
    pub reasoning: Reasoning,
    /// `Some(None)` is any text.
    pub text: Option<Option<Format>>,
    pub tools: Vec<Tool>,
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

impl Shape {
    fn lark(&self, dialect: &Dialect) -> Result<String, String> {
        let mark = |mark| {
            dialect
                .token(mark)
                .map_or(String::new(), |id| format!("<[{id}]>"))
        };
        let thought = format!("TEXT? {} /\\n{{1,2}}/?", mark(Mark::ReasoningClose));
        let opening = match self.reasoning {
            Reasoning::Open => thought,
            Reasoning::Possible => format!("({} {thought})?", mark(Mark::ReasoningOpen)),
            Reasoning::Excluded => String::new(),
        };
        let answers = [
            self.text.as_ref().map(|_| "text"),
            self.tools.first().map(|_| "calls"),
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
            Some(Some(Format::Json(schema))) => {
                lark += &format!("text: {}\n", json_rule(schema, true))
            }
            Some(Some(Format::Regex(pattern))) => {
                lark += &format!("text: /{}/\n", llguidance::regex_to_lark(pattern, ""))
            }
            Some(None) if dialect.calls.is_bare() => lark += "text: /\\s*[^{\\s](?s:.)*/\n",
            Some(None) => lark += "text: TEXT calls?\n",
            None => {}
        }
        if !self.tools.is_empty() {
            lark += &self.call_rules(
                dialect.calls,
                [Mark::CallOpen, Mark::CallClose, Mark::Quote].map(mark),
            )?;
        }
        Ok(lark)
    }

    fn call_rules(
        &self,
        calls: Calls,
        [open, close, quote]: [String; 3],
    ) -> Result<String, String> {
        let (mut lark, mut alternatives) = (String::new(), Vec::new());
        for (
            index,
            Tool {
                name, parameters, ..
            },
        ) in self.tools.iter().enumerate()
        {
            let rule = format!("tool{index}");
            let (before, after) = match calls {
                Calls::Gemma => (format!("call:{name}"), None),
                Calls::Qwen => (
                    format!("\n{{\"name\": \"{name}\", \"arguments\": "),
                    Some("}\n"),
                ),
                Calls::Llama => (
                    format!("{{\"name\": \"{name}\", \"parameters\": "),
                    Some("}"),
                ),
                Calls::Plain => (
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
                Calls::Gemma => gemma::Rules::of(parameters, &rule, &quote)?,
                _ => format!("{rule}: {}\n", json_rule(&as_arguments(parameters), false)),
            };
        }
        // Llama's template takes one call to a message.
        let more = match calls {
            Calls::Gemma if self.several_calls => "call*",
            Calls::Qwen | Calls::Plain if self.several_calls => "(\"\\n\" call)*",
            _ => "",
        };
        if calls == Calls::Gemma {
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
    let mut schema = parameters.clone();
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

/// The vocabulary as llguidance needs it. Marks count as special, so that no text can hold one.
pub(super) fn factory(text: &Text) -> Result<ParserFactory, Error> {
    let mut words = text.token_bytes()?.to_vec();
    for (token, word) in (0..).zip(&mut words) {
        if (text.dialect.mark(token).is_some() || text.end_tokens.contains(&token))
            && word.first() != Some(&TokTrie::SPECIAL_TOKEN_MARKER)
        {
            word.insert(0, TokTrie::SPECIAL_TOKEN_MARKER);
        }
    }
    let ends: Vec<u32> = text
        .end_tokens
        .iter()
        .copied()
        .filter(|&token| (token as usize) < words.len())
        .collect();
    let end = *ends
        .first()
        .ok_or_else(|| refused("the model has no end-of-sequence token"))?;
    let trie =
        TokTrie::from(&TokRxInfo::new(words.len() as u32, end), &words).with_eos_tokens(&ends);
    let mut factory =
        ParserFactory::new_simple(&(Arc::new(ApproximateTokEnv::new(trie)) as TokEnv))
            .map_err(refused)?;
    let limits = factory.quiet().limits_mut();
    (limits.verbose_errors, limits.max_lexer_states) = (false, MAX_LEXER_STATES);
    Ok(factory)
}

/// Compiles `shape`, which can take a while.
pub(super) fn guide(text: &Text, shape: &Shape) -> Result<Guide, Error> {
    let factory = text
        .grammars
        .get_or_init(|| factory(text))
        .as_ref()
        .map_err(Error::clone)?;
    let grammar = TopLevelGrammar::from_lark(shape.lark(&text.dialect).map_err(refused)?);
    let mut matcher = Matcher::new(factory.create_parser(grammar));
    let words = text.vocab_size.div_ceil(32);
    let mut next = move |drawn: Option<u32>| {
        if let Some(token) = drawn {
            matcher.consume_token(token).map_err(refused)?;
        }
        let mut mask = matcher
            .compute_mask_or_eos()
            .map_err(refused)?
            .as_slice()
            .to_vec();
        mask.resize(words, 0);
        Ok::<_, Error>(mask)
    };
    // A grammar that cannot even begin is refused before the session is touched.
    let mut first = Some(next(None)?);
    Ok(Box::new(move |drawn| {
        first.take().map_or_else(|| next(drawn), Ok)
    }))
}
