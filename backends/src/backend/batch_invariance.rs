//! A start-up check that the kernels are batch-invariant, for devices whose compilers cannot be tested beforehand.

use crate::sampling::hash;
use crate::{
    Backend, Dispatch, Error, Input, PAGE_TOKENS, PageId, PageTable, SampleRequest, SampledToken,
    SamplingParams, Sequence, StatePages, StateUpdate, Step, StreamId, WorkspaceId,
};

/// One more than the 8-token tile, so that the batch spans two tiles.
const SESSIONS: usize = 9;
/// Each session has this many pages of each layer group, if the pool has them.
const PAGES: usize = 3;

/// A session that prefills all but the last of its tokens in one step, and then decodes that one.
struct Probe {
    stream: StreamId,
    tokens: Vec<u32>,
    /// For each layer group, its number of sink pages and its page table.
    tables: Vec<(usize, Vec<PageId>)>,
    /// Empty if the model has no recurrent state.
    state_pages: Vec<PageId>,
}

impl Probe {
    fn sequence<'a>(&'a self, decodes: bool, params: &'a SamplingParams) -> Sequence<'a> {
        let (prompt, last) = self.tokens.split_at(self.tokens.len() - 1);
        let (start, tokens) = if decodes {
            (prompt.len(), last)
        } else {
            (0, prompt)
        };
        let state = |len: usize| StatePages {
            pages: &self.state_pages,
            stored: len / PAGE_TOKENS * PAGE_TOKENS,
        };
        Sequence {
            stream: self.stream,
            state: (!self.state_pages.is_empty()).then(|| StateUpdate {
                before: state(start),
                after: state(start + tokens.len()),
            }),
            start,
            input: Input::Tokens(tokens),
            tables: self
                .tables
                .iter()
                .map(|(sink_pages, pages)| PageTable {
                    sink_pages: *sink_pages,
                    skipped: 0,
                    pages,
                })
                .collect(),
            samples: vec![SampleRequest {
                params,
                adjustments: &[],
                mask: None,
            }],
        }
    }
}

/// As many sessions as the back end can have in one step, up to `most`, each as near to its `length` as fits.
fn probes(backend: &dyn Backend, most: usize, length: fn(usize) -> usize) -> Vec<Probe> {
    let capacity = backend.capacity();
    let workspace = capacity.workspaces[0];
    let groups = capacity.kv.windows.len();
    let state_pages = capacity.kv.state_pages;
    let sessions = most
        .min(workspace.sequences)
        .min(capacity.streams)
        .min(capacity.pages / (groups + state_pages));
    let kv_pages = capacity.pages - sessions * state_pages;
    let pages = PAGES.min(kv_pages / (groups * sessions));
    let longest = (pages * PAGE_TOKENS)
        .min(workspace.tokens() / sessions + 1)
        .min(capacity.max_context);
    let probe = |session: usize| {
        let token =
            |index| (hash(session as u64, index as u64) % capacity.vocab_size as u64) as u32;
        let page = |group, index| PageId(((index * groups + group) * sessions + session) as u32);
        Probe {
            stream: StreamId(session as u32),
            state_pages: (0..state_pages)
                .map(|index| PageId((kv_pages + session * state_pages + index) as u32))
                .collect(),
            tokens: (0..longest.min(length(session))).map(token).collect(),
            tables: (0..groups)
                .map(|group| {
                    (
                        capacity.kv.windows[group].sink_pages(),
                        (0..pages).map(|index| page(group, index)).collect(),
                    )
                })
                .collect(),
        }
    };
    (0..sessions)
        .map(probe)
        .filter(|probe| probe.tokens.len() > 1)
        .collect()
}

/// What each session samples after its prompt, and then what each samples after decoding.
fn run(
    backend: &mut dyn Backend,
    probes: &[Probe],
    dispatch: Dispatch,
) -> Result<Vec<Option<SampledToken>>, Error> {
    let params = SamplingParams::default();
    let mut samples = Vec::new();
    let width = if dispatch == Dispatch::Batched {
        SESSIONS
    } else {
        1
    };
    for decodes in [false, true] {
        for together in probes.chunks(width) {
            let sequences = together
                .iter()
                .map(|probe| probe.sequence(decodes, &params))
                .collect();
            backend.submit(&Step {
                workspace: WorkspaceId(0),
                dispatch,
                sequences,
            })?;
            samples.extend(backend.collect()?.sampled);
        }
    }
    Ok(samples)
}

