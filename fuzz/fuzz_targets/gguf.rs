//! Reads the input as a GGUF file: its header, the model that it describes, samples of its tensors, and its tokenizer.

#![no_main]

use std::sync::LazyLock;

use actorlm::{Device, Runtime};
use actorlm_backends::Model;

static TOKIO: LazyLock<tokio::runtime::Runtime> = LazyLock::new(|| {
    tokio::runtime::Builder::new_current_thread()
        .build()
        .unwrap()
});

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let path = actorlm_fuzz::write("model.gguf", bytes);
    if let Ok(model) = Model::open(&path) {
        model.fingerprint().unwrap();
        let _ = TOKIO.block_on(Runtime::builder(&path).device(Device::Cpu).check());
    }
});
