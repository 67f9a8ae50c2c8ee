//! The harness, as a script runs it.

use std::process::Command;

use serde_json::Value;

const LLAMA: &str = "--model ../tests/fixtures/tiny-bf16";
const HYBRID: &str = "--model ../tests/fixtures/qwen35-moe";
const GPT_OSS: &str = "--model ../tests/fixtures/gpt-oss-mxfp4";
const GEMMA: &str = "--model ../tests/fixtures/tiny-gemma4-moe --kv-window 4+20 --kv-dtype int8";

/// The exit status and the summary.
fn soak(arguments: &str) -> (i32, Value) {
    let output = Command::new(env!("CARGO_BIN_EXE_actorlm-soak"))
        .arg("--json")
        .args(arguments.split(' '))
        .output()
        .unwrap();
    eprintln!("{arguments}\n{}", String::from_utf8_lossy(&output.stderr));
    (
        output.status.code().unwrap(),
        serde_json::from_slice(&output.stdout).unwrap(),
    )
}

fn passes(arguments: &str) -> Value {
    let (status, summary) = soak(arguments);
    assert_eq!((status, &summary["violations"]), (0, &0.into()));
    assert!(
        summary["compared"].as_u64() > Some(0) && summary["compared"] == summary["generations"],
        "{summary}"
    );
    summary
}

fn chaos(device: &str, sessions: usize) {
    for model in [
        format!("{HYBRID} --speculate mtp --draft-tokens 3"),
        format!("{GPT_OSS} --speculate ngram"),
        format!("{LLAMA} --speculate ../tests/fixtures/dflash-llama --draft-tokens 7"),
        format!(
            "{GEMMA} --weights int4 --speculate ../tests/fixtures/assistant-gemma4 --draft-tokens 3"
        ),
        format!("{LLAMA} --weights fp8 --speculate ../tests/fixtures/tiny-f16"),
    ] {
        let summary = passes(&format!(
            "{model} --device {device} --duration 8s --sessions {sessions} --seed 5"
        ));
        assert!(summary["faults"].as_u64() > Some(0), "{summary}");
    }
}

#[test]
fn chaos_on_the_cpu_finds_no_violation() {
    chaos("cpu", 32);
}

#[test]
#[cfg_attr(not(feature = "wgpu"), ignore = "needs the wgpu feature")]
fn nor_does_chaos_on_wgpu() {
    chaos("wgpu", 8);
}

#[test]
fn nor_does_chaos_against_a_server_that_is_killed() {
    let summary = passes(&format!(
        "{LLAMA} --device cpu --duration 12s --sessions 16 --serve"
    ));
    assert!(
        summary["faults_by_kind"]["restart"].as_u64() > Some(0),
        "{summary}"
    );
}

#[test]
fn nor_does_chaos_with_a_recurrent_state() {
    for flags in ["--sessions 32 --speculate ngram", "--sessions 16 --serve"] {
        let summary = passes(&format!("{HYBRID} --device cpu --duration 8s {flags}"));
        assert!(summary["faults"].as_u64() > Some(0), "{summary}");
    }
}

#[test]
fn sessions_that_begin_with_pictures_stay_exact() {
    for flags in [
        "vision-gemma4 --duration 8s",
        "vision-idefics3 --duration 12s --serve",
    ] {
        let summary = passes(&format!(
            "--device cpu --sessions 8 --model ../tests/fixtures/{flags}"
        ));
        assert!(summary["with_images"].as_u64() > Some(0), "{summary}");
    }
}

#[test]
fn tenants_are_charged_what_their_replies_gave_also_across_restarts() {
    let tenants = format!("{LLAMA} --device cpu --tenants 3 --sessions 12");
    let usage = &passes(&format!("{tenants} --duration 6s"))["usage"];
    assert!(usage["reported"]["cached"].as_u64() > Some(0), "{usage}");
    passes(&format!("{tenants} --duration 12s --serve"));

    let usage = &passes(&format!("{tenants} --scenario capacity --serve"))["usage"];
    assert_eq!(
        (&usage["reported"], &usage["unacknowledged_replies"]),
        (&usage["acknowledged"], &0.into())
    );
}

