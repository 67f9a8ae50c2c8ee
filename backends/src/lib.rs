//! Everything in actorlm that touches a tensor: model families, checkpoints and device kernels.
//!
//! This crate is internal to `actorlm`, and its interface may change in any release.
//!
//! A family turns a `config.json` into a program, the `plan` module fuses its operations, and a
//! [`Backend`] runs the plan over [`Step`]s. Nothing here knows of sessions, text or async, and this
//! is the only crate with `unsafe` code.

mod backend;
mod budget;
mod cgroup;
mod cpu;
#[cfg(feature = "cuda")]
mod cuda;
mod device;
mod error;
mod facts;
mod families;
mod model;
mod plan;
mod sampling;
mod threads;
mod vision;
#[cfg(feature = "wgpu")]
mod wgpu;

#[cfg(test)]
mod conformance;

pub use backend::{
    Backend, Capacity, Dispatch, DraftMethod, DrafterInfo, Embeddings, FinishedStep,
    FinishedTransfer, ImageInput, ImageRows, Input, PARKING_STREAMS, PageContent, PageId, PagePart,
    PageTable, Sequence, StatePages, StateUpdate, Step, StreamId, Transfer, WorkValidator,
    WorkspaceId, WorkspaceSize,
};
pub use budget::{LoadOptions, host_memory_bytes, return_large_blocks};
pub use device::{Device, DeviceChoice, choose, open};
pub use error::Error;
pub use facts::{DeviceFact, describe};
use model::Program;
pub use model::{
    AttentionWindow, DrafterConfig, KvDtype, KvLayout, KvWindow, MAX_STATE_LAG, Model, PAGE_TOKENS,
    SHARD_INDEX, Weights, gguf_parts, is_gguf, read_json, read_text, refuse_gguf_type, shards_like,
    weight_files,
};
pub use sampling::{
    LATE_MASK, LogitAdjustment, Logprob, MAX_TOP_LOGPROBS, Penalties, SampleRequest, SampledToken,
    SamplingParams,
};
pub use vision::{
    ENCODER_THREADS, EncodeError, ImageFile, ImageFormat, ImagePrompt, MAX_IMAGE_BYTES, Pacer,
    PromptPart, Vision, cache_tower_kernels,
};
