//! Matrix products over packed weights. `quantized.rs` and `fp8.rs` have the sums for quantised ones.
//!
//! In bf16, weights lie in panels of 32 output features, as `[cols / 2, 32, 2]`, and each vector lane owns
//! one output. So an output is a single chain of additions over ascending pairs of columns,
//! whatever the tile and whichever tokens are beside it.

use std::ops::Range;

use half::bf16;
use rayon::prelude::*;

use super::memory::Buffer;
use super::simd::{Isa, Kernel, LANES, Simd, fold, prefetch};
use super::{fp8, quantized, unpacked};
use crate::Error;
use crate::model::{Matrix, WeightFormat};

/// The output features in one panel.
pub(super) const PANEL: usize = 2 * LANES;
/// A task's inputs should stay in the second-level cache while its panels stream past.
const TASK_TOKENS: usize = 128;
const TASK_WORDS: usize = 16 * 1024;
/// With fewer tokens, codes are unpacked anew for each tile.
const MIN_UNPACKED_TOKENS: usize = 8;
/// How far ahead to ask for weights, in words.
const PREFETCH: usize = 512;

/// A weight matrix in panels.
pub(super) struct Packed {
    values: Buffer,
    cols: usize,
    row_words: usize,
    format: WeightFormat,
}

impl Packed {
    pub fn new(rows: &[u32], matrix: &Matrix) -> Result<Self, Error> {
        let cols = matrix.cols;
        let format = matrix.format;
        let row_words = matrix.row_words();
        let mut values = Buffer::zeroed(2 * rows.len())?;
        let panels = bytemuck::cast_slice_mut::<_, u32>(values.as_mut_slice())
            .par_chunks_mut(PANEL * row_words);
        panels
            .zip(rows.par_chunks(PANEL * row_words))
            .for_each(|(panel, rows)| {
                match format {
                    WeightFormat::Affine(quant) => {
                        return quantized::pack_panel(quant, cols, rows, panel);
                    }
                    WeightFormat::Fp8(_) => return fp8::pack_panel(cols, rows, panel),
                    WeightFormat::Bf16 => {}
                }
                for (feature, row) in rows.chunks(row_words).enumerate() {
                    for (pair, word) in row.iter().enumerate() {
                        panel[pair * PANEL + feature] = *word;
                    }
                }
            });
        Ok(Self {
            values,
            cols,
            row_words,
            format,
        })
    }

    #[inline(always)]
    fn panel(&self, index: usize) -> &[u32] {
        let len = 2 * PANEL * self.row_words;
        // SAFETY: weights are never written after `new`.
        bytemuck::cast_slice(unsafe { self.values.shared().read(index * len, len) })
    }

    /// Copies out one row from column `first` on, times `scale`. This is how an embedding shares its memory with the logits' linear.
    pub fn read_row(&self, row: usize, first: usize, scale: f32, out: &mut [f32]) {
        let panel = self.panel(row / PANEL);
        let feature = row % PANEL;
        for (out, col) in out.iter_mut().zip(first..) {
            *out = scale
                * match self.format {
                    WeightFormat::Affine(quant) => quantized::weight_at(quant, panel, feature, col),
                    WeightFormat::Fp8(_) => unreachable!("no table is held in FP8"),
                    WeightFormat::Bf16 => {
                        bytemuck::must_cast::<_, [bf16; 2]>(panel[col / 2 * PANEL + feature])
                            [col % 2]
                            .into()
                    }
                };
        }
    }
}

/// The words between two tokens' packed inputs. The padding keeps them in different cache sets.
pub(super) fn input_stride(cols: usize) -> usize {
    cols + LANES
}

/// Turns one token's values into a linear's input, normalising them if there is a gain.
pub(super) struct PackInput<'a> {
    pub values: &'a [f32],
    /// The gain and the epsilon.
    pub norm: Option<(&'a [f32], f32)>,
    /// The format of the matrix that the input is for.
    pub format: WeightFormat,
    pub words: &'a mut [u32],
}

