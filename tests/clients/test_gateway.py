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
import pytest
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


def healthy_replicas(url):
    workers = json.load(urllib.request.urlopen(f"{url}/workers"))["workers"]
    return sum(worker["is_healthy"] for worker in workers)


@contextlib.contextmanager
def gateway(replicas):
    port = free_port()
    settings = {"PYTHON": sys.executable, "GATEWAY_PORT": port, "GATEWAY_METRICS_PORT": free_port()}
    command = [ROOT / "deploy/gateway.sh", *(replica.url for replica in replicas)]
    process, url = subprocess.Popen(command, env=os.environ | settings), f"http://127.0.0.1:{port}"
    try:
        retry(lambda: healthy_replicas(url) == len(replicas))
        yield url
    finally:
        process.kill()
        process.wait()


def keyed_client(url, key):
    return openai.OpenAI(
        base_url=f"{url}/v1", api_key="unused", default_headers={"x-smg-routing-key": key}
    )


def converse(url, key, on_chunk=lambda turn: None):
    client = keyed_client(url, key)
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


def respond(url, key, input, previous=None):
    return keyed_client(url, key).responses.create(
        model=MODEL,
        input=input,
        previous_response_id=previous.id if previous else openai.omit,
        temperature=0,
        max_output_tokens=4,
    )


def test_a_chain_of_responses_keeps_to_its_replica_and_reuses_its_kv():
    def chain(key):
        previous = respond(url, key, TURNS[0].format(KEYS.index(key)))
        for question in TURNS[1:]:
            response = respond(url, key, question, previous)
            # The last token of a reply has no KV yet.
            reused = response.usage.input_tokens_details.cached_tokens
            assert reused >= previous.usage.total_tokens - 1
            previous = response

    with Server() as first, Server() as second, gateway([first, second]) as url:
        list(ThreadPoolExecutor(len(KEYS)).map(chain, KEYS))
        assert not labels(first) & labels(second)
        assert labels(first) | labels(second) == {f"http:{key}" for key in KEYS}


def test_a_chain_dies_with_its_replica_and_the_whole_history_starts_another():
    key = KEYS[0]
    opening, question = ({"role": "user", "content": text.format(0)} for text in TURNS[:2])
    with Server() as first, Server() as second, gateway([first, second]) as url:
        previous = respond(url, key, [opening])
        undisturbed = respond(url, key, [question], previous)
        [holder] = [replica for replica in (first, second) if labels(replica)]
        holder.process.kill()
        # Until its health checks have failed, the gateway answers 500.
        retry(lambda: healthy_replicas(url) == 1)

        with pytest.raises(openai.NotFoundError, match=previous.id):
            respond(url, key, [question], previous)
        resent = respond(url, key, [opening, *previous.output, question])
        assert resent.output_text == undisturbed.output_text
        assert resent.usage.input_tokens == undisturbed.usage.input_tokens
        following = respond(url, key, TURNS[2], resent)
        assert following.usage.input_tokens_details.cached_tokens >= resent.usage.input_tokens
