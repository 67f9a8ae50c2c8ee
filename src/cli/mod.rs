//! What the `actorlm` command, the soak harness and the benchmarks share: model flags and logging.

mod flags;
mod logging;

pub use flags::ModelFlags;
pub use logging::{BackgroundLog, LogFormat, log_to_stderr};
