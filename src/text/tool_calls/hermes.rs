//! Hermes' format, which Qwen2.5, Qwen3, Granite 4 and SmolLM3 use:
//!
//! ```text
//! <tool_call>
//! {"name": "weather", "arguments": {"city": "Oslo"}}
//! </tool_call>
//! ```

use super::{CallGrammar, Markers, ToolCallFormat, call_json};
use crate::ToolCall;

pub(super) const OPEN: &str = "<tool_call>";
pub(super) const CLOSE: &str = "</tool_call>";

pub(super) struct Hermes;

impl ToolCallFormat for Hermes {
    fn markers(&self) -> Markers {
        Markers {
            open: Some(OPEN),
            close: Some(CLOSE),
            ..Markers::default()
        }
    }

    fn is_used_by(&self, template: &str) -> bool {
        template.contains(OPEN) && template.contains(CLOSE)
    }

    fn grammar(&self, spec: &CallGrammar<'_>) -> Result<String, String> {
        Ok(marked_calls(spec) + &spec.object_call_rules("arguments")?)
    }

    fn spell(&self, calls: &[ToolCall]) -> String {
        let marked = calls
            .iter()
            .map(|call| format!("{OPEN}\n{}\n{CLOSE}", call_json(call)));
        Vec::from_iter(marked).join("\n")
    }
}

/// The rule `calls`, in which each `call` has lines of its own between the markers.
pub(super) fn marked_calls(spec: &CallGrammar<'_>) -> String {
    let marked = format!(
        r#"{} "\n" call "\n" {}"#,
        (spec.marker)(OPEN),
        (spec.marker)(CLOSE)
    );
    format!("calls: {}\n", spec.repeated(&marked, r#""\n""#))
}
