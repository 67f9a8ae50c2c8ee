"""Measure vLLM on the load of `actorlm bench --random-weights`. It needs a GPU and `pip install vllm`.

Prints a line of JSON for each number of sessions: the mean time between a session's tokens while
all decode, as the median of the runs.
"""

import argparse
import json
import random
import statistics
import time
import uuid
from itertools import pairwise

from vllm import LLM, SamplingParams

PROMPT, GENERATE = 512, 128


def step_ms(llm: LLM, sessions: int) -> float:
    """Run distinct random prompts to their ends."""
    engine, vocabulary = llm.llm_engine, range(llm.llm_engine.model_config.get_vocab_size())
    sampling = SamplingParams(temperature=0, max_tokens=GENERATE, ignore_eos=True, detokenize=False)
    for _ in range(sessions):
        engine.add_request(
            uuid.uuid4().hex, {"prompt_token_ids": random.choices(vocabulary, k=PROMPT)}, sampling
        )
    arrivals: dict[str, list[float]] = {}
    while engine.has_unfinished_requests():
        outputs, now = engine.step(), time.perf_counter()
        for output in outputs:
            arrivals.setdefault(output.request_id, []).append(now)
    start, end = (
        max(times[0] for times in arrivals.values()),
        min(times[-1] for times in arrivals.values()),
    )
    gaps = [
        b - a for times in arrivals.values() for a, b in pairwise(times) if a >= start and b <= end
    ]
    return 1e3 * statistics.mean(gaps)


def main() -> None:
    """Measure one shape."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "shape", help="a folder with a config.json, such as benches/shapes/llama-3.2-1b"
    )
    parser.add_argument("--sessions", default="1,8,64,256")
    parser.add_argument("--runs", type=int, default=3)
    flags = parser.parse_args()
    llm = LLM(
        flags.shape,
        load_format="dummy",
        skip_tokenizer_init=True,
        max_model_len=4096,
        enable_prefix_caching=False,
        async_scheduling=True,
    )
    step_ms(llm, 1)
    for sessions in map(int, flags.sessions.split(",")):
        median = statistics.median(step_ms(llm, sessions) for _ in range(flags.runs))
        print(json.dumps({"sessions": sessions, "step_ms": median}), flush=True)


if __name__ == "__main__":
    main()
