//! The open sessions: spawning them, finding them, restarting their actors and closing them.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ractor::{Actor, ActorId, ActorRef};

use super::{Message, State};
use crate::engine::Shared;
use crate::mailbox::Answer;
use crate::memory::KvCache;
use crate::session::{self, Record, SessionActor, SessionState};
use crate::{Claim, Error, Event, ReplyTo, Seed, SessionHandle, SessionId, Target};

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
}

impl Drop for Member {
    fn drop(&mut self) {
        self.record.end(Error::ShutDown);
    }
}

#[derive(Default)]
pub(super) struct Members {
    /// A closed session stays until its actor has stopped.
    all: HashMap<SessionId, Member>,
    labels: HashMap<String, SessionId>,
    actors: HashMap<ActorId, SessionId>,
    pub open: usize,
    spawned: u64,
}

impl Members {
    pub fn find(&self, target: Target) -> Result<Arc<Record>, Error> {
        let id = match &target {
            Target::Id(id) => Some(id),
            Target::Label(label) => self.labels.get(label),
        };
        let record = id
            .and_then(|id| self.all.get(id))
            .map(|member| member.record.clone());
        record
            .filter(|record| record.check_open().is_ok())
            .ok_or(Error::UnknownSession(target))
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
        let members = &mut self.members;
        if members.open >= self.max_sessions {
            return Err(Error::TooManySessions {
                limit: self.max_sessions,
            });
        } else if let Some(label) = seed
            .label
            .as_ref()
            .filter(|label| members.labels.contains_key(*label))
        {
            return Err(Error::LabelTaken(label.clone()));
        }
        (members.spawned, members.open) = (members.spawned + 1, members.open + 1);
        let (id, label) = (SessionId(members.spawned), seed.label.clone());
        let record = Arc::new(Record::new(id, seed));
        members
            .labels
            .extend(label.clone().map(|label| (label, id)));
        let member = Member {
            record: record.clone(),
            actor: None,
            started: Instant::now(),
            deaths_in_a_row: 0,
            restarters: Vec::new(),
            closer: None,
        };
        members.all.insert(id, member);
        self.incarnate(id, cache).await?;
        self.admission
            .events
            .publish(Event::Spawned { session: id, label });
        Ok(record)
    }

    /// It fails only if the supervisor is stopping.
    async fn incarnate(&mut self, id: SessionId, cache: Option<KvCache>) -> Result<(), Error> {
        let (member, admission) = (self.members.member(id), &mut self.admission);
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
        (member.actor, member.started) = (Some(actor.clone()), Instant::now());
        self.members.actors.insert(actor.get_id(), id);
        Ok(())
    }

    /// Takes in the end of a session's actor, whatever it died of.
    pub(super) fn bury(&mut self, actor: ActorId, cause: String) {
        let Some(id) = self.members.actors.remove(&actor) else {
            return;
        };
        self.admission.idle.forget(actor);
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
    pub(super) fn close(&mut self, record: &Record, expired: bool, reply: Option<ReplyTo<usize>>) {
        record.end(Error::Closed);
        self.members.open -= 1;
        record
            .label
            .as_ref()
            .and_then(|label| self.members.labels.remove(label));
        self.admission.events.publish(Event::Closed {
            session: record.id,
            expired,
        });
        let member = self.members.member(record.id);
        member.closer = reply;
        match &member.actor {
            Some(actor) => drop(actor.cast(session::Message::Close)),
            None => self.remove(record.id),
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

    /// Closes the sessions that have been idle this long.
    pub(super) fn expire(&mut self, after: Duration) {
        let is_due = |record: &&Arc<Record>| record.log.lock().idle() >= Some(after);
        for record in self
            .members
            .records()
            .filter(is_due)
            .cloned()
            .collect::<Vec<_>>()
        {
            if let Ok(_turn) = record.turn.try_write() {
                self.close(&record, true, None);
            }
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
