//! The reasoning parser and the tool parser: they split a chat reply, as it comes, into text, reasoning and
//! tool calls. What looks like a call and does not parse as one stays text.

mod channels;
#[cfg(test)]
mod tests;

use serde_json::{Map, Value};

use super::chat_format::{Delimiter, Reasoning};
use super::tool_calls::{CallEvent, CallReader, JsonReader, Progress, ToolCallFormat};
use crate::Tool;
use crate::chat::counted::Counted;
use crate::chat::json::{JsonSize, MAX_JSON_DEPTH};
use channels::Header;

/// What a reply may hold, and where it begins.
pub(super) struct ParserSettings {
    pub format: &'static dyn ToolCallFormat,
    /// The conversation's tools, and which of them may be called.
    pub tools: Counted<Vec<Tool>>,
    pub callable: Vec<usize>,
    pub reasoning: Reasoning,
    pub names_channel: bool,
    /// A grammar holds the calls. Nothing that it takes for text may then be read as a call.
    pub is_constrained: bool,
    pub must_call: bool,
}

pub(super) enum CallUpdate {
    Started(String),
    Arguments(String),
    Finished(String, Map<String, Value>),
}

#[derive(Default)]
pub(super) struct ParsedDelta {
    pub text: String,
    pub reasoning: String,
    pub calls: Vec<CallUpdate>,
}

pub(super) struct ReplyParser {
    settings: ParserSettings,
    channel: Channel,
    /// Only a format with channels has one, from the end of one message to the body of the next.
    header: Option<Header>,
    has_reasoning: bool,
    /// A call can interrupt either channel, as models do not always close their reasoning first.
    call: Option<OpenCall>,
    /// White space, which is dropped if a delimiter or a call follows.
    held: String,
    drops_space: bool,
    has_text: bool,
    is_line_empty: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Channel {
    Text,
    /// Gemma's first line names the channel.
    Name,
    Reasoning,
}

/// What follows an opening marker, or what begins like a call without one.
#[derive(Default)]
struct OpenCall {
    is_marked: bool,
    /// Its first character chooses the reader.
    reader: Option<Box<dyn CallReader>>,
    /// What the model has written since the last whole call, which becomes text if it is none.
    unsettled: String,
    /// The name and the arguments so far of a call that has started.
    started: Option<(String, String)>,
    /// It has proved to be no call, and is passed on as text up to its closing marker.
    is_broken: bool,
}

impl ReplyParser {
    pub fn new(settings: ParserSettings) -> Self {
        let is_open = settings.reasoning == Reasoning::Open;
        let begins_in_header =
            settings.format.markers().has_channels && settings.reasoning != Reasoning::Excluded;
        Self {
            settings,
            header: begins_in_header.then(Header::default),
            has_reasoning: false,
            channel: if is_open {
                Channel::Reasoning
            } else {
                Channel::Text
            },
            call: None,
            held: String::new(),
            drops_space: is_open,
            has_text: false,
            is_line_empty: true,
        }
    }

    /// Whether a delimiter means anything here. If not, it is text like any other.
    pub fn expects(&self, delimiter: Delimiter) -> bool {
        match delimiter {
            Delimiter::ReasoningOpen => self.channel == Channel::Text && self.call.is_none(),
            Delimiter::ReasoningClose => self.channel != Channel::Text,
            Delimiter::CallOpen => !self.settings.callable.is_empty(),
            Delimiter::CallClose | Delimiter::InCall(_) => self.call.is_some(),
            Delimiter::OfChannel(_) => true,
        }
    }

    /// Takes a delimiter that it [expects](Self::expects).
    pub fn delimiter(&mut self, delimiter: Delimiter, parts: &mut ParsedDelta) {
        if let Delimiter::InCall(spelling) = delimiter {
            return self.read_call(spelling, parts, |reader, events| reader.push_marker(events));
        } else if let Delimiter::OfChannel(spelling) = delimiter {
            return self.channel_marker(spelling, parts);
        }
        self.end_call(parts);
        self.channel = match delimiter {
            Delimiter::ReasoningOpen if self.settings.names_channel => Channel::Name,
            Delimiter::ReasoningOpen => Channel::Reasoning,
            Delimiter::ReasoningClose => Channel::Text,
            Delimiter::CallOpen => {
                self.call = Some(OpenCall {
                    is_marked: true,
                    ..OpenCall::default()
                });
                return;
            }
            _ => return,
        };
        self.held.clear();
        self.drops_space = true;
    }

    pub fn text(&mut self, text: &str, parts: &mut ParsedDelta) {
        for c in text.chars() {
            if self.read_header(c, parts) {
                continue;
            } else if self.call.is_none() && self.may_begin_call(c) {
                self.call = Some(OpenCall::default());
            }
            let mut buffer = [0; 4];
            let spelling = c.encode_utf8(&mut buffer);
            match self.call {
                Some(_) => self.read_call(spelling, parts, |reader, events| reader.push(c, events)),
                None => self.pass(spelling, parts),
            }
        }
    }

