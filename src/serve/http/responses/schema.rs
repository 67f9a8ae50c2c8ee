//! The layout of the database of responses, which docs/responses.md describes.

/// Each takes a database from the version of its index to the next. A new database gets them all.
pub(super) const MIGRATIONS: [&str; 2] = [TABLES, TENANTS];

/// The triggers count what conversations take: their JSON, and 400 bytes a row for keys and indices.
const TABLES: &str = "
    CREATE TABLE threads (id TEXT PRIMARY KEY, conversation TEXT, last_used INTEGER NOT NULL) STRICT;
    CREATE TABLE responses (
        id TEXT PRIMARY KEY,
        thread TEXT NOT NULL REFERENCES threads ON DELETE CASCADE,
        parent TEXT,
        session_key BLOB NOT NULL,
        session_label TEXT NOT NULL,
        is_running INTEGER NOT NULL,
        object TEXT
    ) STRICT;
    CREATE TABLE items (
        position INTEGER PRIMARY KEY,
        thread TEXT NOT NULL REFERENCES threads ON DELETE CASCADE,
        owner TEXT NOT NULL,
        is_input INTEGER NOT NULL,
        id TEXT NOT NULL,
        object TEXT NOT NULL
    ) STRICT;
    CREATE INDEX threads_by_use ON threads (last_used);
    CREATE INDEX trees_by_use ON threads (last_used) WHERE conversation IS NULL;
    CREATE INDEX responses_by_thread ON responses (thread, is_running);
    CREATE INDEX responses_by_parent ON responses (parent);
    CREATE INDEX items_by_thread ON items (thread);
    CREATE INDEX items_by_owner ON items (owner);
    CREATE INDEX items_by_id ON items (id);
    CREATE TABLE usage (conversation_bytes INTEGER NOT NULL) STRICT;
    INSERT INTO usage VALUES (0);
    CREATE TRIGGER item_added AFTER INSERT ON items WHEN new.owner GLOB 'conv_*'
        BEGIN UPDATE usage SET conversation_bytes = conversation_bytes + octet_length(new.object) + 400; END;
    CREATE TRIGGER item_removed AFTER DELETE ON items WHEN old.owner GLOB 'conv_*'
        BEGIN UPDATE usage SET conversation_bytes = conversation_bytes - octet_length(old.object) - 400; END;
    CREATE TRIGGER conversation_added AFTER INSERT ON threads WHEN new.conversation NOT NULL
        BEGIN UPDATE usage SET conversation_bytes = conversation_bytes + octet_length(new.conversation) + 400; END;
    CREATE TRIGGER conversation_changed AFTER UPDATE OF conversation ON threads
        BEGIN UPDATE usage SET conversation_bytes = conversation_bytes + octet_length(new.conversation) - octet_length(old.conversation); END;
    CREATE TRIGGER conversation_removed AFTER DELETE ON threads WHEN old.conversation NOT NULL
        BEGIN UPDATE usage SET conversation_bytes = conversation_bytes - octet_length(old.conversation) - 400; END;";
/// Gives each thread a tenant, and counts each thread's and each tenant's bytes in the same way.
const TENANTS: &str = "
    ALTER TABLE threads ADD COLUMN tenant TEXT NOT NULL DEFAULT 'default';
    ALTER TABLE threads ADD COLUMN bytes INTEGER NOT NULL DEFAULT 0;
    DROP INDEX trees_by_use;
    CREATE INDEX threads_by_tenant ON threads (tenant, conversation IS NULL, last_used);
    CREATE TABLE tenants (name TEXT PRIMARY KEY, bytes INTEGER NOT NULL) STRICT;
    CREATE TRIGGER thread_resized AFTER UPDATE OF bytes ON threads
        BEGIN INSERT INTO tenants VALUES (new.tenant, new.bytes - old.bytes) ON CONFLICT DO UPDATE SET bytes = bytes + excluded.bytes; END;
    CREATE TRIGGER thread_removed AFTER DELETE ON threads
        BEGIN UPDATE tenants SET bytes = bytes - old.bytes WHERE name = old.tenant; END;
    CREATE TRIGGER thread_counted AFTER INSERT ON threads
        BEGIN UPDATE threads SET bytes = coalesce(octet_length(new.conversation), 0) + 400 WHERE id = new.id; END;
    CREATE TRIGGER thread_recounted AFTER UPDATE OF conversation ON threads
        BEGIN UPDATE threads SET bytes = bytes + octet_length(new.conversation) - octet_length(old.conversation) WHERE id = new.id; END;
    CREATE TRIGGER item_counted AFTER INSERT ON items
        BEGIN UPDATE threads SET bytes = bytes + octet_length(new.object) + 400 WHERE id = new.thread; END;
    CREATE TRIGGER item_uncounted AFTER DELETE ON items
        BEGIN UPDATE threads SET bytes = bytes - octet_length(old.object) - 400 WHERE id = old.thread; END;
    CREATE TRIGGER response_counted AFTER INSERT ON responses
        BEGIN UPDATE threads SET bytes = bytes + octet_length(new.object) + 400 WHERE id = new.thread; END;
    CREATE TRIGGER response_recounted AFTER UPDATE OF object ON responses
        BEGIN UPDATE threads SET bytes = bytes + coalesce(octet_length(new.object), 0) - coalesce(octet_length(old.object), 0) WHERE id = new.thread; END;
    CREATE TRIGGER response_uncounted AFTER DELETE ON responses
        BEGIN UPDATE threads SET bytes = bytes - coalesce(octet_length(old.object), 0) - 400 WHERE id = old.thread; END;
    UPDATE threads SET bytes = coalesce(octet_length(conversation), 0) + 400
        + (SELECT coalesce(sum(octet_length(object) + 400), 0) FROM items WHERE thread = threads.id)
        + (SELECT coalesce(sum(coalesce(octet_length(object), 0) + 400), 0) FROM responses WHERE thread = threads.id);";

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_was_stored_before_tenants_is_the_default_tenants_and_deleting_it_empties_the_count() {
        let connection = rusqlite::Connection::open_in_memory().unwrap();
        let run = |statements: &str| connection.execute_batch(statements).unwrap();
        let bytes = || {
            connection
                .query_row(
                    "SELECT bytes FROM tenants WHERE name = 'default'",
                    [],
                    |row| row.get::<_, i64>(0),
                )
                .unwrap()
        };
        run(TABLES);
        run("PRAGMA foreign_keys = ON; INSERT INTO threads VALUES ('r', NULL, 1), ('conv_c', '{}', 1);
            INSERT INTO responses VALUES ('r', 'r', NULL, x'', '', 0, '{1}'); INSERT INTO items VALUES (NULL, 'r', 'r', 1, 'i', '{12}');");

        run(TENANTS);
        assert_eq!(bytes(), 4 * 400 + 2 + 3 + 4);
        run("UPDATE responses SET object = NULL; DELETE FROM threads WHERE id = 'conv_c';");
        assert_eq!(bytes(), 3 * 400 + 4);
        run("DELETE FROM threads");
        assert_eq!(bytes(), 0);
    }
}
