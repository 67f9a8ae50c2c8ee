//! Decides when to queue the next batched step behind the running one. A request that arrives before then joins that
//! step, so the later it is queued the sooner first tokens come. It must still be queued before the device runs dry.

use std::time::{Duration, Instant};

/// The time that is left for planning and launching the next step, at the least.
const LEAD: Duration = Duration::from_millis(4);
/// The running step is expected to take as long as the shortest of this many before it.
const RECENT_STEPS: usize = 4;
/// Waking a thread for a mask, and then the step thread again, can take this long.
const MIN_PATIENCE: Duration = Duration::from_micros(500);

#[derive(Default)]
pub(super) struct Pacing {
    durations: [Duration; RECENT_STEPS],
    last_ended: Option<Instant>,
}

impl Pacing {
    fn start_of(&self, submitted: Instant) -> Instant {
        self.last_ended
            .map_or(submitted, |ended| ended.max(submitted))
    }

    /// Returns how long the step ran, which leaves out its wait behind the step before.
    pub fn record_step(&mut self, submitted: Instant, ended: Instant) -> Duration {
        let duration = ended - self.start_of(submitted);
        self.durations.rotate_left(1);
        self.durations[RECENT_STEPS - 1] = duration;
        self.last_ended = Some(ended);
        duration
    }

    /// How long a step can wait for its masks before the device would run dry.
    pub fn patience_for_masks(&self) -> Duration {
        let known = self
            .durations
            .into_iter()
            .filter(|duration| !duration.is_zero());
        (known.min().unwrap_or_default() * 2 / 3).max(MIN_PATIENCE)
    }

    /// When to queue a step behind the running one, which was submitted at `submitted`.
    pub fn next_step_due(&self, submitted: Instant) -> Instant {
        let expected = self.durations.into_iter().min().unwrap_or_default();
        self.start_of(submitted) + expected.saturating_sub(LEAD.max(expected / 4))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_next_step_is_due_shortly_before_the_quickest_recent_one_would_end() {
        let delay_after = |durations: &[u64]| {
            let submitted = Instant::now();
            let mut now = submitted;
            let mut pacing = Pacing::default();
            for &millis in durations {
                now += Duration::from_millis(millis);
                pacing.record_step(submitted, now);
            }
            (pacing.next_step_due(submitted) - now).as_millis()
        };
        assert_eq!(delay_after(&[40, 40]), 0);
        assert_eq!(delay_after(&[3; 9]), 0);
        assert_eq!(delay_after(&[30, 10, 30, 30]), 6);
        assert_eq!(delay_after(&[10, 40, 40, 50, 40]), 30);
    }
}
