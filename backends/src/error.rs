//! What can go wrong while loading or running a model.

use std::path::{Path, PathBuf};

/// A failure to load a model or to run it on a device.
#[derive(Debug, Clone, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A name is neither a model's folder nor a hub id.
    #[error("there is no model at {name:?}; {cure}")]
    NotFound {
        /// The name.
        name: PathBuf,
        /// What to give instead.
        cure: String,
    },
    /// A file of the model is missing, unreadable or damaged.
    #[error("cannot read {}: {cause}; restore the file or download the model again", path.display())]
    File {
        /// The file.
        path: PathBuf,
        /// What is wrong with it.
        cause: String,
    },
    /// The model's configuration asks for something that is not implemented.
    #[error("unsupported model: {0}")]
    Unsupported(String),
    /// The KV policy does not suit the model.
    #[error("{0}")]
    Policy(String),
    /// The device is absent, unfit or not compiled in.
    #[error("{0}")]
    DeviceUnavailable(String),
    /// The weights or the KV budget do not fit, or the budget is too small to use.
    #[error("{0}")]
    Memory(String),
    /// The device reported a fault.
    #[error("the device failed: {0}")]
    DeviceFailed(String),
}

impl Error {
    /// Converts a failure after part of a step was queued, when a lack of memory can no longer be survived.
    #[cfg(any(feature = "cuda", feature = "wgpu"))]
    pub(crate) fn into_fatal(self) -> Self {
        match self {
            Self::Memory(cause) => Self::DeviceFailed(cause),
            other => other,
        }
    }

    /// A problem with the file at `path`.
    pub fn file(path: &Path, cause: impl ToString) -> Self {
        Self::File {
            path: path.to_owned(),
            cause: cause.to_string(),
        }
    }
}
