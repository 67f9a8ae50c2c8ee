//! Stored responses and conversations.

use std::time::Duration;

use actorlm::{Device, Runtime};
use serde_json::{Value, json};

use super::http::{answer, get, post};
use super::serve;
use crate::fixtures::{TINY, builder, tiny, unshared, until};

pub const RESPONSES: &str = "v1/responses";

/// A request for a reply that is the same tokens when it is rendered again, with these fields on top.
pub fn request(input: impl Into<Value>, more: Value) -> Value {
    let mut body =
        json!({ "input": input.into(), "temperature": 1, "seed": 3, "guided_regex": "[0-9]{4}" });
    body.as_object_mut()
        .unwrap()
        .extend(more.as_object().unwrap().clone());
    body
}

pub async fn respond(address: &str, input: impl Into<Value>, more: Value) -> Value {
    let (status, response) = answer(post(address, RESPONSES).json(&request(input, more))).await;
    assert_eq!(status, 200, "{response}");
    response
}

fn after(parent: &Value) -> Value {
    json!({ "previous_response_id": parent["id"] })
}

fn route(response: &Value) -> String {
    format!("{RESPONSES}/{}", response["id"].as_str().unwrap())
}

fn text(response: &Value) -> &str {
    response["output"][0]["content"][0]["text"]
        .as_str()
        .unwrap()
}

fn cached(response: &Value) -> u64 {
    response["usage"]["input_tokens_details"]["cached_tokens"]
        .as_u64()
        .unwrap()
}

fn total(response: &Value) -> u64 {
    response["usage"]["total_tokens"].as_u64().unwrap()
}

async fn read(address: &str, route: &str) -> (u16, Value) {
    let response = get(address, route).await;
    (response.status().as_u16(), response.json().await.unwrap())
}

async fn delete(address: &str, route: &str) -> u16 {
    let client = reqwest::Client::builder().no_proxy().build().unwrap();
    answer(client.delete(format!("http://{address}/{route}")))
        .await
        .0
}

fn texts(list: &Value) -> Vec<&str> {
    let items = list["data"].as_array().unwrap().iter();
    items
        .map(|item| item["content"][0]["text"].as_str().unwrap())
        .collect()
}

#[tokio::test]
async fn children_are_branches_that_compute_nothing_again_and_outlive_their_parent() {
    let runtime = unshared(TINY, Device::Cpu).await;
    let (address, _) = serve(&runtime, |_| ()).await;
    let root = respond(&address, "Root.", json!({})).await;
    let mut children = Vec::new();
    for input in ["Left.", "Right."] {
        let child = respond(&address, input, after(&root)).await;
        let whole = json!([{ "role": "user", "content": "Root." }, root["output"][0], { "role": "user", "content": input }]);
        let resent = respond(&address, whole, json!({ "store": false })).await;
        assert_eq!(
            (text(&child), total(&child)),
            (text(&resent), total(&resent))
        );
        assert!(
            cached(&child) >= total(&root) - 1 && cached(&resent) == 0,
            "{child}"
        );
        assert_eq!(read(&address, &route(&resent)).await.0, 404);
        children.push(child);
    }
    for child in &children {
        assert!(cached(&respond(&address, "On.", after(child)).await) >= total(child) - 1);
    }
    assert_eq!(read(&address, &route(&root)).await, (200, root.clone()));

    assert_eq!(delete(&address, &route(&root)).await, 200);
    assert_eq!(read(&address, &route(&root)).await.0, 404);
    assert_eq!(
        answer(post(&address, RESPONSES).json(&request("Again.", after(&root))))
            .await
            .0,
        404
    );
    let items = format!("{}/input_items", route(&children[1]));
    let first_page = read(&address, &format!("{items}?limit=2")).await.1;
    assert_eq!(
        (texts(&first_page), &first_page["has_more"]),
        (vec!["Right.", text(&root)], &json!(true))
    );
    let rest = read(
        &address,
        &format!("{items}?after={}", first_page["last_id"].as_str().unwrap()),
    )
    .await
    .1;
    assert_eq!(
        (texts(&rest), &rest["has_more"]),
        (vec!["Root."], &json!(false))
    );
    assert_eq!(read(&address, &format!("{items}?limit=0")).await.0, 400);
}

