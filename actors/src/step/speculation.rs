//! Speculative decoding: decides which sequences of a step carry a draft, by what a draft costs under the
//! present load. `draft/` makes the drafts, and `RunningTicket::accept_tokens` verifies them.
//!
//! The clock steers only how much is drafted, which no token depends on.

use std::collections::{BTreeMap, HashMap};
use std::time::{Duration, Instant};

use actorlm_backends::{Capacity, Error};

use super::running::{Chunk, RunningTicket};
use crate::draft::{Draft, DraftLengths, DraftThreshold, Drafter, Drafting, OVERHEAD, StepShape};
use crate::ids::TicketId;

/// The tokens that each ticket without a draft loses when others draft. It cannot run ahead either and waits
/// for their longer step, which costs it half a step. That counts double, as the others' gain is uncertain.
const BYSTANDER_COST: f32 = 1.0;

const MAX_SKIPPED_STEPS: usize = 16;

pub(super) struct Speculation {
    drafter: Box<dyn Drafter>,
    doubling_tokens: f32,
    /// What a step of one token has taken lately.
    step_seconds: Option<f32>,
    on_device: Option<DeviceDrafts>,
    /// The steps that go by before drafts are weighed again.
    steps_to_skip: usize,
}

/// The use of a back end's own drafter.
struct DeviceDrafts {
    lengths: DraftLengths,
    /// What has been chosen for the next step.
    length: usize,
    /// When the latest step ended, if the next has followed it without a pause.
    latest_end: Option<Instant>,
}

impl Speculation {
    pub fn new(drafting: Drafting, capacity: &Capacity) -> Option<Self> {
        let on_device = match drafting {
            Drafting::OnDevice {
                is_timed,
                fixed_length,
            } => Some(DeviceDrafts {
                lengths: DraftLengths::new(capacity, is_timed, fixed_length),
                length: 0,
                latest_end: None,
            }),
            _ => None,
        };
        Some(Self {
            drafter: drafting.into_drafter(capacity)?,
            doubling_tokens: capacity.doubling_tokens as f32,
            step_seconds: None,
            steps_to_skip: 0,
            on_device,
        })
    }

    /// Notes that a step with these chunks has ended, and ran for `duration`.
    pub fn time_step(&mut self, duration: Duration, chunks: impl Iterator<Item = Chunk> + Clone) {
        let tokens: usize = chunks.clone().map(|chunk| chunk.end - chunk.start).sum();
        if let Some(on_device) = &mut self.on_device {
            let now = Instant::now();
            let shape = StepShape {
                sequences: chunks.clone().count(),
                drafting: chunks
                    .clone()
                    .filter(|chunk| chunk.device_drafts > 0)
                    .count(),
                length: chunks
                    .clone()
                    .map(|chunk| chunk.device_drafts)
                    .max()
                    .unwrap_or(0),
            };
            let only_decodes = tokens == chunks.map(|chunk| 1 + chunk.device_drafts).sum::<usize>();
            if let Some(before) = on_device.latest_end.replace(now).filter(|_| only_decodes) {
                on_device.lengths.record_step(shape, now - before);
            }
        }
        let seconds = duration.as_secs_f32() / (1.0 + (tokens - 1) as f32 / self.doubling_tokens);
        self.step_seconds = Some(
            self.step_seconds
                .map_or(seconds, |mean| mean + (seconds - mean) / 4.0),
        );
    }

    /// Whether every step after a generation's first token has a draft, so that none is queued early.
    pub fn always_drafts(&self) -> bool {
        self.on_device
            .as_ref()
            .is_some_and(|on_device| on_device.lengths.is_fixed())
    }

    /// Notes how many tokens were accepted of a chunk that has ended.
    pub fn record_verdict(&mut self, running: &RunningTicket, chunk: Chunk, accepted: usize) {
        // The end of a generation says nothing of the tokens after it.
        if let Some(on_device) = &mut self.on_device
            && chunk.device_drafts > 0
            && !running.ticket.has_no_work_left()
        {
            on_device
                .lengths
                .record_draft(running.is_sampling(), chunk.device_drafts, accepted);
        }
    }

