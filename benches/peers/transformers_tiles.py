"""Time SmolVLM's tower and projector in transformers, for comparison with `--bench vision`."""

import argparse
import json
import statistics
import time
from typing import Any

import torch
from transformers import AutoModelForImageTextToText


def tile_ms(model: Any, tiles: int, runs: int) -> float:
    """The median milliseconds for each tile of a batch, after one run to warm up."""
    side = model.config.vision_config.image_size
    pixels = torch.rand(1, tiles, 3, side, side, dtype=model.dtype, device=model.device)
    seconds = []
    for _ in range(runs + 1):
        started = time.perf_counter()
        with torch.no_grad():
            model.model.get_image_features(pixels).pooler_output[0].cpu()
        seconds.append(time.perf_counter() - started)
    return 1e3 * statistics.median(seconds[1:]) / tiles


def main() -> None:
    """Print a line of JSON for each type and size of batch."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtypes", nargs="+", default=["float32", "bfloat16"])
    parser.add_argument("--tiles", nargs="+", type=int, default=[1, 17])
    parser.add_argument("--runs", type=int, default=5)
    flags = parser.parse_args()
    for dtype in flags.dtypes:
        model = AutoModelForImageTextToText.from_pretrained(flags.model, dtype=dtype)
        for tiles in flags.tiles:
            measured = tile_ms(model.to(flags.device), tiles, flags.runs)
            print(json.dumps({"dtype": dtype, "tiles": tiles, "tile_ms": measured}))


if __name__ == "__main__":
    main()
