//! Owned handles for the CUDA driver's objects. They are for threads that have entered the
//! [`Context`], and only streams pass between those.

mod memory;
mod tensor_map;

use std::ffi::{CStr, c_void};
use std::marker::PhantomData;
use std::ptr::null_mut;

use bytemuck::Pod;
use cudarc::driver::sys::{self, CUdevice_attribute as Attribute, CUresult};
use cudarc::driver::{DriverError, result};

use crate::Error;
use crate::budget::Ram;
pub(super) use memory::{Allocator, Buffer};
pub(super) use tensor_map::{TensorMap, line_map, tensor_map};

/// An address in device memory, or in mapped host memory.
pub(in crate::cuda) type Address = u64;

impl From<DriverError> for Error {
    fn from(error: DriverError) -> Self {
        match error.0 {
            CUresult::CUDA_ERROR_OUT_OF_MEMORY => {
                Self::Memory("the GPU is out of memory; lower --kv-budget".into())
            }
            code => Self::DeviceFailed(format!("{code:?}")),
        }
    }
}

/// Calls a driver function that writes its result through its first argument.
fn created<T>(create: impl FnOnce(*mut *mut T) -> CUresult) -> Result<*mut T, Error> {
    let mut handle = null_mut();
    create(&raw mut handle).result()?;
    Ok(handle)
}

/// What kernels are built for and sized to.
#[derive(Debug, Clone, Copy)]
pub(in crate::cuda) struct Chip {
    /// Such as 90 for sm_90.
    pub arch: usize,
    /// Whether it has wgmma, which later chips lack too.
    pub is_hopper: bool,
    pub multiprocessors: usize,
    /// The most shared memory that a block can have.
    pub shared_bytes: usize,
}

