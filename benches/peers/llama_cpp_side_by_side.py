"""Measure llama.cpp and actorlm in turns, on the same weights, load and threads.

LLAMA_CPP is a source tree, built for this CPU with the targets llama-batched-bench and
llama-quantize. Its converter needs torch and transformers. Prints a line of JSON for each
number of sessions, with the median of each figure in tokens a second.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
from pathlib import Path

PROMPT, GENERATE = "512", "64"
KINDS = {"auto": "BF16", "int8": "Q8_0", "int4": "Q4_1"}


def lines_of(*command: str | Path) -> list[dict[str, float]]:
    """Run a command, and read the lines of JSON that it prints."""
    done = subprocess.run(command, check=True, capture_output=True, text=True)
    return [json.loads(line) for line in done.stdout.splitlines() if line.startswith("{")]


def gguf(llama_cpp: Path, model: Path, kind: str, folder: Path) -> Path:
    """Convert the model, unless that has been done."""
    whole, wanted = (folder / f"{model.name}-{name}.gguf" for name in ("BF16", kind))
    if not whole.exists():
        converter = llama_cpp / "convert_hf_to_gguf.py"
        lines_of(sys.executable, converter, model, "--outtype", "bf16", "--outfile", whole)
    if not wanted.exists():
        lines_of(llama_cpp / "build/bin/llama-quantize", whole, wanted, kind)
    return wanted


def main() -> None:
    """Run both programs a few times for each number of sessions."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama_cpp", type=Path, metavar="LLAMA_CPP")
    parser.add_argument("model", type=Path, help="a model's folder, or a GGUF file for both")
    parser.add_argument("--weights", choices=KINDS, default="auto")
    parser.add_argument("--sessions", default="1,8,32")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--threads", default=str(os.cpu_count()))
    parser.add_argument("--actorlm", type=Path, default=Path("target/release/actorlm"))
    parser.add_argument("--scratch", type=Path, default=Path("target"), help="for the GGUF files")
    flags = parser.parse_args()
    file = flags.model
    if file.is_dir():
        file = gguf(flags.llama_cpp, flags.model, KINDS[flags.weights], flags.scratch)
    for sessions in flags.sessions.split(","):
        context = str(640 * int(sessions))
        peer = [
            flags.llama_cpp / "build/bin/llama-batched-bench",
            "-m",
            file,
            "-t",
            flags.threads,
            "-c",
            context,
        ]
        peer += ["-npp", PROMPT, "-ntg", GENERATE, "-npl", sessions, "--output-format", "jsonl"]
        own = [
            flags.actorlm,
            "bench",
            "--device",
            "cpu",
            "--model",
            flags.model,
            "--threads",
            flags.threads,
            "--json",
        ]
        own += [
            "--prompt",
            PROMPT,
            "--generate",
            GENERATE,
            "--sessions",
            sessions,
            "--weights",
            flags.weights,
        ]
        runs = [lines_of(*peer)[0] | lines_of(*own)[0] for _ in range(flags.runs)]
        keys = {
            "decode": "decode_tok_s",
            "llama_cpp_decode": "speed_tg",
            "prefill": "prefill_tok_s",
            "llama_cpp_prefill": "speed_pp",
        }
        medians = {
            name: round(statistics.median(run[key] for run in runs), 1)
            for name, key in keys.items()
        }
        print(json.dumps({"sessions": int(sessions)} | medians), flush=True)


if __name__ == "__main__":
    main()
