//! Downloads a model into the Hugging Face cache, which other tools share.

mod cache;
mod checksum;
mod client;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use actorlm_backends::{Model, SHARD_INDEX, weight_files};

use crate::runtime::builder::OnProgress;
use crate::{Error, Progress};
use cache::ModelCache;
use client::{HubClient, HubError};

const CONFIG: &str = "config.json";
const OPTIONAL_FILES: [&str; 4] = [
    "generation_config.json",
    "tokenizer_config.json",
    "chat_template.jinja",
    SHARD_INDEX,
];

/// The folder of the model `owner/name`. If all of it is cached, the network is not used.
pub(crate) async fn fetch(
    (owner, name): (&str, &str),
    config_only: bool,
    on_progress: &OnProgress,
) -> Result<PathBuf, Error> {
    let cache = ModelCache::from_environment(owner, name);
    if let Some(folder) = cache.main_snapshot()
        && folder.join(CONFIG).exists()
        && (config_only || is_complete(&folder))
    {
        return Ok(folder);
    }
    let failed = |cause: HubError| {
        let advice = match cause {
            HubError::Denied(_) => {
                "check the name, and for a gated model accept its terms and set HF_TOKEN".into()
            }
            HubError::NotFound(_) => {
                "check the name; the model needs safetensors weights and a tokenizer.json".into()
            }
            HubError::Disk(_) => format!(
                "check that {} is writable and has room",
                cache.folder().display()
            ),
            _ => "check the network and the HF_ variables, or give a local folder".to_owned(),
        };
        Error::Download(format!(
            "{owner}/{name} is not a folder, and downloading it failed: {cause}; {advice}"
        ))
    };
    let client = HubClient::from_environment(owner, name).map_err(failed)?;
    // Returns the commit that the file is from.
    let download = async |file: &str, revision: &str| -> Result<String, HubError> {
        let remote = client.find(file, revision).await?;
        if let Some(mut blob) = cache.start_blob(&remote.etag, remote.size).await? {
            let report = |done, total| on_progress(Progress::Download { file, done, total });
            client.download(&remote, &mut blob, report).await?;
            blob.finish().await?;
        }
        cache.link(&remote.commit, file, &remote.etag)?;
        Ok(remote.commit)
    };

    // Every other file comes from the same commit as this one.
    let commit = download(CONFIG, "main").await.map_err(failed)?;
    cache
        .set_main(&commit)
        .map_err(|cause| failed(cause.into()))?;
    let folder = cache.snapshot(&commit);
    // This refuses an unsupported model before its weights are downloaded.
    Model::with_random_weights(&folder)?;
    if config_only {
        return Ok(folder);
    }
    // These come first, so that a folder with the required files has whichever of them exist.
    for file in OPTIONAL_FILES {
        match download(file, &commit).await {
            Ok(_) | Err(HubError::NotFound(_)) => {}
            Err(cause) => return Err(failed(cause)),
        }
    }
    for file in required_files(&folder)? {
        download(&file, &commit).await.map_err(failed)?;
    }
    Ok(folder)
}

fn required_files(folder: &Path) -> Result<BTreeSet<String>, Error> {
    let mut files = weight_files(folder)?;
    files.insert("tokenizer.json".into());
    Ok(files)
}

fn is_complete(folder: &Path) -> bool {
    let has_lost_its_blob =
        |file: &&str| folder.join(file).is_symlink() && !folder.join(file).exists();
    !OPTIONAL_FILES.iter().any(has_lost_its_blob)
        && required_files(folder)
            .is_ok_and(|files| files.iter().all(|file| folder.join(file).exists()))
}
