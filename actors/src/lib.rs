//! actorlm's actors: sessions, their supervisor, and the thread that runs their steps.
//!
//! This crate decides with token ids and counts. It holds no tensor and knows no tokenizer.

#![forbid(unsafe_code)]

mod admin;
mod board;
mod dispatching;
mod draft;
mod engine;
mod error;
mod faults;
mod generation;
mod mailbox;
mod memory;
mod session;
mod step;
mod supervisor;
mod ticket;

#[cfg(test)]
mod tests;

pub use admin::{
    Activity, AdminMessage, Audit, Event, Events, Observer, ReplyTo, SessionInfo, SortBy, Stats,
    Target,
};
pub use draft::Drafting;
pub use engine::{Engine, Settings};
pub use error::Error;
pub use faults::Fault;
pub use generation::{
    FinishReason, Generation, Guide, Piece, Prompt, ToolCall, Transcribed, Transcriber,
};
pub use memory::SavedKv;
pub use session::{Claim, Edit, LengthLimits, Policy, Reader, Seed, SessionHandle, SessionId};
