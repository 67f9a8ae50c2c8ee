"""Record what Hugging Face transformers computes, for tests/api/reference.rs to compare with.

For each model: a token sequence, and at each probed position the five likeliest tokens with their
log-probabilities in float32 and in bfloat16. Also the ids of a two-turn conversation.
"""

import json
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

HERE = Path(__file__).resolve().parent
FIXTURES = HERE.parent / "fixtures"
HUB_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOP = 5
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


def logprobs(source: str, dtype: torch.dtype, tokens: list[int]) -> torch.Tensor:
    """Log-probabilities after each token, as [tokens, vocabulary]."""
    model = AutoModelForCausalLM.from_pretrained(source, dtype=dtype)
    with torch.no_grad():
        return model(torch.tensor([tokens])).logits[0].float().log_softmax(-1)


def record(source: str, tokens: list[int]) -> dict[str, Any]:
    """Probe the first positions, then a spread that crosses page, tile and split edges."""
    exact = logprobs(source, torch.float32, tokens)
    rounded = logprobs(source, torch.bfloat16, tokens)
    edges = {edge + step for edge in (16, 64, 256, 512) for step in (0, 1)}
    probes = []
    for length in sorted({*range(1, 9), *edges, *range(9, len(tokens), 7)}):
        ids = exact[length - 1].topk(TOP).indices
        probes.append(
            {
                "length": length,
                "ids": ids.tolist(),
                "float32": [round(value, 6) for value in exact[length - 1, ids].tolist()],
                "bfloat16": [round(value, 6) for value in rounded[length - 1, ids].tolist()],
            }
        )
    chat = AutoTokenizer.from_pretrained(source).apply_chat_template(
        CONVERSATION, add_generation_prompt=True, return_dict=False
    )
    return {"tokens": tokens, "probes": probes, "conversation": CONVERSATION, "chat_ids": chat}


def write(name: str, reference: dict[str, Any]) -> None:
    """Write one reference file."""
    (HERE / f"{name}.json").write_text(json.dumps(reference, separators=(",", ":")) + "\n")


def main() -> None:
    """Record every tiny checkpoint, then the default model."""
    torch.manual_seed(0)
    for folder in sorted(FIXTURES.glob("tiny-*")):
        vocab_size = json.loads((folder / "config.json").read_text())["vocab_size"]
        write(folder.name, record(str(folder), torch.randint(vocab_size, (600,)).tolist()))
    tokens = AutoTokenizer.from_pretrained(HUB_MODEL).encode(PASSAGE * 5)[:600]
    write("smollm2-135m", record(HUB_MODEL, tokens))


if __name__ == "__main__":
    main()
