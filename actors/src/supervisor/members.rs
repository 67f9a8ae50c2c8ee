//! The open sessions: spawning them, finding them, restarting their actors and closing them.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::{Duration, Instant};

use ractor::{Actor, ActorId, ActorRef};

use super::stored::{StoredSessions, Unloaded};
use super::{Message, State};
use crate::engine::Shared;
use crate::mailbox::Answer;
use crate::memory::KvCache;
use crate::session::{self, Record, SessionActor, SessionState};
use crate::{Claim, Error, Event, ReplyTo, Seed, SessionHandle, SessionId, StoredSession, Target};

/// A session's first restarts in a row come at once, and later ones after a doubling delay.
const FREE_RESTARTS: u32 = 3;
const FIRST_DELAY: Duration = Duration::from_millis(50);
const LONGEST_DELAY: Duration = Duration::from_secs(5);
/// An actor that lives this long ends the row.
const STABLE_AFTER: Duration = Duration::from_secs(10);

/// A request for a new session.
pub(crate) struct Birth {
    pub seed: Seed,
    /// A fork's share of its parent's pages.
    pub cache: Option<KvCache>,
    pub engine: Arc<Shared>,
    pub answer: Answer<Result<Claim, Error>>,
}

struct Member {
    record: Arc<Record>,
    /// `None` while it waits to be restarted.
    actor: Option<ActorRef<session::Message>>,
    started: Instant,
    deaths_in_a_row: u32,
    /// Those who wait for its restart, and for its end.
    restarters: Vec<ReplyTo<()>>,
    closer: Option<ReplyTo<usize>>,
    /// When the last handle on a labelled session was dropped, if it has none now.
    released_at: Option<Instant>,
}

impl Drop for Member {
    fn drop(&mut self) {
        self.record.end(Error::ShutDown);
    }
}

/// An open session.
pub(super) enum Entry {
    Loaded(Arc<Record>),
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
pub(super) struct Members {
    /// The sessions in memory. A closed one stays until its actor has stopped.
    all: HashMap<SessionId, Member>,
    pub stored: StoredSessions,
    /// Of both kinds.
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

impl Members {
    pub fn with_stored(sessions: Vec<StoredSession>) -> Self {
        let mut members = Self::default();
        for session in sessions {
            members.last_id = members.last_id.max(session.id.0);
            members.labels.insert(session.label.clone(), session.id);
            members.stored.insert(Unloaded {
                session,
                is_paused: false,
            });
        }
        members
    }

    pub fn find(&self, target: Target) -> Result<Entry, Error> {
        let id = match &target {
            Target::Id(id) => Some(*id),
            Target::Label(label) => self.labels.get(label).copied(),
        };
        let entry = id.and_then(|id| match self.all.get(&id) {
            Some(Member { record, .. }) => {
                let is_open = record.check_open().is_ok();
                is_open.then(|| Entry::Loaded(record.clone()))
            }
            None => self.stored.get(id).map(|_| Entry::Stored(id)),
        });
        entry.ok_or(Error::UnknownSession(target))
    }

    /// Adds a session that has no actor yet.
    pub fn insert(&mut self, record: Arc<Record>) {
        self.loaded += 1;
        if let Some(label) = &record.label {
            self.labels.insert(label.clone(), record.id);
        }
        let member = Member {
            record: record.clone(),
            actor: None,
            started: Instant::now(),
            deaths_in_a_row: 0,
            restarters: Vec::new(),
            closer: None,
            released_at: None,
        };
        self.all.insert(record.id, member);
    }

    /// Replaces a session in memory by its summary. The caller stops its actor, whose end is then ignored.
    pub fn unload(&mut self, unloaded: Unloaded) {
        let id = unloaded.session.id;
        self.set_released(id, None);
        let member = self.all.remove(&id).expect("it is a member");
        if let Some(actor) = &member.actor {
            self.actors.remove(&actor.get_id());
        }
        self.loaded -= 1;
        self.stored.insert(unloaded);
    }

    pub fn set_released(&mut self, id: SessionId, at: Option<Instant>) {
        let member = self.all.get_mut(&id).expect("it is a member");
        let released = &mut self.released[usize::from(member.record.is_evictable)];
        if let Some(before) = std::mem::replace(&mut member.released_at, at) {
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
    ) -> Option<(Arc<Record>, ActorRef<session::Message>)> {
        let mut candidates = self.released[usize::from(is_evictable)].iter();
        candidates.find_map(|(_, id)| {
            let member = &self.all[id];
            let actor = member
                .actor
                .clone()
                .filter(|_| member.restarters.is_empty())?;
            Some((member.record.clone(), actor))
        })
    }

    pub fn records(&self) -> impl Iterator<Item = &Arc<Record>> {
        self.all
            .values()
            .map(|member| &member.record)
            .filter(|record| record.check_open().is_ok())
    }

    fn member(&mut self, id: SessionId) -> &mut Member {
        self.all.get_mut(&id).expect("it is a member")
    }

    /// Ends a session's actor in the way of `strike`, and replies when the next one runs.
    pub fn restart(
        &mut self,
        id: SessionId,
        reply: ReplyTo<()>,
        strike: fn(&ActorRef<session::Message>),
    ) {
        let member = self.member(id);
        member.restarters.retain(|reply| !reply.is_closed());
        member.restarters.push(reply);
        member.actor.iter().for_each(strike);
    }
}

fn restart_delay(deaths_in_a_row: u32) -> Duration {
    let doublings = deaths_in_a_row.checked_sub(FREE_RESTARTS + 1);
    doublings.map_or(Duration::ZERO, |count| {
        LONGEST_DELAY.min(FIRST_DELAY * (1 << count.min(16)))
    })
}

impl State {
    pub(super) async fn spawn(
        &mut self,
        Birth {
            seed,
            cache,
            engine,
            answer,
        }: Birth,
    ) {
        let handle = self
            .enrol(seed, cache)
            .await
            .map(|record| SessionHandle::new(record, engine, true));
        answer.send(handle.and_then(|handle| handle.claim()));
    }

