//! HTTP.

use actorlm::{Device, Runtime};
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use super::serve;
use crate::fixtures::{TINY, tiny, unshared, until};

pub const CHAT: &str = "v1/chat/completions";

pub fn post(address: &str, route: &str) -> reqwest::RequestBuilder {
    reqwest::Client::builder()
        .no_proxy()
        .build()
        .unwrap()
        .post(format!("http://{address}/{route}"))
}

pub async fn get(address: &str, route: &str) -> reqwest::Response {
    reqwest::Client::builder()
        .no_proxy()
        .build()
        .unwrap()
        .get(format!("http://{address}/{route}"))
        .send()
        .await
        .unwrap()
}

pub async fn answer(request: reqwest::RequestBuilder) -> (u16, Value) {
    let response = request.send().await.unwrap();
    (response.status().as_u16(), response.json().await.unwrap())
}

/// With these fields on top of a greedy request of 20 tokens.
pub fn ask(fields: Value) -> Value {
    let mut body = json!({ "messages": [{ "role": "user", "content": "Hello there" }], "temperature": 0, "max_tokens": 20, "ignore_eos": true });
    body.as_object_mut()
        .unwrap()
        .extend(fields.as_object().unwrap().clone());
    body
}

/// Sends a request by hand, and reads nothing.
pub async fn send_raw(address: &str, body: &str, length: usize) -> TcpStream {
    let mut socket = TcpStream::connect(address).await.unwrap();
    let request =
        format!("POST /{CHAT} HTTP/1.1\r\nhost: x\r\ncontent-length: {length}\r\n\r\n{body}");
    socket.write_all(request.as_bytes()).await.unwrap();
    socket
}

async fn history(runtime: &Runtime, label: &str) -> Vec<u32> {
    runtime
        .session(label)
        .await
        .unwrap()
        .history()
        .await
        .unwrap()
}

#[tokio::test]
async fn a_second_turn_with_a_key_computes_only_what_is_new() {
    let runtime = unshared(TINY, Device::Cpu).await;
    let (address, _) = serve(&runtime, |_| ()).await;
    for (key, place) in [("a", "x-session-id"), ("b", "x-smg-routing-key"), ("c", "")] {
        let keyed = |mut body: Value| {
            body["prompt_cache_key"] = "c".into();
            let request = post(&address, CHAT).json(&body);
            if place.is_empty() {
                request
            } else {
                request.header(place, key)
            }
        };
        let (_, first) = answer(keyed(ask(json!({})))).await;
        let before = history(&runtime, &format!("http:{key}")).await;
        let computed = runtime.admin().stats().await.unwrap().computed_tokens;
        let mut body = ask(json!({ "max_completion_tokens": 1 }));
        body["messages"].as_array_mut().unwrap().extend([
            first["choices"][0]["message"].clone(),
            json!({ "role": "user", "content": "And?" }),
        ]);
        let (_, second) = answer(keyed(body.clone())).await;

        let common = history(&runtime, &format!("http:{key}"))
            .await
            .iter()
            .zip(&before)
            .take_while(|(a, b)| a == b)
            .count() as u64;
        let computed = runtime.admin().stats().await.unwrap().computed_tokens - computed;
        assert!(common >= first["usage"]["prompt_tokens"].as_u64().unwrap());
        assert_eq!(
            (
                &second["usage"]["prompt_tokens_details"]["cached_tokens"],
                &second["usage"]["prompt_tokens"]
            ),
            (&json!(common), &json!(common + computed))
        );
        assert_eq!(
            answer(post(&address, CHAT).json(&body)).await.1["choices"],
            second["choices"]
        );
    }
}

#[tokio::test]
async fn a_key_that_is_in_use_changes_no_answer_and_a_full_queue_says_when_to_retry() {
    let runtime = tiny().await;
    let (address, _) = serve(&runtime, |settings| settings.max_queue = 2).await;
    runtime.admin().pause_all().await.unwrap();
    let both = [0, 1].map(|_| {
        tokio::spawn(answer(
            post(&address, CHAT)
                .header("x-session-id", "k")
                .json(&ask(json!({}))),
        ))
    });
    until(&runtime, |stats| stats.held == 2).await;
    let refused = post(&address, CHAT)
        .json(&ask(json!({})))
        .send()
        .await
        .unwrap();
    assert_eq!(
        (
            refused.status().as_u16(),
            refused.headers()["retry-after"].to_str().unwrap()
        ),
        (429, "1")
    );
    assert!(
        get(&address, "metrics")
            .await
            .text()
            .await
            .unwrap()
            .contains("\nactorlm_queue_length 2\n")
    );
    runtime.admin().resume_all().await.unwrap();
    let [first, second] = both;
    let first = first.await.unwrap();
    let second = second.await.unwrap();
    assert_eq!((first.0, &first.1["choices"]), (200, &second.1["choices"]));

    let metrics = get(&address, "metrics").await.text().await.unwrap();
    for line in [
        "time_to_first_token_seconds_count 2",
        "time_between_tokens_seconds_count 38",
        "restarts_total 0",
        "queue_length 0",
    ] {
        assert!(
            metrics.contains(&format!("\nactorlm_{line}\n")),
            "{metrics}"
        );
    }
    assert_eq!(get(&address, "health").await.status(), 200);
    runtime.admin().drain(Default::default()).await.unwrap();
    assert_eq!(
        (
            get(&address, "health").await.status().as_u16(),
            answer(post(&address, CHAT).json(&ask(json!({})))).await.0
        ),
        (503, 503)
    );
}

