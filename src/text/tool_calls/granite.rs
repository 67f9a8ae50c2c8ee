//! Granite 3's format: `<|tool_call|>[{"name": "weather", "arguments": {"city": "Oslo"}}]`.

use super::{CallGrammar, Markers, ToolCallFormat, call_json};
use crate::ToolCall;

const OPEN: &str = "<|tool_call|>";

pub(super) struct Granite3;

impl ToolCallFormat for Granite3 {
    fn markers(&self) -> Markers {
        Markers {
            open: Some(OPEN),
            ..Markers::default()
        }
    }

    fn is_used_by(&self, template: &str) -> bool {
        template.contains(OPEN)
    }

    /// The models often leave the marker out, or spell `<tool_call>` in its place.
    fn may_begin_unmarked(&self, first: char, is_first_line: bool) -> bool {
        is_first_line && "`<[{".contains(first)
    }

    fn grammar(&self, spec: &CallGrammar<'_>) -> Result<String, String> {
        spec.list_rules(OPEN)
    }

    fn spell(&self, calls: &[ToolCall]) -> String {
        format!(
            "{OPEN}[{}]",
            Vec::from_iter(calls.iter().map(call_json)).join(", ")
        )
    }
}
