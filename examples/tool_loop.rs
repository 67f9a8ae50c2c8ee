//! A whole tool loop: the model calls a typed tool, reads its result, and answers with a typed value.
//!
//! `cargo run --release --example tool_loop [MODEL]`

use std::convert::Infallible;

use actorlm::{Runtime, Sampling, ToolChoice, Toolbox};
use schemars::JsonSchema;
use serde::Deserialize;

#[derive(Deserialize, JsonSchema)]
struct Place {
    city: String,
}

#[derive(Deserialize, JsonSchema)]
struct Temperature {
    degrees: i32,
}

async fn get_weather(place: Place) -> Result<&'static str, Infallible> {
    println!("get_weather({})", place.city);
    Ok(match place.city.as_str() {
        "Oslo" => "-4 degrees and snow",
        _ => "23 degrees and sun",
    })
}

#[tokio::main]
async fn main() -> Result<(), actorlm::Error> {
    let model = std::env::args()
        .nth(1)
        .unwrap_or("ibm-granite/granite-4.0-350m".into());
    let runtime = Runtime::builder(model).start().await?;
    let session = runtime.spawn().await?;
    let toolbox = Toolbox::default().tool("get_weather", "Today's weather in a city.", get_weather);
    let sampling = Sampling::greedy().max_tokens(100);

    let answer = session
        .chat_with_tools("What is the weather in Oslo?", &toolbox, sampling.clone())
        .await?;
    println!("answer: {}", answer.text);

    let sampling = sampling.tool_choice(ToolChoice::None);
    let temperature: Temperature = session
        .chat_as("How many degrees is it there?", sampling)
        .await?;
    println!("degrees: {}", temperature.degrees);
    Ok(())
}
