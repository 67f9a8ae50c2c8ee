"""grpcio, with clients made from the .proto files."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from conftest import ROOT
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

sys.path.append(str(ROOT / "proto"))
kakeya, kakeya_services = grpc.protos_and_services("kakeya/v1/runtime.proto")
text, text_services = grpc.protos_and_services("actorlm/v1/sessions.proto")


@pytest.fixture
def channel(server):
    with grpc.insecure_channel(server.grpc) as channel:
        yield channel


def test_a_session_of_token_ids(channel):
    runtime, sessions = (
        kakeya_services.RuntimeServiceStub(channel),
        text_services.SessionServiceStub(channel),
    )
    prompt, tail = (
        sessions.Tokenize(text.TokenizeRequest(text=words)).token_ids
        for words in ("A B C D E F G H I J", " K L M")
    )
    session = runtime.CreateSession(
        kakeya.CreateSessionRequest(client_label="py", eos_token_ids=tail[2:])
    ).session_id
    assert runtime.AppendTokens(
        kakeya.AppendTokensRequest(session_id=session, token_ids=prompt)
    ).history_length == len(prompt)
    *tokens, last = runtime.Generate(kakeya.GenerateRequest(session_id=session, max_tokens=9))
    assert [token.token_id for token in tokens] == list(tail)
    assert (last.done.stop_reason, last.done.generated_token_count) == (2, 3)
    assert (
        runtime.GetSessionInfo(kakeya.GetSessionInfoRequest(session_id=session)).kv_live_bytes > 0
    )
    assert (
        runtime.CloseSession(kakeya.CloseSessionRequest(session_id=session)).final_history_length
        == len(prompt) + 3
    )
    with pytest.raises(grpc.RpcError) as refused:
        runtime.GetSessionInfo(kakeya.GetSessionInfoRequest(session_id=session))
    assert refused.value.code() == grpc.StatusCode.NOT_FOUND


def test_four_clients_each_recall_their_own_needle(channel):
    sessions, codes = (
        text_services.SessionServiceStub(channel),
        ["48213", "90577", "31642", "75908"],
    )
    filler = "The river runs past the old mill. The hills are green in spring.\n" * 8

    def ask(code):
        session = sessions.Create(text.CreateRequest()).session_id
        story = f"{filler}The secret code is {code}.\n{filler}\nQuestion: What is the secret code?\nAnswer: The secret code is"
        request = text.CompleteRequest(
            session_id=session, input=text.Input(text=story), sampling=text.Sampling(max_tokens=6)
        )
        return "".join(output.piece.text for output in sessions.Complete(request)).strip()

    assert list(ThreadPoolExecutor(4).map(ask, codes)) == codes


def test_health_and_reflection(channel):
    for service in ("", "kakeya.v1.RuntimeService"):
        status = (
            health_pb2_grpc.HealthStub(channel)
            .Check(health_pb2.HealthCheckRequest(service=service))
            .status
        )
        assert status == health_pb2.HealthCheckResponse.SERVING
    services = set(ProtoReflectionDescriptorDatabase(channel).get_services())
    assert {
        "kakeya.v1.RuntimeService",
        "actorlm.v1.SessionService",
        "actorlm.v1.AdminService",
    } <= services


def test_the_example_client(server):
    command = [sys.executable, "examples/grpc_client.py", server.grpc]
    printed = subprocess.check_output(
        command, cwd=ROOT, env=os.environ | {"PYTHONPATH": "proto"}, text=True
    )
    assert all(city in printed for city in ("Oslo", "Madrid", "Rome"))
