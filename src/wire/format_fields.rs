//! The fields that constrain a reply's text: OpenAI's `response_format`, and vLLM's `structured_outputs` and `guided_*`.

use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::fields::Fields;
use crate::Sampling;
use crate::text::MAX_SCHEMA_BYTES;

/// Each is a key of `structured_outputs`, and after `guided_` a field of its own.
const KINDS: [&str; 4] = ["json", "regex", "choice", "grammar"];

impl Fields<'_> {
    pub(super) fn output_format(&mut self, mut sampling: Sampling) -> Result<Sampling, String> {
        let mut given = Vec::new();
        let structured: Option<Map<String, Value>> =
            self.take("structured_outputs", "an object")?;
        for (kind, value) in structured.unwrap_or_default() {
            if value.is_null() || value == false {
                continue;
            } else if KINDS.contains(&kind.as_str())
                || ["json_object", "structural_tag"].contains(&kind.as_str())
            {
                given.push((format!("structured_outputs.{kind}"), kind, value));
            } else {
                self.note_ignored(&format!("structured_outputs.{kind}"));
            }
        }
        for kind in KINDS {
            let name = format!("guided_{kind}");
            if let Some(value) = self.take(&name, "JSON")? {
                given.push((name, kind.into(), value));
            }
        }
        let format: Option<Value> = self.take("response_format", "JSON")?;
        if let Some(format) = format.filter(|format| format["type"] != "text") {
            given.push(("response_format".into(), "response_format".into(), format));
        }
        if let [(first, ..), (second, ..), ..] = &given[..] {
            return Err(format!(
                "{first} and {second} both constrain the reply; give one"
            ));
        }
        if let Some((name, kind, value)) = given.pop() {
            sampling = constrain(sampling, &kind, value)
                .map_err(|expected| format!("{name} must {expected}"))?;
        }
        Ok(sampling)
    }
}

/// The error completes "it must".
fn constrain(sampling: Sampling, kind: &str, value: Value) -> Result<Sampling, &'static str> {
    const SCHEMA: &str = "be a JSON schema, or a string of up to 64 KiB that holds one";
    match (kind, value) {
        ("response_format", format) => with_response_format(sampling, format),
        ("json_object", _) => Ok(sampling.json_schema(json!({ "type": "object" }))),
        ("json", Value::String(text)) if text.len() > MAX_SCHEMA_BYTES => Err(SCHEMA),
        ("json", Value::String(text)) => {
            Ok(sampling.lenient_json_schema(serde_json::from_str(&text).map_err(|_| SCHEMA)?))
        }
        ("json", schema) => Ok(sampling.lenient_json_schema(schema)),
        ("regex", Value::String(pattern)) => Ok(sampling.regex(pattern)),
        ("grammar", Value::String(source)) => Ok(sampling.grammar(source)),
        ("regex" | "grammar", _) => Err("be a string"),
        ("choice", choices) => {
            let choices = Vec::<&str>::deserialize(&choices)
                .ok()
                .filter(|choices| !choices.is_empty());
            let escaped = choices
                .ok_or("be a list of one string or more")?
                .into_iter()
                .map(regex_syntax::escape);
            Ok(sampling.regex(Vec::from_iter(escaped).join("|")))
        }
        _ => Err("be left out, as it is not supported"),
    }
}

fn with_response_format(sampling: Sampling, mut format: Value) -> Result<Sampling, &'static str> {
    let schema = format.pointer_mut("/json_schema/schema").map(Value::take);
    match (format["type"].as_str(), schema, format["regex"].as_str()) {
        (Some("json_object"), ..) => constrain(sampling, "json_object", Value::Null),
        (Some("json_schema"), Some(schema), _) if format["json_schema"]["strict"] == true => {
            Ok(sampling.json_schema(schema))
        }
        (Some("json_schema"), Some(schema), _) => Ok(sampling.lenient_json_schema(schema)),
        (Some("regex"), _, Some(pattern)) => Ok(sampling.regex(pattern)),
        _ => Err(
            "have the type text, json_object, json_schema with json_schema.schema, or regex with regex",
        ),
    }
}
