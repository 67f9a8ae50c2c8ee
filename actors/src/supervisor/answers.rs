//! How the supervisor answers admin messages.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use actorlm_backends::Dispatch;

use super::members::Entry;
use super::{Message, State};
use crate::dispatching::Dispatching;
use crate::memory::Place;
use crate::session::{self, Record};
use crate::step::Command;
use crate::{
    Activity, AdminChange, AdminMessage, Error, Event, Fault, Policy, PolicyChange, ReplyTo,
    SessionId, SessionInfo, Stats, Target,
};

/// An admin who waits for the operations in progress.
pub(super) struct Drain {
    /// `None` once it has passed, or if it is too far off to name.
    deadline: Option<Instant>,
    cancelled: usize,
    reply: ReplyTo<usize>,
}

/// An admin's change to a session, which is made and answered once the store has it.
pub(crate) enum PendingChange {
    Close(ReplyTo<usize>),
    Policy(PolicyChange, ReplyTo<()>),
}

impl PendingChange {
    fn fail(self, failure: Error) {
        match self {
            Self::Close(reply) => answer(reply, Err(failure)),
            Self::Policy(_, reply) => answer(reply, Err(failure)),
        }
    }
}

fn answer<T>(reply: ReplyTo<T>, outcome: Result<T, Error>) {
    let _ = reply.send(outcome);
}

impl State {
    pub(super) fn administer(&mut self, message: AdminMessage) {
        let board = self.admission.board.clone();
        match message {
            AdminMessage::Stats(reply) => answer(reply, Ok(self.stats())),
            AdminMessage::List(order, reply) => {
                let records: Vec<_> = self.members.records().cloned().collect();
                let mut sessions = self.members.stored.infos();
                // With many sessions this takes milliseconds, which admissions should not wait for.
                let list = move || {
                    sessions.extend(records.iter().map(|record| record.info(&board.limits)));
                    order.sort(&mut sessions);
                    answer(reply, Ok(sessions));
                };
                let listing = self.listing.clone();
                tokio::spawn(async move {
                    let _turn = listing.lock().await;
                    tokio::task::spawn_blocking(list).await
                });
            }
            AdminMessage::Inspect(target, reply) => answer(reply, self.inspect(target)),
            AdminMessage::Cancel(target, reply) => {
                self.with_actor(target, reply, |_, record, reply| {
                    record.tell(session::Message::Cancel);
                    answer(reply, Ok(()));
                });
            }
            AdminMessage::Pause(target, reply) => answer(reply, self.pause(target, true)),
            AdminMessage::Resume(target, reply) => answer(reply, self.pause(target, false)),
            AdminMessage::PauseAll(reply) => {
                self.pause_all(true);
                answer(reply, Ok(()));
            }
            AdminMessage::ResumeAll(reply) => {
                self.members
                    .records()
                    .for_each(|record| record.steering.lock().paused = false);
                self.members.stored.resume_all();
                board.draining.store(false, Ordering::SeqCst);
                self.drains
                    .drain(..)
                    .for_each(|drain| answer(drain.reply, Err(Error::Cancelled)));
                self.pause_all(false);
                answer(reply, Ok(()));
            }
            AdminMessage::SetPriority(target, priority, reply) => {
                self.set_policy(target, PolicyChange::Priority(priority), reply);
            }
            AdminMessage::SetTokenRate(target, rate, reply) => {
                self.set_policy(target, PolicyChange::TokenRate(rate), reply);
            }
            AdminMessage::SetLengthLimits(target, limits, reply) => {
                self.set_policy(target, PolicyChange::LengthLimits(limits), reply);
            }
            AdminMessage::SetDispatch(dispatch, reply) => {
                answer(reply, self.set_dispatch(dispatch))
            }
            AdminMessage::Park(target, reply) => {
                self.with_actor(target, reply, |state, record, reply| {
                    state.admission.park(&record, reply)
                });
            }
            AdminMessage::Restart(target, reply) => {
                self.with_actor(target, reply, |state, record, reply| {
                    state
                        .members
                        .restart(record.id, reply, |actor| actor.kill());
                })
            }
            AdminMessage::Crash(target, reply) => {
                self.with_actor(target, reply, |state, record, reply| {
                    state.members.restart(record.id, reply, |actor| {
                        drop(actor.cast(session::Message::Crash))
                    });
                })
            }
            AdminMessage::Close(target, reply) => {
                self.write_ahead(target, PendingChange::Close(reply));
            }
            AdminMessage::Audit(reply) => {
                let audit = self.admission.store.audit(self.admission.capacity.streams);
                self.admission.command(Command::FinishAudit(audit, reply));
            }
            AdminMessage::Drain(within, reply) => self.drain(within, reply),
            AdminMessage::ShutDown(reply) => {
                self.myself.stop(None);
                let mut device_freed = self.device_freed.clone();
                tokio::spawn(async move {
                    let _ = device_freed.changed().await;
                    answer(reply, Ok(()));
                });
            }
            AdminMessage::Subscribe(reply) => answer(reply, Ok(self.admission.events.subscribe())),
            AdminMessage::Inject(fault, reply) => answer(reply, self.inject(fault)),
        }
    }

