//! Reads values from a `config.json`, in each of the spellings that transformers has written.

use std::fmt::Debug;

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::Error;
use crate::model::{AttentionWindow, HeadShape, MAX_HEAD_DIM, WIDTH_MULTIPLE};

/// Far above any real model, and low enough that no product of sizes overflows.
pub(super) const MAX_SIZE: usize = 1 << 24;
pub(super) const MAX_HEADS: usize = 1024;
const MAX_LAYERS: usize = 1024;

#[derive(Clone)]
pub(crate) struct Config(Map<String, Value>);

impl Config {
    pub fn new(values: Map<String, Value>) -> Self {
        Self(values)
    }

    /// Sets the keys of the object `values`.
    pub fn with_overrides(mut self, values: Value) -> Self {
        self.0
            .extend(values.as_object().cloned().unwrap_or_default());
        self
    }

    /// Sets the keys of the object `defaults` where they are left out. An explicit null is kept.
    pub fn with_defaults(self, defaults: Value) -> Self {
        Self(Map::new())
            .with_overrides(defaults)
            .with_overrides(self.0.into())
    }

    /// The text model's part of a config that also describes other towers.
    pub fn text_model(self) -> Result<Self, Error> {
        let text = Self(self.require("text_config")?);
        // The outer model owns the logits.
        Ok(match self.get::<bool>("tie_word_embeddings")? {
            Some(tied) => text.with_overrides(serde_json::json!({ "tie_word_embeddings": tied })),
            None => text,
        })
    }

    /// The object under `key`, unless it is absent or empty.
    pub fn section(&self, key: &str) -> Result<Option<Self>, Error> {
        let values: Option<Map<String, Value>> = self.get(key)?;
        Ok(values.filter(|values| !values.is_empty()).map(Self))
    }

    pub fn has(&self, key: &str) -> bool {
        self.0.get(key).is_some_and(|value| !value.is_null())
    }

    pub fn is_set(&self, key: &str) -> Result<bool, Error> {
        Ok(self.get(key)? == Some(true))
    }

    /// The value of `key`; null counts as absent.
    pub fn get<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>, Error> {
        let value = self.0.get(key).unwrap_or(&Value::Null);
        serde::Deserialize::deserialize(value).map_err(|cause| refusal(key, cause))
    }

    pub fn require<T: DeserializeOwned>(&self, key: &str) -> Result<T, Error> {
        self.get(key)?.ok_or_else(|| refusal(key, "it is missing"))
    }

    /// A size of at least 1 that is a multiple of `multiple`.
    pub fn size(&self, key: &str, default: Option<usize>, multiple: usize) -> Result<usize, Error> {
        let size = match default {
            Some(default) => self.get(key)?.unwrap_or(default),
            None => self.require(key)?,
        };
        if !(1..=MAX_SIZE).contains(&size) {
            Err(refusal(key, format!("{size} is not from 1 to {MAX_SIZE}")))
        } else if !size.is_multiple_of(multiple) {
            Err(refusal(
                key,
                format!("{size} is not a multiple of {multiple}"),
            ))
        } else {
            Ok(size)
        }
    }

    /// A number from 1 to `limit`.
    pub fn count(&self, key: &str, limit: usize) -> Result<usize, Error> {
        match self.size(key, None, 1)? {
            count if count > limit => Err(refusal(
                key,
                format!("{count} is above the limit of {limit}"),
            )),
            count => Ok(count),
        }
    }

    /// A number above zero.
    pub fn positive(&self, key: &str, default: Option<f64>) -> Result<f64, Error> {
        match self.get(key)?.or(default) {
            Some(value) if value > f32::MAX.into() => {
                Err(refusal(key, format!("{value:e} is too large for an f32")))
            }
            Some(value) if value > 0.0 => Ok(value),
            Some(value) => Err(refusal(key, format!("{value} is not above 0"))),
            None => Err(refusal(key, "it is missing")),
        }
    }

