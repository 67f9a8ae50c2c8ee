//! A step's inputs on their way to the device.
//!
//! The host writes them to mapped memory, in sections at fixed places, and the step's first kernel
//! copies what is live. So a graph's arguments never change, and a step costs no copy call.

use bytemuck::Pod;

use super::driver::{Address, Mapped};
use super::memory::{Allocator, Buffer};
use super::tiling::{SPAN_TOKENS, SPLIT_KEYS, padded_tokens, shares_splits};
use super::wire::{Draw, NONE, Span, Token};
use crate::{Error, Input, KvLayout, LaneShape, PAGE_TOKENS, Row};

/// The unit in which sections are placed and copied.
type Quad = [u32; 4];

/// The most splits whose partial results one step keeps. Rows past that walk in one block.
const MAX_PARTIALS: usize = 2048;

#[derive(Clone, Copy)]
pub(super) enum Section {
    /// How many entries each section has.
    Counts,
    Tokens,
    /// `[tokens, groups]` of where each token's KV goes.
    Slots,
    Draws,
    DecodeSpans,
    PrefillSpans,
    Tables,
}

pub(super) const SECTIONS: usize = 7;

/// The sizes that decide a step's launches. Steps of equal extent can share a graph.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Extent {
    pub tokens: usize,
    pub draws: usize,
    pub decode_spans: usize,
    pub prefill_spans: usize,
    /// The blocks that share each decoding row's splits.
    pub sharers: usize,
}

pub(super) struct Inputs {
    pub host: Mapped<Quad>,
    pub device: Buffer,
    /// Each section's live quads.
    pub lengths: Mapped<u32>,
    pub starts: [u32; SECTIONS],
    pub max_partials: usize,
    /// Adjustments and masks. The sampling kernel reads them in place, as most steps have none.
    extras: Mapped<Quad>,
    /// Outgrown buffers. Freeing one would wait for the device, and together they are smaller
    /// than the current one.
    outgrown: Vec<Mapped<Quad>>,
    sections: [Vec<u32>; SECTIONS],
}

impl Inputs {
    pub fn new(
        allocator: &Allocator,
        lane: LaneShape,
        groups: usize,
        max_pages: usize,
    ) -> Result<Self, Error> {
        let bytes = [
            4 * SECTIONS,
            size_of::<Token>() * lane.tokens(),
            4 * lane.tokens() * groups,
            size_of::<Draw>() * lane.rows,
            size_of::<Span>() * lane.rows,
            size_of::<Span>() * (lane.rows + lane.tokens() / SPAN_TOKENS),
            4 * lane.rows * groups * (2 + max_pages),
        ];
        let mut quads = 0;
        let starts = bytes.map(|bytes| {
            let start = quads;
            quads += bytes.div_ceil(size_of::<Quad>());
            start as u32
        });
        Ok(Self {
            host: Mapped::zeroed(quads)?,
            device: allocator.zeroed(quads * size_of::<Quad>())?,
            lengths: Mapped::zeroed(SECTIONS)?,
            starts,
            max_partials: MAX_PARTIALS
                .min(lane.rows * (max_pages * PAGE_TOKENS).div_ceil(SPLIT_KEYS) + lane.rows),
            extras: Mapped::zeroed(4096)?,
            outgrown: Vec::new(),
            sections: Default::default(),
        })
    }

    pub fn address(&self, section: Section) -> Address {
        self.device.address + u64::from(self.starts[section as usize]) * size_of::<Quad>() as u64
    }

    /// Where kernels find the number of entries in `section`.
    pub fn count(&self, section: Section) -> Address {
        self.address(Section::Counts) + 4 * section as u64
    }

    fn push<T: Pod>(&mut self, section: Section, entry: T) {
        self.sections[section as usize].extend_from_slice(bytemuck::cast_slice(&[entry]));
        self.sections[Section::Counts as usize][section as usize] += 1;
    }

    fn len(&self, section: Section) -> usize {
        self.sections[Section::Counts as usize][section as usize] as usize
    }

