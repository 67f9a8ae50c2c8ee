//! actorlm's actors: sessions, their supervisor, the scheduler, and the thread that runs their steps.
//!
//! This crate is internal to `actorlm`, and its interface may change in any release.
//!
//! It works with token ids and counts. It holds no tensor and knows no tokenizer. Each group of
//! modules below imports only from itself and the groups above it.

#![forbid(unsafe_code)]

// Plain data.
mod admin;
mod budget;
mod counter;
mod error;
mod faults;
mod generation;
mod ids;
mod min_length;
mod policy;
mod settings;
mod store;
mod tenant;
mod token_counts;

// KV memory, images, drafters and shared state.
mod draft;
mod images;
mod limits;
mod memory;
mod shared;

// What the actors send each other.
mod protocol;

// The client, the session actor and the step thread, none of which imports another.
mod client;
mod session;
mod step;

// What starts and directs them.
mod engine;
mod scheduler;
mod supervisor;

#[cfg(test)]
mod tests;

pub use admin::{
    Activity, AdminMessage, Audit, Event, Events, ReplyTo, SessionInfo, SortBy, Stats, TenantInfo,
};
pub use budget::{MemoryBudget, Reservation};
pub use client::{Claim, Edit, Reader, SessionHandle};
pub use draft::Drafting;
pub use engine::{Engine, Found};
pub use error::Error;
pub use faults::Fault;
pub use generation::{
    FinishReason, Generation, GrammarMatcher, MaskRequest, Masks, Output, OutputProcessor, Prompt,
};
pub use ids::{SessionId, Target};
pub use images::ImageSpan;
pub use memory::{CacheSalt, SavedKv};
pub use policy::{LengthLimits, Policy};
pub use protocol::SessionInit;
pub use settings::Settings;
pub use store::{AdminChange, PolicyChange, SessionStore, StoredName, StoredSession, Written};
pub use tenant::{
    DEFAULT_TENANT, Stored, Tenant, TenantLimit, TenantPolicy, Tenants, Usage, check_tenant_name,
};
