//! `actorlm.v1.SessionService`.

use std::sync::Arc;

use futures_util::StreamExt;
use tonic::{Request, Response, Status};

use super::{Answer, Service, Streamed, answer, convert, new_session_id, open, status};
use crate::serve::Caller;
use crate::serve::proto::actorlm::session_service_server::SessionService;
use crate::serve::proto::actorlm::*;
use crate::serve::queue::QueuePermits;
use crate::{Error, Reply};

pub(super) fn sampling(given: Option<Sampling>) -> Result<crate::Sampling, Status> {
    given.unwrap_or_default().try_into().map_err(status)
}

impl Caller {
    pub(super) fn stream(
        self: &Arc<Self>,
        permit: QueuePermits,
        reply: Result<Reply, Error>,
    ) -> Answer<Streamed<Output>> {
        let updates = self.relay(permit, reply.map_err(status)?).into_stream();
        Ok(Response::new(Box::pin(updates.map(|(_, update)| {
            convert::output(update).map_err(status)
        }))))
    }
}

#[tonic::async_trait]
impl SessionService for Service {
    type CompleteStream = Streamed<Output>;
    type ChatStream = Streamed<Output>;

    async fn get_model(&self, request: Request<GetModelRequest>) -> Answer<GetModelResponse> {
        let (caller, _) = open(request);
        Ok(Response::new(GetModelResponse {
            name: caller.server.settings.model_name.clone(),
            vocab_size: caller.runtime.vocab_size() as u32,
            max_context: caller.runtime.max_context() as u64,
        }))
    }

    async fn tokenize(&self, request: Request<TokenizeRequest>) -> Answer<TokenizeResponse> {
        let (caller, request) = open(request);
        let _permit = caller.enqueue(1)?;
        let tokens = caller.runtime.tokenize_bounded(request.text);
        answer(tokens.await.map(|token_ids| TokenizeResponse { token_ids }))
    }

    async fn detokenize(&self, request: Request<DetokenizeRequest>) -> Answer<DetokenizeResponse> {
        let (caller, request) = open(request);
        let _permit = caller.enqueue(1)?;
        let text = caller.runtime.detokenize_bounded(request.token_ids);
        answer(text.await.map(|text| DetokenizeResponse { text }))
    }

    async fn create(&self, request: Request<CreateRequest>) -> Answer<Opened> {
        let (caller, request) = open(request);
        let id = new_session_id(&request.client_label)?;
        caller.opened(
            caller
                .runtime
                .spawn_with(convert::options(request)?.label(id))
                .await,
        )
    }

    async fn append(&self, request: Request<AppendRequest>) -> Answer<HistoryLength> {
        let (caller, request) = open(request);
        let AppendRequest { session_id, input } = request;
        Ok(Response::new(HistoryLength {
            history_length: caller.append(session_id, convert::input(input)?).await?,
        }))
    }

    async fn complete(&self, request: Request<CompleteRequest>) -> Answer<Self::CompleteStream> {
        let (caller, request) = open(request);

        let session = caller.session(request.session_id).await?;
        let permit = caller.enqueue(1)?;
        caller.stream(
            permit,
            session
                .complete(convert::input(request.input)?, sampling(request.sampling)?)
                .await,
        )
    }

    async fn chat(&self, request: Request<ChatRequest>) -> Answer<Self::ChatStream> {
        let (caller, request) = open(request);

        let session = caller.session(request.session_id).await?;
        let permit = caller.enqueue(1)?;
        let messages = request
            .messages
            .into_iter()
            .map(convert::read_message)
            .collect::<Result<Vec<_>, _>>()?;
        caller.stream(
            permit,
            session.chat(messages, sampling(request.sampling)?).await,
        )
    }

    async fn get_history(&self, request: Request<GetHistoryRequest>) -> Answer<GetHistoryResponse> {
        let (caller, request) = open(request);
        let session = caller.session(request.session_id).await?;
        let messages = session
            .messages()
            .into_iter()
            .map(convert::write_message)
            .collect();
        answer(session.history().await.map(|token_ids| GetHistoryResponse {
            token_ids,
            messages,
        }))
    }

    async fn fork(&self, request: Request<ForkRequest>) -> Answer<Opened> {
        let (caller, request) = open(request);
        let ForkRequest {
            session_id,
            client_label,
        } = request;
        caller.opened(
            caller
                .session(session_id)
                .await?
                .fork_as(new_session_id(&client_label)?)
                .await,
        )
    }

    async fn rewind(&self, request: Request<RewindRequest>) -> Answer<HistoryLength> {
        let (caller, request) = open(request);
        let RewindRequest { session_id, length } = request;
        answer(
            caller
                .session(session_id)
                .await?
                .rewind(length as usize)
                .await
                .map(|()| HistoryLength {
                    history_length: length,
                }),
        )
    }

    async fn save(&self, request: Request<SaveRequest>) -> Answer<SaveResponse> {
        let (caller, request) = open(request);
        let SaveRequest {
            session_id,
            name,
            without_kv,
        } = request;
        let folder = caller.snapshots()?;
        let session = caller.session(session_id).await?;
        let _permit = caller.enqueue(1)?;
        let saved = folder.save(session, name, !without_kv).await;
        answer(saved.map(|()| SaveResponse {}))
    }

    async fn load(&self, request: Request<LoadRequest>) -> Answer<Opened> {
        let (caller, request) = open(request);
        let LoadRequest { name, client_label } = request;
        let path = caller.snapshots()?.existing(&name)?;
        let _permit = caller.enqueue(1)?;
        caller.opened(
            caller
                .runtime
                .load_as(path, new_session_id(&client_label)?)
                .await,
        )
    }

    async fn delete_snapshot(
        &self,
        request: Request<DeleteSnapshotRequest>,
    ) -> Answer<DeleteSnapshotResponse> {
        let (caller, request) = open(request);
        caller.snapshots()?.delete(&request.name).await?;
        Ok(Response::new(DeleteSnapshotResponse {}))
    }
}
