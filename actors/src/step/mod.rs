//! The step thread: it plans a batch, submits it and handles its tokens, back to back. It is the only
//! caller of the back end.
//!
//! The next step is queued before this one's tokens are read, so the device never waits for a mailbox.
//! Sessions' transfers are only started and polled here, and run on their own streams meanwhile.

mod batching;
mod fairness;
mod masks;
mod pacing;
mod running;
mod speculation;

use std::collections::{BTreeMap, HashMap};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use actorlm_backends::{
    Backend, Capacity, Dispatch, Error, FinishedTransfer, Input, Sequence, Step, StreamId,
    WorkspaceId,
};
use ractor::ActorRef;

use crate::ids::TicketId;
use crate::protocol::{SupervisorMessage, Ticket};
use crate::shared::SharedState;
use crate::tenant::TenantId;
use crate::{Audit, Drafting, ReplyTo};
use batching::BatchPlanner;
use masks::AwaitedMasks;
use pacing::Pacing;
use running::{Chunk, RunningTicket};
use speculation::Speculation;

/// How often transfers and masks are looked at while no step can end.
const TRANSFER_POLL: Duration = Duration::from_micros(50);
/// How often commands and transfers are looked at while a step runs. A wake that waited for a step's end at each
/// of its stages would cost several steps, and parks could not keep up with a busy pool.
const STEP_POLL: Duration = Duration::from_micros(500);

pub(crate) enum Command {
    Admit(Box<Ticket>),
    SetDispatch(Dispatch),
    /// Adds what only the device knows, and answers.
    FinishAudit(Audit, ReplyTo<Audit>),
}

/// The step thread's ties to the supervisor.
pub(crate) struct StepLink {
    /// Holds no more tickets than there are streams. The thread ends when it is closed.
    pub commands: Receiver<Command>,
    pub supervisor: ActorRef<SupervisorMessage>,
    pub shared: Arc<SharedState>,
    /// The mode that is asked for.
    pub dispatch: Dispatch,
}

impl StepLink {
    fn tell(&self, message: SupervisorMessage) {
        let _ = self.supervisor.cast(message);
    }
}

/// The size of a sequence's adjustments, masks and images, for which a back end may have to allocate.
fn extra_bytes(sequence: &Sequence<'_>, mask_bytes: usize) -> usize {
    let samples = sequence.samples.iter();
    let image_bytes = match sequence.input {
        Input::WithImages(_, tiles) => tiles
            .iter()
            .map(|tile| tile.positions.len() * size_of_val(tile.at(tile.positions.start)))
            .sum(),
        _ => 0,
    };
    samples
        .map(|sample| size_of_val(sample.adjustments) + sample.mask.map_or(0, |_| mask_bytes))
        .sum::<usize>()
        + image_bytes
}

/// The size from which a step spends nine tenths of its time on its sequences, and not on reading the weights.
/// With experts there is none, as a larger step reads more of them only up to a point, and then gains again.
fn saturating_sequences(capacity: &Capacity) -> usize {
    match capacity.expert_layers {
        0 => 9 * capacity.doubling_tokens,
        _ => usize::MAX,
    }
}

/// Moves the ends of chunks out of images' tiles. The oldest tickets get the `spare` tokens, so each gets past its tile in the end.
fn keep_tiles_whole(
    plan: &mut Vec<(TicketId, usize)>,
    running: &BTreeMap<TicketId, RunningTicket>,
    mut spare: usize,
) {
    let mut with_images = Vec::from_iter(
        plan.iter_mut()
            .filter(|(id, _)| !running[id].ticket.images.spans.is_empty()),
    );
    with_images.sort_unstable_by_key(|(id, _)| *id);
    for (id, tokens) in with_images {
        let ticket = &running[id].ticket;
        let start = ticket.lease.cache.len();
        *tokens = ticket.images.fit_chunk(start..start + *tokens, &mut spare);
    }
    plan.retain(|(_, tokens)| *tokens > 0);
}

struct InFlight {
    sequences: Vec<(TicketId, Chunk)>,
    span: tracing::Span,
    since: Instant,
    awaited: Option<AwaitedMasks>,
}

pub(crate) struct StepThread {
    /// This is declared first, so that the device has finished before any ticket's pages are freed.
    backend: Box<dyn Backend>,
    speculation: Option<Speculation>,
    link: StepLink,
    /// The mode of the steps in flight.
    dispatch: Dispatch,
    running: BTreeMap<TicketId, RunningTicket>,
    transferring: HashMap<StreamId, Box<Ticket>>,
    workspaces: Vec<Option<InFlight>>,
    pacing: Pacing,
    /// Allows every token. It stands in for a mask that came too late.
    open_mask: Vec<u32>,
    planner: BatchPlanner,
    /// For each tenant, the furthest pass that stride scheduling has served among its tickets.
    tenant_passes: HashMap<TenantId, u64>,
}

