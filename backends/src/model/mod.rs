//! A model apart from any device: its forward pass and where its weights come from.

mod checkpoint;
pub(crate) mod codec;
mod coding;
mod identity;
mod kv;
mod mlx;
mod ops;
mod policy;
mod program;
mod rope;
mod stored;
mod tensors;
mod weights;

use std::path::Path;

use serde::de::DeserializeOwned;

use crate::{Error, families};
use checkpoint::Checkpoint;
pub use checkpoint::{SHARD_INDEX, weight_files};
pub use coding::Weights;
pub(crate) use coding::{Coding, unpack_scale};
pub(crate) use identity::WeightsDigest;
pub(crate) use kv::{KeyOrder, KvSite};
pub use kv::{KvLayout, PAGE_TOKENS};
pub(crate) use mlx::check_quantisation;
pub use mlx::refuse_format;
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
        let mut files = std::fs::read_dir(folder)
            .into_iter()
            .flatten()
            .flatten()
            .map(|entry| entry.path());
        if files.any(|file| file.extension().is_some_and(|kind| kind == "gguf"))
            && !weight_files(folder)?
                .iter()
                .any(|file| folder.join(file).exists())
        {
            return Err(refuse_format("GGUF"));
        }
        let mut program = families::read_program(folder)?;
        let checkpoint = Checkpoint::open(folder)?;
        program.find_stacked_experts(|name| checkpoint.has(name));
        for (name, shape) in program.tensors() {
            checkpoint.check(name, &shape)?;
        }
        for matrix in &mut program.matrices {
            // Tensors that share a matrix all fit its widest codes and its shortest groups.
            let codings = matrix
                .parts
                .iter()
                .flat_map(|part| &part.names)
                .map(|name| checkpoint.coding(name, matrix.cols));
            matrix.coding = codings.collect::<Option<Vec<_>>>().map(|codings| Coding {
                bits: codings.iter().fold(0, |bits, coding| coding.bits.max(bits)),
                group: codings
                    .iter()
                    .fold(coding::GROUPS[0], |group, coding| coding.group.min(group)),
            });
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
