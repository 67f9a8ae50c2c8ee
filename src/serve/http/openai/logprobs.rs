//! A choice's log-probabilities, which go from its pieces straight into the reply's JSON. They are
//! most of a large reply, and would take twenty times as much as a tree of values.

use std::borrow::Cow;
use std::sync::Arc;

use serde::ser::SerializeMap;
use serde::{Serialize, Serializer};
use serde_json::{Value, json};

use super::request::Endpoint;
use crate::serve::http::run::PromptReport;
use crate::{Logprob, Piece, Runtime};

pub(super) struct Logprobs {
    pub runtime: Runtime,
    pub endpoint: Endpoint,
    pub pieces: Vec<Piece>,
    /// The characters of the choice before these pieces, with those of an echoed prompt.
    pub text_offset: usize,
    /// A prompt that comes first, and how many alternatives each of its tokens shows.
    pub echoed: Option<(Arc<PromptReport>, usize)>,
}

/// vLLM's `prompt_logprobs`: for each token, an object from ids to figures.
pub(super) struct PromptLogprobs {
    pub runtime: Runtime,
    pub prompt: Arc<PromptReport>,
    pub top: usize,
}

fn spelling(runtime: &Runtime, token: u32) -> Cow<'_, str> {
    String::from_utf8_lossy(runtime.token_bytes(token).unwrap_or_default())
}

impl Serialize for PromptLogprobs {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.prompt.scores.iter().map(|score| {
            let own = Logprob { token: score.token, logprob: score.logprob? };
            let entries = [&own].into_iter().chain(score.top_logprobs.iter().take(self.top)).map(|entry| {
                // The rank of a token that is not among the likeliest is not computed.
                let rank = score.top_logprobs.iter().position(|top| top.token == entry.token).map(|index| index + 1);
                let figures = json!({ "logprob": entry.logprob, "rank": rank, "decoded_token": spelling(&self.runtime, entry.token) });
                (entry.token.to_string(), figures)
            });
            Some(Value::from_iter(entries))
        }))
    }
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
        let (scores, echoed_top) = match &self.echoed {
            Some((prompt, top)) => (&prompt.scores[..], *top),
            None => (&[][..], 0),
        };
        let echoed = scores.iter().map(|score| {
            let top = &score.top_logprobs[..echoed_top.min(score.top_logprobs.len())];
            (score.token, score.logprob, top)
        });
        let positions = echoed.chain(
            pieces().map(|piece| (piece.token, Some(piece.logprob), &piece.top_logprobs[..])),
        );
        let spell = |token| spelling(&self.runtime, token);
        let alternatives = positions.clone().map(|(token, logprob, top)| {
            // OpenAI's specification has the sampled token here even if it is not among the likeliest.
            let entries = top.iter().copied().chain([Logprob {
                token,
                logprob: logprob?,
            }]);
            Some(Value::from_iter(
                entries.map(|top| (spell(top.token), f64::from(top.logprob))),
            ))
        });
        let advance =
            |offset: &mut usize, chars: usize| Some(std::mem::replace(offset, *offset + chars));
        let echoed_offsets = scores
            .iter()
            .map(|score| spell(score.token).chars().count())
            .scan(0, advance);
        let offsets = pieces()
            .map(|piece| piece.text.chars().count())
            .scan(self.text_offset, advance);
        fields.serialize_entry(
            "tokens",
            &Each(positions.clone().map(|(token, ..)| spell(token))),
        )?;
        fields.serialize_entry(
            "token_logprobs",
            &Each(positions.map(|(_, logprob, _)| logprob.map(f64::from))),
        )?;
        fields.serialize_entry("top_logprobs", &Each(alternatives))?;
        fields.serialize_entry("text_offset", &Each(echoed_offsets.chain(offsets)))?;
        fields.end()
    }
}
