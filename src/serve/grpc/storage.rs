//! `actorlm.v1.StorageService`.

use std::time::SystemTime;

use tonic::{Request, Response};

use super::convert::mirror;
use super::{Answer, Service, answer};
use crate::serve::proto::actorlm::storage_service_server::StorageService;
use crate::serve::proto::actorlm::*;

#[tonic::async_trait]
impl StorageService for Service {
    async fn get_stats(&self, _: Request<GetStorageStatsRequest>) -> Answer<StorageStats> {
        answer(self.0.runtime.admin().stats().await.map(mirror))
    }

    async fn list_snapshots(
        &self,
        _: Request<ListSnapshotsRequest>,
    ) -> Answer<ListSnapshotsResponse> {
        let listing = self.snapshots()?.list().await?;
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
        self.snapshots()?.delete(&request.get_ref().name)?;
        Ok(Response::new(DeleteSnapshotResponse {}))
    }
}
