//! `actorlm bench --grpc`: the same load from clients of a server, each on a connection of its own.

use std::time::Instant;

use actorlm::serve::proto::actorlm::GetModelRequest;
use actorlm::serve::proto::actorlm::session_service_client::SessionServiceClient;
use actorlm::serve::proto::kakeya::generate_response::Payload;
use actorlm::serve::proto::kakeya::runtime_service_client::RuntimeServiceClient;
use actorlm::serve::proto::kakeya::*;
use actorlm::serve::{Connection, connect};
use tonic::Status;

use super::{Flags, Run, random_prompt};
use crate::{Failure, all};

#[derive(Clone)]
struct Client {
    service: RuntimeServiceClient<Connection>,
    request: GenerateRequest,
}

impl Client {
    /// When each token arrived.
    async fn generate(
        mut self,
        token_ids: Vec<u32>,
        tokens: usize,
    ) -> Result<Vec<Instant>, Status> {
        let mut arrivals = Vec::with_capacity(tokens);
        if !token_ids.is_empty() {
            self.service
                .append_tokens(AppendTokensRequest {
                    session_id: self.request.session_id.clone(),
                    token_ids,
                })
                .await?;
        }
        if tokens > 0 {
            let mut responses = self
                .service
                .generate(GenerateRequest {
                    max_tokens: tokens as u32,
                    ..self.request
                })
                .await?
                .into_inner();
            while let Some(GenerateResponse {
                payload: Some(Payload::TokenId(_)),
            }) = responses.message().await?
            {
                arrivals.push(Instant::now());
            }
        }
        Ok(arrivals)
    }
}

pub async fn measure(
    address: &str,
    flags: &Flags,
    count: usize,
    generate: usize,
) -> Result<Run, Failure> {
    let connection = || connect(address, flags.api_key.as_deref());
    let model = SessionServiceClient::new(connection()?)
        .get_model(GetModelRequest {})
        .await;
    let vocab_size = model
        .map_err(|status| {
            format!(
                "{address}: {}; check --grpc and --api-key",
                status.message()
            )
        })?
        .get_ref()
        .vocab_size;
    let mut clients = Vec::new();
    for _ in 0..count {
        let mut service = RuntimeServiceClient::new(connection()?);
        let session_id = service
            .create_session(CreateSessionRequest::default())
            .await?
            .into_inner()
            .session_id;
        let prompt = random_prompt(&session_id, flags.prompt, vocab_size as usize);
        let request = GenerateRequest {
            session_id,
            seed: Some(1),
            temperature: Some(flags.temperature),
            top_p: Some(flags.top_p),
            ..Default::default()
        };
        clients.push((Client { service, request }, prompt));
    }
    let started = Instant::now();
    let first_tokens = all(clients
        .iter()
        .cloned()
        .map(|(client, prompt)| client.generate(prompt, 1)))
    .await?
    .concat();
    let arrivals = all(clients
        .iter()
        .map(|(client, _)| client.clone().generate(Vec::new(), generate - 1)))
    .await?;
    let mut kv_bytes = 0;
    for (
        Client {
            mut service,
            request: GenerateRequest { session_id, .. },
        },
        _,
    ) in clients
    {
        kv_bytes += service
            .get_session_info(GetSessionInfoRequest {
                session_id: session_id.clone(),
            })
            .await?
            .get_ref()
            .kv_live_bytes;
        service
            .close_session(CloseSessionRequest { session_id })
            .await?;
    }
    Ok(Run::new(
        first_tokens
            .iter()
            .map(|arrival| *arrival - started)
            .collect(),
        &arrivals,
        kv_bytes,
    ))
}
