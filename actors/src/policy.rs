//! What an admin allows one session. It changes when tokens come and how many, and never which.

use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use crate::Error;

/// A session that was served late may catch up by this much, so that its mean rate holds.
const SLACK: Duration = Duration::from_millis(5);

/// A session's share and limits.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Policy {
    /// From 1 to 1,000; by default 10. When not all sessions fit in a step, each gets steps in
    /// proportion to its priority.
    pub priority: u32,
    /// The most tokens that it generates in a second, from 0.01 to 1,000,000.
    pub token_rate: Option<f64>,
    /// Limits on its replies and its history.
    pub length_limits: LengthLimits,
}

/// Limits on one session, below the runtime's own. They also end a generation in progress.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct LengthLimits {
    /// The most tokens in one generation.
    pub max_tokens: Option<usize>,
    /// The longest history.
    pub max_history: Option<usize>,
}

impl Default for Policy {
    fn default() -> Self {
        Self {
            priority: 10,
            token_rate: None,
            length_limits: LengthLimits::default(),
        }
    }
}

impl Policy {
    /// Checks that every value is in its range.
    pub fn check(&self) -> Result<(), Error> {
        let LengthLimits {
            max_tokens,
            max_history,
        } = self.length_limits;
        if !(1..=1000).contains(&self.priority) {
            Err(Error::invalid(
                "the priority",
                self.priority,
                "from 1 to 1000",
            ))
        } else if let Some(rate) = self.token_rate.filter(|rate| !(0.01..=1e6).contains(rate)) {
            Err(Error::invalid(
                "the token rate",
                rate,
                "from 0.01 to 1000000",
            ))
        } else if max_tokens == Some(0) || max_history == Some(0) {
            Err(Error::invalid("a length limit", 0, "at least 1"))
        } else {
            Ok(())
        }
    }
}

/// The part of a session that the scheduler and the step thread read before each step.
#[derive(Default)]
pub(crate) struct SchedulingState {
    pub policy: Policy,
    pub paused: bool,
    /// When the session's token rate allows its next token. It carries over from one generation to the next.
    pub due: Option<Instant>,
}

impl SchedulingState {
    /// Notes that a token is sampled at `now`.
    pub fn count_sample(&mut self, now: Instant) {
        self.due = self.policy.token_rate.map(|rate| {
            let start = self.due.map_or(now, |due| due.max(now - SLACK));
            start + Duration::from_secs_f64(1.0 / rate)
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The tokens that a session limited to 50 a second gets in 10 s, if each is served this late.
    fn tokens_in_ten_seconds(lateness: Duration) -> usize {
        let mut state = SchedulingState::default();
        state.policy.token_rate = Some(50.0);
        let start = Instant::now();
        let mut now = start;
        let mut tokens = 0;
        while now - start < Duration::from_secs(10) {
            state.count_sample(now);
            tokens += 1;
            now = state.due.unwrap() + lateness;
        }
        tokens
    }

    #[test]
    fn the_rate_is_met_despite_small_delays_and_no_burst_makes_up_for_long_ones() {
        let counts = [0, 4, 25].map(|millis| tokens_in_ten_seconds(Duration::from_millis(millis)));
        assert_eq!(counts, [500, 500, 250]);
    }
}
