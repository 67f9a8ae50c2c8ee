//! The step thread: plan, submit, deliver, back to back. It is the only caller of the back end.
//!
//! No mailbox lies between two steps. The next one is queued before this one's tokens are read.

mod counts;
mod planner;
mod runner;

use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{Receiver, TryRecvError};

use actorlm_backends::{Backend, Dispatch, Error, LaneId, Step};
use ractor::ActorRef;

use crate::supervisor::Message;
use crate::ticket::{Ticket, TicketId};
pub(crate) use counts::Counts;
use runner::{Chunk, Runner};

/// Totals since the start.
#[derive(Default)]
pub(crate) struct Totals {
    pub steps: AtomicU64,
    pub computed_tokens: AtomicU64,
    pub sampled_tokens: AtomicU64,
}

/// The step thread's ties to the supervisor.
pub(crate) struct Link {
    /// Holds no more tickets than there are streams. The thread ends when it is closed.
    pub admitted: Receiver<Ticket>,
    pub supervisor: ActorRef<Message>,
    pub totals: Arc<Totals>,
    pub dispatch: Dispatch,
}

pub(crate) struct StepThread {
    /// Declared first, so that the device has finished before any ticket's pages are freed.
    backend: Box<dyn Backend>,
    link: Link,
    running: BTreeMap<TicketId, Runner>,
    /// The rows on each lane; empty where it is free.
    lanes: Vec<Vec<(TicketId, Chunk)>>,
}

impl StepThread {
    /// Runs until the supervisor is gone. If the device fails, so does every ticket from then on.
    pub fn run(backend: Box<dyn Backend>, link: Link) {
        let lanes = match link.dispatch {
            Dispatch::Batched | Dispatch::Serial => 2,
            Dispatch::Streams => backend.capacity().lanes.len(),
        };
        let mut thread = Self {
            backend,
            link,
            running: BTreeMap::new(),
            lanes: vec![Vec::new(); lanes],
        };
        let failure = match catch_unwind(AssertUnwindSafe(|| thread.serve())) {
            Ok(Ok(())) => return,
            Ok(Err(failure)) => failure,
            Err(_) => Error::DeviceFailed("the step thread panicked".into()),
        };
        tracing::error!(%failure, "no more steps can run");
        let Self {
            backend,
            link,
            running,
            ..
        } = thread;
        drop(backend);
        for mut ticket in running
            .into_values()
            .map(|runner| runner.ticket)
            .chain(&link.admitted)
        {
            ticket.failure = Some(failure.clone().into());
            let _ = link.supervisor.cast(Message::Returned(Box::new(ticket)));
        }
    }

    fn serve(&mut self) -> Result<(), Error> {
        while self.take_arrivals() {
            for lane in 0..self.lanes.len() {
                if self.lanes[lane].is_empty() {
                    self.submit(LaneId(lane))?;
                }
            }
            if self.lanes.iter().any(|rows| !rows.is_empty()) {
                self.deliver()?;
            }
            for (_, runner) in self
                .running
                .extract_if(.., |_, runner| runner.should_leave())
            {
                let _ = self
                    .link
                    .supervisor
                    .cast(Message::Returned(Box::new(runner.ticket)));
            }
        }
        Ok(())
    }

    /// Waits for a ticket if there is nothing to do. Says whether to go on.
    fn take_arrivals(&mut self) -> bool {
        loop {
            let arrival = if self.running.is_empty() {
                self.link.admitted.recv().map_err(TryRecvError::from)
            } else {
                self.link.admitted.try_recv()
            };
            match arrival {
                Ok(ticket) => self.running.insert(ticket.id, Runner::new(ticket)),
                Err(reason) => return reason == TryRecvError::Empty,
            };
        }
    }

    fn submit(&mut self, lane: LaneId) -> Result<(), Error> {
        let (dispatch, totals) = (self.link.dispatch, &self.link.totals);
        let mut shape = self.backend.capacity().lanes[lane.0];
        if dispatch != Dispatch::Batched {
            shape.rows = 1;
        }
        let number = totals.steps.load(Ordering::Relaxed) + 1;
        let plan = planner::plan(self.running.values().filter_map(Runner::demand), shape);
        let begin = |(id, tokens)| Some((id, self.running.get_mut(&id)?.begin(tokens, number)?));
        let chunks: Vec<_> = plan.into_iter().filter_map(begin).collect();
        if chunks.is_empty() {
            return Ok(());
        }
        let rows = chunks
            .iter()
            .map(|(id, chunk)| self.running[id].row(*chunk))
            .collect();
        self.backend.submit(&Step {
            lane,
            dispatch,
            rows,
        })?;

        let tokens: usize = chunks
            .iter()
            .map(|(_, chunk)| chunk.end - chunk.start)
            .sum();
        totals.steps.store(number, Ordering::Relaxed);
        totals
            .computed_tokens
            .fetch_add(tokens as u64, Ordering::Relaxed);
        self.lanes[lane.0] = chunks;
        Ok(())
    }

    fn deliver(&mut self) -> Result<(), Error> {
        let finished = self.backend.collect()?;
        self.link
            .totals
            .sampled_tokens
            .fetch_add(finished.sampled.len() as u64, Ordering::Relaxed);
        let mut drawn = finished.sampled.into_iter();
        for (id, chunk) in self.lanes[finished.lane.0].drain(..) {
            let runner = self
                .running
                .get_mut(&id)
                .expect("a ticket stays while it is in flight");
            runner.end(chunk, &mut drawn);
        }
        Ok(())
    }
}
