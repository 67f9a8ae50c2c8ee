//! Drafters that read the model's hidden states: they change no bit, and one for another model is refused.

mod reference;

use actorlm::{Device, Dispatch, KvDtype, Runtime, RuntimeBuilder, Sampling, Speculation, Weights};
use serde_json::json;

use crate::fixtures::{
    Altered, TINY, builder, complete_all, go_on, greedy, sized, start, tokens, until_quiet,
};

use crate::hybrid::{DENSE, MOE};

const GEMMA: &str = "tests/fixtures/tiny-gemma4-moe";
const QWEN: &str = "tests/fixtures/tiny-qwen3";

fn with_drafter(builder: RuntimeBuilder, name: &str) -> RuntimeBuilder {
    let drafter = match name {
        "mtp" => Speculation::Mtp,
        _ => Speculation::Model(format!("tests/fixtures/{name}").into()),
    };
    builder.speculate(drafter).untimed_drafts()
}

/// A random drafter is right only where the noise, which it shares with the model, outweighs the logits.
fn hot(len: usize, seed: u64) -> Sampling {
    greedy(len).temperature(2.0).seed(seed)
}

async fn no_drafter_changes_a_bit(device: Device) {
    type Settings = fn(RuntimeBuilder) -> RuntimeBuilder;
    let cases: [(&str, &str, Settings); 9] = [
        (QWEN, "dflash2-qwen3", |builder| builder),
        (GEMMA, "assistant-gemma4", |builder| {
            builder
                .kv_window("4+17".parse().unwrap())
                .kv_dtype(KvDtype::Int8)
        }),
        (TINY, "dflash-speculators", |builder| {
            builder.dispatch(Dispatch::Streams)
        }),
        (GEMMA, "dflash-gemma4", |builder| {
            builder.weights(Weights::Int4)
        }),
        (QWEN, "dflash-qwen3", |builder| {
            builder.weights(Weights::Fp8).dispatch(Dispatch::Serial)
        }),
        (TINY, "dflash-llama", |builder| builder),
        (MOE, "mtp", |builder| builder),
        (DENSE, "mtp", |builder| {
            builder.weights(Weights::Int4).dispatch(Dispatch::Streams)
        }),
        (
            "tests/fixtures/tiny-gemma4-small",
            "assistant-shared-kv",
            |builder| builder,
        ),
    ];
    let (cases, len) = sized(device, (&cases[..], 120), (&cases[..2], 24));
    let styles = [
        hot(len, 1),
        hot(len, 2).top_p(0.9).logit_bias(7, 2.0),
        greedy(len),
        hot(len, 3).frequency_penalty(0.1),
        Sampling::greedy().regex("[a-z]{9}"),
    ];
    let jobs = || {
        (0..)
            .zip(&styles)
            .map(|(seed, style)| (tokens(seed, 30).into(), style.clone()))
    };
    for &(model, drafter, settings) in cases {
        let plain = || settings(builder(model, device));
        let expected = complete_all(&plain().start().await.unwrap(), jobs()).await;
        for (drafting, must_draft) in [(plain().draft_tokens(15), true), (plain(), false)] {
            let runtime = with_drafter(drafting, drafter).start().await.unwrap();
            assert_eq!(complete_all(&runtime, jobs()).await, expected, "{drafter}");
            assert_eq!(
                complete_all(&runtime, jobs().take(1)).await,
                expected[..1],
                "{drafter}"
            );
            let stats = runtime.admin().stats().await.unwrap();
            assert!(
                stats.accepted_tokens > 0 || !must_draft,
                "{drafter}: {stats:?}"
            );
            runtime.shutdown().await;
        }
    }
}

async fn dflash_changes_no_bit_beside_a_recurrent_state_or_sinks(device: Device) {
    let jobs = || (0..4).map(|seed| (tokens(seed, 30).into(), hot(120, seed)));
    for (model, layers) in [(DENSE, 4), ("tests/fixtures/gpt-oss-bf16", 2)] {
        let taps =
            json!({ "block_size": 16, "mask_token_id": 2, "target_layer_ids": [0, layers - 1] });
        let drafter = Altered::of("tests/fixtures/dflash-qwen3").set(
            "config.json",
            json!({ "hidden_size": 64, "num_target_layers": layers, "dflash_config": taps }),
        );
        let plain = || builder(model, device).random_weights(true);
        let expected = complete_all(&plain().start().await.unwrap(), jobs()).await;
        let drafting = plain()
            .speculate(Speculation::Model(drafter.as_ref().into()))
            .draft_tokens(15);
        let runtime = drafting.start().await.unwrap();
        assert_eq!(complete_all(&runtime, jobs()).await, expected, "{model}");
        let stats = until_quiet(&runtime).await;
        assert!(
            (1..stats.drafted_tokens).contains(&stats.accepted_tokens),
            "{model}: {stats:?}"
        );
    }
}

on_every_device!(
    no_drafter_changes_a_bit;
    real weights: dflash_changes_no_bit_beside_a_recurrent_state_or_sinks
);

