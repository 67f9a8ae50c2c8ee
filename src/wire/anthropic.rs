//! The fields of a request to Anthropic's Messages API.

use serde::Deserialize;
use serde_json::{Map, Value};

use super::content::{content_parts, image_of_source, text_parts};
use super::fields::Fields;
use crate::{Message, Role, Sampling, SessionOptions, Tool, ToolCall, ToolChoice, Turn};

/// Claude Code begins its system prompt with such a block, which can change with every request and would spoil all reuse.
const BILLING_HEADER: &str = "x-anthropic-billing-header";

#[derive(Deserialize)]
#[serde(expecting = "an object with a role and a content")]
struct WireMessage {
    role: Role,
    content: Value,
}

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum Block {
    Text {
        text: String,
    },
    Image {
        #[serde(default)]
        source: Value,
    },
    Thinking {
        thinking: String,
    },
    RedactedThinking {},
    ToolUse {
        id: String,
        name: String,
        input: Map<String, Value>,
    },
    ToolResult {
        tool_use_id: String,
        #[serde(default)]
        content: Value,
    },
}

#[derive(Deserialize)]
#[serde(expecting = "an object with a name and an input_schema")]
struct WireTool {
    r#type: Option<String>,
    name: String,
    description: Option<String>,
    #[serde(default)]
    input_schema: Value,
    strict: Option<bool>,
}

fn add_messages(
    WireMessage { role, content }: WireMessage,
    messages: &mut Vec<Message>,
) -> Result<(), String> {
    if !content.is_array() {
        messages.push(Message::from_parts(role, &text_parts(&content)?));
        return Ok(());
    }
    let blocks: Vec<Block> = serde_json::from_value(content).map_err(|cause| {
        format!(
            "a content block is not supported: {:.200}",
            cause.to_string()
        )
    })?;
    let before = messages.len();
    let mut parts = Vec::new();
    let mut reasoning = String::new();
    let mut tool_calls = Vec::new();
    for block in blocks {
        match block {
            Block::Text { text } => parts.push(text.into()),
            Block::Image { source } => parts.push(image_of_source(&source)?.into()),
            Block::Thinking { thinking } => reasoning += &thinking,
            Block::RedactedThinking {} => {}
            Block::ToolUse { id, name, input } => tool_calls.push(ToolCall::new(id, name, input)),
            Block::ToolResult {
                tool_use_id,
                content,
            } => messages.push(Message {
                tool_call_id: Some(tool_use_id),
                ..Message::from_content(Role::Tool, content_parts(&content)?)
            }),
        }
    }
    let has_only_results = messages.len() > before && parts.is_empty() && tool_calls.is_empty();
    if !has_only_results {
        messages.push(Message {
            reasoning,
            tool_calls,
            ..Message::from_content(role, parts)
        });
    }
    Ok(())
}

/// A request's turn, with what the fields that shape the prompt also say of the reply.
pub(crate) struct AnthropicPrompt {
    pub turn: Turn,
    /// Whether the reply must have no thinking block, even from a model that always reasons.
    pub disables_thinking: bool,
    /// The `format` in `output_config`, or null.
    pub output_format: Value,
}

impl Fields<'_> {
    /// Takes every field that shapes the prompt. A last message from the assistant is continued.
    pub(crate) fn anthropic_prompt(&mut self) -> Result<AnthropicPrompt, String> {
        let mut messages = Vec::new();
        let system: Value = self.take("system", "JSON")?.unwrap_or_default();
        let mut system = text_parts(&system)?;
        system.retain(|text| !text.starts_with(BILLING_HEADER) && !text.is_empty());
        if !system.is_empty() {
            messages.push(Message::from_parts(Role::System, &system));
        }
        let given: Option<Vec<WireMessage>> =
            self.take_list("messages", "a list of objects with a role and a content")?;
        let given = given
            .filter(|given| !given.is_empty())
            .ok_or("messages is missing or empty")?;
        for (index, message) in given.into_iter().enumerate() {
            add_messages(message, &mut messages)
                .map_err(|cause| format!("messages[{index}]: {cause}"))?;
        }

        let mut options = SessionOptions::default();
        let tools: Option<Vec<WireTool>> = self.take("tools", "a list of tools")?;
        for tool in tools.into_iter().flatten() {
            match tool.r#type.as_deref() {
                None | Some("custom") => {
                    let described = Tool::new(
                        tool.name,
                        tool.description.unwrap_or_default(),
                        tool.input_schema,
                    );
                    options = options.tool(described.strict(tool.strict == Some(true)));
                }
                Some(kind) => self.note_ignored(&format!("tools.{kind}")),
            }
        }
        let mut disables_thinking = false;
        if let Some(thinking) = self.take::<Value>("thinking", "JSON")? {
            let kind = thinking["type"]
                .as_str()
                .ok_or("thinking must be an object with a type")?;
            disables_thinking = kind == "disabled";
            options = options.template_argument("enable_thinking", !disables_thinking);
        }
        let output_config: Value = self.take("output_config", "JSON")?.unwrap_or_default();
        if let Some(effort) = output_config["effort"].as_str() {
            options = options.template_argument("reasoning_effort", effort);
        }
        let is_prefilled = messages
            .last()
            .is_some_and(|last| last.role == Role::Assistant && last.tool_calls.is_empty());
        let mut turn = Turn::whole(self.template_options(options, None)?, messages);
        if is_prefilled {
            turn = turn.continue_final_message();
        }
        Ok(AnthropicPrompt {
            turn,
            disables_thinking,
            output_format: output_config["format"].clone(),
        })
    }

    /// Takes every field that changes `sampling`. A top-level `output_format` overrides the one that is given.
    pub(crate) fn anthropic_sampling(
        &mut self,
        mut sampling: Sampling,
        output_format: Value,
    ) -> Result<Sampling, String> {
        let stops: Option<Vec<String>> = self.take("stop_sequences", "a list of strings")?;
        sampling = stops.into_iter().flatten().fold(sampling, Sampling::stop);
        if let Some(choice) = self.take::<Value>("tool_choice", "JSON")? {
            sampling = sampling.parallel_tool_calls(choice["disable_parallel_tool_use"] != true);
            sampling =
                sampling.tool_choice(match (choice["type"].as_str(), choice["name"].as_str()) {
                    (Some("auto"), _) => ToolChoice::Auto,
                    (Some("any"), _) => ToolChoice::Required,
                    (Some("none"), _) => ToolChoice::None,
                    (Some("tool"), Some(name)) => ToolChoice::Named(name.into()),
                    _ => {
                        return Err(
                            "tool_choice must have the type auto, any, none, or tool with a name"
                                .into(),
                        );
                    }
                });
        }
        let format = self.take("output_format", "JSON")?.unwrap_or(output_format);
        if !format.is_null() {
            let schema = format
                .get("schema")
                .ok_or("the output's format must have a schema")?;
            sampling = sampling.lenient_json_schema(schema.clone());
        }
        self.sampling(sampling)
    }
}
