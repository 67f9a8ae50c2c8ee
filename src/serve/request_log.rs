//! One record for each request. When the request has ended, it becomes a log line, metrics and a trace.
//!
//! Of a client's own text it holds only the request's id, which is limited to visible ASCII.

use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::body::Body;
use axum::extract::{MatchedPath, Request, State};
use axum::http::{HeaderMap, HeaderValue, Method};
use axum::middleware::Next;
use axum::response::Response;
use http_body_util::BodyExt;
use parking_lot::Mutex;
use tonic::Code;

use super::intake::holding;
use super::relay::Summary;
use super::{ApiError, ServerState, grpc, random_id};
use crate::{FinishReason, SessionId};

const REQUEST_ID: &str = "x-request-id";
const MAX_REQUEST_ID_BYTES: usize = 128;
/// nginx's status for a client that has hung up before its answer.
const HUNG_UP: u16 = 499;
/// The route of a request whose path is not one of the server's.
const UNKNOWN_ROUTE: &str = "unknown";

pub(super) struct RequestRecord {
    server: Arc<ServerState>,
    pub id: String,
    /// An HTTP method, or `gRPC`.
    pub method: &'static str,
    /// A route's template or an RPC's path. A client cannot choose it.
    pub route: String,
    pub started: Instant,
    #[cfg(feature = "otel")]
    pub trace_parent: Option<opentelemetry::Context>,
    details: Mutex<Details>,
}

/// What becomes known while a request runs.
#[derive(Default)]
pub(super) struct Details {
    pub tenant: String,
    /// With several choices, the first one's.
    pub session: Option<SessionId>,
    pub status: Option<u16>,
    /// An error's code, or why a reply ended early. It can follow the status 200, once a stream has begun.
    pub error: Option<&'static str>,
    pub tokens: Option<Tokens>,
    pub finish_reasons: Vec<FinishReason>,
    /// Since the request's headers arrived.
    pub first_step: Option<Duration>,
    pub first_token: Option<Duration>,
}

#[derive(Default, Clone, Copy)]
pub(super) struct Tokens {
    pub prompt: usize,
    pub cached: usize,
    pub generated: usize,
}

impl RequestRecord {
    fn new(
        server: Arc<ServerState>,
        headers: &HeaderMap,
        method: &'static str,
        route: &str,
    ) -> Arc<Self> {
        let is_plain = |id: &&str| {
            (1..=MAX_REQUEST_ID_BYTES).contains(&id.len())
                && id.bytes().all(|byte| byte.is_ascii_graphic())
        };
        let given = headers
            .get(REQUEST_ID)
            .and_then(|id| id.to_str().ok())
            .filter(is_plain);
        Arc::new(Self {
            id: given.map_or_else(
                || format!("req_{}", random_id().unwrap_or_default()),
                String::from,
            ),
            method,
            route: route.into(),
            started: Instant::now(),
            #[cfg(feature = "otel")]
            trace_parent: server
                .traces
                .as_ref()
                .map(|_| super::traces::parent_of(headers)),
            details: Mutex::default(),
            server,
        })
    }

    pub fn set_tenant(&self, tenant: &str) {
        self.details.lock().tenant = tenant.into();
    }

    pub fn set_session(&self, session: SessionId) {
        self.details.lock().session.get_or_insert(session);
    }

    pub fn set_error(&self, error: &'static str) {
        self.details.lock().error.get_or_insert(error);
    }

    pub fn set_first_token(&self, first_step: Option<Instant>) {
        let mut details = self.details.lock();
        if details.first_token.is_none() {
            details.first_token = Some(self.started.elapsed());
            details.first_step = first_step.map(|at| at.saturating_duration_since(self.started));
        }
    }

    pub fn add_tokens(&self, prompt: usize, cached: usize, generated: usize) {
        let mut details = self.details.lock();
        let tokens = details.tokens.get_or_insert_default();
        tokens.prompt += prompt;
        tokens.cached += cached;
        tokens.generated += generated;
    }

    /// A prompt counts once, however many choices follow it.
    pub fn add_reply(&self, summary: &Summary, counts_prompt: bool) {
        match counts_prompt {
            true => self.add_tokens(
                summary.prompt_tokens,
                summary.cached_tokens,
                summary.generated_tokens,
            ),
            false => self.add_tokens(0, 0, summary.generated_tokens),
        }
        self.details
            .lock()
            .finish_reasons
            .push(summary.finish_reason);
    }

    /// Probes, scrapes and the readings of `actorlm top` come every few seconds, so they are neither traced nor logged unless they fail.
    fn is_routine(&self, status: u16) -> bool {
        let is_probe = [
            "/health",
            "/metrics",
            "/grpc.health.",
            "/actorlm.v1.AdminService/GetStats",
            "/actorlm.v1.TenantService/List",
        ]
        .iter()
        .any(|start| self.route.starts_with(start));
        is_probe && status == 200
    }

