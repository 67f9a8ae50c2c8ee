//! Tells one model from another, and one way of computing its KV from another.

use half::bf16;

use super::Model;
use super::weights::Source;
use crate::Error;

/// Of each tensor, this many evenly spaced runs of up to this many values are read.
const RUNS: usize = 8;
const RUN_VALUES: usize = 256;

impl Model {
    /// A hash of the tensors' names and shapes, and of samples of their values in bf16. It does not
    /// depend on sharding or on the stored type.
    ///
    /// Users' snapshots and state folders hold it, so its definition must never change.
    pub fn fingerprint(&self) -> Result<String, Error> {
        let mut tensors: Vec<_> = self.program.tensors().collect();
        tensors.sort();
        let mut hasher = blake3::Hasher::new();
        for (name, shape) in tensors {
            let sizes: Vec<_> = shape.iter().map(usize::to_string).collect();
            hasher.update(format!("{name}:{};", sizes.join("x")).as_bytes());
            let Source::Stored(checkpoint) = &self.source else {
                continue;
            };
            let (tensor, len) = (
                checkpoint.tensor(name, shape[shape.len() - 1])?,
                shape.iter().product::<usize>(),
            );
            let mut run = vec![[0; 2]; RUN_VALUES.min(len)];
            for index in 0..RUNS {
                let start = (len - run.len()) * index / (RUNS - 1);
                tensor.read(start, &mut run, |value| bf16::from_f32(value).to_le_bytes());
                hasher.update(run.as_flattened());
            }
        }
        Ok(hasher.finalize().to_hex()[..32].to_owned())
    }

    /// Names all else that decides the bits of KV: the build, the forward pass, and `device`.
    pub(crate) fn kv_format(&self, device: &str) -> String {
        let program = blake3::hash(format!("{:?}", self.program).as_bytes()).to_hex();
        format!(
            "build {}, program {}, {device}",
            env!("ACTORLM_BUILD"),
            &program[..16]
        )
    }
}
