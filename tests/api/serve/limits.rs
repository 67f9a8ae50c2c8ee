//! Requests that would cost too much are refused, and the largest that real clients send are not.

use actorlm::serve::proto::actorlm::{CreateRequest, DetokenizeRequest, TokenizeRequest};
use actorlm::{Device, Runtime};
use serde_json::{Value, json};
use tonic::Code;

use super::http::{CHAT, answer, ask, get, post};
use super::{Client, serve};
use crate::fixtures::{Altered, TINY, builder, chain_of_refs, tiny, until};

async fn with_context(tokens: usize) -> Runtime {
    let model = Altered::of(TINY).set("config.json", json!({ "max_position_embeddings": tokens }));
    builder(&model, Device::Cpu).start().await.unwrap()
}

/// The status, and the message of any error.
async fn outcome(address: &str, fields: Value) -> (u16, String) {
    let (status, body) = answer(post(address, CHAT).json(&ask(fields))).await;
    (
        status,
        body["error"]["message"].as_str().unwrap_or_default().into(),
    )
}

fn as_format(schema: &Value) -> Value {
    json!({ "response_format": { "type": "json_schema", "json_schema": { "schema": schema, "strict": true } }, "ignore_eos": false })
}

fn as_tool(schema: &Value) -> Value {
    json!({ "tools": [{ "type": "function", "function": { "name": "f", "parameters": schema } }], "tool_choice": "required", "ignore_eos": false })
}