impl Kernel for PackInput<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, _: S) {
        let mut norm = None;
        if let Some((gain, eps)) = self.norm {
            let squares: &mut [f32] =
                bytemuck::cast_slice_mut(&mut self.words[..self.values.len()]);
            for (square, value) in squares.iter_mut().zip(self.values) {
                *square = value * value;
            }
            let mean = fold(squares, 0.0, |a, b| a + b) / self.values.len() as f32;
            norm = Some((1.0 / (mean + eps).sqrt(), gain));
        }
        match self.format {
            WeightFormat::Affine(quant) => {
                return quantized::pack_input(quant, self.values, norm, self.words);
            }
            WeightFormat::Fp8(_) => return fp8::pack_input(self.values, norm, self.words),
            WeightFormat::Bf16 => {}
        }
        let pairs = self
            .values
            .as_chunks::<2>()
            .0
            .iter()
            .zip(self.words.chunks_exact_mut(S::PAIR_WORDS));
        let Some((scale, gain)) = norm else {
            for (pair, words) in pairs {
                S::pack_pair(*pair, words);
            }
            return;
        };
        for ((pair, words), gain) in pairs.zip(gain.as_chunks::<2>().0) {
            S::pack_pair(
                [pair[0] * scale * gain[0], pair[1] * scale * gain[1]],
                words,
            );
        }
    }
}

/// Takes a linear's outputs.
pub(super) trait Epilogue: Sync {
    /// # Safety
    /// No other call may have the same `token` and `feature`, which is a multiple of [`PANEL`].
    unsafe fn put(&self, token: usize, feature: usize, values: &[f32; PANEL]);
}

/// Some packed inputs, and the whole panels of a matrix that they are multiplied by.
pub(super) struct Part {
    pub tokens: Range<usize>,
    pub rows: Range<usize>,
}

/// Computes parts that share no token, on the current thread pool.
pub(super) fn multiply(
    isa: Isa,
    weight: &Packed,
    inputs: &[u32],
    parts: &[Part],
    epilogue: &impl Epilogue,
) {
    let task_panels = TASK_WORDS.div_ceil(PANEL * weight.row_words);
    parts.par_iter().for_each(|Part { tokens, rows }| {
        let strips = (rows.len() / PANEL).div_ceil(task_panels);
        (0..strips * tokens.len().div_ceil(TASK_TOKENS))
            .into_par_iter()
            .for_each(|task| {
                let token = tokens.start + task / strips * TASK_TOKENS;
                let panel = rows.start / PANEL + task % strips * task_panels;
                isa.run(Task {
                    isa,
                    weight,
                    inputs,
                    tokens: token..tokens.end.min(token + TASK_TOKENS),
                    panels: panel..(rows.end / PANEL).min(panel + task_panels),
                    first_row: rows.start,
                    epilogue,
                });
            });
    });
}

struct Task<'a, K> {
    isa: Isa,
    weight: &'a Packed,
    inputs: &'a [u32],
    tokens: Range<usize>,
    panels: Range<usize>,
    /// The epilogue counts features from this row of the matrix.
    first_row: usize,
    epilogue: &'a K,
}

impl<K: Epilogue> Kernel for Task<'_, K> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        for panel in self.panels.clone() {
            let mut token = self.tokens.start;
            if !S::ROOMY && self.tokens.len() >= MIN_UNPACKED_TOKENS {
                token += self.unpacked_tiles(panel);
            }
            while token < self.tokens.end {
                token += match self.tokens.end - token {
                    8.. if S::ROOMY => self.tile::<S, 8>(simd, panel, token),
                    4.. => self.tile::<S, 4>(simd, panel, token),
                    3 => self.tile::<S, 3>(simd, panel, token),
                    2 => self.tile::<S, 2>(simd, panel, token),
                    _ => self.tile::<S, 1>(simd, panel, token),
                };
            }
        }
    }
}

