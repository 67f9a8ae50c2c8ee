//! ractor's mailboxes are unbounded, so a call waits for one of a few permits before it is sent.

use std::sync::Arc;

use tokio::sync::{OwnedSemaphorePermit, Semaphore, oneshot};

const PERMITS: usize = 32;

/// The permits for one actor's mailbox.
pub(crate) struct Permits(Arc<Semaphore>);

/// Where the answer to a call goes. It holds the call's permit even if the caller has given up.
pub(crate) struct Answer<T> {
    to: oneshot::Sender<T>,
    _permit: OwnedSemaphorePermit,
}

impl<T> Answer<T> {
    pub fn send(self, value: T) {
        let _ = self.to.send(value);
    }
}

impl Permits {
    pub fn new() -> Self {
        Self(Arc::new(Semaphore::new(PERMITS)))
    }

    pub async fn acquire(&self) -> OwnedSemaphorePermit {
        self.0
            .clone()
            .acquire_owned()
            .await
            .expect("it is never closed")
    }

    pub async fn call<T>(&self) -> (Answer<T>, oneshot::Receiver<T>) {
        let _permit = self.acquire().await;
        let (to, answered) = oneshot::channel();
        (Answer { to, _permit }, answered)
    }
}
