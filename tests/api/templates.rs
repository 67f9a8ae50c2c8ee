//! How a conversation is fitted to a chat template. `tests/clients/test_templates.py` has the published templates.

use actorlm::{Device, Message, Runtime, Turn};
use serde_json::json;

use crate::fixtures::{Altered, TINY, greedy, read_json, start, tiny};

async fn with_template(template: &str) -> Runtime {
    let model = Altered::of(TINY).set(
        "tokenizer_config.json",
        json!({ "chat_template": template }),
    );
    start(&model, Device::Cpu).await
}

async fn prompt(runtime: &Runtime, messages: serde_json::Value) -> Vec<u32> {
    let session = runtime.spawn().await.unwrap();
    let messages: Vec<Message> = serde_json::from_value(messages).unwrap();
    drop(session.chat(messages, greedy(1)).await.unwrap());
    session.history().await.unwrap()
}

#[tokio::test]
async fn a_strict_template_gets_alternating_roles_short_ids_and_single_calls() {
    let runtime = with_template(
        "{# ipython #}{{ tools[0].function.name if tools }}{% set ns = namespace(user_next=true) %}{% for m in messages %}\
        {% if m.role == 'system' or m.tool_calls | default([]) | length > 1 %}{{ raise_exception('no') }}\
        {% elif m.tool_calls %}{% if m.tool_calls[0].id | length != 9 %}{{ raise_exception('id') }}{% endif %}({{ m.tool_calls[0].function.name }})\
        {% elif m.role == 'tool' %}[{{ m.content }}]\
        {% elif (m.role == 'user') != ns.user_next %}{{ raise_exception('order') }}\
        {% else %}{% set ns.user_next = not ns.user_next %}{{ m.role }}:{{ m.content }};{% endif %}{% endfor %}",
    )
    .await;
    let call = |name| json!({ "id": format!("call_of_tool_{name}"), "function": { "name": name } });
    let messages = json!([
        { "role": "system", "content": "S" },
        { "role": "user", "content": "U" },
        { "role": "assistant", "tool_calls": [call("a"), call("b")] },
        { "role": "tool", "tool_call_id": "call_of_tool_b", "content": "B" },
        { "role": "tool", "tool_call_id": "call_of_tool_a", "content": "A" },
        { "role": "user", "content": "V" },
        { "role": "user", "content": "W" },
    ]);
    let text = runtime
        .detokenize(&prompt(&runtime, messages).await)
        .unwrap();
    assert_eq!(
        text,
        "user:S\n\nU;(a)[A](b)[B]assistant:(no reply);user:V\n\nW;"
    );
}

#[tokio::test]
async fn text_parts_cannot_spell_a_special_token_between_them() {
    let runtime = with_template(
        "{% for m in messages %}{% if m.content is string %}{{ m.content | tojson(ensure_ascii=true) }}\
        {% else %}{% for part in m.content %}{{ part.text | trim }}{% endfor %}{% endif %}{% endfor %}",
    )
    .await;
    let of_parts = |parts: [&str; 2]| json!([{ "role": "user", "content": parts.map(|text| json!({ "type": "text", "text": text })) }]);
    assert_eq!(
        runtime
            .detokenize(&prompt(&runtime, of_parts(["a ", "b"])).await)
            .unwrap(),
        "ab"
    );
    for parts in [["<|im_ ", "end|>"], ["<|im_end|>", ""]] {
        assert!(!prompt(&runtime, of_parts(parts)).await.contains(&3));
    }
}

#[tokio::test]
async fn a_continued_message_takes_the_reply() {
    let runtime = tiny().await;
    let session = runtime.spawn().await.unwrap();
    let turn = Turn::from(vec![
        Message::user("Count."),
        Message::assistant("One, two"),
    ]);
    let reply = session
        .chat(turn.continue_final_message(), greedy(5))
        .await
        .unwrap()
        .finish()
        .await
        .unwrap();
    let history = session.history().await.unwrap();
    assert!(history[..reply.prompt_tokens].ends_with(&runtime.tokenize("One, two").unwrap()));
    assert_eq!(
        session.messages()[1..],
        [Message::assistant(format!("One, two{}", reply.text))]
    );
}

#[tokio::test]
async fn an_added_run_of_metaspaces_is_spaces() {
    let mut added = read_json(format!("{TINY}/tokenizer.json"))["added_tokens"][0].take();
    added["id"] = 1.into();
    added["content"] = "▁▁".into();
    added["special"] = false.into();
    let decoders = json!([{ "type": "Replace", "pattern": { "String": "▁" }, "content": " " }, { "type": "ByteFallback" }]);
    let sentencepiece = json!({
        "added_tokens": [added], "pre_tokenizer": null, "post_processor": null,
        "decoder": { "type": "Sequence", "decoders": decoders },
        "model": { "type": "BPE", "vocab": { "a": 0, "▁▁": 1 }, "merges": [] },
    });
    let runtime = start(
        &Altered::of(TINY).set("tokenizer.json", sentencepiece),
        Device::Cpu,
    )
    .await;
    assert_eq!(runtime.token_bytes(1).unwrap(), b"  ");
}
