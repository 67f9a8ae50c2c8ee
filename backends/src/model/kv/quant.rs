//! The arithmetic of quantised KV, which every back end's kernels follow.
//!
//! A token's key or value is cut into groups, each with its own scale (`step`) and offset (`lowest`) in bf16. So
//! what is stored for a token depends on that token alone. Keys have a few large dimensions, which
//! would set the step for all the others. So keys and queries are first multiplied by a Hadamard matrix, which
//! leaves their dot products as they were.

use half::bf16;

use super::{KvDtype, PAGE_TOKENS};

/// The dimensions that one Hadamard transform mixes. Quantised heads are a multiple of this.
pub(crate) const HADAMARD_SIZE: usize = 64;

impl KvDtype {
    pub(crate) const fn bits(self) -> usize {
        match self {
            Self::Bf16 => 16,
            Self::Int8 => 8,
            Self::Int4 => 4,
        }
    }

    /// The values that share a scale.
    pub(crate) const fn group(self) -> usize {
        if self.bits() == 4 { 32 } else { 64 }
    }

    /// A block is one head's keys, or its values, in one page. It begins with this many bytes of codes.
    pub(crate) const fn code_bytes(self, head_dim: usize) -> usize {
        PAGE_TOKENS * head_dim * self.bits() / 8
    }

    /// The bytes of a whole block. The scales follow the codes, as `[groups, 16 positions]` of words.
    pub(crate) const fn block_bytes(self, head_dim: usize) -> usize {
        let groups = if self.bits() == 16 {
            0
        } else {
            head_dim / self.group()
        };
        self.code_bytes(head_dim) + groups * PAGE_TOKENS * size_of::<Scale>()
    }
}

/// A code stands for `code * step + lowest`.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub(crate) struct Scale {
    pub step: bf16,
    pub lowest: bf16,
}

impl Scale {
    /// The scale of one group, and its codes.
    pub fn quantize(dtype: KvDtype, group: &[f32]) -> (Self, impl Iterator<Item = u8>) {
        let top = ((1 << dtype.bits()) - 1) as f32;
        let lowest = bf16::from_f32(group.iter().copied().fold(f32::INFINITY, f32::min));
        let highest = group.iter().copied().fold(f32::NEG_INFINITY, f32::max);
        let step = bf16::from_f32(((highest - lowest.to_f32()) / top).max(1e-30));
        let code = move |value: &f32| {
            ((value - lowest.to_f32()) / step.to_f32() + 0.5).clamp(0.0, top) as u8
        };
        (Self { step, lowest }, group.iter().map(code))
    }
}

/// Multiplies each run of 64 values by the orthonormal Hadamard matrix.
pub(crate) fn hadamard(head: &mut [f32]) {
    for run in head.as_chunks_mut::<HADAMARD_SIZE>().0 {
        for distance in [1, 2, 4, 8, 16, 32] {
            for index in (0..HADAMARD_SIZE).filter(|index| index & distance == 0) {
                let first = run[index];
                let second = run[index + distance];
                run[index] = first + second;
                run[index + distance] = first - second;
            }
        }
        run.iter_mut().for_each(|value| *value *= 0.125);
    }
}
