//! Faults on request, for the soak harness: a back end that passes everything on, until one is armed.

use std::collections::{HashSet, VecDeque};
use std::sync::Arc;

use actorlm_backends::{
    Backend, Capacity, Error, FinishedStep, FinishedTransfer, PAGE_TOKENS, PageContent, PageId,
    PagePart, Sequence, StateUpdate, Step, StreamId, Transfer, WorkspaceId,
};
use parking_lot::Mutex;

/// Something that goes wrong once, at the next chance.
///
/// A runtime keeps its promises through the first three. The others are planted bugs, which break
/// them, to show that a check would notice.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Fault {
    /// A copy of pages finds no memory.
    FailedAllocation,
    /// One sequence of a step has logits that are not finite.
    FailedRow,
    /// A step fails, and the device with it.
    LostDevice,
    /// One bit of a running session's KV changes.
    FlippedKvBit,
    /// Two running sessions get each other's first page.
    SwappedPages,
    /// A page is taken and never given back.
    LeakedPage,
    /// An idle session's history loses its last token.
    LostToken,
    /// A step leaves a session's recurrent state as it was, when it should store a later one.
    StaleState,
}

pub(crate) type ArmedFaults = Arc<Mutex<HashSet<Fault>>>;

pub(crate) struct FaultyBackend {
    inner: Box<dyn Backend>,
    armed: ArmedFaults,
    steps_in_flight: usize,
    unsampled_steps: usize,
    transfers_in_flight: usize,
    /// What ended while a bug was being planted, or was made to fail.
    finished: VecDeque<FinishedStep>,
    transferred: VecDeque<FinishedTransfer>,
}

impl FaultyBackend {
    pub fn new(inner: Box<dyn Backend>, armed: ArmedFaults) -> Self {
        Self {
            inner,
            armed,
            steps_in_flight: 0,
            unsampled_steps: 0,
            transfers_in_flight: 0,
            finished: VecDeque::new(),
            transferred: VecDeque::new(),
        }
    }

    fn fires(&self, fault: Fault) -> bool {
        self.armed.lock().remove(&fault)
    }

    /// Changes the bytes of device pages, once no other work is in flight.
    fn tamper(
        &mut self,
        stream: StreamId,
        pages: &[PageId],
        change: impl FnOnce(&mut [u8]),
    ) -> Result<(), Error> {
        for _ in 0..std::mem::take(&mut self.steps_in_flight) {
            self.finished.push_back(self.inner.collect()?);
        }
        while self.transfers_in_flight > 0 {
            if let Some(ended) = self.poll_inner() {
                self.transferred.push_back(ended);
            }
        }
        let parts = pages.iter().map(|&page| PagePart {
            page,
            content: PageContent::Kv {
                group: 0,
                positions: PAGE_TOKENS,
            },
        });
        let mut bytes = self.await_transfer(stream, Transfer::Read(parts.collect()))?;
        change(&mut bytes);
        self.await_transfer(stream, Transfer::Write(pages.into(), bytes))
            .map(drop)
    }

    fn await_transfer(&mut self, stream: StreamId, transfer: Transfer) -> Result<Vec<u8>, Error> {
        self.inner.transfer(stream, transfer)?;
        loop {
            match self.inner.transferred() {
                Some(ended) => return ended.outcome,
                None => std::thread::yield_now(),
            }
        }
    }

    fn poll_inner(&mut self) -> Option<FinishedTransfer> {
        let ended = self.inner.transferred()?;
        self.transfers_in_flight -= 1;
        Some(ended)
    }
}

/// The sequence's update without the storing of a later state, if it has that and is valid without it.
fn with_stale_state<'a>(sequence: &Sequence<'a>) -> Option<StateUpdate<'a>> {
    let mut update = sequence
        .state
        .filter(|update| update.before.stored > 0 && update.after.stored > update.before.stored)?;
    update.after.stored = update.before.stored;
    update.after.can_serve(sequence.end()).then_some(update)
}

impl Backend for FaultyBackend {
    fn capacity(&self) -> &Capacity {
        self.inner.capacity()
    }

    fn submit(&mut self, step: &Step<'_>) -> Result<(), Error> {
        if self.fires(Fault::LostDevice) {
            return Err(Error::DeviceFailed("an admin injected this fault".into()));
        }
        let decoding = step
            .sequences
            .iter()
            .filter(|sequence| sequence.start >= PAGE_TOKENS && !sequence.samples.is_empty());
        // Tampering waits for all steps, which one without its masks would never end.
        let decoding = decoding.filter(|_| self.unsampled_steps == 0);
        let mut firsts = decoding.map(|sequence| sequence.tables[0].pages[0]);
        if let (Some(page), stream) = (firsts.next(), step.sequences[0].stream) {
            if self.fires(Fault::FlippedKvBit) {
                self.tamper(stream, &[page], |bytes| bytes[1] ^= 0x80)?;
            } else if let Some(other) = firsts.find(|other| *other != page)
                && self.fires(Fault::SwappedPages)
            {
                self.tamper(stream, &[page, other], |bytes| {
                    bytes.rotate_left(bytes.len() / 2)
                })?;
            }
        }
        let stale = step
            .sequences
            .iter()
            .position(|sequence| with_stale_state(sequence).is_some());
        match stale.filter(|_| self.fires(Fault::StaleState)) {
            Some(index) => {
                let mut sequences = step.sequences.clone();
                sequences[index].state = with_stale_state(&sequences[index]);
                self.inner.submit(&Step { sequences, ..*step })?;
            }
            None => self.inner.submit(step)?,
        }
        match step.late_masks() {
            0 => self.steps_in_flight += 1,
            _ => self.unsampled_steps += 1,
        }
        Ok(())
    }

    fn bind_masks(&mut self, workspace: WorkspaceId, masks: &[&[u32]]) -> Result<(), Error> {
        self.inner.bind_masks(workspace, masks)?;
        self.unsampled_steps -= 1;
        self.steps_in_flight += 1;
        Ok(())
    }

    fn wait_for_step(&mut self, timeout: std::time::Duration) -> Result<bool, Error> {
        Ok(!self.finished.is_empty() || self.inner.wait_for_step(timeout)?)
    }

    fn collect(&mut self) -> Result<FinishedStep, Error> {
        if let Some(finished) = self.finished.pop_front() {
            return Ok(finished);
        }
        self.steps_in_flight -= 1;
        let mut finished = self.inner.collect()?;
        if let Some(sample) = finished.sampled.last_mut()
            && self.fires(Fault::FailedRow)
        {
            *sample = None;
        }
        Ok(finished)
    }

    fn transfer(&mut self, stream: StreamId, transfer: Transfer) -> Result<(), Error> {
        if !self.fires(Fault::FailedAllocation) {
            self.inner.transfer(stream, transfer)?;
            self.transfers_in_flight += 1;
            return Ok(());
        }
        let outcome = Err(Error::Memory(
            "an allocation failed, as an admin injected that fault".into(),
        ));
        self.transferred
            .push_back(FinishedTransfer { stream, outcome });
        Ok(())
    }

    fn transferred(&mut self) -> Option<FinishedTransfer> {
        self.transferred.pop_front().or_else(|| self.poll_inner())
    }

    fn driver_bytes(&self) -> Option<u64> {
        self.inner.driver_bytes()
    }
}