    /// `is_cut_short` says that a limit ended the reply. Half a call is then left out, as it is no answer.
    pub fn finish(&mut self, is_cut_short: bool, parts: &mut ParsedDelta) {
        self.abandon_header(parts);
        let must_call = self.settings.must_call;
        let is_meant_as_call = |call: &mut OpenCall| {
            !call.is_broken && (call.is_marked || call.started.is_some() || must_call)
        };
        if is_cut_short && self.call.take_if(is_meant_as_call).is_some() {
            self.held.clear();
        }
        self.end_call(parts);
        if self.channel == Channel::Text {
            parts.text += &std::mem::take(&mut self.held);
        }
    }

    fn may_begin_call(&self, first: char) -> bool {
        let settings = &self.settings;
        let is_in_grammar =
            settings.format.markers().open.is_none() && !self.has_text && first != '<';
        self.channel == Channel::Text
            && self.is_line_empty
            && !settings.callable.is_empty()
            && (!settings.is_constrained || is_in_grammar)
            && settings.format.may_begin_unmarked(first, !self.has_text)
    }

    /// Adds to the text or the reasoning.
    fn pass(&mut self, text: &str, parts: &mut ParsedDelta) {
        for c in text.chars() {
            if self.channel == Channel::Name {
                if c == '\n' {
                    self.channel = Channel::Reasoning;
                }
                continue;
            } else if self.drops_space && c.is_whitespace() {
                continue;
            }
            self.drops_space = false;
            self.held.push(c);
            let is_text = self.channel == Channel::Text;
            if is_text {
                self.has_text |= !c.is_whitespace();
                self.is_line_empty = c == '\n' || self.is_line_empty && c.is_whitespace();
            }
            let no_call_can_follow = is_text && self.settings.callable.is_empty();
            if !c.is_whitespace() || no_call_can_follow {
                let out = if is_text {
                    &mut parts.text
                } else {
                    &mut parts.reasoning
                };
                out.push_str(&self.held);
                self.held.clear();
            }
        }
    }

    /// Has the open call's reader take a character or a marker, which is spelled `spelling`.
    fn read_call(
        &mut self,
        spelling: &str,
        parts: &mut ParsedDelta,
        read: impl FnOnce(&mut dyn CallReader, &mut Vec<CallEvent>) -> Progress,
    ) {
        let mut call = self.call.take().expect("a call is open");
        call.unsettled.push_str(spelling);
        if !call.is_broken && (call.reader.is_some() || !spelling.trim().is_empty()) {
            let reader = call.reader.get_or_insert_with(|| match spelling {
                "{" | "[" | "`" => Box::<JsonReader>::default(),
                _ => self.settings.format.reader(&self.settings.tools),
            });
            let mut events = Vec::new();
            let progress = read(reader.as_mut(), &mut events);
            call.is_broken =
                self.apply(&mut call, events, parts).is_none() || progress == Progress::Invalid;
            if progress == Progress::Settled && !call.is_broken {
                call.unsettled.clear();
            }
        }
        if call.is_broken {
            self.pass(&std::mem::take(&mut call.unsettled), parts);
        }
        if call.is_marked || !call.is_broken {
            self.call = Some(call);
        }
    }

    /// `None` if the events name a tool that cannot be called, or give arguments that are no JSON object.
    fn apply(
        &mut self,
        call: &mut OpenCall,
        events: Vec<CallEvent>,
        parts: &mut ParsedDelta,
    ) -> Option<()> {
        for event in events {
            match event {
                CallEvent::Start(name) => {
                    let settings = &self.settings;
                    settings
                        .callable
                        .iter()
                        .find(|&&index| settings.tools[index].name == name)?;
                    parts.calls.push(CallUpdate::Started(name.clone()));
                    call.started = Some((name, String::new()));
                }
                CallEvent::Arguments(json) => {
                    call.started.as_mut()?.1.push_str(&json);
                    parts.calls.push(CallUpdate::Arguments(json));
                }
                CallEvent::End => {
                    let (name, json) = call.started.take()?;
                    let arguments = serde_json::from_str(&json).ok()?;
                    if JsonSize::of_object(&arguments).depth > MAX_JSON_DEPTH {
                        return None;
                    }
                    parts.calls.push(CallUpdate::Finished(name, arguments));
                    call.unsettled.clear();
                    self.held.clear();
                    self.drops_space = true;
                }
            }
        }
        Some(())
    }

    fn end_call(&mut self, parts: &mut ParsedDelta) {
        let Some(mut call) = self.call.take() else {
            return;
        };
        if let Some(reader) = call.reader.as_mut().filter(|_| !call.is_broken) {
            let mut events = Vec::new();
            reader.finish(&mut events);
            self.apply(&mut call, events, parts);
        }
        self.pass(&call.unsettled, parts);
    }
}
