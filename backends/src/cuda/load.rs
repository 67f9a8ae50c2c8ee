//! Finds a GPU and loads a model onto it.

use cudarc::driver::result;

use super::driver::{Allocator, Buffer, Chip, Context, Stream};
use super::forward::LoadedModel;
use super::gemm::{Gemms, quantized::Records};
use super::jit::{Kernels, nvrtc_version};
use super::transfer::{HostPool, Pools, TransferThreads};
use super::workspace::Workspace;
use super::{CudaBackend, TARGET};
use crate::backend::{Checked, sampled_slots};
use crate::budget::{Ram, log_memory_use};
use crate::model::{RandomInit, STATE_RING, WeightFormat, WeightsDigest};
use crate::plan::Plan;
use crate::threads::Threads;
use crate::{
    Capacity, DeviceFact, Error, LoadOptions, Model, PAGE_TOKENS, PARKING_STREAMS, Program,
    WorkspaceSize,
};

const MAX_SEQUENCES: usize = 512;
const PREFILL_TOKENS: usize = 2048;
const NARROW_WORKSPACES: usize = 6;
const MAX_STREAMS: usize = 1024;
/// What the driver takes for each stream, rounded up.
const STREAM_BYTES: u64 = 600 << 10;

/// Checks that device `index` can be used. cudarc panics on a missing library, so this comes first.
pub(crate) fn probe(index: usize) -> Result<(), Error> {
    let unavailable =
        |cause: String| Error::DeviceUnavailable(format!("{cause}, or use --device cpu"));
    let no_driver = |error: cudarc::driver::DriverError| {
        unavailable(format!(
            "CUDA does not start ({:?}); check the GPU with nvidia-smi",
            error.0
        ))
    };
    // SAFETY: this only tries to load NVIDIA's library.
    if !unsafe { cudarc::driver::sys::is_culib_present() } {
        return Err(unavailable(
            "libcuda was not found; install NVIDIA's driver".into(),
        ));
    }
    result::init().map_err(no_driver)?;
    let count = result::device::get_count().map_err(no_driver)? as usize;
    if index >= count {
        return Err(unavailable(format!(
            "there is no cuda:{index}; name an index below {count}"
        )));
    }
    let arch = result::device::get(index as i32)
        .and_then(Chip::of)
        .map_err(no_driver)?
        .arch;
    if arch < 80 {
        return Err(unavailable(format!(
            "cuda:{index} is sm_{arch}; use a GPU of sm_80 or newer"
        )));
    }
    // SAFETY: as above.
    if !unsafe { cudarc::nvrtc::sys::is_culib_present() } {
        return Err(unavailable(
            "libnvrtc was not found; install NVRTC and put its folder in LD_LIBRARY_PATH".into(),
        ));
    }
    Ok(())
}

/// Describes a device that has passed [`probe`].
pub(crate) fn describe(index: usize) -> Result<Vec<DeviceFact>, Error> {
    let context = Context::enter(index)?;
    let chip = context.chip;
    let mut driver = 0;
    // SAFETY: the pointer is to a live integer.
    unsafe { cudarc::driver::sys::cuDriverGetVersion(&raw mut driver) }.result()?;
    let (major, minor) = nvrtc_version();
    // SAFETY: this only tries to load NVIDIA's library.
    let has_cublaslt = unsafe { cudarc::cublaslt::sys::is_culib_present() };
    Ok(vec![
        DeviceFact::new("card", format!("{} (sm_{})", context.name, chip.arch)),
        DeviceFact::new("multiprocessors", chip.multiprocessors),
        DeviceFact::new("shared memory", format!("{} KiB", chip.shared_bytes >> 10)),
        DeviceFact::mebibytes("free memory", context.free_bytes()?),
        DeviceFact::new(
            "driver",
            format!("for CUDA {}.{}", driver / 1000, driver % 1000 / 10),
        ),
        DeviceFact::new("NVRTC", format!("{major}.{minor}")),
        DeviceFact::new("cuBLASLt", if has_cublaslt { "found" } else { "not found" }),
    ])
}

/// Generates random bf16 weights on the device, which for a large model saves most of the start.
fn random_matrices(
    program: &Program,
    inits: Vec<RandomInit>,
    allocator: &Allocator,
    kernels: &Kernels,
) -> Result<Vec<Buffer>, Error> {
    let mut buffers = Vec::new();
    for (matrix, init) in program.matrices.iter().zip(inits) {
        // The kernel counts groups of four values.
        let live = (matrix.rows() * matrix.cols / 4) as u64;
        let len = (matrix.padded_rows() * matrix.cols / 4) as u64;
        let buffer = allocator.reserve(8 * len as usize)?;
        // SAFETY: these are the arguments of `random_init`, and the buffer holds `len` groups.
        unsafe {
            kernels.random_init.launch(
                &allocator.stream,
                [1024, 1, 1],
                &[&buffer.address, &live, &len, &init.key, &init.bound],
            )
        }?;
        allocator.stream.synchronize()?;
        buffers.push(buffer);
    }
    Ok(buffers)
}

impl CudaBackend {
    /// Loads onto a device that has passed [`probe`].
    pub fn open(
        index: usize,
        model: &Model,
        options: &LoadOptions,
        progress: &dyn Fn(u64, u64),
    ) -> Result<Checked<Self>, Error> {
        Self::load(Allocator::new(index)?, index, model, options, progress)
    }

    /// Loads with the kernels of chips other than Hopper, so that one card can test both kinds.
    #[cfg(test)]
    pub fn open_without_wgmma(
        model: &Model,
        options: &LoadOptions,
    ) -> Result<Checked<Self>, Error> {
        let mut allocator = Allocator::new(0)?;
        allocator.context.chip.is_hopper = false;
        Self::load(allocator, 0, model, options, &|_, _| ())
    }

