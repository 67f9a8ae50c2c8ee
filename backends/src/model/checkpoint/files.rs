//! Finds which safetensors files make up a checkpoint.

use std::collections::{BTreeSet, HashMap};
use std::path::Path;

use crate::{Error, read_json};

/// The file that lists the shards of a sharded checkpoint.
pub const SHARD_INDEX: &str = "model.safetensors.index.json";
const SINGLE_FILE: &str = "model.safetensors";

#[derive(serde::Deserialize)]
struct Index {
    weight_map: HashMap<String, String>,
}

/// The names of the safetensors files that `folder` should hold.
pub fn weight_files(folder: &Path) -> Result<BTreeSet<String>, Error> {
    let index = folder.join(SHARD_INDEX);
    if !index.exists() || folder.join(SINGLE_FILE).exists() {
        return Ok(BTreeSet::from([SINGLE_FILE.to_owned()]));
    }
    let listed: BTreeSet<_> = read_json::<Index>(&index)?
        .weight_map
        .into_values()
        .collect();
    if let Some(name) = listed
        .iter()
        .find(|name| Path::new(name).file_name() != Some(name.as_ref()))
    {
        return Err(Error::file(&index, format!("{name:?} is not a file name")));
    }
    if listed.iter().any(|name| folder.join(name).exists()) {
        return Ok(listed);
    }
    // Converters often copy the original's index beside shards that are cut differently.
    let entries = std::fs::read_dir(folder).into_iter().flatten().flatten();
    let present = entries.filter_map(|entry| shards_like(entry.file_name().to_str()?));
    Ok(present.min().unwrap_or(listed))
}

/// All files of the checkpoint that has a file of this name, if the name is one that transformers would give it.
pub fn shards_like(name: &str) -> Option<BTreeSet<String>> {
    if name == SINGLE_FILE {
        return Some(BTreeSet::from([name.to_owned()]));
    }
    let (_, count) = name.strip_suffix(".safetensors")?.split_once("-of-")?;
    let count: u16 = count.parse().ok()?;
    let shard = |number| format!("model-{number:05}-of-{count:05}.safetensors");
    Some(BTreeSet::from_iter((1..=count).map(shard))).filter(|shards| shards.contains(name))
}
