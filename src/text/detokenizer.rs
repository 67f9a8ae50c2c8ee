//! Incremental detokenisation: turns each sampled token into a [`Piece`].

use std::sync::Arc;

use actorlm_backends::SampledToken;

use super::TextProcessor;
use super::reply_parser::{CallUpdate, ParsedDelta, ReplyParser};
use super::stop::StopMatcher;
use crate::storage::token_bytes;
use crate::{Error, FinishReason, Piece, ToolCall, ToolCallDelta};

/// Enough of a prompt to tell how the next token joins it.
const CONTEXT_TOKENS: usize = 4;
/// Text is held back for an unfinished character for at most this many tokens.
const MAX_PENDING_TOKENS: usize = 16;
/// A character has at most four bytes, so an unfinished one lies within this many tokens.
const CHARACTER_TOKENS: usize = 4;

pub(super) struct Detokenizer {
    text: Arc<TextProcessor>,
    decoder: IncrementalDecoder,
    stop_matcher: StopMatcher,
    /// Only a chat reply has one.
    parser: Option<ReplyParser>,
    /// A raw reply or a continued message runs on from its prompt, so its first token is decoded after the prompt's last ones and
    /// keeps the space that joins them.
    needs_context: bool,
    /// The id of the call that is being written.
    call_id: String,
}

impl Detokenizer {
    pub fn new(
        text: Arc<TextProcessor>,
        stop_matcher: StopMatcher,
        parser: Option<ReplyParser>,
        needs_context: bool,
    ) -> Self {
        Self {
            text,
            decoder: IncrementalDecoder::default(),
            stop_matcher,
            needs_context,
            call_id: String::new(),
            parser,
        }
    }

    /// The piece of the token that `history` ends with. A stop string makes it the last.
    pub fn next_piece(
        &mut self,
        history: &[u32],
        sampled: SampledToken,
        finish_reason: Option<FinishReason>,
    ) -> Result<Piece, Error> {
        if self.needs_context {
            self.needs_context = false;
            let prompt = &history[..history.len() - 1];
            let context = &prompt[prompt.len().saturating_sub(CONTEXT_TOKENS)..];
            self.decoder.restart(&self.text, context.to_vec())?;
        }
        // The end-of-sequence token is no part of the text, even if the tokenizer does not call it special.
        let token =
            (finish_reason != Some(FinishReason::EndOfSequence)).then_some(sampled.chosen.token);
        let is_last = finish_reason.is_some();
        let parts = self.parse(token, finish_reason)?;
        let released = self.stop_matcher.push(&parts.text, is_last);
        let finish_reason = if released.stop.is_some() {
            Some(FinishReason::StopString)
        } else {
            finish_reason
        };
        let mut piece = Piece {
            text: released.text,
            stop_string: released.stop,
            reasoning: parts.reasoning,
            ..Piece::without_text(sampled, finish_reason)
        };
        self.add_calls(parts.calls, history, &mut piece);
        Ok(piece)
    }

    fn add_calls(&mut self, updates: Vec<CallUpdate>, history: &[u32], piece: &mut Piece) {
        let deltas = &mut piece.tool_call_deltas;
        for update in updates {
            match update {
                CallUpdate::Started(name) => {
                    // The id is a hash of the history, so that a replay gives the same.
                    let mut hasher = blake3::Hasher::new();
                    hasher
                        .update(&token_bytes(history))
                        .update(&deltas.len().to_le_bytes());
                    self.call_id = self
                        .text
                        .chat_format
                        .calls
                        .call_id(&hasher.finalize().to_hex());
                    deltas.push(ToolCallDelta {
                        id: self.call_id.clone(),
                        name: Some(name),
                        arguments: String::new(),
                    });
                }
                CallUpdate::Arguments(arguments) => match deltas.last_mut() {
                    Some(delta) => delta.arguments += &arguments,
                    None if arguments.is_empty() => {}
                    None => deltas.push(ToolCallDelta {
                        id: self.call_id.clone(),
                        name: None,
                        arguments,
                    }),
                },
                CallUpdate::Finished(name, arguments) => {
                    piece
                        .tool_calls
                        .push(ToolCall::new(&self.call_id, name, arguments))
                }
            }
        }
    }

    fn parse(
        &mut self,
        token: Option<u32>,
        finish_reason: Option<FinishReason>,
    ) -> Result<ParsedDelta, Error> {
        let is_last = finish_reason.is_some();
        let mut parts = ParsedDelta::default();
        let Some(parser) = &mut self.parser else {
            parts.text = self.decoder.push(&self.text, token, is_last)?;
            return Ok(parts);
        };
        let delimiter = token.and_then(|token| self.text.chat_format.delimiter(token));
        if let Some(delimiter) = delimiter.filter(|delimiter| parser.expects(*delimiter)) {
            parser.text(&self.decoder.push(&self.text, None, true)?, &mut parts);
            parser.delimiter(delimiter, &mut parts);
        } else {
            parser.text(&self.decoder.push(&self.text, token, is_last)?, &mut parts);
        }
        if is_last {
            parser.finish(finish_reason == Some(FinishReason::Length), &mut parts);
        }
        Ok(parts)
    }
}

/// A token's text depends on its neighbours, so each is decoded after those before it. Unlike the
/// tokenizer's own stream, this can be flushed, and bytes that never form a character cannot fail it.
#[derive(Default)]
struct IncrementalDecoder {
    window: Vec<u32>,
    /// How many tokens of the window have had their text given out, and that text.
    given: usize,
    given_text: String,
}

impl IncrementalDecoder {
    /// Goes on after `context`, whose text has been given out.
    fn restart(&mut self, text: &TextProcessor, context: Vec<u32>) -> Result<(), Error> {
        self.given_text = text.decode(&context)?;
        self.given = context.len();
        self.window = context;
        Ok(())
    }

    fn push(
        &mut self,
        text: &TextProcessor,
        token: Option<u32>,
        is_last: bool,
    ) -> Result<String, Error> {
        self.window
            .extend(token.filter(|token| !text.special_tokens.is_special(*token)));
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
        let text = TextProcessor::open("tests/fixtures/tiny-bf16".as_ref(), 333).unwrap();
        let crab = text.encode("🦀").unwrap();
        let continuation_byte = crab[3];
        // The runs are of every length, so that a character is met at each place in the window.
        let runs = (0..40).map(|len| [vec![continuation_byte; len], crab.clone()].concat());
        let tokens: Vec<u32> = runs.flatten().chain([continuation_byte; 500]).collect();
        let mut decoder = IncrementalDecoder::default();
        let mut decoded = String::new();
        for &token in &tokens {
            decoded += &decoder.push(&text, Some(token), false).unwrap();
            assert!(decoder.window.len() <= 2 * MAX_PENDING_TOKENS);
        }
        decoded += &decoder.push(&text, None, true).unwrap();
        assert_eq!(decoded, text.decode(&tokens).unwrap());
    }
}
