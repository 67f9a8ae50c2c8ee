//! The same sessions on the network: OpenAI's and Anthropic's HTTP interfaces, and gRPC. Both reach sessions only through
//! this crate's public interface.
//!
//! ```
//! use actorlm::serve::{Server, Settings};
//!
//! # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! # let runtime = actorlm::Runtime::builder("tests/fixtures/tiny-bf16").start().await?;
//! # let stop = async {};
//! let mut settings = Settings::default();
//! settings.http.set_port(0);
//! settings.grpc.set_port(0);
//! let server = Server::bind(settings).await?;
//! println!("listening on {}", server.http_addr());
//! server.run(runtime, stop).await?;
//! # Ok(()) }
//! ```

mod auth;
mod caller;
mod client;
mod connections;
mod error;
mod grpc;
mod http;
mod ignored_fields;
mod intake;
mod metrics;
mod peer;
mod queue;
mod relay;
mod request_log;
mod snapshots;
mod tenants;
mod tenants_file;
#[cfg(feature = "otel")]
mod traces;

/// The gRPC messages and clients, from the files in `proto/`.
#[allow(missing_docs, reason = "generated code")]
pub mod proto {
    /// Sessions of token ids.
    pub mod kakeya {
        tonic::include_proto!("kakeya.v1");
    }

    /// Text, chat, forks, snapshots and admin messages.
    pub mod actorlm {
        tonic::include_proto!("actorlm.v1");
    }
}

use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::net::{TcpListener, TcpSocket};
use tokio::sync::OnceCell;
use tokio_util::sync::CancellationToken;

use crate::{Error, Runtime};
use caller::Caller;
use connections::Connections;
use error::{ApiError, ErrorKind};
use ignored_fields::IgnoredFields;
use intake::Intake;
use metrics::Metrics;
use queue::RequestQueue;
use snapshots::SnapshotFolder;
use tenants::TenantKeys;
pub use tenants::TenantsReloader;
use tenants_file::TenantsFile;
#[doc(hidden)]
pub use {
    client::{Bearer, Connection, connect, connect_about},
    http::{check_request, http_routes},
};

/// Connections that wait to be accepted. The usual 128 would make a burst of clients retry a second later.
const LISTEN_BACKLOG: u32 = 4096;
/// After a drain, the least and the most time that clients get to read what is left.
const MIN_LINGER: Duration = Duration::from_millis(250);
const MAX_LINGER: Duration = Duration::from_secs(5);

/// How a [`Server`] listens, and what it allows.
#[derive(Clone)]
#[non_exhaustive]
pub struct Settings {
    /// By default 127.0.0.1:8000.
    pub http: SocketAddr,
    /// By default 127.0.0.1:50051.
    pub grpc: SocketAddr,
    /// What the model is called in replies.
    pub model_name: String,
    /// The bearer token for all but health checks and reflection.
    pub api_key: Option<String>,
    /// The bearer token for admin calls. Without one they work only on a loopback address.
    pub admin_key: Option<String>,
    /// A TOML file of tenants, each with its keys, weight and limits. The API key is then the default tenant's, and
    /// admin calls and metrics need the admin key. See [`Server::tenants_reloader`].
    pub tenants_file: Option<PathBuf>,
    /// Serves `/metrics/load` without a key, for an inference gateway that cannot send one.
    pub open_load_metrics: bool,
    /// The base URL of an OpenTelemetry collector that takes OTLP over HTTP. It needs the `otel` feature.
    pub otlp_endpoint: Option<String>,
    /// Listens beyond loopback without an API key.
    pub allow_unauthenticated: bool,
    /// Keeps the model's `generation_config.json` from filling in the sampling fields that an HTTP request leaves out.
    pub ignore_generation_config: bool,
    /// Where named snapshots go. Without it they are refused.
    pub snapshot_dir: Option<PathBuf>,
    /// The most bytes that they may take; by default half of what the disk has for them.
    pub snapshot_quota: Option<u64>,
    /// Where responses and conversations are stored. Without it they are kept in memory.
    pub response_dir: Option<PathBuf>,
    /// The most bytes that they may take; by default 4 GiB on the disk, or 256 MiB in memory.
    pub response_quota: Option<u64>,
    /// How long they are kept after the last addition to their chain; by default 30 days.
    pub response_retention: Duration,
    /// The most connections on both ports; by default 8,192. It is kept below the process's descriptor limit.
    pub max_connections: Option<usize>,
    /// How long a new connection may take to send a request's headers, and how long a body may pause; by
    /// default 10 seconds.
    pub header_timeout: Duration,
    /// A connection is closed when the server has waited this long for its client; by default 2 minutes.
    pub idle_timeout: Duration,
    /// Memory for requests of 64 KiB to 4 MiB; by default a sixteenth of RAM.
    pub request_budget: Option<u64>,
    /// The most appends and generations in progress, running or waiting; by default 4,096.
    pub max_queue: usize,
    /// A reply is cancelled when its client has read nothing for this long; by default a minute.
    pub stall_timeout: Duration,
    /// How long work in progress may go on after the signal to stop; by default 30 seconds.
    pub drain_timeout: Duration,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            http: (Ipv4Addr::LOCALHOST, 8000).into(),
            grpc: (Ipv4Addr::LOCALHOST, 50051).into(),
            model_name: "actorlm".into(),
            api_key: None,
            admin_key: None,
            tenants_file: None,
            open_load_metrics: false,
            otlp_endpoint: None,
            allow_unauthenticated: false,
            ignore_generation_config: false,
            snapshot_dir: None,
            snapshot_quota: None,
            response_dir: None,
            response_quota: None,
            response_retention: Duration::from_hours(30 * 24),
            max_connections: None,
            header_timeout: Duration::from_secs(10),
            idle_timeout: Duration::from_secs(120),
            request_budget: None,
            max_queue: 4096,
            stall_timeout: Duration::from_secs(60),
            drain_timeout: Duration::from_secs(30),
        }
    }
}

