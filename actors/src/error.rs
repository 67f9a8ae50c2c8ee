//! Why a call on a session or a runtime failed.

/// Why a call failed. A call that fails leaves its session as it was.
#[derive(Debug, Clone, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// Another operation is running on the session.
    #[error("the session is busy; wait for its operation to end, or drop that reply")]
    Busy,
    /// The session was closed.
    #[error("the session is closed; spawn a new one")]
    Closed,
    /// The runtime was shut down.
    #[error("the runtime has shut down; start a new one")]
    ShutDown,
    /// The runtime is at its session limit.
    #[error("the runtime has its {limit} sessions; close one or raise --max-sessions")]
    TooManySessions {
        /// The most sessions.
        limit: usize,
    },
    /// Sessions' tokens and conversations have used up their budget.
    #[error(
        "this needs {bytes} bytes, and the {limit} for sessions' histories are taken; close sessions or raise --history-budget"
    )]
    HistoryBudget {
        /// Bytes needed.
        bytes: usize,
        /// The budget.
        limit: usize,
    },
    /// The grammars of the replies in progress have used up their budget.
    #[error(
        "the grammars of the replies in progress take all of their {limit} bytes; try again, or simplify the schema or regex"
    )]
    GrammarBudget {
        /// The budget.
        limit: usize,
    },
    /// The runtime is finishing what it has, and takes no new work.
    #[error("the runtime is draining and takes no new work; use another, or resume it")]
    Draining,
    /// The session's tenant is finishing what it has, and takes no new work.
    #[error("the tenant is being drained and takes no new work; an admin can resume it")]
    TenantDraining,

    /// The session's tenant has reached one of its limits.
    #[error("this would take the tenant past its {} of {value}; {}", .limit.name(), .limit.advice())]
    #[non_exhaustive]
    TenantLimit {
        /// Which limit.
        limit: crate::TenantLimit,
        /// What that is set to.
        value: u64,
        /// When it is worth trying again.
        retry_after: std::time::Duration,
    },

    /// The runtime knows no tenant of this name.
    #[error("there is no tenant {0:?}; list the tenants to see those that there are")]
    UnknownTenant(String),

    /// The session's actor died during the call. The session is as it was before.
    #[error("the session was restarted during this call, and is as it was before; try again")]
    Restarted,
    /// An admin message ended the call.
    #[error("an admin cancelled this call, and the session is as it was before")]
    Cancelled,
    /// A reply took longer than its timeout. The session is as it was before.
    #[error("the reply did not end within its timeout, and the session is as it was before")]
    TimedOut,
    /// A reply or a tool call is not of the type that was asked for.
    #[error("the model's output is not of the expected type: {0}")]
    Parse(String),
    /// A tool loop has used up its rounds.
    #[error("the model still calls tools after {limit} rounds; raise the toolbox's max_rounds")]
    TooManyRounds {
        /// The most rounds.
        limit: usize,
    },
    /// No open session has this id or label.
    #[error("there is no open session {0}; list the sessions to see those that are")]
    UnknownSession(crate::Target),
    /// An open session has this label.
    #[error("a session has the label {0:?}; look that one up, close it, or choose another label")]
    LabelTaken(String),
    /// The history would be longer than an admin allows this session.
    #[error(
        "this needs {got} tokens but the session is limited to {limit}; rewind it or raise its length limit"
    )]
    SessionLimit {
        /// Tokens needed, counting the first of a reply.
        got: usize,
        /// The session's limit.
        limit: usize,
    },
    /// A snapshot or a state folder cannot be read or written.
    #[error("{}: {cause}", .path.display())]
    Storage {
        /// The file or folder.
        path: std::path::PathBuf,
        /// What is wrong, and what to do.
        cause: String,
    },
    /// There is nothing to append or to continue from.
    #[error("the prompt is empty; give at least one token")]
    EmptyPrompt,
    /// A token id that the model does not have.
    #[error("the token id {token} is outside the vocabulary; use ids below {vocab_size}")]
    UnknownToken {
        /// The id.
        token: u32,
        /// The number of ids.
        vocab_size: usize,
    },
    /// The history would be longer than the context.
    #[error(
        "this needs {got} tokens of context but there are {limit}; shorten the prompt or raise --max-context"
    )]
    ContextOverflow {
        /// Tokens needed, counting the first of a reply. It is an estimate for a text that is far too long.
        got: usize,
        /// The context.
        limit: usize,
    },
    /// The history would not fit even with the KV budget to itself.
    #[error(
        "this needs KV for {got} tokens but the whole budget holds {limit}; shorten the prompt or raise --kv-budget"
    )]
    KvOverflow {
        /// Tokens needed, counting the first of a reply.
        got: usize,
        /// The longest history that fits.
        limit: usize,
    },
    /// A setting is out of range.
    #[error("{name} is {got}; it must be {allowed}")]
    InvalidValue {
        /// The setting.
        name: &'static str,
        /// Its value.
        got: String,
        /// What it may be.
        allowed: String,
    },
    /// The model's output for this session was NaN or infinite.
    #[error("the model's logits are not finite; check that its weights are intact")]
    NonFiniteLogits,
    /// Text could not be turned into tokens or back.
    #[error("{0}")]
    Text(String),
    /// An image cannot be read, or the model cannot see it.
    #[error("{0}")]
    Image(String),
    /// A schema or a regular expression cannot be enforced.
    #[error("the output cannot be constrained: {0}; mend or simplify the schema or regex")]
    Constraint(String),
    /// A bug in actorlm or in a library that it uses, which harmed only this call.
    #[error("{0}; this is a bug in actorlm")]
    Internal(String),
    /// The model could not be fetched from the hub.
    #[error("{0}")]
    Download(String),
    /// The model's files, its configuration or the device.
    #[error(transparent)]
    Model(#[from] actorlm_backends::Error),
}

impl Error {
    /// An [`Error::InvalidValue`].
    #[doc(hidden)]
    pub fn invalid(name: &'static str, got: impl std::fmt::Debug, allowed: impl ToString) -> Self {
        Self::InvalidValue {
            name,
            got: format!("{got:?}"),
            allowed: allowed.to_string(),
        }
    }
}
