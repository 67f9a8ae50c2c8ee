//! The `actorlm` command. It uses only the library's public interface.

#![forbid(unsafe_code)]

#[cfg(feature = "serve")]
mod admin;
mod bench;
mod chat;
mod chat_commands;
mod doctor;
mod generate;
mod recall;
mod request;
#[cfg(feature = "serve")]
mod serve;
mod state;
#[cfg(feature = "serve")]
mod top;

use std::io::{self, Write};
use std::process::ExitCode;

use actorlm::{BackgroundLog, LogFormat, Runtime, RuntimeBuilder};
use clap::builder::BoolishValueParser;
use clap::{Arg, ArgAction, CommandFactory, FromArgMatches, Parser};

type Failure = Box<dyn std::error::Error + Send + Sync>;

/// Thousands of long-lived LLM sessions on one shared model, bit-exact under any load.
#[derive(Parser)]
#[command(name = "actorlm", version)]
enum Command {
    /// Stream one answer, or with no prompt hold a conversation
    Chat(chat::Flags),
    /// Run each line of a JSON Lines file as its own session, all at once
    Generate(generate::Flags),
    /// Measure speed through the library's public interface
    Bench(bench::Flags),
    /// Check that each session finds its own needle and no other's, and compare KV policies
    Recall(recall::Flags),
    /// Describe this machine's devices, check that output is exact on one, and print a block for a bug report
    Doctor(doctor::Flags),
    /// List, export, import, back up or check the sessions of a state folder
    State(state::Flags),
    /// Serve sessions over gRPC and OpenAI's and Anthropic's HTTP interfaces until SIGTERM, then drain
    #[cfg(feature = "serve")]
    Serve(serve::Flags),
    /// Send a server's supervisor an admin message
    #[cfg(feature = "serve")]
    Admin(admin::Flags),
    /// Watch a server's throughput, KV, tenants and sessions, and pause, cancel or close them
    #[cfg(feature = "serve")]
    Top(top::Flags),
}

/// `--drain-timeout` can also be given as `ACTORLM_DRAIN_TIMEOUT`, and so on.
fn from_environment(flag: Arg) -> Arg {
    let name = format!("ACTORLM_{}", flag.get_id().as_str().to_uppercase());
    let flag = flag.env(name).hide_env_values(true);
    match flag.get_action() {
        ArgAction::SetTrue => flag.value_parser(BoolishValueParser::new()),
        _ => flag,
    }
}

fn parse() -> Command {
    let command = Command::command().mut_subcommands(|command| match command.get_name() {
        "serve" | "admin" | "top" => command.mut_args(from_environment),
        _ => command,
    });
    Command::from_arg_matches(&command.get_matches()).unwrap_or_else(|failure| failure.exit())
}

fn main() -> ExitCode {
    let command = parse();
    let server_log_format = match &command {
        #[cfg(feature = "serve")]
        Command::Serve(flags) => Some(flags.log_format),
        _ => None,
    };
    let Some(log_format) = server_log_format else {
        actorlm::log_to_stderr(LogFormat::Text);
        return report(run(command), LogFormat::Text, io::stderr());
    };
    let log = BackgroundLog::install(log_format);
    let status = report(run(command), log_format, log.clone());
    log.finish();
    status
}

fn run(command: Command) -> Result<(), Failure> {
    tokio::runtime::Runtime::new()
        .map_err(Failure::from)
        .and_then(|tokio| {
            let outcome = tokio.block_on(async {
                match command {
                    Command::Chat(flags) => chat::run(flags).await,
                    Command::Generate(flags) => generate::run(flags).await,
                    Command::Bench(flags) => bench::run(flags).await,
                    Command::Recall(flags) => recall::run(flags).await,
                    Command::State(flags) => state::run(flags).await,
                    Command::Doctor(flags) => doctor::run(flags).await,
                    #[cfg(feature = "serve")]
                    Command::Serve(flags) => serve::run(flags).await,
                    #[cfg(feature = "serve")]
                    Command::Admin(flags) => admin::run(flags).await,
                    #[cfg(feature = "serve")]
                    Command::Top(flags) => top::run(flags).await,
                }
            });
            // A thread may still be waiting for standard input.
            tokio.shutdown_background();
            outcome
        })
}

/// Says what failed, if anything, and gives the exit status.
fn report(outcome: Result<(), Failure>, log_format: LogFormat, mut stderr: impl Write) -> ExitCode {
    let Err(failure) = outcome else {
        return ExitCode::SUCCESS;
    };
    let kind = failure.downcast_ref::<io::Error>().map(io::Error::kind);
    match log_format {
        _ if kind == Some(io::ErrorKind::BrokenPipe) => {}
        LogFormat::Text => drop(writeln!(stderr, "error: {failure}")),
        LogFormat::Json => tracing::error!("{failure}"),
    }
    // A setting that is out of range can only have come from a flag.
    let is_usage = matches!(
        failure.downcast_ref(),
        Some(actorlm::Error::InvalidValue { .. })
    );
    #[cfg(feature = "serve")]
    let is_usage = is_usage
        || matches!(
            failure.downcast_ref(),
            Some(actorlm::serve::ServeError::Settings(_))
        );
    ExitCode::from(if is_usage { 2 } else { 1 })
}

/// Starts a runtime for `work`, and frees the device before the process ends.
async fn with_runtime<T>(
    builder: RuntimeBuilder,
    work: impl AsyncFnOnce(&Runtime) -> Result<T, Failure>,
) -> Result<T, Failure> {
    let runtime = builder.start().await?;
    let outcome = work(&runtime).await;
    runtime.shutdown().await;
    outcome
}

/// Runs every job at once, and gives their results in order.
async fn all<T, E, F>(jobs: impl Iterator<Item = F>) -> Result<Vec<T>, Failure>
where
    T: Send + 'static,
    E: std::error::Error + Send + Sync + 'static,
    F: Future<Output = Result<T, E>> + Send + 'static,
{
    let mut results = Vec::new();
    for task in jobs.map(tokio::spawn).collect::<Vec<_>>() {
        results.push(task.await??);
    }
    Ok(results)
}

fn print_json(value: &impl serde::Serialize) -> Result<(), Failure> {
    Ok(writeln!(io::stdout(), "{}", serde_json::to_string(value)?)?)
}
