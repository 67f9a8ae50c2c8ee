"""The command line."""

import argparse
import importlib
import sys
import time
from pathlib import Path

from . import __doc__ as description

HELD_OUT = Path(__file__).resolve().parents[2] / "benches" / "prompts" / "held_out.jsonl"


def count(text: str) -> int:
    """A whole number above zero."""
    if int(text) < 1:
        raise argparse.ArgumentTypeError("it must be 1 or more")
    return int(text)


def add_generation_flags(parser: argparse.ArgumentParser) -> None:
    """The flags of the steps that run `actorlm generate`."""
    add = parser.add_argument
    add("--actorlm", default="actorlm", help="the command, which may have flags of `generate`")
    add("--sessions", type=count, default=1024, help="replies written at once")


def add_data_flags(parser: argparse.ArgumentParser) -> None:
    """The flags of `data`."""
    add = parser.add_argument
    add("--out", type=Path, required=True, help="the file of replies to write")
    add("--prompts", type=Path, help="JSON Lines with `messages`; self-made prompts by default")
    add("--seconds", type=count, default=120, help="how long to generate")
    add("--max-tokens", type=count, default=320, help="a reply's limit; a tenth get twice as many")
    add("--seed", type=int, default=0, help="use another for each file of one training run")
    add_generation_flags(parser)


def add_train_flags(parser: argparse.ArgumentParser) -> None:
    """The flags of `train`."""
    add = parser.add_argument
    add("--data", type=Path, nargs="+", required=True, help="files that `data` wrote")
    add("--out", type=Path, required=True, help="the drafter's folder")
    add("--seconds", type=count, default=420, help="the whole run, with loading and compiling")
    add("--layers", type=count, default=3, help="the drafter's layers")
    add("--block-size", type=count, default=8, help="the anchor and its drafts")
    add("--mlp-size", type=count, help="about 3.5 times the hidden size by default")
    add("--kv-heads", type=count, help="by default the model's, if they divide the heads")
    add("--taps", type=int, nargs="+", help="the model's layers to read; four by default")
    add("--row-tokens", type=count, default=1024, help="conversations are packed into such rows")
    add("--rows", type=count, default=24, help="rows in a step; lower it to save memory")
    add("--anchors", type=count, default=256, help="blocks drafted in each row")
    add("--reuse", type=count, default=4, help="steps for each pass of the model")
    add("--learning-rate", type=float, default=0.01, help="Muon's, at its peak")
    add("--no-compile", action="store_true", help="do not use torch.compile on a GPU")
    add("--seed", type=int, default=0, help="for the first weights and the order of the data")


def add_evaluate_flags(parser: argparse.ArgumentParser) -> None:
    """The flags of `evaluate`."""
    add = parser.add_argument
    add("--drafter", type=Path, required=True, help="a folder that `train` wrote")
    add("--prompts", type=Path, default=HELD_OUT, help="JSON Lines with `messages` and `kind`")
    add("--max-tokens", type=count, default=256, help="a reply's limit")
    add("--report", type=Path, help="also write each reply's tokens and counts, as JSON Lines")
    add_generation_flags(parser)


def main() -> None:
    """Run one step. Its module is imported late, as PyTorch takes seconds to load."""
    started = time.monotonic()
    parser = argparse.ArgumentParser(
        prog="python -m tools.train_dflash",
        description=description,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    steps = parser.add_subparsers(dest="step", required=True)
    for name, add_flags, summary in (
        ("data", add_data_flags, "have the model write replies"),
        ("train", add_train_flags, "train a drafter on them"),
        ("evaluate", add_evaluate_flags, "measure its acceptance length"),
    ):
        step = steps.add_parser(
            name, help=summary, formatter_class=argparse.ArgumentDefaultsHelpFormatter
        )
        step.add_argument(
            "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a folder or a hub id"
        )
        add_flags(step)
    flags = parser.parse_args(namespace=argparse.Namespace(started=started))
    try:
        importlib.import_module(f".{flags.step}", __package__).run(flags)
    except OSError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
