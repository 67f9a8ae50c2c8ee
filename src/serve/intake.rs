//! Reads requests' bodies, and counts the memory that requests and their unsent replies take.
//!
//! There are three classes, so that larger requests never crowd out smaller ones. A small request is
//! covered by its connection, a medium one by `--request-budget`, and the large ones share a fixed amount.

use std::sync::Arc;
use std::time::Duration;

use actorlm_actors::{MemoryBudget, Reservation};
use axum::body::{Body, HttpBody};
use axum::response::Response;
use futures_util::StreamExt;
use http_body_util::BodyExt;
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::timeout;

use super::peer::Peer;
use super::{ApiError, ErrorKind, Settings};
use crate::Error;
use crate::runtime::workers::WorkerPool;

/// The longest HTTP body or gRPC message for a model that reads only text, and for one that can see.
const MAX_TEXT_REQUEST_BYTES: usize = 8 << 20;
pub(super) const MAX_REQUEST_BYTES: usize = 32 << 20;
const SMALL_BYTES: usize = 64 << 10;
const MEDIUM_BYTES: usize = 4 << 20;
const LARGE_BUDGET_BYTES: usize = 256 << 20;
/// The default budget for medium requests, as a fraction of the host's memory.
const MEDIUM_SHARE: u64 = 16;
/// What any request takes for its task and its buffers.
const BASE_BYTES: usize = 8 << 10;
const BODY_TIMEOUT: Duration = Duration::from_secs(60);
/// Work on less than this takes a fraction of a millisecond, and stays on the async thread.
const INLINE_BYTES: usize = 16 << 10;
const NANOS_PER_BYTE: u64 = 10;

pub(super) struct Intake {
    max_request_bytes: usize,
    medium: Arc<MemoryBudget>,
    large: Arc<MemoryBudget>,
    /// The longest that a body may pause.
    pause_timeout: Duration,
    workers: WorkerPool,
}

/// The memory of one request.
pub(super) struct RequestMemory {
    intake: Arc<Intake>,
    peer: Arc<Peer>,
    held: Held,
    bytes: usize,
}

enum Held {
    Nothing,
    Small(#[expect(dead_code, reason = "it goes back when dropped")] OwnedSemaphorePermit),
    Medium(Reservation),
    Large(Reservation),
}

impl Intake {
    pub fn new(settings: &Settings, takes_images: bool) -> Arc<Self> {
        let medium = settings
            .request_budget
            .unwrap_or_else(|| actorlm_backends::host_memory_bytes() / MEDIUM_SHARE);
        Arc::new(Self {
            max_request_bytes: if takes_images {
                MAX_REQUEST_BYTES
            } else {
                MAX_TEXT_REQUEST_BYTES
            },
            medium: MemoryBudget::new(medium as usize),
            large: MemoryBudget::new(LARGE_BUDGET_BYTES),
            pause_timeout: settings.header_timeout,
            workers: WorkerPool::new("actorlm-wire"),
        })
    }

    pub fn used_bytes(&self) -> usize {
        self.medium.used() + self.large.used()
    }

