//! The tables of a state folder, version 3, whose format docs/sessions.md describes.

use std::time::{Duration, SystemTime};

use rusqlite::types::ValueRef;
use rusqlite::{Connection, OptionalExtension, Result, params};

use super::entry;
use super::images::ImageTable;
use super::model_change::Origin;
use super::state::{Checksum, LogPosition, SessionContents, StoredVersion};
use crate::session::data::bytes_of_stray_images;
use crate::{DEFAULT_TENANT, Policy, Usage};

pub(super) const SCHEMA: &str = "
    CREATE TABLE model (fingerprint TEXT NOT NULL) STRICT;
    CREATE TABLE sessions (
        id INTEGER PRIMARY KEY AUTOINCREMENT,
        label TEXT NOT NULL UNIQUE,
        summary TEXT NOT NULL,
        last_entry BLOB NOT NULL,
        checksum BLOB NOT NULL
    ) STRICT;
    CREATE TABLE entries (
        session INTEGER NOT NULL,
        checksum BLOB NOT NULL,
        body BLOB NOT NULL
    ) STRICT;
    CREATE INDEX entries_by_session ON entries (session);";
/// A folder from before tenants lacks this table.
pub(super) const USAGE_SCHEMA: &str = "CREATE TABLE IF NOT EXISTS usage (tenant TEXT PRIMARY KEY, account TEXT NOT NULL, checksum BLOB NOT NULL) STRICT";

/// Stands between a tenant's name and a label in the `label` column. Neither can hold a control character.
const TENANT_SEPARATOR: char = '\x1f';

const SELECT_SESSIONS: &str = "SELECT id, label, summary, last_entry, checksum FROM sessions";
/// A log is written anew once it is twice as long as it needs to be, and longer than this.
const MIN_REWRITTEN_BYTES: usize = 16 << 10;
/// About what a message or a value takes in an entry, beside its text.
const BYTES_PER_VALUE: usize = 64;

/// What is read of each session at the start.
#[derive(Clone, Copy, serde::Serialize, serde::Deserialize)]
pub(super) struct Summary {
    pub evictable: bool,
    pub policy: Policy,
    pub tokens: usize,
    /// Milliseconds since 1970.
    pub last_used: u64,
    /// The size of its log, without padding.
    #[serde(default)]
    pub bytes: u64,
}

impl Summary {
    pub fn new(evictable: bool, policy: Policy, tokens: usize) -> Self {
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        Self {
            evictable,
            policy,
            tokens,
            last_used: now.as_millis() as u64,
            bytes: 0,
        }
    }

    pub fn last_used(&self) -> SystemTime {
        SystemTime::UNIX_EPOCH + Duration::from_millis(self.last_used)
    }
}

pub(super) struct SessionRow {
    pub id: i64,
    /// See [`row_key`].
    pub key: String,
    /// `None` if the row is damaged.
    pub summary: Option<Summary>,
    last_entry: Checksum,
}

/// What the `label` column holds for a session. For the default tenant it is just the label.
pub(super) fn row_key(tenant: &str, label: &str) -> String {
    match tenant {
        DEFAULT_TENANT => label.into(),
        _ => format!("{tenant}{TENANT_SEPARATOR}{label}"),
    }
}

impl SessionRow {
    /// Its tenant's name, and its label.
    pub fn name(&self) -> (&str, &str) {
        let split = self.key.split_once(TENANT_SEPARATOR);
        // A damaged row can hold anything, and the name becomes part of a path.
        split
            .filter(|(tenant, _)| actorlm_actors::check_tenant_name(tenant).is_ok())
            .unwrap_or((DEFAULT_TENANT, &self.key))
    }
}

fn checksum(parts: &[&[u8]]) -> Checksum {
    *super::checksum(parts)
        .as_bytes()
        .first_chunk()
        .expect("a hash is longer")
}

/// A column's bytes. Damage can change even its type, which then fails a checksum like any other.
pub(super) fn bytes_of<'a>(row: &'a rusqlite::Row<'_>, column: usize) -> &'a [u8] {
    match row.get_ref(column) {
        Ok(ValueRef::Text(bytes) | ValueRef::Blob(bytes)) => bytes,
        _ => &[],
    }
}

