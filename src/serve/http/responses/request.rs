//! Parses the body of a request for a response.

use std::collections::HashMap;

use serde::Deserialize;
use serde_json::{Map, Value, json};

use crate::serve::http::sessions::SessionChoice;
use crate::serve::random_id;
use crate::wire::items::{Item, qualified_name};
use crate::wire::sampling_fields::mode;
use crate::{Fields, Sampling, SessionOptions, Tool, ToolChoice};

/// The fields that a response repeats, with what it says if they were left out.
const REPEATED: [(&str, &str); 13] = [
    ("background", "false"),
    ("instructions", "null"),
    ("max_output_tokens", "null"),
    ("metadata", "{}"),
    ("parallel_tool_calls", "true"),
    ("previous_response_id", "null"),
    ("reasoning", "null"),
    ("store", "true"),
    ("temperature", "null"),
    ("text", r#"{"format": {"type": "text"}}"#),
    ("tool_choice", r#""auto""#),
    ("top_p", "null"),
    ("truncation", r#""disabled""#),
];
const MAX_METADATA_BYTES: usize = 16 << 10;

/// What comes before a request's own input.
#[derive(Clone)]
pub(super) enum History {
    None,
    Response(String),
    Conversation(String),
}

/// A tool as the client knows it.
pub(super) struct ClientTool {
    pub namespace: Option<String>,
    pub name: String,
    pub is_custom: bool,
}

pub(in crate::serve::http) struct ResponseRequest {
    pub(super) input: Vec<Item>,
    pub(super) history: History,
    pub(super) options: SessionOptions,
    pub(super) sampling: Sampling,
    pub(super) sessions: SessionChoice,
    /// By the names that the model knows.
    pub(super) tools: HashMap<String, ClientTool>,
    pub(super) repeated: Map<String, Value>,
    pub(super) is_streamed: bool,
    pub(super) is_stored: bool,
    pub(super) is_background: bool,
}

#[derive(Deserialize)]
struct WireTool {
    name: String,
    description: Option<String>,
    #[serde(default)]
    parameters: Value,
    strict: Option<bool>,
    #[serde(default)]
    format: Value,
}

/// Takes a list of items, or a user's text.
pub(super) fn take_items(fields: &mut Fields<'_>, name: &str) -> Result<Vec<Item>, String> {
    let given = match fields.take(name, "JSON")? {
        None => Vec::new(),
        Some(Value::String(text)) => vec![json!({ "role": "user", "content": text })],
        Some(Value::Array(items)) => items,
        Some(_) => return Err(format!("{name} must be a string or a list of items")),
    };
    let unique = random_id().map_err(|error| error.message)?;
    let complete = |(index, item)| {
        Item::new(item, &format!("{unique}{index:x}"))
            .map_err(|cause| format!("{name}[{index}]: {cause}"))
    };
    given.into_iter().enumerate().map(complete).collect()
}

pub(super) fn take_metadata(fields: &mut Fields<'_>) -> Result<Value, String> {
    if fields
        .peek("metadata")
        .is_some_and(|json| json.len() > MAX_METADATA_BYTES)
    {
        return Err(format!(
            "metadata may have up to {MAX_METADATA_BYTES} bytes"
        ));
    }
    let metadata: Option<Map<String, Value>> = fields.take("metadata", "an object")?;
    Ok(metadata.unwrap_or_default().into())
}

/// A custom tool's grammar, in Lark.
fn grammar_of(format: &Value) -> Result<Option<String>, String> {
    match (format["type"].as_str(), format["syntax"].as_str(), format["definition"].as_str()) {
        (None | Some("text"), ..) => Ok(None),
        (Some("grammar"), Some("lark"), Some(source)) => Ok(Some(source.into())),
        (Some("grammar"), Some("regex"), Some(pattern)) => Ok(Some(format!("start: /{}/", llguidance::regex_to_lark(pattern, "")))),
        _ => Err("a custom tool's format must be text, or a grammar with the syntax lark or regex and a definition".into()),
    }
}

/// The tools that the model is offered.
#[derive(Default)]
struct Offer {
    options: SessionOptions,
    tools: HashMap<String, ClientTool>,
}

impl Offer {
    /// Says whether it took the tool. Those that OpenAI runs itself, such as web search, are passed over.
    fn add(&mut self, tool: &Value, namespace: Option<&str>) -> Result<bool, String> {
        let is_custom = match tool["type"].as_str().ok_or("a tool must have a type")? {
            "function" => false,
            "custom" => true,
            "namespace" if namespace.is_none() => {
                let (name, members) = tool["name"]
                    .as_str()
                    .zip(tool["tools"].as_array())
                    .ok_or("a namespace must have a name and tools")?;
                for member in members {
                    self.add(member, Some(name))?;
                }
                return Ok(true);
            }
            _ => return Ok(false),
        };
        let wire = WireTool::deserialize(tool)
            .map_err(|cause| format!("a tool is not valid: {:.200}", cause.to_string()))?;
        let name = qualified_name(namespace, &wire.name);
        let description = wire.description.unwrap_or_default();
        let offered = match is_custom {
            true => Tool::custom(&name, description, grammar_of(&wire.format)?.as_deref()),
            false => {
                Tool::new(&name, description, wire.parameters).strict(wire.strict == Some(true))
            }
        };
        self.options = std::mem::take(&mut self.options).tool(offered);
        let known = ClientTool {
            namespace: namespace.map(String::from),
            name: wire.name,
            is_custom,
        };
        self.tools.insert(name, known);
        Ok(true)
    }
}

fn with_tool_choice(sampling: Sampling, choice: &Value) -> Option<Sampling> {
    let name_of = |tool: &Value| {
        Some(qualified_name(
            tool["namespace"].as_str(),
            tool["name"].as_str()?,
        ))
    };
    if choice["type"] == "allowed_tools" {
        let names: Option<Vec<String>> = choice["tools"].as_array()?.iter().map(name_of).collect();
        return Some(
            sampling
                .tool_choice(mode(&choice["mode"])?)
                .allowed_tools(names?),
        );
    }
    Some(sampling.tool_choice(mode(choice).or(name_of(choice).map(ToolChoice::Named))?))
}

fn take_sampling(fields: &mut Fields<'_>, mut sampling: Sampling) -> Result<Sampling, String> {
    if let Some(count) = fields.take_count("max_output_tokens")? {
        sampling = sampling.max_tokens(count);
    }
    if let Some(choice) = fields.take("tool_choice", "JSON")? {
        sampling = with_tool_choice(sampling, &choice).ok_or("tool_choice must be auto, none, required, allowed_tools, or an object with a tool's name")?;
    }
    let text: Map<String, Value> = fields.take("text", "an object")?.unwrap_or_default();
    let format = text.get("format").unwrap_or(&Value::Null);
    sampling =
        match (format["type"].as_str(), format.get("schema").cloned()) {
            (None, _) if format.is_null() => sampling,
            (Some("text"), _) => sampling,
            (Some("json_object"), _) => sampling.json_schema(json!({ "type": "object" })),
            (Some("json_schema"), Some(schema)) if format["strict"] == true => {
                sampling.json_schema(schema)
            }
            (Some("json_schema"), Some(schema)) => sampling.lenient_json_schema(schema),
            _ => return Err(
                "text.format must have the type text, json_object, or json_schema with a schema"
                    .into(),
            ),
        };
    sampling = fields.sampling(sampling)?;
    sampling.check().map_err(|cause| cause.to_string())?;
    Ok(sampling)
}

fn take_history(fields: &mut Fields<'_>) -> Result<History, String> {
    let conversation = fields.take::<Value>("conversation", "JSON")?.map(|given| {
        let id = given.as_str().or(given["id"].as_str());
        id.map(String::from)
            .ok_or("conversation must be an id, or an object with one")
    });
    match (
        fields.take("previous_response_id", "a string")?,
        conversation.transpose()?,
    ) {
        (None, None) => Ok(History::None),
        (Some(id), None) => Ok(History::Response(id)),
        (None, Some(id)) => Ok(History::Conversation(id)),
        _ => Err("give previous_response_id or conversation, not both".into()),
    }
}

/// Checks every field. `defaults` is for the sampling that they leave open.
pub(in crate::serve::http) fn parse(
    fields: &mut Fields<'_>,
    defaults: Sampling,
) -> Result<ResponseRequest, String> {
    fields.heap_bytes()?;
    let mut repeated = Map::new();
    for (name, default) in REPEATED {
        let value = serde_json::from_str(fields.peek(name).unwrap_or(default));
        repeated.insert(
            name.into(),
            value.map_err(|cause| format!("{name}: {cause}"))?,
        );
    }
    take_metadata(fields)?;

    let mut offer = Offer::default();
    let mut taken = Vec::new();
    for tool in fields
        .take::<Vec<Value>>("tools", "a list of tools")?
        .unwrap_or_default()
    {
        match offer.add(&tool, None)? {
            true => taken.push(tool),
            false => fields.note_ignored(&format!(
                "tools.{}",
                tool["type"].as_str().unwrap_or_default()
            )),
        }
    }
    repeated.insert("tools".into(), taken.into());
    let instructions: Option<String> = fields.take("instructions", "a string")?;
    let options = instructions
        .into_iter()
        .filter(|text| !text.is_empty())
        .fold(offer.options, SessionOptions::system);
    let reasoning: Option<Map<String, Value>> = fields.take("reasoning", "an object")?;
    let effort =
        reasoning.and_then(|reasoning| Some(reasoning.get("effort")?.as_str()?.to_owned()));

    let history = take_history(fields)?;
    if let History::Conversation(id) = &history {
        repeated.insert("conversation".into(), json!({ "id": id }));
    }
    let request = ResponseRequest {
        input: take_items(fields, "input")?,
        history,
        options: fields.template_options(options, effort)?,
        sampling: take_sampling(fields, defaults)?,
        sessions: SessionChoice::parse(fields)?,
        tools: offer.tools,
        repeated,
        is_streamed: fields.take("stream", "true or false")? == Some(true),
        is_stored: fields.take("store", "true or false")? != Some(false),
        is_background: fields.take("background", "true or false")? == Some(true),
    };
    if request.is_background && !request.is_stored {
        return Err("a background response must be stored; leave store out".into());
    } else if request.input.is_empty() && matches!(request.history, History::None) {
        return Err("input is missing or empty".into());
    }
    Ok(request)
}
