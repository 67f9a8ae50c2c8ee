//! Launches linears over quantised weights, and what puts their inputs in FP8 where tensor cores multiply that.

use super::Pass;
use crate::Error;
use crate::cuda::abi;
use crate::cuda::driver::{TensorMap, line_map};
use crate::cuda::gemm::quantized::{LINE_BYTES, Records};
use crate::cuda::jit::{LinearTile, QuantizedTile, Specialization};
use crate::model::{MatrixId, ValueId};
use crate::plan::{FusedOp, Layout};

/// The rows that a linear multiplies.
pub(super) enum GemmRows {
    /// All of the step's.
    Dense,
    /// Those that the routing gave to each expert, in up to so many tiles.
    Routed(abi::ExpertRows, usize),
}

impl Pass<'_> {
    /// Whether `op` is a linear that reads `value` in FP8.
    pub(super) fn reads_in_fp8(&self, op: &FusedOp, value: ValueId) -> bool {
        let FusedOp::Linear(linear) = op else {
            return false;
        };
        let format = self.loaded.program.matrices[linear.weight.0].format;
        linear.input.value == value && Records::new(self.loaded.chip, format).is_native_fp8
    }

    /// Where to write `value` in FP8. The linears that follow will find it there.
    pub(super) fn claim_fp8_rows(&self, value: ValueId) -> abi::Fp8Rows {
        self.value_in_fp8.set(Some(value));
        abi::Fp8Rows {
            codes: self.scratch.fp8_codes.address,
            scales: self.scratch.fp8_scales.address,
        }
    }

    fn convert_to_fp8(&self, value: ValueId) -> Result<(), Error> {
        if self.value_in_fp8.get() == Some(value) {
            return Ok(());
        }
        let rows_per_token = match self.loaded.plan.value(value).layout {
            Layout::ExpertSlots(routing) => routing.top_k,
            _ => 1,
        };
        // SAFETY: these are the arguments of `to_fp8`; see `new`.
        unsafe {
            self.loaded.kernels.to_fp8.launch(
                self.stream,
                [self.padded_rows(value) * rows_per_token, 1, 1],
                &[
                    &self.address(value),
                    &self.row_count(value),
                    &(rows_per_token as u32),
                    &(self.stride(value) as u32),
                    &self.claim_fp8_rows(value),
                ],
            )
        }
    }

    pub(super) fn quantized_gemm(
        &self,
        tile: QuantizedTile,
        weight: MatrixId,
        input: ValueId,
        rows: GemmRows,
        epilogue: abi::Epilogue,
    ) -> Result<(), Error> {
        let loaded = self.loaded;
        let mut cols = self.stride(input);
        let mut buffer = &self.scratch.buffers[loaded.plan.value(input).buffer.0];
        if tile.records.is_native_fp8 {
            self.convert_to_fp8(input)?;
            buffer = &self.scratch.fp8_codes;
            cols = cols.next_multiple_of(LINE_BYTES);
        }
        let mut input_map = TensorMap::default();
        if !tile.gathered {
            // Rows past the step's are never used. The map has all that the buffer holds, as TMA is slow to make up absent ones.
            let lines = cols / tile.records.line_cols();
            input_map = line_map(
                buffer.address,
                [lines, buffer.bytes / (lines * LINE_BYTES)],
                [tile.lines, tile.tokens()],
            )?;
        }
        let (experts, tiles_down) = match rows {
            GemmRows::Dense => (
                abi::ExpertRows::default(),
                self.padded_rows(input).div_ceil(tile.tokens()),
            ),
            GemmRows::Routed(experts, most_tiles) => (experts, most_tiles),
        };
        let arguments = abi::QuantizedLinear {
            weight: loaded.matrices[weight.0].address,
            input: buffer.address,
            input_scales: self.scratch.fp8_scales.address,
            count: self.row_count(input),
            experts,
            cols: cols as u32,
            padding: 0,
        };
        let tiles = tiles_down * (epilogue.features as usize).div_ceil(tile.features());
        let grid = [
            tiles.min(loaded.chip.multiprocessors * tile.resident_blocks),
            1,
            1,
        ];
        let kernel = loaded
            .kernels
            .get(Specialization::Linear(LinearTile::Quantized(tile)));
        // SAFETY: these are the arguments of quantized.cu's `linear`; see `new`.
        unsafe { kernel.launch(self.stream, grid, &[&input_map, &arguments, &epilogue]) }
    }
}
