//! Turns a program into kernel launches on one stream. Nothing here waits for the device.

use super::blas::{Operands, Product};
use super::driver::{Address, Chip, Stream};
use super::inputs::{Extent, SECTIONS, Section};
use super::kernels::{Kernels, SUMMARY_CHUNK};
use super::lane::Scratch;
use super::memory::Buffer;
use super::products::{Call, Products};
use super::tiling::{AttentionTile, Phase, SPAN_TOKENS};
use super::wire::{self, EpilogueKind, NONE};
use crate::model::{Epilogue, Linear, MatrixId, Op, Prologue};
use crate::{Error, Program};

/// All that steps share.
pub(super) struct Loaded {
    pub program: Program,
    pub chip: Chip,
    pub kernels: Kernels,
    pub products: Products,
    pub matrices: Vec<Buffer>,
    pub gains: Buffer,
    /// One for each rope.
    pub frequencies: Vec<Buffer>,
    pub kv_buffers: Vec<Buffer>,
    /// One token for each stream.
    pub last_sampled: Buffer,
}

/// One step's launches. Their safety rests on what [`Pass::new`] demands.
pub(super) struct Pass<'a> {
    loaded: &'a Loaded,
    scratch: &'a Scratch,
    stream: &'a Stream,
    extent: Extent,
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
        }
    }

    pub fn launch(&self) -> Result<(), Error> {
        let inputs = &self.scratch.inputs;
        let (host, lengths) = (inputs.host.address(), inputs.lengths.address());
        // SAFETY: these are the arguments of `stage`, and both buffers have the same sections.
        unsafe {
            self.loaded.kernels.stage.launch(
                self.stream,
                [4, SECTIONS, 1],
                &[&host, &inputs.device.address, &lengths, &inputs.starts],
            )
        }?;
        for op in &self.loaded.program.ops {
            match op {
                Op::Embed(table) => self.embed(*table)?,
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
    fn section(&self, section: Section) -> (Address, Address) {
        (
            self.scratch.inputs.address(section),
            self.scratch.inputs.count(section),
        )
    }

    fn embed(&self, table: MatrixId) -> Result<(), Error> {
        let (loaded, grid) = (self.loaded, [self.extent.tokens, 1, 1]);
        let (tokens, count) = self.section(Section::Tokens);
        let (table, cols) = (
            loaded.matrices[table.0].address,
            loaded.program.hidden_size as u32,
        );
        let (last_sampled, residual) = (loaded.last_sampled.address, self.scratch.residual.address);
        // SAFETY: these are the arguments of `embed`; see `new`.
        unsafe {
            loaded.kernels.embed.launch(
                self.stream,
                grid,
                &[&table, &tokens, &count, &last_sampled, &residual, &cols],
            )
        }?;
        for (frequencies, turns) in loaded.frequencies.iter().zip(&self.scratch.turns) {
            let mut kernel = loaded.kernels.rope_turns;
            kernel.threads = frequencies.bytes / size_of::<f32>();
            // SAFETY: these are the arguments of `rope_turns`; see `new`.
            unsafe {
                kernel.launch(
                    self.stream,
                    grid,
                    &[&frequencies.address, &tokens, &count, &turns.address],
                )
            }?;
        }
        Ok(())
    }

    fn linear(&self, linear: &Linear) -> Result<(), Error> {
        let (loaded, scratch) = (self.loaded, self.scratch);
        let product = Product::of(
            &loaded.program,
            linear,
            self.extent.tokens,
            self.extent.draws,
        );
        if product.tokens == 0 {
            return Ok(());
        }
        let (draws, count) = match linear.epilogue {
            Epilogue::Logits => self.section(Section::Draws),
            _ => (0, scratch.inputs.count(Section::Tokens)),
        };
        let input = match linear.prologue {
            Prologue::Attended => scratch.attended.address,
            Prologue::Gated => scratch.gated.address,
            Prologue::Normed(norm) => {
                let gain =
                    loaded.gains.address + (norm.gain * product.cols * size_of::<f32>()) as u64;
                let (residual, normed, cols) = (
                    scratch.residual.address,
                    scratch.normed.address,
                    product.cols as u32,
                );
                // SAFETY: these are the arguments of `rms_norm`; see `new`.
                unsafe {
                    loaded.kernels.rms_norm.launch(
                        self.stream,
                        [product.tokens, 1, 1],
                        &[&residual, &gain, &draws, &count, &normed, &cols, &norm.eps],
                    )
                }?;
                normed
            }
        };
        let weight = loaded.matrices[linear.weight.0].address;
        let operands = Operands {
            weight,
            input,
            out: scratch.products.address,
        };
        let call = Call {
            product,
            operands,
            count,
            epilogue: self.epilogue(linear),
        };
        // SAFETY: see `new`.
        unsafe { loaded.products.launch(&loaded.kernels, self.stream, &call) }
    }

    fn epilogue(&self, linear: &Linear) -> wire::Epilogue {
        let (program, scratch) = (&self.loaded.program, self.scratch);
        let rows = program.matrices[linear.weight.0].rows();
        let plain = |kind, out: &Buffer, width| wire::Epilogue::new(kind, out.address, rows, width);
        match linear.epilogue {
            Epilogue::Residual => plain(EpilogueKind::Residual, &scratch.residual, rows),
            Epilogue::SiluGate => plain(EpilogueKind::SiluGate, &scratch.gated, rows / 2),
            Epilogue::Logits => plain(
                EpilogueKind::Logits,
                &scratch.logits,
                program.padded_vocab(),
            ),
            Epilogue::Qkv { layer } => {
                let (attention, site) = (program.layers[layer], program.kv.sites[layer]);
                wire::Epilogue {
                    pages: self.loaded.kv_buffers[site.buffer].address,
                    slots: scratch.inputs.address(Section::Slots) + 4 * site.group as u64,
                    turns: scratch.turns[attention.rope].address,
                    kv_heads: attention.heads.kv as u32,
                    head_dim: attention.heads.dim as u32,
                    slot_len: program.kv.slot_len as u32,
                    groups: program.kv.windows.len() as u32,
                    ..plain(
                        EpilogueKind::Qkv,
                        &scratch.queries,
                        attention.heads.query_width(),
                    )
                }
            }
        }
    }

    fn attention(&self, layer: usize, phase: Phase) -> Result<(), Error> {
        let (program, scratch, extent) = (&self.loaded.program, self.scratch, self.extent);
        let (section, sharers, span_tokens, span_blocks) = match phase {
            Phase::Decode => (Section::DecodeSpans, extent.sharers, 1, extent.decode_spans),
            Phase::Prefill => (Section::PrefillSpans, 1, SPAN_TOKENS, extent.prefill_spans),
        };
        if span_blocks == 0 {
            return Ok(());
        }
        let (attention, site) = (program.layers[layer], program.kv.sites[layer]);
        let (heads, (spans, span_count)) = (attention.heads, self.section(section));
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
            groups: program.kv.windows.len() as u32,
            group: site.group as u32,
            window: attention.window.map_or(NONE, |window| window as u32),
            scale_log2: attention.scale * std::f32::consts::LOG2_E,
            padding: 0,
        };
        let tile = AttentionTile::choose(self.loaded.chip, heads.dim, phase);
        let query_blocks = (span_tokens * heads.group()).div_ceil(tile.queries());
        let grid = [sharers, heads.kv * query_blocks, span_blocks];
        // SAFETY: this is the argument of `attention`; see `new`.
        unsafe { self.loaded.kernels.attention[&tile].launch(self.stream, grid, &[&arguments]) }
    }

    fn sample(&self) -> Result<(), Error> {
        let (loaded, scratch, rows) = (self.loaded, self.scratch, self.extent.draws);
        if rows == 0 {
            return Ok(());
        }
        let (vocab, stride) = (
            loaded.program.vocab_size as u32,
            loaded.program.padded_vocab() as u32,
        );
        let chunks = loaded.program.vocab_size.div_ceil(SUMMARY_CHUNK);
        let ((draws, count), tokens) = (
            self.section(Section::Draws),
            scratch.inputs.address(Section::Tokens),
        );
        let (logits, summaries) = (scratch.logits.address, scratch.summaries.address);
        let (last_sampled, outcomes) = (loaded.last_sampled.address, scratch.outcomes.address());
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
