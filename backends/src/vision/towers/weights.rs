//! Builds burn's modules from a checkpoint's tensors, with the names that transformers uses.

use burn::module::Param;
use burn::nn::{LayerNorm, LayerNormConfig, Linear};
use burn::prelude::*;

use crate::Error;
use crate::model::TowerFiles;

/// The tensors whose names share a prefix. Methods that make a module take its name, without `.weight`.
pub(super) struct Weights<'a, B: Backend> {
    files: &'a TowerFiles,
    prefix: String,
    device: &'a B::Device,
}

/// Turns `[outer, rows, cols]` into `[outer, cols, rows]`.
pub(super) fn transpose(values: &[f32], rows: usize, cols: usize) -> Vec<f32> {
    /// So many rows are read side by side, which fills a cache line of the result.
    const BAND: usize = 16;
    let mut transposed = vec![0.0; values.len()];
    for (from, to) in values
        .chunks(rows * cols)
        .zip(transposed.chunks_mut(rows * cols))
    {
        for first in (0..rows).step_by(BAND) {
            for col in 0..cols {
                for row in first..rows.min(first + BAND) {
                    to[col * rows + row] = from[row * cols + col];
                }
            }
        }
    }
    transposed
}

impl<'a, B: Backend> Weights<'a, B> {
    /// Takes the first of `prefixes` that the files have. If there is none, an error will name a missing tensor.
    pub fn new(files: &'a TowerFiles, prefixes: &[&str], device: &'a B::Device) -> Self {
        Self {
            prefix: files
                .find_prefix(prefixes)
                .unwrap_or_else(|| prefixes[0].into()),
            files,
            device,
        }
    }

    pub fn scope(&self, module: &str) -> Self {
        Self {
            prefix: format!("{}{module}.", self.prefix),
            ..*self
        }
    }

    pub fn has_shape(&self, name: &str, shape: &[usize]) -> bool {
        self.files.shape(&format!("{}{name}", self.prefix)) == Some(shape)
    }

    pub fn read(&self, name: &str, shape: &[usize]) -> Result<Vec<f32>, Error> {
        self.files.read(&format!("{}{name}", self.prefix), shape)
    }

    pub fn upload<const D: usize>(
        &self,
        values: Vec<f32>,
        shape: [usize; D],
    ) -> Param<Tensor<B, D>> {
        Param::initialized(
            Default::default(),
            Tensor::from_data(TensorData::new(values, shape), self.device),
        )
    }

    pub fn tensor<const D: usize>(
        &self,
        name: &str,
        shape: [usize; D],
    ) -> Result<Param<Tensor<B, D>>, Error> {
        Ok(self.upload(self.read(name, &shape)?, shape))
    }

    /// A linear with no bias, whose `weight` is `[outputs, inputs]` as in PyTorch.
    pub fn linear_of(&self, weight: &[f32], inputs: usize, outputs: usize) -> Linear<B> {
        Linear {
            weight: self.upload(transpose(weight, outputs, inputs), [inputs, outputs]),
            bias: None,
        }
    }

    pub fn linear(&self, module: &str, inputs: usize, outputs: usize) -> Result<Linear<B>, Error> {
        Ok(self.linear_of(
            &self.read(&format!("{module}.weight"), &[outputs, inputs])?,
            inputs,
            outputs,
        ))
    }

    pub fn linear_with_bias(
        &self,
        module: &str,
        inputs: usize,
        outputs: usize,
    ) -> Result<Linear<B>, Error> {
        Ok(Linear {
            bias: Some(self.tensor(&format!("{module}.bias"), [outputs])?),
            ..self.linear(module, inputs, outputs)?
        })
    }

    pub fn layer_norm(&self, module: &str, width: usize, eps: f64) -> Result<LayerNorm<B>, Error> {
        let mut norm = LayerNormConfig::new(width)
            .with_epsilon(eps)
            .init(self.device);
        norm.gamma = self.tensor(&format!("{module}.weight"), [width])?;
        norm.beta = Some(self.tensor(&format!("{module}.bias"), [width])?);
        Ok(norm)
    }

    pub fn rms_norm(
        &self,
        module: &str,
        width: usize,
        epsilon: f64,
    ) -> Result<burn::nn::RmsNorm<B>, Error> {
        Ok(burn::nn::RmsNorm {
            gamma: self.tensor(&format!("{module}.weight"), [width])?,
            epsilon,
        })
    }
}
