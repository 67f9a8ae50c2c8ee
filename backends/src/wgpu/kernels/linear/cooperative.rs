//! The linear on matrix cores, for any number of tokens. Its operands are rounded to f16, and its sums are f32.
//!
//! Order of summation: the columns come in chunks of eight spans, and a slice is a run of chunks. Each turn takes the next
//! eight columns of all spans of a chunk, as four products of 16 columns. A slice is one chain of those, and the slices are
//! added in ascending order. A norm's gain and scale are both applied to the inputs.
//!
//! Tiling: a subgroup takes 16 rows, and each of its threads widens one span of four of them into workgroup memory. For few
//! tokens a workgroup's subgroups take the slices side by side. For many they take 128 rows, and walk the slices together.

use cubecl::prelude::*;
use half::f16;

use super::epilogue::finish;
use super::fragments::{self, SIDE, SUBGROUP_THREADS};
use super::narrow::{self, HEADROOM, Narrow};
use super::{Linear, Tile};
use crate::wgpu::kernels::weights::{RUN, fetch, widen_run};
use crate::wgpu::kernels::{Floats, Packed, one_for_term, opaque_one};

pub(super) type Halves = Vector<f16, Const<4>>;

const TILED_SUBGROUPS: usize = 8;
pub(super) const CHUNK_SPANS: usize = 8;
/// The [`Halves`] that hold one turn of a row or a token.
pub(super) const TURN_FOURS: usize = CHUNK_SPANS * RUN / 4;
/// The same in workgroup memory, with padding that puts neighbouring lines in different banks.
pub(super) const LINE: usize = TURN_FOURS + 2;

/// How a workgroup's subgroups share out a tile.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Partition {
    slice_chunks: usize,
    /// How many slices each subgroup takes, one after another.
    own_slices: usize,
    /// The subgroups that take the same slices, and so share their inputs.
    pub row_groups: usize,
    slice_groups: usize,
    tile_tokens: usize,
    /// The lines of inputs for each slice: one for each token, or for a lone token one for each turn of a chunk.
    pub input_lines: usize,
}

impl Partition {
    pub fn of(spec: Linear) -> Self {
        let chunks = spec.format.cols.div_ceil(CHUNK_SPANS * spec.span());
        let most_slices = match spec.rows {
            ..=8192 => 8,
            _ => 4,
        };
        let slice_chunks = chunks.div_ceil(most_slices);
        let slices = chunks.div_ceil(slice_chunks);
        let slice_groups = if spec.is_tiled() { 1 } else { slices };
        Self {
            slice_chunks,
            own_slices: slices / slice_groups,
            row_groups: if spec.is_tiled() { TILED_SUBGROUPS } else { 1 },
            slice_groups,
            tile_tokens: spec.tile_tokens,
            input_lines: if spec.is_prepared {
                spec.tile_tokens
            } else {
                spec.span() / RUN
            },
        }
    }

    pub fn tile_rows(self) -> usize {
        self.row_groups * SIDE
    }

    fn subgroups(self) -> usize {
        self.row_groups * self.slice_groups
    }

    pub fn threads(self) -> usize {
        self.subgroups() * SUBGROUP_THREADS
    }

    /// How many matrices of sums a subgroup has. With few tokens, the columns past the last hold sums that nothing reads.
    pub fn token_fragments(self) -> usize {
        self.tile_tokens.div_ceil(SIDE)
    }

    /// The threads that stage one slice's inputs.
    fn staging_threads(self) -> usize {
        self.row_groups * SUBGROUP_THREADS
    }
}

/// The line of a subgroup's weights that holds a quad's `row`th row. This order keeps a turn's writes in different banks.
#[cube]
fn line_of(quad: usize, #[comptime] row: usize) -> usize {
    2 * quad + comptime!(row % 2 + row / 2 * 8)
}

/// Writes a turn of a quad's weights, which come column by column, into its subgroup's lines.
#[cube]
fn stage_weights(widened: &Array<Floats>, lines: &mut SharedMemory<Halves>) {
    let thread = UNIT_POS_X as usize;
    #[unroll]
    for row in 0..4usize {
        let line = thread / SUBGROUP_THREADS * SIDE + line_of(thread % 4, row);
        #[unroll]
        for half in 0..2usize {
            let mut four = Floats::new(0.0f32);
            #[unroll]
            for col in 0..4usize {
                let column = widened[comptime!(4 * half + col)];
                four[col] = column[row];
            }
            lines[line * LINE + thread % SUBGROUP_THREADS / 4 * 2 + half] = Halves::cast_from(four);
        }
    }
}

