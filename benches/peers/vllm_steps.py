"""Measure vLLM on the loads of `actorlm bench --random-weights`. It needs a GPU and vLLM 0.26.

For each number of sessions it prints a line of JSON: the mean time between a session's tokens
while all decode, as the median of the runs. With --agents it prints one line for that load instead.
"""

import argparse
import asyncio
import json
import random
import statistics
import time
import uuid
from collections.abc import AsyncIterator
from itertools import pairwise

from vllm import AsyncEngineArgs, SamplingParams
from vllm.sampling_params import RequestOutputKind
from vllm.v1.engine.async_llm import AsyncLLM

PROMPT_TOKENS, GENERATED_TOKENS = 512, 128
SYSTEM_TOKENS, TURN_TOKENS, REPLY_TOKENS = 2000, 200, 64
PAUSE_SECONDS = (1, 5)


def random_tokens(engine: AsyncLLM, count: int) -> list[int]:
    """Token ids from the whole vocabulary."""
    return random.choices(range(engine.model_config.get_vocab_size()), k=count)


async def stream(engine: AsyncLLM, prompt: list[int], count: int) -> AsyncIterator[list[int]]:
    """Generate `count` greedy tokens, and yield them as they arrive."""
    sampling = SamplingParams(
        temperature=0,
        max_tokens=count,
        ignore_eos=True,
        detokenize=False,
        output_kind=RequestOutputKind.DELTA,
    )
    async for output in engine.generate({"prompt_token_ids": prompt}, sampling, uuid.uuid4().hex):
        yield list(output.outputs[0].token_ids)


async def step_ms(engine: AsyncLLM, sessions: int) -> float:
    """Run distinct random prompts to their ends."""

    async def arrival_times() -> list[float]:
        replies = stream(engine, random_tokens(engine, PROMPT_TOKENS), GENERATED_TOKENS)
        return [time.perf_counter() async for tokens in replies for _ in tokens]

    arrivals = await asyncio.gather(*(arrival_times() for _ in range(sessions)))
    start = max(times[0] for times in arrivals)
    end = min(times[-1] for times in arrivals)
    gaps = [b - a for times in arrivals for a, b in pairwise(times) if a >= start and b <= end]
    return 1e3 * statistics.mean(gaps)


async def agent_load(engine: AsyncLLM, agents: int, turns: int) -> dict[str, float]:
    """Hold conversations with pauses, behind one system prompt."""
    system_prompt = random_tokens(engine, SYSTEM_TOKENS)
    first_token_ms = []

    async def hold_conversation() -> None:
        history = system_prompt.copy()
        for _ in range(turns):
            await asyncio.sleep(random.uniform(*PAUSE_SECONDS))
            history += random_tokens(engine, TURN_TOKENS)
            sent = time.perf_counter()
            replies = stream(engine, history.copy(), REPLY_TOKENS)
            history += await anext(replies)
            first_token_ms.append(1e3 * (time.perf_counter() - sent))
            async for tokens in replies:
                history += tokens

    began = time.perf_counter()
    await asyncio.gather(*(hold_conversation() for _ in range(agents)))
    return {
        "turns_per_second": agents * turns / (time.perf_counter() - began),
        "ttft_ms": statistics.median(first_token_ms),
        "ttft_p99_ms": statistics.quantiles(first_token_ms, n=100)[-1],
    }


async def main() -> None:
    """Measure one shape."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "shape", help="a folder with a config.json, such as benches/shapes/llama-3.2-1b"
    )
    parser.add_argument("--sessions", default="1,8,64,256")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--agents", type=int, nargs="?", const=300)
    parser.add_argument("--turns", type=int, default=10)
    parser.add_argument(
        "--engine",
        type=json.loads,
        default={},
        help="""more of vLLM's engine arguments, such as '{"quantization": "fp8"}'""",
    )
    flags = parser.parse_args()
    settings = {
        "model": flags.shape,
        "load_format": "dummy",
        "dtype": "bfloat16",
        "skip_tokenizer_init": True,
        "max_model_len": 8192,
        "max_num_seqs": 512,
        "max_num_batched_tokens": 8192,
        "enable_prefix_caching": flags.agents is not None,
        "async_scheduling": True,
        "disable_log_stats": True,
    }
    engine = AsyncLLM.from_engine_args(AsyncEngineArgs(**settings | flags.engine))
    await step_ms(engine, 1)
    if flags.agents is not None:
        print(json.dumps(await agent_load(engine, flags.agents, flags.turns)))
    else:
        for sessions in map(int, flags.sessions.split(",")):
            runs = [await step_ms(engine, sessions) for _ in range(flags.runs)]
            print(
                json.dumps({"sessions": sessions, "step_ms": statistics.median(runs)}), flush=True
            )
    engine.shutdown()


if __name__ == "__main__":
    asyncio.run(main())
