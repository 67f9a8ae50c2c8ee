//! What a tool's schema means in Qwen3-Coder's format: which parameters are raw strings, and the grammar of a call.

use serde_json::{Map, Value, json};

use super::literal;
use super::qwen_xml::{FUNCTION, FUNCTION_END, PARAMETER, PARAMETER_END};
use crate::Tool;
use crate::text::grammar::{enforceable, input_rule, json_rule};

/// So many subschemas of one parameter are visited, which also ends a circle of `$ref`s.
const MAX_VISITS: usize = 64;
/// Each parameter that has a `$ref` gets a copy of the tool's schema. This bounds all copies for one tool.
const MAX_COPIED_BYTES: usize = 1 << 20;

/// The top-level alternatives of a parameter's schema.
#[derive(Default)]
pub(super) struct AllowedValues {
    /// The JSON types of which any value will do.
    types: Vec<String>,
    constants: Vec<Value>,
    /// Some alternative says nothing of its type.
    is_open: bool,
}

impl AllowedValues {
    pub fn of(root: &Value, schema: &Value) -> Self {
        let mut allowed = Self::default();
        let mut queue = vec![schema];
        for _ in 0..MAX_VISITS {
            let Some(schema) = queue.pop() else { break };
            let target = schema["$ref"]
                .as_str()
                .and_then(|path| root.pointer(path.strip_prefix('#')?));
            let options = ["anyOf", "oneOf", "allOf"]
                .iter()
                .find_map(|key| schema[*key].as_array());
            if let Some(constant) = schema.get("const") {
                allowed.constants.push(constant.clone());
            } else if let Some(constants) = schema["enum"].as_array() {
                allowed.constants.extend_from_slice(constants);
            } else if let Some(kinds) = schema.get("type") {
                let kinds = kinds
                    .as_array()
                    .map_or(std::slice::from_ref(kinds), Vec::as_slice);
                allowed
                    .types
                    .extend(kinds.iter().filter_map(Value::as_str).map(String::from));
            } else if target.is_some() || options.is_some() {
                queue.extend(target.into_iter().chain(options.into_iter().flatten()));
            } else {
                allowed.is_open = true;
            }
        }
        allowed.is_open |= !queue.is_empty();
        allowed
    }

    fn has_type(&self, kind: &str) -> bool {
        self.types.iter().any(|other| other == kind)
    }

    fn has_strings(&self) -> bool {
        self.has_type("string") || self.constants.iter().any(Value::is_string)
    }

    pub fn are_all_strings(&self) -> bool {
        !self.is_open
            && self.types.iter().all(|kind| kind == "string")
            && self.constants.iter().all(Value::is_string)
    }

    /// Whether text that reads as the JSON `value` means that, and not itself.
    pub fn prefers_to_text(&self, value: &Value) -> bool {
        let has_its_type = match value {
            Value::Null => self.has_type("null"),
            Value::Bool(_) => self.has_type("boolean"),
            Value::Number(number) => {
                self.has_type("number") || !number.is_f64() && self.has_type("integer")
            }
            Value::String(_) => return !self.has_strings(),
            Value::Array(_) => self.has_type("array"),
            Value::Object(_) => self.has_type("object"),
        };
        has_its_type || self.constants.contains(value) || !self.has_strings()
    }
}

/// How one parameter's value is held.
enum ValueRule {
    /// Any text, of so many characters.
    Text {
        min_len: u64,
        max_len: Option<u64>,
    },
    OneOf(Vec<String>),
    Json(Value),
}

fn value_rules(parameters: &Value) -> Result<Vec<(String, ValueRule)>, String> {
    let root = enforceable(parameters);
    let mut copied_bytes = 0;
    let mut rules = Vec::new();
    for (key, schema) in root["properties"].as_object().unwrap_or(&Map::new()) {
        let allowed = AllowedValues::of(&root, schema);
        let rule = if allowed.is_open || allowed.has_type("string") {
            ValueRule::Text {
                min_len: schema["minLength"].as_u64().unwrap_or(0),
                max_len: schema["maxLength"].as_u64(),
            }
        } else if allowed.has_strings() {
            let spell = |value: &Value| {
                value
                    .as_str()
                    .map_or_else(|| value.to_string(), String::from)
            };
            let null = allowed.has_type("null").then(|| "null".into());
            ValueRule::OneOf(allowed.constants.iter().map(spell).chain(null).collect())
        } else {
            let mut schema = if schema.is_object() {
                schema.clone()
            } else {
                json!({})
            };
            if move_references(&mut schema) {
                copied_bytes += root.to_string().len();
                let mut copy = root.clone();
                move_references(&mut copy);
                schema["$defs"] = json!({ "root": copy });
            }
            ValueRule::Json(schema)
        };
        if copied_bytes > MAX_COPIED_BYTES {
            return Err("too many of a tool's parameters have a $ref".into());
        }
        rules.push((key.clone(), rule));
    }
    Ok(rules)
}

