//! Checks every step and transfer before a kernel sees it. This is what makes [`super::Backend`] safe to call.

use std::collections::{HashMap, HashSet};

use super::*;
use crate::{MAX_TOP_LOGPROBS, PAGE_TOKENS, Penalties};

/// Tracks the work that is in flight on one back end, and panics at work that breaks one of these rules.
///
/// - Every id, position and count is within the back end's [`Capacity`].
/// - A workspace holds one step, and a stream that runs a transfer runs nothing else.
/// - All steps in flight have one dispatch mode, so that a stream's steps run in order.
/// - No step is queued behind one that waits for its masks.
/// - Pages do not alias: a page that is being written is used only by the steps of one stream, once in each.
pub struct WorkValidator {
    capacity: Capacity,
    pages: Vec<PageState>,
    /// The step in flight in each workspace.
    steps: Vec<Option<StepInFlight>>,
    transfers: HashMap<StreamId, Vec<Access>>,
    /// Counts the steps and transfers that have begun.
    work_count: u64,
}

struct StepInFlight {
    dispatch: Dispatch,
    streams: HashSet<StreamId>,
    accesses: Vec<Access>,
    /// How many masks it waits for.
    late_masks: usize,
}

#[derive(Clone, Copy)]
struct Access {
    page: PageId,
    is_write: bool,
}

/// How the work in flight uses one page. All zeros means that nothing does.
#[derive(Clone, Copy, bytemuck::Zeroable)]
struct PageState {
    /// The number of the latest step or transfer that used it.
    latest_work: u64,
    accesses: u32,
    writes: u32,
    /// The stream of all those accesses, or [`SEVERAL_STREAMS`].
    stream: u32,
}

const SEVERAL_STREAMS: u32 = u32::MAX;

impl WorkValidator {
    /// A validator with no work in flight.
    pub fn new(capacity: Capacity) -> Self {
        Self {
            pages: bytemuck::zeroed_vec(capacity.pages + capacity.host_pages),
            steps: capacity.workspaces.iter().map(|_| None).collect(),
            transfers: HashMap::new(),
            work_count: 0,
            capacity,
        }
    }

    /// The limits that work is held to.
    pub fn capacity(&self) -> &Capacity {
        &self.capacity
    }

    #[cfg(feature = "wgpu")]
    pub(super) fn set_batch_invariance_fault(&mut self, fault: Option<String>) {
        self.capacity.batch_invariance_fault = fault;
    }

    /// Checks `step`, and counts it as in flight.
    pub fn begin_step(&mut self, step: &Step<'_>) {
        self.assert_step_fits(step);
        assert!(
            self.steps[step.workspace.0].is_none(),
            "the workspace is in use"
        );
        assert!(
            self.steps
                .iter()
                .flatten()
                .all(|other| other.dispatch == step.dispatch),
            "the dispatch mode changed while a step was in flight"
        );
        let mut waiting = self
            .steps
            .iter()
            .flatten()
            .filter(|other| other.late_masks > 0);
        assert!(
            waiting.all(|other| step.dispatch == Dispatch::Streams
                && !other.streams.contains(&step.sequences[0].stream)),
            "an earlier step waits for its masks"
        );
        self.work_count += 1;
        let mut streams = HashSet::with_capacity(step.sequences.len());
        let mut accesses = Vec::new();
        for sequence in &step.sequences {
            let stream = sequence.stream;
            let first_access = accesses.len();
            assert!(
                streams.insert(stream) && !self.transfers.contains_key(&stream),
                "{stream:?} is in use"
            );
            for (table, window) in sequence.tables.iter().zip(&self.capacity.kv.windows) {
                let first_written = table.index_of(sequence.start);
                // No kernel reads the pages behind a sliding window. Their owner releases them when the
                // step before this one ends, so another stream may write them while this one is in flight.
                let behind_window = table.sink_pages
                    ..table.sink_pages + window.skippable_pages(sequence.start) - table.skipped;
                for (index, &page) in table.pages_before(sequence.end()).iter().enumerate() {
                    assert!(
                        (page.0 as usize) < self.capacity.pages,
                        "{page:?} is not on the device"
                    );
                    if !behind_window.contains(&index) {
                        accesses.push(Access {
                            page,
                            is_write: index >= first_written,
                        });
                    }
                }
            }
            if let Some(StateUpdate { before, after }) = sequence.state {
                let read = before.pages.iter().filter(|_| before.pages != after.pages);
                accesses.extend(read.map(|&page| Access {
                    page,
                    is_write: false,
                }));
                accesses.extend(after.pages.iter().map(|&page| Access {
                    page,
                    is_write: true,
                }));
            }
            for &access in &accesses[first_access..] {
                self.acquire(stream, access);
            }
        }
        self.steps[step.workspace.0] = Some(StepInFlight {
            dispatch: step.dispatch,
            streams,
            accesses,
            late_masks: step.late_masks(),
        });
    }

