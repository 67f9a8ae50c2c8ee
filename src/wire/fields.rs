//! Reads a request's JSON object field by field, for `actorlm generate` and the HTTP server.
//!
//! Each known field is parsed straight from the text into its type. An unknown one is never built.

use std::collections::BTreeMap;
use std::fmt;

use serde::de::{DeserializeOwned, Error as _, MapAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::value::RawValue;
use serde_json::{Map, Number, Value};

use crate::chat::json::{HEAP_BYTES_PER_VALUE, MAX_JSON_VALUES};
use crate::wire::value_count::{Counting, count_fields};
use crate::{Sampling, SessionOptions, Tool, ToolChoice, Turn};

/// Every field that some reader takes.
const KNOWN: &[&str] = &[
    "add_generation_prompt",
    "chat_template_kwargs",
    "continue_final_message",
    "echo",
    "frequency_penalty",
    "id",
    "ignore_eos",
    "logit_bias",
    "logprobs",
    "max_completion_tokens",
    "max_tokens",
    "messages",
    "min_p",
    "n",
    "parallel_tool_calls",
    "presence_penalty",
    "prompt",
    "prompt_cache_key",
    "repetition_penalty",
    "response_format",
    "seed",
    "stop",
    "stream",
    "stream_options",
    "suffix",
    "temperature",
    "token_ids",
    "tool_choice",
    "tools",
    "top_k",
    "top_logprobs",
    "top_p",
];
/// So many names of unknown fields are kept, and so much of each.
const MAX_UNKNOWN_NAMES: usize = 100;
const MAX_NAME_BYTES: usize = 100;
/// A field's text is parsed, and may then be rendered and tokenised.
const COPIES_OF_TEXT: usize = 3;

/// An integer, which may be written as 16.0, as data tools do in a column that has gaps.
pub(crate) struct WholeNumber<T>(pub T);

impl<'de, T: TryFrom<i128>> Deserialize<'de> for WholeNumber<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        const EXACT: f64 = (1_u64 << f64::MANTISSA_DIGITS) as f64;
        let number = Number::deserialize(deserializer)?;
        let float = number
            .as_f64()
            .filter(|n| n.fract() == 0.0 && n.abs() < EXACT);
        let integer = number.as_i128().or(float.map(|n| n as i128));
        let value = integer.and_then(|integer| T::try_from(integer).ok());
        value
            .map(Self)
            .ok_or_else(|| D::Error::custom(format!("found {number}")))
    }
}

/// Token ids, read as [`WholeNumber`] numbers.
#[derive(Deserialize)]
pub(crate) struct TokenIds(Vec<WholeNumber<u32>>);

impl From<TokenIds> for Vec<u32> {
    fn from(TokenIds(ids): TokenIds) -> Self {
        ids.into_iter().map(|WholeNumber(id)| id).collect()
    }
}

/// The fields that have not been taken yet. `null` means absent.
#[derive(Debug, Default)]
pub struct Fields<'a> {
    known: BTreeMap<&'static str, &'a RawValue>,
    unknown: Vec<String>,
    values: usize,
}

impl<'de> Visitor<'de> for Fields<'de> {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a map")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut fields: A) -> Result<Self, A::Error> {
        while let Some((name, value)) = fields.next_entry::<String, &RawValue>()? {
            let is_null = value.get() == "null";
            match KNOWN.iter().find(|known| **known == name) {
                Some(known) if is_null => drop(self.known.remove(known)),
                Some(known) => drop(self.known.insert(known, value)),
                None if is_null || self.unknown.len() == MAX_UNKNOWN_NAMES => {}
                None => self
                    .unknown
                    .push(name[..name.floor_char_boundary(MAX_NAME_BYTES)].into()),
            }
        }
        Ok(self)
    }
}

impl<'a> Fields<'a> {
    /// Checks one object and finds its fields, without building any of them.
    pub fn parse(bytes: &'a [u8]) -> Result<Self, String> {
        let text = str::from_utf8(bytes)
            .ok()
            .filter(|text| !text.contains('\0'));
        let text = text.ok_or("it is not UTF-8 text; save the file as UTF-8")?;
        let text = text.trim_start_matches('\u{feff}').trim();
        let explain = |cause| {
            brief(cause)
                .replace("at line 1 column", "at column")
                .replace(
                    "recursion limit exceeded",
                    "it nests more than 127 levels deep",
                )
        };
        let counting = |name: &str| match name {
            "prompt" | "token_ids" => Counting::AllButNumbers,
            "messages" => Counting::WithToolArguments,
            _ if KNOWN.contains(&name) => Counting::All,
            _ => Counting::Nothing,
        };
        let fields = Self {
            values: count_fields(text, counting).map_err(explain)?,
            ..Self::default()
        };
        serde_json::Deserializer::from_str(text)
            .deserialize_map(fields)
            .map_err(explain)
    }

    /// How much memory taking every field may need, or why that is too much.
    pub fn heap_bytes(&self) -> Result<usize, String> {
        if self.values > MAX_JSON_VALUES {
            return Err(format!(
                "the request has {} JSON values beside token ids; it may have at most {MAX_JSON_VALUES}",
                self.values
            ));
        }
        let text_bytes: usize = self.known.values().map(|value| value.get().len()).sum();
        Ok(COPIES_OF_TEXT * text_bytes + HEAP_BYTES_PER_VALUE * self.values)
    }

    /// The names of the fields that nothing has taken.
    pub fn into_ignored(self) -> Vec<String> {
        self.known
            .into_keys()
            .map(String::from)
            .chain(self.unknown)
            .collect()
    }

