"""The `evaluate` step: tokens per verification, greedy and with the whole block drafted each time.

A greedy reply does not depend on the drafter. So `actorlm generate` writes it once, and the drafts
are checked against it. Its first token comes from the prompt's pass, and is not counted.
"""

import json
import sys
from argparse import Namespace
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import torch

from .generation import generate, loop_start, read_prompts
from .model import Drafter, Shape
from .target import Target, best_device

# From the taps and tokens of a history that ends with the anchor, the head's input for each draft.
Drafting = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]


def load_drafter(folder: Path, shape: Shape, embedding: torch.Tensor) -> tuple[str, Drafting]:
    """The `dflash` package's model if that is installed, and else the one that `train` uses."""
    device = embedding.device
    try:
        from dflash.model import DFlashDraftModel
    except ImportError:
        own = Drafter.load(folder).to(device).eval()

        def draft_with_own(taps: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
            positions = torch.arange(len(tokens), device=device)[None]
            return own(taps[None], tokens[None], positions, positions[:, -1:], embedding)[0, 0]

        return "this script's model", draft_with_own

    reference = DFlashDraftModel.from_pretrained(folder, dtype=embedding.dtype).to(device).eval()
    masks = torch.full((shape.block_size - 1,), shape.mask_token, device=device)

    def draft_with_reference(taps: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
        return reference(
            position_ids=torch.arange(len(tokens) + len(masks), device=device)[None],
            noise_embedding=embedding[torch.cat([tokens[-1:], masks])][None],
            target_hidden=taps[None, :-1],
        )[0, 1:]

    return "the dflash package's model", draft_with_reference


def count_verifications(
    target: Target, shape: Shape, draft: Drafting, prompt: list[int], reply: list[int]
) -> int:
    """How many passes of the model, after the prompt's, this reply would take."""
    history = prompt + reply
    tokens = torch.tensor(history, device=target.head.device)
    positions = torch.arange(len(tokens), device=tokens.device)
    taps = target.read(tokens[None], positions[None], shape.taps)[0][0]
    verifications = 0
    known = len(prompt) + 1
    while known < len(history):
        drafts = (draft(taps[:known], tokens[:known]) @ target.head.T).argmax(-1).tolist()
        for drafted, actual in zip(drafts, history[known:], strict=False):
            if drafted != actual:
                break
            known += 1
        known += 1
        verifications += 1
    return verifications


@torch.no_grad()
def run(flags: Namespace) -> None:
    """Print the acceptance length for each kind of prompt, and for all."""
    shape = Shape.load(flags.drafter)
    prompts = read_prompts(flags.prompts)
    settings = {"max_tokens": flags.max_tokens, "return_token_ids": True}
    requests = [
        {"id": index, "messages": prompt["messages"], **settings}
        for index, prompt in enumerate(prompts)
    ]
    # actorlm takes most of a GPU's memory, so it must end before PyTorch starts to use it.
    outputs = list(generate(flags, requests))
    device = best_device()
    target = Target(flags.model, device, torch.bfloat16 if device.type == "cuda" else torch.float32)
    sizes = (*target.embedding.shape, target.config.num_hidden_layers)
    if sizes != (shape.vocab_size, shape.hidden_size, shape.target_layers):
        sys.exit("error: the drafter was trained for another model; check --model")
    implementation, draft = load_drafter(flags.drafter, shape, target.embedding)
    # cuDNN would plan its attention anew for every length of history.
    torch.backends.cuda.enable_cudnn_sdp(False)

    replies: Counter[str] = Counter()
    tokens: Counter[str] = Counter()
    verifications: Counter[str] = Counter()
    report = []
    for output in outputs:
        reply = output["token_ids"]
        if len(reply) < 2 or loop_start(reply) is not None:
            continue
        prompt = prompts[output["id"]]
        passes = count_verifications(target, shape, draft, output["prompt_token_ids"], reply)
        kind = str(prompt.get("kind", "other"))
        replies[kind] += 1
        tokens[kind] += len(reply) - 1
        verifications[kind] += passes
        report.append({**prompt, "token_ids": reply, "verifications": passes})
    if not report:
        sys.exit("error: every reply failed, looped or was empty; try other --prompts")

    print(f"{len(report)} of {len(prompts)} replies kept; drafts by {implementation}")
    print(f"{'kind':20} {'replies':>8} {'tokens':>8} {'acceptance length':>18}")
    table = [(kind, replies[kind], tokens[kind], verifications[kind]) for kind in replies]
    table.append(("all", replies.total(), tokens.total(), verifications.total()))
    for kind, count, produced, passes in table:
        print(f"{kind:20} {count:8} {produced:8} {produced / passes:18.3f}")
    if flags.report:
        flags.report.write_text("".join(json.dumps(line) + "\n" for line in report))
