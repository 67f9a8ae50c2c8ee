//! The state folder's SQLite database: opening it, and the transactions of the thread that owns it.

use std::collections::HashSet;
use std::io;
use std::path::Path;
use std::time::Duration;

use actorlm_actors::{AdminChange, StoredSession};
use rusqlite::{Connection, ErrorCode, OpenFlags, TransactionBehavior};

use super::entry::PAGE_BYTES;
use super::folder::{FileId, Folder, IN_USE, LOCK_PATIENCE};
use super::migration::copy_version_1;
use super::model_change::{Destination, Origin};
use super::problem;
use super::snapshot::Snapshot;
use super::state::{Changes, LogPosition, StoredVersion};
use super::tables::{SCHEMA, SessionRow, Summary, Tables};
use crate::{Error, SessionId};

/// "aclm", to tell this database from others.
pub(super) const APPLICATION: i32 = 0x6163_6c6d;
pub(super) const VERSION: i32 = 2;

pub(super) struct Database {
    /// Declared first, so that it closes while the folder is still locked.
    connection: Connection,
    folder: Folder,
    file: FileId,
    /// Sessions that have been deleted for a close which the supervisor has yet to carry out.
    closing: HashSet<SessionId>,
    /// Whether the write-ahead log or the file may still hold the text of a deleted session.
    has_text_to_erase: bool,
}

