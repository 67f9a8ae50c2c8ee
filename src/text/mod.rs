//! Between text and tokens: a model's tokenizer, chat template and end-of-sequence ids.

mod dialect;
mod gemma;
mod grammar;
mod markers;
mod outline;
mod splitter;
mod template;
mod transcript;

use std::num::NonZero;
use std::path::Path;
use std::sync::{Arc, OnceLock};

use actorlm_backends::{read_json, read_text};
use llguidance::ParserFactory;
use llguidance::toktrie::TokTrie;
use serde_json::{Map, Value, json};
use tokenizers::Tokenizer;
use tokio::sync::Semaphore;

use crate::conversation::Conversation;
use crate::start::blocking;
use crate::{Error, ModelError};
use dialect::{Calls, Dialect};
pub(crate) use grammar::{Format, check_schema};
use markers::Markers;
pub(crate) use outline::{Occasion, Outline, Watchers};
use template::Template;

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
    dialect: Dialect,
    /// The model's, which may be padded past the tokenizer's.
    vocab_size: usize,
    /// These two are made when first needed.
    words: OnceLock<Result<Vec<Vec<u8>>, Error>>,
    grammars: OnceLock<Result<ParserFactory, Error>>,
    /// Bounds the threads that tokenise long texts and compile grammars.
    workers: Arc<Semaphore>,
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
    pub fn open(folder: &Path, vocab_size: usize) -> Result<Self, Error> {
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
        let template = Template::open(folder, &settings);
        let dialect = Dialect::new(
            &tokenizer,
            &template.as_ref().map(Template::source).unwrap_or_default(),
        );
        // After its calls, Gemma opens the result and waits for it.
        end_tokens.extend(
            tokenizer
                .token_to_id("<|tool_response>")
                .filter(|_| dialect.calls == Calls::Gemma),
        );
        Ok(Self {
            dialect,
            vocab_size,
            words: OnceLock::new(),
            grammars: OnceLock::new(),
            markers: Markers::new(&tokenizer),
            template,
            workers: Semaphore::new(std::thread::available_parallelism().map_or(1, NonZero::get))
                .into(),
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
        self.offload(encode).await
    }

    async fn offload<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Self) -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        let (worker, text) = (self.workers.clone().acquire_owned().await, self.clone());
        blocking(move || {
            let _worker = worker;
            work(&text)
        })
        .await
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
    pub async fn encode_chat(
        self: &Arc<Self>,
        conversation: Conversation,
        max_context: usize,
    ) -> Result<Vec<u32>, Error> {
        let Conversation {
            mut messages,
            template_arguments,
            mut tools,
            ..
        } = conversation;
        if self.dialect.calls == Calls::Plain {
            messages = dialect::in_plain_words(&messages, &std::mem::take(&mut tools));
        }
        let mut variables = Value::from(template_arguments);
        variables["messages"] = json!(messages);
        if !tools.is_empty() {
            variables["tools"] = json!(tools);
        }
        self.run(variables.to_string().len(), max_context, |text| {
            let template = text.template.as_ref().map_err(Error::clone)?;
            text.markers
                .encode(&text.tokenizer, variables, |variables| {
                    template.render(variables)
                })
        })
        .await
    }

    /// Each token's bytes, with llguidance's marker before a special one's.
    fn token_bytes(&self) -> Result<&[Vec<u8>], Error> {
        let words = self.words.get_or_init(|| {
            let words = llguidance::token_bytes_from_tokenizer_json(&json!(self.tokenizer));
            let mut words = words.map_err(|cause| {
                Error::Text(format!(
                    "this tokenizer's tokens cannot be read as bytes: {cause}"
                ))
            })?;
            words.resize(self.vocab_size, Vec::new());
            Ok(words)
        });
        words.as_deref().map_err(Error::clone)
    }

    pub fn spelling(&self, token: u32) -> Result<&[u8], Error> {
        Ok(match &self.token_bytes()?[token as usize][..] {
            [TokTrie::SPECIAL_TOKEN_MARKER, rest @ ..] if self.markers.is_special(token) => rest,
            bytes => bytes,
        })
    }

    /// Whether two tokenizers give every id that both have the same meaning.
    pub fn agrees_with(&self, other: &Self) -> bool {
        let ids = 0..self
            .tokenizer
            .get_vocab_size(true)
            .min(other.tokenizer.get_vocab_size(true)) as u32;
        ids.into_iter()
            .all(|id| self.tokenizer.id_to_token(id) == other.tokenizer.id_to_token(id))
    }

    pub fn decode(&self, tokens: &[u32]) -> Result<String, Error> {
        self.tokenizer.decode(tokens, true).map_err(failed)
    }
}
