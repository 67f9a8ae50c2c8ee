//! A model apart from any device: its forward pass and where its weights come from.

mod checkpoint;
mod drafter;
mod gguf;
mod identity;
mod kv;
mod program;
mod weights;

use std::path::Path;

use serde::de::DeserializeOwned;

use crate::Error;
use crate::families::{self, Mtp};
use checkpoint::Checkpoint;
#[cfg(feature = "vision")]
pub(crate) use checkpoint::TowerFiles;
pub(crate) use checkpoint::{Quantization, refuse_format};
pub use checkpoint::{SHARD_INDEX, shards_like, weight_files};
pub(crate) use drafter::DRAFTER_PREFIX;
pub use drafter::DrafterConfig;
use gguf::{Gguf, find_gguf};
pub use gguf::{gguf_parts, is_gguf, refuse_gguf_type};
pub(crate) use identity::WeightsDigest;
#[cfg(any(feature = "cuda", feature = "wgpu"))]
pub(crate) use kv::RING_ROWS;
pub use kv::{AttentionWindow, KvDtype, KvLayout, KvWindow, MAX_STATE_LAG, PAGE_TOKENS};
pub(crate) use kv::{HISTORY_ROWS, KeyOrder, KvSite, StateSite, quant as kv_quant};
pub(crate) use program::*;
#[cfg(feature = "cuda")]
pub(crate) use weights::RandomInit;
pub use weights::Weights;
#[cfg(feature = "cuda")]
pub(crate) use weights::unpack_scale;
pub(crate) use weights::{
    AffineQuant, Columns, FP8_BLOCK_COLS, Fp8Scales, HalfRows, Levels, Matrix, MatrixPart, Pairing,
    ROW_MULTIPLE, ScalePrecision, VectorPart, WeightFormat, from_e4m3, pack_scale, padded,
};
use weights::{Source, WeightFiles};

const LM_HEAD: &str = "lm_head.weight";

/// A model whose configuration and files have been checked, ready to load onto a device.
#[derive(Debug)]
pub struct Model {
    pub(crate) program: Program,
    source: Source,
    /// The checkpoint has a head of its own, though the config ties it to the embeddings.
    has_undeclared_head: bool,
    /// If it drafts with a layer of its own, the program without that, whose tensors identify the model.
    without_mtp: Option<Program>,
}

impl Model {
    /// Reads the header of a GGUF file, or `config.json` and the headers of the safetensors files in a folder.
    pub fn open(path: &Path) -> Result<Self, Error> {
        Self::open_files(path, Mtp::Unused)
    }

    fn open_files(path: &Path, mtp: Mtp) -> Result<Self, Error> {
        match find_gguf(path)? {
            Some(file) => Self::open_gguf(&file, mtp),
            None => Self::open_safetensors(path, mtp),
        }
    }

    fn open_gguf(path: &Path, mtp: Mtp) -> Result<Self, Error> {
        let gguf = Gguf::open(path)?;
        if mtp == Mtp::Drafts && !gguf.has_mtp_layer() {
            return Err(families::lacks_mtp());
        }
        let mut program = gguf.program(mtp)?;
        let files = WeightFiles::Gguf(gguf);
        let formats = take_formats(&mut program, &files, 0)?;
        program.split_mixed_projections(&formats);
        program.widen_float_tables();
        Ok(Self::new(program, Source::Files(files)))
    }

    fn open_safetensors(folder: &Path, mtp: Mtp) -> Result<Self, Error> {
        let config = families::read_config(folder)?;
        let mut program = families::program_with(config.clone(), mtp)?;
        let checkpoint = Checkpoint::open(folder, families::quantization(&config)?)?;
        if mtp == Mtp::Drafts && !checkpoint.has("mtp.norm.weight") {
            return Err(families::lacks_mtp());
        }
        // As in transformers, a head that differs from the embeddings is used even if the config ties the two.
        let has_undeclared_head = program.tensors().all(|(name, _)| name != LM_HEAD)
            && checkpoint.differ(LM_HEAD, "model.embed_tokens.weight")?;
        if has_undeclared_head {
            program = families::program_with(
                config.with_overrides(serde_json::json!({ "tie_word_embeddings": false })),
                mtp,
            )?;
        }
        program.find_stacked_experts(|name| checkpoint.has(name));
        program.follow_mlx_conversion(|name| checkpoint.last_extent(name));
        let files = WeightFiles::Safetensors(checkpoint);
        take_formats(&mut program, &files, 0)?;
        program.widen_float_tables();
        Ok(Self {
            has_undeclared_head,
            ..Self::new(program, Source::Files(files))
        })
    }

