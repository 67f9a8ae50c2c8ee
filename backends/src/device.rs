//! Choosing a device and loading a model onto it.

use std::fmt;
use std::str::FromStr;

use crate::cpu::{CpuBackend, Isa};
use crate::{Backend, Error, LoadOptions, Model};

/// Where a model runs.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Default)]
#[non_exhaustive]
pub enum Device {
    /// The first CUDA device, else a wgpu adapter that is no software rasteriser, else the CPU.
    #[default]
    Auto,
    /// The CPU, on all cores that the process may use.
    Cpu,
    /// The NVIDIA GPU with this index. Needs the `cuda` feature.
    Cuda(usize),
    /// The best GPU that Metal offers on macOS, or Vulkan elsewhere. Needs the `wgpu` feature, which
    /// builds for Apple Silicon always have.
    Wgpu,
}

impl FromStr for Device {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        match name {
            "auto" => Ok(Self::Auto),
            "cpu" => Ok(Self::Cpu),
            "cuda" => Ok(Self::Cuda(0)),
            "wgpu" => Ok(Self::Wgpu),
            _ => name
                .strip_prefix("cuda:")
                .and_then(|index| index.parse().ok())
                .map(Self::Cuda)
                .ok_or_else(|| {
                    format!("no back end for {name:?}; use auto, cpu, cuda, cuda:N or wgpu")
                }),
        }
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Auto => f.write_str("auto"),
            Self::Cpu => f.write_str("cpu"),
            Self::Cuda(index) => write!(f, "cuda:{index}"),
            Self::Wgpu => f.write_str("wgpu"),
        }
    }
}

/// A device that is there, and why it is the one.
#[derive(Debug, Clone)]
pub struct DeviceChoice {
    /// Never [`Device::Auto`].
    pub device: Device,
    /// Why this device was chosen, as a clause that can follow "because".
    pub reason: String,
}

/// An operating system and a processor, by their names in [`std::env::consts`].
#[derive(Debug, Clone, Copy)]
pub(crate) struct Platform {
    os: &'static str,
    arch: &'static str,
}

/// What wgpu runs on.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum GraphicsApi {
    Metal,
    Vulkan,
}

/// The result of looking for one kind of GPU.
#[derive(Debug, Clone)]
#[allow(dead_code, reason = "which of these can occur depends on the features")]
pub(crate) enum ProbeResult {
    Hardware,
    /// A rasteriser that runs on the CPU, far slower than the CPU back end.
    Software,
    NotCompiled,
    Unusable(Error),
}

impl Platform {
    pub const HERE: Self = Self {
        os: std::env::consts::OS,
        arch: std::env::consts::ARCH,
    };

    pub fn graphics_api(self) -> GraphicsApi {
        if self.os == "macos" {
            GraphicsApi::Metal
        } else {
            GraphicsApi::Vulkan
        }
    }

    /// What [`Device::Auto`] stands for. `probe` is asked only until a device will do.
    fn choose(self, probe: impl Fn(Device) -> ProbeResult) -> DeviceChoice {
        let gpus = match (self.os, self.arch) {
            ("macos", _) => &[Device::Wgpu][..],
            _ => &[Device::Cuda(0), Device::Wgpu],
        };
        let mut passed_over = Vec::new();
        for &device in gpus {
            passed_over.push(match probe(device) {
                ProbeResult::Hardware => {
                    let found = match (device, self.os, self.arch) {
                        (Device::Wgpu, "macos", "aarch64") => "this is Apple Silicon".into(),
                        (Device::Wgpu, ..) => format!("{:?} offers a GPU", self.graphics_api()),
                        _ => "there is a CUDA device".into(),
                    };
                    passed_over.push(found);
                    return DeviceChoice {
                        device,
                        reason: passed_over.join(", and "),
                    };
                }
                ProbeResult::Software => "wgpu offers only a software rasteriser".into(),
                ProbeResult::NotCompiled => {
                    format!("this build lacks the `{}` feature", device.feature())
                }
                ProbeResult::Unusable(cause) => format!("{device} cannot be used ({cause})"),
            });
        }
        DeviceChoice {
            device: Device::Cpu,
            reason: passed_over.join(", and "),
        }
    }
}

