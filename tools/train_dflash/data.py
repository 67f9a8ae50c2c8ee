"""The `data` step: has the model reply to prompts for a set time, and stores the tokens."""

import itertools
import random
import sys
import time
import zipfile
from argparse import Namespace
from array import array
from collections.abc import Iterator
from contextlib import closing
from typing import IO

import numpy as np

from .generation import Line, generate, loop_start, read_prompts
from .prompts import WRITTEN_PROMPT, PromptMaker

# Sampled replies vary more, and greedy ones teach the later positions of a block better.
GREEDY_SHARE = 0.4
TEMPERATURE = 0.7
LONG_SHARE = 0.1
REPORT_SECONDS = 15


class Replies:
    """Conversations end to end, with the log-probability of each token of a reply."""

    def __init__(self) -> None:
        self.tokens = array("i")
        self.logprobs = array("f")
        self.lengths = array("i")
        self.prompt_lengths = array("i")
        self.reply_tokens = 0
        self.loops = 0

    def add(self, output: Line) -> bool:
        """Keep a reply up to where it loops, and say whether it was kept whole."""
        prompt = output["prompt_token_ids"]
        end = loop_start(output["token_ids"])
        reply = output["token_ids"][:end]
        self.tokens.extend(prompt + reply)
        self.logprobs.extend([0.0] * len(prompt) + output["logprobs"][:end])
        self.lengths.append(len(prompt) + len(reply))
        self.prompt_lengths.append(len(prompt))
        self.reply_tokens += len(reply)
        self.loops += end is not None
        return end is None

    def save(self, file: IO[bytes]) -> None:
        """Write them for `packing.pack`."""
        np.savez(
            file,
            tokens=self.tokens,
            logprobs=np.asarray(self.logprobs, np.float16),
            lengths=self.lengths,
            prompt_lengths=self.prompt_lengths,
        )

    def __str__(self) -> str:
        return (
            f"{len(self.lengths):,} replies of {self.reply_tokens:,} tokens, "
            f"{len(self.tokens):,} with prompts; {self.loops:,} cut where they looped"
        )


def requests(prompts: Iterator[Line], flags: Namespace) -> Iterator[Line]:
    """Give each prompt its sampling. No prompt gets a greedy reply twice."""
    chance = random.Random(f"sampling {flags.seed}")
    had_greedy = set()
    for prompt in prompts:
        seed = chance.getrandbits(48)
        if prompt.get("id") == WRITTEN_PROMPT:
            yield {**prompt, "seed": seed}
            continue
        key = hash(str(prompt["messages"]))
        is_greedy = chance.random() < GREEDY_SHARE and key not in had_greedy
        if is_greedy:
            had_greedy.add(key)
        yield {
            **prompt,
            "temperature": 0.0 if is_greedy else TEMPERATURE,
            "seed": seed,
            "max_tokens": flags.max_tokens * (2 if chance.random() < LONG_SHARE else 1),
            "return_token_ids": True,
        }


def run(flags: Namespace) -> None:
    """Generate until the time is up. What was generated is saved also if the run is cut short."""
    if flags.out.exists() and not zipfile.is_zipfile(flags.out):
        sys.exit(f"error: {flags.out} is not a file of replies, and would be lost; change --out")
    maker = None
    prompts: Iterator[Line]
    if flags.prompts:
        lines = read_prompts(flags.prompts)
        random.Random(flags.seed).shuffle(lines)
        ignored = ("kind", "id")
        prompts = itertools.cycle(
            {name: value for name, value in line.items() if name not in ignored} for line in lines
        )
    else:
        maker = PromptMaker(flags.model, flags.seed)
        prompts = iter(maker)

    replies = Replies()
    next_report = REPORT_SECONDS
    # It is opened first, so that a folder which cannot be written is found before the work.
    unfinished = flags.out.with_name(f"{flags.out.name}.unfinished")
    with (
        unfinished.open("wb") as file,
        closing(generate(flags, requests(prompts, flags))) as outputs,
    ):
        try:
            for output in outputs:
                if output["id"] == WRITTEN_PROMPT and maker:
                    maker.add_written_prompt(output)
                elif replies.add(output) and maker:
                    maker.add_reply(output)
                elapsed = time.monotonic() - flags.started
                if elapsed > flags.seconds:
                    break
                if elapsed > next_report:
                    print(f"{elapsed:.0f} s: {replies}", file=sys.stderr)
                    next_report = elapsed + REPORT_SECONDS
        finally:
            replies.save(file)
            file.close()
            if replies.lengths:
                unfinished.replace(flags.out)
            else:
                unfinished.unlink()
    if not replies.lengths:
        sys.exit("error: no reply was finished; raise --seconds")
    print(f"{flags.out}: {replies}")
