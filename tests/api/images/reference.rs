//! Agreement with transformers' processors and models, as recorded by `tests/reference/make_vision.py`.

use actorlm::{ContentPart, Device, Message, Role, Runtime};
use serde_json::Value;

use super::picture;
use crate::fixtures::{go_on, greedy, read_json, sized, start};
use crate::reference::{Errors, assert_as_close_on_average, mean_and_worst};

#[derive(serde::Deserialize)]
struct Case {
    messages: Vec<Value>,
    prompt: Vec<u32>,
    continuation: Vec<u32>,
    ids: Vec<Vec<u32>>,
    float32: Vec<Vec<f32>>,
    bfloat16: Vec<Vec<f32>>,
}

fn message(recorded: &Value) -> Message {
    let part = |part: &Value| match part["path"].as_str() {
        Some(path) => ContentPart::from(picture(path)),
        None => part["text"].as_str().unwrap().into(),
    };
    let role = if recorded["role"] == "user" {
        Role::User
    } else {
        Role::Assistant
    };
    Message::from_content(
        role,
        recorded["content"].as_array().unwrap().iter().map(part),
    )
}

/// Gives our errors against float32, and those of transformers in bfloat16, over the last `cases` of a reference.
pub async fn check(runtime: &Runtime, name: &str, cases: usize) -> [Errors; 2] {
    let recorded = read_json(format!("tests/reference/{name}.json"))["cases"].take();
    let mut ours = Vec::new();
    let mut theirs = Vec::new();
    for case in serde_json::from_value::<Vec<Case>>(recorded)
        .unwrap()
        .iter()
        .rev()
        .take(cases)
    {
        let session = runtime.spawn().await.unwrap();
        for (index, &token) in case.continuation.iter().enumerate() {
            let forced = greedy(1).top_logprobs(20).logit_bias(token, 100.0);
            let reply = if index == 0 {
                let reply = session.chat(Vec::from_iter(case.messages.iter().map(message)), forced);
                reply.await.unwrap().finish().await.unwrap()
            } else {
                go_on(&session, forced).await
            };
            let expected = [&case.prompt, &case.continuation[..=index]].concat();
            assert_eq!(session.history().await.unwrap(), expected, "{name}");
            let top = &reply.pieces[0].top_logprobs;
            for ((id, exact), rounded) in case.ids[index]
                .iter()
                .zip(&case.float32[index])
                .zip(&case.bfloat16[index])
            {
                let got = top
                    .iter()
                    .find(|top| top.token == *id)
                    .expect("among the top 20");
                ours.push((got.logprob - exact).abs());
                theirs.push((rounded - exact).abs());
            }
        }
    }
    let [ours, theirs] = [ours, theirs].map(|errors| mean_and_worst(&errors));
    println!("{name}: mean and worst error {ours:.4?}; transformers in bfloat16 {theirs:.4?}");
    [ours, theirs]
}

async fn every_tower_is_as_close_to_float32_as_transformers_bfloat16(device: Device) {
    let mut errors = Vec::new();
    for family in [
        "idefics3",
        "gemma3",
        "gemma4",
        "gemma4-small",
        "gemma4-unified",
    ] {
        let name = format!("vision-{family}");
        let runtime = start(format!("tests/fixtures/{name}"), device).await;
        errors.push(check(&runtime, &name, sized(device, usize::MAX, 2)).await);
        runtime.shutdown().await;
    }
    errors.into_iter().for_each(assert_as_close_on_average);
}

on_every_device!(every_tower_is_as_close_to_float32_as_transformers_bfloat16);
