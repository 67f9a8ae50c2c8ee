//! Which sessions are in memory. `max_sessions` and the history budget limit those.
//!
//! A labelled session that no handle refers to can leave memory, least recently used first. An
//! evictable one is closed. Any other is never closed for room, but with a store it can be unloaded:
//! its actor stops, and the next lookup loads it again. The tenant with the most sessions for its weight gives way
//! first. A tenant's own limits on sessions and on storage close only its own evictable sessions.

use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use ractor::ActorId;

use super::State;
use super::stored::Unloaded;
use super::table::Entry;
use crate::protocol::{
    Answer, Attachment, EngineLink, LoadRequest, Lookup, SessionMessage, SessionRecord, SessionRef,
};
use crate::{
    CacheSalt, Error, ImageSpan, SessionId, SessionInit, Stored, StoredName, StoredSession, Target,
    Tenant, TenantLimit,
};

/// So that a tick stays short when a whole store has expired while the runtime was down.
const MAX_EXPIRIES_A_TICK: usize = 4096;

impl State {
    /// Handles are made only here on the supervisor's task, so a session that has none gets none
    /// while it is being evicted.
    pub(super) fn look_up(
        &mut self,
        name: StoredName,
        engine: Arc<EngineLink>,
    ) -> Result<Lookup, Error> {
        let id = self.sessions.id_of(name.tenant.id, &name.label)?;
        Ok(match self.sessions.find(id.into())? {
            Entry::Stored(id) => Lookup::Stored(id),
            Entry::Loaded(record) => {
                self.sessions.set_released(record.id, None);
                Lookup::Loaded(SessionRef::new(record, engine, false))
            }
        })
    }

    /// Called when the last handle on a labelled session may be gone.
    pub(super) fn on_released(&mut self, id: SessionId) {
        let Ok(Entry::Loaded(record)) = self.sessions.find(id.into()) else {
            return;
        };
        if record.has_handles() {
            return;
        }
        if record.is_evictable && record.log.lock().tokens().is_empty() {
            self.close(id, false, None);
        } else {
            self.sessions.set_released(id, Some(Instant::now()));
        }
        let tenant = &record.tenant;
        if let Some(most) = tenant.policy().max_stored_bytes {
            while tenant.stored_bytes() > most
                && tenant.stored_bytes_of(Stored::EvictableSessions) > 0
                && self.close_evictable_of(tenant)
            {}
        }
    }

    /// Closes a tenant's least recently used evictable session. Says whether it had one without a handle.
    fn close_evictable_of(&mut self, tenant: &Tenant) -> bool {
        let loaded = || {
            Some(
                self.sessions
                    .least_recently_released(Some(tenant), true)?
                    .0
                    .id,
            )
        };
        let found = self
            .sessions
            .least_recently_stored(Some(tenant))
            .or_else(loaded);
        if let Some(id) = found {
            self.close(id, false, None);
        }
        found.is_some()
    }

    pub(super) async fn load(&mut self, request: LoadRequest) {
        let loaded = self.load_record(
            request.id,
            request.tokens,
            request.images,
            request.cache_salt,
            request.attachment,
        );
        let handle = loaded
            .await
            .map(|record| SessionRef::new(record, request.engine, false));
        request.answer.send(handle);
    }

    async fn load_record(
        &mut self,
        id: SessionId,
        tokens: Vec<u32>,
        images: Vec<ImageSpan>,
        cache_salt: CacheSalt,
        attachment: Attachment,
    ) -> Result<Arc<SessionRecord>, Error> {
        if self.sessions.stored.get(id).is_none() {
            return Err(Error::UnknownSession(Target::Id(id)));
        }
        self.ensure_room(true)?;
        let unloaded = self.sessions.remove_stored(id).expect("it is stored");
        let idle = unloaded.idle();
        let init = SessionInit {
            tenant: unloaded.session.name.tenant,
            label: Some(unloaded.session.name.label),
            is_evictable: unloaded.session.is_evictable,
            tokens,
            images,
            policy: unloaded.session.policy,
            cache_salt,
            attachment,
        };
        let record = Arc::new(SessionRecord::new(id, init, unloaded.session.bytes));
        record.log.lock().set_idle(idle);
        record.scheduling.lock().paused = unloaded.is_paused;
        self.sessions.insert(record.clone());
        self.start_actor(id, None).await?;
        Ok(record)
    }

    /// Makes room for a new session if the table is full.
    pub(super) fn ensure_room_for(&mut self, init: &SessionInit) -> Result<(), Error> {
        if let Some(most) = init.tenant.policy().max_sessions {
            while self.sessions.count_of(&init.tenant) >= most {
                if !self.close_evictable_of(&init.tenant) {
                    return Err(init.tenant.refuse(TenantLimit::Sessions, most as u64));
                }
            }
        }
        // Evictable sessions in the store count too, or every restart would add to them.
        let stored = &self.sessions.stored;
        if init.is_evictable
            && self.sessions.loaded + stored.evictable_len() >= self.max_sessions
            && let Some(oldest) = self.sessions.least_recently_stored(None)
        {
            self.close(oldest, false, None);
        }
        // A permanent session may not unload another, or their number would be unbounded.
        let is_permanent = init.label.is_some() && !init.is_evictable;
        self.ensure_room(!is_permanent)
    }

    fn ensure_room(&mut self, may_unload: bool) -> Result<(), Error> {
        if self.sessions.loaded < self.max_sessions || self.evict_one(may_unload).is_some() {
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
            Some(actor) => {
                self.sessions.evictions.insert(actor, answer);
            }
            None => answer.send(false),
        }
    }

    /// Returns the actor that is now stopping.
    fn evict_one(&mut self, may_unload: bool) -> Option<ActorId> {
        if let Some((record, actor)) = self.sessions.least_recently_released(None, true) {
            self.close(record.id, false, None);
            return Some(actor.get_id());
        }
        if !may_unload || self.store.is_none() {
            return None;
        }
        let (record, actor) = self.sessions.least_recently_released(None, false)?;
        let is_paused = record.scheduling.lock().paused;
        let policy = record.policy();
        let log = record.log.lock();
        let session = StoredSession {
            id: record.id,
            name: record
                .stored_name()
                .expect("only labelled sessions are released"),
            is_evictable: false,
            policy,
            history_tokens: log.tokens().len(),
            bytes: record.take_stored_bytes(),
            last_used: SystemTime::now() - log.idle().unwrap_or_default(),
        };
        drop(log);
        self.sessions.unload(Unloaded { session, is_paused });
        let _ = actor.cast(SessionMessage::Close);
        Some(actor.get_id())
    }

    /// Closes the sessions that have been idle this long.
    pub(super) fn expire(&mut self, after: Duration) {
        let is_due = |record: &&Arc<SessionRecord>| record.log.lock().idle() >= Some(after);
        let loaded: Vec<_> = self.sessions.records().filter(is_due).cloned().collect();
        for record in loaded {
            if let Ok(_guard) = record.claim.try_write() {
                self.close(record.id, true, None);
            }
        }
        let stored = self.sessions.stored.idle_for(after);
        for id in stored.take(MAX_EXPIRIES_A_TICK).collect::<Vec<_>>() {
            self.close(id, true, None);
        }
    }
}
