//! Mistral's two formats. Either is read, whichever the template writes.

use super::{CallEvent, CallGrammar, CallReader, Markers, Progress, ToolCallFormat, literal};
use crate::Tool;
use crate::chat::counted::Counted;
use crate::chat::json_scanner::JsonScanner;
use crate::chat::tools::MAX_NAME_BYTES;

const OPEN: &str = "[TOOL_CALLS]";
const ARGUMENTS: &str = "[ARGS]";
/// Mistral's templates refuse an id of any other length.
pub(in crate::text) const ID_LEN: usize = 9;

#[derive(PartialEq, Eq)]
pub(super) enum Mistral {
    /// `[TOOL_CALLS][{"name": "weather", "arguments": {"city": "Oslo"}}]`
    List,
    /// `[TOOL_CALLS]weather[ARGS]{"city": "Oslo"}`, since Mistral Small 3.2.
    NameFirst,
}

impl ToolCallFormat for Mistral {
    fn markers(&self) -> Markers {
        Markers {
            open: Some(OPEN),
            inner: &[ARGUMENTS, "[CALL_ID]"],
            ..Markers::default()
        }
    }

    fn is_used_by(&self, template: &str) -> bool {
        template.contains(OPEN) && template.contains(ARGUMENTS) == (*self == Self::NameFirst)
    }

    fn reader(&self, _: &Counted<Vec<Tool>>) -> Box<dyn CallReader> {
        name_first_reader()
    }

    fn grammar(&self, spec: &CallGrammar<'_>) -> Result<String, String> {
        if *self == Self::List {
            return spec.list_rules(OPEN);
        }
        let opening = |name: &str| {
            format!(
                "{} {} {}",
                (spec.marker)(OPEN),
                literal(name),
                (spec.marker)(ARGUMENTS)
            )
        };
        Ok(format!(
            "calls: {}\n{}",
            spec.repeated("call", ""),
            spec.json_call_rules(opening, "")?
        ))
    }

    fn call_id(&self, hash: &str) -> String {
        hash[..ID_LEN].into()
    }
}

/// Reads a tool's name, and then its arguments as a JSON object.
pub(super) fn name_first_reader() -> Box<dyn CallReader> {
    Box::new(Reader::Name(String::new()))
}

enum Reader {
    Name(String),
    /// Passes over any id that the model makes up.
    BeforeArguments(String),
    Arguments(JsonScanner),
    Ended,
}

impl CallReader for Reader {
    fn push(&mut self, c: char, events: &mut Vec<CallEvent>) -> Progress {
        match self {
            Self::Name(name) | Self::BeforeArguments(name) if c == '{' => {
                events.push(CallEvent::Start(name.trim().into()));
                *self = Self::Arguments(JsonScanner::default());
                return self.push(c, events);
            }
            Self::Name(_) if c == '[' => return self.push_marker(events),
            Self::Name(name) if name.len() <= MAX_NAME_BYTES => name.push(c),
            Self::BeforeArguments(_) => {}
            Self::Arguments(scanner) => {
                let mut json = String::new();
                scanner.push(c, &mut json);
                events.push(CallEvent::Arguments(json));
                if scanner.depth() == 0 {
                    events.push(CallEvent::End);
                    *self = Self::Ended;
                    return Progress::Settled;
                }
            }
            Self::Name(_) | Self::Ended => return Progress::Invalid,
        }
        Progress::Pending
    }

    fn push_marker(&mut self, _: &mut Vec<CallEvent>) -> Progress {
        match self {
            Self::Name(name) => *self = Self::BeforeArguments(std::mem::take(name)),
            Self::BeforeArguments(_) => {}
            Self::Arguments(_) | Self::Ended => return Progress::Invalid,
        }
        Progress::Pending
    }
}
