//! The open sessions: spawning them, finding them, restarting their actors and closing them.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::{Duration, Instant};

use ractor::{Actor, ActorId, ActorRef};

use super::State;
use super::stored::{StoredSessions, Unloaded};
use crate::memory::KvCache;
use crate::protocol::{
    Answer, NewSession, SessionMessage, SessionRecord, SessionRef, SpawnRequest, SupervisorMessage,
};
use crate::session::{SessionActor, SessionState};
use crate::{Error, Event, ReplyTo, SessionId, SessionInit, StoredSession, Target};

/// A session's first restarts in a row come at once, and later ones after a doubling delay.
const FREE_RESTARTS: u32 = 3;
const FIRST_DELAY: Duration = Duration::from_millis(50);
const LONGEST_DELAY: Duration = Duration::from_secs(5);
/// The back-off starts again once an actor has lived this long.
const STABLE_AFTER: Duration = Duration::from_secs(10);

struct LoadedSession {
    record: Arc<SessionRecord>,
    /// `None` while it waits to be restarted.
    actor: Option<ActorRef<SessionMessage>>,
    started: Instant,
    consecutive_deaths: u32,
    /// The admins who wait for its restart, and the one who waits for its end.
    restarters: Vec<ReplyTo<()>>,
    closer: Option<ReplyTo<usize>>,
    /// When the last handle on a labelled session was dropped, if it has none now.
    released_at: Option<Instant>,
}

impl Drop for LoadedSession {
    fn drop(&mut self) {
        self.record.end(Error::ShutDown);
    }
}

/// An open session.
pub(super) enum Entry {
    Loaded(Arc<SessionRecord>),
    /// Its history is only in the store.
    Stored(SessionId),
}

impl Entry {
    pub fn id(&self) -> SessionId {
        match self {
            Self::Loaded(record) => record.id,
            Self::Stored(id) => *id,
        }
    }
}

#[derive(Default)]
pub(super) struct SessionTable {
    /// The sessions in memory. A closed one stays until its actor has stopped.
    all: HashMap<SessionId, LoadedSession>,
    pub stored: StoredSessions,
    /// The labels of loaded and of stored sessions.
    labels: HashMap<String, SessionId>,
    actors: HashMap<ActorId, SessionId>,
    /// Labelled sessions without a handle, in the order of their release: the permanent ones, then the evictable.
    released: [BTreeSet<(Instant, SessionId)>; 2],
    /// Those who wait for an evicted session's actor to stop.
    pub evictions: HashMap<ActorId, Answer<bool>>,
    /// How many open sessions are in memory.
    pub loaded: usize,
    last_id: u64,
}

impl SessionTable {
    pub fn with_stored(stored: Vec<StoredSession>) -> Self {
        let mut sessions = Self::default();
        for session in stored {
            sessions.last_id = sessions.last_id.max(session.id.0);
            sessions.labels.insert(session.label.clone(), session.id);
            sessions.stored.insert(Unloaded {
                session,
                is_paused: false,
            });
        }
        sessions
    }

    pub fn find(&self, target: Target) -> Result<Entry, Error> {
        let id = match &target {
            Target::Id(id) => Some(*id),
            Target::Label(label) => self.labels.get(label).copied(),
        };
        let session = id.and_then(|id| match self.all.get(&id) {
            Some(LoadedSession { record, .. }) => {
                let is_open = record.check_open().is_ok();
                is_open.then(|| Entry::Loaded(record.clone()))
            }
            None => self.stored.get(id).map(|_| Entry::Stored(id)),
        });
        session.ok_or(Error::UnknownSession(target))
    }

    /// Adds a session that has no actor yet.
    pub fn insert(&mut self, record: Arc<SessionRecord>) {
        self.loaded += 1;
        if let Some(label) = &record.label {
            self.labels.insert(label.clone(), record.id);
        }
        let session = LoadedSession {
            record: record.clone(),
            actor: None,
            started: Instant::now(),
            consecutive_deaths: 0,
            restarters: Vec::new(),
            closer: None,
            released_at: None,
        };
        self.all.insert(record.id, session);
    }