impl StepThread {
    /// Runs until the supervisor is gone. If the device fails, so does every ticket from then on.
    pub fn run(backend: Box<dyn Backend>, drafting: Drafting, link: StepLink) {
        let mut thread = Self {
            speculation: Speculation::new(drafting, backend.capacity()),
            workspaces: backend.capacity().workspaces.iter().map(|_| None).collect(),
            planner: BatchPlanner::new(saturating_sequences(backend.capacity())),
            open_mask: vec![u32::MAX; backend.capacity().vocab_size.div_ceil(32)],
            backend,
            dispatch: link.dispatch,
            link,
            running: BTreeMap::new(),
            transferring: HashMap::new(),
            pacing: Pacing::default(),
            tenant_passes: HashMap::new(),
        };
        let failure = match catch_unwind(AssertUnwindSafe(|| thread.serve())) {
            Ok(Ok(())) => return,
            Ok(Err(failure)) => failure,
            Err(_) => Error::DeviceFailed("the step thread panicked".into()),
        };
        tracing::error!(%failure, "no more steps can run");
        let Self {
            backend,
            speculation,
            link,
            running,
            transferring,
            ..
        } = thread;
        let _ = link.shared.failure.set(failure.into());
        link.tell(SupervisorMessage::DeviceLost);
        drop((backend, speculation));
        let running = running.into_values().map(|running| running.ticket);
        for ticket in running.chain(transferring.into_values()) {
            link.tell(SupervisorMessage::Returned(ticket));
        }
        for command in &link.commands {
            match command {
                Command::Admit(ticket) => link.tell(SupervisorMessage::Returned(ticket)),
                Command::SetDispatch(_) => {}
                Command::FinishAudit(audit, reply) => {
                    let _ = reply.send(Ok(audit));
                }
            }
        }
    }

    fn serve(&mut self) -> Result<(), Error> {
        while self.take_commands()? {
            while let Some(transferred) = self.backend.transferred() {
                self.end_transfer(transferred)?;
            }
            if self.workspaces.iter().all(Option::is_none) {
                self.dispatch = self.link.dispatch;
            }
            self.bind_masks()?;
            let workspaces = match self.dispatch {
                old if old != self.link.dispatch => 0,
                Dispatch::Batched | Dispatch::Serial => 2,
                Dispatch::Streams => self.workspaces.len(),
            };
            let delay = self.delay_of_next_step().min(STEP_POLL);
            if !delay.is_zero() && !self.backend.wait_for_step(delay)? {
                continue;
            }
            for workspace in 0..workspaces {
                // A batch that ran ahead would leave out the tickets that wait to draft.
                let waits = self.dispatch == Dispatch::Batched
                    && self.speculation.is_some()
                    && self.running.values().any(RunningTicket::waits_to_draft);
                if self.workspaces[workspace].is_none() && !waits && !self.is_held_up_by_masks() {
                    self.submit(WorkspaceId(workspace))?;
                }
            }
            if self.has_complete_step() && self.backend.wait_for_step(STEP_POLL)? {
                self.collect()?;
            }
            for (_, running) in self
                .running
                .extract_if(.., |_, running| running.should_leave(&self.link.shared))
            {
                if let Some(speculation) = &mut self.speculation {
                    speculation.forget(running.ticket.id);
                }
                self.link.tell(SupervisorMessage::Returned(running.ticket));
            }
        }
        Ok(())
    }

    /// How long to leave the running batch without a step queued behind it.
    fn delay_of_next_step(&self) -> Duration {
        let mut in_flight = self.workspaces.iter().flatten();
        match (self.dispatch, in_flight.next(), in_flight.next()) {
            (Dispatch::Batched, Some(running), None) if running.awaited.is_none() => {
                let due = self.pacing.next_step_due(running.since);
                due.saturating_duration_since(Instant::now())
            }
            _ => Duration::ZERO,
        }
    }

