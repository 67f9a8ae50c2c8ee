//! `actorlm serve`.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use actorlm::serve::{Server, Settings};
use actorlm::{LogFormat, ModelFlags};

use crate::{Failure, with_runtime};

#[derive(clap::Args)]
pub struct Flags {
    /// Where HTTP is served
    #[arg(long, value_name = "ADDR", default_value_t = Settings::default().http, value_parser = address)]
    http: SocketAddr,
    /// Where gRPC is served
    #[arg(long, value_name = "ADDR", default_value_t = Settings::default().grpc, value_parser = address)]
    grpc: SocketAddr,
    /// Keep sessions, snapshots and responses in this folder, so that they outlive the server
    #[arg(long, value_name = "DIR")]
    state_dir: Option<PathBuf>,
    /// If the state folder is of another model, move its sessions to this one
    #[arg(long, requires = "state_dir")]
    migrate: bool,
    /// The bearer token that clients must send
    #[arg(long, value_name = "KEY")]
    api_key: Option<String>,
    /// The bearer token for admin calls; without it they work only on loopback
    #[arg(long, value_name = "KEY")]
    admin_key: Option<String>,
    /// A TOML file of tenants, with their keys, weights and limits; SIGHUP reads it again
    #[arg(long, value_name = "FILE")]
    tenants: Option<PathBuf>,
    /// Serve /metrics/load without a key, for an inference gateway
    #[arg(long)]
    open_load_metrics: bool,
    /// Send traces to this OpenTelemetry collector, over OTLP/HTTP; it needs the otel feature
    #[arg(long, value_name = "URL")]
    otlp_endpoint: Option<String>,
    /// Listen beyond loopback without an API key
    #[arg(long)]
    allow_unauthenticated: bool,
    /// Close a session that has been idle this long, or never
    #[arg(long, value_name = "TIME", default_value = "24h", value_parser = expiry)]
    expire_after: Expiry,
    /// How long work in progress may go on after SIGTERM
    #[arg(long, value_name = "TIME", default_value_t = Settings::default().drain_timeout.into())]
    drain_timeout: humantime::Duration,
    /// Cancel a reply whose client has read nothing for this long
    #[arg(long, value_name = "TIME", default_value_t = Settings::default().stall_timeout.into())]
    stall_timeout: humantime::Duration,
    /// The most appends and generations in progress
    #[arg(long, value_name = "N", default_value_t = Settings::default().max_queue, value_parser = ModelFlags::count())]
    max_queue: usize,
    /// The most connections on both ports; by default 8192, or what the descriptor limit allows
    #[arg(long, value_name = "N", value_parser = ModelFlags::count())]
    max_connections: Option<usize>,
    /// How long a new connection may take to send a request's headers, and a body may pause
    #[arg(long, value_name = "TIME", default_value_t = Settings::default().header_timeout.into())]
    header_timeout: humantime::Duration,
    /// Close a connection whose client has been silent this long
    #[arg(long, value_name = "TIME", default_value_t = Settings::default().idle_timeout.into())]
    idle_timeout: humantime::Duration,
    /// Memory for requests of 64 KiB to 4 MiB while they are read and parsed; by default a sixteenth of RAM
    #[arg(long, value_name = "SIZE", value_parser = ModelFlags::size)]
    request_budget: Option<u64>,
    /// The most that all snapshots may take; by default half of the disk's room for them
    #[arg(long, value_name = "SIZE", value_parser = ModelFlags::size)]
    snapshot_quota: Option<u64>,
    /// The most that stored responses and conversations may take; by default 4GiB in a state folder, or else 256MiB of memory
    #[arg(long, value_name = "SIZE", value_parser = ModelFlags::size)]
    response_quota: Option<u64>,
    /// How long they are kept after the last addition to their chain
    #[arg(long, value_name = "TIME", default_value_t = Settings::default().response_retention.into())]
    response_retention: humantime::Duration,
    /// What the model is called in replies; by default --model
    #[arg(long, value_name = "NAME")]
    model_name: Option<String>,
    /// Do not take sampling defaults from the model's generation_config.json
    #[arg(long)]
    no_generation_config: bool,
    /// How log lines are written
    #[arg(long, value_enum, default_value = "text")]
    pub log_format: LogFormat,
    /// Let admins inject faults, for the soak harness
    #[arg(long)]
    allow_faults: bool,
    /// Use random weights, for measuring speed with token ids
    #[arg(long)]
    random_weights: bool,
    #[command(flatten)]
    model: ModelFlags,
}

