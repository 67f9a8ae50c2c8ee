//! Builds the matrices and vectors that a program names, one at a time.

use half::bf16;
use rayon::prelude::*;

use super::layout::pair_up;
use super::random::{RandomInit, random_vector};
use super::{Matrix, VectorPart, WeightFormat};
use crate::Error;
use crate::model::checkpoint::{Checkpoint, StoredTensor};
use crate::model::gguf::Gguf;
use crate::model::{DRAFTER_PREFIX, Model, WeightsDigest};

#[derive(Debug)]
pub(in crate::model) enum Source {
    Files(WeightFiles),
    Random,
}

#[derive(Debug)]
pub(in crate::model) enum WeightFiles {
    Safetensors(Checkpoint),
    Gguf(Gguf),
    /// The model's files, and those of a drafter, whose tensors' names have a prefix.
    WithDrafter(Box<WeightFiles>, Checkpoint),
}

impl WeightFiles {
    pub fn tensor(&self, name: &str, shape: &[usize]) -> Result<StoredTensor, Error> {
        match self {
            Self::Safetensors(checkpoint) => checkpoint.tensor(name, shape),
            Self::Gguf(gguf) => gguf.tensor(name, shape),
            Self::WithDrafter(model, drafter) => match name.strip_prefix(DRAFTER_PREFIX) {
                Some(name) => drafter.drafter_tensor(name, shape),
                None => model.tensor(name, shape),
            },
        }
    }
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
                Source::Files(checkpoint) => {
                    read_matrix(checkpoint, matrix, live)?;
                    digest.add_matrix(live);
                    Ok::<_, Error>(())
                }
                Source::Random => {
                    RandomInit::new(index, matrix).fill(matrix, live);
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

    /// If the weights are random, how to generate each matrix.
    #[cfg(feature = "cuda")]
    pub(crate) fn random_inits(&self) -> Option<Vec<RandomInit>> {
        let matrices = self.program.matrices.iter().enumerate();
        let inits = matrices.map(|(index, matrix)| RandomInit::new(index, matrix));
        matches!(self.source, Source::Random).then(|| inits.collect())
    }

    pub(crate) fn load_vectors(&self) -> Result<Vec<Vec<f32>>, Error> {
        let mut count = 0;
        let mut load = |part: &VectorPart| {
            let stored = match &self.source {
                Source::Files(checkpoint) => read_vector(checkpoint, part)?,
                Source::Random => random_vector(part, count),
            };
            count += part.len as u64;
            let mut placed = vec![0.0; part.len];
            for (index, value) in stored.into_iter().enumerate() {
                placed[pair_up(index, part.pairing)] = value * part.scale;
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

fn read_vector(checkpoint: &WeightFiles, part: &VectorPart) -> Result<Vec<f32>, Error> {
    let tensors = part.names().count();
    let mut interleaved = vec![0.0; part.len];
    let mut values = vec![0.0; part.len / tensors];
    for (first, name) in part.names().enumerate() {
        checkpoint
            .tensor(name, &part.shape())?
            .read(0, &mut values, |value| match part.is_logarithmic {
                true => value.exp(),
                false => value + part.offset,
            });
        for (index, value) in values.iter().enumerate() {
            interleaved[index * tensors + first] = *value;
        }
    }
    Ok(interleaved)
}

fn read_matrix(checkpoint: &WeightFiles, matrix: &Matrix, out: &mut [u32]) -> Result<(), Error> {
    let mut out_rows = out.chunks_mut(matrix.row_words());
    for part in &matrix.parts {
        let names = &part.names;
        let rows = part.rows_per_tensor();
        let tensors = names
            .iter()
            .map(|name| checkpoint.tensor(name, &part.tensor_shape(matrix.cols)));
        let tensors = tensors.collect::<Result<Vec<_>, _>>()?;
        let mut origins = vec![(0, 0); names.len() * rows];
        for tensor in 0..names.len() {
            for row in 0..rows {
                origins[part.row_index(tensor, row)] = (tensor, part.stored_row(row));
            }
        }
        let work: Vec<_> = origins.into_iter().zip(out_rows.by_ref()).collect();
        work.into_par_iter().for_each_init(
            || vec![0.0; matrix.cols],
            |values, ((tensor, row), out)| {
                let start = part.columns.map_or(row * matrix.cols, |columns| {
                    row * columns.total + columns.first
                });
                match (&tensors[tensor], matrix.format) {
                    (StoredTensor::Integer(tensor), WeightFormat::Affine(to))
                        if tensor.quant().is_some_and(|own| to.holds(own)) =>
                    {
                        tensor.copy_row(row, to, out)
                    }
                    (StoredTensor::Blocks(tensor), WeightFormat::Affine(to))
                        if to.holds(tensor.quant()) =>
                    {
                        tensor.copy_row(row, to, out)
                    }
                    (StoredTensor::Fp8(tensor), WeightFormat::Fp8(to))
                        if tensor.scales().is_some_and(|own| own <= to) =>
                    {
                        tensor.copy_row(row, to, out)
                    }
                    (tensor, WeightFormat::Fp8(scales)) => {
                        tensor.read(start, values, |value| value);
                        scales.encode(values, out);
                    }
                    (tensor, WeightFormat::Affine(quant)) => {
                        tensor.read(start, values, |value| value);
                        quant.encode(values, out);
                    }
                    (tensor, WeightFormat::Bf16) => {
                        tensor.read(start, bytemuck::cast_slice_mut(out), bf16::from_f32)
                    }
                }
            },
        );
    }
    Ok(())
}
