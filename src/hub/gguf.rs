//! Downloads the GGUF file of one quantisation from a repository that has many.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use actorlm_backends::{gguf_parts, refuse_gguf_type};

use super::cache::ModelCache;
use super::client::{HubClient, HubError};
use super::{Downloader, explain, is_offline, not_cached};
use crate::Error;
use crate::runtime::builder::OnProgress;
use crate::runtime::hub_id::{HubId, is_name};

/// Quantisations whose names have these are made of types that are not read, so nothing is downloaded for them.
const UNREAD_TYPES: [&str; 7] = ["Q2_K", "Q3_K", "IQ1_", "IQ2_", "IQ3_", "TQ1_", "NVFP4"];
/// A refusal lists no more files than this.
const MAX_LISTED: usize = 40;

/// Each model among `files`, as the list of its parts.
fn models(files: &[String]) -> BTreeSet<Vec<String>> {
    let is_model = |file: &&String| {
        file.ends_with(".gguf") && !file.contains("mmproj") && file.split('/').all(is_name)
    };
    let models = files.iter().filter(is_model);
    models
        .map(|file| gguf_parts(file).unwrap_or_else(|| vec![file.clone()]))
        .collect()
}

/// The parts of the model whose name ends in `quantization`. Of several, the one with the shortest name is the plain one.
fn choose(files: &[String], quantization: &str) -> Option<Vec<String>> {
    let wanted = quantization.to_lowercase();
    let stem = |parts: &[String]| {
        let suffix = if gguf_parts(&parts[0]).is_some() {
            "-00001-of-00001.gguf"
        } else {
            ".gguf"
        };
        let name = parts[0].rsplit('/').next().unwrap_or_default();
        name[..name.len() - suffix.len()].to_lowercase()
    };
    let matches = |parts: &Vec<String>| {
        let stem = stem(parts);
        let before = stem.strip_suffix(wanted.trim_end_matches(".gguf"));
        before.is_some_and(|before| before.is_empty() || before.ends_with(['-', '.', '_']))
    };
    models(files)
        .into_iter()
        .filter(matches)
        .min_by_key(|parts| stem(parts).len())
}

/// The files in a snapshot and in the folders right under it.
fn cached_files(snapshot: &Path) -> Vec<String> {
    let names_in = |folder: &Path| {
        let entries = std::fs::read_dir(folder).into_iter().flatten().flatten();
        Vec::from_iter(entries.filter_map(|entry| entry.file_name().into_string().ok()))
    };
    let mut files = names_in(snapshot);
    for folder in files.clone() {
        files.extend(
            names_in(&snapshot.join(&folder))
                .iter()
                .map(|name| format!("{folder}/{name}")),
        );
    }
    files
}

/// The path of the file, or of its first part. If it is cached, the network is not used.
pub(super) async fn fetch(
    id: HubId<'_>,
    quantization: &str,
    on_progress: &OnProgress,
) -> Result<PathBuf, Error> {
    if UNREAD_TYPES
        .iter()
        .any(|name| quantization.to_uppercase().contains(name))
    {
        return Err(refuse_gguf_type(quantization).into());
    }
    let cache = ModelCache::from_environment(id.owner, id.name);
    if let Some(snapshot) = cache
        .commit_of(id.revision)
        .map(|commit| cache.snapshot(&commit))
        && let Some(parts) = choose(&cached_files(&snapshot), quantization)
        && parts.iter().all(|part| snapshot.join(part).exists())
    {
        return Ok(snapshot.join(&parts[0]));
    } else if is_offline() {
        return Err(not_cached(id, &cache));
    }

    let failed = |cause: HubError| explain(id, &cache, cause);
    let downloader = Downloader {
        client: HubClient::from_environment(id.owner, id.name).map_err(failed)?,
        cache: &cache,
        on_progress,
    };
    // Staying at the cached commit keeps the quantisations that are already there in reach.
    let revision = cache.commit_of(id.revision).unwrap_or(id.revision.into());
    let files = downloader
        .client
        .list_files(&revision)
        .await
        .map_err(failed)?;
    let Some(parts) = choose(&files, quantization) else {
        let firsts = Vec::from_iter(
            models(&files)
                .into_iter()
                .take(MAX_LISTED)
                .map(|mut parts| parts.remove(0)),
        );
        return Err(Error::Download(match firsts.is_empty() {
            true => format!(
                "{id} has no GGUF file; leave out the quantisation, or name a repository of GGUF files"
            ),
            false => format!(
                "{id} matches no file; after the colon, give the last word or words of one of these names: {}",
                firsts.join(", ")
            ),
        }));
    };
    let commit = downloader
        .file(&parts[0], &revision)
        .await
        .map_err(failed)?;
    for part in &parts[1..] {
        downloader.file(part, &commit).await.map_err(failed)?;
    }
    cache
        .set_commit(id.revision, &commit)
        .map_err(|cause| failed(cause.into()))?;
    Ok(cache.snapshot(&commit).join(&parts[0]))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_quantisation_picks_its_own_file() {
        let files = [
            "mmproj-F16.gguf",
            "M-BF16.gguf",
            "M-F16.gguf",
            "M-UD-Q4_K_M.gguf",
            "M-Q4_K_M.gguf",
            "m.q6_k.gguf",
            "M-Q6_K_L.gguf",
            "Q8_0/M-Q8_0-00002-of-00002.gguf",
            "../M-Q5_0.gguf",
        ]
        .map(String::from);
        let chosen = |quantization| choose(&files, quantization).map(|parts| parts.join(" "));
        assert_eq!(chosen("f16").unwrap(), "M-F16.gguf");
        assert_eq!(chosen("Q4_K_M").unwrap(), "M-Q4_K_M.gguf");
        assert_eq!(chosen("UD-Q4_K_M").unwrap(), "M-UD-Q4_K_M.gguf");
        assert_eq!(chosen("Q6_K").unwrap(), "m.q6_k.gguf");
        assert_eq!(chosen("M-Q6_K_L.gguf").unwrap(), "M-Q6_K_L.gguf");
        assert_eq!(
            chosen("Q8_0").unwrap(),
            "Q8_0/M-Q8_0-00001-of-00002.gguf Q8_0/M-Q8_0-00002-of-00002.gguf"
        );
        assert_eq!(chosen("Q5_0"), None);
    }
}
