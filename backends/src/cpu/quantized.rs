//! Matrix products over quantised weights, in integers.
//!
//! A panel has a record for each word of scales. It is a short row for each of the 32 features, as `[words, 32]`: codes, any high bits, and that word.
//! Each group of an input is rounded to 16-bit integers with a step of its own.
//!
//! Order of summation: within a group the sum is exact, and the groups are added in ascending order.

use super::linear::{Fetch, PANEL};
use super::simd::{Kernel, LANES, Simd, fold, max, prefetch};
use crate::model::{AffineQuant, Levels};

/// After a group's pairs of integers come its step and its sum.
pub(super) const EXTRA_WORDS: usize = 2;
const LARGEST: f32 = i16::MAX as f32;
/// Adding this leaves the nearest integer in the low bits of the mantissa.
const ROUNDER: f32 = 12_582_912.0;

/// Rearranges the 32 rows of one panel.
pub(super) fn pack_panel(quant: AffineQuant, cols: usize, rows: &[u32], panel: &mut [u32]) {
    let span = quant.scale_span();
    let low_words = span / quant.per_word();
    let high_words = quant.words(span) - low_words;
    for (feature, row) in rows.chunks(rows.len() / PANEL).enumerate() {
        let (codes, scales) = row.split_at(quant.words(cols));
        let (lows, highs) = codes.split_at(cols / quant.per_word());
        for (index, record) in panel
            .chunks_mut((quant.words(span) + 1) * PANEL)
            .enumerate()
        {
            let lows = &lows[index * low_words..][..low_words];
            let highs = &highs[index * high_words..][..high_words];
            for (line, word) in lows.iter().chain(highs).chain([&scales[index]]).enumerate() {
                record[line * PANEL + feature] = *word;
            }
        }
    }
}

pub(super) fn weight_at(quant: AffineQuant, panel: &[u32], feature: usize, col: usize) -> f32 {
    let span = quant.scale_span();
    let record = &panel[col / span * (quant.words(span) + 1) * PANEL + feature..];
    quant.weight_at(|line| record[line * PANEL], span, col % span)
}

/// Packs `values`, times `scale` and `gain`. A shift and a mask take one code from each half of a word, so the
/// values that meet those two are made a pair.
#[inline(always)]
pub(super) fn pack_input(
    quant: AffineQuant,
    values: &[f32],
    norm: Option<(f32, &[f32])>,
    words: &mut [u32],
) {
    match (quant.per_word(), quant.group_size) {
        (8, 64) => pack_groups::<4, 64>(values, norm, words),
        (8, 32) => pack_groups::<4, 32>(values, norm, words),
        (8, _) => pack_groups::<4, 16>(values, norm, words),
        (_, 64) => pack_groups::<2, 64>(values, norm, words),
        _ => pack_groups::<2, 32>(values, norm, words),
    }
}

#[inline(always)]
fn pack_groups<const HALF: usize, const GROUP: usize>(
    values: &[f32],
    norm: Option<(f32, &[f32])>,
    words: &mut [u32],
) {
    for (index, (values, words)) in values
        .as_chunks::<GROUP>()
        .0
        .iter()
        .zip(words.chunks_exact_mut(GROUP / 2 + EXTRA_WORDS))
        .enumerate()
    {
        let mut values = *values;
        let mut sizes = [0.0; GROUP];
        if let Some((scale, gain)) = norm {
            let gain = &gain.as_chunks::<GROUP>().0[index];
            (0..GROUP).for_each(|at| values[at] *= scale * gain[at]);
        }
        (0..GROUP).for_each(|at| sizes[at] = values[at].abs());
        let step = (max(&sizes) / LARGEST).max(f32::MIN_POSITIVE);
        let inverse = 1.0 / step;
        let mut integers = [0; GROUP];
        for at in 0..GROUP {
            let shifted = values[at] * inverse + ROUNDER;
            integers[at] = shifted.to_bits() & 0xffff;
            values[at] = shifted - ROUNDER;
        }
        for (pair, word) in words[..GROUP / 2].iter_mut().enumerate() {
            let first = pair / HALF * 2 * HALF + pair % HALF;
            *word = integers[first] | integers[first + HALF] << 16;
        }
        // The sum also carries a NaN on to the output.
        words[GROUP / 2] = step.to_bits();
        words[GROUP / 2 + 1] = (fold(&values, 0.0, |a, b| a + b) * step).to_bits();
    }
}

