//! Between text and tokens: a model's tokenizer, chat template and end-of-sequence ids.

mod markers;
mod template;
mod transcript;

use std::num::NonZero;
use std::path::Path;
use std::sync::Arc;

use actorlm_backends::{read_json, read_text};
use serde_json::{Map, Value};
use tokenizers::Tokenizer;
use tokio::sync::Semaphore;

use crate::builder::blocking;
use crate::conversation::Conversation;
use crate::{Error, ModelError};
use markers::Markers;
use template::Template;
pub(crate) use transcript::transcriber;

/// Longer text is refused without being tokenised. Real text has about four bytes to a token.
const MAX_BYTES_PER_TOKEN: usize = 32;
/// Less than this takes about a millisecond, and is tokenised on the caller's thread.
const INLINE_BYTES: usize = 4096;

pub(crate) struct Text {
    tokenizer: Tokenizer,
    markers: Markers,
    /// A model without a usable template still serves raw text.
    template: Result<Template, Error>,
    pub end_tokens: Vec<u32>,
    /// Bounds the threads that tokenise long texts.
    workers: Semaphore,
}

fn failed(cause: tokenizers::Error) -> Error {
    Error::Text(format!("the tokenizer failed: {cause}"))
}

fn read_optional(path: &Path) -> Result<Map<String, Value>, ModelError> {
    if path.exists() {
        read_json(path)
    } else {
        Ok(Map::new())
    }
}

impl Text {
    pub fn open(folder: &Path) -> Result<Self, Error> {
        let path = folder.join("tokenizer.json");
        let damaged = |cause| ModelError::file(&path, cause);
        let mut tokenizer: Tokenizer = read_text(&path)?.parse().map_err(damaged)?;
        tokenizer
            .with_padding(None)
            .with_truncation(None)
            .map_err(damaged)?;
        let settings = read_optional(&folder.join("tokenizer_config.json"))?;

        let named = settings.get("eos_token").and_then(template::token_text);
        let mut end_tokens = Vec::from_iter(named.and_then(|text| tokenizer.token_to_id(text)));
        for path in ["config.json", "generation_config.json"].map(|name| folder.join(name)) {
            let config = Value::from(read_optional(&path)?);
            let places = ["/eos_token_id", "/text_config/eos_token_id"];
            let mut listed = places.iter().filter_map(|place| config.pointer(place));
            let listed = match listed.find(|ids| !ids.is_null()).cloned() {
                None => continue,
                Some(list @ Value::Array(_)) => list,
                Some(one) => Value::Array(vec![one]),
            };
            let listed = serde_json::from_value::<Vec<u32>>(listed);
            end_tokens.extend(
                listed
                    .map_err(|cause| ModelError::file(&path, format!("eos_token_id: {cause}")))?,
            );
        }
        Ok(Self {
            markers: Markers::new(&tokenizer),
            template: Template::open(folder, &settings),
            workers: Semaphore::new(std::thread::available_parallelism().map_or(1, NonZero::get)),
            tokenizer,
            end_tokens,
        })
    }

    /// Runs `encode` on a text of `bytes`, off the async threads if it is long.
    pub async fn run(
        self: &Arc<Self>,
        bytes: usize,
        max_context: usize,
        encode: impl FnOnce(&Self) -> Result<Vec<u32>, Error> + Send + 'static,
    ) -> Result<Vec<u32>, Error> {
        let limit = max_context * MAX_BYTES_PER_TOKEN;
        if bytes > limit {
            return Err(Error::Text(format!(
                "the prompt has {bytes} bytes but a context of {max_context} tokens takes at most \
                 {limit}; shorten the prompt or raise --max-context"
            )));
        }
        if bytes <= INLINE_BYTES {
            return encode(self);
        }
        let (_worker, text) = (self.workers.acquire().await, self.clone());
        blocking(move || encode(&text)).await
    }

    /// `begins` adds what the tokenizer puts around a whole text, usually a BOS token.
    pub fn encode(&self, text: &str, begins: bool) -> Result<Vec<u32>, Error> {
        Ok(self
            .tokenizer
            .encode_fast(text, begins)
            .map_err(failed)?
            .get_ids()
            .to_vec())
    }

    /// The tokens of a conversation, up to where the model's next message begins.
    pub fn encode_chat(&self, conversation: &Conversation) -> Result<Vec<u32>, Error> {
        let template = self.template.as_ref().map_err(Error::clone)?;
        let mut variables = conversation.template_arguments.clone();
        variables.insert("messages".into(), serde_json::json!(conversation.messages));
        self.markers
            .encode(&self.tokenizer, variables.into(), |variables| {
                template.render(variables)
            })
    }

    pub fn decode(&self, tokens: &[u32]) -> Result<String, Error> {
        self.tokenizer.decode(tokens, true).map_err(failed)
    }
}
