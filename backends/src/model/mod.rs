//! A model apart from any device: its forward pass and where its weights come from.

mod checkpoint;
pub(crate) mod codec;
mod identity;
mod kv;
mod ops;
mod policy;
mod program;
mod rope;
mod tensors;
mod weights;

use std::path::Path;

use serde::de::DeserializeOwned;

use crate::{Error, families};
use checkpoint::Checkpoint;
pub use checkpoint::{SHARD_INDEX, weight_files};
pub(crate) use kv::{KeyOrder, KvSite};
pub use kv::{KvLayout, PAGE_TOKENS};
pub(crate) use ops::*;
pub use policy::{KvDtype, KvWindow, Sight};
pub use program::Program;
pub(crate) use rope::Rope;
pub(crate) use tensors::{Matrix, ROW_MULTIPLE, Rows, Values, padded};
use weights::Source;

/// A model whose configuration and files have been checked, ready to load onto a device.
#[derive(Debug)]
pub struct Model {
    /// The forward pass.
    pub program: Program,
    source: Source,
}

impl Model {
    /// Reads `config.json` and the headers of the safetensors files in `folder`.
    pub fn open(folder: &Path) -> Result<Self, Error> {
        let program = families::read_program(folder)?;
        let checkpoint = Checkpoint::open(folder)?;
        for (name, shape) in program.tensors() {
            checkpoint.check(name, &shape)?;
        }
        Ok(Self {
            program,
            source: Source::Stored(checkpoint),
        })
    }

    /// Reads `config.json` alone, and makes up weights that are the same on every run.
    pub fn with_random_weights(folder: &Path) -> Result<Self, Error> {
        families::read_program(folder).map(Self::random)
    }

    pub(crate) fn random(program: Program) -> Self {
        Self {
            program,
            source: Source::Random,
        }
    }
}

/// Reads one of a model's JSON files.
pub fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T, Error> {
    serde_json::from_str(&read_text(path)?).map_err(|cause| Error::file(path, cause))
}

/// Reads one of a model's text files, without the byte order mark that some editors add.
pub fn read_text(path: &Path) -> Result<String, Error> {
    let text = std::fs::read_to_string(path).map_err(|cause| Error::file(path, cause))?;
    Ok(text.trim_start_matches('\u{feff}').to_owned())
}
