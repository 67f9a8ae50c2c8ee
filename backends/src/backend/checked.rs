//! The safe shell around each device's code.

use super::*;

/// What the CPU, CUDA and wgpu back ends implement. Its methods are those of [`Backend`], for work that has been validated.
pub(crate) trait Executor {
    /// # Safety
    /// The batch must be of a step that the [`WorkValidator`] for this executor's capacity counts as in flight until it is collected.
    unsafe fn submit(&mut self, batch: Batch<'_>) -> Result<(), Error>;

    /// # Safety
    /// The same validator must have accepted the masks.
    unsafe fn bind_masks(&mut self, workspace: WorkspaceId, masks: &[&[u32]]) -> Result<(), Error>;

    fn wait_for_step(&mut self, _timeout: Duration) -> Result<bool, Error> {
        Ok(true)
    }

    /// It gives the drafts one pass after another.
    fn collect(&mut self) -> Result<FinishedStep, Error>;

    /// # Safety
    /// The same validator must count the transfer as in flight until [`Self::transferred`] returns it.
    unsafe fn transfer(&mut self, stream: StreamId, transfer: Transfer) -> Result<(), Error>;

    fn transferred(&mut self) -> Option<FinishedTransfer>;

    fn driver_bytes(&self) -> Option<u64> {
        None
    }

    /// # Safety
    /// No work may be in flight.
    #[cfg(test)]
    unsafe fn poison(&mut self, capacity: &Capacity);

    #[cfg(test)]
    fn synchronize(&self) {}
}

/// Validates and flattens all work on its way to an executor.
pub(crate) struct Checked<E> {
    validator: WorkValidator,
    executor: E,
    /// For the step in each workspace, the slots of its draft tokens, in the order in which the executor reports them.
    draft_slots: Vec<Vec<u32>>,
}

impl<E: Executor> Checked<E> {
    /// `capacity` must be what the executor's memory was sized for.
    pub fn new(capacity: Capacity, executor: E) -> Self {
        Self {
            draft_slots: vec![Vec::new(); capacity.workspaces.len()],
            validator: WorkValidator::new(capacity),
            executor,
        }
    }

    /// Runs the start-up check of batch invariance, and notes the result in the capacity.
    #[cfg(feature = "wgpu")]
    pub fn check_batch_invariance(&mut self) -> Result<(), Error> {
        let fault = batch_invariance::batch_invariance_fault(self)?;
        self.validator.set_batch_invariance_fault(fault);
        Ok(())
    }

    /// Work must not be given to it directly.
    #[cfg(feature = "wgpu")]
    pub fn executor_mut(&mut self) -> &mut E {
        &mut self.executor
    }
}

impl<E: Executor> Backend for Checked<E> {
    fn capacity(&self) -> &Capacity {
        self.validator.capacity()
    }

    fn submit(&mut self, step: &Step<'_>) -> Result<(), Error> {
        self.validator.begin_step(step);
        let batch = Batch::new(step, self.validator.capacity());
        self.draft_slots[step.workspace.0] = batch.draft_slots();
        // SAFETY: the validator has accepted the step, and holds its pages until `collect`.
        let queued = unsafe { self.executor.submit(batch) };
        // After any other error part of the step may be running, so its pages stay held.
        if let Err(Error::Memory(_)) = queued {
            self.validator.end_step(step.workspace);
        }
        queued
    }

    fn bind_masks(&mut self, workspace: WorkspaceId, masks: &[&[u32]]) -> Result<(), Error> {
        self.validator.bind_masks(workspace, masks);
        // SAFETY: the validator has accepted them.
        unsafe { self.executor.bind_masks(workspace, masks) }
    }

    fn wait_for_step(&mut self, timeout: Duration) -> Result<bool, Error> {
        self.executor.wait_for_step(timeout)
    }

    fn collect(&mut self) -> Result<FinishedStep, Error> {
        assert!(self.validator.has_steps(), "no step is in flight");
        let mut finished = self.executor.collect()?;
        let mut drafts = Vec::from_iter(
            self.draft_slots[finished.workspace.0]
                .iter()
                .zip(finished.drafts),
        );
        drafts.sort_by_key(|(slot, _)| **slot);
        finished.drafts = drafts.into_iter().map(|(_, draft)| draft).collect();
        self.validator.end_step(finished.workspace);
        Ok(finished)
    }

    fn transfer(&mut self, stream: StreamId, transfer: Transfer) -> Result<(), Error> {
        self.validator.begin_transfer(stream, &transfer);
        // SAFETY: the validator has accepted the transfer, and holds its pages until `transferred`.
        let queued = unsafe { self.executor.transfer(stream, transfer) };
        if queued.is_err() {
            self.validator.end_transfer(stream);
        }
        queued
    }

    fn transferred(&mut self) -> Option<FinishedTransfer> {
        let finished = self.executor.transferred()?;
        self.validator.end_transfer(finished.stream);
        Some(finished)
    }

    fn driver_bytes(&self) -> Option<u64> {
        self.executor.driver_bytes()
    }

    #[cfg(test)]
    fn poison(&mut self) {
        assert!(!self.validator.has_steps());
        // SAFETY: tests call this before they submit any work.
        unsafe { self.executor.poison(self.validator.capacity()) }
    }

    #[cfg(test)]
    fn synchronize(&self) {
        self.executor.synchronize();
    }
}
