//! Hashes that identify a model, and everything that decides the bits of its KV.

use half::bf16;
use rayon::prelude::*;
use twox_hash::XxHash3_128;

use super::weights::Source;
use super::{DRAFTER_PREFIX, LM_HEAD, Model};
use crate::Error;

/// Of each tensor, this many evenly spaced runs of up to this many values are read.
const RUNS: usize = 8;
const RUN_VALUES: usize = 256;

/// Matrices are hashed in parallel, in pieces of this many bytes.
const HASHED_PIECE_BYTES: usize = 256 << 10;

/// A hash of every weight, taken as it is loaded, so that a later change to the files cannot fool it.
/// XXH3 keeps up with memory, which a cryptographic hash would not.
#[derive(Default)]
pub(crate) struct WeightsDigest(blake3::Hasher);

impl WeightsDigest {
    /// Runs on the current rayon pool.
    pub(super) fn add_matrix(&mut self, words: &[u32]) {
        let pieces = bytemuck::cast_slice::<_, u8>(words).par_chunks(HASHED_PIECE_BYTES);
        let hashes: Vec<u128> = pieces.map(XxHash3_128::oneshot).collect();
        self.0.update(bytemuck::cast_slice(&hashes));
    }
}

impl Model {
    /// A hash of the tensors' names and shapes, and of samples of their values in bf16. It does not
    /// depend on sharding or on the stored type. It says whose tokens a stored session has; whether
    /// its KV can be used is for the back end's `kv_format` to say.
    ///
    /// Users' snapshots and state folders hold it, so its definition must never change.
    pub fn fingerprint(&self) -> Result<String, Error> {
        let mut tensors: Vec<_> = self
            .without_mtp
            .as_ref()
            .unwrap_or(&self.program)
            .tensors()
            .collect();
        // Release 0.1.0 ignored such a head, and the sessions that it stored must still open.
        tensors.retain(|(name, _)| !(self.has_undeclared_head && *name == LM_HEAD));
        tensors.retain(|(name, _)| !name.starts_with(DRAFTER_PREFIX));
        tensors.sort();
        let mut hasher = blake3::Hasher::new();
        for (name, shape) in tensors {
            let sizes: Vec<_> = shape.iter().map(usize::to_string).collect();
            hasher.update(format!("{name}:{};", sizes.join("x")).as_bytes());
            let Source::Files(checkpoint) = &self.source else {
                continue;
            };
            let tensor = checkpoint.tensor(name, &shape)?;
            let len = shape.iter().product::<usize>();
            let mut run = vec![[0; 2]; RUN_VALUES.min(len)];
            for index in 0..RUNS {
                let start = (len - run.len()) * index / (RUNS - 1);
                tensor.read(start, &mut run, |value| bf16::from_f32(value).to_le_bytes());
                hasher.update(run.as_flattened());
            }
        }
        Ok(hasher.finalize().to_hex()[..32].to_owned())
    }

    /// Names all that decides the bits of KV: the build, the forward pass, the weights and `device`.
    /// `digest` has seen the matrices, and the vectors are added here.
    pub(crate) fn kv_format(
        &self,
        mut digest: WeightsDigest,
        device: &str,
    ) -> Result<String, Error> {
        for vector in self.load_vectors()? {
            digest.0.update(bytemuck::cast_slice(&vector));
        }
        let program = blake3::hash(format!("{:?}", self.program).as_bytes()).to_hex();
        Ok(format!(
            "build {}, program {}, weights {}, {device}",
            env!("ACTORLM_BUILD"),
            &program[..16],
            &digest.0.finalize().to_hex()[..32],
        ))
    }
}