    /// Writes a step's rows. The lane's previous step must have ended.
    pub fn write(&mut self, rows: &[Row<'_>], kv: &KvLayout) -> Result<Extent, Error> {
        self.sections.iter_mut().for_each(Vec::clear);
        self.sections[Section::Counts as usize].resize(SECTIONS, 0);
        self.write_tables(rows, kv);
        let most_splits = self.write_tokens(rows, kv);
        self.write_draws(rows)?;
        for (section, words) in self.sections.iter().enumerate() {
            let quads = &mut self.host.values()[self.starts[section] as usize..];
            quads.as_flattened_mut()[..words.len()].copy_from_slice(words);
            self.lengths.values()[section] = words.len().div_ceil(4) as u32;
        }
        // Few sessions would leave most blocks of a padded grid with nothing to do.
        let decode_spans = match self.len(Section::DecodeSpans) {
            few @ 0..=2 => few,
            many => padded_tokens(many),
        };
        let sharers = if most_splits <= 4 {
            most_splits
        } else {
            most_splits.next_power_of_two()
        };
        Ok(Extent {
            tokens: padded_tokens(self.len(Section::Tokens)),
            draws: padded_tokens(self.len(Section::Draws)),
            decode_spans,
            prefill_spans: self.len(Section::PrefillSpans),
            sharers: sharers.min(MAX_PARTIALS / decode_spans.max(1)).max(1),
        })
    }

    fn write_tables(&mut self, rows: &[Row<'_>], kv: &KvLayout) {
        let tables = &mut self.sections[Section::Tables as usize];
        tables.resize(2 * rows.len() * kv.sights.len(), 0);
        let spans = rows
            .iter()
            .flat_map(|row| row.tables.iter().map(move |span| (row, span)));
        for (index, (row, span)) in spans.enumerate() {
            // The first may be negative, where a sliding layer has let pages go.
            let start = tables.len() as u32;
            tables[2 * index..][..2]
                .copy_from_slice(&[start.wrapping_sub(span.skipped as u32), start]);
            let used = row.end().div_ceil(PAGE_TOKENS) - span.skipped;
            tables.extend(span.pages[..used].iter().map(|page| page.0));
        }
    }

    /// Writes tokens, slots and spans, and returns the most splits that any row shares out.
    fn write_tokens(&mut self, rows: &[Row<'_>], kv: &KvLayout) -> usize {
        let sink_splits = usize::from(kv.sights.iter().any(|sight| sight.sink() > 0));
        let mut partials = 0;
        let mut most_splits = 1;
        let width = rows.iter().map(Row::width).sum();
        for (index, row) in rows.iter().enumerate() {
            let first_token = self.len(Section::Tokens);
            for position in row.start..row.end() {
                let id = match row.input {
                    Input::Tokens(ids) => ids[position - row.start],
                    Input::LastSampled => NONE,
                };
                self.push(
                    Section::Tokens,
                    Token {
                        id,
                        stream: row.stream.0,
                        position: position as u32,
                    },
                );
                for table in &row.tables {
                    let slot =
                        table.page_of(position).0 as usize * PAGE_TOKENS + position % PAGE_TOKENS;
                    self.push(Section::Slots, slot as u32);
                }
            }
            let span = |offset: usize| Span {
                token: (first_token + offset) as u32,
                count: (row.token_count() - offset).min(SPAN_TOKENS) as u32,
                position: (row.start + offset) as u32,
                row: index as u32,
                partials: NONE,
                first_new: row.start as u32,
            };
            if row.token_count() > row.width() {
                // Late spans have the most keys, so they should start first.
                for offset in (0..row.token_count()).step_by(SPAN_TOKENS).rev() {
                    self.push(Section::PrefillSpans, span(offset));
                }
                continue;
            }
            // Each token of a draft decodes like a row of its own, so that the step is one graph.
            let splits = row.end().div_ceil(SPLIT_KEYS);
            for offset in 0..row.token_count() {
                let mut span = Span {
                    count: 1,
                    ..span(offset)
                };
                if partials + splits + sink_splits <= self.max_partials
                    && shares_splits(width, splits)
                {
                    span.partials = partials as u32;
                    partials += splits + sink_splits;
                    most_splits = most_splits.max(splits);
                }
                self.push(Section::DecodeSpans, span);
            }
        }
        most_splits
    }

    fn write_draws(&mut self, rows: &[Row<'_>]) -> Result<(), Error> {
        let quads = |draw: &crate::Draw<'_>| {
            draw.adjustments.len() + draw.mask.map_or(0, |mask| mask.len().div_ceil(4))
        };
        let needed: usize = rows.iter().flat_map(|row| &row.draws).map(quads).sum();
        if needed > self.extras.values().len() {
            let larger = Mapped::zeroed(needed.next_power_of_two())?;
            self.outgrown
                .push(std::mem::replace(&mut self.extras, larger));
        }
        let mut first_token = 0;
        let mut written = 0;
        for row in rows {
            for (offset, draw) in row.placed_draws() {
                let mut place = |words: &[u32]| {
                    self.extras.values()[written..].as_flattened_mut()[..words.len()]
                        .copy_from_slice(words);
                    let address = self.extras.address() + (written * size_of::<Quad>()) as u64;
                    written += words.len().div_ceil(4);
                    address
                };
                let sampler = draw.sampler;
                let draw = Draw {
                    noise_key: sampler.noise_key(row.start + offset + 1),
                    adjustments: place(bytemuck::cast_slice(draw.adjustments)),
                    adjustment_count: draw.adjustments.len() as u32,
                    token: (first_token + offset) as u32,
                    top_k: sampler.top_k,
                    top_logprobs: sampler.top_logprobs as u32,
                    temperature: sampler.temperature,
                    top_p: sampler.top_p,
                    min_p: sampler.min_p,
                    penalties: sampler.penalties,
                    mask: draw.mask.map_or(0, place),
                };
                self.push(Section::Draws, draw);
            }
            first_token += row.token_count();
        }
        Ok(())
    }
}
