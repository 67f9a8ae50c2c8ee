//! Turns a plan into kernel launches on one stream. Nothing here waits for the device.

mod attention;
mod drafter;
mod elementwise;
mod experts;
mod quantized;
mod recurrent;

use std::cell::Cell;

use super::TARGET;
use super::abi;
use super::driver::{Address, Buffer, Chip, Stream};
use super::gemm::{Call, GemmShape, Gemms, Operands};
use super::inputs::{GraphKey, Inputs, SECTIONS, Section};
use super::jit::{Kernels, LinearTile, Phase, SUMMARY_CHUNK};
use super::padding::padded_tokens;
use super::workspace::Scratch;
use crate::model::{Rows, ValueId, VectorId};
use crate::plan::{Epilogue, FusedOp, Linear, PassKind, Plan};
use crate::{Error, Program};
use quantized::GemmRows;

/// What all steps share.
pub(super) struct LoadedModel {
    pub program: Program,
    pub plan: Plan,
    pub chip: Chip,
    pub kernels: Kernels,
    pub gemms: Gemms,
    pub matrices: Vec<Buffer>,
    pub vectors: Buffer,
    /// Where each vector begins in `vectors`, in bytes.
    pub vector_offsets: Vec<u64>,
    /// The frequencies of each RoPE.
    pub frequencies: Vec<Buffer>,
    pub kv_buffers: Vec<Buffer>,
    /// One token for each stream, and those of drafts.
    pub last_sampled: Buffer,
    /// Each stream's ring of states for a drafter.
    pub states: Buffer,
}

/// The launches of one pass of a step. Their safety rests on what [`Pass::new`] demands.
pub(super) struct Pass<'a> {
    loaded: &'a LoadedModel,
    scratch: &'a Scratch,
    kind: PassKind,
    inputs: &'a Inputs,
    stream: &'a Stream,
    sizes: GraphKey,
    /// The slice of samples that the launches are for.
    slice: Cell<usize>,
    /// The value that the workspace's FP8 rows hold after the launches so far.
    value_in_fp8: Cell<Option<ValueId>>,
}

impl<'a> Pass<'a> {
    /// # Safety
    /// `scratch` must be for `loaded`'s plan. Whenever the launches run, its inputs must hold a
    /// validated step of these sizes, and both must stay allocated until the launches end.
    /// `draft_pass` says which of the drafter's passes it is, if it is not the model's.
    pub unsafe fn new(
        loaded: &'a LoadedModel,
        scratch: &'a Scratch,
        stream: &'a Stream,
        draft_pass: Option<usize>,
        sizes: GraphKey,
    ) -> Self {
        Self {
            kind: draft_pass.map_or(PassKind::Model, |_| PassKind::Drafter),
            inputs: draft_pass.map_or(&scratch.inputs, |index| &scratch.draft_inputs[index]),
            loaded,
            scratch,
            stream,
            sizes,
            slice: Cell::new(0),
            value_in_fp8: Cell::new(None),
        }
    }

    pub fn launch(&self) -> Result<(), Error> {
        // The page tables are among the inputs of the model's pass.
        if self.kind == PassKind::Drafter {
            self.stage_inputs(&self.scratch.inputs)?;
        }
        self.stage_inputs(self.inputs)?;
        let ops = self.loaded.plan.ops_of(self.kind);
        let selects =
            |op: &FusedOp| matches!(op, FusedOp::Normalize { input, .. } if input.select_sampled);
        let head = ops.iter().position(selects).unwrap_or(ops.len());
        // A program's first operation has no operands, so it is an embedding. That kernel waits for the staged inputs.
        self.launch_ops(&ops[..1])?;
        self.rope_cos_sin()?;
        self.launch_ops(&ops[1..head])?;
        for slice in 0..=self.sizes.full_slices {
            self.slice.set(slice);
            self.value_in_fp8.set(None);
            self.launch_ops(&ops[head..])?;
            self.summarize()?;
            if !self.sizes.has_late_masks {
                self.sample()?;
            }
        }
        match &self.loaded.program.drafter {
            Some(drafter) if self.kind == PassKind::Drafter && drafter.candidates() > 0 => {
                self.pick_drafts(drafter)
            }
            _ => Ok(()),
        }
    }

