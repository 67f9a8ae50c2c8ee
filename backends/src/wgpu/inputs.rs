//! Writes a batch as the words that the kernels read, and reads their outcomes back.

use super::kernels::{TILE_QUERIES, abi, layout};
use super::launch::StepSize;
use super::tiling::Tiling;
use crate::backend::{Batch, BatchSequence};
use crate::plan::PassKind;
use crate::{LogitAdjustment, Logprob, Penalties, Program, SampledToken, WorkspaceSize};

pub(super) struct Inputs {
    /// The layout is in [`layout`].
    pub words: Vec<u32>,
    /// Masks lie among the adjustments, each padded to whole entries.
    pub adjustments: Vec<LogitAdjustment>,
    /// The byte at which each late mask goes among the adjustments.
    pub late_masks: Vec<u64>,
    pub size: StepSize,
}

impl Inputs {
    /// The most words of a step on this workspace.
    pub fn max_words(program: &Program, workspace: WorkspaceSize, max_context: usize) -> usize {
        let cos_sin: usize = program
            .ropes
            .iter()
            .map(|rope| 2 * rope.frequencies.len())
            .sum();

        let image_row = program.image_input.map_or(0, |input| input.width / 2);
        layout::TOKENS
            + workspace.tokens() * (layout::TOKEN_WORDS + cos_sin + image_row + 2)
            + workspace.sequences * abi::SAMPLE_WORDS
            + program.kv.max_table_words(workspace, max_context)
            + program.kv.max_state_words(workspace)
    }

    pub fn new(program: &Program, tiling: Tiling, batch: &Batch<'_>) -> Self {
        let mut words = vec![0; layout::TOKENS + batch.tokens.len() * layout::TOKEN_WORDS];
        words[layout::TOKEN_COUNT] = batch.tokens.len() as u32;
        words[layout::SAMPLE_COUNT] = batch.samples.len() as u32;

        words[layout::STATES] = words.len() as u32;
        batch.append_states(&mut words);
        let tables = words.len();
        batch.append_page_tables(&mut words);

        let mut cos_sin = Vec::new();
        for (index, token) in batch.tokens.iter().enumerate() {
            let cos_sin_start = words.len() as u32;
            for rope in &program.ropes {
                rope.extend_cos_sin(token.position, &mut cos_sin);
            }
            words.extend(cos_sin.drain(..).map(f32::to_bits));
            let mut image_row = layout::NONE;
            if let Some(row) = batch.image_row(token) {
                image_row = words.len() as u32;
                words.extend(
                    row.as_chunks::<2>()
                        .0
                        .iter()
                        .map(|&pair| bytemuck::must_cast::<_, u32>(pair)),
                );
            }
            let record = &mut words[layout::TOKENS + index * layout::TOKEN_WORDS..];
            record[layout::IMAGE_ROW] = image_row;
            record[layout::ID] = token.id.unwrap_or(layout::NONE);
            record[layout::SLOT] = token.slot;
            record[layout::SEQUENCE] = token.sequence as u32;
            record[layout::RESULT_SLOT] = token.result_slot;
            record[layout::QUERY_POSITION] = token.query_position as u32;
            record[layout::BLOCK_OFFSET] = token.block_offset as u32;
            record[layout::BLOCK_REST] = token.block_rest as u32;
            record[layout::STATE_ROW] = token.state_row.unwrap_or(layout::NONE);
            record[layout::POSITION] = token.position as u32;
            record[layout::TABLES] =
                (tables + 2 * token.sequence * program.kv.windows.len()) as u32;
            record[layout::COS_SIN] = cos_sin_start;
        }

        let mut single_queries = Vec::new();
        let mut query_tiles = Vec::new();
        for BatchSequence { tokens, .. } in &batch.sequences {
            if batch.pass == PassKind::Model && tiling.tiles_queries(tokens.len()) {
                // The tiles with the most keys start first.
                let runs = batch
                    .query_runs(tokens.clone(), TILE_QUERIES)
                    .into_iter()
                    .rev();
                query_tiles.extend(runs.map(|run| [run.start as u32, run.len() as u32]));
            } else {
                single_queries.extend(tokens.clone().map(|token| token as u32));
            }
        }
        words[layout::SINGLE_QUERIES] = words.len() as u32;
        words.extend(&single_queries);
        words[layout::QUERY_TILES] = words.len() as u32;
        words.extend(query_tiles.as_flattened());

        words[layout::SAMPLES] = words.len() as u32;
        let mut inputs = Self {
            words,
            adjustments: Vec::new(),
            late_masks: Vec::new(),
            size: StepSize {
                tokens: batch.tokens.len(),
                samples: batch.samples.len(),
                states: batch.states.len(),
                single_queries: single_queries.len(),
                query_tiles: query_tiles.len(),
            },
        };
        for index in 0..batch.samples.len() {
            inputs.add_sample(batch, index, program.vocab_size);
        }
        inputs
    }

