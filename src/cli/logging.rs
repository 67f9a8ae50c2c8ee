//! Log lines on standard error, for the commands. A line that cannot be written is dropped.

use std::io::{self, IsTerminal, Write};
use std::sync::mpsc::{self, SyncSender};
use std::time::{Duration, Instant};

use tracing_subscriber::EnvFilter;
use tracing_subscriber::fmt::MakeWriter;

/// The most lines that wait for standard error.
const BACKLOG_LINES: usize = 4096;
/// How long the lines that wait may delay the end of the process.
const FLUSH_PATIENCE: Duration = Duration::from_secs(1);

/// How log lines are written.
#[derive(Debug, Clone, Copy, clap::ValueEnum)]
pub enum LogFormat {
    /// For people
    Text,
    /// One JSON object to a line
    Json,
}

/// Sends warnings, the choice of device and a server's addresses to standard error, or whatever `RUST_LOG` asks for.
pub fn log_to_stderr(format: LogFormat) {
    install(format, io::stderr);
}

fn install(format: LogFormat, writer: impl for<'a> MakeWriter<'a> + Send + Sync + 'static) {
    let filter = EnvFilter::try_from_default_env()
        .unwrap_or_else(|_| "error,actorlm=warn,actorlm::start=info,actorlm::serve=info".into());
    // It would report a failed write with `eprintln!`, which panics.
    let logs = tracing_subscriber::fmt()
        .log_internal_errors(false)
        .with_env_filter(filter)
        .with_writer(writer);
    match format {
        LogFormat::Text => logs.with_ansi(io::stderr().is_terminal()).init(),
        LogFormat::Json => logs.json().flatten_event(true).init(),
    }
}

enum Order {
    Write(Vec<u8>),
    Confirm(mpsc::Sender<()>),
}

/// Logs as [`log_to_stderr`] does, through a thread, so that a pipe which nobody reads cannot stop a server.
#[derive(Clone)]
pub struct BackgroundLog(SyncSender<Order>);

impl BackgroundLog {
    /// Starts the thread, and installs the log for the whole process.
    pub fn install(format: LogFormat) -> Self {
        let (sender, orders) = mpsc::sync_channel(BACKLOG_LINES);
        std::thread::spawn(move || {
            for order in orders {
                match order {
                    Order::Write(line) => drop(io::stderr().write_all(&line)),
                    Order::Confirm(done) => drop(done.send(())),
                }
            }
        });
        let log = Self(sender);
        let writer = log.clone();
        install(format, move || writer.clone());
        log
    }

    /// Waits a moment for the lines so far to be written.
    pub fn finish(&self) {
        let (done, confirmed) = mpsc::channel();
        let started = Instant::now();
        while self.0.try_send(Order::Confirm(done.clone())).is_err()
            && started.elapsed() < FLUSH_PATIENCE
        {
            std::thread::sleep(FLUSH_PATIENCE / 100);
        }
        let _ = confirmed.recv_timeout(FLUSH_PATIENCE.saturating_sub(started.elapsed()));
    }
}

impl Write for BackgroundLog {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        let _ = self.0.try_send(Order::Write(line.into()));
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
