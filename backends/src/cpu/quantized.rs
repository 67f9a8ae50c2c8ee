//! Matrix products over quantised weights, in integers.
//!
//! A panel has a record for each group of columns: its words of codes as `[words, 32]`, and then the 32 features' scales.
//! Each group of an input is rounded to 16-bit integers with a step of its own.
//!
//! Order of summation: within a group the sum is exact, and the groups are added in ascending order.

use super::linear::{Fetch, PANEL};
use super::simd::{Kernel, LANES, Simd, fold, max, prefetch};
use crate::model::AffineQuant;

/// After a group's pairs of integers come its step and its sum.
const EXTRA_WORDS: usize = 2;
const LARGEST: f32 = i16::MAX as f32;
/// Adding this leaves the nearest integer in the low bits of the mantissa.
const ROUNDER: f32 = 12_582_912.0;

/// Rearranges the 32 rows of one panel.
pub(super) fn pack_panel(quant: AffineQuant, cols: usize, rows: &[u32], panel: &mut [u32]) {
    let words = quant.words(quant.group_size);
    for (feature, row) in rows.chunks(rows.len() / PANEL).enumerate() {
        let (codes, scales) = row.split_at(quant.words(cols));
        for ((codes, scale), record) in codes
            .chunks(words)
            .zip(scales)
            .zip(panel.chunks_mut((words + 1) * PANEL))
        {
            for (index, word) in codes.iter().chain([scale]).enumerate() {
                record[index * PANEL + feature] = *word;
            }
        }
    }
}

pub(super) fn weight_at(quant: AffineQuant, panel: &[u32], feature: usize, col: usize) -> f32 {
    let words = quant.words(quant.group_size);
    let record = &panel[col / quant.group_size * (words + 1) * PANEL + feature..];
    let [scale, bias] = crate::model::unpack_scale(record[words * PANEL]);
    quant.code(record[quant.words(col % quant.group_size) * PANEL], col) as f32 * scale + bias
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
    match (quant.bits, quant.group_size) {
        (4, 64) => pack_groups::<4, 64>(values, norm, words),
        (4, _) => pack_groups::<4, 32>(values, norm, words),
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
        if self.quant.bits == 4 {
            chains::<S, T, V, 4>(simd, self)
        } else {
            chains::<S, T, V, 8>(simd, self)
        }
    }
}

#[inline(always)]
fn chains<S: Simd, const T: usize, const V: usize, const BITS: u32>(
    simd: S,
    work: Chains<'_, T, V>,
) {
    let Chains {
        quant: AffineQuant {
            group_size: group, ..
        },
        panel,
        inputs,
        first,
        fetch,
        out,
    } = work;
    let stride = inputs.len() / T;
    let fields = 16 / BITS as usize;
    let group_words = group / 2 + EXTRA_WORDS;
    let lines = panel.as_chunks::<LANES>().0.as_chunks::<2>().0;
    let words = group / 2 / fields;
    assert!(lines.len() / (words + 1) * group_words <= stride && first + V <= 2);
    // SAFETY: `token < T`, and the assertion keeps every group inside the token's stride.
    let input = |token: usize, at: usize| unsafe { *inputs.get_unchecked(token * stride + at) };
    let mut sums = [[simd.splat(0.0); V]; T];
    let mut ahead = fetch.from;
    for (index, record) in lines.chunks_exact(words + 1).enumerate() {
        let start = index * group_words;
        let mut exact = [[simd.load_ints(&[0; LANES]); V]; T];
        for (word, line) in record[..words].iter().enumerate() {
            let mut packed = [simd.load_ints(&line[first]); V];
            for (vector, packed) in packed.iter_mut().enumerate() {
                prefetch(ahead.wrapping_add(vector * LANES));
                *packed = simd.load_ints(&line[first + vector]);
            }
            // Written out, as the compiler would leave a loop this long rolled and its sums in memory.
            macro_rules! add_fields {
                ($($field:literal)+) => {$(
                    if $field < fields {
                        let mut codes = packed;
                        for codes in &mut codes {
                            *codes = simd.field::<BITS>(*codes, $field);
                        }
                        for (token, exact) in exact.iter_mut().enumerate() {
                            let pair = input(token, start + word * fields + $field);
                            for vector in 0..V {
                                exact[vector] = simd.dot_ints(exact[vector], codes[vector], pair);
                            }
                        }
                    }
                )+};
            }
            add_fields!(0 1 2 3);
            ahead = ahead.wrapping_add(fetch.pace);
        }
        for vector in 0..V {
            prefetch(ahead.wrapping_add(vector * LANES));
            let [scale, bias] = simd.widen_halves(&record[words][first + vector]);
            for token in 0..T {
                let step = simd.splat(f32::from_bits(input(token, start + group / 2)));
                let sum = simd.splat(f32::from_bits(input(token, start + group / 2 + 1)));
                let product = simd.fma(simd.splat(0.0), simd.to_floats(exact[token][vector]), step);
                sums[token][vector] =
                    simd.fma(simd.fma(sums[token][vector], product, scale), bias, sum);
            }
        }
        ahead = ahead.wrapping_add(fetch.pace);
    }
    for (out, sums) in out.iter_mut().zip(sums) {
        for vector in 0..V {
            out[first + vector] = simd.to_array(sums[vector]);
        }
    }
}
