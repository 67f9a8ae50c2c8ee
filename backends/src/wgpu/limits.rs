//! Cuts a model's matrices and its KV pool to fit an adapter's bindings.

use std::ops::Range;

use super::kernels::{PANEL_ROWS, Pool};
use crate::model::Matrix;
use crate::{Error, Program};

/// wgpu's default, which every adapter has.
const MAX_GRID: usize = 65_535;
/// The bindings of the linear that stores KV, besides the banks, and one that Metal takes.
const OTHER_BINDINGS: usize = 6;
const MAX_BANKS: usize = 8;

/// What one kernel can be given.
#[derive(Debug, Clone, Copy)]
pub(super) struct Limits {
    pub binding_bytes: usize,
    pub banks: usize,
}

impl Limits {
    pub fn of(limits: &wgpu::Limits) -> Self {
        // Drivers compute offsets in 32 bits, and some of them with a sign.
        let bytes = limits
            .max_storage_buffer_binding_size
            .min(limits.max_buffer_size)
            .min(i32::MAX as u64);
        let banks = limits.max_storage_buffers_per_shader_stage as usize - OTHER_BINDINGS;
        Self {
            binding_bytes: bytes as usize / 256 * 256,
            banks: banks.min(MAX_BANKS),
        }
    }

    /// How many `what` of `bytes` each fit one binding.
    pub fn fitting(self, bytes: usize, what: &str) -> Result<usize, Error> {
        match self.binding_bytes / bytes.max(1) {
            0 => Err(Error::Memory(format!(
                "{what} would take {} MiB but this adapter binds at most {} MiB; lower --prefill-chunk or \
                 --max-context, or use a smaller model",
                bytes.div_ceil(1 << 20),
                self.binding_bytes >> 20
            ))),
            count => Ok(count),
        }
    }

    /// The rows of each shard of a matrix, padding included.
    pub fn shards(self, matrix: &Matrix) -> Result<Vec<Range<usize>>, Error> {
        let panels = self.fitting(4 * PANEL_ROWS * matrix.row_words(), "32 rows of a matrix")?;
        // A workgroup takes at least half a panel.
        let step = panels.min(MAX_GRID / 2) * PANEL_ROWS;
        let rows = matrix.padded_rows();
        Ok((0..rows)
            .step_by(step)
            .map(|first| first..rows.min(first + step))
            .collect())
    }

    pub fn max_pages(self, program: &Program) -> Result<usize, Error> {
        Ok(self.fitting(2 * program.kv.slot_len, "one page")? * self.banks)
    }

    /// The fewest equal banks that hold `pages`.
    pub fn pool(self, program: &Program, pages: usize) -> Pool {
        let slot_len = program.kv.slot_len;
        let banks = pages.div_ceil(self.binding_bytes / (2 * slot_len));
        Pool {
            banks,
            bank_pages: pages.div_ceil(banks),
            slot_len,
        }
    }
}
