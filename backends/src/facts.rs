//! What a bug report should say of a device: its name, its limits and the libraries that were found for it.

use crate::budget::Ram;
use crate::cpu::Isa;
use crate::{Device, Error, choose};

/// One line of a device's description. Names and values are for people, and may change in any release.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct DeviceFact {
    /// What is described, such as `driver`.
    pub name: &'static str,
    /// What was found.
    pub value: String,
}

impl DeviceFact {
    pub(crate) fn new(name: &'static str, value: impl ToString) -> Self {
        Self {
            name,
            value: value.to_string(),
        }
    }

    pub(crate) fn mebibytes(name: &'static str, bytes: u64) -> Self {
        Self::new(name, format!("{} MiB", bytes >> 20))
    }
}

/// Describes a device without loading a model, or says why it cannot be used.
pub fn describe(device: Device) -> Result<Vec<DeviceFact>, Error> {
    match choose(device)?.device {
        #[cfg(feature = "cuda")]
        Device::Cuda(index) => crate::cuda::describe(index),
        #[cfg(feature = "wgpu")]
        Device::Wgpu => crate::wgpu::describe(),
        _ => {
            let ram = Ram::now();
            Ok(vec![
                DeviceFact::new("instructions", Isa::available()[0].name()),
                DeviceFact::new(
                    "cores",
                    std::thread::available_parallelism().map_or(1, usize::from),
                ),
                DeviceFact::mebibytes("memory", ram.total),
                DeviceFact::mebibytes("available memory", ram.available),
            ])
        }
    }
}
