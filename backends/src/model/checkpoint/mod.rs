//! Reads tensors from a folder of safetensors files, sharded or not.

mod files;
mod mlx;
mod tensor;

use std::collections::HashMap;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use memmap2::{Mmap, MmapOptions};
use safetensors::{Dtype, SafeTensors};

use super::AffineQuant;
use crate::Error;
pub use files::{SHARD_INDEX, shards_like, weight_files};
pub(crate) use mlx::check_quantization;
pub use mlx::refuse_format;
pub(super) use tensor::StoredTensor;
use tensor::{FloatTensor, Quantized};

const FLOATS: [Dtype; 3] = [Dtype::BF16, Dtype::F16, Dtype::F32];

#[derive(Debug)]
pub(in crate::model) struct Checkpoint {
    folder: PathBuf,
    entries: HashMap<String, Entry>,
}

#[derive(Debug)]
struct Entry {
    shard: Arc<Shard>,
    dtype: Dtype,
    shape: Vec<usize>,
    offset: usize,
    len: usize,
}

#[derive(Debug)]
struct Shard {
    path: PathBuf,
    file: File,
}

impl Checkpoint {
    pub fn open(folder: &Path) -> Result<Self, Error> {
        let mut entries = HashMap::new();
        for name in weight_files(folder)? {
            entries.extend(read_header(folder.join(name))?);
        }
        Ok(Self {
            folder: folder.to_owned(),
            entries,
        })
    }

    pub fn has(&self, name: &str) -> bool {
        self.entries.contains_key(name)
    }

    /// Whether both tensors are there, and are not stored as the same bytes.
    pub fn differ(&self, name: &str, other: &str) -> Result<bool, Error> {
        Ok(self.has(name)
            && self.has(other)
            && self.map(name)?.bytes[..] != self.map(other)?.bytes[..])
    }

    /// The names of a quantised tensor's scales and biases.
    fn companions(&self, name: &str) -> Option<[String; 2]> {
        let module = name
            .strip_suffix("weight")
            .filter(|_| self.entries[name].dtype == Dtype::U32)?;
        Some(["scales", "biases"].map(|kind| format!("{module}{kind}")))
    }

    /// The quantisation of a tensor that exists and has `cols` columns, or `None` if it holds floats.
    pub fn quant(&self, name: &str, cols: usize) -> Option<AffineQuant> {
        let last = |name: &str| self.entries.get(name)?.shape.last().copied();
        Some(AffineQuant {
            bits: last(name)?.checked_mul(32)? / cols,
            group_size: cols.checked_div(last(&self.companions(name)?[0])?)?,
        })
    }

    /// Checks that the tensor is there, with this shape and a type that can be read.
    pub fn check(&self, name: &str, shape: &[usize]) -> Result<(), Error> {
        let (&cols, rows) = shape.split_last().expect("no tensor is a scalar");
        let Some(quant) = self.has(name).then(|| self.quant(name, cols)).flatten() else {
            return self.check_entry(name, shape, &FLOATS);
        };
        let AffineQuant {
            bits,
            group_size: group,
        } = quant;
        if ![4, 8].contains(&bits) || ![32, 64, 128].contains(&group) || !cols.is_multiple_of(group)
        {
            return Err(refuse_format(&format!("{bits}-bit, group {group} MLX")));
        }
        self.check_entry(name, &[rows, &[quant.words(cols)]].concat(), &[Dtype::U32])?;
        let mut companions = self.companions(name).into_iter().flatten();
        companions.try_for_each(|name| {
            self.check_entry(&name, &[rows, &[cols / group]].concat(), &FLOATS)
        })
    }

    fn check_entry(&self, name: &str, shape: &[usize], dtypes: &[Dtype]) -> Result<(), Error> {
        let Some(entry) = self.entries.get(name) else {
            let cause = format!("config.json calls for the tensor {name}, which no file holds");
            return Err(Error::file(&self.folder, cause));
        };
        if !dtypes.contains(&entry.dtype) {
            return Err(Error::Unsupported(format!(
                "{name} is stored as {}; use a checkpoint in bf16, f16 or f32, or an MLX one of 4 or 8 bits",
                entry.dtype
            )));
        }
        if entry.shape != shape {
            let cause = format!(
                "{name} has the shape {:?} but config.json calls for {shape:?}",
                entry.shape
            );
            return Err(Error::file(&entry.shard.path, cause));
        }
        Ok(())
    }

    /// Maps a tensor that has passed [`Self::check`].
    pub fn tensor(&self, name: &str, cols: usize) -> Result<StoredTensor, Error> {
        Ok(match self.quant(name, cols).zip(self.companions(name)) {
            Some((quant, [scales, biases])) => StoredTensor::Quantized(Quantized {
                quant,
                codes: self.map(name)?.bytes,
                scales: self.map(&scales)?,
                biases: self.map(&biases)?,
            }),
            None => StoredTensor::Float(self.map(name)?),
        })
    }

    fn map(&self, name: &str) -> Result<FloatTensor, Error> {
        let entry = &self.entries[name];
        let mut range = MmapOptions::new();
        range.offset(entry.offset as u64).len(entry.len);
        Ok(FloatTensor {
            dtype: entry.dtype,
            bytes: entry.shard.map(&range)?,
        })
    }
}

impl Shard {
    fn map(&self, range: &MmapOptions) -> Result<Mmap, Error> {
        // SAFETY: the mapping is read-only and lasts only while the model loads. As with any
        // mapped file, this relies on no other process shortening it meanwhile.
        unsafe { range.map(&self.file) }.map_err(|cause| Error::file(&self.path, cause))
    }
}

fn read_header(path: PathBuf) -> Result<Vec<(String, Entry)>, Error> {
    let file = File::open(&path).map_err(|cause| Error::file(&path, cause))?;
    let shard = Arc::new(Shard { path, file });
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
    match (
        name.strip_prefix("model.language_model."),
        name.strip_prefix("language_model."),
    ) {
        (Some(rest), _) => format!("model.{rest}"),
        (_, Some(rest)) => rest.to_owned(),
        _ => name,
    }
}
