//! How much memory the driver lets a GPU use, which wgpu does not pass on.

use wgpu::{Adapter, DeviceType};

#[derive(Debug, Clone, Copy)]
pub(super) struct GpuMemory {
    /// What may still be allocated. `None` where only the host's available memory says so.
    pub free_bytes: Option<u64>,
    /// Whether it is the host's memory too.
    pub is_shared: bool,
}

impl GpuMemory {
    pub fn of(adapter: &Adapter, device: &wgpu::Device) -> Self {
        Self {
            free_bytes: free_bytes(adapter, device),
            is_shared: adapter.get_info().device_type != DeviceType::DiscreteGpu,
        }
    }
}

/// The largest heap on a discrete card.
#[cfg(not(target_vendor = "apple"))]
fn free_bytes(adapter: &Adapter, _: &wgpu::Device) -> Option<u64> {
    const DEVICE_LOCAL: u32 = 1;
    // SAFETY: the handles are live while `adapter` is, and are only asked for their properties.
    let memory = unsafe {
        adapter.as_hal::<wgpu::hal::api::Vulkan>().map(|vulkan| {
            let instance = vulkan.shared_instance().raw_instance();
            instance.get_physical_device_memory_properties(vulkan.raw_physical_device())
        })
    };
    let heaps = memory
        .iter()
        .flat_map(|memory| memory.memory_heaps_as_slice());
    let own = heaps.filter(|heap| heap.flags.as_raw() & DEVICE_LOCAL != 0);
    let largest = own.map(|heap| heap.size).max();
    largest.filter(|_| adapter.get_info().device_type == DeviceType::DiscreteGpu)
}

/// What this process has left of Metal's recommended working set. The host's available memory is no guide on macOS: it leaves out
/// what the system would compress or drop, and it can be more than the GPU may keep resident.
#[cfg(target_vendor = "apple")]
fn free_bytes(_: &Adapter, device: &wgpu::Device) -> Option<u64> {
    use objc2_metal::MTLDevice;
    // SAFETY: the handle is live while `device` is, and is only asked for its properties.
    let metal = unsafe { device.as_hal::<wgpu::hal::api::Metal>() }?;
    let raw = metal.raw_device();
    Some(
        raw.recommendedMaxWorkingSetSize()
            .saturating_sub(raw.currentAllocatedSize() as u64),
    )
}
