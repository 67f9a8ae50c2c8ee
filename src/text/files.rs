//! Reads a model's tokenizer, and the settings that go with it, from the files that transformers writes.

use std::path::Path;

use actorlm_backends::{read_json, read_text};
use serde_json::{Map, Value};
use tokenizers::Tokenizer;

use super::template;
use crate::{Error, ModelError};

pub(super) struct TextFiles {
    pub tokenizer: Tokenizer,
    /// As in `tokenizer_config.json`.
    pub settings: Map<String, Value>,
    pub end_tokens: Vec<u32>,
    /// As in `generation_config.json`.
    pub generation_config: Map<String, Value>,
}

pub(super) fn read_optional(path: &Path) -> Result<Map<String, Value>, ModelError> {
    if path.exists() {
        read_json(path)
    } else {
        Ok(Map::new())
    }
}

impl TextFiles {
    pub fn read(folder: &Path) -> Result<Self, Error> {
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
        let generation_config = read_optional(&folder.join("generation_config.json"))?;
        for (name, config) in [
            ("config.json", config),
            ("generation_config.json", generation_config.clone()),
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
        Ok(Self {
            tokenizer,
            settings,
            end_tokens,
            generation_config,
        })
    }
}
