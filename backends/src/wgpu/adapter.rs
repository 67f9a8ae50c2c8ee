//! Finds an adapter, and opens the one device on it that all of a process's runtimes share.

use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use burn_wgpu::{MemoryConfiguration, RuntimeOptions, WgpuDevice, WgpuSetup, init_device};
use cubecl::future::block_on;
use wgpu::{
    Adapter, AdapterInfo, Backends, DeviceType, Features, Instance, InstanceDescriptor,
    InstanceFlags,
};

use super::gpu_memory::GpuMemory;
use super::kernels::{MATRIX_SIDE, MAX_THREADS, SUBGROUP_THREADS};
use crate::device::{GraphicsApi, Platform, ProbeResult};
use crate::{DeviceFact, Error};

/// What Apple's GPUs have. Only the linear on matrix cores uses more.
pub(super) const WORKGROUP_BYTES: u32 = 32 << 10;
pub(super) const MATRIX_WORKGROUP_BYTES: u32 = 48 << 10;
/// That linear has one binding more than `limits.rs` leaves beside the most banks.
const MATRIX_BINDINGS: u32 = 15;
const MATRIX_FEATURES: Features = Features::EXPERIMENTAL_COOPERATIVE_MATRIX
    .union(Features::SHADER_F16)
    .union(Features::SUBGROUP)
    .union(Features::SUBGROUP_BARRIER);

fn unavailable(cause: impl std::fmt::Display) -> Error {
    Error::DeviceUnavailable(format!("{cause}, or use --device cpu"))
}

fn lacks(adapter: &Adapter) -> Option<&'static str> {
    let limits = adapter.limits();
    let needs = [
        (
            adapter.features().contains(Features::SHADER_INT64),
            "64-bit integers",
        ),
        (
            limits.max_compute_invocations_per_workgroup >= MAX_THREADS,
            "workgroups of 256 threads",
        ),
        (
            limits.max_compute_workgroup_storage_size >= WORKGROUP_BYTES,
            "32 KiB of workgroup memory",
        ),
        (
            limits.max_storage_buffers_per_shader_stage >= 8,
            "8 storage buffers",
        ),
    ];
    needs
        .into_iter()
        .find(|(has, _)| !has)
        .map(|(_, need)| need)
}

/// Whether the linear of `kernels/linear/cooperative.rs` can run, and has not been switched off.
fn has_matrix_cores(adapter: &Adapter) -> bool {
    let info = adapter.get_info();
    let side = MATRIX_SIDE as u32;
    let wanted = wgpu::CooperativeMatrixProperties {
        m_size: side,
        n_size: side,
        k_size: side,
        ab_type: wgpu::CooperativeScalarType::F16,
        cr_type: wgpu::CooperativeScalarType::F32,
        saturating_accumulation: false,
    };
    std::env::var_os("ACTORLM_NO_MATRIX_CORES").is_none_or(|value| value.is_empty())
        && adapter.features().contains(MATRIX_FEATURES)
        && adapter.cooperative_matrix_properties().contains(&wanted)
        && [info.subgroup_min_size, info.subgroup_max_size] == [SUBGROUP_THREADS as u32; 2]
        && adapter.limits().max_compute_workgroup_storage_size >= MATRIX_WORKGROUP_BYTES
        && adapter.limits().max_storage_buffers_per_shader_stage >= MATRIX_BINDINGS
}

fn preference(kind: DeviceType) -> u8 {
    match kind {
        DeviceType::DiscreteGpu => 0,
        DeviceType::IntegratedGpu => 1,
        DeviceType::VirtualGpu | DeviceType::Other => 2,
        DeviceType::Cpu => 3,
    }
}

