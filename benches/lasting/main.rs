//! What long-lived sessions cost. Each measurement prints a line of JSON; docs/performance.md has the
//! commands.

mod admin;
mod crowd;
mod parking;
mod residents;
mod sharing;

use std::time::{Duration, Instant};

use actorlm::{Completion, Error, ModelFlags, Runtime, Sampling, Session};
use clap::Parser;

#[derive(Parser)]
struct Flags {
    /// What to measure; by default the fork
    #[arg(value_enum, default_value = "fork")]
    measurements: Vec<Measurement>,
    /// Use random weights, so that the model needs only a config.json
    #[arg(long)]
    random_weights: bool,
    /// Sessions in `crowd`
    #[arg(long, default_value_t = 10_000)]
    crowd: usize,
    /// Passed by `cargo bench`
    #[arg(long, hide = true)]
    bench: bool,
    #[command(flatten)]
    model: ModelFlags,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Measurement {
    /// Forks of a 2,048-token session
    Fork,
    /// 256 sessions with one 2,000-token prefix
    Prefix,
    /// Many sessions, of which few fit, through two turns
    Crowd,
    /// The first token of a parked 2,048-token session
    Wake,
    /// Step time while other sessions park and wake
    Overlap,
    /// The latency of `stats` while 256 sessions decode
    Stats,
    /// One runaway among 256 sessions
    Runaway,
    /// How many sessions of 2,304 tokens decode within the KV budget
    Residents,
}

#[tokio::main]
async fn main() -> Result<(), Error> {
    let flags = Flags::parse();
    actorlm::log_to_stderr(actorlm::LogFormat::Text);
    for measurement in flags.measurements {
        // A prefix cache would hand these sessions the pages whose copying is being measured.
        let shares = !matches!(
            measurement,
            Measurement::Fork | Measurement::Wake | Measurement::Overlap
        );
        let builder = flags
            .model
            .builder()
            .random_weights(flags.random_weights)
            .prefix_sharing(shares);
        let runtime = builder.clone().start().await?;
        let report = match measurement {
            Measurement::Fork => sharing::fork(&runtime).await,
            Measurement::Prefix => sharing::prefix(&runtime).await,
            Measurement::Crowd => crowd::two_turns(&runtime, builder, flags.crowd).await,
            Measurement::Wake => parking::wake(&runtime).await,
            Measurement::Overlap => parking::overlap(&runtime).await,
            Measurement::Stats => admin::stats(&runtime).await,
            Measurement::Residents => residents::count(&runtime).await,
            Measurement::Runaway => admin::runaway(&runtime).await,
        };
        runtime.shutdown().await;
        println!("{}", report?);
    }
    Ok(())
}

fn prompt(runtime: &Runtime, seed: usize, len: usize) -> Vec<u32> {
    let mut random = fastrand::Rng::with_seed(seed as u64);
    (0..len)
        .map(|_| random.u32(..runtime.vocab_size() as u32))
        .collect()
}

fn greedy(count: usize) -> Sampling {
    Sampling::greedy().max_tokens(count).ignore_eos(true)
}

/// Sessions that have each read their own prompt.
async fn prompted(runtime: &Runtime, count: usize, len: usize) -> Result<Vec<Session>, Error> {
    all((0..count).map(|_| {
        let runtime = runtime.clone();
        let seed = fastrand::usize(..);
        async move {
            let session = runtime.spawn().await?;
            session
                .append(prompt(&runtime, seed, len))
                .await
                .map(|_| session)
        }
    }))
    .await
}

async fn turn(session: Session, input: Vec<u32>, count: usize) -> Result<Completion, Error> {
    session.complete(input, greedy(count)).await?.finish().await
}

/// Runs every job at once.
async fn all<T: Send + 'static>(
    jobs: impl Iterator<Item = impl Future<Output = Result<T, Error>> + Send + 'static>,
) -> Result<Vec<T>, Error> {
    let mut results = Vec::new();
    for task in jobs.map(tokio::spawn).collect::<Vec<_>>() {
        results.push(task.await.expect("jobs do not panic")?);
    }
    Ok(results)
}

async fn timed<T>(work: impl Future<Output = Result<T, Error>>) -> Result<(T, Duration), Error> {
    let started = Instant::now();
    Ok((work.await?, started.elapsed()))
}

/// The time in milliseconds that this share of `times` stay within.
fn quantile_ms(times: &mut [Duration], share: f64) -> f64 {
    times.sort_unstable();
    times[((times.len() - 1) as f64 * share).ceil() as usize].as_secs_f64() * 1e3
}
