//! Downloads a model into the Hugging Face cache, which other tools share.

mod cache;
mod checksum;
mod client;
mod gguf;

use std::path::{Path, PathBuf};

use actorlm_backends::{DrafterConfig, Model, SHARD_INDEX, read_json, shards_like, weight_files};

use crate::runtime::builder::OnProgress;
use crate::runtime::hub_id::HubId;
use crate::{Error, Progress};
use cache::{ModelCache, variable};
use client::{HubClient, HubError};

const CONFIG: &str = "config.json";
const TOKENIZER: &str = "tokenizer.json";
const OPTIONAL_FILES: [&str; 5] = [
    "generation_config.json",
    "tokenizer_config.json",
    "chat_template.jinja",
    "chat_template.json",
    SHARD_INDEX,
];

/// They are asked for only if the model has a vision tower.
const PROCESSOR_FILES: [&str; 2] = ["preprocessor_config.json", "processor_config.json"];

fn optional_files(folder: &Path) -> impl Iterator<Item = &'static str> + use<> {
    let has_tower = read_json::<serde_json::Value>(&folder.join(CONFIG))
        .is_ok_and(|config| config["vision_config"].is_object());
    OPTIONAL_FILES
        .into_iter()
        .chain(PROCESSOR_FILES.into_iter().filter(move |_| has_tower))
}

/// The folder of a model, or its GGUF file. If all of it is cached, the network is not used.
pub(crate) async fn fetch(
    id: HubId<'_>,
    config_only: bool,
    on_progress: &OnProgress,
) -> Result<PathBuf, Error> {
    if let Some(quantization) = id.quantization {
        return gguf::fetch(id, quantization, on_progress).await;
    }
    let cache = ModelCache::from_environment(id.owner, id.name);
    let has_required_files = |commit: &String| {
        let folder = cache.snapshot(commit);
        folder.join(CONFIG).exists()
            && (config_only || (folder.join(TOKENIZER).exists() && has_weights(&folder)))
    };
    let usable = cache.commit_of(id.revision).filter(has_required_files);
    if let Some(commit) = &usable {
        let is_settled = |file: &str| cache.is_settled(commit, file);
        if config_only || is_offline() || optional_files(&cache.snapshot(commit)).all(is_settled) {
            return Ok(cache.snapshot(commit));
        }
    } else if is_offline() {
        return Err(not_cached(id, &cache));
    }

    let failed = |cause| explain(id, &cache, cause);
    let downloader = Downloader::new(id, &cache, on_progress).map_err(failed)?;
    if let Some(commit) = usable {
        // Another tool has fetched only some files. As in huggingface_hub, those serve if the hub is out of reach.
        if let Err(cause) = downloader.optional_files(&commit).await {
            tracing::warn!(
                "the cached copy of {id} may lack its chat template, and the hub could not be asked: {cause}"
            );
        }
        return Ok(cache.snapshot(&commit));
    }

    // Every other file comes from the same commit as this one.
    let commit = downloader.config(id.revision).await.map_err(failed)?;
    let folder = cache.snapshot(&commit);
    // What could refuse the model comes before its weights.
    Model::with_random_weights(&folder)?;
    if !config_only {
        downloader.file(TOKENIZER, &commit).await.map_err(failed)?;
        downloader.optional_files(&commit).await.map_err(failed)?;
        downloader
            .weights(weight_files(&folder)?, &commit)
            .await
            .map_err(failed)?;
    }
    Ok(folder)
}

/// The config of a drafter that reads hidden states, or `None` if `id` is something else. Its weights are downloaded
/// only once it is known to suit `model`, and it needs no tokenizer.
pub(crate) async fn fetch_drafter(
    id: HubId<'_>,
    model: &Model,
    config_only: bool,
    on_progress: &OnProgress,
) -> Result<Option<DrafterConfig>, Error> {
    if id.quantization.is_some() {
        return Ok(None);
    }
    let cache = ModelCache::from_environment(id.owner, id.name);
    let failed = |cause| explain(id, &cache, cause);
    let connect = || match is_offline() {
        true => Err(not_cached(id, &cache)),
        false => Downloader::new(id, &cache, on_progress).map_err(failed),
    };
    let commit = match cache
        .commit_of(id.revision)
        .filter(|commit| cache.snapshot(commit).join(CONFIG).exists())
    {
        Some(commit) => commit,
        None => connect()?.config(id.revision).await.map_err(failed)?,
    };
    let folder = cache.snapshot(&commit);
    let Some(drafter) = DrafterConfig::read(&folder)? else {
        return Ok(None);
    };
    model.check_drafter(&drafter)?;
    if !config_only && !has_weights(&folder) {
        let downloader = connect()?;
        downloader
            .optional_file(SHARD_INDEX, &commit)
            .await
            .map_err(failed)?;
        downloader
            .weights(weight_files(&folder)?, &commit)
            .await
            .map_err(failed)?;
    }
    Ok(Some(drafter))
}

