//! The operator's view of a runtime.

use actorlm_actors::Engine;

use crate::{Error, Stats};

/// A handle for asking the supervisor about the runtime. Get one from [`crate::Runtime::admin`].
#[derive(Clone)]
pub struct Admin(pub(crate) Engine);

impl Admin {
    /// Sessions, memory and work done. The answer never waits for a step.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> Result<(), actorlm::Error> {
    /// # let runtime = actorlm::Runtime::builder("tests/fixtures/tiny-bf16").start().await?;
    /// let session = runtime.spawn().await?;
    /// session.append("The river was calm.").await?;
    ///
    /// let stats = runtime.admin().stats().await?;
    /// assert_eq!(stats.kv_bytes, session.info().await?.kv_bytes);
    /// # Ok(()) }
    /// ```
    pub async fn stats(&self) -> Result<Stats, Error> {
        self.0.stats().await
    }
}

impl std::fmt::Debug for Admin {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Admin").finish_non_exhaustive()
    }
}
