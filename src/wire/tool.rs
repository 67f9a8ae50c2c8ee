//! A tool as clients write it. This is also the serde form of [`Tool`].

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::Tool;

#[derive(Serialize, Deserialize)]
#[serde(expecting = "an object with a function")]
pub(crate) struct WireTool {
    r#type: Option<ToolType>,
    function: WireFunction,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum ToolType {
    Function,
}

#[derive(Serialize, Deserialize)]
#[serde(expecting = "an object with a name")]
pub(super) struct WireFunction {
    name: String,
    description: Option<String>,
    #[serde(default)]
    parameters: Value,
    #[serde(skip_serializing_if = "Option::is_none")]
    strict: Option<bool>,
}

impl From<WireTool> for Tool {
    fn from(tool: WireTool) -> Self {
        tool.function.into()
    }
}

impl From<WireFunction> for Tool {
    fn from(function: WireFunction) -> Self {
        Self::new(
            function.name,
            function.description.unwrap_or_default(),
            function.parameters,
        )
        .strict(function.strict == Some(true))
    }
}

impl From<Tool> for WireTool {
    fn from(
        Tool {
            name,
            description,
            parameters,
            strict,
        }: Tool,
    ) -> Self {
        Self {
            r#type: Some(ToolType::Function),
            function: WireFunction {
                name,
                description: Some(description),
                parameters,
                strict: strict.then_some(true),
            },
        }
    }
}
