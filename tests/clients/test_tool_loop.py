"""The `openai` package drives a model that is trained to call tools."""

import json

import openai
from conftest import Server

RESULTS = {
    "find_user": ({"name": "Kari"}, {"user_id": 4711}),
    "latest_order": ({"user_id": 4711}, {"order_id": "ZX-90"}),
    "order_status": ({"order_id": "ZX-90"}, {"status": "shipped"}),
}


def tool(name, description, key, kind):
    parameters = {"type": "object", "properties": {key: {"type": kind}}, "required": [key]}
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": function}


TOOLS = [
    tool("find_user", "Finds the user_id of a name.", "name", "string"),
    tool("latest_order", "Finds the order_id of a user's latest order.", "user_id", "integer"),
    tool("order_status", "Tells the status of an order.", "order_id", "string"),
]


def test_three_steps_each_need_the_result_before():
    question = "Find the user named Kari, then her latest order, then that order's status."
    messages = [{"role": "user", "content": question}]
    # A model of this size guesses the later ids if it may make all calls at once.
    ask = {"tools": TOOLS, "parallel_tool_calls": False, "temperature": 0, "max_tokens": 60}
    with Server(model="ibm-granite/granite-4.0-350m") as server:
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0)
        for name, (arguments, result) in RESULTS.items():
            with client.chat.completions.stream(model="any", messages=messages, **ask) as stream:
                choice = stream.get_final_completion().choices[0]
            [call] = choice.message.tool_calls
            assert (choice.finish_reason, call.function.name) == ("tool_calls", name)
            assert json.loads(call.function.arguments) == arguments
            answer = {"role": "tool", "tool_call_id": call.id, "content": json.dumps(result)}
            messages += [choice.message, answer]
        last = client.chat.completions.create(model="any", messages=messages, **ask).choices[0]
    assert last.finish_reason == "stop" and "shipped" in last.message.content
