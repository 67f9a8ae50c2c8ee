//! The gRPC services, and the session ids that they share.

mod admin;
mod convert;
mod kakeya;
mod sessions;

use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use tokio::net::TcpListener;
use tonic::service::interceptor::InterceptedService;
use tonic::transport::server::TcpIncoming;
use tonic::{Request, Response, Status};
use tonic_health::ServingStatus;
use tonic_health::pb::health_server::{Health, HealthServer};
use tonic_health::server::HealthReporter;

use super::proto::actorlm::{admin_service_server, session_service_server};
use super::proto::kakeya::runtime_service_server;
use super::{Kind, MAX_REQUEST_BYTES, Refusal, Settings, Shared, ill_health, random_id};
use crate::{Admin, Error, Event, Events, Input, Session};

const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/descriptors.bin"));
const SERVICES: [&str; 4] = [
    "",
    runtime_service_server::SERVICE_NAME,
    session_service_server::SERVICE_NAME,
    admin_service_server::SERVICE_NAME,
];
const RANDOM_DIGITS: usize = 32;
const MAX_CLIENT_LABEL_CHARS: usize = 64;
const MAX_CALLS_ON_A_CONNECTION: u32 = 4096;
/// Finds connections whose other end has vanished.
const KEEPALIVE: Duration = Duration::from_secs(60);

type Answer<T> = Result<Response<T>, Status>;
type Streamed<T> = Pin<Box<dyn futures_core::Stream<Item = Result<T, Status>> + Send>>;

#[derive(Clone)]
struct Service(Arc<Shared>);

fn answer<T, E: Into<Refusal>>(outcome: Result<T, E>) -> Answer<T> {
    outcome.map(Response::new).map_err(status)
}

fn status(failure: impl Into<Refusal>) -> Status {
    failure.into().into()
}

pub(super) async fn serve(
    listener: TcpListener,
    shared: Arc<Shared>,
    health: HealthServer<impl Health>,
) {
    let door = |admit: fn(&Settings, Option<&[u8]>) -> Result<(), Refusal>| {
        let shared = shared.clone();
        move |request: Request<()>| {
            admit(
                &shared.settings,
                request
                    .metadata()
                    .get("authorization")
                    .map(|value| value.as_bytes()),
            )?;
            Ok(request)
        }
    };
    let service = Service(shared.clone());
    let runtime = runtime_service_server::RuntimeServiceServer::new(service.clone())
        .max_decoding_message_size(MAX_REQUEST_BYTES);
    let sessions = session_service_server::SessionServiceServer::new(service.clone())
        .max_decoding_message_size(MAX_REQUEST_BYTES);
    let reflection = || {
        let builder = tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(DESCRIPTORS);
        builder.register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
    };
    let served = tonic::transport::Server::builder()
        .max_concurrent_streams(MAX_CALLS_ON_A_CONNECTION)
        .http2_keepalive_interval(Some(KEEPALIVE))
        .add_service(InterceptedService::new(
            runtime,
            door(Settings::admit_client),
        ))
        .add_service(InterceptedService::new(
            sessions,
            door(Settings::admit_client),
        ))
        .add_service(admin_service_server::AdminServiceServer::with_interceptor(
            service,
            door(Settings::admit_admin),
        ))
        .add_service(health)
        .add_service(
            reflection()
                .build_v1()
                .expect("the descriptors were just compiled"),
        )
        .add_service(
            reflection()
                .build_v1alpha()
                .expect("the descriptors were just compiled"),
        )
        .serve_with_incoming_shutdown(
            TcpIncoming::from(listener).with_nodelay(Some(true)),
            shared.closing.cancelled(),
        );
    if let Err(failure) = served.await {
        tracing::error!(%failure, "gRPC is no longer served");
    }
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

impl Service {
    /// Other labels, such as HTTP's, can be guessed, so they name nothing here.
    async fn session(&self, id: String) -> Result<Session, Status> {
        let is_ours = id
            .as_bytes()
            .get(..RANDOM_DIGITS)
            .is_some_and(|digits| digits.iter().all(u8::is_ascii_hexdigit));
        match self.0.runtime.session(id).await {
            Ok(session) if is_ours => Ok(session),
            Ok(_) | Err(Error::UnknownSession(_)) => Err(Refusal::new(
                Kind::NotFound,
                "the session is unknown, closed or expired; create another",
            )
            .into()),
            Err(failure) => Err(status(failure)),
        }
    }

    async fn append(&self, id: String, input: Input) -> Result<u64, Status> {
        let (session, _place) = (self.session(id).await?, self.0.enqueue(1)?);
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
pub(super) struct HealthWatch(HealthReporter, Admin);

impl HealthWatch {
    pub async fn new(reporter: HealthReporter, admin: &Admin) -> Self {
        let watch = Self(reporter, admin.clone());
        watch.look().await;
        watch
    }

    async fn look(&self) {
        let status = ill_health(&self.1)
            .await
            .map_or(ServingStatus::Serving, |_| ServingStatus::NotServing);
        for name in SERVICES {
            self.0.set_service_status(name, status).await;
        }
    }

    /// Returns when the runtime has shut down.
    pub async fn follow(&self, mut events: Events) {
        while let Some(event) = events.next().await {
            if matches!(
                event,
                Event::Draining
                    | Event::DeviceLost { .. }
                    | Event::Resumed { session: None }
                    | Event::Missed { .. }
            ) {
                self.look().await;
            }
        }
    }

    /// Ends clients' watches, which would keep their connections open.
    pub async fn end(&mut self) {
        for name in SERVICES {
            self.0.clear_service_status(name).await;
        }
    }
}