    fn load(
        allocator: Allocator,
        index: usize,
        model: &Model,
        options: &LoadOptions,
        progress: &dyn Fn(u64, u64),
    ) -> Result<Checked<Self>, Error> {
        let program = &model.program;
        let plan = Plan::new(program, TARGET)?;
        let context = &allocator.context;
        let threads = Threads::start(options.threads)?;
        // Refuses what cannot fit before the slow part.
        log_memory_use(
            program,
            options.pool_pages(program, program.room_beside_weights(context.free_bytes()?)?)?,
        );
        // A host budget that is too large is refused here too, though its pool is sized later.
        let ram = Ram::now();
        options.host_pages(program, ram)?;
        let asked = WorkspaceSize {
            sequences: MAX_SEQUENCES,
            prefill_tokens: options.prefill_chunk.unwrap_or(PREFILL_TOKENS),
        };
        let sizes = asked.with_single_sequence_workspaces(NARROW_WORKSPACES, program);
        let widest = sizes[0];
        let kernels = Kernels::load(program, &plan, context.chip, widest.tokens(), &threads.pool)?;
        tracing::debug!("loaded the kernels");
        let gemms = Gemms::new(program, &plan, widest, &allocator, &kernels)?;
        let mut digest = WeightsDigest::default();
        let is_bf16 = program
            .matrices
            .iter()
            .all(|matrix| matrix.format == WeightFormat::Bf16);
        let matrices = match model.random_inits() {
            Some(inits) if is_bf16 => random_matrices(program, inits, &allocator, &kernels)?,
            _ => model.load_matrices(&threads.pool, progress, &mut digest, |matrix, rows| {
                match matrix.format {
                    WeightFormat::Bf16 => allocator.upload(&rows),
                    format => {
                        let records = Records::new(context.chip, format);
                        allocator.upload(&threads.pool.install(|| records.arrange(matrix, &rows)))
                    }
                }
            })?,
        };
        tracing::debug!("loaded the weights");
        let mut vectors = Vec::new();
        let mut vector_offsets = Vec::new();
        for vector in model.load_vectors()? {
            // Kernels read four values at a time.
            vectors.resize(vectors.len().next_multiple_of(4), 0.0);
            vector_offsets.push(size_of_val(&vectors[..]) as u64);
            vectors.extend(vector);
        }
        let vectors = allocator.upload(&vectors)?;
        let frequencies = program
            .ropes
            .iter()
            .map(|rope| allocator.upload(&rope.frequencies));
        let frequencies = frequencies.collect::<Result<_, _>>()?;
        let workspaces = sizes
            .iter()
            .map(|&size| Workspace::new(&allocator, program, &plan, size, options.max_context));
        let workspaces = workspaces.collect::<Result<_, _>>()?;
        let streams = MAX_STREAMS.min(options.max_sessions) + PARKING_STREAMS;
        let last_sampled = allocator.zeroed(sampled_slots(streams, &sizes) * size_of::<u32>())?;
        let states =
            allocator.zeroed(streams * STATE_RING * program.state_width() * size_of::<f32>())?;

        let slot_bytes = program.kv.slot_len * 2;
        // One buffer has a largest size, and a position in the pool must fit 32 bits.
        let most_pages = (allocator.max_bytes() / slot_bytes).min(u32::MAX as usize / PAGE_TOKENS);
        let room = context
            .free_bytes()?
            .saturating_sub(streams as u64 * STREAM_BYTES);
        let (room, host_pages) = options.split_room(program, room, ram, context.is_integrated)?;
        let pages = options.pool_pages(
            program,
            room.min((most_pages * program.kv.page_bytes()) as u64),
        )?;
        let kv_buffers = (0..program.kv.depth).map(|_| allocator.reserve(pages * slot_bytes));
        let kv_buffers = kv_buffers.collect::<Result<Vec<_>, _>>()?;
        let pools = Pools {
            program: program.clone(),
            buffers: kv_buffers.iter().map(|buffer| buffer.address).collect(),
            device_pages: pages,
            host: HostPool::new(host_pages, program.kv.page_bytes()),
        };
        let capacity = Capacity {
            device: format!("cuda:{index} ({})", context.name),
            vocab_size: program.vocab_size,
            max_context: options.max_context,
            expert_layers: program.expert_layers(),
            kv: program.kv.clone(),
            kv_format: model.kv_format(
                digest,
                &format!("{}, NVRTC {:?}", context.name, nvrtc_version()),
            )?,
            pages,
            host_pages,
            unified_memory: false,
            streams,
            workspaces: sizes,
            samples_in_slices: true,
            doubling_tokens: if program.moes.is_empty() { 100 } else { 6 },
            drafter: program.drafter_info(),
            image_input: program.image_input,
            default_dispatch: crate::Dispatch::Batched,
            batch_invariance_fault: None,
        };
        let backend = Self {
            step_stream: Stream::new()?,
            session_streams: (0..streams).map(|_| None).collect(),
            transfer_threads: TransferThreads::start(index, pools)?,
            in_flight: Vec::new(),
            unsampled: Vec::new(),
            oldest_started: std::time::Instant::now(),
            workspaces,
            loaded: LoadedModel {
                program: program.clone(),
                plan,
                chip: context.chip,
                kernels,
                gemms,
                matrices,
                vectors,
                vector_offsets,
                frequencies,
                kv_buffers,
                last_sampled,
                states,
            },
            _allocator: allocator,
        };
        Ok(Checked::new(capacity, backend))
    }
}
