//! Matrix products over quantised weights for many tokens, with the bits of `quantized.rs`.
//!
//! With few vector registers, a tile has too few tokens to repay the unpacking of its codes. So here a stretch of half a panel
//! is unpacked once, into the first-level cache, and then meets all of a task's tokens.

use super::quantized::{Codes, EXTRA_WORDS, NONLINEAR, add_group, scale_and_bias};
use super::simd::{Kernel, LANES, Simd, prefetch};
use crate::model::{AffineQuant, Levels};

/// The tokens that share each load of codes.
pub(super) const TILE_TOKENS: usize = 4;
const STRETCH_COLS: usize = 512;
const SMALLEST_GROUP: usize = 16;

type Record = [[[u32; LANES]; 2]];

/// Adds one panel's products to `out`, which has a whole number of tiles of tokens. `inputs` has a stride for each of those.
pub(super) struct Product<'a> {
    pub quant: AffineQuant,
    pub panel: &'a [u32],
    pub inputs: &'a [u32],
    pub out: &'a mut [[[f32; LANES]; 2]],
}

#[repr(align(64))]
struct Stretch<S: Simd> {
    pairs: [S::Ints; STRETCH_COLS / 2],
    /// Each group's scale and bias.
    scales: [[S::Floats; 2]; STRETCH_COLS / SMALLEST_GROUP],
}

impl Kernel for Product<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        let Self {
            quant,
            panel,
            inputs,
            out,
        } = self;
        let stride = inputs.len() / out.len();
        let record_lines = quant.words(quant.scale_span()) + 1;
        let lines = panel.as_chunks::<LANES>().0.as_chunks::<2>().0;
        let mut stretch = Stretch::<S> {
            pairs: [simd.load_ints(&[0; LANES]); STRETCH_COLS / 2],
            scales: [[simd.splat(0.0); 2]; STRETCH_COLS / SMALLEST_GROUP],
        };
        let mut first_input = 0;
        for records in lines.chunks(STRETCH_COLS / quant.scale_span() * record_lines) {
            let groups = records.len() / record_lines * quant.scale_span() / quant.group_size;
            for vector in 0..2 {
                match (quant.levels, quant.bits) {
                    (Levels::Nonlinear | Levels::Fp4, _) => {
                        stretch.unpack::<NONLINEAR>(simd, quant, records, vector)
                    }
                    (_, 4) => stretch.unpack::<4>(simd, quant, records, vector),
                    (_, 5) => stretch.unpack::<5>(simd, quant, records, vector),
                    (_, 6) => stretch.unpack::<6>(simd, quant, records, vector),
                    _ => stretch.unpack::<8>(simd, quant, records, vector),
                }
                let tiles = out.as_chunks_mut::<TILE_TOKENS>().0.iter_mut();
                for (out, inputs) in tiles.zip(inputs.chunks(TILE_TOKENS * stride)) {
                    let inputs =
                        std::array::from_fn(|token| &inputs[token * stride + first_input..]);
                    stretch.multiply(simd, groups, quant.group_size / 2, inputs, vector, out);
                }
            }
            first_input += groups * (quant.group_size / 2 + EXTRA_WORDS);
        }
    }
}

impl<S: Simd> Stretch<S> {
    #[inline(always)]
    fn unpack<const BITS: u32>(
        &mut self,
        simd: S,
        quant: AffineQuant,
        records: &Record,
        vector: usize,
    ) {
        let fields = if BITS == 8 { 2 } else { 4 };
        let table = quant.levels.table().unwrap_or_default();
        let span = quant.scale_span();
        let low_words = span / quant.per_word();
        let record_groups = span / quant.group_size;
        for (index, record) in records.chunks_exact(quant.words(span) + 1).enumerate() {
            for line in record {
                prefetch(
                    line[vector]
                        .as_ptr()
                        .wrapping_byte_add(size_of_val(records)),
                );
            }
            for word in 0..low_words {
                let codes = Codes::load::<BITS>(simd, table, record, vector, word, low_words);
                let pairs = &mut self.pairs[(index * low_words + word) * fields..][..fields];
                for (field, pair) in (0..).zip(pairs) {
                    *pair = codes.pair::<BITS>(simd, field);
                }
            }
            for part in 0..record_groups {
                self.scales[index * record_groups + part] =
                    scale_and_bias(simd, quant, &record[record.len() - 1][vector], part);
            }
        }
    }

    /// A group's pairs of columns are not a constant, as the compiler would then unroll their loop and spill its sums.
    #[inline(always)]
    fn multiply(
        &self,
        simd: S,
        groups: usize,
        group_pairs: usize,
        inputs: [&[u32]; TILE_TOKENS],
        vector: usize,
        out: &mut [[[f32; LANES]; 2]; TILE_TOKENS],
    ) {
        let all_pairs = self.pairs.chunks_exact(group_pairs);
        for (group, (pairs, scales)) in all_pairs.zip(&self.scales).take(groups).enumerate() {
            let inputs = inputs.map(|words| {
                &words[group * (group_pairs + EXTRA_WORDS)..][..group_pairs + EXTRA_WORDS]
            });
            let mut exact = [simd.load_ints(&[0; LANES]); TILE_TOKENS];
            for index in 0..group_pairs / 2 {
                for pair in [2 * index, 2 * index + 1] {
                    for token in 0..TILE_TOKENS {
                        // SAFETY: both slices were cut to at least `group_pairs` entries just above.
                        let (codes, input) = unsafe {
                            (
                                *pairs.get_unchecked(pair),
                                *inputs[token].get_unchecked(pair),
                            )
                        };
                        exact[token] = simd.dot_ints(exact[token], codes, input);
                    }
                }
            }
            for token in 0..TILE_TOKENS {
                let sum = simd.load_floats(&out[token][vector]);
                let extras = [inputs[token][group_pairs], inputs[token][group_pairs + 1]];
                out[token][vector] =
                    simd.to_array(add_group(simd, sum, exact[token], *scales, extras));
            }
        }
    }
}
