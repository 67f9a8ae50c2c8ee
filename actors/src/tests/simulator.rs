//! A back end with no model. Its KV is a hash of the tokens so far, and a sample hashes every
//! visible position, so any wrong, stale or shared page changes the output.

use std::collections::HashMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;
use std::sync::mpsc::Receiver;

use actorlm_backends::{
    AttentionWindow, Backend, Capacity, Dispatch, DraftMethod, DrafterInfo, Error, FinishedStep,
    FinishedTransfer, Input, KvLayout, KvWindow, Logprob, MAX_STATE_LAG, PAGE_TOKENS,
    PARKING_STREAMS, PageId, PageTable, SampledToken, StatePages, Step, StreamId, Transfer,
    WorkValidator, WorkspaceId, WorkspaceSize,
};
use parking_lot::Mutex;

/// Tokens below this are ordinary.
pub const PLAIN: u32 = 1000;
/// Makes its sequence's logits NaN.
pub const POISON: u32 = PLAIN;
/// Makes the device fail.
pub const FATAL: u32 = PLAIN + 1;
/// A step with more adjustments fails to allocate.
pub const MAX_ADJUSTMENTS: usize = 100;
const WINDOWS: [AttentionWindow; 2] = [
    AttentionWindow::Full,
    AttentionWindow::Sliding(KvWindow {
        sink: 0,
        recent: 20,
    }),
];

const WITH_SINKS: [AttentionWindow; 2] = [
    AttentionWindow::Full,
    AttentionWindow::Sliding(KvWindow {
        sink: 4,
        recent: 20,
    }),
];

/// The layer groups of a simulator with this KV format.
pub fn windows(kv_format: &str) -> &'static [AttentionWindow] {
    match kv_format {
        "sinks" => &WITH_SINKS,
        "full" => &[AttentionWindow::Full],
        _ => &WINDOWS,
    }
}

pub fn without_sliding_layers(capacity: Capacity) -> Capacity {
    Capacity {
        kv: KvLayout::simulated(windows("full").into()),
        kv_format: "full".into(),
        ..capacity
    }
}

pub fn with_sinks(capacity: Capacity) -> Capacity {
    Capacity {
        kv: KvLayout::simulated(WITH_SINKS.into()),
        kv_format: "sinks".into(),
        ..capacity
    }
}

/// Gives the simulator a recurrent state. Its first value is the KV of the first group at the stored position, and a ring of tokens follows.
/// Each step replays the ring, and spoils its KV unless that leads to the KV before its first token.
pub fn with_state(mut capacity: Capacity) -> Capacity {
    capacity.kv.state_pages = (1 + MAX_STATE_LAG).div_ceil(PAGE_TOKENS);
    capacity
}

