//! The files of a state folder: its lock, the making of its database, and the sessions set aside.

use std::fs::{self, File, TryLockError};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use super::{create_private_file, create_private_folder, problem, rename_durably, replace};
use crate::{DEFAULT_TENANT, Error};

pub(super) const DATABASE: &str = "sessions.sqlite";
const WRITE_AHEAD_LOG: &str = "sessions.sqlite-wal";
const LOG_INDEX: &str = "sessions.sqlite-shm";
const PARTIAL: &str = "sessions.sqlite.partial";
const LOCK: &str = "lock";
const DAMAGED: &str = "damaged";
const KEPT: &str = "kept";
/// A runtime that is just ending gets this long to let go.
pub(super) const LOCK_PATIENCE: Duration = Duration::from_millis(500);
pub(super) const IN_USE: &str =
    "another runtime has it open; stop that one or use another state folder";
/// A folder counts as writable if it takes a file of this size.
const PROBE_BYTES: usize = 1 << 20;

/// A state folder that no other runtime can open meanwhile.
pub(super) struct Folder {
    path: PathBuf,
    /// Whether a runtime has had it before.
    pub was_used: bool,
    _lock: File,
}

/// Tells a file from another that has taken its name.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct FileId(u64, u64);

fn ignore_missing(outcome: io::Result<()>) -> io::Result<()> {
    match outcome {
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(()),
        outcome => outcome,
    }
}

/// What the names of a tenant's files begin with. Those of the default tenant have nothing.
fn file_prefix(tenant: &str) -> String {
    match tenant {
        DEFAULT_TENANT => String::new(),
        _ => format!("{}@", super::tenant_file_name(tenant)),
    }
}

impl Folder {
    pub fn lock(path: &Path) -> Result<Self, Error> {
        let unusable = |cause| problem(path, format!("cannot make a state folder here: {cause}"));
        create_private_folder(path).map_err(unusable)?;
        // SQLite would read a relative path that starts with `file:` as a URI.
        let absolute = std::path::absolute(path).map_err(unusable)?;
        let was_used = absolute.join(LOCK).exists();
        let lock = create_private_file(&absolute.join(LOCK)).map_err(unusable)?;
        let started = Instant::now();
        loop {
            match lock.try_lock() {
                Ok(()) => break,
                Err(TryLockError::Error(cause)) => return Err(unusable(cause)),
                Err(TryLockError::WouldBlock) if started.elapsed() > LOCK_PATIENCE => {
                    return Err(problem(path, IN_USE));
                }
                Err(TryLockError::WouldBlock) => std::thread::sleep(LOCK_PATIENCE / 50),
            }
        }
        Ok(Self {
            path: absolute,
            was_used,
            _lock: lock,
        })
    }

    pub fn database(&self) -> PathBuf {
        self.path.join(DATABASE)
    }

    pub fn database_id(&self) -> io::Result<FileId> {
        let metadata = fs::metadata(self.database())?;
        #[cfg(unix)]
        return {
            use std::os::unix::fs::MetadataExt;
            Ok(FileId(metadata.dev(), metadata.ino()))
        };
        // Elsewhere an open file cannot be removed.
        #[cfg(not(unix))]
        Ok(FileId(metadata.is_file().into(), 0))
    }

    /// An empty file for a new database. It replaces any that a killed runtime left half made.
    pub fn new_partial(&self) -> io::Result<PathBuf> {
        let partial = self.path.join(PARTIAL);
        create_private_file(&partial)?.set_len(0)?;
        Ok(partial)
    }

    pub fn remove_partial(&self) {
        let _ = fs::remove_file(self.path.join(PARTIAL));
    }

    /// Makes the partial file the database, in one step. The old one must have nothing left in its log.
    pub fn install_partial(&self) -> io::Result<()> {
        let partial = self.path.join(PARTIAL);
        File::options().write(true).open(&partial)?.sync_all()?;
        for name in [WRITE_AHEAD_LOG, LOG_INDEX] {
            ignore_missing(fs::remove_file(self.path.join(name)))?;
        }
        rename_durably(&partial, &self.database())
    }

    /// A database that was restored from a copy may be readable by all.
    pub fn make_private(&self) -> io::Result<()> {
        #[cfg(unix)]
        for name in [DATABASE, WRITE_AHEAD_LOG, LOG_INDEX] {
            let private = std::os::unix::fs::PermissionsExt::from_mode(0o600);
            ignore_missing(fs::set_permissions(self.path.join(name), private))?;
        }
        Ok(())
    }

    /// Keeps what could be read of a damaged session, and returns the error that names it.
    pub fn set_aside(
        &self,
        tenant: &str,
        label: &str,
        cause: &str,
        rows: &[u8],
    ) -> io::Result<Error> {
        let contents = [format!("session {label:?}: {cause}\n").as_bytes(), rows].concat();
        let name = format!(
            "{DAMAGED}/{}{}",
            file_prefix(tenant),
            &blake3::hash(&contents).to_hex()[..16]
        );
        create_private_folder(&self.path.join(DAMAGED))?;
        replace(&self.path.join(&name), |partial| {
            fs::write(partial, &contents)
        })?;
        let damage = format!(
            "the session {label:?} is damaged: {cause}; it is closed, and its rows are set aside in {name}"
        );
        let damage = problem(&self.database(), damage);
        tracing::error!("{damage}");
        Ok(damage)
    }

    /// Where a session goes that cannot move to another model. The name shows the label as far as that is safe.
    pub fn path_to_keep(&self, tenant: &str, label: &str, model: &str) -> io::Result<PathBuf> {
        let folder = self.path.join(KEPT);
        create_private_folder(&folder)?;
        let plain = label
            .chars()
            .take(64)
            .map(|c| if c.is_ascii_alphanumeric() { c } else { '_' });
        let stem = format!(
            "{}{}-{}",
            file_prefix(tenant),
            String::from_iter(plain),
            &super::checksum(&[label.as_bytes(), model.as_bytes()]).to_hex()[..8]
        );
        let mut paths = (1..).map(|number| folder.join(format!("{stem}-{number}.session")));
        Ok(paths
            .find(|path| !path.exists())
            .expect("there is no end to them"))
    }

    /// Removes a tenant's sessions that were set aside or kept.
    pub fn remove_files_of(&self, tenant: &str) -> io::Result<()> {
        let prefix = file_prefix(tenant);
        for folder in [DAMAGED, KEPT]
            .map(|name| self.path.join(name))
            .iter()
            .filter(|folder| folder.exists())
        {
            for entry in fs::read_dir(folder)? {
                let entry = entry?;
                let name = entry.file_name().to_string_lossy().into_owned();
                if name[..name.find('@').map_or(0, |at| at + 1)] == prefix {
                    fs::remove_file(entry.path())?;
                }
            }
        }
        Ok(())
    }

    /// Whether the disk may be full. Only writing tells for sure.
    pub fn is_short_of_room(&self) -> bool {
        super::free_bytes(&self.path).is_some_and(|free| free < PROBE_BYTES as u64)
    }

    pub fn probe(&self) -> io::Result<()> {
        let mut file = tempfile::tempfile_in(&self.path)?;
        file.write_all(&vec![0xa5; PROBE_BYTES])?;
        file.sync_all()
    }
}
