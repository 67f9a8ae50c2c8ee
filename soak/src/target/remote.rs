//! A server, over gRPC.

use std::path::PathBuf;
use std::sync::Arc;

use actorlm::Error;
use actorlm::serve::proto::actorlm::admin_service_client::AdminServiceClient;
use actorlm::serve::proto::actorlm::content_part::Content;
use actorlm::serve::proto::actorlm::conversation_service_client::ConversationServiceClient;
use actorlm::serve::proto::actorlm::output::Payload;
use actorlm::serve::proto::actorlm::session_service_client::SessionServiceClient;
use actorlm::serve::proto::actorlm::tenant_service_client::TenantServiceClient;
use actorlm::serve::proto::actorlm::{self as proto, Audit, Nothing, Sampling, Stats, TenantInfo};
use actorlm::serve::proto::kakeya::CloseSessionRequest;
use actorlm::serve::proto::kakeya::runtime_service_client::RuntimeServiceClient;
use actorlm::serve::{Connection, connect, connect_about};
use futures_util::stream::BoxStream;
use futures_util::{StreamExt, TryStreamExt, future};
use rustix::process::Signal;
use tonic::{Code, Status};

use super::proxy::Proxy;
use super::{
    AdminCall, CallError, Cause, Origin, Outage, Outcome, Prompt, Server, Target, Token,
    name_suffix,
};
use crate::tenants::{ADMIN_KEY, Counts, Tenants};
use crate::{Failure, Flags, pictures};

pub struct Remote {
    proxy: Proxy,
    tenants: Arc<Tenants>,
    /// One for each tenant.
    clients: Vec<Connection>,
    /// One for each tenant, whose sessions' names it takes.
    admins: Vec<Connection>,
    server: Option<Server>,
    pid: Option<u32>,
}

impl From<Status> for CallError {
    fn from(status: Status) -> Self {
        let says = |failure: Error| status.message() == failure.to_string();
        let cause = match status.code() {
            Code::InvalidArgument => Cause::Invalid,
            Code::Aborted => Cause::Busy,
            Code::NotFound => Cause::Gone,
            Code::FailedPrecondition => Cause::Storage,
            Code::Unavailable if says(Error::Restarted) => Cause::Restarted,
            Code::Internal if says(Error::NonFiniteLogits) => Cause::Row,
            Code::ResourceExhausted if status.message().contains("allocation") => Cause::Allocation,
            _ => Cause::Other,
        };
        Self {
            cause,
            message: format!("{:?}: {}", status.code(), status.message()),
        }
    }
}

fn done<T>(outcome: Result<T, Status>) -> Outcome<()> {
    Ok(outcome.map(drop)?)
}

fn input(token_ids: Vec<u32>) -> Option<proto::Input> {
    Some(proto::Input {
        token_ids,
        text: String::new(),
    })
}

fn named(session: &str) -> proto::Target {
    proto::Target {
        session: session.into(),
    }
}

impl Remote {
    pub async fn connect(
        address: String,
        server: Option<Server>,
        flags: &Flags,
        tenants: Arc<Tenants>,
    ) -> Result<Self, Failure> {
        let proxy = Proxy::to(address.trim_start_matches("http://").into()).await?;
        let proxied = proxy.address.to_string();
        let mut clients = Vec::new();
        let mut admins = Vec::new();
        for name in tenants.names() {
            let (key, admin_key) = match tenants.are_used() {
                true => (Some(name.as_str()), Some(ADMIN_KEY)),
                false => (
                    flags.api_key.as_deref(),
                    flags.admin_key.as_deref().or(flags.api_key.as_deref()),
                ),
            };
            clients.push(connect(&proxied, key)?);
            admins.push(connect_about(&proxied, admin_key, Some(&name))?);
        }
        let remote = Self {
            proxy,
            tenants,
            clients,
            admins,
            server,
            pid: flags.server_pid,
        };
        remote.stats().await.map_err(|call_error| {
            format!("{address}: {call_error}; check --grpc and the keys, and that the server runs")
        })?;
        Ok(remote)
    }

    /// The connection of the tenant that a session or a snapshot belongs to.
    fn client(&self, name: &str) -> Connection {
        self.clients[self.tenants.index_of(name)].clone()
    }

    fn sessions(&self, name: &str) -> SessionServiceClient<Connection> {
        SessionServiceClient::new(self.client(name))
    }

