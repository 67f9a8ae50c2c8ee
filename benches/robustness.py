"""Measures what costly clients and large state folders cost a server, on Linux.

    python benches/robustness.py target/release/actorlm [MEASUREMENT ...] [--model FOLDER]

Each measurement prints lines of JSON. The model gets a context of 131,072 tokens.
"""

import argparse
import http.client
import json
import os
import random
import resource
import shutil
import socket
import sqlite3
import statistics
import struct
import subprocess
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

FIXTURES = Path(__file__).parent.parent / "tests/fixtures"
MODEL_THREADS = ("actorlm-step", "actorlm-compute")
SENTENCE = "the river runs past a quiet town where people mend their boats in winter"


@dataclass
class Setup:
    program: str
    model: Path
    state: Path

    def command(self, *words: str) -> list[str]:
        return [self.program, *words, "--device=cpu", f"--model={self.model}"]


@dataclass
class Server:
    pid: int
    http_port: int
    grpc_port: int

    def request(self, body: bytes | None, timeout: float = 120) -> int:
        """Posts a chat, or with no body checks the health. The status is 0 if no answer came."""
        with closing(http.client.HTTPConnection("127.0.0.1", self.http_port, timeout)) as client:
            try:
                if body is None:
                    client.request("GET", "/health")
                else:
                    client.request("POST", "/v1/chat/completions", body)
                response = client.getresponse()
                response.read()
            except OSError:
                return 0
            return response.status

    def peak_mib(self) -> int:
        return figure_of(self.pid, "status", "VmHWM") >> 10


def figure_of(pid: int, file: str, key: str) -> int:
    lines = Path(f"/proc/{pid}/{file}").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(f"{key}:"))


def cpu_seconds_outside_model(pid: int) -> float:
    threads = Path(f"/proc/{pid}/task").iterdir()
    others = [
        thread for thread in threads if not (thread / "comm").read_text().startswith(MODEL_THREADS)
    ]
    return sum(int((thread / "schedstat").read_text().split()[0]) for thread in others) / 1e9


def cpu_seconds(pid: int) -> float:
    user, system = Path(f"/proc/{pid}/stat").read_text().split()[13:15]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


@contextmanager
def serving(setup: Setup, *flags: str, descriptors: int | None = None) -> Iterator[Server]:
    command = setup.command(
        "serve", "--http=127.0.0.1:0", "--grpc=127.0.0.1:0", "--log-format=json", *flags
    )
    if descriptors:
        command = ["prlimit", f"--nofile={descriptors}", *command]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        assert process.stderr
        entry = next(
            entry for entry in map(json.loads, process.stderr) if entry["message"] == "serving"
        )
        threading.Thread(target=process.stderr.read, daemon=True).start()
        try:
            yield Server(
                process.pid, *(int(entry[port].split(":")[1]) for port in ["http", "grpc"])
            )
        finally:
            process.kill()


def chat(content: str = "Hello.", **fields: object) -> bytes:
    body = {"messages": [{"role": "user", "content": content}], "max_tokens": 1, **fields}
    return json.dumps(body, separators=(",", ":")).encode()


