//! Builds a tokenizer and its settings from a GGUF file's metadata, to give the ids that llama.cpp gives.

mod scheme;

use std::collections::HashMap;

use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};
use tokenizers::decoders::DecoderWrapper;
use tokenizers::models::bpe::{BPE, Merges};
use tokenizers::normalizers::NormalizerWrapper;
use tokenizers::pre_tokenizers::PreTokenizerWrapper;
use tokenizers::processors::template::{SpecialToken, TemplateProcessing};
use tokenizers::{AddedToken, Tokenizer};

use super::TextFiles;
use super::tool_calls::harmony;
use crate::{Error, ModelError};
use scheme::{Scheme, byte_level, merges_by_score, sentencepiece};

const NORMAL: u8 = 1;
const UNKNOWN: u8 = 2;
const CONTROL: u8 = 3;
const USER_DEFINED: u8 = 4;
const UNUSED: u8 = 5;

/// These bound the work of building a tokenizer.
const MAX_VOCABULARY_BYTES: usize = 8 << 20;
const MAX_ADDED_BYTES: usize = 256 << 10;
const MAX_ADDED_TOKEN_BYTES: usize = 256;

/// The format has no list of the tokens that end a reply, so llama.cpp knows them by their spelling.
const END_SPELLINGS: [&str; 11] = [
    "<|eot_id|>",
    "<|eom_id|>",
    "<|im_end|>",
    "<|end|>",
    "<|return|>",
    "<|endoftext|>",
    "<|end_of_text|>",
    "<end_of_turn>",
    "<turn|>",
    "<eos>",
    "</s>",
];

const SAMPLING_KEYS: [(&str, &str); 5] = [
    ("temperature", "temp"),
    ("top_k", "top_k"),
    ("top_p", "top_p"),
    ("min_p", "min_p"),
    ("repetition_penalty", "penalty_repeat"),
];

struct Metadata(Map<String, Value>);

fn refusal(cause: impl std::fmt::Display) -> Error {
    ModelError::Unsupported(format!("the GGUF file's tokenizer cannot be used: {cause}; convert the model again, or use its safetensors")).into()
}

impl Metadata {
    /// Removes a key under `tokenizer.ggml`.
    fn take<T: DeserializeOwned>(&mut self, key: &str) -> Result<Option<T>, Error> {
        let value = self.0.remove(&format!("tokenizer.ggml.{key}"));
        serde_json::from_value(value.unwrap_or_default()).map_err(|_| {
            refusal(format!(
                "tokenizer.ggml.{key} has the wrong type, or a number that is not finite"
            ))
        })
    }

    fn require<T: DeserializeOwned>(&mut self, key: &str) -> Result<T, Error> {
        self.take(key)?
            .ok_or_else(|| refusal(format!("tokenizer.ggml.{key} is missing")))
    }

    fn for_each_token<T: DeserializeOwned>(
        &mut self,
        key: &str,
        tokens: usize,
    ) -> Result<Vec<T>, Error> {
        let values: Vec<T> = self.require(key)?;
        match values.len() == tokens {
            true => Ok(values),
            false => Err(refusal(format!(
                "tokenizer.ggml.{key} has {} entries for {tokens} tokens",
                values.len()
            ))),
        }
    }

    fn merges(&mut self) -> Result<Merges, Error> {
        let pair = |merge: String| {
            let (at, _) = merge.match_indices(' ').find(|(at, _)| *at > 0)?;
            Some((merge[..at].to_owned(), merge[at + 1..].to_owned()))
        };
        let pairs = self.require::<Vec<String>>("merges")?.into_iter().map(pair);
        pairs
            .collect::<Option<_>>()
            .ok_or_else(|| refusal("a merge is not two tokens"))
    }
}