#[test]
fn hostile_clients_harm_nobody_and_their_memory_is_checked() {
    let hostile = format!("{LLAMA} --device cpu --scenario hostile --sessions 4 --max-wait 2m");
    let summary = passes(&format!("{hostile} --duration 15s"));
    assert!(
        summary["hostile"]["requests"].as_u64() > Some(0)
            && summary["hostile"]["response_chains"].as_u64() > Some(0)
            && summary["faults"].as_u64() > Some(0),
        "{summary}"
    );
    let (status, summary) = soak(&format!("{hostile} --duration 2m --max-memory-gain 1MiB"));
    assert_eq!(
        (status, &summary["details"][0]["check"]),
        (1, &"memory".into())
    );
}

#[test]
fn the_other_scenarios_pass_and_report() {
    let with = |scenario: &str| {
        passes(&format!(
            "{LLAMA} --device cpu --duration 2s --scenario {scenario}"
        ))
    };
    assert_eq!(with("identical")["compared"], 1600);
    assert_eq!(with("churn")["stats"]["sessions"], 0);
    assert!(with("recall --sessions 4")["asked"].as_u64() >= Some(4));

    let folder = tempfile::tempdir().unwrap();
    let report = folder.path().join("report.html");
    let summary = with(&format!(
        "capacity --sessions 6 --report {}",
        report.display()
    ));
    assert_eq!(
        Vec::from_iter(
            summary["levels"]
                .as_array()
                .unwrap()
                .iter()
                .map(|level| &level["sessions"])
        ),
        [1, 2, 4, 6]
    );
    assert!(
        std::fs::read_to_string(report)
            .unwrap()
            .contains("No violations")
    );
}

#[test]
fn each_planted_bug_is_caught_by_its_check() {
    for (bug, check) in [
        ("flipped-kv-bit", "bits"),
        ("swapped-pages", "bits"),
        ("leaked-page", "books"),
        ("lost-token", "history"),
        ("starved-session --max-wait 3s", "wait"),
        ("stale-state", "bits"),
    ] {
        let model = if bug == "stale-state" { HYBRID } else { LLAMA };
        let (status, summary) = soak(&format!(
            "{model} --device cpu --duration 60s --sessions 8 --seed 9 --plant {bug}"
        ));
        let details = summary["details"].as_array().unwrap();
        assert!(
            status == 1
                && details
                    .iter()
                    .any(|violation| violation["check"] == check && violation["seed"] == 9),
            "{bug}: {summary}"
        );
    }
}

#[test]
fn a_replay_finds_the_violation_again_while_its_bug_is_there() {
    let (_, summary) = soak(&format!(
        "{LLAMA} --device cpu --duration 60s --sessions 8 --plant lost-token"
    ));
    let mut details = summary["details"].as_array().unwrap().iter();
    let violation = details
        .find(|violation| violation["check"] == "history")
        .unwrap();
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, violation.to_string()).unwrap();
    let replay = format!("{LLAMA} --device cpu --replay {}", file.path().display());

    let (status, with_bug) = soak(&format!("{replay} --plant lost-token"));
    assert_eq!(
        (status, &with_bug["details"][0]["check"]),
        (1, &"history".into())
    );
    // Where the bug first showed is a matter of timing, so the operations may hold no generation to compare.
    let (status, without_bug) = soak(&replay);
    assert_eq!((status, &without_bug["violations"]), (0, &0.into()));
    assert_eq!(without_bug["compared"], without_bug["generations"]);
    assert_eq!(
        without_bug["operations"],
        violation["operations"].as_array().unwrap().len()
    );
}

#[test]
fn the_flags_and_summary_keys_of_release_0_1_0_remain() {
    let help = Command::new(env!("CARGO_BIN_EXE_actorlm-soak"))
        .arg("--help")
        .output()
        .unwrap();
    let help = String::from_utf8(help.stdout).unwrap();
    let flags = "scenario duration sessions seed max-wait json report replay plant serve grpc api-key admin-key server-pid model";
    for flag in flags.split(' ') {
        assert!(
            help.split_whitespace()
                .any(|word| word == format!("--{flag}")),
            "{flag}"
        );
    }
    let summary = passes(&format!("{LLAMA} --device cpu --duration 1s --sessions 2"));
    let keys = "operations faults compared violations generations tokens scenario seed sessions seconds model target \
        faults_by_kind first_token_ms between_tokens_ms growth stats details";
    for key in keys.split_whitespace() {
        assert!(summary.get(key).is_some(), "{key}");
    }
}
