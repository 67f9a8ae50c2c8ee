//! The supervisor actor. It spawns, links and restarts sessions, runs the scheduler, and answers admin
//! messages. It never awaits the device or a session's answer.

mod admin;
mod dispatch;
mod drains;
mod residency;
mod sessions;
mod stored;
mod table;
mod tenants;

use std::sync::Arc;
use std::sync::mpsc::Sender;
use std::time::Duration;

use actorlm_backends::Capacity;
use ractor::{Actor, ActorProcessingErr, ActorRef, SupervisionEvent};
use tokio::sync::{Mutex, watch};

use crate::admin::Publisher;
use crate::faults::ArmedFaults;
use crate::memory::PagePool;
use crate::protocol::SupervisorMessage;
use crate::scheduler::Scheduler;
use crate::shared::SharedState;
use crate::step::Command;
use crate::{Event, MemoryBudget, SessionStore, Settings, Tenants};
pub(crate) use dispatch::DispatchChoice;
use drains::Drain;
use table::SessionTable;

const DEFAULT_PARK_AFTER: Duration = Duration::from_secs(60);

pub(crate) struct Supervisor;

pub(crate) struct Arguments {
    pub capacity: Capacity,
    pub settings: Settings,
    pub armed: Option<ArmedFaults>,
    pub dispatch_choice: DispatchChoice,
    pub shared: Arc<SharedState>,
    pub step_thread: Sender<Command>,
    pub device_freed: watch::Receiver<()>,
}

pub(crate) struct State {
    myself: ActorRef<SupervisorMessage>,
    device_reason: String,
    dispatch_choice: DispatchChoice,
    max_sessions: usize,
    park_after: Option<Duration>,
    expire_after: Option<Duration>,
    store: Option<Arc<dyn SessionStore>>,
    history_budget: Arc<MemoryBudget>,
    tenants: Arc<Tenants>,
    /// This is declared before the scheduler, so that sessions know of a shutdown before the step thread does.
    sessions: SessionTable,
    scheduler: Scheduler,
    drains: Vec<Drain>,
    /// Requests for the list of sessions run one at a time, or a burst of them would start a thread each.
    listing: Arc<Mutex<()>>,
    /// `None` unless faults are allowed.
    armed: Option<ArmedFaults>,
    device_freed: watch::Receiver<()>,
}

impl Actor for Supervisor {
    type Msg = SupervisorMessage;
    /// It is emptied on stopping. ractor would otherwise hand it to the parent actor, which might keep it for long.
    type State = Option<State>;
    type Arguments = Arguments;

    async fn pre_start(
        &self,
        myself: ActorRef<SupervisorMessage>,
        arguments: Arguments,
    ) -> Result<Self::State, ActorProcessingErr> {
        Ok(Some(State::new(myself, arguments)))
    }

    async fn post_stop(
        &self,
        _: ActorRef<SupervisorMessage>,
        state: &mut Self::State,
    ) -> Result<(), ActorProcessingErr> {
        *state = None;
        Ok(())
    }

    async fn handle(
        &self,
        _: ActorRef<SupervisorMessage>,
        message: SupervisorMessage,
        state: &mut Self::State,
    ) -> Result<(), ActorProcessingErr> {
        state.as_mut().expect("it is running").handle(message).await;
        Ok(())
    }

    /// A session that ends, even by a panic, takes nothing else with it.
    async fn handle_supervisor_evt(
        &self,
        _: ActorRef<SupervisorMessage>,
        event: SupervisionEvent,
        state: &mut Self::State,
    ) -> Result<(), ActorProcessingErr> {
        let state = state.as_mut().expect("it is running");
        match event {
            SupervisionEvent::ActorTerminated(child, _, reason) => {
                state.on_actor_exit(child.get_id(), reason.unwrap_or_else(|| "stopped".into()));
            }
            SupervisionEvent::ActorFailed(child, cause) => {
                state.on_actor_exit(child.get_id(), cause.to_string())
            }
            _ => {}
        }
        Ok(())
    }
}

impl State {
    fn new(myself: ActorRef<SupervisorMessage>, arguments: Arguments) -> Self {
        let Arguments {
            capacity,
            settings,
            armed,
            dispatch_choice,
            shared,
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
            tenants,
            ..
        } = settings;
        let frees_memory = !capacity.unified_memory && capacity.host_pages > 0;
        let park_after = park_after.or(frees_memory.then_some(DEFAULT_PARK_AFTER));
        if let Some(shortest) = park_after.into_iter().chain(expire_after).min() {
            let period = (shortest / 8).clamp(Duration::from_millis(1), Duration::from_secs(1));
            myself.send_interval(period, || SupervisorMessage::Tick);
        }
        let supervisor = myself.clone();
        let pages = PagePool::new(&capacity, prefix_sharing, move || {
            let _ = supervisor.cast(SupervisorMessage::Freed);
        });
        Self {
            scheduler: Scheduler::new(
                myself.clone(),
                step_thread,
                shared,
                pages,
                capacity,
                Publisher::new(),
            ),
            myself,
            device_reason,
            dispatch_choice,
            max_sessions,
            park_after,
            expire_after,
            store,
            history_budget,
            tenants,
            sessions: SessionTable::with_stored(stored_sessions),
            drains: Vec::new(),
            listing: Arc::default(),
            armed,
            device_freed,
        }
    }

    async fn handle(&mut self, message: SupervisorMessage) {
        let scheduler = &mut self.scheduler;
        match message {
            SupervisorMessage::Admin(message, _permit) => self.handle_admin(message),
            SupervisorMessage::Spawn(request) => self.spawn(*request).await,
            SupervisorMessage::Find(name, engine, answer) => {
                answer.send(self.look_up(name, engine))
            }
            SupervisorMessage::Load(request) => self.load(*request).await,
            SupervisorMessage::FreeMemory(answer) => self.free_memory(answer),
            SupervisorMessage::Written(id, change, outcome) => self.apply(id, change, outcome),
            SupervisorMessage::Abandoned(id) => {
                if self.sessions.find(id.into()).is_ok() {
                    self.close(id, false, None);
                }
            }
            SupervisorMessage::Erased(tenant, closed, reply) => {
                self.finish_erasing(tenant, closed, reply)
            }
            SupervisorMessage::Released(id) => self.on_released(id),
            SupervisorMessage::RestartActor(id, cause) => self.restart_actor(id, cause).await,
            SupervisorMessage::Submit(ticket) => scheduler.enqueue(ticket),
            SupervisorMessage::Returned(ticket) => scheduler.on_returned(ticket),
            SupervisorMessage::Computed(id, position) => scheduler.on_progress(id, Some(position)),
            SupervisorMessage::Review(id) => scheduler.review(id),
            SupervisorMessage::Freed => scheduler.needs_pass = true,
            SupervisorMessage::Reclaimed(resource, amount) => {
                scheduler.idle.answered(resource, amount);
                scheduler.needs_pass = true;
            }
            SupervisorMessage::Evicted(id) => scheduler.on_evicted(id),
            SupervisorMessage::DeviceLost => {
                let cause = scheduler
                    .shared
                    .failure
                    .get()
                    .expect("it is set first")
                    .to_string();
                scheduler.events.publish(Event::DeviceLost { cause });
                scheduler.review_all(None);
            }
            SupervisorMessage::Tick => {
                if let Some(idle) = self.park_after {
                    scheduler.idle.park_after(idle);
                }
                if let Some(idle) = self.expire_after {
                    self.expire(idle);
                }
            }
        }
        self.scheduler.schedule();
        self.check_drains();
    }
}
