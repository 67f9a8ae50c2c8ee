//! The supervisor's accounts of the runtime and of its sessions.

use std::time::Duration;

use actorlm_backends::Dispatch;
use serde::{Deserialize, Serialize};

use crate::{Policy, SessionId, TenantPolicy, Usage};

/// The state of a runtime at one moment, and its totals since it started.
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct Stats {
    /// The device, in words.
    pub device: String,
    /// Why it is that device.
    pub device_reason: String,
    /// The dispatch mode in use.
    pub dispatch: Dispatch,
    /// Why it is that mode.
    pub dispatch_reason: String,
    /// `None` while the runtime is healthy; else how its device failed.
    pub failure: Option<String>,
    /// Whether all sessions are paused.
    pub paused: bool,
    /// Whether new work is refused.
    pub draining: bool,
    /// Why the state folder cannot be written, while it cannot.
    pub storage_failure: Option<String>,
    /// Open sessions.
    pub sessions: usize,
    /// Those of them that are only in the state folder, until they are next used.
    pub unloaded: usize,
    /// Bytes of host memory that sessions' tokens and conversations take. What forks share counts once.
    pub history_bytes: u64,
    /// The limit on that.
    pub history_budget_bytes: u64,
    /// Sessions that take part in steps.
    pub running: usize,
    /// Sessions that wait for pages, a stream, their grammar, or a prefix that another is computing.
    pub waiting: usize,
    /// Sessions that wait for their readers.
    pub stalled: usize,
    /// Sessions whose operations are held back by a pause or a token rate.
    pub held: usize,
    /// Sessions whose KV is on its way to the host.
    pub parking: usize,
    /// Idle sessions with KV on the host.
    pub parked: usize,
    /// Bytes of the device's KV pages that sessions hold. A shared page counts once.
    pub kv_bytes: u64,
    /// The part of that which running sessions hold. It is an estimate, as it may count a shared page more than once.
    pub kv_running_bytes: u64,
    /// Bytes of the device's KV pages that no session holds, but whose prefixes can still be reused.
    pub kv_cached_bytes: u64,
    /// Bytes of the device's whole KV pool.
    pub kv_budget_bytes: u64,
    /// Bytes of the host's KV pages that sessions hold.
    pub host_bytes: u64,
    /// The most bytes of KV on the host.
    pub host_budget_bytes: u64,
    /// Streams that sessions hold.
    pub streams: usize,
    /// Forward passes so far.
    pub steps: u64,
    /// Tokens put through the model so far, recomputed ones included.
    pub computed_tokens: u64,
    /// Tokens sampled so far, including any past a stop or a cancel.
    pub sampled_tokens: u64,
    /// Tokens so far whose KV was found by prefix sharing: the hits of the prefix cache.
    pub shared_tokens: u64,
    /// Draft tokens put through the model so far.
    pub drafted_tokens: u64,
    /// Those of them that were right.
    pub accepted_tokens: u64,
    /// Layers with experts that have run so far, counting each once a step.
    pub expert_layers: u64,
    /// The distinct experts that ran in each of those, summed.
    pub experts: u64,
    /// Pages copied so far, to park, to wake, or to write where a page was shared.
    pub copied_pages: u64,
    /// How often an operation in progress had to give up its pages or its stream to another.
    pub preemptions: u64,
    /// How often a session's KV moved to the host.
    pub parks: u64,
    /// How often a session's KV moved back.
    pub wakes: u64,
    /// Images that the vision tower has encoded. One that is found in a cache is not counted.
    pub encoded_images: u64,
    /// How often a session was made to drop its KV.
    pub evictions: u64,
    /// How often a session's actor was restarted.
    pub restarts: u64,
}

/// What a session is doing.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Activity {
    /// It takes part in steps, or its KV is being fetched, saved or loaded.
    Running,
    /// It waits for pages, a stream, its grammar, or a prefix that another session is computing.
    Waiting,
    /// It waits for its reader.
    Stalled,
    /// It waits for its token rate to allow the next token.
    Throttled,
    /// An admin has paused it.
    Paused,
    /// Its actor has died, and the next has not started yet.
    Restarting,
    /// Its KV is on its way to the host.
    Parking,
    /// It has nothing to do.
    #[default]
    Idle,
    /// It has nothing to do, and has KV on the host.
    Parked,
}

