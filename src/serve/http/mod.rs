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
use axum::http::{HeaderMap, header};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::routing::{MethodRouter, get, post};
use axum::{Extension, Json, Router};
use serde_json::{Value, json};

use super::auth::bearer;
use super::request_log::{RequestRecord, record_http};
use super::{ApiError, Caller, ErrorKind, ServerState, metrics, unhealthy_reason};
use crate::Sampling;
use openai::Endpoint;
use responses::conversations;
pub(super) use responses::{ResponseStore, TenantResponses};

type Server = State<Arc<ServerState>>;

type Routes = Vec<(&'static str, MethodRouter<Arc<ServerState>>)>;

/// The routes that need a client's key, and act for its tenant.
fn client_routes() -> Routes {
    let generate = |endpoint| post(move |request| openai::generate(endpoint, request));
    vec![
        ("/v1/chat/completions", generate(Endpoint::Chat)),
        ("/v1/completions", generate(Endpoint::Completions)),
        ("/v1/responses", post(responses::create)),
        ("/v1/responses/compact", post(responses::compact)),
        ("/v1/responses/input_tokens", post(responses::count_tokens)),
        (
            "/v1/responses/{id}",
            get(responses::get).delete(responses::delete),
        ),
        ("/v1/responses/{id}/cancel", post(responses::cancel)),
        (
            "/v1/responses/{id}/input_items",
            get(responses::input_items),
        ),
        ("/v1/conversations", post(conversations::create)),
        (
            "/v1/conversations/{id}",
            get(conversations::get)
                .post(conversations::update)
                .delete(conversations::delete),
        ),
        (
            "/v1/conversations/{id}/items",
            get(conversations::list_items).post(conversations::add_items),
        ),
        (
            "/v1/conversations/{id}/items/{item}",
            get(conversations::get_item).delete(conversations::delete_item),
        ),
        (anthropic::ROUTE, post(anthropic::create)),
        ("/v1/messages/count_tokens", post(anthropic::count_tokens)),
        ("/v1/models", get(list_models)),
        (
            "/v1/models/{*name}",
            get(|State(server): Server| async move { Json(model(&server)) }),
        ),
        ("/tokenize", post(tokens::tokenize)),
        ("/detokenize", post(tokens::detokenize)),
    ]
}

/// The routes that check a key themselves, or need none.
fn operator_routes() -> Routes {
    vec![
        ("/metrics", get(all_metrics)),
        ("/metrics/load", get(load_metrics)),
        ("/health", get(health)),
    ]
}

/// The template of every route, for the test that no tenant reaches another's data by any of them.
#[doc(hidden)]
pub fn http_routes() -> Vec<&'static str> {
    client_routes()
        .into_iter()
        .chain(operator_routes())
        .map(|(path, _)| path)
        .collect()
}

fn model(server: &ServerState) -> Value {
    json!({
        "id": server.settings.model_name,
        "object": "model",
        "created": server.started_unix_seconds,
        "owned_by": "actorlm",
        "max_model_len": server.operator.engine.max_history(),
    })
}

async fn list_models(State(server): Server) -> Json<Value> {
    Json(json!({ "object": "list", "data": [model(&server)] }))
}

pub(super) fn routes(server: Arc<ServerState>) -> Router {
    let has_key = server.settings.has_keys();
    let add = |router: Router<_>, routes: Routes| {
        routes.into_iter().fold(router, |router, (path, methods)| {
            router.route(path, methods)
        })
    };
    let router = add(Router::new(), client_routes())
        .route_layer(middleware::from_fn_with_state(server.clone(), authenticate));
    let router = add(router, operator_routes())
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
        .with_state(server.clone());
    let router = match has_key {
        true => router.layer(middleware::from_fn(cors::allow_any_origin)),
        false => router,
    };
    router.layer(middleware::from_fn_with_state(server, record_http))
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

/// Gives `check` the key from `Authorization`, and if that is refused the one from `x-api-key`.
fn check_key<T>(
    server: &ServerState,
    headers: &HeaderMap,
    check: impl Fn(Option<&[u8]>) -> Result<T, ApiError>,
) -> Result<T, ApiError> {
    // Any web page can make its visitor's browser post to a loopback address.
    if !server.settings.has_keys() && headers.contains_key(header::ORIGIN) {
        return Err(ApiError::new(
            ErrorKind::Forbidden,
            "requests from web pages need a server with --api-key",
        ));
    }
    check(bearer(headers)).or_else(|refusal| {
        check(Some(
            headers
                .get("x-api-key")
                .ok_or(refusal)?
                .as_bytes()
                .trim_ascii(),
        ))
    })
}

async fn authenticate(
    State(server): Server,
    Extension(record): Extension<Arc<RequestRecord>>,
    mut request: Request,
    next: Next,
) -> Result<Response, ApiError> {
    let runtime = check_key(&server, request.headers(), |key| {
        server.authenticate_client(key)
    })?;
    record.set_tenant(runtime.tenant());
    let caller = Caller::new(server, runtime, record);
    request.extensions_mut().insert(caller.clone());
    Ok(caller.handle(next.run(request)).await)
}

async fn health(State(server): Server) -> Result<Json<Value>, ApiError> {
    match unhealthy_reason(&server.operator.admin()).await {
        None => Ok(Json(json!({ "status": "ok" }))),
        Some(cause) => Err(ApiError::new(ErrorKind::Unavailable, cause)),
    }
}

fn open_metrics(text: String) -> Response {
    (
        [(
            header::CONTENT_TYPE,
            "application/openmetrics-text; version=1.0.0; charset=utf-8",
        )],
        text,
    )
        .into_response()
}

async fn all_metrics(State(server): Server, headers: HeaderMap) -> Result<Response, ApiError> {
    check_key(&server, &headers, |key| {
        server.settings.authenticate_scraper(key)
    })?;
    Ok(open_metrics(metrics::render_all(server).await?))
}

async fn load_metrics(State(server): Server, headers: HeaderMap) -> Result<Response, ApiError> {
    if !server.settings.open_load_metrics {
        check_key(&server, &headers, |key| {
            server.settings.authenticate_scraper(key)
        })?;
    }
    Ok(open_metrics(metrics::render_load(&server).await?))
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let retry_after = self
            .retry_after_seconds()
            .map(|seconds| [(header::RETRY_AFTER, seconds.to_string())]);
        let challenge = (self.kind == ErrorKind::Unauthenticated)
            .then_some([(header::WWW_AUTHENTICATE, "Bearer")]);
        let body = Json(openai::error_body(&self));
        (
            self.kind.http_status(),
            retry_after,
            challenge,
            Extension(self),
            body,
        )
            .into_response()
    }
}
