"""Runs `actorlm generate`, reads files of prompts, and finds where a reply starts to loop."""

import json
import shlex
import subprocess
import sys
import threading
from argparse import Namespace
from collections.abc import Generator, Iterable
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

Line = dict[str, Any]

# A reply loops once LOOP_REPEATS of LOOP_SPAN tokens in a row each end an n-gram that it has had.
LOOP_NGRAM = 8
LOOP_SPAN = 64
LOOP_REPEATS = 40


def read_prompts(path: Path) -> list[Line]:
    """The lines of a file of prompts, each of which has `messages`."""
    try:
        content = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        sys.exit(f"error: {path} must be saved as UTF-8")
    lines = []
    for number, text in enumerate(content.split("\n"), 1):
        if not text.strip():
            continue
        try:
            line = json.loads(text)
        except ValueError:
            line = None
        if not isinstance(line, dict) or not isinstance(line.get("messages"), list):
            sys.exit(f"error: line {number} of {path} must be a JSON object with `messages`")
        lines.append(line)
    if not lines:
        sys.exit(f"error: {path} has no prompts")
    return lines


def feed(requests: Iterable[Line], pipe: IO[str]) -> None:
    """Write requests until they end or the process does."""
    with suppress(BrokenPipeError), pipe:
        for request in requests:
            print(json.dumps(request), file=pipe, flush=True)


def generate(flags: Namespace, requests: Iterable[Line]) -> Generator[Line, None, None]:
    """The output for each request that did not fail. Closing the generator ends the process.

    Another thread draws the requests as there is room for them, so they may be endless.
    """
    program, *extra = shlex.split(flags.actorlm)
    command = [program, "generate", "--input", "-", "--model", flags.model]
    command += ["--sessions", str(flags.sessions), *extra]
    try:
        process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, encoding="utf-8"
        )
    except FileNotFoundError:
        sys.exit(f"error: {program} was not found; give its path with --actorlm")
    assert process.stdout
    threading.Thread(target=feed, args=(requests, process.stdin), daemon=True).start()
    failures = 0
    try:
        for text in process.stdout:
            if not text.endswith("\n"):
                break
            output = json.loads(text)
            if "error" not in output:
                yield output
                continue
            failures += 1
            if failures <= 5:
                print(f"warning: {output['error']}", file=sys.stderr)
            if failures == 1000:
                sys.exit("error: 1,000 prompts failed; see the warnings above")
        if process.wait() and not failures:
            sys.exit(f"error: {program} ended with status {process.returncode}")
    finally:
        process.kill()
        process.wait()


def loop_start(tokens: list[int]) -> int | None:
    """About where a reply starts to repeat itself. Loops are easy to draft, and would flatter."""
    seen = set()
    repeats: list[int] = []
    for start in range(len(tokens) - LOOP_NGRAM + 1):
        ngram = tuple(tokens[start : start + LOOP_NGRAM])
        if ngram in seen:
            repeats.append(start)
            if len(repeats) >= LOOP_REPEATS and start - repeats[-LOOP_REPEATS] < LOOP_SPAN:
                return repeats[-LOOP_REPEATS] + LOOP_NGRAM
        seen.add(ngram)
    return None
