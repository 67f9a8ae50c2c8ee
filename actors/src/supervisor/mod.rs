//! The supervisor actor. It spawns, links and restarts sessions, admits their tickets and answers
//! admin messages. It never waits for the device or for a session.

mod admission;
mod answers;
mod following;
mod idle;
mod members;
mod parking;
mod queue;
mod residency;
mod stored;

use std::sync::Arc;
use std::sync::mpsc::Sender;
use std::time::Duration;

use actorlm_backends::Capacity;
use ractor::{Actor, ActorProcessingErr, ActorRef, SupervisionEvent};
use tokio::sync::{Mutex, OwnedSemaphorePermit, watch};

use crate::admin::Publisher;
use crate::board::Board;
use crate::dispatching::Dispatching;
use crate::engine::Shared;
use crate::faults::Armed;
use crate::mailbox::Answer;
use crate::memory::Store;
use crate::step::Command;
use crate::ticket::{Ticket, TicketId};
use crate::{AdminMessage, Error, Event, Found, MemoryBudget, SessionId, SessionStore, Settings};
use admission::Admission;
use answers::{Drain, PendingChange};
pub(crate) use idle::{Reclaim, Resource};
pub(crate) use members::Birth;
use members::Members;
pub(crate) use residency::LoadRequest;

const DEFAULT_PARK_AFTER: Duration = Duration::from_secs(60);

pub(crate) enum Message {
    /// With its place in the mailbox, unless it came straight from another actor.
    Admin(AdminMessage, Option<OwnedSemaphorePermit>),
    Spawn(Box<Birth>),
    Find(String, Arc<Shared>, Answer<Result<Found, Error>>),
    Load(Box<LoadRequest>),
    /// Asks that one idle session leave memory.
    FreeMemory(Answer<bool>),
    /// The store has taken an admin's change, or has failed to.
    Written(SessionId, PendingChange, Result<(), Error>),
    /// The last handle on a session that closes with it is gone.
    Abandoned(SessionId),
    /// The last handle on a labelled session is gone.
    Released(SessionId),
    /// A session that died of this cause has waited long enough.
    Revive(SessionId, String),
    Submit(Box<Ticket>),
    /// A ticket has left the step thread.
    Returned(Box<Ticket>),
    /// A running ticket has published its pages up to this position.
    Computed(TicketId, usize),
    /// A ticket was cancelled, or may be free to go on.
    Review(TicketId),
    /// Pages or streams came back.
    Freed,
    /// A request for this much has ended.
    Reclaimed(Resource, usize),
    /// A parked session has dropped its KV.
    Evicted(SessionId),
    DeviceLost,
    /// A time limit may have passed.
    Tick,
}

impl From<AdminMessage> for Message {
    fn from(message: AdminMessage) -> Self {
        Self::Admin(message, None)
    }
}

impl TryFrom<Message> for AdminMessage {
    type Error = ();

    fn try_from(message: Message) -> Result<Self, ()> {
        match message {
            Message::Admin(message, _) => Ok(message),
            _ => Err(()),
        }
    }
}

pub(crate) struct Supervisor;

pub(crate) struct Arguments {
    pub capacity: Capacity,
    pub settings: Settings,
    pub armed: Option<Armed>,
    pub dispatching: Dispatching,
    pub board: Arc<Board>,
    pub step_thread: Sender<Command>,
    pub device_freed: watch::Receiver<()>,
}

pub(crate) struct State {
    myself: ActorRef<Message>,
    device_reason: String,
    dispatching: Dispatching,
    max_sessions: usize,
    park_after: Option<Duration>,
    expire_after: Option<Duration>,
    store: Option<Arc<dyn SessionStore>>,
    history_budget: Arc<MemoryBudget>,
    /// Declared first, so that sessions know of a shutdown before the step thread does.
    members: Members,
    admission: Admission,
    drains: Vec<Drain>,
    /// Lists take turns, or a burst of them would start a thread each.
    listing: Arc<Mutex<()>>,
    /// `None` unless faults are allowed.
    armed: Option<Armed>,
    device_freed: watch::Receiver<()>,
}

impl Actor for Supervisor {
    type Msg = Message;
    /// Emptied on stopping, as ractor would otherwise hand it to a parent that may be in no hurry.
    type State = Option<State>;
    type Arguments = Arguments;

