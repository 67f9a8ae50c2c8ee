//! The forms that a model's folder comes in, and the ways in which it can be wrong.

use std::fs;
use std::path::Path;

use actorlm::{Completion, Device, Runtime};
use safetensors::SafeTensors;
use serde_json::json;

use crate::fixtures::{
    Altered, TINY, assert_refused, builder, complete, greedy, read_json, start, tokens,
};

const SHARDED: &str = "tests/fixtures/tiny-f32-sharded";

async fn answer(model: impl AsRef<Path>) -> Completion {
    complete(&start(&model, Device::Cpu).await, tokens(1, 200), greedy(4)).await
}

#[tokio::test]
async fn tied_embeddings_give_the_same_logits_with_and_without_lm_head() {
    let model = Altered::of(TINY);
    let bytes = fs::read(model.file("model.safetensors")).unwrap();
    let file = SafeTensors::deserialize(&bytes).unwrap();
    assert!(file.tensor("lm_head.weight").is_err());
    let mut tensors = file.tensors();
    tensors.push((
        "lm_head.weight".into(),
        file.tensor("model.embed_tokens.weight").unwrap(),
    ));
    safetensors::serialize_to_file(tensors, None, &model.file("model.safetensors")).unwrap();

    let expected = answer(TINY).await;
    assert_eq!(answer(&model).await, expected);
    assert_eq!(
        answer(model.set("config.json", json!({ "tie_word_embeddings": false }))).await,
        expected
    );
}

#[tokio::test]
async fn a_head_that_differs_is_used_though_the_config_ties_it() {
    let untied = "tests/fixtures/tiny-f16";
    let model = Altered::of(untied).set("config.json", json!({ "tie_word_embeddings": true }));
    assert_eq!(answer(&model).await, answer(untied).await);
}

#[tokio::test]
async fn a_stale_index_gives_way_to_the_shards_that_are_there() {
    let index = json!({ "weight_map": { "lm_head.weight": "model-00001-of-00009.safetensors" } });
    let model = Altered::of(SHARDED).set("model.safetensors.index.json", index);
    assert_eq!(answer(&model).await, answer(SHARDED).await);
    let last = "model-00002-of-00002.safetensors";
    fs::remove_file(model.file(last)).unwrap();
    assert_refused(&model, &[last]).await;
}

#[tokio::test]
async fn both_spellings_of_a_config_give_the_same_logits() {
    for model in [TINY, SHARDED] {
        let mut config = read_json(format!("{model}/config.json"));
        let mut rope = config["rope_parameters"].take();
        let theta = rope.as_object_mut().unwrap().remove("rope_theta");
        let older = json!({
            "rope_parameters": null, "rope_theta": theta, "rope_scaling": rope,
            "dtype": null, "torch_dtype": config["dtype"],
        });
        let older = Altered::of(model).set("config.json", older);
        let expected = answer(model).await;
        assert_eq!(answer(&older).await, expected);
        assert_ne!(
            answer(older.set("config.json", json!({ "rope_theta": null }))).await,
            expected
        );
    }
}

#[tokio::test]
async fn files_saved_on_windows_give_the_same_chat() {
    let model = Altered::of(SHARDED);
    for name in [
        "config.json",
        "tokenizer.json",
        "tokenizer_config.json",
        "chat_template.jinja",
    ] {
        let text = fs::read_to_string(model.file(name)).unwrap();
        fs::write(
            model.file(name),
            format!("\u{feff}{}", text.replace('\n', "\r\n")),
        )
        .unwrap();
    }
    let chat = async |runtime: Runtime| {
        runtime
            .spawn()
            .await?
            .chat("Hello", greedy(3))
            .await?
            .finish()
            .await
    };
    assert_eq!(
        chat(start(&model, Device::Cpu).await).await.unwrap(),
        chat(start(SHARDED, Device::Cpu).await).await.unwrap()
    );
}

