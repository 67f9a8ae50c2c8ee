//! Reads calls that are written as `{"name": .., "arguments": {..}}`: one, several, or a list, in a code fence or not.

use std::collections::HashMap;

use serde_json::value::RawValue;
use serde_json::{Map, Value};

use super::{CallEvent, CallReader, Progress};
use crate::chat::json_scanner::JsonScanner;

/// What may stand before a call, in this order, and what may follow one.
const OPENERS: [&str; 4] = ["<tool_call>", FENCE, "json", "["];
const CLOSERS: [&str; 4] = ["</tool_call>", "]", ",", ";"];
const FENCE: &str = "```";
const ARGUMENT_KEYS: [&str; 2] = ["arguments", "parameters"];
const OTHER_KEYS: [&str; 3] = ["name", "id", "type"];
/// Arguments are streamed if they begin within this many bytes of their object.
const MAX_HEAD_BYTES: usize = 512;

#[derive(Default)]
pub(in crate::text) struct JsonReader {
    scanner: JsonScanner,
    state: State,
    /// The part of an opener or a closer that has been read.
    affix: String,
    /// How many of the openers can no longer come before the next call.
    passed_openers: usize,
    is_fenced: bool,
    has_called: bool,
}

#[derive(Default)]
enum State {
    #[default]
    BetweenCalls,
    /// The object so far. If its name does not come before its arguments, it stays here until it is whole.
    Head(String),
    Arguments,
    /// The rest of an object whose arguments have ended.
    Tail,
}

impl CallReader for JsonReader {
    fn push(&mut self, c: char, events: &mut Vec<CallEvent>) -> Progress {
        match &mut self.state {
            State::BetweenCalls if c == '{' && self.affix.is_empty() => {
                self.state = State::Head(String::new());
                self.passed_openers = 0;
                self.push(c, events)
            }
            State::BetweenCalls => self.push_affix(c),
            State::Head(object) => {
                self.scanner.push(c, object);
                if self.scanner.is_in_string() {
                    return Progress::Pending;
                }
                let is_short = object.len() <= MAX_HEAD_BYTES;
                match (c, self.scanner.depth()) {
                    (_, 0) => {
                        let Some(call) = whole_call(object) else {
                            return Progress::Invalid;
                        };
                        events.extend(call);
                        self.state = State::BetweenCalls;
                        self.has_called = true;
                        return Progress::Settled;
                    }
                    (':', 1) if !has_known_first_key(object) => return Progress::Invalid,
                    ('{', 2) if is_short => {
                        if let Some(name) = name_before_arguments(object) {
                            events
                                .extend([CallEvent::Start(name), CallEvent::Arguments("{".into())]);
                            self.state = State::Arguments;
                        }
                    }
                    _ => {}
                }
                Progress::Pending
            }
            State::Arguments => {
                let mut json = String::new();
                self.scanner.push(c, &mut json);
                events.push(CallEvent::Arguments(json));
                if self.scanner.depth() > 1 {
                    return Progress::Pending;
                }
                events.push(CallEvent::End);
                self.state = State::Tail;
                self.has_called = true;
                Progress::Settled
            }
            State::Tail => {
                self.scanner.push(c, &mut String::new());
                if self.scanner.depth() == 0 {
                    self.state = State::BetweenCalls;
                }
                Progress::Settled
            }
        }
    }
}

impl JsonReader {
    fn push_affix(&mut self, c: char) -> Progress {
        if c.is_whitespace() && self.affix.is_empty() {
            return Progress::Pending;
        }
        self.affix.push(c);
        let affix = self.affix.as_str();
        let is_allowed = |opener: &&str| *opener != "json" || self.is_fenced;
        let openers = OPENERS
            .into_iter()
            .skip(self.passed_openers)
            .filter(is_allowed);
        let closers = CLOSERS.into_iter().filter(|_| self.has_called);
        if !openers
            .chain(closers)
            .any(|allowed| allowed.starts_with(affix))
        {
            return Progress::Invalid;
        }
        let progress = if CLOSERS.contains(&affix) {
            Progress::Settled
        } else if affix == FENCE && self.is_fenced {
            self.is_fenced = false;
            Progress::Settled
        } else if let Some(index) = OPENERS.iter().position(|opener| *opener == affix) {
            self.is_fenced |= affix == FENCE;
            self.passed_openers = index + 1;
            Progress::Pending
        } else {
            return Progress::Pending;
        };
        self.affix.clear();
        progress
    }
}

/// Lets other JSON go on as text at once.
fn has_known_first_key(object: &str) -> bool {
    let first = object.split('"').nth(1).unwrap_or_default();
    ARGUMENT_KEYS.contains(&first) || OTHER_KEYS.contains(&first)
}

/// The name in `head`, if that ends with the opening brace of the arguments.
fn name_before_arguments(head: &str) -> Option<String> {
    let fields: Map<String, Value> = serde_json::from_str(&format!("{head}}}}}")).ok()?;
    let name = fields.get("name")?.as_str()?;
    ARGUMENT_KEYS
        .contains(&fields.keys().next_back()?.as_str())
        .then(|| name.into())
}

/// The events of a call whose arguments come first, are a string of JSON, or are left out.
fn whole_call(object: &str) -> Option<[CallEvent; 3]> {
    let fields: HashMap<String, &RawValue> = serde_json::from_str(object).ok()?;
    let arguments: String = match ARGUMENT_KEYS
        .iter()
        .find_map(|key| Some(fields.get(*key)?.get()))
    {
        Some("null") => "{}".into(),
        Some(json) if json.starts_with('"') => serde_json::from_str(json).ok()?,
        Some(json) => json.into(),
        None if fields.keys().all(|key| OTHER_KEYS.contains(&key.as_str())) => "{}".into(),
        None => return None,
    };
    serde_json::from_str::<Map<String, Value>>(&arguments).ok()?;
    let name = serde_json::from_str(fields.get("name")?.get()).ok()?;
    Some([
        CallEvent::Start(name),
        CallEvent::Arguments(arguments),
        CallEvent::End,
    ])
}