    fn launch_ops(&self, mut ops: &[FusedOp]) -> Result<(), Error> {
        while let Some(op) = ops.first() {
            // Some kernels also do the operations after their own.
            let mut launched = 1;
            match *op {
                FusedOp::Tap { op, output } => launched = self.tap(op, output, &ops[1..])?,
                FusedOp::Embedding {
                    table,
                    scale,
                    output,
                } => self.embedding(table, scale, output)?,
                FusedOp::Normalize { input, output } => {
                    self.normalize(input, output, ops.get(1), None)?
                }
                FusedOp::Linear(ref linear) => self.linear(linear)?,
                FusedOp::QkNormRope { .. } => launched = self.qk_norm_rope(ops)?,
                FusedOp::Attention {
                    queries,
                    layer,
                    output,
                } => {
                    for phase in [Phase::SharedPrefix, Phase::Prefill, Phase::Decode] {
                        self.attention(queries, layer, output, phase)?;
                    }
                }
                FusedOp::Route {
                    scores,
                    moe,
                    routes,
                } => self.route(scores, moe, routes)?,
                FusedOp::DeltaNet {
                    op,
                    unnormed,
                    output,
                } => self.delta_net(op, unnormed, output)?,
                FusedOp::TokenShift {
                    input,
                    layer,
                    output,
                } => self.token_shift(input, layer, output)?,
                FusedOp::SigmoidGate { op, output } => self.sigmoid_gate(op, output)?,
                FusedOp::Experts(ref experts) => self.experts(experts)?,
                FusedOp::AddNorm(ref add) => self.add_norm(add)?,
                FusedOp::PerLayerEmbedding { ref op, output } => {
                    self.per_layer_embedding(op, output)?
                }
                FusedOp::Softcap { cap, output, .. } => self.softcap(cap, output)?,
                FusedOp::BlockConv(convolution) => self.block_conv(convolution)?,
                FusedOp::SaveState { input, .. } => self.copy_state(input, true)?,
                FusedOp::LoadState { output } => self.copy_state(output, false)?,
            }
            ops = &ops[launched..];
        }
        Ok(())
    }

    fn stage_inputs(&self, inputs: &Inputs) -> Result<(), Error> {
        let host = inputs.host.address();
        let lengths = inputs.lengths.address();
        // SAFETY: these are the arguments of `stage`, and both buffers have the same sections.
        unsafe {
            self.loaded.kernels.stage.launch(
                self.stream,
                [4, SECTIONS, 1],
                &[&host, &inputs.device.address, &lengths, &inputs.starts],
            )
        }
    }

    fn address(&self, value: ValueId) -> Address {
        self.scratch.buffers[self.loaded.plan.value(value).buffer.0].address
    }

    fn stride(&self, value: ValueId) -> usize {
        self.loaded.plan.value(value).stride
    }

    fn padded_samples(&self) -> usize {
        match self.slice.get() < self.sizes.full_slices {
            true => padded_tokens(self.inputs.slice_samples),
            false => self.sizes.samples,
        }
    }

    /// The requests of the present slice.
    fn samples_address(&self) -> Address {
        self.inputs.slice_address(self.slice.get())
    }

    /// The rows that a value has in this step, padded.
    fn padded_rows(&self, value: ValueId) -> usize {
        match self.loaded.plan.value(value).rows {
            Rows::Tokens => self.sizes.tokens,
            Rows::Sampled => self.padded_samples(),
        }
    }

    /// Where kernels find how many of those rows are live.
    fn row_count(&self, value: ValueId) -> Address {
        let inputs = self.inputs;
        match self.loaded.plan.value(value).rows {
            Rows::Tokens => inputs.count(Section::Tokens),
            Rows::Sampled => inputs.slice_count(self.slice.get()),
        }
    }