/// Reads a lone token's inputs for one chunk, if it is before `end`. The other columns are zero.
#[cube]
fn fetch_lone_inputs(
    from: &Array<Floats>,
    gain: &Array<Floats>,
    start: usize,
    first_span: usize,
    end: usize,
    fetched: &mut Array<Floats>,
    #[comptime] spec: Narrow,
) {
    let span_fours = comptime!(spec.span / 4);
    #[unroll]
    for index in 0..comptime!(CHUNK_SPANS * span_fours / SUBGROUP_THREADS) {
        let four = first_span * span_fours
            + UNIT_POS_X as usize % SUBGROUP_THREADS
            + comptime!(index * SUBGROUP_THREADS);
        fetched[index] = Floats::new(0.0f32);
        if four < end * span_fours {
            fetched[index] = narrow::gained_four(from, gain, start, four, spec);
        }
    }
}

/// For a lone token it reads `from` and `gain`, and else `narrowed`, which [`Narrow`] wrote.
///
/// NVIDIA's compiler moves a read down to its use, and unrolls loops until registers run out. So each read ahead stands under
/// a condition, and each loop has a bound, that the compiler cannot know.
#[cube]
pub(super) fn multiply(
    inputs: &Array<u32>,
    shard: &Array<Packed>,
    from: &Array<Floats>,
    gain: &Array<Floats>,
    narrowed: &Array<Halves>,
    out: &mut Array<f32>,
    banks: &mut Sequence<Array<u32>>,
    #[comptime] spec: Linear,
) {
    let parts = comptime!(Partition::of(spec));
    let narrowing = comptime!(spec.narrowing());
    let tokens = comptime!(spec.tile_tokens);
    let span = comptime!(spec.span());
    let spans = comptime!(spec.format.cols / span);
    let turns = comptime!(span / RUN);
    let words = comptime!(spec.format.fetched_words(span));
    let staging_threads = comptime!(parts.staging_threads());
    let staged_fours = comptime!(parts.input_lines * TURN_FOURS / staging_threads);
    let mut weight_lines = SharedMemory::<Halves>::new(comptime!(parts.subgroups() * SIDE * LINE));
    // A matrix of few tokens reaches into the lines that follow them.
    let mut input_lines = SharedMemory::<Halves>::new(comptime!(
        (parts.slice_groups * parts.input_lines + SIDE) * LINE
    ));
    // It holds a norm's squares at first, and at last each subgroup's sums as `[token, line]`.
    let mut scratch = SharedMemory::<f32>::new(comptime!(parts.subgroups() * SIDE * SIDE));

    let own = Tile::of_workgroup(inputs, spec);
    if comptime!(spec.group.is_some()) {
        if own.live == 0 {
            terminate!();
        }
    }
    let one = opaque_one(inputs);
    let unit = usize::cast_from(one);
    let thread = UNIT_POS_X as usize;
    let slice_group = thread / staging_threads;
    let quad = own.quad_start(
        thread % staging_threads / SUBGROUP_THREADS * 4 + thread % 4,
        spec,
    );
    let own_span = thread % SUBGROUP_THREADS / 4;
    let mut first_span = slice_group * comptime!(parts.slice_chunks * CHUNK_SPANS);
    let end = (first_span + comptime!(parts.own_slices * parts.slice_chunks * CHUNK_SPANS))
        .min(unit * spans);

    // A span past the end keeps some earlier weights, and has zeros for inputs.
    let mut next_weights = Array::<Packed>::new(words);
    fetch(
        shard,
        quad,
        (first_span + own_span).min(comptime!(spans - 1)),
        &mut next_weights,
        span,
        spec.format,
    );
    let mut starts = Array::<u32>::new(staged_fours);
    let mut next_inputs = Array::<Halves>::new(staged_fours);
    let mut next_lone_inputs = Array::<Floats>::new(staged_fours);
    let lone_start = own.input_row(inputs, 0usize, spec) * comptime!(spec.format.cols / 4);
    let mut factor = one;
    if comptime!(spec.is_prepared) {
        #[unroll]
        for index in 0..staged_fours {
            let token =
                (thread % staging_threads + comptime!(index * staging_threads)) / TURN_FOURS;
            let row = own.input_row(inputs, token, spec);
            let start = row * comptime!(Narrow::stride(spec.format.cols) / 4) + thread % TURN_FOURS;
            starts[index] = start as u32;
            next_inputs[index] = narrowed[start + first_span * comptime!(span / 4)];
        }
    } else {
        fetch_lone_inputs(
            from,
            gain,
            lone_start,
            first_span,
            end,
            &mut next_lone_inputs,
            narrowing,
        );
        factor = narrow::factor_of(
            from,
            lone_start,
            &mut scratch,
            one,
            comptime!(parts.threads()),
            narrowing,
        );
    }

    let first_input = slice_group * comptime!(parts.input_lines * LINE);
    let mut fetched = Array::<Packed>::new(words);
    let mut widened = Array::<Floats>::new(RUN);
    fragments::declare(parts);
    for _slice in 0..unit * parts.own_slices {
        for _chunk in 0..unit * parts.slice_chunks {
            #[unroll]
            for word in 0..words {
                fetched[word] = next_weights[word];
            }
            let next_span = first_span + CHUNK_SPANS;
            if next_span + own_span < end {
                fetch(
                    shard,
                    quad,
                    next_span + own_span,
                    &mut next_weights,
                    span,
                    spec.format,
                );
            }
            #[unroll]
            for turn in 0..turns {
                widen_run(&fetched, &mut widened, one, turn, span, spec.format);
                fragments::sync(parts);
                stage_weights(&widened, &mut weight_lines);
                if comptime!(spec.is_prepared) {
                    #[unroll]
                    for index in 0..staged_fours {
                        let token = (thread % staging_threads + comptime!(index * staging_threads))
                            / TURN_FOURS;
                        input_lines[first_input + token * LINE + thread % TURN_FOURS] =
                            next_inputs[index];
                        next_inputs[index] = Halves::cast_from(Floats::new(0.0f32));
                    }
                    if first_span + comptime!((turn + 1) / turns * CHUNK_SPANS) < end {
                        let ahead =
                            first_span * comptime!(span / 4) + comptime!((turn + 1) * TURN_FOURS);
                        #[unroll]
                        for index in 0..staged_fours {
                            next_inputs[index] = narrowed[starts[index] as usize + ahead];
                        }
                    }
                } else if comptime!(turn == 0) {
                    #[unroll]
                    for index in 0..staged_fours {
                        let four = thread % SUBGROUP_THREADS + comptime!(index * SUBGROUP_THREADS);
                        input_lines[first_input + narrow::place_of(four, LINE, narrowing)] =
                            Halves::cast_from(next_lone_inputs[index] * Floats::new(factor));
                    }
                    fetch_lone_inputs(
                        from,
                        gain,
                        lone_start,
                        next_span,
                        end,
                        &mut next_lone_inputs,
                        narrowing,
                    );
                }
                fragments::sync(parts);
                fragments::multiply_add(
                    &weight_lines,
                    &input_lines,
                    comptime!(if spec.is_prepared { 0 } else { turn }),
                    parts,
                );
            }
            first_span = next_span;
        }
        fragments::end_slice(parts);
    }

    let quads = comptime!(parts.tile_rows() / 4);
    #[unroll]
    for fragment in 0..comptime!(parts.token_fragments()) {
        sync_cube();
        fragments::store(&scratch, fragment);
        sync_cube();
        for task in range_stepped(
            thread,
            comptime!(tokens.min(SIDE) * quads),
            comptime!(parts.threads()),
        ) {
            let token = comptime!(fragment * SIDE) + task / quads;
            let quad = task % quads;
            if token < own.live && own.has_quad(quad, spec) {
                let mut total = Floats::new(0.0f32);
                #[unroll]
                for group in 0..parts.slice_groups {
                    let source = comptime!(group * parts.row_groups) + quad / 4;
                    let mut sums = Floats::new(0.0f32);
                    #[unroll]
                    for row in 0..4usize {
                        sums[row] =
                            scratch[(source * SIDE + task / quads) * SIDE + line_of(quad % 4, row)];
                    }
                    total = fma(sums, Floats::new(one_for_term(one, group)), total);
                }
                finish(
                    inputs,
                    out,
                    banks,
                    &own,
                    token,
                    quad,
                    total,
                    one * HEADROOM,
                    spec,
                );
            }
        }
    }
}
