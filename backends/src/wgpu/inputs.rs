//! A step's rows as the words that the kernels read, and its outcomes back.

use super::kernels::{layout, wire};
use crate::{
    Adjustment, Draw, Input, LaneShape, Logprob, PAGE_TOKENS, Penalties, Program, Row, Sampled,
};

pub(super) struct Inputs {
    pub words: Vec<u32>,
    /// Masks lie among them, each in whole entries.
    pub adjustments: Vec<Adjustment>,
    pub tokens: usize,
    /// For each draw, how many of the likeliest tokens it reports.
    pub top_counts: Vec<usize>,
}

impl Inputs {
    /// The most words of a step on this lane.
    pub fn max_words(program: &Program, lane: LaneShape, max_context: usize) -> usize {
        let turns: usize = program
            .ropes
            .iter()
            .map(|rope| 2 * rope.frequencies.len())
            .sum();
        let tables = program.kv.sights.len() * (2 + max_context.div_ceil(PAGE_TOKENS));
        layout::TOKENS
            + lane.tokens() * (layout::TOKEN_WORDS + turns)
            + lane.rows * (tables + wire::DRAW_WORDS)
    }

    pub fn new(program: &Program, rows: &[Row<'_>]) -> Self {
        let tokens: usize = rows.iter().map(Row::token_count).sum();
        let words = vec![0; layout::TOKENS + tokens * layout::TOKEN_WORDS];
        let mut inputs = Self {
            words,
            adjustments: Vec::new(),
            tokens: 0,
            top_counts: Vec::new(),
        };
        let mut draws = Vec::new();
        for row in rows {
            inputs.add_tokens(program, row);
            for (offset, draw) in row.placed_draws() {
                draws.extend(inputs.add_draw(row, offset, draw));
            }
        }
        let words = &mut inputs.words;
        words[layout::TOKEN_COUNT] = tokens as u32;
        words[layout::DRAW_COUNT] = inputs.top_counts.len() as u32;
        words[layout::DRAWS] = words.len() as u32;
        words.extend(draws);
        inputs
    }

    fn add_tokens(&mut self, program: &Program, row: &Row<'_>) {
        let words = &mut self.words;
        let tables = &row.tables;
        let list = words.len();
        words.resize(list + 2 * tables.len(), 0);
        for (group, table) in tables.iter().enumerate() {
            let start = words.len() as u32;
            words[list + 2 * group..][..2]
                .copy_from_slice(&[start.wrapping_sub(table.skipped as u32), start]);
            let used = row.end().div_ceil(PAGE_TOKENS) - table.skipped;
            words.extend(table.pages[..used].iter().map(|page| page.0));
        }
        let mut turns = Vec::new();
        for position in row.start..row.end() {
            let place = words.len() as u32;
            let record = &mut words[layout::TOKENS + self.tokens * layout::TOKEN_WORDS..];
            record[layout::ID] = match row.input {
                Input::Tokens(ids) => ids[position - row.start],
                Input::LastSampled => layout::NONE,
            };
            record[layout::STREAM] = row.stream.0;
            record[layout::POSITION] = position as u32;
            record[layout::TABLES] = list as u32;
            record[layout::TURNS] = place;
            program
                .ropes
                .iter()
                .for_each(|rope| rope.extend_turns(position, &mut turns));
            words.extend(turns.drain(..).map(f32::to_bits));
            self.tokens += 1;
        }
    }

    fn add_draw(
        &mut self,
        row: &Row<'_>,
        offset: usize,
        draw: &Draw<'_>,
    ) -> [u32; wire::DRAW_WORDS] {
        let sampler = draw.sampler;
        let first = self.adjustments.len();
        self.adjustments.extend_from_slice(draw.adjustments);
        if matches!(row.input, Input::LastSampled) && sampler.penalties != Penalties::NONE {
            self.adjustments.push(Adjustment {
                token: layout::NONE,
                ..Adjustment::default()
            });
        }
        self.top_counts.push(sampler.top_logprobs);
        let mut record = [0; wire::DRAW_WORDS];
        let key = sampler.noise_key(row.start + offset + 1);
        record[wire::TOKEN] = (self.tokens - row.token_count() + offset) as u32;
        record[wire::NOISE_KEY..][..2].copy_from_slice(&[key as u32, (key >> 32) as u32]);
        record[wire::FIRST_ADJUSTMENT] = first as u32;
        record[wire::ADJUSTMENTS] = (self.adjustments.len() - first) as u32;
        record[wire::TOP_K] = sampler.top_k;
        record[wire::TOP_LOGPROBS] = sampler.top_logprobs as u32;
        record[wire::TEMPERATURE] = sampler.temperature.to_bits();
        record[wire::TOP_P] = sampler.top_p.to_bits();
        record[wire::MIN_P] = sampler.min_p.to_bits();
        record[wire::PENALTIES..]
            .copy_from_slice(&bytemuck::must_cast::<_, [u32; 3]>(sampler.penalties));
        record[wire::MASK] = draw.mask.map_or(layout::NONE, |mask| {
            let start = self.adjustments.len();
            self.adjustments
                .resize(start + mask.len().div_ceil(4), Adjustment::default());
            bytemuck::cast_slice_mut(&mut self.adjustments[start..])[..mask.len()]
                .copy_from_slice(mask);
            4 * start as u32
        });
        record
    }
}

/// `None` if the logits were not finite.
pub(super) fn read_outcome(words: &[u32], top_count: usize) -> Option<Sampled> {
    let peak = f32::from_bits(words[wire::PEAK]);
    let log_total = f32::from_bits(words[wire::TOTAL]).ln();
    let logprob = |at: usize| Logprob {
        token: words[at],
        logprob: f32::from_bits(words[at + 1]) - peak - log_total,
    };
    (words[wire::IS_FINITE] != 0).then(|| Sampled {
        chosen: logprob(wire::CHOSEN),
        top: (0..top_count)
            .map(|index| logprob(wire::TOP + 2 * index))
            .collect(),
        logits_digest: u64::from(words[wire::DIGEST + 1]) << 32 | u64::from(words[wire::DIGEST]),
    })
}
