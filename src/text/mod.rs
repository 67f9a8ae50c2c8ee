//! Between text and tokens: a model's tokenizer, chat template and end-of-sequence ids.

mod blocks;
mod chat_format;
mod detokenizer;
mod generation_config;
mod grammar;
mod output;
mod prompt;
mod reply_parser;
mod special_tokens;
mod stop;
mod template;
mod tool_calls;

use std::path::Path;
use std::sync::OnceLock;

use actorlm_backends::{read_json, read_text};
use llguidance::toktrie::TokTrie;
use serde_json::{Map, Value, json};
use tokenizers::{Encoding, Token, Tokenizer};

use crate::runtime::workers::WorkerPool;
use crate::{Error, ModelError};
pub(crate) use blocks::BlockIndex;
use blocks::BlockSplitter;
use chat_format::ChatFormat;
use generation_config::GenerationConfig;
use grammar::Grammars;
#[cfg(any(feature = "cli", feature = "serve"))]
pub(crate) use grammar::MAX_SCHEMA_BYTES;
pub(crate) use grammar::{Format, check_schema};
pub(crate) use output::{OutputOptions, OutputPipeline, PromptKind};
pub(crate) use prompt::{PreviousPrompt, check_text_len};
use special_tokens::SpecialTokens;
pub(crate) use stop::{MAX_STOP_BYTES, MAX_STOP_STRINGS, StopString};
use template::ChatTemplate;

/// How SentencePiece writes a space.
const METASPACE: char = '\u{2581}';

/// A model's tokenizer and chat template, with what is derived from them.
pub(crate) struct TextProcessor {
    tokenizer: Tokenizer,
    special_tokens: SpecialTokens,
    splitter: BlockSplitter,
    /// The tokens that the tokenizer puts before a whole text, and after it.
    around_whole_text: (Vec<u32>, Vec<u32>),
    /// A model without a usable template still serves raw text.
    template: Result<ChatTemplate, Error>,
    pub end_tokens: Vec<u32>,
    pub generation_config: GenerationConfig,
    chat_format: ChatFormat,
    /// The model's vocabulary size, which may be padded past the tokenizer's.
    vocab_size: usize,
    /// The bytes of each token, which are computed when they are first needed.
    token_bytes: OnceLock<Result<Vec<Vec<u8>>, Error>>,
    grammars: Grammars,
    /// The threads that render and tokenise.
    tokenizers: WorkerPool,
}

fn failed(cause: tokenizers::Error) -> Error {
    Error::Text(format!("the tokenizer failed: {cause}"))
}

fn around_whole_text(tokenizer: &Tokenizer) -> Result<(Vec<u32>, Vec<u32>), Error> {
    const PLACEHOLDER: u32 = u32::MAX;
    let text = Encoding::from_tokens(vec![Token::new(PLACEHOLDER, "x".into(), (0, 1))], 0);
    let whole = tokenizer.post_process(text, None, true).map_err(failed)?;
    let mut sides = whole
        .get_ids()
        .split(|&id| id == PLACEHOLDER)
        .map(<[u32]>::to_vec);
    Ok((
        sides.next().unwrap_or_default(),
        sides.next().unwrap_or_default(),
    ))
}

fn read_optional(path: &Path) -> Result<Map<String, Value>, ModelError> {
    if path.exists() {
        read_json(path)
    } else {
        Ok(Map::new())
    }
}

impl TextProcessor {
    pub fn open(folder: &Path, vocab_size: usize) -> Result<Self, Error> {
        let path = folder.join("tokenizer.json");
        let other_format = ["tekken.json", "tokenizer.model"]
            .into_iter()
            .find(|name| folder.join(name).exists());
        if let Some(name) = other_format.filter(|_| !path.exists()) {
            let cause = format!(
                "its tokenizer is a {name}; use a copy of the model that has a tokenizer.json"
            );
            return Err(ModelError::Unsupported(cause).into());
        }
        let damaged = |cause| ModelError::file(&path, cause);
        let mut tokenizer: Tokenizer = read_text(&path)?.parse().map_err(damaged)?;
        tokenizer
            .with_padding(None)
            .with_truncation(None)
            .map_err(damaged)?;
        let settings = read_optional(&folder.join("tokenizer_config.json"))?;

        let named = settings.get("eos_token").and_then(template::token_text);
        let mut end_tokens = Vec::from_iter(named.and_then(|text| tokenizer.token_to_id(text)));
        let config = read_optional(&folder.join("config.json"))?;
        let generation_file = read_optional(&folder.join("generation_config.json"))?;
        let generation_config = GenerationConfig::new(&generation_file);
        for (name, config) in [
            ("config.json", config),
            ("generation_config.json", generation_file),
        ] {
            let path = folder.join(name);
            let config = Value::from(config);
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
        let template = ChatTemplate::open(folder, &settings);
        let chat_format = match &template {
            Ok(template) => template.chat_format(&tokenizer),
            Err(_) => ChatFormat::new(&tokenizer, "", false),
        };
        let end_of_reply = chat_format.calls.markers().end_of_reply;
        end_tokens.extend(end_of_reply.and_then(|spelling| tokenizer.token_to_id(spelling)));
        let special_tokens = SpecialTokens::new(&tokenizer)?;
        Ok(Self {
            chat_format,
            generation_config,
            vocab_size,
            token_bytes: OnceLock::new(),
            grammars: Grammars::new(),
            splitter: BlockSplitter::new(&tokenizer, &special_tokens)?,
            around_whole_text: around_whole_text(&tokenizer)?,
            special_tokens,
            template,
            tokenizers: WorkerPool::new("actorlm-text"),
            tokenizer,
            end_tokens,
        })
    }

    pub fn can_reason(&self) -> bool {
        self.chat_format.reasoning.is_some()
    }

    /// Tokenises on the caller's thread, with no limit and no BOS token.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>, Error> {
        self.special_tokens.encode(&self.tokenizer, text, &[])
    }

    /// Each token's bytes, with llguidance's marker before a special one's.
    fn token_bytes(&self) -> Result<&[Vec<u8>], Error> {
        let vocabulary = self.token_bytes.get_or_init(|| {
            let vocabulary = llguidance::token_bytes_from_tokenizer_json(&json!(self.tokenizer));
            let mut vocabulary = vocabulary.map_err(|cause| {
                Error::Text(format!(
                    "this tokenizer's tokens cannot be read as bytes: {cause}"
                ))
            })?;
            // llguidance takes an added token as it is spelled, but the decoder turns Gemma's runs of U+2581 into spaces.
            for (id, token) in self.tokenizer.get_added_tokens_decoder() {
                let has_spaces = !token.special && token.content.contains(METASPACE);
                if has_spaces && !self.decode(&[id])?.contains(METASPACE) {
                    vocabulary[id as usize] = token.content.replace(METASPACE, " ").into_bytes();
                }
            }
            vocabulary.resize(self.vocab_size, Vec::new());
            Ok(vocabulary)
        });
        vocabulary.as_deref().map_err(Error::clone)
    }

    pub fn spelling(&self, token: u32) -> Result<&[u8], Error> {
        Ok(match &self.token_bytes()?[token as usize][..] {
            [TokTrie::SPECIAL_TOKEN_MARKER, rest @ ..] if self.special_tokens.is_special(token) => {
                rest
            }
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
