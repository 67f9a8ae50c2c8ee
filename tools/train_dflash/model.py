"""The drafter, in a form that drafts many blocks in one pass, and z-lab's format for it."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save
from torch import nn
from torch.nn import functional
from torch.nn.attention.flex_attention import flex_attention

from .masks import Visibility

HEAD_DIM = 64
ROPE_THETA = 10000.0
EPSILON = 1e-6


@dataclass
class Shape:
    """The drafter's sizes, and what it needs to know of the model."""

    hidden_size: int
    mlp_size: int
    layers: int
    heads: int
    kv_heads: int
    block_size: int
    mask_token: int
    taps: list[int]
    target_layers: int
    vocab_size: int
    max_positions: int

    def config(self) -> dict[str, Any]:
        """The content of config.json."""
        return {
            "architectures": ["DFlashDraftModel"],
            "model_type": "qwen3",
            "dtype": "bfloat16",
            "block_size": self.block_size,
            "dflash_config": {"mask_token_id": self.mask_token, "target_layer_ids": self.taps},
            "num_target_layers": self.target_layers,
            "vocab_size": self.vocab_size,
            "hidden_size": self.hidden_size,
            "intermediate_size": self.mlp_size,
            "hidden_act": "silu",
            "num_hidden_layers": self.layers,
            "layer_types": ["full_attention"] * self.layers,
            "is_causal": True,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.kv_heads,
            "head_dim": HEAD_DIM,
            "attention_bias": False,
            "rms_norm_eps": EPSILON,
            "rope_parameters": {"rope_type": "default", "rope_theta": ROPE_THETA},
            "max_position_embeddings": self.max_positions,
            "tie_word_embeddings": False,
        }

    @staticmethod
    def load(folder: Path) -> "Shape":
        """Read back the config.json of a drafter that `train` wrote."""
        try:
            config = json.loads((folder / "config.json").read_bytes())
            return Shape(
                hidden_size=config["hidden_size"],
                mlp_size=config["intermediate_size"],
                layers=config["num_hidden_layers"],
                heads=config["num_attention_heads"],
                kv_heads=config["num_key_value_heads"],
                block_size=config["block_size"],
                mask_token=config["dflash_config"]["mask_token_id"],
                taps=config["dflash_config"]["target_layer_ids"],
                target_layers=config["num_target_layers"],
                vocab_size=config["vocab_size"],
                max_positions=config["max_position_embeddings"],
            )
        except (FileNotFoundError, ValueError, LookupError, TypeError):
            raise SystemExit(f"error: {folder} is not a drafter that `train` wrote") from None


class Scaled(nn.Module):
    """A float32 weight that is used times a constant, so that all weights train at one scale."""

    def __init__(self, weight: torch.Tensor) -> None:
        super().__init__()
        self.weight = nn.Parameter(weight)
        self.scale = nn.Buffer(torch.ones(weight.shape[-1]), persistent=False)

    def value(self, dtype: torch.dtype) -> torch.Tensor:
        """The weight as it is used and saved."""
        return (self.weight * self.scale).to(dtype)


class Linear(Scaled):
    """A projection with no bias."""

    def __init__(self, inputs: int, outputs: int, gain: float = 1.0) -> None:
        super().__init__(torch.randn(outputs, inputs) * gain * inputs**-0.5)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return functional.linear(x, self.value(x.dtype))


class Norm(Scaled):
    """RMS norm."""

    def __init__(self, width: int) -> None:
        super().__init__(torch.ones(width))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        normed = functional.rms_norm(x.float(), x.shape[-1:], self.value(torch.float32), EPSILON)
        return normed.to(x.dtype)


def rotate(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    """RoPE, on [rows, tokens, heads, HEAD_DIM]."""
    low, high = x.chunk(2, -1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], -1).to(x.dtype)


class Attention(nn.Module):
    """The blocks' queries, over the keys of the context and of the blocks."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.is_grouped = shape.heads != shape.kv_heads
        self.q_proj = Linear(shape.hidden_size, shape.heads * HEAD_DIM)
        self.k_proj = Linear(shape.hidden_size, shape.kv_heads * HEAD_DIM)
        self.v_proj = Linear(shape.hidden_size, shape.kv_heads * HEAD_DIM)
        self.o_proj = Linear(shape.heads * HEAD_DIM, shape.hidden_size, gain=0.3)
        self.q_norm = Norm(HEAD_DIM)
        self.k_norm = Norm(HEAD_DIM)

    def forward(
        self, x: torch.Tensor, context: torch.Tensor, rope: list[torch.Tensor], mask: Any
    ) -> torch.Tensor:
        heads = (-1, HEAD_DIM)
        sources = torch.cat([context, x], 1)
        block_rope = [table[:, context.shape[1] :] for table in rope]
        q = rotate(self.q_norm(self.q_proj(x).unflatten(-1, heads)), *block_rope).transpose(1, 2)
        k = rotate(self.k_norm(self.k_proj(sources).unflatten(-1, heads)), *rope).transpose(1, 2)
        v = self.v_proj(sources).unflatten(-1, heads).transpose(1, 2)
        if isinstance(mask, torch.Tensor):
            mixed = functional.scaled_dot_product_attention(
                q, k, v, mask, enable_gqa=self.is_grouped
            )
        else:
            mixed = flex_attention(q, k, v, block_mask=mask, enable_gqa=self.is_grouped)
        return self.o_proj(mixed.transpose(1, 2).flatten(2))


class Mlp(nn.Module):
    """SwiGLU."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.gate_proj = Linear(shape.hidden_size, shape.mlp_size)
        self.up_proj = Linear(shape.hidden_size, shape.mlp_size)
        self.down_proj = Linear(shape.mlp_size, shape.hidden_size, gain=0.3)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.down_proj(functional.silu(self.gate_proj(x)) * self.up_proj(x))


