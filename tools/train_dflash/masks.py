"""Which keys each query sees when many blocks are drafted in one pass.

A row's keys are its context and then all of its blocks. A block sees its own conversation before
its anchor, and itself causally. An engine can so cut a block short and get the same first drafts.
"""

from dataclasses import dataclass

import torch
from torch.nn.attention.flex_attention import BlockMask

TILE = 128


@dataclass
class Visibility:
    """`starts` and `anchors` are [rows, queries]: a query sees the context from one to the other."""

    starts: torch.Tensor
    anchors: torch.Tensor
    context_tokens: int
    block_size: int

    def dense(self) -> torch.Tensor:
        """A mask of [rows, 1, queries, keys], for any device."""
        rows, queries = self.anchors.shape
        keys = torch.arange(self.context_tokens, device=self.anchors.device)
        context = (keys >= self.starts[..., None]) & (keys < self.anchors[..., None])
        blocks = torch.arange(queries, device=keys.device) // self.block_size
        own = (blocks[:, None] == blocks).tril().expand(rows, -1, -1)
        return torch.cat([context, own], -1)[:, None]

    def sparse(self) -> BlockMask:
        """The same for FlexAttention, which skips the tiles that no query sees."""
        queries = self.anchors.shape[1]
        context_tokens = self.context_tokens
        block_size = self.block_size
        starts = self.starts.int()
        anchors = self.anchors.int()

        def sees(
            row: torch.Tensor, _: torch.Tensor, query: torch.Tensor, key: torch.Tensor
        ) -> torch.Tensor:
            own_start = context_tokens + query // block_size * block_size
            is_own = (key >= own_start) & (key <= context_tokens + query)
            return is_own | ((key >= starts[row, query]) & (key < anchors[row, query]))

        edges = torch.arange(0, context_tokens + queries, TILE, device=anchors.device)

        def touched(first: torch.Tensor, end: torch.Tensor) -> torch.Tensor:
            lowest = first.unflatten(-1, (-1, TILE)).amin(-1, keepdim=True)
            highest = end.unflatten(-1, (-1, TILE)).amax(-1, keepdim=True)
            return (edges + TILE > lowest) & (edges < highest)

        own = context_tokens + torch.arange(queries, device=edges.device) // block_size * block_size
        tiles = (touched(starts, anchors) | touched(own, own + block_size))[:, None].int()
        return BlockMask.from_kv_blocks(
            tiles.sum(-1, dtype=torch.int32),
            tiles.argsort(dim=-1, descending=True, stable=True).int(),
            BLOCK_SIZE=TILE,
            mask_mod=sees,
            seq_lengths=(queries, context_tokens + queries),
        )
