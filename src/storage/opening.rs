//! Opens the state folder's database: makes it, brings it up to date, or moves it to another model.

use std::io;

use rusqlite::{Connection, OpenFlags, TransactionBehavior};

use super::database::{APPLICATION, Failure, VERSION, VERSION_WITHOUT_IMAGES, set_aside};
use super::entry::PAGE_BYTES;
use super::folder::{Folder, LOCK_PATIENCE};
use super::migration::copy_version_1;
use super::model_change::{Destination, Origin};
use super::snapshot::Snapshot;
use super::tables::{SCHEMA, Summary, Tables, USAGE_SCHEMA};
use crate::DEFAULT_TENANT;

/// Opens the database, after making it or bringing it up to date if need be.
pub(super) fn open_current_version(
    folder: &Folder,
    destination: &Destination,
) -> Result<Connection, Failure> {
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
            folder.set_aside(DEFAULT_TENANT, &row.label, &row.cause, &row.columns)?;
        }
        connection = replace(connection)?;
    }
    if version == VERSION_WITHOUT_IMAGES {
        connection.execute_batch(&format!("PRAGMA user_version = {VERSION}"))?;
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
    connection.execute_batch(USAGE_SCHEMA)?;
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
    for (tenant, usage) in old.accounts()? {
        new.set_account(&tenant, usage.unwrap_or_default())?;
    }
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
                new.write(&row.key, Summary { tokens, ..summary }, None, &moved)?;
            }
            Err(cause) => {
                let (tenant, label) = row.name();
                let path = folder.path_to_keep(tenant, label, &origin.model)?;
                let kept = Snapshot::from(contents).write(&path, origin.clone(), "");
                kept.map_err(|failure| Failure::Refused(failure.to_string()))?;
                tracing::warn!(
                    tenant,
                    ?label,
                    ?path,
                    "a session cannot move to this model, as {cause}; it is kept as a snapshot of its own model"
                );
            }
        }
    }
    Ok(())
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
         PRAGMA application_id = {APPLICATION}; PRAGMA user_version = {VERSION}; {SCHEMA} {USAGE_SCHEMA}"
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
