//! A tenant's weight and limits, and the refusals that those lead to.

use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::{Stored, Tenant};
use crate::Error;

const MAX_WEIGHT: u32 = 1000;
/// When to try again after a limit that does not lift by the clock.
const RETRY_AFTER: Duration = Duration::from_secs(1);
/// A tenant counts as past a limit for at least this long after a refusal.
const MIN_LIMITED_TIME: Duration = Duration::from_secs(10);

/// A tenant's share and limits. They change when its tokens come and whether a call is taken, and never which tokens it gets.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct TenantPolicy {
    /// From 1 to 1,000; by default 1. Tenants that compete for steps, prompt tokens or KV get them in proportion to their weights.
    pub weight: u32,
    /// The most open sessions, stored ones included. Its evictable sessions give way first.
    pub max_sessions: Option<usize>,
    /// The most requests that a server has in progress for it. Each choice of a request counts.
    pub max_requests: Option<usize>,
    /// The tokens that its calls may add to sessions in a minute, given and generated. A minute's worth can be saved up.
    pub tokens_per_minute: Option<u64>,
    /// The most bytes of its stored sessions, snapshots and responses.
    pub max_stored_bytes: Option<u64>,
}

impl Default for TenantPolicy {
    fn default() -> Self {
        Self {
            weight: 1,
            max_sessions: None,
            max_requests: None,
            tokens_per_minute: None,
            max_stored_bytes: None,
        }
    }
}

impl TenantPolicy {
    /// Checks that every value is in its range.
    pub fn check(&self) -> Result<(), Error> {
        if !(1..=MAX_WEIGHT).contains(&self.weight) {
            return Err(Error::invalid(
                "weight",
                self.weight,
                format!("from 1 to {MAX_WEIGHT}"),
            ));
        }
        for (limit, is_zero) in [
            (TenantLimit::Sessions, self.max_sessions == Some(0)),
            (TenantLimit::Requests, self.max_requests == Some(0)),
            (
                TenantLimit::TokensPerMinute,
                self.tokens_per_minute == Some(0),
            ),
        ] {
            if is_zero {
                return Err(Error::invalid(limit.name(), 0, "at least 1, or left out"));
            }
        }
        Ok(())
    }
}

/// One of the limits of a [`TenantPolicy`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum TenantLimit {
    /// [`TenantPolicy::max_sessions`].
    Sessions,
    /// [`TenantPolicy::max_requests`].
    Requests,
    /// [`TenantPolicy::tokens_per_minute`].
    TokensPerMinute,
    /// [`TenantPolicy::max_stored_bytes`].
    Stored,
}

impl TenantLimit {
    /// Its key in a tenants file.
    pub fn name(self) -> &'static str {
        match self {
            Self::Sessions => "max_sessions",
            Self::Requests => "max_requests",
            Self::TokensPerMinute => "tokens_per_minute",
            Self::Stored => "max_stored",
        }
    }

    pub(crate) fn advice(self) -> &'static str {
        match self {
            Self::Sessions => "close a session",
            Self::Requests => "wait for a request to end",
            Self::TokensPerMinute => "wait, and try again",
            Self::Stored => "delete sessions, snapshots, responses or conversations",
        }
    }
}

/// A policy, with the token bucket for its rate.
#[derive(Debug)]
pub(super) struct Allowance {
    policy: TenantPolicy,
    /// The tokens that have been spent and not yet earned back, as of `at`. They can exceed a minute's
    /// worth, so that a call of any size is taken in the end and a reply is never cut short.
    spent: f64,
    at: Instant,
}

impl Allowance {
    pub fn new(now: Instant) -> Self {
        Self {
            policy: TenantPolicy::default(),
            spent: 0.0,
            at: now,
        }
    }

