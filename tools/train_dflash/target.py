"""The frozen model: its hidden states, and a pool that lets several steps share one pass."""

from dataclasses import dataclass
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from .packing import Rows

POOL_ROWS = 1024
POOL_BYTES = 8 << 30


def best_device() -> torch.device:
    """The first GPU, or else the CPU."""
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


class Target:
    """The model that the drafter is for."""

    def __init__(self, name: str, device: torch.device, dtype: torch.dtype) -> None:
        model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
        model.to(device).eval().requires_grad_(False)
        self.config = model.config.get_text_config()
        self.decoder = model.get_decoder()
        self.embedding = model.get_input_embeddings().weight
        self.head = model.get_output_embeddings().weight

    def first_layer_kv_heads(self) -> int:
        """Gemma 4's layers differ in this, and its config then has no number for them all."""
        layers = getattr(self.config, "per_layer_config", None)
        return (layers[0] if layers else self.config).num_key_value_heads

    def compile(self) -> None:
        """Fuse the norms and MLPs. All layers share their code, so this takes seconds."""
        for layer in self.decoder.layers:
            for name, module in layer.named_children():
                if name == "mlp" or name.endswith("layernorm"):
                    module.compile(dynamic=False)

    @torch.no_grad()
    def read(
        self, tokens: torch.Tensor, positions: torch.Tensor, taps: list[int]
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The taps side by side, and the head's input. Position 0 starts another conversation."""
        outputs: list[torch.Tensor] = []

        def keep(_: Any, __: Any, output: Any) -> None:
            outputs.append(output[0] if isinstance(output, tuple) else output)

        hooks = [self.decoder.layers[tap].register_forward_hook(keep) for tap in taps]
        try:
            result = self.decoder(input_ids=tokens, position_ids=positions, use_cache=False)
        finally:
            for hook in hooks:
                hook.remove()
        return torch.cat(outputs, -1), result.last_hidden_state


@dataclass
class Batch:
    """Rows with the model's taps and the input of its head, each [rows, tokens, width]."""

    rows: Rows
    taps: torch.Tensor
    final: torch.Tensor


class Pool:
    """The hidden states of the rows that the model read last. The newest replace the oldest."""

    def __init__(self, target: Target, data: Rows, taps: list[int], batch_rows: int) -> None:
        self.target = target
        self.data = data
        self.tap_layers = taps
        self.batch_rows = batch_rows
        row_tokens = data.tokens.shape[1]
        width = target.embedding.shape[1]
        row_bytes = row_tokens * width * (len(taps) + 1) * target.embedding.element_size()
        batches = min(POOL_ROWS, POOL_BYTES // row_bytes, len(data)) // batch_rows
        capacity = max(batches, 1) * batch_rows
        self.taps = target.embedding.new_empty(capacity, row_tokens, width * len(taps))
        self.final = target.embedding.new_empty(capacity, row_tokens, width)
        self.sources = torch.zeros(capacity, dtype=torch.long, device=self.taps.device)
        self.unread = self.sources[:0]
        self.rows_read = 0

    def refresh(self) -> None:
        """Have the model read one more batch of rows."""
        while len(self.unread) < self.batch_rows:
            epoch = torch.randperm(len(self.data), device=self.unread.device)
            self.unread = torch.cat([self.unread, epoch])
        sources = self.unread[: self.batch_rows]
        self.unread = self.unread[self.batch_rows :]
        rows = self.data.take(sources)
        taps, final = self.target.read(rows.tokens, rows.positions, self.tap_layers)
        first = self.rows_read % len(self.sources)
        slots = slice(first, first + self.batch_rows)
        self.sources[slots] = sources
        self.taps[slots] = taps
        self.final[slots] = final
        self.rows_read += self.batch_rows

    def draw(self) -> Batch:
        """A batch of random rows."""
        filled = min(self.rows_read, len(self.sources))
        slots = torch.randint(filled, (self.batch_rows,), device=self.sources.device)
        return Batch(self.data.take(self.sources[slots]), self.taps[slots], self.final[slots])
