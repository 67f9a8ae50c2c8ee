//! Reads values from a `config.json`, in each of the spellings that transformers has written.

use std::f32::consts::TAU;
use std::fmt::Debug;

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::Error;
use crate::model::Rope;

/// Far above any real model, and low enough that no product of sizes overflows.
const MAX_SIZE: usize = 1 << 24;

pub(crate) struct Config(Map<String, Value>);

impl Config {
    pub fn new(values: Map<String, Value>) -> Self {
        Self(values)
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

    /// A number above zero.
    pub fn positive(&self, key: &str, default: Option<f64>) -> Result<f64, Error> {
        match self.get(key)?.or(default) {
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

    /// The rope of `rope_parameters`, or of the older `rope_theta` with `rope_scaling`.
    pub fn rope(&self, head_dim: usize) -> Result<Rope, Error> {
        let nested = self.get("rope_scaling")?.or(self.get("rope_parameters")?);
        let nested = Self(nested.unwrap_or_default());
        self.expect("partial_rotary_factor", 1.0)?;
        nested.expect("partial_rotary_factor", 1.0)?;
        let outer_theta = self.positive("rope_theta", Some(10_000.0))?;
        let mut rope = Rope::new(head_dim, nested.positive("rope_theta", Some(outer_theta))?);

        let kind: Option<String> = nested.get("rope_type")?.or(nested.get("type")?);
        let number = |key| nested.positive(key, None).map(|value| value as f32);
        match kind.as_deref().unwrap_or("default") {
            "default" => {}
            "linear" => {
                let factor = number("factor")?;
                rope.frequencies.iter_mut().for_each(|f| *f /= factor);
            }
            "llama3" => {
                let (factor, context) = (
                    number("factor")?,
                    number("original_max_position_embeddings")?,
                );
                let (low, high) = (number("low_freq_factor")?, number("high_freq_factor")?);
                if high < low {
                    return Err(refusal("high_freq_factor", "it is below low_freq_factor"));
                }
                // Pairs that turn often within the original context keep their speed, pairs that
                // turn seldom slow down by the factor, and those between are blended.
                for frequency in &mut rope.frequencies {
                    let turns = context * *frequency / TAU;
                    let kept = ((turns - low) / (high - low)).clamp(0.0, 1.0);
                    *frequency *= kept + (1.0 - kept) / factor;
                }
            }
            other => {
                let cause =
                    format!("{other:?} is not implemented, only default, linear and llama3");
                return Err(refusal("rope_type", cause));
            }
        }
        Ok(rope)
    }
}

pub(super) fn refusal(key: &str, cause: impl std::fmt::Display) -> Error {
    Error::Unsupported(format!(
        "{key} in config.json: {cause}; correct the file or use another model"
    ))
}
