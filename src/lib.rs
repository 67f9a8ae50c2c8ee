//! Thousands of long-lived LLM sessions on one shared model.
//!
//! A [`Runtime`] holds the model. Each [`Session`] is an actor with its own history, KV cache and
//! device stream, and sessions that are ready at the same time share forward passes. Sharing never
//! shows: a session's logits depend on its own tokens alone, bit for bit.
//!
//! ```
//! use actorlm::{Runtime, Sampling};
//!
//! # #[tokio::main] async fn main() -> Result<(), actorlm::Error> {
//! let model = "HuggingFaceTB/SmolLM2-135M-Instruct"; // a hub id or a folder
//! # let model = "tests/fixtures/tiny-bf16";
//! let runtime = Runtime::builder(model).start().await?;
//! let session = runtime.spawn().await?;
//!
//! let mut reply = session.chat("Plan a trip to Oslo.", Sampling::greedy().max_tokens(40)).await?;
//! while let Some(piece) = reply.next().await {
//!     print!("{}", piece?.text);
//! }
//! assert_eq!(runtime.admin().stats().await?.sessions, 1);
//! # Ok(()) }
//! ```
//!
//! The library runs on the caller's tokio runtime, and installs nothing global.

#![forbid(unsafe_code)]

mod chat;
#[cfg(feature = "cli")]
mod cli;
#[cfg(feature = "hub")]
mod hub;
mod runtime;
#[cfg(feature = "serve")]
pub mod serve;
mod session;
mod storage;
mod text;
mod wire;

pub use actorlm_actors::{
    Activity, AdminMessage, Audit, DEFAULT_TENANT, Error, Event, Events, Fault, FinishReason,
    LengthLimits, Policy, ReplyTo, SessionId, SessionInfo, SortBy, Stats, Target, TenantInfo,
    TenantLimit, TenantPolicy, Usage,
};
pub use actorlm_backends::{
    Device, DeviceFact, Dispatch, Error as ModelError, KvDtype, KvWindow, Logprob, Weights,
};
pub use chat::{
    ContentPart, Image, Message, Overflow, Piece, Role, Tool, ToolCall, ToolCallDelta, ToolChoice,
    Turn,
};
/// The version of ractor whose types this crate uses.
pub use ractor;
pub use runtime::{Admin, Progress, Runtime, RuntimeBuilder, Speculation, describe_device};
/// The version of schemars whose trait typed replies and tools need.
pub use schemars;
pub use session::{
    Compaction, Completion, Delivery, Input, Reply, ReplyMessage, Sampling, ScoredToken, Session,
    SessionOptions, Toolbox,
};
#[cfg(feature = "state")]
pub use storage::{StateReader, StoredSessionInfo};

// These serve the command, the soak harness and the fuzzers. They are not part of the interface.
#[cfg(feature = "cli")]
#[doc(hidden)]
pub use cli::{BackgroundLog, LogFormat, ModelFlags, log_to_stderr};
#[cfg(any(feature = "cli", feature = "serve"))]
#[doc(hidden)]
pub use wire::{fields::Fields, mending::replace_lone_surrogates};
