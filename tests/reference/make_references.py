"""Record what Hugging Face transformers computes, for tests/api/reference.rs to compare with.

For each model: a token sequence, and at each probed position the five likeliest tokens with their
log-probabilities in float32, in bfloat16 and, for FP8 weights, with inputs in FP8 too. Also the ids
of a two-turn conversation.
"""

import json
import sys
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
)

HERE = Path(__file__).resolve().parent
FIXTURES = HERE.parent / "fixtures"
HUB_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PUBLISHED = {
    "smollm2-135m": HUB_MODEL,
    "granite-4.0-350m": "ibm-granite/granite-4.0-350m",
    "granite-3.1-1b-a400m": "ibm-granite/granite-3.1-1b-a400m-instruct",
    "smollm3-3b": "HuggingFaceTB/SmolLM3-3B",
}
WINDOWED = "tiny-gemma4-moe"
VOCAB_SIZE = 333
LONG_TEXT = 1100
TOP = 5
# Rounding may swap two experts whose scores are closer than this, so such tokens are not probed.
CLOSE = 0.05
CLOSE_IN_FP8 = 0.5
CONVERSATION = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Hello there. 🦀"},
    {"role": "assistant", "content": "Hello."},
    {"role": "user", "content": " What is the secret code?\n"},
]
PASSAGE = (
    "A lighthouse keeper on a northern island kept a ledger of every ship that passed. In 1887 he "
    "counted 412 of them, most carrying timber south and salt north. When the lamp's clockwork "
    "broke in November, he turned the lens by hand for nine nights.\n\n"
    "def ships_per_month(ledger):\n    return {m: len(rows) for m, rows in ledger.items()}\n\n"
    "Why does a Fresnel lens need so much less glass than an ordinary one? Because only the "
    "surface bends light, the material between the surfaces can be cut away in rings.\n\n"
)


def window_masks(length: int, dtype: torch.dtype) -> dict[str, torch.Tensor]:
    """The mask of each layer type under `--kv-window 4+64`."""
    query, key = torch.arange(length)[:, None], torch.arange(length)
    seen = {"full_attention": key <= query}
    seen["sliding_attention"] = (key <= query) & ((key < 4) | (query - key < 64))
    return {
        kind: torch.where(mask, 0.0, -torch.inf).to(dtype)[None, None]
        for kind, mask in seen.items()
    }


class Float32Sums(TorchFunctionMode):
    """Sums a bfloat16 linear in float32 and rounds once, as GPUs do. It is far faster on a CPU."""

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is torch.nn.functional.linear and args[0].dtype == torch.bfloat16:
            wide = [None if arg is None else arg.float() for arg in args]
            return function(*wide).bfloat16()
        return function(*args, **(kwargs or {}))


class Fp8Inputs(TorchFunctionMode):
    """Rounds each token to FP8 before a projection, as FP8 tensor cores need it."""

    def __init__(self, unquantised_rows: set[int]) -> None:
        """Matrices with these numbers of rows take their inputs as they are."""
        super().__init__()
        self.unquantised_rows = unquantised_rows

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is torch.nn.functional.linear and len(args[1]) not in self.unquantised_rows:
            scales = args[0].float().abs().amax(-1, keepdim=True) / 448
            rounded = (args[0] / scales).to(torch.float8_e4m3fn).float() * scales
            args = (rounded.to(args[0].dtype), *args[1:])
        return function(*args, **(kwargs or {}))


def logprobs(
    source: str, dtype: torch.dtype, tokens: list[int], windowed: bool, in_fp8: bool = False
) -> tuple[torch.Tensor, torch.Tensor]:
    """Log-probabilities as [tokens, vocabulary], and which tokens had a close choice of experts."""
    is_mistral3 = AutoConfig.from_pretrained(source).model_type == "mistral3"
    loader = AutoModelForImageTextToText if is_mistral3 else AutoModelForCausalLM
    model = loader.from_pretrained(source, dtype=dtype, experts_implementation="eager")
    close = torch.zeros(len(tokens), dtype=torch.bool)

    def note_close_choices(router: Any, _: Any, output: tuple[torch.Tensor, ...]) -> None:
        scores = output[0].log() if "Gemma" in type(router).__name__ else output[0]
        ranked = scores.float().topk(output[2].shape[-1] + 1).values
        close.logical_or_(ranked[:, -2] - ranked[:, -1] < (CLOSE_IN_FP8 if in_fp8 else CLOSE))

    for module in model.modules():
        # With dozens of layers nearly every token has a close choice, and one swap matters little.
        if type(module).__name__.endswith("Router") and source not in PUBLISHED.values():
            module.register_forward_hook(note_close_choices)
    masks = window_masks(len(tokens), dtype) if windowed else None
    inputs = Fp8Inputs({1, VOCAB_SIZE, model.config.num_experts}) if in_fp8 else nullcontext()
    with torch.no_grad(), Float32Sums(), inputs:
        logits = model(torch.tensor([tokens]), attention_mask=masks, use_cache=False).logits
    return logits[0].float().log_softmax(-1), close


def record(
    source: str, tokens: list[int], windowed: bool = False, in_fp8: bool = False
) -> dict[str, Any]:
    """Probe the first positions, then a spread that crosses page, tile and split edges."""
    exact, close = logprobs(source, torch.float32, tokens, windowed)
    rounded, _ = logprobs(source, torch.bfloat16, tokens, windowed)
    if in_fp8:
        coarse, coarsely_close = logprobs(source, torch.bfloat16, tokens, windowed, in_fp8)
        close |= coarsely_close
    edges = {edge + step for edge in (16, 64, 256, 512) for step in (0, 1)}
    probes = []
    for length in sorted({*range(1, 9), *edges, *range(9, len(tokens), 7)}):
        if close[length - 1]:
            continue
        ids = exact[length - 1].topk(TOP).indices
        probes.append(
            {
                "length": length,
                "ids": ids.tolist(),
                "float32": [round(value, 6) for value in exact[length - 1, ids].tolist()],
                "bfloat16": [round(value, 6) for value in rounded[length - 1, ids].tolist()],
            }
        )
        if in_fp8:
            probes[-1]["fp8"] = [round(value, 6) for value in coarse[length - 1, ids].tolist()]
    conversation = CONVERSATION
    if "SmolLM3" in source:
        # This switch keeps today's date out of the prompt.
        conversation = [
            {"role": "system", "content": "Be brief./system_override"},
            *CONVERSATION[1:],
        ]
    chat = AutoTokenizer.from_pretrained(source).apply_chat_template(
        conversation, add_generation_prompt=True, return_dict=False
    )
    return {"tokens": tokens, "probes": probes, "conversation": conversation, "chat_ids": chat}


def write(name: str, reference: dict[str, Any]) -> None:
    """Write one reference file."""
    (HERE / f"{name}.json").write_text(json.dumps(reference, separators=(",", ":")) + "\n")


def main() -> None:
    """Record the models that the arguments name, or all."""
    wanted = sys.argv[1:]
    torch.manual_seed(0)
    for folder in sorted(FIXTURES.glob("tiny-*")):
        tokens = torch.randint(VOCAB_SIZE, (600,)).tolist()
        if wanted and folder.name not in wanted:
            continue
        write(folder.name, record(str(folder), tokens))
        if folder.name == WINDOWED:
            write(f"{WINDOWED}-windowed", record(str(folder), tokens, windowed=True))
    for name, model in PUBLISHED.items():
        if not wanted or name in wanted:
            tokens = AutoTokenizer.from_pretrained(model).encode(PASSAGE * 5)[:600]
            write(name, record(model, tokens))


if __name__ == "__main__":
    main()
