//! Scores and token ids over HTTP.

use actorlm::{Device, Dispatch, KvDtype};
use serde_json::{Value, json};

use super::http::{CHAT, answer, ask, post};
use super::serve;
use crate::fixtures::{TINY, builder, tiny, tokens};

async fn ok(address: &str, route: &str, body: Value) -> Value {
    let (status, reply) = answer(post(address, route).json(&body)).await;
    assert_eq!(status, 200, "{reply}");
    reply
}

#[tokio::test]
async fn an_echoed_prompt_has_the_figures_that_generating_it_gave() {
    let (address, _) = serve(&tiny().await, |_| ()).await;
    let complete = async |body| ok(&address, "v1/completions", body).await;
    let fields = json!({ "prompt": "The river", "max_tokens": 12, "ignore_eos": true, "logprobs": 2, "return_token_ids": true, "seed": 1 });
    let first = &complete(fields).await["choices"][0];
    let list = |value: &Value| value.as_array().unwrap().clone();
    let prompt = list(&first["prompt_token_ids"]);
    assert_eq!(
        ok(&address, "tokenize", json!({ "prompt": "The river" })).await["tokens"],
        json!(prompt)
    );
    assert_eq!(
        ok(&address, "detokenize", json!({ "tokens": prompt })).await["prompt"],
        "<|begin|>The river"
    );
    let chat = ok(
        &address,
        "tokenize",
        json!({ "messages": [{ "role": "user", "content": "Hi" }] }),
    )
    .await;
    let spelled = ok(&address, "detokenize", json!({ "tokens": chat["tokens"] })).await;
    assert!(
        spelled["prompt"]
            .as_str()
            .unwrap()
            .contains("<|im_start|>user"),
        "{spelled}"
    );
    let whole = [prompt.clone(), list(&first["token_ids"])].concat();

    let scored = complete(json!({ "prompt": [whole, [5, 6]], "max_tokens": 0, "echo": true, "logprobs": 2, "prompt_logprobs": 1 })).await;
    assert_eq!(scored["usage"]["total_tokens"], whole.len() + 2);
    let choice = &scored["choices"][0];
    assert!(
        choice["text"].as_str().unwrap().contains("The river")
            && choice["finish_reason"] == "length"
    );
    for key in ["tokens", "token_logprobs", "top_logprobs"] {
        assert_eq!(
            list(&choice["logprobs"][key])[prompt.len()..],
            list(&first["logprobs"][key])
        );
    }
    assert!(
        choice["logprobs"]["token_logprobs"][0].is_null() && choice["prompt_logprobs"][0].is_null()
    );
    for (position, token) in whole.iter().enumerate().skip(1) {
        let entries = &choice["prompt_logprobs"][position];
        assert_eq!(
            entries[token.to_string()]["logprob"],
            choice["logprobs"]["token_logprobs"][position]
        );
        assert!(
            entries
                .as_object()
                .unwrap()
                .values()
                .any(|entry| entry["rank"] == 1)
        );
    }

    let both =
        complete(json!({ "prompt": whole, "max_tokens": 1, "echo": true, "logprobs": 2 })).await;
    let figures = list(&both["choices"][0]["logprobs"]["token_logprobs"]);
    assert_eq!(
        figures[..figures.len() - 1],
        list(&choice["logprobs"]["token_logprobs"])
    );
}

#[tokio::test]
async fn a_chat_reports_its_prompt_once_for_128_choices() {
    let (address, _) = serve(&tiny().await, |_| ()).await;
    let reply = ok(
        &address,
        CHAT,
        ask(json!({ "n": 128, "max_tokens": 2, "return_token_ids": true, "prompt_logprobs": 0 })),
    )
    .await;
    let counted = ok(&address, "tokenize", ask(json!({}))).await;
    assert_eq!(reply["prompt_token_ids"], counted["tokens"]);
    assert_eq!(
        reply["prompt_logprobs"].as_array().unwrap().len(),
        counted["count"]
    );
    assert_eq!(
        reply["choices"][127]["token_ids"].as_array().unwrap().len(),
        2
    );
}

#[tokio::test]
async fn a_salt_hides_a_prefix_also_from_the_same_key() {
    let (address, _) = serve(&tiny().await, |_| ()).await;
    let mut cached = Vec::new();
    for salt in [json!("a"), json!("b"), Value::Null, json!("a")] {
        let body = json!({ "prompt": tokens(1, 70), "max_tokens": 1, "cache_salt": salt, "prompt_cache_key": "k" });
        cached.push(ok(&address, "v1/completions", body).await["usage"]["prompt_tokens_details"]["cached_tokens"].clone());
    }
    assert_eq!(cached, [0, 0, 0, 69]);
}

#[tokio::test]
async fn the_fingerprint_changes_only_with_what_changes_bits() {
    let usual = || builder(TINY, Device::Cpu);
    let mut fingerprints = Vec::new();
    for settings in [
        usual(),
        usual()
            .dispatch(Dispatch::Serial)
            .threads(1)
            .max_context(100)
            .prefix_sharing(false),
        usual().kv_dtype(KvDtype::Int8),
        builder("tests/fixtures/tiny-qwen3", Device::Cpu),
    ] {
        let (address, _) = serve(&settings.start().await.unwrap(), |_| ()).await;
        fingerprints.push(
            ok(&address, "v1/completions", json!({ "prompt": [5] })).await["system_fingerprint"]
                .clone(),
        );
    }
    assert!(fingerprints[0].is_string());
    assert_eq!(
        fingerprints
            .iter()
            .map(|other| *other == fingerprints[0])
            .collect::<Vec<_>>(),
        [true, true, false, false]
    );
}
