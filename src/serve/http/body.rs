//! Reads and parses a request's JSON within the memory budgets, whatever its dialect.

use std::sync::Arc;

use axum::body::Body;
use axum::extract::{FromRequest, Request};
use axum::http::{HeaderMap, header};
use axum::response::{IntoResponse, Response};

use crate::chat::json::HEAP_BYTES_PER_VALUE;
use crate::serve::intake::{RequestMemory, holding};
use crate::serve::peer::{Peer, WorkInProgress};
use crate::serve::{ApiError, Caller, ServerState};
use crate::wire::mending::replace_lone_surrogates;
use crate::wire::value_count::count_values;
use crate::{Fields, Sampling};

/// OpenAI's and Anthropic's default.
const DEFAULT_TEMPERATURE: f32 = 1.0;

/// A request whose body has been read.
pub(super) struct Incoming {
    pub caller: Arc<Caller>,
    pub headers: HeaderMap,
    body: Vec<u8>,
    memory: RequestMemory,
    work: WorkInProgress,
}

/// What a request holds until its response has been sent.
pub(super) struct Held {
    pub memory: RequestMemory,
    _work: WorkInProgress,
}

impl Held {
    /// Reserves memory for parsing JSON that did not come with the request.
    pub fn reserve_json(&mut self, json: &str) -> Result<(), ApiError> {
        let values = count_values(json.as_bytes());
        self.memory
            .resize(self.memory.bytes() + 2 * json.len() + HEAP_BYTES_PER_VALUE * values)
    }

    /// Answers with JSON that has been written already.
    pub fn respond(mut self, json: String) -> Result<Response, ApiError> {
        self.memory.resize(json.len())?;
        let response = ([(header::CONTENT_TYPE, "application/json")], json).into_response();
        Ok(holding(response, self))
    }
}

impl FromRequest<Arc<ServerState>> for Incoming {
    type Rejection = ApiError;

    async fn from_request(
        request: Request<Body>,
        server: &Arc<ServerState>,
    ) -> Result<Self, ApiError> {
        let (parts, body) = request.into_parts();
        let peer: &Arc<Peer> = parts.extensions.get().expect("every connection has one");
        let (body, memory) = server.intake.read(peer.clone(), body, 0).await?;
        Ok(Self {
            work: peer.start_work()?,
            caller: parts
                .extensions
                .get::<Arc<Caller>>()
                .expect("it has been authenticated")
                .clone(),
            headers: parts.headers,
            body,
            memory,
        })
    }
}

pub(super) fn fields(body: &[u8]) -> Result<Fields<'_>, String> {
    Fields::parse(body).map_err(|cause| format!("the body is not a JSON object: {cause}"))
}

impl Incoming {
    /// For a route that takes no body.
    pub fn into_held(self) -> Held {
        Held {
            memory: self.memory,
            _work: self.work,
        }
    }

    /// Takes an empty body for an empty object.
    pub fn or_empty_object(mut self) -> Self {
        if self.body.is_empty() {
            self.body = b"{}".into();
        }
        self
    }

    /// Gives `parse` the fields and the default sampling, and logs the fields that it leaves.
    pub async fn parse<T: Send + 'static>(
        self,
        parse: impl FnOnce(&mut Fields<'_>, Sampling) -> Result<T, String> + Send + 'static,
    ) -> Result<(T, Held), ApiError> {
        let Self {
            caller,
            mut body,
            mut memory,
            work,
            ..
        } = self;
        let server = &caller.server;
        let mut defaults = Sampling::with_temperature(DEFAULT_TEMPERATURE);
        if !server.settings.ignore_generation_config {
            defaults = caller.runtime.recommended_sampling(defaults);
        }
        let parsing = server.intake.run(body.len(), move || {
            replace_lone_surrogates(&mut body);
            let mut fields = fields(&body).map_err(ApiError::invalid)?;
            let heap_bytes = fields.heap_bytes().map_err(ApiError::invalid)?;
            memory.resize(body.len() + heap_bytes)?;
            let parsed = parse(&mut fields, defaults).map_err(ApiError::invalid)?;
            memory.resize(heap_bytes)?;
            Ok((parsed, fields.into_ignored(), memory))
        });
        let (parsed, mut ignored, memory) = parsing.await?;
        // Every client sends this one, and a server has one model.
        ignored.retain(|name| name != "model");
        server.ignored_fields.log(ignored);
        Ok((
            parsed,
            Held {
                memory,
                _work: work,
            },
        ))
    }
}
