//! Which sessions are in memory. `max_sessions` and the history budget limit those.
//!
//! A labelled session that no handle refers to can give up its place, least recently used first. An
//! evictable one is closed. Any other is never closed for room, but with a store it can be unloaded:
//! its actor stops, and the next lookup loads it again.

use std::any::Any;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use ractor::ActorId;

use super::State;
use super::members::Entry;
use super::stored::Unloaded;
use crate::engine::Shared;
use crate::mailbox::Answer;
use crate::session::{self, Record};
use crate::{Error, Found, Seed, SessionHandle, SessionId, StoredSession, Target};

/// So that a tick stays short when a whole store has expired while the runtime was down.
const MAX_EXPIRIES_A_TICK: usize = 4096;

/// The history of a stored session, read so that it can have an actor again.
pub(crate) struct LoadRequest {
    pub id: SessionId,
    pub tokens: Vec<u32>,
    pub attachment: Arc<dyn Any + Send + Sync>,
    pub engine: Arc<Shared>,
    pub answer: Answer<Result<SessionHandle, Error>>,
}

impl State {
    /// Handles are made only here on the supervisor's task, so a session that has none gets none
    /// while it is being evicted.
    pub(super) fn look_up(&mut self, label: String, engine: Arc<Shared>) -> Result<Found, Error> {
        Ok(match self.members.find(label.into())? {
            Entry::Stored(id) => Found::Stored(id),
            Entry::Loaded(record) => {
                self.members.set_released(record.id, None);
                Found::Loaded(SessionHandle::new(record, engine, false))
            }
        })
    }

    /// Takes in that the last handle on a labelled session may be gone.
    pub(super) fn on_released(&mut self, id: SessionId) {
        let Ok(Entry::Loaded(record)) = self.members.find(id.into()) else {
            return;
        };
        if record.has_handles() {
            return;
        }
        if record.is_evictable && record.log.lock().tokens().is_empty() {
            self.close(id, false, None);
        } else {
            self.members.set_released(id, Some(Instant::now()));
        }
    }

    pub(super) async fn load(&mut self, request: LoadRequest) {
        let loaded = self.load_record(request.id, request.tokens, request.attachment);
        let handle = loaded
            .await
            .map(|record| SessionHandle::new(record, request.engine, false));
        request.answer.send(handle);
    }

    async fn load_record(
        &mut self,
        id: SessionId,
        tokens: Vec<u32>,
        attachment: Arc<dyn Any + Send + Sync>,
    ) -> Result<Arc<Record>, Error> {
        if self.members.stored.get(id).is_none() {
            return Err(Error::UnknownSession(Target::Id(id)));
        }
        self.ensure_place(true)?;
        let unloaded = self.members.stored.remove(id).expect("it is stored");
        let idle = unloaded.idle();
        let seed = Seed {
            label: Some(unloaded.session.label),
            is_evictable: unloaded.session.is_evictable,
            tokens,
            policy: unloaded.session.policy,
            attachment,
        };
        let record = Arc::new(Record::new(id, seed));
        record.log.lock().set_idle(idle);
        record.steering.lock().paused = unloaded.is_paused;
        self.members.insert(record.clone());
        self.incarnate(id, None).await?;
        Ok(record)
    }

    /// Frees a place for a new session if there is none.
    pub(super) fn ensure_place_for(&mut self, seed: &Seed) -> Result<(), Error> {
        // Evictable sessions in the store count too, or every restart would add to them.
        let stored = &self.members.stored;
        if seed.is_evictable
            && self.members.loaded + stored.evictable_len() >= self.max_sessions
            && let Some(oldest) = stored.least_recently_used_evictable()
        {
            self.close(oldest, false, None);
        }
        // If a session that is kept for good could push out another, their number would have no limit.
        let is_permanent = seed.label.is_some() && !seed.is_evictable;
        self.ensure_place(!is_permanent)
    }

    fn ensure_place(&mut self, may_unload: bool) -> Result<(), Error> {
        if self.members.loaded < self.max_sessions || self.evict_one(may_unload).is_some() {
            Ok(())
        } else {
            Err(Error::TooManySessions {
                limit: self.max_sessions,
            })
        }
    }

    /// Answers whether a session gave way, once its actor has stopped.
    pub(super) fn free_memory(&mut self, answer: Answer<bool>) {
        match self.evict_one(true) {
            Some(actor) => drop(self.members.evictions.insert(actor, answer)),
            None => answer.send(false),
        }
    }

    /// Returns the actor that is now stopping.
    fn evict_one(&mut self, may_unload: bool) -> Option<ActorId> {
        if let Some((record, actor)) = self.members.least_recently_released(true) {
            self.close(record.id, false, None);
            return Some(actor.get_id());
        }
        if !may_unload || self.store.is_none() {
            return None;
        }
        let (record, actor) = self.members.least_recently_released(false)?;
        let is_paused = record.steering.lock().paused;
        let policy = record.policy();
        let log = record.log.lock();
        let session = StoredSession {
            id: record.id,
            label: record
                .label
                .clone()
                .expect("only labelled sessions are released"),
            is_evictable: false,
            policy,
            history_tokens: log.tokens().len(),
            last_used: SystemTime::now() - log.idle().unwrap_or_default(),
        };
        drop(log);
        self.members.unload(Unloaded { session, is_paused });
        let _ = actor.cast(session::Message::Close);
        Some(actor.get_id())
    }

    /// Closes the sessions that have been idle this long.
    pub(super) fn expire(&mut self, after: Duration) {
        let is_due = |record: &&Arc<Record>| record.log.lock().idle() >= Some(after);
        let loaded: Vec<_> = self.members.records().filter(is_due).cloned().collect();
        for record in loaded {
            if let Ok(_turn) = record.turn.try_write() {
                self.close(record.id, true, None);
            }
        }
        let stored = self.members.stored.idle_for(after);
        for id in stored.take(MAX_EXPIRIES_A_TICK).collect::<Vec<_>>() {
            self.close(id, true, None);
        }
    }
}
