//! The three dialects, side by side.

use serde_json::{Value, json};

use super::http::{CHAT, answer, post};
use super::responses::RESPONSES;
use super::serve;
use crate::fixtures::tiny;

const MESSAGES: &str = "v1/messages";

fn events(stream: &str) -> Vec<Value> {
    let data = stream
        .lines()
        .filter_map(|line| line.strip_prefix("data: "));
    data.map(|json| serde_json::from_str(json).unwrap())
        .collect()
}

#[tokio::test]
async fn one_conversation_gives_the_same_tokens_in_each() {
    let runtime = tiny().await;
    let (address, _) = serve(&runtime, |_| ()).await;
    let schema = json!({ "type": "object", "properties": { "n": { "type": "boolean" } }, "required": ["n"] });
    let chat = json!({
        "messages": [
            { "role": "system", "content": "Be brief." },
            { "role": "user", "content": "Go." },
            { "role": "assistant", "content": "Sure.", "reasoning_content": "Hm.", "tool_calls": [{ "id": "c1", "function": { "name": "f", "arguments": "{\"n\": true}" } }] },
            { "role": "tool", "tool_call_id": "c1", "content": "7" },
            { "role": "user", "content": "Again." },
        ],
        "tools": [{ "type": "function", "function": { "name": "f", "description": "Does.", "parameters": schema } }],
        "tool_choice": { "function": { "name": "f" } },
    });
    let responses = json!({
        "instructions": "Be brief.",
        "input": [
            { "role": "user", "content": "Go." },
            { "type": "reasoning", "summary": [{ "type": "summary_text", "text": "Hm." }] },
            { "role": "assistant", "content": [{ "type": "output_text", "text": "Sure." }] },
            { "type": "function_call", "call_id": "c1", "name": "f", "arguments": "{\"n\": true}" },
            { "type": "function_call_output", "call_id": "c1", "output": "7" },
            { "role": "user", "content": [{ "type": "input_text", "text": "Again." }] },
        ],
        "tools": [{ "type": "function", "name": "f", "description": "Does.", "parameters": schema }, { "type": "web_search" }],
        "tool_choice": { "type": "function", "name": "f" },
    });
    let messages = json!({
        "system": [{ "type": "text", "text": "x-anthropic-billing-header: 123" }, { "type": "text", "text": "Be brief." }],
        "messages": [
            { "role": "user", "content": "Go." },
            { "role": "assistant", "content": [
                { "type": "thinking", "thinking": "Hm.", "signature": "" },
                { "type": "text", "text": "Sure." },
                { "type": "tool_use", "id": "c1", "name": "f", "input": { "n": true } },
            ] },
            { "role": "user", "content": [{ "type": "tool_result", "tool_use_id": "c1", "content": "7" }, { "type": "text", "text": "Again." }] },
        ],
        "tools": [{ "name": "f", "description": "Does.", "input_schema": schema }],
        "tool_choice": { "type": "tool", "name": "f" },
    });
    let counted = answer(post(&address, "v1/messages/count_tokens").json(&messages))
        .await
        .1;
    let mut histories = Vec::new();
    let mut ids = Vec::new();
    for (route, mut body, call_id) in [
        (CHAT, chat, "/choices/0/message/tool_calls/0/id"),
        (RESPONSES, responses, "/output/0/call_id"),
        (MESSAGES, messages, "/content/0/id"),
    ] {
        body["seed"] = 4.into();
        let (_, reply) = answer(
            post(&address, route)
                .header("x-session-id", route)
                .json(&body),
        )
        .await;
        ids.push(
            reply
                .pointer(call_id)
                .unwrap_or_else(|| panic!("{reply}"))
                .clone(),
        );
        let session = runtime.session(format!("http:{route}")).await.unwrap();
        histories.push((session.history().await.unwrap(), session.messages()));
        if route == CHAT {
            assert_eq!(reply["usage"]["prompt_tokens"], counted["input_tokens"]);
        }
    }
    assert!(
        histories.iter().all(|history| *history == histories[0])
            && ids.iter().all(|id| *id == ids[0])
    );
}

#[tokio::test]
async fn a_custom_tool_in_a_namespace_is_streamed_as_it_is_stored() {
    let (address, _) = serve(&tiny().await, |_| ()).await;
    let format = json!({ "type": "grammar", "syntax": "regex", "definition": "\"[a-c]{3}/\\n" });
    let tools = json!([{ "type": "namespace", "name": "files", "description": "", "tools": [{ "type": "custom", "name": "patch", "format": format }] }]);
    let body = json!({ "input": "Go.", "tools": tools, "tool_choice": "required", "parallel_tool_calls": false, "stream": true });
    let events = events(
        &post(&address, RESPONSES)
            .json(&body)
            .send()
            .await
            .unwrap()
            .text()
            .await
            .unwrap(),
    );
    let kinds = events
        .iter()
        .map(|event| &event["type"].as_str().unwrap()["response.".len()..]);
    assert_eq!(
        Vec::from_iter(kinds),
        [
            "created",
            "in_progress",
            "output_item.added",
            "custom_tool_call_input.delta",
            "custom_tool_call_input.done",
            "output_item.done",
            "completed"
        ]
    );
    let item = &events[5]["item"];
    assert_eq!(
        (item, &events[6]["sequence_number"]),
        (&events[6]["response"]["output"][0], &json!(6))
    );
    let input = item["input"].as_str().unwrap();
    assert!(
        item["namespace"] == "files"
            && item["name"] == "patch"
            && input.starts_with('"')
            && input.ends_with("/\n"),
        "{item}"
    );
}

#[tokio::test]
async fn messages_have_their_own_key_errors_and_stop_sequence() {
    let (address, _) = serve(&tiny().await, |settings| {
        settings.api_key = Some("key".into())
    })
    .await;
    let ask = async |key: &str, body: Value| {
        answer(
            post(&address, MESSAGES)
                .header("x-api-key", key)
                .json(&body),
        )
        .await
    };
    let saying = |content: Value| json!({ "messages": [{ "role": "user", "content": content }], "guided_regex": "abcdef", "stop_sequences": ["x", "de"] });
    let (status, refusal) = ask("key", json!({ "thread": { "type": "create" } })).await;
    assert_eq!(
        (status, &refusal["error"]["details"]["error_code"]),
        (400, &json!("thread_unsupported_request"))
    );
    let (_, reply) = ask("key", saying(json!("Hi."))).await;
    assert_eq!(
        [
            &reply["content"][0]["text"],
            &reply["stop_reason"],
            &reply["stop_sequence"]
        ],
        ["abc", "stop_sequence", "de"]
    );
    for (key, content, status, kind, words) in [
        ("wrong", json!("Hi."), 401, "authentication_error", "key"),
        (
            "key",
            json!([{ "type": "image" }]),
            400,
            "invalid_request_error",
            "image",
        ),
        (
            "key",
            json!("word ".repeat(3000)),
            400,
            "invalid_request_error",
            "prompt is too long",
        ),
    ] {
        let (got, refusal) = ask(key, saying(content)).await;
        assert_eq!(
            (got, &refusal["type"], &refusal["error"]["type"]),
            (status, &json!("error"), &json!(kind))
        );
        assert!(
            refusal["error"]["message"]
                .as_str()
                .unwrap()
                .contains(words),
            "{refusal}"
        );
    }
}
