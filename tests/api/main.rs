//! actorlm through its public interface and its command.
//!
//! Tests of the default model download it once. `ACTORLM_TEST_MODEL` names a folder to use instead.

/// Makes a test for each device out of `async fn check(device: Device)`. Those after `real weights:`
/// would take hours on a software rasteriser.
macro_rules! on_every_device {
    ($($check:ident),* $(,)? $(; real weights: $($slow:ident),+ $(,)?)?) => {
        mod cpu {
            on_device!(actorlm::Device::Cpu; cfg(all()); $($check)* $($($slow)+)?);
        }

        mod cuda {
            on_device!(actorlm::Device::Cuda(0); ignore = "needs an NVIDIA GPU and the cuda feature"; $($check)* $($($slow)+)?);
        }

        mod wgpu {
            on_device!(actorlm::Device::Wgpu; cfg_attr(not(feature = "wgpu"), ignore = "needs the wgpu feature"); $($check)*);
            on_device!(actorlm::Device::Wgpu; ignore = "needs a GPU and the wgpu feature"; $($($slow)+)?);
        }
    };
}

macro_rules! on_device {
    ($device:expr; $condition:meta; $($check:ident)*) => {
        $(#[tokio::test(flavor = "multi_thread")]
        #[$condition]
        async fn $check() {
            super::$check($device).await;
        })*
    };
}

mod actors;
mod agents;
mod checkpoints;
#[cfg(all(feature = "cli", feature = "hub"))]
mod command;
#[cfg(all(unix, feature = "cli", feature = "hub"))]
mod crashes;
mod drafters;
mod editing;
mod exact;
mod families;
mod fixtures;
mod gguf;
mod gpt_oss;
mod history;
#[cfg(all(feature = "cli", feature = "hub"))]
mod hub;
mod hybrid;
#[cfg(feature = "vision")]
mod images;
#[cfg(all(feature = "cli", feature = "hub"))]
mod model_change;
mod overflow;
mod persistence;
#[cfg(feature = "hub")]
mod published;
mod quantised;
mod reference;
mod refusals;
mod scoring;
#[cfg(all(feature = "serve", feature = "hub"))]
mod serve;
mod sessions;
mod snapshots;
mod speculation;
#[cfg(feature = "state")]
mod state;
#[cfg(feature = "state")]
mod state_faults;
mod templates;
mod tenants;
mod text;
