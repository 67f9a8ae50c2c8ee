//! The memory, threads and descriptors of a server's process, as Linux counts them.

use serde_json::{Value, json};
use tokio::net::TcpStream;
use tokio::task::JoinSet;

use super::http::{CHAT, answer, ask, get, post};
use super::process::Served;
use crate::fixtures::TINY;

/// A figure of /proc/PID/status.
fn status(served: &Served, key: &str) -> usize {
    let status = std::fs::read_to_string(format!("/proc/{}/status", served.child.id())).unwrap();
    let line = status.lines().find(|line| line.starts_with(key)).unwrap();
    line.split_whitespace().nth(1).unwrap().parse().unwrap()
}

/// The reply's status and length, and by how many bytes it raised a new server's peak memory.
async fn cost(body: String) -> (u16, usize, usize) {
    let served = Served::start(&[]);
    answer(post(&served.http, CHAT).json(&ask(json!({ "logprobs": true })))).await;
    let before = status(&served, "VmHWM");
    let response = post(&served.http, CHAT).body(body).send().await.unwrap();
    let code = response.status().as_u16();
    let len = response.bytes().await.unwrap().len();
    (code, len, (status(&served, "VmHWM") - before) << 10)
}

/// A request with the JSON text `value` in place of the string "HERE".
fn with(fields: Value, value: &str) -> String {
    ask(fields).to_string().replace("\"HERE\"", value)
}

#[tokio::test(flavor = "multi_thread")]
async fn a_body_of_8_mb_takes_a_few_times_its_size() {
    let zeros = |count: usize| format!("[{}0]", "0,".repeat(count));
    let tool = json!({ "type": "function", "function": { "name": "f", "parameters": { "enum": "HERE" } } });
    for (body, expected) in [
        (with(json!({ "unknown": "HERE" }), &zeros(4_000_000)), 200),
        (
            with(
                json!({ "chat_template_kwargs": { "a": "HERE" } }),
                &zeros(4_000_000),
            ),
            400,
        ),
        (
            with(json!({ "tools": vec![tool; 128] }), &zeros(31_000)),
            400,
        ),
    ] {
        let len = body.len();
        let (code, _, peak) = cost(body).await;
        assert!(code == expected && peak < 4 * len, "{code}, {peak} bytes");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_reply_with_many_logprobs_takes_little_more_than_its_size() {
    let fields = json!({ "n": 16, "max_tokens": 1000, "logprobs": true, "top_logprobs": 20 });
    let (code, len, peak) = cost(ask(fields).to_string()).await;
    // The rest is the KV of 16 sessions.
    assert!(
        code == 200 && peak < 2 * len + (16 << 20),
        "{code}: {peak} for {len} bytes"
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn constrained_replies_share_a_bounded_pool_of_threads() {
    let served = Served::start(&[]);
    let before = status(&served, "Threads");
    let format = json!({ "type": "regex", "regex": "[a-z ]{100}" });
    let body = ask(json!({ "n": 16, "response_format": format, "ignore_eos": false }));
    let request = || answer(post(&served.http, CHAT).json(&body));
    let mut replies = JoinSet::from_iter((0..32).map(|_| request()));
    // Tokenising, compiling and masks each have a quick pool and a slow one.
    let cores = std::thread::available_parallelism().unwrap().get();
    let most = before + 3 * (cores.clamp(2, 16) + (cores / 2).clamp(1, 8));
    while let Some(reply) = replies.join_next().await {
        assert_eq!(reply.unwrap().0, 200);
        assert!(status(&served, "Threads") <= most);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn silent_sockets_past_the_descriptor_limit_give_way_and_are_logged() {
    let mut served = Served::start_after("ulimit -n 200", TINY, &["--header-timeout", "1h"]);
    for address in [served.http.clone(), served.grpc.clone()] {
        let mut silent = Vec::new();
        for _ in 0..230 {
            silent.push(TcpStream::connect(&address).await.unwrap());
        }
        assert_eq!(get(&served.http, "health").await.status(), 200);
        assert_eq!(
            answer(post(&served.http, CHAT).json(&ask(json!({}))))
                .await
                .0,
            200
        );
        served.client().open(vec![5], vec![]).await.unwrap();
    }
    served.await_log("at their cap");
}