#[tokio::test]
async fn drafts_are_the_same_after_a_fork_a_rewind_a_park_and_a_snapshot_without_the_drafter() {
    for (model, drafter) in [
        (GEMMA, "dflash-gemma4"),
        (GEMMA, "assistant-gemma4"),
        (DENSE, "mtp"),
    ] {
        let runtime = with_drafter(builder(model, Device::Cpu).draft_tokens(3), drafter)
            .start()
            .await
            .unwrap();
        let accepted = async || until_quiet(&runtime).await.accepted_tokens;
        // A draft is cut short where it would run too far ahead of the reader, which is 24 tokens for a recurrent model.
        // Replies that are shorter than that have the same drafts however slowly they are read.
        let three_replies = async |session| {
            let mut replies = Vec::new();
            for _ in 0..3 {
                let before = accepted().await;
                let reply = go_on(session, hot(20, 1)).await;
                replies.push((reply.pieces, accepted().await - before));
            }
            replies
        };
        let prompted = async |runtime: &Runtime| {
            let session = runtime.spawn().await.unwrap();
            session.append(tokens(1, 130)).await.unwrap();
            session
        };
        let session = prompted(&runtime).await;
        let fork = session.fork().await.unwrap();
        let expected = three_replies(&session).await;
        let total_accepted: u64 = expected.iter().map(|(_, accepted)| accepted).sum();
        assert!(total_accepted > 5, "{drafter}: {total_accepted}");

        runtime.admin().park(fork.id()).await.unwrap();
        session.rewind(130).await.unwrap();
        let folder = tempfile::tempdir().unwrap();
        let file = folder.path().join("saved");
        let plain = start(model, Device::Cpu).await;
        prompted(&plain).await.save(&file).await.unwrap();
        let loaded = runtime.load(&file).await.unwrap();
        for session in [&fork, &session, &loaded] {
            assert_eq!(three_replies(session).await, expected, "{drafter}");
        }

        session.rewind(130).await.unwrap();
        session.save(&file).await.unwrap();
        let without_drafter = plain.load(&file).await.unwrap();
        for (pieces, _) in &expected {
            assert_eq!(&go_on(&without_drafter, hot(20, 1)).await.pieces, pieces);
        }
    }
}

#[tokio::test]
async fn ngrams_take_over_where_a_reply_repeats_itself() {
    let runtime = with_drafter(builder(TINY, Device::Cpu), "dflash-llama")
        .start()
        .await
        .unwrap();
    complete_all(
        &runtime,
        [(tokens(1, 30).into(), greedy(400).logit_bias(7, 100.0))],
    )
    .await;
    let stats = runtime.admin().stats().await.unwrap();
    assert!(stats.steps < 80, "{stats:?}");
}

#[tokio::test]
async fn a_drafter_for_another_model_is_refused_without_its_weights() {
    let own = |changes| json!({ "dflash_config": changes });
    for (model, drafter, changes, words) in [
        (
            QWEN,
            "dflash-llama",
            json!({}),
            "another model, as it expects a hidden size of 48 and the model has 32",
        ),
        (
            TINY,
            "dflash-llama",
            json!({ "num_target_layers": 36 }),
            "a number of layers of 36",
        ),
        (
            TINY,
            "dflash-llama",
            json!({ "vocab_size": 151_936 }),
            "a vocabulary of 151936",
        ),
        (
            TINY,
            "dflash-llama",
            own(json!({ "mask_token_id": 2, "target_layer_ids": [2] })),
            "after 3 layers",
        ),
        (
            TINY,
            "dflash-llama",
            own(json!({ "mask_token_id": 333, "target_layer_ids": [0] })),
            "mask_token_id",
        ),
        (
            TINY,
            "dflash-llama",
            own(json!({ "mask_token_id": 2, "target_layer_ids": [] })),
            "1 to 64",
        ),
        (
            TINY,
            "dflash-llama",
            json!({ "block_size": 1 }),
            "drafts nothing",
        ),
        (
            TINY,
            "dflash-speculators",
            json!({ "speculators_model_type": "eagle3" }),
            "only dflash and dflash2",
        ),
        (
            TINY,
            "dflash-speculators",
            json!({ "draft_vocab_size": 334 }),
            "draft_vocab_size",
        ),
        (
            QWEN,
            "assistant-shared-kv",
            json!({}),
            "the KV of a Gemma 4",
        ),
    ] {
        let copy = Altered::of(&format!("tests/fixtures/{drafter}")).set("config.json", changes);
        std::fs::remove_file(copy.file("model.safetensors")).unwrap();
        let refusal = builder(model, Device::Cpu)
            .speculate(Speculation::Model(copy.as_ref().into()))
            .check()
            .await
            .unwrap_err();
        assert!(refusal.to_string().contains(words), "{refusal}");
    }
    crate::fixtures::assert_refused("tests/fixtures/dflash-llama", &["--speculate"]).await;
}

#[tokio::test]
async fn mtp_is_refused_where_the_checkpoint_has_no_such_layer() {
    for model in [
        QWEN,
        "tests/fixtures/qwen35-mlx",
        "tests/fixtures/gguf/tiny-qwen3.gguf",
    ] {
        let refusal = with_drafter(builder(model, Device::Cpu), "mtp")
            .check()
            .await
            .unwrap_err()
            .to_string();
        assert!(
            refusal.contains("no layer for multi-token prediction"),
            "{refusal}"
        );
    }
}