    /// Checks the masks that the step in `workspace` waits for.
    pub fn bind_masks(&mut self, workspace: WorkspaceId, masks: &[&[u32]]) {
        let step = self.steps[workspace.0]
            .as_mut()
            .expect("a step is in flight there");
        assert!(!masks.is_empty() && masks.len() == std::mem::take(&mut step.late_masks));
        assert!(
            masks
                .iter()
                .all(|mask| mask.len() == self.capacity.vocab_size.div_ceil(32))
        );
    }

    /// Notes that the step in `workspace` has ended, or was never queued.
    pub fn end_step(&mut self, workspace: WorkspaceId) {
        let step = self.steps[workspace.0]
            .take()
            .expect("a step is in flight there");
        self.release(&step.accesses);
    }

    /// Whether any step is in flight that can end.
    pub fn has_steps(&self) -> bool {
        self.steps.iter().flatten().any(|step| step.late_masks == 0)
    }

    /// Checks `transfer`, and counts it as in flight.
    pub fn begin_transfer(&mut self, stream: StreamId, transfer: &Transfer) {
        let capacity = &self.capacity;
        assert!((stream.0 as usize) < capacity.streams);
        let has_steps = self
            .steps
            .iter()
            .flatten()
            .any(|step| step.streams.contains(&stream));
        assert!(
            !has_steps && !self.transfers.contains_key(&stream),
            "{stream:?} is in use"
        );
        let read = |page| Access {
            page,
            is_write: false,
        };
        let write = |page| Access {
            page,
            is_write: true,
        };
        let mut page_limit = capacity.pages;
        let accesses: Vec<_> = match transfer {
            Transfer::Copy(pairs) => {
                page_limit += capacity.host_pages;
                pairs
                    .iter()
                    .flat_map(|&(from, to)| [read(from), write(to)])
                    .collect()
            }
            Transfer::Read(parts) => {
                assert!(parts.iter().all(|part| match part.content {
                    PageContent::Kv { group, positions } =>
                        group < capacity.kv.windows.len() && positions <= PAGE_TOKENS,
                    PageContent::State { index, stored, len } =>
                        index < capacity.kv.state_pages
                            && StatePages { pages: &[], stored }.can_serve(len),
                }));
                parts.iter().map(|part| read(part.page)).collect()
            }
            Transfer::Write(pages, bytes) => {
                assert_eq!(bytes.len(), pages.len() * capacity.kv.page_bytes());
                pages.iter().copied().map(write).collect()
            }
        };
        self.work_count += 1;
        for &access in &accesses {
            assert!(
                (access.page.0 as usize) < page_limit,
                "{:?} is out of range",
                access.page
            );
            self.acquire(stream, access);
        }
        self.transfers.insert(stream, accesses);
    }

    /// Notes that the transfer on `stream` has ended, or was never queued.
    pub fn end_transfer(&mut self, stream: StreamId) {
        let accesses = self
            .transfers
            .remove(&stream)
            .expect("a transfer is in flight there");
        self.release(&accesses);
    }

    fn acquire(&mut self, stream: StreamId, access: Access) {
        let state = &mut self.pages[access.page.0 as usize];
        if state.accesses == 0 {
            state.stream = stream.0;
        } else if state.stream != stream.0 || state.latest_work == self.work_count {
            // Nothing orders this access after the others, so all of them must be reads.
            assert!(
                !access.is_write && state.writes == 0,
                "{:?} is written while other work uses it",
                access.page
            );
            state.stream = SEVERAL_STREAMS;
        }
        state.latest_work = self.work_count;
        state.accesses += 1;
        state.writes += u32::from(access.is_write);
    }

