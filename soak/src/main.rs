//! `actorlm-soak`: many sessions under a seeded load with faults, each token checked against a lone replay.

#![forbid(unsafe_code)]

mod agent;
mod faults;
mod hostile;
mod monitor;
mod oracle;
mod pictures;
mod report;
mod results;
mod run;
mod scenario;
mod target;
mod tenants;
mod workload;

use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;

use actorlm::{LogFormat, ModelFlags};
use clap::parser::ValueSource;
use clap::{ArgMatches, Args, CommandFactory, FromArgMatches, Parser};

use faults::PlantedBug;
use scenario::Scenario;

type Failure = Box<dyn std::error::Error + Send + Sync>;

/// Puts a runtime or a server under load and faults, and checks that it stays exact, isolated and bounded.
#[derive(Parser)]
#[command(name = "actorlm-soak", version)]
struct Flags {
    /// What the sessions do
    #[arg(long, value_enum, default_value = "chaos")]
    scenario: Scenario,
    /// How long the load lasts, such as 30s or 2h; identical and capacity end when their work is done
    #[arg(long, value_name = "TIME", default_value = "30s")]
    duration: humantime::Duration,
    /// How many sessions run at once; by default 64, or 16 for identical and hostile
    #[arg(long, value_name = "N", value_parser = ModelFlags::count())]
    sessions: Option<usize>,
    /// Spread the sessions over this many tenants, and check each tenant's usage against its replies
    #[arg(long, value_name = "N", conflicts_with_all = ["grpc", "api_key", "admin_key"], value_parser = ModelFlags::count())]
    tenants: Option<usize>,
    /// Fixes what each session does
    #[arg(long, default_value_t = 1)]
    seed: u64,
    /// The longest that any call, or any token, may take; by default 2m, or 10s for hostile
    #[arg(long, value_name = "TIME")]
    max_wait: Option<humantime::Duration>,
    /// For hostile, how far the server's memory may rise beside its KV
    #[arg(long, value_name = "SIZE", default_value = "1GiB", value_parser = ModelFlags::size)]
    max_memory_gain: u64,
    /// Print the summary as one line of JSON
    #[arg(long)]
    json: bool,
    /// Write an HTML report with plots
    #[arg(long, value_name = "FILE")]
    report: Option<PathBuf>,
    /// Run the operations of one violation, from a file that holds its line of JSON
    #[arg(long, value_name = "FILE")]
    replay: Option<PathBuf>,
    /// Plant a bug, to see it caught
    #[arg(long, value_enum, value_name = "BUG")]
    plant: Option<PlantedBug>,
    /// Start `actorlm serve` and drive that; by default the program beside this one
    #[arg(long, value_name = "PROGRAM", num_args = 0..=1, conflicts_with = "grpc")]
    serve: Option<Option<PathBuf>>,
    /// Drive a running server that has no other clients, and the model, device and policy that are given here
    #[arg(long, value_name = "ADDR")]
    grpc: Option<String>,
    /// That server's HTTP address, for hostile
    #[arg(long, value_name = "ADDR", requires = "grpc")]
    http: Option<String>,
    /// That server's API key
    #[arg(
        long,
        value_name = "KEY",
        env = "ACTORLM_API_KEY",
        hide_env_values = true
    )]
    api_key: Option<String>,
    /// That server's admin key
    #[arg(
        long,
        value_name = "KEY",
        env = "ACTORLM_ADMIN_KEY",
        hide_env_values = true
    )]
    admin_key: Option<String>,
    /// That server's process, if it is on this machine, to watch its memory
    #[arg(long, value_name = "PID", requires = "grpc")]
    server_pid: Option<u32>,
    #[command(flatten)]
    model: ModelFlags,
    /// The model's flags as they were given, for a server.
    #[arg(skip)]
    model_arguments: Vec<String>,
}

fn model_arguments(matches: &ArgMatches) -> Vec<String> {
    let known = ModelFlags::augment_args(clap::Command::new("model"));
    let given = known.get_arguments().filter(|flag| {
        matches.value_source(flag.get_id().as_str()) == Some(ValueSource::CommandLine)
    });
    let spell = |flag: &clap::Arg| {
        let value = matches
            .get_raw(flag.get_id().as_str())
            .and_then(|mut values| values.next());
        let value = value
            .filter(|_| flag.get_action().takes_values())
            .map(|value| format!("={}", value.display()));
        format!(
            "--{}{}",
            flag.get_long().expect("all are long"),
            value.unwrap_or_default()
        )
    };
    given.map(spell).collect()
}

#[tokio::main]
async fn main() -> ExitCode {
    let matches = Flags::command().get_matches();
    let mut flags = Flags::from_arg_matches(&matches).unwrap_or_else(|failure| failure.exit());
    flags.model_arguments = model_arguments(&matches);
    if flags.scenario == Scenario::Hostile && flags.grpc.is_none() {
        flags.serve.get_or_insert_default();
    }
    // Every injected fault is logged, which would bury the progress.
    if std::env::var_os("RUST_LOG").is_some() {
        actorlm::log_to_stderr(LogFormat::Text);
    }
    soak(flags).await.unwrap_or_else(|failure| {
        eprintln!("error: {failure}");
        let is_usage = matches!(
            failure.downcast_ref(),
            Some(actorlm::Error::InvalidValue { .. })
        );
        ExitCode::from(if is_usage { 2 } else { 1 })
    })
}

async fn soak(flags: Flags) -> Result<ExitCode, Failure> {
    // Hours of work should not end on a path that cannot be written.
    let open = |path: &PathBuf| {
        std::fs::File::options()
            .append(true)
            .create(true)
            .open(path)
            .map_err(|cause| format!("cannot write {}: {cause}; check --report", path.display()))
    };
    let file = flags.report.as_ref().map(open).transpose()?;
    let (summary, samples) = run::run(&flags).await?;
    let text = if flags.json {
        serde_json::to_string(&summary)?
    } else {
        summary.to_string()
    };
    writeln!(std::io::stdout(), "{text}")?;
    if let Some(mut file) = file {
        file.set_len(0)?;
        file.write_all(report::render(&summary, &samples)?.as_bytes())?;
    }
    Ok(ExitCode::from(u8::from(summary.violations > 0)))
}
