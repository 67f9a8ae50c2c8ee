//! The operator's view of a runtime.

use std::time::Duration;

use ractor::DerivedActorRef;

use crate::{
    AdminMessage, Audit, Dispatch, Error, Events, Fault, LengthLimits, ReplyTo, Runtime,
    SessionInfo, SortBy, Stats, Target, TenantInfo, TenantPolicy, Usage,
};

/// A handle that sends the supervisor [`AdminMessage`]s and waits for the answers. Get one from
/// [`Runtime::admin`]. A session is named by its id, or by its label within the [tenant](Runtime::for_tenant) that the runtime's handle acts for.
///
/// ```
/// use actorlm::{SessionOptions, SortBy};
///
/// # #[tokio::main] async fn main() -> Result<(), actorlm::Error> {
/// # let runtime = actorlm::Runtime::builder("tests/fixtures/tiny-bf16").start().await?;
/// let session = runtime.spawn_with(SessionOptions::default().label("scout")).await?;
/// session.append("The river was calm.").await?;
///
/// let admin = runtime.admin();
/// let fastest = &admin.list(SortBy::TokensPerSecond).await?[0];
/// admin.set_token_rate(fastest.id, Some(5.0)).await?;
/// admin.park("scout").await?;
/// assert_eq!(admin.stats().await?.kv_bytes, 0);
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Admin(pub(crate) Runtime);

impl Admin {
    async fn ask<T>(&self, message: impl FnOnce(ReplyTo<T>) -> AdminMessage) -> Result<T, Error> {
        self.0.engine.admin(message).await
    }

    /// The supervisor takes a label for the default tenant's, so another tenant's is looked up first.
    async fn resolve(&self, session: Target) -> Result<Target, Error> {
        match session {
            Target::Label(label) if !self.0.tenant.is_default() => {
                let tenant = self.0.tenant().into();
                Ok(self
                    .ask(|reply| AdminMessage::FindSession(tenant, label, reply))
                    .await?
                    .into())
            }
            session => Ok(session),
        }
    }

    /// The supervisor itself, for actors that would rather send it messages. Its mailbox is
    /// unbounded, so wait for answers before sending many more. This does not keep the runtime alive.
    pub fn supervisor(&self) -> DerivedActorRef<AdminMessage> {
        self.0.engine.supervisor()
    }

    /// Sessions, memory and work done.
    pub async fn stats(&self) -> Result<Stats, Error> {
        self.ask(AdminMessage::Stats).await
    }

    /// Every open session.
    pub async fn list(&self, order: SortBy) -> Result<Vec<SessionInfo>, Error> {
        self.ask(|reply| AdminMessage::List(order, reply)).await
    }

    /// One session.
    pub async fn inspect(&self, session: impl Into<Target>) -> Result<SessionInfo, Error> {
        let session = self.resolve(session.into()).await?;
        self.ask(|reply| AdminMessage::Inspect(session, reply))
            .await
    }

    /// Ends a session's operation; see [`AdminMessage::Cancel`].
    pub async fn cancel(&self, session: impl Into<Target>) -> Result<(), Error> {
        let session = self.resolve(session.into()).await?;
        self.ask(|reply| AdminMessage::Cancel(session, reply)).await
    }

    /// Keeps a session out of steps. Its calls are accepted, and wait.
    pub async fn pause(&self, session: impl Into<Target>) -> Result<(), Error> {
        let session = self.resolve(session.into()).await?;
        self.ask(|reply| AdminMessage::Pause(session, reply)).await
    }

    /// Undoes [`pause`](Self::pause), though not [`pause_all`](Self::pause_all).
    pub async fn resume(&self, session: impl Into<Target>) -> Result<(), Error> {
        let session = self.resolve(session.into()).await?;
        self.ask(|reply| AdminMessage::Resume(session, reply)).await
    }

    /// Keeps all sessions out of steps, later ones too.
    pub async fn pause_all(&self) -> Result<(), Error> {
        self.ask(AdminMessage::PauseAll).await
    }

    /// Undoes every pause and every drain, those of tenants too.
    pub async fn resume_all(&self) -> Result<(), Error> {
        self.ask(AdminMessage::ResumeAll).await
    }

    /// Sets a session's [priority](crate::Policy::priority).
    pub async fn set_priority(
        &self,
        session: impl Into<Target>,
        priority: u32,
    ) -> Result<(), Error> {
        let session = self.resolve(session.into()).await?;
        self.ask(|reply| AdminMessage::SetPriority(session, priority, reply))
            .await
    }

    /// Holds a session to so many tokens a second, or with `None`, lets it run freely.
    pub async fn set_token_rate(
        &self,
        session: impl Into<Target>,
        rate: Option<f64>,
    ) -> Result<(), Error> {
        let session = self.resolve(session.into()).await?;
        self.ask(|reply| AdminMessage::SetTokenRate(session, rate, reply))
            .await
    }

