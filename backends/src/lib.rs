//! Everything in actorlm that touches a tensor: model families, checkpoints and device kernels.
//!
//! A family turns a `config.json` into a [`Program`]. A [`Backend`] runs that program over
//! [`Step`]s. Nothing here knows of sessions, text or async, and this is the only crate with
//! `unsafe` code.

mod backend;
mod budget;
mod cgroup;
mod cpu;
#[cfg(feature = "cuda")]
mod cuda;
mod device;
mod error;
#[cfg(any(feature = "wgpu", test))]
mod exactness;
mod families;
mod model;
mod sampling;
mod step;
mod threads;
mod transfer;
#[cfg(feature = "wgpu")]
mod wgpu;

#[cfg(test)]
mod conformance;

pub use backend::{Backend, Capacity, Finished, LaneShape, PARKING_STREAMS};
pub use budget::{LoadOptions, host_memory_bytes, return_large_blocks};
pub use device::{Choice, Device, choose, open};
pub use error::Error;
pub use model::{
    KvDtype, KvLayout, KvWindow, Model, PAGE_TOKENS, Program, SHARD_INDEX, Sight, Weights,
    read_json, read_text, refuse_format, weight_files,
};
pub use sampling::{Adjustment, Draw, Logprob, MAX_TOP_LOGPROBS, Penalties, Sampled, Sampler};
pub use step::{Dispatch, Input, LaneId, PageId, PageSpan, Row, Step, StreamId};
pub use transfer::{PagePart, Transfer, Transferred};