impl Chip {
    pub fn of(device: sys::CUdevice) -> Result<Self, DriverError> {
        // SAFETY: `device` came from the driver.
        let get =
            |which| unsafe { result::device::get_attribute(device, which) }.map(|v| v as usize);
        let arch = get(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)? * 10
            + get(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
        Ok(Self {
            arch,
            is_hopper: arch == 90,
            multiprocessors: get(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?,
            shared_bytes: get(Attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)?,
        })
    }
}

/// The device's primary context, which burn uses too, made current on this thread.
pub(in crate::cuda) struct Context {
    device: sys::CUdevice,
    pub chip: Chip,
    pub name: String,
    /// Whether the GPU shares the host's memory, as on a Jetson or a DGX Spark.
    pub is_integrated: bool,
    thread_bound: PhantomData<*const ()>,
}

impl Context {
    pub fn enter(index: usize) -> Result<Self, Error> {
        let device = result::device::get(index as i32)?;
        let chip = Chip::of(device)?;
        let name = result::device::get_name(device)?;
        // SAFETY: `device` came from the driver.
        let is_integrated = unsafe {
            result::device::get_attribute(device, Attribute::CU_DEVICE_ATTRIBUTE_INTEGRATED)
        }? != 0;
        // SAFETY: `device` came from the driver, and the context stays retained until drop.
        unsafe { result::ctx::set_current(result::primary_ctx::retain(device)?)? };
        Ok(Self {
            device,
            chip,
            name,
            is_integrated,
            thread_bound: PhantomData,
        })
    }

    pub fn free_bytes(&self) -> Result<u64, Error> {
        // For shared memory the driver knows neither of the page cache, which can be reclaimed, nor of a control group.
        match self.is_integrated {
            true => Ok(Ram::now().available),
            false => Ok(result::mem_get_info()?.0 as u64),
        }
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: balances the retain in `enter`.
        let _ = unsafe { result::primary_ctx::release(self.device) };
    }
}

pub(in crate::cuda) struct Stream(sys::CUstream);

// SAFETY: the driver lets any thread in the context use a stream, and several at once.
unsafe impl Send for Stream {}
// SAFETY: as above.
unsafe impl Sync for Stream {}

impl Stream {
    pub fn new() -> Result<Self, Error> {
        Ok(Self(result::stream::create(
            result::stream::StreamKind::NonBlocking,
        )?))
    }

    pub fn raw(&self) -> sys::CUstream {
        self.0
    }

    pub fn wait_for(&self, event: &Event) -> Result<(), Error> {
        // SAFETY: both handles are live.
        Ok(unsafe { sys::cuStreamWaitEvent(self.0, event.0, 0) }.result()?)
    }

    pub fn synchronize(&self) -> Result<(), Error> {
        // SAFETY: the handle is live.
        Ok(unsafe { result::stream::synchronize(self.0) }?)
    }

    /// Records the launches that `record` makes on this stream, without running them.
    pub fn capture(&self, record: impl FnOnce() -> Result<(), Error>) -> Result<Graph, Error> {
        // SAFETY: the handle is live, the capture is always ended, and the graph is destroyed
        // only after its executable has been made.
        unsafe {
            let mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
            sys::cuStreamBeginCapture_v2(self.0, mode).result()?;
            let recorded = record();
            let graph = created(|graph| sys::cuStreamEndCapture(self.0, graph));
            let executable = graph.and_then(|graph| {
                let executable = created(|out| sys::cuGraphInstantiateWithFlags(out, graph, 0));
                sys::cuGraphDestroy(graph);
                executable.map(Graph)
            });
            recorded.and(executable)
        }
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        // Queued work may use memory that is freed next.
        let _ = self.synchronize();
        // SAFETY: the handle is live and not used again.
        unsafe { sys::cuStreamDestroy_v2(self.0) };
    }
}

pub(in crate::cuda) struct Event(sys::CUevent);

impl Event {
    pub fn new() -> Result<Self, Error> {
        Ok(Self(result::event::create(
            sys::CUevent_flags::CU_EVENT_DISABLE_TIMING,
        )?))
    }

    pub fn record(&self, stream: &Stream) -> Result<(), Error> {
        // SAFETY: both handles are live.
        Ok(unsafe { result::event::record(self.0, stream.0) }?)
    }

    pub fn has_happened(&self) -> Result<bool, Error> {
        // SAFETY: the handle is live.
        match unsafe { sys::cuEventQuery(self.0) } {
            CUresult::CUDA_ERROR_NOT_READY => Ok(false),
            code => Ok(code.result().map(|()| true)?),
        }
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: the handle is live and not used again.
        unsafe { sys::cuEventDestroy_v2(self.0) };
    }
}

pub(in crate::cuda) struct Graph(sys::CUgraphExec);

impl Graph {
    /// # Safety
    /// As for the launches that were captured.
    pub unsafe fn launch(&self, stream: &Stream) -> Result<(), Error> {
        // SAFETY: both handles are live; the rest is the caller's.
        Ok(unsafe { sys::cuGraphLaunch(self.0, stream.0) }.result()?)
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: the handle is live and not used again.
        unsafe { sys::cuGraphExecDestroy(self.0) };
    }
}

/// Host memory that kernels read and write directly. Its owner must leave it alone while they do.
pub(in crate::cuda) struct Mapped<T> {
    start: *mut T,
    len: usize,
}

impl<T: Pod> Mapped<T> {
    pub fn zeroed(len: usize) -> Result<Self, Error> {
        let bytes = size_of::<T>() * len.max(1);
        let flags = sys::CU_MEMHOSTALLOC_DEVICEMAP;
        // SAFETY: the allocation is page-aligned and holds `len` values, and zeros are a valid `T`.
        unsafe {
            let start = created(|start| sys::cuMemHostAlloc(start, bytes, flags))?.cast::<T>();
            start.write_bytes(0, len);
            Ok(Self { start, len })
        }
    }

    /// With unified addressing, which every supported GPU has, this is the host's address.
    pub fn address(&self) -> Address {
        self.start as Address
    }

    pub fn values(&mut self) -> &mut [T] {
        // SAFETY: this owns `len` initialised values.
        unsafe { std::slice::from_raw_parts_mut(self.start, self.len) }
    }
}

impl<T> Drop for Mapped<T> {
    fn drop(&mut self) {
        // SAFETY: the allocation is live and not used again.
        unsafe { sys::cuMemFreeHost(self.start.cast()) };
    }
}

pub(in crate::cuda) struct Module {
    handle: sys::CUmodule,
    chip: Chip,
}

impl Module {
    pub fn load(cubin: &[u8], chip: Chip) -> Result<Self, Error> {
        // SAFETY: `cubin` is whole, as it comes from NVRTC or has passed the cache's checksum.
        let handle = unsafe { result::module::load_data(cubin.as_ptr().cast()) }?;
        Ok(Self { handle, chip })
    }

    /// A kernel with blocks of `threads`. It must not outlive the module.
    pub fn kernel(&self, name: &CStr, threads: usize) -> Result<Kernel, Error> {
        use sys::CUfunction_attribute::*;
        // SAFETY: the module is live.
        let function = unsafe { result::module::get_function(self.handle, name.to_owned()) }?;
        // Kernels can share a multiprocessor only if they split its L1 and shared memory alike.
        // SAFETY: the function is live.
        unsafe {
            sys::cuFuncSetAttribute(
                function,
                CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT,
                100,
            )
        }
        .result()?;
        let starts_early = self.chip.arch >= 90;
        Ok(Kernel {
            function,
            threads,
            shared_bytes: 0,
            starts_early,
        })
    }
}

impl Drop for Module {
    fn drop(&mut self) {
        // SAFETY: the handle is live and not used again.
        unsafe { sys::cuModuleUnload(self.handle) };
    }
}

#[derive(Clone, Copy)]
pub(in crate::cuda) struct Kernel {
    function: sys::CUfunction,
    pub threads: usize,
    pub shared_bytes: usize,
    /// Whether it may start before the previous kernel of its stream has ended (programmatic dependent launch).
    starts_early: bool,
}

/// A kernel's argument. Only plain data qualifies, and `usize` must be narrowed first.
pub(in crate::cuda) trait Argument {}

impl<T: Pod> Argument for T {}

impl Kernel {
    pub fn with_shared_bytes(self, shared_bytes: usize) -> Result<Self, Error> {
        let which = sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
        // SAFETY: the function is live.
        unsafe { sys::cuFuncSetAttribute(self.function, which, shared_bytes as i32) }.result()?;
        Ok(Self {
            shared_bytes,
            ..self
        })
    }

    /// The same kernel, starting only when all before it have ended.
    pub fn without_early_start(self) -> Self {
        Self {
            starts_early: false,
            ..self
        }
    }

    /// # Safety
    /// `arguments` must match the kernel's parameters, and all that it touches through them must
    /// be in bounds and stay allocated until it has ended.
    pub unsafe fn launch(
        &self,
        stream: &Stream,
        grid: [usize; 3],
        arguments: &[&dyn Argument],
    ) -> Result<(), Error> {
        let mut pointers = [null_mut::<c_void>(); 12];
        for (index, argument) in arguments.iter().enumerate() {
            pointers[index] = std::ptr::from_ref(*argument).cast_mut().cast();
        }
        // SAFETY: the attribute is plain data, for which zeros are valid.
        let mut early: sys::CUlaunchAttribute = unsafe { std::mem::zeroed() };
        early.id = sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
        early.value.programmaticStreamSerializationAllowed = 1;
        let config = sys::CUlaunchConfig {
            gridDimX: grid[0] as u32,
            gridDimY: grid[1] as u32,
            gridDimZ: grid[2] as u32,
            blockDimX: self.threads as u32,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: self.shared_bytes as u32,
            hStream: stream.0,
            attrs: &raw mut early,
            numAttrs: self.starts_early.into(),
        };
        // SAFETY: the handles are live and the driver copies the arguments before it returns.
        let code = unsafe {
            sys::cuLaunchKernelEx(&config, self.function, pointers.as_mut_ptr(), null_mut())
        };
        Ok(code.result()?)
    }
}