/// What one session samples after a prompt that ends in its third page, and after one more token. No page or stream may be in use.
#[cfg(feature = "wgpu")]
pub(crate) fn sample_after_prompt(
    backend: &mut dyn Backend,
) -> Result<Vec<Option<SampledToken>>, Error> {
    let probes = probes(backend, 1, |_| 2 * PAGE_TOKENS + 3);
    run(backend, &probes, Dispatch::Serial)
}

/// How batched steps differ from serial ones, if they do. No page or stream may be in use.
pub(crate) fn batch_invariance_fault(backend: &mut dyn Backend) -> Result<Option<String>, Error> {
    let probes = probes(backend, SESSIONS, |session| 2 + 3 * session);
    // Batched steps go first, so that they cannot lean on KV that the serial ones left.
    let batched = run(backend, &probes, Dispatch::Batched)?;
    let serial = run(backend, &probes, Dispatch::Serial)?;
    let differing = batched.iter().zip(&serial).filter(|(a, b)| a != b).count();
    Ok((differing > 0).then(|| {
        format!(
            "batched steps gave other bits than serial ones in {differing} of {} samples at start-up",
            serial.len()
        )
    }))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::conformance::{OPTIONS, mixed_program};
    use crate::{Capacity, Device, FinishedStep, FinishedTransfer, LoadOptions, Model, Transfer};

    /// Gives each decoding sequence of a batch the first sequence's token.
    struct Crossed(Box<dyn Backend>);

    impl Backend for Crossed {
        fn bind_masks(&mut self, _: WorkspaceId, _: &[&[u32]]) -> Result<(), Error> {
            unreachable!("the check uses no mask")
        }

        fn capacity(&self) -> &Capacity {
            self.0.capacity()
        }

        fn submit(&mut self, step: &Step<'_>) -> Result<(), Error> {
            let sequences = step.sequences.iter().map(|sequence| Sequence {
                input: if sequence.start > 0 {
                    step.sequences[0].input
                } else {
                    sequence.input
                },
                tables: sequence.tables.clone(),
                samples: sequence.samples.clone(),
                ..*sequence
            });
            self.0.submit(&Step {
                sequences: sequences.collect(),
                ..*step
            })
        }

        fn collect(&mut self) -> Result<FinishedStep, Error> {
            self.0.collect()
        }

        fn transfer(&mut self, stream: StreamId, transfer: Transfer) -> Result<(), Error> {
            self.0.transfer(stream, transfer)
        }

        fn transferred(&mut self) -> Option<FinishedTransfer> {
            self.0.transferred()
        }

        fn poison(&mut self) {
            self.0.poison();
        }
    }

    fn open(options: LoadOptions) -> Box<dyn Backend> {
        crate::open(
            Device::Cpu,
            &Model::random(mixed_program()),
            &options,
            &|_, _| (),
        )
        .unwrap()
    }

    #[test]
    fn a_device_that_mixes_up_a_batch_is_caught() {
        let fault = batch_invariance_fault(&mut Crossed(open(LoadOptions {
            threads: Some(1),
            ..OPTIONS
        })))
        .unwrap();
        assert!(
            fault.as_ref().unwrap().contains("8 of 18 samples"),
            "{fault:?}"
        );
    }

    #[test]
    fn a_sound_device_passes_whatever_its_limits() {
        let kv = mixed_program().kv;
        let least = (kv.page_bytes() * kv.windows.len()) as u64;
        for options in [
            OPTIONS,
            LoadOptions {
                kv_budget: Some(least),
                ..OPTIONS
            },
            LoadOptions {
                kv_budget: Some(10 * least),
                prefill_chunk: Some(1),
                ..OPTIONS
            },
            LoadOptions {
                max_context: 1,
                ..OPTIONS
            },
            LoadOptions {
                max_context: 3,
                max_sessions: 1,
                ..OPTIONS
            },
        ] {
            assert_eq!(batch_invariance_fault(&mut *open(options)).unwrap(), None);
        }
    }
}