fn session_row(row: &rusqlite::Row<'_>) -> Result<SessionRow> {
    let [label, summary, last_entry, expected] = [1, 2, 3, 4].map(|column| bytes_of(row, column));
    let is_intact = checksum(&[label, summary, last_entry]) == expected;
    Ok(SessionRow {
        id: row.get(0)?,
        key: String::from_utf8_lossy(label).into_owned(),
        summary: serde_json::from_slice(summary).ok().filter(|_| is_intact),
        last_entry: last_entry.try_into().unwrap_or_default(),
    })
}

/// The tables, through a connection or a transaction.
pub(super) struct Tables<'a> {
    pub connection: &'a Connection,
    /// Leaves deleted sessions' entries in place, for when they lie in pages that are damaged.
    pub leaves_entries: bool,
}

impl<'a> Tables<'a> {
    pub fn new(connection: &'a Connection) -> Self {
        Self {
            connection,
            leaves_entries: false,
        }
    }

    pub fn origin(&self) -> Result<Origin> {
        let text = |query| self.connection.query_row(query, [], |row| row.get(0));
        let has_tokenizer = self.connection.table_exists(None, "tokenizer")?;
        Ok(Origin {
            model: text("SELECT fingerprint FROM model")?,
            tokenizer: has_tokenizer
                .then(|| text("SELECT hash FROM tokenizer").optional())
                .transpose()?
                .flatten(),
        })
    }

    pub fn set_tokenizer(&self, hash: Option<&str>) -> Result<()> {
        self.connection.execute_batch("CREATE TABLE IF NOT EXISTS tokenizer (hash TEXT NOT NULL) STRICT; DELETE FROM tokenizer;")?;
        self.connection
            .execute("INSERT INTO tokenizer SELECT ?1 WHERE ?1 NOT NULL", [hash])
            .map(drop)
    }

