//! Works out what fits an adapter, and loads a model onto it.

use std::collections::VecDeque;
use std::sync::Arc;

use rayon::prelude::*;

use super::WgpuBackend;
use super::adapter::Gpu;
use super::gpu_memory::GpuMemory;
use super::kernels::PANEL_ROWS;
use super::launches::{Launches, TARGET};
use super::limits::Limits;
use super::memory::{Allocator, Buffer};
use super::pipelines::Pipelines;
use super::stream::Stream;
use super::tiling::{TileSize, Tiling};
use super::transfer::TransferWorker;
use super::workspace::{Workspace, buffer_sizes};
use crate::backend::batch_invariance::sample_after_prompt;
use crate::backend::{Checked, sampled_slots};
use crate::budget::{Ram, log_memory_use};
use crate::model::WeightsDigest;
use crate::model::{STATE_RING, padded};
use crate::plan::Plan;
use crate::threads::Threads;
use crate::{
    Capacity, Dispatch, Error, LoadOptions, LogitAdjustment, Model, PARKING_STREAMS, Program,
    WorkspaceSize,
};

const MAX_SEQUENCES: usize = 64;
const PREFILL_TOKENS: usize = 512;
const NARROW_WORKSPACES: usize = 2;
/// A drafter may keep some of each stream's states, which are all allocated at the start.
const MAX_STREAMS_WITH_STATES: usize = 256;

/// All that steps and transfers share.
pub(super) struct LoadedModel {
    pub program: Program,
    pub limits: Limits,
    pub tiling: Tiling,
    pub plan: Plan,
    pub launches: Launches,
    pub pipelines: Pipelines,
    /// Each in shards of whole rows.
    pub matrices: Vec<Vec<Buffer>>,
    pub vectors: Vec<Buffer>,
    /// Each of the pool's buffers, in banks of whole pages.
    pub kv_banks: Vec<Vec<Buffer>>,
    pub last_sampled: Buffer,
    pub states: Buffer,
    /// Declared last, as it frees what has been dropped.
    pub allocator: Allocator,
}

fn workspace_sizes(
    program: &Program,
    plan: &Plan,
    options: &LoadOptions,
    limits: Limits,
    tiling: Tiling,
) -> Result<Vec<WorkspaceSize>, Error> {
    // A sample can have an adjustment for every token, a spare and a mask.
    let vocab_size = padded(program.vocab_size);
    let rows = limits.fitting(
        (vocab_size + 1 + vocab_size.div_ceil(128)) * size_of::<LogitAdjustment>(),
        "one session's penalties",
    )?;
    let widest = WorkspaceSize {
        sequences: rows.min(MAX_SEQUENCES),
        prefill_tokens: options.prefill_chunk.unwrap_or(PREFILL_TOKENS),
    };
    let sizes = widest.with_single_sequence_workspaces(NARROW_WORKSPACES, program);
    for (_, bytes) in buffer_sizes(program, plan, tiling, sizes[0], options.max_context) {
        limits.fitting(bytes, "one step's values")?;
    }
    Ok(sizes)
}

/// The pages on the device and on the host.
pub(super) fn budget(
    program: &Program,
    options: &LoadOptions,
    scratch_bytes: u64,
    memory: GpuMemory,
    ram: Ram,
) -> Result<(usize, usize), Error> {
    let page_bytes = program.kv.page_bytes() as u64;
    let room = program.room_beside_weights(
        memory
            .free_bytes
            .unwrap_or(ram.available)
            .saturating_sub(scratch_bytes),
    )?;
    let (room, host_pages) = options.split_room(program, room, ram, memory.is_shared)?;
    // The pool is taken whole at the start, and wgpu cannot tell what other programs use.
    let room = if options.kv_budget.is_some() {
        room
    } else {
        (room / 2).max(room.min(2 * page_bytes))
    };
    Ok((options.pool_pages(program, room)?, host_pages))
}

