//! A running `actorlm serve`, for tests that need a process of its own.

use std::io::{BufRead, BufReader, Lines};
use std::process::{Child, ChildStderr, Command, Stdio};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

use super::Client;
use crate::command::{Ran, command, run};
use crate::fixtures::TINY;

pub struct Served {
    pub child: Child,
    pub logs: Option<Lines<BufReader<ChildStderr>>>,
    pub http: String,
    pub grpc: String,
}

impl Served {
    pub fn start(flags: &[&str]) -> Self {
        Self::start_after("true", TINY, flags)
    }

    /// Runs `setup` first, in the shell that then becomes the server.
    pub fn start_after(setup: &str, model: &str, flags: &[&str]) -> Self {
        let serve = command(model, &["serve", "--http", "localhost:0"]);
        let mut child = Command::new("sh")
            .args(["-c", &format!("{setup}; exec \"$@\""), "sh"])
            .arg(serve.get_program())
            .args(serve.get_args())
            .args(flags)
            .env("ACTORLM_GRPC", "127.0.0.1:0")
            .env("ACTORLM_LOG_FORMAT", "json")
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        let mut served = Self {
            logs: Some(BufReader::new(child.stderr.take().unwrap()).lines()),
            child,
            http: String::new(),
            grpc: String::new(),
        };
        let serving = served.await_log("serving");
        served.http = serving["http"].as_str().unwrap().into();
        served.grpc = serving["grpc"].as_str().unwrap().into();
        served
    }

    pub fn await_log(&mut self, words: &str) -> Value {
        let lines = self.logs.as_mut().unwrap();
        let mut entries = lines.map(|line| serde_json::from_str::<Value>(&line.unwrap()).unwrap());
        entries
            .find(|entry| entry["message"].as_str().unwrap().contains(words))
            .unwrap()
    }

    pub fn client(&self) -> Client {
        Client::new(&self.grpc, None)
    }

    pub fn admin(&self, words: &str) -> Ran {
        let mut admin = Command::new(env!("CARGO_BIN_EXE_actorlm"));
        admin.arg("admin").args(words.split(' '));
        run(admin.args(["--grpc", &self.grpc]), b"")
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }
}

impl Drop for Served {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
