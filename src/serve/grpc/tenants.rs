//! `actorlm.v1.TenantService`.

use futures_util::{StreamExt, stream};
use tonic::{Request, Response};

use super::admin::{deadline, done};
use super::convert::{mirror, session_info};
use super::{Answer, Service, Streamed, answer, open, status};
use crate::serve::proto::actorlm::tenant_service_server::TenantService;
use crate::serve::proto::actorlm::*;
use crate::serve::{ApiError, ErrorKind};

#[tonic::async_trait]
impl TenantService for Service {
    type ListStream = Streamed<TenantInfo>;
    type ListSessionsStream = Streamed<TenantSession>;

    async fn list(&self, request: Request<Nothing>) -> Answer<Self::ListStream> {
        let (caller, _) = open(request);
        let tenants = caller.admin().tenants().await.map_err(status)?;
        let describe = move |info: crate::TenantInfo| TenantInfo {
            requests: caller.server.queue.len_of(&info.name) as u64,
            ..mirror(info)
        };
        Ok(Response::new(Box::pin(
            stream::iter(tenants).map(describe).map(Ok),
        )))
    }

    async fn list_sessions(
        &self,
        request: Request<ListTenantSessionsRequest>,
    ) -> Answer<Self::ListSessionsStream> {
        let (caller, request) = open(request);
        let mut sessions = caller.list_sessions(&request.sort_by).await?;
        if let Some(tenant) = request.tenant {
            caller
                .runtime
                .engine
                .tenants()
                .get(&tenant)
                .map_err(status)?;
            sessions.retain(|session| session.tenant == tenant);
        }
        sessions.truncate(request.limit.map_or(usize::MAX, |limit| limit as usize));
        let describe = |info: crate::SessionInfo| TenantSession {
            tenant: info.tenant.clone(),
            session: Some(session_info(info)),
        };
        Ok(Response::new(Box::pin(
            stream::iter(sessions).map(describe).map(Ok),
        )))
    }

    async fn pause(&self, request: Request<TenantName>) -> Answer<Nothing> {
        let (caller, request) = open(request);
        done(caller.admin().pause_tenant(&request.tenant).await)
    }

    async fn resume(&self, request: Request<TenantName>) -> Answer<Nothing> {
        let (caller, request) = open(request);
        done(caller.admin().resume_tenant(&request.tenant).await)
    }

    async fn drain(&self, request: Request<DrainTenantRequest>) -> Answer<DrainResponse> {
        let (caller, request) = open(request);
        let drained = caller
            .admin()
            .drain_tenant(&request.tenant, deadline(request.deadline_seconds)?)
            .await;
        answer(drained.map(|cancelled| DrainResponse {
            cancelled: cancelled as u64,
        }))
    }

    async fn erase(&self, request: Request<TenantName>) -> Answer<Usage> {
        let (caller, request) = open(request);
        answer(
            caller
                .server
                .erase_tenant(&request.tenant)
                .await
                .map(mirror),
        )
    }

    async fn reload(&self, request: Request<Nothing>) -> Answer<Nothing> {
        let (caller, _) = open(request);
        let reloaded = caller.server.reload_tenants().await.map(|()| Nothing {});
        answer(reloaded.map_err(|cause| ApiError::new(ErrorKind::FailedPrecondition, cause)))
    }
}
