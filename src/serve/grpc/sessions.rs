//! `actorlm.v1.SessionService`.

use futures_util::StreamExt;
use tonic::{Request, Response, Status};

use super::{Answer, Service, Streamed, answer, convert, new_session_id, status};
use crate::serve::proto::actorlm::session_service_server::SessionService;
use crate::serve::proto::actorlm::*;
use crate::serve::relay::QueuePermits;
use crate::{Error, Reply, Session};

pub(super) fn opened(session: Result<Session, Error>) -> Answer<Opened> {
    answer(session.map(|session| Opened {
        session_id: session.label().expect("it was given one").into(),
    }))
}

fn sampling(given: Option<Sampling>) -> Result<crate::Sampling, Status> {
    given.unwrap_or_default().try_into().map_err(status)
}

impl Service {
    fn stream(
        &self,
        permit: QueuePermits,
        reply: Result<Reply, Error>,
    ) -> Answer<Streamed<Output>> {
        let updates = self
            .0
            .relay(permit, vec![reply.map_err(status)?])
            .into_stream();
        Ok(Response::new(Box::pin(updates.map(|(_, update)| {
            convert::output(update).map_err(status)
        }))))
    }
}

#[tonic::async_trait]
impl SessionService for Service {
    type CompleteStream = Streamed<Output>;
    type ChatStream = Streamed<Output>;

    async fn get_model(&self, _: Request<GetModelRequest>) -> Answer<GetModelResponse> {
        Ok(Response::new(GetModelResponse {
            name: self.0.settings.model_name.clone(),
            vocab_size: self.0.runtime.vocab_size() as u32,
            max_context: self.0.runtime.max_context() as u64,
        }))
    }

    async fn tokenize(&self, request: Request<TokenizeRequest>) -> Answer<TokenizeResponse> {
        let _permit = self.0.enqueue(1)?;
        let tokens = self.0.runtime.tokenize_bounded(request.into_inner().text);
        answer(tokens.await.map(|token_ids| TokenizeResponse { token_ids }))
    }

    async fn detokenize(&self, request: Request<DetokenizeRequest>) -> Answer<DetokenizeResponse> {
        let _permit = self.0.enqueue(1)?;
        let text = self
            .0
            .runtime
            .detokenize_bounded(request.into_inner().token_ids);
        answer(text.await.map(|text| DetokenizeResponse { text }))
    }

    async fn create(&self, request: Request<CreateRequest>) -> Answer<Opened> {
        let id = new_session_id(&request.get_ref().client_label)?;
        opened(
            self.0
                .runtime
                .spawn_with(convert::options(request.into_inner())?.label(id))
                .await,
        )
    }

    async fn append(&self, request: Request<AppendRequest>) -> Answer<HistoryLength> {
        let AppendRequest { session_id, input } = request.into_inner();
        Ok(Response::new(HistoryLength {
            history_length: Service::append(self, session_id, convert::input(input)?).await?,
        }))
    }

    async fn complete(&self, request: Request<CompleteRequest>) -> Answer<Self::CompleteStream> {
        let request = request.into_inner();
        let session = self.session(request.session_id).await?;
        let permit = self.0.enqueue(1)?;
        self.stream(
            permit,
            session
                .complete(convert::input(request.input)?, sampling(request.sampling)?)
                .await,
        )
    }

    async fn chat(&self, request: Request<ChatRequest>) -> Answer<Self::ChatStream> {
        let request = request.into_inner();
        let session = self.session(request.session_id).await?;
        let permit = self.0.enqueue(1)?;
        let messages = request
            .messages
            .into_iter()
            .map(convert::read_message)
            .collect::<Result<Vec<_>, _>>()?;
        self.stream(
            permit,
            session.chat(messages, sampling(request.sampling)?).await,
        )
    }

    async fn get_history(&self, request: Request<GetHistoryRequest>) -> Answer<GetHistoryResponse> {
        let session = self.session(request.into_inner().session_id).await?;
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
        let ForkRequest {
            session_id,
            client_label,
        } = request.into_inner();
        opened(
            self.session(session_id)
                .await?
                .fork_as(new_session_id(&client_label)?)
                .await,
        )
    }

    async fn rewind(&self, request: Request<RewindRequest>) -> Answer<HistoryLength> {
        let RewindRequest { session_id, length } = request.into_inner();
        answer(
            self.session(session_id)
                .await?
                .rewind(length as usize)
                .await
                .map(|()| HistoryLength {
                    history_length: length,
                }),
        )
    }

    async fn save(&self, request: Request<SaveRequest>) -> Answer<SaveResponse> {
        let SaveRequest {
            session_id,
            name,
            without_kv,
        } = request.into_inner();
        let folder = self.snapshots()?;
        let session = self.session(session_id).await?;
        let _permit = self.0.enqueue(1)?;
        let saved = folder.save(session, name, !without_kv).await;
        answer(saved.map(|()| SaveResponse {}))
    }

    async fn load(&self, request: Request<LoadRequest>) -> Answer<Opened> {
        let LoadRequest { name, client_label } = request.into_inner();
        let path = self.snapshots()?.existing(&name)?;
        let _permit = self.0.enqueue(1)?;
        opened(
            self.0
                .runtime
                .load_as(path, new_session_id(&client_label)?)
                .await,
        )
    }

    async fn delete_snapshot(
        &self,
        request: Request<DeleteSnapshotRequest>,
    ) -> Answer<DeleteSnapshotResponse> {
        self.snapshots()?.delete(&request.get_ref().name)?;
        Ok(Response::new(DeleteSnapshotResponse {}))
    }
}
