//! Sixteen-wide vectors on each instruction set, chosen at run time.
//!
//! Kernels are written once against [`Simd`]. They only ever work lane by lane, so a value's
//! order of summation is set by the kernel and not by the vector width.

use half::bf16;

/// The lanes of every vector.
pub(super) const LANES: usize = 16;

/// What [`Simd::widen_fp8`] divides by.
pub(super) const FP8_SHRINK: f32 = 256.0;

/// Vector operations. Holding a value proves that the CPU has the instructions.
pub(super) trait Simd: Copy {
    /// Sixteen f32.
    type Floats: bytemuck::Pod;
    /// Sixteen pairs of bf16, ready for [`Self::dot`].
    type Pairs: Copy;
    /// Sixteen 32-bit integers, or sixteen pairs of 16-bit ones.
    type Ints: Copy;
    /// Whether there are registers for 16 accumulators.
    const ROOMY: bool;
    /// The words that [`Self::pack_pair`] writes.
    const PAIR_WORDS: usize = 2;

    fn splat(self, value: f32) -> Self::Floats;
    fn to_array(self, floats: Self::Floats) -> [f32; LANES];
    fn widen(self, values: &[bf16; LANES]) -> Self::Floats;
    /// `sum + a * b`.
    fn fma(self, sum: Self::Floats, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    fn load_pairs(self, values: &[bf16; 2 * LANES]) -> Self::Pairs;
    /// Repeats a pair that [`Self::pack_pair`] wrote.
    fn splat_pair(self, words: &[u32]) -> Self::Pairs;
    /// Adds the products of the pairs' second values, then of their first.
    fn dot(self, sum: Self::Floats, a: Self::Pairs, b: Self::Pairs) -> Self::Floats;
    fn load_ints(self, words: &[u32; LANES]) -> Self::Ints;
    /// The `index`th run of `BITS` bits in each half of each word.
    fn field<const BITS: u32>(self, words: Self::Ints, index: u32) -> Self::Ints;
    /// Adds the products of each pair with `pair`.
    fn dot_ints(self, sum: Self::Ints, pairs: Self::Ints, pair: u32) -> Self::Ints;
    fn to_floats(self, ints: Self::Ints) -> Self::Floats;
    /// The f16 values in the low and in the high halves.
    fn widen_halves(self, words: &[u32; LANES]) -> [Self::Floats; 2];

    #[inline(always)]
    fn load_floats(self, values: &[f32; LANES]) -> Self::Floats {
        bytemuck::cast(*values)
    }

    /// Replaces each byte, which is below 16, by the entry of `table` with that index.
    #[inline(always)]
    fn look_up(self, table: [u8; 16], words: [u32; LANES]) -> [u32; LANES] {
        let bytes: [u8; 4 * LANES] = bytemuck::must_cast(words);
        bytemuck::must_cast(bytes.map(|index| table[usize::from(index & 15)]))
    }

    /// E4M3 values divided by [`FP8_SHRINK`], which is what their bits mean as an f16.
    #[inline(always)]
    fn widen_fp8(self, codes: &[u8; LANES]) -> Self::Floats {
        // Moved into an f32 instead, they are smaller by another 2^112.
        let moved = |code: u32| f32::from_bits((code & 0x80) << 24 | (code & 0x7f) << 20);
        self.load_floats(&codes.map(|code| moved(code.into()) * f32::from_bits((127 + 112) << 23)))
    }

    /// Rounds two values to bf16, in the form that is quickest to repeat.
    #[inline(always)]
    fn pack_pair(pair: [f32; 2], words: &mut [u32]) {
        let first = round_to_bf16(pair[0]);
        let second = round_to_bf16(pair[1]);
        if Self::PAIR_WORDS == 1 {
            words[0] = first >> 16 | second;
        } else {
            words[0] = first;
            words[1] = second;
        }
    }
}

/// The bits of the nearest bf16, as an f32. It has no branch, so that loops over it vectorise.
#[inline(always)]
pub(super) fn round_to_bf16(value: f32) -> u32 {
    let bits = value.to_bits();
    let rounded = bits.wrapping_add(0x7fff + (bits >> 16 & 1)) & 0xffff_0000;
    if value.is_nan() { 0x7fc0_0000 } else { rounded }
}

/// `Simd::splat_pair` and `Simd::dot` for instruction sets with no bf16 arithmetic.
macro_rules! pairs_as_floats {
    () => {
        type Pairs = [Self::Floats; 2];

        #[inline(always)]
        fn splat_pair(self, words: &[u32]) -> Self::Pairs {
            let first = f32::from_bits(words[0]);
            let second = f32::from_bits(words[1]);
            [self.splat(first), self.splat(second)]
        }

        #[inline(always)]
        fn dot(self, sum: Self::Floats, a: Self::Pairs, b: Self::Pairs) -> Self::Floats {
            self.fma(self.fma(sum, a[1], b[1]), a[0], b[0])
        }
    };
}

/// The integer operations as plain loops, which the compiler vectorises.
macro_rules! ints_as_arrays {
    () => {
        type Ints = [u32; LANES];

        #[inline(always)]
        fn load_ints(self, words: &[u32; LANES]) -> Self::Ints {
            *words
        }

        #[inline(always)]
        fn field<const BITS: u32>(self, words: Self::Ints, index: u32) -> Self::Ints {
            words.map(|word| word >> (index * BITS) & (((1 << BITS) - 1) * 0x0001_0001))
        }

        #[inline(always)]
        fn dot_ints(self, sum: Self::Ints, pairs: Self::Ints, pair: u32) -> Self::Ints {
            let [low, high] =
                [pair as i16, (pair >> 16) as i16].map(|half| i32::from(half).cast_unsigned());
            std::array::from_fn(|lane| {
                sum[lane]
                    .wrapping_add((pairs[lane] & 0xffff).wrapping_mul(low))
                    .wrapping_add((pairs[lane] >> 16).wrapping_mul(high))
            })
        }

        #[inline(always)]
        fn to_floats(self, ints: Self::Ints) -> Self::Floats {
            bytemuck::must_cast(ints.map(|int| int.cast_signed() as f32))
        }

        #[inline(always)]
        fn widen_halves(self, words: &[u32; LANES]) -> [Self::Floats; 2] {
            // Moved into an f32, a finite f16 is too small by 2^112. The largest exponent stays the largest.
            let widen = |half: u32| {
                let exponent = if half & 0x7c00 == 0x7c00 {
                    0x7f80_0000
                } else {
                    0
                };
                f32::from_bits((half & 0x8000) << 16 | (half & 0x7fff) << 13 | exponent)
                    * f32::from_bits((127 + 112) << 23)
            };
            bytemuck::must_cast([words.map(widen), words.map(|word| widen(word >> 16))])
        }
    };
}

#[cfg(target_arch = "aarch64")]
mod neon;
#[cfg(target_arch = "x86_64")]
mod x86;

/// Code to compile once for each instruction set.
pub(super) trait Kernel {
    type Output;

