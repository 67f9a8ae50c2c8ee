//! The gRPC services, and the session ids that they share.

mod admin;
mod conversations;
mod convert;
mod gate;
mod kakeya;
mod sessions;
mod storage;
mod tenants;

use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use axum::{Router, middleware};
use tonic::service::Routes;
use tonic::{Request, Response, Status};
use tonic_health::ServingStatus;
use tonic_health::pb::health_server::{Health, HealthServer};
use tonic_health::server::HealthReporter;

use super::intake::MAX_REQUEST_BYTES;
use super::proto::actorlm::{
    Opened, admin_service_server, conversation_service_server, session_service_server,
    storage_service_server, tenant_service_server,
};
use super::proto::kakeya::runtime_service_server;
use super::request_log::record_grpc;
use super::{ApiError, Caller, ErrorKind, ServerState, random_id, unhealthy_reason};
use crate::{Admin, Error, Event, Events, Input, Session};
pub(super) use gate::is_method;

const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/descriptors.bin"));
const SERVICES: [&str; 7] = [
    "",
    runtime_service_server::SERVICE_NAME,
    session_service_server::SERVICE_NAME,
    conversation_service_server::SERVICE_NAME,
    admin_service_server::SERVICE_NAME,
    storage_service_server::SERVICE_NAME,
    tenant_service_server::SERVICE_NAME,
];
const RANDOM_DIGITS: usize = 32;
const MAX_CLIENT_LABEL_CHARS: usize = 64;
/// The longest message of a health check or a reflection request, which names a service or a file.
const MAX_KEYLESS_MESSAGE_BYTES: usize = 4096;
/// The state folder's health changes with no event.
const HEALTH_PERIOD: Duration = Duration::from_secs(1);

type Answer<T> = Result<Response<T>, Status>;
type Streamed<T> = Pin<Box<dyn futures_core::Stream<Item = Result<T, Status>> + Send>>;

/// It has no state. Each call reaches the server through its [`Caller`], which the gate has attached.
#[derive(Clone, Copy)]
struct Service;

fn open<T>(request: Request<T>) -> (Arc<Caller>, T) {
    let caller = request
        .extensions()
        .get::<Arc<Caller>>()
        .expect("it has passed the gate")
        .clone();
    (caller, request.into_inner())
}

fn answer<T, E: Into<ApiError>>(outcome: Result<T, E>) -> Answer<T> {
    outcome.map(Response::new).map_err(status)
}

fn status(failure: impl Into<ApiError>) -> Status {
    failure.into().into()
}

pub(super) fn routes(server: Arc<ServerState>, health: HealthServer<impl Health>) -> Router {
    let runtime = runtime_service_server::RuntimeServiceServer::new(Service)
        .max_decoding_message_size(MAX_REQUEST_BYTES);
    let sessions = session_service_server::SessionServiceServer::new(Service)
        .max_decoding_message_size(MAX_REQUEST_BYTES);
    let conversations = conversation_service_server::ConversationServiceServer::new(Service)
        .max_decoding_message_size(MAX_REQUEST_BYTES);
    let reflection = || {
        let builder = tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(DESCRIPTORS);
        builder.register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
    };
    let compiled = "the descriptors were just compiled";
    let reflection_v1 = reflection().build_v1().expect(compiled);
    let reflection_v1alpha = reflection().build_v1alpha().expect(compiled);
    Routes::new(runtime)
        .add_service(sessions)
        .add_service(conversations)
        .add_service(admin_service_server::AdminServiceServer::new(Service))
        .add_service(storage_service_server::StorageServiceServer::new(Service))
        .add_service(tenant_service_server::TenantServiceServer::new(Service))
        .add_service(health.max_decoding_message_size(MAX_KEYLESS_MESSAGE_BYTES))
        .add_service(reflection_v1.max_decoding_message_size(MAX_KEYLESS_MESSAGE_BYTES))
        .add_service(reflection_v1alpha.max_decoding_message_size(MAX_KEYLESS_MESSAGE_BYTES))
        .into_axum_router()
        .layer(middleware::from_fn_with_state(server.clone(), gate::gate))
        .layer(middleware::from_fn_with_state(server, record_grpc))
        .with_state(())
}

