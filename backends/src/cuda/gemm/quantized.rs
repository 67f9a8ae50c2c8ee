//! Puts quantised weights in the order in which quantized.cu's lanes read them; prelude.cuh describes it.

use rayon::prelude::*;

use crate::model::{AffineQuant, Matrix};

const TILE_ROWS: usize = 16;

/// One plane of four columns' codes, each in the place that it has in a word of the upper eight rows.
fn interleave(quant: AffineQuant, row: &[u32], col: usize, plane: usize) -> u32 {
    let word = row[quant.words(col)];
    if quant.bits == 4 {
        let four = word >> (col % 8 * 4);
        four & 0x0f0f | (four & 0xf0f0) << 12
    } else {
        let four = word >> (4 * plane);
        four & 0x0f00_000f | (four & 0x0f00) << 8 | (four & 0x000f_0000) >> 8
    }
}

pub(in crate::cuda) fn arrange(matrix: &Matrix, quant: AffineQuant, rows: &[u32]) -> Vec<u32> {
    let row_words = matrix.row_words();
    let steps = quant.group_size / 16;
    let mut tiles = vec![0; rows.len()];
    let work = tiles
        .par_chunks_mut(TILE_ROWS * row_words)
        .zip(rows.par_chunks(TILE_ROWS * row_words));
    work.for_each(|(tile, rows)| {
        let row = |index: usize| &rows[index * row_words..][..row_words];
        for (group, record) in tile
            .chunks_mut(TILE_ROWS * (quant.words(quant.group_size) + 1))
            .enumerate()
        {
            let (codes, scales) = record.split_at_mut(record.len() - TILE_ROWS);
            for (index, words) in codes.chunks_mut(4 * steps).enumerate() {
                let plane = index / 8;
                let upper = row(index % 8);
                let lower = row(index % 8 + 8);
                for (word, col) in words
                    .iter_mut()
                    .zip((group * quant.group_size..).step_by(4))
                {
                    *word = interleave(quant, upper, col, plane)
                        | interleave(quant, lower, col, plane) << 4;
                }
            }
            for (index, word) in scales.iter_mut().enumerate() {
                *word = row(index / 2 + index % 2 * 8)[quant.words(matrix.cols) + group];
            }
        }
    });
    tiles
}
