//! AVX-512 and AVX2. Each type is made only by its `detect`, which is what makes it sound.

use std::arch::x86_64::*;

use bytemuck::{must_cast, pod_read_unaligned};
use half::bf16;

use super::{Kernel, LANES, Simd};

macro_rules! instruction_set {
    ($name:ident: $($feature:tt),+) => {
        #[derive(Debug, Clone, Copy)]
        pub(crate) struct $name(());

        impl $name {
            pub(super) fn detect() -> Option<Self> {
                ($(is_x86_feature_detected!($feature))&&+).then_some(Self(()))
            }

            pub(super) fn run<K: Kernel>(self, kernel: K) -> K::Output {
                #[target_feature($(enable = $feature),+)]
                fn enabled<K: Kernel>(simd: $name, kernel: K) -> K::Output {
                    kernel.run(simd)
                }
                // SAFETY: `self` exists, so `detect` found these features.
                unsafe { enabled(self, kernel) }
            }
        }
    };
}

instruction_set!(Avx512Bf16: "avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512bf16", "avx512vnni");
instruction_set!(Avx512: "avx512f", "avx512bw", "avx512dq", "avx512vl");
instruction_set!(Avx2: "avx2", "fma", "f16c");

#[inline(always)]
fn load<V: bytemuck::Pod>(values: &[bf16]) -> V {
    pod_read_unaligned(bytemuck::cast_slice(values))
}

/// Moves E4M3 codes into the bits of f16 values. Extending the sign sets one bit too many, which the mask clears.
///
/// # Safety
/// The CPU must have AVX2.
#[inline(always)]
unsafe fn fp8_as_halves(codes: &[u8; LANES]) -> __m256i {
    // SAFETY: the caller vouches for AVX2.
    unsafe {
        let moved = _mm256_slli_epi16::<7>(_mm256_cvtepi8_epi16(must_cast(*codes)));
        _mm256_and_si256(moved, _mm256_set1_epi16(!0x4000))
    }
}

/// [`Simd::look_up`] in AVX2, which every instruction set here has.
macro_rules! look_up_by_shuffle {
    () => {
        #[inline(always)]
        fn look_up(self, table: [u8; 16], words: [u32; LANES]) -> [u32; LANES] {
            let table = must_cast([table; 2]);
            let [low, high]: [__m256i; 2] = must_cast(words);
            // SAFETY: `self` proves AVX2.
            must_cast(unsafe {
                [
                    _mm256_shuffle_epi8(table, low),
                    _mm256_shuffle_epi8(table, high),
                ]
            })
        }
    };
}

/// The operations on codes that both kinds of AVX-512 share.
macro_rules! avx512_ints {
    () => {
        type Ints = __m512i;
        look_up_by_shuffle!();

        #[inline(always)]
        fn load_ints(self, words: &[u32; LANES]) -> __m512i {
            must_cast(*words)
        }

        #[inline(always)]
        fn field<const BITS: u32>(self, words: __m512i, index: u32) -> __m512i {
            // SAFETY: `self` proves AVX-512.
            unsafe {
                _mm512_and_si512(
                    _mm512_srl_epi16(words, _mm_cvtsi32_si128((index * BITS) as i32)),
                    _mm512_set1_epi16((1 << BITS) - 1),
                )
            }
        }

        #[inline(always)]
        fn widen_fp8(self, codes: &[u8; LANES]) -> __m512 {
            // SAFETY: `self` proves AVX-512, which includes AVX2.
            unsafe { _mm512_cvtph_ps(fp8_as_halves(codes)) }
        }

        #[inline(always)]
        fn to_floats(self, ints: __m512i) -> __m512 {
            // SAFETY: `self` proves AVX-512.
            unsafe { _mm512_cvtepi32_ps(ints) }
        }

        #[inline(always)]
        fn widen_halves(self, words: &[u32; LANES]) -> [__m512; 2] {
            let words = must_cast(*words);
            // SAFETY: `self` proves AVX-512.
            unsafe {
                [
                    _mm512_cvtph_ps(_mm512_cvtepi32_epi16(words)),
                    _mm512_cvtph_ps(_mm512_cvtepi32_epi16(_mm512_srli_epi32::<16>(words))),
                ]
            }
        }
    };
}

