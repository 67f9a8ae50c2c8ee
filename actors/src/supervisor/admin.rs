//! How the supervisor answers admin messages.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use actorlm_backends::Dispatch;

use super::table::Entry;
use super::{DispatchChoice, State};
use crate::memory::Tier;
use crate::protocol::{PendingChange, SessionMessage, SessionRecord, SupervisorMessage};
use crate::step::Command;
use crate::{
    Activity, AdminChange, AdminMessage, Error, Event, Fault, Policy, PolicyChange, ReplyTo,
    SessionId, SessionInfo, Stats, Target,
};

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
    pub(super) fn handle_admin(&mut self, message: AdminMessage) {
        let shared = self.scheduler.shared.clone();
        match message {
            AdminMessage::Stats(reply) => answer(reply, Ok(self.stats())),
            AdminMessage::List(order, reply) => {
                let records: Vec<_> = self.sessions.records().cloned().collect();
                let mut sessions = self.sessions.stored.infos();
                // With many sessions this takes milliseconds, which scheduling should not wait for.
                let list = move || {
                    sessions.extend(records.iter().map(|record| record.info(&shared.limits)));
                    order.sort(&mut sessions);
                    answer(reply, Ok(sessions));
                };
                let listing = self.listing.clone();
                tokio::spawn(async move {
                    let _guard = listing.lock().await;
                    tokio::task::spawn_blocking(list).await
                });
            }
            AdminMessage::Inspect(target, reply) => answer(reply, self.inspect(target)),
            AdminMessage::Cancel(target, reply) => {
                self.with_actor(target, reply, |_, record, reply| {
                    record.tell(SessionMessage::Cancel);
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
                for record in self.sessions.records() {
                    record.scheduling.lock().paused = false;
                }
                self.sessions.stored.resume_all();
                shared.draining.store(false, Ordering::SeqCst);
                for tenant in self.tenants.all() {
                    tenant.resume();
                }
                self.abandon_drains(None);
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
                    state.scheduler.park(&record, reply)
                });
            }
            AdminMessage::Restart(target, reply) => {
                self.with_actor(target, reply, |state, record, reply| {
                    state
                        .sessions
                        .restart(record.id, reply, |actor| actor.kill());
                })
            }
            AdminMessage::Crash(target, reply) => {
                self.with_actor(target, reply, |state, record, reply| {
                    state.sessions.restart(record.id, reply, |actor| {
                        drop(actor.cast(SessionMessage::Crash))
                    });
                })
            }
            AdminMessage::Close(target, reply) => {
                self.write_ahead(target, PendingChange::Close(reply));
            }
            AdminMessage::Audit(reply) => {
                let audit = self.scheduler.pool.audit(self.scheduler.capacity.streams);
                self.scheduler.command(Command::FinishAudit(audit, reply));
            }
            AdminMessage::Drain(within, reply) => self.drain(None, within, reply),
            AdminMessage::ShutDown(reply) => {
                self.myself.stop(None);
                let mut device_freed = self.device_freed.clone();
                tokio::spawn(async move {
                    let _ = device_freed.changed().await;
                    answer(reply, Ok(()));
                });
            }
            AdminMessage::Subscribe(reply) => answer(reply, Ok(self.scheduler.events.subscribe())),
            AdminMessage::Inject(fault, reply) => answer(reply, self.inject(fault)),
            AdminMessage::ListTenants(reply) => answer(reply, Ok(self.list_tenants())),
            AdminMessage::FindSession(tenant, label, reply) => {
                let tenant = self.tenants.get(&tenant);
                answer(
                    reply,
                    tenant.and_then(|tenant| self.sessions.id_of(tenant.id, &label)),
                );
            }
            AdminMessage::SetTenantPolicy(tenant, policy, reply) => {
                answer(reply, self.set_tenant_policy(&tenant, policy))
            }
            AdminMessage::PauseTenant(tenant, reply) => answer(reply, self.pause_tenant(tenant)),
            AdminMessage::ResumeTenant(tenant, reply) => answer(reply, self.resume_tenant(tenant)),
            AdminMessage::DrainTenant(tenant, within, reply) => match self.tenants.get(&tenant) {
                Ok(tenant) => self.drain(Some(tenant), within, reply),
                Err(failure) => answer(reply, Err(failure)),
            },
            AdminMessage::EraseTenant(tenant, reply) => match self.tenants.get(&tenant) {
                Ok(tenant) => self.erase_tenant(tenant, reply),
                Err(failure) => answer(reply, Err(failure)),
            },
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
            Fault::LeakedPage => self.scheduler.pool.leak_page(),
            Fault::LostToken => {
                for record in self.sessions.records() {
                    if record.log.lock().lose_token() {
                        break;
                    }
                }
            }
            _ => {
                armed.lock().insert(fault);
            }
        }
        Ok(())
    }

    /// Runs `work` on a session's actor or KV. A stored session has neither, so nothing is left to do.
    fn with_actor(
        &mut self,
        target: Target,
        reply: ReplyTo<()>,
        work: impl FnOnce(&mut Self, Arc<SessionRecord>, ReplyTo<()>),
    ) {
        match self.sessions.find(target) {
            Ok(Entry::Loaded(record)) => work(self, record, reply),
            Ok(Entry::Stored(_)) => answer(reply, Ok(())),
            Err(failure) => answer(reply, Err(failure)),
        }
    }

    fn inspect(&self, target: Target) -> Result<SessionInfo, Error> {
        Ok(match self.sessions.find(target)? {
            Entry::Loaded(record) => record.info(&self.scheduler.shared.limits),
            Entry::Stored(id) => self.sessions.stored.get(id).expect("it was found").info(),
        })
    }

    fn set_dispatch(&mut self, dispatch: Dispatch) -> Result<(), Error> {
        self.dispatch_choice = DispatchChoice::asked(dispatch, &self.scheduler.capacity)?;
        self.scheduler.command(Command::SetDispatch(dispatch));
        self.scheduler
            .events
            .publish(Event::DispatchChanged { dispatch });
        Ok(())
    }

    fn pause(&mut self, target: Target, paused: bool) -> Result<(), Error> {
        let entry = self.sessions.find(target)?;
        match &entry {
            Entry::Loaded(record) => record.scheduling.lock().paused = paused,
            Entry::Stored(id) => {
                self.sessions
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
        self.scheduler
            .shared
            .paused
            .store(paused, Ordering::Relaxed);
        self.announce_pause(None, paused);
    }

    fn announce_pause(&mut self, session: Option<SessionId>, paused: bool) {
        self.scheduler.review_all(session);
        self.scheduler.events.publish(if paused {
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

    /// If the store keeps the session, has it write a change before anyone can see the change.
    pub(super) fn write_ahead(&mut self, target: Target, pending: PendingChange) {
        let entry = match self.sessions.find(target) {
            Ok(entry) => entry,
            Err(failure) => return pending.fail(failure),
        };
        let id = entry.id();
        let name = match entry {
            Entry::Loaded(record) => record.stored_name(),
            Entry::Stored(id) => self
                .sessions
                .stored
                .get(id)
                .map(|unloaded| unloaded.session.name.clone()),
        };
        let Some((store, name)) = self.store.as_ref().zip(name) else {
            return self.apply(id, pending, Ok(()));
        };
        let change = match &pending {
            PendingChange::Close(_) => AdminChange::Close,
            PendingChange::Policy(change, _) => AdminChange::Policy(*change),
        };
        let myself = self.myself.clone();
        let done =
            move |outcome| drop(myself.cast(SupervisorMessage::Written(id, pending, outcome)));
        store.write_ahead(id, name, change, Box::new(done));
    }

    pub(super) fn apply(
        &mut self,
        id: SessionId,
        pending: PendingChange,
        written: Result<(), Error>,
    ) {
        let entry = match written.and_then(|()| self.sessions.find(id.into())) {
            Ok(entry) => entry,
            Err(failure) => return pending.fail(failure),
        };
        match pending {
            PendingChange::Close(reply) => self.close(id, false, Some(reply)),
            PendingChange::Policy(change, reply) => {
                let policy = self.change_policy(entry, change);
                self.scheduler.events.publish(Event::PolicyChanged {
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
                    .sessions
                    .stored
                    .get_mut(id)
                    .expect("it was found")
                    .session;
                session.policy = change.apply(session.policy);
                return session.policy;
            }
        };
        let mut scheduling = record.scheduling.lock();
        let policy = change.apply(scheduling.policy);
        if policy.token_rate != scheduling.policy.token_rate {
            scheduling.due = None;
        }
        scheduling.policy = policy;
        drop(scheduling);
        self.scheduler.review_all(Some(record.id));
        policy
    }

    fn stats(&mut self) -> Stats {
        self.scheduler.running.recount();
        let scheduler = &self.scheduler;
        let shared = &scheduler.shared;
        let queue = &scheduler.queue;
        let totals = &scheduler.shared.totals;
        let bytes = |pages: usize| (pages * shared.limits.page_bytes) as u64;
        let [device, host] = [Tier::Device, Tier::Host].map(|tier| scheduler.pool.usage(tier));
        Stats {
            device: scheduler.capacity.device.clone(),
            device_reason: self.device_reason.clone(),
            dispatch: self.dispatch_choice.mode,
            dispatch_reason: self.dispatch_choice.reason.clone(),
            failure: shared.failure.get().map(Error::to_string),
            paused: shared.paused.load(Ordering::Relaxed),
            draining: shared.draining.load(Ordering::Relaxed),
            storage_failure: self.store.as_ref().and_then(|store| store.failure()),
            sessions: self.sessions.loaded + self.sessions.stored.len(),
            unloaded: self.sessions.stored.len(),
            history_bytes: self.history_budget.used() as u64,
            history_budget_bytes: self.history_budget.limit() as u64,
            running: scheduler.running.len(),
            waiting: queue.count(Activity::Waiting),
            stalled: queue.count(Activity::Stalled),
            held: queue.count(Activity::Paused) + queue.count(Activity::Throttled),
            parking: queue.count(Activity::Parking) + scheduler.parking.len(),
            parked: scheduler.idle.parked(),
            kv_bytes: bytes(device.held),
            kv_running_bytes: bytes(scheduler.running.pages()),
            kv_cached_bytes: bytes(device.cached),
            kv_budget_bytes: bytes(device.total),
            host_bytes: bytes(host.held),
            host_budget_bytes: bytes(host.total),
            streams: scheduler.pool.streams_held(),
            steps: totals.steps.get(),
            computed_tokens: totals.computed_tokens.get(),
            sampled_tokens: totals.sampled_tokens.get(),
            drafted_tokens: totals.drafted_tokens.get(),
            accepted_tokens: totals.accepted_tokens.get(),
            shared_tokens: totals.shared_tokens.get(),
            expert_layers: totals.expert_layers.get(),
            experts: totals.experts.get(),
            copied_pages: totals.copied_pages.get(),
            preemptions: totals.preemptions.get(),
            parks: totals.parks.get(),
            wakes: totals.wakes.get(),
            encoded_images: self.scheduler.shared.encoders.encoded.get(),
            evictions: totals.evictions.get(),
            restarts: totals.restarts.get(),
        }
    }
}