def prose(size: int) -> str:
    return " ".join(random.choices(SENTENCE.split(), k=size // 3))[:size]


def report(**figures: object) -> None:
    print(json.dumps(figures), flush=True)


def keys(setup: Setup) -> None:
    """20,000 distinct cache keys and then none, before and after a restart."""
    for count in [20_000, 100]:
        with serving(setup, f"--state-dir={setup.state}") as server, ThreadPoolExecutor(16) as pool:
            bodies = [chat(prompt_cache_key=f"{count}-{index}") for index in range(count)]
            keyless_first = server.request(chat())
            statuses = Counter(pool.map(server.request, bodies))
            report(keys=count, statuses=statuses, keyless=[keyless_first, server.request(chat())])


def bodies(setup: Setup) -> None:
    """Peak memory with 16 bodies of 8 MB at once."""

    def tools(zeros: int) -> list[object]:
        parameters = {"enum": [0] * zeros}
        return [
            {"type": "function", "function": {"name": f"f{i}", "parameters": parameters}}
            for i in range(128)
        ]

    kinds = {
        "unknown field": chat(unknown=[0] * 4_000_000),
        "template arguments": chat(chat_template_kwargs={"a": [0] * 4_000_000}),
        "tools": chat(tools=tools(31_000)),
        "text": chat(prose(8_000_000)),
        "most values": chat(
            chat_template_kwargs={"a": ["9" * 12] * 260_000}, unknown="9" * 4_000_000
        ),
    }
    for kind, body in kinds.items():
        with serving(setup) as server, ThreadPoolExecutor(16) as pool:
            statuses = Counter(pool.map(server.request, [body] * 16))
            report(bodies=kind, statuses=statuses, peak_mib=server.peak_mib())


def neighbours(setup: Setup) -> None:
    """A 5 KB chat alone, and beside two clients that send a costly request again and again."""

    def with_regex(length: int) -> bytes:
        return chat(response_format={"type": "regex", "regex": "a?" * length + "a" * length})

    def repeat(server: Server, body: bytes, stop: threading.Event) -> None:
        while not stop.is_set():
            server.request(body)

    def median_seconds(server: Server) -> float:
        times: list[float] = []
        while len(times) < 15 and sum(times) < 20:
            body = chat(prose(5000), max_tokens=8, ignore_eos=True)
            started = time.perf_counter()
            assert server.request(body) == 200
            times.append(time.perf_counter() - started)
        return statistics.median(times)

    kinds = {
        "slow regexes": with_regex(15_000),
        "regexes within the limit": with_regex(1000),
        "3.8 MB prompts": chat(prose(3_800_000)),
    }
    for kind, body in kinds.items():
        with serving(setup) as server:
            alone = median_seconds(server)
            stop = threading.Event()
            for _ in range(2):
                threading.Thread(target=repeat, args=(server, body, stop), daemon=True).start()
            time.sleep(0.3)
            beside = median_seconds(server)
            stop.set()
            report(
                beside=kind,
                alone_ms=round(alone * 1e3),
                beside_ms=round(beside * 1e3),
                ratio=round(beside / alone, 2),
            )


def sockets(setup: Setup) -> None:
    """The health check beside 1,050 silent sockets, with 1,024 descriptors."""
    hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    for port in ["http", "grpc"]:
        with serving(setup, descriptors=1024) as server:
            address = ("127.0.0.1", server.http_port if port == "http" else server.grpc_port)
            silent = []
            with suppress(TimeoutError):
                for _ in range(1050):
                    silent.append(socket.create_connection(address, timeout=3))
            started = time.perf_counter()
            status = server.request(None, timeout=5)
            report(
                silent=len(silent),
                port=port,
                health=status,
                ms=round((time.perf_counter() - started) * 1e3),
            )


def turns(setup: Setup) -> None:
    """The mean cost of turns 6 to 15 of a stored conversation, and of turns 951 to 1,050."""
    command = setup.command("chat", f"--state-dir={setup.state}", "--regex=[a-z]{8}")
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
    ) as process:
        assert process.stdin and process.stdout
        written = {}
        seconds = {}
        for turn in range(1, 1051):
            process.stdin.write(f"{prose(80)}\n".encode())
            process.stdin.flush()
            assert process.stdout.readline()
            if turn in [5, 15, 950, 1050]:
                time.sleep(0.1)
                written[turn] = figure_of(process.pid, "io", "wchar")
                seconds[turn] = cpu_seconds_outside_model(process.pid)
    for first, last in [(5, 15), (950, 1050)]:
        report(
            turn=(first + last) // 2,
            bytes_written=(written[last] - written[first]) // (last - first),
            cpu_ms=round((seconds[last] - seconds[first]) / (last - first) * 1e3, 3),
        )


def start(setup: Setup) -> None:
    """Two starts on 100,000 sessions of 1,000 tokens. The first finds them in version 1 of the format."""
    setup = Setup(setup.program, FIXTURES / "tiny-bf16", setup.state)
    shutil.copytree(FIXTURES / "version-1-state", setup.state)
    with closing(sqlite3.connect(setup.state / "sessions.sqlite")) as database, database:
        policy, conversation = database.execute(
            "SELECT policy, conversation FROM sessions"
        ).fetchone()
        conversation = conversation.replace("Hello there.", prose(4000))
        tokens = struct.pack("<1000I", *random.choices(range(333), k=1000))
        rows = (
            (f"{random.getrandbits(128):032x}", policy, conversation, tokens) for _ in range(99_999)
        )
        database.executemany("INSERT INTO sessions VALUES (?, ?, ?, ?)", rows)
    for which in ["first", "second"]:
        with serving(setup, f"--state-dir={setup.state}", "--max-sessions=200000") as server:
            assert server.request(chat()) == 200
            report(start=which, cpu_seconds=cpu_seconds(server.pid), peak_mib=server.peak_mib())


MEASUREMENTS: dict[str, Callable[[Setup], None]] = {
    measure.__name__: measure for measure in [keys, bodies, neighbours, sockets, turns, start]
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program")
    parser.add_argument(
        "measurements", nargs="*", help=f"any of {', '.join(MEASUREMENTS)}; by default all"
    )
    parser.add_argument("--model", type=Path, default=FIXTURES / "tiny-bf16")
    flags = parser.parse_args()
    random.seed(1)
    for name in flags.measurements or MEASUREMENTS:
        with tempfile.TemporaryDirectory() as folder:
            model = shutil.copytree(flags.model, Path(folder, "model"))
            config = json.loads((model / "config.json").read_text())
            (model / "config.json").write_text(
                json.dumps(config | {"max_position_embeddings": 131_072})
            )
            MEASUREMENTS[name](Setup(flags.program, model, Path(folder, "state")))


if __name__ == "__main__":
    main()
