//! What a generation is asked for, and what it yields.

use std::pin::Pin;

use actorlm_backends::{Logprob, Sampler};
use serde_json::{Map, Value};

use crate::Error;

/// How the history changes before a generation.
#[derive(Debug)]
pub enum Prompt {
    /// These tokens, if any, go at the end.
    Append(Vec<u32>),
    /// These become the whole history. The longest common prefix keeps its KV.
    Replace(Vec<u32>),
}

/// A request for tokens, with values already in range. Token ids are checked by the session.
pub struct Generation {
    /// How to choose each token.
    pub sampler: Sampler,
    /// Added to the scores of these tokens.
    pub logit_bias: Vec<(u32, f32)>,
    /// At least 1. The context and the KV budget can end a generation sooner.
    pub max_tokens: usize,
    /// Any of these ends the generation, and stays in the history.
    pub end_tokens: Vec<u32>,
    /// Runs in the session's actor.
    pub transcriber: Transcriber,
    /// Limits each draw. Its session sits steps out while it thinks, and no other waits.
    pub guide: Option<Guide>,
}

/// Takes the token that was just drawn, or `None` at the start, and gives the
/// [mask](actorlm_backends::Draw::mask) for the next. It is not called again until its future has
/// ended, and the future is dropped when the generation ends.
pub type Guide = Box<dyn FnMut(Option<u32>) -> MaskFuture + Send>;

/// A mask that is being computed off the async threads.
pub type MaskFuture = Pin<Box<dyn Future<Output = Result<Vec<u32>, Error>> + Send>>;

/// Gives the text for the last token of a history. The reason is set if that token is the last.
pub type Transcriber =
    Box<dyn FnMut(&[u32], Option<FinishReason>) -> Result<Transcribed, Error> + Send>;

/// What a [`Transcriber`] makes of one token.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Transcribed {
    /// The text that is now final.
    pub text: String,
    /// The same for reasoning.
    pub reasoning: String,
    /// The calls that are now whole.
    pub tool_calls: Vec<ToolCall>,
    /// Whether the generation ends here.
    pub stops: bool,
}

/// One generated token.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Piece {
    /// The text that this token completes. It is empty while a character or a possible stop
    /// string is unfinished.
    pub text: String,
    /// The same for what the model thinks before it answers, which is kept out of `text`.
    pub reasoning: String,
    /// The tool calls that this token completes, which are kept out of `text`.
    pub tool_calls: Vec<ToolCall>,
    /// The token's id.
    pub token: u32,
    /// Its log-probability under the model, before penalties, bias and temperature.
    pub logprob: f32,
    /// The likeliest tokens at this position, best first, if they were asked for.
    pub top_logprobs: Vec<Logprob>,
    /// A hash of the bits of all logits at this position, for checking that two runs are the same.
    pub logits_digest: u64,
    /// Set on the last piece.
    pub finish_reason: Option<FinishReason>,
}

/// A model's request to run a tool.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct ToolCall {
    /// Ties a result to this call. It follows from the history, so a replay gives the same.
    pub id: String,
    /// The tool's name.
    pub name: String,
    /// Its arguments.
    pub arguments: Map<String, Value>,
}

impl ToolCall {
    /// A call, as for a conversation that was held elsewhere.
    pub fn new(
        id: impl Into<String>,
        name: impl Into<String>,
        arguments: Map<String, Value>,
    ) -> Self {
        Self {
            id: id.into(),
            name: name.into(),
            arguments,
        }
    }
}

/// Why a generation ended.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum FinishReason {
    /// The model gave an end-of-sequence token.
    EndOfSequence,
    /// The text reached a stop string.
    StopString,
    /// It reached `max_tokens`, a length limit, the end of the context, or all that the KV budget
    /// holds.
    Length,
    /// An admin message ended it. No piece carries this reason: the pieces just stop.
    Cancelled,
}

/// How many tokens two histories share from the start.
pub(crate) fn common_prefix(a: &[u32], b: &[u32]) -> usize {
    a.iter().zip(b).take_while(|(a, b)| a == b).count()
}