    async fn enrol(&mut self, seed: Seed, cache: Option<KvCache>) -> Result<Arc<Record>, Error> {
        self.admission.board.check_not_draining()?;
        let label = seed.label.clone();
        if let Some(label) = &label
            && self.members.labels.contains_key(label)
        {
            return Err(Error::LabelTaken(label.clone()));
        }
        self.ensure_place_for(&seed)?;
        self.members.last_id += 1;
        let id = SessionId(self.members.last_id);
        let record = Arc::new(Record::new(id, seed));
        self.members.insert(record.clone());
        self.incarnate(id, cache).await?;
        self.admission
            .events
            .publish(Event::Spawned { session: id, label });
        Ok(record)
    }

    /// It fails only if the supervisor is stopping.
    pub(super) async fn incarnate(
        &mut self,
        id: SessionId,
        cache: Option<KvCache>,
    ) -> Result<(), Error> {
        let member = self.members.member(id);
        let admission = &mut self.admission;
        let cache = cache.unwrap_or_else(|| KvCache::new(admission.store.clone()));
        let gauge = cache.gauge.clone();
        let state = SessionState::new(
            member.record.clone(),
            cache,
            admission.board.clone(),
            self.myself.clone(),
        );
        let spawned =
            Actor::spawn_linked(None, SessionActor, Box::new(state), self.myself.get_cell()).await;
        let (actor, _) = spawned.map_err(|_| Error::ShutDown)?;
        admission.idle.note(&actor, &gauge, false);
        admission.is_stale = true;
        member.record.incarnate(actor.clone(), gauge);
        member.actor = Some(actor.clone());
        member.started = Instant::now();
        self.members.actors.insert(actor.get_id(), id);
        Ok(())
    }

    /// Takes in the end of a session's actor, whatever it died of.
    pub(super) fn bury(&mut self, actor: ActorId, cause: String) {
        self.admission.idle.forget(actor);
        if let Some(answer) = self.members.evictions.remove(&actor) {
            answer.send(true);
        }
        let Some(id) = self.members.actors.remove(&actor) else {
            return;
        };
        let member = self.members.member(id);
        member.actor = None;
        if member.record.check_open().is_err() {
            return self.remove(id);
        }
        member.record.await_restart();
        if member.restarters.is_empty() {
            tracing::error!(parent: &member.record.span, cause, "a session's actor died, and will be restarted");
        }
        let earlier = if member.started.elapsed() < STABLE_AFTER {
            member.deaths_in_a_row
        } else {
            0
        };
        member.deaths_in_a_row = earlier + 1;
        match restart_delay(member.deaths_in_a_row) {
            Duration::ZERO => drop(self.myself.cast(Message::Revive(id, cause))),
            delay => drop(
                self.myself
                    .send_after(delay, move || Message::Revive(id, cause)),
            ),
        }
    }

    pub(super) async fn revive(&mut self, session: SessionId, cause: String) {
        if self.members.all.contains_key(&session) && self.incarnate(session, None).await.is_ok() {
            self.admission.board.totals.restarts.add(1);
            self.admission
                .events
                .publish(Event::Restarted { session, cause });
            for reply in self.members.member(session).restarters.drain(..) {
                let _ = reply.send(Ok(()));
            }
        }
    }

    /// An open session's place and label are free at once, and its pages when its actor has stopped.
    pub(super) fn close(&mut self, id: SessionId, expired: bool, reply: Option<ReplyTo<usize>>) {
        let closed = Event::Closed {
            session: id,
            expired,
        };
        if let Some(Unloaded { session, .. }) = self.members.stored.remove(id) {
            self.release_label(id, &session.label);
            self.admission.events.publish(closed);
            if let Some(reply) = reply {
                let _ = reply.send(Ok(session.history_tokens));
            }
            return;
        }
        let record = self.members.member(id).record.clone();
        record.end(Error::Closed);
        self.members.loaded -= 1;
        self.members.set_released(id, None);
        if let Some(label) = &record.label {
            self.release_label(id, label);
        }
        self.admission.events.publish(closed);
        let member = self.members.member(id);
        member.closer = reply;
        match &member.actor {
            Some(actor) => drop(actor.cast(session::Message::Close)),
            None => self.remove(id),
        }
    }

    fn release_label(&mut self, id: SessionId, label: &str) {
        self.members.labels.remove(label);
        if let Some(store) = &self.store {
            store.forget(id, label.into());
        }
    }

    fn remove(&mut self, id: SessionId) {
        let mut member = self.members.all.remove(&id).expect("it is a member");
        let len = member.record.log.lock().settled_len();
        member.closer.take().map(|reply| reply.send(Ok(len)));
        for reply in member.restarters.drain(..) {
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
