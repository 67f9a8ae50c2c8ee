//! What burn needs to run its own operations on CUDA, as a vision tower does. It builds their kernels with NVRTC.

use cubecl::config::cache::CacheConfig;
use cubecl::config::{CubeClRuntimeConfig, RuntimeConfig};

use super::driver::Context;
use super::jit::cache_folder;
use crate::Error;

/// burn's name for a GPU, and the bytes that are free on it.
pub(crate) fn burn_device(index: usize) -> Result<(burn_cuda::CudaDevice, u64), Error> {
    // Unlike this crate's kernels, burn's include the toolkit's headers, and it panics without them.
    let has_headers = cubecl::cuda::install::cuda_path()
        .is_some_and(|toolkit| toolkit.join("include/mma.h").exists());
    if !has_headers {
        return Err(Error::DeviceUnavailable("images on CUDA need the toolkit's headers; install them in /usr/local/cuda, or set CUDA_PATH".into()));
    }
    Ok((
        burn_cuda::CudaDevice::new(index),
        Context::enter(index)?.free_bytes()?,
    ))
}

/// Has burn keep the kernels that it builds beside this crate's. The setting is the whole process's, and one that has been made stays.
pub(crate) fn cache_burn_kernels() {
    let mut config = CubeClRuntimeConfig::storage().lock();
    // burn panics at a cache that it cannot write.
    let is_writable = |folder: &std::path::PathBuf| {
        std::fs::create_dir_all(folder).is_ok()
            && std::fs::write(folder.join("writable"), []).is_ok()
    };
    if config.is_none()
        && let Some(folder) = cache_folder()
            .map(|kernels| kernels.join("burn"))
            .filter(is_writable)
    {
        let mut own = CubeClRuntimeConfig::from_current_dir().override_from_env();
        own.compilation
            .cache
            .get_or_insert(CacheConfig::File(folder));
        *config = Some(own.into());
    }
}
