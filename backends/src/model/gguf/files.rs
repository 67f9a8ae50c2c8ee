//! Recognises GGUF files, and finds the parts of a split one.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use super::header::MAGIC;
use crate::{Error, weight_files};

const MAX_PARTS: u16 = 1024;

fn has_extension(path: &Path) -> bool {
    path.extension()
        .is_some_and(|extension| extension.eq_ignore_ascii_case("gguf"))
}

/// Whether `path` is a file that is named as GGUF or begins as it. Ollama stores such files under their hashes.
pub fn is_gguf(path: &Path) -> bool {
    let mut start = [0; MAGIC.len()];
    let mut has_magic = || {
        File::open(path)
            .and_then(|mut file| file.read_exact(&mut start))
            .is_ok()
            && start == *MAGIC
    };
    path.is_file() && (has_extension(path) || has_magic())
}

/// The names of all parts, if `name` is that of one part of a split file, as in `model-00002-of-00003.gguf`.
pub fn gguf_parts(name: &str) -> Option<Vec<String>> {
    let (numbered, count) = name.strip_suffix(".gguf")?.rsplit_once("-of-")?;
    let (stem, _) = numbered.rsplit_once('-')?;
    let count = count.parse().ok().filter(|count| *count <= MAX_PARTS)?;
    let parts =
        Vec::from_iter((1..=count).map(|number| format!("{stem}-{number:05}-of-{count:05}.gguf")));
    parts.iter().any(|part| part == name).then_some(parts)
}

/// The GGUF file that `path` is, or the only one in a folder that has no other weights.
pub(in crate::model) fn find_gguf(path: &Path) -> Result<Option<PathBuf>, Error> {
    if !path.is_dir() {
        return Ok(is_gguf(path).then(|| path.to_owned()));
    }
    let entries = std::fs::read_dir(path).into_iter().flatten().flatten();
    let names = entries.filter_map(|entry| entry.file_name().into_string().ok());
    // A vision tower's file lies beside the model's, and macOS leaves hidden files on some disks.
    let models = names.filter(|name| {
        has_extension(name.as_ref()) && !name.contains("mmproj") && !name.starts_with('.')
    });
    let firsts = BTreeSet::from_iter(
        models.map(|name| gguf_parts(&name).map_or(name, |mut parts| parts.remove(0))),
    );
    if firsts.is_empty()
        || weight_files(path)?
            .iter()
            .any(|file| path.join(file).exists())
    {
        return Ok(None);
    } else if firsts.len() > 1 {
        return Err(Error::NotFound {
            name: path.into(),
            cure: format!("it holds several GGUF files, so give one of them: {firsts:?}"),
        });
    }
    Ok(firsts.first().map(|name| path.join(name)))
}