impl Simd for Avx512 {
    type Floats = __m512;
    const ROOMY: bool = true;
    pairs_as_floats!();
    avx512_ints!();

    #[inline(always)]
    fn dot_ints(self, sum: __m512i, pairs: __m512i, pair: u32) -> __m512i {
        // SAFETY: `self` proves AVX-512.
        unsafe {
            _mm512_add_epi32(
                sum,
                _mm512_madd_epi16(pairs, _mm512_set1_epi32(pair as i32)),
            )
        }
    }

    #[inline(always)]
    fn splat(self, value: f32) -> __m512 {
        // SAFETY: `self` proves AVX-512.
        unsafe { _mm512_set1_ps(value) }
    }

    #[inline(always)]
    fn to_array(self, floats: __m512) -> [f32; LANES] {
        must_cast(floats)
    }

    #[inline(always)]
    fn widen(self, values: &[bf16; LANES]) -> __m512 {
        // SAFETY: `self` proves AVX-512.
        must_cast(unsafe { _mm512_slli_epi32::<16>(_mm512_cvtepu16_epi32(load(values))) })
    }

    #[inline(always)]
    fn fma(self, sum: __m512, a: __m512, b: __m512) -> __m512 {
        // SAFETY: `self` proves AVX-512.
        unsafe { _mm512_fmadd_ps(a, b, sum) }
    }

    #[inline(always)]
    fn load_pairs(self, values: &[bf16; 2 * LANES]) -> Self::Pairs {
        let words = load(values);
        // SAFETY: `self` proves AVX-512.
        must_cast(unsafe {
            let upper = _mm512_set1_epi32(!0xffff);
            [
                _mm512_slli_epi32::<16>(words),
                _mm512_and_si512(words, upper),
            ]
        })
    }
}

impl Simd for Avx512Bf16 {
    type Floats = __m512;
    type Pairs = __m512i;
    const ROOMY: bool = true;
    const PAIR_WORDS: usize = 1;
    avx512_ints!();

    #[inline(always)]
    fn dot_ints(self, sum: __m512i, pairs: __m512i, pair: u32) -> __m512i {
        // No sum saturates. The compiler would split the plain form into two instructions.
        // SAFETY: `self` proves AVX-512 VNNI.
        unsafe { _mm512_dpwssds_epi32(sum, pairs, _mm512_set1_epi32(pair as i32)) }
    }

    #[inline(always)]
    fn splat(self, value: f32) -> __m512 {
        Avx512(()).splat(value)
    }

    #[inline(always)]
    fn to_array(self, floats: __m512) -> [f32; LANES] {
        must_cast(floats)
    }

    #[inline(always)]
    fn widen(self, values: &[bf16; LANES]) -> __m512 {
        Avx512(()).widen(values)
    }

    #[inline(always)]
    fn fma(self, sum: __m512, a: __m512, b: __m512) -> __m512 {
        Avx512(()).fma(sum, a, b)
    }

    #[inline(always)]
    fn load_pairs(self, values: &[bf16; 2 * LANES]) -> __m512i {
        load(values)
    }

    #[inline(always)]
    fn splat_pair(self, words: &[u32]) -> __m512i {
        // SAFETY: `self` proves AVX-512.
        unsafe { _mm512_set1_epi32(words[0] as i32) }
    }

    #[inline(always)]
    fn dot(self, sum: __m512, a: __m512i, b: __m512i) -> __m512 {
        // SAFETY: `self` proves AVX-512 BF16, and both types are 64 plain bytes.
        unsafe {
            let [a, b] = std::mem::transmute::<[__m512i; 2], [__m512bh; 2]>([a, b]);
            _mm512_dpbf16_ps(sum, a, b)
        }
    }
}

impl Simd for Avx2 {
    type Floats = [__m256; 2];
    type Ints = [__m256i; 2];
    const ROOMY: bool = false;
    look_up_by_shuffle!();
    pairs_as_floats!();