    async fn pre_start(
        &self,
        myself: ActorRef<Message>,
        arguments: Arguments,
    ) -> Result<Self::State, ActorProcessingErr> {
        Ok(Some(State::new(myself, arguments)))
    }

    async fn post_stop(
        &self,
        _: ActorRef<Message>,
        state: &mut Self::State,
    ) -> Result<(), ActorProcessingErr> {
        *state = None;
        Ok(())
    }

    async fn handle(
        &self,
        _: ActorRef<Message>,
        message: Message,
        state: &mut Self::State,
    ) -> Result<(), ActorProcessingErr> {
        state.as_mut().expect("it is running").handle(message).await;
        Ok(())
    }

    /// A session that ends, even by a panic, takes nothing else with it.
    async fn handle_supervisor_evt(
        &self,
        _: ActorRef<Message>,
        event: SupervisionEvent,
        state: &mut Self::State,
    ) -> Result<(), ActorProcessingErr> {
        let state = state.as_mut().expect("it is running");
        match event {
            SupervisionEvent::ActorTerminated(child, _, reason) => {
                state.bury(child.get_id(), reason.unwrap_or_else(|| "stopped".into()));
            }
            SupervisionEvent::ActorFailed(child, cause) => {
                state.bury(child.get_id(), cause.to_string())
            }
            _ => {}
        }
        Ok(())
    }
}

impl State {
    fn new(myself: ActorRef<Message>, arguments: Arguments) -> Self {
        let Arguments {
            capacity,
            settings,
            armed,
            dispatching,
            board,
            step_thread,
            device_freed,
        } = arguments;
        let Settings {
            device_reason,
            max_sessions,
            prefix_sharing,
            park_after,
            expire_after,
            store,
            stored_sessions,
            history_budget,
            ..
        } = settings;
        let frees_memory = !capacity.unified_memory && capacity.host_pages > 0;
        let park_after = park_after.or(frees_memory.then_some(DEFAULT_PARK_AFTER));
        if let Some(shortest) = park_after.into_iter().chain(expire_after).min() {
            let period = (shortest / 8).clamp(Duration::from_millis(1), Duration::from_secs(1));
            myself.send_interval(period, || Message::Tick);
        }
        let bell = myself.clone();
        let pages = Store::new(&capacity, prefix_sharing, move || {
            drop(bell.cast(Message::Freed))
        });
        Self {
            admission: Admission::new(
                myself.clone(),
                step_thread,
                board,
                pages,
                capacity,
                Publisher::new(),
            ),
            myself,
            device_reason,
            dispatching,
            max_sessions,
            park_after,
            expire_after,
            store,
            history_budget,
            members: Members::with_stored(stored_sessions),
            drains: Vec::new(),
            listing: Arc::default(),
            armed,
            device_freed,
        }
    }

    async fn handle(&mut self, message: Message) {
        let admission = &mut self.admission;
        match message {
            Message::Admin(message, _place) => self.administer(message),
            Message::Spawn(birth) => self.spawn(*birth).await,
            Message::Find(label, engine, answer) => answer.send(self.look_up(label, engine)),
            Message::Load(request) => self.load(*request).await,
            Message::FreeMemory(answer) => self.free_memory(answer),
            Message::Written(id, change, outcome) => self.apply(id, change, outcome),
            Message::Abandoned(id) => {
                if self.members.find(id.into()).is_ok() {
                    self.close(id, false, None);
                }
            }
            Message::Released(id) => self.on_released(id),
            Message::Revive(id, cause) => self.revive(id, cause).await,
            Message::Submit(ticket) => admission.route(ticket),
            Message::Returned(ticket) => admission.take_back(ticket),
            Message::Computed(id, position) => admission.computed(id, Some(position)),
            Message::Review(id) => admission.review(id),
            Message::Freed => admission.is_stale = true,
            Message::Reclaimed(resource, amount) => {
                admission.idle.answered(resource, amount);
                admission.is_stale = true;
            }
            Message::Evicted(id) => admission.evicted(id),
            Message::DeviceLost => {
                let cause = admission
                    .board
                    .failure
                    .get()
                    .expect("it is set first")
                    .to_string();
                admission.events.publish(Event::DeviceLost { cause });
                admission.review_all(None);
            }
            Message::Tick => {
                self.park_after
                    .inspect(|idle| admission.idle.park_after(*idle));
                self.expire_after.inspect(|idle| self.expire(*idle));
            }
        }
        self.admission.proceed();
        self.tend_drains();
    }
}