#[tokio::test(flavor = "multi_thread")]
async fn a_chain_of_references_gets_a_reply_or_a_refusal() {
    let (address, _) = serve(&with_context(1 << 17).await, |_| ()).await;
    for (len, expected) in [(281, 200), (510, 200), (1000, 400)] {
        for form in [as_format, as_tool] {
            let (status, message) = outcome(&address, form(&chain_of_refs(len))).await;
            assert_eq!(status, expected, "{len}: {message}");
            assert!(
                status == 200 || message.contains("levels deep"),
                "{message}"
            );
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn grammars_that_would_take_long_are_refused_uncompiled() {
    let (address, _) = serve(&tiny().await, |_| ()).await;
    let slow_regex = "a?".repeat(15_000) + &"a".repeat(15_000);
    // Each definition has two copies of the next.
    let mut doubling = json!({ "$ref": "#/$defs/d0", "$defs": { "d40": { "type": "null" } } });
    for index in 0..40 {
        let next = json!({ "$ref": format!("#/$defs/d{}", index + 1), "type": "object" });
        doubling["$defs"][format!("d{index}")] = json!({ "properties": { "a": next, "b": next } });
    }
    let either = |index| json!({ "anyOf": [{ "required": [format!("a{index}")] }, { "required": [format!("b{index}")] }] });
    for fields in [
        json!({ "response_format": { "type": "regex", "regex": slow_regex } }),
        as_format(&json!({ "type": "string", "pattern": slow_regex })),
        as_format(&doubling),
        json!({ "guided_grammar": format!("start: T40\nT0: \"a\"?\n{}", String::from_iter((0..40).map(|n| format!("T{}: T{n} T{n}\n", n + 1)))) }),
        as_format(&json!({ "type": "integer", "multipleOf": 86_400_000 })),
        as_format(
            &json!({ "type": "integer", "allOf": ([997, 991, 983].map(|prime| json!({ "multipleOf": prime }))) }),
        ),
        as_format(&json!({ "allOf": Vec::from_iter((0..40).map(either)) })),
    ] {
        let (status, message) = outcome(&address, fields).await;
        assert!(
            status == 400 && message.contains("too long to compile"),
            "{message}"
        );
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_keyword_that_cannot_be_enforced_is_named_if_its_schema_is_strict_and_else_passed_over() {
    let (address, _) = serve(&with_context(1 << 14).await, |_| ()).await;
    for (property, refusal) in [
        (
            json!({ "type": "integer", "minimum": i64::MIN, "maximum": i64::MAX }),
            None,
        ),
        (
            json!({ "type": "number", "maximum": f32::MAX, "multipleOf": 0.01 }),
            None,
        ),
        (
            json!({ "type": "array", "items": { "oneOf": [{ "$ref": "#" }, { "type": "null" }], "discriminator": { "propertyName": "a" } } }),
            None,
        ),
        (
            json!({ "type": "integer", "minimum": u64::MAX - 1 }),
            Some("`minimum`"),
        ),
        (
            json!({ "type": "integer", "multipleOf": 86_400_000 }),
            Some("multipleOf"),
        ),
        (
            json!({ "type": "string", "pattern": "^(?!x)" }),
            Some("look-around"),
        ),
        (
            json!({ "type": "string", "pattern": r"\bx" }),
            Some("word boundary"),
        ),
        (
            json!({ "type": "array", "uniqueItems": true }),
            Some("`uniqueItems` at #/properties/a"),
        ),
        (
            json!({ "anyOf": [{ "not": {} }] }),
            Some("`not` at #/properties/a/anyOf/0"),
        ),
        (
            json!({ "type": "string", "format": "binary" }),
            Some("`format`"),
        ),
        (
            json!({ "type": "object", "propertyNames": { "type": "string" } }),
            None,
        ),
    ] {
        let schema = json!({ "type": "object", "properties": { "a": property } });
        for (mut request, owner) in [
            (as_tool(&schema), "/tools/0/function"),
            (as_format(&schema), "/response_format/json_schema"),
        ] {
            for is_strict in [false, true] {
                request.pointer_mut(owner).unwrap()["strict"] = is_strict.into();
                let (status, message) = outcome(&address, request.clone()).await;
                match refusal.filter(|_| is_strict) {
                    None => assert_eq!(status, 200, "{request}: {message}"),
                    Some(name) => assert!(status == 400 && message.contains(name), "{message}"),
                }
            }
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_coding_agents_tools_and_prompt_are_within_every_limit() {
    let runtime = with_context(1 << 19).await;
    let (address, _) = serve(&runtime, |_| ()).await;
    let tool = |index: usize| {
        let text = json!({ "type": "string", "description": "What it is for. ".repeat(8) });
        let edit = json!({ "type": "object", "properties": { "old": text, "new": text, "all": { "type": "boolean" } }, "required": ["old", "new"] });
        let parameters = json!({
            "type": "object",
            "properties": {
                "path": { "type": "string", "pattern": r"^[\w./-]+$", "maxLength": 4096 },
                "url": { "type": "string", "format": "uri" },
                "mode": { "enum": ["read", "write", "append", "delete"] },
                "timeout": { "anyOf": [{ "type": "integer", "minimum": 1, "maximum": 600_000 }, { "type": "null" }] },
                "edits": { "type": "array", "items": { "$ref": "#/$defs/edit" }, "minItems": 1 },
            },
            "required": ["path"],
            "$defs": { "edit": edit },
        });
        json!({ "type": "function", "function": { "name": format!("tool_{index}"), "description": "It does a thing. ".repeat(30), "parameters": parameters, "strict": true } })
    };
    let body = ask(json!({
        "messages": [{ "role": "user", "content": "the river and the sea. ".repeat(9000) }],
        "tools": Vec::from_iter((0..128).map(tool)),
        "tool_choice": "required",
        "ignore_eos": false,
    }));
    // Computing such a prompt would take minutes, so it need only get as far as the queue.
    runtime.admin().pause_all().await.unwrap();
    tokio::select! {
        refused = answer(post(&address, CHAT).json(&body)) => panic!("{refused:?}"),
        _ = until(&runtime, |stats| stats.held + stats.waiting == 1) => {}
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn tokenising_stops_at_the_limit() {
    let (address, _) = serve(&with_context(1 << 17).await, |_| ()).await;
    // The start has a token to each byte and the rest far fewer, which an estimate from the start misses.
    let content = "9".repeat(200_000) + &" the".repeat(900_000);
    let fields = json!({ "messages": [{ "role": "user", "content": content }] });
    let (status, message) = outcome(&address, fields).await;
    let counted = message
        .split(' ')
        .filter_map(|word| word.parse::<usize>().ok())
        .max();
    assert!(status == 400 && counted > Some(3_000_000), "{message}");
}

#[tokio::test(flavor = "multi_thread")]
async fn what_can_never_run_is_a_400() {
    let (address, _) = serve(&with_context(1 << 17).await, |settings| {
        settings.max_queue = 8
    })
    .await;
    let biases = serde_json::Map::from_iter((0..2000).map(|id| (id.to_string(), 1.into())));
    for (fields, cause) in [
        (json!({ "n": 16 }), "--max-queue"),
        (json!({ "logit_bias": biases }), "1024"),
        (
            json!({ "chat_template_kwargs": { "a": vec![0; 300_000] } }),
            "JSON values",
        ),
    ] {
        let (status, message) = outcome(&address, fields).await;
        assert!(status == 400 && message.contains(cause), "{message}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn grpc_has_the_same_bounds() {
    let runtime = tiny().await;
    let (_, grpc) = serve(&runtime, |_| ()).await;
    let mut sessions = Client::new(&grpc, None).sessions;
    let text = "x ".repeat(4_000_000);
    let tokenized = sessions
        .tokenize(TokenizeRequest { text: text.clone() })
        .await;
    assert_eq!(tokenized.unwrap_err().code(), Code::InvalidArgument);
    let token_ids = vec![5; 4_000_000];
    let detokenized = sessions.detokenize(DetokenizeRequest { token_ids }).await;
    assert_eq!(detokenized.unwrap_err().code(), Code::InvalidArgument);
    let with_arguments = |json: Value| CreateRequest {
        template_arguments_json: Some(json.to_string()),
        ..Default::default()
    };
    for request in [
        with_arguments(json!({ "a": text })),
        with_arguments(json!({ "a": vec![0; 4_000_000] })),
        CreateRequest {
            system: Some(text),
            ..Default::default()
        },
        CreateRequest {
            tools: vec![Default::default(); 1_000_000],
            ..Default::default()
        },
    ] {
        assert_eq!(
            sessions.create(request).await.unwrap_err().code(),
            Code::InvalidArgument
        );
    }
    assert_eq!(runtime.admin().stats().await.unwrap().sessions, 0);
}

#[test]
fn the_table_for_logprobs_is_built_off_the_async_threads() {
    let mut tokio = tokio::runtime::Builder::new_current_thread();
    let tokio = tokio.enable_all().max_blocking_threads(1).build().unwrap();
    tokio.block_on(async {
        let (address, _) = serve(&tiny().await, |_| ()).await;
        // The server needs the thread to start.
        assert_eq!(get(&address, "health").await.status(), 200);
        // With the one blocking thread taken, the table has to wait, and nothing else does.
        let (release, released) = std::sync::mpsc::channel::<()>();
        tokio::task::spawn_blocking(move || released.recv());
        let first = post(&address, CHAT).json(&ask(json!({ "logprobs": true, "max_tokens": 1 })));
        let first = tokio::spawn(answer(first));
        assert_eq!(outcome(&address, json!({ "max_tokens": 200 })).await.0, 200);
        assert_eq!(get(&address, "health").await.status(), 200);
        assert!(!first.is_finished());
        drop(release);
        assert_eq!(first.await.unwrap().0, 200);
    });
}