    /// Replaces a session in memory by its summary. The caller stops its actor, whose end is then ignored.
    pub fn unload(&mut self, unloaded: Unloaded) {
        let id = unloaded.session.id;
        self.set_released(id, None);
        let session = self.all.remove(&id).expect("it is loaded");
        if let Some(actor) = &session.actor {
            self.actors.remove(&actor.get_id());
        }
        self.loaded -= 1;
        self.stored.insert(unloaded);
    }

    pub fn set_released(&mut self, id: SessionId, at: Option<Instant>) {
        let session = self.all.get_mut(&id).expect("it is loaded");
        let released = &mut self.released[usize::from(session.record.is_evictable)];
        if let Some(before) = std::mem::replace(&mut session.released_at, at) {
            released.remove(&(before, id));
        }
        if let Some(at) = at {
            released.insert((at, id));
        }
    }

    /// The session that should give way first. One that is being restarted is passed over.
    pub fn least_recently_released(
        &self,
        is_evictable: bool,
    ) -> Option<(Arc<SessionRecord>, ActorRef<SessionMessage>)> {
        let mut candidates = self.released[usize::from(is_evictable)].iter();
        candidates.find_map(|(_, id)| {
            let session = &self.all[id];
            let actor = session
                .actor
                .clone()
                .filter(|_| session.restarters.is_empty())?;
            Some((session.record.clone(), actor))
        })
    }

    pub fn records(&self) -> impl Iterator<Item = &Arc<SessionRecord>> {
        self.all
            .values()
            .map(|session| &session.record)
            .filter(|record| record.check_open().is_ok())
    }

    fn loaded_mut(&mut self, id: SessionId) -> &mut LoadedSession {
        self.all.get_mut(&id).expect("it is loaded")
    }

    /// Ends a session's actor by calling `kill`, and replies when the next one runs.
    pub fn restart(
        &mut self,
        id: SessionId,
        reply: ReplyTo<()>,
        kill: fn(&ActorRef<SessionMessage>),
    ) {
        let session = self.loaded_mut(id);
        session.restarters.retain(|reply| !reply.is_closed());
        session.restarters.push(reply);
        if let Some(actor) = &session.actor {
            kill(actor);
        }
    }
}

fn restart_delay(consecutive_deaths: u32) -> Duration {
    let doublings = consecutive_deaths.checked_sub(FREE_RESTARTS + 1);
    doublings.map_or(Duration::ZERO, |count| {
        LONGEST_DELAY.min(FIRST_DELAY * (1 << count.min(16)))
    })
}

impl State {
    pub(super) async fn spawn(
        &mut self,
        SpawnRequest {
            init,
            cache,
            engine,
            answer,
        }: SpawnRequest,
    ) {
        let spawned = self.register(init, cache).await.map(|record| NewSession {
            claim: record
                .claim
                .clone()
                .try_write_owned()
                .expect("nobody else knows of the session yet"),
            session: SessionRef::new(record, engine, true),
        });
        answer.send(spawned);
    }

    async fn register(
        &mut self,
        init: SessionInit,
        cache: Option<KvCache>,
    ) -> Result<Arc<SessionRecord>, Error> {
        self.scheduler.shared.check_not_draining()?;
        let label = init.label.clone();
        if let Some(label) = &label
            && self.sessions.labels.contains_key(label)
        {
            return Err(Error::LabelTaken(label.clone()));
        }
        self.ensure_room_for(&init)?;
        self.sessions.last_id += 1;
        let id = SessionId(self.sessions.last_id);
        let record = Arc::new(SessionRecord::new(id, init));
        self.sessions.insert(record.clone());
        self.start_actor(id, cache).await?;
        self.scheduler
            .events
            .publish(Event::Spawned { session: id, label });
        Ok(record)
    }

