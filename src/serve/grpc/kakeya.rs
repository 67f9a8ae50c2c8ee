//! `kakeya.v1.RuntimeService`.

use futures_util::StreamExt;
use tonic::{Request, Response};

use super::{Answer, Service, Streamed, answer, new_session_id, open, status};
use crate::serve::proto::kakeya::generate_done::StopReason;
use crate::serve::proto::kakeya::generate_response::Payload;
use crate::serve::proto::kakeya::runtime_service_server::RuntimeService;
use crate::serve::proto::kakeya::*;
use crate::serve::relay::{Summary, Update};
use crate::{FinishReason, Sampling, SessionOptions};

fn done(summary: Summary, max_tokens: u32) -> GenerateDone {
    let stop_reason = match summary.finish_reason {
        FinishReason::Cancelled => StopReason::Cancelled,
        FinishReason::Length if summary.generated_tokens < max_tokens as usize => {
            StopReason::Truncated
        }
        FinishReason::Length => StopReason::MaxTokens,
        _ => StopReason::Eos,
    };
    GenerateDone {
        stop_reason: stop_reason.into(),
        generated_token_count: summary.generated_tokens as u32,
        prefill_duration_seconds: summary.time_to_first_token.as_secs_f64(),
        total_duration_seconds: summary.total_time.as_secs_f64(),
    }
}

#[tonic::async_trait]
impl RuntimeService for Service {
    type GenerateStream = Streamed<GenerateResponse>;

    async fn create_session(
        &self,
        request: Request<CreateSessionRequest>,
    ) -> Answer<CreateSessionResponse> {
        let (caller, request) = open(request);
        let CreateSessionRequest {
            client_label,
            eos_token_ids,
        } = request;
        let session_id = new_session_id(&client_label)?;
        let options = SessionOptions::default()
            .label(&session_id)
            .end_tokens(eos_token_ids);
        answer(
            caller
                .runtime
                .spawn_with(options)
                .await
                .map(|_| CreateSessionResponse { session_id }),
        )
    }

    async fn append_tokens(
        &self,
        request: Request<AppendTokensRequest>,
    ) -> Answer<AppendTokensResponse> {
        let (caller, request) = open(request);
        let AppendTokensRequest {
            session_id,
            token_ids,
        } = request;
        Ok(Response::new(AppendTokensResponse {
            history_length: caller.append(session_id, token_ids.into()).await?,
        }))
    }

    async fn generate(&self, request: Request<GenerateRequest>) -> Answer<Self::GenerateStream> {
        let (caller, request) = open(request);
        let GenerateRequest {
            session_id,
            max_tokens,
            seed,
            temperature,
            top_p,
            top_k,
        } = request;
        let sampling = Sampling::with_temperature(temperature.unwrap_or(0.0))
            .top_p(top_p.unwrap_or(1.0))
            .top_k(top_k.unwrap_or(0));
        let sampling = seed
            .into_iter()
            .fold(sampling.max_tokens(max_tokens as usize), Sampling::seed);
        let session = caller.session(session_id).await?;
        let permit = caller.enqueue(1)?;
        let reply = session.generate(sampling).await.map_err(status)?;
        let responses = caller
            .relay(permit, reply)
            .into_stream()
            .map(move |(_, update)| {
                let payload = match update {
                    Update::Piece(piece) => Payload::TokenId(piece.token),
                    Update::Done(summary) => Payload::Done(done(summary, max_tokens)),
                    Update::Failed(error) => return Err(error.into()),
                };
                Ok(GenerateResponse {
                    payload: Some(payload),
                })
            });
        Ok(Response::new(Box::pin(responses)))
    }

    async fn close_session(
        &self,
        request: Request<CloseSessionRequest>,
    ) -> Answer<CloseSessionResponse> {
        let (caller, request) = open(request);
        let len = caller.close(request.session_id).await?;
        Ok(Response::new(CloseSessionResponse {
            final_history_length: len as u64,
        }))
    }

    async fn get_session_info(
        &self,
        request: Request<GetSessionInfoRequest>,
    ) -> Answer<GetSessionInfoResponse> {
        let (caller, request) = open(request);
        let info = caller.session(request.session_id).await?.info().await;
        answer(info.map(|info| GetSessionInfoResponse {
            history_length: info.history_tokens as u64,
            kv_live_bytes: info.kv_bytes + info.host_bytes,
            idle_seconds: info.idle.as_secs_f64(),
            ..Default::default()
        }))
    }
}
