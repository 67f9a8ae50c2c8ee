//! How the supervisor answers admin messages.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use actorlm_backends::Dispatch;

use super::{Message, State};
use crate::dispatching::Dispatching;
use crate::memory::Place;
use crate::session::{self, Record};
use crate::step::Command;
use crate::{Activity, AdminMessage, Error, Event, Fault, Policy, ReplyTo, Stats, Target};

/// An admin who waits for the operations in progress.
pub(super) struct Drain {
    /// `None` once it has passed, or if it is too far off to name.
    deadline: Option<Instant>,
    cancelled: usize,
    reply: ReplyTo<usize>,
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
                // With many sessions this takes milliseconds, which admissions should not wait for.
                let list = move || {
                    let mut sessions: Vec<_> = records
                        .iter()
                        .map(|record| record.info(&board.limits))
                        .collect();
                    order.sort(&mut sessions);
                    answer(reply, Ok(sessions));
                };
                let listing = self.listing.clone();
                tokio::spawn(async move {
                    let _turn = listing.lock().await;
                    tokio::task::spawn_blocking(list).await
                });
            }
            AdminMessage::Inspect(target, reply) => {
                answer(
                    reply,
                    self.members
                        .find(target)
                        .map(|record| record.info(&board.limits)),
                );
            }
            AdminMessage::Cancel(target, reply) => {
                answer(
                    reply,
                    self.members
                        .find(target)
                        .map(|record| record.tell(session::Message::Cancel)),
                );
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
                board.draining.store(false, Ordering::SeqCst);
                self.drains
                    .drain(..)
                    .for_each(|drain| answer(drain.reply, Err(Error::Cancelled)));
                self.pause_all(false);
                answer(reply, Ok(()));
            }
            AdminMessage::SetPriority(target, priority, reply) => {
                answer(
                    reply,
                    self.amend(target, |policy| policy.priority = priority),
                );
            }
            AdminMessage::SetTokenRate(target, rate, reply) => {
                answer(reply, self.amend(target, |policy| policy.token_rate = rate));
            }
            AdminMessage::SetLengthLimits(target, limits, reply) => {
                answer(
                    reply,
                    self.amend(target, |policy| policy.length_limits = limits),
                );
            }
            AdminMessage::SetDispatch(dispatch, reply) => {
                answer(reply, self.set_dispatch(dispatch))
            }
            AdminMessage::Park(target, reply) => {
                self.later(target, reply, |state, record, reply| {
                    state.admission.park(&record, reply)
                });
            }
            AdminMessage::Restart(target, reply) => {
                self.later(target, reply, |state, record, reply| {
                    state
                        .members
                        .restart(record.id, reply, |actor| actor.kill());
                })
            }
            AdminMessage::Crash(target, reply) => {
                self.later(target, reply, |state, record, reply| {
                    state.members.restart(record.id, reply, |actor| {
                        drop(actor.cast(session::Message::Crash))
                    });
                })
            }
            AdminMessage::Close(target, reply) => {
                self.later(target, reply, |state, record, reply| {
                    state.close(&record, false, Some(reply))
                });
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

    /// Finds a session for work that replies when it is done.
    fn later<T>(
        &mut self,
        target: Target,
        reply: ReplyTo<T>,
        work: impl FnOnce(&mut Self, Arc<Record>, ReplyTo<T>),
    ) {
        match self.members.find(target) {
            Ok(record) => work(self, record, reply),
            Err(failure) => answer(reply, Err(failure)),
        }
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
        let record = self.members.find(target)?;
        record.steering.lock().paused = paused;
        self.announce_pause(Some(record.id), paused);
        Ok(())
    }

    fn pause_all(&mut self, paused: bool) {
        self.admission.board.paused.store(paused, Ordering::Relaxed);
        self.announce_pause(None, paused);
    }

    fn announce_pause(&mut self, session: Option<crate::SessionId>, paused: bool) {
        self.admission.review_all(session);
        self.admission.events.publish(if paused {
            Event::Paused { session }
        } else {
            Event::Resumed { session }
        });
    }

    fn amend(&mut self, target: Target, change: impl FnOnce(&mut Policy)) -> Result<(), Error> {
        let record = self.members.find(target)?;
        let mut policy = record.policy();
        change(&mut policy);
        policy.check()?;
        let mut steering = record.steering.lock();
        if policy.token_rate != steering.policy.token_rate {
            steering.due = None;
        }
        steering.policy = policy;
        drop(steering);
        self.admission.review_all(Some(record.id));
        self.admission.events.publish(Event::PolicyChanged {
            session: record.id,
            policy,
        });
        Ok(())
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
                (drain.deadline, drain.cancelled) = (None, drain.cancelled.max(left));
            }
        }
    }

    fn stats(&self) -> Stats {
        let admission = &self.admission;
        let (board, queue, totals) = (&admission.board, &admission.queue, &admission.board.totals);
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
            sessions: self.members.open,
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
