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

mod admin;
mod builder;
mod change;
mod conversation;
mod counted;
#[cfg(any(feature = "cli", feature = "serve"))]
mod fields;
#[cfg(feature = "cli")]
mod flags;
mod forward;
mod history;
#[cfg(feature = "hub")]
mod hub;
mod json;
#[cfg(any(feature = "cli", feature = "serve"))]
mod json_count;
mod lasting;
#[cfg(feature = "cli")]
mod logging;
mod message;
mod reply;
mod runtime;
mod sampling;
#[cfg(feature = "serve")]
pub mod serve;
mod session;
mod start;
mod storage;
mod text;
mod tools;
mod workers;

pub use actorlm_actors::{
    Activity, AdminMessage, Audit, Error, Event, Events, Fault, FinishReason, LengthLimits, Piece,
    Policy, ReplyTo, SessionId, SessionInfo, SortBy, Stats, Target, ToolCall,
};
pub use actorlm_backends::{
    Device, Dispatch, Error as ModelError, KvDtype, KvWindow, Logprob, Weights,
};
pub use admin::Admin;
pub use builder::{Progress, RuntimeBuilder, Speculation};
pub use conversation::Turn;
#[cfg(any(feature = "cli", feature = "serve"))]
#[doc(hidden)]
pub use fields::Fields;
#[cfg(feature = "cli")]
#[doc(hidden)]
pub use flags::ModelFlags;
pub use forward::{Delivery, ReplyMessage};
#[cfg(feature = "cli")]
#[doc(hidden)]
pub use logging::{BackgroundLog, LogFormat, log_to_stderr};
pub use message::{Message, Role};
/// The version of ractor whose types this crate uses.
pub use ractor;
pub use reply::{Completion, Reply};
pub use runtime::Runtime;
pub use sampling::Sampling;
pub use session::{Input, Session, SessionOptions};
pub use tools::{Tool, ToolChoice};
