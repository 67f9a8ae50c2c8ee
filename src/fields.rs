//! Reads a request's JSON object field by field, for `actorlm generate` and the HTTP server.

use std::collections::BTreeMap;

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::{Message, Sampling, SessionOptions, Tool, ToolChoice};

/// Data tools write 16 as 16.0 in a column that has gaps.
fn drop_zero_fractions(value: &mut Value) {
    const EXACT: f64 = (1_u64 << f64::MANTISSA_DIGITS) as f64;
    match value {
        Value::Array(items) => items.iter_mut().for_each(drop_zero_fractions),
        _ => {
            if let Some(whole) = value
                .as_f64()
                .filter(|n| n.fract() == 0.0 && n.abs() < EXACT)
            {
                *value = (whole as i64).into();
            }
        }
    }
}

/// The fields that have not been taken yet. `null` means absent.
#[derive(Debug)]
pub struct Fields(pub Map<String, Value>);

impl Fields {
    /// Parses one object.
    pub fn parse(bytes: &[u8]) -> Result<Self, String> {
        let text = str::from_utf8(bytes)
            .ok()
            .filter(|text| !text.contains('\0'));
        let text = text.ok_or("it is not UTF-8 text; save the file as UTF-8")?;
        let mut fields: Map<String, Value> =
            serde_json::from_str(text.trim_start_matches('\u{feff}').trim()).map_err(|cause| {
                brief(cause)
                    .replace("at line 1 column", "at column")
                    .replace(
                        "recursion limit exceeded",
                        "it nests more than 127 levels deep",
                    )
            })?;
        fields.retain(|_, value| !value.is_null());
        Ok(Self(fields))
    }

    /// Takes a field. `kind` completes "it must be".
    pub fn take<T: DeserializeOwned>(
        &mut self,
        name: &str,
        kind: &str,
    ) -> Result<Option<T>, String> {
        let Some(mut value) = self.0.remove(name) else {
            return Ok(None);
        };
        drop_zero_fractions(&mut value);
        serde_json::from_value(value)
            .map_err(|cause| format!("{name} must be {kind}: {}", brief(cause)))
    }

    /// Takes `messages`.
    pub fn messages(&mut self) -> Result<Option<Vec<Message>>, String> {
        self.take("messages", "a list of objects with a role and a content")
    }

    /// Takes the tools and the template's arguments.
    pub fn options(&mut self) -> Result<SessionOptions, String> {
        let tools: Option<Vec<Tool>> = self.take("tools", "a list of functions")?;
        let arguments: Option<Map<String, Value>> =
            self.take("chat_template_kwargs", "an object")?;
        let options = tools
            .into_iter()
            .flatten()
            .fold(SessionOptions::default(), SessionOptions::tool);
        Ok(arguments
            .into_iter()
            .flatten()
            .fold(options, |options, (name, value)| {
                options.template_argument(name, value)
            }))
    }

    /// Takes every field that changes `sampling`.
    pub fn sampling(&mut self, mut sampling: Sampling) -> Result<Sampling, String> {
        // Each field has the name of the method that sets it.
        macro_rules! set {
            ($kind:literal: $($name:ident),+) => {$(
                sampling = self.take(stringify!($name), $kind)?.into_iter().fold(sampling, Sampling::$name);
            )+};
        }
        set!("a whole number, not below 0": max_tokens, top_k, seed, top_logprobs);
        set!("a number": temperature, top_p, min_p, repetition_penalty, presence_penalty, frequency_penalty);
        set!("true or false": ignore_eos, parallel_tool_calls);

        if let Some(stop) = self.0.get_mut("stop").filter(|stop| stop.is_string()) {
            *stop = Value::Array(vec![stop.take()]);
        }
        let stops: Option<Vec<String>> = self.take("stop", "a string or a list of strings")?;
        sampling = stops.into_iter().flatten().fold(sampling, Sampling::stop);
        let biases: Option<BTreeMap<u32, f32>> =
            self.take("logit_bias", "an object from token ids to numbers")?;
        for (token, bias) in biases.into_iter().flatten() {
            sampling = sampling.logit_bias(token, bias);
        }
        if let Some(choice) = self.0.remove("tool_choice") {
            sampling = sampling.tool_choice(match (choice.as_str(), choice["function"]["name"].as_str()) {
                (Some("auto"), _) => ToolChoice::Auto,
                (Some("none"), _) => ToolChoice::None,
                (Some("required"), _) => ToolChoice::Required,
                (_, Some(name)) => ToolChoice::Named(name.into()),
                _ => return Err("tool_choice must be auto, none, required, or an object that names a function".into()),
            });
        }
        let Some(mut format) = self.0.remove("response_format") else {
            return Ok(sampling);
        };
        let schema = format.pointer_mut("/json_schema/schema").map(Value::take);
        match (format["type"].as_str(), schema, format["regex"].as_str()) {
            (Some("text"), ..) => Ok(sampling),
            (Some("json_object"), ..) => Ok(sampling.json_schema(serde_json::json!({ "type": "object" }))),
            (Some("json_schema"), Some(schema), _) => Ok(sampling.json_schema(schema)),
            (Some("regex"), _, Some(pattern)) => Ok(sampling.regex(pattern)),
            _ => Err("response_format must have the type text, json_object, json_schema with json_schema.schema, or regex with regex".into()),
        }
    }
}

/// serde quotes the value that it refuses, however long.
fn brief(cause: serde_json::Error) -> String {
    let mut cause = cause.to_string();
    cause.truncate(cause.floor_char_boundary(300));
    cause
}
