"""The training script's `data` step, which runs without PyTorch."""

import json
import subprocess
import sys

import numpy
from conftest import PROGRAM, ROOT

PROMPT = json.dumps({"messages": [{"role": "user", "content": "Où est-il?"}]})


def write_replies(prompts, out, flags=""):
    command = [sys.executable, "-B", "-m", "tools.train_dflash", "data", "--seconds", "1"]
    command += ["--model", "tests/fixtures/tiny-bf16", "--sessions", "2", "--max-tokens", "8"]
    command += ["--actorlm", f"{PROGRAM} --device cpu --kv-budget 8MiB {flags}"]
    command += ["--prompts", prompts, "--out", out]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)


def test_prompts_from_windows_are_read_or_refused_by_cause(tmp_path):
    prompts, out = tmp_path / "prompts.jsonl", tmp_path / "replies.npz"
    prompts.write_text(f"{PROMPT}\r\n\r\n", encoding="utf-8-sig")
    assert write_replies(prompts, out).returncode == 0
    replies = numpy.load(out)
    assert replies["lengths"].sum() == len(replies["tokens"]) > 0

    prompts.write_text(PROMPT, encoding="utf-16")
    assert "must be saved as UTF-8" in write_replies(prompts, out).stderr


def test_a_run_that_fails_loses_no_file(tmp_path):
    prompts, out = tmp_path / "prompts.jsonl", tmp_path / "replies.npz"
    prompts.write_text(PROMPT)
    numpy.savez(out, tokens=[1, 2, 3])
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    assert "--no-such-flag" in write_replies(prompts, out, "--no-such-flag").stderr
    assert "would be lost" in write_replies(prompts, prompts).stderr
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before
