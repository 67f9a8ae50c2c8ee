//! What the actors and the step thread send each other, and the state that those messages carry.
//!
//! These types refer to each other, as a message holds the address that its answer goes to. Keeping
//! them together lets the actors' own modules stay independent.

mod constraint;
mod images;
mod link;
mod log;
mod messages;
mod permits;
mod reclaim;
mod record;
mod scoring;
mod ticket;

pub(crate) use constraint::{Constraint, Mask};
pub(crate) use images::{ImageRequest, TicketImages};
pub(crate) use link::{EngineLink, NewSession, SessionRef};
pub(crate) use log::TokenLog;
pub(crate) use messages::*;
pub(crate) use permits::{Answer, Permits};
pub(crate) use reclaim::{Reclaim, Resource};
pub use record::SessionInit;
pub(crate) use record::{Attachment, SessionRecord};
pub(crate) use scoring::{Scores, Scoring};
pub(crate) use ticket::*;
