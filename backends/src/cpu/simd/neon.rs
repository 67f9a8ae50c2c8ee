//! NEON. The type is made only by its `detect`, which is what makes it sound.

use std::arch::aarch64::*;

use bytemuck::must_cast;
use half::bf16;

use super::{LANES, Simd};

#[derive(Debug, Clone, Copy)]
pub(crate) struct Neon(());

impl Neon {
    pub(super) fn detect() -> Option<Self> {
        std::arch::is_aarch64_feature_detected!("neon").then_some(Self(()))
    }
}

impl Simd for Neon {
    type Floats = [float32x4_t; 4];
    const ROOMY: bool = false;
    pairs_as_floats!();
    ints_as_arrays!();

    #[inline(always)]
    fn look_up(self, table: [u8; 16], words: [u32; LANES]) -> [u32; LANES] {
        let indices: [uint8x16_t; 4] = must_cast(words);
        // SAFETY: `self` proves NEON.
        must_cast(indices.map(|bytes| unsafe { vqtbl1q_u8(must_cast(table), bytes) }))
    }

    #[inline(always)]
    fn splat(self, value: f32) -> Self::Floats {
        // SAFETY: `self` proves NEON.
        [unsafe { vdupq_n_f32(value) }; 4]
    }

    #[inline(always)]
    fn to_array(self, floats: Self::Floats) -> [f32; LANES] {
        must_cast(floats)
    }

    #[inline(always)]
    fn widen(self, values: &[bf16; LANES]) -> Self::Floats {
        let quarters: [uint16x4_t; 4] = must_cast(*values);
        // SAFETY: `self` proves NEON.
        must_cast(quarters.map(|quarter| unsafe { vshll_n_u16::<16>(quarter) }))
    }

    #[inline(always)]
    fn fma(self, sum: Self::Floats, a: Self::Floats, b: Self::Floats) -> Self::Floats {
        // SAFETY: `self` proves NEON.
        [0, 1, 2, 3].map(|i| unsafe { vfmaq_f32(sum[i], a[i], b[i]) })
    }

    #[inline(always)]
    fn load_pairs(self, values: &[bf16; 2 * LANES]) -> Self::Pairs {
        let words: [uint32x4_t; 4] = must_cast(*values);
        // SAFETY: `self` proves NEON.
        must_cast(unsafe {
            let upper = vdupq_n_u32(!0xffff);
            [
                words.map(|word| vshlq_n_u32::<16>(word)),
                words.map(|word| vandq_u32(word, upper)),
            ]
        })
    }
}
