//! The tables of stored responses and conversations.
//!
//! A *thread* is a conversation, or a response with all that descend from it. Each item is stored once, with the response or the
//! conversation that owns it, so a chain takes room in proportion to its length. Threads expire and are evicted whole.

use std::cell::Cell;

use actorlm_actors::{Stored, Tenant};
use rusqlite::{Connection, OptionalExtension, Params, Row, params};
use serde_json::Value;

use crate::serve::{ApiError, ErrorKind};
use crate::wire::items::Item;

/// The ids of a response and its ancestors, or for any other id just that.
const LINEAGE: &str = "WITH RECURSIVE lineage (id) AS (SELECT ?1 UNION ALL SELECT parent FROM responses JOIN lineage USING (id) WHERE parent NOT NULL)";
const IS_IDLE: &str =
    "NOT EXISTS (SELECT 1 FROM responses WHERE thread = threads.id AND is_running = 1)";
/// The most that the items before a response may take, and that one page of a list may.
const MAX_HISTORY_BYTES: usize = 64 << 20;
const MAX_PAGE_BYTES: usize = 8 << 20;

impl From<rusqlite::Error> for ApiError {
    fn from(cause: rusqlite::Error) -> Self {
        let message = format!(
            "stored responses cannot be read or written: {cause}; check the state folder, or send store: false"
        );
        Self::new(ErrorKind::FailedPrecondition, message)
    }
}

pub(super) fn not_found(what: &str, id: &str) -> ApiError {
    ApiError::new(
        ErrorKind::NotFound,
        format!(
            "there is no {what} {id:.100}; it was never stored, or has been deleted or has expired"
        ),
    )
}

pub(super) struct StoredResponse {
    pub thread: String,
    pub session_key: Vec<u8>,
    pub session_label: String,
    pub is_running: bool,
    pub has_children: bool,
    pub object: String,
}

pub(super) struct NewResponse {
    pub id: String,
    pub thread: String,
    pub parent: Option<String>,
    pub session_key: Vec<u8>,
    pub session_label: String,
    pub object: String,
}

/// Which items to list.
pub(super) struct Page {
    pub after: Option<String>,
    pub limit: usize,
    pub is_ascending: bool,
}

/// The tables, within one transaction. Looking an id up finds only the tenant's own.
pub(super) struct Tables<'a> {
    pub connection: &'a Connection,
    /// In Unix milliseconds. A thread that was last used before `oldest` has expired.
    pub now: i64,
    pub oldest: i64,
    pub quota_bytes: u64,
    pub tenant: &'a Tenant,
    /// Whether other tenants' threads may have been deleted.
    pub has_deleted_others: Cell<bool>,
}

