//! Reads tensors from a folder of safetensors files, sharded or not.

use std::collections::{BTreeSet, HashMap};
use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use memmap2::{Mmap, MmapOptions};
use safetensors::{Dtype, SafeTensors};

use super::read_json;
use crate::Error;

#[derive(Debug)]
pub(super) struct Checkpoint {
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

/// One tensor, mapped for as long as this lives so that loading never holds the whole file.
pub(super) struct Stored {
    dtype: Dtype,
    bytes: Mmap,
}

#[derive(serde::Deserialize)]
struct Index {
    weight_map: HashMap<String, String>,
}

/// The file that lists the shards of a sharded checkpoint.
pub const SHARD_INDEX: &str = "model.safetensors.index.json";

/// The names of the safetensors files that `folder` should hold.
pub fn weight_files(folder: &Path) -> Result<BTreeSet<String>, Error> {
    let (index, single) = (folder.join(SHARD_INDEX), "model.safetensors");
    if !index.exists() || folder.join(single).exists() {
        return Ok(BTreeSet::from([single.to_owned()]));
    }
    let files: BTreeSet<_> = read_json::<Index>(&index)?
        .weight_map
        .into_values()
        .collect();
    match files
        .iter()
        .find(|name| Path::new(name).file_name() != Some(name.as_ref()))
    {
        Some(name) => Err(Error::file(&index, format!("{name:?} is not a file name"))),
        None => Ok(files),
    }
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

    /// Checks that the tensor is there, with this shape and a type that can be read.
    pub fn check(&self, name: &str, shape: &[usize]) -> Result<(), Error> {
        let Some(entry) = self.entries.get(name) else {
            let cause = format!("config.json calls for the tensor {name}, which no file holds");
            return Err(Error::file(&self.folder, cause));
        };
        if !matches!(entry.dtype, Dtype::BF16 | Dtype::F16 | Dtype::F32) {
            return Err(Error::Unsupported(format!(
                "{name} is stored as {}; use a checkpoint in bf16, f16 or f32",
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
    pub fn tensor(&self, name: &str) -> Result<Stored, Error> {
        let entry = &self.entries[name];
        let mut range = MmapOptions::new();
        range.offset(entry.offset as u64).len(entry.len);
        Ok(Stored {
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

impl Stored {
    /// Fills `out` with the values from index `start` on.
    pub fn read<T>(&self, start: usize, out: &mut [T], convert: impl Fn(f32) -> T) {
        fn fill<T, const N: usize>(bytes: &[u8], out: &mut [T], decode: impl Fn([u8; N]) -> T) {
            for (value, stored) in out.iter_mut().zip(bytes.as_chunks().0) {
                *value = decode(*stored);
            }
        }
        let bytes = &self.bytes[start * (self.dtype.bitsize() / 8)..];
        match self.dtype {
            Dtype::BF16 => fill(bytes, out, |b| convert(half::bf16::from_le_bytes(b).into())),
            Dtype::F16 => fill(bytes, out, |b| convert(half::f16::from_le_bytes(b).into())),
            Dtype::F32 => fill(bytes, out, |b| convert(f32::from_le_bytes(b))),
            other => unreachable!("{other} passed the check"),
        }
    }
}
