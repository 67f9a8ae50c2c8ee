"""The official `openai` package."""

import json
from typing import Literal

import openai
import pydantic
import pytest

QUESTION = [{"role": "user", "content": "What is the capital of Norway?"}]
CITY = {
    "type": "object",
    "properties": {"city": {"type": "string", "maxLength": 12}},
    "required": ["city"],
}
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "get_weather",
            "description": "The weather in a city.",
            "parameters": CITY,
        },
    }
]


@pytest.fixture
def client(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0)


def test_a_stream_joins_to_the_whole_reply(client):
    ask = {"model": "any", "messages": QUESTION, "temperature": 0, "max_completion_tokens": 20}
    whole = client.chat.completions.create(**ask)
    chunks = list(
        client.chat.completions.create(**ask, stream=True, stream_options={"include_usage": True})
    )
    assert "Oslo" in whole.choices[0].message.content
    assert (
        "".join(chunk.choices[0].delta.content or "" for chunk in chunks[:-1])
        == whole.choices[0].message.content
    )
    assert chunks[-2].choices[0].finish_reason == whole.choices[0].finish_reason
    assert chunks[-1].usage.total_tokens == whole.usage.total_tokens


def test_choices_seeds_and_logprobs(client):
    parts = [{"role": "user", "content": [{"type": "text", "text": "Name a colour."}]}]
    ask = {"model": "any", "messages": parts, "max_tokens": 8, "logprobs": True, "top_logprobs": 2}
    several = client.chat.completions.create(**ask, seed=3, n=3).choices
    second = client.chat.completions.create(**ask, seed=4).choices[0]
    assert (several[1].message, several[1].logprobs) == (second.message, second.logprobs)
    assert len({choice.message.content for choice in several}) > 1
    assert (
        bytes(byte for token in second.logprobs.content for byte in token.bytes)
        .decode()
        .startswith(second.message.content)
    )
    assert all(len(token.top_logprobs) == 2 for token in second.logprobs.content)


def test_completions_stop_at_a_string(client):
    reply = client.completions.create(
        model="any", prompt="A B C D E F G H I J", temperature=0, stop="M N", logprobs=1
    )
    assert (reply.choices[0].text, reply.choices[0].finish_reason) == (" K L ", "stop")
    assert reply.choices[0].logprobs.tokens[:2] == [" K", " L"]


def test_a_tool_loop(client):
    messages = [{"role": "user", "content": "What is the weather in Oslo?"}]
    ask = {"model": "any", "messages": messages, "tools": TOOLS, "temperature": 0, "max_tokens": 50}
    forced = {"tool_choice": "required", "parallel_tool_calls": False}
    choice = client.chat.completions.create(**ask, **forced).choices[0]
    [call] = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content, call.function.name) == (
        "tool_calls",
        None,
        "get_weather",
    )
    assert json.loads(call.function.arguments) == {"city": "Oslo"}
    deltas = [
        chunk.choices[0].delta
        for chunk in client.chat.completions.create(**ask, **forced, stream=True)
    ]
    first, *rest = [part for delta in deltas for part in delta.tool_calls or []]
    assert (first.index, first.id, first.function.name) == (0, call.id, "get_weather")
    assert rest and all((part.index, part.id) == (0, None) for part in rest)
    assert "".join(part.function.arguments for part in [first, *rest]) == call.function.arguments

    messages += [choice.message, {"role": "tool", "tool_call_id": call.id, "content": "17 degrees"}]
    answer = client.chat.completions.create(**ask, tool_choice="none").choices[0].message
    assert answer.tool_calls is None and "17" in answer.content


def test_structured_output(client):
    class Capital(pydantic.BaseModel):
        city: Literal["Lima", "Oslo", "Rome"]
        is_in_europe: bool

    reply = client.chat.completions.parse(
        model="any", messages=QUESTION, temperature=0, max_tokens=60, response_format=Capital
    )
    assert reply.choices[0].message.parsed.city == "Oslo"


def test_models_and_errors(client):
    assert [model.object for model in client.models.list()] == ["model"]
    with pytest.raises(openai.BadRequestError, match="top_p") as refused:
        client.chat.completions.create(model="any", messages=QUESTION, top_p=7)
    assert refused.value.type == "invalid_request_error"
