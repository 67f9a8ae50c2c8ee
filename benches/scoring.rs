//! How long scoring a text takes, beside only reading it as a prompt. The weights and the tokens are random.

use std::time::Instant;

use actorlm::{Error, LogFormat, ModelFlags, Sampling};
use clap::Parser;

#[derive(Parser)]
struct Flags {
    /// The length of the text
    #[arg(long, default_value_t = 2048)]
    tokens: usize,
    /// Each figure is the median of so many runs
    #[arg(long, default_value_t = 15)]
    runs: usize,
    /// Passed by `cargo bench`
    #[arg(long, hide = true)]
    bench: bool,
    #[command(flatten)]
    model: ModelFlags,
}

#[tokio::main]
async fn main() -> Result<(), Error> {
    let flags = Flags::parse();
    actorlm::log_to_stderr(LogFormat::Text);
    let runtime = flags.model.builder().random_weights(true).start().await?;
    let mut random = fastrand::Rng::with_seed(1);
    let mut text =
        || Vec::from_iter((0..flags.tokens).map(|_| random.u32(..runtime.vocab_size() as u32)));
    let mut prefill = Vec::new();
    let mut scoring = Vec::new();
    for _ in 0..flags.runs {
        let session = runtime.spawn().await?;
        let started = Instant::now();
        session
            .complete(text(), Sampling::greedy().max_tokens(1))
            .await?
            .finish()
            .await?;
        prefill.push(started.elapsed());
        let session = runtime.spawn().await?;
        let started = Instant::now();
        session.score(text()).await?;
        scoring.push(started.elapsed());
    }
    let [prefill_ms, scoring_ms] = [prefill, scoring].map(|mut times| {
        times.sort();
        1e3 * times[times.len() / 2].as_secs_f64()
    });
    let report = serde_json::json!({ "prefill_ms": prefill_ms, "scoring_ms": scoring_ms, "ratio": scoring_ms / prefill_ms });
    println!("{report}");
    runtime.shutdown().await;
    Ok(())
}
