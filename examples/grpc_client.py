"""A chat and a fork of it, over gRPC.

pip install grpcio grpcio-tools
PYTHONPATH=proto python examples/grpc_client.py [ADDRESS]
"""

import sys

import grpc

# These compile the .proto files, which are found on PYTHONPATH.
messages, services = grpc.protos_and_services("actorlm/v1/sessions.proto")
token_messages, token_services = grpc.protos_and_services("kakeya/v1/runtime.proto")


def chat(channel: grpc.Channel, session_id: str, text: str) -> None:
    """Add one turn, and print the reply as it comes."""
    request = messages.ChatRequest(
        session_id=session_id,
        messages=[messages.ChatMessage(role="user", content=text)],
        sampling=messages.Sampling(max_tokens=40),
    )
    for output in services.SessionServiceStub(channel).Chat(request):
        print(output.piece.text, end="\n" if output.HasField("done") else "", flush=True)


def main() -> None:
    """Ask one question, and follow it up in two ways."""
    with grpc.insecure_channel(sys.argv[1] if len(sys.argv) > 1 else "127.0.0.1:50051") as channel:
        sessions = services.SessionServiceStub(channel)
        trunk = sessions.Create(messages.CreateRequest(system="Be brief.")).session_id
        chat(channel, trunk, "What is the capital of Norway?")
        branch = sessions.Fork(messages.ForkRequest(session_id=trunk)).session_id
        chat(channel, trunk, "What is the capital of Spain?")
        chat(channel, branch, "What is the capital of Italy?")
        for session_id in (trunk, branch):
            request = token_messages.CloseSessionRequest(session_id=session_id)
            token_services.RuntimeServiceStub(channel).CloseSession(request)


if __name__ == "__main__":
    main()
