//! How a session's calls meet its tenant's limits, and how its replies enter the tenant's account.

use actorlm_actors::Usage;

use super::transaction::Transaction;
use crate::storage::Receipt;
use crate::{Error, Runtime, Session};

impl Session {
    /// Begins an operation that computes tokens and adds them to the history.
    pub(super) fn begin_growing(&self) -> Result<Transaction, Error> {
        let transaction = self.begin()?;
        self.check_token_rate()?;
        self.check_storage()?;
        Ok(transaction)
    }

    pub(super) fn check_token_rate(&self) -> Result<(), Error> {
        match self.runtime.is_admitted {
            true => Ok(()),
            false => self.handle.tenant().check_token_rate(),
        }
    }

    /// Refuses to let a stored session grow once its tenant's storage is full. An evictable one is closed instead.
    pub(super) fn check_storage(&self) -> Result<(), Error> {
        let is_kept =
            self.runtime.state.is_some() && self.label().is_some() && !self.handle.is_evictable();
        match is_kept {
            true => self.handle.tenant().check_storage(0, 0),
            false => Ok(()),
        }
    }
}

impl Runtime {
    /// Counts a prompt that has no reply, and returns when that is on the disk.
    #[cfg(feature = "serve")]
    pub(crate) async fn count_prompt(&self, tokens: usize) -> Result<(), Error> {
        let usage = Usage::of_reply(tokens, 0, 0);
        self.tenant.amend_usage(Usage::default(), usage);
        let Some(receipt) = self.store_usage() else {
            return Ok(());
        };
        receipt
            .await
            .inspect_err(|_| self.tenant.amend_usage(usage, Usage::default()))
    }

    /// Queues the tenant's account for the state folder. It gives a receipt if a reply must wait for that.
    pub(crate) fn store_usage(&self) -> Option<Receipt> {
        let state = self.state.as_ref().filter(|_| self.tenant.is_accounted())?;
        Some(state.put_usage(&self.tenant))
    }
}

/// What one reply has added to its tenant's account.
///
/// A reply is counted just before its last piece is read, so that the count is on the disk by then. If it is
/// dropped or fails in that moment, the count is corrected.
#[derive(Default)]
pub(super) struct Meter {
    counted: Usage,
    /// Whether another reply of the same request counts the prompt.
    pub shares_prompt: bool,
}

impl Meter {
    /// Makes `usage` the reply's count. Says whether that changed the account.
    pub fn set(&mut self, runtime: &Runtime, mut usage: Usage) -> bool {
        if self.shares_prompt {
            usage.prompt_tokens = 0;
            usage.cached_tokens = 0;
        }
        let before = std::mem::replace(&mut self.counted, usage);
        runtime.tenant.amend_usage(before, usage);
        before != usage
    }
}
