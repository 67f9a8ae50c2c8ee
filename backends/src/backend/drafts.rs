//! The passes of a drafter that reads the model's hidden states. They run before the model's pass in the same step.
//!
//! A device has an array of slots for sampled tokens: one for each stream, and then a run for each workspace's drafts. The drafter's
//! samples go to that run, and the model's pass reads its inputs from there, so no token goes through the host.

use std::borrow::Cow;

use super::batch::{Batch, BatchSequence, Sample, Token};
use super::{Capacity, WorkspaceId, WorkspaceSize};
use crate::SamplingParams;
use crate::plan::PassKind;

/// A drafter that was loaded with the model.
#[derive(Debug, Clone, Copy)]
pub struct DrafterInfo {
    /// How it drafts.
    pub method: DraftMethod,
    /// The longest draft.
    pub max_tokens: usize,
    /// How many of each row's likeliest tokens it picks from, or 0 if it samples as the model does.
    pub candidates: usize,
    /// The weights that one of its passes reads, over those that the model's reads.
    pub relative_size: f32,
}

/// How a drafter makes its tokens.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum DraftMethod {
    /// All in one pass, over the last known token (the anchor) and then masks.
    Block {
        /// Stands for each token that is not known.
        mask_token: u32,
        /// Whether each row gives the token after it. If not, each mask's row gives its own.
        drafts_from_anchor: bool,
    },
    /// In one pass for each, all at the anchor's position. They see only the positions before it.
    Sequential,
    /// In one pass for each, at its own position. They store KV, and see that of the earlier ones.
    Autoregressive,
}

impl DraftMethod {
    /// The first row of a pass that gives a token.
    pub(crate) fn first_row(self) -> usize {
        usize::from(matches!(
            self,
            Self::Block {
                drafts_from_anchor: false,
                ..
            }
        ))
    }
}

/// The slots of so many streams and these workspaces.
pub(crate) fn sampled_slots(streams: usize, workspaces: &[WorkspaceSize]) -> usize {
    streams + workspaces.iter().map(|size| size.sequences).sum::<usize>()
}

impl Capacity {
    /// The slot of the first token that a step in `workspace` drafts.
    pub(super) fn first_draft_slot(&self, workspace: WorkspaceId) -> u32 {
        sampled_slots(self.streams, &self.workspaces[..workspace.0]) as u32
    }
}

impl Batch<'_> {
    /// The passes that make the drafts of `drafted`, which are some of the batch's sequences, each with its index among the samples.
    pub(super) fn plan_drafts(
        &self,
        drafter: DrafterInfo,
        drafted: &[(usize, usize)],
    ) -> Vec<Batch<'static>> {
        let drafted = drafted.iter().map(|&(sequence, first_sample)| {
            let sequence = &self.sequences[sequence];
            let tokens = &self.tokens[sequence.tokens.clone()];
            (
                sequence,
                tokens,
                &self.samples[first_sample..][..tokens.len() - 1],
            )
        });
        let mut passes = Vec::new();
        for (sequence, tokens, samples) in drafted {
            // A draft token is sampled with the noise that the model will use, so that the two agree wherever their logits do.
            let request = |index: usize, token| Sample {
                token,
                params: drafter.params(samples[index].params),
                noise_key: samples[index].noise_key,
                adjustments: Cow::Borrowed(&[]),
                mask: None,
            };
            let mut add = |pass: usize, rows: &[Token], drafts: std::ops::Range<usize>| {
                if passes.len() == pass {
                    passes.push(self.empty_draft_pass());
                }
                let pass: &mut Batch<'_> = &mut passes[pass];
                let first = pass.tokens.len();
                pass.tokens.extend(rows);
                pass.sequences.push(BatchSequence {
                    stream: sequence.stream,
                    tokens: first..pass.tokens.len(),
                    sample_count: drafts.len(),
                });
                for (row, draft) in (first + drafter.method.first_row()..).zip(drafts) {
                    pass.tokens[row].result_slot = tokens[draft + 1].slot;
                    pass.samples.push(request(draft, row));
                }
            };
            let anchor = tokens[0].position;
            match drafter.method {
                DraftMethod::Block { mask_token, .. } => {
                    let len = samples.len() + drafter.method.first_row();
                    let row = |(offset, token): (usize, &Token)| Token {
                        id: token.id.or(Some(mask_token)),
                        block_offset: offset,
                        block_rest: len - 1 - offset,
                        ..*token
                    };
                    add(
                        0,
                        &Vec::from_iter(tokens[..len].iter().enumerate().map(row)),
                        0..samples.len(),
                    );
                }
                DraftMethod::Autoregressive => {
                    for (index, token) in tokens[..samples.len()].iter().enumerate() {
                        add(index, &[*token], index..index + 1);
                    }
                }
                DraftMethod::Sequential => {
                    for (index, token) in tokens[..samples.len()].iter().enumerate() {
                        add(
                            index,
                            &[Token {
                                position: anchor,
                                query_position: anchor - 1,
                                ..*token
                            }],
                            index..index + 1,
                        );
                    }
                }
            }
        }
        passes
    }

    fn empty_draft_pass(&self) -> Batch<'static> {
        Batch {
            workspace: self.workspace,
            dispatch: self.dispatch,
            pass: PassKind::Drafter,
            sequences: Vec::new(),
            tokens: Vec::new(),
            samples: Vec::new(),
            tiles: Vec::new(),
            states: Vec::new(),
            tables: self.tables.clone(),
            draft_passes: Vec::new(),
        }
    }

    /// The slot of each sample of the drafter's passes, one pass after another. Slots ascend in the order of the step's tokens.
    pub(super) fn draft_slots(&self) -> Vec<u32> {
        let slots = self.draft_passes.iter().flat_map(|pass| {
            pass.samples
                .iter()
                .map(|sample| pass.tokens[sample.token].result_slot)
        });
        slots.collect()
    }
}

impl DrafterInfo {
    /// The most passes that one step has.
    #[cfg(feature = "cuda")]
    pub(crate) fn max_passes(self) -> usize {
        match self.method {
            DraftMethod::Block { .. } => 1,
            DraftMethod::Sequential | DraftMethod::Autoregressive => self.max_tokens,
        }
    }

    /// How it samples for a session that samples with `params`.
    fn params(self, params: SamplingParams) -> SamplingParams {
        match self.candidates {
            0 => params,
            candidates => SamplingParams {
                temperature: params.temperature,
                top_logprobs: params.top_logprobs.max(candidates),
                ..SamplingParams::default()
            },
        }
    }
}
