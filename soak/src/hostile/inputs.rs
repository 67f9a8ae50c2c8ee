//! Small inputs that are costly to serve, and large ones that are costly to hold.

use serde_json::{Value, json};

/// A short greedy chat, with `fields` on top.
pub fn chat(fields: Value) -> Value {
    let mut body = json!({ "messages": [{ "role": "user", "content": "Hello." }], "temperature": 0, "max_tokens": 2 });
    for (name, value) in fields.as_object().into_iter().flatten() {
        body[name] = value.clone();
    }
    body
}

pub fn chat_saying(content: String) -> Value {
    chat(json!({ "messages": [{ "role": "user", "content": content }] }))
}

pub fn chat_with_schema(schema: Value) -> Value {
    chat(
        json!({ "response_format": { "type": "json_schema", "json_schema": { "schema": schema } } }),
    )
}

pub fn tool(index: usize, parameters: Value) -> Value {
    json!({ "type": "function", "function": { "name": format!("f{index}"), "parameters": parameters } })
}

/// `len` definitions, each made by `link` from a reference to the next.
pub fn chain_of_refs(len: usize, link: impl Fn(Value) -> Value) -> Value {
    let reference = |index| json!({ "$ref": format!("#/$defs/d{index}") });
    let mut schema = reference(0);
    for index in 0..len {
        schema["$defs"][format!("d{index}")] = link(reference(index + 1));
    }
    schema["$defs"][format!("d{len}")] = json!({ "type": "object" });
    schema
}

/// The work to compile it grows with the square of `len`.
pub fn slow_regex(len: usize) -> String {
    "a?".repeat(len) + &"a".repeat(len)
}

/// A Lark grammar whose terminal doubles with each level.
pub fn doubling_grammar(levels: usize) -> String {
    let doublings = (0..levels).map(|level| format!("T{}: T{level} T{level}\n", level + 1));
    format!(
        "start: T{levels} \"b\"\nT0: \"a\"?\n{}",
        String::from_iter(doublings)
    )
}

/// A few messages in any order, with the faults that real histories have. It must be served.
pub fn irregular_history(random: &mut fastrand::Rng) -> Value {
    let call =
        |arguments| json!({ "id": "c", "function": { "name": "f", "arguments": arguments } });
    let kinds = [
        json!({ "role": "system", "content": "Late." }),
        json!({ "role": "user", "content": [{ "type": "text", "text": "A" }, { "type": "text", "text": "" }] }),
        json!({ "role": "assistant", "content": null }),
        json!({ "role": "assistant", "tool_calls": [call("{\"cut"), call("null")] }),
        json!({ "role": "tool", "tool_call_id": "c", "content": null }),
    ];
    let messages = (0..3).map(|_| kinds[random.usize(..kinds.len())].clone());
    chat(json!({ "messages": Vec::from_iter(messages), "stop": "", "seed": -1 }))
}

/// JSON text of so many bytes, which takes far more once it is parsed.
pub fn zeros(bytes: usize) -> String {
    format!("[{}0]", "0,".repeat(bytes / 2))
}

/// A body of about this size, with zeros in an unknown field, in template arguments or in 128 tools.
pub fn bulky_body(kind: usize, bytes: usize) -> String {
    const PLACEHOLDER: &str = "ZEROS";
    let tools = Vec::from_iter((0..128).map(|index| tool(index, json!({ "enum": PLACEHOLDER }))));
    let (fields, permits) = match kind % 3 {
        0 => (json!({ "unknown": PLACEHOLDER }), 1),
        1 => (json!({ "chat_template_kwargs": { "a": PLACEHOLDER } }), 1),
        _ => (json!({ "tools": tools }), tools.len()),
    };
    chat(fields)
        .to_string()
        .replace(&json!(PLACEHOLDER).to_string(), &zeros(bytes / permits))
}
