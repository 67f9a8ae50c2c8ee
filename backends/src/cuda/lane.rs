//! What one step in flight has to itself: inputs, registers, results and graphs.

use std::collections::VecDeque;

use super::driver::{Event, Graph, Mapped};
use super::experts::ExpertScratch;
use super::inputs::{Extent, Inputs};
use super::kernels::SUMMARY_CHUNK;
use super::memory::{Allocator, Buffer};
use super::tiling::padded_tokens;
use super::wire::{NORMED, Outcome, SUMMARY_BYTES};
use crate::model::{Epilogue, padded};
use crate::{Error, LaneShape, PAGE_TOKENS, Program, Sampled};

/// Of one lane. A graph holds memory on the device and on the host.
pub(super) const MAX_GRAPHS: usize = 16;

pub(super) struct Lane {
    /// The longest unused first.
    pub graphs: VecDeque<(Extent, Graph)>,
    pub scratch: Scratch,
    pub ended: Event,
}

/// Registers are `[padded tokens, width]`.
pub(super) struct Scratch {
    pub inputs: Inputs,
    pub residual: Buffer,
    pub branch: Buffer,
    pub projected: Buffer,
    pub normed: [Buffer; NORMED],
    pub experts: ExpertScratch,
    pub queries: Buffer,
    pub attended: Buffer,
    pub gated: Buffer,
    /// What cuBLASLt leaves for the epilogue.
    pub products: Buffer,
    /// One for each rope.
    pub turns: Vec<Buffer>,
    pub partials: Buffer,
    pub arrivals: Buffer,
    pub logits: Buffer,
    pub summaries: Buffer,
    pub outcomes: Mapped<Outcome>,
}

impl Lane {
    pub fn new(
        allocator: &Allocator,
        program: &Program,
        shape: LaneShape,
        max_context: usize,
    ) -> Result<Self, Error> {
        let tokens = padded_tokens(shape.tokens());
        let rows = padded_tokens(shape.rows);
        let groups = program.kv.sights.len();
        let inputs = Inputs::new(allocator, shape, groups, max_context.div_ceil(PAGE_TOKENS))?;
        let heads = || program.layers.iter().map(|layer| layer.heads);
        let query_width = heads().map(|heads| heads.query_width()).max().unwrap_or(0);
        let query_heads = heads().map(|heads| heads.query).max().unwrap_or(0);
        let inner = program
            .linears()
            .filter(|linear| !matches!(linear.epilogue, Epilogue::Logits));
        let product_width = inner
            .map(|linear| program.matrices[linear.weight.0].padded_rows())
            .max();
        let register =
            |width: usize, value_bytes: usize| allocator.zeroed(tokens * width * value_bytes);
        let turns = program
            .ropes
            .iter()
            .map(|rope| register(rope.frequencies.len(), 8));
        let widths = program.widths();
        let normed = || register(program.hidden_size, 2);
        let scratch = Scratch {
            residual: register(program.hidden_size, 4)?,
            branch: register(widths.branch, 4)?,
            projected: register(widths.projected, 4)?,
            normed: [normed()?, normed()?, normed()?],
            experts: ExpertScratch::new(allocator, program, tokens)?,
            queries: register(query_width, 2)?,
            attended: register(query_width, 2)?,
            gated: register(widths.input, 2)?,
            products: register(product_width.unwrap_or(0), 2)?,
            turns: turns.collect::<Result<_, _>>()?,
            partials: allocator
                .zeroed(inputs.max_partials * (query_width + 4 * query_heads) * 4)?,
            arrivals: allocator.zeroed(rows * query_heads * 4)?,
            logits: allocator.zeroed(rows * padded(program.vocab_size) * 4)?,
            summaries: allocator
                .zeroed(rows * program.vocab_size.div_ceil(SUMMARY_CHUNK) * SUMMARY_BYTES)?,
            outcomes: Mapped::zeroed(rows)?,
            inputs,
        };
        Ok(Self {
            graphs: VecDeque::new(),
            scratch,
            ended: Event::new()?,
        })
    }

    /// The results of the step that has just ended.
    pub fn sampled(&mut self, draws: usize) -> Vec<Option<Sampled>> {
        let read = |outcome: &Outcome| {
            (outcome.finite != 0).then(|| Sampled {
                chosen: outcome.chosen,
                top: outcome.top[..outcome.top_count as usize].to_vec(),
                logits_digest: outcome.digest,
            })
        };
        self.scratch.outcomes.values()[..draws]
            .iter()
            .map(read)
            .collect()
    }
}
