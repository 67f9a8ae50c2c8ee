//! Runs a tower's layers over a tile in chunks of rows, and gives way to sessions' steps between layers.
//!
//! Chunks bound the memory of attention's scores. On the CPU they are also the unit of parallel work, and as their size is
//! fixed, the number of threads changes no bit.

use std::ops::Range;
use std::time::Instant;

use burn::prelude::*;
use burn::tensor::module::attention;
use burn::tensor::ops::AttentionModuleOptions;
use rayon::prelude::*;

use crate::vision::tiling::Patches;
use crate::{EncodeError, Error, Pacer};

/// The rows of a chunk on the CPU. Fewer would spend more on packing the weights than on multiplying.
const CPU_ROWS: usize = 128;

pub(in crate::vision) enum Chunking {
    /// Small chunks, side by side on a pool of threads.
    Parallel,
    /// Chunks with up to so many scores, one after another.
    #[cfg(any(feature = "cuda", feature = "wgpu"))]
    Large { max_scores: usize },
}

impl Chunking {
    fn attend<B: Backend>(
        &self,
        queries: Tensor<B, 4>,
        keys: Tensor<B, 4>,
        values: Tensor<B, 4>,
        scale: f64,
    ) -> Tensor<B, 4> {
        if matches!(self, Self::Parallel) {
            let options = AttentionModuleOptions {
                scale: Some(scale),
                ..Default::default()
            };
            return attention(queries, keys, values, None, None, options);
        }
        // On a GPU, burn's attention is separate operations too, and passes over the scores twice more than this.
        let scores = (queries * scale).matmul(keys.transpose());
        let greatest = scores.clone().max_dim(3);
        let weights = (scores - greatest).exp();
        weights.clone().matmul(values) / weights.sum_dim(3)
    }

    /// The rows in each chunk of a tile that has `rows` in all.
    pub fn rows(
        &self,
        rows: usize,
        #[allow(unused_variables, reason = "only GPUs need it")] heads: usize,
    ) -> usize {
        rows.min(match *self {
            Self::Parallel => CPU_ROWS,
            #[cfg(any(feature = "cuda", feature = "wgpu"))]
            Self::Large { max_scores } => (max_scores / (heads * rows) / 64).max(1) * 64,
        })
    }
}

/// Some neighbouring rows of a tile.
pub(super) struct Chunk<B: Backend> {
    pub rows: Range<usize>,
    pub x: Tensor<B, 2>,
}

pub(in crate::vision) struct Runner<'a, B: Backend> {
    pub device: &'a B::Device,
    chunking: &'a Chunking,
    threads: Option<&'a rayon::ThreadPool>,
    pacer: &'a dyn Pacer,
    /// When the present layer was begun.
    since: Instant,
}

impl<'a, B: Backend> Runner<'a, B> {
    pub fn new(
        device: &'a B::Device,
        chunking: &'a Chunking,
        threads: Option<&'a rayon::ThreadPool>,
        pacer: &'a dyn Pacer,
    ) -> Self {
        Self {
            device,
            chunking,
            threads,
            pacer,
            since: Instant::now(),
        }
    }

    fn map<T: Send, U: Send>(&self, items: Vec<T>, each: impl Fn(T) -> U + Send + Sync) -> Vec<U> {
        match self.threads {
            Some(threads) => {
                threads.install(|| items.into_par_iter().with_max_len(1).map(each).collect())
            }
            None => items.into_iter().map(each).collect(),
        }
    }

    /// Puts a tile on the device, and has `embed` turn each chunk's pixels into its residual stream.
    pub(super) fn embed(
        &self,
        patches: &Patches,
        heads: usize,
        embed: impl Fn(Chunk<B>) -> Tensor<B, 2> + Sync,
    ) -> Vec<Chunk<B>> {
        let count = patches.count();
        let width = patches.values.len() / count;
        let step = self.chunking.rows(count, heads);
        let device = self.device;
        self.map(Vec::from_iter((0..count).step_by(step)), |first| {
            let rows = first..count.min(first + step);
            let pixels = TensorData::new(
                patches.values[rows.start * width..rows.end * width].to_vec(),
                [rows.len(), width],
            );
            Chunk {
                x: embed(Chunk {
                    rows: rows.clone(),
                    x: Tensor::from_data(pixels, device),
                }),
                rows,
            }
        })
    }

    /// One transformer layer. `project` gives a chunk's queries, keys and values as `[rows, heads, head_dim]`, and `finish` takes
    /// its residual stream with what it has attended to.
    pub(super) fn layer(
        &mut self,
        chunks: Vec<Chunk<B>>,
        scale: f64,
        project: impl Fn(&Chunk<B>) -> [Tensor<B, 3>; 3] + Sync,
        finish: impl Fn(Tensor<B, 2>, Tensor<B, 2>) -> Tensor<B, 2> + Sync,
    ) -> Result<Vec<Chunk<B>>, EncodeError> {
        let projected = self.map(Vec::from_iter(&chunks), |chunk| {
            project(chunk).map(|heads| heads.swap_dims(0, 1).unsqueeze::<4>())
        });
        let [keys, values] = [1, 2].map(|part| {
            Tensor::cat(
                Vec::from_iter(projected.iter().map(|qkv| qkv[part].clone())),
                2,
            )
        });
        let with_queries = chunks
            .into_iter()
            .zip(projected)
            .map(|(chunk, [queries, ..])| (chunk, queries));
        let chunks = self.map(with_queries.collect(), |(chunk, queries)| {
            let attended = self
                .chunking
                .attend(queries, keys.clone(), values.clone(), scale);
            let [_, heads, rows, head_dim] = attended.dims();
            Chunk {
                x: finish(
                    chunk.x,
                    attended.swap_dims(1, 2).reshape([rows, heads * head_dim]),
                ),
                rows: chunk.rows,
            }
        });
        self.give_way()?;
        Ok(chunks)
    }

    pub fn give_way(&mut self) -> Result<(), EncodeError> {
        if self.pacer.is_cancelled() {
            return Err(EncodeError::Cancelled);
        }
        if self.pacer.has_competition() {
            B::sync(self.device).map_err(|cause| Error::DeviceFailed(cause.to_string()))?;
            self.pacer.pause_after(self.since.elapsed());
        }
        self.since = Instant::now();
        Ok(())
    }
}

pub(super) fn join<B: Backend>(chunks: Vec<Chunk<B>>) -> Tensor<B, 2> {
    Tensor::cat(chunks.into_iter().map(|chunk| chunk.x).collect(), 0)
}
