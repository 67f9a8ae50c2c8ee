"""Every event of a streamed response fits the `openai` package's types.

The client itself builds its objects without checking them, so these tests read the raw stream.
"""

import itertools
import json

import openai
import pydantic
from openai.types.responses import ResponseStreamEvent

EVENT = pydantic.TypeAdapter(ResponseStreamEvent)
ORDER_STATUS = {
    "type": "function",
    "name": "order_status",
    "description": "Tells the status of an order.",
    "parameters": {
        "type": "object",
        "properties": {"order_id": {"type": "string"}},
        "required": ["order_id"],
    },
}


def validated_events(server, **request):
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0)
    create = client.responses.with_streaming_response.create
    with create(model="any", temperature=0, stream=True, **request) as response:
        lines = list(response.iter_lines())

    def values(field):
        return [line.removeprefix(field) for line in lines if line.startswith(field)]

    events = [EVENT.validate_json(data, strict=True) for data in values("data: ")]
    assert [event.type for event in events] == values("event: ")
    assert [event.sequence_number for event in events] == list(range(len(events)))
    return events


def kinds(events):
    """The events' types, with each run of deltas counted once."""
    types = (event.type.removeprefix("response.") for event in events)
    return [kind for kind, _ in itertools.groupby(types)]


def joined_deltas(events):
    return "".join(event.delta for event in events if event.type.endswith(".delta"))


def test_text(tool_server):
    question = "What is the capital of Norway?"
    events = validated_events(tool_server, input=question, max_output_tokens=30)
    assert kinds(events) == [
        "created",
        "in_progress",
        "output_item.added",
        "content_part.added",
        "output_text.delta",
        "output_text.done",
        "content_part.done",
        "output_item.done",
        "completed",
    ]
    assert events[-1].response.output == [events[-2].item]
    assert events[-1].response.output_text == joined_deltas(events)
    assert "Oslo" in joined_deltas(events)


def test_text_that_is_cut_off(tool_server):
    events = validated_events(tool_server, input="Tell me a long story.", max_output_tokens=3)
    assert events[-1].type == "response.incomplete"
    assert events[-1].response.incomplete_details.reason == "max_output_tokens"


def test_a_function_call(tool_server):
    question = "What is the status of order ZX-90?"
    tools = [ORDER_STATUS]
    events = validated_events(tool_server, input=question, tools=tools, max_output_tokens=60)
    assert kinds(events) == [
        "created",
        "in_progress",
        "output_item.added",
        "function_call_arguments.delta",
        "function_call_arguments.done",
        "output_item.done",
        "completed",
    ]
    [call] = events[-1].response.output
    assert call == events[-2].item
    assert (call.name, call.arguments) == ("order_status", joined_deltas(events))
    assert json.loads(call.arguments) == {"order_id": "ZX-90"}
