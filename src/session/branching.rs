//! Forks and rewinds.

use super::data::SessionData;
use crate::{Error, Session};

impl Session {
    /// A new session with the same history, conversation and policy. The two share their pages, and
    /// each copies at most its last page for each layer group when it goes on.
    ///
    /// Several forks of one session can be made at once, though not during another operation.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> Result<(), actorlm::Error> {
    /// # let runtime = actorlm::Runtime::builder("tests/fixtures/tiny-bf16").start().await?;
    /// let trunk = runtime.spawn().await?;
    /// trunk.append([5, 6, 7]).await?;
    /// let branch = trunk.fork().await?;
    /// branch.rewind(2).await?;
    /// branch.append([8]).await?;
    ///
    /// assert_eq!(trunk.history().await?, [5, 6, 7]);
    /// assert_eq!(branch.history().await?, [5, 6, 8]);
    /// # Ok(()) }
    /// ```
    pub async fn fork(&self) -> Result<Self, Error> {
        self.fork_with(None, false).await
    }

    /// The same as [`fork`](Self::fork), with a label for the new session.
    pub async fn fork_as(&self, label: impl Into<String>) -> Result<Self, Error> {
        self.fork_with(Some(label.into()), false).await
    }

    /// The same as [`fork_as`](Self::fork_as), for a new session that is [evictable](crate::SessionOptions::evictable).
    pub async fn fork_evictable(&self, label: impl Into<String>) -> Result<Self, Error> {
        self.fork_with(Some(label.into()), true).await
    }

    async fn fork_with(&self, label: Option<String>, is_evictable: bool) -> Result<Self, Error> {
        let conversation = self.data.conversation.lock().clone();
        let reservation = self
            .runtime
            .reserve_session(&conversation, self.handle.history_len())
            .await?;
        let attach = || {
            let data = SessionData::new(self.data.conversation.lock().clone(), reservation);
            let blocks = self.data.blocks.lock().clone();
            *data.blocks.lock() = blocks;
            data as _
        };
        self.runtime
            .establish(self.handle.fork(label, is_evictable, attach).await?)
            .await
    }

    /// Goes back to the first `len` tokens of the history. The conversation loses the chat turns
    /// that end after them. A length that would cut one of an image's tiles, or end with one, is refused.
    pub async fn rewind(&self, len: usize) -> Result<(), Error> {
        let mut transaction = self.begin()?;
        let edit = transaction.claim.rewind(len)?;
        transaction
            .commit(Some(edit), |conversation| conversation.rewind(len))
            .await
    }
}