fn not_cached(id: HubId<'_>, cache: &ModelCache) -> Error {
    Error::Download(format!(
        "{id} is not a folder, HF_HUB_OFFLINE is set, and {} does not hold all of it; unset the variable",
        cache.folder().display()
    ))
}

fn is_offline() -> bool {
    let value = variable("HF_HUB_OFFLINE").or_else(|| variable("TRANSFORMERS_OFFLINE"));
    value.is_some_and(|value| ["1", "ON", "YES", "TRUE"].contains(&value.to_uppercase().as_str()))
}

fn has_weights(folder: &Path) -> bool {
    weight_files(folder).is_ok_and(|files| files.iter().all(|file| folder.join(file).exists()))
}

fn explain(id: HubId<'_>, cache: &ModelCache, cause: HubError) -> Error {
    let advice = match &cause {
        HubError::Denied(_) => {
            "check the name, and for a gated model accept its terms and set HF_TOKEN".into()
        }
        HubError::NotFound(file) if file == CONFIG => "check the name and the revision, and for a GGUF file add its quantisation, as in OWNER/NAME:Q4_K_M".into(),
        HubError::NotFound(_) if id.quantization.is_some() => "check the name and the revision".into(),
        HubError::NotFound(_) => {
            "use a copy of the model that has safetensors weights and a tokenizer.json".into()
        }
        HubError::Disk(_) => format!(
            "check that {} is writable and has room",
            cache.folder().display()
        ),
        _ => "check the network and the HF_ variables, or give a local folder".to_owned(),
    };
    Error::Download(format!(
        "{id} is not a folder, and downloading it failed: {cause}; {advice}"
    ))
}

struct Downloader<'a> {
    client: HubClient,
    cache: &'a ModelCache,
    on_progress: &'a OnProgress,
}

impl<'a> Downloader<'a> {
    fn new(
        id: HubId<'_>,
        cache: &'a ModelCache,
        on_progress: &'a OnProgress,
    ) -> Result<Self, HubError> {
        Ok(Self {
            client: HubClient::from_environment(id.owner, id.name)?,
            cache,
            on_progress,
        })
    }

    /// Downloads `config.json`, and returns the commit that `revision` names from now on.
    async fn config(&self, revision: &str) -> Result<String, HubError> {
        let commit = self.file(CONFIG, revision).await?;
        self.cache.set_commit(revision, &commit)?;
        Ok(commit)
    }

    /// Returns the commit that the file is from.
    async fn file(&self, file: &str, revision: &str) -> Result<String, HubError> {
        let remote = self.client.find(file, revision).await?;
        if let Some(mut blob) = self.cache.start_blob(&remote.etag, remote.size).await? {
            let report = |done, total| (self.on_progress)(Progress::Download { file, done, total });
            self.client.download(&remote, &mut blob, report).await?;
            blob.finish().await?;
        }
        self.cache.link(&remote.commit, file, &remote.etag)?;
        Ok(remote.commit)
    }

    async fn optional_files(&self, commit: &str) -> Result<(), HubError> {
        for file in optional_files(&self.cache.snapshot(commit)) {
            self.optional_file(file, commit).await?;
        }
        Ok(())
    }

    async fn optional_file(&self, file: &str, commit: &str) -> Result<(), HubError> {
        if self.cache.is_settled(commit, file) {
            return Ok(());
        }
        match self.file(file, commit).await {
            Err(HubError::NotFound(_)) => Ok(self.cache.mark_missing(commit, file)?),
            outcome => outcome.map(drop),
        }
    }

    /// Downloads the `listed` files, or if the index is stale, the weights that the repository does have.
    async fn weights(
        &self,
        listed: impl IntoIterator<Item = String>,
        commit: &str,
    ) -> Result<(), HubError> {
        let mut files = Vec::from_iter(listed);
        if let Some(first) = files.first()
            && let Err(missing @ HubError::NotFound(_)) = self.client.find(first, commit).await
        {
            let present = self.client.list_files(commit).await.unwrap_or_default();
            let shards = present.iter().find_map(|name| shards_like(name));
            files = Vec::from_iter(shards.ok_or(missing)?);
        }
        for file in files {
            self.file(&file, commit).await?;
        }
        Ok(())
    }
}
