//! The account of the tokens that a tenant has used.

use serde::{Deserialize, Serialize};

use super::Tenant;

/// Counts of tokens. A state folder keeps each tenant's across restarts.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Usage {
    /// The sum of its replies' prompt lengths.
    pub prompt_tokens: u64,
    /// How many of those needed no computing.
    pub cached_tokens: u64,
    /// The sum of its replies' lengths.
    pub generated_tokens: u64,
    /// All tokens that were put through the model for it. Unlike the other counts, this includes
    /// appends, scores, drafts, recomputed KV and replies that failed.
    pub computed_tokens: u64,
}

impl Usage {
    /// The counts of one reply.
    #[doc(hidden)]
    pub fn of_reply(prompt_tokens: usize, cached_tokens: usize, generated_tokens: usize) -> Self {
        Self {
            prompt_tokens: prompt_tokens as u64,
            cached_tokens: cached_tokens as u64,
            generated_tokens: generated_tokens as u64,
            computed_tokens: 0,
        }
    }
}

impl Tenant {
    /// All that it has used.
    pub fn usage(&self) -> Usage {
        let mut usage = *self.usage.lock();
        usage.computed_tokens += self.computed_tokens.get();
        usage
    }

    /// Adds `added` to its account, in place of `withdrawn`, which was added before.
    pub fn amend_usage(&self, withdrawn: Usage, added: Usage) {
        let usage = &mut *self.usage.lock();
        // An erasure may have emptied the account since `withdrawn` was added.
        let amend =
            |total: &mut u64, withdrawn, added| *total = total.saturating_sub(withdrawn) + added;
        amend(
            &mut usage.prompt_tokens,
            withdrawn.prompt_tokens,
            added.prompt_tokens,
        );
        amend(
            &mut usage.cached_tokens,
            withdrawn.cached_tokens,
            added.cached_tokens,
        );
        amend(
            &mut usage.generated_tokens,
            withdrawn.generated_tokens,
            added.generated_tokens,
        );
        amend(
            &mut usage.computed_tokens,
            withdrawn.computed_tokens,
            added.computed_tokens,
        );
    }

    /// Empties its account, and returns what that held.
    pub(crate) fn take_usage(&self) -> Usage {
        let mut usage = std::mem::take(&mut *self.usage.lock());
        usage.computed_tokens += self.computed_tokens.take();
        usage
    }
}
