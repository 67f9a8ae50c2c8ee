//! How the supervisor answers admin messages about tenants.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Instant;

use tokio::sync::oneshot;

use super::State;
use crate::memory::Tier;
use crate::protocol::{PendingChange, SupervisorMessage};
use crate::{Error, Event, ReplyTo, Tenant, TenantInfo, TenantPolicy, Usage};

impl State {
    pub(super) fn list_tenants(&self) -> Vec<TenantInfo> {
        let scheduler = &self.scheduler;
        let now = Instant::now();
        let describe = |tenant: &Arc<Tenant>| {
            let bytes = |tier: Tier| {
                let pages = tenant.pages[tier as usize].load(Ordering::Relaxed);
                (pages * scheduler.shared.limits.page_bytes) as u64
            };
            TenantInfo {
                name: tenant.name().into(),
                policy: tenant.policy(),
                paused: tenant.paused.load(Ordering::Relaxed),
                draining: tenant.draining.load(Ordering::Relaxed),
                past_limit: tenant.is_past_limit(now),
                sessions: self.sessions.count_of(tenant),
                running: scheduler.running.count_of(tenant),
                waiting: scheduler.queue.waiting_of(tenant),
                kv_bytes: bytes(Tier::Device),
                host_bytes: bytes(Tier::Host),
                stored_bytes: tenant.stored_bytes(),
                refusals: tenant.refusals.get(),
                usage: tenant.usage(),
            }
        };
        self.tenants.all().iter().map(describe).collect()
    }

    pub(super) fn set_tenant_policy(
        &mut self,
        name: &str,
        policy: TenantPolicy,
    ) -> Result<(), Error> {
        policy.check()?;
        self.tenants.get_or_add(name)?.set_policy(policy);
        self.scheduler.needs_pass = true;
        Ok(())
    }

    pub(super) fn pause_tenant(&mut self, name: String) -> Result<(), Error> {
        self.tenants
            .get(&name)?
            .paused
            .store(true, Ordering::Relaxed);
        self.scheduler.review_all(None);
        self.scheduler
            .events
            .publish(Event::TenantPaused { tenant: name });
        Ok(())
    }

    pub(super) fn resume_tenant(&mut self, name: String) -> Result<(), Error> {
        let tenant = self.tenants.get(&name)?;
        tenant.resume();
        self.abandon_drains(Some(&tenant));
        self.scheduler.review_all(None);
        self.scheduler
            .events
            .publish(Event::TenantResumed { tenant: name });
        Ok(())
    }

    /// Closes every session of the tenant. [`finish_erasing`](Self::finish_erasing) follows when they are gone.
    pub(super) fn erase_tenant(&mut self, tenant: Arc<Tenant>, reply: ReplyTo<Usage>) {
        tenant.erasures.add(1);
        self.scheduler.events.publish(Event::TenantErased {
            tenant: tenant.name().into(),
        });
        let mut closes = Vec::new();
        for id in self.sessions.ids_of(&tenant) {
            let (close, closed) = oneshot::channel();
            self.write_ahead(id.into(), PendingChange::Close(close.into()));
            closes.push(closed);
        }
        let myself = self.myself.clone();
        tokio::spawn(async move {
            let mut outcome = Ok(());
            for closed in closes {
                match closed.await.unwrap_or(Err(Error::ShutDown)) {
                    // Someone else may have closed it meanwhile.
                    Ok(_) | Err(Error::UnknownSession(_)) => {}
                    Err(failure) => outcome = Err(failure),
                }
            }
            let _ = myself.cast(SupervisorMessage::Erased(tenant, outcome, reply));
        });
    }

    pub(super) fn finish_erasing(
        &self,
        tenant: Arc<Tenant>,
        closed: Result<(), Error>,
        reply: ReplyTo<Usage>,
    ) {
        if let Err(failure) = closed {
            return drop(reply.send(Err(failure)));
        }
        let usage = tenant.take_usage();
        let Some(store) = &self.store else {
            return drop(reply.send(Ok(usage)));
        };
        let erased = tenant.clone();
        let done = move |written: Result<(), Error>| {
            if written.is_err() {
                erased.amend_usage(Usage::default(), usage);
            }
            let _ = reply.send(written.map(|()| usage));
        };
        store.erase_tenant(tenant, Box::new(done));
    }
}
