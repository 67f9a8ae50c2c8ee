//! Builds the matrices and vectors that a program names, one at a time.

use half::bf16;
use rayon::prelude::*;

use super::checkpoint::Checkpoint;
use super::coding::pack_scale;
use super::stored::Stored;
use super::tensors::pair_up;
use super::{Coding, Matrix, Model, Values, WeightsDigest};
use crate::Error;
use crate::sampling::hash;

#[derive(Debug)]
pub(super) enum Source {
    Stored(Checkpoint),
    Random,
}

impl Model {
    /// Adds each matrix to `digest` and hands it to `keep` as `[padded_rows, row_words]`. Reports
    /// bytes done and in all.
    pub(crate) fn load_matrices<T>(
        &self,
        threads: &rayon::ThreadPool,
        progress: &dyn Fn(u64, u64),
        digest: &mut WeightsDigest,
        mut keep: impl FnMut(&Matrix, Vec<u32>) -> Result<T, Error>,
    ) -> Result<Vec<T>, Error> {
        let total = self.program.weight_bytes();
        let mut done = 0;
        let matrices = self.program.matrices.iter().enumerate();
        let load = |(index, matrix): (usize, &Matrix)| {
            let mut values = bytemuck::zeroed_vec(matrix.padded_rows() * matrix.row_words());
            let live = &mut values[..matrix.rows() * matrix.row_words()];
            threads.install(|| match &self.source {
                Source::Stored(checkpoint) => {
                    read_matrix(checkpoint, matrix, live).map(|()| digest.add_matrix(live))
                }
                Source::Random => {
                    let made_up = self.made_up(index).expect("they are random");
                    match matrix.coding {
                        Some(coding) => code_randomly(made_up, matrix, coding, live),
                        None => fill_randomly(made_up, bytemuck::cast_slice_mut(live)),
                    }
                    Ok(())
                }
            })?;
            done += size_of_val(values.as_slice()) as u64;
            let kept = keep(matrix, values)?;
            progress(done, total);
            Ok(kept)
        };
        matrices.map(load).collect()
    }

    /// If the weights are made up, the key and the bound of the `index`th matrix's values.
    pub(crate) fn made_up(&self, index: usize) -> Option<(u64, f32)> {
        let bound = (3.0 / self.program.matrices[index].cols as f32).sqrt();
        matches!(self.source, Source::Random).then(|| (hash(0, index as u64), bound))
    }

    pub(crate) fn load_vectors(&self) -> Result<Vec<Vec<f32>>, Error> {
        let mut count = 0;
        let mut load = |part: &Values| {
            let mut stored = vec![0.0; part.len];
            match &self.source {
                Source::Stored(checkpoint) => {
                    checkpoint
                        .tensor(&part.name, part.len)?
                        .read(0, &mut stored, |value| value + part.offset)
                }
                Source::Random => stored.fill_with(|| {
                    count += 1;
                    1.0 + 0.25 * signed_unit(hash(u64::MAX, count - 1))
                }),
            }
            let mut placed = vec![0.0; part.len];
            for (index, value) in stored.into_iter().enumerate() {
                placed[pair_up(index, part.paired)] = value * part.scale;
            }
            Ok(placed)
        };
        let vectors = self.program.vectors.iter();
        vectors
            .map(|parts| {
                Ok(parts
                    .iter()
                    .map(&mut load)
                    .collect::<Result<Vec<_>, Error>>()?
                    .concat())
            })
            .collect()
    }
}

fn read_matrix(checkpoint: &Checkpoint, matrix: &Matrix, out: &mut [u32]) -> Result<(), Error> {
    let mut out_rows = out.chunks_mut(matrix.row_words());
    for part in &matrix.parts {
        let names = &part.names;
        let rows = part.each();
        let tensors = names
            .iter()
            .map(|name| checkpoint.tensor(name, matrix.cols));
        let tensors = tensors.collect::<Result<Vec<_>, _>>()?;
        let mut origins = vec![(0, 0); names.len() * rows];
        for tensor in 0..names.len() {
            for row in 0..rows {
                origins[part.place(tensor, row)] = (tensor, row);
            }
        }
        let work: Vec<_> = origins.into_iter().zip(out_rows.by_ref()).collect();
        work.into_par_iter().for_each_init(
            || vec![0.0; matrix.cols],
            |values, ((tensor, row), out)| {
                let start = row * matrix.cols;
                match (&tensors[tensor], matrix.coding) {
                    (Stored::Coded(coded), Some(to))
                        if coded.coding.bits <= to.bits && coded.coding.group >= to.group =>
                    {
                        coded.copy(start, matrix.cols, to, out)
                    }
                    (tensor, Some(coding)) => {
                        tensor.read(start, values, |value| value);
                        coding.encode(values, out);
                    }
                    (tensor, None) => {
                        tensor.read(start, bytemuck::cast_slice_mut(out), bf16::from_f32)
                    }
                }
            },
        );
    }
    Ok(())
}

/// Uniform values within `±bound`. `kernels/audit.cu` makes the same.
fn fill_randomly((key, bound): (u64, f32), out: &mut [bf16]) {
    let fours = out.as_chunks_mut::<4>().0.par_iter_mut().enumerate();
    fours.with_min_len(4096).for_each(|(index, four)| {
        let bits = hash(key, index as u64);
        *four = [0, 16, 32, 48].map(|shift| bf16::from_f32(bound * signed_unit(bits >> shift)));
    });
}

/// The same spread in random codes, with scales of either sign that differ from group to group.
fn code_randomly((key, bound): (u64, f32), matrix: &Matrix, coding: Coding, out: &mut [u32]) {
    out.par_chunks_mut(matrix.row_words())
        .enumerate()
        .for_each(|(index, row)| {
            let key = hash(key, index as u64);
            let words = coding.words(matrix.cols);
            for (at, word) in row.iter_mut().enumerate() {
                let bits = hash(key, at as u64);
                *word = if at < words {
                    bits as u32
                } else {
                    let edge = (bound * (1.0 + 0.25 * signed_unit(bits)))
                        .copysign(signed_unit(bits >> 16));
                    pack_scale(-2.0 * edge / coding.top() as f32, edge)
                };
            }
        });
}

fn signed_unit(bits: u64) -> f32 {
    f32::from(bits as i16) / 32768.0
}
