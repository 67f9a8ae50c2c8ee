//! Reads a state folder without a model, also while a runtime has it open.

use std::path::{Path, PathBuf};
use std::time::SystemTime;
use std::{fs, io};

use rusqlite::{Connection, OpenFlags};

use super::database::{APPLICATION, VERSION, VERSION_WITHOUT_IMAGES};
use super::folder::{DATABASE, LOCK_PATIENCE};
use super::snapshot::{self, Snapshot};
use super::tables::{Tables, row_key};
use super::{RESPONSES, create_private_file, create_private_folder, problem, rename_durably};
use crate::{DEFAULT_TENANT, Error, Usage};

/// The folders of a state folder that hold snapshots, and all that a backup copies.
const SNAPSHOT_FOLDERS: [&str; 2] = ["snapshots", "kept"];
const FOLDERS: [&str; 3] = ["snapshots", "kept", "damaged"];

/// A state folder, opened to be read. Each call sees one moment of it, and blocks.
///
/// ```
/// use actorlm::{Runtime, SessionOptions, StateReader};
///
/// # #[tokio::main] async fn main() -> Result<(), actorlm::Error> {
/// # let scratch = tempfile::tempdir().unwrap();
/// # let (model, folder, copy) = ("tests/fixtures/tiny-bf16", scratch.path().join("state"), scratch.path().join("copy"));
/// let runtime = Runtime::builder(model).state_dir(&folder).start().await?;
/// runtime.spawn_with(SessionOptions::default().label("scout")).await?;
///
/// StateReader::open(&folder)?.backup(&copy)?;
/// assert_eq!(StateReader::open(&copy)?.list()?[0].label, "scout");
/// # Ok(()) }
/// ```
#[derive(Debug)]
pub struct StateReader {
    folder: PathBuf,
    connection: Connection,
    version: i32,
}

/// One session of a state folder.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct StoredSessionInfo {
    /// The name of its tenant.
    pub tenant: String,
    /// Its label.
    pub label: String,
    /// The length of its history.
    pub history_tokens: usize,
    /// Whether it is only a cache entry.
    pub is_evictable: bool,
    /// When it was last changed.
    pub last_used: SystemTime,
}

fn connect(path: &Path) -> rusqlite::Result<Connection> {
    let connection = Connection::open_with_flags(path, OpenFlags::SQLITE_OPEN_READ_ONLY)?;
    connection.busy_timeout(LOCK_PATIENCE)?;
    Ok(connection)
}

/// The first thing that SQLite finds wrong with its own pages.
fn damage_of(connection: &Connection) -> Option<String> {
    let verdict = connection.query_row("PRAGMA integrity_check(1)", [], |row| {
        row.get::<_, String>(0)
    });
    Some(verdict.unwrap_or_else(|cause| cause.to_string())).filter(|verdict| verdict != "ok")
}

/// The files in a folder and in its tenants' subfolders, without those that are still being written.
fn finished_files(folder: &Path) -> io::Result<Vec<PathBuf>> {
    if !folder.exists() {
        return Ok(Vec::new());
    }
    let list = |folder: &Path| {
        fs::read_dir(folder)?
            .map(|entry| Ok(entry?.path()))
            .collect::<io::Result<Vec<_>>>()
    };
    let mut paths = list(folder)?;
    for subfolder in paths.clone().iter().filter(|path| path.is_dir()) {
        paths.extend(list(subfolder)?);
    }
    paths.retain(|path| {
        path.is_file()
            && !path
                .file_name()
                .is_some_and(|name| name.as_encoded_bytes().starts_with(b"."))
    });
    Ok(paths)
}

impl StateReader {
    /// Fails if the folder has no database of actorlm's.
    pub fn open(folder: impl AsRef<Path>) -> Result<Self, Error> {
        let given = folder.as_ref();
        let open = || -> Result<_, Box<dyn std::error::Error>> {
            // SQLite would read a relative path that starts with `file:` as a URI.
            let folder = std::path::absolute(given)?;
            if !folder.join(DATABASE).is_file() {
                return Err(format!("it is no state folder, as it has no {DATABASE}").into());
            }
            let connection = connect(&folder.join(DATABASE))?;
            let number = |query| connection.query_row(query, [], |row| row.get::<_, i32>(0));
            let version = number("PRAGMA user_version")?;
            if number("PRAGMA application_id")? != APPLICATION {
                return Err("its database is not actorlm's".into());
            }
            Ok(Self {
                folder,
                connection,
                version,
            })
        };
        open().map_err(|cause| problem(given, cause))
    }

