//! Chooses how many tokens a back end's own drafter makes in a step: the number that gives the most tokens a second, by how
//! often its tokens have been accepted and by how long such steps have taken.

use std::collections::HashMap;
use std::time::Duration;

use actorlm_backends::{Capacity, DraftMethod, DrafterInfo};

use super::{MAX_DRAFT, OVERHEAD};

/// The lengths that are weighed. GPUs pad steps to multiples of 8 tokens, and each length costs some steps to measure.
const LENGTHS: [usize; 8] = [0, 1, 2, 3, 5, 7, 11, 15];
/// Drafting must promise this much more than plain steps, as the promise is uncertain.
const MARGIN: f32 = 1.03;
/// The acceptance of a first token that is assumed until so many drafts have been verified.
const PRIOR_ACCEPTANCE: f32 = 0.6;
const TRIAL_DRAFTS: usize = 64;
/// A drafter whose first token is right less often than this in its trial was probably made for another model.
const SUSPECT_ACCEPTANCE: f32 = 0.1;
/// At each batch size, a length's first time is the least of so many steps, as the first ones build graphs. Plain steps are timed first.
const TRIAL_STEPS: usize = 3;

/// A step in which every sequence decodes.
#[derive(Debug, Clone, Copy)]
pub(crate) struct StepShape {
    pub sequences: usize,
    /// How many of them have a draft, and of what length.
    pub drafting: usize,
    pub length: usize,
}

/// For each place in a draft, how often all tokens before it were accepted, and how often it was too. The counts decay.
#[derive(Default)]
struct Acceptance {
    reached: [f32; MAX_DRAFT],
    accepted: [f32; MAX_DRAFT],
}

impl Acceptance {
    fn decay(&mut self, factor: f32) {
        for count in self.reached.iter_mut().chain(&mut self.accepted) {
            *count *= factor;
        }
    }

    /// The tokens that are expected to be accepted, for each length. A place that has seldom been reached is taken to be like the one before.
    fn expected(&self) -> [f32; MAX_DRAFT + 1] {
        const PRIOR_WEIGHT: f32 = 4.0;
        let mut expected = [0.0; MAX_DRAFT + 1];
        let mut rate = PRIOR_ACCEPTANCE;
        let mut survival = 1.0;
        for place in 0..MAX_DRAFT {
            rate =
                (self.accepted[place] + PRIOR_WEIGHT * rate) / (self.reached[place] + PRIOR_WEIGHT);
            survival *= rate;
            expected[place + 1] = expected[place] + survival;
        }
        expected
    }
}

/// For steps of about one size, the seconds that a unit of [`DraftLengths::work`] has taken at each of the [`LENGTHS`].
#[derive(Default)]
struct Timings {
    seconds: [f32; LENGTHS.len()],
    steps: [usize; LENGTHS.len()],
}

impl Timings {
    fn is_timed(&self, choice: usize) -> bool {
        self.steps[choice] >= TRIAL_STEPS
    }

    /// A length that has not been timed is taken to be a little cheaper than the next shorter one that has, so that it is tried.
    fn estimate(&self, choice: usize) -> Option<f32> {
        let known = (0..=choice).rfind(|&shorter| self.is_timed(shorter))?;
        Some(self.seconds[known] * if known == choice { 1.0 } else { 0.9 })
    }

    fn record(&mut self, choice: usize, seconds: f32) {
        // A step can be slow for many reasons, and fast for only one.
        let old = self.seconds[choice];
        let updated = match self.steps[choice] {
            0 => seconds,
            1..TRIAL_STEPS => seconds.min(old),
            _ if seconds > old => old + (seconds.min(1.25 * old) - old) / 4.0,
            _ => old.midpoint(seconds),
        };
        // The other estimates sink, so that each length is tried again in the end.
        for other in &mut self.seconds {
            *other *= 0.9998;
        }
        self.seconds[choice] = updated;
        self.steps[choice] += 1;
    }
}

