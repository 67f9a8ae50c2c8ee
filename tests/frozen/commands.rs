//! Every command and flag of the release, and the keys of their output.

use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Child, Command, Stdio};

use actorlm::serve::proto::actorlm::CreateRequest;
use actorlm::serve::proto::actorlm::session_service_client::SessionServiceClient;
use serde_json::{Value, json};

use crate::assert_keys;

const MODEL_FLAGS: &str = "--model=model --device=cpu --dispatch=batched --kv-budget=32MiB --weights=int8 \
    --kv-dtype=int8 --kv-window=4+16 --host-budget=1MiB --park-after=1h --no-prefix-sharing --max-context=400 \
    --max-sessions=16 --prefill-chunk=64 --speculate=ngram --threads=1";
const SERVE_FLAGS: &str = "--http=127.0.0.1:0 --grpc=127.0.0.1:0 --state-dir=state --api-key=user --admin-key=root \
    --allow-unauthenticated --expire-after=1h --drain-timeout=1s --stall-timeout=1m --max-queue=8 --model-name=tiny \
    --log-format=json --allow-faults --random-weights";

/// A working folder, in which `model` and `llama` lead to tiny models.
fn folder() -> tempfile::TempDir {
    let folder = tempfile::tempdir().unwrap();
    for (link, model) in [
        ("model", "tests/fixtures/tiny-gemma3"),
        ("llama", crate::MODEL),
    ] {
        std::os::unix::fs::symlink(
            std::path::absolute(model).unwrap(),
            folder.path().join(link),
        )
        .unwrap();
    }
    folder
}

fn command(folder: &Path, words: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_actorlm"));
    command.current_dir(folder).args(words.split_whitespace());
    command
}

fn run(folder: &Path, words: &str) -> String {
    let output = command(folder, words).output().unwrap();
    assert!(
        output.status.success(),
        "{words}: {}",
        String::from_utf8_lossy(&output.stderr)
    );
    String::from_utf8(output.stdout).unwrap()
}

fn json_lines(text: &str) -> Value {
    text.lines()
        .map(|line| serde_json::from_str::<Value>(line).unwrap())
        .collect()
}

