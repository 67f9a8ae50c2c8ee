//! The step thread: plan, submit, deliver, back to back. It is the only caller of the back end.
//!
//! No mailbox lies between two steps. The next one is queued before this one's tokens are read.
//! Sessions' transfers are only started and noticed here, and run on their own streams meanwhile.

mod counts;
mod planner;
mod runner;
mod speculation;

use std::collections::{BTreeMap, HashMap};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use actorlm_backends::{Backend, Dispatch, Error, LaneId, Row, Step, StreamId, Transferred};
use ractor::ActorRef;

use crate::board::Board;
use crate::supervisor::Message;
use crate::ticket::{Ticket, TicketId};
use crate::{Audit, Drafting, ReplyTo};
pub(crate) use counts::Counts;
use runner::{Chunk, Runner};
use speculation::Speculation;

/// How often transfers are looked at while no step runs.
const TRANSFER_POLL: Duration = Duration::from_micros(50);

pub(crate) enum Command {
    Admit(Box<Ticket>),
    SetDispatch(Dispatch),
    /// Adds what only the device knows, and answers.
    FinishAudit(Audit, ReplyTo<Audit>),
}

/// The step thread's ties to the supervisor.
pub(crate) struct Link {
    /// Holds no more tickets than there are streams. The thread ends when it is closed.
    pub commands: Receiver<Command>,
    pub supervisor: ActorRef<Message>,
    pub board: Arc<Board>,
    /// The mode that is asked for.
    pub dispatch: Dispatch,
}

impl Link {
    fn tell(&self, message: Message) {
        let _ = self.supervisor.cast(message);
    }
}

/// The size of a row's adjustments and masks, for which a back end may have to allocate.
fn sampling_bytes(row: &Row<'_>) -> usize {
    let draws = row.draws.iter();
    draws
        .map(|draw| size_of_val(draw.adjustments) + draw.mask.map_or(0, size_of_val))
        .sum()
}

struct InFlight {
    rows: Vec<(TicketId, Chunk)>,
    span: tracing::Span,
    since: Instant,
}

pub(crate) struct StepThread {
    /// Declared first, so that the device has finished before any ticket's pages are freed.
    backend: Box<dyn Backend>,
    speculation: Option<Speculation>,
    link: Link,
    /// The mode of the steps in flight.
    dispatch: Dispatch,
    running: BTreeMap<TicketId, Runner>,
    transferring: HashMap<StreamId, Box<Ticket>>,
    lanes: Vec<Option<InFlight>>,
    /// The furthest pass that has been served.
    front: u64,
}

impl StepThread {
    /// Runs until the supervisor is gone. If the device fails, so does every ticket from then on.
    pub fn run(backend: Box<dyn Backend>, drafting: Drafting, link: Link) {
        let mut thread = Self {
            speculation: drafting
                .into_drafter(backend.capacity())
                .map(|drafter| Speculation::new(drafter, backend.capacity())),
            lanes: backend.capacity().lanes.iter().map(|_| None).collect(),
            backend,
            dispatch: link.dispatch,
            link,
            running: BTreeMap::new(),
            transferring: HashMap::new(),
            front: 0,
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
        let _ = link.board.failure.set(failure.into());
        link.tell(Message::DeviceLost);
        drop((backend, speculation));
        let later = link.commands.iter().filter_map(|command| match command {
            Command::Admit(ticket) => Some(ticket),
            Command::SetDispatch(_) => None,
            Command::FinishAudit(audit, reply) => {
                let _ = reply.send(Ok(audit));
                None
            }
        });
        let running = running.into_values().map(|runner| runner.ticket);
        for ticket in running.chain(transferring.into_values()).chain(later) {
            link.tell(Message::Returned(ticket));
        }
    }

    fn serve(&mut self) -> Result<(), Error> {
        while self.take_commands()? {
            while let Some(transferred) = self.backend.transferred() {
                self.end_transfer(transferred)?;
            }
            if self.lanes.iter().all(Option::is_none) {
                self.dispatch = self.link.dispatch;
            }
            let lanes = match self.dispatch {
                old if old != self.link.dispatch => 0,
                Dispatch::Batched | Dispatch::Serial => 2,
                Dispatch::Streams => self.lanes.len(),
            };
            for lane in 0..lanes {
                // A batch that ran ahead would leave out those that wait to draft.
                let waits = self.dispatch == Dispatch::Batched
                    && self.speculation.is_some()
                    && self.running.values().any(Runner::holds_back);
                if self.lanes[lane].is_none() && !waits {
                    self.submit(LaneId(lane))?;
                }
            }
            if self.lanes.iter().any(Option::is_some) {
                self.deliver()?;
            }
            for (_, runner) in self
                .running
                .extract_if(.., |_, runner| runner.should_leave(&self.link.board))
            {
                if let Some(speculation) = &mut self.speculation {
                    speculation.forget(runner.ticket.id);
                }
                self.link.tell(Message::Returned(runner.ticket));
            }
        }
        Ok(())
    }

    /// Waits for a command if there is nothing to do. Says whether to go on.
    fn take_commands(&mut self) -> Result<bool, Error> {
        loop {
            let command = match (self.running.is_empty(), self.transferring.is_empty()) {
                (true, true) => self.link.commands.recv().map_err(RecvTimeoutError::from),
                (true, false) => self.link.commands.recv_timeout(TRANSFER_POLL),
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
                .board
                .totals
                .copied_pages
                .add(ticket.residence.cache.moving());
            self.transferring.insert(stream, ticket);
            self.backend.transfer(stream, transfer)?;
        } else if ticket.is_parking() || ticket.is_over() {
            self.link.tell(Message::Returned(ticket));
        } else {
            self.running
                .insert(ticket.id, Runner::new(ticket, self.front));
        }
        Ok(())
    }

    fn end_transfer(&mut self, Transferred { stream, outcome }: Transferred) -> Result<(), Error> {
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
                ticket.residence.cache.clear();
                ticket.failure = (!ticket.is_parking()).then(|| failure.into());
            }
        }
        self.advance(ticket)
    }