    fn release(&mut self, accesses: &[Access]) {
        for access in accesses {
            let state = &mut self.pages[access.page.0 as usize];
            state.accesses -= 1;
            state.writes -= u32::from(access.is_write);
        }
    }

    fn assert_step_fits(&self, step: &Step<'_>) {
        let capacity = &self.capacity;
        let size = capacity.workspaces[step.workspace.0];
        let max_sequences = match step.dispatch {
            Dispatch::Batched => size.sequences,
            Dispatch::Serial | Dispatch::Streams => 1,
        };
        assert!((1..=max_sequences).contains(&step.sequences.len()));
        let width: usize = step.sequences.iter().map(Sequence::width).sum();
        assert!(width <= size.sequences || (capacity.samples_in_slices && step.late_masks() == 0));
        assert!(
            step.sequences
                .iter()
                .map(Sequence::token_count)
                .sum::<usize>()
                <= size.tokens()
        );
        let mut drafted_width = 0;
        let in_vocab = |token: u32| (token as usize) < capacity.vocab_size;
        for sequence in &step.sequences {
            assert!((sequence.stream.0 as usize) < capacity.streams);
            assert!(sequence.start < sequence.end() && sequence.end() <= capacity.max_context);
            if let Input::WithImages(_, tiles) = sequence.input {
                for tile in tiles {
                    tile.assert_fits(
                        capacity.image_input.expect("the model takes images"),
                        sequence.end(),
                    );
                }
            }
            if let Input::Tokens(tokens) | Input::WithImages(tokens, _) = sequence.input {
                assert!(tokens.iter().copied().all(in_vocab));
            }
            if let Input::Drafted { anchor, tokens } = sequence.input {
                let most = capacity.drafter.map_or(0, |drafter| drafter.max_tokens);
                assert!(in_vocab(anchor) && sequence.start > 0 && (1..=most).contains(&tokens));
                assert!(sequence.samples.len() == 1 + tokens);
                assert!(
                    sequence
                        .samples
                        .iter()
                        .all(|request| request.params.penalties == Penalties::NONE
                            && !request.has_late_mask())
                );
                drafted_width += 1 + tokens;
                assert!(drafted_width <= size.sequences);
            }
            assert!(sequence.samples.len() <= sequence.token_count());
            for request in &sequence.samples {
                assert!(request.mask.is_none_or(
                    |mask| mask.is_empty() || mask.len() == capacity.vocab_size.div_ceil(32)
                ));
                assert!(request.adjustments.len() <= capacity.vocab_size);
                assert!(
                    request
                        .adjustments
                        .iter()
                        .all(|entry| in_vocab(entry.token))
                );
                assert!(request.params.top_logprobs <= MAX_TOP_LOGPROBS);
            }
            assert_eq!(sequence.state.is_some(), capacity.kv.state_pages > 0);
            if let Some(StateUpdate { before, after }) = sequence.state {
                assert!(
                    before.stored <= after.stored
                        && before.can_serve(sequence.start)
                        && after.can_serve(sequence.end())
                );
                for StatePages { pages, .. } in [before, after] {
                    assert_eq!(pages.len(), capacity.kv.state_pages);
                    assert!(pages.iter().all(|page| (page.0 as usize) < capacity.pages));
                }
            }
            assert_eq!(sequence.tables.len(), capacity.kv.windows.len());
            for (table, window) in sequence.tables.iter().zip(&capacity.kv.windows) {
                assert_eq!(table.sink_pages, window.sink_pages());
                assert!(table.skipped <= window.skippable_pages(sequence.start));
                assert!((table.skipped + table.pages.len()) * PAGE_TOKENS >= sequence.end());
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::AttentionWindow;

    fn validator() -> WorkValidator {
        let size = WorkspaceSize {
            sequences: 4,
            prefill_tokens: 64,
        };
        WorkValidator::new(Capacity {
            device: String::new(),
            vocab_size: 8,
            max_context: 64,
            expert_layers: 0,
            kv: KvLayout::simulated(vec![AttentionWindow::Full]),
            kv_format: String::new(),
            pages: 8,
            host_pages: 2,
            unified_memory: false,
            streams: 4,
            workspaces: vec![size; 2],
            samples_in_slices: false,
            doubling_tokens: 1,
            drafter: None,
            image_input: None,
            default_dispatch: Dispatch::Batched,
            batch_invariance_fault: None,
        })
    }

    /// Each sequence decodes position 16, so it reads its first page and writes its second.
    fn begin(validator: &mut WorkValidator, workspace: usize, sequences: &[(u32, [u32; 2])]) {
        let pages = Vec::from_iter(sequences.iter().map(|(_, pages)| pages.map(PageId)));
        let sequences = sequences
            .iter()
            .zip(&pages)
            .map(|((stream, _), pages)| Sequence {
                stream: StreamId(*stream),
                start: PAGE_TOKENS,
                input: Input::LastSampled,
                tables: vec![PageTable {
                    sink_pages: 0,
                    skipped: 0,
                    pages,
                }],
                state: None,
                samples: Vec::new(),
            });
        validator.begin_step(&Step {
            workspace: WorkspaceId(workspace),
            dispatch: Dispatch::Batched,
            sequences: sequences.collect(),
        });
    }

    fn copy(validator: &mut WorkValidator, stream: u32, from: u32, to: u32) {
        validator.begin_transfer(
            StreamId(stream),
            &Transfer::Copy(vec![(PageId(from), PageId(to))]),
        );
    }

    #[test]
    fn a_prefix_is_shared_and_a_page_is_reused_once_its_work_has_ended() {
        let mut validator = validator();
        begin(&mut validator, 0, &[(0, [0, 1]), (1, [0, 2])]);
        begin(&mut validator, 1, &[(0, [0, 1])]);
        copy(&mut validator, 2, 0, 8);
        validator.end_step(WorkspaceId(0));
        begin(&mut validator, 0, &[(3, [0, 2])]);
        validator.end_step(WorkspaceId(0));
        validator.end_step(WorkspaceId(1));
        validator.end_transfer(StreamId(2));
        assert!(
            validator
                .pages
                .iter()
                .all(|page| page.accesses == 0 && page.writes == 0)
        );
    }

    #[test]
    fn a_page_behind_the_sliding_window_may_be_reused_during_the_step() {
        let mut validator = validator();
        let window = crate::KvWindow { sink: 0, recent: 1 };
        validator.capacity.kv = KvLayout::simulated(vec![AttentionWindow::Sliding(window)]);
        begin(&mut validator, 0, &[(0, [0, 1])]);
        copy(&mut validator, 1, 8, 0);
        assert_eq!(validator.pages[0].stream, 1);
    }

    #[test]
    fn work_that_could_race_with_a_step_in_flight_is_refused() {
        type Work = fn(&mut WorkValidator);
        let cases: [(Work, &str); 10] = [
            (|v| begin(v, 1, &[(1, [2, 1])]), "PageId(1) is written"),
            (|v| begin(v, 1, &[(1, [1, 2])]), "PageId(1) is written"),
            (|v| begin(v, 1, &[(1, [2, 0])]), "PageId(0) is written"),
            (|v| begin(v, 1, &[(1, [3, 3])]), "PageId(3) is written"),
            (
                |v| begin(v, 1, &[(1, [2, 4]), (2, [3, 4])]),
                "PageId(4) is written",
            ),
            (|v| begin(v, 1, &[(1, [2, 8])]), "not on the device"),
            (|v| begin(v, 0, &[(1, [2, 3])]), "the workspace is in use"),
            (|v| copy(v, 1, 1, 8), "PageId(1) is written"),
            (|v| copy(v, 1, 5, 5), "PageId(5) is written"),
            (|v| copy(v, 0, 5, 6), "StreamId(0) is in use"),
        ];
        for (work, expected) in cases {
            let mut validator = validator();
            begin(&mut validator, 0, &[(0, [0, 1])]);
            let panic = std::panic::catch_unwind(move || work(&mut validator)).unwrap_err();
            let message = panic
                .downcast_ref::<String>()
                .map(String::as_str)
                .or(panic.downcast_ref().copied());
            assert!(message.unwrap().contains(expected), "{message:?}");
        }
    }
}