    #[inline(always)]
    fn load_ints(self, words: &[u32; LANES]) -> Self::Ints {
        must_cast(*words)
    }

    #[inline(always)]
    fn field<const BITS: u32>(self, [low, high]: Self::Ints, index: u32) -> Self::Ints {
        // SAFETY: `self` proves AVX2.
        unsafe {
            let shift = _mm_cvtsi32_si128((index * BITS) as i32);
            let mask = _mm256_set1_epi16((1 << BITS) - 1);
            [
                _mm256_and_si256(_mm256_srl_epi16(low, shift), mask),
                _mm256_and_si256(_mm256_srl_epi16(high, shift), mask),
            ]
        }
    }

    #[inline(always)]
    fn dot_ints(self, sum: Self::Ints, pairs: Self::Ints, pair: u32) -> Self::Ints {
        // SAFETY: `self` proves AVX2.
        unsafe {
            let pair = _mm256_set1_epi32(pair as i32);
            [
                _mm256_add_epi32(sum[0], _mm256_madd_epi16(pairs[0], pair)),
                _mm256_add_epi32(sum[1], _mm256_madd_epi16(pairs[1], pair)),
            ]
        }
    }

    #[inline(always)]
    fn widen_fp8(self, codes: &[u8; LANES]) -> Self::Floats {
        // SAFETY: `self` proves AVX2 and F16C.
        unsafe {
            let [low, high]: [__m128i; 2] = must_cast(fp8_as_halves(codes));
            [_mm256_cvtph_ps(low), _mm256_cvtph_ps(high)]
        }
    }

    #[inline(always)]
    fn to_floats(self, [low, high]: Self::Ints) -> Self::Floats {
        // SAFETY: `self` proves AVX2.
        unsafe { [_mm256_cvtepi32_ps(low), _mm256_cvtepi32_ps(high)] }
    }

    #[inline(always)]
    fn widen_halves(self, words: &[u32; LANES]) -> [Self::Floats; 2] {
        let halves: [__m128i; 4] = must_cast([
            words.map(|word| word as u16),
            words.map(|word| (word >> 16) as u16),
        ]);
        // SAFETY: `self` proves F16C.
        unsafe {
            [
                [_mm256_cvtph_ps(halves[0]), _mm256_cvtph_ps(halves[1])],
                [_mm256_cvtph_ps(halves[2]), _mm256_cvtph_ps(halves[3])],
            ]
        }
    }

    #[inline(always)]
    fn splat(self, value: f32) -> Self::Floats {
        // SAFETY: `self` proves AVX2.
        [unsafe { _mm256_set1_ps(value) }; 2]
    }

    #[inline(always)]
    fn to_array(self, floats: Self::Floats) -> [f32; LANES] {
        must_cast(floats)
    }

    #[inline(always)]
    fn widen(self, values: &[bf16; LANES]) -> Self::Floats {
        let [low, high]: [__m128i; 2] = load(values);
        // SAFETY: `self` proves AVX2.
        must_cast(unsafe {
            [
                _mm256_slli_epi32::<16>(_mm256_cvtepu16_epi32(low)),
                _mm256_slli_epi32::<16>(_mm256_cvtepu16_epi32(high)),
            ]
        })
    }

    #[inline(always)]
    fn fma(self, sum: Self::Floats, a: Self::Floats, b: Self::Floats) -> Self::Floats {
        // SAFETY: `self` proves FMA.
        unsafe {
            [
                _mm256_fmadd_ps(a[0], b[0], sum[0]),
                _mm256_fmadd_ps(a[1], b[1], sum[1]),
            ]
        }
    }

    #[inline(always)]
    fn load_pairs(self, values: &[bf16; 2 * LANES]) -> Self::Pairs {
        let [low, high]: [__m256i; 2] = load(values);
        // SAFETY: `self` proves AVX2.
        must_cast(unsafe {
            let upper = _mm256_set1_epi32(!0xffff);
            [
                [_mm256_slli_epi32::<16>(low), _mm256_slli_epi32::<16>(high)],
                [_mm256_and_si256(low, upper), _mm256_and_si256(high, upper)],
            ]
        })
    }
}