fn hash(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

/// The digest after `len` positions, where `kv(group, position)` reads the cache.
fn digest(windows: &[AttentionWindow], len: usize, kv: impl Fn(usize, usize) -> u64) -> u64 {
    let visible = |(group, window): (usize, &AttentionWindow)| {
        window
            .visible(len - 1)
            .into_iter()
            .flatten()
            .map(move |at| (group, at))
    };
    let visible = windows.iter().enumerate().flat_map(visible);
    visible.fold(0, |sum, (group, at)| sum.rotate_left(1) ^ kv(group, at))
}

/// The digest that a correct runtime gives after `history`.
pub fn expected_digest(windows: &[AttentionWindow], history: &[u32]) -> u64 {
    let chain = |group: usize| {
        let link = |before: &mut u64, token| {
            *before = hash((group, *before, token));
            Some(*before)
        };
        history.iter().scan(0, link).collect::<Vec<_>>()
    };
    let kv: Vec<_> = (0..windows.len()).map(chain).collect();
    digest(windows, history.len(), |group, at| kv[group][at])
}

fn slots(page: PageId) -> std::ops::Range<usize> {
    page.0 as usize * PAGE_TOKENS..(page.0 as usize + 1) * PAGE_TOKENS
}

struct Sequence {
    stream: StreamId,
    start: usize,
    tokens: Option<Vec<u32>>,
    /// How many tokens it drafts after those.
    drafts: usize,
    tables: Vec<(usize, usize, Vec<PageId>)>,
    /// The slots and the stored position of its state, before and after.
    state: Option<[(Vec<usize>, usize); 2]>,
    /// The mask of each sample.
    samples: Vec<Option<Vec<u32>>>,
}

/// Steps and transfers run only when they are collected, as late as a real device could run them.
pub struct Simulator {
    /// The real back ends' checks, so that these tests show that the scheduler keeps their rules.
    validator: WorkValidator,
    kv: Vec<u64>,
    last_sampled: HashMap<StreamId, u32>,
    queue: Vec<(WorkspaceId, Dispatch, Vec<Sequence>)>,
    unsampled: Vec<(WorkspaceId, Dispatch, Vec<Sequence>)>,
    transfers: Vec<(StreamId, Transfer)>,
    random: fastrand::Rng,
    /// The stream of each step's first sequence.
    pub served: Arc<Mutex<Vec<StreamId>>>,
    /// It samples a wrong token about once in this many.
    pub slips: Option<u64>,
    /// The first step does not end until this opens.
    pub gate: Option<Receiver<()>>,
}

pub fn capacity(pages: usize, host_pages: usize, streams: usize) -> Capacity {
    Capacity {
        device: "simulator".into(),
        vocab_size: FATAL as usize + 1,
        max_context: 4096,
        kv: KvLayout::simulated(WINDOWS.into()),
        expert_layers: 0,
        kv_format: "hashes".into(),
        pages,
        host_pages,
        unified_memory: false,
        streams: streams + PARKING_STREAMS,
        workspaces: vec![
            WorkspaceSize {
                sequences: 5,
                prefill_tokens: 24
            };
            4
        ],
        samples_in_slices: pages.is_multiple_of(2),
        doubling_tokens: 100,
        drafter: None,
        image_input: None,
        default_dispatch: Dispatch::Batched,
        batch_invariance_fault: None,
    }
}

/// The simulator drafts the tokens that it will sample, with a wrong one now and then.
pub fn with_drafter(capacity: Capacity) -> Capacity {
    let method = DraftMethod::Block {
        mask_token: 0,
        drafts_from_anchor: false,
    };
    Capacity {
        drafter: Some(DrafterInfo {
            method,
            max_tokens: 15,
            candidates: 0,
            relative_size: 0.1,
        }),
        ..capacity
    }
}

impl Simulator {
    pub fn new(capacity: Capacity) -> Self {
        Self {
            kv: vec![0; (capacity.pages + capacity.host_pages) * PAGE_TOKENS],
            validator: WorkValidator::new(capacity),
            last_sampled: HashMap::new(),
            queue: Vec::new(),
            unsampled: Vec::new(),
            transfers: Vec::new(),
            random: fastrand::Rng::with_seed(1),
            served: Arc::default(),
            slips: None,

            gate: None,
        }
    }

    /// Returns what the state before says of the position `start`, and if `writes`, leaves the state after.
    fn replay(
        &mut self,
        [(before, stored), (after, next_stored)]: &[(Vec<usize>, usize); 2],
        start: usize,
        tokens: &[u32],
        writes: bool,
    ) -> u64 {
        let row = |slots: &[usize], at: usize| slots[1 + at % MAX_STATE_LAG];
        let kept = (*stored..start).map(|at| self.kv[row(before, at)] as u32);
        let inputs = Vec::from_iter(kept.chain(tokens.iter().copied()));
        let first = if *stored == 0 { 0 } else { self.kv[before[0]] };
        let state_at = |len: usize| {
            inputs[..len - stored]
                .iter()
                .fold(first, |state, token| hash((0_usize, state, token)))
        };
        if writes {
            self.kv[after[0]] = state_at(*next_stored);
            for (at, token) in (*next_stored..).zip(&inputs[next_stored - stored..]) {
                self.kv[row(after, at)] = (*token).into();
            }
        }
        state_at(start)
    }

    fn run(
        &mut self,
        sequence: &Sequence,
        is_draft: bool,
    ) -> Result<Vec<Option<SampledToken>>, Error> {
        let slot = |group: usize, at: usize| {
            let (kept, skipped, pages) = &sequence.tables[group];
            PageTable {
                sink_pages: *kept,
                skipped: *skipped,
                pages,
            }
            .page_of(at)
            .0 as usize
                * PAGE_TOKENS
                + at % PAGE_TOKENS
        };
        let tokens = sequence
            .tokens
            .clone()
            .unwrap_or_else(|| vec![self.last_sampled[&sequence.stream]]);
        if tokens.contains(&FATAL) {
            return Err(Error::DeviceFailed("as asked".into()));
        }
        let mut spoilage = 0;
        if let Some(states) = &sequence.state {
            let before = sequence
                .start
                .checked_sub(1)
                .map_or(0, |at| self.kv[slot(0, at)]);
            spoilage = self.replay(states, sequence.start, &tokens, !is_draft) ^ before;
        }
        for (at, token) in (sequence.start..).zip(&tokens) {
            for group in 0..sequence.tables.len() {
                let before = at.checked_sub(1).map_or(0, |at| self.kv[slot(group, at)]);
                self.kv[slot(group, at)] = hash((group, before, token)) ^ spoilage;
            }
        }
        let sample = |(len, mask): (usize, &Option<Vec<u32>>)| {
            let logits_digest = digest(&self.validator.capacity().kv.windows, len, |group, at| {
                self.kv[slot(group, at)]
            });
            let slip = self
                .slips
                .is_some_and(|slips| hash(logits_digest).is_multiple_of(slips));
            let first = ((logits_digest % u64::from(PLAIN)) as u32 + u32::from(slip)) % PLAIN;
            let allows = |token: &u32| {
                mask.as_ref()
                    .is_none_or(|mask| mask[*token as usize / 32] >> (token % 32) & 1 == 1)
            };
            let token = (first..PLAIN).chain(0..first).find(allows).unwrap();
            self.last_sampled.insert(sequence.stream, token);
            (!tokens.contains(&POISON)).then_some(SampledToken {
                chosen: Logprob {
                    token,
                    logprob: 0.0,
                },
                top: Vec::new(),
                logits_digest,
            })
        };
        Ok(
            (sequence.start + tokens.len() + 1 - sequence.samples.len()..)
                .zip(&sequence.samples)
                .map(sample)
                .collect(),
        )
    }
}

impl Backend for Simulator {
    fn capacity(&self) -> &Capacity {
        self.validator.capacity()
    }

    fn submit(&mut self, step: &Step<'_>) -> Result<(), Error> {
        let samples = step.sequences.iter().flat_map(|sequence| &sequence.samples);
        if samples
            .map(|sample| sample.adjustments.len())
            .sum::<usize>()
            > MAX_ADJUSTMENTS
        {
            return Err(Error::Memory("no room for the adjustments".into()));
        }
        self.validator.begin_step(step);
        let sequences = step.sequences.iter().map(|sequence| Sequence {
            stream: sequence.stream,
            state: sequence.state.map(|update| {
                [update.before, update.after].map(|StatePages { pages, stored }| {
                    (pages.iter().copied().flat_map(slots).collect(), stored)
                })
            }),
            start: sequence.start,
            tokens: match sequence.input {
                Input::Tokens(tokens) => Some(tokens.to_vec()),
                Input::Drafted { anchor, .. } => Some(vec![anchor]),
                Input::LastSampled => None,
                Input::WithImages(tokens, tiles) => {
                    let read = |(position, token): (usize, &u32)| {
                        let tile = tiles.iter().find(|tile| tile.positions.contains(&position));
                        tile.map_or(*token, |tile| super::images::read_row(tile, position))
                    };
                    Some((sequence.start..).zip(tokens).map(read).collect())
                }
            },
            drafts: match sequence.input {
                Input::Drafted { tokens, .. } => tokens,
                _ => 0,
            },
            tables: sequence
                .tables
                .iter()
                .map(|span| (span.sink_pages, span.skipped, span.pages.to_vec()))
                .collect(),
            samples: sequence
                .samples
                .iter()
                .map(|sample| sample.mask.map(<[u32]>::to_vec))
                .collect(),
        });
        self.served.lock().push(step.sequences[0].stream);
        let queue = match step.late_masks() {
            0 => &mut self.queue,
            _ => &mut self.unsampled,
        };
        queue.push((step.workspace, step.dispatch, sequences.collect()));
        Ok(())
    }

    fn bind_masks(&mut self, workspace: WorkspaceId, masks: &[&[u32]]) -> Result<(), Error> {
        self.validator.bind_masks(workspace, masks);
        let index = self.unsampled.iter().position(|step| step.0 == workspace);
        let mut step = self.unsampled.remove(index.unwrap());
        let all = step.2.iter_mut().flat_map(|sequence| &mut sequence.samples);
        for (late, mask) in all.flatten().filter(|mask| mask.is_empty()).zip(masks) {
            *late = mask.to_vec();
        }
        self.queue.push(step);
        Ok(())
    }

    fn collect(&mut self) -> Result<FinishedStep, Error> {
        self.gate.take().map(|gate| gate.recv());

        // Steps on different streams end in any order.
        let (_, dispatch, sequences) = &self.queue[self.random.usize(..self.queue.len())];
        let is_next = |(_, _, other): &(_, _, Vec<Sequence>)| {
            *dispatch != Dispatch::Streams || other[0].stream == sequences[0].stream
        };
        let (workspace, _, sequences) = self
            .queue
            .remove(self.queue.iter().position(is_next).unwrap());
        self.validator.end_step(workspace);
        let mut sampled = Vec::new();
        let mut drafts = Vec::new();
        for mut sequence in sequences {
            let samples = std::mem::replace(&mut sequence.samples, vec![None]);
            for _ in 0..sequence.drafts {
                let mut draft = self.run(&sequence, true)?.remove(0);
                if let Some(draft) = draft.as_mut().filter(|_| self.random.u8(..4) == 0) {
                    draft.chosen.token = self.random.u32(..PLAIN);
                }
                sequence
                    .tokens
                    .as_mut()
                    .unwrap()
                    .push(draft.as_ref().map_or(0, |draft| draft.chosen.token));
                drafts.push(draft);
            }
            sequence.samples = samples;
            sampled.extend(self.run(&sequence, false)?);
        }
        Ok(FinishedStep {
            workspace,
            sampled,
            drafts,
            experts: 0,
        })
    }

    fn transfer(&mut self, stream: StreamId, transfer: Transfer) -> Result<(), Error> {
        self.validator.begin_transfer(stream, &transfer);
        self.transfers.push((stream, transfer));
        Ok(())
    }

    fn transferred(&mut self) -> Option<FinishedTransfer> {
        let index = self.random.usize(..=2 * self.transfers.len());
        let (stream, transfer) =
            (index < self.transfers.len()).then(|| self.transfers.remove(index))?;
        self.validator.end_transfer(stream);

        let mut bytes = Vec::new();
        match transfer {
            Transfer::Copy(pairs) => {
                pairs
                    .into_iter()
                    .for_each(|(from, to)| self.kv.copy_within(slots(from), slots(to).start));
            }
            Transfer::Read(parts) => {
                let values = parts.iter().flat_map(|part| slots(part.page));
                bytes.extend(values.flat_map(|slot| self.kv[slot].to_le_bytes()));
            }
            Transfer::Write(pages, bytes) => {
                for (slot, value) in pages.into_iter().flat_map(slots).zip(bytes.as_chunks().0) {
                    self.kv[slot] = u64::from_le_bytes(*value);
                }
            }
        }
        Some(FinishedTransfer {
            stream,
            outcome: Ok(bytes),
        })
    }
}
