//! A choice's log-probabilities, which go from its pieces straight into the reply's JSON. They are
//! most of a large reply, and would take twenty times as much as a tree of values.

use std::borrow::Cow;

use serde::ser::SerializeMap;
use serde::{Serialize, Serializer};
use serde_json::Value;

use super::request::Endpoint;
use crate::{Piece, Runtime};

pub(super) struct Logprobs {
    pub runtime: Runtime,
    pub endpoint: Endpoint,
    pub pieces: Vec<Piece>,
    /// The characters of the choice before these pieces.
    pub text_offset: usize,
}

#[derive(Serialize)]
struct ChatEntry<'a> {
    token: Cow<'a, str>,
    logprob: f64,
    bytes: &'a [u8],
    #[serde(skip_serializing_if = "Option::is_none")]
    top_logprobs: Option<Vec<ChatEntry<'a>>>,
}

/// Serialises as a list of the iterator's items.
struct Each<I>(I);

impl<I: Iterator<Item: Serialize> + Clone> Serialize for Each<I> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.0.clone())
    }
}

impl Logprobs {
    fn entry(&self, token: u32, logprob: f32) -> ChatEntry<'_> {
        let bytes = self.runtime.token_bytes(token).unwrap_or_default();
        ChatEntry {
            token: String::from_utf8_lossy(bytes),
            logprob: logprob.into(),
            bytes,
            top_logprobs: None,
        }
    }

    fn alternatives<'a>(&'a self, piece: &'a Piece) -> impl Iterator<Item = ChatEntry<'a>> {
        piece
            .top_logprobs
            .iter()
            .map(|top| self.entry(top.token, top.logprob))
    }
}

impl Serialize for Logprobs {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut fields = serializer.serialize_map(None)?;
        let pieces = || self.pieces.iter();
        let chosen = |piece: &Piece| self.entry(piece.token, piece.logprob);
        if self.endpoint == Endpoint::Chat {
            let entries = pieces().map(|piece| ChatEntry {
                top_logprobs: Some(self.alternatives(piece).collect()),
                ..chosen(piece)
            });
            fields.serialize_entry("content", &Each(entries))?;
            return fields.end();
        }
        let alternatives = pieces().map(|piece| {
            // OpenAI's specification has the sampled token here even if it is not among the likeliest.
            let entries = self.alternatives(piece).chain([chosen(piece)]);
            Value::from_iter(entries.map(|top| (top.token, top.logprob)))
        });
        let offsets = pieces().scan(self.text_offset, |offset, piece| {
            let start = *offset;
            *offset += piece.text.chars().count();
            Some(start)
        });
        fields.serialize_entry("tokens", &Each(pieces().map(|piece| chosen(piece).token)))?;
        fields.serialize_entry(
            "token_logprobs",
            &Each(pieces().map(|piece| chosen(piece).logprob)),
        )?;
        fields.serialize_entry("top_logprobs", &Each(alternatives))?;
        fields.serialize_entry("text_offset", &Each(offsets))?;
        fields.end()
    }
}