#[tokio::test]
async fn an_unsupported_config_is_refused_by_name() {
    for (changes, words) in [
        (json!({ "model_type": "mamba" }), ["model_type", "mamba"]),
        (
            json!({ "model_type": "mamba", "quantization_config": { "quant_method": "bitsandbytes" } }),
            ["model_type", "mamba"],
        ),
        (
            json!({ "model_type": "granitemoehybrid", "layer_types": ["attention", "mamba"] }),
            ["layer_types", "mamba"],
        ),
        (
            json!({ "model_type": "phi3", "rope_scaling": { "type": "su", "long_factor": [1.0] } }),
            ["rope_scaling", "LongRoPE"],
        ),
        (
            json!({ "rope_parameters": { "rope_type": "longrope" } }),
            ["rope_type", "longrope"],
        ),
        (
            json!({ "partial_rotary_factor": 0.05 }),
            ["partial_rotary_factor", "even"],
        ),
        (
            json!({ "rope_scaling": { "type": "dynamic" } }),
            ["rope_type", "dynamic"],
        ),
        (
            json!({ "rope_scaling": { "rope_type": "llama3" } }),
            ["factor", "missing"],
        ),
        (
            json!({ "rope_scaling": { "rope_type": "yarn", "factor": 4, "rope_theta": 1 } }),
            ["rope_theta", "above 1"],
        ),
        (json!({ "hidden_act": "gelu" }), ["hidden_act", "gelu"]),
        (
            json!({ "attention_bias": true }),
            ["attention_bias", "not implemented"],
        ),
        (
            json!({ "quantization_config": {} }),
            ["quantization_config", "bf16"],
        ),
        (
            json!({ "hidden_size": 50 }),
            ["hidden_size", "multiple of 16"],
        ),
        (
            json!({ "num_attention_heads": 0 }),
            ["num_attention_heads", "from 1"],
        ),
        (
            json!({ "num_key_value_heads": 2 }),
            ["num_key_value_heads", "divide"],
        ),
        (
            json!({ "num_hidden_layers": 1_000_000 }),
            ["num_hidden_layers", "limit"],
        ),
        (json!({ "vocab_size": "many" }), ["vocab_size", "many"]),
        (json!({ "intermediate_size": 160 }), ["gate_proj", "shape"]),
        (
            json!({ "tie_word_embeddings": false }),
            ["lm_head.weight", "no file holds"],
        ),
    ] {
        assert_refused(Altered::of(TINY).set("config.json", changes), &words).await;
    }
}

#[tokio::test]
async fn a_missing_or_truncated_file_is_named() {
    let shard = read_json(format!("{SHARDED}/model.safetensors.index.json"))["weight_map"]["lm_head.weight"].take();
    for (model, name) in [
        (TINY, "config.json"),
        (TINY, "tokenizer.json"),
        (TINY, "model.safetensors"),
        (SHARDED, shard.as_str().unwrap()),
    ] {
        let model = Altered::of(model);
        let whole = fs::read(model.file(name)).unwrap();
        for len in [0, 20, whole.len() - 5] {
            fs::write(model.file(name), &whole[..len]).unwrap();
            assert_refused(&model, &[name, "download the model again"]).await;
        }
        fs::remove_file(model.file(name)).unwrap();
        assert_refused(&model, &[name, "download the model again"]).await;
    }
    assert_refused("./no/such/folder", &["no model at", "hub id"]).await;
    assert_refused(format!("{TINY}/config.json"), &["it is a file"]).await;
}

#[tokio::test]
async fn an_index_cannot_name_a_file_outside_the_folder() {
    let index = json!({ "weight_map": { "lm_head.weight": "../model.safetensors" } });
    assert_refused(
        Altered::of(SHARDED).set("model.safetensors.index.json", index),
        &["not a file name"],
    )
    .await;
}

#[tokio::test]
async fn random_weights_need_only_a_config_and_are_the_same_each_time() {
    let folder = tempfile::tempdir().unwrap();
    fs::copy(
        format!("{TINY}/config.json"),
        folder.path().join("config.json"),
    )
    .unwrap();
    let start = async |threads| {
        builder(&folder, Device::Cpu)
            .random_weights(true)
            .threads(threads)
            .start()
            .await
            .unwrap()
    };
    let one = start(1).await;
    let other = start(3).await;
    assert_eq!(
        complete(&one, [5], greedy(9)).await,
        complete(&other, [5], greedy(9)).await
    );
    assert!(
        one.tokenize("Hello")
            .unwrap_err()
            .to_string()
            .contains("use token ids")
    );
}
