//! Moves a stored session to another model. Tokens belong to a model and messages do not, so a chat is rendered again.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::state::SessionContents;
use crate::Error;
use crate::chat::conversation::{Conversation, PromptEnding};
use crate::session::context::fit_prompt;
use crate::text::{PreviousPrompt, TextProcessor};

/// The model that a file's tokens belong to.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Origin {
    pub model: String,
    /// Older files lack it, and so do those of random weights.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tokenizer: Option<String>,
}

/// The model that files are opened for.
pub(crate) struct Destination {
    pub fingerprint: String,
    pub text: Option<Arc<TextProcessor>>,
    pub vocab_size: usize,
    pub max_history: usize,
    /// Whether another model's sessions are moved, and not refused.
    #[cfg_attr(not(feature = "state"), expect(dead_code))]
    pub migrates: bool,
}

/// Lengths in the old model's tokens mean nothing now, so turns end in proportion to their text.
fn spread_turns(conversation: &mut Conversation, tokens: usize) {
    let mut offsets = vec![0];
    for message in &conversation.messages {
        offsets.push(offsets[offsets.len() - 1] + message.size().text_bytes + 1);
    }
    let total = offsets[offsets.len() - 1].max(1);
    let mut end = total;
    for turn in conversation.turns.iter_mut().rev() {
        turn.history_tokens = tokens * end / total;
        end = offsets.get(turn.first_message).copied().unwrap_or(end);
    }
}

impl Destination {
    /// This blocks the first time.
    pub fn origin(&self) -> Origin {
        Origin {
            model: self.fingerprint.clone(),
            tokenizer: self.text.as_ref().map(|text| text.vocabulary_hash().into()),
        }
    }

    /// The session as this model has it, or why it cannot move. It blocks, on a thread of tokio's.
    pub fn adopt(
        &self,
        mut session: SessionContents,
        from: &Origin,
    ) -> Result<SessionContents, String> {
        let has_same_ids = from.tokenizer.is_some() && from.tokenizer == self.origin().tokenizer;
        let conversation = &mut session.conversation;
        if !has_same_ids {
            conversation.end_tokens = None;
        }
        let chat_tokens = conversation
            .turns
            .last()
            .map_or(0, |turn| turn.history_tokens);
        if session.tokens.len() > chat_tokens {
            if !session.images.is_empty() {
                return Err(
                    "it has raw tokens after images, which each model tiles in its own way".into(),
                );
            }
            let fits = session
                .tokens
                .iter()
                .all(|&token| (token as usize) < self.vocab_size);
            return match has_same_ids && fits {
                true => Ok(session),
                false => {
                    Err("it has raw tokens, and the tokenizer is not known to be the same".into())
                }
            };
        } else if conversation.turns.is_empty() {
            return Ok(session);
        }
        let text = self.text.as_ref().ok_or("the model has no tokenizer")?;
        let previous = PreviousPrompt::default();
        let limit = self.max_history;
        let rendering = fit_prompt(
            text,
            conversation,
            PromptEnding::AfterFinalMessage,
            &previous,
            limit,
            limit,
        );
        (session.tokens, session.images) =
            match tokio::runtime::Handle::current().block_on(rendering) {
                Ok(prompt) if prompt.tokens.len() <= limit => (prompt.tokens, prompt.images),
                // The messages stay, and an overflow policy lets them go on.
                Ok(_) | Err(Error::ContextOverflow { .. }) => Default::default(),
                Err(failure) => return Err(failure.to_string()),
            };
        spread_turns(conversation, session.tokens.len());
        Ok(session)
    }
}
