//! `actorlm.v1.StorageService`.

use std::time::SystemTime;

use tonic::{Request, Response};

use super::convert::mirror;
use super::{Answer, Service, answer, open};
use crate::serve::proto::actorlm::storage_service_server::StorageService;
use crate::serve::proto::actorlm::*;

#[tonic::async_trait]
impl StorageService for Service {
    async fn get_stats(&self, request: Request<GetStorageStatsRequest>) -> Answer<StorageStats> {
        let (caller, _) = open(request);
        answer(caller.runtime.admin().stats().await.map(mirror))
    }

    async fn list_snapshots(
        &self,
        request: Request<ListSnapshotsRequest>,
    ) -> Answer<ListSnapshotsResponse> {
        let (caller, _) = open(request);
        let listing = caller.snapshots()?.list().await?;
        let snapshots = listing.snapshots.into_iter().map(|listed| SnapshotInfo {
            name: listed.name,
            bytes: listed.bytes,
            saved_unix_seconds: listed
                .saved
                .duration_since(SystemTime::UNIX_EPOCH)
                .unwrap_or_default()
                .as_secs(),
        });
        Ok(Response::new(ListSnapshotsResponse {
            snapshots: snapshots.collect(),
            quota_bytes: listing.quota_bytes,
        }))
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