    /// The address of a vector, or null.
    fn vector(&self, vector: Option<VectorId>) -> Address {
        vector.map_or(0, |vector| {
            self.loaded.vectors.address + self.loaded.vector_offsets[vector.0]
        })
    }

    fn linear(&self, linear: &Linear) -> Result<(), Error> {
        for (section, first_row) in linear.sections(&self.loaded.program) {
            self.linear_section(&section, first_row)?;
        }
        Ok(())
    }

    /// Only a linear that stores its outputs, in f32, has a section that starts past the first row.
    fn linear_section(&self, linear: &Linear, first_row: usize) -> Result<(), Error> {
        let loaded = self.loaded;
        let shape = GemmShape::of(&loaded.program, linear, self.padded_rows(linear.output));
        if shape.tokens == 0 {
            return Ok(());
        }
        let features = loaded.program.matrices[linear.weight.0].rows();
        let plain = abi::Epilogue::new(
            shape.epilogue,
            self.address(linear.output) + (first_row * size_of::<f32>()) as u64,
            features,
            self.stride(linear.output),
        );
        let epilogue = match linear.epilogue {
            Epilogue::Store { softcap: None } | Epilogue::AddResidual { .. } => plain,
            Epilogue::Store { softcap: Some(_) } => return Err(TARGET.decline(linear)),
            Epilogue::Gate(activation) => abi::Epilogue {
                activation: activation.coefficients(),
                ..plain
            },
            Epilogue::Qkv { layer } => self.qkv_epilogue(layer, linear.output),
        };
        if let LinearTile::Quantized(tile) = LinearTile::choose(loaded.chip, shape) {
            return self.quantized_gemm(
                tile,
                linear.weight,
                linear.input.value,
                GemmRows::Dense,
                epilogue,
            );
        }
        let call = Call {
            shape,
            operands: Operands {
                weight: loaded.matrices[linear.weight.0].address,
                input: self.address(linear.input.value),
                out: self.scratch.gemm_output.address,
            },
            count: self.row_count(linear.output),
            epilogue,
        };
        // SAFETY: see `new`.
        unsafe { loaded.gemms.launch(&loaded.kernels, self.stream, &call) }
    }

    /// The pass's logits, and how many each row has.
    fn logits(&self) -> (ValueId, usize) {
        let logits = self.loaded.plan.logits_of(self.kind);
        (logits, self.loaded.program.shapes()[logits.0].width)
    }

    fn summarize(&self) -> Result<(), Error> {
        let loaded = self.loaded;
        let rows = self.padded_samples();
        if rows == 0 {
            return Ok(());
        }
        let (logits, vocab_size) = self.logits();
        // SAFETY: these are the arguments of `summarize`; see `new`.
        unsafe {
            loaded.kernels.summarize.launch(
                self.stream,
                [vocab_size.div_ceil(SUMMARY_CHUNK), rows, 1],
                &[
                    &self.address(logits),
                    &self.row_count(logits),
                    &self.scratch.summaries.address,
                    &(vocab_size as u32),
                    &(self.stride(logits) as u32),
                ],
            )
        }
    }

    /// [`launch`](Self::launch) ends with this, unless the step has late masks.
    pub fn sample(&self) -> Result<(), Error> {
        let loaded = self.loaded;
        let scratch = self.scratch;
        let rows = self.padded_samples();
        if rows == 0 {
            return Ok(());
        }
        let (logits, vocab_size) = self.logits();
        let first_sample = self.slice.get() * self.inputs.slice_samples;
        // SAFETY: these are the arguments of `sample_token`; see `new`.
        unsafe {
            loaded.kernels.sample_token.launch(
                self.stream,
                [rows, 1, 1],
                &[
                    &self.address(logits),
                    &scratch.summaries.address,
                    &self.samples_address(),
                    &self.inputs.address(Section::Tokens),
                    &self.row_count(logits),
                    &loaded.last_sampled.address,
                    &(self.inputs.outcomes.address()
                        + (first_sample * size_of::<abi::Outcome>()) as u64),
                    &(vocab_size as u32),
                    &(self.stride(logits) as u32),
                ],
            )
        }
    }
}
