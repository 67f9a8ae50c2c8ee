//! Finds a GPU and loads a model onto it.

use cudarc::driver::result;

use super::CudaBackend;
use super::compile::nvrtc_version;
use super::driver::{Chip, Stream};
use super::forward::Loaded;
use super::host_pool::HostPool;
use super::kernels::Kernels;
use super::lane::Lane;
use super::memory::{Allocator, Buffer};
use super::products::Products;
use super::transfer::{Movers, Pools};
use crate::budget::{Ram, announce};
use crate::model::WeightsDigest;
use crate::threads::Threads;
use crate::{Capacity, Error, LaneShape, LoadOptions, Model, PAGE_TOKENS, PARKING_STREAMS};

const MAX_ROWS: usize = 512;
const PREFILL_TOKENS: usize = 2048;
const NARROW_LANES: usize = 6;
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

/// Makes random weights where they are needed, which for a large model saves most of the start.
fn make_up_matrices(
    model: &Model,
    allocator: &Allocator,
    kernels: &Kernels,
) -> Result<Vec<Buffer>, Error> {
    let matrices = model
        .program
        .matrices
        .iter()
        .zip((0..).map_while(|index| model.made_up(index)));
    matrices
        .map(|(matrix, (key, bound))| {
            let [live, len] =
                [matrix.rows(), matrix.padded_rows()].map(|rows| (rows * matrix.cols / 4) as u64);
            let buffer = allocator.reserve(8 * len as usize)?;
            // SAFETY: these are the arguments of `make_up`, and the buffer holds `len` groups.
            unsafe {
                kernels.make_up.launch(
                    &allocator.stream,
                    [1024, 1, 1],
                    &[&buffer.address, &live, &len, &key, &bound],
                )
            }?;
            allocator.stream.synchronize().map(|()| buffer)
        })
        .collect()
}

impl CudaBackend {
    /// Loads onto a device that has passed [`probe`].
    pub fn open(
        index: usize,
        model: &Model,
        options: &LoadOptions,
        progress: &dyn Fn(u64, u64),
    ) -> Result<Self, Error> {
        let program = &model.program;
        let allocator = Allocator::new(index)?;
        let context = &allocator.context;
        let threads = Threads::start(options.threads)?;
        // Refuses what cannot fit before the slow part.
        announce(
            program,
            options.pool_pages(program, program.room_beside_weights(context.free_bytes()?)?)?,
        );
        let host_pages = options.host_pages(program, Ram::now())?;
        let widest = LaneShape {
            rows: MAX_ROWS,
            prefill_tokens: options.prefill_chunk.unwrap_or(PREFILL_TOKENS),
        };
        let kernels = Kernels::load(program, context.chip, widest.tokens(), &threads.pool)?;
        tracing::debug!("loaded the kernels");
        let products = Products::new(program, widest, &allocator, &kernels)?;
        let mut digest = WeightsDigest::default();
        let matrices = match model.made_up(0) {
            Some(_)
                if program
                    .matrices
                    .iter()
                    .all(|matrix| matrix.coding.is_none()) =>
            {
                make_up_matrices(model, &allocator, &kernels)?
            }
            _ => model.load_matrices(&threads.pool, progress, &mut digest, |matrix, rows| {
                match matrix.coding {
                    Some(coding) => allocator.upload(
                        &threads
                            .pool
                            .install(|| super::coded::arrange(matrix, coding, &rows)),
                    ),
                    None => allocator.upload(&rows),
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
        let shapes = widest.with_narrow_lanes(NARROW_LANES);
        let lanes = shapes
            .iter()
            .map(|&shape| Lane::new(&allocator, program, shape, options.max_context));
        let lanes = lanes.collect::<Result<_, _>>()?;
        let streams = MAX_STREAMS.min(options.max_sessions) + PARKING_STREAMS;
        let last_sampled = allocator.zeroed(streams * size_of::<u32>())?;

        let slot_bytes = program.kv.slot_len * 2;
        // One buffer has a largest size, and a position in the pool must fit 32 bits.
        let most_pages = (allocator.max_bytes() / slot_bytes).min(u32::MAX as usize / PAGE_TOKENS);
        let room = context
            .free_bytes()?
            .saturating_sub(streams as u64 * STREAM_BYTES);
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
        Ok(Self {
            capacity: Capacity {
                device: format!("cuda:{index} ({})", context.name),
                vocab_size: program.vocab_size,
                max_context: options.max_context,
                expert_layers: program.experts().count(),
                kv: program.kv.clone(),
                kv_format: model.kv_format(
                    digest,
                    &format!("{}, NVRTC {:?}", context.name, nvrtc_version()),
                )?,
                pages,
                host_pages,
                unified_memory: false,
                streams,
                lanes: shapes,
                doubling_tokens: if program.routing.is_some() { 6 } else { 100 },
                default_dispatch: crate::Dispatch::Batched,
                batching_fault: None,
            },
            step_stream: Stream::new()?,
            session_streams: (0..streams).map(|_| None).collect(),
            movers: Movers::start(index, pools)?,
            in_flight: Vec::new(),
            lanes,
            loaded: Loaded {
                program: program.clone(),
                chip: context.chip,
                kernels,
                products,
                matrices,
                vectors,
                vector_offsets,
                frequencies,
                kv_buffers,
                last_sampled,
            },
            _allocator: allocator,
        })
    }
}
