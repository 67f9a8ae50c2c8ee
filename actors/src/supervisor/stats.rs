//! The supervisor's account of the runtime.

use actorlm_backends::Dispatch;

/// The state of a runtime at one moment, and its totals since it started.
#[derive(Debug, Clone, serde::Serialize)]
#[non_exhaustive]
pub struct Stats {
    /// The device, in words.
    pub device: String,
    /// The dispatch mode in use.
    pub dispatch: Dispatch,
    /// Open sessions.
    pub sessions: usize,
    /// Sessions that take part in steps.
    pub running: usize,
    /// Sessions that wait for pages or a stream.
    pub waiting: usize,
    /// Sessions that wait for their readers.
    pub stalled: usize,
    /// Bytes of KV pages that sessions hold.
    pub kv_bytes: u64,
    /// Bytes of the whole KV pool.
    pub kv_budget_bytes: u64,
    /// Streams that sessions hold.
    pub streams: usize,
    /// Forward passes so far.
    pub steps: u64,
    /// Tokens put through the model so far, recomputed ones included.
    pub computed_tokens: u64,
    /// Tokens sampled so far, including any past a stop or a cancel.
    pub sampled_tokens: u64,
    /// How often a session was made to drop its KV.
    pub evictions: u64,
}
