//! actorlm's actors: sessions, their supervisor, and the thread that runs their steps.
//!
//! This crate decides with token ids and counts. It holds no tensor and knows no tokenizer.

#![forbid(unsafe_code)]

mod engine;
mod error;
mod generation;
mod kv_cache;
mod pool;
mod session;
mod step;
mod supervisor;
mod ticket;

#[cfg(test)]
mod tests;

pub use engine::{Engine, Settings};
pub use error::Error;
pub use generation::{FinishReason, Generation, Piece, Prompt, Transcribed, Transcriber};
pub use session::{Claim, Reader, SessionHandle, SessionId, SessionInfo};
pub use supervisor::Stats;