pub(crate) struct DraftLengths {
    drafter: DrafterInfo,
    doubling_tokens: f32,
    max_samples: usize,
    fixed: Option<usize>,
    /// Of greedy sessions, and of those that sample.
    acceptance: [Acceptance; 2],
    /// By [`size_class`]; `None` if steps are not timed.
    timings: Option<HashMap<u32, Timings>>,
    /// The drafts of the trial so far, and how many began with an accepted token.
    tried: usize,
    right: usize,
}

/// Two classes for each doubling of the sequences.
fn size_class(sequences: usize) -> u32 {
    (sequences * sequences).ilog2()
}

impl DraftLengths {
    /// The back end must have a drafter. With `fixed`, every draft has that length, or the drafter's longest.
    pub fn new(capacity: &Capacity, is_timed: bool, fixed: Option<usize>) -> Self {
        Self {
            drafter: capacity.drafter.expect("the back end has a drafter"),
            doubling_tokens: capacity.doubling_tokens as f32,
            max_samples: capacity.workspaces[0].sequences,
            fixed,
            acceptance: Default::default(),
            timings: is_timed.then(HashMap::new),
            tried: 0,
            right: 0,
        }
    }

    pub fn is_fixed(&self) -> bool {
        self.fixed.is_some()
    }

    /// The tokens that a draft of each length is expected to gain, for a session that is greedy and for one that samples.
    pub fn expected(&self) -> [[f32; MAX_DRAFT + 1]; 2] {
        match self.tried < TRIAL_DRAFTS {
            true => [Acceptance::default().expected(); 2],
            false => self.acceptance.each_ref().map(Acceptance::expected),
        }
    }

    /// What a step should take, in plain steps of one token.
    fn work(
        &self,
        StepShape {
            sequences,
            drafting,
            length,
        }: StepShape,
    ) -> f32 {
        let pass = |tokens: usize| 1.0 + (tokens as f32 - 1.0) / self.doubling_tokens;
        let drafter_passes = match self.drafter.method {
            _ if length == 0 => return pass(sequences),
            DraftMethod::Block { .. } => pass(drafting * (length + 1)),
            DraftMethod::Sequential | DraftMethod::Autoregressive => pass(drafting) * length as f32,
        };
        pass(sequences + drafting * length) + drafter_passes * self.drafter.relative_size + OVERHEAD
    }

    /// The best length for a step of `sequences`, of which so many greedy ones and so many that sample can take a draft.
    pub fn choose(&self, sequences: usize, able: [usize; 2]) -> usize {
        let drafting = able[0] + able[1];
        let room = self
            .max_samples
            .saturating_sub(sequences)
            .checked_div(drafting)
            .unwrap_or(0);
        let longest = room.min(self.drafter.max_tokens);
        if let Some(fixed) = self.fixed {
            return fixed.min(longest);
        }
        let timings = match self
            .timings
            .as_ref()
            .map(|all| all.get(&size_class(sequences)))
        {
            None => None,
            Some(Some(timings)) if timings.is_timed(0) => Some(timings),
            Some(_) => return 0,
        };
        let [greedy, sampling] = self.expected();
        let speed = |(choice, length): (usize, usize)| {
            let length = length.min(longest);
            let tokens = sequences as f32
                + able[0] as f32 * greedy[length]
                + able[1] as f32 * sampling[length];
            let unit = timings
                .and_then(|timings| timings.estimate(choice))
                .unwrap_or(1.0);
            let margin = if length == 0 { 1.0 } else { MARGIN };
            (
                tokens
                    / (self.work(StepShape {
                        sequences,
                        drafting,
                        length,
                    }) * unit
                        * margin),
                length,
            )
        };
        let speeds = LENGTHS
            .into_iter()
            .enumerate()
            .take(choice_of(longest) + 1)
            .map(speed);
        let fastest = speeds
            .max_by(|a, b| a.0.total_cmp(&b.0))
            .map_or(0, |(_, length)| length);
        // The trial takes place even where drafts cannot pay, as only it shows a wrong pairing.
        fastest.max(usize::from(self.tried < TRIAL_DRAFTS).min(longest))
    }