#[tokio::test]
async fn a_conversation_gathers_its_items_in_one_session() {
    let runtime = unshared(TINY, Device::Cpu).await;
    let (address, _) = serve(&runtime, |_| ()).await;
    let opening =
        json!({ "items": [{ "role": "user", "content": "Zero." }], "metadata": { "topic": "x" } });
    let conversation = answer(post(&address, "v1/conversations").json(&opening))
        .await
        .1;
    let own = format!("v1/conversations/{}", conversation["id"].as_str().unwrap());
    let within = json!({ "conversation": conversation["id"] });
    let first = respond(&address, "One.", within.clone()).await;
    let second = respond(&address, "Two.", within.clone()).await;
    assert!(cached(&second) >= total(&first) - 1);
    let refused = request("word ".repeat(3000), within.clone());
    assert_eq!(
        answer(post(&address, RESPONSES).json(&refused)).await.0,
        400
    );

    let listed = read(&address, &format!("{own}/items?order=asc")).await.1;
    assert_eq!(
        texts(&listed),
        ["Zero.", "One.", text(&first), "Two.", text(&second)]
    );
    let item = format!("{own}/items/{}", listed["first_id"].as_str().unwrap());
    assert_eq!(read(&address, &item).await.1, listed["data"][0]);
    assert_eq!(
        [delete(&address, &item).await, read(&address, &item).await.0],
        [200, 404]
    );
    let reference =
        json!({ "items": [{ "type": "item_reference", "id": first["output"][0]["id"] }] });
    assert_eq!(
        texts(
            &answer(post(&address, &format!("{own}/items")).json(&reference))
                .await
                .1
        ),
        [text(&first)]
    );
    assert_eq!(read(&address, &own).await.1, conversation);
    assert_eq!(
        [delete(&address, &own).await, read(&address, &own).await.0],
        [200, 404]
    );
    assert_eq!(runtime.admin().stats().await.unwrap().sessions, 0);
}

#[tokio::test]
async fn a_background_response_can_be_polled_and_cancelled() {
    let runtime = tiny().await;
    let (address, _) = serve(&runtime, |_| ()).await;
    runtime.admin().pause_all().await.unwrap();
    let [cancelled, kept] = [
        respond(&address, "A", json!({ "background": true })).await,
        respond(&address, "B", json!({ "background": true })).await,
    ];
    assert_eq!(
        read(&address, &route(&kept)).await.1["status"],
        "in_progress"
    );
    assert_eq!(
        answer(post(&address, RESPONSES).json(&request("C", after(&kept))))
            .await
            .0,
        409
    );
    assert_eq!(
        answer(post(&address, &format!("{}/cancel", route(&cancelled))))
            .await
            .1["status"],
        "cancelled"
    );
    runtime.admin().resume_all().await.unwrap();
    let ended = loop {
        let polled = read(&address, &route(&kept)).await.1;
        if polled["status"] != "in_progress" {
            break polled;
        }
    };
    assert_eq!(text(&ended), text(&respond(&address, "B", json!({})).await));
    until(&runtime, |stats| stats.running == 0).await;
}

#[tokio::test]
async fn the_quota_and_the_session_limit_evict_and_never_refuse_new_work() {
    let runtime: Runtime = builder(TINY, Device::Cpu)
        .max_sessions(2)
        .start()
        .await
        .unwrap();
    let (address, _) = serve(&runtime, |settings| {
        settings.response_quota = Some(400 << 10)
    })
    .await;
    let padded = json!({ "metadata": { "padding": "x".repeat(10_000) } });
    let oldest = respond(&address, "Old.", padded.clone()).await;
    let mut chain = respond(&address, "Chain.", json!({})).await;
    let conversation = answer(post(&address, "v1/conversations")).await.1;
    let items = format!(
        "v1/conversations/{}/items",
        conversation["id"].as_str().unwrap()
    );
    let large = json!({ "items": [{ "role": "user", "content": "y".repeat(150 << 10) }] });
    for status in [200, 429] {
        assert_eq!(answer(post(&address, &items).json(&large)).await.0, status);
    }
    for round in 0..40 {
        respond(&address, "Other.", padded.clone()).await;
        if round % 4 == 0 {
            chain = respond(&address, "On.", after(&chain)).await;
        }
    }
    assert_eq!(read(&address, &route(&oldest)).await.0, 404);
    assert_eq!(
        read(&address, &items).await.1["data"]
            .as_array()
            .unwrap()
            .len(),
        1
    );

    let (forgetful, _) = serve(&runtime, |settings| {
        settings.response_retention = Duration::from_millis(1)
    })
    .await;
    let expiring = respond(&forgetful, "Soon gone.", json!({})).await;
    while read(&forgetful, &route(&expiring)).await.0 != 404 {}
}

