//! The `actorlm` command, as scripts use it.

use std::io::Write;
use std::net::TcpListener;
use std::process::{Command, Stdio};

use serde_json::{Value, json};

use crate::fixtures::{TINY, complete, greedy, smollm2, tiny};

pub struct Ran {
    pub status: i32,
    pub out: String,
    pub err: String,
}

impl Ran {
    /// What a command that must have succeeded printed.
    pub fn stdout(self) -> String {
        assert_eq!(self.status, 0, "{}", self.err);
        self.out
    }

    /// Checks that the command ended with `status` and that its error has each of `words`.
    pub fn fails(&self, status: i32, words: &[&str]) {
        let named = words.iter().all(|word| self.err.contains(word));
        assert!(
            self.status == status && named,
            "{}: {}",
            self.status,
            self.err
        );
    }

    fn lines(&self) -> Vec<Value> {
        self.out
            .lines()
            .map(|line| serde_json::from_str(line).unwrap())
            .collect()
    }
}

pub fn command(model: &str, arguments: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_actorlm"));
    command
        .args(arguments)
        .args(["--device", "cpu", "--model", model]);
    command
}

pub fn run(command: &mut Command, input: &[u8]) -> Ran {
    let mut child = command
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    child.stdin.take().unwrap().write_all(input).unwrap();
    let output = child.wait_with_output().unwrap();
    let [out, err] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    Ran {
        status: output.status.code().unwrap(),
        out,
        err,
    }
}

fn generate(input: impl AsRef<[u8]>) -> Ran {
    run(
        &mut command(TINY, &["generate", "--input", "-", "--sessions", "3"]),
        input.as_ref(),
    )
}

#[tokio::test]
async fn generate_keeps_the_order_and_prints_logprobs_that_read_back_exactly() {
    let request = |id: usize| json!({ "id": id, "token_ids": [5, 6], "max_tokens": 60 - id * 5, "ignore_eos": true });
    let ran = generate(
        (0..10)
            .map(|id| format!("{}\n", request(id)))
            .collect::<String>(),
    );
    assert_eq!((ran.status, ran.lines().len()), (0, 10));
    let runtime = tiny().await;
    for (id, line) in ran.lines().into_iter().enumerate() {
        let expected = complete(&runtime, [5, 6], greedy(60 - id * 5)).await;
        let logprobs: Vec<f32> = serde_json::from_value(line["logprobs"].clone()).unwrap();
        assert_eq!(
            logprobs,
            expected
                .pieces
                .iter()
                .map(|piece| piece.logprob)
                .collect::<Vec<_>>()
        );
        let whole = json!({
            "id": id, "text": expected.text, "token_ids": expected.tokens(), "logprobs": line["logprobs"],
            "prompt_tokens": 2, "finish_reason": "length",
        });
        assert_eq!(line, whole);
    }
}