/// Transposes each panel of a matrix's rows, as `kernels/weights.rs` reads them.
fn arrange_in_panels(rows: &mut [u32], row_words: usize) {
    let panels = rows.par_chunks_mut(PANEL_ROWS * row_words);
    panels.for_each_init(Vec::new, |copy, panel| {
        panel.clone_into(copy);
        for (word, line) in panel.chunks_mut(PANEL_ROWS).enumerate() {
            for (row, value) in line.iter_mut().enumerate() {
                *value = copy[row * row_words + word];
            }
        }
    });
}

/// Reads one prompt with each build of the kernels, and finds one that the driver's compiler has given other bits than the plain build.
fn differing_build(backend: &mut Checked<WgpuBackend>) -> Result<Option<TileSize>, Error> {
    let mut samples = Vec::new();
    for size in TileSize::ALL {
        backend.executor_mut().loaded.tiling.only = Some(size);
        samples.push(sample_after_prompt(backend)?);
    }
    backend.executor_mut().loaded.tiling.only = None;
    let plain = &samples[TileSize::PLAIN as usize];
    let mut builds = TileSize::ALL.into_iter().zip(&samples);
    Ok(builds
        .find(|(_, sample)| *sample != plain)
        .map(|(build, _)| build))
}

/// If any build differs, the plain one serves all steps.
pub(super) fn keep_exact_builds(
    mut backend: Checked<WgpuBackend>,
) -> Result<Checked<WgpuBackend>, Error> {
    if backend.executor_mut().loaded.tiling.only.is_none()
        && let Some(build) = differing_build(&mut backend)?
    {
        tracing::warn!(
            ?build,
            "this driver gives a build of the kernels other bits, so only the plain one is used, which is slower"
        );
        backend.executor_mut().loaded.tiling.only = Some(TileSize::PLAIN);
    }
    Ok(backend)
}

/// Gives up a model on matrix cores if the driver cannot build its kernels, or gives them different bits.
pub(super) fn keep_if_exact(
    loaded: Result<Checked<WgpuBackend>, Error>,
) -> Result<Option<Checked<WgpuBackend>>, Error> {
    let checked = loaded.and_then(|mut backend| Ok((differing_build(&mut backend)?, backend)));
    let cause = match checked {
        Ok((None, backend)) => return Ok(Some(backend)),
        Ok((Some(build), _)) => format!("the build {build:?} gives other bits"),
        Err(Error::DeviceFailed(cause)) => cause,
        Err(refusal) => return Err(refusal),
    };
    tracing::warn!(
        cause,
        "matrix cores are not used with this driver, so prompts are slower"
    );
    Ok(None)
}

impl WgpuBackend {
    pub fn open(
        model: &Model,
        options: &LoadOptions,
        progress: &dyn Fn(u64, u64),
    ) -> Result<Checked<Self>, Error> {
        let gpu = Gpu::shared()?;
        let limits = Limits::of(&gpu.device.limits());
        let load = |tiling| Self::load(gpu.clone(), limits, tiling, model, options, progress);
        let mut on_matrix_cores = None;
        if gpu.has_matrix_cores() {
            on_matrix_cores = keep_if_exact(load(Tiling::MATRIX_CORES))?;
        }
        let mut backend = match on_matrix_cores {
            Some(backend) => backend,
            None => keep_exact_builds(load(Tiling::of(&gpu.info))?)?,
        };
        backend.check_batch_invariance()?;
        Ok(backend)
    }