    /// One more token for each of `sequences` makes the step longer by some fraction, and so does drafting it.
    /// A draft token pays if it is accepted more often than that.
    fn threshold(&self, sequences: usize) -> DraftThreshold {
        let drafting_cost = self
            .step_seconds
            .map_or(0.0, |step| self.drafter.cost_per_token(step));
        let verifying_cost = sequences as f32 / (self.doubling_tokens + sequences as f32);
        DraftThreshold {
            min_probability: OVERHEAD + drafting_cost + verifying_cost,
            drafting_cost,
        }
    }

    /// Decides which of the sequences of a step that has ended wait for a draft. None does unless their
    /// drafts make up for what the others lose.
    pub fn choose(
        &mut self,
        sequences: &[TicketId],
        running: &mut BTreeMap<TicketId, RunningTicket>,
    ) {
        if let Some(left) = self.steps_to_skip.checked_sub(1) {
            self.steps_to_skip = left;
            return;
        }
        if let Some(on_device) = &mut self.on_device {
            let mut able = [0; 2];
            for running in sequences
                .iter()
                .map(|id| &running[id])
                .filter(|running| running.room_for_device_draft().is_some())
            {
                able[usize::from(running.is_sampling())] += 1;
            }
            on_device.length = on_device.lengths.choose(sequences.len(), able);
            if on_device.length > 0 || on_device.lengths.is_fixed() {
                // The others wait for each step anyway, so they may as well draft from n-grams.
                for id in sequences {
                    running.get_mut(id).expect("it is running").wants_draft = on_device.length > 0;
                }
                return;
            }
        }
        let threshold = self.threshold(sequences.len());
        let mut gains = Vec::new();
        for id in sequences {
            let request = running[id].draft_request(threshold);
            gains.push(request.and_then(|request| self.drafter.expected_gain(&request)));
        }
        let net_gain: f32 = gains
            .iter()
            .map(|gain| gain.unwrap_or(-BYSTANDER_COST))
            .sum();
        for (id, gain) in sequences.iter().zip(gains) {
            running.get_mut(id).expect("it is running").wants_draft =
                net_gain >= 0.0 && gain.is_some();
        }
        // Weighing takes time for each sequence, and a large batch seldom changes its mind.
        if net_gain < 0.0 && !running.values().any(|running| running.wants_draft) {
            self.steps_to_skip = (sequences.len() / 8).min(MAX_SKIPPED_STEPS);
        }
    }

    /// Drafts for the sequences of `plan` that want one, for a step that has room for `max_samples`.
    pub fn draft(
        &mut self,
        plan: &[(TicketId, usize)],
        running: &BTreeMap<TicketId, RunningTicket>,
        max_samples: usize,
    ) -> Result<HashMap<TicketId, Draft>, Error> {
        let threshold = self.threshold(plan.len());
        let wanting = plan
            .iter()
            .map(|(id, _)| &running[id])
            .filter(|running| running.wants_draft);
        let mut requests: Vec<_> = wanting
            .filter_map(|running| running.draft_request(threshold))
            .collect();
        let share = (max_samples - plan.len())
            .checked_div(requests.len())
            .unwrap_or(0);
        if share == 0 {
            return Ok(HashMap::new());
        }
        for request in &mut requests {
            request.max_tokens = request.max_tokens.min(share);
        }
        let mut drafts = match &self.on_device {
            Some(on_device) if on_device.lengths.is_fixed() => {
                Vec::from_iter(requests.iter().map(|_| Draft::default()))
            }
            _ => self.drafter.propose(&requests)?,
        };
        if let Some(on_device) = &self.on_device {
            let expected = on_device.lengths.expected();
            for (request, draft) in requests.iter().zip(&mut drafts) {
                let running = &running[&request.ticket];
                let length = running
                    .room_for_device_draft()
                    .unwrap_or(0)
                    .min(on_device.length)
                    .min(share);
                let expected = expected[usize::from(running.is_sampling())][length];
                if length > 0 && expected >= draft.expected_accepted {
                    *draft = Draft::on_device(length, expected);
                }
            }
        }
        Ok(requests
            .iter()
            .map(|request| request.ticket)
            .zip(drafts)
            .collect())
    }

    pub fn forget(&mut self, ticket: TicketId) {
        self.drafter.forget(ticket);
        // The step thread waits only once tickets have left.
        if let Some(on_device) = &mut self.on_device {
            on_device.latest_end = None;
        }
    }
}
