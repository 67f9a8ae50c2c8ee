//! What an operator can ask of the supervisor, and what it answers.

mod event;
mod reports;

use std::time::Duration;

use actorlm_backends::Dispatch;
use ractor::RpcReplyPort;

use crate::{Error, Fault, LengthLimits, SessionId, Target, TenantPolicy, Usage};
pub(crate) use event::Publisher;
pub use event::{Event, Events};
pub use reports::{Activity, Audit, SessionInfo, SortBy, Stats, TenantInfo};

/// Where the supervisor sends its answer to an [`AdminMessage`].
pub type ReplyTo<T> = RpcReplyPort<Result<T, Error>>;

/// A message to a runtime's supervisor. None but [`Inject`](Self::Inject) changes which tokens a
/// session gives, and handling one never waits for a step.
#[derive(Debug)]
#[non_exhaustive]
pub enum AdminMessage {
    /// Asks for sessions, memory and work done.
    Stats(ReplyTo<Stats>),
    /// Asks for every open session.
    List(SortBy, ReplyTo<Vec<SessionInfo>>),
    /// Asks for one session.
    Inspect(Target, ReplyTo<SessionInfo>),
    /// Ends a session's operation. A generation keeps what its reader takes; anything else fails
    /// with [`Error::Cancelled`].
    Cancel(Target, ReplyTo<()>),
    /// Keeps a session out of steps. Its calls are accepted, and wait.
    Pause(Target, ReplyTo<()>),
    /// Undoes [`Pause`](Self::Pause), though not [`PauseAll`](Self::PauseAll).
    Resume(Target, ReplyTo<()>),
    /// Keeps all sessions out of steps, later ones too.
    PauseAll(ReplyTo<()>),
    /// Undoes every pause and every drain, those of tenants too.
    ResumeAll(ReplyTo<()>),
    /// Sets [`Policy::priority`](crate::Policy::priority).
    SetPriority(Target, u32, ReplyTo<()>),
    /// Sets [`Policy::token_rate`](crate::Policy::token_rate).
    SetTokenRate(Target, Option<f64>, ReplyTo<()>),
    /// Sets [`Policy::length_limits`](crate::Policy::length_limits).
    SetLengthLimits(Target, LengthLimits, ReplyTo<()>),
    /// Changes the dispatch mode, as soon as the steps in flight have ended.
    SetDispatch(Dispatch, ReplyTo<()>),
    /// Moves a session's KV to the host, or drops it if there is no room, and answers when that is
    /// done. A session that is taking steps gives [`Error::Busy`].
    Park(Target, ReplyTo<()>),
    /// Kills a session's actor, and answers when another has started from its log.
    Restart(Target, ReplyTo<()>),
    /// Like [`Restart`](Self::Restart), but the actor panics. This is for testing supervision.
    Crash(Target, ReplyTo<()>),
    /// Closes a session, and answers with the length of its history once its pages are free.
    Close(Target, ReplyTo<usize>),
    /// Recounts every page and stream.
    Audit(ReplyTo<Audit>),
    /// Refuses new sessions, appends and generations, and waits for those in progress. Any that
    /// are left after this long are cancelled, and the answer is how many.
    Drain(Duration, ReplyTo<usize>),
    /// Ends every session now, and answers when the device's memory is free.
    ShutDown(ReplyTo<()>),
    /// Asks for the events from now on.
    Subscribe(ReplyTo<Events>),
    /// Causes a fault, in a runtime that was started to allow that. This is for testing.
    Inject(Fault, ReplyTo<()>),
    /// Asks for every tenant, in the order of their names.
    ListTenants(ReplyTo<Vec<TenantInfo>>),
    /// Asks for the id of a tenant's session, by the tenant's name and the session's label. The label in a [`Target`] is the default tenant's.
    FindSession(String, String, ReplyTo<SessionId>),
    /// Sets a tenant's weight and limits, and adds the tenant if it is new.
    SetTenantPolicy(String, TenantPolicy, ReplyTo<()>),
    /// Keeps a tenant's sessions out of steps, later ones too.
    PauseTenant(String, ReplyTo<()>),
    /// Undoes [`PauseTenant`](Self::PauseTenant) and [`DrainTenant`](Self::DrainTenant).
    ResumeTenant(String, ReplyTo<()>),
    /// The same as [`Drain`](Self::Drain), for one tenant's sessions.
    DrainTenant(String, Duration, ReplyTo<usize>),
    /// Closes all of a tenant's sessions, stored ones too, hides its pages in the prefix cache and empties its
    /// account. The answer is what the account held. The tenant keeps its policy, and can spawn new sessions.
    EraseTenant(String, ReplyTo<Usage>),
}