    /// Waits for a command if there is nothing to do. Says whether to go on.
    fn take_commands(&mut self) -> Result<bool, Error> {
        let is_waiting_for_masks =
            self.workspaces.iter().any(Option::is_some) && !self.has_complete_step();
        loop {
            self.link
                .shared
                .encoders
                .has_steps
                .store(!self.running.is_empty(), Ordering::Relaxed);
            let command = match (self.running.is_empty(), self.transferring.is_empty()) {
                (true, true) => self.link.commands.recv().map_err(RecvTimeoutError::from),
                (true, false) => self.link.commands.recv_timeout(TRANSFER_POLL),
                (false, _) if is_waiting_for_masks => {
                    self.link.commands.recv_timeout(TRANSFER_POLL)
                }
                (false, _) => self.link.commands.recv_timeout(Duration::ZERO),
            };
            match command {
                Ok(Command::Admit(ticket)) => self.advance(ticket)?,
                Ok(Command::SetDispatch(dispatch)) => self.link.dispatch = dispatch,
                Ok(Command::FinishAudit(audit, reply)) => {
                    let _ = reply.send(Ok(Audit {
                        driver_bytes: self.backend.driver_bytes(),
                        ..audit
                    }));
                }
                Err(reason) => return Ok(reason == RecvTimeoutError::Timeout),
            }
        }
    }

    /// Starts a ticket's next transfer. If it has none, it takes steps or goes back.
    fn advance(&mut self, mut ticket: Box<Ticket>) -> Result<(), Error> {
        if let Some(transfer) = ticket.next_transfer() {
            let stream = ticket.stream();
            self.link
                .shared
                .totals
                .copied_pages
                .add(ticket.lease.cache.pending_copies());
            self.transferring.insert(stream, ticket);
            self.backend.transfer(stream, transfer)?;
        } else if ticket.is_parking() || ticket.has_no_work_left() {
            self.link.tell(SupervisorMessage::Returned(ticket));
        } else {
            let pass = *self
                .tenant_passes
                .entry(ticket.session.tenant.id)
                .or_default();
            self.running
                .insert(ticket.id, RunningTicket::new(ticket, pass));
        }
        Ok(())
    }

    fn end_transfer(
        &mut self,
        FinishedTransfer { stream, outcome }: FinishedTransfer,
    ) -> Result<(), Error> {
        let outcome = match outcome {
            Ok(_) | Err(Error::Memory(_)) => outcome,
            Err(failure) => return Err(failure),
        };
        let mut ticket = self
            .transferring
            .remove(&stream)
            .expect("a ticket stays while it transfers");
        match outcome {
            Ok(bytes) => ticket.end_transfer(bytes),
            Err(failure) => {
                tracing::warn!(parent: &ticket.session.span, %failure, "a transfer failed, so KV is dropped");
                ticket.lease.cache.clear();
                if !ticket.is_parking() {
                    ticket.finish(Err(failure.into()));
                }
            }
        }
        self.advance(ticket)
    }

