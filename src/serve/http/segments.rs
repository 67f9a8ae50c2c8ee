//! Gathers a reply's pieces into runs of reasoning, of text, and of one call each. Anthropic calls those content blocks, and OpenAI output items.

use axum::response::sse::Event;
use serde_json::Value;

use crate::serve::relay::Update;
use crate::{Piece, ToolCall, ToolCallDelta};

#[derive(Debug, Clone, PartialEq)]
pub(super) enum Kind {
    Reasoning,
    Text,
    Call { id: String, name: String },
}

pub(super) struct Segment {
    pub kind: Kind,
    /// For a call, the JSON of its arguments.
    pub text: String,
    /// A call that has ended. One that is cut short or is not JSON never has this.
    pub call: Option<ToolCall>,
}

impl Segment {
    pub fn is_broken_call(&self) -> bool {
        matches!(self.kind, Kind::Call { .. }) && self.call.is_none()
    }
}

/// What a piece does to the segment with an index.
pub(super) enum Change {
    Opened(usize),
    Grew(usize, String),
    Closed(usize),
}

#[derive(Default)]
pub(super) struct Segments {
    pub all: Vec<Segment>,
    is_last_open: bool,
    reasoning_tokens: usize,
    /// The latest tokens that showed nothing, as they are markers or their text is held back.
    silent_tokens: usize,
    pub stop_string: Option<String>,
}

impl Segments {
    pub fn push(&mut self, piece: Piece) -> Vec<Change> {
        let mut changes = Vec::new();
        self.count(&piece);
        self.stop_string = piece.stop_string;
        let (continuing, beginning): (Vec<_>, Vec<_>) = piece
            .tool_call_deltas
            .into_iter()
            .partition(|delta| delta.name.is_none());
        for delta in continuing {
            self.add_to_call(delta, &mut changes);
        }
        self.end_call(&piece.tool_calls, &mut changes);
        for (kind, text) in [(Kind::Reasoning, piece.reasoning), (Kind::Text, piece.text)] {
            if !text.is_empty() {
                if self.open().is_none_or(|open| open.kind != kind) {
                    self.begin(kind, &mut changes);
                }
                self.grow(text, &mut changes);
            }
        }
        for delta in beginning {
            let name = delta.name.clone().unwrap_or_default();
            self.begin(
                Kind::Call {
                    id: delta.id.clone(),
                    name,
                },
                &mut changes,
            );
            self.add_to_call(delta, &mut changes);
            self.end_call(&piece.tool_calls, &mut changes);
        }
        changes
    }

    /// A token that shows nothing counts with the next that does.
    fn count(&mut self, piece: &Piece) {
        self.silent_tokens += 1;
        if !piece.reasoning.is_empty() {
            self.reasoning_tokens += std::mem::take(&mut self.silent_tokens);
        } else if !piece.text.is_empty() || !piece.tool_call_deltas.is_empty() {
            self.silent_tokens = 0;
        }
    }

    /// The tokens of reasoning in a reply that has ended.
    pub fn reasoning_tokens(&self) -> usize {
        match self.all.last() {
            Some(last) if last.kind == Kind::Reasoning => {
                self.reasoning_tokens + self.silent_tokens
            }
            _ => self.reasoning_tokens,
        }
    }

    /// The index of the segment that may still grow.
    pub fn open_index(&self) -> Option<usize> {
        self.is_last_open.then(|| self.all.len() - 1)
    }

    /// Closes the segment that is open, if one is.
    pub fn close(&mut self) -> Option<Change> {
        let index = self.open_index()?;
        self.is_last_open = false;
        Some(Change::Closed(index))
    }

    fn open(&mut self) -> Option<&mut Segment> {
        self.all.last_mut().filter(|_| self.is_last_open)
    }

    fn open_call(&mut self, call_id: &str) -> Option<&mut Segment> {
        self.open()
            .filter(|open| matches!(&open.kind, Kind::Call { id, .. } if id == call_id))
    }

    fn begin(&mut self, kind: Kind, changes: &mut Vec<Change>) {
        changes.extend(self.close());
        changes.push(Change::Opened(self.all.len()));
        self.all.push(Segment {
            kind,
            text: String::new(),
            call: None,
        });
        self.is_last_open = true;
    }

    fn grow(&mut self, text: String, changes: &mut Vec<Change>) {
        let index = self.all.len() - 1;
        self.all[index].text += &text;
        changes.push(Change::Grew(index, text));
    }

    fn add_to_call(&mut self, delta: ToolCallDelta, changes: &mut Vec<Change>) {
        if self.open_call(&delta.id).is_some() && !delta.arguments.is_empty() {
            self.grow(delta.arguments, changes);
        }
    }

    fn end_call(&mut self, ended: &[ToolCall], changes: &mut Vec<Change>) {
        for call in ended {
            if let Some(open) = self.open_call(&call.id) {
                open.call = Some(call.clone());
                changes.extend(self.close());
            }
        }
    }
}

/// The memory that an update takes in its segment, and twice more as JSON.
pub(super) fn bytes_for(update: &Update) -> usize {
    let Update::Piece(piece) = update else {
        return 0;
    };
    let calls = piece
        .tool_call_deltas
        .iter()
        .map(|delta| delta.id.len() + delta.arguments.len());
    3 * (piece.text.len() + piece.reasoning.len() + calls.sum::<usize>())
}

/// A server-sent event that is named by its data's `type`.
pub(super) fn named_event(data: &Value) -> Event {
    Event::default()
        .event(data["type"].as_str().expect("it has a type"))
        .data(data.to_string())
}