    /// Reads `config.json` alone, or a GGUF file's header, and uses random weights that are the same on every run.
    pub fn with_random_weights(path: &Path) -> Result<Self, Error> {
        Self::open_shape(path, Mtp::Unused)
    }

    fn open_shape(path: &Path, mtp: Mtp) -> Result<Self, Error> {
        if !path.join("config.json").exists()
            && let Some(file) = find_gguf(path)?
        {
            return Ok(Self::random(Self::open_gguf(&file, mtp)?.program));
        }
        families::program_with(families::read_config(path)?, mtp).map(Self::random)
    }

    /// Opens the model again from its `path`, with its own layer for multi-token prediction as its drafter. Nothing else may have been set.
    pub fn with_mtp(self, path: &Path) -> Result<Self, Error> {
        let drafting = match self.source {
            Source::Files(_) => Self::open_files(path, Mtp::Drafts),
            Source::Random => Self::open_shape(path, Mtp::Drafts),
        };
        Ok(Self {
            without_mtp: Some(self.program),
            ..drafting?
        })
    }

    /// The metadata of the model's GGUF file, which has its tokenizer. It is given out once, as it is large.
    pub fn take_gguf_metadata(&mut self) -> Option<serde_json::Map<String, serde_json::Value>> {
        match &mut self.source {
            Source::Files(WeightFiles::Gguf(gguf)) => Some(std::mem::take(&mut gguf.metadata)),
            _ => None,
        }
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

    /// The smallest KV budget with which a session can compute anything.
    pub fn least_kv_bytes(&self) -> u64 {
        (self.program.kv.least_pages() * self.program.kv.page_bytes()) as u64
    }

    /// Stores KV as `dtype`, and gives sliding layers `window` in place of their own.
    pub fn set_kv_policy(&mut self, dtype: KvDtype, window: Option<KvWindow>) -> Result<(), Error> {
        self.program.set_kv_policy(dtype, window)
    }

    /// Has loading quantise each matrix that has more bits than `weights`, unless its rows hold no whole groups.
    pub fn quantize_weights(&mut self, weights: Weights) {
        self.program.quantize_weights(weights);
    }

    /// The tensors that are not the text model's, if the weights are in safetensors files.
    #[cfg(feature = "vision")]
    pub(crate) fn tower_files(&self) -> Option<TowerFiles> {
        match &self.source {
            Source::Files(WeightFiles::Safetensors(checkpoint)) => Some(TowerFiles::of(checkpoint)),
            _ => None,
        }
    }

    pub(crate) fn random(program: Program) -> Self {
        Self::new(program, Source::Random)
    }

    fn new(program: Program, source: Source) -> Self {
        Self {
            program,
            source,
            has_undeclared_head: false,
            without_mtp: None,
        }
    }
}

/// Checks that `files` have every tensor, and gives each matrix from `first_matrix` on the format that suits its own. Returns the formats of each one's parts.
fn take_formats(
    program: &mut Program,
    files: &WeightFiles,
    first_matrix: usize,
) -> Result<Vec<Vec<WeightFormat>>, Error> {
    for part in program.vectors.iter().flatten() {
        for name in part.names() {
            files.tensor(name, &part.shape())?;
        }
    }
    let mut all = Vec::new();
    for matrix in &mut program.matrices[first_matrix..] {
        let mut of_parts = Vec::new();
        for part in &matrix.parts {
            let shape = part.tensor_shape(matrix.cols);
            let formats = part
                .names
                .iter()
                .map(|name| Ok(files.tensor(name, &shape)?.format()));
            of_parts.push(WeightFormat::common(
                formats.collect::<Result<Vec<_>, Error>>()?,
            ));
        }
        if matrix.min_bits < 16 {
            matrix.format = WeightFormat::common(of_parts.iter().copied());
        }
        all.push(of_parts);
    }
    Ok(all)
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