fn search() -> Result<(Instance, Adapter), Error> {
    let api = Platform::HERE.graphics_api();
    let backends = match api {
        GraphicsApi::Metal => Backends::METAL,
        GraphicsApi::Vulkan => Backends::VULKAN,
    };
    let flags = InstanceFlags::empty().with_env();
    let instance = Instance::new(InstanceDescriptor {
        backends,
        flags,
        ..InstanceDescriptor::new_without_display_handle()
    });
    let adapters = block_on(instance.enumerate_adapters(backends)).into_iter();
    let best = adapters.min_by_key(|adapter| {
        (
            lacks(adapter).is_some(),
            preference(adapter.get_info().device_type),
        )
    });
    let best = best.ok_or_else(|| {
        unavailable(format!(
            "there is no {api:?} adapter; install your GPU's {api:?} driver"
        ))
    })?;
    match lacks(&best) {
        Some(need) => Err(unavailable(format!(
            "{} does not have {need}; update its driver",
            best.get_info().name
        ))),
        None => Ok((instance, best)),
    }
}

fn best() -> Result<(Instance, Adapter), Error> {
    static BEST: OnceLock<Result<(Instance, Adapter), Error>> = OnceLock::new();
    BEST.get_or_init(search).clone()
}

pub(crate) fn probe() -> ProbeResult {
    match best().map(|(_, adapter)| adapter.get_info().device_type) {
        Ok(DeviceType::Cpu) => ProbeResult::Software,
        Ok(_) => ProbeResult::Hardware,
        Err(cause) => ProbeResult::Unusable(cause),
    }
}

pub(crate) fn describe() -> Result<Vec<DeviceFact>, Error> {
    let (_, adapter) = best()?;
    let info = adapter.get_info();
    let limits = adapter.limits();
    let subgroups = match adapter.features().contains(Features::SUBGROUP) {
        true => format!(
            "{} to {} threads",
            info.subgroup_min_size, info.subgroup_max_size
        ),
        false => "none".into(),
    };
    Ok(vec![
        DeviceFact::new(
            "adapter",
            format!("{} ({:?}, {:?})", info.name, info.backend, info.device_type),
        ),
        DeviceFact::new("driver", format!("{} {}", info.driver, info.driver_info)),
        DeviceFact::mebibytes("largest buffer", limits.max_buffer_size),
        DeviceFact::mebibytes("largest binding", limits.max_storage_buffer_binding_size),
        DeviceFact::new(
            "workgroup memory",
            format!("{} KiB", limits.max_compute_workgroup_storage_size >> 10),
        ),
        DeviceFact::new(
            "workgroup threads",
            limits.max_compute_invocations_per_workgroup,
        ),
        DeviceFact::new("subgroups", subgroups),
        DeviceFact::new(
            "matrix cores",
            if has_matrix_cores(&adapter) {
                "usable"
            } else {
                "not used"
            },
        ),
    ])
}

pub(super) struct Gpu {
    pub info: AdapterInfo,
    pub device: wgpu::Device,
    pub queue: wgpu::Queue,
    pub burn: WgpuDevice,
    adapter: Adapter,
    lost: Arc<OnceLock<String>>,
}

impl Gpu {
    /// CubeCL keeps a device and a thread for good, so there is one until it is lost.
    pub fn shared() -> Result<Arc<Self>, Error> {
        static SHARED: Mutex<Option<Arc<Gpu>>> = Mutex::new(None);
        let mut shared = SHARED
            .lock()
            .unwrap_or_else(std::sync::PoisonError::into_inner);
        match shared.as_ref().filter(|gpu| gpu.check().is_ok()) {
            Some(gpu) => Ok(gpu.clone()),
            None => Ok(shared.insert(Self::open()?).clone()),
        }
    }