    /// Notes the time from the end of one step to the end of the next, which had this shape.
    pub fn record_step(&mut self, shape: StepShape, duration: Duration) {
        let seconds = duration.as_secs_f32() / self.work(shape);
        if let Some(all) = &mut self.timings {
            all.entry(size_class(shape.sequences))
                .or_default()
                .record(choice_of(shape.length), seconds);
        }
        if shape.length == 0 {
            // Without news the prior comes back, so that a drafter which did badly is tried on later text.
            for acceptance in &mut self.acceptance {
                acceptance.decay(0.998);
            }
        }
    }

    /// Notes that the first `accepted` tokens of a draft of `length` were right, and that any next one was not.
    pub fn record_draft(&mut self, is_sampling: bool, length: usize, accepted: usize) {
        let acceptance = &mut self.acceptance[usize::from(is_sampling)];
        acceptance.decay(0.997);
        for place in 0..length.min(accepted + 1) {
            acceptance.reached[place] += 1.0;
            acceptance.accepted[place] += f32::from(place < accepted);
        }
        if self.tried < TRIAL_DRAFTS {
            self.tried += 1;
            self.right += usize::from(accepted > 0);
            if self.tried == TRIAL_DRAFTS
                && (self.right as f32) < SUSPECT_ACCEPTANCE * TRIAL_DRAFTS as f32
            {
                tracing::warn!(
                    "only {} of the drafter's first {TRIAL_DRAFTS} drafts began with the right token; check that it was made for this model",
                    self.right
                );
            }
        }
    }
}

/// The index of the shortest of the [`LENGTHS`] that is no shorter.
fn choice_of(length: usize) -> usize {
    LENGTHS.partition_point(|&listed| listed < length)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tests::simulator::{capacity, with_drafter};

    /// The tokens a second of `sequences`, over what plain steps give. Each draft token is right with the probability `rate`, and
    /// a step of so many tokens takes `seconds`, and a fifth more if it drafts.
    fn speed_up(sequences: usize, rate: f32, seconds: fn(usize) -> f32) -> f32 {
        let mut capacity = with_drafter(capacity(8, 8, 8));
        capacity.workspaces[0].sequences = 512;
        let mut lengths = DraftLengths::new(&capacity, true, None);
        let mut random = fastrand::Rng::with_seed(1);
        let mut tokens = 0;
        let mut total_seconds = 0.0;
        for _ in 0..2000 {
            let length = lengths.choose(sequences, [sequences, 0]);
            for _ in 0..sequences {
                let accepted = (0..length).take_while(|_| random.f32() < rate).count();
                tokens += 1 + accepted;
                if length > 0 {
                    lengths.record_draft(false, length, accepted);
                }
            }
            let taken = seconds(sequences * (1 + length)) * if length > 0 { 1.2 } else { 1.0 };
            total_seconds += taken;
            lengths.record_step(
                StepShape {
                    sequences,
                    drafting: sequences,
                    length,
                },
                Duration::from_secs_f32(taken),
            );
        }
        tokens as f32 / total_seconds * seconds(sequences) / sequences as f32
    }

    #[test]
    fn a_drafter_that_is_too_costly_still_has_its_trial() {
        let mut capacity = with_drafter(capacity(8, 8, 8));
        capacity.drafter.as_mut().unwrap().relative_size = 100.0;
        let mut lengths = DraftLengths::new(&capacity, false, None);
        for _ in 0..TRIAL_DRAFTS {
            assert_eq!(lengths.choose(1, [1, 0]), 1);
            lengths.record_draft(false, 1, 0);
        }
        assert_eq!(lengths.choose(1, [1, 0]), 0);
    }

    #[test]
    fn drafts_are_long_where_they_pay_and_cost_little_where_they_do_not() {
        let bound_by_memory = |_| 1e-3;
        let bound_by_arithmetic = |tokens| tokens as f32 * 1e-3;
        assert!(speed_up(1, 0.8, bound_by_memory) > 3.5);
        assert!(speed_up(64, 0.8, bound_by_memory) > 3.0);
        assert!(speed_up(1, 0.0, bound_by_memory) > 0.97);
        for sequences in [8, 64, 256] {
            let speed_up = speed_up(sequences, 0.6, bound_by_arithmetic);
            assert!(speed_up > 0.97, "{sequences}: {speed_up}");
        }
    }
}
