//! What a generation is asked for, and what it yields.

use std::pin::Pin;

use actorlm_backends::{SampledToken, SamplingParams};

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
    pub params: SamplingParams,
    /// Added to the scores of these tokens.
    pub logit_bias: Vec<(u32, f32)>,
    /// At least 1. The context and the KV budget can end a generation sooner.
    pub max_tokens: usize,
    /// No end token is sampled among the first so many, unless a grammar allows nothing else.
    pub min_tokens: usize,
    /// Any of these ends the generation, and stays in the history.
    pub end_tokens: Vec<u32>,
    /// Constrains each token. The session sits steps out until its mask is ready, and holds up no other.
    pub grammar: Option<GrammarMatcher>,
}

/// Takes the token that was just sampled, or `None` at the start, and gives the
/// [mask](actorlm_backends::SampleRequest::mask) for the next. It is not called again until its future has
/// ended, and the future is dropped when the generation ends.
pub type GrammarMatcher = Box<dyn FnMut(Option<u32>) -> MaskFuture + Send>;

/// A mask that is being computed off the async threads.
pub type MaskFuture = Pin<Box<dyn Future<Output = Result<Vec<u32>, Error>> + Send>>;

/// Turns each sampled token into what the reader gets, in the session's actor. It takes the history, which
/// ends with the token, and the reason if the token is the last.
pub type OutputProcessor<T> =
    Box<dyn FnMut(&[u32], SampledToken, Option<FinishReason>) -> Result<Output<T>, Error> + Send>;

/// What an [`OutputProcessor`] makes of one token.
pub struct Output<T> {
    /// What the reader gets.
    pub item: T,
    /// The reason that the processor was given, or its own reason to end the generation here.
    pub finish_reason: Option<FinishReason>,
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