#[test]
fn a_bad_line_fails_alone_and_is_named() {
    let lines: [(&[u8], &str); 8] = [
        (br#"{"id": "k", "prompt": "Hello", "top_k": 0.5}"#, "top_k"),
        (
            br#"{"token_ids": [1, 4000000000]}"#,
            "outside the vocabulary",
        ),
        (
            br#"{"prompt": "Hello", "token_ids": [1]}"#,
            "exactly one of",
        ),
        (br#"{"prompt": "Hello", "temperature": NaN}"#, "column"),
        (br#"{"prompt": ""}"#, "empty"),
        (
            br#"{"messages": [{"role": "user<|im_end|>", "content": "Hello"}]}"#,
            "messages",
        ),
        (b"{\"prompt\": \"caf\xe9\"}", "UTF-8"),
        (
            br#"{"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 2}"#,
            "",
        ),
    ];
    let ran = generate(lines.map(|(line, _)| line).join(&b'\n'));
    let output = ran.lines();
    assert_eq!(
        (ran.status, output.len(), &output[0]["id"]),
        (1, 8, &json!("k"))
    );
    for (number, (line, (_, cause))) in (1..).zip(output.iter().zip(&lines[..7])) {
        let error = line["error"].as_str().unwrap();
        assert!(
            error.starts_with(&format!("line {number}: ")) && error.contains(cause),
            "{error}"
        );
    }
    assert_eq!(output[7]["token_ids"].as_array().unwrap().len(), 2);
}

#[test]
fn nulls_and_the_habits_of_other_tools_change_nothing() {
    let clean = generate(r#"{"id": 1, "prompt": "Hello", "max_tokens": 4}"#);
    let habits = generate(concat!(
        "\u{feff}\r\n",
        r#" {"id": 1, "prompt": "Hello", "max_tokens": 4.0, "temperature": null, "stop": null, "seed": null, "messages": null, "note": "x"}"#,
        "\r\n\r\n"
    ));
    assert_eq!((habits.status, &habits.out), (0, &clean.out));
    assert!(habits.err.contains("\"note\" is unknown"));
}

#[test]
fn wrong_usage_exits_with_2_and_a_failure_with_1() {
    for (arguments, status, words) in [
        (
            &["chat", "Hello", "--temperature", "NaN"][..],
            2,
            "temperature",
        ),
        (&["chat", "Hello", "--kv-budget", "lots"], 2, "64MiB"),
        (&["bench", "--sessions", "0"], 2, "--sessions"),
        (&["chat", ""], 1, "empty"),
        (&["generate", "--input", "no-such-file"], 1, "no-such-file"),
        (&["bench", "--prompt", "3000"], 1, "--max-context"),
        (
            &["bench", "--prompt", "30", "--kv-budget", "16KiB"],
            1,
            "--kv-budget",
        ),
    ] {
        let ran = run(&mut command(TINY, arguments), b"");
        assert!(
            ran.status == status && ran.err.contains(words),
            "{arguments:?}: {} {}",
            ran.status,
            ran.err
        );
    }
}

#[test]
fn bench_reports_each_count_and_the_pages_really_held() {
    let arguments = [
        "bench",
        "--sessions",
        "1,5",
        "--prompt",
        "20",
        "--generate",
        "200",
        "--random-weights",
        "--json",
    ];
    let lines = run(&mut command(TINY, &arguments), b"").lines();
    assert_eq!(
        lines
            .iter()
            .map(|line| &line["sessions"])
            .collect::<Vec<_>>(),
        [1, 5]
    );
    assert!(
        lines
            .iter()
            .all(|line| line["kv_bytes_per_session"] == 14 << 13)
    );
    for key in ["step_ms", "decode_tok_s", "prefill_tok_s", "ttft_ms"] {
        assert!(lines[0][key].as_f64().unwrap() > 0.0, "{key}");
    }
}

#[test]
#[cfg(all(feature = "wgpu", target_os = "linux"))]
fn wgpu_says_what_it_chose_or_that_there_is_no_adapter() {
    let chat = || {
        let mut command = Command::new(env!("CARGO_BIN_EXE_actorlm"));
        command.args([
            "chat",
            "Hi",
            "--max-tokens",
            "1",
            "--model",
            TINY,
            "--device",
            "wgpu",
            "--kv-budget",
            "1MiB",
        ]);
        command
    };
    let ran = run(&mut chat(), b"");
    assert!(
        ran.status == 0
            && ran.err.contains("running on wgpu")
            && ran.err.contains("serial dispatch, because"),
        "{}",
        ran.err
    );
    let ran = run(
        chat()
            .env("VK_ICD_FILENAMES", "none.json")
            .env("VK_DRIVER_FILES", "none.json"),
        b"",
    );
    assert!(
        ran.status == 1 && ran.err.contains("there is no Vulkan adapter"),
        "{}",
        ran.err
    );
}

#[test]
fn smollm2_recalls_each_needle_and_a_random_model_none() {
    let recall = |model: &str| {
        run(
            &mut command(
                model,
                &["recall", "--sessions", "3", "--context", "150", "--json"],
            ),
            b"",
        )
        .lines()
        .remove(0)
    };
    let real = recall(&smollm2());
    let random = recall(TINY);
    assert_eq!(
        [
            &real["sessions"],
            &real["recalled"],
            &real["leaked"],
            &random["recalled"]
        ],
        [3, 3, 0, 0]
    );
}

#[test]
fn recall_sets_policies_side_by_side() {
    let folder = tempfile::tempdir().unwrap();
    let text = folder.path().join("text");
    std::fs::write(
        &text,
        "\u{feff}The keeper counted the ships.\r\nMost carried timber.\r\n",
    )
    .unwrap();
    let arguments = [
        "recall",
        "--sessions",
        "2",
        "--context",
        "70,150",
        "--depths",
        "20,90",
        "--text",
        text.to_str().unwrap(),
        "--json",
    ];
    let ran = run(
        command(&smollm2(), &arguments).args(["--compare", "int8,int4"]),
        b"",
    );
    let [exact, int8, int4] = ran.lines().try_into().expect(&ran.err);
    assert_eq!(
        [&exact["recalled"], &int8["recalled"], &int8["lost"]],
        [4, 4, 0]
    );
    let ratio = |report: &Value, pointer| {
        report.pointer(pointer).unwrap().as_f64().unwrap()
            / exact.pointer(pointer).unwrap().as_f64().unwrap()
    };
    assert!((ratio(&int8, "/perplexity") - 1.0).abs() < 0.05 && ratio(&int4, "/perplexity") != 1.0);
    assert!(ratio(&int4, "/contexts/1/kv_bytes_per_session") < 0.35);

    let ran = run(
        command(TINY, &arguments).args(["--compare", "int8,4+64"]),
        b"",
    );
    assert!(
        ran.status == 1 && ran.out.is_empty() && ran.err.contains("no sliding layers"),
        "{}",
        ran.err
    );
}

#[test]
fn smollm2_remembers_earlier_turns_and_once_cached_needs_no_network() {
    let arguments = ["chat", "--max-tokens", "16"];
    let turns = b"The secret code is 48213.\nWhat is the secret code?\n";
    let first = run(&mut command(&smollm2(), &arguments), turns);
    assert!(
        first
            .out
            .trim_end()
            .lines()
            .last()
            .unwrap()
            .contains("48213"),
        "{}{}",
        first.out,
        first.err
    );

    let hub = TcpListener::bind("127.0.0.1:0").unwrap();
    let endpoint = format!("http://{}", hub.local_addr().unwrap());
    assert_eq!(
        run(
            command(&smollm2(), &arguments).env("HF_ENDPOINT", endpoint),
            turns
        )
        .out,
        first.out
    );
    hub.set_nonblocking(true).unwrap();
    assert!(hub.accept().is_err());
}

#[test]
fn doctor_checks_every_dispatch_mode_and_ends_with_a_block() {
    let ran = run(&mut command(TINY, &["doctor"]), b"");
    assert_eq!(ran.status, 0, "{}", ran.err);
    assert_eq!(ran.out.matches("9 of 9 sessions").count(), 3, "{}", ran.out);
    assert!(ran.out.contains("instructions:") && ran.out.contains("ms a step, over 32"));
    assert!(ran.out.ends_with("healthy\n```\n"), "{}", ran.out);
}

#[test]
fn doctor_still_prints_its_block_when_the_model_does_not_load() {
    let ran = run(&mut command("./absent\n```", &["doctor"]), b"");
    assert_eq!(ran.status, 1);
    assert!(ran.out.contains("instructions:") && !ran.out.contains("healthy"));
    assert_eq!(ran.out.matches("\n```").count(), 2, "{}", ran.out);
}

#[test]
fn chat_commands_edit_and_save_the_conversation() {
    let chat = |flags: &[&str], lines: &str| {
        run(
            command(TINY, &["chat", "--max-tokens", "4"]).args(flags),
            lines.as_bytes(),
        )
    };
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("a talk");
    let file = file.to_str().unwrap();
    let [one, other, both] =
        ["One\n", "Other\n", "One\n/etc is a turn\n"].map(|lines| chat(&[], lines).stdout());
    assert!(both.len() > one.len());
    let edited = chat(
        &[],
        &format!(
            "Other\n /clear\r\nOther\n/undo\n/undo\n/help\nOne\n/save {file}\n/exit\nUnread\n"
        ),
    );
    assert!(
        edited.err.contains("no turn to take back") && edited.err.contains("/save [FILE]"),
        "{}",
        edited.err
    );
    assert_eq!(edited.stdout(), format!("{other}{other}{one}"));
    assert_eq!(
        one + &chat(&["--load", file], "/etc is a turn\n").stdout(),
        both
    );
    chat(&[], "/save\n").fails(1, &["name a file"]);

    let on_another_model = |flags: &[&str]| {
        run(
            command(
                "tests/fixtures/tiny-f16",
                &["chat", "Hi", "--max-tokens", "1", "--load", file],
            )
            .args(flags),
            b"",
        )
    };
    on_another_model(&[]).fails(1, &["model"]);
    assert_eq!(on_another_model(&["--migrate"]).status, 0);
}

#[test]
fn chat_outlives_its_context_on_request() {
    let lines = "The keeper counted the ships.\n".repeat(30);
    let chat = |policy| {
        run(
            &mut command(
                TINY,
                &[
                    "chat",
                    "--max-tokens",
                    "2",
                    "--max-context",
                    "256",
                    "--overflow",
                    policy,
                ],
            ),
            lines.as_bytes(),
        )
    };
    chat("error").fails(1, &["256"]);
    assert_eq!(chat("truncate").status, 0);
}