fn added_tokens(tokens: &[String], types: &[u8], is_phi3: bool) -> Result<Vec<AddedToken>, Error> {
    let added = tokens.iter().zip(types).filter(|(token, kind)| {
        [UNKNOWN, CONTROL, USER_DEFINED].contains(kind) && !token.is_empty()
    });
    if added.clone().map(|(token, _)| token.len()).sum::<usize>() > MAX_ADDED_BYTES {
        return Err(refusal(format!(
            "its added tokens have more than {MAX_ADDED_BYTES} bytes"
        )));
    }
    if added
        .clone()
        .any(|(token, _)| token.len() > MAX_ADDED_TOKEN_BYTES)
    {
        return Err(refusal(format!(
            "an added token has more than {MAX_ADDED_TOKEN_BYTES} bytes"
        )));
    }
    let added = added.map(|(token, &kind)| {
        // Phi-3's markers take the white space after them, which the format cannot say.
        let strips = is_phi3 && !["<unk>", "<s>", "<|endoftext|>"].contains(&token.as_str());
        AddedToken::from(token.clone(), kind != USER_DEFINED)
            .normalized(false)
            .rstrip(strips)
    });
    Ok(added.collect())
}

/// Puts `first` before a whole text and `last` after it.
fn around_text(
    first: Option<(u32, &String)>,
    last: Option<(u32, &String)>,
) -> Result<TemplateProcessing, Error> {
    let mut pieces = vec!["$A"];
    let mut tokens = Vec::new();
    for (name, place, token) in [("last", 1, last), ("first", 0, first)] {
        if let Some((id, text)) = token {
            pieces.insert(place, name);
            tokens.push(
                SpecialToken::new(name.into(), vec![id], vec![text.clone()]).map_err(refusal)?,
            );
        }
    }
    let mut builder = TemplateProcessing::builder();
    builder
        .try_single(pieces)
        .map_err(refusal)?
        .special_tokens(tokens)
        .build()
        .map_err(refusal)
}

fn build(scheme: Scheme, tokens: &[String], unknown: Option<&String>) -> Result<Tokenizer, Error> {
    let vocabulary = tokens
        .iter()
        .cloned()
        .zip(0..)
        .collect::<tokenizers::models::bpe::Vocab>();
    // The library assumes that a merge gives a token, and may panic if it is longer than any.
    if let Some((left, right)) = scheme
        .merges
        .iter()
        .find(|(left, right)| !vocabulary.contains_key(&format!("{left}{right}")))
    {
        return Err(refusal(format!(
            "the merge \"{:.60}\" gives no token",
            format!("{left} {right}").escape_debug().to_string()
        )));
    }
    let mut model = BPE::builder()
        .vocab_and_merges(vocabulary, scheme.merges)
        .ignore_merges(scheme.ignores_merges)
        .byte_fallback(!scheme.is_byte_level);
    if let Some(unknown) = unknown.filter(|_| !scheme.is_byte_level) {
        model = model.unk_token(unknown.clone()).fuse_unk(true);
    }
    let mut tokenizer = Tokenizer::new(model.build().map_err(refusal)?);
    // The library's types can be read only from text.
    fn parse<T: DeserializeOwned>(value: &Value) -> Option<T> {
        serde_json::from_str(&value.to_string()).expect("it is written above")
    }
    tokenizer
        .with_normalizer(parse::<NormalizerWrapper>(&scheme.normalizer))
        .map_err(refusal)?;
    tokenizer.with_pre_tokenizer(parse::<PreTokenizerWrapper>(&scheme.pre_tokenizer));
    tokenizer.with_decoder(parse::<DecoderWrapper>(&scheme.decoder));
    Ok(tokenizer)
}

