//! Agreement with Hugging Face transformers, as recorded by `tests/reference/make_references.py`.

use actorlm::{Device, Message};

use crate::fixtures::{greedy, read_json, smollm2, start};

#[derive(serde::Deserialize)]
struct Reference {
    tokens: Vec<u32>,
    probes: Vec<Probe>,
    conversation: Vec<Message>,
    chat_ids: Vec<u32>,
}

#[derive(serde::Deserialize)]
struct Probe {
    length: usize,
    ids: Vec<u32>,
    float32: Vec<f32>,
    bfloat16: Vec<f32>,
}

fn mean_and_worst(errors: &[f32]) -> (f32, f32) {
    (
        errors.iter().sum::<f32>() / errors.len() as f32,
        errors.iter().copied().fold(0.0, f32::max),
    )
}

async fn check(model: &str, name: &str, device: Device) {
    let reference: Reference =
        serde_json::from_value(read_json(format!("tests/reference/{name}.json"))).unwrap();
    let runtime = start(model, device).await;
    let session = runtime.spawn().await.unwrap();
    let (mut ours, mut theirs, mut done) = (Vec::new(), Vec::new(), 0);
    for probe in &reference.probes {
        // Forcing the next token of the text lets one session visit every probe.
        let sampling = greedy(1)
            .top_logprobs(20)
            .logit_bias(reference.tokens[probe.length], 100.0);
        let reply = session
            .complete(&reference.tokens[done..probe.length], sampling)
            .await
            .unwrap();
        let piece = reply.finish().await.unwrap().pieces.remove(0);
        assert_eq!(piece.token, reference.tokens[probe.length]);
        done = probe.length + 1;
        for ((id, exact), rounded) in probe.ids.iter().zip(&probe.float32).zip(&probe.bfloat16) {
            let got = piece
                .top_logprobs
                .iter()
                .find(|top| top.token == *id)
                .expect("among the top 20");
            ours.push((got.logprob - exact).abs());
            theirs.push((rounded - exact).abs());
        }
    }
    let (ours, theirs) = (mean_and_worst(&ours), mean_and_worst(&theirs));
    println!(
        "{name} on {device}: mean and worst error {ours:.4?}; transformers in bfloat16 {theirs:.4?}"
    );
    assert!(ours.0 <= theirs.0 && ours.1 <= theirs.1);

    // The conversation has two turns, so a template and a tokenizer that both add BOS would show.
    let reply = session
        .chat(reference.conversation, greedy(1))
        .await
        .unwrap();
    drop(reply);
    assert_eq!(session.history().await.unwrap(), reference.chat_ids);
    runtime.shutdown().await;
}

async fn tiny_checkpoints_are_as_close_to_float32_as_transformers_bfloat16(device: Device) {
    for name in ["tiny-bf16", "tiny-f16", "tiny-f32-sharded"] {
        check(&format!("tests/fixtures/{name}"), name, device).await;
    }
}

async fn smollm2_is_as_close_to_float32_as_transformers_bfloat16(device: Device) {
    check(&smollm2(), "smollm2-135m", device).await;
}

on_every_device!(
    tiny_checkpoints_are_as_close_to_float32_as_transformers_bfloat16;
    real weights:
    smollm2_is_as_close_to_float32_as_transformers_bfloat16,
);
