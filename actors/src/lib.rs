//! actorlm's actors: sessions, their supervisor, and the thread that runs their steps.
//!
//! This crate decides with token ids and counts. It holds no tensor and knows no tokenizer.

#![forbid(unsafe_code)]

mod admin;
mod board;
mod budget;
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
mod store;
mod supervisor;
mod ticket;

#[cfg(test)]
mod tests;

pub use admin::{
    Activity, AdminMessage, Audit, Event, Events, ReplyTo, SessionInfo, SortBy, Stats, Target,
};
pub use budget::{MemoryBudget, Reservation};
pub use draft::Drafting;
pub use engine::{Engine, Found, Settings};
pub use error::Error;
pub use faults::Fault;
pub use generation::{
    FinishReason, Generation, Guide, MaskFuture, Piece, Prompt, ToolCall, Transcribed, Transcriber,
};
pub use memory::SavedKv;
pub use session::{Claim, Edit, LengthLimits, Policy, Reader, Seed, SessionHandle, SessionId};
pub use store::{AdminChange, PolicyChange, SessionStore, StoredSession, Written};