    fn admin_of(&self, name: &str) -> AdminServiceClient<Connection> {
        AdminServiceClient::new(self.admins[self.tenants.index_of(name)].clone())
    }

    fn admin(&self) -> AdminServiceClient<Connection> {
        self.admin_of("")
    }

    async fn is_reachable(&self) -> bool {
        let mut is_reachable = true;
        for (client, admin) in self.clients.iter().zip(&self.admins) {
            is_reachable &= AdminServiceClient::new(admin.clone())
                .get_stats(Nothing {})
                .await
                .is_ok();
            is_reachable &= SessionServiceClient::new(client.clone())
                .get_model(proto::GetModelRequest {})
                .await
                .is_ok();
        }
        is_reachable
    }
}

#[tonic::async_trait]
impl Target for Remote {
    async fn open(&self, agent: usize, origin: Origin<'_>) -> Outcome<String> {
        let client_label = name_suffix(agent);
        let mut sessions = self.sessions(&client_label);
        let opened = match origin {
            Origin::Empty => {
                sessions
                    .create(proto::CreateRequest {
                        client_label,
                        ..Default::default()
                    })
                    .await
            }
            Origin::Fork(parent) => {
                sessions
                    .fork(proto::ForkRequest {
                        session_id: parent.into(),
                        client_label,
                    })
                    .await
            }
            Origin::Snapshot(name) => {
                sessions
                    .load(proto::LoadRequest {
                        name: name.into(),
                        client_label,
                    })
                    .await
            }
        };
        Ok(opened?.into_inner().session_id)
    }

    async fn close(&self, session: &str) -> Outcome<()> {
        done(
            RuntimeServiceClient::new(self.client(session))
                .close_session(CloseSessionRequest {
                    session_id: session.into(),
                })
                .await,
        )
    }

    async fn append(&self, session: &str, tokens: Vec<u32>) -> Outcome<()> {
        done(
            self.sessions(session)
                .append(proto::AppendRequest {
                    session_id: session.into(),
                    input: input(tokens),
                })
                .await,
        )
    }