/// Why a server could not start or go on.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ServeError {
    /// The settings are unsafe or contradict each other.
    #[error("{0}")]
    Settings(String),
    /// An address cannot be used.
    #[error("cannot listen on {address}: {cause}; choose another with --http or --grpc")]
    Listen {
        /// The address.
        address: SocketAddr,
        /// What the system said.
        cause: io::Error,
    },
    /// The runtime failed.
    #[error(transparent)]
    Runtime(#[from] Error),
}

/// Two sockets that are bound, and not yet served.
pub struct Server {
    settings: Settings,
    http: TcpListener,
    grpc: TcpListener,
    tenants: Option<TenantsFile>,
    reloader: TenantsReloader,
    #[cfg(feature = "otel")]
    traces: Option<traces::Traces>,
}

/// The state that all requests share.
struct ServerState {
    /// For health, metrics and admin calls. A client's request uses its [`Caller`]'s handle instead.
    operator: Runtime,
    tenant_keys: TenantKeys,
    started_unix_seconds: i64,
    #[cfg(feature = "otel")]
    traces: Option<traces::Traces>,
    settings: Settings,
    metrics: Metrics,
    queue: Arc<RequestQueue>,
    connections: Connections,
    intake: Arc<Intake>,
    ignored_fields: IgnoredFields,
    snapshot_folder: Option<Arc<SnapshotFolder>>,
    response_store: Arc<http::ResponseStore>,
    /// Set once the runtime has built its table of tokens' bytes.
    token_table: OnceCell<()>,
    /// Fires when connections are to be closed.
    closing: CancellationToken,
}

fn listen(address: &mut SocketAddr) -> Result<TcpListener, ServeError> {
    let asked = *address;
    let failed = |cause| ServeError::Listen {
        address: asked,
        cause,
    };
    let socket = match asked {
        SocketAddr::V4(_) => TcpSocket::new_v4(),
        SocketAddr::V6(_) => TcpSocket::new_v6(),
    };
    let socket = socket.map_err(failed)?;
    socket.set_reuseaddr(cfg!(unix)).map_err(failed)?;
    socket.bind(asked).map_err(failed)?;
    let listener = socket.listen(LISTEN_BACKLOG).map_err(failed)?;
    *address = listener.local_addr().map_err(failed)?;
    Ok(listener)
}

impl Server {
    /// Checks the settings and takes the addresses, so that a mistake shows before a model is loaded.
    pub async fn bind(mut settings: Settings) -> Result<Self, ServeError> {
        settings.check().map_err(ServeError::Settings)?;
        let tenants = settings
            .tenants_file
            .as_ref()
            .map(|path| TenantsFile::read(path, &settings));
        #[cfg(feature = "otel")]
        let traces = settings
            .otlp_endpoint
            .as_ref()
            .map(|endpoint| traces::Traces::new(endpoint, &settings.model_name));
        Ok(Self {
            tenants: tenants.transpose().map_err(ServeError::Settings)?,
            reloader: TenantsReloader::default(),
            #[cfg(feature = "otel")]
            traces: traces.transpose().map_err(ServeError::Settings)?,
            http: listen(&mut settings.http)?,
            grpc: listen(&mut settings.grpc)?,
            settings,
        })
    }

