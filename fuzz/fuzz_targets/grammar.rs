//! Reads the input as a JSON schema, or else as a regular expression and as a grammar, and generates a few tokens under
//! it. The grammar is compiled and run on the runtime's own workers, so with a server's stack size.

#![no_main]

use actorlm::{Sampling, SessionOptions, Tool, ToolChoice};
use serde_json::Value;

libfuzzer_sys::fuzz_target!(|text: &str| {
    let plain = Sampling::with_temperature(1.0).seed(1).max_tokens(6);
    let no_tools = SessionOptions::default;
    let cases = match serde_json::from_str::<Value>(text) {
        Ok(schema) => vec![
            (no_tools(), plain.clone().json_schema(schema.clone())),
            (
                no_tools().tool(Tool::new("f", "", schema)),
                plain.tool_choice(ToolChoice::Required),
            ),
        ],
        Err(_) => vec![
            (no_tools(), plain.clone().regex(text)),
            (no_tools(), plain.grammar(text)),
        ],
    };
    for (options, sampling) in cases {
        actorlm_fuzz::with_runtime(async |runtime| {
            let session = runtime.spawn_with(options).await.ok()?;
            if let Ok(reply) = session.chat("Hi", sampling).await {
                let _ = reply.finish().await;
            }
            session.close().await.ok()
        });
    }
});
