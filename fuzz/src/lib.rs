//! What the fuzz targets share: a tiny model, and a folder for the files that readers take.

use std::path::PathBuf;
use std::sync::LazyLock;

use actorlm::{Device, Runtime};

static FOLDER: LazyLock<tempfile::TempDir> = LazyLock::new(|| tempfile::tempdir().unwrap());

static STARTED: LazyLock<(tokio::runtime::Runtime, Runtime)> = LazyLock::new(|| {
    let tokio = tokio::runtime::Builder::new_current_thread()
        .enable_time()
        .build()
        .unwrap();
    let model = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/fixtures/tiny-bf16");
    let runtime = tokio.block_on(
        Runtime::builder(model)
            .device(Device::Cpu)
            .threads(1)
            .kv_budget(4 << 20)
            .host_budget(0)
            .start(),
    );
    (tokio, runtime.unwrap())
});

/// Writes a file of this name, and gives its path.
pub fn write(name: &str, bytes: &[u8]) -> PathBuf {
    let path = FOLDER.path().join(name);
    std::fs::write(&path, bytes).unwrap();
    path
}

/// Runs `work`, which may fail but must not panic.
pub fn with_runtime<T>(work: impl AsyncFnOnce(&Runtime) -> T) {
    STARTED.0.block_on(work(&STARTED.1));
}
