//! The families beyond Llama, and the KV policies.

use actorlm::{Device, Dispatch, KvDtype, RuntimeBuilder};
use serde_json::json;

use crate::fixtures::{
    Altered, TINY, assert_refused, builder, complete, complete_all, go_on, greedy, read_json,
    sized, start, tokens, until_quiet,
};

const GEMMA: &str = "tests/fixtures/tiny-gemma4-moe";

fn with_policy(
    family: &str,
    device: Device,
    dtype: KvDtype,
    window: Option<&str>,
) -> RuntimeBuilder {
    let builder = builder(format!("tests/fixtures/tiny-{family}"), device).kv_dtype(dtype);
    window.into_iter().fold(builder, |builder, window| {
        builder.kv_window(window.parse().unwrap())
    })
}

/// One session decodes alone. Others reach the same histories in every other way.
pub async fn check_exact(policy: RuntimeBuilder, len: usize) {
    let runtime = policy
        .prefill_chunk(37)
        .dispatch(Dispatch::Batched)
        .start()
        .await
        .unwrap();
    let admin = runtime.admin();
    let session = runtime.spawn().await.unwrap();
    let folder = tempfile::tempdir().unwrap();
    let reply = session.complete([5], greedy(len + 6).temperature(2.0).seed(1));
    let decoded = reply.await.unwrap().finish().await.unwrap();
    let history = session.history().await.unwrap();
    let assert_goes_on = |at: usize, got: actorlm::Completion| {
        assert_eq!(
            got.pieces[0].logits_digest,
            decoded.pieces[at - 1].logits_digest,
            "after {at} tokens"
        );
    };

    let path = folder.path().join("saved");
    let branch = session.fork().await.unwrap();
    for at in [len + 3, len, len / 2, 17, 3] {
        branch.rewind(at).await.unwrap();
        admin.park(branch.id()).await.unwrap();
        assert_goes_on(at, go_on(&branch, greedy(1)).await);
    }
    session.rewind(len + 2).await.unwrap();
    go_on(&session, greedy(1)).await;
    session.rewind(len + 2).await.unwrap();
    session.save(&path).await.unwrap();
    let before = until_quiet(&runtime).await.computed_tokens;
    assert_goes_on(
        len + 2,
        go_on(&runtime.load(&path).await.unwrap(), greedy(1)).await,
    );
    assert_eq!(until_quiet(&runtime).await.computed_tokens, before + 1);

    let lens = [len, len - 1, len - 17, 40, 2];
    let jobs = lens.map(|at| (history[..at].into(), greedy(1)));
    lens.into_iter()
        .zip(complete_all(&runtime, jobs).await)
        .for_each(|(at, got)| assert_goes_on(at, got));
    assert!(until_quiet(&runtime).await.shared_tokens > 0);
    runtime.shutdown().await;
}

async fn no_family_or_policy_lets_a_bit_change(device: Device) {
    let cases = [
        ("gemma4-moe", KvDtype::Int8, Some("4+64")),
        ("mistral", KvDtype::Int4, None),
        ("gemma4-moe", KvDtype::Bf16, None),
        ("gemma4-dense", KvDtype::Int4, Some("16+1")),
        ("gemma4-small", KvDtype::Bf16, Some("4+64")),
        ("gemma3", KvDtype::Bf16, Some("0+20")),
        ("qwen2", KvDtype::Int8, None),
        ("qwen3", KvDtype::Bf16, None),
        ("qwen3-moe", KvDtype::Bf16, None),
        ("granite-hybrid", KvDtype::Bf16, None),
        ("ministral3", KvDtype::Int8, None),
        ("phi3", KvDtype::Bf16, None),
        ("smollm3", KvDtype::Bf16, None),
    ];
    for (family, dtype, window) in cases.into_iter().take(sized(device, cases.len(), 2)) {
        println!("{family} in {dtype} with {window:?}");
        check_exact(
            with_policy(family, device, dtype, window),
            sized(device, 300, 110),
        )
        .await;
    }
}

on_every_device!(no_family_or_policy_lets_a_bit_change);

#[tokio::test]
async fn kv_saved_under_another_policy_is_recomputed() {
    let exact = start(GEMMA, Device::Cpu).await;
    let folder = tempfile::tempdir().unwrap();
    let session = exact.spawn().await.unwrap();
    let path = folder.path().join("saved");
    session.append(tokens(1, 200)).await.unwrap();
    session.save(&path).await.unwrap();
    let small = with_policy("gemma4-moe", Device::Cpu, KvDtype::Int8, Some("4+64"))
        .prefix_sharing(false)
        .start()
        .await
        .unwrap();
    assert_eq!(
        go_on(&small.load(&path).await.unwrap(), greedy(5)).await,
        complete(&small, tokens(1, 200), greedy(5)).await
    );
}

