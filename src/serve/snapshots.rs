//! The folder of named snapshots, and its quota.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use tokio::sync::Mutex;

use super::{ApiError, ErrorKind, Settings};
use crate::Session;

const EXTENSION: &str = "session";
/// The extension of a snapshot that is being written.
const PARTIAL_EXTENSION: &str = "partial";
const MAX_NAME_BYTES: usize = 64;
/// Each save reads the whole folder's listing.
const MAX_SNAPSHOTS: usize = 10_000;

pub(super) struct SnapshotFolder {
    path: PathBuf,
    quota: Option<u64>,
    /// Saves take turns, so that two cannot both count on the same room.
    saving: Arc<Mutex<()>>,
}

pub(super) struct Listed {
    pub name: String,
    pub bytes: u64,
    pub saved: SystemTime,
}

pub(super) struct Listing {
    /// By name.
    pub snapshots: Vec<Listed>,
    pub quota_bytes: u64,
}

fn unusable(cause: impl std::fmt::Display) -> ApiError {
    ApiError::new(
        ErrorKind::FailedPrecondition,
        format!("the snapshot folder cannot be used: {cause}"),
    )
}

fn not_found(name: &str) -> ApiError {
    ApiError::new(
        ErrorKind::NotFound,
        format!("there is no snapshot named {name}"),
    )
}

async fn on_disk<T: Send + 'static>(
    work: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> Result<T, ApiError> {
    tokio::task::spawn_blocking(work)
        .await
        .map_err(unusable)?
        .map_err(unusable)
}

fn files_ending_in(folder: &Path, extension: &str) -> io::Result<Vec<PathBuf>> {
    let entries = match fs::read_dir(folder) {
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
        entries => entries?,
    };
    let paths = entries.flatten().map(|entry| entry.path());
    Ok(paths
        .filter(|path| path.extension().is_some_and(|found| found == extension))
        .collect())
}

impl SnapshotFolder {
    /// Removes the partial files that a killed server left.
    pub fn open(settings: &Settings) -> Option<Arc<Self>> {
        let path = settings.snapshot_dir.clone()?;
        for partial in files_ending_in(&path, PARTIAL_EXTENSION).unwrap_or_default() {
            let _ = fs::remove_file(partial);
        }
        Some(Arc::new(Self {
            path,
            quota: settings.snapshot_quota,
            saving: Arc::default(),
        }))
    }

    /// A name has no dot and no slash, so it cannot leave the folder.
    fn path_of(&self, name: &str) -> Result<PathBuf, ApiError> {
        let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-_".contains(&byte);
        if !(1..=MAX_NAME_BYTES).contains(&name.len()) || !name.bytes().all(is_plain) {
            return Err(ApiError::invalid(format!(
                "a snapshot's name must be 1 to {MAX_NAME_BYTES} letters, digits, `-` and `_`"
            )));
        }
        Ok(self.path.join(name).with_extension(EXTENSION))
    }

    pub fn existing(&self, name: &str) -> Result<PathBuf, ApiError> {
        let path = self.path_of(name)?;
        path.exists().then_some(path).ok_or_else(|| not_found(name))
    }

    pub fn delete(&self, name: &str) -> Result<(), ApiError> {
        fs::remove_file(self.path_of(name)?).map_err(|cause| match cause.kind() {
            io::ErrorKind::NotFound => not_found(name),
            _ => unusable(cause),
        })
    }

    pub async fn list(self: &Arc<Self>) -> Result<Listing, ApiError> {
        let _turn = self.saving.lock().await;
        let folder = self.clone();
        on_disk(move || folder.read_listing()).await
    }

    fn read_listing(&self) -> io::Result<Listing> {
        crate::storage::create_private_folder(&self.path)?;
        let mut snapshots = Vec::new();
        for path in files_ending_in(&self.path, EXTENSION)? {
            // It may have been deleted since.
            if let (Ok(file), Some(name)) = (path.metadata(), path.file_stem()) {
                snapshots.push(Listed {
                    name: name.to_string_lossy().into_owned(),
                    bytes: file.len(),
                    saved: file.modified()?,
                });
            }
        }
        snapshots.sort_by(|a, b| a.name.cmp(&b.name));
        // By default snapshots leave as much of the disk free as they take, for the sessions' own writes.
        let used: u64 = snapshots.iter().map(|snapshot| snapshot.bytes).sum();
        let half_of_room =
            || crate::storage::free_bytes(&self.path).map_or(u64::MAX, |free| free.midpoint(used));
        Ok(Listing {
            snapshots,
            quota_bytes: self.quota.unwrap_or_else(half_of_room),
        })
    }

    /// Writes a snapshot, replacing any of that name, if the result is within the quota.
    pub async fn save(
        self: &Arc<Self>,
        session: Session,
        name: String,
        with_kv: bool,
    ) -> Result<(), ApiError> {
        let path = self.path_of(&name)?;
        let turn = self.saving.clone().lock_owned().await;
        let folder = self.clone();
        // Once it has begun it runs to its end, so that a client who hangs up leaves no partial file.
        let saving = tokio::spawn(async move {
            let _turn = turn;
            let partial = path.with_extension(PARTIAL_EXTENSION);
            let outcome = folder
                .save_and_rename(&session, &name, with_kv, &partial)
                .await;
            let is_saved = outcome.is_ok();
            on_disk(move || match is_saved {
                true => crate::storage::rename_durably(&partial, &path),
                false => fs::remove_file(partial).or(Ok(())),
            })
            .await?;
            outcome
        });
        saving.await.map_err(unusable)?
    }

    async fn save_and_rename(
        self: Arc<Self>,
        session: &Session,
        name: &str,
        with_kv: bool,
        partial: &Path,
    ) -> Result<(), ApiError> {
        let Listing {
            mut snapshots,
            quota_bytes,
        } = on_disk(move || self.read_listing()).await?;
        snapshots.retain(|snapshot| snapshot.name != name);
        let used: u64 = snapshots.iter().map(|snapshot| snapshot.bytes).sum();
        let check = |bytes: u64| {
            let cause = if snapshots.len() >= MAX_SNAPSHOTS {
                format!("there are {MAX_SNAPSHOTS} snapshots, which is the most; delete some")
            } else if used + bytes > quota_bytes {
                format!(
                    "the snapshot takes {bytes} bytes or more, and others take {used} of the {quota_bytes} allowed; delete some or raise --snapshot-quota"
                )
            } else {
                return Ok(());
            };
            Err(ApiError::new(ErrorKind::Exhausted, cause))
        };
        // The KV is nearly all of a large file, so one that cannot fit is never written.
        let info = session.info().await?;
        if with_kv {
            check(info.kv_bytes.max(info.host_bytes))?;
            session.save(partial).await?;
        } else {
            check(info.history_tokens as u64)?;
            session.save_without_kv(partial).await?;
        }
        check(partial.metadata().map_err(unusable)?.len())
    }
}
