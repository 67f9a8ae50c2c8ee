//! The state folder's SQLite database.

use std::path::{Path, PathBuf};
use std::time::Duration;

use rusqlite::{Connection, ErrorCode, params};

use super::state::{Change, Changes, Stored};
use super::{problem, token_bytes, tokens_of};
use crate::Error;

const FILE: &str = "sessions.sqlite";
/// "aclm", to tell this database from others.
const APPLICATION: i32 = 0x6163_6c6d;
const VERSION: i32 = 1;
const TABLES: &str = "
    CREATE TABLE model (fingerprint TEXT NOT NULL) STRICT;
    CREATE TABLE sessions (
        label TEXT PRIMARY KEY,
        policy TEXT NOT NULL,
        conversation TEXT NOT NULL,
        tokens BLOB NOT NULL
    ) STRICT;";

pub(super) struct Database {
    path: PathBuf,
    connection: Connection,
}

fn explain(path: &Path, cause: rusqlite::Error) -> Error {
    let cure = match cause.sqlite_error_code() {
        Some(ErrorCode::DatabaseBusy) => {
            "another runtime has it open; stop that one or use another state folder"
        }
        Some(ErrorCode::NotADatabase | ErrorCode::DatabaseCorrupt) => {
            "restore it from a copy or use another state folder"
        }
        _ => "check that the state folder is writable and has room",
    };
    problem(path, format!("{cause}; {cure}"))
}

fn json(value: &impl serde::Serialize) -> String {
    serde_json::to_string(value).expect("its keys are strings")
}

impl Database {
    pub fn open(folder: &Path, model: &str) -> Result<Self, Error> {
        let mut builder = std::fs::DirBuilder::new();
        #[cfg(unix)]
        std::os::unix::fs::DirBuilderExt::mode(&mut builder, 0o700);
        let made = builder.recursive(true).create(folder);
        // SQLite would read a relative path that starts with `file:` as a URI.
        let path = made.and_then(|()| std::path::absolute(folder.join(FILE)));
        let path = path.map_err(|cause| {
            problem(folder, format!("cannot make a state folder here: {cause}"))
        })?;
        let mut connection = Connection::open(&path).map_err(|cause| explain(&path, cause))?;
        match take_over(&mut connection, model).map_err(|cause| explain(&path, cause))? {
            Some(refusal) => Err(problem(&path, refusal)),
            None => Ok(Self { path, connection }),
        }
    }

    pub fn sessions(&self) -> Result<Vec<(String, Stored)>, Error> {
        let read = || {
            let query = "SELECT label, policy, conversation, tokens FROM sessions ORDER BY rowid";
            let mut query = self.connection.prepare(query)?;
            let rows =
                query.query_map([], |row| <(String, String, String, Vec<u8>)>::try_from(row))?;
            rows.collect::<Result<Vec<_>, _>>()
        };
        let parse =
            |(label, policy, conversation, tokens): (String, String, String, Vec<u8>)| match (
                serde_json::from_str(&policy),
                serde_json::from_str(&conversation),
                tokens_of(&tokens),
            ) {
                (Ok(policy), Ok(conversation), Some(tokens)) => Ok((
                    label,
                    Stored {
                        conversation,
                        tokens,
                        policy,
                    },
                )),
                _ => Err(problem(
                    &self.path,
                    format!("the session {label:?} is damaged; restore the file from a copy"),
                )),
            };
        read()
            .map_err(|cause| explain(&self.path, cause))?
            .into_iter()
            .map(parse)
            .collect()
    }

    pub fn write(&mut self, changes: &Changes) -> Result<(), Error> {
        let mut write = || {
            let transaction = self.connection.transaction()?;
            for (label, change) in changes {
                match change {
                    Change::Put(Stored {
                        conversation,
                        tokens,
                        policy,
                    }) => transaction.execute(
                        "INSERT INTO sessions VALUES (?1, ?2, ?3, ?4)
                         ON CONFLICT DO UPDATE SET policy = ?2, conversation = ?3, tokens = ?4",
                        params![label, json(policy), json(conversation), token_bytes(tokens)],
                    ),
                    Change::SetPolicy(policy) => transaction.execute(
                        "UPDATE sessions SET policy = ?2 WHERE label = ?1",
                        [label, &json(policy)],
                    ),
                    Change::Delete => {
                        transaction.execute("DELETE FROM sessions WHERE label = ?1", [label])
                    }
                }?;
            }
            transaction.commit()
        };
        write().map_err(|cause| explain(&self.path, cause))
    }
}

/// Locks the database for good and makes its tables if it is new, or says why it must be left alone.
fn take_over(connection: &mut Connection, model: &str) -> rusqlite::Result<Option<String>> {
    connection.busy_timeout(Duration::from_millis(500))?;
    connection.execute_batch("PRAGMA locking_mode = EXCLUSIVE; PRAGMA synchronous = FULL;")?;
    let transaction =
        connection.transaction_with_behavior(rusqlite::TransactionBehavior::Exclusive)?;
    let number = |query| transaction.query_row(query, [], |row| row.get::<_, i32>(0));
    if number("SELECT count(*) FROM sqlite_schema")? == 0 {
        transaction.execute_batch(TABLES)?;
        transaction.pragma_update(None, "application_id", APPLICATION)?;
        transaction.pragma_update(None, "user_version", VERSION)?;
    }
    if number("PRAGMA application_id")? != APPLICATION {
        return Ok(Some(
            "it is not actorlm's database; use another state folder".into(),
        ));
    } else if let newer = number("PRAGMA user_version")?
        && newer > VERSION
    {
        return Ok(Some(format!(
            "it has format version {newer}, and this actorlm reads up to {VERSION}; upgrade actorlm"
        )));
    }
    if number("SELECT count(*) FROM sessions")? == 0 {
        transaction.execute("DELETE FROM model", [])?;
        transaction.execute("INSERT INTO model VALUES (?1)", [model])?;
    } else if transaction.query_row("SELECT fingerprint != ?1 FROM model", [model], |row| {
        row.get(0)
    })? {
        return Ok(Some(
            "its sessions are of another model; start with that one or use another state folder"
                .into(),
        ));
    }
    transaction.commit()?;
    connection.execute_batch("PRAGMA journal_mode = WAL")?;
    Ok(None)
}
