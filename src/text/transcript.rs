//! Turns a generation's tokens into text as they come, and watches for stop strings.

use std::sync::Arc;

use actorlm_actors::{Transcribed, Transcriber};

use super::Text;
use super::splitter::{Parts, Splitter};
use crate::storage::token_bytes;
use crate::{Error, FinishReason, ToolCall};

/// Enough of a prompt to tell how the next token joins it.
const CONTEXT_TOKENS: usize = 4;

/// A chat reply has a `splitter`. Any other runs on from its prompt, so its first token keeps the space
/// that joins them.
pub(super) fn transcriber(
    text: Arc<Text>,
    stops: Vec<String>,
    mut splitter: Option<Splitter>,
) -> Transcriber {
    let (mut decoder, mut gate) = (
        Decoder::default(),
        StopGate {
            stops,
            held: String::new(),
        },
    );
    let mut continues_text = splitter.is_none();
    Box::new(move |history, finish_reason| {
        let (&token, before) = history
            .split_last()
            .expect("the history ends with the new token");
        if std::mem::take(&mut continues_text) {
            decoder.window = before[before.len().saturating_sub(CONTEXT_TOKENS)..].to_vec();
            decoder.given = decoder.window.len();
        }
        // The end marker is no part of the text, even if the tokenizer does not call it special.
        let token = (finish_reason != Some(FinishReason::EndOfSequence)).then_some(token);
        let is_last = finish_reason.is_some();
        let Some(splitter) = &mut splitter else {
            return Ok(gate.pass(&decoder.push(&text, token, is_last)?, is_last));
        };
        let mark = token
            .and_then(|token| text.dialect.mark(token))
            .filter(|mark| splitter.heeds(*mark));
        let mut parts = Parts::default();
        splitter.text(
            &decoder.push(
                &text,
                token.filter(|_| mark.is_none()),
                is_last || mark.is_some(),
            )?,
            &mut parts,
        );
        mark.inspect(|mark| splitter.mark(*mark, &mut parts));
        if is_last {
            splitter.finish(&mut parts);
        }
        let calls = parts.calls.into_iter().enumerate();
        Ok(Transcribed {
            reasoning: parts.reasoning,
            tool_calls: calls
                .map(|(index, (name, arguments))| {
                    ToolCall::new(call_id(history, index), name, arguments)
                })
                .collect(),
            ..gate.pass(&parts.text, is_last)
        })
    })
}

fn call_id(history: &[u32], index: usize) -> String {
    let hash = blake3::Hasher::new()
        .update(&token_bytes(history))
        .update(&index.to_le_bytes())
        .finalize();
    format!("call_{}", &hash.to_hex()[..24])
}

/// A token's text depends on its neighbours, so each is decoded after those before it. Unlike the
/// tokenizer's own stream, this can be flushed, and bytes that never form a character cannot fail it.
#[derive(Default)]
struct Decoder {
    window: Vec<u32>,
    /// How many tokens of the window have had their text given out.
    given: usize,
}

impl Decoder {
    fn push(&mut self, text: &Text, token: Option<u32>, is_last: bool) -> Result<String, Error> {
        self.window
            .extend(token.filter(|token| !text.markers.is_special(*token)));
        let whole = text.decode(&self.window)?;
        let unfinished = whole.ends_with(char::REPLACEMENT_CHARACTER) && !is_last;
        if unfinished || self.given == self.window.len() {
            return Ok(String::new());
        }
        let new = match whole.strip_prefix(&text.decode(&self.window[..self.given])?) {
            Some(new) => new.to_owned(),
            None => text.decode(&self.window[self.given..])?,
        };
        self.window.drain(..self.given);
        self.given = self.window.len();
        Ok(new)
    }
}

/// Holds back text for as long as it could be the start of a stop string.
struct StopGate {
    stops: Vec<String>,
    held: String,
}

impl StopGate {
    fn pass(&mut self, new: &str, is_last: bool) -> Transcribed {
        self.held.push_str(new);
        let held = &self.held;
        let stop = self.stops.iter().filter_map(|stop| held.find(stop)).min();
        let mut starts = held
            .char_indices()
            .map(|(start, _)| start)
            .filter(|_| !is_last);
        let doubt = starts.find(|&start| {
            self.stops
                .iter()
                .any(|stop| stop.starts_with(&held[start..]))
        });
        let end = stop.or(doubt).unwrap_or(held.len());
        Transcribed {
            text: self.held.drain(..end).collect(),
            stops: stop.is_some(),
            ..Transcribed::default()
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pass_all(stops: &[&str], parts: &[&str]) -> Vec<(String, bool)> {
        let mut gate = StopGate {
            stops: stops.iter().map(|&stop| stop.into()).collect(),
            held: String::new(),
        };
        let passed = parts
            .iter()
            .enumerate()
            .map(|(index, part)| gate.pass(part, index + 1 == parts.len()));
        passed.map(|passed| (passed.text, passed.stops)).collect()
    }

    #[test]
    fn held_text_is_released_when_the_match_fails_or_the_reply_ends() {
        let passed = pass_all(&["aab"], &["xa", "a", "a", "c", "aa"]);
        assert_eq!(
            passed,
            ["x", "", "a", "aac", "aa"].map(|text| (text.to_owned(), false))
        );
    }

    #[test]
    fn the_earliest_stop_wins_and_nothing_after_it_is_given() {
        let passed = pass_all(&["c", "é🦀"], &["1é", "🦀c2"]);
        assert_eq!(passed, [("1".to_owned(), false), (String::new(), true)]);
    }
}