#[tokio::test]
async fn what_is_malformed_or_past_a_limit_gets_a_4xx_that_names_the_cause() {
    let (address, _) = serve(&tiny().await, |_| ()).await;
    let schema = |schema: Value| json!({ "response_format": { "type": "json_schema", "json_schema": { "schema": schema } } });
    let with = |fields| ask(fields).to_string();
    for (body, cause) in [
        ("{".into(), "not a JSON object"),
        (format!("{{\"a\":{}", "[".repeat(500)), "nests"),
        (with(json!({ "messages": null })), "messages"),
        (with(json!({ "messages": [] })), "empty"),
        (
            with(json!({ "messages": [{ "role": "king", "content": "x" }] })),
            "king",
        ),
        (
            with(json!({ "messages": [{ "role": "user", "content": [{ "type": "image_url" }] }] })),
            "image_url",
        ),
        (
            with(json!({ "messages": [{ "role": "user", "content": "x y ".repeat(5000) }] })),
            "context",
        ),
        (with(json!({ "n": 129 })), "n is 129"),
        (with(json!({ "stop": vec!["x"; 65] })), "stop strings"),
        (with(json!({ "temperature": "hot" })), "temperature"),
        (with(json!({ "logit_bias": { "999": 1 } })), "999"),
        (with(json!({ "tool_choice": "required" })), "tool_choice"),
        (
            with(schema(json!({ "description": "x".repeat(70_000) }))),
            "size of a schema",
        ),
    ] {
        let (status, reply) = answer(post(&address, CHAT).body(body)).await;
        assert!(
            status == 400 && reply["error"]["message"].as_str().unwrap().contains(cause),
            "{cause}: {reply}"
        );
    }
    let mut socket = send_raw(&address, "", 9 << 20).await;
    let mut status = [0; 12];
    socket.read_exact(&mut status).await.unwrap();
    assert_eq!(&status, b"HTTP/1.1 413");
    assert_eq!(answer(post(&address, "v2/nothing")).await.0, 404);
    assert_eq!(
        answer(
            post(&address, CHAT)
                .header("origin", "http://page.example")
                .json(&ask(json!({})))
        )
        .await
        .0,
        403
    );

    let usual = answer(post(&address, CHAT).json(&ask(json!({})))).await.1;
    let padded = ask(
        json!({ "model": "other", "stop": null, "n": null, "tools": null, "top_k": -1, "seed": -5, "novel": [1] }),
    );
    assert_eq!(
        answer(post(&address, CHAT).json(&padded)).await.1["choices"],
        usual["choices"]
    );
}

#[tokio::test]
async fn only_health_is_open_without_the_key() {
    let (address, _) = serve(&tiny().await, |settings| {
        settings.api_key = Some("user".into())
    })
    .await;
    for (route, status) in [("health", 200), ("metrics", 401), ("v1/models", 401)] {
        assert_eq!(get(&address, route).await.status(), status);
    }
    let prompts = json!({ "prompt": [[5, 6], [7]], "n": 2, "max_tokens": 3, "ignore_eos": true });
    assert_eq!(
        answer(
            post(&address, "v1/completions")
                .bearer_auth("usen")
                .json(&prompts)
        )
        .await
        .0,
        401
    );
    let (_, reply) = answer(
        post(&address, "v1/completions")
            .bearer_auth("user")
            .json(&prompts),
    )
    .await;
    assert_eq!(
        (
            &reply["choices"][3]["index"],
            &reply["usage"]["total_tokens"]
        ),
        (&json!(3), &json!(15))
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn hang_ups_and_deaf_clients_change_no_other_stream_and_leak_nothing() {
    let runtime = tiny().await;
    let (address, _) = serve(&runtime, |_| ()).await;
    let long = ask(json!({ "max_tokens": 1900, "stream": true, "temperature": 1, "seed": 1 }));
    let texts = |events: String| {
        Vec::from_iter(events.lines().filter_map(|line| {
            Some(
                serde_json::from_str::<Value>(line.strip_prefix("data: ")?).ok()?["choices"].take(),
            )
        }))
    };
    let expected = texts(
        post(&address, CHAT)
            .json(&long)
            .send()
            .await
            .unwrap()
            .text()
            .await
            .unwrap(),
    );
    assert_eq!(expected.len(), 1901);

    let wordy = ask(
        json!({ "max_tokens": 1900, "stream": true, "n": 4, "logprobs": true, "top_logprobs": 20 }),
    )
    .to_string();
    let deaf = send_raw(&address, &wordy, wordy.len()).await;
    let unfinished = send_raw(&address, "{", 100).await;
    until(&runtime, |stats| stats.stalled > 0).await;
    let watched = tokio::spawn(
        post(&address, CHAT)
            .json(&long)
            .send()
            .await
            .unwrap()
            .text(),
    );
    for _ in 0..50 {
        let mut response = post(&address, CHAT).json(&long).send().await.unwrap();
        response.chunk().await.unwrap().unwrap();
        drop((response, send_raw(&address, "\0\r\n", 2).await));
    }
    assert_eq!(texts(watched.await.unwrap().unwrap()), expected);
    drop((deaf, unfinished));
    until(&runtime, |stats| {
        stats.sessions + stats.streams == 0 && stats.kv_bytes == 0
    })
    .await;
    assert!(runtime.admin().audit().await.unwrap().problems.is_empty());
    assert!(
        get(&address, "metrics")
            .await
            .text()
            .await
            .unwrap()
            .contains("\nactorlm_queue_length 0\n")
    );
}
