//! What one connection is doing, which decides when it times out and whether it may be evicted.

use std::pin::Pin;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use axum::body::{Body, Bytes, HttpBody};
use hyper::body::{Frame, SizeHint};
use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::{ApiError, ErrorKind, Settings};

/// A new connection is the last to be evicted for this long, so that it can send its request.
const NEWCOMER_GRACE: Duration = Duration::from_millis(250);
/// A response is handed over in frames of this size, so that a slow reader is seen to make progress.
const FRAME_BYTES: usize = 64 << 10;
/// How many of a connection's requests at once may be small enough to need no budget.
const SMALL_REQUESTS: usize = 2;
/// How many calls that need no key a connection may have open.
const KEYLESS_CALLS: usize = 64;
/// Stands in for a time-out that is too long to add to an instant.
const LONGEST_TIMEOUT: Duration = Duration::from_secs(365 * 24 * 3600);

pub(super) struct Peer {
    pub evicted: CancellationToken,
    pub small_requests: Arc<Semaphore>,
    pub keyless_calls: Arc<Semaphore>,
    work_permits: Arc<Semaphore>,
    activity: Mutex<Activity>,
}

struct Activity {
    has_sent_request: bool,
    /// Requests on which the server is working. With none, it is waiting for the client.
    working: usize,
    last_active: Instant,
    work: Weak<OwnedSemaphorePermit>,
}

/// Keeps a connection from being evicted.
pub(super) type WorkInProgress = Arc<OwnedSemaphorePermit>;

/// The order in which connections are evicted. Within a class, the longest silent goes first.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum EvictionClass {
    NeverSpoke,
    Idle,
    Newcomer,
}

impl Peer {
    pub fn new(work_permits: Arc<Semaphore>) -> Self {
        Self {
            evicted: CancellationToken::new(),
            small_requests: Arc::new(Semaphore::new(SMALL_REQUESTS)),
            keyless_calls: Arc::new(Semaphore::new(KEYLESS_CALLS)),
            work_permits,
            activity: Mutex::new(Activity {
                has_sent_request: false,
                working: 0,
                last_active: Instant::now(),
                work: Weak::new(),
            }),
        }
    }

    /// When it times out, unless something happens first.
    pub fn deadline(&self, settings: &Settings) -> Instant {
        let activity = self.activity.lock();
        let timeout = match activity.has_sent_request {
            // A reply that is not being read ends by its own time-out, with an error.
            true if activity.work.strong_count() > 0 => {
                settings.idle_timeout.saturating_add(settings.stall_timeout)
            }
            true => settings.idle_timeout,
            false => settings.header_timeout,
        };
        match activity.working {
            0 => activity.last_active + timeout.min(LONGEST_TIMEOUT),
            _ => Instant::now() + settings.idle_timeout.min(LONGEST_TIMEOUT),
        }
    }

    /// Its place in the order of eviction, or `None` if it may not be evicted.
    pub fn eviction_rank(&self, now: Instant) -> Option<(EvictionClass, Instant)> {
        let activity = self.activity.lock();
        let class = match activity.has_sent_request {
            true => EvictionClass::Idle,
            false if now < activity.last_active + NEWCOMER_GRACE => EvictionClass::Newcomer,
            false => EvictionClass::NeverSpoke,
        };
        (activity.work.strong_count() == 0).then_some((class, activity.last_active))
    }

    /// Called once a request has arrived whole.
    pub fn start_work(&self) -> Result<WorkInProgress, ApiError> {
        let mut activity = self.activity.lock();
        if let Some(work) = activity.work.upgrade() {
            return Ok(work);
        }
        let permit = self.work_permits.clone().try_acquire_owned().map_err(|_| {
            ApiError::new(
                ErrorKind::Exhausted,
                "all connections have work in progress; try again, or raise --max-connections",
            )
        })?;
        let work = Arc::new(permit);
        activity.work = Arc::downgrade(&work);
        Ok(work)
    }

    pub fn start_working(self: &Arc<Self>) -> Working {
        self.activity.lock().has_sent_request = true;
        let mut working = Working {
            peer: self.clone(),
            is_on: false,
        };
        working.set(true);
        working
    }
}

/// Says whether the server or the client is to act next on one request.
pub(super) struct Working {
    peer: Arc<Peer>,
    is_on: bool,
}

impl Working {
    fn set(&mut self, is_on: bool) {
        let mut activity = self.peer.activity.lock();
        activity.working = activity.working + usize::from(is_on) - usize::from(self.is_on);
        activity.last_active = Instant::now();
        self.is_on = is_on;
    }
}

impl Drop for Working {
    fn drop(&mut self) {
        if self.is_on {
            self.set(false);
        }
    }
}

/// A response's body. After each frame, it is the client's turn until it has made room for the next.
pub(super) struct TrackedBody {
    inner: Body,
    unsent: Bytes,
    working: Working,
}

impl TrackedBody {
    pub fn new(inner: Body, mut working: Working) -> Self {
        working.set(false);
        Self {
            inner,
            unsent: Bytes::new(),
            working,
        }
    }
}

impl HttpBody for TrackedBody {
    type Data = Bytes;
    type Error = axum::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, axum::Error>>> {
        if self.unsent.is_empty() {
            self.working.set(true);
            let frame = ready!(Pin::new(&mut self.inner).poll_frame(context));
            self.working.set(false);
            match frame.map(|frame| frame.map(Frame::into_data)) {
                Some(Ok(Ok(data))) => self.unsent = data,
                Some(Ok(Err(trailers))) => return Poll::Ready(Some(Ok(trailers))),
                Some(Err(cause)) => return Poll::Ready(Some(Err(cause))),
                None => return Poll::Ready(None),
            }
        } else {
            self.working.set(false);
        }
        let len = self.unsent.len().min(FRAME_BYTES);
        Poll::Ready(Some(Ok(Frame::data(self.unsent.split_to(len)))))
    }

    fn is_end_stream(&self) -> bool {
        self.unsent.is_empty() && self.inner.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        let exact = self.inner.size_hint().exact();
        exact.map_or_else(SizeHint::new, |len| {
            SizeHint::with_exact(len + self.unsent.len() as u64)
        })
    }
}
