//! `actorlm generate`: JSON Lines in and out, a session for each line.

use std::collections::HashSet;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::path::PathBuf;
use std::sync::Arc;

use actorlm::{Completion, FinishReason, Logprob, ModelFlags, Runtime};
use serde_json::{Value, json};
use tokio::sync::{Semaphore, mpsc};
use tokio::task::JoinHandle;

use crate::request::{self, Prompt, Request};
use crate::{Failure, print_json, with_runtime};

/// Enough for the largest image in base64.
const MAX_LINE_BYTES: usize = 48 << 20;
/// How many lines beyond those that are running may wait for an earlier one to be written.
const REORDER_LINES: usize = 4096;

#[derive(clap::Args)]
pub struct Flags {
    /// A JSON Lines file, or - for standard input
    #[arg(long, value_name = "FILE")]
    input: PathBuf,
    /// The most lines that run at once
    #[arg(long, value_name = "N", default_value_t = 1024, value_parser = ModelFlags::count())]
    sessions: usize,
    #[command(flatten)]
    model: ModelFlags,
}

#[derive(serde::Serialize)]
struct Output {
    id: Value,
    text: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    reasoning: String,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    tool_calls: Vec<Value>,
    token_ids: Vec<u32>,
    logprobs: Vec<f32>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    top_logprobs: Vec<Vec<Logprob>>,
    prompt_tokens: usize,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    prompt_token_ids: Vec<u32>,
    finish_reason: &'static str,
}

impl Output {
    fn new(
        id: Value,
        Answer {
            completion,
            prompt_token_ids,
        }: Answer,
    ) -> Self {
        let top = completion
            .pieces
            .iter()
            .map(|piece| piece.top_logprobs.clone());
        Self {
            id,
            token_ids: completion.tokens(),
            logprobs: completion
                .pieces
                .iter()
                .map(|piece| piece.logprob)
                .collect(),
            top_logprobs: top.filter(|top| !top.is_empty()).collect(),
            prompt_tokens: completion.prompt_tokens,
            prompt_token_ids,
            finish_reason: if completion.finish_reason == FinishReason::Length {
                "length"
            } else {
                "stop"
            },
            tool_calls: completion
                .tool_calls
                .iter()
                .map(
                    |call| json!({ "id": call.id, "name": call.name, "arguments": call.arguments }),
                )
                .collect(),
            reasoning: completion.reasoning,
            text: completion.text,
        }
    }
}

struct Answer {
    completion: Completion,
    /// Empty unless the line asks for them.
    prompt_token_ids: Vec<u32>,
}

/// A line that has been started.
struct Job {
    number: usize,
    id: Value,
    outcome: JoinHandle<Result<Answer, Failure>>,
}

pub async fn run(flags: Flags) -> Result<(), Failure> {
    let path = flags.input;
    let unreadable =
        |cause: io::Error| format!("cannot read {}: {cause}; check --input", path.display());
    let input: Box<dyn Read + Send> = match path.to_str() {
        Some("-") => Box::new(io::stdin()),
        _ => Box::new(File::open(&path).map_err(unreadable)?),
    };
    let sessions = flags.sessions.min(flags.model.max_sessions);
    with_runtime(flags.model.builder(), async |runtime| {
        let (started, mut jobs) = mpsc::channel(sessions + REORDER_LINES);
        let runtime = runtime.clone();
        let reading =
            tokio::task::spawn_blocking(move || start_lines(input, &runtime, sessions, &started));
        let mut lines = 0;
        let mut failed = 0;
        while let Some(Job {
            number,
            id,
            outcome,
        }) = jobs.recv().await
        {
            lines += 1;
            match outcome.await? {
                Ok(answer) => print_json(&Output::new(id, answer))?,
                Err(cause) => {
                    failed += 1;
                    print_json(&json!({ "id": id, "error": format!("line {number}: {cause}") }))?;
                }
            }
        }
        reading.await?.map_err(unreadable)?;
        match failed {
            0 => Ok(()),
            _ => Err(format!("{failed} of {lines} lines failed; their output says why").into()),
        }
    })
    .await
}

/// Starts each line as soon as it has been read and there is room for another session.
fn start_lines(
    input: impl Read,
    runtime: &Runtime,
    sessions: usize,
    started: &mpsc::Sender<Job>,
) -> io::Result<()> {
    let mut input = BufReader::new(input);
    let room = Arc::new(Semaphore::new(sessions));
    let tokio = tokio::runtime::Handle::current();
    let mut warned = HashSet::new();
    for number in 1.. {
        let mut line = Vec::new();
        if input
            .by_ref()
            .take(MAX_LINE_BYTES as u64 + 1)
            .read_until(b'\n', &mut line)?
            == 0
        {
            break;
        }
        let (id, request) = if line.len() > MAX_LINE_BYTES && !line.ends_with(b"\n") {
            input.skip_until(b'\n')?;
            (
                None,
                Err(format!(
                    "it is longer than {} MiB; shorten it",
                    MAX_LINE_BYTES >> 20
                )),
            )
        } else if line
            .strip_prefix("\u{feff}".as_bytes())
            .unwrap_or(&line)
            .trim_ascii()
            .is_empty()
        {
            continue;
        } else {
            actorlm::replace_lone_surrogates(&mut line);
            request::parse(&line)
        };
        for name in request.iter().flat_map(|request| &request.ignored) {
            if warned.len() < 100 && warned.insert(name.clone()) {
                let _ = writeln!(
                    io::stderr(),
                    "warning: line {number}: the field {name:?} is unknown, and is ignored"
                );
            }
        }
        let place = tokio.block_on(room.clone().acquire_owned());
        let runtime = runtime.clone();
        let outcome = tokio.spawn(async move {
            let _place = place;
            Ok(complete(&runtime, request?).await?)
        });
        if started
            .blocking_send(Job {
                number,
                id: id.unwrap_or(number.into()),
                outcome,
            })
            .is_err()
        {
            break;
        }
    }
    Ok(())
}

async fn complete(runtime: &Runtime, request: Request) -> Result<Answer, actorlm::Error> {
    let session = runtime.spawn().await?;
    let reply = match request.prompt {
        Prompt::Raw(input) => session.complete(input, request.sampling).await?,
        Prompt::Chat(turn) => session.chat(turn, request.sampling).await?,
    };
    let completion = reply.finish().await?;
    let mut prompt_token_ids = Vec::new();
    if request.returns_prompt {
        prompt_token_ids = session.history().await?[..completion.prompt_tokens].into();
    }
    Ok(Answer {
        completion,
        prompt_token_ids,
    })
}
