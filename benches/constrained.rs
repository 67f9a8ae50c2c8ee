//! What a JSON schema adds to the time of a token, for the sessions that have it and for their neighbours.

use std::path::PathBuf;
use std::time::Instant;

use actorlm::{Error, LogFormat, ModelFlags, Runtime, Sampling};
use clap::Parser;
use serde_json::{Value, json};

const PROMPT_TOKENS: u32 = 128;
/// The first and the last tokens are not timed, as not all sessions are decoding then.
const UNTIMED_TOKENS: usize = 48;
/// Without it, random weights would never end their first string.
const QUOTE_BIAS: f32 = 10.0;

#[derive(Parser)]
struct Flags {
    /// Use random weights, with the tokenizer in this folder
    #[arg(long, value_name = "DIR")]
    tokenizer: Option<PathBuf>,
    /// The numbers of sessions to measure
    #[arg(long, value_delimiter = ',', default_value = "1,64,256")]
    sessions: Vec<usize>,
    /// The tokens that are timed in each reply
    #[arg(long, default_value_t = 200)]
    generate: usize,
    /// Give the strings a `maxLength`, which makes the masks near their ends slow
    #[arg(long)]
    max_length: Option<usize>,
    /// Each figure is the median of so many runs
    #[arg(long, default_value_t = 3)]
    runs: usize,
    /// Passed by `cargo bench`
    #[arg(long, hide = true)]
    bench: bool,
    #[command(flatten)]
    model: ModelFlags,
}

/// A list that is too long to end, of records with every kind of value.
fn schema(max_length: Option<usize>) -> Value {
    let mut properties = json!({
        "name": { "type": "string" },
        "age": { "type": "integer", "minimum": 0, "maximum": 120 },
        "role": { "enum": ["admin", "editor", "viewer"] },
        "active": { "type": "boolean" },
    });
    if let Some(length) = max_length {
        properties["name"]["maxLength"] = length.into();
    }
    let required = ["name", "age", "role", "active"];
    let record = json!({ "type": "object", "properties": properties, "required": required, "additionalProperties": false });
    json!({ "type": "array", "items": record, "minItems": 100 })
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

/// Each session's milliseconds a token. The first `constrained` have the schema.
async fn decode(
    runtime: &Runtime,
    sessions: usize,
    constrained: usize,
    flags: &Flags,
) -> Result<Vec<f64>, Error> {
    let timed = flags.generate;
    let quote = runtime.tokenize("\"")?[0];
    runtime.admin().pause_all().await?;
    let mut readers = Vec::new();
    for index in 0..sessions {
        let mut sampling = Sampling::with_temperature(1.0)
            .seed(index as u64)
            .max_tokens(timed + 2 * UNTIMED_TOKENS)
            .logit_bias(quote, QUOTE_BIAS)
            .ignore_eos(true);
        if index < constrained {
            sampling = sampling.json_schema(schema(flags.max_length));
        }
        let prompt =
            Vec::from_iter((0..PROMPT_TOKENS).map(|position| 100 + index as u32 + position));
        let mut reply = runtime.spawn().await?.complete(prompt, sampling).await?;
        readers.push(tokio::spawn(async move {
            let mut arrivals = Vec::new();
            while reply.next().await.transpose()?.is_some() {
                arrivals.push(Instant::now());
            }
            let elapsed = arrivals[UNTIMED_TOKENS + timed] - arrivals[UNTIMED_TOKENS];
            Ok::<_, Error>(1e3 * elapsed.as_secs_f64() / timed as f64)
        }));
    }
    runtime.admin().resume_all().await?;
    let mut times = Vec::new();
    for reader in readers {
        times.push(reader.await.expect("no reader panics")?);
    }
    Ok(times)
}

#[tokio::main]
async fn main() -> Result<(), Error> {
    let flags = Flags::parse();
    actorlm::log_to_stderr(LogFormat::Text);
    let mut builder = flags.model.builder();
    if let Some(folder) = &flags.tokenizer {
        builder = builder
            .random_weights(true)
            .random_weights_tokenizer(folder);
    }
    let runtime = builder.start().await?;
    for &sessions in &flags.sessions {
        let decode = async |constrained| decode(&runtime, sessions, constrained, &flags).await;
        // The first steps of each size pay for building their graphs.
        decode(sessions).await?;
        let mut plain = Vec::new();
        let mut constrained = Vec::new();
        let mut neighbours = Vec::new();
        for _ in 0..flags.runs {
            plain.push(median(decode(0).await?));
            constrained.push(median(decode(sessions).await?));
            neighbours.push(median(decode(sessions / 2).await?.split_off(sessions / 2)));
        }
        let [plain, constrained, neighbours] = [plain, constrained, neighbours].map(median);
        let report = json!({
            "sessions": sessions,
            "plain_ms": plain,
            "constrained_ms": constrained,
            "ratio": constrained / plain,
            "neighbour_ratio": neighbours / plain,
        });
        println!("{report}");
    }
    runtime.shutdown().await;
    Ok(())
}
