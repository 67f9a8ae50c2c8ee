//! Reads a model from a GGUF file, or from the several that it is split into.

mod blocks;
mod config;
mod files;
mod header;
mod names;

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use memmap2::{Mmap, MmapOptions};
use safetensors::Dtype;
use serde_json::{Map, Value};

use super::checkpoint::{FloatTensor, Shard, StoredTensor};
use crate::families::{self, Mtp};
use crate::{Error, Program};
pub(super) use blocks::BlockTensor;
use blocks::BlockType;
pub(super) use files::find_gguf;
pub use files::{gguf_parts, is_gguf};
use header::{Header, MAX_TENSORS, TensorInfo};

/// The names of the types that are not read, by their ids.
const OTHER_TYPES: [(u32, &str); 20] = [
    (9, "Q8_1"),
    (10, "Q2_K"),
    (11, "Q3_K"),
    (15, "Q8_K"),
    (16, "IQ2_XXS"),
    (17, "IQ2_XS"),
    (18, "IQ3_XXS"),
    (19, "IQ1_S"),
    (21, "IQ3_S"),
    (22, "IQ2_S"),
    (24, "I8"),
    (25, "I16"),
    (26, "I32"),
    (27, "I64"),
    (28, "F64"),
    (29, "IQ1_M"),
    (34, "TQ1_0"),
    (35, "TQ2_0"),
    (40, "NVFP4"),
    (41, "Q1_0"),
];

#[derive(Debug)]
pub(in crate::model) struct Gguf {
    /// The first file.
    path: PathBuf,
    pub metadata: Map<String, Value>,
    entries: HashMap<String, Entry>,
}

#[derive(Debug)]
struct Entry {
    file: Arc<Shard>,
    kind: TensorType,
    shape: Vec<usize>,
    offset: u64,
    len: usize,
}

#[derive(Debug, Clone, Copy)]
enum TensorType {
    Float(Dtype),
    Blocks(BlockType),
}

/// The error for weights of a type that is not read.
pub fn refuse_gguf_type(name: &str) -> Error {
    Error::Unsupported(format!(
        "GGUF's type {name} is not implemented; use a file in Q4_K_M, Q5_K_M, Q6_K, Q8_0, IQ4_XS, Q4_0, MXFP4, F16 or BF16"
    ))
}

impl TensorType {
    fn of(id: u32) -> Result<Self, Error> {
        Ok(match id {
            0 => Self::Float(Dtype::F32),
            1 => Self::Float(Dtype::F16),
            30 => Self::Float(Dtype::BF16),
            2 => Self::Blocks(BlockType::Q4_0),
            3 => Self::Blocks(BlockType::Q4_1),
            6 => Self::Blocks(BlockType::Q5_0),
            7 => Self::Blocks(BlockType::Q5_1),
            8 => Self::Blocks(BlockType::Q8_0),
            12 => Self::Blocks(BlockType::Q4_K),
            13 => Self::Blocks(BlockType::Q5_K),
            14 => Self::Blocks(BlockType::Q6_K),
            20 => Self::Blocks(BlockType::IQ4_NL),
            23 => Self::Blocks(BlockType::IQ4_XS),
            39 => Self::Blocks(BlockType::MXFP4),
            _ => {
                let known = OTHER_TYPES.iter().find(|(other, _)| *other == id);
                return Err(refuse_gguf_type(
                    &known.map_or(format!("number {id}"), |(_, name)| name.to_string()),
                ));
            }
        })
    }

    /// The bytes of a tensor of this shape, if its rows are whole blocks.
    fn bytes(self, shape: &[usize]) -> Option<usize> {
        let (block_cols, block_bytes) = match self {
            Self::Float(dtype) => (1, dtype.bitsize() / 8),
            Self::Blocks(kind) => kind.size(),
        };
        let (cols, leading) = shape
            .split_last()
            .filter(|(cols, _)| cols.is_multiple_of(block_cols))?;
        let row_bytes = (cols / block_cols).checked_mul(block_bytes)?;
        leading
            .iter()
            .try_fold(row_bytes, |bytes, size| bytes.checked_mul(*size))
    }
}

impl Entry {
    fn new(file: &Arc<Shard>, file_bytes: u64, info: &TensorInfo) -> Result<Self, Error> {
        let TensorInfo {
            name,
            shape,
            offset,
            ..
        } = info;
        let kind = TensorType::of(info.type_id)?;
        let damaged = |cause| Error::file(&file.path, cause);
        let len = kind.bytes(shape).filter(|len| *len > 0);
        let len = len.ok_or_else(|| {
            damaged(format!(
                "its tensor {name:?} has the impossible shape {shape:?}"
            ))
        })?;
        let end = offset.saturating_add(len as u64);
        if end > file_bytes {
            return Err(damaged(format!(
                "it is truncated or damaged, as it has {file_bytes} bytes and its tensor {name:?} ends at {end}"
            )));
        }
        Ok(Self {
            file: file.clone(),
            kind,
            shape: shape.clone(),
            offset: *offset,
            len,
        })
    }