    /// Reads a body that has a request and so many bytes of framing.
    pub async fn read(
        self: &Arc<Self>,
        peer: Arc<Peer>,
        body: Body,
        framing_bytes: usize,
    ) -> Result<(Vec<u8>, RequestMemory), ApiError> {
        let limit = self.max_request_bytes + framing_bytes;
        let too_large = || {
            let cause = format!(
                "the request is longer than {} MiB; shorten it",
                self.max_request_bytes >> 20
            );
            ApiError::new(ErrorKind::TooLarge, cause)
        };
        if body.size_hint().lower() > limit as u64 {
            return Err(too_large());
        }
        let mut memory = RequestMemory {
            intake: self.clone(),
            peer,
            held: Held::Nothing,
            bytes: 0,
        };
        let mut has_room = memory.resize(0);
        has_room.clone()?;
        let mut chunks = body.into_data_stream();
        let mut bytes = Vec::new();
        let mut len = 0;
        let too_slow = |_| ApiError::new(ErrorKind::TooSlow, "the request took too long to arrive");
        let read_all = async {
            while let Some(chunk) = timeout(self.pause_timeout, chunks.next())
                .await
                .map_err(too_slow)?
            {
                let chunk = chunk.map_err(|cause| {
                    ApiError::invalid(format!("the body is cut short: {cause}"))
                })?;
                len += chunk.len();
                if len > limit {
                    return Err(too_large());
                }
                // Without room, the rest is read and dropped. A client that is still sending would
                // otherwise see a broken connection instead of the refusal.
                has_room = has_room.clone().and_then(|()| memory.resize(len));
                if has_room.is_ok() {
                    bytes.extend_from_slice(&chunk);
                } else {
                    bytes = Vec::new();
                    memory.resize(0)?;
                }
            }
            has_room
        };
        timeout(BODY_TIMEOUT, read_all).await.map_err(too_slow)??;
        Ok((bytes, memory))
    }

    /// Runs work that is linear in so many bytes, off the async threads if they are many.
    pub async fn run<T: Send + 'static>(
        &self,
        bytes: usize,
        work: impl FnOnce() -> Result<T, ApiError> + Send + 'static,
    ) -> Result<T, ApiError> {
        if bytes <= INLINE_BYTES {
            return work();
        }
        let estimate = Duration::from_nanos(NANOS_PER_BYTE * bytes as u64);
        self.workers
            .run(estimate, |_| Ok::<_, Error>(work()))
            .await?
    }
}

impl RequestMemory {
    /// What it was last [resized](Self::resize) to.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Says how many bytes the request now needs. After a refusal it holds what it held before.
    pub fn resize(&mut self, bytes: usize) -> Result<(), ApiError> {
        self.reserve(bytes + BASE_BYTES)?;
        self.bytes = bytes;
        Ok(())
    }

    fn reserve(&mut self, bytes: usize) -> Result<(), ApiError> {
        if bytes > LARGE_BUDGET_BYTES {
            let cause = format!(
                "the reply needs more than {} MiB; stream it",
                LARGE_BUDGET_BYTES >> 20
            );
            return Err(ApiError::invalid(cause));
        }
        if bytes <= SMALL_BYTES {
            if matches!(self.held, Held::Small(_)) {
                return Ok(());
            } else if let Ok(permit) = self.peer.small_requests.clone().try_acquire_owned() {
                self.held = Held::Small(permit);
                return Ok(());
            }
        }
        let is_large = bytes > MEDIUM_BYTES;
        let fits = match (&mut self.held, is_large) {
            (Held::Medium(held), false) | (Held::Large(held), true) => held.try_resize(bytes),
            (held, true) => self
                .intake
                .large
                .try_reserve(bytes)
                .map(|new| *held = Held::Large(new))
                .is_some(),
            (held, false) => match (self.intake.medium.try_reserve(bytes), held) {
                (Some(new), held) => {
                    *held = Held::Medium(new);
                    true
                }
                (None, Held::Large(larger)) => larger.try_resize(bytes),
                (None, _) => false,
            },
        };
        match (fits, is_large) {
            (true, _) => Ok(()),
            (false, true) => Err(ApiError::new(
                ErrorKind::Exhausted,
                "too many large requests are in progress; try again",
            )),
            (false, false) => Err(ApiError::new(
                ErrorKind::Exhausted,
                "the requests in progress take all of their memory; try again, or raise --request-budget",
            )),
        }
    }
}

/// Keeps `held` until the response has been sent or given up.
pub(super) fn holding(response: Response, held: impl Send + 'static) -> Response {
    response.map(|body| {
        Body::new(body.map_err(move |cause| {
            let _held = &held;
            cause
        }))
    })
}