/// The attention of Gemma 4 26B-A4B, with all else so small that a CPU can run it.
#[tokio::test]
async fn gemma_4_sessions_stay_within_their_memory_at_the_peak() {
    let model = Altered::of("benches/shapes/gemma-4-26b-a4b");
    let model = model.set("config.json", json!({ "hidden_size": 16, "intermediate_size": 16, "vocab_size": 333, "enable_moe_block": false, "num_attention_heads": 8, "max_position_embeddings": 4096 }));
    let builder = builder(&model, Device::Cpu)
        .random_weights(true)
        .kv_window("4+64".parse().unwrap());
    let runtime = builder.start().await.unwrap();
    let session = runtime.spawn().await.unwrap();
    session.append(tokens(1, 240)).await.unwrap();
    go_on(&session, greedy(64)).await;
    // The sliding layers hold the sink's page and five more, and the full layers 19.
    assert_eq!(
        session.info().await.unwrap().kv_peak_bytes,
        16 * (6 * 25 * 8192 + 19 * 5 * 4096)
    );
}

#[tokio::test]
async fn a_policy_that_does_not_suit_the_model_is_refused_with_the_reason() {
    for (policy, reason) in [
        (
            with_policy("qwen3", Device::Cpu, KvDtype::Bf16, Some("4+64")),
            "no sliding layers",
        ),
        (
            with_policy("gemma3", Device::Cpu, KvDtype::Bf16, Some("4+64")),
            "to its own 50",
        ),
        (
            with_policy("gemma3", Device::Cpu, KvDtype::Bf16, Some("4+0")),
            "from 1",
        ),
        (
            with_policy("gemma3", Device::Cpu, KvDtype::Bf16, Some("17+8")),
            "at most 16",
        ),
        (
            with_policy("qwen2", Device::Cpu, KvDtype::Int4, None),
            "outliers",
        ),
        (
            with_policy("f32-sharded", Device::Cpu, KvDtype::Int8, None),
            "head size of 16",
        ),
    ] {
        let refusal = policy.start().await.unwrap_err().to_string();
        assert!(refusal.contains(reason), "{refusal}");
    }
    builder(TINY, Device::Cpu)
        .kv_dtype(KvDtype::Int4)
        .check()
        .await
        .unwrap();
}

pub fn with_text_config(model: &str, changes: serde_json::Value) -> Altered {
    let mut text = read_json(format!("{model}/config.json"))["text_config"].take();
    let fields = text.as_object_mut().unwrap();
    fields.extend(changes.as_object().unwrap().clone());
    fields.retain(|_, value| !value.is_null());
    Altered::of(model).set("config.json", json!({ "text_config": text }))
}

#[tokio::test]
async fn older_spellings_of_gemmas_configs_give_the_same_logits() {
    for (model, older) in [
        (
            GEMMA,
            json!({ "per_layer_config": null, "global_head_dim": 128, "num_global_key_value_heads": 1 }),
        ),
        (
            "tests/fixtures/tiny-gemma3",
            json!({
                "layer_types": null, "sliding_window_pattern": 2, "rope_parameters": null, "rope_theta": 20000.0,
                "rope_local_base_freq": 500.0, "rope_scaling": { "rope_type": "linear", "factor": 8.0 },
            }),
        ),
    ] {
        let older = start(&with_text_config(model, older), Device::Cpu).await;
        assert_eq!(
            complete(&older, tokens(1, 200), greedy(4)).await,
            complete(&start(model, Device::Cpu).await, tokens(1, 200), greedy(4)).await
        );
    }
}

#[tokio::test]
async fn a_gemma_setting_that_is_not_implemented_is_refused_by_name() {
    for (model, changes) in [
        (GEMMA, json!({ "use_bidirectional_attention": "all" })),
        (
            GEMMA,
            json!({ "per_layer_config": { "1": { "intermediate_size": 64 } } }),
        ),
        (
            GEMMA,
            json!({ "layer_types": ["linear_attention", "full_attention"] }),
        ),
        (GEMMA, json!({ "num_kv_shared_layers": 2 })),
        (GEMMA, json!({ "top_k_experts": 7 })),
        (
            "tests/fixtures/tiny-gemma3",
            json!({ "attn_logit_softcapping": 50.0 }),
        ),
    ] {
        let key = changes.as_object().unwrap().keys().next().unwrap().clone();
        let model = with_text_config(model, changes);
        assert_refused(&model, &[&key]).await;
    }
}
