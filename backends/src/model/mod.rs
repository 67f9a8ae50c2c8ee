//! A model apart from any device: its forward pass and where its weights come from.

mod checkpoint;
mod identity;
mod kv;
mod program;
mod weights;

use std::path::Path;

use serde::de::DeserializeOwned;

use crate::{Error, families};
use checkpoint::Checkpoint;
pub(crate) use checkpoint::Quantization;
pub use checkpoint::{SHARD_INDEX, refuse_format, shards_like, weight_files};
pub(crate) use identity::WeightsDigest;
pub use kv::{AttentionWindow, KvDtype, KvLayout, KvWindow, PAGE_TOKENS};
pub(crate) use kv::{KeyOrder, KvSite, quant as kv_quant};
pub(crate) use program::*;
#[cfg(feature = "cuda")]
pub(crate) use weights::RandomInit;
use weights::Source;
pub use weights::Weights;
pub(crate) use weights::{
    AffineQuant, FP8_BLOCK_COLS, Fp8Scales, Levels, Matrix, MatrixPart, NONLINEAR_CODES, Pairing,
    ROW_MULTIPLE, ScalePrecision, VectorPart, WeightFormat, from_e4m3, pack_scale, padded,
    unpack_scale,
};

const LM_HEAD: &str = "lm_head.weight";

/// A model whose configuration and files have been checked, ready to load onto a device.
#[derive(Debug)]
pub struct Model {
    pub(crate) program: Program,
    source: Source,
    /// The checkpoint has a head of its own, though the config ties it to the embeddings.
    has_undeclared_head: bool,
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
        let config = families::read_config(folder)?;
        let mut program = families::program(config.clone())?;
        let checkpoint = Checkpoint::open(folder, families::quantization(&config)?)?;
        // As in transformers, a head that differs from the embeddings is used even if the config ties the two.
        let has_undeclared_head = program.tensors().all(|(name, _)| name != LM_HEAD)
            && checkpoint.differ(LM_HEAD, "model.embed_tokens.weight")?;
        if has_undeclared_head {
            program = families::program(
                config.with_overrides(serde_json::json!({ "tie_word_embeddings": false })),
            )?;
        }
        program.find_stacked_experts(|name| checkpoint.has(name));
        for part in program.vectors.iter().flatten() {
            checkpoint.tensor(&part.name, &[part.len])?;
        }
        for matrix in &mut program.matrices {
            let mut formats = Vec::new();
            for part in &matrix.parts {
                for name in &part.names {
                    formats.push(
                        checkpoint
                            .tensor(name, &part.tensor_shape(matrix.cols))?
                            .format(),
                    );
                }
            }
            matrix.format = WeightFormat::common(formats);
        }
        program.widen_fp8_tables();
        Ok(Self {
            program,
            source: Source::Checkpoint(checkpoint),
            has_undeclared_head,
        })
    }

    /// Reads `config.json` alone, and uses random weights that are the same on every run.
    pub fn with_random_weights(folder: &Path) -> Result<Self, Error> {
        families::program(families::read_config(folder)?).map(Self::random)
    }

    /// Token ids are below this.
    pub fn vocab_size(&self) -> usize {
        self.program.vocab_size
    }

    /// The longest history that the model was trained for.
    pub fn max_context(&self) -> usize {
        self.program.max_context
    }

    /// The memory of one token's KV, while the token is inside every sliding window.
    pub fn kv_bytes_per_token(&self) -> u64 {
        self.program.kv_bytes_per_token()
    }

    /// Stores KV as `dtype`, and gives sliding layers `window` in place of their own.
    pub fn set_kv_policy(&mut self, dtype: KvDtype, window: Option<KvWindow>) -> Result<(), Error> {
        self.program.set_kv_policy(dtype, window)
    }

    /// Has loading quantise each matrix that has more bits than `weights`, unless its rows hold no whole groups.
    pub fn quantize_weights(&mut self, weights: Weights) {
        self.program.quantize_weights(weights);
    }

    pub(crate) fn random(program: Program) -> Self {
        Self {
            program,
            source: Source::Random,
            has_undeclared_head: false,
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
