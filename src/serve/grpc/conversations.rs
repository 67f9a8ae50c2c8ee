//! `actorlm.v1.ConversationService`.

use tonic::{Request, Response, Status};

use super::convert::{self, mirror};
use super::sessions::sampling;
use super::{Answer, Service, Streamed, answer, new_session_id, open, status};
use crate::serve::Caller;
use crate::serve::proto::actorlm::conversation_service_server::ConversationService;
use crate::serve::proto::actorlm::*;
use crate::{Error, Message, Session, SessionOptions};

fn setup(session: &Session) -> ConversationSetup {
    ConversationSetup {
        system: session.system(),
        tools: session
            .tools()
            .into_iter()
            .map(convert::write_tool)
            .collect(),
        overflow: mirror(session.overflow()),
    }
}

impl Caller {
    /// Images are hashed, so large ones are read off the async threads.
    async fn read_messages(&self, given: Vec<ContentMessage>) -> Result<Vec<Message>, Status> {
        let bytes = given.iter().map(prost::Message::encoded_len).sum();
        let read = move || {
            given
                .into_iter()
                .map(convert::read_content_message)
                .collect()
        };
        self.server.intake.run(bytes, read).await.map_err(status)
    }

    /// Runs `work` on a session, and counts it as a request that waits.
    async fn with_session<T>(
        &self,
        id: String,
        work: impl AsyncFnOnce(Session) -> Result<T, Error>,
    ) -> Answer<T> {
        let session = self.session(id).await?;
        let _permit = self.enqueue(1)?;
        answer(work(session).await)
    }
}

#[tonic::async_trait]
impl ConversationService for Service {
    type ChatStream = Streamed<Output>;

    async fn chat(&self, request: Request<ContentChatRequest>) -> Answer<Self::ChatStream> {
        let (caller, request) = open(request);
        let session = caller.session(request.session_id).await?;
        let permit = caller.enqueue(1)?;
        let messages = caller.read_messages(request.messages).await?;
        caller.stream(
            permit,
            session.chat(messages, sampling(request.sampling)?).await,
        )
    }

    async fn get_messages(
        &self,
        request: Request<ConversationRequest>,
    ) -> Answer<GetMessagesResponse> {
        let (caller, request) = open(request);
        let messages = caller.session(request.session_id).await?.messages();
        Ok(Response::new(GetMessagesResponse {
            messages: messages
                .into_iter()
                .map(convert::write_content_message)
                .collect(),
        }))
    }

    async fn create(&self, request: Request<CreateConversationRequest>) -> Answer<Opened> {
        let (caller, request) = open(request);
        let CreateConversationRequest {
            session,
            overflow,
            cache_salt,
        } = request;
        let session = session.unwrap_or_default();
        let id = new_session_id(&session.client_label)?;
        let mut options = convert::options(session)?.label(id);
        if let Some(name) = overflow {
            options = options.overflow(convert::named("overflow", &name)?);
        }
        let options = cache_salt
            .into_iter()
            .fold(options, SessionOptions::cache_salt);
        caller.opened(caller.runtime.spawn_with(options).await)
    }

    async fn get_setup(&self, request: Request<ConversationRequest>) -> Answer<ConversationSetup> {
        let (caller, request) = open(request);
        let session = caller.session(request.session_id).await?;
        Ok(Response::new(setup(&session)))
    }

    async fn set_system(&self, request: Request<SetSystemRequest>) -> Answer<ConversationSetup> {
        let (caller, request) = open(request);
        let SetSystemRequest { session_id, system } = request;
        caller
            .with_session(session_id, async move |session| {
                session.set_system(system.as_deref()).await?;
                Ok(setup(&session))
            })
            .await
    }

    async fn set_tools(&self, request: Request<SetToolsRequest>) -> Answer<ConversationSetup> {
        let (caller, request) = open(request);
        let SetToolsRequest { session_id, tools } = request;
        let tools = tools
            .into_iter()
            .map(convert::read_tool)
            .collect::<Result<_, _>>()?;
        caller
            .with_session(session_id, async move |session| {
                session.set_tools(tools).await?;
                Ok(setup(&session))
            })
            .await
    }

    async fn set_overflow(
        &self,
        request: Request<SetOverflowRequest>,
    ) -> Answer<ConversationSetup> {
        let (caller, request) = open(request);
        let SetOverflowRequest {
            session_id,
            overflow,
        } = request;
        let policy = convert::named("overflow", &overflow)?;
        caller
            .with_session(session_id, async move |session| {
                session.set_overflow(policy).await?;
                Ok(setup(&session))
            })
            .await
    }

    async fn add_messages(
        &self,
        request: Request<AddMessagesRequest>,
    ) -> Answer<AddMessagesResponse> {
        let (caller, request) = open(request);
        let AddMessagesRequest {
            session_id,
            messages,
        } = request;
        let messages = caller.read_messages(messages).await?;
        caller
            .with_session(session_id, async move |session| {
                session.add_messages(messages).await?;
                Ok(AddMessagesResponse {})
            })
            .await
    }

    async fn undo(&self, request: Request<ConversationRequest>) -> Answer<UndoResponse> {
        let (caller, request) = open(request);
        caller
            .with_session(request.session_id, async |session| {
                let undone = session.undo().await?;
                Ok(UndoResponse {
                    messages: undone
                        .into_iter()
                        .map(convert::write_content_message)
                        .collect(),
                })
            })
            .await
    }

    async fn compact(&self, request: Request<ConversationRequest>) -> Answer<CompactResponse> {
        let (caller, request) = open(request);
        let record = caller.record.clone();
        caller
            .with_session(request.session_id, async move |session| {
                let compaction = session.compact().await?;
                record.add_tokens(
                    compaction.prompt_tokens,
                    compaction.cached_tokens,
                    compaction.generated_tokens,
                );
                Ok(CompactResponse {
                    summary: compaction.summary,
                    messages: compaction.messages as u64,
                    prompt_tokens: compaction.prompt_tokens as u64,
                    generated_tokens: compaction.generated_tokens as u64,
                    cached_tokens: compaction.cached_tokens as u64,
                })
            })
            .await
    }

    async fn score(&self, request: Request<ScoreRequest>) -> Answer<ScoreResponse> {
        let (caller, request) = open(request);
        let ScoreRequest {
            session_id,
            input,
            top_logprobs,
        } = request;
        let input = convert::input(input).map_err(status)?;
        caller
            .with_session(session_id, async move |session| {
                let scores = session.score_with_top(input, top_logprobs as usize).await?;
                let tokens = scores.into_iter().map(|score| ScoredToken {
                    token_id: score.token,
                    logprob: score.logprob,
                    top_logprobs: convert::write_logprobs(&score.top_logprobs),
                    logits_digest: score.logits_digest,
                });
                Ok(ScoreResponse {
                    tokens: tokens.collect(),
                })
            })
            .await
    }

    async fn load_migrating(&self, request: Request<LoadRequest>) -> Answer<Opened> {
        let (caller, request) = open(request);
        let LoadRequest { name, client_label } = request;
        let path = caller.snapshots()?.existing(&name)?;
        let id = new_session_id(&client_label)?;
        let _permit = caller.enqueue(1)?;
        caller.opened(caller.runtime.load_migrating(path, Some(&id)).await)
    }
}
