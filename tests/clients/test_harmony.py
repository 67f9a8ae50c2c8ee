"""A tiny gpt-oss, which has learnt replies as the published template spells them, in each dialect."""

import json
import shutil

import anthropic
import openai
import pytest
from conftest import ROOT, Server
from test_templates import published_template

ASK = {"role": "user", "content": "Is it cold?"}
TOOL = {"name": "weather", "description": "Looks up."}
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
OSLO = {"city": "Oslo"}


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    folder = tmp_path_factory.mktemp("harmony")
    shutil.copytree(ROOT / "tests/fixtures/gpt-oss-harmony", folder, dirs_exist_ok=True)
    (folder / "chat_template.jinja").write_text(published_template("gptoss"))
    with Server(model=str(folder)) as server:
        yield server.url


@pytest.mark.parametrize("tool_choice", ["auto", "required"])
def test_chat_completions(url, tool_choice):
    completions = openai.OpenAI(base_url=f"{url}/v1", api_key="unused").chat.completions
    ask = {"model": "any", "temperature": 0, "max_tokens": 200, "reasoning_effort": "low"}
    tools = [{"type": "function", "function": {**TOOL, "parameters": SCHEMA}}]
    with completions.stream(messages=[ASK], tools=tools, tool_choice=tool_choice, **ask) as stream:
        first = stream.get_final_completion()
    message = first.choices[0].message
    [call] = message.tool_calls
    assert (call.function.name, json.loads(call.function.arguments)) == ("weather", OSLO)
    assert (message.reasoning_content, first.choices[0].finish_reason) == (
        "Use the tool.",
        "tool_calls",
    )
    assert not message.content

    result = {"role": "tool", "tool_call_id": call.id, "content": "Snow"}
    second = completions.create(messages=[ASK, message, result], tools=tools, **ask)
    message = second.choices[0].message
    assert (message.reasoning_content, message.content) == ("Keep brief.", "Very cold!")
    assert second.choices[0].finish_reason == "stop"


def test_a_format_holds_only_the_final_channel(url):
    completions = openai.OpenAI(base_url=f"{url}/v1", api_key="unused").chat.completions
    schema = {
        "name": "answer",
        "schema": {"type": "object", "properties": {}, "additionalProperties": False},
    }
    format = {"type": "json_schema", "json_schema": schema}
    reply = completions.create(
        model="any", messages=[ASK], temperature=0, max_tokens=200, response_format=format
    )
    message = reply.choices[0].message
    assert (message.reasoning_content, json.loads(message.content)) == ("Keep brief.", {})


def test_responses(url):
    responses = openai.OpenAI(base_url=f"{url}/v1", api_key="unused").responses
    tools = [{"type": "function", **TOOL, "parameters": SCHEMA}]
    ask = {"model": "any", "temperature": 0, "max_output_tokens": 200, "tools": tools}
    with responses.stream(input=[ASK], **ask) as stream:
        first = stream.get_final_response()
    reasoning, call = first.output
    assert (reasoning.content[0].text, json.loads(call.arguments)) == ("Use the tool.", OSLO)

    result = {"type": "function_call_output", "call_id": call.call_id, "output": "Snow"}
    second = responses.create(input=[result], previous_response_id=first.id, **ask)
    assert (second.output[0].content[0].text, second.output_text) == ("Keep brief.", "Very cold!")


def test_messages(url):
    messages = anthropic.Anthropic(base_url=url, api_key="unused").messages
    tools = [{**TOOL, "input_schema": SCHEMA}]
    thinking = {"type": "enabled", "budget_tokens": 1024}
    ask = {
        "model": "any",
        "max_tokens": 1100,
        "tools": tools,
        "thinking": thinking,
        "extra_body": {"temperature": 0},
    }
    with messages.stream(messages=[ASK], **ask) as stream:
        first = stream.get_final_message()
    thought, call = first.content
    assert (thought.thinking, call.input, first.stop_reason) == ("Use the tool.", OSLO, "tool_use")

    result = {"type": "tool_result", "tool_use_id": call.id, "content": "Snow"}
    history = [
        ASK,
        {"role": "assistant", "content": first.content},
        {"role": "user", "content": [result]},
    ]
    thought, answer = messages.create(messages=history, **ask).content
    assert (thought.thinking, answer.text) == ("Keep brief.", "Very cold!")


def test_messages_take_an_effort_and_can_hide_thinking(url):
    messages = anthropic.Anthropic(base_url=url, api_key="unused").messages
    ask = {"model": "any", "messages": [ASK]}
    low, medium, high = (
        messages.count_tokens(output_config={"effort": effort}, **ask).input_tokens
        for effort in ("low", "medium", "high")
    )
    # Each letter is a token.
    assert (medium - low, high - low) == (3, 1)
    reply = messages.create(
        max_tokens=200, thinking={"type": "disabled"}, extra_body={"temperature": 0}, **ask
    )
    assert [block.type for block in reply.content] == ["text"]


def test_reasoning_that_is_cut_short_is_incomplete_and_counted_whole(url):
    responses = openai.OpenAI(base_url=f"{url}/v1", api_key="unused").responses
    reply = responses.create(model="any", input=[ASK], temperature=0, max_output_tokens=15)
    [reasoning] = reply.output
    assert (reasoning.type, reasoning.status) == ("reasoning", "incomplete")
    assert reply.usage.output_tokens_details.reasoning_tokens == 15
