//! Reads the input as an HTTP body. If it is one, its conversation is rendered and its grammar compiled.

#![no_main]

use actorlm::{Fields, Sampling, Turn};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if actorlm::serve::check_request(bytes) {
        actorlm_fuzz::with_runtime(async |runtime| {
            let mut fields = Fields::parse(bytes).ok()?;
            let turn = Turn::whole(fields.options().ok()?, fields.messages().ok()??);
            let sampling = fields.sampling(Sampling::greedy()).ok()?;
            let session = runtime.spawn().await.unwrap();
            drop(session.chat(turn, sampling).await);
            session.close().await.ok()
        });
    }
});