    /// Mark this and all that it calls `#[inline(always)]`, or it is compiled for the baseline.
    fn run<S: Simd>(self, simd: S) -> Self::Output;
}

/// An instruction set that this CPU has.
#[derive(Debug, Clone, Copy)]
pub(crate) enum Isa {
    #[cfg(target_arch = "x86_64")]
    Avx512Bf16(x86::Avx512Bf16),
    #[cfg(target_arch = "x86_64")]
    Avx512(x86::Avx512),
    #[cfg(target_arch = "x86_64")]
    Avx2(x86::Avx2),
    #[cfg(target_arch = "aarch64")]
    Neon(neon::Neon),
    Portable,
}

impl Isa {
    /// All that this CPU has, the fastest first.
    pub fn available() -> Vec<Self> {
        let all = [
            #[cfg(target_arch = "x86_64")]
            x86::Avx512Bf16::detect().map(Self::Avx512Bf16),
            #[cfg(target_arch = "x86_64")]
            x86::Avx512::detect().map(Self::Avx512),
            #[cfg(target_arch = "x86_64")]
            x86::Avx2::detect().map(Self::Avx2),
            #[cfg(target_arch = "aarch64")]
            neon::Neon::detect().map(Self::Neon),
            Some(Self::Portable),
        ];
        all.into_iter().flatten().collect()
    }

    pub fn name(self) -> &'static str {
        match self {
            #[cfg(target_arch = "x86_64")]
            Self::Avx512Bf16(_) => "AVX-512 BF16",
            #[cfg(target_arch = "x86_64")]
            Self::Avx512(_) => "AVX-512",
            #[cfg(target_arch = "x86_64")]
            Self::Avx2(_) => "AVX2",
            #[cfg(target_arch = "aarch64")]
            Self::Neon(_) => "NEON",
            Self::Portable => "portable",
        }
    }

    /// See [`crate::Capacity::doubling_tokens`].
    pub(super) fn doubling_tokens(self) -> usize {
        match self {
            #[cfg(target_arch = "x86_64")]
            Self::Avx512Bf16(_) => 10,
            _ => 4,
        }
    }

