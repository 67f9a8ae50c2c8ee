//! What `/metrics` tells Prometheus.

use std::sync::Arc;

use actorlm_backends::PAGE_TOKENS;
use prometheus_client::metrics::counter::{ConstCounter, Counter};
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::{ConstGauge, Gauge};
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;

use super::ServerState;
use super::request_log::{Details, RequestRecord};
use crate::runtime::blocking;
use crate::{Error, Stats, TenantInfo};

/// No label's value comes from a client, so the number of series is bounded.
type Labels<const N: usize> = [(&'static str, String); N];

pub(super) struct Metrics {
    pub first_token: Histogram,
    pub between_tokens: Histogram,
    queue_time: Histogram,
    tenant_first_token: Family<Labels<1>, Histogram>,
    request_duration: Family<Labels<1>, Histogram>,
    requests: Family<Labels<3>, Counter>,
    prompt_tokens: Counter,
    cached_tokens: Counter,
    replies: Family<[(&'static str, &'static str); 1], Counter>,
    closed_connections: Family<[(&'static str, &'static str); 1], Counter>,
}

/// From a millisecond to two minutes.
fn latency_histogram() -> Histogram {
    Histogram::new(exponential_buckets(0.001, 2.0, 18))
}

fn encode(registry: &Registry) -> String {
    let mut text = String::new();
    prometheus_client::encoding::text::encode(&mut text, registry).expect("strings take any text");
    text
}

pub(super) async fn render_all(server: Arc<ServerState>) -> Result<String, Error> {
    let admin = server.operator.admin();
    let stats = admin.stats().await?;
    let tenants = admin.tenants().await?;
    // With thousands of tenants this takes tens of milliseconds.
    blocking(move || {
        let mut registry = Registry::default();
        register_load(&mut registry, &stats, &server);
        let own = registry.sub_registry_with_prefix("actorlm");
        register_gauges(own, &stats, &server);
        register_counters(own, &stats);
        server.metrics.register(own);
        register_tenants(own.sub_registry_with_prefix("tenant"), &tenants, &server);
        Ok::<_, Error>(encode(&registry))
    })
    .await
}

pub(super) async fn render_load(server: &ServerState) -> Result<String, Error> {
    let mut registry = Registry::default();
    register_load(
        &mut registry,
        &server.operator.admin().stats().await?,
        server,
    );
    Ok(encode(&registry))
}

/// The gauges that the Kubernetes inference gateway picks a replica by, under the names that it reads by default.
fn register_load(registry: &mut Registry, stats: &Stats, server: &ServerState) {
    let waiting = server
        .queue
        .len()
        .saturating_sub(stats.running + stats.stalled + stats.held);
    registry.register(
        "vllm:num_requests_waiting",
        "Requests that are in the queue and have no place on the device yet",
        ConstGauge::new(waiting as i64),
    );
    registry.register(
        "vllm:num_requests_running",
        "Requests that take part in steps",
        ConstGauge::new(stats.running as i64),
    );
    // Idle sessions give their pages up at once, so a replica that holds many is not a full one.
    registry.register(
        "vllm:kv_cache_usage_perc",
        "The fraction of the KV pool that running requests hold",
        ConstGauge::new(stats.kv_running_bytes as f64 / stats.kv_budget_bytes as f64),
    );
    let config = Family::<Labels<2>, Gauge>::default();
    let blocks =
        stats.kv_budget_bytes / server.operator.engine.saved_kv_bytes(PAGE_TOKENS).max(1) as u64;
    config
        .get_or_create(&[
            ("block_size", PAGE_TOKENS.to_string()),
            ("num_gpu_blocks", blocks.to_string()),
        ])
        .set(1);
    registry.register(
        "vllm:cache_config_info",
        "The tokens in a page, and how many such runs of tokens the pool holds",
        config,
    );
}

fn register_tenants(registry: &mut Registry, tenants: &[TenantInfo], server: &ServerState) {
    let labels = |tenant: &TenantInfo| [("tenant", tenant.name.clone())];
    let mut gauge = |name: &str, help: &str, value: &dyn Fn(&TenantInfo) -> u64| {
        let family = Family::<Labels<1>, Gauge>::default();
        for tenant in tenants {
            family
                .get_or_create(&labels(tenant))
                .set(value(tenant) as i64);
        }
        registry.register(name, help, family);
    };
    gauge("weight", "Its share", &|tenant| tenant.policy.weight.into());
    gauge("sessions", "Its open sessions", &|tenant| {
        tenant.sessions as u64
    });
    gauge(
        "sessions_running",
        "Those that take part in steps",
        &|tenant| tenant.running as u64,
    );
    gauge(
        "sessions_waiting",
        "Those that wait to be admitted",
        &|tenant| tenant.waiting as u64,
    );
    gauge("requests", "Its places in the request queue", &|tenant| {
        server.queue.len_of(&tenant.name) as u64
    });
    gauge(
        "kv_used_bytes",
        "KV that its sessions hold on the device",
        &|tenant| tenant.kv_bytes,
    );
    gauge(
        "host_used_bytes",
        "KV that its sessions hold on the host",
        &|tenant| tenant.host_bytes,
    );
    gauge(
        "stored_bytes",
        "Its stored sessions, snapshots and responses",
        &|tenant| tenant.stored_bytes,
    );

    let mut counter = |name: &str, help: &str, value: &dyn Fn(&TenantInfo) -> u64| {
        let family = Family::<Labels<1>, Counter>::default();
        for tenant in tenants {
            family.get_or_create(&labels(tenant)).inc_by(value(tenant));
        }
        registry.register(name, help, family);
    };
    counter(
        "prompt_tokens",
        "The lengths of its replies' prompts",
        &|tenant| tenant.usage.prompt_tokens,
    );
    counter(
        "cached_tokens",
        "Those that needed no computing",
        &|tenant| tenant.usage.cached_tokens,
    );
    counter(
        "generated_tokens",
        "The lengths of its replies",
        &|tenant| tenant.usage.generated_tokens,
    );
    counter(
        "computed_tokens",
        "Tokens put through the model for it",
        &|tenant| tenant.usage.computed_tokens,
    );
    counter(
        "refusals",
        "Calls that were refused for one of its limits",
        &|tenant| tenant.refusals,
    );
    registry.register(
        "time_to_first_token_seconds",
        "From a request's headers to its first token",
        server.metrics.tenant_first_token.clone(),
    );
}

impl Metrics {
    pub fn new() -> Self {
        Self {
            first_token: latency_histogram(),
            queue_time: latency_histogram(),
            tenant_first_token: Family::new_with_constructor(latency_histogram),
            request_duration: Family::new_with_constructor(latency_histogram),
            requests: Family::default(),
            prompt_tokens: Counter::default(),
            cached_tokens: Counter::default(),
            between_tokens: Histogram::new(exponential_buckets(0.000_25, 2.0, 16)),
            replies: Family::default(),
            closed_connections: Family::default(),
        }
    }

    pub fn count_request(&self, record: &RequestRecord, details: &Details, status: u16) {
        let route = ("route", record.route.clone());
        let tenant = ("tenant", details.tenant.clone());
        self.requests
            .get_or_create(&[
                route.clone(),
                ("status", status.to_string()),
                tenant.clone(),
            ])
            .inc();
        self.request_duration
            .get_or_create(&[route])
            .observe(record.started.elapsed().as_secs_f64());
        if let Some(time) = details.first_step {
            self.queue_time.observe(time.as_secs_f64());
        }
        if let Some(time) = details.first_token {
            self.tenant_first_token
                .get_or_create(&[tenant])
                .observe(time.as_secs_f64());
        }
        if let Some(tokens) = details.tokens {
            self.prompt_tokens.inc_by(tokens.prompt as u64);
            self.cached_tokens.inc_by(tokens.cached as u64);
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

    fn register(&self, registry: &mut Registry) {
        registry.register(
            "requests",
            "Requests that have ended, by route, status and tenant",
            self.requests.clone(),
        );
        registry.register(
            "request_duration_seconds",
            "From a request's headers to the end of its response",
            self.request_duration.clone(),
        );
        registry.register(
            "queue_time_seconds",
            "From a request's headers to its first step",
            self.queue_time.clone(),
        );
        registry.register(
            "prefix_cache_queries",
            "Prompt tokens of the requests that have ended",
            self.prompt_tokens.clone(),
        );
        registry.register(
            "prefix_cache_hits",
            "Those whose KV was in their session or in the prefix cache",
            self.cached_tokens.clone(),
        );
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
    }
}

fn register_gauges(registry: &mut Registry, stats: &Stats, server: &ServerState) {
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
            server.queue.len() as u64,
        ),
        (
            "queue_limit",
            "That limit",
            server.settings.max_queue as u64,
        ),
        (
            "tenants_file_failing",
            "1 if the tenants file was bad when it was last read again",
            u64::from(server.tenant_keys.has_failed()),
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
}

fn register_counters(registry: &mut Registry, stats: &Stats) {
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
        (
            "preemptions",
            "Times that an operation gave up its pages or its stream",
            stats.preemptions,
        ),
        ("parks", "Moves of a session's KV to the host", stats.parks),
        ("wakes", "Moves back", stats.wakes),
        (
            "evictions",
            "Times that a session's KV was dropped",
            stats.evictions,
        ),
        (
            "encoded_images",
            "Images that the vision tower has encoded",
            stats.encoded_images,
        ),
        ("restarts", "Restarts of session actors", stats.restarts),
    ] {
        registry.register(name, help, ConstCounter::new(value));
    }
}