    fn inject(&self, fault: Fault) -> Result<(), Error> {
        let armed = self.armed.as_ref().ok_or_else(|| {
            Error::invalid(
                "the fault",
                fault,
                "sent to a runtime started with --allow-faults",
            )
        })?;
        match fault {
            Fault::LeakedPage => self.admission.store.leak_page(),
            Fault::LostToken => {
                _ = self
                    .members
                    .records()
                    .any(|record| record.log.lock().lose_token())
            }
            _ => _ = armed.lock().insert(fault),
        }
        Ok(())
    }

    /// Runs `work` on a session's actor or KV. A stored session has neither, so nothing is left to do.
    fn with_actor(
        &mut self,
        target: Target,
        reply: ReplyTo<()>,
        work: impl FnOnce(&mut Self, Arc<Record>, ReplyTo<()>),
    ) {
        match self.members.find(target) {
            Ok(Entry::Loaded(record)) => work(self, record, reply),
            Ok(Entry::Stored(_)) => answer(reply, Ok(())),
            Err(failure) => answer(reply, Err(failure)),
        }
    }

    fn inspect(&self, target: Target) -> Result<SessionInfo, Error> {
        Ok(match self.members.find(target)? {
            Entry::Loaded(record) => record.info(&self.admission.board.limits),
            Entry::Stored(id) => self.members.stored.get(id).expect("it was found").info(),
        })
    }

    fn set_dispatch(&mut self, dispatch: Dispatch) -> Result<(), Error> {
        self.dispatching = Dispatching::asked(dispatch, &self.admission.capacity)?;
        self.admission.command(Command::SetDispatch(dispatch));
        self.admission
            .events
            .publish(Event::DispatchChanged { dispatch });
        Ok(())
    }

    fn pause(&mut self, target: Target, paused: bool) -> Result<(), Error> {
        let entry = self.members.find(target)?;
        match &entry {
            Entry::Loaded(record) => record.steering.lock().paused = paused,
            Entry::Stored(id) => {
                self.members
                    .stored
                    .get_mut(*id)
                    .expect("it was found")
                    .is_paused = paused;
            }
        }
        self.announce_pause(Some(entry.id()), paused);
        Ok(())
    }

    fn pause_all(&mut self, paused: bool) {
        self.admission.board.paused.store(paused, Ordering::Relaxed);
        self.announce_pause(None, paused);
    }

    fn announce_pause(&mut self, session: Option<SessionId>, paused: bool) {
        self.admission.review_all(session);
        self.admission.events.publish(if paused {
            Event::Paused { session }
        } else {
            Event::Resumed { session }
        });
    }

    fn set_policy(&mut self, target: Target, change: PolicyChange, reply: ReplyTo<()>) {
        match change.apply(Policy::default()).check() {
            Ok(()) => self.write_ahead(target, PendingChange::Policy(change, reply)),
            Err(failure) => answer(reply, Err(failure)),
        }
    }

    /// Has the store, if it keeps the session, take a change before anyone can see it.
    fn write_ahead(&mut self, target: Target, pending: PendingChange) {
        let entry = match self.members.find(target) {
            Ok(entry) => entry,
            Err(failure) => return pending.fail(failure),
        };
        let id = entry.id();
        let label = match entry {
            Entry::Loaded(record) => record.label.clone(),
            Entry::Stored(id) => self
                .members
                .stored
                .get(id)
                .map(|unloaded| unloaded.session.label.clone()),
        };
        let Some((store, label)) = self.store.as_ref().zip(label) else {
            return self.apply(id, pending, Ok(()));
        };
        let change = match &pending {
            PendingChange::Close(_) => AdminChange::Close,
            PendingChange::Policy(change, _) => AdminChange::Policy(*change),
        };
        let myself = self.myself.clone();
        let done = move |outcome| drop(myself.cast(Message::Written(id, pending, outcome)));
        store.write_ahead(id, label, change, Box::new(done));
    }