    fn read<T>(&self, read: impl FnOnce(&Tables<'_>) -> rusqlite::Result<T>) -> Result<T, Error> {
        if !(VERSION_WITHOUT_IMAGES..=VERSION).contains(&self.version) {
            let cure = if self.version < VERSION {
                "start a runtime on it once, which upgrades it"
            } else {
                "upgrade actorlm"
            };
            return Err(problem(
                &self.folder,
                format!("it has format version {}; {cure}", self.version),
            ));
        }
        let transaction = self.connection.unchecked_transaction();
        let outcome = transaction.and_then(|transaction| read(&Tables::new(&transaction)));
        outcome.map_err(|cause| problem(&self.folder.join(DATABASE), cause))
    }

    /// Its sessions, oldest first. [`check`](Self::check) names any whose row is damaged.
    pub fn list(&self) -> Result<Vec<StoredSessionInfo>, Error> {
        let rows = self.read(|tables| tables.sessions())?;
        let listed = rows.into_iter().filter_map(|row| {
            let (tenant, label) = row.name();
            Some(StoredSessionInfo {
                tenant: tenant.into(),
                history_tokens: row.summary?.tokens,
                is_evictable: row.summary?.evictable,
                last_used: row.summary?.last_used(),
                label: label.into(),
            })
        });
        Ok(listed.collect())
    }

    /// Each tenant's usage, in the order of their names.
    pub fn usage(&self) -> Result<Vec<(String, Usage)>, Error> {
        let accounts = self.read(|tables| tables.accounts())?;
        Ok(accounts
            .into_iter()
            .filter_map(|(tenant, usage)| Some((tenant, usage?)))
            .collect())
    }

    /// Writes one of the default tenant's sessions as a snapshot without KV, for [`Runtime::load`](crate::Runtime::load).
    pub fn export(&self, label: &str, path: impl AsRef<Path>) -> Result<(), Error> {
        self.export_of_tenant(DEFAULT_TENANT, label, path)
    }

    /// The same for a session of any tenant.
    pub fn export_of_tenant(
        &self,
        tenant: &str,
        label: &str,
        path: impl AsRef<Path>,
    ) -> Result<(), Error> {
        let path = path.as_ref();
        if let (Ok(file), Ok(folder)) = (path.canonicalize(), self.folder.canonicalize())
            && file.parent() == Some(&folder)
        {
            return Err(problem(
                path,
                "it is a file of the state folder; give another name",
            ));
        }
        let (stored, origin) = self.read(|tables| {
            let stored = tables
                .session(&row_key(tenant, label))?
                .map(|row| tables.read(&row))
                .transpose()?;
            Ok((stored, tables.origin()?))
        })?;
        let stored = stored.ok_or_else(|| Error::UnknownSession(label.into()))?;
        let stored = stored.map_err(|cause| {
            problem(
                &self.folder,
                format!("the session {label:?} is damaged: {cause}"),
            )
        })?;
        Snapshot::from(stored.contents).write(path, origin, "")
    }

    /// Copies the sessions, stored responses and snapshots into a new folder, which is a state folder itself. It appears only once it is whole.
    pub fn backup(&self, path: impl AsRef<Path>) -> Result<(), Error> {
        let path = path.as_ref();
        if path.exists() {
            return Err(problem(
                path,
                "it exists already; give a new name for the backup",
            ));
        }
        self.copy_to(path)
            .map_err(|cause| problem(path, format!("cannot write the backup: {cause}")))
    }

    fn copy_to(&self, path: &Path) -> Result<(), Box<dyn std::error::Error>> {
        let path = std::path::absolute(path)?;
        let scratch = tempfile::Builder::new()
            .prefix(".actorlm-")
            .tempdir_in(path.parent().unwrap_or(&path))?;
        let partial = scratch.path().join("backup");
        create_private_folder(&partial)?;
        for name in [DATABASE, RESPONSES]
            .into_iter()
            .filter(|name| self.folder.join(name).exists())
        {
            let copy = partial.join(name);
            let file = create_private_file(&copy)?;
            connect(&self.folder.join(name))?.execute(
                "VACUUM INTO ?1",
                [copy.to_str().ok_or("its path is not UTF-8")?],
            )?;
            file.sync_all()?;
        }
        for name in FOLDERS {
            for file in finished_files(&self.folder.join(name))? {
                let copy = partial.join(file.strip_prefix(&self.folder)?);
                create_private_folder(copy.parent().expect("it is in the backup"))?;
                match fs::copy(&file, &copy) {
                    Ok(_) => fs::File::open(&copy)?
                        .sync_all()
                        .and_then(|()| super::sync_folder_of(&copy))?,
                    Err(_) if !file.exists() => {}
                    Err(cause) => return Err(cause.into()),
                }
            }
        }
        fs::File::open(&partial)?.sync_all()?;
        Ok(rename_durably(&partial, &path)?)
    }

    /// Reads everything, and describes each fault that it finds. It changes nothing.
    pub fn check(&self) -> Result<Vec<String>, Error> {
        let mut faults = self.read(|tables| {
            let mut faults = Vec::from_iter(
                damage_of(tables.connection).map(|cause| format!("{DATABASE}: {cause}")),
            );
            for row in tables.sessions()? {
                if let Err(cause) = tables
                    .read(&row)
                    .unwrap_or_else(|cause| Err(cause.to_string()))
                {
                    faults.push(match row.name() {
                        (DEFAULT_TENANT, label) => format!("the session {label:?}: {cause}"),
                        (tenant, label) => {
                            format!("the session {label:?} of the tenant {tenant}: {cause}")
                        }
                    });
                }
            }
            let damaged = tables
                .accounts()?
                .into_iter()
                .filter(|(_, usage)| usage.is_none());
            faults.extend(damaged.map(|(tenant, _)| {
                format!("the usage of the tenant {tenant:?} fails its checksum")
            }));
            Ok(faults)
        })?;
        let responses = self.folder.join(RESPONSES);
        if responses.exists() {
            let damage = connect(&responses).map_or_else(
                |cause| Some(cause.to_string()),
                |connection| damage_of(&connection),
            );
            faults.extend(damage.map(|cause| format!("{RESPONSES}: {cause}")));
        }
        for name in SNAPSHOT_FOLDERS {
            let files = finished_files(&self.folder.join(name))
                .map_err(|cause| problem(&self.folder.join(name), cause))?;
            let failures = files
                .iter()
                .filter_map(|file| snapshot::verify(file).err().filter(|_| file.exists()));
            faults.extend(failures.map(|failure| failure.to_string()));
        }
        Ok(faults)
    }
}
