//! Between text and tokens: a model's tokenizer, chat template and end-of-sequence ids.

mod blocks;
mod chat_format;
mod detokenizer;
mod files;
mod generation_config;
mod gguf;
mod grammar;
mod images;
mod output;
mod prompt;
mod reply_parser;
mod special_tokens;
mod stop;
mod template;
mod tool_calls;

use std::path::Path;
use std::sync::{Arc, OnceLock};

use actorlm_backends::Vision;
use llguidance::toktrie::TokTrie;
use serde_json::{Map, Value, json};
use tokenizers::{Encoding, Token, Tokenizer};

use crate::Error;
use crate::runtime::workers::WorkerPool;
pub(crate) use blocks::BlockIndex;
use blocks::BlockSplitter;
use chat_format::ChatFormat;
use files::{TextFiles, read_optional};
use generation_config::GenerationConfig;
use grammar::Grammars;
#[cfg(any(feature = "cli", feature = "serve"))]
pub(crate) use grammar::MAX_SCHEMA_BYTES;
pub(crate) use grammar::{Format, check_schema, enforceable};
use images::ImageTokens;
pub(crate) use output::{OutputOptions, OutputPipeline, PromptKind};
pub(crate) use prompt::{ChatPrompt, PreviousPrompt, check_text_len};
use special_tokens::SpecialTokens;
pub(crate) use stop::{MAX_STOP_BYTES, MAX_STOP_STRINGS, StopString};
use template::{ChatTemplate, Sources};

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
    /// Or why the model takes no images.
    images: Result<ImageTokens, String>,
    pub end_tokens: Vec<u32>,
    pub generation_config: GenerationConfig,
    chat_format: ChatFormat,
    /// The model's vocabulary size, which may be padded past the tokenizer's.
    vocab_size: usize,
    /// The bytes of each token, which are computed when they are first needed.
    token_bytes: OnceLock<Result<Vec<Vec<u8>>, Error>>,
    vocabulary_hash: OnceLock<String>,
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

impl TextProcessor {
    /// Reads the tokenizer and the templates in a model's folder.
    pub fn open(folder: &Path, vocab_size: usize) -> Result<Self, Error> {
        let files = TextFiles::read(folder)?;
        let template = Sources::read(folder, &files.settings);
        Self::new(files, template, vocab_size)
    }

    pub fn from_gguf(metadata: Map<String, Value>, vocab_size: usize) -> Result<Self, Error> {
        let files = TextFiles::from_gguf(metadata, vocab_size)?;
        let template = Sources::from_setting(files.settings.get("chat_template"));
        Self::new(files, template, vocab_size)
    }

    fn new(
        files: TextFiles,
        template: Result<Sources, Error>,
        vocab_size: usize,
    ) -> Result<Self, Error> {
        let TextFiles {
            tokenizer,
            settings,
            mut end_tokens,
            generation_config,
        } = files;
        let generation_config = GenerationConfig::new(&generation_config);
        let template = template.and_then(|sources| ChatTemplate::compile(sources, &settings));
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
            vocabulary_hash: OnceLock::new(),
            grammars: Grammars::new(),
            splitter: BlockSplitter::new(&tokenizer, &special_tokens)?,
            around_whole_text: around_whole_text(&tokenizer)?,
            special_tokens,
            images: Err("this model reads only text".into()),
            template,
            tokenizers: WorkerPool::new("actorlm-text"),
            tokenizer,
            end_tokens,
        })
    }

    /// Lets prompts have images, or notes why they cannot.
    pub fn set_vision(&mut self, vision: Result<Arc<dyn Vision>, String>) {
        self.images = vision
            .and_then(|vision| ImageTokens::new(vision, &self.tokenizer, &self.special_tokens));
        if let (Ok(images), Ok(template)) = (&self.images, &mut self.template) {
            template.set_image_marker(&images.marker);
        }
    }

    pub fn vision(&self) -> Result<Arc<dyn Vision>, String> {
        self.images
            .as_ref()
            .map(|images| images.vision.clone())
            .map_err(String::clone)
    }

    fn images(&self) -> Result<&ImageTokens, Error> {
        self.images
            .as_ref()
            .map_err(|reason| Error::Image(reason.clone()))
    }

    pub fn can_reason(&self) -> bool {
        self.chat_format.can_reason()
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

    /// A hash of what every id means. Raw tokens can move to another model that has the same.
    pub fn vocabulary_hash(&self) -> &str {
        self.vocabulary_hash.get_or_init(|| {
            let ids = 0..self.tokenizer.get_vocab_size(true) as u32;
            let tokens = Vec::from_iter(ids.map(|id| self.tokenizer.id_to_token(id)));
            blake3::hash(json!(tokens).to_string().as_bytes())
                .to_hex()
                .to_string()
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