    async fn generate(
        &self,
        session: &str,
        prompt: Prompt,
        sampling: Sampling,
    ) -> Outcome<BoxStream<'static, Outcome<Token>>> {
        let mut open = self.tenants.open_reply(session, sampling.max_tokens);
        let session_id = session.into();
        let sampling = Some(sampling);
        let started = match prompt {
            Prompt::Tokens(tokens) => {
                let request = proto::CompleteRequest {
                    session_id,
                    input: input(tokens),
                    sampling,
                };
                self.sessions(session).complete(request).await
            }
            Prompt::Picture(image) => {
                let messages = vec![proto::ContentMessage {
                    role: "user".into(),
                    parts: vec![proto::ContentPart {
                        content: Some(Content::Image(image.bytes().into())),
                    }],
                    content: pictures::QUESTION.into(),
                    ..Default::default()
                }];
                let request = proto::ContentChatRequest {
                    session_id,
                    messages,
                    sampling,
                };
                ConversationServiceClient::new(self.client(session))
                    .chat(request)
                    .await
            }
        };
        if started
            .as_ref()
            .is_err_and(|status| [Code::InvalidArgument, Code::Aborted].contains(&status.code()))
        {
            open.acknowledge(Counts::default());
        }
        let outputs = started?.into_inner().map_err(CallError::from);
        let mut token = move |output: proto::Output| match output.payload {
            Some(Payload::Piece(piece)) => Some(Token {
                id: piece.token_id,
                digest: piece.logits_digest,
            }),
            Some(Payload::Done(done)) => {
                open.acknowledge(Counts {
                    prompt: done.prompt_tokens,
                    cached: done.cached_tokens,
                    generated: done.generated_tokens,
                });
                None
            }
            None => None,
        };
        Ok(outputs
            .try_filter_map(move |output| future::ok(token(output)))
            .boxed())
    }

    async fn rewind(&self, session: &str, len: usize) -> Outcome<()> {
        done(
            self.sessions(session)
                .rewind(proto::RewindRequest {
                    session_id: session.into(),
                    length: len as u64,
                })
                .await,
        )
    }

    async fn history(&self, session: &str) -> Outcome<Vec<u32>> {
        Ok(self
            .sessions(session)
            .get_history(proto::GetHistoryRequest {
                session_id: session.into(),
            })
            .await?
            .into_inner()
            .token_ids)
    }

    async fn is_busy(&self, session: &str) -> Outcome<bool> {
        Ok(self
            .admin_of(session)
            .inspect(named(session))
            .await?
            .into_inner()
            .busy)
    }

    async fn save(&self, session: &str, name: &str) -> Outcome<()> {
        done(
            self.sessions(session)
                .save(proto::SaveRequest {
                    session_id: session.into(),
                    name: name.into(),
                    without_kv: false,
                })
                .await,
        )
    }

    async fn delete_snapshot(&self, name: &str) -> Outcome<()> {
        done(
            self.sessions(name)
                .delete_snapshot(proto::DeleteSnapshotRequest { name: name.into() })
                .await,
        )
    }

    async fn list(&self) -> Outcome<Vec<String>> {
        let sessions = self
            .admin()
            .list(proto::ListRequest::default())
            .await?
            .into_inner();
        Ok(sessions
            .try_filter_map(|info| future::ok(info.label))
            .try_collect()
            .await?)
    }

    async fn admin_call(&self, admin_call: AdminCall<'_>) -> Outcome<()> {
        let mut admin = self.admin_of(admin_call.session().unwrap_or_default());
        done(match admin_call {
            AdminCall::Panic(session) => admin.crash(named(session)).await,
            AdminCall::Kill(session) => admin.restart(named(session)).await,
            AdminCall::Park(session) => admin.park(named(session)).await,
            AdminCall::Cancel(session) => admin.cancel(named(session)).await,
            AdminCall::Pause(session) => admin.pause(named(session)).await,
            AdminCall::Resume(session) => admin.resume(named(session)).await,
            AdminCall::PauseAll => admin.pause_all(Nothing {}).await,
            AdminCall::ResumeAll => admin.resume_all(Nothing {}).await,
            AdminCall::SetDispatch(dispatch) => {
                admin
                    .set_dispatch(proto::SetDispatchRequest {
                        dispatch: dispatch.to_string(),
                    })
                    .await
            }
            AdminCall::Inject(fault) => {
                admin
                    .inject(proto::InjectRequest {
                        fault: serde_json::json!(fault).as_str().unwrap_or_default().into(),
                    })
                    .await
            }
        })
    }

    async fn stats(&self) -> Outcome<Stats> {
        Ok(self.admin().get_stats(Nothing {}).await?.into_inner())
    }

    async fn audit(&self) -> Outcome<Audit> {
        Ok(self.admin().run_audit(Nothing {}).await?.into_inner())
    }

    async fn tenants(&self) -> Outcome<Vec<TenantInfo>> {
        let listed = TenantServiceClient::new(self.admins[0].clone())
            .list(Nothing {})
            .await?;
        Ok(listed.into_inner().try_collect().await?)
    }

    async fn cause_outage(&self, outage: Outage) -> Result<(), Failure> {
        let mut address = None;
        if let Some(server) = self
            .server
            .as_ref()
            .filter(|_| outage != Outage::DroppedConnections)
        {
            server
                .end(if outage == Outage::Killed {
                    Signal::KILL
                } else {
                    Signal::TERM
                })
                .await?;
            address = Some(server.start().await?.grpc);
        }
        self.proxy.cut(address);
        // Each channel finds out at its next call that it is broken.
        let pause = std::time::Duration::from_millis(20);
        for _ in 0..500 {
            tokio::time::sleep(pause).await;
            if self.is_reachable().await {
                return Ok(());
            }
        }
        Err("the server did not come back".into())
    }

    async fn stop(&self) {
        if let Some(server) = &self.server {
            let _ = server.end(Signal::TERM).await;
        }
    }

    fn outages(&self) -> &[Outage] {
        &[
            Outage::DroppedConnections,
            Outage::Killed,
            Outage::Terminated,
        ][..if self.server.is_some() { 3 } else { 1 }]
    }

    fn is_remote(&self) -> bool {
        true
    }

    fn is_durable(&self, _: usize) -> bool {
        true
    }

    fn snapshot_path(&self, name: &str) -> Option<PathBuf> {
        let mut folder = self.server.as_ref()?.folder.path().join("snapshots");
        if self.tenants.are_used() {
            folder.push(self.tenants.name_of(name));
        }
        Some(folder.join(format!("{name}.session")))
    }

    fn pid(&self) -> Option<u32> {
        self.server.as_ref().map(Server::pid).or(self.pid)
    }
}