    pub(super) fn run<K: Kernel>(self, kernel: K) -> K::Output {
        match self {
            #[cfg(target_arch = "x86_64")]
            Self::Avx512Bf16(simd) => simd.run(kernel),
            #[cfg(target_arch = "x86_64")]
            Self::Avx512(simd) => simd.run(kernel),
            #[cfg(target_arch = "x86_64")]
            Self::Avx2(simd) => simd.run(kernel),
            #[cfg(target_arch = "aarch64")]
            Self::Neon(simd) => kernel.run(simd),
            Self::Portable => kernel.run(Portable),
        }
    }
}

/// Asks for the cache line at `address`, which need not be valid.
#[inline(always)]
pub(super) fn prefetch<T>(address: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults, and SSE is part of x86-64.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        _mm_prefetch::<_MM_HINT_T0>(address.cast());
    }
    let _ = address;
}

/// `e^x` to about 2e-7, flushing to zero below `e^-87`. Unlike libm's, it vectorises.
#[inline(always)]
pub(super) fn exp(x: f32) -> f32 {
    // Adding this leaves the nearest integer in the low bits of the mantissa.
    const SHIFT: f32 = 12_582_912.0;
    // ln 2, split so that the first part times any exponent is exact.
    const LN_2: [f32; 2] = [355.0 / 512.0, -2.121_944_4e-4];
    let bounded = x.clamp(-87.0, 88.0);
    let shifted = bounded * std::f32::consts::LOG2_E + SHIFT;
    let exponent = shifted - SHIFT;
    let r = bounded - exponent * LN_2[0] - exponent * LN_2[1];
    let tail = 1.0 / 24.0 + r * (1.0 / 120.0 + r * (1.0 / 720.0));
    let series = 1.0 + r * (1.0 + r * (0.5 + r * (1.0 / 6.0 + r * tail)));
    let scale = f32::from_bits(shifted.to_bits().wrapping_add(127) << 23);
    if x < -87.0 { 0.0 } else { series * scale }
}

/// The activation with these [coefficients](crate::model::Activation::coefficients).
#[inline(always)]
pub(super) fn activate([a, b]: [f32; 2], x: f32) -> f32 {
    x / (1.0 + exp(-x * (a + b * x * x)))
}

#[inline(always)]
pub(super) fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + exp(-x))
}

/// Folds `values` in sixteen interleaved runs, then folds the runs in order.
#[inline(always)]
pub(super) fn fold(values: &[f32], start: f32, combine: impl Fn(f32, f32) -> f32) -> f32 {
    let (whole, rest) = values.as_chunks::<LANES>();
    let mut runs = [start; LANES];
    for chunk in whole {
        for lane in 0..LANES {
            runs[lane] = combine(runs[lane], chunk[lane]);
        }
    }
    runs.iter()
        .chain(rest)
        .fold(start, |all, &v| combine(all, v))
}

/// The largest of `values`, passing over NaN.
#[inline(always)]
pub(super) fn max(values: &[f32]) -> f32 {
    fold(values, f32::NEG_INFINITY, |a, b| if b > a { b } else { a })
}

#[derive(Clone, Copy)]
struct Portable;

impl Simd for Portable {
    type Floats = [f32; LANES];
    const ROOMY: bool = false;
    pairs_as_floats!();
    ints_as_arrays!();

    #[inline(always)]
    fn splat(self, value: f32) -> Self::Floats {
        [value; LANES]
    }

    #[inline(always)]
    fn to_array(self, floats: Self::Floats) -> [f32; LANES] {
        floats
    }

    #[inline(always)]
    fn widen(self, values: &[bf16; LANES]) -> Self::Floats {
        values.map(f32::from)
    }

    #[inline(always)]
    fn fma(self, sum: Self::Floats, a: Self::Floats, b: Self::Floats) -> Self::Floats {
        std::array::from_fn(|lane| sum[lane] + a[lane] * b[lane])
    }

    #[inline(always)]
    fn load_pairs(self, values: &[bf16; 2 * LANES]) -> Self::Pairs {
        [0, 1].map(|half| std::array::from_fn(|lane| values[2 * lane + half].into()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn exp_follows_libm() {
        for step in -8700..8800 {
            let x = step as f32 / 100.0;
            assert!(
                (f64::from(exp(x)) / f64::from(x).exp() - 1.0).abs() < 4e-7,
                "{x}"
            );
        }
        assert_eq!((exp(0.0), exp(f32::NEG_INFINITY)), (1.0, 0.0));
        assert!(exp(f32::NAN).is_nan());
    }
}