    pub(super) fn load(
        gpu: Arc<Gpu>,
        limits: Limits,
        tiling: Tiling,
        model: &Model,
        options: &LoadOptions,
        progress: &dyn Fn(u64, u64),
    ) -> Result<Checked<Self>, Error> {
        let program = &model.program;
        let plan = Plan::new(program, TARGET)?;
        let sizes = workspace_sizes(program, &plan, options, limits, tiling)?;
        let scratch = sizes
            .iter()
            .flat_map(|&size| buffer_sizes(program, &plan, tiling, size, options.max_context))
            .map(|(_, bytes)| bytes);
        let (pages, host_pages) = budget(
            program,
            options,
            scratch.sum::<usize>() as u64,
            gpu.memory(),
            Ram::now(),
        )?;
        let max_pages = limits.max_pages(program)?;
        if pages > max_pages && options.kv_budget.is_some() {
            let most = (max_pages * program.kv.page_bytes()) >> 20;
            return Err(Error::Memory(format!(
                "this adapter can bind at most {most} MiB of this model's KV; lower --kv-budget"
            )));
        }
        let pages = pages.min(max_pages);
        log_memory_use(program, pages);
        let pool = limits.pool(program, pages);
        let mut streams = options.max_sessions.min(pages) + PARKING_STREAMS;
        let ring_bytes = size_of::<f32>() * STATE_RING * program.state_width();
        if ring_bytes > 0 {
            streams = streams.min(MAX_STREAMS_WITH_STATES);
        }
        let launches = Launches::new(program, &plan, limits, tiling, pool)?;

        let wgpu::AdapterInfo {
            name,
            backend: api,
            driver,
            driver_info,
            ..
        } = gpu.info.clone();
        let allocator = Allocator::new(gpu);
        let threads = Threads::start(options.threads)?;
        let mut digest = WeightsDigest::default();
        let matrices = model.load_matrices(
            &threads.pool,
            progress,
            &mut digest,
            |matrix, mut values| {
                threads
                    .pool
                    .install(|| arrange_in_panels(&mut values, matrix.row_words()));
                let upload = |rows: std::ops::Range<usize>| {
                    allocator.upload(
                        &values[rows.start * matrix.row_words()..rows.end * matrix.row_words()],
                    )
                };
                limits.shards(matrix)?.into_iter().map(upload).collect()
            },
        )?;
        let vectors = model
            .load_vectors()?
            .iter()
            .map(|vector| allocator.upload(vector))
            .collect::<Result<_, _>>()?;
        let banks = || {
            (0..pool.banks)
                .map(|_| allocator.reserve(2 * pool.bank_pages * pool.slot_len))
                .collect()
        };
        let kv_banks = (0..program.kv.depth)
            .map(|_| banks())
            .collect::<Result<_, Error>>()?;
        let last_sampled = allocator.reserve(4 * sampled_slots(streams, &sizes))?;
        let states = allocator.reserve((streams * ring_bytes).max(4))?;
        let pipelines = Pipelines::default();
        let mut loaded = LoadedModel {
            program: program.clone(),
            limits,
            tiling,
            plan,
            launches,
            pipelines,
            matrices,
            vectors,
            kv_banks,
            last_sampled,
            states,
            allocator,
        };

        let workspaces = sizes
            .iter()
            .map(|&size| Workspace::new(&mut loaded, size, options.max_context));
        let backend = Self {
            workspaces: workspaces.collect::<Result<_, _>>()?,
            worker: TransferWorker::new(&mut loaded, pages, host_pages)?,
            in_flight: VecDeque::new(),
            unsampled: Vec::new(),
            streams: (0..=streams).map(|_| Stream::default()).collect(),
            loaded,
        };
        let cores = if tiling.on_matrix_cores {
            ", matrix cores"
        } else {
            ""
        };
        let capacity = Capacity {
            device: format!("wgpu ({name}, {api:?}{cores})"),
            vocab_size: program.vocab_size,
            max_context: options.max_context,
            expert_layers: program.expert_layers(),
            kv: program.kv.clone(),
            kv_format: model.kv_format(
                digest,
                &format!("{name}, {api:?}, {driver} {driver_info}{cores}"),
            )?,
            pages,
            host_pages,
            unified_memory: false,
            streams,
            workspaces: sizes,
            samples_in_slices: false,
            doubling_tokens: 8,
            drafter: program.drafter_info(),
            image_input: program.image_input,
            default_dispatch: Dispatch::Serial,
            batch_invariance_fault: None,
        };
        Ok(Checked::new(capacity, backend))
    }
}
