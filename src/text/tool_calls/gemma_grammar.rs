//! Turns a JSON schema into grammar rules for Gemma 4's notation.

use std::fmt::Write;

use serde_json::{Value, json};

use crate::text::grammar::json_rule;

/// Rules that every tool's arguments may use.
pub(super) fn any_value_rules(quote: &str) -> String {
    format!(
        "any: {quote} TEXT? {quote} | scalar | any_object | \"[\" (any (\",\" any)*)? \"]\"\n\
         any_object: \"{{\" (KEY \":\" any (\",\" KEY \":\" any)*)? \"}}\"\n\
         KEY: /[A-Za-z_][A-Za-z0-9_-]*/\n\
         scalar: {}\n",
        json_rule(&json!({ "type": ["number", "boolean", "null"] }))
    )
}

/// Turns one tool's schema into grammar rules.
pub(super) struct Rules<'a> {
    root: &'a Value,
    prefix: &'a str,
    quote: &'a str,
    /// Rule `n` is for the `n`th of these.
    schemas: Vec<&'a Value>,
    text: String,
}

impl<'a> Rules<'a> {
    /// The rules, of which the one for the whole is named `prefix`.
    pub fn of(root: &'a Value, prefix: &'a str, quote: &'a str) -> Result<String, String> {
        let mut rules = Self {
            root,
            prefix,
            quote,
            schemas: vec![root],
            text: format!("{prefix}: {prefix}_0\n"),
        };
        let mut done = 0;
        while let Some(&schema) = rules.schemas.get(done) {
            let name = format!("{prefix}_{done}");
            let body = rules.body(schema, &name)?;
            rules.add(&name, &body);
            done += 1;
        }
        Ok(rules.text)
    }

    fn add(&mut self, name: &str, body: &str) -> String {
        writeln!(self.text, "{name}: {body}").expect("strings take any text");
        name.into()
    }

    fn name_of(&mut self, schema: &'a Value) -> String {
        if schema.is_null() {
            return "any".into();
        }
        let known = self
            .schemas
            .iter()
            .position(|other| std::ptr::eq(*other, schema));
        let index = known.unwrap_or_else(|| {
            self.schemas.push(schema);
            self.schemas.len() - 1
        });
        format!("{}_{index}", self.prefix)
    }

    fn literal(&self, value: &Value) -> String {
        let joined = |items: Vec<String>| items.join(" \",\" ");
        match value {
            Value::String(text) if text.is_empty() => format!("{0} {0}", self.quote),
            Value::String(_) => format!("{0} {value} {0}", self.quote),
            Value::Array(items) => format!(
                "\"[\" {} \"]\"",
                joined(items.iter().map(|item| self.literal(item)).collect())
            ),
            Value::Object(fields) => {
                let fields = fields.iter().map(|(key, field)| {
                    format!("{} {}", json!(format!("{key}:")), self.literal(field))
                });
                format!("\"{{\" {} \"}}\"", joined(fields.collect()))
            }
            _ => format!("\"{value}\""),
        }
    }

    fn body(&mut self, schema: &'a Value, name: &str) -> Result<String, String> {
        let options = schema["anyOf"].as_array().or(schema["oneOf"].as_array());
        let options = options.or(schema["allOf"].as_array().filter(|all| all.len() == 1));
        let alternatives: Vec<String> = if let Some(path) = schema["$ref"].as_str() {
            let target = path
                .strip_prefix('#')
                .and_then(|path| self.root.pointer(path));
            vec![self.name_of(
                target.ok_or_else(|| format!("the $ref {path:?} names nothing in the schema"))?,
            )]
        } else if let Some(values) = schema
            .get("const")
            .map(std::slice::from_ref)
            .or(schema["enum"].as_array().map(Vec::as_slice))
        {
            values.iter().map(|value| self.literal(value)).collect()
        } else if let Some(options) = options {
            options.iter().map(|option| self.name_of(option)).collect()
        } else {
            let kinds = match &schema["type"] {
                Value::Array(kinds) => kinds.iter().filter_map(Value::as_str).collect(),
                Value::String(kind) => vec![kind.as_str()],
                _ if schema["properties"].is_object() || std::ptr::eq(schema, self.root) => {
                    vec!["object"]
                }
                _ => return Ok("any".into()),
            };
            kinds
                .into_iter()
                .map(|kind| self.of_kind(kind, schema, name))
                .collect()
        };
        Some(alternatives.join(" | "))
            .filter(|body| !body.is_empty())
            .ok_or_else(|| "a schema allows no value".into())
    }

    fn of_kind(&mut self, kind: &str, schema: &'a Value, name: &str) -> String {
        let bounds =
            |least: &str, most: &str| (schema[least].as_u64().unwrap_or(0), schema[most].as_u64());
        let repeat = |least: u64, most: Option<u64>| {
            format!(
                "{{{least},{}}}",
                most.map_or(String::new(), |most| most.to_string())
            )
        };
        match kind {
            "string" => match bounds("minLength", "maxLength") {
                (_, Some(0)) => self.literal(&json!("")),
                (least, most) => format!(
                    "{0} /(?s:.){1}/{2} {0}",
                    self.quote,
                    repeat(least.max(1), most),
                    if least == 0 { "?" } else { "" }
                ),
            },
            "array" => match (
                bounds("minItems", "maxItems"),
                self.name_of(&schema["items"]),
            ) {
                ((_, Some(0)), _) => self.literal(&json!([])),
                ((least, most), item) => {
                    let more = match most {
                        Some(1) => String::new(),
                        _ => format!(
                            "(\",\" {item}){}",
                            repeat(least.saturating_sub(1), most.map(|most| most - 1))
                        ),
                    };
                    format!(
                        "\"[\" ({item} {more}){} \"]\"",
                        if least == 0 { "?" } else { "" }
                    )
                }
            },
            "object" => self.object(schema, name),
            _ => {
                let mut scalar = schema.clone();
                scalar["type"] = kind.into();
                let rule = format!("{name}_{}", self.text.len());
                self.add(&rule, &json_rule(&scalar))
            }
        }
    }

    /// Each field has two rules, which match it and all after it: `first` without a leading comma, and `later` with one.
    fn object(&mut self, schema: &'a Value, name: &str) -> String {
        let Some(properties) = schema["properties"].as_object() else {
            return "any_object".into();
        };
        let mut properties: Vec<_> = properties.iter().collect();
        properties.sort_by_key(|(key, _)| key.to_lowercase());
        let mut first = String::new();
        let mut later = String::new();
        for (index, (key, property)) in properties.into_iter().enumerate().rev() {
            let field = format!("{} {}", json!(format!("{key}:")), self.name_of(property));
            let is_required = schema["required"]
                .as_array()
                .is_some_and(|keys| keys.contains(&json!(key)));
            let (otherwise, maybe) = if is_required {
                (String::new(), "")
            } else {
                (format!("| {first}"), "?")
            };
            first = self.add(
                &format!("{name}_first{index}"),
                &format!("{field} {later} {otherwise}"),
            );
            later = self.add(
                &format!("{name}_later{index}"),
                &format!("(\",\" {field}){maybe} {later}"),
            );
        }
        format!("\"{{\" {first} \"}}\"")
    }
}
