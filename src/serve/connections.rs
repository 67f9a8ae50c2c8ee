//! Accepts and serves the connections of both ports, below one cap and with time-outs.
//!
//! At the cap, a new connection takes the place of one that has no work in progress. Work is refused
//! before it fills the last few places, so there always is one, and a health check always gets in.

use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use axum::Router;
use axum::body::Body;
use hyper::service::Service as _;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use hyper_util::server::conn::auto;
use hyper_util::service::TowerToHyperService;
use parking_lot::Mutex;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, sleep_until};

use super::peer::{EvictionClass, Peer, TrackedBody};
use super::{ServerState, Settings};

const DEFAULT_MAX_CONNECTIONS: usize = 8192;
/// Left for the model's files, the state folder, snapshots and the GPU's driver.
const RESERVED_DESCRIPTORS: usize = 128;
/// So many connections below the cap are kept for requests that do no work, such as health checks.
const SPARE_CONNECTIONS: usize = 16;
const MAX_HEADER_BYTES: usize = 64 << 10;
const MAX_CALLS_ON_A_CONNECTION: u32 = 4096;
/// Finds HTTP/2 connections whose other end has vanished.
const KEEPALIVE: Duration = Duration::from_secs(60);
/// A connection that has timed out gets this long to close in good order.
const CLOSING_TIME: Duration = Duration::from_secs(1);
const ACCEPT_RETRY: Duration = Duration::from_millis(20);
/// A flood is logged this often.
const LOG_PERIOD: Duration = Duration::from_secs(10);

/// The connections of one server.
pub(super) struct Connections {
    cap: usize,
    permits: Arc<Semaphore>,
    /// A connection holds one of these for as long as it has work in progress.
    work_permits: Arc<Semaphore>,
    peers: Mutex<HashMap<u64, Arc<Peer>>>,
    next_number: AtomicU64,
    last_warning: Mutex<Option<Instant>>,
}

/// A connection's entry among the others.
struct Registration {
    server: Arc<ServerState>,
    number: u64,
    peer: Arc<Peer>,
    _permit: OwnedSemaphorePermit,
}

impl Drop for Registration {
    fn drop(&mut self) {
        self.server.connections.peers.lock().remove(&self.number);
    }
}

fn descriptor_limit() -> Option<usize> {
    #[cfg(unix)]
    return rustix::process::getrlimit(rustix::process::Resource::Nofile)
        .current
        .map(|limit| limit as usize);
    #[cfg(not(unix))]
    None
}

impl Connections {
    pub fn new(settings: &Settings) -> Self {
        let possible = descriptor_limit().map_or(usize::MAX, |limit| {
            limit - RESERVED_DESCRIPTORS.min(limit / 2)
        });
        let asked = settings.max_connections.unwrap_or(DEFAULT_MAX_CONNECTIONS);
        let cap = asked.min(possible).clamp(2, Semaphore::MAX_PERMITS);
        if settings.max_connections.is_some() && cap < asked {
            tracing::warn!(
                cap,
                "the descriptor limit allows fewer connections than --max-connections"
            );
        }
        Self {
            cap,
            permits: Arc::new(Semaphore::new(cap)),
            work_permits: Arc::new(Semaphore::new(cap - SPARE_CONNECTIONS.min(cap.div_ceil(4)))),
            peers: Mutex::default(),
            next_number: AtomicU64::new(0),
            last_warning: Mutex::default(),
        }
    }

    pub fn open(&self) -> usize {
        self.cap - self.permits.available_permits()
    }

    /// Evicts the first connection in the order of eviction. Says whether there was one.
    fn evict_one(&self) -> bool {
        let mut peers = self.peers.lock();
        let now = Instant::now();
        let ranked = peers
            .iter()
            .filter_map(|(number, peer)| Some((peer.eviction_rank(now)?, *number)));
        let Some(((class, _), number)) = ranked.clone().min() else {
            return false;
        };
        // In a flood, newcomers will soon have sent a request or outlived their grace period. Waiting for that spares the
        // connections of clients that are between two requests.
        let newcomers = ranked.filter(|((class, _), _)| *class == EvictionClass::Newcomer);
        if class != EvictionClass::NeverSpoke && newcomers.count() > self.cap / 4 {
            return false;
        }
        if let Some(peer) = peers.remove(&number) {
            peer.evicted.cancel();
        }
        true
    }

