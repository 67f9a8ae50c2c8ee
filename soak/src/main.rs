//! `actorlm-soak`: many sessions under a seeded load with faults, checked against lone replays.

#![forbid(unsafe_code)]

mod agent;
mod ledger;

use std::process::ExitCode;
use std::time::{Duration, Instant};

use actorlm::{Error, ModelFlags, Runtime};
use clap::Parser;

use agent::Agent;
use ledger::Ledger;

/// Puts a runtime under load and checks that it stays exact, isolated and bounded.
#[derive(Parser)]
#[command(name = "actorlm-soak", version)]
struct Flags {
    /// How long the load lasts, such as 30s or 2h
    #[arg(long, default_value = "30s", value_parser = humantime::parse_duration)]
    duration: Duration,
    /// How many sessions run at once
    #[arg(long, value_name = "N", default_value_t = 64, value_parser = ModelFlags::count())]
    sessions: usize,
    /// Fixes what each session does
    #[arg(long, default_value_t = 1)]
    seed: u64,
    /// Print the summary as one line of JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    model: ModelFlags,
}

#[tokio::main]
async fn main() -> ExitCode {
    let flags = Flags::parse();
    actorlm::log_to_stderr();
    let summary = match soak(&flags).await {
        Ok(ledger) => ledger.summary,
        Err(failure) => {
            eprintln!("error: {failure}");
            return ExitCode::FAILURE;
        }
    };
    if flags.json {
        println!("{}", serde_json::json!(summary));
    } else {
        println!("{summary}");
    }
    ExitCode::from(u8::from(summary.violations > 0))
}

async fn soak(flags: &Flags) -> Result<Ledger, Box<dyn std::error::Error>> {
    if flags.sessions > flags.model.max_sessions {
        return Err(Error::TooManySessions {
            limit: flags.model.max_sessions,
        }
        .into());
    }
    let runtime = flags.model.builder().start().await?;
    let (started, duration) = (Instant::now(), flags.duration);
    let mut random = fastrand::Rng::with_seed(flags.seed);
    let folder = tempfile::tempdir()?;
    let agents = (0..flags.sessions).map(|index| {
        let agent = Agent::new(
            runtime.clone(),
            index,
            folder.path().join(index.to_string()),
            random.fork(),
        );
        tokio::spawn(agent.live(move || started.elapsed() < duration))
    });
    let mut ledger = Ledger::default();
    for agent in agents.collect::<Vec<_>>() {
        ledger.absorb(agent.await.expect("agents do not panic"));
    }
    check_empty(&runtime, &mut ledger).await?;
    runtime.shutdown().await;
    // A replay must compute its own KV, not find the load's.
    let lone = flags.model.builder().prefix_sharing(false).start().await?;
    ledger.replay(&lone).await?;
    lone.shutdown().await;
    Ok(ledger)
}

/// Every agent has closed its session, so nothing may be held.
async fn check_empty(runtime: &Runtime, ledger: &mut Ledger) -> Result<(), Error> {
    let stats = runtime.admin().stats().await?;
    for problem in runtime.admin().audit().await?.problems {
        ledger.violation(format_args!("{problem}"));
    }
    if stats.kv_bytes + stats.host_bytes > 0
        || stats.streams + stats.sessions + stats.running + stats.waiting + stats.stalled > 0
    {
        ledger.violation(format_args!(
            "with every session closed, the runtime reports {stats:?}"
        ));
    }
    Ok(())
}
