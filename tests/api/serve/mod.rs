//! The servers, on the tiny model. `tests/clients` has other people's clients on the default one.

mod cache_keys;
#[cfg(all(unix, feature = "cli"))]
mod command;
mod connections;
mod conversations;
mod dialects;
#[cfg(all(unix, feature = "cli"))]
mod disk;
mod fields;
mod grpc;
mod http;
#[cfg(feature = "vision")]
mod images;
mod limits;
#[cfg(all(unix, feature = "cli"))]
mod process;
#[cfg(all(target_os = "linux", feature = "cli"))]
mod resources;
mod responses;
mod scoring;
#[cfg(all(unix, feature = "cli"))]
mod tenants;

use actorlm::Runtime;
use actorlm::serve::proto::actorlm::admin_service_client::AdminServiceClient;
use actorlm::serve::proto::actorlm::session_service_client::SessionServiceClient;
use actorlm::serve::proto::kakeya::runtime_service_client::RuntimeServiceClient;
use actorlm::serve::proto::kakeya::{self, generate_response::Payload};
use actorlm::serve::{Connection, Server, Settings, connect};
use tonic::Status;

#[derive(Clone)]
struct Client {
    runtime: RuntimeServiceClient<Connection>,
    sessions: SessionServiceClient<Connection>,
    admin: AdminServiceClient<Connection>,
}

impl Client {
    fn new(address: &str, key: Option<&str>) -> Self {
        let connection = connect(address, key).unwrap();
        Self {
            runtime: RuntimeServiceClient::new(connection.clone()),
            sessions: SessionServiceClient::new(connection.clone()),
            admin: AdminServiceClient::new(connection),
        }
    }

    async fn open(
        &mut self,
        token_ids: Vec<u32>,
        eos_token_ids: Vec<u32>,
    ) -> Result<String, Status> {
        let request = kakeya::CreateSessionRequest {
            client_label: "a test".into(),
            eos_token_ids,
        };
        let session_id = self
            .runtime
            .create_session(request)
            .await?
            .into_inner()
            .session_id;
        self.runtime
            .append_tokens(kakeya::AppendTokensRequest {
                session_id: session_id.clone(),
                token_ids,
            })
            .await?;
        Ok(session_id)
    }

    async fn start(
        &mut self,
        session: &str,
        max_tokens: u32,
    ) -> Result<tonic::Streaming<kakeya::GenerateResponse>, Status> {
        let request = kakeya::GenerateRequest {
            session_id: session.into(),
            max_tokens,
            ..Default::default()
        };
        Ok(self.runtime.generate(request).await?.into_inner())
    }

    async fn generate(
        &mut self,
        session: &str,
        max_tokens: u32,
    ) -> Result<(Vec<u32>, i32), Status> {
        read(self.start(session, max_tokens).await?).await
    }
}

/// The tokens and the stop reason. Like Kakeya's clients, it hangs up right after `done`.
async fn read(
    mut stream: tonic::Streaming<kakeya::GenerateResponse>,
) -> Result<(Vec<u32>, i32), Status> {
    let mut tokens = Vec::new();
    loop {
        match stream.message().await?.unwrap().payload.unwrap() {
            Payload::TokenId(token) => tokens.push(token),
            Payload::Done(done) => return Ok((tokens, done.stop_reason)),
            Payload::Truncated(_) => panic!("history was dropped"),
        }
    }
}

/// The HTTP and the gRPC address. It serves until the test ends.
async fn serve(runtime: &Runtime, change: impl FnOnce(&mut Settings)) -> (String, String) {
    let mut settings = Settings::default();
    let runtime = runtime.clone();
    settings.http.set_port(0);
    settings.grpc.set_port(0);
    change(&mut settings);
    let server = Server::bind(settings).await.unwrap();
    let addresses = (
        server.http_addr().to_string(),
        server.grpc_addr().to_string(),
    );
    tokio::spawn(server.run(runtime, std::future::pending()));
    addresses
}