/// The sums of `V` vectors of a panel, from vector `first` on, for `T` tokens. As a kernel of its own, it is compiled once for all epilogues.
pub(super) struct Chains<'a, const T: usize, const V: usize> {
    pub quant: AffineQuant,
    pub panel: &'a [u32],
    pub inputs: &'a [u32],
    pub first: usize,
    pub fetch: Fetch,
    pub out: &'a mut [[[f32; LANES]; 2]; T],
}

impl<const T: usize, const V: usize> Kernel for Chains<'_, T, V> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        match (self.quant.levels, self.quant.bits) {
            (Levels::Nonlinear | Levels::Fp4, _) => chains::<S, T, V, NONLINEAR>(simd, self),
            (_, 4) => chains::<S, T, V, 4>(simd, self),
            (_, 5) => chains::<S, T, V, 5>(simd, self),
            (_, 6) => chains::<S, T, V, 6>(simd, self),
            _ => chains::<S, T, V, 8>(simd, self),
        }
    }
}

/// In place of a number of bits, this stands for nibbles that index a table of codes.
pub(super) const NONLINEAR: u32 = 0;

/// One word of codes for each lane, from which pairs of codes can be taken.
#[derive(Clone, Copy)]
pub(super) struct Codes<S: Simd> {
    /// The word itself, or if its nibbles had to be widened, the even ones as bytes.
    even: S::Ints,
    odd: S::Ints,
}

impl<S: Simd> Codes<S> {
    /// Reads the `word`th word of a record whose high bits start at `low_words`.
    #[inline(always)]
    pub fn load<const BITS: u32>(
        simd: S,
        table: [u8; 16],
        record: &[[[u32; LANES]; 2]],
        vector: usize,
        word: usize,
        low_words: usize,
    ) -> Self {
        const NIBBLES: u32 = 0x0f0f_0f0f;
        let low = &record[word][vector];
        if BITS == 4 || BITS == 8 {
            let even = simd.load_ints(low);
            return Self { even, odd: even };
        }
        let mut even = [0; LANES];
        let mut odd = [0; LANES];
        for lane in 0..LANES {
            even[lane] = low[lane] & NIBBLES;
            odd[lane] = low[lane] >> 4 & NIBBLES;
        }
        if BITS == NONLINEAR {
            even = simd.look_up(table, even);
            odd = simd.look_up(table, odd);
        } else {
            let before = word * (BITS % 4) as usize;
            let high = &record[low_words + before / 4][vector];
            let mask = 0x1010_1010 * ((1 << (BITS % 4)) - 1);
            for lane in 0..LANES {
                let own = high[lane] >> (before % 4);
                even[lane] |= own << 4 & mask;
                odd[lane] |= own & mask;
            }
        }
        Self {
            even: simd.load_ints(&even),
            odd: simd.load_ints(&odd),
        }
    }

    #[inline(always)]
    pub fn pair<const BITS: u32>(self, simd: S, index: u32) -> S::Ints {
        match BITS {
            4 => simd.field::<4>(self.even, index),
            8 => simd.field::<8>(self.even, index),
            _ if index.is_multiple_of(2) => simd.field::<8>(self.even, index / 2),
            _ => simd.field::<8>(self.odd, index / 2),
        }
    }
}

/// The scale and the bias of the `part`th group that these words of scales serve.
#[inline(always)]
pub(super) fn scale_and_bias<S: Simd>(
    simd: S,
    quant: AffineQuant,
    words: &[u32; LANES],
    part: usize,
) -> [S::Floats; 2] {
    let [low, high] = simd.widen_halves(words);
    if quant.levels == Levels::Asymmetric {
        return [low, high];
    }
    let scale = if part == 0 { low } else { high };
    [
        scale,
        simd.fma(
            simd.splat(0.0),
            scale,
            simd.splat(-(quant.zero_code() as f32)),
        ),
    ]
}