    pub fn open() -> Result<Arc<Self>, Error> {
        let (instance, adapter) = best()?;
        let info = adapter.get_info();
        let mut request = wgpu::DeviceDescriptor {
            required_features: Features::SHADER_INT64,
            required_limits: adapter.limits(),
            memory_hints: wgpu::MemoryHints::MemoryUsage,
            ..Default::default()
        };
        if has_matrix_cores(&adapter) {
            request.required_features |= MATRIX_FEATURES;
            // SAFETY: only this crate's own kernels run on the device, and they load and store whole matrices inside their arrays.
            request.experimental_features = unsafe { wgpu::ExperimentalFeatures::enabled() };
        }
        let opened = block_on(adapter.request_device(&request));
        let (device, queue) = opened.map_err(|cause| {
            unavailable(format!(
                "{} does not open: {cause}; check its driver",
                info.name
            ))
        })?;
        // By default this panics. What burn's thread fails to make shows when it is first used.
        device.on_uncaptured_error(Arc::new(
            |cause| tracing::debug!(%cause, "wgpu reported an error"),
        ));
        let lost = Arc::<OnceLock<String>>::default();
        let note = lost.clone();
        device.set_device_lost_callback(move |reason, text| {
            drop(note.set(format!("it was lost ({reason:?}) {text}")))
        });

        let setup = WgpuSetup {
            instance,
            adapter: adapter.clone(),
            device: device.clone(),
            queue: queue.clone(),
            backend: info.backend,
        };
        let burn = init_device(
            setup,
            RuntimeOptions {
                tasks_max: 1,
                memory_config: MemoryConfiguration::ExclusivePages,
            },
        );
        Ok(Arc::new(Self {
            info,
            device,
            queue,
            burn,
            adapter,
            lost,
        }))
    }

    pub fn has_matrix_cores(&self) -> bool {
        self.device.features().contains(MATRIX_FEATURES)
    }

    pub fn memory(&self) -> GpuMemory {
        GpuMemory::of(&self.adapter, &self.device)
    }

    pub fn check(&self) -> Result<(), Error> {
        self.lost.get().map_or(Ok(()), |cause| {
            Err(Error::DeviceFailed(cause.trim_end().into()))
        })
    }

    /// Runs calls on the device, and turns what wgpu reports of them into an error.
    pub fn guard<T>(&self, calls: impl FnOnce() -> Result<T, Error>) -> Result<T, Error> {
        use wgpu::ErrorFilter::{Internal, OutOfMemory, Validation};
        self.check()?;
        let scopes =
            [Validation, Internal, OutOfMemory].map(|filter| self.device.push_error_scope(filter));
        let outcome = calls();
        let reported: Vec<_> = scopes
            .into_iter()
            .rev()
            .filter_map(|scope| block_on(scope.pop()))
            .collect();
        if !reported.is_empty() {
            // wgpu announces a loss only when the device is polled.
            self.maintain(wgpu::PollType::Poll)?;
        }
        self.check()?;
        match reported.first() {
            None => outcome,
            Some(wgpu::Error::OutOfMemory { .. }) => Err(super::memory::exhausted()),
            Some(cause) => Err(Error::DeviceFailed(cause.to_string())),
        }
    }

    /// Makes all later work on the device fail, and returns the error for the present work.
    pub fn lose(&self, cause: &str) -> Error {
        Error::DeviceFailed(self.lost.get_or_init(|| cause.into()).clone())
    }

    /// Waits for a submission, though no longer than `timeout` and perhaps less, and runs the callbacks of all work that has ended.
    pub fn poll(&self, submission: &wgpu::SubmissionIndex, timeout: Duration) -> Result<(), Error> {
        // Other runtimes on the device cannot submit during a wait, and a loss must not be missed.
        const PATIENCE: Duration = Duration::from_millis(20);
        self.check()?;
        let wait = match timeout {
            Duration::ZERO => wgpu::PollType::Poll,
            _ => wgpu::PollType::Wait {
                submission_index: Some(submission.clone()),
                timeout: Some(timeout.min(PATIENCE)),
            },
        };
        self.maintain(wait)
    }

    fn maintain(&self, wait: wgpu::PollType) -> Result<(), Error> {
        // wgpu reports a device that is lost during the call by panicking.
        let poll = std::panic::AssertUnwindSafe(|| self.device.poll(wait));
        match std::panic::catch_unwind(poll) {
            Ok(Ok(_) | Err(wgpu::PollError::Timeout)) => self.check(),
            Ok(Err(cause)) => Err(Error::DeviceFailed(cause.to_string())),
            Err(_) => Err(Error::DeviceFailed("it was lost".into())),
        }
    }
}
