//! Turns a generation's tokens into text as they come, and watches for stop strings.

use std::sync::Arc;

use actorlm_actors::{Transcribed, Transcriber};

use super::Text;
use crate::{Error, FinishReason};

/// Enough of a prompt to tell how the next token joins it.
const CONTEXT_TOKENS: usize = 4;

/// With `continues_text`, the first token keeps the space that joins it to the prompt.
pub(crate) fn transcriber(
    text: Option<Arc<Text>>,
    stops: Vec<String>,
    mut continues_text: bool,
) -> Transcriber {
    let Some(text) = text else {
        return Box::new(|_, _| Ok(Transcribed::default()));
    };
    let (mut decoder, mut gate) = (
        Decoder::default(),
        StopGate {
            stops,
            held: String::new(),
        },
    );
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
        Ok(gate.pass(&decoder.push(&text, token, is_last)?, is_last))
    })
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