    /// It fails only if the supervisor is stopping.
    pub(super) async fn start_actor(
        &mut self,
        id: SessionId,
        cache: Option<KvCache>,
    ) -> Result<(), Error> {
        let session = self.sessions.loaded_mut(id);
        let scheduler = &mut self.scheduler;
        let cache = cache
            .unwrap_or_else(|| KvCache::new(scheduler.pool.clone(), session.record.cache_salt));
        let gauge = cache.gauge.clone();
        let state = SessionState::new(
            session.record.clone(),
            cache,
            scheduler.shared.clone(),
            self.myself.clone(),
        );
        let spawned =
            Actor::spawn_linked(None, SessionActor, Box::new(state), self.myself.get_cell()).await;
        let (actor, _) = spawned.map_err(|_| Error::ShutDown)?;
        scheduler.idle.insert(&actor, &gauge, false);
        scheduler.needs_pass = true;
        session.record.set_actor(actor.clone(), gauge);
        session.actor = Some(actor.clone());
        session.started = Instant::now();
        self.sessions.actors.insert(actor.get_id(), id);
        Ok(())
    }

    /// Handles the end of a session's actor, whatever its cause. An open session is restarted.
    pub(super) fn on_actor_exit(&mut self, actor: ActorId, cause: String) {
        self.scheduler.idle.forget(actor);
        if let Some(answer) = self.sessions.evictions.remove(&actor) {
            answer.send(true);
        }
        let Some(id) = self.sessions.actors.remove(&actor) else {
            return;
        };
        let session = self.sessions.loaded_mut(id);
        session.actor = None;
        if session.record.check_open().is_err() {
            return self.remove(id);
        }
        session.record.await_restart();
        if session.restarters.is_empty() {
            tracing::error!(parent: &session.record.span, cause, "a session's actor died, and will be restarted");
        }
        let earlier = if session.started.elapsed() < STABLE_AFTER {
            session.consecutive_deaths
        } else {
            0
        };
        session.consecutive_deaths = earlier + 1;
        let delay = restart_delay(session.consecutive_deaths);
        let restart = SupervisorMessage::RestartActor(id, cause);
        if delay.is_zero() {
            let _ = self.myself.cast(restart);
        } else {
            self.myself.send_after(delay, move || restart);
        }
    }

    pub(super) async fn restart_actor(&mut self, session: SessionId, cause: String) {
        if self.sessions.all.contains_key(&session) && self.start_actor(session, None).await.is_ok()
        {
            self.scheduler.shared.totals.restarts.add(1);
            self.scheduler
                .events
                .publish(Event::Restarted { session, cause });
            for reply in self.sessions.loaded_mut(session).restarters.drain(..) {
                let _ = reply.send(Ok(()));
            }
        }
    }

    /// Closes a session. Its slot and its label are free at once, and its pages when its actor has stopped.
    pub(super) fn close(&mut self, id: SessionId, expired: bool, reply: Option<ReplyTo<usize>>) {
        let closed = Event::Closed {
            session: id,
            expired,
        };
        if let Some(Unloaded { session, .. }) = self.sessions.stored.remove(id) {
            self.release_label(id, &session.label);
            self.scheduler.events.publish(closed);
            if let Some(reply) = reply {
                let _ = reply.send(Ok(session.history_tokens));
            }
            return;
        }
        let record = self.sessions.loaded_mut(id).record.clone();
        record.end(Error::Closed);
        self.sessions.loaded -= 1;
        self.sessions.set_released(id, None);
        if let Some(label) = &record.label {
            self.release_label(id, label);
        }
        self.scheduler.events.publish(closed);
        let session = self.sessions.loaded_mut(id);
        session.closer = reply;
        match &session.actor {
            Some(actor) => {
                let _ = actor.cast(SessionMessage::Close);
            }
            None => self.remove(id),
        }
    }

    fn release_label(&mut self, id: SessionId, label: &str) {
        self.sessions.labels.remove(label);
        if let Some(store) = &self.store {
            store.forget(id, label.into());
        }
    }

    fn remove(&mut self, id: SessionId) {
        let mut session = self.sessions.all.remove(&id).expect("it is loaded");
        let len = session.record.log.lock().settled_len();
        if let Some(reply) = session.closer.take() {
            let _ = reply.send(Ok(len));
        }
        for reply in session.restarters.drain(..) {
            let _ = reply.send(Err(Error::Closed));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn restarts_in_a_row_slow_down_to_a_limit() {
        let delays = [1, 3, 4, 5, 10, 11, u32::MAX].map(|deaths| restart_delay(deaths).as_millis());
        assert_eq!(delays, [0, 0, 50, 100, 3200, 5000, 5000]);
    }
}
