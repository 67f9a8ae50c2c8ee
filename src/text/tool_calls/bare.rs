//! Formats with no marker, in which calls are the whole reply, or stand in a code fence.

use super::{CallGrammar, Markers, ToolCallFormat};

/// Llama 3.1 often writes this before a call.
const PYTHON_TAG: &str = "<|python_tag|>";

/// Llama 3: `{"name": "weather", "parameters": {"city": "Oslo"}}`.
pub(super) struct Llama;

/// For a template that knows of no tools: `{"name": "weather", "arguments": {"city": "Oslo"}}`, one to a line.
pub(in crate::text) struct Plain;

fn may_begin(first: char, is_first_line: bool) -> bool {
    first == '`' || is_first_line && "<[{".contains(first)
}

fn fenced_or_not(calls: &str) -> String {
    format!("calls: unfenced | \"```json\\n\" unfenced \"\\n```\"\nunfenced: {calls}\n")
}

impl ToolCallFormat for Llama {
    fn markers(&self) -> Markers {
        Markers {
            inner: &[PYTHON_TAG],
            ..Markers::default()
        }
    }

    fn is_used_by(&self, template: &str) -> bool {
        template.contains("ipython") && template.contains("tool_calls")
    }

    fn may_begin_unmarked(&self, first: char, is_first_line: bool) -> bool {
        may_begin(first, is_first_line)
    }

    /// The models are trained to make one call in a message.
    fn grammar(&self, spec: &CallGrammar<'_>) -> Result<String, String> {
        let calls = format!("{} call", spec.optional_token(PYTHON_TAG));
        Ok(fenced_or_not(&calls) + &spec.object_call_rules("parameters")?)
    }
}

impl ToolCallFormat for Plain {
    fn markers(&self) -> Markers {
        Markers::default()
    }

    fn is_used_by(&self, _: &str) -> bool {
        true
    }

    fn may_begin_unmarked(&self, first: char, is_first_line: bool) -> bool {
        may_begin(first, is_first_line)
    }

    fn grammar(&self, spec: &CallGrammar<'_>) -> Result<String, String> {
        Ok(fenced_or_not(&spec.repeated("call", r#""\n""#))
            + &spec.object_call_rules("arguments")?)
    }
}
