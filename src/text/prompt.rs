//! From text or a conversation to a prompt's tokens, on the worker pool and within limits.

use std::sync::Arc;
use std::time::Duration;

use actorlm_actors::ImageSpan;
use actorlm_backends::ImageFile;

use super::TextProcessor;
use super::blocks::{BlockIndex, PartialPrompt};
use super::special_tokens::Rendered;
use super::template::{Fuel, RenderContext};
use crate::chat::conversation::{Conversation, PromptEnding};
use crate::chat::counted::{Counted, Measured};
use crate::chat::overflow::Estimates;
use crate::runtime::workers::{Cancellation, QUICK_JOB};
use crate::{Error, Message};

/// Longer text is refused without being tokenised.
const MAX_BYTES_PER_TOKEN: usize = 32;
const USUAL_BYTES_PER_TOKEN: usize = 4;
/// Rough costs, which only choose between the quick queue and the slow one.
const TOKENIZE_NANOS_PER_BYTE: usize = 1000;
const SCAN_NANOS_PER_BYTE: usize = 5;
const RENDER_NANOS_PER_VALUE: usize = 2000;
/// About the most that an image's placeholders take in a prompt's text.
const BYTES_PER_IMAGE: usize = 8 << 10;
/// What any template adds to a message, at the least.
const TOKENS_PER_MESSAGE: usize = 4;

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

/// A conversation as a history.
pub(crate) struct ChatPrompt {
    pub tokens: Vec<u32>,
    pub images: Vec<ImageSpan>,
    pub blocks: BlockIndex,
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
    ) -> Result<ChatPrompt, Error> {
        let size = conversation.size();
        let mut estimate = nanos(
            (size.text_bytes + size.images * BYTES_PER_IMAGE) * SCAN_NANOS_PER_BYTE
                + size.values * RENDER_NANOS_PER_VALUE,
        );
        // Some templates take quadratic time. One that outlasts a quick job starts again as a slow one.
        let (partial, images) = loop {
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
                let reuse = |(prompt, images)| {
                    (
                        text.splitter
                            .reuse(prompt, &[], &previous.blocks, &previous.history),
                        images,
                    )
                };
                Ok(prompt.map(reuse))
            };
            match self.tokenizers.run(estimate, render).await? {
                Some(partial) => break partial,
                None => estimate += 10 * QUICK_JOB,
            }
        };
        let (tokens, blocks) = self.finish(partial, max_context).await?;
        let images = match images.is_empty() {
            true => Vec::new(),
            false => self.images()?.spans(&tokens, &images)?,
        };
        Ok(ChatPrompt {
            tokens,
            images,
            blocks,
        })
    }

    /// The prompt's text, and the images that it shows. `None` if it takes more than [`Fuel::Quick`].
    fn render(
        &self,
        conversation: &Conversation,
        ending: PromptEnding,
        fuel: Fuel,
        max_context: usize,
        cancellation: &Cancellation,
    ) -> Result<Option<(Rendered, Vec<ImageFile>)>, Error> {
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
        match template.render(conversation, ending, &context)? {
            Some((prompt, images)) if !images.is_empty() => Ok(Some((
                self.images()?
                    .expand(prompt, &images, &self.tokenizer, max_context)?,
                images,
            ))),
            rendered => Ok(rendered),
        }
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

    /// Estimates the tokens of a conversation's last messages, as far back as they fit in `limit` beside what is always shown.
    pub async fn estimate_tail(
        self: &Arc<Self>,
        conversation: &Conversation,
        limit: usize,
    ) -> Result<Estimates, Error> {
        let newest = conversation.messages.iter().rev();
        let new = newest.take_while(|message| message.tokens().get().is_none());
        let new_bytes: usize = new.map(|message| message.size().text_bytes).sum();
        let estimate =
            nanos(new_bytes.min(limit * USUAL_BYTES_PER_TOKEN) * TOKENIZE_NANOS_PER_BYTE);
        let text = self.clone();
        let conversation = conversation.clone();
        let job = move |cancellation: &Cancellation| {
            let spell_tools =
                || {
                    Vec::from_iter(conversation.tools.iter().map(|tool| {
                        format!("{} {} {}", tool.name, tool.description, tool.parameters)
                    }))
                    .concat()
                };
            let mut room =
                limit.saturating_sub(text.count(&conversation.tools, spell_tools, limit)?);
            for message in conversation.standing_messages() {
                room = room.saturating_sub(text.count_message(message, limit)?);
            }
            let mut tails = Vec::new();
            let mut tail = 0;
            for message in conversation.messages[conversation.first_cut()..]
                .iter()
                .rev()
            {
                cancellation.check()?;
                tail += text.count_message(message, limit)?;
                if tail > room {
                    break;
                }
                tails.push(tail);
            }
            tails.reverse();
            Ok(Estimates {
                first: conversation.messages.len() - tails.len(),
                tails,
            })
        };
        self.tokenizers.run(estimate, job).await
    }

    /// Reasoning is left out, as most templates drop it from earlier turns.
    fn count_message(&self, message: &Counted<Message>, limit: usize) -> Result<usize, Error> {
        let calls = message
            .tool_calls
            .iter()
            .map(|call| format!("{} {}", call.name, serde_json::json!(call.arguments)));
        let spell = || message.content.clone() + &String::from_iter(calls);
        let mut tokens = TOKENS_PER_MESSAGE + self.count(message, spell, limit)?;
        for image in message.images() {
            tokens += self.images()?.count(&image.0);
        }
        Ok(tokens)
    }

    /// The tokens of a value's spelling, which are counted once. One that is far past `limit` is not read.
    fn count<T: Measured>(
        &self,
        value: &Counted<T>,
        spell: impl FnOnce() -> String,
        limit: usize,
    ) -> Result<usize, Error> {
        if let Some(&tokens) = value.tokens().get() {
            return Ok(tokens);
        }
        let spelling = spell();
        if spelling.len() > limit * MAX_BYTES_PER_TOKEN {
            return Ok(spelling.len() / USUAL_BYTES_PER_TOKEN);
        }
        let tokens = self.encode(&spelling)?.len();
        Ok(*value.tokens().get_or_init(|| tokens))
    }

    /// [`decode`](Self::decode), off the async threads.
    pub async fn decode_on_worker(
        self: &Arc<Self>,
        tokens: Vec<u32>,
        skips_special: bool,
    ) -> Result<String, Error> {
        let text = self.clone();
        let estimate = nanos(tokens.len() * TOKENIZE_NANOS_PER_BYTE);
        self.tokenizers
            .run(estimate, move |_| {
                text.tokenizer
                    .decode(&tokens, skips_special)
                    .map_err(super::failed)
            })
            .await
    }
}
