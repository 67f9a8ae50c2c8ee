//! actorlm through its public interface and its command.
//!
//! Tests of the default model download it once. `ACTORLM_TEST_MODEL` names a folder to use instead.

/// Makes a test for each device out of `async fn check(device: Device)`.
macro_rules! on_every_device {
    ($($check:ident),+ $(,)?) => {
        mod cpu {
            $(#[tokio::test(flavor = "multi_thread")]
            async fn $check() {
                super::$check(actorlm::Device::Cpu).await;
            })+
        }

        mod cuda {
            $(#[tokio::test(flavor = "multi_thread")]
            #[ignore = "needs an NVIDIA GPU and the cuda feature"]
            async fn $check() {
                super::$check(actorlm::Device::Cuda(0)).await;
            })+
        }
    };
}

mod actors;
mod checkpoints;
#[cfg(all(feature = "cli", feature = "hub"))]
mod command;
#[cfg(all(unix, feature = "cli", feature = "hub"))]
mod crashes;
mod exact;
mod fixtures;
mod lasting;
mod reference;
mod refusals;
mod sessions;
mod snapshots;
#[cfg(feature = "state")]
mod state;
mod text;
