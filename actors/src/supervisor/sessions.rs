//! The open sessions: spawning them, restarting their actors and closing them.

use std::sync::Arc;
use std::time::{Duration, Instant};

use ractor::{Actor, ActorId};

use super::State;
use super::stored::Unloaded;
use crate::memory::KvCache;
use crate::protocol::{
    NewSession, SessionMessage, SessionRecord, SessionRef, SpawnRequest, SupervisorMessage,
};
use crate::session::{SessionActor, SessionState};
use crate::{Error, Event, ReplyTo, SessionId, SessionInit, StoredName};

/// A session's first restarts in a row come at once, and later ones after a doubling delay.
const FREE_RESTARTS: u32 = 3;
const FIRST_DELAY: Duration = Duration::from_millis(50);
const LONGEST_DELAY: Duration = Duration::from_secs(5);
/// The back-off starts again once an actor has lived this long.
const STABLE_AFTER: Duration = Duration::from_secs(10);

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
        init.tenant.check_not_draining()?;
        let label = init.label.clone();
        if let Some(label) = &label
            && self.sessions.id_of(init.tenant.id, label).is_ok()
        {
            return Err(Error::LabelTaken(label.clone()));
        }
        self.ensure_room_for(&init)?;
        self.sessions.last_id += 1;
        let id = SessionId(self.sessions.last_id);
        let record = Arc::new(SessionRecord::new(id, init, 0));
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
        let cache = cache.unwrap_or_else(|| {
            KvCache::new(
                scheduler.pool.clone(),
                session.record.tenant.clone(),
                session.record.cache_salt,
            )
        });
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
        scheduler
            .idle
            .insert(&actor, &session.record.tenant, &gauge, false);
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
        if let Some(Unloaded { session, .. }) = self.sessions.remove_stored(id) {
            let StoredName { tenant, label } = &session.name;
            self.sessions.remove_name(tenant, Some(label), id);
            self.forget_stored(id, session.name, session.is_evictable, session.bytes);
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
        self.sessions
            .remove_name(&record.tenant, record.label.as_ref(), id);
        if let Some(name) = record.stored_name() {
            self.forget_stored(id, name, record.is_evictable, record.take_stored_bytes());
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

    fn forget_stored(&self, id: SessionId, name: StoredName, is_evictable: bool, bytes: u64) {
        name.tenant.resize_stored_session(is_evictable, bytes, 0);
        if let Some(store) = &self.store {
            store.forget(id, name);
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