impl Tables<'_> {
    fn execute(&self, statement: &str, values: impl Params) -> rusqlite::Result<usize> {
        self.connection.prepare_cached(statement)?.execute(values)
    }

    fn one<T>(
        &self,
        query: &str,
        values: impl Params,
        read: impl FnOnce(&Row<'_>) -> rusqlite::Result<T>,
    ) -> rusqlite::Result<Option<T>> {
        self.connection
            .prepare_cached(query)?
            .query_row(values, read)
            .optional()
    }

    fn number(&self, query: &str, values: impl Params) -> rusqlite::Result<u64> {
        let number = self.one(query, values, |row| row.get::<_, Option<i64>>(0))?;
        Ok(number.flatten().unwrap_or(0) as u64)
    }

    pub fn response(&self, id: &str) -> Result<StoredResponse, ApiError> {
        let query = "SELECT thread, session_key, session_label, is_running, EXISTS (SELECT 1 FROM responses WHERE parent = ?1), object
            FROM responses JOIN threads ON thread = threads.id WHERE responses.id = ?1 AND object NOT NULL AND last_used >= ?2 AND tenant = ?3";
        let stored = self.one(query, params![id, self.oldest, self.tenant.name()], |row| {
            Ok(StoredResponse {
                thread: row.get(0)?,
                session_key: row.get(1)?,
                session_label: row.get(2)?,
                is_running: row.get(3)?,
                has_children: row.get(4)?,
                object: row.get(5)?,
            })
        })?;
        stored.ok_or_else(|| not_found("response", id))
    }

    pub fn conversation(&self, id: &str) -> Result<String, ApiError> {
        let query = "SELECT conversation FROM threads WHERE id = ?1 AND conversation NOT NULL AND last_used >= ?2 AND tenant = ?3";
        self.one(query, params![id, self.oldest, self.tenant.name()], |row| {
            row.get(0)
        })?
        .ok_or_else(|| not_found("conversation", id))
    }

    /// Makes or changes a conversation, without its items.
    pub fn put_conversation(&self, id: &str, object: &Value) -> Result<(), ApiError> {
        let statement = "INSERT INTO threads VALUES (?1, ?2, ?3, ?4, 0) ON CONFLICT DO UPDATE SET conversation = ?2, last_used = ?3";
        self.execute(
            statement,
            params![id, object.to_string(), self.now, self.tenant.name()],
        )?;
        Ok(())
    }

    /// Starts a thread's retention anew. If there is no such thread, it makes one for responses.
    pub fn touch(&self, thread: &str) -> rusqlite::Result<()> {
        let statement = "INSERT INTO threads VALUES (?1, NULL, ?2, ?3, 0) ON CONFLICT DO UPDATE SET last_used = ?2";
        self.execute(statement, params![thread, self.now, self.tenant.name()])
            .map(drop)
    }

    pub fn add_items(
        &self,
        thread: &str,
        owner: &str,
        items: &[Item],
        is_input: bool,
    ) -> rusqlite::Result<()> {
        for item in items {
            let values = params![thread, owner, is_input, item.id(), item.0.to_string()];
            self.execute(
                "INSERT INTO items VALUES (NULL, ?1, ?2, ?3, ?4, ?5)",
                values,
            )?;
        }
        self.touch(thread)
    }

    pub fn begin_response(&self, response: &NewResponse, input: &[Item]) -> rusqlite::Result<()> {
        self.touch(&response.thread)?;
        let NewResponse {
            id,
            thread,
            parent,
            session_key,
            session_label,
            object,
        } = response;
        let values = params![id, thread, parent, session_key, session_label, object];
        self.execute(
            "INSERT INTO responses VALUES (?1, ?2, ?3, ?4, ?5, 1, ?6)",
            values,
        )?;
        self.add_items(thread, id, input, true)
    }

    pub fn end_response(
        &self,
        id: &str,
        thread: &str,
        object: &str,
        output: &[Item],
    ) -> rusqlite::Result<()> {
        match self.execute(
            "UPDATE responses SET is_running = 0, object = ?2 WHERE id = ?1",
            [id, object],
        )? {
            // Its tenant has been erased meanwhile.
            0 => Ok(()),
            _ => self.add_items(thread, id, output, false),
        }
    }

    /// Marks the responses that a server was killed in the middle of.
    pub fn fail_running(&self) -> rusqlite::Result<()> {
        let statement = "UPDATE responses SET is_running = 0, object = json_set(object, '$.status', 'failed', '$.error',
            json_object('code', 'server_error', 'message', 'the server stopped before the response ended')) WHERE is_running = 1";
        self.execute(statement, []).map(drop)
    }

    /// Its items stay for as long as a later response builds on them.
    pub fn delete_response(&self, id: &str) -> rusqlite::Result<()> {
        self.execute(
            "UPDATE responses SET object = NULL, is_running = 0 WHERE id = ?1",
            [id],
        )?;
        let delete = "DELETE FROM responses WHERE id = ?1 AND object IS NULL AND NOT EXISTS (SELECT 1 FROM responses WHERE parent = ?1) RETURNING parent";
        let mut id = id.to_owned();
        while let Some(parent) = self.one(delete, [&id], |row| row.get::<_, Option<String>>(0))? {
            self.execute("DELETE FROM items WHERE owner = ?1", [&id])?;
            match parent {
                Some(parent) => id = parent,
                None => return self.delete_thread(&id),
            }
        }
        Ok(())
    }

    pub fn delete_thread(&self, id: &str) -> rusqlite::Result<()> {
        self.execute("DELETE FROM threads WHERE id = ?1", [id])
            .map(drop)
    }

    /// An item with this id, of this owner or of any.
    pub fn item(&self, id: &str, owner: Option<&str>) -> Result<String, ApiError> {
        let query = "SELECT object FROM items JOIN threads ON thread = threads.id WHERE items.id = ?1 AND owner = coalesce(?2, owner) AND last_used >= ?3 AND tenant = ?4 LIMIT 1";
        self.one(
            query,
            params![id, owner, self.oldest, self.tenant.name()],
            |row| row.get(0),
        )?
        .ok_or_else(|| not_found("item", id))
    }

    pub fn delete_item(&self, id: &str, owner: &str) -> Result<(), ApiError> {
        match self.execute(
            "DELETE FROM items WHERE id = ?1 AND owner = ?2",
            [id, owner],
        )? {
            0 => Err(not_found("item", id)),
            _ => Ok(()),
        }
    }

    /// The JSON of a conversation's items, or of those of a response and its ancestors. `reserve` first hears how many bytes that is.
    pub fn history(
        &self,
        id: &str,
        reserve: impl FnOnce(usize) -> Result<(), ApiError>,
    ) -> Result<Vec<String>, ApiError> {
        let bytes = self.number(
            &format!(
                "{LINEAGE} SELECT sum(octet_length(object)) FROM items WHERE owner IN lineage"
            ),
            [id],
        )? as usize;
        if bytes > MAX_HISTORY_BYTES {
            let cause = format!(
                "the items before this response take more than {} MiB; begin anew, from a summary",
                MAX_HISTORY_BYTES >> 20
            );
            return Err(ApiError::invalid(cause));
        }
        reserve(bytes)?;
        let mut query = self.connection.prepare_cached(&format!(
            "{LINEAGE} SELECT object FROM items WHERE owner IN lineage ORDER BY position"
        ))?;
        Ok(query
            .query_map([id], |row| row.get(0))?
            .collect::<Result<_, _>>()?)
    }

    /// A list, as JSON, of a conversation's items, or of all that a response was given.
    pub fn list_items(&self, id: &str, page: &Page) -> Result<String, ApiError> {
        let (beyond, order, mut bound) = if page.is_ascending {
            (">", "ASC", 0)
        } else {
            ("<", "DESC", i64::MAX)
        };
        if let Some(after) = &page.after {
            // Clients can give two items one id. Going on from the further one can never loop.
            let query = format!(
                "{LINEAGE} SELECT position FROM items WHERE owner IN lineage AND id = ?2 ORDER BY -position {order}"
            );
            bound = self
                .one(&query, [id, after], |row| row.get(0))?
                .ok_or_else(|| not_found("item", after))?;
        }
        let query = format!(
            "{LINEAGE} SELECT id, object FROM items WHERE position IN (SELECT position FROM items WHERE owner IN lineage
            AND (is_input OR owner != ?1) AND position {beyond} ?2 ORDER BY position {order} LIMIT ?3) ORDER BY position {order}"
        );
        let mut query = self.connection.prepare_cached(&query)?;
        let mut rows = query.query(params![id, bound, page.limit as i64 + 1])?;
        let mut listed = Vec::new();
        let mut bytes = 0;
        let mut has_more = false;
        while let Some(row) = rows.next()? {
            has_more = listed.len() == page.limit || bytes >= MAX_PAGE_BYTES;
            if has_more {
                break;
            }
            let object: String = row.get(1)?;
            bytes += object.len();
            listed.push((row.get(0)?, object));
        }
        Ok(item_list(&listed, has_more))
    }

    /// Deletes up to so many threads that have expired, and says how many it did.
    pub fn expire(&self, most: usize) -> rusqlite::Result<usize> {
        let statement = format!(
            "DELETE FROM threads WHERE id IN (SELECT id FROM threads WHERE last_used < ?1 AND {IS_IDLE} LIMIT ?2)"
        );
        self.has_deleted_others.set(true);
        self.execute(&statement, [self.oldest, most as i64])
    }

    /// Deletes up to so many of the tenant's threads, and says how many it did.
    pub fn delete_own_threads(&self, most: usize) -> rusqlite::Result<usize> {
        self.execute(
            "DELETE FROM threads WHERE id IN (SELECT id FROM threads WHERE tenant = ?1 LIMIT ?2)",
            params![self.tenant.name(), most as i64],
        )
    }

    /// Removes the tenant's name, unless it has stored something again.
    pub fn forget_tenant(&self) -> rusqlite::Result<()> {
        self.execute(
            "DELETE FROM tenants WHERE name = ?1 AND bytes = 0",
            [self.tenant.name()],
        )
        .map(drop)
    }

    pub fn own_bytes(&self) -> rusqlite::Result<u64> {
        self.number(
            "SELECT bytes FROM tenants WHERE name = ?1",
            [self.tenant.name()],
        )
    }

    pub fn bytes_of_tenants(&self) -> rusqlite::Result<Vec<(String, u64)>> {
        let mut query = self
            .connection
            .prepare_cached("SELECT name, bytes FROM tenants")?;
        query
            .query_map([], |row| Ok((row.get(0)?, row.get::<_, i64>(1)? as u64)))?
            .collect()
    }

    /// Refuses a transaction that has made the tenant's data grow past its limit.
    pub fn check_tenant_fits(&self) -> Result<(), ApiError> {
        self.tenant.check_not_draining()?;
        Ok(self.tenant.check_storage(
            self.own_bytes()?,
            self.tenant.stored_bytes_of(Stored::Responses),
        )?)
    }

    /// Evicts threads of responses other than `kept`, until the quota holds: those of the tenant that has the most bytes, least recently used first. Says whether it does.
    pub fn make_room(&self, kept: &str) -> rusqlite::Result<bool> {
        let used = "SELECT (page_count - freelist_count) * page_size FROM pragma_page_count, pragma_freelist_count, pragma_page_size";
        let evict = format!(
            "DELETE FROM threads WHERE id = (SELECT oldest FROM (SELECT tenants.bytes, (SELECT id FROM threads WHERE tenant = name AND (conversation IS NULL) = 1
                AND id != ?1 AND {IS_IDLE} ORDER BY last_used LIMIT 1) AS oldest FROM tenants) WHERE oldest NOT NULL ORDER BY bytes DESC LIMIT 1)"
        );
        while self.number(used, [])? > self.quota_bytes {
            self.has_deleted_others.set(true);
            if self.execute(&evict, [kept])? == 0 {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Conversations are never evicted, so they may take only half of the quota.
    pub fn check_conversations_fit(&self) -> Result<(), ApiError> {
        self.check_tenant_fits()?;
        if self.number("SELECT conversation_bytes FROM usage", [])? > self.quota_bytes / 2 {
            let cause =
                "conversations take their half of --response-quota; delete some, or raise it";
            return Err(ApiError::new(ErrorKind::Exhausted, cause));
        }
        Ok(self.make_room("").map(drop)?)
    }
}

/// A list of items, from the id and the JSON of each.
pub(super) fn item_list(items: &[(String, String)], has_more: bool) -> String {
    let [first_id, last_id] =
        [items.first(), items.last()].map(|item| Value::from(item.map_or("", |(id, _)| id)));
    let data = Vec::from_iter(items.iter().map(|(_, object)| object.as_str())).join(",");
    format!(
        r#"{{"object":"list","data":[{data}],"first_id":{first_id},"last_id":{last_id},"has_more":{has_more}}}"#
    )
}