impl TextFiles {
    pub(super) fn from_gguf(
        metadata: Map<String, Value>,
        vocab_size: usize,
    ) -> Result<Self, Error> {
        let mut metadata = Metadata(metadata);
        let mut tokens: Vec<String> = metadata.require("tokens")?;
        let listed = tokens.len();
        let types: Vec<u8> = metadata.for_each_token("token_type", listed)?;
        // The converter pads the vocabulary to the size of the embeddings.
        tokens.truncate(
            types
                .iter()
                .rposition(|kind| *kind != UNUSED)
                .map_or(0, |last| last + 1),
        );
        if tokens.len() > vocab_size {
            return Err(refusal(format!(
                "it has {} tokens, and the model {vocab_size}",
                tokens.len()
            )));
        } else if tokens.iter().map(String::len).sum::<usize>() > MAX_VOCABULARY_BYTES {
            return Err(refusal(format!(
                "its tokens have more than {MAX_VOCABULARY_BYTES} bytes"
            )));
        }
        let mut named = HashMap::new();
        for name in ["bos", "eos", "eot", "eom", "unknown", "padding"] {
            let id: Option<i64> = metadata.take(&format!("{name}_token_id"))?;
            // Converters write -1, signed or not, for a token that the model lacks.
            let id = id.and_then(|id| u32::try_from(id).ok());
            named.extend(id.and_then(|id| Some((name, (id, tokens.get(id as usize)?)))));
        }
        let adds_space = metadata.take("add_space_prefix")?;
        let scheme = match metadata.require::<String>("model")?.as_str() {
            "gpt2" => byte_level(&mut metadata)?,
            "gemma4" => sentencepiece(metadata.merges()?, false),
            "llama" => {
                let scores: Vec<f32> = metadata.for_each_token("scores", listed)?;
                sentencepiece(
                    merges_by_score(&tokens, &types, &scores)?,
                    adds_space.unwrap_or(true),
                )
            }
            other => {
                return Err(refusal(format!(
                    "its model \"{:.60}\" is not implemented",
                    other.escape_debug().to_string()
                )));
            }
        };
        let adds_bos = metadata.take("add_bos_token")?.unwrap_or(scheme.adds_bos);
        let adds_eos = metadata.take("add_eos_token")?.unwrap_or(false);
        let is_phi3 = !scheme.is_byte_level && metadata.0["general.architecture"] == "phi3";
        let mut tokenizer = build(scheme, &tokens, named.get("unknown").map(|(_, text)| *text))?;
        tokenizer
            .add_tokens(added_tokens(&tokens, &types, is_phi3)?)
            .map_err(refusal)?;
        let token_if = |wanted: bool, name| named.get(name).copied().filter(|_| wanted);
        tokenizer.with_post_processor(Some(around_text(
            token_if(adds_bos, "bos"),
            token_if(adds_eos, "eos"),
        )?));

        let mut end_tokens = Vec::from_iter(
            ["eos", "eot", "eom"]
                .iter()
                .filter_map(|name| Some(named.get(name)?.0)),
        );
        // In the harmony format, <|end|> ends only one of a reply's messages.
        let has_channels = tokenizer.token_to_id(harmony::CHANNEL).is_some();
        let spelled = END_SPELLINGS
            .iter()
            .filter(|spelling| !has_channels || **spelling != harmony::END)
            .filter_map(|spelling| tokenizer.token_to_id(spelling));
        end_tokens.extend(spelled.filter(|id| types[*id as usize] == CONTROL));

        let mut settings = Map::new();
        for (key, name) in [
            ("bos_token", "bos"),
            ("eos_token", "eos"),
            ("unk_token", "unknown"),
            ("pad_token", "padding"),
        ] {
            settings.extend(
                named
                    .get(name)
                    .map(|(_, text)| (key.to_owned(), json!(text))),
            );
        }
        let templates = [
            ("default", "tokenizer.chat_template"),
            ("tool_use", "tokenizer.chat_template.tool_use"),
        ];
        let templates =
            templates.map(|(name, key)| json!({ "name": name, "template": metadata.0.get(key) }));
        settings.insert("chat_template".into(), json!(templates));
        let sampling = SAMPLING_KEYS.iter().filter_map(|(to, from)| {
            Some((
                to.to_string(),
                metadata.0.remove(&format!("general.sampling.{from}"))?,
            ))
        });
        Ok(Self {
            generation_config: sampling.collect(),
            tokenizer,
            settings,
            end_tokens,
        })
    }
}
