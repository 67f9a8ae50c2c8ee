//! Conversations in memory: messages, tools, and the pieces of a reply.
//!
//! These types know no format. A message has three, which can change apart from each other: what clients
//! send (`wire`), what a chat template reads (`text::template`), and what is stored (`storage::records`).

pub(crate) mod conversation;
pub(crate) mod counted;
mod image;
pub(crate) mod json;
pub(crate) mod json_scanner;
mod message;
pub(crate) mod overflow;
mod piece;
pub(crate) mod tools;

pub use conversation::Turn;
pub use image::{ContentPart, Image};
pub use message::{Message, Role};
pub use overflow::Overflow;
pub use piece::{Piece, ToolCall, ToolCallDelta};
pub use tools::{Tool, ToolChoice};
