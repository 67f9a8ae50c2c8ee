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

/// What the step thread asks of a session before each step.
#[derive(Default)]
pub(crate) struct Steering {
    pub policy: Policy,
    pub paused: bool,
    /// When its rate allows the next draw. It carries over from one generation to the next.
    pub due: Option<Instant>,
}

impl Steering {
    pub fn count_draw(&mut self) {
        self.due = self.policy.token_rate.map(|rate| {
            let now = Instant::now();
            self.due.map_or(now, |due| due.max(now - SLACK)) + Duration::from_secs_f64(1.0 / rate)
        });
    }
}