    fn log(&self, details: &Details, status: u16) {
        let millis = |time: Duration| time.as_micros() as f64 / 1e3;
        tracing::info!(
            target: "actorlm::serve::requests",
            request_id = self.id,
            tenant = details.tenant,
            session = details.session.map(u64::from),
            method = self.method,
            route = self.route,
            status,
            error = details.error,
            prompt_tokens = details.tokens.map(|tokens| tokens.prompt),
            cached_tokens = details.tokens.map(|tokens| tokens.cached),
            generated_tokens = details.tokens.map(|tokens| tokens.generated),
            queue_ms = details.first_step.map(millis),
            first_token_ms = details.first_token.map(millis),
            total_ms = millis(self.started.elapsed()),
            "request"
        );
    }

    /// Runs the handler, and returns the request's id with the response.
    async fn answer(self: &Arc<Self>, mut request: Request, next: Next) -> Response {
        request.extensions_mut().insert(self.clone());
        let mut response = next.run(request).await;
        let id = HeaderValue::from_str(&self.id).expect("it is visible ASCII");
        response.headers_mut().insert(REQUEST_ID, id);
        response
    }

    fn set_grpc_status(&self, headers: &HeaderMap) {
        let Some(code) = headers
            .get("grpc-status")
            .map(|code| Code::from_bytes(code.as_bytes()))
        else {
            return;
        };
        // These are the statuses and the names that gRPC's own documentation gives its codes.
        let (status, name) = match code {
            Code::Ok => return self.details.lock().status = Some(200),
            Code::Cancelled => (HUNG_UP, "cancelled"),
            Code::InvalidArgument => (400, "invalid_argument"),
            Code::FailedPrecondition => (400, "failed_precondition"),
            Code::OutOfRange => (400, "out_of_range"),
            Code::Unauthenticated => (401, "unauthenticated"),
            Code::PermissionDenied => (403, "permission_denied"),
            Code::NotFound => (404, "not_found"),
            Code::Aborted => (409, "aborted"),
            Code::ResourceExhausted => (429, "resource_exhausted"),
            Code::Unimplemented => (501, "unimplemented"),
            Code::Unavailable => (503, "unavailable"),
            Code::DeadlineExceeded => (504, "deadline_exceeded"),
            _ => (500, "internal"),
        };
        self.details.lock().status = Some(status);
        self.set_error(name);
    }
}

/// The last reference is dropped once the response has been sent or given up, and its replies have ended.
impl Drop for RequestRecord {
    fn drop(&mut self) {
        let details = std::mem::take(self.details.get_mut());
        // Some gRPC clients hang up as soon as they have seen a reply's end, before the status.
        let has_ended_well = details.error.is_none() && !details.finish_reasons.is_empty();
        let status = details
            .status
            .unwrap_or(if has_ended_well { 200 } else { HUNG_UP });
        self.server.metrics.count_request(self, &details, status);
        if self.is_routine(status) {
            return;
        }
        self.log(&details, status);
        #[cfg(feature = "otel")]
        if let Some(traces) = &self.server.traces {
            traces.export(self, &details, status);
        }
    }
}

pub(super) async fn record_http(
    State(server): State<Arc<ServerState>>,
    request: Request,
    next: Next,
) -> Response {
    let method = match *request.method() {
        Method::GET => "GET",
        Method::POST => "POST",
        Method::DELETE => "DELETE",
        Method::HEAD => "HEAD",
        Method::OPTIONS => "OPTIONS",
        _ => "_OTHER",
    };
    let route = request
        .extensions()
        .get()
        .map_or(UNKNOWN_ROUTE, MatchedPath::as_str);
    let record = RequestRecord::new(server, request.headers(), method, route);
    let response = record.answer(request, next).await;
    record.details.lock().status = Some(response.status().as_u16());
    if let Some(error) = response.extensions().get::<ApiError>() {
        record.set_error(error.kind.name());
    }
    holding(response, record)
}

pub(super) async fn record_grpc(
    State(server): State<Arc<ServerState>>,
    request: Request,
    next: Next,
) -> Response {
    let route = Some(request.uri().path())
        .filter(|path| grpc::is_method(path))
        .unwrap_or(UNKNOWN_ROUTE);
    let record = RequestRecord::new(server, request.headers(), "gRPC", route);
    let response = record.answer(request, next).await;
    record.set_grpc_status(response.headers());
    response.map(|body| {
        Body::new(body.map_frame(move |frame| {
            if let Some(trailers) = frame.trailers_ref() {
                record.set_grpc_status(trailers);
            }
            frame
        }))
    })
}
