//! The thread that owns the state folder's database.

use std::time::{Duration, Instant};

use super::database::Database;
use super::state::{Changes, LogPosition, Queue, Read, StoredVersion};
use crate::Error;

/// How often the folder is checked, deleted text is erased, and failed writes are tried again.
const MAINTENANCE_PERIOD: Duration = Duration::from_secs(1);

/// Returns when the queue has been closed.
pub(super) fn run(queue: &Queue, mut database: Database) {
    let mut next_maintenance = Instant::now() + MAINTENANCE_PERIOD;
    loop {
        let mut pending = queue.pending.lock();
        queue
            .has_news
            .wait_while_until(&mut pending, |pending| !pending.is_due, next_maintenance);
        let mut changes = std::mem::take(&mut pending.changes);
        let waiters = std::mem::take(&mut pending.waiters);
        let reads = std::mem::take(&mut pending.reads);
        let is_last = pending.is_closed;
        pending.is_due = false;
        drop(pending);

        // Nobody waits for some accounts, and computed tokens change with no reply.
        if is_last || Instant::now() >= next_maintenance {
            database.add_changed_accounts(&mut changes);
        }
        let written = if changes.is_empty() {
            Ok(())
        } else {
            database.write(&changes)
        };
        if written.is_err() {
            set_health(queue, written.clone());
        } else if is_last || Instant::now() >= next_maintenance {
            let has_failed = queue.failure.lock().is_some();
            set_health(queue, database.maintain(has_failed));
        }
        if Instant::now() >= next_maintenance {
            next_maintenance = Instant::now() + MAINTENANCE_PERIOD;
        }

        // An admin's change that failed is not made, so it is not tried again.
        for write in changes.admin.drain(..) {
            (write.done)(written.clone());
        }
        for (tenant, done) in changes.erased.drain(..) {
            done(
                written
                    .clone()
                    .and_then(|()| database.erase_files_of(&tenant)),
            );
        }
        for read in reads {
            answer_read(read, &changes, &database);
        }
        if written.is_err() {
            requeue(queue, changes);
        }
        for waiter in waiters {
            let _ = waiter.send(written.clone());
        }
        if is_last {
            return;
        }
    }
}

fn answer_read(read: Read, changes: &Changes, database: &Database) {
    if read.reply.is_closed() {
        return;
    }
    // A put is newer than the database if it failed to be written.
    let outcome = match changes.puts.get(&read.session) {
        Some(put) => Ok(Ok(StoredVersion {
            contents: put.contents.clone(),
            log: LogPosition::default(),
        })),
        None => database.read(&read.name),
    };
    let _ = read.reply.send(outcome);
}

/// Changes that failed go out with the next ones, unless those replace them.
fn requeue(queue: &Queue, failed: Changes) {
    let newer = &mut queue.pending.lock().changes;
    newer.forgotten.extend(failed.forgotten);
    for (session, put) in failed.puts {
        if !newer.forgotten.contains_key(&session) {
            newer.puts.entry(session).or_insert(put);
        }
    }
}

fn set_health(queue: &Queue, outcome: Result<(), Error>) {
    let before = std::mem::replace(&mut *queue.failure.lock(), outcome.clone().err());
    match (before, outcome) {
        (None, Err(failure)) => tracing::error!(%failure, "the state folder cannot be written"),
        (Some(_), Ok(())) => tracing::warn!("the state folder can be written again"),
        _ => {}
    }
}
