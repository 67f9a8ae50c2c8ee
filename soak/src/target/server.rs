//! An `actorlm serve` of the harness's own, which it may kill and start again.

use std::path::PathBuf;
use std::process::Stdio;
use std::sync::atomic::{AtomicU32, Ordering};

use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::{Child, Command};
use tokio::sync::Mutex;

use crate::Failure;

/// The fields of the log line with which a server begins to serve.
#[derive(serde::Deserialize)]
pub struct Addresses {
    pub http: String,
    pub grpc: String,
}

pub struct Server {
    program: PathBuf,
    arguments: Vec<String>,
    child: Mutex<Option<Child>>,
    pid: AtomicU32,
    pub folder: TempDir,
}

impl Server {
    pub fn new(program: Option<PathBuf>, arguments: Vec<String>) -> Result<Self, Failure> {
        let beside = std::env::current_exe()?.with_file_name("actorlm");
        Ok(Self {
            program: program.unwrap_or(beside),
            arguments,
            child: Mutex::default(),
            pid: 0.into(),
            folder: tempfile::tempdir()?,
        })
    }

    pub fn set_tenants(&mut self, file: &str, admin_key: &str) -> std::io::Result<()> {
        let path = self.folder.path().join("tenants.toml");
        self.arguments.extend([
            format!("--tenants={}", path.display()),
            format!("--admin-key={admin_key}"),
        ]);
        std::fs::write(path, file)
    }

    pub fn pid(&self) -> u32 {
        self.pid.load(Ordering::Relaxed)
    }

    pub async fn start(&self) -> Result<Addresses, Failure> {
        let mut command = Command::new(&self.program);
        command.args([
            "serve",
            "--http=127.0.0.1:0",
            "--grpc=127.0.0.1:0",
            "--log-format=json",
            "--allow-faults",
            "--drain-timeout=200ms",
        ]);
        command
            .arg("--state-dir")
            .arg(self.folder.path())
            .args(&self.arguments)
            .env(
                "RUST_LOG",
                "error,actorlm::serve=info,actorlm::serve::requests=off",
            );
        let spawned = command.stderr(Stdio::piped()).kill_on_drop(true).spawn();
        let mut child = spawned.map_err(|cause| {
            format!(
                "cannot run {}: {cause}; build actorlm, or give its path after --serve",
                self.program.display()
            )
        })?;
        let mut lines = BufReader::new(child.stderr.take().expect("it is piped")).lines();
        self.pid
            .store(child.id().unwrap_or_default(), Ordering::Relaxed);
        *self.child.lock().await = Some(child);
        while let Some(line) = lines.next_line().await? {
            let Ok(addresses) = serde_json::from_str(&line) else {
                eprintln!("server: {line}");
                continue;
            };
            tokio::spawn(async move {
                while let Ok(Some(line)) = lines.next_line().await {
                    if !line.contains(r#""level":"INFO""#) {
                        eprintln!("server: {line}");
                    }
                }
            });
            return Ok(addresses);
        }
        Err("the server ended before it served".into())
    }

    pub async fn end(&self, signal: Signal) -> Result<(), Failure> {
        let Some(mut child) = self.child.lock().await.take() else {
            return Ok(());
        };
        if let Some(pid) = child.id().and_then(|pid| Pid::from_raw(pid as i32)) {
            kill_process(pid, signal)?;
        }
        match child.wait().await? {
            status if signal == Signal::TERM && !status.success() => {
                Err(format!("the server answered SIGTERM with {status}").into())
            }
            _ => Ok(()),
        }
    }
}