#[derive(Clone)]
struct Expiry(Option<Duration>);

fn expiry(text: &str) -> Result<Expiry, humantime::DurationError> {
    (text != "never")
        .then(|| humantime::parse_duration(text))
        .transpose()
        .map(Expiry)
}

fn address(text: &str) -> Result<SocketAddr, &'static str> {
    text.replacen("localhost:", "127.0.0.1:", 1)
        .parse()
        .map_err(|_| "write an IP address and a port, such as 127.0.0.1:8000")
}

pub async fn run(flags: Flags) -> Result<(), Failure> {
    let mut settings = Settings::default();
    settings.http = flags.http;
    settings.grpc = flags.grpc;
    settings.api_key = flags.api_key;
    settings.admin_key = flags.admin_key;
    settings.tenants_file = flags.tenants.clone();
    settings.open_load_metrics = flags.open_load_metrics;
    let standard_endpoint = std::env::var("OTEL_EXPORTER_OTLP_ENDPOINT")
        .ok()
        .filter(|url| cfg!(feature = "otel") && !url.is_empty());
    settings.otlp_endpoint = flags.otlp_endpoint.or(standard_endpoint);
    settings.drain_timeout = *flags.drain_timeout;
    settings.stall_timeout = *flags.stall_timeout;
    settings.allow_unauthenticated = flags.allow_unauthenticated;
    settings.ignore_generation_config = flags.no_generation_config;
    settings.max_queue = flags.max_queue;
    settings.max_connections = flags.max_connections;
    settings.header_timeout = *flags.header_timeout;
    settings.idle_timeout = *flags.idle_timeout;
    settings.request_budget = flags.request_budget;
    settings.snapshot_quota = flags.snapshot_quota;
    settings.response_dir = flags.state_dir.clone();
    settings.response_quota = flags.response_quota;
    settings.response_retention = *flags.response_retention;
    settings.model_name = flags
        .model_name
        .unwrap_or_else(|| flags.model.model.display().to_string());
    settings.snapshot_dir = flags
        .state_dir
        .as_ref()
        .map(|folder| folder.join("snapshots"));
    #[cfg(unix)]
    prepare_process()?;
    let server = Server::bind(settings).await?;
    #[cfg(unix)]
    if flags.tenants.is_some() {
        reload_on_hangup(server.tenants_reloader())?;
    }

    let builder = flags
        .model
        .builder()
        .migrate_state(flags.migrate)
        .allow_faults(flags.allow_faults)
        .random_weights(flags.random_weights);
    let builder = flags
        .state_dir
        .into_iter()
        .fold(builder, |builder, folder| builder.state_dir(folder));
    let builder = flags
        .expire_after
        .0
        .into_iter()
        .fold(builder, |builder, idle| builder.expire_after(idle));
    with_runtime(builder, async |runtime| {
        Ok(server.run(runtime.clone(), stop_signal()?).await?)
    })
    .await
}

/// Takes the descriptors that the process may have, and makes a write past its file size limit an
/// error instead of the end.
#[cfg(unix)]
fn prepare_process() -> std::io::Result<()> {
    use rustix::process::{Resource, Signal, getrlimit, setrlimit};
    use tokio::signal::unix::{SignalKind, signal};
    let mut descriptors = getrlimit(Resource::Nofile);
    // macOS calls its limit infinite, and refuses more than this.
    descriptors.current = descriptors
        .current
        .max(descriptors.maximum.or(Some(10_240)));
    let _ = setrlimit(Resource::Nofile, descriptors);
    signal(SignalKind::from_raw(Signal::XFSZ.as_raw())).map(drop)
}

#[cfg(unix)]
fn reload_on_hangup(reloader: actorlm::serve::TenantsReloader) -> std::io::Result<()> {
    let mut hangups = tokio::signal::unix::signal(tokio::signal::unix::SignalKind::hangup())?;
    tokio::spawn(async move {
        while hangups.recv().await.is_some() {
            reloader.reload();
        }
    });
    Ok(())
}

#[cfg(unix)]
pub fn stop_signal() -> std::io::Result<impl Future<Output = ()>> {
    use tokio::signal::unix::{SignalKind, signal};
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    })
}

#[cfg(not(unix))]
pub fn stop_signal() -> std::io::Result<impl Future<Output = ()>> {
    Ok(async { drop(tokio::signal::ctrl_c().await) })
}
