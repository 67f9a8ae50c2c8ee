//! The inputs of a pass on their way to the device, and its samples on their way back.
//!
//! The host writes them to mapped memory, in sections at fixed places, and the step's first kernel
//! copies what is live. So a graph's arguments never change, and a step costs no copy call.

use bytemuck::Pod;

use super::abi::{NONE, Outcome, SampleRequest, Span, Token};
use super::driver::{Address, Allocator, Buffer, Mapped};
use super::jit::SPLIT_KEYS;
use super::padding::padded_tokens;
use super::spans::Spans;
use crate::backend::Batch;
use crate::plan::PassKind;
use crate::{Error, KvLayout, PAGE_TOKENS, Program, SampledToken, WorkspaceSize};

/// The unit in which sections are placed and copied.
type Quad = [u32; 4];

/// The most splits whose partial results one step keeps. Sequences past that are each done by one block.
const MAX_PARTIALS: usize = 4096;

#[derive(Clone, Copy)]
pub(super) enum Section {
    /// How many entries each section has, and then how many samples each slice has.
    Counts,
    Tokens,
    /// `[tokens, groups]` of where each token's KV goes.
    Slots,
    Samples,
    DecodeSpans,
    PrefillSpans,
    SharedSpans,
    Tables,
    /// The records of recurrent states, and then their pages.
    States,
}

pub(super) const SECTIONS: usize = 9;

/// The sizes that decide a step's launches. Steps with equal keys can share a CUDA graph.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct GraphKey {
    pub tokens: usize,
    /// The samples of the last slice. The logits have room for one slice, so the output layer runs once for each.
    pub samples: usize,
    /// How many slices come before it, which are full.
    pub full_slices: usize,
    pub decode_spans: usize,
    pub prefill_spans: usize,
    pub shared_spans: usize,
    /// The sequences that have a recurrent state.
    pub states: usize,
    /// How many blocks share the KV of each decoding sequence.
    pub num_kv_splits: usize,
    /// If so, the step's last kernel is launched apart from the others.
    pub has_late_masks: bool,
}

impl GraphKey {
    /// Only such steps run as graphs, as they have few distinct keys.
    pub fn only_decodes(self) -> bool {
        self.prefill_spans == 0 && self.full_slices == 0 && self.samples == self.tokens
    }
}

pub(super) struct Inputs {
    pub host: Mapped<Quad>,
    pub device: Buffer,
    /// Each section's live quads.
    pub lengths: Mapped<u32>,
    pub starts: [u32; SECTIONS],
    pub max_partials: usize,
    pub slice_samples: usize,
    pub outcomes: Mapped<Outcome>,
    /// How many samples the latest batch has.
    sample_count: usize,
    /// Images' rows, adjustments and masks. Kernels read them in place, as most steps have none.
    extras: Mapped<Quad>,
    /// How many of those quads the latest batch has filled.
    extras_len: usize,
    /// Outgrown buffers. Freeing one would wait for the device, and together they are smaller
    /// than the current one.
    outgrown: Vec<Mapped<Quad>>,
    /// Where each late mask goes among the extras.
    late_masks: Vec<usize>,
    sections: [Vec<u32>; SECTIONS],
}