    fn add_sample(&mut self, batch: &Batch<'_>, index: usize, vocab_size: usize) {
        let sample = &batch.samples[index];
        let params = &sample.params;
        let first_adjustment = self.adjustments.len();
        self.adjustments.extend_from_slice(&sample.adjustments);
        if batch.tokens[sample.token].id.is_none() && params.penalties != Penalties::NONE {
            // The kernel counts the fed-back token in this spare entry, if no other is for it.
            self.adjustments.push(LogitAdjustment {
                token: layout::NONE,
                ..LogitAdjustment::default()
            });
        }
        let mut record = [0; abi::SAMPLE_WORDS];
        record[abi::TOKEN] = sample.token as u32;
        record[abi::NOISE_KEY] = sample.noise_key as u32;
        record[abi::NOISE_KEY + 1] = (sample.noise_key >> 32) as u32;
        record[abi::FIRST_ADJUSTMENT] = first_adjustment as u32;
        record[abi::ADJUSTMENTS] = (self.adjustments.len() - first_adjustment) as u32;
        record[abi::TOP_K] = params.top_k;
        record[abi::TOP_LOGPROBS] = params.top_logprobs as u32;
        record[abi::TEMPERATURE] = params.temperature.to_bits();
        record[abi::TOP_P] = params.top_p.to_bits();
        record[abi::MIN_P] = params.min_p.to_bits();
        record[abi::PENALTIES..]
            .copy_from_slice(&bytemuck::must_cast::<_, [u32; 3]>(params.penalties));
        record[abi::MASK] = layout::NONE;
        if let Some(mask) = &sample.mask {
            let start = self.adjustments.len();
            self.adjustments
                .resize(start + vocab_size.div_ceil(128), LogitAdjustment::default());
            bytemuck::cast_slice_mut(&mut self.adjustments[start..])[..mask.len()]
                .copy_from_slice(mask);
            record[abi::MASK] = 4 * start as u32;
            if sample.has_late_mask() {
                self.late_masks
                    .push((start * size_of::<LogitAdjustment>()) as u64);
            }
        }
        self.words.extend(record);
    }
}

/// `None` if the logits were not finite.
pub(super) fn read_outcome(words: &[u32], top_count: usize) -> Option<SampledToken> {
    let max_logit = f32::from_bits(words[abi::MAX_LOGIT]);
    let log_sum_exp = f32::from_bits(words[abi::SUM_EXP]).ln();
    let logprob = |at: usize| Logprob {
        token: words[at],
        logprob: f32::from_bits(words[at + 1]) - max_logit - log_sum_exp,
    };
    (words[abi::IS_FINITE] != 0).then(|| SampledToken {
        chosen: logprob(abi::CHOSEN),
        top: (0..top_count)
            .map(|index| logprob(abi::TOP + 2 * index))
            .collect(),
        logits_digest: u64::from(words[abi::DIGEST + 1]) << 32 | u64::from(words[abi::DIGEST]),
    })
}
