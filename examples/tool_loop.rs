//! A whole tool loop: the model calls a tool, reads its result, and answers in JSON.
//!
//! `cargo run --release --example tool_loop [MODEL]`

use actorlm::{Message, Runtime, Sampling, SessionOptions, Tool, ToolCall, ToolChoice};
use serde_json::json;

const MAX_ROUNDS: usize = 4;

fn run_tool(call: &ToolCall) -> String {
    match call.arguments["city"].as_str() {
        Some("Oslo") => "-4 degrees and snow".into(),
        _ => "23 degrees and sun".into(),
    }
}

#[tokio::main]
async fn main() -> Result<(), actorlm::Error> {
    let model = std::env::args()
        .nth(1)
        .unwrap_or("ibm-granite/granite-4.0-350m".into());
    let runtime = Runtime::builder(model).start().await?;
    let schema = json!({ "type": "object", "properties": { "city": { "enum": ["Oslo", "Lima"] } }, "required": ["city"] });
    let weather = Tool::new("get_weather", "Today's weather in a city.", schema).strict(true);
    let session = runtime
        .spawn_with(SessionOptions::default().tool(weather))
        .await?;

    let mut turn = vec![Message::user("What is the weather in Oslo?")];
    let mut choice = ToolChoice::Auto;
    for round in 1..=MAX_ROUNDS {
        let sampling = Sampling::greedy()
            .max_tokens(100)
            .tool_choice(choice)
            .parallel_tool_calls(false);
        let reply = session.chat(turn, sampling).await?.finish().await?;
        if reply.tool_calls.is_empty() {
            println!("answer: {}", reply.text);
            break;
        }
        turn = reply
            .tool_calls
            .iter()
            .map(|call| Message::tool_result(call, run_tool(call)))
            .collect();
        for (call, result) in reply.tool_calls.iter().zip(&turn) {
            println!(
                "{}({}) gave: {}",
                call.name,
                json!(call.arguments),
                result.content
            );
        }
        choice = if round + 1 < MAX_ROUNDS {
            ToolChoice::Auto
        } else {
            ToolChoice::None
        };
    }

    let form = json!({ "type": "object", "properties": { "degrees": { "type": "integer" } }, "required": ["degrees"], "additionalProperties": false });
    let sampling = Sampling::greedy()
        .max_tokens(30)
        .json_schema(form)
        .tool_choice(ToolChoice::None);
    println!(
        "as JSON: {}",
        session
            .chat("How many degrees is it there?", sampling)
            .await?
            .finish()
            .await?
            .text
    );
    Ok(())
}
