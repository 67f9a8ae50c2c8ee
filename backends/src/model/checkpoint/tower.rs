//! The tensors of a vision tower, which are read long after the text model's.

use safetensors::Dtype;
use twox_hash::XxHash3_128;

use super::Checkpoint;
use super::layouts::FLOATS;
use crate::Error;

/// The digest covers this much of the start of each tensor.
const HASHED_BYTES: usize = 256;

/// It keeps the files open, so a download that replaces them changes nothing.
pub(crate) struct TowerFiles(Checkpoint);

impl TowerFiles {
    pub(in crate::model) fn of(checkpoint: &Checkpoint) -> Self {
        let entries = checkpoint.entries.iter().filter(|(name, _)| {
            ["vision", "connector", "projector"]
                .iter()
                .any(|word| name.contains(word))
        });
        Self(Checkpoint {
            folder: checkpoint.folder.clone(),
            entries: entries
                .map(|(name, entry)| (name.clone(), entry.clone()))
                .collect(),
            quantization: checkpoint.quantization,
        })
    }

    /// The first of `prefixes` that a tensor's name begins with. Checkpoints differ in whether they put `model.` before it.
    pub fn find_prefix(&self, prefixes: &[&str]) -> Option<String> {
        let mut spellings = prefixes
            .iter()
            .flat_map(|prefix| [format!("model.{prefix}"), (*prefix).to_owned()]);
        spellings.find(|prefix| self.0.entries.keys().any(|name| name.starts_with(prefix)))
    }

    pub fn shape(&self, name: &str) -> Option<&[usize]> {
        self.0.entries.get(name).map(|entry| &entry.shape[..])
    }

    /// What the tensors take in f32. Packed integers count as if each had 4 bits.
    pub fn f32_bytes(&self) -> u64 {
        let values = self.0.entries.values().map(|entry| match entry.dtype {
            Dtype::U32 | Dtype::I32 => 2 * entry.len,
            _ => entry.shape.iter().product(),
        });
        (size_of::<f32>() * values.sum::<usize>()) as u64
    }

    /// A hash of `settings` and of a sample of every tensor.
    pub fn digest(&self, settings: &str) -> Result<u128, Error> {
        let mut entries = Vec::from_iter(&self.0.entries);
        entries.sort_by_key(|(name, _)| *name);
        let mut hashed = settings.as_bytes().to_vec();
        for (_, entry) in entries {
            hashed.extend(entry.map()?.iter().take(HASHED_BYTES));
        }
        Ok(XxHash3_128::oneshot(&hashed))
    }

    /// Reading a mapping past the end of its file would end the process.
    pub fn check_lengths(&self) -> Result<(), Error> {
        for entry in self.0.entries.values() {
            let path = &entry.shard.path;
            let file = entry
                .shard
                .file
                .metadata()
                .map_err(|cause| Error::file(path, cause))?;
            if file.len() < (entry.offset + entry.len) as u64 {
                return Err(Error::file(path, "it has been cut short since the start"));
            }
        }
        Ok(())
    }

    pub fn read(&self, name: &str, shape: &[usize]) -> Result<Vec<f32>, Error> {
        if shape.is_empty() {
            return Ok(vec![self.0.floats(name, shape, &FLOATS)?.get(0)]);
        }
        let tensor = self.0.tensor(name, shape)?;
        let mut values = vec![0.0; shape.iter().product()];
        tensor.read(0, &mut values, |value| value);
        Ok(values)
    }
}
