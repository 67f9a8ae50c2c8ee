//! The supervisor actor. It spawns and links sessions, admits their tickets and answers admin
//! messages. It never waits for the device or for a session.

mod admission;
mod stats;

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::sync::mpsc::Sender;

use actorlm_backends::{Capacity, Dispatch};
use ractor::{Actor, ActorId, ActorProcessingErr, ActorRef, SupervisionEvent};

use crate::engine::{Answer, Shared};
use crate::kv_cache::{Footprint, KvCache};
use crate::pool::Pool;
use crate::session::{Limits, SessionActor, SessionState};
use crate::step::Totals;
use crate::ticket::{Ticket, TicketId};
use crate::{Error, SessionHandle, SessionId};
use admission::Admission;
pub(crate) use admission::Reclaim;
pub use stats::Stats;

pub(crate) enum Message {
    Spawn(Arc<Shared>, Answer<Result<SessionHandle, Error>>),
    Stats(Answer<Stats>),
    /// A session is closing, and no longer counts against the limit.
    Leave(SessionId),
    Submit(Box<Ticket>),
    /// A ticket has left the running set.
    Returned(Box<Ticket>),
    /// A ticket was cancelled, or its reader has room again.
    Review(TicketId),
    /// Pages or streams came back.
    Freed,
    Reclaimed,
}

pub(crate) struct Supervisor;

pub(crate) struct Arguments {
    pub capacity: Capacity,
    pub dispatch: Dispatch,
    pub max_sessions: usize,
    pub step_thread: Sender<Ticket>,
    pub totals: Arc<Totals>,
}

pub(crate) struct State {
    capacity: Capacity,
    dispatch: Dispatch,
    max_sessions: usize,
    totals: Arc<Totals>,
    pages: Arc<Pool>,
    footprint: Footprint,
    limits: Limits,
    admission: Admission,
    members: HashMap<SessionId, ActorId>,
    children: HashMap<ActorId, SessionId>,
    spawned: u64,
}

impl Actor for Supervisor {
    type Msg = Message;
    type State = State;
    type Arguments = Arguments;

    async fn pre_start(
        &self,
        myself: ActorRef<Message>,
        arguments: Arguments,
    ) -> Result<State, ActorProcessingErr> {
        let Arguments {
            capacity,
            dispatch,
            max_sessions,
            step_thread,
            totals,
        } = arguments;
        let pool = |total| {
            let myself = myself.clone();
            Pool::new(total, move || drop(myself.cast(Message::Freed)))
        };
        Ok(State {
            pages: pool(capacity.pages),
            footprint: Footprint::new(&capacity),
            limits: Limits::new(&capacity),
            admission: Admission::new(myself.clone(), step_thread, pool(capacity.streams)),
            members: HashMap::new(),
            children: HashMap::new(),
            spawned: 0,
            capacity,
            dispatch,
            max_sessions,
            totals,
        })
    }

    async fn handle(
        &self,
        myself: ActorRef<Message>,
        message: Message,
        state: &mut State,
    ) -> Result<(), ActorProcessingErr> {
        match message {
            Message::Spawn(shared, answer) => answer.send(state.spawn(myself, shared).await),
            Message::Stats(answer) => answer.send(state.stats()),
            Message::Leave(session) => state.leave(session),
            Message::Submit(ticket) => state.route(*ticket),
            Message::Returned(ticket) => {
                state.admission.running -= 1;
                state.route(*ticket);
            }
            Message::Review(id) => {
                if let Some(ticket) = state.admission.withdraw(id) {
                    state.route(ticket);
                }
            }
            Message::Freed => {}
            Message::Reclaimed => state.admission.reclaimed(),
        }
        state.admission.admit();
        Ok(())
    }

    /// A session that ends, even by a panic, takes nothing else with it.
    async fn handle_supervisor_evt(
        &self,
        _: ActorRef<Message>,
        event: SupervisionEvent,
        state: &mut State,
    ) -> Result<(), ActorProcessingErr> {
        let child = match &event {
            SupervisionEvent::ActorTerminated(child, ..) => child,
            SupervisionEvent::ActorFailed(child, cause) => {
                tracing::error!(session = ?state.children.get(&child.get_id()), %cause, "a session failed");
                child
            }
            _ => return Ok(()),
        };
        if let Some(session) = state.children.remove(&child.get_id()) {
            state.leave(session);
        }
        Ok(())
    }
}

impl State {
    async fn spawn(
        &mut self,
        myself: ActorRef<Message>,
        shared: Arc<Shared>,
    ) -> Result<SessionHandle, Error> {
        if self.members.len() >= self.max_sessions {
            return Err(Error::TooManySessions {
                limit: self.max_sessions,
            });
        }
        self.spawned += 1;
        let id = SessionId(self.spawned);
        let cache = KvCache::new(self.pages.clone(), self.footprint.clone());
        let state = SessionState::new(id, cache, self.limits, myself.clone());
        let spawned = Actor::spawn_linked(None, SessionActor, state, myself.get_cell()).await;
        let (actor, _) = spawned.map_err(|_| Error::ShutDown)?;
        self.members.insert(id, actor.get_id());
        self.children.insert(actor.get_id(), id);
        Ok(SessionHandle::new(id, actor, shared))
    }

    fn leave(&mut self, session: SessionId) {
        self.members.remove(&session);
        self.admission.forget_idle(session);
    }

    fn route(&mut self, ticket: Ticket) {
        self.admission
            .route(ticket, |session| self.members.contains_key(&session));
    }

    fn stats(&self) -> Stats {
        let bytes = |pages: usize| (pages * self.capacity.kv.page_bytes()) as u64;
        Stats {
            device: self.capacity.device.clone(),
            dispatch: self.dispatch,
            sessions: self.members.len(),
            running: self.admission.running,
            waiting: self.admission.waiting.len(),
            stalled: self.admission.stalled.len(),
            kv_bytes: bytes(self.pages.used()),
            kv_budget_bytes: bytes(self.pages.total()),
            streams: self.admission.streams.used(),
            steps: self.totals.steps.load(Ordering::Relaxed),
            computed_tokens: self.totals.computed_tokens.load(Ordering::Relaxed),
            sampled_tokens: self.totals.sampled_tokens.load(Ordering::Relaxed),
            evictions: self.admission.evictions,
        }
    }
}