    /// Limits a session's replies and history.
    pub async fn set_length_limits(
        &self,
        session: impl Into<Target>,
        limits: LengthLimits,
    ) -> Result<(), Error> {
        let session = self.resolve(session.into()).await?;
        self.ask(|reply| AdminMessage::SetLengthLimits(session, limits, reply))
            .await
    }

    /// Changes the dispatch mode, as soon as the steps in flight have ended.
    pub async fn set_dispatch(&self, dispatch: Dispatch) -> Result<(), Error> {
        self.ask(|reply| AdminMessage::SetDispatch(dispatch, reply))
            .await
    }

    /// Moves a session's KV to the host; see [`AdminMessage::Park`].
    pub async fn park(&self, session: impl Into<Target>) -> Result<(), Error> {
        let session = self.resolve(session.into()).await?;
        self.ask(|reply| AdminMessage::Park(session, reply)).await
    }

    /// Kills a session's actor, and returns when another has started from its log.
    pub async fn restart(&self, session: impl Into<Target>) -> Result<(), Error> {
        let session = self.resolve(session.into()).await?;
        self.ask(|reply| AdminMessage::Restart(session, reply))
            .await
    }

    /// Like [`restart`](Self::restart), but the actor panics. This is for testing supervision.
    pub async fn crash(&self, session: impl Into<Target>) -> Result<(), Error> {
        let session = self.resolve(session.into()).await?;
        self.ask(|reply| AdminMessage::Crash(session, reply)).await
    }

    /// Closes a session, and returns the length of its history once its pages are free.
    pub async fn close(&self, session: impl Into<Target>) -> Result<usize, Error> {
        let session = self.resolve(session.into()).await?;
        self.ask(|reply| AdminMessage::Close(session, reply)).await
    }

    /// Recounts every page and stream.
    pub async fn audit(&self) -> Result<Audit, Error> {
        self.ask(AdminMessage::Audit).await
    }

    /// Refuses new work and waits for what is in progress. Returns how many operations had to be
    /// cancelled because they outlasted `deadline`.
    pub async fn drain(&self, deadline: Duration) -> Result<usize, Error> {
        self.ask(|reply| AdminMessage::Drain(deadline, reply)).await
    }

    /// Every tenant with its usage, in the order of their names.
    pub async fn tenants(&self) -> Result<Vec<TenantInfo>, Error> {
        self.ask(AdminMessage::ListTenants).await
    }

    /// Sets a tenant's weight and limits, and adds the tenant if it is new. A state folder does not keep them.
    pub async fn set_tenant_policy(&self, tenant: &str, policy: TenantPolicy) -> Result<(), Error> {
        self.ask(|reply| AdminMessage::SetTenantPolicy(tenant.into(), policy, reply))
            .await
    }

    /// Keeps a tenant's sessions out of steps. Their calls are accepted, and wait.
    pub async fn pause_tenant(&self, tenant: &str) -> Result<(), Error> {
        self.ask(|reply| AdminMessage::PauseTenant(tenant.into(), reply))
            .await
    }

    /// Undoes [`pause_tenant`](Self::pause_tenant) and [`drain_tenant`](Self::drain_tenant).
    pub async fn resume_tenant(&self, tenant: &str) -> Result<(), Error> {
        self.ask(|reply| AdminMessage::ResumeTenant(tenant.into(), reply))
            .await
    }

    /// The same as [`drain`](Self::drain), for one tenant. Its new calls fail with [`Error::TenantDraining`] until it is resumed.
    pub async fn drain_tenant(&self, tenant: &str, deadline: Duration) -> Result<usize, Error> {
        self.ask(|reply| AdminMessage::DrainTenant(tenant.into(), deadline, reply))
            .await
    }

    /// Closes all of a tenant's sessions, and empties its account; see [`AdminMessage::EraseTenant`].
    pub async fn erase_tenant(&self, tenant: &str) -> Result<Usage, Error> {
        self.ask(|reply| AdminMessage::EraseTenant(tenant.into(), reply))
            .await
    }

    /// The same as [`Runtime::shutdown`].
    pub async fn shutdown(&self) {
        self.0.shutdown().await;
    }

    /// Causes a fault, if the runtime was built to [allow](crate::RuntimeBuilder::allow_faults) that.
    pub async fn inject(&self, fault: Fault) -> Result<(), Error> {
        self.ask(|reply| AdminMessage::Inject(fault, reply)).await
    }

    /// The events from now on.
    pub async fn subscribe(&self) -> Result<Events, Error> {
        self.ask(AdminMessage::Subscribe).await
    }
}

impl std::fmt::Debug for Admin {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Admin").finish_non_exhaustive()
    }
}
