//! Turns a program into kernel launches on one stream. Nothing here waits for the device.

use std::cell::Cell;

use super::blas::{Operands, Product};
use super::driver::{Address, Chip, Stream};
use super::inputs::{Extent, SECTIONS, Section};
use super::kernels::{Kernels, SUMMARY_CHUNK};
use super::lane::Scratch;
use super::memory::Buffer;
use super::products::{Call, Products};
use super::rows::Normed;
use super::tiling::{AttentionTile, Phase, SPAN_TOKENS, SPLIT_KEYS};
use super::wire::{self, EpilogueKind, NONE};
use crate::model::{Attention, Epilogue, Linear, Op, Prologue, padded};
use crate::{Error, Program};

/// All that steps share.
pub(super) struct Loaded {
    pub program: Program,
    pub chip: Chip,
    pub kernels: Kernels,
    pub products: Products,
    pub matrices: Vec<Buffer>,
    pub vectors: Buffer,
    /// In bytes.
    pub vector_offsets: Vec<u64>,
    /// One for each rope.
    pub frequencies: Vec<Buffer>,
    pub kv_buffers: Vec<Buffer>,
    /// One token for each stream.
    pub last_sampled: Buffer,
}

/// One step's launches. Their safety rests on what [`Pass::new`] demands.
pub(super) struct Pass<'a> {
    pub loaded: &'a Loaded,
    pub scratch: &'a Scratch,
    pub stream: &'a Stream,
    pub extent: Extent,
    pub normed: Cell<Normed>,
}

impl<'a> Pass<'a> {
    /// # Safety
    /// `scratch` must be for `loaded`'s program. Whenever the launches run, its inputs must hold a
    /// step of this extent that fits the capacity, and both must stay allocated until they end.
    pub unsafe fn new(
        loaded: &'a Loaded,
        scratch: &'a Scratch,
        stream: &'a Stream,
        extent: Extent,
    ) -> Self {
        Self {
            loaded,
            scratch,
            stream,
            extent,
            normed: Cell::default(),
        }
    }

    pub fn launch(&self) -> Result<(), Error> {
        let inputs = &self.scratch.inputs;
        let host = inputs.host.address();
        let lengths = inputs.lengths.address();
        // SAFETY: these are the arguments of `stage`, and both buffers have the same sections.
        unsafe {
            self.loaded.kernels.stage.launch(
                self.stream,
                [4, SECTIONS, 1],
                &[&host, &inputs.device.address, &lengths, &inputs.starts],
            )
        }?;
        self.normed.take();
        let ops = &self.loaded.program.ops;
        // Experts run only when they are merged. The routing leaves the memory idle, and a dense
        // MLP that comes between can fetch its weights meanwhile, which experts cannot.
        let mut routed = None;
        for (index, op) in ops.iter().enumerate() {
            match op {
                Op::Embed { table, scale } => self.embed(*table, *scale)?,
                Op::Heads { layer } => self.heads(*layer)?,
                Op::Experts(experts) => {
                    self.route(experts)?;
                    routed = Some(experts);
                }
                Op::Merge(merge) => {
                    if let Some(experts) = routed.take() {
                        self.experts(experts)?;
                    }
                    self.merge(merge, &ops[index + 1..])?;
                }
                Op::Inject(inject) => self.inject(inject)?,
                Op::Softcap(cap) => self.softcap(*cap)?,
                Op::Linear(linear) => self.linear(linear)?,
                Op::Attention { layer } => {
                    self.attention(*layer, Phase::Prefill)?;
                    self.attention(*layer, Phase::Decode)?;
                }
            }
        }
        self.sample()
    }

    /// A section of the inputs, and where its count is.
    pub(super) fn section(&self, section: Section) -> (Address, Address) {
        (
            self.scratch.inputs.address(section),
            self.scratch.inputs.count(section),
        )
    }

    fn linear(&self, linear: &Linear) -> Result<(), Error> {
        let loaded = self.loaded;
        let scratch = self.scratch;
        let product = Product::of(
            &loaded.program,
            linear,
            self.extent.tokens,
            self.extent.draws,
        );
        if product.tokens == 0 {
            return Ok(());
        }
        let draws_only = matches!(linear.epilogue, Epilogue::Logits);
        let input = match linear.prologue {
            Prologue::Attended => scratch.attended.address,
            Prologue::Gated => scratch.gated.address,
            Prologue::Residual(norm) => self.normed(norm, draws_only)?,
        };
        if let Epilogue::Residual = linear.epilogue {
            self.normed.take();
        }
        let call = Call {
            product,
            operands: Operands {
                weight: loaded.matrices[linear.weight.0].address,
                input,
                out: scratch.products.address,
            },
            count: scratch.inputs.count(if draws_only {
                Section::Draws
            } else {
                Section::Tokens
            }),
            epilogue: self.epilogue(linear),
        };
        // SAFETY: see `new`.
        unsafe { loaded.products.launch(&loaded.kernels, self.stream, &call) }
    }

