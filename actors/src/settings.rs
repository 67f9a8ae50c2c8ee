//! The settings that an engine starts with.

use std::sync::Arc;
use std::time::Duration;

use actorlm_backends::{Dispatch, Vision};
use ractor::ActorCell;

use crate::{MemoryBudget, SessionStore, StoredSession, Tenants};

/// How an [`Engine`](crate::Engine) schedules.
pub struct Settings {
    /// Why the back end's device was chosen, for the log and the stats.
    pub device_reason: String,
    /// What encodes images, or why the model takes none.
    pub vision: Result<Arc<dyn Vision>, String>,
    /// How steps reach the device; by default as suits it.
    pub dispatch: Option<Dispatch>,
    /// The most sessions in memory.
    pub max_sessions: usize,
    /// Whether the prefix cache is on, so that sessions that begin alike share pages.
    pub prefix_sharing: bool,
    /// When an idle session is parked. By default that is after a minute, but never where the
    /// device's memory is the host's own.
    pub park_after: Option<Duration>,
    /// When an idle session is closed; by default never.
    pub expire_after: Option<Duration>,
    /// Whether [`AdminMessage::Inject`](crate::AdminMessage::Inject) is obeyed.
    pub allow_faults: bool,
    /// The actor to link the supervisor under.
    pub parent: Option<ActorCell>,
    /// Where labelled sessions are kept, if anywhere.
    pub store: Option<Arc<dyn SessionStore>>,
    /// The sessions that it holds at the start.
    pub stored_sessions: Vec<StoredSession>,
    /// The tenants that those belong to, and any others.
    pub tenants: Arc<Tenants>,
    /// What the layer above charges histories to, for the stats.
    pub history_budget: Arc<MemoryBudget>,
}
