//! What a generation is asked for, and what it yields.

use std::time::Duration;

use actorlm_backends::{SampledToken, SamplingParams};

use crate::{Error, ImageSpan};

/// How the history changes before a generation.
#[derive(Debug)]
pub enum Prompt {
    /// These tokens, if any, go at the end.
    Append(Vec<u32>),
    /// These tokens and their images become the whole history. The longest common prefix keeps its KV.
    Replace(Vec<u32>, Vec<ImageSpan>),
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
    /// Constrains each token. Its masks are computed while the forward pass runs, and one that is slow holds up no other session.
    pub grammar: Option<GrammarMatcher>,
}

/// A grammar, as the step thread uses it.
pub struct GrammarMatcher {
    /// The [mask](actorlm_backends::SampleRequest::mask) for the first token.
    pub first_mask: Vec<u32>,
    /// Queues a request on other threads, and returns at once. It is not called again before that has been answered.
    pub request: Box<dyn FnMut(MaskRequest) + Send>,
}

/// Asks a grammar what may come next.
pub struct MaskRequest {
    /// The tokens that were sampled since the last request.
    pub tokens: Vec<u32>,
    /// The most [forced tokens](Masks::forced) that are of use.
    pub max_forced: usize,
    /// Takes the answer. It may be dropped instead once the [`GrammarMatcher`] has been.
    pub answer: Box<dyn FnOnce(Result<Masks, Error>) + Send>,
}

/// What a grammar allows next.
#[derive(Default)]
pub struct Masks {
    /// The usual tokens for the text that must come next. The model may spell it in others, so they are only a draft.
    pub forced: Vec<u32>,
    /// One for the next token, and one for the token after each of `forced`.
    pub masks: Vec<Vec<u32>>,
    /// How long the first of them took to compute.
    pub compute_time: Duration,
}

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
