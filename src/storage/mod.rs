//! Sessions on disk: snapshot files, and the state folder.
//!
//! Users keep both across upgrades. A change of format needs a new version number, and a reader for
//! every earlier one.

#[cfg(feature = "state")]
mod database;
#[cfg(feature = "state")]
mod entry;
#[cfg(feature = "state")]
mod folder;
mod images;
#[cfg(feature = "state")]
mod migration;
mod model_change;
#[cfg(feature = "state")]
mod opening;
#[cfg(feature = "state")]
mod reader;
mod records;
pub(crate) mod snapshot;
mod state;
#[cfg(feature = "state")]
mod tables;
#[cfg(feature = "state")]
mod writer;

use std::fs::File;
use std::io;
use std::path::Path;

use crate::Error;
pub(crate) use model_change::Destination;
#[cfg(feature = "state")]
pub use reader::{StateReader, StoredSessionInfo};
pub(crate) use state::{Receipt, StateFolder, StoredCopy};

/// The server's database of responses, in a state folder.
#[cfg(feature = "state")]
pub(crate) const RESPONSES: &str = "responses.sqlite";

/// A tenant's name as part of a file's. Some file systems do not tell capitals from small letters, so a `+` marks them.
#[cfg(feature = "state")]
pub(crate) fn tenant_file_name(tenant: &str) -> String {
    let mut name = String::new();
    for letter in tenant.chars() {
        name.extend(letter.is_ascii_uppercase().then_some('+'));
        name.push(letter.to_ascii_lowercase());
    }
    name
}

/// Undoes [`tenant_file_name`].
#[cfg(feature = "serve")]
pub(crate) fn tenant_of_file_name(name: &str) -> String {
    let after_marks = name
        .chars()
        .zip(std::iter::once(' ').chain(name.chars()))
        .filter(|(letter, _)| *letter != '+');
    after_marks
        .map(|(letter, before)| {
            if before == '+' {
                letter.to_ascii_uppercase()
            } else {
                letter
            }
        })
        .collect()
}

pub(crate) fn problem(path: &Path, cause: impl ToString) -> Error {
    Error::Storage {
        path: path.to_owned(),
        cause: cause.to_string(),
    }
}

pub(crate) fn token_bytes(tokens: &[u32]) -> Vec<u8> {
    tokens
        .iter()
        .flat_map(|token| token.to_le_bytes())
        .collect()
}

fn tokens_of(bytes: &[u8]) -> Option<Vec<u32>> {
    let (tokens, rest) = bytes.as_chunks();
    rest.is_empty()
        .then(|| tokens.iter().copied().map(u32::from_le_bytes).collect())
}

/// BLAKE3 over the parts, each after its length.
fn checksum(parts: &[&[u8]]) -> blake3::Hash {
    let mut hasher = blake3::Hasher::new();
    for part in parts {
        hasher.update(&(part.len() as u64).to_le_bytes());
        hasher.update(part);
    }
    hasher.finalize()
}

/// Replaces a file atomically: `write` fills a temporary file beside `path`, which is synced and renamed.
fn replace(path: &Path, write: impl FnOnce(&Path) -> io::Result<()>) -> io::Result<()> {
    let path = std::path::absolute(path)?;
    let folder = path.parent().ok_or(io::ErrorKind::IsADirectory)?;
    let temporary = tempfile::Builder::new()
        .prefix(".actorlm-")
        .suffix(".partial")
        .tempfile_in(folder)?;
    write(temporary.path())?;
    temporary.as_file().sync_all()?;
    temporary.persist(&path)?;
    sync_folder_of(&path)
}

/// The room on the disk that holds `path`, where the system tells.
#[cfg(feature = "state")]
pub(crate) fn free_bytes(path: &Path) -> Option<u64> {
    #[cfg(unix)]
    return rustix::fs::statvfs(path)
        .ok()
        .map(|disk| disk.f_bavail.saturating_mul(disk.f_frsize));
    #[cfg(not(unix))]
    None
}

#[cfg(feature = "state")]
pub(crate) fn create_private_folder(path: &Path) -> io::Result<()> {
    let mut builder = std::fs::DirBuilder::new();
    #[cfg(unix)]
    std::os::unix::fs::DirBuilderExt::mode(&mut builder, 0o700);
    builder.recursive(true).create(path)
}

/// Makes a file that only its owner can read, unless there is one.
#[cfg(feature = "state")]
pub(crate) fn create_private_file(path: &Path) -> io::Result<File> {
    let mut options = File::options();
    #[cfg(unix)]
    std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
    options.write(true).create(true).truncate(false).open(path)
}

/// Renames a file within its folder, and waits until the new name is on the disk.
#[cfg(feature = "state")]
pub(crate) fn rename_durably(from: &Path, to: &Path) -> io::Result<()> {
    std::fs::rename(from, to)?;
    sync_folder_of(&std::path::absolute(to)?)
}

fn sync_folder_of(file: &Path) -> io::Result<()> {
    match file.parent() {
        Some(folder) if cfg!(unix) => File::open(folder)?.sync_all(),
        _ => Ok(()),
    }
}