impl<K: Epilogue> Task<'_, K> {
    /// Computes one panel of integer codes for all whole tiles of the tokens, and returns how many those are.
    #[inline(always)]
    fn unpacked_tiles(&self, panel: usize) -> usize {
        let WeightFormat::Affine(quant) = self.weight.format else {
            return 0;
        };
        let count = self.tokens.len() - self.tokens.len() % unpacked::TILE_TOKENS;
        let stride = input_stride(self.weight.cols);
        let mut out = [[[0.0; LANES]; 2]; TASK_TOKENS];
        self.isa.run(unpacked::Product {
            quant,
            panel: self.weight.panel(panel),
            inputs: &self.inputs[self.tokens.start * stride..][..count * stride],
            out: &mut out[..count],
        });
        self.finish(panel, self.tokens.start, &out[..count]);
        count
    }

    /// Hands one panel's sums for the tokens from `token` on to the epilogue.
    #[inline(always)]
    fn finish(&self, panel: usize, token: usize, out: &[[[f32; LANES]; 2]]) {
        for (offset, values) in out.iter().enumerate() {
            let values = bytemuck::must_cast_ref(values);
            // SAFETY: tasks and their tiles do not overlap.
            unsafe {
                self.epilogue
                    .put(token + offset, panel * PANEL - self.first_row, values)
            };
        }
    }

    /// Computes one panel for `T` tokens, and returns `T`.
    #[inline(always)]
    fn tile<S: Simd, const T: usize>(&self, simd: S, panel: usize, token: usize) -> usize {
        let stride = input_stride(self.weight.cols);
        let inputs = &self.inputs[token * stride..][..T * stride];
        let weights = self.weight.panel(panel);
        let mut out = [[[0.0; LANES]; 2]; T];
        // Several passes over a panel share out the fetching of the next, so memory is never idle.
        let done = token - self.tokens.start;
        let tokens = self.tokens.len();
        let share = |first: usize, passes: usize| Fetch {
            from: weights.as_ptr().wrapping_add(
                weights.len() + weights.len() * (done * passes + first * T) / (tokens * passes),
            ),
            pace: (PANEL * T).div_ceil(tokens * passes),
        };
        if S::ROOMY || T == 1 {
            let near = Fetch {
                from: weights.as_ptr().wrapping_add(PREFETCH),
                pace: PANEL,
            };
            let fetch = if T == tokens { near } else { share(0, 1) };
            self.chains::<S, T, 2>(simd, weights, inputs, 0, fetch, &mut out);
        } else {
            self.chains::<S, T, 1>(simd, weights, inputs, 0, share(0, 2), &mut out);
            self.chains::<S, T, 1>(simd, weights, inputs, 1, share(1, 2), &mut out);
        }
        self.finish(panel, token, &out);
        T
    }

    #[inline(always)]
    fn chains<S: Simd, const T: usize, const V: usize>(
        &self,
        simd: S,
        panel: &[u32],
        inputs: &[u32],
        first: usize,
        fetch: Fetch,
        out: &mut [[[f32; LANES]; 2]; T],
    ) {
        match self.weight.format {
            WeightFormat::Bf16 => {
                chains::<S, T, V>(simd, bytemuck::cast_slice(panel), inputs, first, fetch, out)
            }
            WeightFormat::Fp8(scales) => self.isa.run(fp8::Chains::<T, V> {
                scales,
                cols: self.weight.cols,
                panel,
                inputs,
                first,
                fetch,
                out,
            }),
            WeightFormat::Affine(quant) => self.isa.run(quantized::Chains::<T, V> {
                quant,
                panel,
                inputs,
                first,
                fetch,
                out,
            }),
        }
    }
}

/// The weights that one pass prefetches: `pace` words for each word of a row, starting at `from`.
#[derive(Clone, Copy)]
pub(super) struct Fetch {
    pub from: *const u32,
    pub pace: usize,
}

/// Runs the sums of `V` vectors of a panel, from vector `first` on, for `T` tokens.
#[inline(always)]
fn chains<S: Simd, const T: usize, const V: usize>(
    simd: S,
    panel: &[bf16],
    inputs: &[u32],
    first: usize,
    fetch: Fetch,
    out: &mut [[[f32; LANES]; 2]; T],
) {
    let stride = inputs.len() / T;
    let steps = panel.as_chunks::<{ 2 * LANES }>().0.as_chunks::<2>().0;
    assert!(steps.len() * S::PAIR_WORDS <= stride);
    let mut sums = [[simd.splat(0.0); V]; T];
    for (pair, step) in steps.iter().enumerate() {
        let mut weights = [simd.load_pairs(&step[first]); V];
        for (vector, weights) in weights.iter_mut().enumerate() {
            prefetch(fetch.from.wrapping_add(pair * fetch.pace + vector * LANES));
            *weights = simd.load_pairs(&step[first + vector]);
        }
        for (token, sums) in sums.iter_mut().enumerate() {
            let at = token * stride + pair * S::PAIR_WORDS;
            // SAFETY: `token < T`, and the assertion keeps every pair inside the token's stride.
            let input = simd.splat_pair(unsafe { inputs.get_unchecked(at..at + S::PAIR_WORDS) });
            for vector in 0..V {
                sums[vector] = simd.dot(sums[vector], weights[vector], input);
            }
        }
    }
    for (out, sums) in out.iter_mut().zip(sums) {
        for vector in 0..V {
            out[first + vector] = simd.to_array(sums[vector]);
        }
    }
}