    /// Each tenant's account, or `None` where that is damaged.
    pub fn accounts(&self) -> Result<Vec<(String, Option<Usage>)>> {
        if !self.connection.table_exists(None, "usage")? {
            return Ok(Vec::new());
        }
        let mut query = self
            .connection
            .prepare("SELECT tenant, account, checksum FROM usage ORDER BY tenant")?;
        let read = |row: &rusqlite::Row<'_>| {
            let [tenant, account, expected] = [0, 1, 2].map(|column| bytes_of(row, column));
            let usage = serde_json::from_slice(account)
                .ok()
                .filter(|_| checksum(&[tenant, account]) == expected);
            Ok((String::from_utf8_lossy(tenant).into_owned(), usage))
        };
        query.query_map([], read)?.collect()
    }

    /// An empty account has no row, so an erased tenant's name is not kept.
    pub fn set_account(&self, tenant: &str, usage: Usage) -> Result<()> {
        if usage == Usage::default() {
            return self
                .connection
                .execute("DELETE FROM usage WHERE tenant = ?1", [tenant])
                .map(drop);
        }
        let account = serde_json::to_string(&usage).expect("its keys are strings");
        let checksum = checksum(&[tenant.as_bytes(), account.as_bytes()]);
        let mut statement = self
            .connection
            .prepare_cached("INSERT OR REPLACE INTO usage VALUES (?1, ?2, ?3)")?;
        statement
            .execute(params![tenant, account, checksum])
            .map(drop)
    }

    pub fn sessions(&self) -> Result<Vec<SessionRow>> {
        let mut query = self
            .connection
            .prepare(&format!("{SELECT_SESSIONS} ORDER BY id"))?;
        query.query_map([], session_row)?.collect()
    }

    pub fn session(&self, key: &str) -> Result<Option<SessionRow>> {
        let query = format!("{SELECT_SESSIONS} WHERE label = ?1");
        self.connection
            .prepare_cached(&query)?
            .query_row([key], session_row)
            .optional()
    }

    /// Hands each of a session's entries to `visit`, in order, with its checksum.
    pub fn for_each_entry(&self, session: i64, mut visit: impl FnMut(&[u8], &[u8])) -> Result<()> {
        let query = "SELECT checksum, body FROM entries WHERE session = ?1 ORDER BY rowid";
        let mut query = self.connection.prepare_cached(query)?;
        let mut rows = query.query([session])?;
        while let Some(row) = rows.next()? {
            visit(bytes_of(row, 0), bytes_of(row, 1));
        }
        Ok(())
    }

    /// Replays a session's log, or says how it is damaged.
    pub fn read(&self, row: &SessionRow) -> Result<std::result::Result<StoredVersion, String>> {
        let mut stored = StoredVersion::default();
        let mut images = ImageTable::default();
        let mut damage = row
            .summary
            .is_none()
            .then(|| "its row fails its checksum".to_owned());
        self.for_each_entry(row.id, |expected, body| {
            let log = &mut stored.log;
            log.last_entry = checksum(&[&log.last_entry, body]);
            if damage.is_some() {
            } else if log.last_entry != expected {
                damage = Some("an entry fails its checksum".into());
            } else {
                match entry::replay(body, &mut stored.contents, &mut images) {
                    Ok(bytes) => log.add(bytes),
                    Err(cause) => damage = Some(cause),
                }
            }
        })?;
        if stored.log.last_entry != row.last_entry {
            damage.get_or_insert("its last entries are missing".into());
        }
        Ok(damage.map_or(Ok(stored), Err))
    }

    /// Stores `new`, as one more entry if the log still ends with `old`. A stored policy is kept.
    pub fn write(
        &self,
        key: &str,
        mut summary: Summary,
        old: Option<&StoredVersion>,
        new: &SessionContents,
    ) -> Result<LogPosition> {
        let row = self.session(key)?;
        if let Some(stored) = row.as_ref().and_then(|row| row.summary) {
            summary.policy = stored.policy;
        }
        let continued = row.as_ref().zip(old).filter(|(row, old)| {
            row.last_entry == old.log.last_entry && !is_mostly_garbage(old.log, new)
        });
        let (id, entry, mut log) = match continued {
            Some((row, old)) => (Some(row.id), entry::encode(&old.contents, new), old.log),
            None => {
                if let Some(row) = &row {
                    self.delete(row.id)?;
                }
                (
                    None,
                    entry::encode(&SessionContents::default(), new),
                    LogPosition::default(),
                )
            }
        };
        log.last_entry = checksum(&[&log.last_entry, &entry.body]);
        log.add(entry.content_bytes);
        summary.bytes = log.bytes as u64;
        let id = self.write_row(id, key, summary, log.last_entry)?;
        let mut insert = self
            .connection
            .prepare_cached("INSERT INTO entries VALUES (?1, ?2, ?3)")?;
        insert.execute(params![id, log.last_entry, entry.body])?;
        Ok(log)
    }

    pub fn set_summary(&self, row: &SessionRow, summary: Summary) -> Result<()> {
        self.write_row(Some(row.id), &row.key, summary, row.last_entry)
            .map(drop)
    }

    /// Updates the row with this id, or inserts one. Returns the id.
    fn write_row(
        &self,
        id: Option<i64>,
        key: &str,
        summary: Summary,
        last_entry: Checksum,
    ) -> Result<i64> {
        let summary = serde_json::to_string(&summary).expect("its keys are strings");
        let checksum = checksum(&[key.as_bytes(), summary.as_bytes(), &last_entry]);
        let Some(id) = id else {
            let insert = "INSERT INTO sessions VALUES (NULL, ?1, ?2, ?3, ?4)";
            return self
                .connection
                .prepare_cached(insert)?
                .insert(params![key, summary, last_entry, checksum]);
        };
        let update =
            "UPDATE sessions SET summary = ?2, last_entry = ?3, checksum = ?4 WHERE id = ?1";
        self.connection
            .prepare_cached(update)?
            .execute(params![id, summary, last_entry, checksum])?;
        Ok(id)
    }

    pub fn delete(&self, id: i64) -> Result<()> {
        self.connection
            .prepare_cached("DELETE FROM sessions WHERE id = ?1")?
            .execute([id])?;
        if !self.leaves_entries {
            self.connection
                .prepare_cached("DELETE FROM entries WHERE session = ?1")?
                .execute([id])?;
        }
        Ok(())
    }
}

/// Whether rewinds and replacements have made a log much longer than `contents` would be alone.
fn is_mostly_garbage(log: LogPosition, contents: &SessionContents) -> bool {
    let size = contents.conversation.size();
    let values = size.values + contents.conversation.turns.len();
    let image_bytes =
        size.image_bytes + bytes_of_stray_images(&contents.conversation, &contents.images);
    let needed = size.text_bytes
        + image_bytes
        + BYTES_PER_VALUE * values
        + size_of_val(&contents.tokens[..]);
    log.bytes > MIN_REWRITTEN_BYTES.max(2 * needed.max(log.first_entry_bytes))
}
