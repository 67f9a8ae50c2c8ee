"""Real servers on the default model, for other people's clients to talk to."""

import json
import os
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
PROGRAM = os.environ.get("ACTORLM_TEST_PROGRAM", str(ROOT / "target/debug/actorlm"))
MODEL = os.environ.get("ACTORLM_TEST_MODEL", "HuggingFaceTB/SmolLM2-135M-Instruct")
TOOL_MODEL = "ibm-granite/granite-4.0-350m"


class Server:
    def __init__(self, *flags, model=MODEL):
        addresses = ["--http", "127.0.0.1:0", "--grpc", "127.0.0.1:0", "--log-format", "json"]
        command = [
            PROGRAM,
            "serve",
            "--model",
            model,
            "--device",
            "cpu",
            "--kv-budget",
            "1GiB",
            *addresses,
            *flags,
        ]
        self.process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True)
        ready = next(json.loads(line) for line in self.process.stderr if '"serving"' in line)
        self.url, self.grpc = f"http://{ready['http']}", ready["grpc"]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.communicate()


@pytest.fixture(scope="session")
def server():
    with Server() as server:
        yield server


@pytest.fixture(scope="module")
def tool_server():
    """A server whose model is trained to call tools."""
    with Server(model=TOOL_MODEL) as server:
        yield server