class Layer(nn.Module):
    """A Qwen3 layer whose attention also reads the context."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.input_layernorm = Norm(shape.hidden_size)
        self.self_attn = Attention(shape)
        self.post_attention_layernorm = Norm(shape.hidden_size)
        self.mlp = Mlp(shape)

    def forward(
        self, x: torch.Tensor, context: torch.Tensor, rope: list[torch.Tensor], mask: Any
    ) -> torch.Tensor:
        x = x + self.self_attn(self.input_layernorm(x), context, rope, mask)
        return x + self.mlp(self.post_attention_layernorm(x))


class Drafter(nn.Module):
    """Its modules have the names of z-lab's tensors."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.shape = shape
        self.uses_flex = False
        self.fc = Linear(len(shape.taps) * shape.hidden_size, shape.hidden_size)
        self.hidden_norm = Norm(shape.hidden_size)
        self.layers = nn.ModuleList(Layer(shape) for _ in range(shape.layers))
        self.norm = Norm(shape.hidden_size)
        frequencies = ROPE_THETA ** -(torch.arange(0, HEAD_DIM, 2) / HEAD_DIM)
        self.frequencies = nn.Buffer(frequencies, persistent=False)

    @torch.no_grad()
    def calibrate(self, taps: torch.Tensor, embedding: torch.Tensor, head: torch.Tensor) -> None:
        """Fit the constant scales to the model. `taps` is a sample of [tokens, width]."""
        # A few tokens have activations thousands of times the usual, which a quantile ignores.
        typical = taps.float().abs().kthvalue(max(len(taps) * 9 // 10, 1), 0).values
        self.fc.scale.copy_(1.6 / typical.clamp_min(typical.mean() * 1e-3))
        # The layers' outputs must outweigh the mask's embedding, which a tied head would repeat.
        residual = 3.0 * embedding[:4096].float().square().mean().sqrt()
        for layer in self.layers:
            layer.self_attn.o_proj.scale.fill_(residual)
            layer.mlp.down_proj.scale.fill_(residual)
            # Sharp attention from the start lets a mask token find its anchor sooner.
            layer.self_attn.q_norm.scale.fill_(1.5)
        self.norm.scale.fill_(2.0 / head[:4096].float().norm(dim=-1).mean())
        self.norm.weight.fill_(0.3)

    def compile_layers(self) -> None:
        """Compile the code that all layers share, with FlexAttention."""
        self.uses_flex = True
        for module in (*self.layers, self.norm):
            module.compile(dynamic=False)

    def forward(
        self,
        taps: torch.Tensor,
        tokens: torch.Tensor,
        positions: torch.Tensor,
        anchors: torch.Tensor,
        embedding: torch.Tensor,
    ) -> torch.Tensor:
        """The head's input for each draft: [rows, anchors, block size - 1, hidden size].

        `anchors` is [rows, anchors], and indexes the rows' tokens in ascending order.
        """
        size = self.shape.block_size
        blocks = anchors.new_full((*anchors.shape, size), self.shape.mask_token)
        blocks[..., 0] = tokens.gather(1, anchors)
        # With a gradient of its own, the first layer can use the code compiled for the others.
        x = functional.embedding(blocks.flatten(1), embedding).requires_grad_(self.training)
        context = self.hidden_norm(self.fc(taps))

        anchor_positions = positions.gather(1, anchors)
        block_positions = anchor_positions[..., None] + torch.arange(size, device=x.device)
        all_positions = torch.cat([positions, block_positions.flatten(1)], 1)
        angles = all_positions[..., None, None] * self.frequencies
        rope = [angles.cos(), angles.sin()]
        visibility = Visibility(
            starts=(anchors - anchor_positions).repeat_interleave(size, 1),
            anchors=anchors.repeat_interleave(size, 1),
            context_tokens=tokens.shape[1],
            block_size=size,
        )
        mask = visibility.sparse() if self.uses_flex else visibility.dense()
        for layer in self.layers:
            x = layer(x, context, rope, mask)
        return self.norm(x).unflatten(1, (-1, size))[:, :, 1:]

    def save(self, folder: Path) -> None:
        """Write z-lab's format. An interrupted or diverged run leaves the last good weights."""
        tensors = {
            f"{name}.weight": module.value(torch.bfloat16).detach().cpu()
            for name, module in self.named_modules()
            if isinstance(module, Scaled)
        }
        if not all(tensor.isfinite().all() for tensor in tensors.values()):
            raise SystemExit("error: the training diverged; lower --learning-rate")
        unfinished = folder / "model.unfinished"
        unfinished.write_bytes(save(tensors, {"format": "pt"}))
        unfinished.replace(folder / "model.safetensors")
        (folder / "config.json").write_text(json.dumps(self.shape.config(), indent=2) + "\n")

    @staticmethod
    def load(folder: Path) -> "Drafter":
        """Read back what `save` wrote."""
        drafter = Drafter(Shape.load(folder))
        drafter.load_state_dict(load_file(folder / "model.safetensors"))
        return drafter
