//! `actorlm.v1.AdminService`.

use std::time::Duration;

use futures_util::{StreamExt, stream};
use tonic::{Request, Response};

use super::convert::{mirror, named, session_info};
use super::{Answer, Service, Streamed, answer, status};
use crate::serve::ApiError;
use crate::serve::proto::actorlm::admin_service_server::AdminService;
use crate::serve::proto::actorlm::*;
use crate::{Admin, Error, SessionId, SortBy};

fn target(session: &str) -> crate::Target {
    session
        .parse::<u64>()
        .map_or_else(|_| session.into(), |number| SessionId::from(number).into())
}

fn done(outcome: Result<(), Error>) -> Answer<Nothing> {
    answer(outcome.map(|()| Nothing {}))
}

impl Service {
    fn admin(&self) -> Admin {
        self.0.runtime.admin()
    }
}

#[tonic::async_trait]
impl AdminService for Service {
    type ListStream = Streamed<SessionInfo>;
    type SubscribeStream = Streamed<Event>;

    async fn get_stats(&self, _: Request<Nothing>) -> Answer<Stats> {
        answer(self.admin().stats().await.map(mirror))
    }

    async fn list(&self, request: Request<ListRequest>) -> Answer<Self::ListStream> {
        let order = match request.get_ref().sort_by.as_str() {
            "" => SortBy::Id,
            name => named("sort_by", name)?,
        };
        let sessions = self.admin().list(order).await.map_err(status)?;
        Ok(Response::new(Box::pin(
            stream::iter(sessions).map(session_info).map(Ok),
        )))
    }

    async fn inspect(&self, request: Request<Target>) -> Answer<SessionInfo> {
        answer(
            self.admin()
                .inspect(target(&request.get_ref().session))
                .await
                .map(session_info),
        )
    }

    async fn cancel(&self, request: Request<Target>) -> Answer<Nothing> {
        done(
            self.admin()
                .cancel(target(&request.get_ref().session))
                .await,
        )
    }

    async fn pause(&self, request: Request<Target>) -> Answer<Nothing> {
        done(self.admin().pause(target(&request.get_ref().session)).await)
    }

    async fn resume(&self, request: Request<Target>) -> Answer<Nothing> {
        done(
            self.admin()
                .resume(target(&request.get_ref().session))
                .await,
        )
    }

    async fn pause_all(&self, _: Request<Nothing>) -> Answer<Nothing> {
        done(self.admin().pause_all().await)
    }

    async fn resume_all(&self, _: Request<Nothing>) -> Answer<Nothing> {
        done(self.admin().resume_all().await)
    }

    async fn set_priority(&self, request: Request<SetPriorityRequest>) -> Answer<Nothing> {
        let SetPriorityRequest { session, priority } = request.into_inner();
        done(self.admin().set_priority(target(&session), priority).await)
    }

    async fn set_token_rate(&self, request: Request<SetTokenRateRequest>) -> Answer<Nothing> {
        let SetTokenRateRequest {
            session,
            token_rate,
        } = request.into_inner();
        done(
            self.admin()
                .set_token_rate(target(&session), token_rate)
                .await,
        )
    }

    async fn set_length_limits(&self, request: Request<SetLengthLimitsRequest>) -> Answer<Nothing> {
        let SetLengthLimitsRequest {
            session,
            length_limits,
        } = request.into_inner();
        done(
            self.admin()
                .set_length_limits(target(&session), mirror(length_limits.unwrap_or_default()))
                .await,
        )
    }

    async fn set_dispatch(&self, request: Request<SetDispatchRequest>) -> Answer<Nothing> {
        done(
            self.admin()
                .set_dispatch(named("dispatch", &request.get_ref().dispatch)?)
                .await,
        )
    }

    async fn park(&self, request: Request<Target>) -> Answer<Nothing> {
        done(self.admin().park(target(&request.get_ref().session)).await)
    }

    async fn restart(&self, request: Request<Target>) -> Answer<Nothing> {
        done(
            self.admin()
                .restart(target(&request.get_ref().session))
                .await,
        )
    }

    async fn crash(&self, request: Request<Target>) -> Answer<Nothing> {
        done(self.admin().crash(target(&request.get_ref().session)).await)
    }

    async fn close(&self, request: Request<Target>) -> Answer<CloseResponse> {
        let closed = self.admin().close(target(&request.get_ref().session)).await;
        answer(closed.map(|len| CloseResponse {
            history_length: len as u64,
        }))
    }

    async fn run_audit(&self, _: Request<Nothing>) -> Answer<Audit> {
        answer(self.admin().audit().await.map(mirror))
    }

    async fn drain(&self, request: Request<DrainRequest>) -> Answer<DrainResponse> {
        let deadline = Duration::try_from_secs_f64(request.get_ref().deadline_seconds);
        let deadline =
            deadline.map_err(|cause| ApiError::invalid(format!("deadline_seconds: {cause}")))?;
        answer(
            self.admin()
                .drain(deadline)
                .await
                .map(|cancelled| DrainResponse {
                    cancelled: cancelled as u64,
                }),
        )
    }

    async fn shut_down(&self, _: Request<Nothing>) -> Answer<Nothing> {
        self.admin().shutdown().await;
        done(Ok(()))
    }

    async fn subscribe(&self, _: Request<Nothing>) -> Answer<Self::SubscribeStream> {
        let events = self.admin().subscribe().await.map_err(status)?;
        let events = stream::unfold(events, async |mut events| {
            Some((Ok(mirror(events.next().await?)), events))
        });
        Ok(Response::new(Box::pin(
            events.take_until(self.0.closing.clone().cancelled_owned()),
        )))
    }

    async fn inject(&self, request: Request<InjectRequest>) -> Answer<Nothing> {
        done(
            self.admin()
                .inject(named("fault", &request.get_ref().fault)?)
                .await,
        )
    }
}
