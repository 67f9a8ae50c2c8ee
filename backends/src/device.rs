//! Choosing a device and loading a model onto it.

use std::fmt;
use std::str::FromStr;

use crate::cpu::{CpuBackend, Isa};
use crate::{Backend, Error, LoadOptions, Model};

/// Where a model runs.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Default)]
#[non_exhaustive]
pub enum Device {
    /// The first CUDA device if it is compiled in and usable, else the CPU.
    #[default]
    Auto,
    /// The CPU, on all cores that the process may use.
    Cpu,
    /// The NVIDIA GPU with this index. Needs the `cuda` feature.
    Cuda(usize),
}

impl FromStr for Device {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        match name {
            "auto" => Ok(Self::Auto),
            "cpu" => Ok(Self::Cpu),
            "cuda" => Ok(Self::Cuda(0)),
            _ => name
                .strip_prefix("cuda:")
                .and_then(|index| index.parse().ok())
                .map(Self::Cuda)
                .ok_or_else(|| format!("no back end for {name:?}; use auto, cpu, cuda or cuda:N")),
        }
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Auto => f.write_str("auto"),
            Self::Cpu => f.write_str("cpu"),
            Self::Cuda(index) => write!(f, "cuda:{index}"),
        }
    }
}

impl Device {
    /// Checks that the device is there, and turns `Auto` into a real one.
    pub fn resolve(self) -> Result<Self, Error> {
        match self {
            Self::Cpu => Ok(self),
            Self::Cuda(index) => probe_cuda(index).map(|()| self),
            Self::Auto => Self::Cuda(0).resolve().or_else(|reason| {
                if cfg!(feature = "cuda") {
                    tracing::warn!("running on the CPU: {reason}");
                }
                Ok(Self::Cpu)
            }),
        }
    }
}

#[cfg(feature = "cuda")]
use crate::cuda::probe as probe_cuda;

#[cfg(not(feature = "cuda"))]
fn probe_cuda(_index: usize) -> Result<(), Error> {
    Err(Error::DeviceUnavailable(
        "this build has no CUDA back end; build with `--features cuda` or use --device cpu".into(),
    ))
}

/// Loads `model` onto `device`, telling `progress` the bytes of weights done and in all.
pub fn open(
    device: Device,
    model: &Model,
    options: &LoadOptions,
    progress: &dyn Fn(u64, u64),
) -> Result<Box<dyn Backend>, Error> {
    Ok(match device.resolve()? {
        #[cfg(feature = "cuda")]
        Device::Cuda(index) => Box::new(crate::cuda::CudaBackend::open(
            index, model, options, progress,
        )?),
        _ => Box::new(CpuBackend::open(
            Isa::available()[0],
            model,
            options,
            progress,
        )?),
    })
}