/// A session's id is its label, so that a state folder keeps it.
fn new_session_id(client_label: &str) -> Result<String, Status> {
    let plain = client_label.chars().map(|c| {
        if c.is_ascii_alphanumeric() || "-_.".contains(c) {
            c
        } else {
            '_'
        }
    });
    let dash = (!client_label.is_empty()).then_some('-');
    Ok(random_id()?
        .chars()
        .chain(dash)
        .chain(plain.take(MAX_CLIENT_LABEL_CHARS))
        .collect())
}

/// Other labels, such as HTTP's, can be guessed, so they name nothing here.
fn own_label(id: String) -> Result<String, Status> {
    match id.as_bytes().get(..RANDOM_DIGITS) {
        Some(digits) if digits.iter().all(u8::is_ascii_hexdigit) => Ok(id),
        _ => Err(lookup_status(Error::Closed)),
    }
}

fn lookup_status(failure: Error) -> Status {
    match failure {
        Error::Closed | Error::UnknownSession(_) => status(ApiError::new(
            ErrorKind::NotFound,
            "the session is unknown, closed or expired; create another",
        )),
        failure => status(failure),
    }
}

impl Caller {
    async fn session(&self, id: String) -> Result<Session, Status> {
        let found = self.runtime.session(own_label(id)?).await;
        let session = found.map_err(lookup_status)?;
        self.record.set_session(session.id());
        Ok(session)
    }

    /// The id of a session that was just made.
    fn opened(&self, session: Result<Session, Error>) -> Answer<Opened> {
        let session = session.map_err(status)?;
        self.record.set_session(session.id());
        Ok(Response::new(Opened {
            session_id: session.label().expect("it was given one").into(),
        }))
    }

    /// This does not load a stored session, so it works when memory is short.
    async fn close(&self, id: String) -> Result<usize, Status> {
        let closed = self.runtime.admin().close(own_label(id)?).await;
        closed.map_err(lookup_status)
    }

    async fn append(&self, id: String, input: Input) -> Result<u64, Status> {
        let session = self.session(id).await?;
        let _permit = self.enqueue(1)?;
        let len = match input {
            Input::Tokens(tokens) if tokens.is_empty() => {
                session.history().await.map(|history| history.len())
            }
            input => session.append(input).await,
        };
        Ok(len.map_err(status)? as u64)
    }
}

/// Keeps the standard health service in step with the runtime.
pub(super) struct HealthWatch {
    reporter: HealthReporter,
    admin: Admin,
    reported: Option<ServingStatus>,
}

impl HealthWatch {
    pub async fn new(reporter: HealthReporter, admin: &Admin) -> Self {
        let mut watch = Self {
            reporter,
            admin: admin.clone(),
            reported: None,
        };
        watch.update().await;
        watch
    }

    async fn update(&mut self) {
        let status = unhealthy_reason(&self.admin)
            .await
            .map_or(ServingStatus::Serving, |_| ServingStatus::NotServing);
        if self.reported.replace(status) != Some(status) {
            for name in SERVICES {
                self.reporter.set_service_status(name, status).await;
            }
        }
    }

    /// Returns when the runtime has shut down.
    pub async fn follow(&mut self, mut events: Events) {
        let mut ticks = tokio::time::interval(HEALTH_PERIOD);
        loop {
            tokio::select! {
                _ = ticks.tick() => self.update().await,
                event = events.next() => match event {
                    None => return,
                    Some(Event::Draining | Event::DeviceLost { .. } | Event::Resumed { session: None }) => self.update().await,
                    Some(_) => {}
                },
            }
        }
    }

    /// Ends clients' watches, which would keep their connections open.
    pub async fn end(&mut self) {
        for name in SERVICES {
            self.reporter.clear_service_status(name).await;
        }
    }
}
