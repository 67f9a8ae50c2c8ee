//! OpenAI's HTTP interface: the routes, and what stands at their door.

mod logprobs;
mod request;
mod response;
mod run;

use std::sync::Arc;

use axum::body::Body;
use axum::extract::{Path, Request, State};
use axum::http::{HeaderMap, StatusCode, header};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Extension, Json, Router};
use serde_json::{Value, json};

use super::intake::{MAX_REQUEST_BYTES, holding};
use super::peer::Peer;
use super::{Kind, Refusal, Shared, ill_health};
use request::{Endpoint, Job};

struct App {
    shared: Arc<Shared>,
    started: i64,
}

pub(super) fn routes(shared: Arc<Shared>) -> Router {
    let app = Arc::new(App {
        shared,
        started: chrono::Utc::now().timestamp(),
    });
    let generate = |endpoint| {
        post(
            move |State(app): State<Arc<App>>, Extension(peer), headers: HeaderMap, body: Body| {
                generate(app, peer, endpoint, headers, body)
            },
        )
    };
    Router::new()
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
        .with_state(app)
}

async fn admit(
    State(app): State<Arc<App>>,
    request: Request,
    next: Next,
) -> Result<Response, Refusal> {
    let settings = &app.shared.settings;
    let headers = request.headers();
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
    let shared = &app.shared;
    let text = shared
        .metrics
        .render(&shared.runtime.admin().stats().await?, shared);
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
    peer: Arc<Peer>,
    endpoint: Endpoint,
    headers: HeaderMap,
    body: Body,
) -> Result<Response, Refusal> {
    let intake = &app.shared.intake;
    let (body, mut memory) = intake.read(peer.clone(), body, MAX_REQUEST_BYTES).await?;
    let work = peer.start_work()?;
    let parsing = intake.run(body.len(), move || {
        let fields = request::fields(&body).map_err(Refusal::invalid)?;
        let heap_bytes = fields.heap_bytes().map_err(Refusal::invalid)?;
        memory.resize(body.len() + heap_bytes)?;
        let job = Job::parse(endpoint, fields).map_err(Refusal::invalid)?;
        memory.resize(heap_bytes)?;
        Ok((job, memory))
    });
    let (mut job, memory) = parsing.await?;
    let named = ["x-session-id", "x-smg-routing-key"]
        .iter()
        .filter_map(|name| headers.get(*name));
    job.key = named
        .map(|key| key.as_bytes().to_vec())
        .chain(job.key)
        .find(|key| !key.is_empty());
    Ok(holding(run::run(&app.shared, job, memory).await?, work))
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
        .map(|endpoint| {
            request::fields(body)
                .and_then(|fields| Job::parse(endpoint, fields))
                .is_ok()
        })
        .contains(&true)
}
