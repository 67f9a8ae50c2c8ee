//! Qwen3.5, whose delta nets have a recurrent state.

use actorlm::{Device, Dispatch, KvDtype, Sampling, Speculation, Weights};
use serde_json::json;

use crate::exact::{check_company, crowd};
use crate::families::{check_exact, with_text_config};
use crate::fixtures::{
    Altered, assert_refused, builder, complete, complete_all, go_on, greedy, sized, start, tokens,
    unshared, until, until_quiet,
};
use crate::reference::{assert_as_close_in_fp8, assert_as_close_on_average, check_whole};

pub const DENSE: &str = "tests/fixtures/qwen35-dense";
pub const MOE: &str = "tests/fixtures/qwen35-moe";

async fn it_agrees_with_transformers_over_1100_tokens(device: Device) {
    let names = [
        "qwen35-dense",
        "qwen35-moe",
        "qwen35-mlx",
        "qwen35-w4a16",
        "qwen35-fp8",
    ];
    for name in names.into_iter().take(sized(device, names.len(), 2)) {
        let [ours, theirs] = check_whole(
            builder(format!("tests/fixtures/{name}"), device),
            name,
            device,
        )
        .await;
        match name.ends_with("fp8") {
            true => assert_as_close_in_fp8([ours, theirs], device),
            false => assert_as_close_on_average([ours, theirs]),
        }
    }
}

async fn no_way_to_a_history_changes_a_bit(device: Device) {
    check_exact(builder(MOE, device), sized(device, 300, 110)).await;
    if device != Device::Wgpu {
        check_exact(
            builder(DENSE, device)
                .kv_dtype(KvDtype::Int8)
                .weights(Weights::Int4),
            300,
        )
        .await;
    }
}

on_every_device!(
    it_agrees_with_transformers_over_1100_tokens,
    no_way_to_a_history_changes_a_bit;
    real weights: company_changes_no_bit_in_a_pool_that_holds_few_states, drafts_change_no_bit
);

async fn company_changes_no_bit_in_a_pool_that_holds_few_states(device: Device) {
    check_company(DENSE, device, 2 << 20, crowd(300, 30)).await;
}

async fn drafts_change_no_bit(device: Device) {
    let jobs = || {
        (0..5).map(|seed| {
            (
                tokens(seed, 9).repeat(6).into(),
                greedy(90).temperature(0.4 * seed as f32).seed(seed),
            )
        })
    };
    let forced = || {
        [(
            tokens(1, 40).into(),
            Sampling::greedy().regex("([a-z] and then, much later, ){5}"),
        )]
    };
    let expected = complete_all(&start(MOE, device).await, jobs().chain(forced())).await;
    for (drafter, dispatch) in [
        (MOE, Dispatch::Batched),
        (DENSE, Dispatch::Serial),
        (DENSE, Dispatch::Streams),
    ] {
        let drafting = builder(MOE, device)
            .speculate(Speculation::Model(drafter.into()))
            .untimed_drafts();
        let runtime = drafting.dispatch(dispatch).start().await.unwrap();
        for (job, expected) in jobs().chain(forced()).zip(&expected) {
            assert_eq!(complete(&runtime, job.0, job.1).await, *expected);
        }
        let stats = until_quiet(&runtime).await;
        assert!(
            stats.accepted_tokens > 0
                && (drafter == MOE || stats.drafted_tokens > stats.accepted_tokens),
            "{stats:?}"
        );
    }
}

#[tokio::test]
async fn a_reply_that_is_dropped_is_undone_without_a_replay() {
    let runtime = unshared(DENSE, Device::Cpu).await;
    let expected = complete(&runtime, tokens(1, 70), greedy(40)).await.pieces;
    for taken in [1, 9, 26, 32] {
        let session = runtime.spawn().await.unwrap();
        let mut reply = session.complete(tokens(1, 70), greedy(200)).await.unwrap();
        for _ in 0..taken {
            reply.next().await.unwrap().unwrap();
        }
        until(&runtime, |stats| stats.stalled == 1).await;
        drop(reply);
        let before = until_quiet(&runtime).await.computed_tokens;
        assert_eq!(
            go_on(&session, greedy(1)).await.pieces[0].logits_digest,
            expected[taken].logits_digest
        );
        assert_eq!(until_quiet(&runtime).await.computed_tokens, before + 1);
    }
}

#[tokio::test]
async fn a_snapshot_holds_nothing_of_another_session() {
    let folder = tempfile::tempdir().unwrap();
    let mut saved = Vec::new();
    for other in [1, 2] {
        let runtime = builder(DENSE, Device::Cpu)
            .kv_budget(1 << 20)
            .start()
            .await
            .unwrap();
        for seed in 0..8 {
            complete(&runtime, tokens(10 * other + seed, 90), greedy(1)).await;
        }
        let session = runtime.spawn().await.unwrap();
        session.append(tokens(3, 40)).await.unwrap();
        let path = folder.path().join("saved");
        session.save(&path).await.unwrap();
        let file = std::fs::read(path).unwrap();
        // The header's keys are in no fixed order.
        let header_bytes = u64::from_le_bytes(*file.first_chunk().unwrap()) as usize;
        saved.push(file[8 + header_bytes..].to_vec());
    }
    let difference = saved[0].iter().zip(&saved[1]).position(|(a, b)| a != b);
    assert_eq!((difference, saved[0].len()), (None, saved[1].len()));
    assert!(saved[0].len() > 50_000, "{} bytes", saved[0].len());
}

#[tokio::test]
async fn a_config_without_layer_types_or_a_tower_gives_the_same_logits() {
    let expected = complete(&start(MOE, Device::Cpu).await, tokens(1, 50), greedy(4)).await;
    let text_config =
        crate::fixtures::read_json(format!("{MOE}/config.json"))["text_config"].take();
    let text_only = Altered::of(MOE);
    std::fs::write(text_only.file("config.json"), text_config.to_string()).unwrap();
    for model in [
        with_text_config(
            MOE,
            json!({ "layer_types": null, "full_attention_interval": 2 }),
        ),
        text_only,
    ] {
        assert_eq!(
            complete(&start(&model, Device::Cpu).await, tokens(1, 50), greedy(4)).await,
            expected
        );
    }
}

#[tokio::test]
async fn a_setting_that_is_not_implemented_is_refused_by_name() {
    for changes in [
        json!({ "linear_conv_kernel_dim": 5 }),
        json!({ "linear_key_head_dim": 48 }),
        json!({ "linear_value_head_dim": 256 }),
        json!({ "linear_num_key_heads": 3 }),
        json!({ "attn_output_gate": false }),
        json!({ "rms_norm_eps": 1e39 }),
        json!({ "output_gate_type": "sigmoid" }),
        json!({ "layer_types": ["linear_attention", "linear_attention"] }),
        json!({ "layer_types": ["sliding_attention", "full_attention"] }),
    ] {
        let key = changes.as_object().unwrap().keys().next().unwrap().clone();
        assert_refused(&with_text_config(MOE, changes), &[&key]).await;
    }
    let refusal = builder(DENSE, Device::Cpu)
        .kv_budget(100 << 10)
        .start()
        .await
        .unwrap_err()
        .to_string();
    assert!(refusal.contains("raise --kv-budget"), "{refusal}");
}