/// The state of one session.
#[derive(Debug, Clone, PartialEq, Serialize)]
#[non_exhaustive]
pub struct SessionInfo {
    /// Its id.
    pub id: SessionId,
    /// Its label.
    pub label: Option<String>,
    /// The name of its tenant.
    pub tenant: String,
    /// What it is doing.
    pub state: Activity,
    /// Tokens in the history.
    pub history_tokens: usize,
    /// Tokens of the history that have KV. The rest are computed when they are needed.
    pub cached_tokens: usize,
    /// Bytes of the KV pages that it holds on the device, shared ones included.
    pub kv_bytes: u64,
    /// The most that this has been since its latest operation began.
    pub kv_peak_bytes: u64,
    /// The same on the host.
    pub host_bytes: u64,
    /// Its rate of generation, weighted towards the last two seconds.
    pub tokens_per_second: f64,
    /// Whether an operation is changing the history.
    pub busy: bool,
    /// The time since the last such operation ended; zero while one runs.
    pub idle: Duration,
    /// Its share and limits.
    pub policy: Policy,
}

/// The state of one tenant.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct TenantInfo {
    /// Its name.
    pub name: String,
    /// Its weight and limits.
    pub policy: TenantPolicy,
    /// Whether its sessions are kept out of steps.
    pub paused: bool,
    /// Whether its new work is refused.
    pub draining: bool,
    /// Whether it has used up its token rate, or was refused for a limit in the last 10 seconds. Its sessions are then the first to be parked.
    pub past_limit: bool,
    /// Its open sessions, stored ones included.
    pub sessions: usize,
    /// Those that take part in steps.
    pub running: usize,
    /// Those that wait to be admitted.
    pub waiting: usize,
    /// Bytes of the device's KV pages that its sessions hold. A shared page counts once.
    pub kv_bytes: u64,
    /// The same on the host.
    pub host_bytes: u64,
    /// Bytes of its sessions in the state folder, and of a server's snapshots and responses.
    pub stored_bytes: u64,
    /// How many of its calls were refused for a limit since the runtime started.
    pub refusals: u64,
    /// The tokens that it has used.
    pub usage: Usage,
}

/// The order of a list of sessions. Ties go to the oldest session.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum SortBy {
    /// Oldest first.
    #[default]
    Id,
    /// By label, with unlabelled sessions last.
    Label,
    /// In the order of [`Activity`]'s variants.
    State,
    /// Most KV on the device first.
    KvBytes,
    /// Fastest first.
    TokensPerSecond,
    /// Longest first.
    HistoryTokens,
    /// Longest idle first.
    Idle,
}

impl SortBy {
    pub(crate) fn sort(self, sessions: &mut [SessionInfo]) {
        sessions.sort_unstable_by(|a, b| {
            let order = match self {
                Self::Id => a.id.cmp(&b.id),
                Self::Label => (a.label.is_none(), &a.label).cmp(&(b.label.is_none(), &b.label)),
                Self::State => a.state.cmp(&b.state),
                Self::KvBytes => b.kv_bytes.cmp(&a.kv_bytes),
                Self::TokensPerSecond => b.tokens_per_second.total_cmp(&a.tokens_per_second),
                Self::HistoryTokens => b.history_tokens.cmp(&a.history_tokens),
                Self::Idle => b.idle.cmp(&a.idle),
            };
            order.then(a.id.cmp(&b.id))
        });
    }
}

/// A recount of every page and stream, from the sessions' own tables.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Audit {
    /// Distinct pages that sessions hold on the device.
    pub device_pages: usize,
    /// The same on the host.
    pub host_pages: usize,
    /// Streams that sessions hold.
    pub streams: usize,
    /// Memory taken on the GPU: on CUDA the whole card's, and on Vulkan this process's. `None` elsewhere.
    pub driver_bytes: Option<u64>,
    /// Each place where the recount and the books differ. Any is a bug in actorlm.
    pub problems: Vec<String>,
}