    fn submit(&mut self, workspace: WorkspaceId) -> Result<(), Error> {
        let dispatch = self.dispatch;
        let shared = &self.link.shared;

        let mut size = self.backend.capacity().workspaces[workspace.0];
        let max_samples = size.sequences;
        if dispatch != Dispatch::Batched {
            size.sequences = 1;
        }
        let tile_room = self
            .backend
            .capacity()
            .image_input
            .map_or(0, |input| input.block_tokens);
        size.prefill_tokens -= tile_room;
        let mut plan = self.planner.plan_batch(
            self.running
                .values()
                .filter_map(|running| running.candidate(shared, dispatch)),
            size,
        );
        if tile_room > 0 {
            keep_tiles_whole(&mut plan, &self.running, tile_room);
        }
        let mut drafts = match &mut self.speculation {
            Some(speculation) => speculation.draft(&plan, &self.running, max_samples)?,
            None => HashMap::new(),
        };
        let drafted: usize = drafts.values().map(|draft| draft.tokens.len()).sum();
        let mut spare_samples = max_samples - plan.len() - drafted;
        // Late masks are for one slice of samples, so only a step without grammars can have more.
        let can_slice = self.backend.capacity().samples_in_slices
            && !plan.iter().any(|(id, _)| self.running[id].is_constrained());
        if can_slice {
            spare_samples += size.prefill_tokens;
        }
        let mut chunks = Vec::new();
        let mut passes_served = Vec::new();
        for (id, tokens) in plan {
            let running = self.running.get_mut(&id).expect("it is a candidate");
            let tenant = running.ticket.session.tenant.id;
            let tenant_pass = self.tenant_passes[&tenant];
            passes_served.push((tenant, running.pass));
            let tokens = running.fit_scores(tokens, &mut spare_samples);
            let forced = running.forced_draft(spare_samples);
            spare_samples -= forced.as_ref().map_or(0, |draft| draft.tokens.len());
            if let Some(chunk) =
                running.begin_step(tokens, forced.or(drafts.remove(&id)), tenant_pass)
            {
                running.wants_draft |= chunk.samples > 0
                    && self
                        .speculation
                        .as_ref()
                        .is_some_and(Speculation::always_drafts);
                chunks.push((id, chunk));
            }
        }
        for (tenant, pass) in passes_served {
            let furthest = self.tenant_passes.entry(tenant).or_default();
            *furthest = pass.max(*furthest);
        }
        if chunks.is_empty() {
            return Ok(());
        }
        let tokens: usize = chunks
            .iter()
            .map(|(_, chunk)| chunk.end - chunk.start)
            .sum();
        let number = shared.totals.steps.get() + 1;
        let span = tracing::trace_span!(
            "step",
            number,
            lane = workspace.0,
            rows = chunks.len(),
            tokens
        );
        loop {
            let sequences = chunks
                .iter()
                .map(|(id, chunk)| self.running[id].sequence(*chunk));
            let step = Step {
                workspace,
                dispatch,
                sequences: sequences.collect(),
            };
            match span.in_scope(|| self.backend.submit(&step)) {
                Err(failure @ Error::Memory(_)) => {
                    // Fail the sequence with the largest adjustments, masks and images, and submit the step without those.
                    let sizes = step
                        .sequences
                        .iter()
                        .map(|sequence| extra_bytes(sequence, size_of_val(&self.open_mask[..])));
                    // A score's adjustments stay when it fails.
                    let generations = sizes.zip(&chunks).filter(|(_, (id, chunk))| {
                        self.running[id].ticket.decoding().is_some() || chunk.samples == 0
                    });
                    let largest = generations.max_by_key(|(bytes, _)| *bytes);
                    let Some((1.., (id, _))) = largest else {
                        return Err(failure);
                    };
                    let running = self.running.get_mut(id).expect("it has a sequence");
                    running.ticket.finish(Err(failure.into()));
                }
                outcome => break outcome?,
            }
        }
        shared.totals.steps.add(1);
        shared.totals.computed_tokens.add(tokens);
        shared.totals.drafted_tokens.add(
            chunks
                .iter()
                .filter(|(id, _)| self.running[id].ticket.decoding().is_some())
                .map(|(_, chunk)| chunk.samples.saturating_sub(1))
                .sum(),
        );
        let mut tickets = Vec::new();
        for (id, _) in &chunks {
            let running = self.running.get_mut(id).expect("it has a sequence");
            if running.ticket.has_failed() {
                running.end_wait_for_mask(false);
            } else if running.awaits_mask() {
                tickets.push(*id);
            }
        }
        self.workspaces[workspace.0] = Some(InFlight {
            awaited: (!tickets.is_empty()).then_some(AwaitedMasks {
                tickets,
                since: None,
            }),
            sequences: chunks,
            span,
            since: Instant::now(),
        });
        Ok(())
    }

    fn collect(&mut self) -> Result<(), Error> {
        let finished = self.backend.collect()?;
        let InFlight {
            sequences,
            span,
            since,
            ..
        } = self.workspaces[finished.workspace.0]
            .take()
            .expect("its step was submitted");
        let _span = span.enter();
        let duration = self.pacing.record_step(since, Instant::now());
        let totals = &self.link.shared.totals;
        totals.sampled_tokens.add(finished.sampled.len());
        totals.experts.add(finished.experts);
        totals
            .expert_layers
            .add(self.backend.capacity().expert_layers);
        if let Some(speculation) = &mut self.speculation {
            speculation.time_step(duration, sequences.iter().map(|(_, chunk)| *chunk));
        }
        let mut sampled = &finished.sampled[..];
        let mut drafts = &finished.drafts[..];
        for &(id, chunk) in &sequences {
            let running = self
                .running
                .get_mut(&id)
                .expect("a ticket stays while it is in flight");
            let own = sampled
                .split_off(..chunk.samples)
                .expect("one result for each sample");
            let drafted = drafts
                .split_off(..chunk.device_drafts)
                .expect("one result for each draft token");
            let accepted = running.end_step(chunk, own, drafted);
            totals.accepted_tokens.add(accepted);
            if let Some(speculation) = &mut self.speculation {
                speculation.record_verdict(running, chunk, accepted);
            }
            if chunk.start < running.ticket.report_progress_until {
                self.link.tell(SupervisorMessage::Computed(id, chunk.end));
            }
        }
        if let Some(speculation) = &mut self.speculation {
            let ids: Vec<_> = sequences.iter().map(|(id, _)| *id).collect();
            speculation.choose(&ids, &mut self.running);
        }
        Ok(())
    }
}
