//! Who has sent a request. Handlers reach sessions, responses and snapshots only through this, and so only their own tenant's.

use std::sync::Arc;

use super::http::TenantResponses;
use super::queue::QueuePermits;
use super::request_log::RequestRecord;
use super::snapshots::TenantSnapshots;
use super::{ApiError, ErrorKind, ServerState};
use crate::Runtime;

pub(super) struct Caller {
    pub server: Arc<ServerState>,
    /// It acts for the caller's tenant.
    pub runtime: Runtime,
    pub responses: TenantResponses,
    pub record: Arc<RequestRecord>,
}

impl Caller {
    pub fn new(
        server: Arc<ServerState>,
        runtime: Runtime,
        record: Arc<RequestRecord>,
    ) -> Arc<Self> {
        Arc::new(Self {
            responses: server.response_store.of_tenant(runtime.tenant.clone()),
            server,
            runtime,
            record,
        })
    }

    pub fn snapshots(&self) -> Result<TenantSnapshots, ApiError> {
        match &self.server.snapshot_folder {
            Some(folder) => Ok(folder.of_tenant(self.runtime.tenant.clone())),
            None => Err(ApiError::new(
                ErrorKind::FailedPrecondition,
                "snapshots need a server with --state-dir",
            )),
        }
    }

    /// Takes places in the request queue, one for each reply or other piece of work.
    pub fn enqueue(&self, count: usize) -> Result<QueuePermits, ApiError> {
        let taken = self.server.queue.take(&self.runtime.tenant, count);
        if taken
            .as_ref()
            .is_err_and(|error| error.kind == ErrorKind::Exhausted)
        {
            self.server.metrics.count_reply(ErrorKind::Exhausted.name());
        }
        taken
    }

    /// Runs the request's handler. With tenants, its work on the thread pools is queued fairly among them.
    pub async fn handle<T>(&self, handler: impl Future<Output = T>) -> T {
        match self.server.settings.tenants_file {
            Some(_) => {
                crate::runtime::workers::on_behalf_of(self.runtime.tenant.clone(), handler).await
            }
            None => handler.await,
        }
    }
}
