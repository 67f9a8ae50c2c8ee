//! What `/metrics` tells Prometheus.

use prometheus_client::metrics::counter::{ConstCounter, Counter};
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::ConstGauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;

use super::ServerState;
use crate::Stats;

pub(super) struct Metrics {
    pub first_token: Histogram,
    pub between_tokens: Histogram,
    replies: Family<[(&'static str, &'static str); 1], Counter>,
    closed_connections: Family<[(&'static str, &'static str); 1], Counter>,
}

impl Metrics {
    pub fn new() -> Self {
        Self {
            first_token: Histogram::new(exponential_buckets(0.001, 2.0, 18)),
            between_tokens: Histogram::new(exponential_buckets(0.000_25, 2.0, 16)),
            replies: Family::default(),
            closed_connections: Family::default(),
        }
    }

    pub fn count_reply(&self, outcome: &'static str) {
        self.replies.get_or_create(&[("outcome", outcome)]).inc();
    }

    pub fn count_closed_connection(&self, reason: &'static str) {
        self.closed_connections
            .get_or_create(&[("reason", reason)])
            .inc();
    }

    pub fn render(&self, stats: &Stats, server: &ServerState) -> String {
        let queued = server.settings.max_queue - server.queue.available_permits();
        let mut registry = Registry::with_prefix("actorlm");
        for (name, help, value) in [
            (
                "healthy",
                "1 unless the device has failed",
                u64::from(stats.failure.is_none()),
            ),
            (
                "draining",
                "1 while new work is refused",
                u64::from(stats.draining),
            ),
            (
                "queue_length",
                "Appends and generations in progress, which --max-queue limits",
                queued as u64,
            ),
            (
                "state_folder_failing",
                "1 while the state folder cannot be written",
                u64::from(stats.storage_failure.is_some()),
            ),
            (
                "connections",
                "Open connections on both ports",
                server.connections.open() as u64,
            ),
            (
                "request_used_bytes",
                "Memory of the requests in progress that are not small",
                server.intake.used_bytes() as u64,
            ),
            ("sessions", "Open sessions", stats.sessions as u64),
            (
                "sessions_unloaded",
                "Sessions that are only in the state folder",
                stats.unloaded as u64,
            ),
            (
                "history_used_bytes",
                "Sessions' tokens and conversations",
                stats.history_bytes,
            ),
            (
                "history_budget_bytes",
                "The limit on those",
                stats.history_budget_bytes,
            ),
            (
                "sessions_running",
                "Sessions that take part in steps",
                stats.running as u64,
            ),
            (
                "sessions_waiting",
                "Sessions that wait for pages, a stream, a prefix or a grammar",
                stats.waiting as u64,
            ),
            (
                "sessions_stalled",
                "Sessions that wait for their readers",
                stats.stalled as u64,
            ),
            (
                "sessions_parked",
                "Idle sessions with KV on the host",
                stats.parked as u64,
            ),
            (
                "kv_used_bytes",
                "KV that sessions hold on the device",
                stats.kv_bytes,
            ),
            (
                "kv_cached_bytes",
                "KV that no session holds and that can be reused",
                stats.kv_cached_bytes,
            ),
            (
                "kv_budget_bytes",
                "The device's KV pool",
                stats.kv_budget_bytes,
            ),
            (
                "host_used_bytes",
                "KV that sessions hold on the host",
                stats.host_bytes,
            ),
            (
                "host_budget_bytes",
                "The host's KV pool",
                stats.host_budget_bytes,
            ),
        ] {
            registry.register(name, help, ConstGauge::new(value as i64));
        }
        for (name, help, value) in [
            ("steps", "Forward passes", stats.steps),
            (
                "computed_tokens",
                "Tokens put through the model",
                stats.computed_tokens,
            ),
            ("sampled_tokens", "Tokens drawn", stats.sampled_tokens),
            (
                "shared_tokens",
                "Tokens whose KV was found by prefix sharing",
                stats.shared_tokens,
            ),
            (
                "drafted_tokens",
                "Draft tokens checked",
                stats.drafted_tokens,
            ),
            (
                "accepted_tokens",
                "Draft tokens that were right",
                stats.accepted_tokens,
            ),
            ("parks", "Moves of a session's KV to the host", stats.parks),
            ("wakes", "Moves back", stats.wakes),
            (
                "evictions",
                "Times that a session's KV was dropped",
                stats.evictions,
            ),
            ("restarts", "Restarts of session actors", stats.restarts),
        ] {
            registry.register(name, help, ConstCounter::new(value));
        }
        registry.register(
            "replies",
            "Generations, by how they ended",
            self.replies.clone(),
        );
        registry.register(
            "closed_connections",
            "Connections that the server closed, by the reason",
            self.closed_connections.clone(),
        );
        registry.register(
            "time_to_first_token_seconds",
            "From a request to its first token",
            self.first_token.clone(),
        );
        registry.register(
            "time_between_tokens_seconds",
            "From each token to the next",
            self.between_tokens.clone(),
        );
        let mut text = String::new();
        prometheus_client::encoding::text::encode(&mut text, &registry)
            .expect("strings take any text");
        text
    }
}
