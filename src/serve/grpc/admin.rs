//! `actorlm.v1.AdminService`.

use std::time::Duration;

use futures_util::{StreamExt, stream};
use tonic::{Request, Response};

use super::convert::{mirror, named, session_info};
use super::{Answer, Service, Streamed, answer, open, status};
use crate::serve::proto::actorlm::admin_service_server::AdminService;
use crate::serve::proto::actorlm::*;
use crate::serve::{ApiError, Caller};
use crate::{Admin, Error, SessionId, SortBy};

fn target(session: &str) -> crate::Target {
    session
        .parse::<u64>()
        .map_or_else(|_| session.into(), |number| SessionId::from(number).into())
}

pub(super) fn done(outcome: Result<(), Error>) -> Answer<Nothing> {
    answer(outcome.map(|()| Nothing {}))
}

pub(super) fn deadline(seconds: f64) -> Result<Duration, ApiError> {
    Duration::try_from_secs_f64(seconds)
        .map_err(|cause| ApiError::invalid(format!("deadline_seconds: {cause}")))
}

/// The released message has no field for a tenant, so its name goes where a session's label would.
fn write_event(event: crate::Event) -> Event {
    let mut fields = serde_json::json!(event);
    if let Some(tenant) = fields.get("tenant").cloned() {
        fields["label"] = tenant;
    }
    mirror(fields)
}

impl Caller {
    pub(super) fn admin(&self) -> Admin {
        self.runtime.admin()
    }

    pub(super) async fn list_sessions(
        &self,
        sort_by: &str,
    ) -> Result<Vec<crate::SessionInfo>, ApiError> {
        let order = match sort_by {
            "" => SortBy::Id,
            name => named("sort_by", name)?,
        };
        Ok(self.admin().list(order).await?)
    }
}

#[tonic::async_trait]
impl AdminService for Service {
    type ListStream = Streamed<SessionInfo>;
    type SubscribeStream = Streamed<Event>;

    async fn get_stats(&self, request: Request<Nothing>) -> Answer<Stats> {
        let (caller, _) = open(request);
        answer(caller.admin().stats().await.map(mirror))
    }

    async fn list(&self, request: Request<ListRequest>) -> Answer<Self::ListStream> {
        let (caller, request) = open(request);
        let sessions = caller.list_sessions(&request.sort_by).await?;
        Ok(Response::new(Box::pin(
            stream::iter(sessions).map(session_info).map(Ok),
        )))
    }

    async fn inspect(&self, request: Request<Target>) -> Answer<SessionInfo> {
        let (caller, request) = open(request);
        answer(
            caller
                .admin()
                .inspect(target(&request.session))
                .await
                .map(session_info),
        )
    }

    async fn cancel(&self, request: Request<Target>) -> Answer<Nothing> {
        let (caller, request) = open(request);
        done(caller.admin().cancel(target(&request.session)).await)
    }

    async fn pause(&self, request: Request<Target>) -> Answer<Nothing> {
        let (caller, request) = open(request);
        done(caller.admin().pause(target(&request.session)).await)
    }

    async fn resume(&self, request: Request<Target>) -> Answer<Nothing> {
        let (caller, request) = open(request);
        done(caller.admin().resume(target(&request.session)).await)
    }

    async fn pause_all(&self, request: Request<Nothing>) -> Answer<Nothing> {
        let (caller, _) = open(request);
        done(caller.admin().pause_all().await)
    }

    async fn resume_all(&self, request: Request<Nothing>) -> Answer<Nothing> {
        let (caller, _) = open(request);
        done(caller.admin().resume_all().await)
    }

    async fn set_priority(&self, request: Request<SetPriorityRequest>) -> Answer<Nothing> {
        let (caller, request) = open(request);
        let SetPriorityRequest { session, priority } = request;
        done(
            caller
                .admin()
                .set_priority(target(&session), priority)
                .await,
        )
    }

    async fn set_token_rate(&self, request: Request<SetTokenRateRequest>) -> Answer<Nothing> {
        let (caller, request) = open(request);
        let SetTokenRateRequest {
            session,
            token_rate,
        } = request;
        done(
            caller
                .admin()
                .set_token_rate(target(&session), token_rate)
                .await,
        )
    }

    async fn set_length_limits(&self, request: Request<SetLengthLimitsRequest>) -> Answer<Nothing> {
        let (caller, request) = open(request);
        let SetLengthLimitsRequest {
            session,
            length_limits,
        } = request;
        done(
            caller
                .admin()
                .set_length_limits(target(&session), mirror(length_limits.unwrap_or_default()))
                .await,
        )
    }

    async fn set_dispatch(&self, request: Request<SetDispatchRequest>) -> Answer<Nothing> {
        let (caller, request) = open(request);
        done(
            caller
                .admin()
                .set_dispatch(named("dispatch", &request.dispatch)?)
                .await,
        )
    }

    async fn park(&self, request: Request<Target>) -> Answer<Nothing> {
        let (caller, request) = open(request);
        done(caller.admin().park(target(&request.session)).await)
    }

    async fn restart(&self, request: Request<Target>) -> Answer<Nothing> {
        let (caller, request) = open(request);
        done(caller.admin().restart(target(&request.session)).await)
    }

    async fn crash(&self, request: Request<Target>) -> Answer<Nothing> {
        let (caller, request) = open(request);
        done(caller.admin().crash(target(&request.session)).await)
    }

    async fn close(&self, request: Request<Target>) -> Answer<CloseResponse> {
        let (caller, request) = open(request);
        let closed = caller.admin().close(target(&request.session)).await;
        answer(closed.map(|len| CloseResponse {
            history_length: len as u64,
        }))
    }

    async fn run_audit(&self, request: Request<Nothing>) -> Answer<Audit> {
        let (caller, _) = open(request);
        answer(caller.admin().audit().await.map(mirror))
    }

    async fn drain(&self, request: Request<DrainRequest>) -> Answer<DrainResponse> {
        let (caller, request) = open(request);
        let deadline = deadline(request.deadline_seconds)?;
        answer(
            caller
                .admin()
                .drain(deadline)
                .await
                .map(|cancelled| DrainResponse {
                    cancelled: cancelled as u64,
                }),
        )
    }

    async fn shut_down(&self, request: Request<Nothing>) -> Answer<Nothing> {
        let (caller, _) = open(request);
        caller.admin().shutdown().await;
        done(Ok(()))
    }

    async fn subscribe(&self, request: Request<Nothing>) -> Answer<Self::SubscribeStream> {
        let (caller, _) = open(request);
        let events = caller.admin().subscribe().await.map_err(status)?;
        let events = stream::unfold(events, async |mut events| {
            Some((Ok(write_event(events.next().await?)), events))
        });
        Ok(Response::new(Box::pin(events.take_until(
            caller.server.closing.clone().cancelled_owned(),
        ))))
    }

    async fn inject(&self, request: Request<InjectRequest>) -> Answer<Nothing> {
        let (caller, request) = open(request);
        done(caller.admin().inject(named("fault", &request.fault)?).await)
    }
}
