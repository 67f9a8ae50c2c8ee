//! The harness, as a script runs it.

use std::process::Command;

#[test]
fn a_short_soak_under_a_tight_budget_finds_no_violation() {
    soak("cpu");
}

#[test]
#[cfg_attr(not(feature = "wgpu"), ignore = "needs the wgpu feature")]
fn so_does_one_on_wgpu() {
    soak("wgpu");
}

fn soak(device: &str) {
    let (llama, gemma) = (
        "../tests/fixtures/tiny-bf16",
        "../tests/fixtures/tiny-gemma4-moe",
    );
    let small = ["--kv-window", "4+20", "--kv-dtype", "int8"];
    for (dispatch, model, policy) in [
        ("batched", llama, &[][..]),
        ("serial", llama, &[]),
        ("streams", llama, &[]),
        ("batched", gemma, &small),
    ] {
        let mut command = Command::new(env!("CARGO_BIN_EXE_actorlm-soak"));
        command.args(["--model", model, "--device", device, "--dispatch", dispatch]);
        let output = command
            .args(policy)
            .args([
                "--duration",
                "2s",
                "--sessions",
                "16",
                "--kv-budget",
                "1MiB",
                "--json",
            ])
            .output()
            .unwrap();
        assert!(
            output.status.success(),
            "{}",
            String::from_utf8_lossy(&output.stderr)
        );
        let summary: serde_json::Value = serde_json::from_slice(&output.stdout).unwrap();
        assert_eq!(summary["violations"], 0);
        assert!(
            ["operations", "faults", "compared"]
                .iter()
                .all(|key| summary[key].as_u64() > Some(0)),
            "{summary}"
        );
    }
}
