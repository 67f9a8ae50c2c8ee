//! ractor's mailboxes are unbounded, so a call queues for one of a few places before it is sent.

use std::sync::Arc;

use tokio::sync::{OwnedSemaphorePermit, Semaphore, oneshot};

const PLACES: usize = 32;

/// The places in one actor's mailbox.
pub(crate) struct Places(Arc<Semaphore>);

/// Where the answer to a call goes. It holds the call's place even if the caller has given up.
pub(crate) struct Answer<T> {
    to: oneshot::Sender<T>,
    _place: OwnedSemaphorePermit,
}

impl<T> Answer<T> {
    pub fn send(self, value: T) {
        let _ = self.to.send(value);
    }
}

impl Places {
    pub fn new() -> Self {
        Self(Arc::new(Semaphore::new(PLACES)))
    }

    pub async fn take(&self) -> OwnedSemaphorePermit {
        self.0
            .clone()
            .acquire_owned()
            .await
            .expect("it is never closed")
    }

    pub async fn call<T>(&self) -> (Answer<T>, oneshot::Receiver<T>) {
        let _place = self.take().await;
        let (to, answered) = oneshot::channel();
        (Answer { to, _place }, answered)
    }
}
