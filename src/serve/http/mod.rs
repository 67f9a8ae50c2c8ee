//! The HTTP server: routes, authentication, health and metrics.
//!
//! A dialect, such as `openai`, parses a body into a `run::Job` and supplies a `run::ResponseWriter`.

mod anthropic;
mod body;
mod cors;
mod openai;
mod responses;
mod run;
mod segments;
mod sessions;
mod tokens;

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::header;
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Extension, Json, Router};
use serde_json::{Value, json};

use super::{ApiError, ErrorKind, ServerState, unhealthy_reason};
use crate::Sampling;
use openai::Endpoint;
pub(super) use responses::ResponseStore;
use responses::conversations;

type Server = State<Arc<ServerState>>;

pub(super) fn routes(server: Arc<ServerState>) -> Router {
    let has_key = server.settings.api_key.is_some();
    let model = json!({
        "id": server.settings.model_name,
        "object": "model",
        "created": chrono::Utc::now().timestamp(),
        "owned_by": "actorlm",
        "max_model_len": server.runtime.max_context(),
    });
    let models = json!({ "object": "list", "data": [model] });
    let generate = |endpoint| post(move |request| openai::generate(endpoint, request));
    let router = Router::new()
        .route("/v1/chat/completions", generate(Endpoint::Chat))
        .route("/v1/completions", generate(Endpoint::Completions))
        .route("/v1/responses", post(responses::create))
        .route("/v1/responses/compact", post(responses::compact))
        .route("/v1/responses/input_tokens", post(responses::count_tokens))
        .route(
            "/v1/responses/{id}",
            get(responses::get).delete(responses::delete),
        )
        .route("/v1/responses/{id}/cancel", post(responses::cancel))
        .route(
            "/v1/responses/{id}/input_items",
            get(responses::input_items),
        )
        .route("/v1/conversations", post(conversations::create))
        .route(
            "/v1/conversations/{id}",
            get(conversations::get)
                .post(conversations::update)
                .delete(conversations::delete),
        )
        .route(
            "/v1/conversations/{id}/items",
            get(conversations::list_items).post(conversations::add_items),
        )
        .route(
            "/v1/conversations/{id}/items/{item}",
            get(conversations::get_item).delete(conversations::delete_item),
        )
        .route(anthropic::ROUTE, post(anthropic::create))
        .route("/v1/messages/count_tokens", post(anthropic::count_tokens))
        .route("/v1/models", get(Json(models)))
        .route("/v1/models/{*name}", get(Json(model)))
        .route("/tokenize", post(tokens::tokenize))
        .route("/detokenize", post(tokens::detokenize))
        .route("/metrics", get(metrics))
        .route_layer(middleware::from_fn_with_state(server.clone(), authenticate))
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
        .layer(middleware::from_fn(anthropic::restate_errors))
        .with_state(server);
    match has_key {
        true => router.layer(middleware::from_fn(cors::allow_any_origin)),
        false => router,
    }
}

/// Parses a body as each route that generates would, for fuzzing.
#[doc(hidden)]
pub fn check_request(body: &[u8]) -> bool {
    let parses = |parse: &dyn Fn(&mut crate::Fields<'_>) -> bool| {
        body::fields(body).is_ok_and(|mut fields| parse(&mut fields))
    };
    let outcomes = [
        parses(&|fields| openai::parse(Endpoint::Chat, fields, Sampling::greedy()).is_ok()),
        parses(&|fields| openai::parse(Endpoint::Completions, fields, Sampling::greedy()).is_ok()),
        parses(&|fields| anthropic::parse(fields, Sampling::greedy()).is_ok()),
        parses(&|fields| responses::parse(fields, Sampling::greedy()).is_ok()),
    ];
    outcomes.contains(&true)
}

async fn authenticate(
    State(server): Server,
    request: Request,
    next: Next,
) -> Result<Response, ApiError> {
    let settings = &server.settings;
    let headers = request.headers();
    // Any web page can make its visitor's browser post to a loopback address.
    if settings.api_key.is_none() && headers.contains_key(header::ORIGIN) {
        return Err(ApiError::new(
            ErrorKind::Forbidden,
            "requests from web pages need a server with --api-key",
        ));
    }
    let bearer = headers
        .get(header::AUTHORIZATION)
        .map(|value| value.as_bytes());
    settings.authenticate_client(bearer).or_else(|refusal| {
        let key = headers.get("x-api-key").ok_or(refusal)?;
        settings.authenticate_client(Some(&[b"Bearer ", key.as_bytes()].concat()))
    })?;
    Ok(next.run(request).await)
}

async fn health(State(server): Server) -> Result<Json<Value>, ApiError> {
    match unhealthy_reason(&server.runtime.admin()).await {
        None => Ok(Json(json!({ "status": "ok" }))),
        Some(cause) => Err(ApiError::new(ErrorKind::Unavailable, cause)),
    }
}

async fn metrics(State(server): Server) -> Result<impl IntoResponse, ApiError> {
    let text = server
        .metrics
        .render(&server.runtime.admin().stats().await?, &server);
    Ok((
        [(
            header::CONTENT_TYPE,
            "application/openmetrics-text; version=1.0.0; charset=utf-8",
        )],
        text,
    ))
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let advice = match self.kind {
            ErrorKind::Exhausted | ErrorKind::Unavailable => Some([(header::RETRY_AFTER, "1")]),
            ErrorKind::Unauthenticated => Some([(header::WWW_AUTHENTICATE, "Bearer")]),
            _ => None,
        };
        let body = Json(openai::error_body(&self));
        (self.kind.http_status(), advice, Extension(self), body).into_response()
    }
}
