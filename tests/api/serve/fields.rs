//! The request fields beyond OpenAI's core, and the histories and values that real clients send.

use actorlm::Device;
use serde_json::{Value, json};

use super::http::{CHAT, answer, ask, post};
use super::serve;
use crate::fixtures::{Altered, TINY, builder, start, tiny};

async fn reply(address: &str, fields: Value) -> Value {
    let (status, body) = answer(post(address, CHAT).json(&ask(fields))).await;
    assert_eq!(status, 200, "{body}");
    body
}

async fn choice(address: &str, fields: Value) -> Value {
    reply(address, fields).await["choices"][0].take()
}

async fn text(address: &str, fields: Value) -> String {
    choice(address, fields).await["message"]["content"]
        .as_str()
        .unwrap()
        .into()
}

async fn refusal(address: &str, fields: Value) -> Value {
    let (status, mut body) = answer(post(address, CHAT).json(&ask(fields))).await;
    assert_eq!(status, 400, "{body}");
    body["error"].take()
}

fn function(name: &str) -> Value {
    json!({ "name": name, "parameters": { "properties": { "on": { "type": "boolean" } }, "required": ["on"] } })
}

#[tokio::test(flavor = "multi_thread")]
async fn a_history_is_taken_as_it_happened() {
    let (address, _) = serve(&tiny().await, |_| ()).await;
    let with_arguments = |arguments: &str| {
        let call = json!({ "id": "c", "function": { "name": "f", "arguments": arguments } });
        json!({ "temperature": 0, "logprobs": true, "messages": [
            { "role": "user", "content": "" },
            { "role": "assistant", "content": null, "tool_calls": [call] },
            { "role": "tool", "tool_call_id": "c", "content": null },
        ] })
    };
    for (faulty, meant) in [
        ("null", "{}"),
        ("[]", "{}"),
        ("{\"q\": \"a\nb\"}", r#"{"q": "a\nb"}"#),
        (r#"{"q": "\ud83d"}"#, r#"{"q": "\ufffd"}"#),
        (r#"{"q": "Ber"#, r#"{"arguments": "{\"q\": \"Ber"}"#),
    ] {
        assert_eq!(
            choice(&address, with_arguments(faulty)).await,
            choice(&address, with_arguments(meant)).await
        );
    }
    let misspelled = refusal(
        &address,
        json!({ "messages": [{ "role": "user", "text": "Hi" }] }),
    )
    .await;
    assert!(
        misspelled["message"]
            .as_str()
            .unwrap()
            .contains("has no content")
    );
    let cut = r#"{"messages": [{"role": "user", "content": "a\ud83d"}], "max_tokens": 1}"#;
    assert_eq!(answer(post(&address, CHAT).body(cut)).await.0, 200);
}

#[tokio::test(flavor = "multi_thread")]
async fn other_servers_ways_to_switch_a_setting_off_work() {
    let (address, _) = serve(&tiny().await, |_| ()).await;
    let greedy = text(&address, json!({ "temperature": 0 })).await;
    assert_eq!(
        text(
            &address,
            json!({ "temperature": 2, "top_p": 0, "stop": [""] })
        )
        .await,
        greedy
    );
    let fresh = json!({ "temperature": 5, "seed": -1, "max_tokens": 20 });
    assert_ne!(
        text(&address, fresh.clone()).await,
        text(&address, fresh).await
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn the_generation_config_fills_in_what_a_request_leaves_out() {
    let model = Altered::of(TINY).set(
        "generation_config.json",
        json!({ "do_sample": true, "top_k": 1, "top_p": 7 }),
    );
    let runtime = start(&model, Device::Cpu).await;
    let (address, _) = serve(&runtime, |_| ()).await;
    let (ignoring, _) = serve(&runtime, |settings| {
        settings.ignore_generation_config = true
    })
    .await;
    let sampled = json!({ "temperature": null, "seed": 1, "max_tokens": 20 });
    let greedy = text(&address, json!({ "temperature": 0, "max_tokens": 20 })).await;
    assert_eq!(text(&address, sampled.clone()).await, greedy);
    let free = text(&ignoring, sampled).await;
    assert_ne!(free, greedy);
    assert_eq!(
        text(
            &address,
            json!({ "temperature": null, "seed": 1, "max_tokens": 20, "top_k": -1 })
        )
        .await,
        free
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn a_reply_ends_at_a_stop_token_but_not_before_min_tokens() {
    let (address, _) = serve(&tiny().await, |_| ()).await;
    // Token 2 is special, and no end token.
    for (fields, expected) in [
        (json!({}), 9),
        (json!({ "stop_token_ids": [2] }), 1),
        (json!({ "stop": "<|im_start|>" }), 1),
        (json!({ "stop_token_ids": [2], "min_tokens": 4 }), 5),
    ] {
        let mut request = json!({ "logit_bias": { "2": 100 }, "max_tokens": 9 });
        request
            .as_object_mut()
            .unwrap()
            .extend(fields.as_object().unwrap().clone());
        assert_eq!(
            reply(&address, request).await["usage"]["completion_tokens"],
            expected,
            "{fields}"
        );
    }
    for (fields, words) in [
        (json!({ "stop_token_ids": [333] }), "vocabulary"),
        (json!({ "min_tokens": 9, "max_tokens": 8 }), "min_tokens"),
    ] {
        assert!(
            refusal(&address, fields).await["message"]
                .as_str()
                .unwrap()
                .contains(words)
        );
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn each_kind_of_structured_output_holds_under_both_of_its_names() {
    let (address, _) = serve(&tiny().await, |_| ()).await;
    for (kind, value, allowed) in [
        ("choice", json!(["a.c", "x|y"]), ["a.c", "x|y"]),
        ("regex", json!("no?"), ["n", "no"]),
        (
            "json",
            json!({ "type": "boolean", "if": {} }),
            ["true", "false"],
        ),
        ("json", json!(r#"{"enum": [1, 2]}"#), ["1", "2"]),
        (
            "grammar",
            json!("# Nested.\nroot ::= \"(\" Inner-1{2}\n  [\\]/] \nInner-1 ::= \"\\x41\""),
            ["(AA]", "(AA/"],
        ),
        (
            "grammar",
            json!("?start: \"<\" WORD -> tag // Note.\nWORD: /a\\// \"b\"i"),
            ["<a/b", "<a/B"],
        ),
    ] {
        for mut request in [
            json!({ "structured_outputs": { kind: value } }),
            json!({ format!("guided_{kind}"): value }),
        ] {
            request["max_tokens"] = 40.into();
            let got = text(&address, request).await;
            assert!(allowed.contains(&got.trim()), "{value}: {got}");
        }
    }
    for (fields, words) in [
        (
            json!({ "guided_regex": "a", "guided_choice": ["b"] }),
            "give one",
        ),
        (json!({ "guided_choice": [] }), "guided_choice must"),
        (
            json!({ "guided_grammar": "start: %json {}" }),
            "unsupported",
        ),
        (json!({ "guided_grammar": "yes" }), "`root`"),
        (
            json!({ "guided_grammar": "root ::= x" }),
            "constrained: unknown name: \"x\"",
        ),
        (json!({ "guided_regex": r"[^\s\S]" }), "no text matches"),
        (
            json!({ "structured_outputs": { "structural_tag": "{}" } }),
            "not supported",
        ),
    ] {
        let error = refusal(&address, fields).await;
        assert!(
            error["message"].as_str().unwrap().contains(words),
            "{error}"
        );
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn allowed_tools_narrow_the_calls_and_functions_get_the_older_reply() {
    let (address, _) = serve(&tiny().await, |_| ()).await;
    let tools = ["a", "files/read", "c"]
        .map(|name| json!({ "type": "function", "function": function(name) }));
    let only = |name| json!({ "type": "allowed_tools", "allowed_tools": { "mode": "required", "tools": [{ "function": { "name": name } }] } });
    for name in ["a", "files/read"] {
        let fields = json!({ "tools": tools, "tool_choice": only(name), "max_tokens": 99, "parallel_tool_calls": false });
        assert_eq!(
            choice(&address, fields).await["message"]["tool_calls"][0]["function"]["name"],
            name
        );
    }
    refusal(
        &address,
        json!({ "tools": tools, "tool_choice": only("d") }),
    )
    .await;

    let older = choice(
        &address,
        json!({ "functions": [function("a")], "function_call": { "name": "a" }, "max_tokens": 99 }),
    )
    .await;
    assert_eq!(
        (
            &older["finish_reason"],
            &older["message"]["function_call"]["name"]
        ),
        (&json!("function_call"), &json!("a"))
    );
    let history = json!([{ "role": "user", "content": "Hi" }, older["message"], { "role": "function", "name": "a", "content": "ok" }]);
    reply(
        &address,
        json!({ "functions": [function("a")], "messages": history }),
    )
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_name_and_the_reasoning_effort_reach_the_template() {
    let template =
        "{{ raise_exception(messages[0].name ~ ' ' ~ reasoning_effort ~ ' ' ~ enable_thinking) }}";
    let model = Altered::of(TINY).set(
        "tokenizer_config.json",
        json!({ "chat_template": template }),
    );
    let (address, _) = serve(&start(&model, Device::Cpu).await, |_| ()).await;
    for (effort, expected) in [("high", "Ann high True"), ("none", "Ann none False")] {
        let fields = json!({ "messages": [{ "role": "user", "name": "Ann", "content": "Hi" }], "reasoning_effort": effort });
        let error = refusal(&address, fields).await;
        assert!(
            error["message"].as_str().unwrap().contains(expected),
            "{error}"
        );
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_prompt_past_the_context_is_refused_in_openais_words() {
    let runtime = builder(TINY, Device::Cpu)
        .max_context(64)
        .start()
        .await
        .unwrap();
    let (address, _) = serve(&runtime, |_| ()).await;
    for len in [100, 100_000] {
        let error = refusal(
            &address,
            json!({ "messages": [{ "role": "user", "content": "9".repeat(len) }] }),
        )
        .await;
        assert_eq!(error["code"], "context_length_exceeded");
        assert!(
            error["message"]
                .as_str()
                .unwrap()
                .starts_with("This model's maximum context length is 64 tokens")
        );
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn completions_list_the_sampled_token_among_the_alternatives() {
    let (address, _) = serve(&tiny().await, |_| ()).await;
    let request = json!({ "prompt": [5], "logprobs": 0, "max_tokens": 1 });
    let (_, body) = answer(post(&address, "v1/completions").json(&request)).await;
    let logprobs = &body["choices"][0]["logprobs"];
    assert_eq!(
        logprobs["top_logprobs"][0],
        json!({ logprobs["tokens"][0].as_str().unwrap(): logprobs["token_logprobs"][0] })
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn a_web_page_gets_in_only_with_the_key() {
    let runtime = tiny().await;
    for (key, preflight_status, post_status) in [
        (Some("k"), 204, 200),
        (Some("other"), 204, 401),
        (None, 405, 403),
    ] {
        let (address, _) = serve(&runtime, |settings| {
            settings.api_key = key.map(String::from)
        })
        .await;
        let (client, request) = post(&address, CHAT)
            .header("origin", "http://localhost:5173")
            .bearer_auth("k")
            .json(&ask(json!({})))
            .build_split();
        let request = request.unwrap();
        let mut preflight = request.try_clone().unwrap();
        *preflight.method_mut() = reqwest::Method::OPTIONS;
        preflight.headers_mut().remove("authorization");
        for (request, status) in [(preflight, preflight_status), (request, post_status)] {
            let response = client.execute(request).await.unwrap();
            let is_readable = response
                .headers()
                .contains_key("access-control-allow-origin");
            assert_eq!(
                (response.status().as_u16(), is_readable),
                (status, key.is_some())
            );
        }
    }
}

#[cfg(all(unix, feature = "cli"))]
#[tokio::test(flavor = "multi_thread")]
async fn an_ignored_field_is_logged_once() {
    let mut served = super::process::Served::start(&[]);
    for name in ["mirostat", "mirostat", "typical_p"] {
        reply(&served.http, json!({ name: 1, "model": "any" })).await;
    }
    for name in ["mirostat", "typical_p"] {
        assert!(served.await_log("ignored").to_string().contains(name));
    }
}
