//! Drafts and their log-probabilities agree with those of the packages that define the drafters. This talks to a back end
//! itself, as a session never shows a draft. `tests/reference/make_drafters.py` writes the references.

use std::path::PathBuf;

use actorlm::Device;
use actorlm_backends::{
    Backend, Dispatch, DrafterConfig, Input, LoadOptions, Model, PAGE_TOKENS, PageId, PageTable,
    SampleRequest, SampledToken, SamplingParams, Sequence, StatePages, StateUpdate, Step, StreamId,
    WorkspaceId,
};
use serde_json::Value;

use crate::fixtures::{Altered, read_json};

const MAX_CONTEXT: usize = 160;
/// Rounding can change a choice that was won by less.
const CLEAR_MARGIN: f64 = 0.25;

struct Case {
    backend: Box<dyn Backend>,
    tokens: Vec<u32>,
    probes: Vec<Value>,
}

impl Case {
    /// `target` takes the place of the reference's own model.
    fn open(name: &str, target: Option<&str>, device: Device) -> Self {
        let reference = read_json(format!("tests/reference/{name}.json"));
        let fixture = |key: &str| format!("tests/fixtures/{}", reference[key].as_str().unwrap());
        let target = PathBuf::from(target.map_or_else(|| fixture("target"), str::to_owned));
        let model = Model::open(&target).unwrap();
        let model = if name.starts_with("mtp") {
            model.with_mtp(&target).unwrap()
        } else {
            let folder = Altered::of(&fixture("drafter"))
                .set("config.json", reference["config_override"].clone());
            model
                .with_drafter(&DrafterConfig::read(folder.as_ref()).unwrap().unwrap())
                .unwrap()
        };
        let options = LoadOptions {
            kv_budget: Some(16 << 20),
            host_budget: Some(0),
            max_context: MAX_CONTEXT,
            max_sessions: 4,
            prefill_chunk: None,
            threads: Some(1),
        };
        Self {
            backend: actorlm_backends::open(device, &model, &options, &|_, _| ()).unwrap(),
            tokens: serde_json::from_value(reference["tokens"].clone()).unwrap(),
            probes: reference["probes"].as_array().unwrap().clone(),
        }
    }

