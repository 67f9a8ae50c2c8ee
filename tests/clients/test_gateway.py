"""Two replicas behind SGLang's model gateway, as deploy/gateway.sh sets it up."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import threading
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import openai
from conftest import MODEL, PROGRAM, ROOT, Server

KEYS = [f"agent-{index}" for index in range(12)]
TURNS = ["Tell me about the number {}.", "Why?", "Say more."]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return str(listener.getsockname()[1])


def retry(work):
    """Do `work` again until it gives something."""
    deadline = time.monotonic() + 120
    while True:
        try:
            if result := work():
                return result
        except Exception:
            if time.monotonic() > deadline:
                raise
        assert time.monotonic() < deadline
        time.sleep(0.1)


@contextlib.contextmanager
def gateway(replicas):
    port = free_port()
    settings = {"PYTHON": sys.executable, "GATEWAY_PORT": port, "GATEWAY_METRICS_PORT": free_port()}
    command = [ROOT / "deploy/gateway.sh", *(replica.url for replica in replicas)]
    process, url = subprocess.Popen(command, env=os.environ | settings), f"http://127.0.0.1:{port}"
    try:
        retry(
            lambda: (
                sum(
                    worker["is_healthy"]
                    for worker in json.load(urllib.request.urlopen(f"{url}/workers"))["workers"]
                )
                == len(replicas)
            )
        )
        yield url
    finally:
        process.kill()
        process.wait()


def converse(url, key, on_chunk=lambda turn: None):
    client = openai.OpenAI(
        base_url=f"{url}/v1", api_key="unused", default_headers={"x-smg-routing-key": key}
    )
    messages = []

    def reply(turn):
        text, finish_reason = "", None
        for chunk in client.chat.completions.create(
            model=MODEL, messages=messages, seed=KEYS.index(key), max_tokens=12, stream=True
        ):
            on_chunk(turn)
            text, finish_reason = (
                text + (chunk.choices[0].delta.content or ""),
                chunk.choices[0].finish_reason,
            )
        return finish_reason and {"role": "assistant", "content": text}

    for turn, question in enumerate(TURNS):
        messages.append({"role": "user", "content": question.format(KEYS.index(key))})
        messages.append(retry(lambda turn=turn: reply(turn)))
    return messages


def labels(replica):
    listed = subprocess.check_output([PROGRAM, "admin", "list", "--json", "--grpc", replica.grpc])
    return {session["label"] for session in json.loads(listed) if session["label"]}


def test_conversations_outlive_a_killed_replica(server):
    threads = ThreadPoolExecutor(len(KEYS))
    undisturbed = list(threads.map(lambda key: converse(server.url, key), KEYS))
    with Server() as first, Server() as second, gateway([first, second]) as url:
        once, held = threading.Lock(), []

        def kill_in_the_second_turn(turn):
            if turn == 1 and once.acquire(blocking=False):
                held.extend([labels(first), labels(second)])
                (first if len(held[0]) >= len(held[1]) else second).process.kill()

        disturbed = list(threads.map(lambda key: converse(url, key, kill_in_the_second_turn), KEYS))
        [survivor] = [replica for replica in (first, second) if replica.process.poll() is None]
        assert disturbed == undisturbed
        assert any(held) and not held[0] & held[1]
        assert labels(survivor) == {f"http:{key}" for key in KEYS}
