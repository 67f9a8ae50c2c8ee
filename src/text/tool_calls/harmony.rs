//! gpt-oss's harmony format. A reply is a run of messages, each with a header that names its channel and any recipient:
//!
//! ```text
//! <|channel|>analysis<|message|>I need the weather.<|end|>
//! <|start|>assistant<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{"city": "Oslo"}<|call|>
//! ```
//!
//! The prompt has begun the first header. A call ends the reply, so a reply has at most one.

use super::{CallGrammar, CallReader, Markers, ToolCallFormat, literal, mistral};
use crate::Tool;
use crate::chat::counted::Counted;

pub(in crate::text) const START: &str = "<|start|>";
pub(in crate::text) const CHANNEL: &str = "<|channel|>";
pub(in crate::text) const CONSTRAIN: &str = "<|constrain|>";
pub(in crate::text) const MESSAGE: &str = "<|message|>";
pub(in crate::text) const END: &str = "<|end|>";
/// What the recipient of a call of one of the conversation's tools begins with.
pub(in crate::text) const FUNCTIONS: &str = "functions.";

pub(super) struct Harmony;

impl ToolCallFormat for Harmony {
    fn markers(&self) -> Markers {
        Markers {
            inner: &[START, CHANNEL, CONSTRAIN, MESSAGE, END],
            end_of_reply: Some("<|call|>"),
            has_channels: true,
            ..Markers::default()
        }
    }

    fn is_used_by(&self, template: &str) -> bool {
        template.contains(CHANNEL) && template.contains(MESSAGE)
    }

    /// It is given the name from the header, and then the message's body.
    fn reader(&self, _: &Counted<Vec<Tool>>) -> Box<dyn CallReader> {
        mistral::name_first_reader()
    }

    fn may_begin_unmarked(&self, _: char, _: bool) -> bool {
        false
    }

    /// The template names the recipient before the channel, and the model mostly after it.
    fn grammar(&self, spec: &CallGrammar<'_>) -> Result<String, String> {
        let [channel, message] = [CHANNEL, MESSAGE].map(spec.marker);
        let constrain = spec.optional_token(CONSTRAIN);
        let header = |name: &str| {
            let before = literal(&format!(" to={FUNCTIONS}{name}"));
            let after = literal(&format!("commentary to={FUNCTIONS}{name}"));
            format!(
                r#"({before} {channel} "commentary" | {channel} {after}) (" " {constrain} "json")? {message}"#
            )
        };
        Ok(format!(
            "calls: call\n{}",
            spec.json_call_rules(header, "")?
        ))
    }
}

/// The Lark expression for a whole reply, from the rules `text` and `calls` if it may have them. Unless it begins in a header, it
/// continues the text of a message.
pub(in crate::text) fn reply_rule(
    marker: &dyn Fn(&str) -> String,
    begins_in_header: bool,
    has_text: bool,
    has_calls: bool,
) -> String {
    let [start, channel, message, end] = [START, CHANNEL, MESSAGE, END].map(marker);
    let next_header = format!(r#"{end} {start} "assistant""#);
    let [opening, text, calls] = match begins_in_header {
        true => [
            format!(r#"({channel} "analysis" {message} TEXT? {next_header})?"#),
            format!(r#"{channel} "final" {message} text"#),
            "calls".into(),
        ],
        false => [String::new(), "text".into(), format!("{next_header} calls")],
    };
    let answers = [has_text.then_some(text), has_calls.then_some(calls)];
    format!(
        "{opening} ({})",
        Vec::from_iter(answers.into_iter().flatten()).join(" | ")
    )
}