    fn warn_now_and_then(&self, warn: impl FnOnce()) {
        let mut last = self.last_warning.lock();
        if last.is_none_or(|last| last.elapsed() >= LOG_PERIOD) {
            *last = Some(Instant::now());
            warn();
        }
    }
}

impl ServerState {
    async fn register(self: &Arc<Self>) -> Registration {
        let connections = &self.connections;
        let permit = loop {
            if let Ok(permit) = connections.permits.clone().try_acquire_owned() {
                break permit;
            }
            if connections.evict_one() {
                self.metrics.count_closed_connection("gave_way");
                let cap = connections.cap;
                connections.warn_now_and_then(|| {
                    tracing::warn!(
                        cap,
                        "connections are at their cap, so idle ones are being closed"
                    )
                });
            }
            let freed =
                tokio::time::timeout(ACCEPT_RETRY, connections.permits.clone().acquire_owned());
            if let Ok(Ok(permit)) = freed.await {
                break permit;
            }
        };
        let number = connections.next_number.fetch_add(1, Ordering::Relaxed);
        let peer = Arc::new(Peer::new(connections.work_permits.clone()));
        connections.peers.lock().insert(number, peer.clone());
        Registration {
            server: self.clone(),
            number,
            peer,
            _permit: permit,
        }
    }
}

/// Serves `routes` until the server closes, and then waits for its connections. Each request carries
/// its [`Peer`] as an extension.
pub(super) async fn serve(listener: TcpListener, routes: Router, server: Arc<ServerState>) {
    let mut tasks = JoinSet::new();
    let accept_all = async {
        loop {
            match listener.accept().await {
                Ok((stream, _)) => {
                    let registration = server.register().await;
                    tasks.spawn(serve_connection(stream, routes.clone(), registration));
                }
                Err(cause) if cause.kind() == std::io::ErrorKind::ConnectionAborted => {}
                Err(cause) => {
                    // Most likely, something else in the process has used up the descriptors.
                    server.connections.warn_now_and_then(
                        || tracing::warn!(%cause, "a connection cannot be accepted"),
                    );
                    server.connections.evict_one();
                    sleep(ACCEPT_RETRY).await;
                }
            }
            while tasks.try_join_next().is_some() {}
        }
    };
    server.closing.run_until_cancelled(accept_all).await;
    drop(listener);
    while tasks.join_next().await.is_some() {}
}

async fn serve_connection(stream: TcpStream, routes: Router, registration: Registration) {
    let Registration { server, peer, .. } = &registration;
    let _ = stream.set_nodelay(true);
    let routes = TowerToHyperService::new(routes);
    let service =
        hyper::service::service_fn(|mut request: hyper::Request<hyper::body::Incoming>| {
            let working = peer.start_working();
            request.extensions_mut().insert(peer.clone());
            let response = routes.call(request);
            async move {
                let response = response.await?;
                Ok::<_, Infallible>(response.map(|body| Body::new(TrackedBody::new(body, working))))
            }
        });
    let mut builder = auto::Builder::new(TokioExecutor::new());
    builder.http1().max_buf_size(MAX_HEADER_BYTES);
    builder
        .http2()
        .timer(TokioTimer::new())
        .keep_alive_interval(KEEPALIVE)
        .max_concurrent_streams(MAX_CALLS_ON_A_CONNECTION);
    let mut connection = std::pin::pin!(builder.serve_connection(TokioIo::new(stream), service));

    let timed_out = async {
        loop {
            let deadline = peer.deadline(&server.settings);
            if deadline <= Instant::now() {
                break;
            }
            sleep_until(deadline).await;
        }
    };
    tokio::select! {
        _ = connection.as_mut() => return,
        () = peer.evicted.cancelled() => return,
        () = server.closing.cancelled() => {
            connection.as_mut().graceful_shutdown();
            let _ = connection.await;
            return;
        }
        () = timed_out => {}
    }
    server.metrics.count_closed_connection("timed_out");
    connection.as_mut().graceful_shutdown();
    // A request may have crossed the notice to close, and is then answered.
    let quiet = async {
        sleep(CLOSING_TIME).await;
        while peer.deadline(&server.settings) > Instant::now() {
            sleep(CLOSING_TIME).await;
        }
    };
    tokio::select! {
        _ = connection => {}
        () = peer.evicted.cancelled() => {}
        () = quiet => {}
    }
}
