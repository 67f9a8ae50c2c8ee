//! Turns a generation's tokens into text as they come.

use std::sync::Arc;

use actorlm_actors::{Transcribed, Transcriber};

use super::Text;
use super::splitter::{Call, Parts, Splitter};
use super::stop::{StopMatcher, StopString};
use crate::storage::token_bytes;
use crate::{Error, FinishReason, ToolCall};

/// Enough of a prompt to tell how the next token joins it.
const CONTEXT_TOKENS: usize = 4;
/// Text is held back for an unfinished character for at most this many tokens.
const MAX_PENDING_TOKENS: usize = 16;
/// A character has at most four bytes, so an unfinished one lies within this many tokens.
const CHARACTER_TOKENS: usize = 4;

/// A chat reply has a `splitter`. Any other runs on from its prompt, so its first token keeps the space
/// that joins them.
pub(super) fn transcriber(
    text: Arc<Text>,
    stops: Vec<StopString>,
    mut splitter: Option<Splitter>,
) -> Transcriber {
    let mut decoder = Decoder::default();
    let mut gate = StopMatcher::new(stops);
    let mut continues_text = splitter.is_none();
    Box::new(move |history, finish_reason| {
        let (&token, before) = history
            .split_last()
            .expect("the history ends with the new token");
        if std::mem::take(&mut continues_text) {
            decoder.restart(
                &text,
                before[before.len().saturating_sub(CONTEXT_TOKENS)..].to_vec(),
            )?;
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
        Ok(Transcribed {
            reasoning: parts.reasoning,
            tool_calls: with_ids(parts.calls, history),
            ..gate.pass(&parts.text, is_last)
        })
    })
}

fn with_ids(calls: Vec<Call>, history: &[u32]) -> Vec<ToolCall> {
    let mut hasher = blake3::Hasher::new();
    if !calls.is_empty() {
        hasher.update(&token_bytes(history));
    }
    let with_id = |(index, (name, arguments)): (usize, Call)| {
        let hash = hasher.clone().update(&index.to_le_bytes()).finalize();
        ToolCall::new(format!("call_{}", &hash.to_hex()[..24]), name, arguments)
    };
    calls.into_iter().enumerate().map(with_id).collect()
}

/// A token's text depends on its neighbours, so each is decoded after those before it. Unlike the
/// tokenizer's own stream, this can be flushed, and bytes that never form a character cannot fail it.
#[derive(Default)]
struct Decoder {
    window: Vec<u32>,
    /// How many tokens of the window have had their text given out, and that text.
    given: usize,
    given_text: String,
}

impl Decoder {
    /// Goes on after `context`, whose text has been given out.
    fn restart(&mut self, text: &Text, context: Vec<u32>) -> Result<(), Error> {
        self.given_text = text.decode(&context)?;
        self.given = context.len();
        self.window = context;
        Ok(())
    }

    fn push(&mut self, text: &Text, token: Option<u32>, is_last: bool) -> Result<String, Error> {
        self.window
            .extend(token.filter(|token| !text.markers.is_special(*token)));
        let whole = text.decode(&self.window)?;
        let pending = self.window.len() - self.given;
        let unfinished = whole.ends_with(char::REPLACEMENT_CHARACTER) && !is_last;
        if (unfinished && pending < MAX_PENDING_TOKENS)
            || (pending == 0 && whole == self.given_text)
        {
            return Ok(String::new());
        }
        let mut new = match whole.strip_prefix(&self.given_text) {
            Some(new) => new.to_owned(),
            None => text.decode(&self.window[self.given..])?,
        };
        if unfinished {
            // Only the last character can still change, so the window need not grow.
            let context = self.window.split_off(self.window.len() - CHARACTER_TOKENS);
            self.restart(text, context)?;
            self.given_text.pop();
            new.pop();
        } else {
            let context = self.window.split_off(self.given);
            self.restart(text, context)?;
        }
        Ok(new)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bytes_that_never_form_a_character_do_not_widen_the_window() {
        let text = Text::open("tests/fixtures/tiny-bf16".as_ref(), 333).unwrap();
        let crab = text.encode("🦀").unwrap();
        let continuation_byte = crab[3];
        // The runs are of every length, so that a character is met at each place in the window.
        let runs = (0..40).map(|len| [vec![continuation_byte; len], crab.clone()].concat());
        let tokens: Vec<u32> = runs.flatten().chain([continuation_byte; 500]).collect();
        let mut decoder = Decoder::default();
        let mut decoded = String::new();
        for &token in &tokens {
            decoded += &decoder.push(&text, Some(token), false).unwrap();
            assert!(decoder.window.len() <= 2 * MAX_PENDING_TOKENS);
        }
        decoded += &decoder.push(&text, None, true).unwrap();
        assert_eq!(decoded, text.decode(&tokens).unwrap());
    }
}