    fn epilogue(&self, linear: &Linear) -> wire::Epilogue {
        let scratch = self.scratch;
        let rows = self.loaded.program.matrices[linear.weight.0].rows();
        let plain = |kind, out: &Buffer, width| wire::Epilogue::new(kind, out.address, rows, width);
        match linear.epilogue {
            Epilogue::Residual => plain(EpilogueKind::Residual, &scratch.residual, rows),
            Epilogue::Gate(activation) => wire::Epilogue {
                activation: activation.coefficients(),
                ..plain(EpilogueKind::Gate, &scratch.gated, rows / 2)
            },
            Epilogue::Branch => plain(EpilogueKind::Wide, &scratch.branch, padded(rows)),
            Epilogue::Projected => plain(EpilogueKind::Wide, &scratch.projected, padded(rows)),
            Epilogue::Logits => plain(EpilogueKind::Wide, &scratch.logits, padded(rows)),
            Epilogue::Qkv { layer } => self.qkv_epilogue(layer),
        }
    }

    pub(super) fn qkv_epilogue(&self, layer: usize) -> wire::Epilogue {
        let program = &self.loaded.program;
        let scratch = self.scratch;
        let Attention { heads, rope, .. } = program.layers[layer];
        let site = program.kv.sites[layer];
        let features = heads.query_width() + 2 * heads.kv_width();
        wire::Epilogue {
            pages: self.loaded.kv_buffers[site.buffer].address,
            slots: scratch.inputs.address(Section::Slots) + 4 * site.group as u64,
            turns: scratch.turns[rope].address,
            kv_heads: heads.kv as u32,
            head_dim: heads.dim as u32,
            slot_len: program.kv.slot_len as u32,
            groups: program.kv.sights.len() as u32,
            slot_heads: site.slot_heads as u32,
            ..wire::Epilogue::new(
                EpilogueKind::Qkv,
                scratch.queries.address,
                features,
                heads.query_width(),
            )
        }
    }

    fn attention(&self, layer: usize, phase: Phase) -> Result<(), Error> {
        let program = &self.loaded.program;
        let scratch = self.scratch;
        let extent = self.extent;
        let (section, sharers, span_tokens, span_blocks) = match phase {
            Phase::Decode => (Section::DecodeSpans, extent.sharers, 1, extent.decode_spans),
            Phase::Prefill => (Section::PrefillSpans, 1, SPAN_TOKENS, extent.prefill_spans),
        };
        if span_blocks == 0 {
            return Ok(());
        }
        let attention = program.layers[layer];
        let site = program.kv.sites[layer];
        let heads = attention.heads;
        let (spans, span_count) = self.section(section);
        let arguments = wire::Attention {
            queries: scratch.queries.address,
            out: scratch.attended.address,
            pages: self.loaded.kv_buffers[site.buffer].address,
            spans,
            span_count,
            tables: scratch.inputs.address(Section::Tables),
            partials: scratch.partials.address,
            arrivals: scratch.arrivals.address,
            query_heads: heads.query as u32,
            kv_heads: heads.kv as u32,
            slot_len: program.kv.slot_len as u32,
            groups: program.kv.sights.len() as u32,
            group: site.group as u32,
            window: attention
                .sight
                .0
                .map_or(NONE, |window| window.recent as u32),
            sink: attention.sight.sink() as u32,
            slot_heads: site.slot_heads as u32,
            scale_log2: attention.scale * std::f32::consts::LOG2_E,
            padding: 0,
        };
        let tile = AttentionTile::choose(
            self.loaded.chip,
            &attention,
            program.kv.dtype,
            phase,
            span_blocks,
        );
        let query_blocks = (span_tokens * heads.group()).div_ceil(tile.queries());
        let most_splits = attention.sight.0.map_or(usize::MAX, |window| {
            window.recent.div_ceil(SPLIT_KEYS) + 1 + window.sink.min(1)
        });
        let grid = [
            sharers.min(most_splits),
            heads.kv * query_blocks,
            span_blocks,
        ];
        // SAFETY: this is the argument of `attention`; see `new`.
        unsafe { self.loaded.kernels.attention[&tile].launch(self.stream, grid, &[&arguments]) }
    }

    fn sample(&self) -> Result<(), Error> {
        let loaded = self.loaded;
        let scratch = self.scratch;
        let rows = self.extent.draws;
        if rows == 0 {
            return Ok(());
        }
        let vocab = loaded.program.vocab_size as u32;
        let stride = padded(loaded.program.vocab_size) as u32;
        let chunks = loaded.program.vocab_size.div_ceil(SUMMARY_CHUNK);
        let (draws, count) = self.section(Section::Draws);
        let tokens = scratch.inputs.address(Section::Tokens);
        let logits = scratch.logits.address;
        let summaries = scratch.summaries.address;
        let last_sampled = loaded.last_sampled.address;
        let outcomes = scratch.outcomes.address();
        // SAFETY: these are the arguments of `summarise` and `draw`; see `new`.
        unsafe {
            loaded.kernels.summarise.launch(
                self.stream,
                [chunks, rows, 1],
                &[&logits, &count, &summaries, &vocab, &stride],
            )?;
            loaded.kernels.draw.launch(
                self.stream,
                [rows, 1, 1],
                &[
                    &logits,
                    &summaries,
                    &draws,
                    &tokens,
                    &count,
                    &last_sampled,
                    &outcomes,
                    &vocab,
                    &stride,
                ],
            )
        }
    }
}
