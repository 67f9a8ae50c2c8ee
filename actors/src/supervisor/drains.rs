//! Draining the runtime or one tenant: new work is refused, and an admin waits for the rest.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use super::State;
use crate::protocol::{SessionMessage, SupervisorMessage};
use crate::{Error, Event, ReplyTo, Tenant};

/// An admin who waits for the operations in progress.
pub(super) struct Drain {
    /// `None` if it is for the whole runtime.
    tenant: Option<Arc<Tenant>>,
    /// `None` once it has passed, or if it is too far off to name.
    deadline: Option<Instant>,
    cancelled: usize,
    reply: ReplyTo<usize>,
}

impl Drain {
    fn covers(&self, tenant: &Tenant) -> bool {
        self.tenant.as_ref().is_none_or(|own| own.id == tenant.id)
    }
}

impl State {
    pub(super) fn drain(
        &mut self,
        tenant: Option<Arc<Tenant>>,
        within: Duration,
        reply: ReplyTo<usize>,
    ) {
        let (is_draining, event) = match &tenant {
            Some(tenant) => (
                &tenant.draining,
                Event::TenantDraining {
                    tenant: tenant.name().into(),
                },
            ),
            None => (&self.scheduler.shared.draining, Event::Draining),
        };
        if !is_draining.swap(true, Ordering::SeqCst) {
            self.scheduler.events.publish(event);
        }
        let deadline = Instant::now().checked_add(within);
        if deadline.is_some() {
            self.myself.send_after(within, || SupervisorMessage::Tick);
        }
        self.drains.push(Drain {
            tenant,
            deadline,
            cancelled: 0,
            reply,
        });
    }

    /// Fails the drains of one tenant, or all drains, as new work is taken again.
    pub(super) fn abandon_drains(&mut self, tenant: Option<&Tenant>) {
        let is_abandoned = |drain: &mut Drain| {
            tenant.is_none_or(|tenant| drain.tenant.is_some() && drain.covers(tenant))
        };
        for drain in self.drains.extract_if(.., is_abandoned) {
            let _ = drain.reply.send(Err(Error::Cancelled));
        }
    }

    /// Answers each drain once none of its operations is left, and cancels those that outlast a deadline.
    pub(super) fn check_drains(&mut self) {
        let mut overdue = Vec::new();
        for mut drain in std::mem::take(&mut self.drains) {
            let operations = drain
                .tenant
                .as_ref()
                .map_or(&self.scheduler.shared.operations, |tenant| {
                    &tenant.operations
                });
            let left = operations.load(Ordering::SeqCst);
            if left == 0 {
                let _ = drain.reply.send(Ok(drain.cancelled));
                continue;
            }
            if drain
                .deadline
                .take_if(|deadline| *deadline <= Instant::now())
                .is_some()
            {
                overdue.push((self.drains.len(), left));
            }
            self.drains.push(drain);
        }
        for (index, left) in overdue {
            let drain = &self.drains[index];
            for record in self
                .sessions
                .records()
                .filter(|record| drain.covers(&record.tenant))
            {
                record.tell(SessionMessage::Cancel);
            }
            // Every drain that waited for those operations reports them.
            let tenant = drain.tenant.clone();
            for other in &mut self.drains {
                if tenant
                    .as_ref()
                    .map_or(other.tenant.is_none(), |tenant| other.covers(tenant))
                {
                    other.cancelled = other.cancelled.max(left);
                }
            }
        }
    }
}
