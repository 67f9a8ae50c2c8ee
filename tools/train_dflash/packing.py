"""Packs conversations into rows of one length, so that no step computes much padding."""

import sys
from dataclasses import dataclass
from pathlib import Path
from zipfile import BadZipFile

import numpy as np
import torch

OPEN_ROWS = 32
# In use, an anchor is mostly a token that the drafter got wrong. So tokens are drawn as anchors in
# proportion to this number less their probability.
ANCHOR_BIAS = 1.4


@dataclass
class Rows:
    """Each tensor is [rows, tokens]. Padding is one more conversation, which has no anchors."""

    tokens: torch.Tensor
    positions: torch.Tensor
    anchor_weights: torch.Tensor

    def __len__(self) -> int:
        return len(self.tokens)

    def take(self, indices: torch.Tensor) -> "Rows":
        """These rows, in the types that indexing needs."""
        return Rows(
            self.tokens[indices].long(),
            self.positions[indices].long(),
            self.anchor_weights[indices].float(),
        )


def place(lengths: list[int], row_tokens: int) -> tuple[list[int], int]:
    """Each conversation's offset among all rows' tokens, by first fit, and the number of rows."""
    room: dict[int, int] = {}
    offsets = []
    rows = 0
    for length in lengths:
        row = next((row for row, free in room.items() if free >= length), rows)
        if row == rows:
            if len(room) == OPEN_ROWS:
                del room[min(room, key=room.__getitem__)]
            room[row] = row_tokens
            rows += 1
        offsets.append((row + 1) * row_tokens - room[row])
        room[row] -= length
    return offsets, rows


def pack(paths: list[Path], row_tokens: int, device: torch.device) -> Rows:
    """Read files that `data` wrote. A conversation longer than a row loses its end."""
    names = ("tokens", "logprobs", "lengths", "prompt_lengths")
    files = []
    for path in paths:
        try:
            arrays = np.load(path)
            files.append([arrays[name] for name in names])
        except (ValueError, LookupError, EOFError, BadZipFile):
            sys.exit(f"error: {path} is not a whole file that the `data` step wrote")
    source, logprobs, lengths, prompts = map(np.concatenate, zip(*files, strict=True))
    starts = np.cumsum(lengths) - lengths
    lengths = np.minimum(lengths, row_tokens)
    usable = lengths > prompts + 1
    if not usable.any():
        sys.exit("error: no reply fits in a row; check --data, or raise --row-tokens")
    starts, lengths, prompts = (values[usable].tolist() for values in (starts, lengths, prompts))

    offsets, rows = place(lengths, row_tokens)
    tokens = np.zeros(rows * row_tokens, np.int32)
    positions = np.full(rows * row_tokens, -1, np.int32)
    weights = np.zeros(rows * row_tokens, np.float32)
    source_weights = ANCHOR_BIAS - np.exp(logprobs.astype(np.float32))
    counting = np.arange(row_tokens, dtype=np.int32)
    for offset, start, length, prompt in zip(offsets, starts, lengths, prompts, strict=True):
        tokens[offset : offset + length] = source[start : start + length]
        positions[offset : offset + length] = counting[:length]
        anchors = slice(start + prompt, start + length - 1)
        weights[offset + prompt : offset + length - 1] = source_weights[anchors]
    grid = positions.reshape(rows, row_tokens)
    used = (grid >= 0).sum(1, keepdims=True, dtype=np.int32)
    positions = np.where(grid >= 0, grid, counting - used)
    return Rows(
        *(
            torch.from_numpy(values).view(rows, row_tokens).to(device)
            for values in (tokens, positions, weights)
        )
    )