    /// Runs a step of sequences, each with a stream, a start and an input. Returns their drafts.
    fn step(&mut self, sequences: &[(u32, usize, Input<'_>)]) -> Vec<SampledToken> {
        let windows = self.backend.capacity().kv.windows.clone();
        let table_pages = MAX_CONTEXT / PAGE_TOKENS;
        let state_pages = self.backend.capacity().kv.state_pages;
        let pages = Vec::from_iter(
            (0..4 * (windows.len() * table_pages + state_pages)).map(|page| PageId(page as u32)),
        );
        let params = &SamplingParams {
            top_logprobs: 20,
            ..SamplingParams::default()
        };
        let sequences = sequences.iter().map(|&(stream, start, input)| {
            let own = pages
                .chunks(table_pages)
                .skip(stream as usize * windows.len());
            let state = |len: usize| StatePages {
                pages: &pages[pages.len() - (1 + stream as usize) * state_pages..][..state_pages],
                stored: len / PAGE_TOKENS * PAGE_TOKENS,
            };
            let settled = match input {
                Input::Tokens(tokens) => start + tokens.len(),
                _ => start,
            };
            let samples = match input {
                Input::Drafted { tokens, .. } => 1 + tokens,
                _ => 0,
            };
            Sequence {
                stream: StreamId(stream),
                state: (state_pages > 0).then(|| StateUpdate {
                    before: state(start),
                    after: state(settled),
                }),
                start,
                input,
                tables: own
                    .zip(&windows)
                    .map(|(pages, window)| PageTable {
                        sink_pages: 0,
                        skipped: window.skippable_pages(start),
                        pages: &pages[window.skippable_pages(start)..],
                    })
                    .collect(),
                samples: vec![
                    SampleRequest {
                        params,
                        adjustments: &[],
                        mask: None
                    };
                    samples
                ],
            }
        });
        self.backend
            .submit(&Step {
                workspace: WorkspaceId(0),
                dispatch: Dispatch::Batched,
                sequences: sequences.collect(),
            })
            .unwrap();
        self.backend
            .collect()
            .unwrap()
            .drafts
            .into_iter()
            .map(Option::unwrap)
            .collect()
    }

    /// Brings each of these probes' streams from `start` to its anchor, and then drafts for all in one step.
    fn draft(&mut self, probes: &[(u32, &Value)], start: usize) -> Vec<SampledToken> {
        let tokens = self.tokens.clone();
        let mut drafting = Vec::new();
        for &(stream, probe) in probes {
            let anchor = anchor_of(probe);
            self.step(&[(stream, start, Input::Tokens(&tokens[start..anchor]))]);
            drafting.push((
                stream,
                anchor,
                Input::Drafted {
                    anchor: tokens[anchor],
                    tokens: probe["drafts"].as_array().unwrap().len(),
                },
            ));
        }
        self.step(&drafting)
    }
}

fn anchor_of(probe: &Value) -> usize {
    probe["length"].as_u64().unwrap() as usize - 1
}

fn check(name: &str, device: Device) {
    check_with(name, None, device);
}

fn check_with(name: &str, target: Option<&str>, device: Device) {
    let mut case = Case::open(name, target, device);
    let probes = case.probes.clone();
    let mut own_error = 0.0;
    let mut bf16_error = 0.0;
    let mut clear_drafts = 0;
    let mut lone_drafts = Vec::new();
    let mut start = 0;
    for probe in &probes {
        // The rejected draft of each probe is left in the pages, and the next probe's tokens must replace it.
        let drafts = case.draft(&[(0, probe)], start);
        start = anchor_of(probe);
        for ((draft, row), expected) in drafts
            .iter()
            .zip(probe["rows"].as_array().unwrap())
            .zip(probe["drafts"].as_array().unwrap())
        {
            for index in 0..5 {
                let exact = row["float32"][index].as_f64().unwrap();
                let own = draft
                    .top
                    .iter()
                    .find(|top| row["ids"][index] == top.token)
                    .unwrap_or_else(|| panic!("{name}: {draft:?} against {row}"));
                own_error += (f64::from(own.logprob) - exact).abs();
                bf16_error += (row["bfloat16"][index].as_f64().unwrap() - exact).abs();
            }
            let is_clear = row["margin"].as_f64().unwrap() > CLEAR_MARGIN;
            clear_drafts += usize::from(is_clear);
            if *expected != draft.chosen.token {
                assert!(!is_clear, "{name}: {draft:?} against {expected} in {row}");
                // In these, later rows depend on it.
                if !name.starts_with("dflash-") {
                    break;
                }
            }
        }
        lone_drafts.push(drafts);
    }
    println!(
        "{name}: error {own_error:.2} against bf16's {bf16_error:.2}, {clear_drafts} clear drafts"
    );
    assert!(
        own_error < 1.25 * bf16_error && clear_drafts >= 15,
        "{name}: {own_error} against {bf16_error}, {clear_drafts}"
    );

    let together = case.draft(&[(1, &probes[9]), (2, &probes[2]), (3, &probes[7])], 0);
    assert_eq!(
        together,
        [9, 2, 7].map(|probe| &lone_drafts[probe][..]).concat(),
        "{name}"
    );
}

async fn dflash_agrees_with_the_dflash_and_speculators_packages(device: Device) {
    for name in [
        "llama",
        "qwen3",
        "qwen3-causal",
        "qwen3-bidirectional",
        "gemma4",
        "scaled",
        "speculators",
    ] {
        check(&format!("dflash-{name}"), device);
    }
    check("dflash2-qwen3", device);
}

async fn the_assistant_agrees_with_transformers(device: Device) {
    check("assistant-gemma4", device);
    check("assistant-shared-kv", device);

    // Centroids leave tokens out, and the others' logits as they are.
    let mut case = Case::open("assistant-centroids", None, device);
    let mut compared = 0;
    for probe in case.probes.clone() {
        let first = case.draft(&[(0, &probe)], 0).remove(0);
        let row = &probe["rows"][0];
        let shifts = Vec::from_iter((0..5).filter_map(|index| {
            let own = first
                .top
                .iter()
                .find(|top| row["ids"][index] == top.token)?;
            Some(f64::from(own.logprob) - row["float32"][index].as_f64()?)
        }));
        for pair in shifts.windows(2) {
            assert!((pair[0] - pair[1]).abs() < 0.15, "{first:?} against {row}");
            compared += 1;
        }
    }
    assert!(compared >= 5, "{compared}");
}

async fn mtp_agrees_with_a_layer_of_transformers(device: Device) {
    check("mtp-qwen35-dense", device);
    check("mtp-qwen35-moe", device);
    check_with(
        "mtp-qwen35-moe",
        Some("tests/fixtures/gguf/qwen35-moe.gguf"),
        device,
    );
}

on_every_device!(
    mtp_agrees_with_a_layer_of_transformers,
    dflash_agrees_with_the_dflash_and_speculators_packages,
    the_assistant_agrees_with_transformers
);
