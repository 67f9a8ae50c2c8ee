//! Sessions that are only in the store. Each costs a few hundred bytes and has no actor, until it is
//! looked up and loaded. Admin messages reach it as they reach any other.

use std::collections::{BTreeSet, HashMap};
use std::time::{Duration, SystemTime};

use crate::{Activity, SessionId, SessionInfo, StoredSession};

pub(super) struct Unloaded {
    pub session: StoredSession,
    pub is_paused: bool,
}

#[derive(Default)]
pub(super) struct StoredSessions {
    sessions: HashMap<SessionId, Unloaded>,
    /// Least recently used first.
    by_last_use: BTreeSet<(SystemTime, SessionId)>,
    evictable_len: usize,
}

impl Unloaded {
    pub fn idle(&self) -> Duration {
        self.session.last_used.elapsed().unwrap_or_default()
    }

    pub fn info(&self) -> SessionInfo {
        SessionInfo {
            id: self.session.id,
            label: Some(self.session.name.label.clone()),
            tenant: self.session.name.tenant.name().into(),
            state: if self.is_paused {
                Activity::Paused
            } else {
                Activity::Idle
            },
            history_tokens: self.session.history_tokens,
            cached_tokens: 0,
            kv_bytes: 0,
            kv_peak_bytes: 0,
            host_bytes: 0,
            tokens_per_second: 0.0,
            busy: false,
            idle: self.idle(),
            policy: self.session.policy,
        }
    }
}

impl StoredSessions {
    pub fn insert(&mut self, unloaded: Unloaded) {
        let session = &unloaded.session;
        let key = (session.last_used, session.id);
        self.by_last_use.insert(key);
        self.evictable_len += usize::from(session.is_evictable);
        self.sessions.insert(session.id, unloaded);
    }

    pub fn remove(&mut self, id: SessionId) -> Option<Unloaded> {
        let unloaded = self.sessions.remove(&id)?;
        let key = (unloaded.session.last_used, id);
        self.by_last_use.remove(&key);
        self.evictable_len -= usize::from(unloaded.session.is_evictable);
        Some(unloaded)
    }

    pub fn get(&self, id: SessionId) -> Option<&Unloaded> {
        self.sessions.get(&id)
    }

    pub fn get_mut(&mut self, id: SessionId) -> Option<&mut Unloaded> {
        self.sessions.get_mut(&id)
    }

    pub fn len(&self) -> usize {
        self.sessions.len()
    }

    pub fn evictable_len(&self) -> usize {
        self.evictable_len
    }

    pub fn infos(&self) -> Vec<SessionInfo> {
        self.sessions.values().map(Unloaded::info).collect()
    }

    pub fn resume_all(&mut self) {
        for unloaded in self.sessions.values_mut() {
            unloaded.is_paused = false;
        }
    }

    /// Those that have been idle this long, longest first.
    pub fn idle_for(&self, time: Duration) -> impl Iterator<Item = SessionId> {
        let ids = self.by_last_use.iter().map(|(_, id)| *id);
        ids.take_while(move |id| self.sessions[id].idle() >= time)
    }
}
