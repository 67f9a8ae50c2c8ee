//! The folder of named snapshots, and its quota. The default tenant's lie in the folder itself, and each other tenant has a subfolder.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use actorlm_actors::{Stored, Tenant};
use tokio::sync::Mutex;

use super::{ApiError, ErrorKind, Settings};
use crate::storage::{tenant_file_name, tenant_of_file_name};
use crate::{Runtime, Session};

const EXTENSION: &str = "session";
/// The extension of a snapshot that is being written.
const PARTIAL_EXTENSION: &str = "partial";
const MAX_NAME_BYTES: usize = 64;
/// For one tenant. Each save reads the listing of the tenant's folder.
const MAX_SNAPSHOTS: usize = 10_000;

pub(super) struct SnapshotFolder {
    path: PathBuf,
    quota: Option<u64>,
    /// Saves take turns, so that two cannot both count on the same room.
    saving: Arc<Mutex<()>>,
    runtime: Runtime,
}

/// One tenant's part of the folder.
#[derive(Clone)]
pub(super) struct TenantSnapshots {
    folder: Arc<SnapshotFolder>,
    tenant: Arc<Tenant>,
    path: PathBuf,
}

pub(super) struct Listed {
    pub name: String,
    pub bytes: u64,
    pub saved: SystemTime,
}

pub(super) struct Listing {
    /// By name.
    pub snapshots: Vec<Listed>,
    /// What other tenants' snapshots take.
    others_bytes: u64,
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
    /// Removes the partial files that a killed server left, and charges each tenant for its snapshots.
    pub fn open(settings: &Settings, runtime: &Runtime) -> Option<Arc<Self>> {
        let folder = Arc::new(Self {
            path: settings.snapshot_dir.clone()?,
            quota: settings.snapshot_quota,
            saving: Arc::default(),
            runtime: runtime.clone(),
        });
        let entries = fs::read_dir(&folder.path).into_iter().flatten().flatten();
        let subfolders = entries.filter(|entry| entry.path().is_dir());
        let names =
            subfolders.map(|entry| tenant_of_file_name(&entry.file_name().to_string_lossy()));
        for name in names.chain([crate::DEFAULT_TENANT.into()]) {
            let Ok(tenant) = runtime.engine.tenants().get_or_add(&name) else {
                continue;
            };
            let own = folder.of_tenant(tenant);
            for partial in files_ending_in(&own.path, PARTIAL_EXTENSION).unwrap_or_default() {
                let _ = fs::remove_file(partial);
            }
            let _ = own.read_files();
        }
        Some(folder)
    }

    pub fn of_tenant(self: &Arc<Self>, tenant: Arc<Tenant>) -> TenantSnapshots {
        let path = match tenant.is_default() {
            true => self.path.clone(),
            false => self.path.join(tenant_file_name(tenant.name())),
        };
        TenantSnapshots {
            folder: self.clone(),
            tenant,
            path,
        }
    }
}

impl TenantSnapshots {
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

    /// Runs `work` while no snapshot is being saved, and then counts the tenant's files again.
    async fn change<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Self) -> io::Result<T> + Send + 'static,
    ) -> Result<T, ApiError> {
        let turn = self.folder.saving.clone().lock_owned().await;
        let own = self.clone();
        on_disk(move || {
            let _turn = turn;
            let outcome = work(&own);
            own.read_files()?;
            outcome
        })
        .await
    }

    pub async fn delete(&self, name: &str) -> Result<(), ApiError> {
        let path = self.existing(name)?;
        match self.change(|_| Ok(fs::remove_file(path))).await? {
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => Err(not_found(name)),
            removed => removed.map_err(unusable),
        }
    }

    /// Deletes all of the tenant's snapshots.
    pub async fn erase(&self) -> Result<(), ApiError> {
        self.change(|own| {
            for path in files_ending_in(&own.path, EXTENSION)? {
                fs::remove_file(path)?;
            }
            if !own.tenant.is_default() {
                let _ = fs::remove_dir(&own.path);
            }
            Ok(())
        })
        .await
    }

    pub async fn list(&self) -> Result<Listing, ApiError> {
        self.change(Self::read_listing).await
    }

    /// The tenant's snapshots by name. It is charged for them.
    fn read_files(&self) -> io::Result<Vec<Listed>> {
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
        self.tenant.set_stored_bytes(
            Stored::Snapshots,
            snapshots.iter().map(|snapshot| snapshot.bytes).sum(),
        );
        Ok(snapshots)
    }

    fn read_listing(&self) -> io::Result<Listing> {
        crate::storage::create_private_folder(&self.folder.path)?;
        let snapshots = self.read_files()?;
        let tenants = self.folder.runtime.engine.tenants().all();
        let used: u64 = tenants
            .iter()
            .map(|tenant| tenant.stored_bytes_of(Stored::Snapshots))
            .sum();
        // By default snapshots leave as much of the disk free as they take, for the sessions' own writes.
        let half_of_room = || {
            crate::storage::free_bytes(&self.folder.path)
                .map_or(u64::MAX, |free| free.midpoint(used))
        };
        Ok(Listing {
            snapshots,
            others_bytes: used - self.tenant.stored_bytes_of(Stored::Snapshots),
            quota_bytes: self.folder.quota.unwrap_or_else(half_of_room),
        })
    }

    /// Writes a snapshot, replacing any of that name, if the result is within the quota.
    pub async fn save(
        &self,
        session: Session,
        name: String,
        with_kv: bool,
    ) -> Result<(), ApiError> {
        let path = self.path_of(&name)?;
        let turn = self.folder.saving.clone().lock_owned().await;
        let own = self.clone();
        // Once it has begun it runs to its end, so that a client who hangs up leaves no partial file.
        let saving = tokio::spawn(async move {
            let _turn = turn;
            let partial = path.with_extension(PARTIAL_EXTENSION);
            let outcome = own.write_partial(&session, &name, with_kv, &partial).await;
            let is_saved = outcome.is_ok();
            on_disk(move || match is_saved {
                true => crate::storage::rename_durably(&partial, &path)
                    .and_then(|()| own.read_files().map(drop)),
                false => fs::remove_file(partial).or(Ok(())),
            })
            .await?;
            outcome
        });
        saving.await.map_err(unusable)?
    }

    async fn write_partial(
        &self,
        session: &Session,
        name: &str,
        with_kv: bool,
        partial: &Path,
    ) -> Result<(), ApiError> {
        let own = self.clone();
        let Listing {
            mut snapshots,
            others_bytes,
            quota_bytes,
        } = on_disk(move || {
            crate::storage::create_private_folder(&own.path)?;
            own.read_listing()
        })
        .await?;
        let replaced = snapshots
            .iter()
            .find(|snapshot| snapshot.name == name)
            .map_or(0, |snapshot| snapshot.bytes);
        snapshots.retain(|snapshot| snapshot.name != name);
        let used = others_bytes + snapshots.iter().map(|snapshot| snapshot.bytes).sum::<u64>();
        let check = |bytes: u64| {
            self.tenant.check_storage(bytes, replaced)?;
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