impl Inputs {
    pub fn new(
        allocator: &Allocator,
        workspace: WorkspaceSize,
        kv: &KvLayout,
        max_context: usize,
        pass: PassKind,
    ) -> Result<Self, Error> {
        let groups = kv.windows.len();
        let max_pages = max_context.div_ceil(PAGE_TOKENS);
        let max_partials = MAX_PARTIALS
            .min(workspace.sequences * ((max_pages * PAGE_TOKENS).div_ceil(SPLIT_KEYS) + 1));
        let bytes = [
            4 * (SECTIONS + workspace.tokens().div_ceil(workspace.sequences)),
            size_of::<Token>() * workspace.tokens(),
            4 * workspace.tokens() * groups,
            size_of::<SampleRequest>() * workspace.tokens(),
            size_of::<Span>() * workspace.sequences,
            // Images' tiles can cut a prompt into short spans.
            size_of::<Span>() * workspace.tokens(),
            size_of::<Span>() * max_partials,
            match pass {
                PassKind::Model => 4 * kv.max_table_words(workspace, max_context),
                PassKind::Drafter => 0,
            },
            4 * kv.max_state_words(workspace),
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
            max_partials,
            slice_samples: workspace.sequences,
            outcomes: Mapped::zeroed(padded_tokens(workspace.tokens()))?,
            sample_count: 0,
            extras: Mapped::zeroed(4096)?,
            extras_len: 0,
            outgrown: Vec::new(),
            late_masks: Vec::new(),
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

    /// Where kernels find the number of samples in one slice.
    pub fn slice_count(&self, slice: usize) -> Address {
        self.address(Section::Counts) + 4 * (SECTIONS + slice) as u64
    }

    pub fn slice_address(&self, slice: usize) -> Address {
        self.address(Section::Samples)
            + (slice * self.slice_samples * size_of::<SampleRequest>()) as u64
    }

    fn push<T: Pod>(&mut self, section: Section, entry: T) {
        self.sections[section as usize].extend_from_slice(bytemuck::cast_slice(&[entry]));
        self.sections[Section::Counts as usize][section as usize] += 1;
    }

    fn len(&self, section: Section) -> usize {
        self.sections[Section::Counts as usize][section as usize] as usize
    }

    /// Writes a batch. The workspace's previous step must have ended.
    pub fn write(&mut self, batch: &Batch<'_>, program: &Program) -> Result<GraphKey, Error> {
        let kv = &program.kv;
        for section in &mut self.sections {
            section.clear();
        }
        self.sections[Section::Counts as usize].resize(SECTIONS, 0);
        if batch.pass == PassKind::Model {
            batch.append_page_tables(&mut self.sections[Section::Tables as usize]);
        }
        batch.append_states(&mut self.sections[Section::States as usize]);
        self.sections[Section::Counts as usize][Section::States as usize] =
            batch.states.len() as u32;
        self.sample_count = batch.samples.len();
        let mask_quads = program.vocab_size.div_ceil(128);
        self.make_room_for_extras(batch, mask_quads)?;
        self.write_tokens(batch, kv);
        let spans = Spans::new(batch, kv, self.max_partials, self.slice_samples);
        let most_splits = spans.most_splits;
        for (section, spans) in [
            (Section::DecodeSpans, spans.decode),
            (Section::PrefillSpans, spans.prefill),
            (Section::SharedSpans, spans.shared),
        ] {
            for span in spans {
                self.push(section, span);
            }
        }
        self.write_samples(batch, mask_quads);
        let full_slices = batch.samples.len().saturating_sub(1) / self.slice_samples;
        let last_samples = batch.samples.len() - full_slices * self.slice_samples;
        let counts = &mut self.sections[Section::Counts as usize];
        counts.resize(SECTIONS + full_slices, self.slice_samples as u32);
        counts.push(last_samples as u32);
        for (section, words) in self.sections.iter().enumerate() {
            let quads = &mut self.host.values()[self.starts[section] as usize..];
            quads.as_flattened_mut()[..words.len()].copy_from_slice(words);
            self.lengths.values()[section] = words.len().div_ceil(4) as u32;
        }
        // Few sessions would leave most blocks of a padded grid with nothing to do.
        let [decode_spans, states] =
            [Section::DecodeSpans, Section::States].map(|section| match self.len(section) {
                few @ 0..=2 => few,
                many => padded_tokens(many),
            });
        let num_kv_splits = if most_splits <= 4 {
            most_splits
        } else {
            most_splits.next_power_of_two()
        };
        Ok(GraphKey {
            tokens: padded_tokens(self.len(Section::Tokens)),
            samples: padded_tokens(last_samples),
            full_slices,
            decode_spans,
            states,
            prefill_spans: self.len(Section::PrefillSpans),
            shared_spans: match self.len(Section::SharedSpans) {
                0 => 0,
                count => count.next_power_of_two().max(32),
            },
            num_kv_splits: num_kv_splits.min(MAX_PARTIALS / decode_spans.max(1)).max(1),
            has_late_masks: batch.has_late_masks(),
        })
    }

    /// The samples of the latest batch, which has ended.
    pub fn sampled(&mut self) -> impl Iterator<Item = Option<SampledToken>> {
        self.outcomes.values()[..self.sample_count]
            .iter()
            .map(|outcome| {
                (outcome.finite != 0).then(|| SampledToken {
                    chosen: outcome.chosen,
                    top: outcome.top[..outcome.top_count as usize].to_vec(),
                    logits_digest: outcome.digest,
                })
            })
    }

    fn write_tokens(&mut self, batch: &Batch<'_>, kv: &KvLayout) {
        for (index, token) in batch.tokens.iter().enumerate() {
            let position = token.position;
            let image_row = batch
                .image_row(token)
                .map_or(0, |row| self.append_extra(bytemuck::cast_slice(row)));
            self.push(
                Section::Tokens,
                Token {
                    id: token.id.unwrap_or(NONE),
                    slot: token.slot,
                    result_slot: token.result_slot,
                    block_offset: token.block_offset as u32,
                    state_row: token.state_row.unwrap_or(NONE),
                    position: position as u32,
                    sequence: token.sequence as u32,
                    padding: 0,
                    image_row,
                },
            );
            for group in 0..kv.windows.len() {
                let page = batch.page_table(index, group).page_of(position);
                self.push(
                    Section::Slots,
                    (page.0 as usize * PAGE_TOKENS + position % PAGE_TOKENS) as u32,
                );
            }
        }
    }

    /// Fills the room that [`write`](Self::write) has left. Only the sampling kernel reads it, and that has not been launched.
    pub fn write_late_masks(&mut self, masks: &[&[u32]]) {
        for (&start, mask) in self.late_masks.iter().zip(masks) {
            self.extras.values()[start..].as_flattened_mut()[..mask.len()].copy_from_slice(mask);
        }
    }

    fn make_room_for_extras(&mut self, batch: &Batch<'_>, mask_quads: usize) -> Result<(), Error> {
        let image_rows = batch
            .tokens
            .iter()
            .filter_map(|token| batch.image_row(token));
        let image_quads = image_rows.map(|row| size_of_val(row).div_ceil(size_of::<Quad>()));
        let quads = batch.samples.iter().map(|sample| {
            sample.adjustments.len() + sample.mask.as_ref().map_or(0, |_| mask_quads)
        });
        let needed: usize = quads.chain(image_quads).sum();
        if needed > self.extras.values().len() {
            let larger = Mapped::zeroed(needed.next_power_of_two())?;
            self.outgrown
                .push(std::mem::replace(&mut self.extras, larger));
        }
        self.extras_len = 0;
        Ok(())
    }

    fn append_extra(&mut self, bytes: &[u8]) -> Address {
        let start = self.extras_len;
        bytemuck::cast_slice_mut(&mut self.extras.values()[start..])[..bytes.len()]
            .copy_from_slice(bytes);
        self.extras_len += bytes.len().div_ceil(size_of::<Quad>());
        self.extras.address() + (start * size_of::<Quad>()) as u64
    }

    fn write_samples(&mut self, batch: &Batch<'_>, mask_quads: usize) {
        self.late_masks.clear();
        for sample in &batch.samples {
            let adjustments = self.append_extra(bytemuck::cast_slice(&sample.adjustments));
            let mask = match &sample.mask {
                Some(mask) => self.append_extra(bytemuck::cast_slice(mask)),
                None => 0,
            };
            if sample.has_late_mask() {
                self.late_masks.push(self.extras_len);
                self.extras_len += mask_quads;
            }
            let params = &sample.params;
            let request = SampleRequest {
                noise_key: sample.noise_key,
                adjustments,
                adjustment_count: sample.adjustments.len() as u32,
                token: sample.token as u32,
                top_k: params.top_k,
                top_logprobs: params.top_logprobs as u32,
                temperature: params.temperature,
                top_p: params.top_p,
                min_p: params.min_p,
                penalties: params.penalties,
                mask,
            };
            self.push(Section::Samples, request);
        }
    }
}
