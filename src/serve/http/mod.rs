//! The HTTP server: routes, authentication, health and metrics.
//!
//! A dialect, such as `openai`, parses a body into a `run::Job` and supplies a `run::ResponseWriter`.

mod cors;
mod openai;
mod run;

use std::sync::Arc;

use axum::body::Body;
use axum::extract::{Path, Request, State};
use axum::http::{HeaderMap, header};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Extension, Json, Router};
use serde_json::{Value, json};

use super::{ApiError, ErrorKind, ServerState, unhealthy_reason};
use openai::Endpoint;
pub use openai::check_request;

struct App {
    server: Arc<ServerState>,
    started: i64,
}

pub(super) fn routes(server: Arc<ServerState>) -> Router {
    let has_key = server.settings.api_key.is_some();
    let app = Arc::new(App {
        server,
        started: chrono::Utc::now().timestamp(),
    });
    let generate = |endpoint| {
        post(
            move |State(app): State<Arc<App>>, Extension(peer), headers: HeaderMap, body: Body| {
                openai::generate(app.server.clone(), peer, endpoint, headers, body)
            },
        )
    };
    let router = Router::new()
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
        .route_layer(middleware::from_fn_with_state(app.clone(), authenticate))
        .route("/health", get(health))
        .fallback(async || {
            ApiError::new(
                ErrorKind::NotFound,
                "there is no such route; the base URL ends in /v1",
            )
        })
        .method_not_allowed_fallback(async || {
            ApiError::new(ErrorKind::WrongMethod, "this route takes another method")
        })
        .with_state(app);
    match has_key {
        true => router.layer(middleware::from_fn(cors::allow_any_origin)),
        false => router,
    }
}

async fn authenticate(
    State(app): State<Arc<App>>,
    request: Request,
    next: Next,
) -> Result<Response, ApiError> {
    let settings = &app.server.settings;
    let headers = request.headers();
    // Any web page can make its visitor's browser post to a loopback address.
    if settings.api_key.is_none() && headers.contains_key(header::ORIGIN) {
        return Err(ApiError::new(
            ErrorKind::Forbidden,
            "requests from web pages need a server with --api-key",
        ));
    }
    settings.authenticate_client(
        headers
            .get(header::AUTHORIZATION)
            .map(|value| value.as_bytes()),
    )?;
    Ok(next.run(request).await)
}

async fn health(State(app): State<Arc<App>>) -> Result<Json<Value>, ApiError> {
    match unhealthy_reason(&app.server.runtime.admin()).await {
        None => Ok(Json(json!({ "status": "ok" }))),
        Some(cause) => Err(ApiError::new(ErrorKind::Unavailable, cause)),
    }
}

async fn metrics(State(app): State<Arc<App>>) -> Result<impl IntoResponse, ApiError> {
    let server = &app.server;
    let text = server
        .metrics
        .render(&server.runtime.admin().stats().await?, server);
    Ok((
        [(
            header::CONTENT_TYPE,
            "application/openmetrics-text; version=1.0.0; charset=utf-8",
        )],
        text,
    ))
}

/// The cache key that a gateway or a client has put in a header.
fn cache_key_in(headers: &HeaderMap) -> Option<Vec<u8>> {
    let values = ["x-session-id", "x-smg-routing-key"]
        .iter()
        .filter_map(|name| headers.get(*name));
    values
        .map(|key| key.as_bytes().to_vec())
        .find(|key| !key.is_empty())
}

impl App {
    fn model(&self) -> Value {
        json!({
            "id": self.server.settings.model_name,
            "object": "model",
            "created": self.started,
            "owned_by": "actorlm",
            "max_model_len": self.server.runtime.max_context(),
        })
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let advice = match self.kind {
            ErrorKind::Exhausted | ErrorKind::Unavailable => Some([(header::RETRY_AFTER, "1")]),
            ErrorKind::Unauthenticated => Some([(header::WWW_AUTHENTICATE, "Bearer")]),
            _ => None,
        };
        (
            self.kind.http_status(),
            advice,
            Json(openai::error_body(&self)),
        )
            .into_response()
    }
}
