//! Fetches a model into the Hugging Face cache, which other tools share.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use actorlm_backends::{Model, SHARD_INDEX, weight_files};
use hf_hub::progress::{DownloadEvent, ProgressEvent, ProgressHandler};
use hf_hub::{HFClient, HFError};

use crate::runtime::builder::OnProgress;
use crate::{Error, Progress};

/// The folder of the model `owner/name`. If all of it is cached, the network is not used.
pub(crate) async fn fetch(
    (owner, name): (&str, &str),
    config_only: bool,
    on_progress: &OnProgress,
) -> Result<PathBuf, Error> {
    let failed = |cause: HFError| {
        let cure = match cause {
            HFError::AuthRequired { .. } | HFError::Forbidden { .. } => {
                "check the name, and for a gated model accept its terms and set HF_TOKEN"
            }
            HFError::RepoNotFound { .. } => "check the name",
            HFError::EntryNotFound { .. } => {
                "check the name; the model needs safetensors weights and a tokenizer.json"
            }
            _ => "check the network and the disk, or give a local folder",
        };
        Error::Download(format!(
            "{owner}/{name} is not a folder, and downloading it failed: {cause}; {cure}"
        ))
    };
    let repository = HFClient::new().map_err(failed)?.model(owner, name);
    let folder_of = |file: PathBuf| {
        file.parent()
            .expect("a cached file has a folder")
            .to_owned()
    };
    let cached = repository
        .download_file()
        .filename("config.json")
        .local_files_only(true)
        .send()
        .await;
    if let Some(folder) = cached
        .ok()
        .map(folder_of)
        .filter(|folder| config_only || is_whole(folder))
    {
        return Ok(folder);
    }

    let download = async |file: &str, revision: &str| {
        let report = Report {
            file: file.to_owned(),
            on_progress: on_progress.clone(),
        };
        repository
            .download_file()
            .filename(file)
            .revision(revision)
            .progress(report)
            .send()
            .await
    };
    let folder = download("config.json", "main")
        .await
        .map(folder_of)
        .map_err(failed)?;
    // Refuses an unsupported model before its gigabytes come.
    Model::with_random_weights(&folder)?;
    if config_only {
        return Ok(folder);
    }
    // The folder is named after the commit, and the rest must come from the same one.
    let commit = folder.file_name().unwrap_or_default().to_string_lossy();
    // These come first, so that a folder with the required files has whichever of them exist.
    for optional in [
        "generation_config.json",
        "tokenizer_config.json",
        "chat_template.jinja",
        SHARD_INDEX,
    ] {
        match download(optional, &commit).await {
            Ok(_) | Err(HFError::EntryNotFound { .. }) => {}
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

fn is_whole(folder: &Path) -> bool {
    required_files(folder).is_ok_and(|files| files.iter().all(|file| folder.join(file).exists()))
}

struct Report {
    file: String,
    on_progress: OnProgress,
}

impl ProgressHandler for Report {
    fn on_progress(&self, event: &ProgressEvent) {
        let report = |done, total| {
            (self.on_progress)(Progress::Download {
                file: &self.file,
                done,
                total,
            })
        };
        match event {
            ProgressEvent::Download(DownloadEvent::Progress { files }) => {
                files
                    .iter()
                    .for_each(|file| report(file.bytes_completed, file.total_bytes));
            }
            ProgressEvent::Download(DownloadEvent::AggregateProgress {
                bytes_completed,
                total_bytes,
                ..
            }) => {
                report(*bytes_completed, *total_bytes);
            }
            _ => {}
        }
    }
}