    /// A field's JSON.
    pub(crate) fn peek(&self, name: &str) -> Option<&'a str> {
        assert!(KNOWN.contains(&name), "{name} is missing from KNOWN");
        self.known.get(name).map(|value| value.get())
    }

    /// Takes a field. `kind` completes "it must be".
    pub fn take<T: DeserializeOwned>(
        &mut self,
        name: &str,
        kind: &str,
    ) -> Result<Option<T>, String> {
        let Some(json) = self.peek(name) else {
            return Ok(None);
        };
        self.heap_bytes()?;
        self.known.remove(name);
        serde_json::from_str(json).map_err(|cause| {
            // The position counts from the start of the field, which would mislead.
            let position = format!(" at line {} column {}", cause.line(), cause.column());
            format!(
                "{name} must be {kind}: {}",
                brief(cause).trim_end_matches(&position)
            )
        })
    }

    /// Takes a field that counts something.
    pub(crate) fn take_count<T: TryFrom<i128>>(&mut self, name: &str) -> Result<Option<T>, String> {
        let count = self.take(name, "a whole number, not below 0")?;
        Ok(count.map(|WholeNumber(count)| count))
    }

    /// Takes `token_ids`.
    pub fn token_ids(&mut self) -> Result<Option<Vec<u32>>, String> {
        Ok(self
            .take::<TokenIds>("token_ids", "a list of token ids")?
            .map(Vec::from))
    }

    /// Takes `messages`, and if they are there, every other field that shapes their prompt.
    pub fn turn(&mut self) -> Result<Option<Turn>, String> {
        let Some(messages) =
            self.take("messages", "a list of objects with a role and a content")?
        else {
            return Ok(None);
        };
        let turn = Turn::whole(self.options()?, messages);
        let continues = self.take("continue_final_message", "true or false")?;
        match (
            continues,
            self.take("add_generation_prompt", "true or false")?,
        ) {
            (Some(true), Some(true)) => {
                Err("continue_final_message and add_generation_prompt cannot both be true".into())
            }
            (Some(true), _) => Ok(Some(turn.continue_final_message())),
            (_, Some(false)) => Ok(Some(turn.without_generation_prompt())),
            _ => Ok(Some(turn)),
        }
    }

    /// Takes the tools and the template's arguments.
    fn options(&mut self) -> Result<SessionOptions, String> {
        let mut options = SessionOptions::default();
        let tools: Option<Vec<Tool>> = self.take("tools", "a list of functions")?;
        for tool in tools.unwrap_or_default() {
            options = options.tool(tool);
        }
        let arguments: Option<Map<String, Value>> =
            self.take("chat_template_kwargs", "an object")?;
        for (name, value) in arguments.unwrap_or_default() {
            options = options.template_argument(name, value);
        }
        Ok(options)
    }

    /// Takes every field that changes `sampling`.
    pub fn sampling(&mut self, mut sampling: Sampling) -> Result<Sampling, String> {
        // Each field has the name of the method that sets it.
        macro_rules! set {
            ($take:ident $(($kind:literal))?: $name:ident $(, $rest:ident)*) => {
                if let Some(value) = self.$take(stringify!($name) $(, $kind)?)? {
                    sampling = sampling.$name(value);
                }
                set!($take $(($kind))?: $($rest),*);
            };
            ($take:ident $(($kind:literal))?:) => {};
        }
        set!(take_count: max_tokens, top_k, seed, top_logprobs);
        set!(take("a number"): temperature, top_p, min_p, repetition_penalty, presence_penalty, frequency_penalty);
        set!(take("true or false"): ignore_eos, parallel_tool_calls);

        let kind = "a string or a list of strings";
        let stops: Option<Vec<String>> = match self.peek("stop") {
            Some(json) if json.starts_with('"') => self.take("stop", kind)?.map(|stop| vec![stop]),
            _ => self.take("stop", kind)?,
        };
        sampling = stops.into_iter().flatten().fold(sampling, Sampling::stop);
        let biases: Option<BTreeMap<u32, f32>> =
            self.take("logit_bias", "an object from token ids to numbers")?;
        for (token, bias) in biases.unwrap_or_default() {
            sampling = sampling.logit_bias(token, bias);
        }
        if let Some(choice) = self.take::<Value>("tool_choice", "JSON")? {
            sampling = sampling.tool_choice(tool_choice(&choice)?);
        }
        match self.take("response_format", "JSON")? {
            Some(format) => with_format(sampling, format),
            None => Ok(sampling),
        }
    }
}

fn tool_choice(choice: &Value) -> Result<ToolChoice, &'static str> {
    match (choice.as_str(), choice["function"]["name"].as_str()) {
        (Some("auto"), _) => Ok(ToolChoice::Auto),
        (Some("none"), _) => Ok(ToolChoice::None),
        (Some("required"), _) => Ok(ToolChoice::Required),
        (_, Some(name)) => Ok(ToolChoice::Named(name.into())),
        _ => Err("tool_choice must be auto, none, required, or an object that names a function"),
    }
}

fn with_format(sampling: Sampling, mut format: Value) -> Result<Sampling, String> {
    let schema = format.pointer_mut("/json_schema/schema").map(Value::take);
    match (format["type"].as_str(), schema, format["regex"].as_str()) {
        (Some("text"), ..) => Ok(sampling),
        (Some("json_object"), ..) => Ok(sampling.json_schema(serde_json::json!({ "type": "object" }))),
        (Some("json_schema"), Some(schema), _) => Ok(sampling.json_schema(schema)),
        (Some("regex"), _, Some(pattern)) => Ok(sampling.regex(pattern)),
        _ => Err("response_format must have the type text, json_object, json_schema with json_schema.schema, or regex with regex".into()),
    }
}

/// serde quotes the value that it refuses, however long.
fn brief(cause: serde_json::Error) -> String {
    let mut cause = cause.to_string();
    cause.truncate(cause.floor_char_boundary(300));
    cause
}
