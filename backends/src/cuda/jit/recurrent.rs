//! Chooses the builds of the kernels of recurrent layers. No choice by size changes a bit of output.

use super::compile::KernelSource;
use crate::Program;
use crate::cuda::driver::Chip;
use crate::model::{DeltaHeads, RING_ROWS};

/// The threads in a block of `delta_output`.
pub(in crate::cuda) const OUTPUT_THREADS: usize = 256;

const NARROW_COLUMNS: usize = 32;
const WIDE_COLUMNS: usize = 128;

/// The parameters of delta_net.cu.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(in crate::cuda) struct DeltaTile {
    key_dim: usize,
    value_dim: usize,
    slot_words: usize,
    /// The columns of a head's matrix that one block takes.
    pub columns: usize,
}

impl DeltaTile {
    /// Each block convolves its head's queries and keys, so blocks are narrow only while the chip has room for them all, or
    /// where a prompt's long chain of tokens decides the time.
    pub fn choose(
        chip: Chip,
        program: &Program,
        heads: DeltaHeads,
        sequences: usize,
        has_prompt: bool,
    ) -> Self {
        let narrow_blocks = sequences * heads.value_width() / NARROW_COLUMNS;
        let is_narrow = heads.value_dim != WIDE_COLUMNS
            || narrow_blocks <= chip.multiprocessors * if has_prompt { 2 } else { 1 };
        Self {
            key_dim: heads.key_dim,
            value_dim: heads.value_dim,
            slot_words: program.kv.slot_words(),
            columns: if is_narrow {
                NARROW_COLUMNS
            } else {
                WIDE_COLUMNS
            },
        }
    }

    pub fn threads(self) -> usize {
        match self.columns {
            NARROW_COLUMNS => 128,
            _ => 256,
        }
    }

    pub fn source(self) -> KernelSource {
        KernelSource {
            name: "delta_net",
            source: concat!(
                include_str!("../kernels/state.cuh"),
                "#line 1\n",
                include_str!("../kernels/delta_net.cu")
            ),
            defines: vec![
                ("SLOT_WORDS", self.slot_words),
                ("RING_ROWS", RING_ROWS),
                ("KEY_DIM", self.key_dim),
                ("VALUE_DIM", self.value_dim),
                ("COLUMNS", self.columns),
            ],
        }
    }
}

pub(super) fn token_shift_source(slot_words: usize) -> KernelSource {
    KernelSource {
        name: "token_shift",
        source: concat!(
            include_str!("../kernels/state.cuh"),
            "#line 1\n",
            include_str!("../kernels/token_shift.cu")
        ),
        defines: vec![("SLOT_WORDS", slot_words), ("RING_ROWS", RING_ROWS)],
    }
}