    fn map(&self) -> Result<Mmap, Error> {
        self.file
            .map(MmapOptions::new().offset(self.offset).len(self.len))
    }
}

impl Gguf {
    /// `path` may be any part of a split file.
    pub fn open(path: &Path) -> Result<Self, Error> {
        let name = path.file_name().and_then(|name| name.to_str());
        let parts = name
            .and_then(gguf_parts)
            .map_or(vec![path.to_owned()], |names| {
                names.iter().map(|name| path.with_file_name(name)).collect()
            });
        let mut gguf = Self {
            path: parts[0].clone(),
            metadata: Map::new(),
            entries: HashMap::new(),
        };
        for (index, part) in parts.iter().enumerate() {
            let file = Shard::open(part.clone())?;
            let bytes = file.map(&MmapOptions::new())?;
            let damaged = |cause: String| Error::file(part, cause);
            let Header { metadata, tensors } = Header::parse(&bytes).map_err(damaged)?;
            let number = |key| metadata.get(key).and_then(Value::as_u64).unwrap_or(0);
            let count = number("split.count").max(1);
            if [number("split.no"), count] != [index as u64, parts.len() as u64] {
                return Err(damaged(format!(
                    "it is part {} of {count}, which its name does not say; the parts must be named as in NAME-00001-of-{count:05}.gguf",
                    number("split.no").saturating_add(1)
                )));
            }
            if index == 0 {
                // An unknown architecture comes before an unknown type, as another quantisation would not help.
                config::architecture(&metadata)?;
                gguf.metadata = metadata;
            }
            gguf.add_tensors(&file, bytes.len() as u64, tensors)?;
        }
        Ok(gguf)
    }

    fn add_tensors(
        &mut self,
        file: &Arc<Shard>,
        file_bytes: u64,
        mut tensors: Vec<TensorInfo>,
    ) -> Result<(), Error> {
        let damaged = |cause: String| Err(Error::file(&file.path, cause));
        if (self.entries.len() + tensors.len()) as u64 > MAX_TENSORS {
            return damaged(format!(
                "the parts have more tensors than the limit of {MAX_TENSORS}"
            ));
        }
        // With overlapping tensors, a small file could describe a huge model.
        tensors.sort_by_key(|info| info.offset);
        let mut end = 0;
        for info in tensors {
            let entry = Entry::new(file, file_bytes, &info)?;
            if entry.offset < end || self.has(&info.name) {
                return damaged(format!(
                    "its tensor {:?} overlaps or repeats another",
                    info.name
                ));
            }
            end = entry.offset + entry.len as u64;
            self.entries.insert(info.name, entry);
        }
        Ok(())
    }

    /// The model's forward pass, with this file's names for its tensors.
    pub fn program(&self, mtp: Mtp) -> Result<Program, Error> {
        let mut program =
            families::program_with(self.config()?, mtp).map_err(|error| match error {
                Error::Unsupported(cause) => Error::Unsupported(config::with_gguf_key(&cause)),
                other => other,
            })?;
        self.rename_tensors(&mut program)?;
        Ok(program)
    }

    fn has(&self, name: &str) -> bool {
        self.entries.contains_key(name)
    }

    fn entry(&self, name: &str) -> Result<&Entry, Error> {
        let missing = || {
            Error::file(
                &self.path,
                format!("its metadata calls for the tensor {name}, which it lacks"),
            )
        };
        self.entries.get(name).ok_or_else(missing)
    }

    /// Maps a tensor that must have this shape.
    pub fn tensor(&self, name: &str, shape: &[usize]) -> Result<StoredTensor, Error> {
        let entry = self.entry(name)?;
        // Converters drop some dimensions of size 1.
        let longer_than_one =
            |shape: &[usize]| Vec::from_iter(shape.iter().copied().filter(|size| *size != 1));
        if longer_than_one(&entry.shape) != longer_than_one(shape)
            || entry.shape.last() != shape.last()
        {
            let cause = format!(
                "{name} has the shape {:?} but its metadata calls for {shape:?}",
                entry.shape
            );
            return Err(Error::file(&entry.file.path, cause));
        }
        let bytes = entry.map()?;
        Ok(match entry.kind {
            TensorType::Float(dtype) => StoredTensor::Float(FloatTensor { dtype, bytes }),
            TensorType::Blocks(kind) => StoredTensor::Blocks(BlockTensor {
                kind,
                bytes,
                cols: shape[shape.len() - 1],
                exponents: None,
            }),
        })
    }
}
