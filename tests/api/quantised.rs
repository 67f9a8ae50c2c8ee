//! Weights of 4 and 8 bits, and the formats that are refused. `reference.rs` compares each format with transformers.

use actorlm::{Device, Weights};
use safetensors::SafeTensors;
use serde_json::json;

use crate::fixtures::{Altered, TINY, assert_refused, builder, complete, greedy, sized, tokens};

const MOE: &str = "tests/fixtures/tiny-qwen3-moe";

async fn more_bits_stay_closer_to_the_checkpoint(device: Device) {
    let mut logprobs = Vec::new();
    for weights in [Weights::Auto, Weights::Int8, Weights::Int4, Weights::Fp8] {
        let runtime = builder(MOE, device).weights(weights).start().await.unwrap();
        let mut own = Vec::new();
        for seed in 0..sized(device, 40, 12) {
            own.push(
                complete(&runtime, tokens(seed, 9), greedy(1).logit_bias(9, 100.0))
                    .await
                    .pieces[0]
                    .logprob,
            );
        }
        logprobs.push(own);
        runtime.shutdown().await;
    }
    let error = |index: usize| {
        logprobs[index]
            .iter()
            .zip(&logprobs[0])
            .map(|(a, b)| (a - b).abs())
            .sum::<f32>()
            / logprobs[0].len() as f32
    };
    assert!(
        0.0 < error(1) && error(1) < 0.1 && 4.0 * error(1) < error(2) && error(2) < 1.0,
        "{} {}",
        error(1),
        error(2)
    );
    assert!(error(1) < error(3) && error(3) < error(2), "{}", error(3));
}

on_every_device!(more_bits_stay_closer_to_the_checkpoint);

#[tokio::test]
async fn a_snapshot_from_other_weights_has_its_kv_computed_again() {
    let folder = tempfile::tempdir().unwrap();
    let start = async |weights| {
        builder(MOE, Device::Cpu)
            .weights(weights)
            .start()
            .await
            .unwrap()
    };
    let session = start(Weights::Auto).await.spawn().await.unwrap();
    let path = folder.path().join("s");
    session.append(tokens(1, 50)).await.unwrap();
    session.save(&path).await.unwrap();
    let small = start(Weights::Int4).await;
    let reply = small
        .load(&path)
        .await
        .unwrap()
        .generate(greedy(4))
        .await
        .unwrap()
        .finish()
        .await
        .unwrap();
    assert_eq!(reply, complete(&small, tokens(1, 50), greedy(4)).await);
}

#[tokio::test]
async fn other_formats_are_refused_by_name() {
    let with =
        |settings| Altered::of(TINY).set("config.json", json!({ "quantization_config": settings }));
    for (model, name) in [
        (
            with(json!({ "quant_method": "awq", "version": "gemv" })),
            "AWQ GEMV",
        ),
        (
            with(json!({ "quant_method": "gptq", "checkpoint_format": "marlin" })),
            "GPTQ MARLIN",
        ),
        (
            with(json!({ "quant_method": "fp8", "fmt": "e5m2" })),
            "FP8 E5M2",
        ),
        (
            with(json!({ "quant_method": "bitsandbytes" })),
            "BITSANDBYTES",
        ),
        (
            with(json!({ "quant_method": "compressed-tensors", "format": "nvfp4-pack-quantized" })),
            "NVFP4",
        ),
        (
            with(
                json!({ "quant_method": "compressed-tensors", "transform_config": { "config_groups": {} } }),
            ),
            "SpinQuant",
        ),
        (
            with(json!({ "bits": 4, "lm_head": { "mode": "mxfp4" } })),
            "MXFP4",
        ),
    ] {
        assert_refused(&model, &[name, "--weights"]).await;
    }
}

#[tokio::test]
async fn a_packed_tensor_that_is_missing_or_does_not_fit_is_named() {
    for (format, tensor) in [
        ("awq", "qzeros"),
        ("gptq", "scales"),
        ("w4a16", "weight_scale"),
        ("w4a16", "weight_zero_point"),
        ("gptq-3-scattered", "g_idx"),
        ("fp8-block", "weight_scale_inv"),
    ] {
        let folder = format!("tests/fixtures/packed-{format}");
        let bytes = std::fs::read(format!("{folder}/model.safetensors")).unwrap();
        let file = SafeTensors::deserialize(&bytes).unwrap();
        let name = format!("model.layers.0.mlp.down_proj.{tensor}");
        let misfit = file.tensor("model.embed_tokens.weight").unwrap();
        for replacement in [None, Some((name.clone(), misfit))] {
            let others = file
                .tensors()
                .into_iter()
                .filter(|(other, _)| *other != name);
            let model = Altered::of(&folder);
            safetensors::serialize_to_file(
                others.chain(replacement),
                None,
                &model.file("model.safetensors"),
            )
            .unwrap();
            assert_refused(&model, &[&name]).await;
        }
    }
}

#[tokio::test]
async fn fp8_scales_for_other_blocks_than_the_configs_are_refused() {
    let settings =
        json!({ "quantization_config": { "quant_method": "fp8", "weight_block_size": [64, 64] } });
    let model = Altered::of("tests/fixtures/packed-fp8-block").set("config.json", settings);
    assert_refused(&model, &["weight_scale_inv has the shape"]).await;
}

#[tokio::test]
async fn a_model_that_cannot_fit_is_refused_with_the_flags_that_would_help() {
    let huge = Altered::of(TINY).set(
        "config.json",
        json!({ "hidden_size": 1 << 20, "intermediate_size": 1 << 22 }),
    );
    let refusal = builder(&huge, Device::Cpu)
        .random_weights(true)
        .start()
        .await
        .unwrap_err()
        .to_string();
    assert!(
        refusal.contains("--weights int8 (") && refusal.contains("--weights int4 ("),
        "{refusal}"
    );
}
