//! Reads the input as a `config.json`, and applies each policy to the program that comes of it.

#![no_main]

use actorlm_backends::{KvDtype, Model, Weights};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let path = actorlm_fuzz::write("config.json", bytes);
    if let Ok(mut model) = Model::with_random_weights(path.parent().unwrap()) {
        model.quantize_weights(Weights::Int4);
        let _ = model.set_kv_policy(KvDtype::Int8, "4+64".parse().ok());
        model.kv_bytes_per_token();
    }
});