#[test]
fn chat() {
    let folder = folder();
    let chat = |flags: &str| run(folder.path(), &format!("chat Hello {MODEL_FLAGS} {flags}"));
    let sampling = "--max-tokens=8 --temperature=0.5 --top-k=40 --top-p=0.9 --min-p=0.01 --repetition-penalty=1.1 \
        --presence-penalty=0.1 --frequency-penalty=0.1 --seed=1 --stop=never";
    assert_eq!(
        chat(&format!(
            "{sampling} --system=Hi --save=chat.session --regex=yes"
        ))
        .trim(),
        "yes"
    );
    assert_eq!(
        chat(r#"--load=chat.session --json-schema={"const":7}"#).trim(),
        "7"
    );
    assert_eq!(
        chat("--state-dir=state --label=kept --regex=no").trim(),
        "no"
    );
    assert!(run(folder.path(), "--version").starts_with("actorlm "));
}

#[test]
fn generate() {
    let folder = folder();
    let lines = [
        json!({ "id": 1, "prompt": "a", "max_tokens": 2, "top_logprobs": 1 }),
        json!({ "token_ids": [5, 6], "max_tokens": 2, "temperature": 0.5, "seed": 1 }),
        json!({ "messages": [{ "role": "user", "content": "Ping." }], "tools": [{ "function": { "name": "ping" } }], "tool_choice": "required", "parallel_tool_calls": false }),
    ];
    std::fs::write(
        folder.path().join("in.jsonl"),
        lines.map(|line| line.to_string()).join("\n"),
    )
    .unwrap();
    let output = run(
        folder.path(),
        &format!("generate --input=in.jsonl --sessions=2 {MODEL_FLAGS}"),
    );
    assert_keys("generate", &json_lines(&output));
}

#[test]
fn bench_and_recall() {
    let folder = folder();
    std::fs::write(folder.path().join("text.txt"), "The river was calm.").unwrap();
    // An agent's prompt is longer than the tiny model's context.
    let config = std::fs::read(folder.path().join("llama/config.json")).unwrap();
    let mut config: Value = serde_json::from_slice(&config).unwrap();
    config["max_position_embeddings"] = 4096.into();
    std::fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
    let long = "--model=. --random-weights --device=cpu --kv-budget=32MiB --json";
    let small = "--model=llama --device=cpu --kv-budget=32MiB --json";
    for (name, words) in [
        (
            "bench",
            format!(
                "bench --sessions=1,2 --prompt=8 --generate=4 --runs=1 --temperature=0.5 --top-p=0.9 --random-weights --json {MODEL_FLAGS}"
            ),
        ),
        (
            "bench --arrivals",
            format!("bench --sessions=1 --prompt=8 --generate=4 --arrivals=1s {long}"),
        ),
        (
            "bench --agents",
            format!("bench --agents=1 --turns=1 {long}"),
        ),
        (
            "recall",
            format!(
                "recall --sessions=1 --context=100 --depths=50 --text=text.txt --compare=int8 {small}"
            ),
        ),
    ] {
        assert_keys(name, &json_lines(&run(folder.path(), &words)));
    }
}

struct Server {
    child: Child,
    grpc: String,
}

impl Server {
    fn start(mut command: Command) -> Self {
        let mut child = command.stderr(Stdio::piped()).spawn().unwrap();
        let mut log = BufReader::new(child.stderr.take().unwrap()).lines();
        let serving = log.find(|line| line.as_ref().unwrap().contains(r#""serving""#));
        let serving: Value = serde_json::from_str(&serving.unwrap().unwrap()).unwrap();
        assert_keys("serve's log", &serving);
        std::thread::spawn(move || log.count());
        Self {
            child,
            grpc: serving["grpc"].as_str().unwrap().into(),
        }
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

#[test]
fn serve_takes_each_flag_from_the_environment_too() {
    let folder = folder();
    let mut serve = command(folder.path(), "serve");
    for flag in MODEL_FLAGS
        .split_whitespace()
        .chain(SERVE_FLAGS.split_whitespace())
    {
        let (name, value) = flag.split_once('=').unwrap_or((flag, "true"));
        serve.env(
            format!("ACTORLM_{}", name[2..].replace('-', "_").to_uppercase()),
            value,
        );
    }
    let server = Server::start(serve);
    let stats = run(
        folder.path(),
        &format!("admin stats --grpc={} --admin-key=root --json", server.grpc),
    );
    assert_eq!(json_lines(&stats)[0]["device_reason"], "it was asked for");
}

#[tokio::test]
async fn serve_and_admin() {
    let folder = folder();
    let mut server = Server::start(command(
        folder.path(),
        &format!("serve {SERVE_FLAGS} {MODEL_FLAGS}"),
    ));
    let grpc = &server.grpc;
    let bench =
        format!("bench --grpc={grpc} --api-key=user --sessions=1 --prompt=8 --generate=4 --json");
    assert_keys("bench --grpc", &json_lines(&run(folder.path(), &bench)));

    let mut request = tonic::Request::new(CreateRequest::default());
    request
        .metadata_mut()
        .insert("authorization", "Bearer user".parse().unwrap());
    let mut client = SessionServiceClient::connect(format!("http://{grpc}"))
        .await
        .unwrap();
    let session = client
        .create(request)
        .await
        .unwrap()
        .into_inner()
        .session_id;
    let words = |verb: &str| {
        format!(
            "admin {} --grpc={grpc} --admin-key=root --json",
            verb.replace("SESSION", &session)
        )
    };
    let admin = |verb: &str| run(folder.path(), &words(verb));

    let mut events = command(folder.path(), &words("events"))
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    for verb in [
        "cancel SESSION",
        "pause SESSION",
        "resume SESSION",
        "pause-all",
        "resume-all",
        "set-priority SESSION 20",
        "set-token-rate SESSION 5",
        "set-token-rate SESSION",
        "set-length-limits SESSION --max-tokens=9 --max-history=99",
        "set-dispatch serial",
        "park SESSION",
        "restart SESSION",
        "crash SESSION",
        "inject failed-row",
    ] {
        admin(verb);
    }
    for verb in [
        "stats",
        "list --sort=kv-bytes",
        "inspect SESSION",
        "audit",
        "close SESSION",
        "drain --deadline=1s",
    ] {
        assert_keys(&format!("admin {verb}"), &json_lines(&admin(verb)));
    }
    admin("shutdown");
    assert!(server.child.wait().unwrap().success());
    assert!(events.wait().unwrap().success());
}