impl Device {
    /// The cargo feature of a GPU.
    fn feature(self) -> &'static str {
        if self == Self::Wgpu { "wgpu" } else { "cuda" }
    }

    fn probe(self) -> ProbeResult {
        match self {
            #[cfg(feature = "cuda")]
            Self::Cuda(index) => crate::cuda::probe(index)
                .map_or_else(ProbeResult::Unusable, |()| ProbeResult::Hardware),
            #[cfg(feature = "wgpu")]
            Self::Wgpu => crate::wgpu::probe(),
            Self::Cpu => ProbeResult::Hardware,
            _ => ProbeResult::NotCompiled,
        }
    }
}

/// Checks that the device is there, and turns `Auto` into a real one.
pub fn choose(device: Device) -> Result<DeviceChoice, Error> {
    if device == Device::Auto {
        return Ok(Platform::HERE.choose(Device::probe));
    }
    match device.probe() {
        ProbeResult::Hardware | ProbeResult::Software => Ok(DeviceChoice {
            device,
            reason: "it was asked for".into(),
        }),
        ProbeResult::NotCompiled => Err(Error::DeviceUnavailable(format!(
            "this build has no back end for {device}; build with `--features {}` or use --device cpu",
            device.feature()
        ))),
        ProbeResult::Unusable(cause) => Err(cause),
    }
}

/// Loads `model` onto `device`, telling `progress` the bytes of weights done and in all.
pub fn open(
    device: Device,
    model: &Model,
    options: &LoadOptions,
    progress: &dyn Fn(u64, u64),
) -> Result<Box<dyn Backend>, Error> {
    Ok(match choose(device)?.device {
        #[cfg(feature = "cuda")]
        Device::Cuda(index) => Box::new(crate::cuda::CudaBackend::open(
            index, model, options, progress,
        )?),
        #[cfg(feature = "wgpu")]
        Device::Wgpu => Box::new(crate::wgpu::WgpuBackend::open(model, options, progress)?),
        _ => Box::new(CpuBackend::open(
            Isa::available()[0],
            model,
            options,
            progress,
        )?),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    const APPLE_SILICON: Platform = Platform {
        os: "macos",
        arch: "aarch64",
    };
    const LINUX: Platform = Platform {
        os: "linux",
        arch: "x86_64",
    };

    fn auto(platform: Platform, cuda: ProbeResult, wgpu: ProbeResult) -> (Device, String) {
        let choice = platform.choose(|device| {
            if device == Device::Wgpu {
                wgpu.clone()
            } else {
                cuda.clone()
            }
        });
        (choice.device, choice.reason)
    }

    #[test]
    fn apple_silicon_gets_wgpu_on_metal() {
        let choice = auto(APPLE_SILICON, ProbeResult::Hardware, ProbeResult::Hardware);
        assert_eq!(choice, (Device::Wgpu, "this is Apple Silicon".into()));
        assert_eq!(APPLE_SILICON.graphics_api(), GraphicsApi::Metal);
    }

    #[test]
    fn elsewhere_cuda_comes_before_vulkan() {
        assert_eq!(
            auto(LINUX, ProbeResult::Hardware, ProbeResult::Hardware).0,
            Device::Cuda(0)
        );
        let absent = ProbeResult::Unusable(Error::DeviceUnavailable("no driver".into()));
        let reason = "cuda:0 cannot be used (no driver), and Vulkan offers a GPU";
        assert_eq!(
            auto(LINUX, absent, ProbeResult::Hardware),
            (Device::Wgpu, reason.into())
        );
    }

    #[test]
    fn a_software_rasteriser_is_never_chosen() {
        for platform in [APPLE_SILICON, LINUX] {
            let (device, reason) = auto(platform, ProbeResult::NotCompiled, ProbeResult::Software);
            assert_eq!(device, Device::Cpu);
            assert!(reason.ends_with("only a software rasteriser"), "{reason}");
        }
    }
}