/// Adds one group's products to `sum`. `extras` are the words that follow the group's inputs.
#[inline(always)]
pub(super) fn add_group<S: Simd>(
    simd: S,
    sum: S::Floats,
    exact: S::Ints,
    [scale, bias]: [S::Floats; 2],
    extras: [u32; EXTRA_WORDS],
) -> S::Floats {
    let step = simd.splat(f32::from_bits(extras[0]));
    let input_sum = simd.splat(f32::from_bits(extras[1]));
    let product = simd.fma(simd.splat(0.0), simd.to_floats(exact), step);
    simd.fma(simd.fma(sum, product, scale), bias, input_sum)
}

#[inline(always)]
fn chains<S: Simd, const T: usize, const V: usize, const BITS: u32>(
    simd: S,
    work: Chains<'_, T, V>,
) {
    let Chains {
        quant,
        panel,
        inputs,
        first,
        fetch,
        out,
    } = work;
    let table = quant.levels.table().unwrap_or_default();
    let group = quant.group_size;
    let stride = inputs.len() / T;
    let fields = if BITS == 8 { 2 } else { 4 };
    let group_words = group / 2 + EXTRA_WORDS;
    let lines = panel.as_chunks::<LANES>().0.as_chunks::<2>().0;
    let words = group / 2 / fields;
    let record_groups = quant.scale_span() / group;
    let low_words = record_groups * words;
    let record_lines = quant.words(quant.scale_span()) + 1;
    assert!(lines.len() / record_lines * record_groups * group_words <= stride && first + V <= 2);
    // SAFETY: `token < T`, and the assertion keeps every group inside the token's stride.
    let input = |token: usize, at: usize| unsafe { *inputs.get_unchecked(token * stride + at) };
    let mut sums = [[simd.splat(0.0); V]; T];
    let mut ahead = fetch.from;
    let mut start = 0;
    for record in lines.chunks_exact(record_lines) {
        for _ in low_words..record_lines {
            for vector in 0..V {
                prefetch(ahead.wrapping_add(vector * LANES));
            }
            ahead = ahead.wrapping_add(fetch.pace);
        }
        for part in 0..record_groups {
            let mut exact = [[simd.load_ints(&[0; LANES]); V]; T];
            for word in 0..words {
                let mut codes = [Codes::load::<BITS>(
                    simd,
                    table,
                    record,
                    first,
                    part * words + word,
                    low_words,
                ); V];
                for (vector, codes) in codes.iter_mut().enumerate() {
                    prefetch(ahead.wrapping_add(vector * LANES));
                    *codes = Codes::load::<BITS>(
                        simd,
                        table,
                        record,
                        first + vector,
                        part * words + word,
                        low_words,
                    );
                }
                // Written out, as the compiler would leave a loop this long rolled and its sums in memory.
                macro_rules! add_fields {
                    ($($field:literal)+) => {$(
                        if $field < fields {
                            let mut pairs = exact[0];
                            for vector in 0..V {
                                pairs[vector] = codes[vector].pair::<BITS>(simd, $field);
                            }
                            for (token, exact) in exact.iter_mut().enumerate() {
                                let pair = input(token, start + word * fields + $field);
                                for vector in 0..V {
                                    exact[vector] = simd.dot_ints(exact[vector], pairs[vector], pair);
                                }
                            }
                        }
                    )+};
                }
                add_fields!(0 1 2 3);
                ahead = ahead.wrapping_add(fetch.pace);
            }
            for vector in 0..V {
                let scales =
                    scale_and_bias(simd, quant, &record[record_lines - 1][first + vector], part);
                for token in 0..T {
                    let extras = [
                        input(token, start + group / 2),
                        input(token, start + group / 2 + 1),
                    ];
                    sums[token][vector] = add_group(
                        simd,
                        sums[token][vector],
                        exact[token][vector],
                        scales,
                        extras,
                    );
                }
            }
            start += group_words;
        }
    }
    for (out, sums) in out.iter_mut().zip(sums) {
        for vector in 0..V {
            out[first + vector] = simd.to_array(sums[vector]);
        }
    }
}
