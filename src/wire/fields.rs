//! Reads a request's JSON object field by field, for `actorlm generate` and the HTTP server.
//!
//! Each known field is parsed straight from the text into its type. An unknown one is never built.

use std::collections::BTreeMap;
use std::fmt;

use serde::de::{DeserializeOwned, Error as _, MapAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::Number;
use serde_json::value::RawValue;

use crate::chat::json::{HEAP_BYTES_PER_VALUE, MAX_JSON_VALUES};
use crate::wire::value_count::{Counting, count_fields};

/// Every field that some reader takes.
const KNOWN: &[&str] = &[
    "add_generation_prompt",
    "add_special_tokens",
    "background",
    "cache_salt",
    "chat_template_kwargs",
    "continue_final_message",
    "conversation",
    "echo",
    "frequency_penalty",
    "function_call",
    "functions",
    "guided_choice",
    "guided_grammar",
    "guided_json",
    "guided_regex",
    "id",
    "ignore_eos",
    "input",
    "instructions",
    "items",
    "logit_bias",
    "logprobs",
    "max_completion_tokens",
    "max_output_tokens",
    "max_tokens",
    "messages",
    "metadata",
    "min_p",
    "min_tokens",
    "n",
    "output_config",
    "output_format",
    "parallel_tool_calls",
    "presence_penalty",
    "previous_response_id",
    "prompt",
    "prompt_cache_key",
    "prompt_logprobs",
    "reasoning",
    "reasoning_effort",
    "repetition_penalty",
    "response_format",
    "return_token_ids",
    "seed",
    "stop",
    "stop_sequences",
    "stop_token_ids",
    "store",
    "stream",
    "stream_options",
    "structured_outputs",
    "suffix",
    "system",
    "temperature",
    "text",
    "thinking",
    "thread",
    "token_ids",
    "tokens",
    "tool_choice",
    "tools",
    "top_k",
    "top_logprobs",
    "top_p",
    "truncation",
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
                None if is_null => {}
                None => self.note_ignored(&name),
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
            "prompt" | "token_ids" | "tokens" => Counting::AllButNumbers,
            "messages" | "input" | "items" => Counting::WithToolArguments,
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

    pub(crate) fn note_ignored(&mut self, name: &str) {
        if self.unknown.len() < MAX_UNKNOWN_NAMES {
            self.unknown
                .push(name[..name.floor_char_boundary(MAX_NAME_BYTES)].into());
        }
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
        serde_json::from_str(json)
            .map_err(|cause| format!("{name} must be {kind}: {}", without_position(cause)))
    }

    /// The same for a list, with an error that names the element at fault.
    pub(crate) fn take_list<T: DeserializeOwned>(
        &mut self,
        name: &str,
        kind: &str,
    ) -> Result<Option<Vec<T>>, String> {
        self.heap_bytes()?;
        let Some(Ok(elements)) = self.peek(name).map(serde_json::from_str::<Vec<&RawValue>>) else {
            return self.take(name, kind);
        };
        self.known.remove(name);
        let read = |(index, element): (usize, &RawValue)| {
            serde_json::from_str(element.get())
                .map_err(|cause| format!("{name}[{index}]: {}", without_position(cause)))
        };
        elements
            .into_iter()
            .enumerate()
            .map(read)
            .collect::<Result<_, _>>()
            .map(Some)
    }

    /// Takes a field if its JSON is exactly this.
    pub(crate) fn take_if(&mut self, name: &str, json: &str) -> bool {
        self.peek(name) == Some(json) && self.known.remove(name).is_some()
    }

    /// Takes a field if it is -1, which to other servers means no limit, or a fresh seed.
    pub(crate) fn take_minus_one(&mut self, name: &str) -> bool {
        self.take_if(name, "-1")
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
}

/// A position counts from the start of a field, which would mislead.
fn without_position(cause: serde_json::Error) -> String {
    let position = format!(" at line {} column {}", cause.line(), cause.column());
    brief(cause).trim_end_matches(&position).into()
}

/// serde quotes the value that it refuses, however long.
fn brief(cause: serde_json::Error) -> String {
    let mut cause = cause.to_string();
    cause.truncate(cause.floor_char_boundary(300));
    cause
}
