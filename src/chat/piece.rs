//! What a reply yields: one piece for each token, with any tool calls that it completes.

use actorlm_backends::SampledToken;
use serde_json::{Map, Value};

use crate::{FinishReason, Logprob};

/// One generated token.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Piece {
    /// The text that this token completes. It is empty while a character or a possible stop
    /// string is unfinished.
    pub text: String,
    /// The reasoning that this token completes: what the model thinks before it answers, which is kept out of `text`.
    pub reasoning: String,
    /// The tool calls that this token completes, which are kept out of `text`.
    pub tool_calls: Vec<ToolCall>,
    /// What this token adds to calls while they are being written, for showing them early.
    pub tool_call_deltas: Vec<ToolCallDelta>,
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
    /// The stop string that ended the reply at this piece.
    pub stop_string: Option<String>,
}

impl Piece {
    pub(crate) fn without_text(sampled: SampledToken, finish_reason: Option<FinishReason>) -> Self {
        Self {
            text: String::new(),
            reasoning: String::new(),
            tool_calls: Vec::new(),
            tool_call_deltas: Vec::new(),
            token: sampled.chosen.token,
            logprob: sampled.chosen.logprob,
            top_logprobs: sampled.top,
            logits_digest: sampled.logits_digest,
            finish_reason,
            stop_string: None,
        }
    }
}

/// More of a call that the model is writing. If the reply is cut short or the arguments turn out not to be
/// JSON, no [`ToolCall`] with this id follows.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct ToolCallDelta {
    /// The id that the call will have.
    pub id: String,
    /// The tool's name, in a call's first delta.
    pub name: Option<String>,
    /// The next part of the arguments' JSON.
    pub arguments: String,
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