/// Points each local `$ref` into `$defs/root`, and says whether there was any.
fn move_references(schema: &mut Value) -> bool {
    let mut found = false;
    match schema {
        Value::Array(items) => {
            for item in items {
                found |= move_references(item);
            }
        }
        Value::Object(fields) => {
            for (key, field) in fields {
                match field.as_str().and_then(|path| path.strip_prefix('#')) {
                    Some(path) if key == "$ref" => {
                        *field = format!("#/$defs/root{path}").into();
                        found = true;
                    }
                    _ => found |= move_references(field),
                }
            }
        }
        _ => {}
    }
    found
}

/// The schemas of the parameters that are written as JSON.
pub(super) fn json_schemas(parameters: &Value) -> Result<Vec<Value>, String> {
    let schemas = value_rules(parameters)?
        .into_iter()
        .filter_map(|(_, rule)| match rule {
            ValueRule::Json(schema) => Some(schema),
            _ => None,
        });
    Ok(schemas.collect())
}

/// A terminal for raw text and the tag that ends it. They are one lexeme, as llguidance's lexer never backtracks.
fn text_terminal(name: &str, min_len: u64, max_len: Option<u64>) -> String {
    let max_len = max_len.map_or(String::new(), |len| len.to_string());
    format!(
        "{name}: (/(?s:.){{{min_len},{max_len}}}/ & ~/(?s:.)*<\\/parameter>(?s:.)*/) {}\n",
        literal(&format!("{PARAMETER_END}\n"))
    )
}

/// The rule `call`, whose parameters come in the order of their schema.
pub(super) fn call_rules(tools: &[&Tool]) -> Result<String, String> {
    let value_end = literal(&format!("{PARAMETER_END}\n"));
    let mut rules = text_terminal("ANY_VALUE", 0, None);
    let mut alternatives = Vec::new();
    for (tool_index, tool) in tools.iter().enumerate() {
        let mut call = literal(&format!("{FUNCTION}{}>\n", tool.name));
        for (index, (key, rule)) in value_rules(&tool.parameters)?.into_iter().enumerate() {
            let name = format!("value{tool_index}_{index}");
            let value = match rule {
                _ if let Some(input) = input_rule(tool, false)? => {
                    rules += &format!("{name}: {input}\n");
                    format!("{name} {value_end}")
                }
                ValueRule::Text {
                    min_len: 0,
                    max_len: None,
                } => "ANY_VALUE".into(),
                ValueRule::Text { min_len, max_len } => {
                    rules += &text_terminal(&name.to_uppercase(), min_len, max_len);
                    name.to_uppercase()
                }
                ValueRule::OneOf(texts) => {
                    let options = texts
                        .iter()
                        .map(|text| literal(&format!("{text}{PARAMETER_END}\n")));
                    format!("({})", Vec::from_iter(options).join(" | "))
                }
                ValueRule::Json(schema) => {
                    rules += &format!("{name}: {}\n", json_rule(&schema));
                    format!("{name} {value_end}")
                }
            };
            let required = tool.parameters["required"].as_array();
            let maybe = if required.is_some_and(|keys| keys.iter().any(|other| *other == key)) {
                ""
            } else {
                "?"
            };
            call += &format!(
                " ({} {value}){maybe}",
                literal(&format!("{PARAMETER}{key}>\n"))
            );
        }
        if tool.parameters.get("properties").is_none() {
            call += &format!(" (/{PARAMETER}[A-Za-z0-9_.-]+>\\n/ ANY_VALUE)*");
        }
        alternatives.push(format!("{call} {}", literal(FUNCTION_END)));
    }
    Ok(rules + &format!("call: {}\n", alternatives.join(" | ")))
}
