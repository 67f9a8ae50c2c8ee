//! The flags and counters that sessions, the supervisor and the step thread share without messages.

use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};

use crate::Error;
use crate::counter::Counter;
use crate::ids::TicketId;
use crate::images::EncoderPool;
use crate::limits::Limits;

pub(crate) struct SharedState {
    pub limits: Limits,
    tickets: AtomicU64,
    pub paused: AtomicBool,
    pub draining: AtomicBool,
    /// The operations in progress. Each counts itself before it looks at `draining`, so a drain misses none.
    pub operations: AtomicUsize,
    /// Why no more steps can run.
    pub failure: OnceLock<Error>,
    pub totals: Totals,
    pub encoders: Arc<EncoderPool>,
}

/// Totals since the start.
#[derive(Default)]
pub(crate) struct Totals {
    pub steps: Counter,
    pub computed_tokens: Counter,
    pub sampled_tokens: Counter,
    pub shared_tokens: Counter,
    pub drafted_tokens: Counter,
    pub accepted_tokens: Counter,
    pub expert_layers: Counter,
    pub experts: Counter,
    pub copied_pages: Counter,
    pub preemptions: Counter,
    pub parks: Counter,
    pub wakes: Counter,
    pub evictions: Counter,
    pub restarts: Counter,
}

impl SharedState {
    pub fn new(limits: Limits, encoders: Arc<EncoderPool>) -> Self {
        Self {
            limits,
            tickets: AtomicU64::new(0),
            paused: false.into(),
            draining: false.into(),
            operations: 0.into(),
            failure: OnceLock::new(),
            totals: Totals::default(),
            encoders,
        }
    }

    pub fn next_ticket(&self) -> TicketId {
        TicketId(self.tickets.fetch_add(1, Ordering::Relaxed))
    }

    pub fn check_not_draining(&self) -> Result<(), Error> {
        if self.draining.load(Ordering::SeqCst) {
            Err(Error::Draining)
        } else {
            Ok(())
        }
    }
}