/// A failure of SQLite, of the system, or one that is already explained.
#[derive(thiserror::Error, Debug)]
enum Failure {
    #[error(transparent)]
    Sqlite(#[from] rusqlite::Error),
    #[error(transparent)]
    System(#[from] io::Error),
    #[error("{0}")]
    Refused(String),
}

fn is_corruption(cause: &rusqlite::Error) -> bool {
    matches!(
        cause.sqlite_error_code(),
        Some(ErrorCode::NotADatabase | ErrorCode::DatabaseCorrupt)
    )
}

impl Failure {
    fn explain(self, folder: &Folder) -> Error {
        let cure = match &self {
            Self::Refused(cause) => return problem(&folder.database(), cause),
            Self::Sqlite(cause) if cause.sqlite_error_code() == Some(ErrorCode::DatabaseBusy) => {
                IN_USE
            }
            Self::Sqlite(cause) if is_corruption(cause) => {
                "restore it from a copy or use another state folder"
            }
            _ => "check that the state folder is writable and has room",
        };
        problem(&folder.database(), format!("{self}; {cure}"))
    }
}

impl Database {
    /// Also gives the sessions that it holds, numbered from 1.
    pub fn open(
        path: &Path,
        destination: &Destination,
    ) -> Result<(Self, Vec<StoredSession>), Error> {
        let folder = Folder::lock(path)?;
        let opened = open_current_version(&folder, destination)
            .and_then(|connection| Ok((connection, folder.database_id()?)));
        folder.remove_partial();
        let (connection, file) = opened.map_err(|failure| failure.explain(&folder))?;
        let database = Self {
            connection,
            folder,
            file,
            closing: HashSet::new(),
            // The last runtime may have been killed before it could erase.
            has_text_to_erase: true,
        };
        let sessions = database
            .sessions()
            .map_err(|failure| failure.explain(&database.folder))?;
        Ok((database, sessions))
    }

    fn sessions(&self) -> Result<Vec<StoredSession>, Failure> {
        let tables = Tables::new(&self.connection);
        let mut sessions = Vec::new();
        for row in tables.sessions()? {
            let Some(summary) = row.summary else {
                set_aside(&self.folder, &tables, &row, "its row fails its checksum")?;
                tables.delete(row.id)?;
                continue;
            };
            sessions.push(StoredSession {
                id: SessionId::from(sessions.len() as u64 + 1),
                label: row.label,
                is_evictable: summary.evictable,
                policy: summary.policy,
                history_tokens: summary.tokens,
                last_used: summary.last_used(),
            });
        }
        Ok(sessions)
    }

    /// The inner error names a damaged session. A copy of its rows has then been set aside, and the
    /// caller closes it.
    pub fn read(&self, label: &str) -> Result<Result<StoredVersion, Error>, Error> {
        let tables = Tables::new(&self.connection);
        let read = || -> Result<_, Failure> {
            let Some(row) = tables.session(label)? else {
                return Ok(Err(Error::UnknownSession(label.into())));
            };
            let damage = match tables.read(&row) {
                Ok(Ok(stored)) => return Ok(Ok(stored)),
                Ok(Err(damage)) => damage,
                Err(cause) if is_corruption(&cause) => cause.to_string(),
                Err(cause) => return Err(cause.into()),
            };
            Ok(Err(set_aside(&self.folder, &tables, &row, &damage)?))
        };
        read().map_err(|failure| failure.explain(&self.folder))
    }

    /// Writes all of `changes` or none, and returns when they are on the disk.
    pub fn write(&mut self, changes: &Changes) -> Result<(), Error> {
        let written = match self.transact(changes, false) {
            Err(Failure::Sqlite(cause)) if is_corruption(&cause) => {
                tracing::error!(%cause, "damaged pages are left in the state folder's database");
                self.transact(changes, true)
            }
            written => written,
        };
        let logs = written.map_err(|failure| failure.explain(&self.folder))?;
        for (put, log) in changes.puts.values().zip(logs) {
            if let Some(log) = log {
                put.stored.set(StoredVersion {
                    contents: put.contents.clone(),
                    log,
                });
            }
        }
        let closes = changes
            .admin
            .iter()
            .filter(|write| matches!(write.change, AdminChange::Close));
        let closed: Vec<SessionId> = closes.map(|write| write.session).collect();
        self.closing.extend(&closed);
        for session in changes.forgotten.keys() {
            self.closing.remove(session);
        }
        // Someone waits to hear that these are gone. If erasing fails, the next check tries again.
        if !closed.is_empty() {
            let _ = self.erase();
        }
        Ok(())
    }

    /// Returns where each put's log now ends.
    fn transact(
        &mut self,
        changes: &Changes,
        leaves_entries: bool,
    ) -> Result<Vec<Option<LogPosition>>, Failure> {
        let transaction = self.connection.transaction()?;
        let tables = Tables {
            connection: &transaction,
            leaves_entries,
        };
        // A label may be taken again as soon as its session is closed, so these go first.
        for label in changes.forgotten.values() {
            if let Some(row) = tables.session(label)? {
                tables.delete(row.id)?;
                self.has_text_to_erase = true;
            }
        }
        let mut logs = Vec::new();
        for (session, put) in &changes.puts {
            let summary = Summary::new(put.is_evictable, put.policy, put.contents.tokens.len());
            let write = || {
                put.stored
                    .with(|old| tables.write(&put.label, summary, old, &put.contents))
            };
            logs.push((!self.closing.contains(session)).then(write).transpose()?);
        }
        for write in &changes.admin {
            // Its session has been closed since, and the label may be another's.
            if changes.forgotten.contains_key(&write.session) {
                continue;
            }
            match (tables.session(&write.label)?, write.change) {
                (Some(row), AdminChange::Close) => {
                    tables.delete(row.id)?;
                    self.has_text_to_erase = true;
                }
                (
                    Some(
                        row @ SessionRow {
                            summary: Some(summary),
                            ..
                        },
                    ),
                    AdminChange::Policy(change),
                ) => {
                    let policy = change.apply(summary.policy);
                    tables.set_summary(&row, Summary { policy, ..summary })?;
                }
                _ => {}
            }
        }
        transaction.commit()?;
        self.check_file()?;
        Ok(logs)
    }

    /// Writing to a file that has been deleted succeeds, and keeps nothing.
    fn check_file(&self) -> Result<(), Failure> {
        if self.folder.database_id().ok() == Some(self.file) {
            return Ok(());
        }
        let cause = "the state folder's database was deleted, moved or replaced while it was open; put it back, or restart";
        Err(Failure::Refused(cause.into()))
    }

    /// Deleting has zeroed the pages in the write-ahead log. This copies them over the old ones in the
    /// file, and empties the log of its earlier versions.
    fn erase(&mut self) -> Result<(), Failure> {
        if self.has_text_to_erase {
            // A backup that is reading holds this up. No write may wait for that, so the next check tries again.
            self.connection.busy_timeout(Duration::ZERO)?;
            let is_held_up =
                self.connection
                    .query_row("PRAGMA wal_checkpoint(TRUNCATE)", [], |row| row.get(0));
            self.connection.busy_timeout(LOCK_PATIENCE)?;
            self.has_text_to_erase = is_held_up?;
        }
        Ok(())
    }

    /// Erases what is left of deleted sessions, and checks that the folder can be written.
    pub fn maintain(&mut self, has_failed: bool) -> Result<(), Error> {
        let mut maintain = || -> Result<(), Failure> {
            self.check_file()?;
            self.erase()?;
            if has_failed || self.folder.is_short_of_room() {
                self.folder.probe()?;
            }
            Ok(())
        };
        maintain().map_err(|failure| failure.explain(&self.folder))
    }
}

/// Opens the database, after making it or bringing it up to date if need be.
fn open_current_version(folder: &Folder, destination: &Destination) -> Result<Connection, Failure> {
    let own = destination.origin();
    let model = &own.model;
    match std::fs::metadata(folder.database()) {
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => {
            if folder.was_used {
                let path = folder.database();
                tracing::error!(
                    ?path,
                    "the state folder has lost its database, and starts with no sessions"
                );
            }
            write_partial(folder, model, |_| Ok(()))?;
            folder.install_partial()?;
        }
        // A database is complete before it gets its name, so it is never empty.
        Ok(file) if file.len() == 0 => {
            let cause = "it has been cut to 0 bytes; restore it from a copy, or delete it to start with no sessions";
            return Err(Failure::Refused(cause.into()));
        }
        Err(cause) => return Err(cause.into()),
        Ok(_) => {}
    }
    let (mut connection, version) = take_over(folder, destination)?;
    let origin = Tables::new(&connection).origin()?;
    let is_foreign = origin.model != *model;
    // The old file stays whole until the new one replaces it, so a kill at any point loses nothing.
    let replace = |old: Connection| {
        old.execute_batch("PRAGMA journal_mode = DELETE")?;
        old.close().map_err(|(_, cause)| cause)?;
        folder.install_partial()?;
        Ok::<_, Failure>(take_over(folder, destination)?.0)
    };
    if version == 1 {
        tracing::info!(target: "actorlm::start", "upgrading the state folder to version {VERSION}");
        let vocab_size = if is_foreign {
            usize::MAX
        } else {
            destination.vocab_size
        };
        let damaged = write_partial(folder, &origin.model, |new| {
            Ok(copy_version_1(&connection, new, vocab_size)?)
        })?;
        for row in damaged {
            folder.set_aside(&row.label, &row.cause, &row.columns)?;
        }
        connection = replace(connection)?;
    }
    if is_foreign {
        tracing::info!(target: "actorlm::start", "moving the state folder's sessions to this model");
        write_partial(folder, model, |new| {
            move_sessions(folder, &Tables::new(&connection), new, &origin, destination)
        })?;
        connection = replace(connection)?;
    }
    folder.make_private()?;
    connection.execute_batch("PRAGMA journal_mode = WAL; PRAGMA secure_delete = ON;")?;
    if Tables::new(&connection).origin()?.tokenizer != own.tokenizer {
        Tables::new(&connection).set_tokenizer(own.tokenizer.as_deref())?;
    }
    Ok(connection)
}

/// Copies each session that can move to another model, and keeps each other in a file.
fn move_sessions(
    folder: &Folder,
    old: &Tables<'_>,
    new: &Tables<'_>,
    origin: &Origin,
    destination: &Destination,
) -> Result<(), Failure> {
    for row in old.sessions()? {
        let (contents, summary) = match (old.read(&row)?, row.summary) {
            (Ok(stored), Some(summary)) => (stored.contents, summary),
            (damage, _) => {
                set_aside(folder, old, &row, &damage.err().unwrap_or_default())?;
                continue;
            }
        };
        match destination.adopt(contents.clone(), origin) {
            Ok(moved) => {
                let tokens = moved.tokens.len();
                new.write(&row.label, Summary { tokens, ..summary }, None, &moved)?;
            }
            Err(cause) => {
                let path = folder.path_to_keep(&row.label, &origin.model)?;
                let kept = Snapshot::from(contents).write(&path, origin.clone(), "");
                kept.map_err(|failure| Failure::Refused(failure.to_string()))?;
                tracing::warn!(label = ?row.label, ?path, "a session cannot move to this model, as {cause}; it is kept as a snapshot of its own model");
            }
        }
    }
    Ok(())
}

fn set_aside(
    folder: &Folder,
    tables: &Tables<'_>,
    row: &SessionRow,
    cause: &str,
) -> io::Result<Error> {
    let mut readable = Vec::new();
    let _ = tables.for_each_entry(row.id, |_, body| readable.extend_from_slice(body));
    folder.set_aside(&row.label, cause, &readable)
}

/// Makes a database of the current version beside the real one, with what `fill` adds.
fn write_partial<T>(
    folder: &Folder,
    model: &str,
    fill: impl FnOnce(&Tables<'_>) -> Result<T, Failure>,
) -> Result<T, Failure> {
    let mut connection = Connection::open(folder.new_partial()?)?;
    connection.execute_batch(&format!(
        "PRAGMA page_size = {PAGE_BYTES}; PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF; PRAGMA secure_delete = ON;
         PRAGMA application_id = {APPLICATION}; PRAGMA user_version = {VERSION}; {SCHEMA}"
    ))?;
    let transaction = connection.transaction()?;
    transaction.execute("INSERT INTO model VALUES (?1)", [model])?;
    let filled = fill(&Tables::new(&transaction))?;
    transaction.commit()?;
    connection.close().map_err(|(_, cause)| cause)?;
    Ok(filled)
}

/// Opens the database and gives its version, or says why it must be left alone.
fn take_over(folder: &Folder, destination: &Destination) -> Result<(Connection, i32), Failure> {
    let flags = OpenFlags::SQLITE_OPEN_READ_WRITE | OpenFlags::SQLITE_OPEN_NO_MUTEX;
    let mut connection = Connection::open_with_flags(folder.database(), flags)?;
    connection.busy_timeout(LOCK_PATIENCE)?;
    connection.execute_batch("PRAGMA synchronous = FULL")?;
    let transaction = connection.transaction_with_behavior(TransactionBehavior::Exclusive)?;
    let number = |query| transaction.query_row(query, [], |row| row.get::<_, i32>(0));
    let version = number("PRAGMA user_version")?;
    if number("PRAGMA application_id")? != APPLICATION {
        return Err(Failure::Refused(
            "it is not actorlm's database; use another state folder".into(),
        ));
    } else if version > VERSION {
        return Err(Failure::Refused(format!(
            "it has format version {version}, and this actorlm reads up to {VERSION}; upgrade actorlm"
        )));
    }
    if Tables::new(&transaction).origin()?.model != destination.fingerprint {
        if number("SELECT EXISTS (SELECT * FROM sessions)")? == 0 {
            transaction.execute(
                "UPDATE model SET fingerprint = ?1",
                [&destination.fingerprint],
            )?;
        } else if !destination.migrates {
            let cause = "its sessions are of another model; start with that one, move them with --migrate, or use another state folder";
            return Err(Failure::Refused(cause.into()));
        }
    }
    transaction.commit()?;
    Ok((connection, version))
}
