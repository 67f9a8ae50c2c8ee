"""Agent frameworks run their own tool loops, each over the API that it chooses by default.

Sampling is greedy and short, so that each run is the same. No other setting is changed.
"""

import agents
import anthropic
import pydantic_ai
import pytest
from conftest import TOOL_MODEL

QUESTION = "What is the status of order ZX-90?"
MAX_TOKENS = 60


@pytest.fixture(autouse=True)
def environment(tool_server, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", f"{tool_server.url}/v1")
    monkeypatch.setenv("OPENAI_API_KEY", "unused")
    monkeypatch.setenv("ANTHROPIC_BASE_URL", tool_server.url)
    monkeypatch.setenv("ANTHROPIC_API_KEY", "unused")
    # Otherwise openai-agents uploads its traces to OpenAI. The others trace only when asked to.
    agents.set_tracing_disabled(True)


@pytest.fixture
def calls():
    return []


@pytest.fixture
def order_status(calls):
    def order_status(order_id: str) -> str:
        """Tells the status of an order."""
        calls.append(order_id)
        return "shipped"

    return order_status


def test_openai_agents_finishes_a_tool_loop(order_status, calls):
    agent = agents.Agent(
        name="Support",
        # This client would take the start of a hub id for the name of a provider.
        model="granite",
        tools=[agents.function_tool(order_status)],
        model_settings=agents.ModelSettings(temperature=0, max_tokens=MAX_TOKENS),
    )
    result = agents.Runner.run_sync(agent, QUESTION)
    assert calls == ["ZX-90"]
    assert "shipped" in result.final_output
    first, second = result.raw_responses
    assert second.response_id.startswith("resp_")
    assert second.usage.input_tokens_details.cached_tokens > 0.9 * first.usage.input_tokens


def test_pydantic_ai_finishes_a_tool_loop(order_status, calls):
    agent = pydantic_ai.Agent(
        f"openai:{TOOL_MODEL}",
        tools=[order_status],
        model_settings={"temperature": 0, "max_tokens": MAX_TOKENS},
    )
    result = agent.run_sync(QUESTION)
    assert calls == ["ZX-90"]
    assert "shipped" in result.output
    assert result.response.provider_response_id.startswith("resp_")


@pytest.mark.parametrize("stream", [False, True])
def test_anthropic_finishes_a_tool_loop(order_status, calls, stream):
    runner = anthropic.Anthropic().beta.messages.tool_runner(
        model=TOOL_MODEL,
        messages=[{"role": "user", "content": QUESTION}],
        tools=[anthropic.beta_tool(order_status)],
        max_tokens=MAX_TOKENS,
        stream=stream,
        extra_body={"temperature": 0},
    )
    first, second = (turn.get_final_message() if stream else turn for turn in runner)
    assert calls == ["ZX-90"]
    assert (first.stop_reason, second.stop_reason) == ("tool_use", "end_turn")
    assert "shipped" in second.content[0].text
    assert second.usage.cache_read_input_tokens > 0