#[tokio::test]
async fn compaction_gives_items_that_a_request_can_go_on_from() {
    let runtime = builder(TINY, Device::Cpu)
        .max_context(512)
        .start()
        .await
        .unwrap();
    let (address, _) = serve(&runtime, |_| ()).await;
    let mut input = vec![json!({ "role": "developer", "content": "Rules." })];
    for turn in 0..30 {
        input.extend([
            json!({ "role": "user", "content": format!("Q{turn}") }),
            json!({ "role": "assistant", "content": "Yes." }),
        ]);
    }
    input.push(json!({ "type": "function_call", "call_id": "c", "name": "f", "arguments": "{}" }));
    let (status, refusal) =
        answer(post(&address, RESPONSES).json(&request(input.clone(), json!({})))).await;
    assert_eq!(
        (status, &refusal["error"]["code"]),
        (400, &json!("context_length_exceeded"))
    );
    let streamed =
        post(&address, RESPONSES).json(&request(input.clone(), json!({ "stream": true })));
    let events = streamed.send().await.unwrap().text().await.unwrap();
    assert!(
        events.contains("event: response.failed") && events.contains("context_length_exceeded"),
        "{events}"
    );

    let compacted = answer(
        post(&address, "v1/responses/compact")
            .json(&json!({ "input": input, "instructions": "Brief." })),
    )
    .await
    .1;
    let mut output = compacted["output"]
        .as_array()
        .expect("it has items")
        .clone();
    assert_eq!(
        Vec::from_iter(output.iter().map(|item| &item["type"])),
        [
            "message",
            "compaction",
            "message",
            "message",
            "function_call"
        ]
    );
    assert_eq!(output[2]["content"][0]["text"], "Q29");
    output.push(json!({ "type": "function_call_output", "call_id": "c", "output": "done" }));
    assert_eq!(
        respond(&address, output, json!({})).await["status"],
        "completed"
    );
}

/// `ACTORLM_TEST_TURNS=2000` makes it as long as an agent's day.
#[cfg(all(unix, feature = "cli"))]
#[tokio::test]
async fn a_long_chain_in_a_short_context_reuses_its_kv_and_survives_kills() {
    use super::process::Served;

    let turns = std::env::var("ACTORLM_TEST_TURNS").map_or(150, |turns| turns.parse().unwrap());
    let model = std::env::var("ACTORLM_TEST_CHAIN_MODEL").unwrap_or(TINY.into());
    let mut runs = Vec::new();
    for kill_every in [turns, turns / 5 + 1] {
        let folder = tempfile::tempdir().unwrap();
        let flags = [
            "--max-context",
            "1024",
            "--no-prefix-sharing",
            "--state-dir",
            folder.path().to_str().unwrap(),
        ];
        let mut served = Served::start_after("true", &model, &flags);
        let mut previous = json!({ "usage": { "total_tokens": 1 } });
        let mut replies = Vec::new();
        let mut reusing = 0;
        for turn in 1..=turns {
            let more = json!({ "previous_response_id": previous["id"], "truncation": "auto", "instructions": "Count.", "prompt_cache_key": "chain" });
            let response = respond(&served.http, format!("Turn {turn}."), more).await;
            reusing += usize::from(cached(&response) >= total(&previous) - 1);
            replies.push((text(&response).to_owned(), total(&response)));
            previous = response;
            if turn % kill_every == 0 {
                drop(served);
                served = Served::start_after("true", &model, &flags);
                assert_eq!(read(&served.http, &route(&previous)).await.1, previous);
            }
        }
        println!("{reusing} of {turns} turns computed only their new tokens");
        assert!(reusing * 100 >= turns * 85 || kill_every < turns);
        drop(served);
        // The session that the chain leaves gives the bits of its next logits.
        let runtime = builder(&model, Device::Cpu)
            .state_dir(folder.path())
            .start()
            .await
            .unwrap();
        let scores = runtime
            .session("http:chain")
            .await
            .unwrap()
            .score([5, 6])
            .await
            .unwrap();
        runs.push((replies, scores));
    }
    assert!(runs[0] == runs[1]);
}