    /// Spends tokens. If none are left, it returns how long it takes to earn one.
    fn spend(&mut self, tokens: usize, now: Instant) -> Option<Duration> {
        let per_minute = self.policy.tokens_per_minute? as f64;
        let earned = now.saturating_duration_since(self.at).as_secs_f64() * per_minute / 60.0;
        self.spent = (self.spent - earned).max(0.0) + tokens as f64;
        self.at = now;
        let lacking = self.spent + 1.0 - per_minute;
        (lacking > 0.0).then(|| Duration::from_secs_f64(lacking * 60.0 / per_minute))
    }
}

impl Tenant {
    /// Its share and limits.
    pub fn policy(&self) -> TenantPolicy {
        self.allowance.lock().policy
    }

    pub(crate) fn set_policy(&self, policy: TenantPolicy) {
        let mut allowance = self.allowance.lock();
        if allowance.policy != policy {
            self.limited_until.store(0, Ordering::Relaxed);
        }
        allowance.spend(0, Instant::now());
        if policy.tokens_per_minute.is_none() {
            allowance.spent = 0.0;
        }
        allowance.policy = policy;
        self.weight.store(policy.weight, Ordering::Relaxed);
        self.has_policy.store(true, Ordering::Relaxed);
    }

    /// Charges tokens to its rate.
    pub(crate) fn spend_tokens(&self, tokens: usize) {
        let wait = self.allowance.lock().spend(tokens, Instant::now());
        if let Some(wait) = wait {
            self.mark_limited(wait);
        }
    }

    /// Fails if it has used up its rate.
    pub fn check_token_rate(&self) -> Result<(), Error> {
        let mut allowance = self.allowance.lock();
        let rate = allowance.policy.tokens_per_minute;
        match allowance.spend(0, Instant::now()).zip(rate) {
            Some((wait, rate)) => Err(self.refuse_for(TenantLimit::TokensPerMinute, rate, wait)),
            None => Ok(()),
        }
    }

    /// Fails if its limit leaves no room to store `added` bytes in place of `replaced`. Its evictable
    /// sessions do not count here, as they give way.
    pub fn check_storage(&self, added: u64, replaced: u64) -> Result<(), Error> {
        let kept = [Stored::Sessions, Stored::Snapshots, Stored::Responses]
            .map(|kind| self.stored_bytes_of(kind));
        let bytes = kept.iter().sum::<u64>().saturating_sub(replaced) + added.max(1);
        match self.policy().max_stored_bytes {
            Some(most) if bytes > most => Err(self.refuse(TenantLimit::Stored, most)),
            _ => Ok(()),
        }
    }

    /// Counts a refusal for a limit that is set to `value`, and returns its error.
    pub fn refuse(&self, limit: TenantLimit, value: u64) -> Error {
        self.refuse_for(limit, value, RETRY_AFTER)
    }

    fn refuse_for(&self, limit: TenantLimit, value: u64, retry_after: Duration) -> Error {
        self.refusals.add(1);
        self.mark_limited(retry_after.max(MIN_LIMITED_TIME));
        Error::TenantLimit {
            limit,
            value,
            retry_after,
        }
    }

    fn mark_limited(&self, time: Duration) {
        let until = self.epoch.elapsed() + time;
        self.limited_until
            .fetch_max(until.as_millis() as u64, Ordering::Relaxed);
    }

    /// Whether it has used up its rate, or was refused lately. Its sessions are then the first to be parked.
    pub(crate) fn is_past_limit(&self, now: Instant) -> bool {
        let until = Duration::from_millis(self.limited_until.load(Ordering::Relaxed));
        now < self.epoch + until
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_minute_can_be_saved_up_and_a_debt_is_paid_off_at_the_rate() {
        let start = Instant::now();
        let mut allowance = Allowance::new(start);
        allowance.policy.tokens_per_minute = Some(600);
        let mut wait_after = |tokens, seconds| {
            let wait = allowance.spend(tokens, start + Duration::from_secs(seconds));
            wait.map(|wait| wait.as_millis())
        };

        assert_eq!(wait_after(599, 3600), None);
        assert_eq!(wait_after(1200, 3600), Some(120_000));
        assert_eq!(wait_after(0, 3660), Some(60_000));
        assert_eq!(wait_after(0, 3720), None);
    }
}
