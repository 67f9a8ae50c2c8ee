//! From text or a conversation to a prompt's tokens, on the worker pool and within limits.

use std::sync::Arc;
use std::time::Duration;

use super::TextProcessor;
use super::blocks::{BlockIndex, PartialPrompt};
use super::special_tokens::Rendered;
use super::template::{Fuel, RenderContext};
use crate::Error;
use crate::chat::conversation::{Conversation, PromptEnding};
use crate::runtime::workers::{Cancellation, QUICK_JOB};

/// Longer text is refused without being tokenised.
const MAX_BYTES_PER_TOKEN: usize = 32;
const USUAL_BYTES_PER_TOKEN: usize = 4;
/// Rough costs, which only choose between the quick queue and the slow one.
const TOKENIZE_NANOS_PER_BYTE: usize = 1000;
const SCAN_NANOS_PER_BYTE: usize = 5;
const RENDER_NANOS_PER_VALUE: usize = 2000;

/// Refuses a text that is too long to be worth tokenising.
pub(crate) fn check_text_len(bytes: usize, max_context: usize) -> Result<(), Error> {
    if bytes <= max_context * MAX_BYTES_PER_TOKEN {
        return Ok(());
    }
    Err(Error::ContextOverflow {
        got: bytes / USUAL_BYTES_PER_TOKEN,
        limit: max_context,
    })
}

fn nanos(count: usize) -> Duration {
    Duration::from_nanos(count as u64)
}

/// A session's previous prompt, whose tokens need not be found again.
#[derive(Clone, Default)]
pub(crate) struct PreviousPrompt {
    pub blocks: BlockIndex,
    pub history: Arc<[u32]>,
}

impl TextProcessor {
    /// Tokenises raw text. `is_whole` adds what the tokenizer puts around a whole text, usually a BOS
    /// token. A text with many more than `limit` tokens is refused.
    pub async fn encode_raw(
        self: &Arc<Self>,
        raw: String,
        is_whole: bool,
        previous: PreviousPrompt,
        limit: usize,
    ) -> Result<(Vec<u32>, BlockIndex), Error> {
        let text = self.clone();
        let (lead, trail) = match is_whole {
            true => self.around_whole_text.clone(),
            false => Default::default(),
        };
        let estimate = nanos(raw.len() * SCAN_NANOS_PER_BYTE);
        let reuse = move |_: &Cancellation| {
            Ok(text
                .splitter
                .reuse(raw.into(), &lead, &previous.blocks, &previous.history))
        };
        let partial = self.tokenizers.run(estimate, reuse).await?;
        let (mut tokens, blocks) = self.finish(partial, limit).await?;
        tokens.extend(trail);
        Ok((tokens, blocks))
    }

    /// The tokens of a conversation, up to where the reply begins.
    pub async fn encode_chat(
        self: &Arc<Self>,
        conversation: &Conversation,
        ending: PromptEnding,
        previous: PreviousPrompt,
        max_context: usize,
    ) -> Result<(Vec<u32>, BlockIndex), Error> {
        let size = conversation.size();
        let mut estimate =
            nanos(size.text_bytes * SCAN_NANOS_PER_BYTE + size.values * RENDER_NANOS_PER_VALUE);
        // Some templates take quadratic time. One that outlasts a quick job starts again as a slow one.
        let partial = loop {
            let fuel = if estimate <= QUICK_JOB {
                Fuel::Quick
            } else {
                Fuel::Full
            };
            let text = self.clone();
            let conversation = conversation.clone();
            let previous = previous.clone();
            let render = move |cancellation: &Cancellation| {
                let prompt = text.render(&conversation, ending, fuel, max_context, cancellation)?;
                let reuse = |prompt| {
                    text.splitter
                        .reuse(prompt, &[], &previous.blocks, &previous.history)
                };
                Ok(prompt.map(reuse))
            };
            match self.tokenizers.run(estimate, render).await? {
                Some(partial) => break partial,
                None => estimate += 10 * QUICK_JOB,
            }
        };
        self.finish(partial, max_context).await
    }

    /// `None` if it takes more than [`Fuel::Quick`].
    fn render(
        &self,
        conversation: &Conversation,
        ending: PromptEnding,
        fuel: Fuel,
        max_context: usize,
        cancellation: &Cancellation,
    ) -> Result<Option<Rendered>, Error> {
        let template = self.template.as_ref().map_err(Error::clone)?;
        let check = |bytes| {
            cancellation
                .check()
                .and_then(|()| check_text_len(bytes, max_context))
        };
        let context = RenderContext {
            chat_format: &self.chat_format,
            special_tokens: &self.special_tokens,
            fuel,
            check: &check,
        };
        template.render(conversation, ending, &context)
    }

    async fn finish(
        self: &Arc<Self>,
        partial: PartialPrompt,
        limit: usize,
    ) -> Result<(Vec<u32>, BlockIndex), Error> {
        let text = self.clone();
        let estimate = nanos(partial.remaining_bytes() * TOKENIZE_NANOS_PER_BYTE);
        let finish = move |cancellation: &Cancellation| {
            text.splitter.finish(
                partial,
                &text.tokenizer,
                &text.special_tokens,
                limit,
                cancellation,
            )
        };
        self.tokenizers.run(estimate, finish).await
    }

    /// [`decode`](Self::decode), off the async threads.
    pub async fn decode_on_worker(self: &Arc<Self>, tokens: Vec<u32>) -> Result<String, Error> {
        let text = self.clone();
        let estimate = nanos(tokens.len() * TOKENIZE_NANOS_PER_BYTE);
        self.tokenizers
            .run(estimate, move |_| text.decode(&tokens))
            .await
    }
}
