//! What the supervisor needs of the place where labelled sessions are kept across restarts.

use std::sync::Arc;
use std::time::SystemTime;

use crate::{Error, LengthLimits, Policy, SessionId, Tenant};

/// Keeps labelled sessions on the disk. Its methods run on the supervisor's task, so they only queue.
pub trait SessionStore: Send + Sync {
    /// Writes an admin's change and then calls `done`, in the order of the calls. The supervisor makes
    /// the change only if it was written.
    fn write_ahead(&self, session: SessionId, name: StoredName, change: AdminChange, done: Written);

    /// Removes a session that has been closed, as soon as the disk allows.
    fn forget(&self, session: SessionId, name: StoredName);

    /// Removes what is left of a tenant whose sessions are closed and whose usage is emptied, and then calls `done`.
    fn erase_tenant(&self, tenant: Arc<Tenant>, done: Written);

    /// Why nothing can be written at present.
    fn failure(&self) -> Option<String>;
}

/// What a store knows a session by.
#[derive(Debug, Clone)]
pub struct StoredName {
    /// Its tenant.
    pub tenant: Arc<Tenant>,
    /// Its label, which is unique within that tenant.
    pub label: String,
}

/// Takes the outcome of a write.
pub type Written = Box<dyn FnOnce(Result<(), Error>) + Send>;

/// What an admin message changes about a stored session.
#[derive(Debug, Clone, Copy)]
pub enum AdminChange {
    /// The session is closed.
    Close,
    /// One part of its policy is set.
    Policy(PolicyChange),
}

/// A new value for one field of a [`Policy`].
#[derive(Debug, Clone, Copy)]
#[allow(missing_docs, reason = "the variants are the policy's fields")]
pub enum PolicyChange {
    Priority(u32),
    TokenRate(Option<f64>),
    LengthLimits(LengthLimits),
}

impl PolicyChange {
    /// `policy` with this change.
    pub fn apply(self, mut policy: Policy) -> Policy {
        match self {
            Self::Priority(priority) => policy.priority = priority,
            Self::TokenRate(rate) => policy.token_rate = rate,
            Self::LengthLimits(limits) => policy.length_limits = limits,
        }
        policy
    }
}

/// All that the supervisor knows of a session whose history is only in the store.
#[derive(Debug, Clone)]
pub struct StoredSession {
    /// Its id in this runtime.
    pub id: SessionId,
    /// Its tenant and label.
    pub name: StoredName,
    /// Whether it may be closed to make room.
    pub is_evictable: bool,
    /// Its share and limits.
    pub policy: Policy,
    /// The length of its history.
    pub history_tokens: usize,
    /// What it takes in the store.
    pub bytes: u64,
    /// When its last operation ended.
    pub last_used: SystemTime,
}