    /// Refuses any value of `key` but the one that is implemented.
    pub fn expect<T>(&self, key: &str, implemented: T) -> Result<(), Error>
    where
        T: DeserializeOwned + PartialEq + Debug,
    {
        match self.get::<T>(key)? {
            Some(value) if value != implemented => {
                let cause = format!("{value:?} is not implemented, only {implemented:?}");
                Err(refusal(key, cause))
            }
            _ => Ok(()),
        }
    }

    /// Refuses any value of `key`.
    pub fn expect_absent(&self, key: &str) -> Result<(), Error> {
        if self.has(key) {
            Err(refusal(key, "it is not implemented for this model_type"))
        } else {
            Ok(())
        }
    }

    pub fn num_layers(&self) -> Result<usize, Error> {
        self.count("num_hidden_layers", MAX_LAYERS)
    }

    pub fn intermediate_size(&self) -> Result<usize, Error> {
        self.size("intermediate_size", None, WIDTH_MULTIPLE)
    }

    pub fn sliding_window(&self) -> Result<AttentionWindow, Error> {
        self.size("sliding_window", None, 1)
            .map(AttentionWindow::last)
    }

    /// For a family whose `sliding_window` counts only if `use_sliding_window` is set.
    pub fn uses_sliding_window(&self) -> Result<bool, Error> {
        Ok(self.is_set("use_sliding_window")? && self.has("sliding_window"))
    }

    /// The window of a model whose layers all slide if it has a `sliding_window`.
    pub fn optional_window(&self) -> Result<AttentionWindow, Error> {
        match self.has("sliding_window") {
            true => self.sliding_window(),
            false => Ok(AttentionWindow::Full),
        }
    }

    pub fn heads(&self) -> Result<HeadShape, Error> {
        let query = self.count("num_attention_heads", MAX_HEADS)?;
        let kv = self.size("num_key_value_heads", Some(query), 1)?;
        let dim = self.size(
            "head_dim",
            Some(self.size("hidden_size", None, 16)? / query),
            16,
        )?;
        if !query.is_multiple_of(kv) {
            Err(refusal(
                "num_key_value_heads",
                format!("{kv} does not divide the {query} attention heads"),
            ))
        } else if dim > MAX_HEAD_DIM || dim > 128 && !dim.is_multiple_of(128) {
            Err(refusal(
                "head_dim",
                format!(
                    "{dim} is not up to 128, or a multiple of that up to the limit of {MAX_HEAD_DIM}"
                ),
            ))
        } else {
            Ok(HeadShape { query, kv, dim })
        }
    }

    /// The type of each of `count` layers, if the config lists them.
    pub fn layer_types(&self, count: usize) -> Result<Option<Vec<String>>, Error> {
        match self.get::<Vec<String>>("layer_types")? {
            Some(types) if types.len() != count => Err(refusal(
                "layer_types",
                format!("it does not have {count} entries"),
            )),
            types => Ok(types),
        }
    }

    /// Each layer's window. If the config has no `layer_types`, `slides` says which layers slide.
    pub fn windows(
        &self,
        count: usize,
        slides: impl Fn(usize) -> bool,
    ) -> Result<Vec<AttentionWindow>, Error> {
        let types = self.layer_types(count)?;
        let window = |layer: usize| match types
            .as_ref()
            .map_or(layer_type(slides(layer)), |types| &types[layer])
        {
            "full_attention" => Ok(AttentionWindow::Full),
            "sliding_attention" => self.sliding_window(),
            other => Err(refusal(
                "layer_types",
                format!("{other:?} is not implemented"),
            )),
        };
        (0..count).map(window).collect()
    }
}

pub(crate) fn layer_type(slides: bool) -> &'static str {
    if slides {
        "sliding_attention"
    } else {
        "full_attention"
    }
}

pub(crate) fn refusal(key: &str, cause: impl std::fmt::Display) -> Error {
    Error::Unsupported(format!(
        "{key} in config.json: {cause}; correct the file or use another model"
    ))
}