    pub(super) fn apply(
        &mut self,
        id: SessionId,
        pending: PendingChange,
        written: Result<(), Error>,
    ) {
        let entry = match written.and_then(|()| self.members.find(id.into())) {
            Ok(entry) => entry,
            Err(failure) => return pending.fail(failure),
        };
        match pending {
            PendingChange::Close(reply) => self.close(id, false, Some(reply)),
            PendingChange::Policy(change, reply) => {
                let policy = self.change_policy(entry, change);
                self.admission.events.publish(Event::PolicyChanged {
                    session: id,
                    policy,
                });
                answer(reply, Ok(()));
            }
        }
    }

    /// Returns the new policy.
    fn change_policy(&mut self, entry: Entry, change: PolicyChange) -> Policy {
        let record = match entry {
            Entry::Loaded(record) => record,
            Entry::Stored(id) => {
                let session = &mut self
                    .members
                    .stored
                    .get_mut(id)
                    .expect("it was found")
                    .session;
                session.policy = change.apply(session.policy);
                return session.policy;
            }
        };
        let mut steering = record.steering.lock();
        let policy = change.apply(steering.policy);
        if policy.token_rate != steering.policy.token_rate {
            steering.due = None;
        }
        steering.policy = policy;
        drop(steering);
        self.admission.review_all(Some(record.id));
        policy
    }

    fn drain(&mut self, within: Duration, reply: ReplyTo<usize>) {
        if !self.admission.board.draining.swap(true, Ordering::SeqCst) {
            self.admission.events.publish(Event::Draining);
        }
        let deadline = Instant::now().checked_add(within);
        if deadline.is_some() {
            self.myself.send_after(within, || Message::Tick);
        }
        self.drains.push(Drain {
            deadline,
            cancelled: 0,
            reply,
        });
    }

    /// Answers the drains once no operation is left, and cancels what outlasts a deadline.
    pub(super) fn tend_drains(&mut self) {
        if self.drains.is_empty() {
            return;
        }
        let left = self.admission.board.operations.load(Ordering::SeqCst);
        if left == 0 {
            self.drains
                .drain(..)
                .for_each(|drain| answer(drain.reply, Ok(drain.cancelled)));
        } else if self
            .drains
            .iter()
            .any(|drain| drain.deadline.is_some_and(|at| at <= Instant::now()))
        {
            self.members
                .records()
                .for_each(|record| record.tell(session::Message::Cancel));
            for drain in &mut self.drains {
                drain.deadline = None;
                drain.cancelled = drain.cancelled.max(left);
            }
        }
    }

    fn stats(&self) -> Stats {
        let admission = &self.admission;
        let board = &admission.board;
        let queue = &admission.queue;
        let totals = &admission.board.totals;
        let bytes = |pages: usize| (pages * board.limits.page_bytes) as u64;
        let [device, host] = [Place::Device, Place::Host].map(|place| admission.store.usage(place));
        Stats {
            device: admission.capacity.device.clone(),
            device_reason: self.device_reason.clone(),
            dispatch: self.dispatching.mode,
            dispatch_reason: self.dispatching.reason.clone(),
            failure: board.failure.get().map(Error::to_string),
            paused: board.paused.load(Ordering::Relaxed),
            draining: board.draining.load(Ordering::Relaxed),
            storage_failure: self.store.as_ref().and_then(|store| store.failure()),
            sessions: self.members.loaded + self.members.stored.len(),
            unloaded: self.members.stored.len(),
            history_bytes: self.history_budget.used() as u64,
            history_budget_bytes: self.history_budget.limit() as u64,
            running: admission.running,
            waiting: queue.count(Activity::Waiting),
            stalled: queue.count(Activity::Stalled),
            held: queue.count(Activity::Paused) + queue.count(Activity::Throttled),
            parking: queue.count(Activity::Parking) + admission.parking.len(),
            parked: admission.idle.parked(),
            kv_bytes: bytes(device.held),
            kv_cached_bytes: bytes(device.cached),
            kv_budget_bytes: bytes(device.total),
            host_bytes: bytes(host.held),
            host_budget_bytes: bytes(host.total),
            streams: admission.store.streams_held(),
            steps: totals.steps.get(),
            computed_tokens: totals.computed_tokens.get(),
            sampled_tokens: totals.sampled_tokens.get(),
            drafted_tokens: totals.drafted_tokens.get(),
            accepted_tokens: totals.accepted_tokens.get(),
            shared_tokens: totals.shared_tokens.get(),
            expert_layers: totals.expert_layers.get(),
            experts: totals.experts.get(),
            copied_pages: totals.copied_pages.get(),
            parks: totals.parks.get(),
            wakes: totals.wakes.get(),
            evictions: totals.evictions.get(),
            restarts: totals.restarts.get(),
        }
    }
}
