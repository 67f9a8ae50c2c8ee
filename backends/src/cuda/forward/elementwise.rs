//! Launches the operations that work on each token's row alone.

use super::Pass;
use crate::Error;
use crate::cuda::TARGET;
use crate::cuda::abi::{self, MAX_NORMED_OUTPUTS};
use crate::cuda::inputs::Section;
use crate::cuda::jit::{BLOCK, Specialization};
use crate::model::{
    MatrixId, Norm, PerLayerEmbedding, ScalePrecision, SigmoidGate, Tap, ValueId, WeightFormat,
};
use crate::plan::{AddNorm, FusedOp, LinearInput};

impl Pass<'_> {
    fn table(&self, id: MatrixId) -> abi::Table {
        let matrix = &self.loaded.program.matrices[id.0];
        let quant = match matrix.format {
            WeightFormat::Bf16 => None,
            WeightFormat::Affine(quant) => Some(quant),
            WeightFormat::Fp8(_) => unreachable!("no table is held in FP8"),
        };
        abi::Table {
            words: self.loaded.matrices[id.0].address,
            cols: matrix.cols as u32,
            bits: matrix.format.bits() as u8,
            group: quant.map_or(0, |quant| quant.scale_span() as u8),
            levels: quant.map_or(0, |quant| quant.levels as u8),
            has_f16_scales: quant
                .is_some_and(|quant| quant.scales == ScalePrecision::F16)
                .into(),
        }
    }

    pub(super) fn embedding(
        &self,
        table: MatrixId,
        scale: f32,
        output: ValueId,
    ) -> Result<(), Error> {
        let tokens = self.inputs.address(Section::Tokens);
        let last_sampled = self.loaded.last_sampled.address;
        // SAFETY: these are the arguments of `embed`; see `new`.
        unsafe {
            self.loaded.kernels.embed.launch(
                self.stream,
                [self.sizes.tokens, 1, 1],
                &[
                    &self.table(table),
                    &tokens,
                    &self.row_count(output),
                    &last_sampled,
                    &self.address(output),
                    &scale,
                ],
            )
        }
    }

    /// Writes `input` in bf16. A norm also writes it in FP8 if the `next` operation reads it so, and fills a `tap` of its input.
    pub(super) fn normalize(
        &self,
        input: LinearInput,
        output: ValueId,
        next: Option<&FusedOp>,
        tap: Option<(Tap, ValueId)>,
    ) -> Result<(), Error> {
        let grid = [self.padded_rows(output), 1, 1];
        if grid[0] == 0 {
            return Ok(());
        }
        let kernels = &self.loaded.kernels;
        let values = self.address(input.value);
        let count = self.row_count(output);
        let out = self.address(output);
        let cols = self.stride(output) as u32;
        let samples = match input.select_sampled {
            true => self.samples_address(),
            false => 0,
        };
        let fp8 = match input.norm.is_some() && next.is_some_and(|op| self.reads_in_fp8(op, output))
        {
            true => self.claim_fp8_rows(output),
            false => abi::Fp8Rows::default(),
        };
        let (tap_address, tap_cols) =
            tap.map_or((0, 0), |(op, joined)| self.tap_columns(op, joined));
        // SAFETY: these are the arguments of `rms_norm` and `to_bf16`; see `new`.
        unsafe {
            match input.norm {
                Some(Norm { gain, eps }) => kernels.rms_norm.launch(
                    self.stream,
                    grid,
                    &[
                        &values,
                        &self.vector(Some(gain)),
                        &samples,
                        &count,
                        &out,
                        &cols,
                        &eps,
                        &fp8,
                        &tap_address,
                        &tap_cols,
                    ],
                ),
                None if input.select_sampled => Err(TARGET.decline(&input)),
                None => kernels.to_bf16.launch(
                    self.stream,
                    grid,
                    &[&values, &count, &out, &cols, &cols],
                ),
            }
        }
    }

    pub(super) fn add_norm(&self, add: &AddNorm) -> Result<(), Error> {
        let loaded = self.loaded;
        let norm = |norm: Option<Norm>| abi::Norm {
            gain: self.vector(norm.map(|norm| norm.gain)),
            eps: norm.map_or(0.0, |norm| norm.eps),
            padding: 0,
        };
        let mut arguments = abi::AddNorm {
            residual: self.address(add.output),
            dense: add.dense.map_or(0, |dense| self.address(dense)),
            bias: self.vector(add.bias),
            routed: add
                .routed
                .map_or(0, |routed| self.address(routed.expert_outputs)),
            weights: add
                .routed
                .map_or(0, |routed| self.routes(routed.routes).weights.address),
            scale: self.vector(add.scale),
            count: self.row_count(add.output),
            dense_norm: norm(add.term_norms.map(|[dense, _]| dense)),
            routed_norm: norm(add.term_norms.map(|[_, routed]| routed)),
            sum_norm: norm(add.norm),
            next: [norm(None); MAX_NORMED_OUTPUTS],
            normed: [0; MAX_NORMED_OUTPUTS],
        };
        for (index, &(next, output)) in add.normed_outputs.iter().enumerate() {
            arguments.next[index] = norm(Some(next));
            arguments.normed[index] = self.address(output);
        }
        let kernel =
            loaded
                .kernels
                .get(Specialization::add_norm(&loaded.program, &loaded.plan, add));
        // SAFETY: this is the argument of `add_norm`; see `new`.
        unsafe { kernel.launch(self.stream, [self.sizes.tokens, 1, 1], &[&arguments]) }
    }

    pub(super) fn per_layer_embedding(
        &self,
        op: &PerLayerEmbedding,
        output: ValueId,
    ) -> Result<(), Error> {
        let arguments = abi::PerLayerEmbedding {
            table: self.table(op.table),
            projected: self.address(op.projected) + 4 * op.first_column as u64,
            gates: self.address(op.gate),
            gain: self.vector(Some(op.norm.gain)),
            out: self.address(output),
            width: op.width as u32,
            first: op.first_column as u32,
            eps: op.norm.eps,
            scale: op.scale,
            activation: op.activation.coefficients(),
        };
        let tokens = self.inputs.address(Section::Tokens);
        // SAFETY: these are the arguments of `per_layer_embedding`; see `new`.
        unsafe {
            self.loaded.kernels.per_layer_embedding.launch(
                self.stream,
                [self.sizes.tokens, 1, 1],
                &[
                    &arguments,
                    &tokens,
                    &self.row_count(output),
                    &self.loaded.last_sampled.address,
                ],
            )
        }
    }

    pub(super) fn sigmoid_gate(&self, op: SigmoidGate, output: ValueId) -> Result<(), Error> {
        let width = self.stride(output);
        // SAFETY: these are the arguments of `sigmoid_gate`; see `new`.
        unsafe {
            self.loaded.kernels.sigmoid_gate.launch(
                self.stream,
                [self.sizes.tokens, width.div_ceil(2 * BLOCK), 1],
                &[
                    &self.address(output),
                    &(self.address(op.gates) + (size_of::<f32>() * op.first_column) as u64),
                    &self.row_count(output),
                    &(width as u32),
                    &(self.stride(op.gates) as u32),
                    &u32::from(op.is_per_column),
                ],
            )
        }
    }

    pub(super) fn softcap(&self, cap: f32, output: ValueId) -> Result<(), Error> {
        let rows = self.padded_rows(output);
        if rows == 0 {
            return Ok(());
        }
        let stride = self.stride(output);
        // SAFETY: these are the arguments of `softcap`; see `new`.
        unsafe {
            self.loaded.kernels.softcap.launch(
                self.stream,
                [stride.div_ceil(4 * BLOCK), rows, 1],
                &[
                    &self.address(output),
                    &self.row_count(output),
                    &(stride as u32),
                    &cap,
                ],
            )
        }
    }
}
