//! One model's part of the Hugging Face cache, in the layout and with the locks of `huggingface_hub`:
//!
//! ```text
//! models--OWNER--NAME/refs/REVISION          the commit that a branch or a tag was last seen at
//! models--OWNER--NAME/blobs/ETAG             a file's contents, or ETAG.incomplete during its download
//! models--OWNER--NAME/snapshots/COMMIT/FILE  a link to its blob
//! models--OWNER--NAME/.no_exist/COMMIT/FILE  an empty file, if the commit has no such file
//! .locks/models--OWNER--NAME/ETAG.lock       locked by the process that downloads the blob
//! ```

use std::fs::{self, File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use tokio::io::AsyncWriteExt;

use super::checksum::matches_etag;

const LOCK_POLL_INTERVAL: Duration = Duration::from_millis(200);
const COMMIT_DIGITS: usize = 40;

pub(super) struct ModelCache {
    folder: PathBuf,
    locks: PathBuf,
}

/// A blob that is being downloaded. If it is dropped, a later download resumes it.
pub(super) struct PartialBlob {
    file: tokio::fs::File,
    len: u64,
    path: PathBuf,
    _lock: File,
}

/// A variable of the environment, unless it is empty.
pub(super) fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

/// The folder that holds the cache and the user's token.
pub(super) fn hf_home() -> PathBuf {
    if let Some(home) = variable("HF_HOME") {
        return home.into();
    }
    let caches = match variable("XDG_CACHE_HOME") {
        Some(caches) => caches.into(),
        None => std::env::home_dir().unwrap_or_default().join(".cache"),
    };
    caches.join("huggingface")
}

/// Whether a commit or an ETag can name a file. They come from the network, so they are not trusted.
pub(super) fn is_hash(text: &str) -> bool {
    (1..=128).contains(&text.len())
        && text
            .bytes()
            .all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
}

fn incomplete(blob: &Path) -> PathBuf {
    blob.with_extension("incomplete")
}

fn write_with_folders(path: &Path, text: &str) -> io::Result<()> {
    fs::create_dir_all(path.parent().expect("it is inside the cache"))?;
    fs::write(path, text)
}

impl ModelCache {
    pub fn from_environment(owner: &str, name: &str) -> Self {
        let root = variable("HF_HUB_CACHE").or_else(|| variable("HUGGINGFACE_HUB_CACHE"));
        let root = root.map_or_else(|| hf_home().join("hub"), PathBuf::from);
        let model = format!("models--{owner}--{name}");
        Self {
            folder: root.join(&model),
            locks: root.join(".locks").join(model),
        }
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    pub fn snapshot(&self, commit: &str) -> PathBuf {
        self.folder.join("snapshots").join(commit)
    }

    /// The commit that `revision` is, or was last seen at.
    pub fn commit_of(&self, revision: &str) -> Option<String> {
        if revision.len() == COMMIT_DIGITS && revision.bytes().all(|byte| byte.is_ascii_hexdigit())
        {
            return Some(revision.into());
        }
        let commit = fs::read_to_string(self.folder.join("refs").join(revision)).ok()?;
        is_hash(commit.trim()).then(|| commit.trim().into())
    }

    pub fn set_commit(&self, revision: &str, commit: &str) -> io::Result<()> {
        if revision == commit {
            return Ok(());
        }
        write_with_folders(&self.folder.join("refs").join(revision), commit)
    }

    fn missing_marker(&self, commit: &str, file: &str) -> PathBuf {
        self.folder.join(".no_exist").join(commit).join(file)
    }

    pub fn mark_missing(&self, commit: &str, file: &str) -> io::Result<()> {
        write_with_folders(&self.missing_marker(commit, file), "")
    }

    /// Whether the file is cached, or is known not to exist.
    pub fn is_settled(&self, commit: &str, file: &str) -> bool {
        self.snapshot(commit).join(file).exists() || self.missing_marker(commit, file).exists()
    }

    /// `None` if the blob is there, perhaps after waiting for another process to download it.
    pub async fn start_blob(
        &self,
        etag: &str,
        size: Option<u64>,
    ) -> io::Result<Option<PartialBlob>> {
        let blobs = self.folder.join("blobs");
        let path = blobs.join(etag);
        fs::create_dir_all(&blobs)?;
        fs::create_dir_all(&self.locks)?;
        let lock = File::create(self.locks.join(format!("{etag}.lock")))?;
        loop {
            match lock.try_lock() {
                Ok(()) => break,
                Err(TryLockError::WouldBlock) => tokio::time::sleep(LOCK_POLL_INTERVAL).await,
                Err(TryLockError::Error(cause)) => return Err(cause),
            }
        }
        if fs::metadata(&path).is_ok_and(|blob| size.is_none_or(|size| blob.len() == size)) {
            return Ok(None);
        }
        let file = File::options()
            .append(true)
            .create(true)
            .open(incomplete(&path))?;
        Ok(Some(PartialBlob {
            len: file.metadata()?.len(),
            file: file.into(),
            path,
            _lock: lock,
        }))
    }

    /// Makes a blob appear in a snapshot under the name `file`.
    pub fn link(&self, commit: &str, file: &str, etag: &str) -> io::Result<()> {
        let snapshot = self.snapshot(commit);
        fs::create_dir_all(
            snapshot
                .join(file)
                .parent()
                .expect("it is inside the cache"),
        )?;
        #[cfg(unix)]
        let linked = std::os::unix::fs::symlink(
            format!("{}../blobs/{etag}", "../".repeat(file.split('/').count())),
            snapshot.join(file),
        );
        #[cfg(not(unix))]
        let linked = fs::hard_link(self.folder.join("blobs").join(etag), snapshot.join(file));
        match linked {
            Err(cause) if cause.kind() == io::ErrorKind::AlreadyExists => Ok(()),
            linked => linked,
        }
    }
}

impl PartialBlob {
    pub fn len(&self) -> u64 {
        self.len
    }

    pub async fn append(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.file.write_all(bytes).await?;
        self.len += bytes.len() as u64;
        Ok(())
    }

    pub async fn clear(&mut self) -> io::Result<()> {
        self.file.set_len(0).await?;
        self.len = 0;
        Ok(())
    }

    pub async fn matches(&mut self, etag: &str) -> io::Result<bool> {
        self.file.flush().await?;
        let path = incomplete(&self.path);
        let etag = etag.to_owned();
        tokio::task::spawn_blocking(move || matches_etag(&path, &etag)).await?
    }

    pub async fn finish(self) -> io::Result<()> {
        self.file.sync_all().await?;
        fs::rename(incomplete(&self.path), &self.path)
    }
}