    fn submit(&mut self, lane: LaneId) -> Result<(), Error> {
        let dispatch = self.dispatch;
        let board = &self.link.board;
        let front = self.front;
        let mut shape = self.backend.capacity().lanes[lane.0];
        let most_draws = shape.rows;
        if dispatch != Dispatch::Batched {
            shape.rows = 1;
        }
        let plan = planner::plan(
            self.running
                .values()
                .filter_map(|runner| runner.demand(board, dispatch)),
            shape,
        );
        let mut drafts = match &mut self.speculation {
            Some(speculation) => speculation.draft(&plan, &self.running, most_draws)?,
            None => HashMap::new(),
        };
        let begin = |(id, tokens)| {
            let runner = self.running.get_mut(&id)?;
            self.front = self.front.max(runner.pass);
            Some((id, runner.begin(tokens, drafts.remove(&id), front)?))
        };
        let chunks: Vec<_> = plan.into_iter().filter_map(begin).collect();
        if chunks.is_empty() {
            return Ok(());
        }
        let tokens: usize = chunks
            .iter()
            .map(|(_, chunk)| chunk.end - chunk.start)
            .sum();
        let number = board.totals.steps.get() + 1;
        let span = tracing::trace_span!("step", number, lane = lane.0, rows = chunks.len(), tokens);
        loop {
            let rows = chunks
                .iter()
                .map(|(id, chunk)| self.running[id].row(*chunk));
            let step = Step {
                lane,
                dispatch,
                rows: rows.collect(),
            };
            match span.in_scope(|| self.backend.submit(&step)) {
                Err(failure @ Error::Memory(_)) => {
                    // The row that asks for the most fails, and the step goes on without its demands.
                    let sizes = step.rows.iter().map(sampling_bytes);
                    let largest = sizes.zip(&chunks).max_by_key(|(bytes, _)| *bytes);
                    let Some((1.., (id, _))) = largest else {
                        return Err(failure);
                    };
                    let runner = self.running.get_mut(id).expect("it has a row");
                    runner.ticket.failure = Some(failure.into());
                }
                outcome => break outcome?,
            }
        }
        board.totals.steps.add(1);
        board.totals.computed_tokens.add(tokens);
        board.totals.drafted_tokens.add(
            chunks
                .iter()
                .map(|(_, chunk)| chunk.draws.saturating_sub(1))
                .sum(),
        );
        self.lanes[lane.0] = Some(InFlight {
            rows: chunks,
            span,
            since: Instant::now(),
        });
        Ok(())
    }

    fn deliver(&mut self) -> Result<(), Error> {
        let finished = self.backend.collect()?;
        let InFlight { rows, span, since } = self.lanes[finished.lane.0]
            .take()
            .expect("its step was submitted");
        let _span = span.enter();
        let totals = &self.link.board.totals;
        totals.sampled_tokens.add(finished.sampled.len());
        totals.experts.add(finished.experts);
        totals
            .expert_layers
            .add(self.backend.capacity().expert_layers);
        if let Some(speculation) = &mut self.speculation {
            speculation.time_step(
                since,
                rows.iter().map(|(_, chunk)| chunk.end - chunk.start).sum(),
            );
        }
        let mut drawn = &finished.sampled[..];
        for &(id, chunk) in &rows {
            let runner = self
                .running
                .get_mut(&id)
                .expect("a ticket stays while it is in flight");
            let own = drawn
                .split_off(..chunk.draws)
                .expect("one result for each draw");
            totals.accepted_tokens.add(runner.end(chunk, own));
            if chunk.start < runner.ticket.leads_to {
                self.link.tell(Message::Computed(id, chunk.end));
            }
        }
        if let Some(speculation) = &mut self.speculation {
            let ids: Vec<_> = rows.iter().map(|(id, _)| *id).collect();
            speculation.choose(&ids, &mut self.running);
        }
        Ok(())
    }
}
