//! Binds grammars' masks to the steps that were submitted without them.
//!
//! A constrained ticket runs ahead like any other: its next forward pass is queued before its last token is known, and its mask is computed
//! while that pass runs. A mask that is not there in time costs only its own ticket a step. The clock never decides a token.

use std::time::Instant;

use actorlm_backends::{Dispatch, Error, WorkspaceId};

use super::StepThread;
use crate::ids::TicketId;

/// A step in which only grammars are running waits so many times as long if at least one part in [`FEW_MASKS`] of them is late.
const LONG_PATIENCE: u32 = 4;
const FEW_MASKS: usize = 8;

/// The masks that a step waits for.
pub(super) struct AwaitedMasks {
    /// In the order of the step's sequences.
    pub tickets: Vec<TicketId>,
    /// It is set once the step's forward pass is next to run, and all of its masks have been asked for.
    pub since: Option<Instant>,
}

impl StepThread {
    /// Whether a new step would have to run after one that waits for masks.
    pub(super) fn is_held_up_by_masks(&self) -> bool {
        let mut in_flight = self.workspaces.iter().flatten();
        self.dispatch != Dispatch::Streams && in_flight.any(|step| step.awaited.is_some())
    }

    /// Whether any step can end without more help.
    pub(super) fn has_complete_step(&self) -> bool {
        self.workspaces
            .iter()
            .flatten()
            .any(|step| step.awaited.is_none())
    }

    /// Queues the sampling of each step whose masks have all come, or that has waited long enough.
    pub(super) fn bind_masks(&mut self) -> Result<(), Error> {
        let is_next_to_run = self.dispatch == Dispatch::Streams || !self.has_complete_step();
        for (workspace, step) in self.workspaces.iter_mut().enumerate() {
            let Some(step) = step else { continue };
            let Some(awaited) = &mut step.awaited else {
                continue;
            };
            let tickets = || awaited.tickets.iter().map(|id| &self.running[id]);
            let needing = || tickets().filter(|running| !running.ticket.has_no_work_left());
            if awaited.since.is_none()
                && is_next_to_run
                && needing().all(|running| running.has_asked_for_mask())
            {
                awaited.since = Some(Instant::now());
            }
            let missing = needing()
                .filter(|running| running.late_mask().is_none())
                .count();
            let mut patience = self.pacing.patience_for_masks();
            if missing * FEW_MASKS >= awaited.tickets.len()
                && self
                    .running
                    .values()
                    .all(|running| running.is_constrained())
            {
                patience *= LONG_PATIENCE;
            }
            if missing > 0 && awaited.since.is_none_or(|since| since.elapsed() < patience) {
                continue;
            }

            let masks = Vec::from_iter(tickets().map(|running| running.late_mask()));
            let bound = masks
                .iter()
                .map(|mask| mask.as_deref().unwrap_or(&self.open_mask));
            self.backend
                .bind_masks(WorkspaceId(workspace), &Vec::from_iter(bound))?;
            for (id, mask) in awaited.tickets.iter().zip(&masks) {
                let running = self.running.get_mut(id).expect("it has a sequence");
                running.end_wait_for_mask(mask.is_some());
            }
            step.awaited = None;
        }
        Ok(())
    }
}
