//! OpenAI's HTTP interface: the routes, and what stands at their door.

mod request;
mod response;
mod run;

use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::extract::{Path, Request, State};
use axum::http::{HeaderMap, StatusCode, header};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::serve::ListenerExt;
use axum::{Json, Router};
use futures_util::StreamExt;
use serde_json::{Value, json};
use tokio::net::TcpListener;
use tokio::sync::Semaphore;

use super::{Kind, MAX_REQUEST_BYTES, Refusal, Shared, ill_health};
use request::{Endpoint, Job};

/// All bodies that are being read or parsed, together.
const MAX_BODIES_BYTES: usize = 256 << 20;
const BODY_TIMEOUT: Duration = Duration::from_secs(60);

struct App {
    shared: Arc<Shared>,
    body_bytes: Semaphore,
    started: i64,
}

pub(super) async fn serve(listener: TcpListener, shared: Arc<Shared>) {
    let closing = shared.closing.clone().cancelled_owned();
    let app = Arc::new(App {
        shared,
        body_bytes: Semaphore::new(MAX_BODIES_BYTES),
        started: chrono::Utc::now().timestamp(),
    });
    let generate = |endpoint| {
        post(
            move |State(app): State<Arc<App>>, headers: HeaderMap, body: Body| {
                generate(app, endpoint, headers, body)
            },
        )
    };
    let routes = Router::new()
        .route("/v1/chat/completions", generate(Endpoint::Chat))
        .route("/v1/completions", generate(Endpoint::Completions))
        .route(
            "/v1/models",
            get(async |State(app): State<Arc<App>>| {
                Json(json!({ "object": "list", "data": [app.model()] }))
            }),
        )
        .route(
            "/v1/models/{*name}",
            get(async |State(app): State<Arc<App>>, _: Path<String>| Json(app.model())),
        )
        .route("/metrics", get(metrics))
        .route_layer(middleware::from_fn_with_state(app.clone(), admit))
        .route("/health", get(health))
        .fallback(async || {
            Refusal::new(
                Kind::NotFound,
                "there is no such route; the base URL ends in /v1",
            )
        })
        .method_not_allowed_fallback(async || {
            Refusal::new(Kind::WrongMethod, "this route takes another method")
        })
        .with_state(app);
    let listener = listener.tap_io(|connection| _ = connection.set_nodelay(true));
    let _ = axum::serve(listener, routes)
        .with_graceful_shutdown(closing)
        .await;
}

async fn admit(
    State(app): State<Arc<App>>,
    request: Request,
    next: Next,
) -> Result<Response, Refusal> {
    let (settings, headers) = (&app.shared.settings, request.headers());
    // Any web page can make its visitor's browser post to a loopback address.
    if settings.api_key.is_none() && headers.contains_key(header::ORIGIN) {
        return Err(Refusal::new(
            Kind::Forbidden,
            "requests from web pages need a server with --api-key",
        ));
    }
    settings.admit_client(
        headers
            .get(header::AUTHORIZATION)
            .map(|value| value.as_bytes()),
    )?;
    Ok(next.run(request).await)
}

async fn health(State(app): State<Arc<App>>) -> Result<Json<Value>, Refusal> {
    match ill_health(&app.shared.runtime.admin()).await {
        None => Ok(Json(json!({ "status": "ok" }))),
        Some(cause) => Err(Refusal::new(Kind::Unavailable, cause)),
    }
}

async fn metrics(State(app): State<Arc<App>>) -> Result<impl IntoResponse, Refusal> {
    let Shared {
        runtime,
        settings,
        metrics,
        queue,
        ..
    } = &*app.shared;
    let text = metrics.render(
        &runtime.admin().stats().await?,
        settings.max_queue - queue.available_permits(),
    );
    Ok((
        [(
            header::CONTENT_TYPE,
            "application/openmetrics-text; version=1.0.0; charset=utf-8",
        )],
        text,
    ))
}

async fn generate(
    app: Arc<App>,
    endpoint: Endpoint,
    headers: HeaderMap,
    body: Body,
) -> Result<Response, Refusal> {
    let too_slow = |_| Refusal::new(Kind::TooSlow, "the body took more than a minute to arrive");
    let mut job = tokio::time::timeout(BODY_TIMEOUT, app.read(endpoint, body))
        .await
        .map_err(too_slow)??;
    let named = ["x-session-id", "x-smg-routing-key"]
        .iter()
        .filter_map(|name| headers.get(*name));
    job.key = named
        .map(|key| key.as_bytes().to_vec())
        .chain(job.key)
        .find(|key| !key.is_empty());
    run::run(&app.shared, job).await
}

impl App {
    fn model(&self) -> Value {
        json!({
            "id": self.shared.settings.model_name,
            "object": "model",
            "created": self.started,
            "owned_by": "actorlm",
            "max_model_len": self.shared.runtime.max_context(),
        })
    }

    async fn read(&self, endpoint: Endpoint, body: Body) -> Result<Job, Refusal> {
        let too_large = || {
            Refusal::new(
                Kind::TooLarge,
                format!(
                    "the body is longer than {} MiB; shorten it",
                    MAX_REQUEST_BYTES >> 20
                ),
            )
        };
        if axum::body::HttpBody::size_hint(&body).lower() > MAX_REQUEST_BYTES as u64 {
            return Err(too_large());
        }
        let room = |bytes: usize| {
            let room = self.body_bytes.try_acquire_many(bytes as u32);
            room.map_err(|_| {
                Refusal::new(
                    Kind::Exhausted,
                    "too many large bodies are arriving at once; try again",
                )
            })
        };
        let (mut chunks, mut bytes, mut held) = (body.into_data_stream(), Vec::new(), room(0)?);
        while let Some(chunk) = chunks.next().await {
            let chunk = chunk
                .map_err(|cause| Refusal::invalid(format!("the body is cut short: {cause}")))?;
            if bytes.len() + chunk.len() > MAX_REQUEST_BYTES {
                return Err(too_large());
            }
            held.merge(room(chunk.len())?);
            bytes.extend_from_slice(&chunk);
        }
        let parsed = tokio::task::spawn_blocking(move || Job::parse(endpoint, &bytes)).await;
        parsed
            .map_err(|cause| Refusal::new(Kind::Internal, cause))?
            .map_err(Refusal::invalid)
    }
}

impl Refusal {
    fn body(&self) -> Value {
        let (code, status, _) = self.kind.describe();
        let kind = match status {
            StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
            _ if status.is_server_error() => "server_error",
            _ => "invalid_request_error",
        };
        json!({ "error": { "message": self.message, "type": kind, "param": null, "code": code } })
    }
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        let advice = match self.kind {
            Kind::Exhausted | Kind::Unavailable => Some([(header::RETRY_AFTER, "1")]),
            Kind::Unauthenticated => Some([(header::WWW_AUTHENTICATE, "Bearer")]),
            _ => None,
        };
        (self.kind.describe().1, advice, Json(self.body())).into_response()
    }
}

/// Reads a body as both routes would, for fuzzing.
#[doc(hidden)]
pub fn check_request(body: &[u8]) -> bool {
    [Endpoint::Chat, Endpoint::Completions]
        .map(|endpoint| Job::parse(endpoint, body).is_ok())
        .contains(&true)
}