    /// The HTTP address, with the port that the system chose if that was 0.
    pub fn http_addr(&self) -> SocketAddr {
        self.settings.http
    }

    /// The same for gRPC.
    pub fn grpc_addr(&self) -> SocketAddr {
        self.settings.grpc
    }

    /// A handle that has the server read its [tenants file](Settings::tenants_file) again. The command calls it on SIGHUP.
    pub fn tenants_reloader(&self) -> TenantsReloader {
        self.reloader.clone()
    }

    /// Serves until `stop` resolves, and then drains the runtime. It also ends if the runtime shuts down.
    pub async fn run(
        self,
        runtime: Runtime,
        stop: impl Future<Output = ()>,
    ) -> Result<(), ServeError> {
        let Self {
            settings,
            http,
            grpc,
            tenants,
            reloader,
            #[cfg(feature = "otel")]
            traces,
        } = self;
        let runtime = runtime.for_tenant(crate::DEFAULT_TENANT)?;
        let tenant_keys = TenantKeys::default();
        if let Some(file) = tenants {
            tenant_keys.apply(file, &runtime).await?;
        }
        let admin = runtime.admin();
        let events = admin.subscribe().await?;
        let server = Arc::new(ServerState {
            queue: RequestQueue::new(&settings),
            tenant_keys,
            #[cfg(feature = "otel")]
            traces,
            connections: Connections::new(&settings),
            intake: Intake::new(&settings, runtime.can_see()),
            ignored_fields: IgnoredFields::default(),
            snapshot_folder: SnapshotFolder::open(&settings, &runtime),
            response_store: http::ResponseStore::open(&settings, &runtime).await?,
            token_table: OnceCell::new(),
            metrics: Metrics::new(),
            started_unix_seconds: chrono::Utc::now().timestamp(),
            closing: CancellationToken::new(),
            operator: runtime,
            settings,
        });
        let _closes_if_dropped = server.closing.drop_guard_ref();
        let (reporter, health) = tonic_health::server::health_reporter();
        let mut health_watch = grpc::HealthWatch::new(reporter, &admin).await;
        let mut servers = tokio::task::JoinSet::new();
        servers.spawn(connections::serve(
            http,
            http::routes(server.clone()),
            server.clone(),
        ));
        servers.spawn(connections::serve(
            grpc,
            grpc::routes(server.clone(), health),
            server.clone(),
        ));
        let Settings {
            http,
            grpc,
            drain_timeout,
            ..
        } = server.settings;
        tracing::info!(%http, %grpc, "serving");

        let mut drained_for = Duration::ZERO;
        let draining = async {
            stop.await;
            tracing::info!("draining");
            let started = Instant::now();
            if let Ok(cancelled @ 1..) = admin.drain(drain_timeout).await {
                tracing::warn!(cancelled, "operations outlasted the drain");
            }
            drained_for = started.elapsed();
        };
        tokio::select! {
            () = draining => {}
            never = server.response_store.keep_expiring() => match never {},
            never = server.keep_reloading(&reloader) => match never {},
            () = health_watch.follow(events) => {}
        }
        health_watch.end().await;
        server.closing.cancel();
        let linger = drain_timeout
            .saturating_sub(drained_for)
            .clamp(MIN_LINGER, MAX_LINGER);
        let _ = tokio::time::timeout(linger, servers.join_all()).await;
        #[cfg(feature = "otel")]
        {
            let server = server.clone();
            let _ = tokio::task::spawn_blocking(move || {
                server.traces.as_ref().map(traces::Traces::shutdown)
            })
            .await;
        }
        Ok(())
    }
}

/// 128 random bits, in hex.
fn random_id() -> Result<String, ApiError> {
    let mut bytes = [0; 16];
    getrandom::fill(&mut bytes).map_err(|cause| {
        ApiError::new(
            ErrorKind::Internal,
            format!("the system gave no random bytes: {cause}"),
        )
    })?;
    Ok(format!("{:032x}", u128::from_le_bytes(bytes)))
}

/// Why the runtime should get no new requests, if it should not.
async fn unhealthy_reason(admin: &crate::Admin) -> Option<String> {
    match admin.stats().await {
        Ok(stats) => stats
            .failure
            .or(stats
                .storage_failure
                .map(|cause| format!("the state folder cannot be written: {cause}")))
            .or_else(|| stats.draining.then(|| Error::Draining.to_string())),
        Err(failure) => Some(failure.to_string()),
    }
}
