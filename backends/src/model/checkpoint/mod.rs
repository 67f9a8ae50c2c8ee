//! Reads tensors from a folder of safetensors files, sharded or not.

mod files;
mod integer;
mod layouts;
mod quantization;
mod spellings;
mod tensor;
#[cfg(feature = "vision")]
mod tower;

use std::collections::HashMap;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use memmap2::{Mmap, MmapOptions};
use safetensors::{Dtype, SafeTensors};

use crate::Error;
pub use files::{SHARD_INDEX, shards_like, weight_files};
pub(crate) use quantization::{Quantization, refuse_format};
pub(super) use tensor::{FloatTensor, StoredTensor};
#[cfg(feature = "vision")]
pub(crate) use tower::TowerFiles;

#[derive(Debug)]
pub(in crate::model) struct Checkpoint {
    folder: PathBuf,
    entries: HashMap<String, Entry>,
    quantization: Quantization,
}

#[derive(Debug, Clone)]
struct Entry {
    shard: Arc<Shard>,
    dtype: Dtype,
    shape: Vec<usize>,
    offset: usize,
    len: usize,
}

#[derive(Debug)]
pub(super) struct Shard {
    pub path: PathBuf,
    file: File,
}

impl Checkpoint {
    pub fn open(folder: &Path, quantization: Quantization) -> Result<Self, Error> {
        let mut entries = HashMap::new();
        for name in weight_files(folder)? {
            entries.extend(read_header(folder.join(name))?);
        }
        Ok(Self {
            folder: folder.to_owned(),
            entries,
            quantization,
        })
    }

    pub fn has(&self, name: &str) -> bool {
        self.entries.contains_key(name)
    }

    /// The size of a tensor's last dimension, if it is there.
    pub fn last_extent(&self, name: &str) -> Option<usize> {
        self.entries.get(name)?.shape.last().copied()
    }

    /// Like [`tensor`](Self::tensor), with what only drafters have: a table of integers, and codebooks that are saved under either of two names.
    pub fn drafter_tensor(&self, name: &str, shape: &[usize]) -> Result<StoredTensor, Error> {
        let as_module = format!("{name}.weight");
        match name {
            "d2t" => self
                .floats(name, shape, &[Dtype::I64])
                .map(StoredTensor::Float),
            _ if self.has(&as_module) => self.tensor(&as_module, shape),
            _ => self.tensor(name, shape),
        }
    }

    /// Whether both tensors are there, and are not stored as the same bytes.
    pub fn differ(&self, name: &str, other: &str) -> Result<bool, Error> {
        Ok(self.has(name)
            && self.has(other)
            && self.entries[name].map()?[..] != self.entries[other].map()?[..])
    }

    fn entry(&self, name: &str) -> Result<&Entry, Error> {
        self.entries.get(name).ok_or_else(|| {
            let cause = format!("config.json calls for the tensor {name}, which no file holds");
            Error::file(&self.folder, cause)
        })
    }

    /// A tensor that must have this shape and one of these types.
    fn checked_entry(
        &self,
        name: &str,
        shape: &[usize],
        dtypes: &[Dtype],
    ) -> Result<&Entry, Error> {
        let entry = self.entry(name)?;
        if !dtypes.contains(&entry.dtype) {
            return Err(refuse_format(&format!("{} ({name})", entry.dtype)));
        }
        if entry.shape != shape {
            let cause = format!(
                "{name} has the shape {:?} but config.json calls for {shape:?}",
                entry.shape
            );
            return Err(Error::file(&entry.shard.path, cause));
        }
        Ok(entry)
    }

    fn floats(&self, name: &str, shape: &[usize], dtypes: &[Dtype]) -> Result<FloatTensor, Error> {
        let entry = self.checked_entry(name, shape, dtypes)?;
        Ok(FloatTensor {
            dtype: entry.dtype,
            bytes: entry.map()?,
        })
    }
}

impl Entry {
    fn map(&self) -> Result<Mmap, Error> {
        self.shard
            .map(MmapOptions::new().offset(self.offset as u64).len(self.len))
    }
}

impl Shard {
    pub fn open(path: PathBuf) -> Result<Arc<Self>, Error> {
        let file = File::open(&path).map_err(|cause| Error::file(&path, cause))?;
        Ok(Arc::new(Self { path, file }))
    }

    pub fn map(&self, range: &MmapOptions) -> Result<Mmap, Error> {
        // SAFETY: the mapping is read-only and lasts only while the model loads. As with any
        // mapped file, this relies on no other process shortening it meanwhile.
        unsafe { range.map(&self.file) }.map_err(|cause| Error::file(&self.path, cause))
    }
}

fn read_header(path: PathBuf) -> Result<Vec<(String, Entry)>, Error> {
    let shard = Shard::open(path)?;
    let (header_len, metadata) = SafeTensors::read_metadata(&shard.map(&MmapOptions::new())?)
        .map_err(|cause| {
            let cause = format!("it is truncated or not a safetensors file ({cause})");
            Error::file(&shard.path, cause)
        })?;
    let entries = metadata.tensors().into_iter().map(|(name, info)| {
        let (start, end) = info.data_offsets;
        let entry = Entry {
            shard: shard.clone(),
            dtype: info.dtype,
            shape: info.shape.clone(),
            offset: size_of::<u64>() + header_len + start,
            len: end - start,
        };
        (text_name(name), entry)
    });
    Ok(entries.collect())
}

/// A tensor's name as it would be in a checkpoint of the text model alone.
fn text_name(name: String) -> String {
    let inner = name
        .strip_prefix("model.language_model.")
        .or(name.strip_prefix("model.text_model."));
    match (inner, name.strip_prefix("language_model.")) {
        (Some(rest), _) => format!("model.{rest}"),
        (_, Some(rest)) => rest.to_owned(),
        _ => name,
    }
}
