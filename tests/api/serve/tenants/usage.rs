//! A tenant's usage against its replies' own counts.

use serde_json::json;

use super::*;
use crate::fixtures::tokens;
use crate::serve::http::ask;

/// The prompt, cached and generated tokens of a reply in any dialect.
fn counts(reply: &Value) -> [u64; 3] {
    let at = |place: &str| {
        reply["usage"]
            .pointer(place)
            .and_then(Value::as_u64)
            .unwrap_or(0)
    };
    let read_by_anthropic = at("/cache_read_input_tokens");
    [
        at("/prompt_tokens") + at("/input_tokens") + read_by_anthropic,
        at("/prompt_tokens_details/cached_tokens")
            + at("/input_tokens_details/cached_tokens")
            + read_by_anthropic,
        at("/completion_tokens") + at("/output_tokens"),
    ]
}

#[tokio::test]
async fn usage_is_the_sum_of_the_replies_counts_also_after_sigkill() {
    let mut server = Tenanted::start("", &[]);
    let requests = [
        ("/v1/chat/completions", ask(json!({}))),
        (
            "/v1/chat/completions",
            ask(json!({ "n": 3, "prompt_cache_key": "k" })),
        ),
        (
            "/v1/completions",
            json!({ "prompt": [tokens(1, 40), tokens(2, 30)], "n": 2, "echo": true, "logprobs": 1 }),
        ),
        (
            "/v1/completions",
            json!({ "prompt": tokens(1, 40), "max_tokens": 0, "echo": true, "logprobs": 1 }),
        ),
        ("/v1/messages", ask(json!({}))),
        (
            "/v1/responses",
            json!({ "input": "Hello there", "max_output_tokens": 5 }),
        ),
        ("/v1/responses/compact", json!({ "input": "Hello there" })),
    ];
    let mut sum = [0; 3];
    for (path, body) in requests {
        for _ in 0..2 {
            let own = counts(&server.ok("a", path, body.clone()).await);
            sum = [0, 1, 2].map(|index| sum[index] + own[index]);
        }
        server.kill_and_restart();
        let usage = &server.tenant("a")["usage"];
        assert_eq!(
            [
                &usage["prompt_tokens"],
                &usage["cached_tokens"],
                &usage["generated_tokens"]
            ],
            sum.each_ref(),
            "{path}"
        );
    }

    assert!(sum[1] > 0 && server.tenant("b")["usage"]["computed_tokens"] == 0);
    let line = format!(
        "actorlm_tenant_generated_tokens_total{{tenant=\"a\"}} {}\n",
        sum[2]
    );
    assert!(server.metrics().await.contains(&line));
}
