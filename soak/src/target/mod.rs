//! What is put under load: a runtime in this process, or a server.

mod local;
mod proxy;
mod remote;
mod server;

use std::path::PathBuf;

use actorlm::serve::proto::actorlm::{Audit, Sampling, Stats, TenantInfo};
use actorlm::{Dispatch, Error, Fault, Image, ModelError, Piece};
use futures_util::stream::BoxStream;

pub use local::Local;
pub use remote::Remote;
pub use server::{Addresses, Server};

/// A generated token, and the digest of the logits that it was sampled from.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Token {
    pub id: u32,
    pub digest: u64,
}

impl From<&Piece> for Token {
    fn from(piece: &Piece) -> Self {
        Self {
            id: piece.token,
            digest: piece.logits_digest,
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Cause {
    Invalid,
    Busy,
    Gone,
    Restarted,
    Row,
    Allocation,
    Storage,
    Other,
}

#[derive(Debug, Clone)]
pub struct CallError {
    pub cause: Cause,
    pub message: String,
}

impl std::error::Error for CallError {}

impl std::fmt::Display for CallError {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.message.fmt(f)
    }
}

impl From<Error> for CallError {
    fn from(failure: Error) -> Self {
        let cause = match failure {
            Error::InvalidValue { .. }
            | Error::UnknownToken { .. }
            | Error::ContextOverflow { .. }
            | Error::EmptyPrompt => Cause::Invalid,
            Error::Busy => Cause::Busy,
            Error::Closed | Error::UnknownSession(_) => Cause::Gone,
            Error::Restarted => Cause::Restarted,
            Error::NonFiniteLogits => Cause::Row,
            Error::Model(ModelError::Memory(_)) => Cause::Allocation,
            Error::Storage { .. } => Cause::Storage,
            _ => Cause::Other,
        };
        Self {
            cause,
            message: failure.to_string(),
        }
    }
}

pub type Outcome<T> = Result<T, CallError>;

#[derive(Clone)]
pub enum Prompt {
    Tokens(Vec<u32>),
    /// A chat turn with a question about it.
    Picture(Image),
}

pub enum Origin<'a> {
    Empty,
    Fork(&'a str),
    Snapshot(&'a str),
}

#[derive(Debug, Clone, Copy)]
pub enum AdminCall<'a> {
    Panic(&'a str),
    Kill(&'a str),
    Park(&'a str),
    Cancel(&'a str),
    Pause(&'a str),
    Resume(&'a str),
    PauseAll,
    ResumeAll,
    SetDispatch(Dispatch),
    Inject(Fault),
}

impl<'a> AdminCall<'a> {
    fn session(self) -> Option<&'a str> {
        match self {
            Self::Panic(session)
            | Self::Kill(session)
            | Self::Park(session)
            | Self::Cancel(session)
            | Self::Pause(session)
            | Self::Resume(session) => Some(session),
            _ => None,
        }
    }
}

/// Something that fails every call for a while.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Outage {
    DroppedConnections,
    Killed,
    Terminated,
}

/// The end of the names of an agent's sessions.
fn name_suffix(agent: usize) -> String {
    format!("soak.{agent}")
}

/// Sessions go by names that last across restarts.
#[tonic::async_trait]
pub trait Target: Send + Sync {
    async fn open(&self, agent: usize, origin: Origin<'_>) -> Outcome<String>;
    async fn close(&self, session: &str) -> Outcome<()>;
    async fn append(&self, session: &str, tokens: Vec<u32>) -> Outcome<()>;
    /// Dropping the stream hangs up.
    async fn generate(
        &self,
        session: &str,
        prompt: Prompt,
        sampling: Sampling,
    ) -> Outcome<BoxStream<'static, Outcome<Token>>>;
    async fn rewind(&self, session: &str, len: usize) -> Outcome<()>;
    async fn history(&self, session: &str) -> Outcome<Vec<u32>>;
    async fn is_busy(&self, session: &str) -> Outcome<bool>;
    async fn save(&self, session: &str, name: &str) -> Outcome<()>;
    async fn delete_snapshot(&self, name: &str) -> Outcome<()>;
    /// The names of all sessions.
    async fn list(&self) -> Outcome<Vec<String>>;
    async fn admin_call(&self, admin_call: AdminCall<'_>) -> Outcome<()>;
    async fn stats(&self) -> Outcome<Stats>;
    async fn audit(&self) -> Outcome<Audit>;
    async fn tenants(&self) -> Outcome<Vec<TenantInfo>>;
    /// Causes an outage, and returns when calls work again.
    async fn cause_outage(&self, outage: Outage) -> Result<(), crate::Failure>;
    async fn stop(&self);

    fn outages(&self) -> &[Outage];
    /// Whether a call that was given up may still have its effect, and keep its session busy for a moment.
    fn is_remote(&self) -> bool;
    /// Whether an agent's sessions outlive a restart.
    fn is_durable(&self, agent: usize) -> bool;
    /// Where a snapshot lies, if it can be reached.
    fn snapshot_path(&self, name: &str) -> Option<PathBuf>;
    fn pid(&self) -> Option<u32>;

    async fn sessions_of(&self, agent: usize) -> Outcome<Vec<String>> {
        Ok(self
            .list()
            .await?
            .into_iter()
            .filter(|name| name.ends_with(&name_suffix(agent)))
            .collect())
    }
}
